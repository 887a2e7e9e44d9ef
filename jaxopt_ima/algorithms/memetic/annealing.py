"""One generation of the lanes: moves at a fixed temperature, while the penalties' weights adapt.

A weight rises while its bin offends and sinks while it doesn't, so that the bin offends for a set share of
the time. No penalty then needs tuning to a system. The share falls as the lane cools.
"""

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxopt_ima.algorithms.archive import Archive
from jaxopt_ima.algorithms.draws import Draws
from jaxopt_ima.algorithms.memetic.landscape import Landscape
from jaxopt_ima.algorithms.memetic.lanes import Lanes, breach, each_bin, surplus_moves, unpacked
from jaxopt_ima.algorithms.memetic.moves import move
from jaxopt_ima.algorithms.memetic.rows import at, bits, floats, largest, packed

MOVES = 128  # that each lane tries in a generation
_STRIDE = 4  # moves between changes of the weights, and looks at the archive
_NOISES = 1024  # a move's noise is one of this many windows on a common row
_FLOOR = 0.5  # of a weight, in temperatures
_CEILING = 400.0  # and in typical costs of a move

Best = tuple[Array, Array]  # each lane's places, and their merit


def anneal(
    draws: Draws,
    land: Landscape,
    lanes: Lanes,
    archive: Archive,
    target: Array,
    care: Array,
    heat: Array,
    cooled: Array,
    haste: Array,
) -> tuple[Lanes, Array]:
    """The lanes afterwards, and the allocation on each one's way that would add most to the archive.

    The last five are (lanes, 1); `care` weighs the cost, and `cooled` runs from 0 to 1.
    """
    items, bins, size = land.problem.items, land.problem.bins, len(target)
    coldness, rate = care / (heat * land.cost_step), haste * (_STRIDE / max(bins, 4))

    def sliding(first: float, last: float) -> Array:
        return first * jnp.exp(cooled * jnp.log(last / first))

    def factors(tolerated: ArrayLike, ceiling: ArrayLike) -> tuple[Array, Array, ArrayLike]:
        return jnp.exp(rate * (1 - tolerated)), jnp.exp(-rate * tolerated), ceiling

    for_rules = factors(sliding(0.3, 0.3 / bins), 4 * _CEILING / heat)
    for_target = factors(sliding(0.25, 0.07), _CEILING / heat)
    for_moves = factors(0.5, 4 * _CEILING / heat)
    noise = _gumbel(draws, (len(land.leader) + _NOISES,))
    known = archive.violation == 0
    front = [jnp.where(known, values, jnp.inf)[None] for values in (archive.utilization, archive.cost)]

    def window(offset: Array) -> Array:
        return jax.lax.dynamic_slice(noise, (offset,), land.leader.shape, allow_negative_indices=False)

    def one_move(lanes: Lanes, chance: tuple[Array, ...]) -> tuple[Lanes, None]:
        unit, offset, inertia = chance
        return move(land, lanes, coldness, target, unit, jax.vmap(window)(offset), inertia), None

    def stride(carry: tuple[Lanes, Best], chances: tuple[Array, ...]) -> tuple[tuple[Lanes, Best], None]:
        lanes, (places, record) = carry
        lanes, _ = jax.lax.scan(one_move, lanes, chances)
        state, merit = unpacked(lanes.sheet), _merit(land, lanes, *front)
        best = jnp.where(merit > record, state.place, places), jnp.maximum(merit, record)
        weights = (
            _adapted(state.rules_weight, breach(land, state), *for_rules),
            _adapted(state.target_weight, state.utilization - target, *for_target),
        )
        away_weight = _adapted(lanes.away_weight, surplus_moves(land, lanes.away), *for_moves)
        return (
            lanes._replace(sheet=lanes.sheet.at[:, -2:].set(packed(weights)), away_weight=away_weight),
            best,
        ), None

    shape = MOVES // _STRIDE, _STRIDE, size
    chances = (
        at(land.leader, draws.below((*shape, 1), items)),
        draws.below(shape, _NOISES),
        _gumbel(draws, (*shape, 1)),
    )
    start = lanes, (unpacked(lanes.sheet).place, _merit(land, lanes, *front))
    (lanes, (places, _)), _ = jax.lax.scan(stride, start, chances)
    return lanes, places[:, :items]


def _adapted(weight: Array, excess: Array, rise: Array, fall: Array, ceiling: ArrayLike) -> Array:
    return jnp.clip(weight * jnp.where(excess > 0, rise, fall), _FLOOR, ceiling)


def _merit(land: Landscape, lanes: Lanes, utilizations: Array, costs: Array) -> Array:
    """If feasible, the least factor by which a point of the front misses the lane's; else minus its faults.

    Positive floats sort as their bits do, and XLA finds the largest integer sooner.
    """
    bins = each_bin(land, lanes)
    used = floats(largest(bits(bins.utilization)))
    misses = jnp.maximum(utilizations * (1 / (used + 1e-30)), (costs + 1e-3) * (1 / (lanes.cost + 1e-3)))
    faults = jnp.ceil(jnp.minimum(breach(land, bins), 1e3) * 256).astype(jnp.int32).sum(axis=1, keepdims=True)
    faults += 256 * surplus_moves(land, lanes.away)
    return jnp.where(faults > 0, -faults, -largest(-bits(misses)))


def _gumbel(draws: Draws, shape: tuple[int, ...]) -> Array:
    return -jnp.log(-jnp.log(jnp.maximum(draws.uniform(shape), 2.0**-25)))
