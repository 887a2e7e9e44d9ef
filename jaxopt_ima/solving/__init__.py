"""The steps of `solve`. Only the searches import JAX."""
