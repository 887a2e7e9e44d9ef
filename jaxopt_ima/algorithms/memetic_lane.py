"""One lane of `Memetic`: annealing in which a unit weighs every move and swap at once.

A lane lowers cost + Σ over bins of (a weight × broken rules + another × utilization above its target). A
weight rises while its bin offends and sinks while it doesn't, so no penalty needs tuning to a system.
Floats are never summed along an axis, since the order of such a sum depends on the size of the batch.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxopt_ima.algorithms.memetic_landscape import (
    CLASHES,
    COST,
    DELAY,
    Landscape,
    Need,
    at,
    channels,
    effect,
    of_bin,
)

LEAST_BREACH = 0.1  # what breaking a rule by however little counts for, in items
NEVER = 1e30


class Bins(NamedTuple):
    """(bins,) each, or the same for one bin."""

    time: Array
    memory: Array
    clashes: Array  # pairs that should be separate
    lateness: Array  # of the task with the least slack, in items; negative if it is in time
    tightest: Array  # that task


class Lane(NamedTuple):
    place: Array  # (width,) each item's and hole's bin
    table: Array  # (bins, channels, width) the sum of the effects of each bin's units
    bins: Bins
    cost: Array
    away: Array  # how many items have left their origin


class Weights(NamedTuple):
    """Penalties for an excess of one item, in temperatures."""

    rules: Array  # (bins,)
    target: Array  # (bins,)
    moves: Array


class Climate(NamedTuple):
    """What stays fixed through one generation of a lane."""

    coldness: Array  # 1 / temperature, in units of cost
    target: Array  # the utilization to stay below
    rise: Weights  # scalars: a weight's factor for a move during which its bin offends
    fall: Weights  # and for any other move
    floor: Weights
    ceiling: Weights


def settle(land: Landscape, allocation: Array) -> Lane:
    """The lane that stands at `allocation`, which keeps units together."""
    problem = land.problem
    items, bins = problem.items, problem.bins
    place = jnp.concatenate([allocation, jnp.arange(bins)])
    index = jnp.arange(items + bins)

    def add(item: Array, table: Array) -> Array:
        return _add(table, place[item], jnp.where(land.leader[item] == item, effect(land, item), 0))

    table = jax.lax.fori_loop(0, items, add, jnp.zeros((bins, channels(problem), len(place)), jnp.int32))

    def total(values: Array) -> Array:
        return jax.ops.segment_sum(values, place, bins)

    lateness, tightest = jax.vmap(_latest, (None, None, 0, 0))(land, place, jnp.arange(bins), table)
    time, memory = (total(of_bin(need.demand, place, index)) for need in (land.time, land.memory))
    clashes = total(at(table, place, CLASHES, index)) // 2
    twice = at(table, place, COST, index)
    cost = land.base_cost + (twice >> 1).sum() + (twice & 1).sum() // 2
    away = jnp.int32(0) if land.away is None else at(land.away, place, index).sum()
    return Lane(place, table, Bins(time, memory, clashes, lateness, tightest), cost, away)


def utilization(land: Landscape, bins: Bins) -> Array:
    return land.time.rate * bins.time + land.memory.rate * bins.memory


def breach(land: Landscape, bins: Bins) -> Array:
    """(bins,) by how many items' worth each bin breaks its rules."""
    time, memory = bins.time - land.time.capacity, bins.memory - land.memory.capacity
    return _overload(land, time, memory) + _hinge(bins.lateness) + bins.clashes


def surplus_moves(land: Landscape, away: Array) -> Array:
    limit = land.problem.max_moves
    return jnp.zeros_like(away) if limit is None else jnp.maximum(away - limit, 0)


