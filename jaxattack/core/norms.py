"""The three Lp norms, each with its distance, steepest direction, projections and dual.

Users name a norm by its order (1, 2 or `math.inf`); `Norm.of` turns that into one of `L1`, `L2` and `LINF`.
A projection follows a path with one parameter and solves for the point where a size reaches its level, so
nothing is sorted. Clipping to the pixel box is part of the path, and can't spoil the result afterwards.
Any shape works, but pass flat arrays: on CPU, sums over a short last axis take up to nine times as long.
"""

import abc
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxattack.core.box import TINY, into_box, secant_root, stretch
from jaxsweep.errors import InputError

ORDERS = (1, 2, math.inf)
_ROUGH = 1e-3  # a relative tolerance, where a plain scaling or a later step makes up the rest


class Norm(abc.ABC):
    """An Lp norm on changes to one image, in pixel units. It is hashable, so it can be a static argument."""

    order: float  # p, as users give it and as files store it
    name: str  # for people: "L∞"
    column: str  # for tables and `AttackResult`: "linf"

    @staticmethod
    def of(order: "float | Norm") -> "Norm":
        """The norm of this order. Anything but 1, 2, `math.inf` or a `Norm` raises `InputError`."""
        if isinstance(order, jax.core.Tracer):
            raise InputError("norm picks the code, so it can't be traced: make it static")
        for norm in (L1, L2, LINF):
            if order is norm or order == norm.order:
                return norm
        raise InputError(f"norm must be 1, 2 or math.inf, not {order!r}")

    def __repr__(self) -> str:
        return self.name

    @property
    def dual(self) -> "Norm":
        """The norm of order q with 1/p + 1/q = 1: g·δ is at most `dual.length(g)` × `length(δ)` (Hölder)."""
        return {L1: LINF, L2: L2, LINF: L1}[self]

    def length(self, change: Array) -> Array:
        """The norm of a whole array."""
        return jnp.linalg.vector_norm(change, ord=self.order)  # type: ignore[arg-type]

    def distances(self, images: Any, others: Any) -> np.ndarray:
        """The distance (N,) between each pair of images (N, ...), on the host and in float64."""
        changes = np.asarray(others, np.float64) - np.asarray(images)
        return np.linalg.norm(changes.reshape(-1, math.prod(changes.shape[1:])), self.order, axis=1)

    def diagonal(self, size: int) -> float:
        """The length of a change of 1 to each of `size` entries."""
        return size ** (1 / self.order)

    def steepest(self, gradient: Array) -> Array:
        """A step of length 1 up `gradient`. In L1 it is dense: a projection thins it out."""
        return gradient / jnp.maximum(self.dual.length(gradient), TINY)

    def sample(self, key: Array, size: int) -> Array:
        """A random point (size,) of the unit ball."""
        draws = jax.random.uniform(key, (size + 1,), jnp.float32, -1, 1)
        return draws[1:] * (draws[0] / self.length(draws[1:]))

    def project(self, image: Array, change: Array, radius: ArrayLike) -> Array:
        """The nearest change that is no longer than `radius` and keeps `image` in the box."""
        path = self._path(image, change)
        near = path(secant_root(lambda share: self.length(path(share)), radius, tolerance=_ROUGH))
        return near * jnp.minimum(radius / jnp.maximum(self.length(near), TINY), 1)

    def onto_sphere(self, image: Array, change: Array, radius: ArrayLike) -> Array:
        """A change near `change`, in the box, of exactly this length, if the box has one."""
        return stretch(image, self.project(image, change, radius), self.length, radius)

    def onto_plane(self, image: Array, change: Array, normal: Array, gain: Array) -> Array:
        """Shrink `change` until its product with `normal` is only `gain`; a change short of that is kept."""
        path = self._path(image, change)
        level = jnp.maximum(gain, 0)
        return path(secant_root(lambda share: jnp.sum(normal * path(share)), level, tolerance=_ROUGH))

    @abc.abstractmethod
    def _path(self, image: Array, change: Array) -> Callable[[Array], Array]:
        """The projections of `change` on the box and ever larger balls: none of it at 0, all of it at 1."""


class _L1(Norm):
    order, name, column = 1, "L1", "l1"

    def _path(self, image: Array, change: Array) -> Callable[[Array], Array]:
        # Soft thresholding. The cube spreads out the small thresholds, where most entries drop out.
        largest = LINF.length(change)
        return lambda share: into_box(image, change - _clamp(change, (1 - share) ** 3 * largest))


class _L2(Norm):
    order, name, column = 2, "L2", "l2"

    def onto_sphere(self, image: Array, change: Array, radius: ArrayLike) -> Array:
        return stretch(image, change, self.length, radius)

    def _path(self, image: Array, change: Array) -> Callable[[Array], Array]:
        return lambda share: into_box(image, share * change)


class _Linf(Norm):
    order, name, column = math.inf, "L∞", "linf"

    def steepest(self, gradient: Array) -> Array:
        return jnp.sign(gradient)

    def sample(self, key: Array, size: int) -> Array:
        return jax.random.uniform(key, (size + 1,), jnp.float32, -1, 1)[1:]

    def project(self, image: Array, change: Array, radius: ArrayLike) -> Array:
        return into_box(image, _clamp(change, radius))

    def _path(self, image: Array, change: Array) -> Callable[[Array], Array]:
        largest = self.length(change)
        return lambda share: into_box(image, _clamp(change, share * largest))


def _clamp(change: Array, limit: ArrayLike) -> Array:
    return jnp.clip(change, jnp.negative(limit), limit)


L1, L2, LINF = _L1(), _L2(), _Linf()
