"""Continuous batching, as in Orca (Yu et al., 2022): a lane attacks one image, then takes the next."""

import dataclasses
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from jaxattack.attacks.base import Attack, Found, Goal, ScoreAttack
from jaxattack.driver import lanes
from jaxattack.driver.scoring import SMALLEST_BATCH, ModelScorer, Scorer, count_in
from jaxsweep.devices import even_size, round_up, working_bytes

IDLE = -1
REFILL_GROUPS = 8  # lanes are refilled an eighth of the pool at a time
GENERATION_BATCHES = 8  # model batches that a generation should fill, so that its short last one costs little
ACCELERATOR_STEPS = 8  # steps in one call; on a CPU, a convolution's gradient is far slower inside a loop
PIPELINE_DEPTH = 8  # generations of one candidate that a light model runs before the host waits for it
LIGHT_MODEL = 32  # activations a pixel, under which idle lanes cost as much as scoring the live ones


class Finished(NamedTuple):
    """Lanes that have ended."""

    rows: np.ndarray  # which images
    found: Found
    margins: np.ndarray  # as the search saw them, or NaN


@dataclasses.dataclass
class Pool:
    """Attacks the rows `waiting` of `goals`, a Goal of NumPy arrays. Row i draws from key `first + i`.

    It adds each image that the model scores to that row's entry in `queries`.
    """

    key: Array
    scorer: Scorer
    goals: Goal
    method: Attack
    waiting: np.ndarray
    first: int
    queries: np.ndarray

    def __post_init__(self) -> None:
        scorer, goals = self.scorer, self.goals
        self.method, self.devices = jax.device_put(self.method), scorer.devices
        self.model: Any = scorer.model if isinstance(scorer, ModelScorer) else None
        self.light = scorer.activations <= LIGHT_MODEL * goals.image[0].size
        size = self._size()
        self.rows = np.full(size, IDLE)
        self.group = math.ceil(size / REFILL_GROUPS) if size < len(goals.image) else size
        self.lanes: Any = None

    def run(self) -> Iterator[Finished]:
        while len(self.waiting) or (self.rows != IDLE).any():
            self._refill()
            self._shrink()
            ended = self._generation() if isinstance(self.method, ScoreAttack) else self._steps()
            slots = np.flatnonzero(ended & (self.rows != IDLE))
            group = math.ceil(len(self.rows) / REFILL_GROUPS)
            for start in range(0, len(slots), group):
                yield self._collect(slots[start : start + group], group)

    def _size(self) -> int:
        count, batch = len(self.goals.image), self.scorer.batch_size
        if not isinstance(self.method, ScoreAttack):
            return min(_rounded(even_size(count, batch)), batch)
        goal = jax.tree.map(lambda leaf: leaf[0], self.goals)
        state, candidates, _ = lanes.first_generation.eval_shape(self.key, goal, self.method)
        lane_bytes = sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves((state, candidates)))
        wanted = math.ceil(GENERATION_BATCHES * batch / candidates.shape[0])
        return max(min(wanted, batch, working_bytes(self.devices) // lane_bytes, _rounded(count)), 1)

    def _refill(self) -> None:
        while len(self.waiting) and len(idle := np.flatnonzero(self.rows == IDLE)) >= self.group:
            rows, self.waiting = self.waiting[: self.group], self.waiting[self.group :]
            padded = np.resize(rows, self.group)
            goals = jax.tree.map(lambda leaf, padded=padded: leaf[padded], self.goals)
            fresh = lanes.begin(self.key, self.first + padded, self.model, goals, self.method)
            if self.lanes is None:
                self.lanes = lanes.select(fresh, np.arange(len(self.rows)) % self.group)
            else:
                self.lanes = lanes.place(self.lanes, idle[: self.group], fresh)
            self.rows[idle[: len(rows)]] = rows

    def _shrink(self) -> None:
        """Drop idle lanes once no image waits. Each new size compiles, so only where idle lanes cost."""
        if len(self.waiting) or (isinstance(self.method, ScoreAttack) and not self.light):
            return
        size, live = len(self.rows), np.count_nonzero(self.rows != IDLE)
        while live <= (smaller := round_up(math.ceil(size / 2), SMALLEST_BATCH)) < size:
            size = smaller
        if size < len(self.rows):
            kept = np.argsort(self.rows == IDLE, kind="stable")[:size]
            self.lanes, self.rows = lanes.select(self.lanes, kept), self.rows[kept]

    def _steps(self) -> np.ndarray:
        steps = 1 if jax.default_backend() == "cpu" else ACCELERATOR_STEPS
        states, ended = lanes.advance(*self.lanes, self.model, self.method, steps, self.devices)
        self.lanes = self.lanes._replace(states=states)
        return np.asarray(ended)

    def _generation(self) -> np.ndarray:
        """Ask every lane, score the live candidates in full batches, and tell."""
        states, candidates, counts = lanes.propose(*self.lanes, self.method, self.devices)
        if self.light and len(candidates) == len(self.rows):
            return self._pipeline(states, candidates)
        paid = np.arange(len(candidates) // len(self.rows)) < np.asarray(counts)[:, None]
        paid[self.rows == IDLE] = False
        if not paid.any():
            self.lanes = self.lanes._replace(states=states)
            return np.ones(len(self.rows), bool)
        owners = np.repeat(self.rows, paid.shape[1])
        scored = self.scorer.logits(candidates, np.flatnonzero(paid), count_in(self.queries, owners))
        logits = np.zeros((*paid.shape, scored.shape[1]), np.float32)
        logits[paid] = scored
        states, ended = lanes.absorb(states, self.lanes.goals, candidates, logits, self.method, self.devices)
        self.lanes = self.lanes._replace(states=states)
        return np.asarray(ended)

    def _pipeline(self, states: Any, candidates: Array) -> np.ndarray:
        """Several generations without waiting for any: `absorb` ignores the lanes that end on the way."""
        live, goals = np.flatnonzero(self.rows != IDLE), self.lanes.goals
        size = min(round_up(len(live), 16 if len(live) <= 128 else 32), len(self.rows))
        slots = jax.device_put(np.resize(live, size))
        for depth in range(PIPELINE_DEPTH):
            if depth:
                states, candidates, _ = lanes.propose(states, goals, self.method, self.devices)
            logits = lanes.logits_at(self.model, candidates, slots, self.devices)
            states, ended = lanes.absorb(states, goals, candidates, logits, self.method, self.devices)
        self.lanes = self.lanes._replace(states=states)
        return np.asarray(ended)

    def _collect(self, slots: np.ndarray, group: int) -> Finished:
        padded = jax.device_get(lanes.found(self.lanes, np.resize(slots, group), self.method))
        found, margins = jax.tree.map(lambda leaf: leaf[: len(slots)], padded)
        rows = self.rows[slots]
        self.rows[slots], self.queries[rows] = IDLE, 1 + found.queries
        return Finished(rows, found, margins)


def _rounded(size: int) -> int:
    """Sets of about the same size share their compiled code."""
    return round_up(size, SMALLEST_BATCH) if size > SMALLEST_BATCH else 1 << (size - 1).bit_length()
