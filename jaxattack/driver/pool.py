"""Continuous batching, as in Orca (Yu et al., 2022): a lane attacks one image, then takes the next."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from jaxattack.attacks.base import Found, ScoreAttack
from jaxattack.driver import lanes
from jaxattack.driver.lanes import Task
from jaxattack.driver.scoring import ModelScorer, Scorer, count_in
from jaxattack.driver.stochastic import SEARCH_DRAWS
from jaxsweep.devices import even_size, fitting_size, out_of_memory, working_bytes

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
        self.population, self.most_lanes = 1, len(queries)
        if scores := isinstance(tasks.method, ScoreAttack):
            state, candidates, _ = lanes.first_generation.eval_shape(key, take(tasks, 0))
            lane_bytes = sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves((state, candidates)))
            self.population, self.most_lanes = (
                candidates.shape[0],
                working_bytes(scorer.devices) // lane_bytes,
            )
        self.call: lanes.Call | None = None  # None if the host has the candidates scored
        if isinstance(scorer, ModelScorer) and self.population <= scorer.batch_size * (
            1 if scorer.chosen or scorer.plan.accelerator else OVERSIZE
        ):
            activations, _, _, layouts = scorer.footprint
            light = scorer.batch_size * activations <= LOOPED_FLOATS
            looped = scorer.plan.accelerator or (light and layouts <= ({CHANNELS_LAST} if scores else set()))
            self.call = lanes.Call(looped, scorer.plan.search_precision, scorer.devices)

    def streams_for(self, count: int) -> int:
        """Among how many copies of this pool, each on a thread, to share `count` rows."""
        if self.call and isinstance(self.scorer, ModelScorer):
            return min(self.scorer.streams_for(count * self.population), count)
        return 1

    def run(self, waiting: np.ndarray, count: int) -> Iterator[list[Finished]]:
        """After each call of the device, yields what has ended. The pool is sized for `count` rows."""
        self.waiting, self.rows = waiting, np.full(0, IDLE)
        self.ended: list[Finished] = []  # still on the device
        self._start(self._size(count))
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

    def _size(self, count: int) -> int:
        scorer, batch = self.scorer, self.scorer.batch_size
        if not (self.call and isinstance(scorer, ModelScorer)):
            wanted = min(math.ceil(GENERATION_BATCHES * batch / self.population), batch)
            return max(min(wanted, self.most_lanes, 1 << (count - 1).bit_length()), 1)
        each = self.population * (SEARCH_DRAWS if scorer.random else 1)
        most = max(min(batch // each, self.most_lanes if each > 1 else batch), len(scorer.devices or [None]))
        size = min(
            scorer.padded_size(even_size(count, most)),
            most,
            1 << (count - 1).bit_length() if each > 1 else most,
        )
        # A gradient keeps the activations, and adds as many.
        if scorer.plan.accelerator and not scorer.chosen and 2 * size * each > scorer.safe_size:
            return fitting_size(self._lowered, size, scorer.devices)
        return size

    def _lowered(self, size: int) -> Any:
        tasks = jax.tree.map(
            lambda leaf: jax.ShapeDtypeStruct((size, *leaf.shape[1:]), leaf.dtype), self.tasks
        )
        fresh = lanes.begin.eval_shape(self.key, self.model, tasks)
        return lanes.advance.lower(
            *fresh, np.zeros(size, bool), self.model, np.zeros(3, np.float32), self.call
        )

    def _start(self, size: int) -> None:
        """Begin with `size` idle lanes. Rows that were under way start again, and draw what they drew."""
        lost = [self.rows[self.rows != IDLE], *(each.rows for each in self.ended)]
        self.waiting, self.rows, self.ended = np.concatenate([*lost, self.waiting]), np.full(size, IDLE), []
        self.group = math.ceil(size / REFILL_GROUPS) if size < len(self.waiting) else size
        self.lanes: Any = None

    def _refill(self) -> None:
        model = self.model if self.call else None
        while len(self.waiting) and len(idle := np.flatnonzero(self.rows == IDLE)) >= self.group:
            rows = self.waiting[: self.group]
            fresh = lanes.begin(self.key, model, take(self.tasks, np.resize(rows, self.group)))
            if self.lanes is None:
                self.lanes = lanes.select(fresh, np.arange(len(self.rows)) % self.group)
            else:
                self.lanes = lanes.place(self.lanes, idle[: self.group], fresh)
            self.rows[idle[: len(rows)]], self.waiting = rows, self.waiting[self.group :]

    def _smaller(self, size: int) -> int:
        """The size that a pool of `size` shrinks to next, or 0. Each size compiles, so there are few."""
        if not (self.call and isinstance(self.scorer, ModelScorer)) or size == 1:
            return 0
        smaller = 1 << (size * 2 // 3).bit_length() - 1
        least = max(self.scorer.smallest, self.scorer.batch_size // 16 if self.population > 1 else 0)
        return smaller if smaller * self.population >= least else 0

    def _shrink(self) -> None:
        """Drop idle lanes once no row waits."""
        size, live = len(self.rows), np.count_nonzero(self.rows != IDLE)
        while not len(self.waiting) and live <= self._smaller(size):
            size = self._smaller(size)
        if size < len(self.rows):
            kept = np.argsort(self.rows == IDLE, kind="stable")[:size]
            self.lanes, self.rows = lanes.select(self.lanes, kept), self.rows[kept]

    def _steps(self) -> tuple[np.ndarray, list[Finished]]:
        """Step until a refill or a smaller size is due. The one transfer also brings what ended before."""
        assert isinstance(self.scorer, ModelScorer)
        size, fewest = len(self.rows), self.scorer.plan.steps_per_call
        due = self.group if len(self.waiting) else size - self._smaller(size)
        until = np.array([fewest, max(fewest, MOST_STEPS), (due - 0.5) / size], np.float32)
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
        group = math.ceil(len(self.rows) / REFILL_GROUPS)
        for start in range(0, len(slots), group):
            some = slots[start : start + group]
            self.ended.append(Finished(self.rows[some], *lanes.found(self.lanes, np.resize(some, group))))
            self.rows[some] = IDLE

    def _trim(self, padded: list[Finished]) -> list[Finished]:
        finished = [jax.tree.map(lambda leaf, each=each: leaf[: len(each.rows)], each) for each in padded]
        for rows, found, _ in finished:
            self.queries[rows] = 1 + found.queries
        return finished
