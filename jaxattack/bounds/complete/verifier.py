"""Decide whether every output of a function is positive throughout a region.

CROWN goes first. What it leaves is reduced to its unstable neurons, whose bounds α-CROWN tightens, and then
split by branch and bound. Gradient steps from the open subproblems' solutions look for a counterexample.
A property that needs only one of several outputs to be positive is stated with their maximum.
"""

import dataclasses
import math
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxattack.bounds.complete import branching, dual
from jaxattack.bounds.complete.dual import PrimalDual
from jaxattack.bounds.complete.packing import Packed, Shape, pack
from jaxattack.bounds.complete.reduction import Function, reduce, reduced_bytes, survey
from jaxattack.bounds.plan import BoundOptions
from jaxattack.bounds.propagation import in_full_precision
from jaxattack.bounds.regions import Region
from jaxsweep.devices import device_plan

CPU_BATCH, ACCELERATOR_BATCH = 32, 512  # subproblems; on a CPU more would leave the cache
DEPTH = 64  # the stack holds this many batches, if memory allows
NEURON_STEPS, ROOT_STEPS = 8, 20  # of α-CROWN, for a hidden neuron and for an output
CALL_SECONDS = 0.4  # by the device's nominal speed, between looks at the clock and attacks
STARTS, ATTACK_STEPS = 8, 16  # of an attack: few, since the starts are good and a new one follows each call
FIRST_RATES, LAST_RATE = (0.5, 0.03, 0.15), 0.04  # of ε: to leave a start, or to polish it; and of the first
FIRST_ROUNDS = 16  # of the first call; each later one has twice as many
MOST_ABANDONED = 32  # subproblems; after the first there is no proof, only the hope of a counterexample


@dataclasses.dataclass(frozen=True)
class Budget:
    """When a search gives up. Compilation counts only towards the `deadline`."""

    seconds: float = math.inf
    work: float = math.inf  # floating-point operations, by a count that is the same in every run
    deadline: float = math.inf  # by `time.monotonic`
    stop: threading.Event = dataclasses.field(default_factory=threading.Event)  # for another thread to set


class Decision(NamedTuple):
    status: str  # "proved", "broken", "timeout" (the budget ran out) or "unknown" (more would not help)
    point: np.ndarray | None = None  # the counterexample
    bound: float = -math.inf  # the least lower bound of an output before any split
    subproblems: int = 0
    work: float = 0.0


Search = Callable[[Budget], Decision]


