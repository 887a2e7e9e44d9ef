"""Logits for any number of images, in batches that suit the model and the device."""

import abc
import dataclasses
import functools
import math
from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxattack.attacks.base import UNTARGETED, logit_unit
from jaxattack.core.batching import map_batches
from jaxattack.core.model import (
    BlackBox,
    Model,
    as_scores,
    look_like_probabilities,
    search_precision,
    to_logits,
)
from jaxattack.driver import stochastic
from jaxsweep.devices import (
    Devices,
    blocks_threads,
    device_plan,
    equations,
    fitting_size,
    intermediate_sizes,
    out_of_memory,
    replicate,
    spread,
)
from jaxsweep.errors import InputError

SMALLEST_BATCH = 8  # of a small model: smaller ones take about as long, and each size compiles
SIZE_RATIO = 4  # between one compiled batch size and the next
MOST_PADDING = 1.5  # a batch holds at most this many times the images, if there is a smaller size
LARGEST_CPU_BATCH = 512  # beyond it a matrix product gains nothing
LARGEST_BATCH = 16384  # on each accelerator
BLACK_BOX_FLOATS = 2**21  # in a default batch: 256 small images, or 13 of 224 pixels
AMORTIZATION = 4  # a batch computes this many numbers for each weight that it reads, even beyond the cache
LEAST_STREAM_FLOATS = 2**17  # computed in a call; for fewer, threads only wait for Python's lock
PROBED_IMAGES = 16  # the first ones, from which the logits' scale and noise are taken
ROUNDING, HALF_ROUNDING = 1e-3, 1e-2  # shares of the largest logit that float32 and bfloat16 can explain
PRECISION_SLACK = 4  # times the largest error that the fast precision made on those images

Sent = Callable[[np.ndarray], Any]


def count_in(queries: np.ndarray, owners: np.ndarray) -> Sent:
    """Counts each row that goes to the model as a query of its owner."""
    return lambda rows: np.add.at(queries, owners[rows], 1)


def size_for(count: int, sizes: list[int]) -> int:
    """Which of `sizes`, from the largest down, to cut `count` rows by."""
    return next((size for size in sizes if size <= MOST_PADDING * count), sizes[-1])


def margins_of(logits: np.ndarray, labels: Any, targets: Any = UNTARGETED) -> np.ndarray:
    """Each image's margin, apart from the kernels' own; NaN where a score is not finite."""
    finite, targeted = np.isfinite(logits).all(1), targets != UNTARGETED
    own = np.arange(len(logits)), np.where(targeted, targets, labels)
    rivals = np.where(finite[:, None], logits, 0)
    score, rivals[own] = rivals[own], -np.inf
    return np.where(finite, np.where(targeted, rivals.max(1) - score, score - rivals.max(1)), np.nan)


