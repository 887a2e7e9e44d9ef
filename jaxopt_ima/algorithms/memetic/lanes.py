"""The state of the lanes: where each item is, and the sums that make a swap cheap to judge.

Arrays are (lanes, width), or (lanes, 1) for one value a lane. Every item carries a copy of its bin's state,
because XLA updates such copies several times as fast as it looks values up. Floats are never summed along an
axis, since the order of such a sum depends on the size of the batch.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxopt_ima.algorithms.memetic.landscape import CLASHES, COST, Effect, Landscape, effect, traits
from jaxopt_ima.algorithms.memetic.rows import added, at, cell, column, floats, highest, least, packed, row
from jaxopt_ima.problems.arrays import product

LEAST_BREACH = 0.1  # what breaking a rule by however little counts for, in items
NEVER = 1e30
_FIRST_WEIGHT = 30.0


class Bins(NamedTuple):
    """The state of an item's bin: first the integers, then the floats."""

    place: Array  # which bin it is
    time: Array  # its load
    memory: Array
    time_capacity: Array
    memory_capacity: Array
    clashes: Array  # pairs that should be separate
    tightest: Array  # the task with the least slack
    lateness: Array  # of that task, in items; negative if it is in time
    time_rate: Array
    memory_rate: Array
    rules_weight: Array  # the penalty for breaking a rule by one item's worth, in temperatures
    target_weight: Array  # and for passing the lane's target utilization by that much

    @property
    def utilization(self) -> Array:
        return product(self.time_rate, self.time) + product(self.memory_rate, self.memory)


class Lanes(NamedTuple):
    sheet: Array  # (lanes, fields, width) `Bins`, packed
    table: Effect  # a row for each lane and bin: the sum of the effects of the bin's units
    felt: Array  # (lanes, 1 or 2, width) each item's own entry of `table.pairs`
    cost: Array  # (lanes, 1)
    away: Array  # (lanes, 1) how many items have left their origin
    away_weight: Array  # (lanes, 1)


def unpacked(sheet: Array) -> Bins:
    fields, whole = jnp.unstack(sheet, axis=1), Bins._fields.index("lateness")
    return Bins(*fields[:whole], *map(floats, fields[whole:]))


def settle(land: Landscape, allocations: Array) -> Lanes:
    """Lanes that stand at `allocations` (lanes, items), which keep units together."""
    (size, items), bins = allocations.shape, land.problem.bins
    index = jnp.arange(len(land.leader))[None]
    holes = jnp.broadcast_to((index[:, items:] - items) % bins, (size, index.size - items))
    place = jnp.concatenate([allocations, holes], axis=1)
    rows = table_row(land, place)

    def effect_of(item: Array) -> Effect:
        unit = jnp.full((size, 1), jnp.where(land.leader[item] == item, item, items))
        return effect(land, unit, traits(land, unit))

    def add(item: Array, table: Effect) -> Effect:
        return jax.tree.map(lambda sums, acts: added(sums, rows[:, item], acts), table, effect_of(item))

    shapes = jax.eval_shape(effect_of, index[0, 0])
    empty = jax.tree.map(lambda acts: jnp.zeros((size * bins, *acts.shape[1:]), acts.dtype), shapes)
    table = jax.lax.fori_loop(0, items, add, empty)
    felt = packed(column(table.pairs, rows, index))

    def total(values: Array) -> Array:
        return at(added(jnp.zeros(size * bins, jnp.int32), rows, jnp.broadcast_to(values, rows.shape)), rows)

    lateness, tightest = jnp.full(place.shape, -1, jnp.float32), 0 * place
    if table.wait is not None:
        each = jnp.tile(jnp.arange(bins), size)[:, None]
        by_row = latest(land, jnp.repeat(place, bins, axis=0), each, table.wait)
        lateness, tightest = (at(values[:, 0], rows) for values in by_row)
    weight = jnp.full(place.shape, _FIRST_WEIGHT, jnp.float32)
    state = Bins(
        place=place,
        time=total(cell(land.time.demand, place, index)),
        memory=total(cell(land.memory.demand, place, index)),
        time_capacity=at(land.time.capacity, place),
        memory_capacity=at(land.memory.capacity, place),
        clashes=0 * place if land.clashes is None else total(felt[:, CLASHES]) // 2,
        tightest=tightest,
        lateness=lateness,
        time_rate=at(land.time.rate, place),
        memory_rate=at(land.memory.rate, place),
        rules_weight=weight,
        target_weight=weight,
    )
    cost = land.base_cost + _sum(felt[:, COST] >> 1) + _sum(felt[:, COST] & 1) // 2  # each pair is felt twice
    away = 0 * cost if land.away is None else _sum(cell(land.away, place, index))
    return Lanes(packed(state), table, felt, cost, away, weight[:, :1])


def each_bin(land: Landscape, lanes: Lanes) -> Bins:
    """(lanes, bins): the copies that the first holes carry."""
    return unpacked(lanes.sheet[:, :, land.problem.items : land.problem.items + land.problem.bins])


def breach(land: Landscape, bins: Bins) -> Array:
    """By how many items' worth a bin breaks its rules."""
    return overload(land, bins) + hinge(bins.lateness) + bins.clashes


def overload(land: Landscape, bins: Bins) -> Array:
    time = (bins.time - bins.time_capacity) * land.time.per_item
    memory = (bins.memory - bins.memory_capacity) * land.memory.per_item
    return hinge(jnp.maximum(time, 0) + jnp.maximum(memory, 0))


def hinge(excess: Array) -> Array:
    return jnp.where(excess > 0, excess + LEAST_BREACH, 0)


def surplus_moves(land: Landscape, away: Array) -> Array:
    limit = land.problem.max_moves
    return jnp.zeros_like(away) if limit is None else jnp.maximum(away - limit, 0)


def latest(land: Landscape, place: Array, bin_: Array, wait: Array) -> tuple[Array, Array]:
    """The lateness of the tightest task in `bin_`, and that task, given the `wait` that the bin causes."""
    assert land.limit is not None
    excess = least(wait - row(land.limit, bin_))
    return highest(jnp.where(place == bin_, excess * traits(land).per_item, -NEVER))


def table_row(land: Landscape, bin_: Array) -> Array:
    return jnp.arange(len(bin_))[:, None] * land.problem.bins + bin_


def _sum(values: Array) -> Array:
    return values.sum(axis=1, keepdims=True)
