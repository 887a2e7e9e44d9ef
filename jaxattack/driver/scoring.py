"""Logits for any number of images, in batches that suit the model."""

import abc
import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxattack.core.batching import map_batches
from jaxattack.core.model import BlackBox, Model, as_scores, look_like_probabilities, to_logits
from jaxsweep.devices import Devices, intermediate_sizes, replicate, spread, working_bytes
from jaxsweep.errors import InputError

SMALLEST_BATCH = 8  # smaller ones take about as long, and each size compiles
LARGEST_CPU_BATCH = 512  # beyond it a matrix product gains nothing
LARGEST_BATCH = 16384  # on each accelerator
BLACK_BOX_FLOATS = 2**21  # in a default batch: 256 small images, or 13 of 224 pixels

Sent = Callable[[np.ndarray], Any]


def count_in(queries: np.ndarray, owners: np.ndarray) -> Sent:
    """Counts each row that goes to the model as a query of its owner."""
    return lambda rows: np.add.at(queries, owners[rows], 1)


class Scorer(abc.ABC):
    """The driver's one way to a model."""

    batch_size: int
    model: Model | BlackBox
    activations: float = np.inf  # the numbers that scoring one image computes
    devices: Devices = None
    failure: Exception | None = None  # what a black box raised

    @abc.abstractmethod
    def clean_logits(self, images: np.ndarray) -> np.ndarray:
        """The first pass, which also tells whether the scores are probabilities."""

    @abc.abstractmethod
    def logits(self, images: np.ndarray | Array, rows: np.ndarray, sent: Sent = len) -> np.ndarray:
        """Logits (len(rows), classes) of `images[rows]`. `sent` hears of each batch as it goes out."""

    def depends_on_batch(self, images: np.ndarray, logits: np.ndarray) -> bool:
        """Whether an image scores otherwise among copies of itself. A black box's queries are not spent."""
        return False


def scorer_for(
    model: Model | BlackBox, shape: tuple[int, ...], batch_size: int | None = None, devices: Devices = None
) -> Scorer:
    """A scorer for images of `shape` (H, W, C), whose batches hold at most `batch_size` of them."""
    if batch_size is not None and (not isinstance(batch_size, int | np.integer) or batch_size < 1):
        raise InputError(f"batch_size must be a whole number from 1, not {batch_size!r}")
    if isinstance(model, BlackBox):
        return BlackBoxScorer(model, batch_size or int(np.clip(BLACK_BOX_FLOATS // np.prod(shape), 1, 256)))
    return ModelScorer(model, shape, batch_size, devices)


def disagree(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Where two scorings of the same images differ by more than even half precision explains."""
    return ~np.isclose(first, second, rtol=0.01, atol=0.01)


class BlackBoxScorer(Scorer):
    """Sends exactly the images asked for, never padding."""

    model: BlackBox

    def __init__(self, box: BlackBox, batch_size: int) -> None:
        self.model, self.batch_size = box, batch_size

    def clean_logits(self, images: np.ndarray) -> np.ndarray:
        scores = self._scores(images, np.arange(len(images)))
        if self.model.probabilities is None:
            self.model = dataclasses.replace(self.model, probabilities=look_like_probabilities(scores))
        return self._logits(scores)

    def logits(self, images: np.ndarray | Array, rows: np.ndarray, sent: Sent = len) -> np.ndarray:
        return self._logits(self._scores(np.asarray(images), rows, sent))

    def _scores(self, images: np.ndarray, rows: np.ndarray, sent: Sent = len) -> np.ndarray:
        def score(batch: np.ndarray) -> np.ndarray:
            sent(batch)
            try:
                return as_scores(np.array(self.model.predict(images[batch]), np.float64), len(batch))
            except Exception as error:
                self.failure = error
                raise

        return map_batches(score, rows, self.batch_size)

    def _logits(self, scores: np.ndarray) -> np.ndarray:
        if self.model.probabilities and scores.shape[1] == 1 and not look_like_probabilities(scores):
            raise InputError("the model's one score left [0, 1]; if it is a logit, pass probabilities=False")
        return to_logits(scores, bool(self.model.probabilities)).astype(np.float32)


class ModelScorer(Scorer):
    """Pads a last, short batch to one of a few sizes, so that few shapes are compiled."""

    model: Model
    _unstable: bool | None = None

    def __init__(
        self, model: Model, shape: tuple[int, ...], batch_size: int | None, devices: Devices
    ) -> None:
        self.model, self.devices = replicate(model, devices), devices
        try:
            self.activations = _floats(self.model, 2, shape) - _floats(self.model, 1, shape)
        except InputError:
            raise
        except Exception as error:
            cause = f"{type(error).__name__}: {error}".splitlines()[0]
            raise InputError(f"the model can't be traced on images of shape {shape}: {cause}") from error
        largest = LARGEST_CPU_BATCH if jax.default_backend() == "cpu" else LARGEST_BATCH
        fitting = min(
            working_bytes(devices) // int(4 * max(self.activations, 1)), largest * len(devices or [0])
        )
        self.batch_size = batch_size or 2 ** max(fitting.bit_length() - 1, 1)

    def clean_logits(self, images: np.ndarray) -> np.ndarray:
        logits = self.logits(images, np.arange(len(images)))
        if self.model.probabilities is None and logits.any(0).all() and look_like_probabilities(logits):
            self.model = self.model.replace(probabilities=True)
            return to_logits(logits, True)
        return logits

    def logits(self, images: np.ndarray | Array, rows: np.ndarray, sent: Sent = len) -> np.ndarray:
        def score(batch: np.ndarray) -> Array:
            sent(batch)
            padded = np.resize(batch, self._padded_size(len(batch)))
            chosen = images[padded] if isinstance(images, np.ndarray) else _take(images, padded)
            return _logits(self.model, chosen, self.devices)

        return map_batches(score, rows, self.batch_size)

    def depends_on_batch(self, images: np.ndarray, logits: np.ndarray) -> bool:
        if self._unstable is None:
            again = self.logits(images, np.zeros(min(len(images), self.batch_size), int))
            self._unstable = bool(np.isfinite(logits[0]).all() and disagree(again, logits[:1]).any())
        return self._unstable

    def _padded_size(self, size: int) -> int:
        power = max(1 << (size - 1).bit_length(), SMALLEST_BATCH)
        return min(power * 3 // 4 if 16 < size <= power * 3 // 4 else power, self.batch_size)


@functools.partial(jax.jit, static_argnames="devices")
def _logits(model: Model, images: Array, devices: Devices = None) -> Array:
    return spread(lambda batch, model: model.logits(batch), devices)(images, model)


@jax.jit
def _take(images: Array, rows: Array) -> Array:
    return images.at[rows].get(mode="promise_in_bounds")


def _floats(model: Model, count: int, shape: tuple[int, ...]) -> int:
    """The size of everything that a forward pass over `count` images computes."""
    images = jax.ShapeDtypeStruct((count, *shape), jnp.float32)
    return sum(intermediate_sizes(_logits.trace(model, images).jaxpr))