def move(
    land: Landscape, lane: Lane, weights: Weights, climate: Climate, unit: Array, noise: Array, inertia: Array
) -> Lane:
    """Swap `unit` with the unit or hole that lowers the energy most, less Gumbel `noise` (width,).

    The lane stays where it is unless that beats `inertia`, the noise of doing nothing. A swap's effect on the
    deadlines is estimated for all candidates, and worked out for the chosen one.
    """
    place, table, bins = lane.place, lane.table, lane.bins
    index, home = jnp.arange(len(place)), at(place, unit)
    acts, at_home = effect(land, unit), at(table, home)
    on_unit = at(table, slice(None), slice(None), unit)  # type: ignore[arg-type]

    def pair_changes(row: int) -> tuple[Array, Array]:
        """For each candidate, the change in the unit's bin, and in the candidate's."""
        here = at_home[row] - acts[row] - at(on_unit[:, row], home)
        return here, at(on_unit[:, row], place) - acts[row] - at(table, place, row, index)

    def load_changes(need: Need) -> tuple[Array, Array]:
        here = of_bin(need.demand, home) - of_bin(need.demand, home, unit)
        if len(need.demand) == 1:
            return here, -here
        return here, at(need.demand, place, unit) - at(need.demand, place, index)

    time, memory = load_changes(land.time), load_changes(land.memory)
    clashes = (0 * index, 0 * index) if land.clashes is None else pair_changes(CLASHES)
    cost = sum(pair_changes(COST))
    per_item = len(place) / len(bins.time)  # roughly: a full bin holds this many
    pressure = weights.target * per_item
    above = pressure * (utilization(land, bins) - climate.target)
    time_over, memory_over = bins.time - land.time.capacity, bins.memory - land.memory.capacity
    before = weights.rules * _overload(land, time_over, memory_over) + jnp.maximum(above, 0)

    energy = climate.coldness * cost
    for side, bin_ in enumerate((home, place)):
        over = _overload(land, at(time_over, bin_) + time[side], at(memory_over, bin_) + memory[side])
        rise = at(pressure * land.time.rate, bin_) * time[side]
        rise += at(pressure * land.memory.rate, bin_) * memory[side]
        energy += at(weights.rules, bin_) * (over + clashes[side])
        energy += jnp.maximum(at(above, bin_) + rise, 0) - at(before, bin_)
    away = 0 * index
    if land.away is not None:
        away = at(land.away, home) - at(land.away, home, unit)
        away += at(land.away, place, unit) - at(land.away, place, index)
        energy += weights.moves * (surplus_moves(land, lane.away + away) - surplus_moves(land, lane.away))
    possible = (place != home) & (land.leader == index)
    if land.allowed is not None:
        possible &= at(land.allowed, home) & at(land.allowed, place, unit)
    energy = jnp.where(possible, energy - noise, NEVER)
    guess = 0 if land.deadlines is None else _lateness_guess(land, lane, weights, unit, acts, time[0])
    _, other = highest(-(energy + guess))

    there = at(place, other)
    ends = jnp.stack([home, there])
    leaves = (land.leader == other) & (index < land.problem.items)
    new_place = jnp.where(land.leader == unit, there, jnp.where(leaves, home, place))
    shift = effect(land, other) - acts
    rows = jnp.stack([at_home + shift, at(table, there) - shift])
    lateness, tightest = jax.vmap(_latest, (None, None, 0, 0))(land, new_place, ends, rows)
    later = at(weights.rules, ends) * (_hinge(lateness) - _hinge(at(bins.lateness, ends)))
    accepted = at(energy, other) + later[0] + later[1] < -inertia

    def update(values: Array, here: Array, far: Array) -> Array:
        each = jnp.arange(len(values))
        return jnp.where(
            accepted, jnp.where(each == home, here, jnp.where(each == there, far, values)), values
        )

    def add(values: Array, changes: tuple[Array, Array]) -> Array:
        return update(values, values + at(changes[0], other), values + at(changes[1], other))

    shift = jnp.where(accepted, shift, 0)
    return Lane(
        place=jnp.where(accepted, new_place, place),
        table=_add(table, ends, jnp.stack([shift, -shift])),
        bins=Bins(
            time=add(bins.time, time),
            memory=add(bins.memory, memory),
            clashes=add(bins.clashes, clashes),
            lateness=update(bins.lateness, *lateness),
            tightest=update(bins.tightest, *tightest),
        ),
        cost=lane.cost + accepted * at(cost, other),
        away=lane.away + accepted * at(away, other),
    )


