"""The state of the lanes: where each item is, and the sums that make a swap cheap to judge.

Arrays are (lanes, width), or (lanes, 1) for one value a lane. Every item carries a copy of its bin's state,
because XLA updates such copies several times as fast as it looks values up. Floats are never summed along an
axis, since the order of such a sum depends on the size of the batch.
"""

import functools
import operator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxopt_ima.algorithms.memetic import landscape, rows
from jaxopt_ima.algorithms.memetic.landscape import CONFLICTS, COST, Interaction, Landscape
from jaxopt_ima.algorithms.memetic.rows import as_float, at, cell, column, pack, row, scatter_add
from jaxopt_ima.problems.arrays import product

MIN_VIOLATION = 0.1  # in items: the step at a rule's boundary, so that a slight excess is not free
INFINITE = 1e30  # finite, so that differences and products stay numbers
_INITIAL_WEIGHT = 30.0  # in temperatures: at first, a move that breaks a rule is all but never taken


class BinState(NamedTuple):
    """The state of an item's bin: first the integers, then the floats."""

    place: Array  # which bin it is
    loads: tuple[Array, ...]  # of each resource
    capacities: tuple[Array, ...]
    conflicts: Array  # pairs that should be separate
    critical_task: Array  # the task with the least slack
    lateness: Array  # of that task, in items; negative if it is in time
    rates: tuple[Array, ...]  # the utilization that a load of 1 adds
    violation_weight: Array  # the penalty for breaking a rule by one item's worth, in temperatures
    target_weight: Array  # and for passing the lane's targets by that much

    @property
    def utilization(self) -> Array:
        return functools.reduce(operator.add, map(product, self.rates, self.loads))


class LaneState(NamedTuple):
    """Each lane is one Markov chain of the annealing."""

    bin_state: Array  # (lanes, fields, width) `BinState`, packed
    table: Interaction  # a row for each lane and bin: the sum of the interactions of the bin's units
    pair_cost: Array  # (lanes, 1 or 2, width) each item's own entry of `table.pairs`
    cost: Array  # (lanes, 1)
    num_moved: Array  # (lanes, 1) how many items have left their origin
    moves_weight: Array  # (lanes, 1)


def unpack(bin_state: Array) -> BinState:
    """The fields of (lanes, fields, n), each (lanes, n)."""
    place, *fields, violation_weight, target_weight = jnp.unstack(bin_state, axis=1)
    count = len(fields) // 3 - 1  # of resources
    loads, capacities = tuple(fields[:count]), tuple(fields[count : 2 * count])
    conflicts, critical_task, lateness, *rates = fields[2 * count :]
    floats: Any = jax.tree.map(as_float, (lateness, tuple(rates), violation_weight, target_weight))
    return BinState(place, loads, capacities, conflicts, critical_task, *floats)


def init_lanes(space: Landscape, allocations: Array) -> LaneState:
    """Lanes that stand at `allocations` (lanes, items), which keep units together."""
    (size, items), bins = allocations.shape, space.problem.bins
    index = jnp.arange(len(space.leader))[None]
    dummies = jnp.broadcast_to((index[:, items:] - items) % bins, (size, index.size - items))
    place = jnp.concatenate([allocations, dummies], axis=1)
    own_rows = table_row(space, place)

    def interaction_of(item: Array) -> Interaction:
        unit = jnp.full((size, 1), jnp.where(space.leader[item] == item, item, items))
        return landscape.interaction(space, unit, landscape.item_data(space, unit))

    def add(item: Array, table: Interaction) -> Interaction:
        own = interaction_of(item)
        return jax.tree.map(lambda sums, terms: scatter_add(sums, own_rows[:, item], terms), table, own)

    shapes = jax.eval_shape(interaction_of, index[0, 0])
    empty = jax.tree.map(lambda terms: jnp.zeros((size * bins, *terms.shape[1:]), terms.dtype), shapes)
    table = jax.lax.fori_loop(0, items, add, empty)
    pair_cost = pack(column(table.pairs, own_rows, index))

    def total(values: Array) -> Array:
        by_item = jnp.broadcast_to(values, own_rows.shape)
        return at(scatter_add(jnp.zeros(size * bins, jnp.int32), own_rows, by_item), own_rows)

    lateness, critical_task = jnp.full(place.shape, -1, jnp.float32), 0 * place
    if table.interference is not None:
        each = jnp.tile(jnp.arange(bins), size)[:, None]
        by_row = max_lateness(space, jnp.repeat(place, bins, axis=0), each, table.interference)
        lateness, critical_task = (at(values[:, 0], own_rows) for values in by_row)
    weight = jnp.full(place.shape, _INITIAL_WEIGHT, jnp.float32)
    state = BinState(
        place=place,
        loads=tuple(total(cell(resource.demand, place, index)) for resource in space.resources),
        capacities=tuple(at(resource.capacity, place) for resource in space.resources),
        conflicts=0 * place if space.conflicts is None else total(pair_cost[:, CONFLICTS]) // 2,
        critical_task=critical_task,
        lateness=lateness,
        rates=tuple(at(resource.rate, place) for resource in space.resources),
        violation_weight=weight,
        target_weight=weight,
    )
    twice = pair_cost[:, COST]  # each pair is counted at both ends, and the sum could overflow
    cost = space.base_cost + _sum(twice >> 1) + _sum(twice & 1) // 2
    num_moved = 0 * cost if space.moved is None else _sum(cell(space.moved, place, index))
    return LaneState(pack(jax.tree.leaves(state)), table, pair_cost, cost, num_moved, weight[:, :1])


def per_bin(space: Landscape, lanes: LaneState) -> BinState:
    """(lanes, bins): the copies that the first dummies carry."""
    return unpack(lanes.bin_state[:, :, space.problem.items : space.problem.items + space.problem.bins])


def violation(space: Landscape, bins: BinState) -> Array:
    """By how many items' worth a bin breaks its rules."""
    return overload(space, bins) + hinge(bins.lateness) + bins.conflicts


def overload(space: Landscape, bins: BinState) -> Array:
    """The load above a bin's capacities, in mean demands of an item."""
    each = zip(space.resources, bins.loads, bins.capacities)
    excesses = (jnp.maximum((load - capacity) * resource.per_item, 0) for resource, load, capacity in each)
    return hinge(functools.reduce(operator.add, excesses))


def hinge(excess: Array) -> Array:
    """The exact penalty of an excess: 0 up to the limit, then a step and a slope of 1."""
    return jnp.where(excess > 0, excess + MIN_VIOLATION, 0)


def excess_moves(space: Landscape, num_moved: Array) -> Array:
    """How many more items have moved than `max_moves` allows."""
    limit = space.problem.max_moves
    return jnp.zeros_like(num_moved) if limit is None else jnp.maximum(num_moved - limit, 0)


def max_lateness(space: Landscape, place: Array, bin_: Array, interference: Array) -> tuple[Array, Array]:
    """The lateness of the task with the least slack in `bin_` under that `interference`, and the task."""
    assert space.limit is not None
    by_point = (jnp.unstack(values, axis=1) for values in (interference, row(space.limit, bin_)))
    lateness = landscape.lateness(space, next(by_point), next(by_point), landscape.item_data(space))
    return rows.max_and_argmax(jnp.where(place == bin_, lateness, -INFINITE))


def table_row(space: Landscape, bin_: Array) -> Array:
    """The rows of `LaneState.table` for each lane's bins (lanes, n)."""
    return jnp.arange(len(bin_))[:, None] * space.problem.bins + bin_


def _sum(values: Array) -> Array:
    return values.sum(axis=1, keepdims=True)
