"""What the search kernels optimise, as arrays."""