class Scorer(abc.ABC):
    """The driver's one way to a model. The last attributes are known once it is calibrated."""

    model: Model | BlackBox
    batch_size: int
    devices: Devices = None
    failure: Exception | None = None  # what a black box raised

    search_model: Any = None  # what attacks see of the model
    random: bool = False
    depends_on_batch: bool = False
    peak: float = 0.0  # the usual size of an image's largest logit
    slack: float = 0.0  # in logits: how far a search's margin may be from the verdict's

    @abc.abstractmethod
    def clean_logits(self, images: np.ndarray) -> np.ndarray:
        """The first pass, which also tells whether the scores are probabilities."""

    @abc.abstractmethod
    def logits(self, images: Any, rows: np.ndarray, sent: Sent = len, model: Any = None) -> np.ndarray:
        """Logits (len(rows), classes) of `images[rows]`. `sent` hears of each batch as it goes out.

        `model` may be the `search_model`; by default it is the one that verdicts are taken from.
        """

    @abc.abstractmethod
    def _probe(self, images: np.ndarray, logits: np.ndarray) -> None:
        """Find out how the model behaves, and set `search_model`."""

    def calibrate(self, images: np.ndarray, labels: np.ndarray, logits: np.ndarray) -> np.ndarray:
        """Learn the model's scale and noise from a clean pass, once. Returns the logits that count."""
        first = self.search_model is None
        if first:
            self._probe(images, logits)
        if self.random or (first and self.depends_on_batch):
            logits = self.judge(images, np.arange(len(images)), labels)
        if first:
            self.peak = float(np.median(np.nan_to_num(np.abs(logits[:PROBED_IMAGES]).max(1), posinf=0)))
        if first and self.random:
            rows = np.arange(len(images))[:PROBED_IMAGES]
            deviations = self._draw(images, rows, labels[rows], UNTARGETED)[1].std(0)
            self.slack += stochastic.RANDOM_SLACK * float(np.median(np.nan_to_num(deviations)))
        return logits

    def units(self, logits: np.ndarray) -> np.ndarray:
        """Each image's `logit_unit`. Logits that are small only on this image don't make it small."""
        return logit_unit(np.maximum(np.nan_to_num(np.abs(logits).max(1), posinf=0), self.peak))

    def judge(
        self, images: np.ndarray, rows: np.ndarray, labels: Any, targets: Any = UNTARGETED, sent: Sent = len
    ) -> np.ndarray:
        """The logits that decide whether `images[rows]` fool the model; `labels` has an entry a row.

        For a random model they are the draw with the median margin, which sides with the majority.
        """
        if not self.random:
            return self.logits(images, rows, sent)
        sent(rows)
        logits, margins = self._draw(images, rows, labels, targets)
        return logits[margins.argsort(0)[len(margins) // 2], np.arange(len(rows))]

    def _draw(
        self, images: np.ndarray, rows: np.ndarray, labels: Any, targets: Any
    ) -> tuple[Any, np.ndarray]:
        logits = np.stack([self._one_draw(images, rows, draw) for draw in range(stochastic.VERDICT_DRAWS)])
        return logits, np.stack([margins_of(each, labels, targets) for each in logits])

    def _one_draw(self, images: np.ndarray, rows: np.ndarray, draw: int) -> np.ndarray:
        return self.logits(images, rows)


def scorer_for(
    model: Model | BlackBox, shape: tuple[int, ...], batch_size: int | None = None, devices: Devices = None
) -> Scorer:
    """A scorer for images of `shape` (H, W, C), whose batches hold at most `batch_size` of them."""
    if batch_size is not None and (not isinstance(batch_size, int | np.integer) or batch_size < 1):
        raise InputError(f"batch_size must be a whole number from 1, not {batch_size!r}")
    if isinstance(model, BlackBox):
        return BlackBoxScorer(model, batch_size or int(np.clip(BLACK_BOX_FLOATS // np.prod(shape), 1, 256)))
    return ModelScorer(model, shape, batch_size and int(batch_size), devices)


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

    def logits(self, images: Any, rows: np.ndarray, sent: Sent = len, model: Any = None) -> np.ndarray:
        logits = self._logits(self._scores(np.asarray(images), rows, sent))
        if model is None or not self.random:
            return logits
        return np.mean([logits, *(self.logits(images, rows) for _ in range(stochastic.SEARCH_DRAWS - 1))], 0)

    def _probe(self, images: np.ndarray, logits: np.ndarray) -> None:
        self.search_model, self.random = self.model, self.model.random  # finding out would cost queries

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


class Footprint(NamedTuple):
    """What a forward pass takes, in numbers."""

    activations: int  # all that it computes for one image
    widest: int  # the largest array among those
    weights: int
    layouts: frozenset[tuple[int, ...]]  # of its convolutions' inputs, as `lhs_spec`
    blocks_threads: bool


class ModelScorer(Scorer):
    """Pads batches to one of a few sizes, so that few shapes are compiled.

    On a CPU a batch is small enough to stay in the cache, and each core scores its own. On an accelerator
    it is as large as the compiled program's memory allows. It is halved if memory runs out.
    """

    model: Model

    def __init__(
        self, model: Model, shape: tuple[int, ...], batch_size: int | None, devices: Devices
    ) -> None:
        self.model, self.devices, self.plan = replicate(model, devices), devices, device_plan(devices)
        self.shape, self.footprint = shape, _footprint(self.model, shape)
        activations, widest, weights, *_ = self.footprint
        count = len(devices or [None])
        amortizing = AMORTIZATION * weights // activations
        # The most that are sure to fit, since not all activations are alive at once.
        self.safe_size = count * _power_below(self.plan.memory // (4 * activations * self.plan.streams))
        if self.plan.cache:
            wanted = min(max(self.plan.cache // (4 * widest), amortizing), LARGEST_CPU_BATCH)
            wanted = min(wanted, self.plan.memory // (4 * 4 * widest))  # a few such arrays at once
        else:
            wanted = min(self.plan.memory // (4 * 2 * widest), LARGEST_BATCH)  # a layer's input and output
        self.chosen = batch_size is not None  # by the user, and so a limit
        self.batch_size = batch_size or count * _power_below(max(wanted, 2))
        self._least_in_stream = max(amortizing // 16, LEAST_STREAM_FLOATS // activations, 2)
        self._measured = 0  # the largest size whose program is known to fit

    def streams_for(self, count: int) -> int:
        """Among how many threads to share this many images, so that each has a batch worth a call."""
        most = 1 if self.footprint.blocks_threads else self.plan.streams
        return int(np.clip(count // self._least_in_stream, 1, most))

    @property
    def sizes(self) -> list[int]:
        """The only batch sizes that are compiled, the largest first. Compiling costs more than padding."""
        sizes = [self.batch_size]
        while sizes[-1] // SIZE_RATIO >= SMALLEST_BATCH:
            sizes.append(sizes[-1] // SIZE_RATIO)
        is_heavy = len(sizes) == 1 and not self.chosen and self.batch_size > 2
        return sizes + [max(self.batch_size // SIZE_RATIO, 2)] * is_heavy

    def clean_logits(self, images: np.ndarray) -> np.ndarray:
        logits = self.logits(images, np.arange(len(images)))
        if self.model.probabilities is None and logits.any(0).all() and look_like_probabilities(logits):
            self.model = self.model.replace(probabilities=True)
            return to_logits(logits, True)
        return logits

    def logits(self, images: Any, rows: np.ndarray, sent: Sent = len, model: Any = None) -> np.ndarray:
        model = model or (self.search_model if self.depends_on_batch else self.model)
        sent(rows)

        def score(batch: np.ndarray) -> Array:
            return _logits(
                model, images[batch] if isinstance(images, np.ndarray) else _take(images, batch), self.devices
            )

        self._fit(size_for(len(rows), self.sizes))
        while True:
            size = size_for(len(rows), self.sizes)
            try:
                return map_batches(score, rows, size, pad=True, streams=self.streams_for(len(rows)))
            except jax.errors.JaxRuntimeError as error:
                if not out_of_memory(error) or size == 1:
                    raise
                self.batch_size = size // 2

    def _fit(self, size: int) -> None:
        def lower(size: int) -> Any:
            return _logits.lower(
                self.model, jax.ShapeDtypeStruct((size, *self.shape), jnp.float32), self.devices
            )

        if self.plan.accelerator and not self.chosen and size > max(self.safe_size, self._measured):
            self._measured = fitting_size(lower, size, self.devices)
            self.batch_size = self._measured if self._measured < size else self.batch_size

    def _probe(self, images: np.ndarray, logits: np.ndarray) -> None:
        """Score a batch of copies of one image, in a shape that is compiled already."""
        self.search_model, self.random = self.model, self.model.key is not None
        copies = np.zeros(size_for(len(images), self.sizes), int)
        again = self.logits(images, copies)
        if not self.random and stochastic.differ(again, logits[:1], ROUNDING):
            by_place = stochastic.differ(again, again[:1], HALF_ROUNDING)
            self.random = by_place or stochastic.differ(self.logits(images, copies), again, ROUNDING)
            self.depends_on_batch = not self.random
        if self.random or self.depends_on_batch:
            self.search_model = (stochastic.averaged if self.random else stochastic.one_at_a_time)(self.model)
        if self.plan.search_precision != "highest" and not self.random:
            some = images[:PROBED_IMAGES][: self.batch_size]
            fast = _logits(self.search_model, some, None, self.plan.search_precision)
            errors = np.abs(fast - self.logits(some, np.arange(len(some))))
            self.slack = PRECISION_SLACK * float(np.nan_to_num(errors, posinf=0).max())

    def _one_draw(self, images: np.ndarray, rows: np.ndarray, draw: int) -> np.ndarray:
        if self.model.key is not None:
            return self.logits(
                images, rows, model=self.model.replace(key=jax.random.fold_in(self.model.key, draw))
            )
        # The noise may follow an image's place in the batch, so each draw moves it on.
        order = np.roll(np.resize(rows, max(len(rows), stochastic.VERDICT_DRAWS)), draw)
        return np.roll(self.logits(images, order), -draw, 0)[: len(rows)]


@functools.partial(jax.jit, static_argnames=("devices", "precision"))
def _logits(model: Model, images: Array, devices: Devices = None, precision: str = "highest") -> Array:
    with search_precision(precision):
        return spread(lambda batch, model: model.logits(batch), devices)(images, model)


@jax.jit
def _take(images: Array, rows: Array) -> Array:
    return images.at[rows].get(mode="promise_in_bounds")


def _footprint(model: Model, shape: tuple[int, ...]) -> Footprint:
    """Read from the traced program. What a second image adds is an image's own, and the rest the weights'."""
    try:
        one, two = (
            _logits.trace(model, jax.ShapeDtypeStruct((n, *shape), jnp.float32)).jaxpr for n in (1, 2)
        )
    except InputError:
        raise
    except Exception as error:
        cause = f"{type(error).__name__}: {error}".splitlines()[0]
        raise InputError(f"the model can't be traced on images of shape {shape}: {cause}") from error
    pixels = math.prod(shape)
    single, double = list(intermediate_sizes(one)), list(intermediate_sizes(two))
    # The largest size that two images make more frequent is that of their largest array.
    widest = max([2 * pixels, *(Counter(double) - Counter(single))]) // 2
    weights = sum(getattr(each, "size", 0) for each in (*one.in_avals, *one.consts)) - pixels
    convolutions = (each for each in equations(one) if each.primitive.name == "conv_general_dilated")
    layouts = frozenset(tuple(each.params["dimension_numbers"].lhs_spec) for each in convolutions)
    return Footprint(max(sum(double) - sum(single), pixels), widest, weights, layouts, blocks_threads(two))


def _power_below(number: int) -> int:
    return 1 << max(int(number).bit_length() - 1, 0)
