"""The steps of `solve`. Only `search` imports JAX."""