def adapt(weights: Weights, climate: Climate, offends: Weights) -> Weights:
    def scaled(
        weight: Array, offence: Array, rise: Array, fall: Array, floor: Array, ceiling: Array
    ) -> Array:
        return jnp.clip(weight * jnp.where(offence, rise, fall), floor, ceiling)

    return jax.tree.map(scaled, weights, offends, climate.rise, climate.fall, climate.floor, climate.ceiling)


def highest(values: Array) -> tuple[Array, Array]:
    """The largest float, less its last bits, and its index. On CPU this is 30 times as fast as `argmax`."""
    mask = (1 << (len(values) - 1).bit_length()) - 1

    def ordered(bits: Array) -> Array:
        return bits ^ ((bits >> 31) & 0x7FFFFFFF)

    bits = ordered(jax.lax.bitcast_convert_type(values, jnp.int32))
    best = ((bits & ~mask) | jnp.arange(len(values))).max()
    return jax.lax.bitcast_convert_type(ordered(best & ~mask), jnp.float32), best & mask


def _add(table: Array, bin_: Array, rows: Array) -> Array:
    return table.at[bin_].add(rows, mode="promise_in_bounds", wrap_negative_indices=False)


def _hinge(excess: Array) -> Array:
    return jnp.where(excess > 0, excess + LEAST_BREACH, 0)


def _overload(land: Landscape, time: Array, memory: Array) -> Array:
    return _hinge(jnp.maximum(time, 0) * land.time.per_item + jnp.maximum(memory, 0) * land.memory.per_item)


def _latest(land: Landscape, place: Array, bin_: Array, rows: Array) -> tuple[Array, Array]:
    """The lateness of the bin's tightest task, and that task, from the bin's `rows` of the table."""
    if land.deadlines is None:
        return jnp.float32(-1), jnp.int32(0)
    excess = (rows[DELAY:] - of_bin(land.deadlines.limit, bin_)).min(axis=0)
    return highest(jnp.where(place == bin_, excess * land.deadlines.per_item, -NEVER))


def _lateness_guess(
    land: Landscape, lane: Lane, weights: Weights, unit: Array, acts: Array, time: Array
) -> Array:
    """(width,) each swap's penalty for lateness, judged by the two that move and by each bin's tightest task."""
    assert land.deadlines is not None
    place, bins, (limit, per_item) = lane.place, lane.bins, land.deadlines
    index, home = jnp.arange(len(place)), at(place, unit)
    mass = land.time.demand[0] * land.time.per_item
    own_mass = at(mass, unit)

    tightest = at(bins.tightest, home)
    stays = at(bins.lateness, home) + jnp.where(index < tightest, mass, 0) - (unit < tightest) * own_mass
    arrives = (at(lane.table, home)[DELAY:] - acts[DELAY:] - of_bin(limit, home)).min(axis=0) * per_item
    here = jnp.maximum(jnp.where(unit == tightest, -1, stays), arrives)

    stays = at(bins.lateness + (unit < bins.tightest) * own_mass, place)
    tightest = at(bins.tightest, place)
    stays = jnp.where(index == tightest, -1, stays - jnp.where(index < tightest, mass, 0))
    everywhere = slice(None), slice(None), unit
    arrives = (at(lane.table, *everywhere)[:, DELAY:] - at(limit, *everywhere)).min(axis=1)  # type: ignore[arg-type]
    far = jnp.maximum(stays, at(arrives * at(per_item, unit), place) - jnp.where(index < unit, mass, 0))

    before = weights.rules * _hinge(bins.lateness)
    after = at(weights.rules, home) * _hinge(here) + at(weights.rules, place) * _hinge(far)
    return after - at(before, place)
