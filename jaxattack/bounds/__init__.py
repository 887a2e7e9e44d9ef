"""Bound propagation over a function's jaxpr."""
