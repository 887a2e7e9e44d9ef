"""Random numbers from a counter and an integer hash.

A draw is a few vector instructions that XLA fuses into the loop that uses it. `jax.random` would cost more
than the rest of a generation. The hash is MurmurHash3's finaliser, with a second key between its rounds.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

Shape = tuple[int, ...]
_GOLDEN = np.uint32(0x9E3779B9)


def new_seed(key: Array) -> Array:
    """The (2,) uint32 from which all the draws of a run follow."""
    return jax.random.bits(key, (2,), jnp.uint32)


class Draws:
    """The draws of one generation. Each call gives new ones; make and use it within one traced function."""

    def __init__(self, seed: Array, generation: ArrayLike) -> None:
        counter = jnp.asarray(generation).astype(jnp.uint32)
        self._keys = _hash(counter, seed[0], seed[1]), _hash(counter, seed[1], ~seed[0])
        self._used = 0

    def bits(self, shape: Shape) -> Array:
        """uint32."""
        counter = jnp.full(shape, self._used % 2**32, jnp.uint32)
        for axis in range(len(shape)):
            stride = np.uint32(math.prod(shape[axis + 1 :]) % 2**32)
            counter += jax.lax.broadcasted_iota(jnp.uint32, shape, axis) * stride
        self._used += math.prod(shape)
        return _hash(counter, *self._keys)

    def uniform(self, shape: Shape) -> Array:
        """float32 in [0, 1), in steps of 2⁻²⁴."""
        return (self.bits(shape) >> 8).astype(jnp.int32).astype(jnp.float32) * 2.0**-24

    def below(self, shape: Shape, limit: ArrayLike) -> Array:
        """int32 from 0 to `limit` − 1, for a limit up to 2²⁴."""
        return (self.uniform(shape) * limit).astype(jnp.int32)


def _hash(counter: Array, first: Array, second: Array) -> Array:
    bits = counter * _GOLDEN + first
    bits = (bits ^ (bits >> 16)) * np.uint32(0x85EBCA6B) + second
    bits = (bits ^ (bits >> 13)) * np.uint32(0xC2B2AE35)
    return bits ^ (bits >> 16)
