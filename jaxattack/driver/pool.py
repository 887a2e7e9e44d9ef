"""Continuous batching, as in Orca (Yu et al., 2022): a lane attacks one image, then takes the next."""

import math
import sys
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from jaxattack.attacks.base import Found, ScoreAttack
from jaxattack.driver import lanes
from jaxattack.driver.lanes import Task
from jaxattack.driver.scoring import SIZE_RATIO, ModelScorer, Scorer, count_in, size_for
from jaxattack.driver.stochastic import SEARCH_DRAWS
from jaxsweep.devices import blocks_threads, fitting_size, out_of_memory, working_bytes

IDLE = -1
REFILL_GROUPS = 8  # lanes are refilled an eighth of the pool at a time
GENERATION_BATCHES = (
    8  # that a generation scored from the host fills, so that its short last one costs little
)
OVERSIZE = 4  # batches that one lane's generation may amount to, and still be scored in the compiled call
MOST_STEPS = 32  # in one call on a CPU, so that Ctrl-C and time limits are heard
LOOPED_FLOATS = (
    2**23
)  # that a full batch computes; beyond it, a return to the host costs nothing in comparison
LEAST_SHRUNK_FLOATS = 2**16  # that a step computes: a still smaller pool would never repay its compilation
CHANNELS_LAST = (0, 3, 1, 2)  # inside a loop, XLA's CPU convolution is slow in any other layout


class Finished(NamedTuple):
    """Lanes that have ended."""

    rows: np.ndarray  # which tasks
    found: Found
    margins: np.ndarray  # as the search saw them, or NaN


def take(tasks: Any, rows: Any) -> Any:
    return jax.tree.map(lambda leaf: leaf[rows], tasks)


