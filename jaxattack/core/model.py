"""The two ways to hand over a classifier: as a JAX function, or as a black box."""

import contextlib
import contextvars
import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxattack.core.graph import before_softmax
from jaxattack.core.inputs import DataHints, as_images, as_pixels
from jaxattack.core.layers import fastest_form
from jaxsweep.errors import InputError
from jaxsweep.pytree import PyTree, static

_precision = contextvars.ContextVar("precision", default="highest")


@contextlib.contextmanager
def search_precision(precision: str) -> Iterator[None]:
    """Trace `Model.logits` with faster matrix products. Only for searches, whose finds are checked again."""
    token = _precision.set(precision)
    try:
        with jax.default_matmul_precision(precision):  # inner jits are cached by it
            yield
    finally:
        _precision.reset(token)


class Model(PyTree):
    """A JAX classifier: `apply(params, images)` maps (N, H, W, C) floats in [0, 1] to scores (N, classes).

    Scores are logits or probabilities; a single column is the score of class 1 against class 0.
    A new `apply` compiles again; new `params` of the same shapes don't.

    Args:
        apply: a function that JAX can trace. It normalises the pixels itself.
        params: any pytree of weights, passed to `apply`.
        input_shape: (H, W, C), if only one will do.
        class_names: one for each column of the scores, for reports.
        name: for reports.
        probabilities: whether the scores are still probabilities once a final softmax is seen through, as an
            ensemble's are. With None, it is read from the clean images' scores.
        key: makes it a random model, which is called as `apply(params, images, key)`. Each call gets a key
            of its own, derived from this one and the images.
        whole_levels: whether it can take only 8-bit images, so that attacks search among those.
        data_hints: how its authors scale photos and name its classes, for `load_data`.

    >>> import numpy as np, jaxattack as ja
    >>> model = ja.Model(lambda weights, images: images.mean((1, 2)) @ weights, np.ones((3, 10)))
    >>> model(np.zeros((2, 8, 8, 3))).shape
    (2, 10)
    """

    apply: Callable[..., Array] = static()
    params: Any = None
    input_shape: tuple[int, ...] | None = static(None)
    class_names: tuple[str, ...] | None = static(None)
    name: str | None = static(None)
    probabilities: bool | None = static(None)
    key: Array | None = None
    whole_levels: bool = static(False)
    data_hints: DataHints | None = static(None)

    def __post_init__(self) -> None:
        if not callable(self.apply):
            raise InputError(f"Model: apply must be a function of (params, images), not {self.apply!r}")
        for field in ("input_shape", "class_names"):  # static fields must be hashable
            if getattr(self, field) is not None:
                object.__setattr__(self, field, tuple(getattr(self, field)))

    def __call__(self, images: Any) -> Array:
        """The model's own scores."""
        traced = isinstance(images, jax.core.Tracer)
        return _scores(self, as_pixels(images) if traced else as_images(images, self.input_shape))

    def logits(self, images: Array) -> Array:
        """Logits (N, classes) of float images, with no final softmax or sigmoid, in full float32."""
        with jax.default_matmul_precision(_precision.get()):
            scores = before_softmax(self._apply, images, fastest_form)
        return to_logits(as_scores(scores, len(images)).astype(jnp.float32), bool(self.probabilities))

    def _apply(self, images: Array) -> Array:
        if self.key is None:
            return self.apply(self.params, images)
        bits = jax.lax.bitcast_convert_type(jax.lax.stop_gradient(images).ravel(), jnp.uint32)
        digest = jnp.sum(
            (bits ^ bits >> 16) * (2 * jnp.arange(bits.size, dtype=jnp.uint32) + 1), dtype=jnp.uint32
        )
        return self.apply(self.params, images, jax.random.fold_in(self.key, digest))


@jax.jit
def _scores(model: Model, images: Array) -> Array:
    with jax.default_matmul_precision("highest"):
        return model._apply(images)


@dataclasses.dataclass(frozen=True)
class BlackBox:
    """Any classifier: `predict` maps float32 NumPy images (N, H, W, C) in [0, 1] to scores (N, classes).

    Only the attacks that need no gradients can use it. With `random`, each query is the mean of several
    calls, and a verdict their majority. The other arguments are those of `Model`.

    >>> import numpy as np, jaxattack as ja
    >>> ja.BlackBox(lambda images: images.mean((1, 2)))(np.zeros((2, 8, 8, 3))).shape
    (2, 3)
    """

    predict: Callable[[np.ndarray], Any]
    input_shape: tuple[int, ...] | None = None
    class_names: tuple[str, ...] | None = None
    name: str | None = None
    probabilities: bool | None = None
    random: bool = False
    whole_levels: bool = False
    data_hints: DataHints | None = None

    def __post_init__(self) -> None:
        if not callable(self.predict):
            raise InputError(f"BlackBox: predict must be a function of images, not {self.predict!r}")

    def __call__(self, images: Any) -> np.ndarray:
        """The model's own scores. It gets a copy, which it may change."""
        return np.asarray(self.predict(np.array(as_images(images, self.input_shape))))


def as_scores(scores: Any, count: int) -> Any:
    """A model's answer for `count` images, as (count, columns)."""
    shape = getattr(scores, "shape", None)
    if not shape or shape[0] != count or sum(size != 1 for size in shape[1:]) > 1:
        came = type(scores).__name__ if shape is None else f"shape {tuple(shape)}"
        raise InputError(f"the model must return scores of shape ({count}, classes), not {came}")
    return scores.reshape(count, -1)


def to_logits(scores: Any, probabilities: bool) -> Any:
    """Scores (N, columns), from JAX or NumPy, as logits of at least two classes."""
    xp = np if isinstance(scores, np.ndarray) else jnp
    if scores.shape[1] == 1:
        scores = xp.concatenate([1 - scores if probabilities else xp.zeros_like(scores), scores], axis=1)
    return xp.log(xp.maximum(scores, xp.finfo(scores.dtype).tiny)) if probabilities else scores


def look_like_probabilities(scores: np.ndarray) -> bool:
    """Whether scores (N, columns) lie in [0, 1] and, if there are several columns, sum to about 1."""
    scores = scores[np.isfinite(scores).all(1)]
    sums_to_one = scores.shape[1] == 1 or np.allclose(scores.sum(1), 1, atol=0.02)
    return bool(sums_to_one and ((scores >= 0) & (scores <= 1 + 1e-5)).all())
