"""Our own method: parallel simulated annealing under ε-constraints, with restarts from a Pareto archive.

A run is a series of *rounds*. In each, every lane takes a member of the archive and a target utilization next
to it, is reheated, and cools geometrically while it lowers the cost below that target. The first round is
short and finds the front's extent; the last are short and polish.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxopt_ima.algorithms.archive import Archive, empty_archive, offer, to_front
from jaxopt_ima.algorithms.base import Algorithm, Front
from jaxopt_ima.algorithms.memetic import rounds
from jaxopt_ima.algorithms.memetic.annealing import MOVES, Controls, anneal
from jaxopt_ima.algorithms.memetic.landscape import build_landscape
from jaxopt_ima.algorithms.memetic.lanes import LaneState, init_lanes
from jaxopt_ima.problems.allocation import AllocationProblem
from jaxopt_ima.problems.arrays import product
from jaxopt_ima.problems.base import Scores
from jaxopt_ima.problems.draws import Draws, new_seed
from jaxsweep.errors import InputError
from jaxsweep.pytree import traced

_SHORT_SHARE, _LONG_SHARE = 0.06, 0.6  # of the generations that are left, at most, for a round
_FEWEST_UNITS = 16  # a smaller problem gets rounds as long as this one's, or its lanes would never mix
_LARGE, _LARGE_START = 500, 0.7  # with more items no round is long enough to rebuild: lanes start this cool
_LATEST_START = 0.6, 0.9  # along the cooling: of a round that is long enough to rebuild, and of a shorter one


class MemeticState(NamedTuple):
    seed: Array
    done: Array  # generations
    phase: Array  # of the round, from 0 to 1
    length: Array  # of the round, in generations
    leader: Array | None  # `AllocationProblem.leader` for the round
    schedule: rounds.RoundSchedule
    lanes: LaneState
    archive: Archive


class Memetic(Algorithm):
    """`population_size` lanes, each of which tries 128 moves a generation.

    A move weighs all the swaps of one item, so a generation takes time in proportion to lanes × (items +
    bins), and the state holds about 3 × lanes × bins × items integers. On a CPU, few lanes and many
    generations do best; `solve` picks both to suit the system.

    Args:
        hot, cold: The first and last temperature of a round, in typical costs of a move.
        haste: The adaptation rate of the penalty weights.
        patience: A round lasts at most this many times items² moves.
        clustered: The share of rounds that move whole clusters of partitions.
        trades: The share of lanes in which two bins first exchange their contents.

    >>> import jax, jaxopt_ima as ima
    >>> problem = ima.partition_problem(ima.example())
    >>> front = ima.optimize(jax.random.key(0), problem, ima.Memetic(population_size=8, generations=4))
    >>> bool(front.valid.any())
    True
    """

    hot: float = traced(1.0, above=0)
    cold: float = traced(0.05, above=0)
    haste: float = traced(0.25, above=0, high=10)
    patience: float = traced(2.0, above=0)
    clustered: float = traced(0.5, low=0, high=1)
    trades: float = traced(0.3, low=0, high=1)

    def init(self, key: Array, problem: Any) -> MemeticState:
        if not isinstance(problem, AllocationProblem):
            raise InputError(f"Memetic takes only plain allocations, not a {type(problem).__name__}")
        # The first round fills in the lanes; building them here too would compile that twice.
        starts = jnp.zeros((self.population_size, problem.items), jnp.int32)
        with jax.enable_x64(False):
            shapes = jax.eval_shape(lambda: init_lanes(build_landscape(problem), starts))
        lanes = jax.tree.map(lambda values: jnp.zeros(values.shape, values.dtype), shapes)
        archive, one = empty_archive(self.archive_size, problem.items), jnp.float32(1)
        leader = jnp.zeros(problem.items, jnp.int32) if len(problem.delays) else problem.leader
        schedule = rounds.RoundSchedule(*[lanes.moves_weight] * 4)
        return MemeticState(new_seed(key), jnp.int32(0), one, one, leader, schedule, lanes, archive)

    def start_from(self, state: MemeticState, problem: Any, columns: Array) -> MemeticState:
        return state._replace(archive=offer(state.archive, columns, problem.score(columns)))

    def step(self, state: MemeticState, problem: Any) -> MemeticState:
        narrow = jax.tree.map(lambda number: jnp.asarray(number).astype(jnp.float32), self)
        with jax.enable_x64(False):  # the lanes pack their fields into 32 bits
            return narrow._step(state, problem)

    def _step(self, state: MemeticState, problem: AllocationProblem) -> MemeticState:
        draws = Draws(state.seed, state.done)
        state = jax.lax.cond(state.phase >= 1, lambda: self._new_round(state, problem, draws), lambda: state)
        space = build_landscape(problem.replace(leader=state.leader))
        left = self.generations - state.done
        pace = jnp.maximum(1 / state.length, jnp.where(left > 0, (1 - state.phase) / left, 0))
        phase = jnp.where(state.phase + pace > 1 - 1e-6, 1, state.phase + pace)

        schedule = state.schedule
        progress = schedule.start + product(1 - schedule.start, phase)
        # Once the few large delays are saved, the small ones that remain set the scale.
        cold = self.cold * jnp.minimum((state.lanes.cost + 1) / (problem.items * space.cost_scale), 1)
        temperature = schedule.temperature_factor * self.hot * jnp.exp(progress * jnp.log(cold / self.hot))
        target, cost_weight = rounds.current_targets(space, schedule, state.archive)
        adaptation_rate = schedule.adaptation_factor * self.haste
        controls = Controls(target, cost_weight, temperature, progress, adaptation_rate)
        lanes, found = anneal(draws, space, state.lanes, state.archive, controls)
        archive = offer(state.archive, found.T, problem.score(found.T))
        return state._replace(done=state.done + 1, phase=phase, lanes=lanes, archive=archive)

    def front(self, state: MemeticState, problem: Any) -> Front:
        weighed = self.population_size * MOVES * (problem.items + problem.bins)
        return to_front(state.archive, problem, state.done * jnp.float32(weighed))

    def seconds(self, problem: Any) -> float:
        """Nominal ones of a generation."""
        return seconds_a_generation(self.population_size, problem.items, problem.bins)

    def adopt(self, state: MemeticState, migrants: Archive) -> MemeticState:
        """Take in what a run on another island has found."""
        violation = jnp.where(jnp.isfinite(migrants.objectives[0]), migrants.violation, jnp.inf)
        scores = Scores(migrants.objectives, violation[None])
        return state._replace(archive=offer(state.archive, migrants.members, scores))

    def _new_round(self, state: MemeticState, problem: AllocationProblem, draws: Draws) -> MemeticState:
        archive, shape = state.archive, (self.population_size, 1)
        first, left = (state.done == 0) & jnp.isinf(archive.violation), self.generations - state.done
        quantile = (jnp.arange(shape[0])[:, None] + draws.uniform(shape)) / shape[0]
        target, member = rounds.draw_targets(draws, archive, quantile)
        leader, units, short = problem.leader, jnp.float32(problem.items), first
        if len(problem.delays):
            coarse, index = (draws.uniform(()) < self.clustered) & ~first, jnp.arange(problem.items)
            template = member[shape[0] - 1 - draws.below((), shape[0] // 2)]  # from the cheaper half
            clusters = rounds.coarsen(
                draws, problem, archive.members[:, template], archive.objectives[1][template]
            )
            leader = jnp.where(coarse, clusters, index if leader is None else leader)
            member, units = jnp.where(coarse, template, member), (leader == index).sum(dtype=jnp.float32)
            short |= coarse
        space, starts = build_landscape(problem.replace(leader=leader)), archive.members[:, member].T

        longest = self.patience * jnp.maximum(units, _FEWEST_UNITS) ** 2 / MOVES
        share = jnp.where(short, _SHORT_SHARE, _LONG_SHARE) * jnp.where(left > 0, left, state.done)
        length = jnp.maximum(jnp.minimum(longest, share), 2)
        # A trade needs a whole round to pay off.
        trades = (draws.uniform(shape) < self.trades) & (share > longest)
        starts = jnp.where(trades, rounds.exchange_bins(draws, space, starts), starts)
        starts = jnp.where(first, rounds.initial_allocations(draws, problem, shape[0]).T, starts)
        # A round too short to find again what the archive holds is heated less.
        latest_start = jnp.where(4 * length > jnp.minimum(longest, state.done), *_LATEST_START)
        earliest_start = jnp.where(first, 0, _LARGE_START * (problem.items > _LARGE))
        schedule = rounds.RoundSchedule(
            target=jnp.where(archive.violation > 0, rounds.initial_targets(space, quantile), target),
            start=earliest_start
            + product(jnp.where(first, 0, latest_start) * (1 - earliest_start), draws.uniform(shape)),
            temperature_factor=jnp.exp2(2 * draws.uniform(shape) - 1),  # from ½ to 2
            adaptation_factor=jnp.exp2(4 * draws.uniform(shape) - 2),  # from ¼ to 4
        )
        lanes, phase = init_lanes(space, starts), jnp.float32(0)
        return state._replace(phase=phase, length=length, leader=leader, schedule=schedule, lanes=lanes)


def seconds_a_generation(lanes: int, items: int, bins: int) -> float:
    """Nominal ones, on one core of a CPU: a fit of a move's overhead and its time for each candidate."""
    return MOVES * (4e-6 + 7e-9 * lanes * (items + bins + 16))