class Pool:
    """Attacks the rows `waiting` of `tasks`, whose leaves are NumPy arrays, with `model`.

    It adds each image that the model scores to that row's entry in `queries`.
    """

    def __init__(self, key: Array, scorer: Scorer, model: Any, tasks: Task, queries: np.ndarray) -> None:
        self.key, self.scorer, self.model, self.tasks, self.queries = key, scorer, model, tasks, queries
        self.population, self.most_lanes, self.share = 1, sys.maxsize, 1.0
        if scores := isinstance(tasks.method, ScoreAttack):
            traceable = model if isinstance(scorer, ModelScorer) else None
            generation = lanes.generation_of.eval_shape(key, traceable, take(tasks, 0))
            self.population, self.share = generation.population, generation.share
            self.most_lanes = working_bytes(scorer.devices) // generation.lane_bytes
        self.call: lanes.Stepping | None = None  # None if the host has the candidates scored
        if isinstance(scorer, ModelScorer) and self._fits_a_call(scorer):
            activations, layouts = scorer.footprint.activations, scorer.footprint.layouts
            light = scorer.batch_size * activations <= LOOPED_FLOATS
            looped = scorer.plan.accelerator or (light and layouts <= ({CHANNELS_LAST} if scores else set()))
            self.call = lanes.Stepping(looped, scorer.plan.search_precision, scorer.devices)

    def _fits_a_call(self, scorer: ModelScorer) -> bool:
        """Whether one lane's generation may be scored at once."""
        if scorer.chosen or scorer.plan.accelerator:
            return self.population <= scorer.batch_size
        return self.share < 1 or self.population <= OVERSIZE * scorer.batch_size

    def streams_for(self, count: int) -> int:
        """Among how many copies of this pool, each on a thread, to share `count` rows."""
        if not (self.call and isinstance(self.scorer, ModelScorer)):
            return 1
        streams = min(self.scorer.streams_for(count * self.population), count)
        blocked = streams > 1 and blocks_threads(
            self._traced(self._sizes(math.ceil(count / streams))[0]).jaxpr
        )
        return 1 if blocked else streams

    def run(self, waiting: np.ndarray, count: int) -> Iterator[list[Finished]]:
        """After each call of the device, yields what has ended. The pool is sized for `count` rows."""
        self.waiting, self.rows = waiting, np.full(0, IDLE)
        self.ended: list[Finished] = []  # still on the device
        self.sizes = self._sizes(count)
        self._start(self.sizes[0])
        while len(self.waiting) or (self.rows != IDLE).any():
            try:
                self._refill()
                self._shrink()
                ended, finished = self._steps() if self.call else (self._generation(), [])
                self._collect(np.flatnonzero(ended & (self.rows != IDLE)))
            except jax.errors.JaxRuntimeError as error:
                if not out_of_memory(error) or len(self.rows) == 1:
                    raise
                self._start(len(self.rows) // 2)
                continue
            yield self._trim(finished) if self.call else self.flush()

    def flush(self) -> list[Finished]:
        """What has ended and is not yet yielded."""
        finished, self.ended = jax.device_get(self.ended), []
        return self._trim(finished)

    def _sizes(self, count: int) -> list[int]:
        """The sizes to run at: the first for `count` rows, and the others for the last few."""
        scorer, batch = self.scorer, self.scorer.batch_size
        if not (self.call and isinstance(scorer, ModelScorer)):
            wanted = min(math.ceil(GENERATION_BATCHES * batch / self.population), batch, self.most_lanes)
            size = max(min(wanted, 1 << (count - 1).bit_length()), 1)
            self.group = math.ceil(size / REFILL_GROUPS)
            return [size]
        each, least = self.population * (SEARCH_DRAWS if scorer.random else 1), len(scorer.devices or [None])
        # A window costs a share of an image, so more of them make a batch.
        cost = each if scorer.chosen else max(round(each * self.share), 1)
        sizes = sorted(
            {max(min(size // cost, self.most_lanes), least) for size in scorer.sizes}, reverse=True
        )
        # An accelerator takes about as long for a pool that is partly idle, and two turns twice as long.
        holding = min((size for size in sizes if size >= count), default=sizes[0])
        size = holding if scorer.plan.accelerator else size_for(count, sizes)
        # A gradient keeps the activations, and adds as many.
        if scorer.plan.accelerator and not scorer.chosen and 2 * size * each > scorer.safe_size:
            size = fitting_size(lambda size: self._traced(size).lower(), size, scorer.devices)
        # Lanes are begun and collected in groups of one size, which two neighbouring pool sizes share.
        self.group = math.ceil(min(sizes[0], SIZE_RATIO * size) / REFILL_GROUPS)
        worthwhile = max(LEAST_SHRUNK_FLOATS // scorer.footprint.activations, batch // 16 if each > 1 else 0)
        return [size, *(smaller for smaller in sizes if smaller < size and smaller * each >= worthwhile)]

    def _traced(self, size: int) -> Any:
        tasks = jax.tree.map(
            lambda leaf: jax.ShapeDtypeStruct((size, *leaf.shape[1:]), leaf.dtype), self.tasks
        )
        fresh = lanes.begin.eval_shape(self.key, self.model, tasks)
        return lanes.advance.trace(
            *fresh, np.zeros(size, bool), self.model, np.zeros(3, np.float32), self.call
        )

    def _start(self, size: int) -> None:
        """Begin with `size` idle lanes. Rows that were under way start again, and draw what they drew."""
        lost = [self.rows[self.rows != IDLE], *(each.rows for each in self.ended)]
        self.waiting, self.rows, self.ended = np.concatenate([*lost, self.waiting]), np.full(size, IDLE), []
        self.group = min(self.group, size)
        self.lanes: Any = None

    def _due(self) -> int:
        """How many idle lanes call for a refill or, once no row waits, for the next smaller size."""
        size = len(self.rows)
        if len(self.waiting):
            return math.ceil(size / REFILL_GROUPS)
        return size - next((smaller for smaller in self.sizes if smaller < size), 0)

    def _refill(self) -> None:
        model = self.model if self.call else None
        while len(self.waiting) and len(idle := np.flatnonzero(self.rows == IDLE)) >= self._due():
            rows = self.waiting[: min(self.group, len(idle))]
            fresh = lanes.begin(self.key, model, take(self.tasks, np.resize(rows, self.group)))
            if self.lanes is None:
                self.lanes = lanes.select(fresh, np.arange(len(self.rows)) % self.group)
            else:  # slots past the end are dropped
                slots = np.concatenate(
                    [idle[: len(rows)], len(self.rows) + np.arange(self.group - len(rows))]
                )
                self.lanes = lanes.place(self.lanes, slots, fresh)
            self.rows[idle[: len(rows)]], self.waiting = rows, self.waiting[len(rows) :]

    def _shrink(self) -> None:
        while not len(self.waiting) and np.count_nonzero(self.rows == IDLE) >= (due := self._due()):
            kept = np.argsort(self.rows == IDLE, kind="stable")[: len(self.rows) - due]
            self.lanes, self.rows = lanes.select(self.lanes, kept), self.rows[kept]

    def _steps(self) -> tuple[np.ndarray, list[Finished]]:
        """Step until a refill or a smaller size is due. The one transfer also brings what ended before."""
        assert isinstance(self.scorer, ModelScorer)
        size, fewest = len(self.rows), self.scorer.plan.steps_per_call
        until = np.array([fewest, max(fewest, MOST_STEPS), (self._due() - 0.5) / size], np.float32)
        states, ended = lanes.advance(*self.lanes, self.rows == IDLE, self.model, until, self.call)
        self.lanes = self.lanes._replace(states=states)
        fetched, self.ended = jax.device_get((ended, self.ended)), []
        return fetched

    def _generation(self) -> np.ndarray:
        """Ask every lane, score the live candidates in full batches, and tell."""
        states, candidates, counts = lanes.propose(*self.lanes, self.scorer.devices)
        self.lanes = self.lanes._replace(states=states)
        paid = (np.arange(self.population) < np.asarray(counts)[:, None]) & (self.rows != IDLE)[:, None]
        if not paid.any():
            return np.ones(len(self.rows), bool)
        sent = count_in(self.queries, np.repeat(self.rows, self.population))
        scored = self.scorer.logits(candidates, np.flatnonzero(paid), sent, self.model)
        logits = np.zeros((*paid.shape, scored.shape[1]), np.float32)
        logits[paid] = scored
        states, ended = lanes.absorb(*self.lanes, candidates, logits, self.scorer.devices)
        self.lanes = self.lanes._replace(states=states)
        return np.asarray(ended)

    def _collect(self, slots: np.ndarray) -> None:
        group = self.group
        for start in range(0, len(slots), group):
            some = slots[start : start + group]
            self.ended.append(Finished(self.rows[some], *lanes.found(self.lanes, np.resize(some, group))))
            self.rows[some] = IDLE

    def _trim(self, padded: list[Finished]) -> list[Finished]:
        finished = [jax.tree.map(lambda leaf, each=each: leaf[: len(each.rows)], each) for each in padded]
        for rows, found, _ in finished:
            self.queries[rows] = 1 + found.queries
        return finished
