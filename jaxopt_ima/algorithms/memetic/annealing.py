"""One generation of simulated annealing: heat-bath moves at a fixed temperature, with adaptive penalties.

The penalties follow strategic oscillation, as in Taburoute (Gendreau, Hertz and Laporte): a bin's weight is
multiplied up while the bin violates its rules and down while it doesn't, so that it is infeasible for a set
share of the time. No penalty then needs tuning to a system. The share falls as the lane cools.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxopt_ima.algorithms.archive import Archive
from jaxopt_ima.algorithms.memetic.landscape import Landscape, items_a_bin
from jaxopt_ima.algorithms.memetic.lanes import BinState, LaneState, excess_moves, per_bin, unpack, violation
from jaxopt_ima.algorithms.memetic.moves import Target, move
from jaxopt_ima.algorithms.memetic.rows import as_float, as_int, at, max_and_argmax, max_int, pack
from jaxopt_ima.problems.arrays import product
from jaxopt_ima.problems.draws import Draws

MOVES = 128  # that each lane tries in a generation
_ADAPT_EVERY = 4  # moves between updates of the weights, which cost about as much as a move
_NOISE_OFFSETS = 1024  # a move's noise is one of this many slices of a common row: cheaper than new draws
_MIN_WEIGHT = 0.5  # in temperatures; below this a weight would take long to matter again
_MAX_TARGET_WEIGHT = 400.0  # in typical costs of a move, so that a target out of reach doesn't freeze a lane
_MAX_RULE_WEIGHT = 4 * _MAX_TARGET_WEIGHT  # rules win over the target
# The share of the time that a bin may spend past each limit. For rules it ends at this share over all bins,
# so that a cold lane is mostly feasible as a whole.
_INFEASIBLE_SHARE = 0.3
_ABOVE_TARGET_SHARE = 0.25, 0.07  # when hot, and when cold
_ABOVE_MAX_MOVES_SHARE = 0.5

Incumbent = tuple[Array, Array]  # each lane's best places, and their merit


class Controls(NamedTuple):
    """(lanes, 1) each, for one generation."""

    target: Target
    cost_weight: Array
    temperature: Array  # in typical costs of a move
    progress: Array  # of the cooling, from 0 to 1
    adaptation_rate: Array  # of the penalty weights


def anneal(
    draws: Draws, space: Landscape, lanes: LaneState, archive: Archive, controls: Controls
) -> tuple[LaneState, Array]:
    """The lanes after `MOVES` moves, and the allocations (lanes, items) on their ways that add most."""
    target, cost_weight, temperature, progress, adaptation_rate = controls
    items, bins, size = space.problem.items, space.problem.bins, len(temperature)
    inverse_temperature = cost_weight / (temperature * space.cost_scale)
    rate = adaptation_rate * (_ADAPT_EVERY / max(bins, _ADAPT_EVERY))  # a move reaches few of many bins

    def geometric(first: float, last: float) -> Array:
        return first * jnp.exp(progress * jnp.log(last / first))

    def factors(share: ArrayLike, max_weight: float) -> tuple[Array, Array, ArrayLike]:
        """Up and down balance where the limit is passed for `share` of the time."""
        return jnp.exp(rate * (1 - share)), jnp.exp(-rate * share), max_weight / temperature

    for_rules = factors(geometric(_INFEASIBLE_SHARE, _INFEASIBLE_SHARE / bins), _MAX_RULE_WEIGHT)
    for_target = factors(geometric(*_ABOVE_TARGET_SHARE), _MAX_TARGET_WEIGHT)
    for_moves = factors(_ABOVE_MAX_MOVES_SHARE, _MAX_RULE_WEIGHT)
    width = len(space.leader)
    noise = _gumbel(draws, (width + _NOISE_OFFSETS,))
    feasible = archive.violation == 0
    front = [jnp.where(feasible, values, jnp.inf)[None] for values in archive.objectives]

    def noise_slice(offset: Array) -> Array:
        return jax.lax.dynamic_slice(noise, (offset,), (width,), allow_negative_indices=False)

    def one_move(lanes: LaneState, drawn: tuple[Array, ...]) -> tuple[LaneState, None]:
        unit, offset, stay_noise = drawn
        noises = jax.vmap(noise_slice)(offset)
        return move(space, lanes, inverse_temperature, target, unit, noises, stay_noise), None

    def move_and_adapt(carry: tuple[LaneState, Incumbent], drawn: tuple[Array, ...]) -> tuple[tuple, None]:
        lanes, (places, record) = carry
        lanes, _ = jax.lax.scan(one_move, lanes, drawn)
        state, merit = unpack(lanes.bin_state), _merit(space, lanes, *front)
        incumbent = jnp.where(merit > record, state.place, places), jnp.maximum(merit, record)
        weights = (
            _adapted(state.violation_weight, violation(space, state), *for_rules),
            _adapted(state.target_weight, _above_target(state, target), *for_target),
        )
        moves_weight = _adapted(lanes.moves_weight, excess_moves(space, lanes.num_moved), *for_moves)
        bin_state = lanes.bin_state.at[:, -2:].set(pack(weights))
        return (lanes._replace(bin_state=bin_state, moves_weight=moves_weight), incumbent), None

    shape = MOVES // _ADAPT_EVERY, _ADAPT_EVERY, size
    units = at(space.leader, draws.below((*shape, 1), items))
    drawn = units, draws.below(shape, _NOISE_OFFSETS), _gumbel(draws, (*shape, 1))
    start = lanes, (unpack(lanes.bin_state).place, _merit(space, lanes, *front))
    (lanes, (places, _)), _ = jax.lax.scan(move_and_adapt, start, drawn)
    return lanes, places[:, :items]


def _above_target(bins: BinState, target: Target) -> Array:
    above = bins.utilization - target.utilization
    return above if target.lateness is None else jnp.maximum(above, bins.lateness - target.lateness)


def _adapted(weight: Array, excess: Array, up: Array, down: Array, max_weight: ArrayLike) -> Array:
    return jnp.clip(weight * jnp.where(excess > 0, up, down), _MIN_WEIGHT, max_weight)


def _merit(space: Landscape, lanes: LaneState, utilizations: Array, costs: Array) -> Array:
    """If feasible, the multiplicative ε-indicator of the front against the lane; else minus its violation.

    Positive floats sort as their bits do, and XLA finds the largest integer sooner. Violations are summed in
    fixed point, in 256ths of an item, so that the order of the sum doesn't matter.
    """
    bins = per_bin(space, lanes)
    used = as_float(max_int(as_int(bins.utilization)))
    cost = lanes.cost
    if space.problem.by_headroom:
        cost = 1 + product(max_and_argmax(bins.lateness)[0], 1 / items_a_bin(space))
    factors = jnp.maximum(utilizations * (1 / (used + 1e-30)), (costs + 1e-3) * (1 / (cost + 1e-3)))
    by_bin = jnp.ceil(jnp.minimum(violation(space, bins), 1e3) * 256).astype(jnp.int32)
    total = by_bin.sum(axis=1, keepdims=True) + 256 * excess_moves(space, lanes.num_moved)
    return jnp.where(total > 0, -total, -max_int(-as_int(factors)))


def _gumbel(draws: Draws, shape: tuple[int, ...]) -> Array:
    return -jnp.log(-jnp.log(jnp.maximum(draws.uniform(shape), 2.0**-25)))