@dataclasses.dataclass
class Verifier:
    """Decides one problem after another, in as few compiled shapes as it can.

    Args:
        slack: How far below 0 an output must be at a counterexample.
        options: How CROWN bounds the hidden layers, and the memory for one search.
    """

    slack: float = 0.0
    options: BoundOptions = dataclasses.field(default_factory=BoundOptions)
    shapes: list[Shape] = dataclasses.field(default_factory=list)
    compiled: dict[Shape, set] = dataclasses.field(default_factory=dict)  # the functions called in each

    def prepare(self, function: Function, centre: Array, region: Region) -> Search:
        """The search for one problem. It may run on any thread; calls of `prepare` itself must not overlap.

        Args:
            function: From one array to the outputs. A `jax.tree_util.Partial`, whose arguments are traced.
            centre: An input.
            region: The allowed changes to it.
        """
        found = survey(function, centre, region, self.options)
        bounds = np.asarray(found.bounds)
        if (bounds > 0).all():
            return lambda _: Decision("proved", bound=float(bounds.min()))
        memory = int(self.options.memory or device_plan().memory)
        attack = _CounterexampleSearch(function, centre, region, self.slack)
        if np.isfinite(bounds).all() and reduced_bytes(found, centre.size) <= memory // 2:
            layers = reduce(function, centre, region, found)
            problem, shape = pack(layers, region, centre.shape, self.shapes)
            compiled = self.compiled.setdefault(shape, set())
            return _BranchAndBound(problem, shape, layers[-1].indices, attack, memory // 2, compiled).run
        outputs = np.resize(np.argsort(bounds)[: np.sum(~(bounds > 0))], STARTS)

        def only_attack(_: Budget) -> Decision:
            point = attack.checked(*attack.start(np.zeros((STARTS, centre.size), np.float32), outputs))
            return Decision("unknown" if point is None else "broken", point, float(bounds.min()))

        return only_attack


class _CounterexampleSearch(NamedTuple):
    function: Function
    centre: Array
    region: Region
    slack: float

    def start(self, changes: np.ndarray, outputs: np.ndarray) -> tuple[Array, Array]:
        """The least value near these flat changes, each of which is to lower one output, and where it is."""
        return _descend(self.function, self.centre, self.region, changes, outputs)

    def checked(self, value: Array, point: Array) -> np.ndarray | None:
        """The point, if it is a counterexample."""
        return np.asarray(point) if np.asarray(value) < -self.slack else None


@jax.jit
@in_full_precision
def _descend(
    function: Function, centre: Array, region: Region, starts: Array, outputs: Array
) -> tuple[Array, Array]:
    """Projected steepest descent with shrinking steps. Gives the least output met, and where."""
    low, high = region.interval(centre.shape)
    reach = jnp.minimum(high - low, region.epsilon)

    def descend(start: Array, output: Array, first_rate: Array) -> tuple[Array, Array]:
        def aimed(change: Array) -> tuple[Array, Array]:
            values = function(centre + change).ravel()
            return values[output], values.min()

        def step(change: Array, rate: Array) -> tuple[Array, tuple[Array, Array]]:
            gradient, least = jax.grad(aimed, has_aux=True)(change)
            blocked = jnp.where(gradient > 0, change <= low, change >= high)
            direction = region.norm.steepest(jnp.where(blocked, 0, gradient))
            return region.project(change - rate * reach * direction), (least, change)

        rates = first_rate * jnp.geomspace(1, LAST_RATE, ATTACK_STEPS)
        return lax.scan(step, region.project(start.reshape(centre.shape)), rates)[1]

    values, changes = jax.vmap(descend)(starts, outputs, jnp.resize(jnp.array(FIRST_RATES), (len(starts),)))
    best = jnp.nan_to_num(values, nan=jnp.inf).argmin()
    return values.ravel()[best], centre + lax.collapse(changes, 0, 2)[best]


class _BranchAndBound:
    """The host's part of one search: it keeps the clock, and attacks between compiled calls."""

    def __init__(
        self,
        problem: Packed,
        shape: Shape,
        outputs: np.ndarray,
        attack: _CounterexampleSearch,
        memory: int,
        compiled: set,
    ) -> None:
        self.problem, self.outputs, self.attack, self.compiled = problem, outputs, attack, compiled
        plan, row_bytes = device_plan(), 4 * (shape.sizes[0] + 3 * sum(shape.sizes[1:]))
        self.batch = ACCELERATOR_BATCH if plan.accelerator else CPU_BATCH
        self.capacity = int(np.clip(memory // row_bytes, 4 * self.batch, DEPTH * self.batch))
        self.step_work = 2.0 * shape.work * self.batch
        round_seconds = branching.STEPS * self.step_work * plan.streams / plan.flops
        self.most_rounds = math.ceil(CALL_SECONDS / round_seconds)
        self.starts = np.cumsum([0, *shape.sizes[1:]])  # of each layer's neurons
        self.work, self.solved, self.bounds = 0.0, 0, np.full(len(outputs), -np.inf, np.float32)
        self.budget, self.began, self.compiling = Budget(), 0.0, 0.0

    def run(self, budget: Budget) -> Decision:
        self.budget, self.began = budget, time.monotonic()
        try:
            status, point = self._search(), None
        except _Stop as stop:
            status, point = stop.args
        return Decision(status, point, float(self.bounds.min()), self.solved, self.work)

    def _search(self) -> str:
        left = np.arange(len(self.outputs))
        for _ in self._roots(left, NEURON_STEPS):  # many problems end here, before the costly tightening
            pass
        left = np.flatnonzero(~(self.bounds > 0))
        for number in range(1, len(self.problem.layers) - 1) if left.size else ():
            self._tighten(number)
        abandoned = [self._branch(*roots) for roots in self._roots(left, ROOT_STEPS)]
        return "unknown" if any(abandoned) else "proved"

    def _call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """A compiled call, if the budget allows. The first in each shape may compile, and is not timed."""
        now, budget = time.monotonic(), self.budget
        late = now > min(budget.deadline, self.began + self.compiling + budget.seconds)
        if late or self.work > budget.work or budget.stop.is_set():
            raise _Stop("timeout", None)
        first, result = function not in self.compiled, function(*arguments)
        if first:
            self.compiling += time.monotonic() - now
            self.compiled.add(function)
        return result

    def _bound(self, neurons: np.ndarray, signs: np.ndarray, steps: int) -> tuple[np.ndarray, PrimalDual]:
        filled = np.resize(np.int32(neurons), self.batch), np.resize(np.float32(signs), self.batch)
        bounds, iterate = self._call(dual.bound_neurons, self.problem, *filled, steps)
        self.work += steps * self.step_work
        return np.asarray(bounds)[: len(neurons)], iterate

    def _roots(self, outputs: np.ndarray, steps: int) -> Iterator[tuple[PrimalDual, np.ndarray, np.ndarray]]:
        """Bound and attack these outputs. Yields each batch that isn't proved, padded with proved ones."""
        for first in range(0, len(outputs), self.batch):
            some = outputs[first : first + self.batch]
            bounds, roots = self._bound(self.starts[-2] + some, np.ones(len(some)), steps)
            self.bounds[some] = bounds = np.maximum(bounds, self.bounds[some])
            if not (bounds > 0).all():
                bounds = np.pad(bounds, (0, self.batch - len(some)), constant_values=np.inf)
                some = np.resize(some, self.batch).astype(np.int32)
                self._attack(np.asarray(roots.change).T, some, bounds)
                yield roots, some, bounds

    def _attack(self, changes: np.ndarray, outputs: np.ndarray, bounds: np.ndarray) -> None:
        lowest = np.resize(np.argsort(bounds)[: max(np.sum(bounds <= 0), 1)], STARTS)
        starts = changes[lowest][:, np.asarray(self.problem.input_places)], self.outputs[outputs[lowest]]
        point = self.attack.checked(*self._call(_CounterexampleSearch.start, self.attack, *starts))
        if point is not None:
            raise _Stop("broken", point)

    def _tighten(self, number: int) -> None:
        """α-CROWN's bounds on one layer's ReLUs. The side nearer 0 goes first: it may settle the neuron."""
        layers = list(self.problem.layers)
        if layers[number].lines is not None:
            return
        lower, upper = (np.array(end)[:, 0] for end in (layers[number].lower, layers[number].upper))
        nearer = np.where(-lower < upper, 1, -1)
        for signs in (nearer, -nearer):
            unstable = np.flatnonzero((lower < 0) & (upper > 0))
            for first in range(0, len(unstable), self.batch):
                some = unstable[first : first + self.batch]
                bounds, _ = self._bound(self.starts[number] + some, signs[some], NEURON_STEPS)
                lower[some] = np.where(signs[some] > 0, np.maximum(lower[some], bounds), lower[some])
                upper[some] = np.where(signs[some] < 0, np.minimum(upper[some], -bounds), upper[some])
        ends = jax.device_put((lower[:, None], upper[:, None]))
        layers[number] = layers[number]._replace(lower=ends[0], upper=ends[1])
        self.problem = self.problem._replace(layers=layers)

    def _branch(self, roots: PrimalDual, outputs: np.ndarray, bounds: np.ndarray) -> bool:
        """Close every branch under these roots. Returns whether any had to be abandoned."""
        if len(self.problem.layers) == 1:  # the function is linear here, so the bounds are its least values
            return True
        tree = self._call(branching.plant, roots, outputs, bounds, self.capacity)
        rounds, before = FIRST_ROUNDS, self.solved
        while True:
            rounds = min(rounds, self.most_rounds)
            tree = self._call(branching.grow, self.problem, tree, rounds)
            size, solved, abandoned, *last = jax.device_get(tree[2:3] + tree[4:])
            self.solved = before + int(solved)
            self.work += rounds * branching.STEPS * self.step_work
            if size or abandoned:
                self._attack(*last)
            if not 0 < size < self.capacity or abandoned > MOST_ABANDONED:
                return bool(size or abandoned)
            rounds *= 2


class _Stop(Exception):
    """Ends a search early, with a status and a counterexample or None."""
