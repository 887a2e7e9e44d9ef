"""What a system and a right design are: exact arithmetic, and free of JAX."""
