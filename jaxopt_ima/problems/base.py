"""What a search algorithm may ask of a problem."""

from jaxsweep.pytree import PyTree


class Problem(PyTree):
    """What `optimize` and `evaluate` take: a pytree of arrays, so that `jit` and `vmap` see through it."""
