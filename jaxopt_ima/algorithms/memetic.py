"""Our own method: lanes of annealing, each with its own limit on utilization, that meet in an archive.

A run is a series of *rounds*. In each, every lane takes a member of the archive and a target next to it, is
heated, and cools. The first round is short and finds the front's extent; the last ones are short and polish.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxopt_ima.algorithms.archive import Archive, empty_archive, offer, to_front
from jaxopt_ima.algorithms.base import Algorithm, Front
from jaxopt_ima.algorithms.draws import Draws, new_seed
from jaxopt_ima.algorithms.memetic_landscape import Landscape, at, landscape
from jaxopt_ima.algorithms.memetic_lanes import Lanes, breach, by_bin, largest, settle, surplus_moves
from jaxopt_ima.algorithms.memetic_moves import Climate, Weights, move
from jaxopt_ima.evaluation import evaluate
from jaxopt_ima.problem import Problem
from jaxsweep.pytree import traced

MOVES = 128  # that each lane tries in a generation


class Plan(NamedTuple):
    """(lanes,) each, for one round."""

    target: Array
    start: Array  # how far along the cooling the lane begins, from 0 to 1
    warmth: Array  # a factor on its temperatures
    haste: Array  # and on how fast its weights change


class State(NamedTuple):
    seed: Array
    generation: Array
    phase: Array  # of the round, from 0 to 1
    length: Array  # of the round, in generations
    plan: Plan
    lanes: Lanes
    weights: Weights
    archive: Archive


class Memetic(Algorithm):
    """`population_size` lanes, each of which tries 128 moves a generation.

    A move weighs all the swaps of one item, so a generation takes time in proportion to lanes × (items +
    bins), and the state holds lanes × bins × items integers. On a CPU, few lanes and many generations do
    best; `solve` picks both to suit the system.
    """

    hot: float = traced(0.8, above=0)  # the first and last temperature, in typical costs of a move
    cold: float = traced(0.045, above=0)
    patience: float = traced(2.0, above=0)  # a round lasts at most this many times items² moves
    x_rate: float = traced(0.25)
    x_rules: float = traced(0.3)
    x_t0: float = traced(0.3)
    x_t1: float = traced(0.1)
    x_c0: float = traced(300.0)
    x_c1: float = traced(10000.0)
    x_floor: float = traced(0.5)
    x_share: float = traced(0.6)
    x_var: float = traced(1.0)
    x_w0: float = traced(100.0)

    def init(self, key: Array, problem: Problem) -> State:
        seed, size = new_seed(key), self.population_size
        starts = _random_allocations(Draws(seed, 0), problem, size)
        archive = offer(empty_archive(self.archive_size, problem.items), starts, evaluate(problem, starts))
        # The first round fills in the lanes' tables; building them here too would compile that twice.
        shapes = jax.eval_shape(lambda starts: settle(landscape(problem), starts), starts.T)
        lanes = jax.tree.map(lambda values: jnp.zeros(values.shape, values.dtype), shapes)
        real = jnp.ones(lanes.place.shape, jnp.float32)
        return State(
            seed=seed,
            generation=jnp.int32(1),
            phase=jnp.float32(1),
            length=jnp.float32(1),
            plan=Plan(*[real[:, :1]] * 4),
            lanes=lanes._replace(place=lanes.place.at[:, : problem.items].set(starts.T)),
            weights=Weights(real, real, real[:, :1]),
            archive=archive,
        )

    def step(self, state: State, problem: Problem) -> State:
        land, draws = landscape(problem), Draws(state.seed, state.generation)
        state = jax.lax.cond(state.phase >= 1, lambda: self._new_round(state, land, draws), lambda: state)
        left = self.generations - state.generation + 1
        pace = jnp.maximum(1 / state.length, jnp.where(left > 0, (1 - state.phase) / left, 0))
        phase = jnp.minimum(state.phase + pace, 1)

        size, width = state.lanes.place.shape
        climate = self._climate(land, state.lanes, state.plan, phase)
        noise = _gumbel(draws, (width + 1024,))
        moves = (
            at(land.leader, draws.below((MOVES, size, 1), problem.items)),
            draws.below((MOVES, size), 1024),
            _gumbel(draws, (MOVES, size, 1)),
        )
        lanes, weights, best = _search(land, state.archive, noise, state.lanes, state.weights, climate, moves)
        found = best[:, : problem.items].T
        return state._replace(
            generation=state.generation + 1,
            phase=jnp.where(phase > 1 - 1e-6, 1, phase),
            lanes=lanes,
            weights=weights,
            archive=offer(state.archive, found, evaluate(problem, found)),
        )

    def front(self, state: State, problem: Problem) -> Front:
        per_lane = 1 + (state.generation - 1) * jnp.float32(MOVES * (problem.items + problem.bins))
        return to_front(state.archive, problem, self.population_size * per_lane)

    def _new_round(self, state: State, land: Landscape, draws: Draws) -> State:
        problem, archive, size = land.problem, state.archive, self.population_size
        first = state.generation == 1
        longest = self.patience * jnp.float32(max(problem.items, 16) ** 2 / MOVES)
        remaining = self.generations - state.generation + 1
        share = jnp.where(first, 0.05, self.x_share) * jnp.where(remaining > 0, remaining, state.generation)
        length = jnp.maximum(jnp.minimum(longest, share), 2)

        # Targets are spread evenly over the archive's points, with a share for each of its ends.
        count = jnp.isfinite(archive.cost).sum()
        spread = (jnp.arange(size) + draws.uniform((size,))) / size
        position = jnp.clip((spread - 0.15) / 0.75, -1e-6, 1) * (count - 1)
        left = jnp.floor(position).astype(jnp.int32)
        low, high = (
            archive.utilization[jnp.maximum(left, 0)],
            archive.utilization[jnp.minimum(left + 1, count - 1)],
        )
        low = jnp.where(spread < 0.15, 0.99 * low, low)
        high = jnp.where(spread > 0.9, 1.1, high)
        between = draws.uniform((size,))
        target = low + between * (high - low)
        member = jnp.clip(left + (draws.uniform((size,)) < between), 0, count - 1)
        blind = first | (archive.violation > 0)
        even = _even_utilization(land)
        target = jnp.where(blind, even + (1.1 - even) * spread**3, target)

        # A round too short to find again what the archive holds is heated less.
        start = jnp.where(length * 4 > jnp.minimum(longest, state.generation), 0.5, 0.9) * draws.uniform(
            (size,)
        )
        start = jnp.where(first, 0, start)
        starts = jnp.where(first, state.lanes.place[:, : problem.items], archive.members[:, member].T)
        lanes = settle(land, starts)
        weights = jax.tree.map(lambda weights: jnp.full_like(weights, self.x_w0), state.weights)
        return state._replace(
            phase=jnp.float32(0),
            length=length,
            plan=Plan(
                target[:, None], start[:, None], *jnp.exp2(self.x_var * (2 * draws.uniform((2, size, 1)) - 1))
            ),
            lanes=lanes,
            weights=weights,
        )

    def _climate(self, land: Landscape, lanes: Lanes, plan: Plan, phase: Array) -> Climate:
        cooled = plan.start + (1 - plan.start) * phase
        bins = land.problem.bins

        def sliding(first: float, last: float) -> Array:
            return first * jnp.float32(last / first) ** cooled

        rate = plan.haste * self.x_rate / bins
        tolerated = Weights(
            sliding(0.3, jnp.minimum(self.x_rules / bins, 0.3)),
            sliding(self.x_t0, self.x_t1),
            jnp.float32(0.5),
        )
        return Climate(
            coldness=1 / (land.cost_step * plan.warmth * sliding(self.hot, self.cold)),
            target=plan.target,
            rise=jax.tree.map(lambda share: jnp.exp(rate * (1 - share)), tolerated),
            fall=jax.tree.map(lambda share: jnp.exp(-rate * share), tolerated),
            floor=Weights(self.x_floor, self.x_floor, 0.1),
            ceiling=Weights(4 * sliding(self.x_c0, self.x_c1), sliding(self.x_c0, self.x_c1), 1e4),
        )


def suited(items: int, bins: int, effort: float = 1.0) -> dict[str, int]:
    """`Memetic`'s sizes for a level on a CPU: about √items / 2 seconds of one core, from 1 to 15."""
    lanes = min(max(4096 // (items + bins), 4), 64)
    lanes = 1 << (lanes.bit_length() - 1)
    seconds = effort * min(max(items**0.5 / 2, 1), 15)
    generations = seconds / (MOVES * (8e-6 + 6e-9 * lanes * (items + bins)))
    # However large the level, each item gets its turn often enough to find a place.
    generations = max(generations, effort * 20 * items / MOVES)
    return {"population_size": lanes, "generations": round(generations), "archive_size": 256}


def _search(
    land: Landscape,
    archive: Archive,
    noise: Array,
    lanes: Lanes,
    weights: Weights,
    climate: Climate,
    moves: tuple[Array, Array, Array],
) -> tuple[Lanes, Weights, Array]:
    """One generation. Also gives the place on each lane's way that would add most to the archive."""
    known = archive.violation == 0
    utilizations, costs = (
        jnp.where(known, values, jnp.inf)[None] for values in (archive.utilization, archive.cost)
    )

    def luck(offset: Array) -> Array:
        return jax.lax.dynamic_slice(noise, (offset,), land.leader.shape, allow_negative_indices=False)

    def one(
        carry: tuple[Lanes, Weights, Array, Array], draw: tuple[Array, Array, Array]
    ) -> tuple[tuple, None]:
        lanes, weights, best, record = carry
        unit, offset, inertia = draw
        lanes, weights = move(land, lanes, weights, climate, unit, jax.vmap(luck)(offset), inertia)
        bins = jax.tree.map(lambda values: by_bin(land, values), lanes.bins)
        used = jax.lax.bitcast_convert_type(largest(_bits(bins.utilization)), jnp.float32)
        # The least factor by which a member of the archive misses this point.
        misses = jnp.maximum(utilizations * (1 / (used + 1e-30)), (costs + 1e-3) * (1 / (lanes.cost + 1e-3)))
        faults = (
            jnp.ceil(jnp.minimum(breach(land, bins), 1e3) * 256).astype(jnp.int32).sum(axis=1, keepdims=True)
        )
        faults += 256 * surplus_moves(land, lanes.away)
        merit = jnp.where(faults > 0, -faults, -largest(-_bits(misses)))
        return (
            lanes,
            weights,
            jnp.where(merit > record, lanes.place, best),
            jnp.maximum(merit, record),
        ), None

    start = lanes, weights, lanes.place, jnp.full_like(lanes.cost, -(2**31))
    (lanes, weights, best, _), _ = jax.lax.scan(one, start, moves)
    return lanes, weights, best


def _bits(values: Array) -> Array:
    """Positive floats sort as their bits do, and XLA finds the largest integer sooner."""
    return jax.lax.bitcast_convert_type(values, jnp.int32)


def _gumbel(draws: Draws, shape: tuple[int, ...]) -> Array:
    return -jnp.log(-jnp.log(jnp.maximum(draws.uniform(shape), 2.0**-25)))


def _even_utilization(land: Landscape) -> Array:
    """Roughly what perfect balance would give."""
    shares = []
    for need in (land.time, land.memory):
        sizes = 1 / jnp.maximum(need.rate, 1e-30)
        relative = (sizes / sizes.max() * 2**19).astype(jnp.int32).sum() / 2**19
        shares.append(land.problem.items / need.per_item / (relative * sizes.max()))
    return shares[0] + shares[1]


def _random_allocations(draws: Draws, problem: Problem, size: int) -> Array:
    """(items, size), with units together and in bins that they may enter; where given, at the origin."""
    shape = problem.items, size
    if problem.choices is None or problem.choice_counts is None:
        allocations = draws.below(shape, problem.bins)
    else:
        picks = draws.below(shape, problem.choice_counts[:, None])
        allocations = jnp.take_along_axis(problem.choices, picks, axis=1)
    if problem.origin is None:
        return allocations if problem.leader is None else allocations[problem.leader]
    origin, leader = problem.origin, jnp.arange(problem.items) if problem.leader is None else problem.leader
    origin = jax.ops.segment_max(origin, leader, problem.items)[leader, None]
    stays = origin >= 0
    if problem.choices is not None and problem.choice_counts is not None:
        open_ = jnp.arange(problem.bins)[None] < problem.choice_counts[:, None]
        stays &= ((problem.choices == origin) & open_).any(axis=1, keepdims=True)
    return jnp.where(stays, origin, allocations)[leader]
