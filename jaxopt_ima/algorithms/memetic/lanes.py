"""The state of the lanes: where each item is, and the sums that make a swap cheap to judge.

Arrays are (lanes, width), or (lanes, 1) for one value a lane. Every item carries a copy of its bin's state,
because XLA updates such copies several times as fast as it looks values up. Floats are never summed along an
axis, since the order of such a sum depends on the size of the batch.
"""

from typing import NamedTuple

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
    time: Array  # its load
    memory: Array
    time_capacity: Array
    memory_capacity: Array
    conflicts: Array  # pairs that should be separate
    critical_task: Array  # the task with the least slack
    lateness: Array  # of that task, in items; negative if it is in time
    time_rate: Array
    memory_rate: Array
    violation_weight: Array  # the penalty for breaking a rule by one item's worth, in temperatures
    target_weight: Array  # and for passing the lane's target utilization by that much

    @property
    def utilization(self) -> Array:
        return product(self.time_rate, self.time) + product(self.memory_rate, self.memory)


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
    fields, whole = jnp.unstack(bin_state, axis=1), BinState._fields.index("lateness")
    return BinState(*fields[:whole], *map(as_float, fields[whole:]))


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
        time=total(cell(space.time.demand, place, index)),
        memory=total(cell(space.memory.demand, place, index)),
        time_capacity=at(space.time.capacity, place),
        memory_capacity=at(space.memory.capacity, place),
        conflicts=0 * place if space.conflicts is None else total(pair_cost[:, CONFLICTS]) // 2,
        critical_task=critical_task,
        lateness=lateness,
        time_rate=at(space.time.rate, place),
        memory_rate=at(space.memory.rate, place),
        violation_weight=weight,
        target_weight=weight,
    )
    twice = pair_cost[:, COST]  # each pair is counted at both ends, and the sum could overflow
    cost = space.base_cost + _sum(twice >> 1) + _sum(twice & 1) // 2
    num_moved = 0 * cost if space.moved is None else _sum(cell(space.moved, place, index))
    return LaneState(pack(state), table, pair_cost, cost, num_moved, weight[:, :1])


def per_bin(space: Landscape, lanes: LaneState) -> BinState:
    """(lanes, bins): the copies that the first dummies carry."""
    return unpack(lanes.bin_state[:, :, space.problem.items : space.problem.items + space.problem.bins])


def violation(space: Landscape, bins: BinState) -> Array:
    """By how many items' worth a bin breaks its rules."""
    return overload(space, bins) + hinge(bins.lateness) + bins.conflicts


def overload(space: Landscape, bins: BinState) -> Array:
    """The load above a bin's capacities, in mean demands of an item."""
    time = (bins.time - bins.time_capacity) * space.time.per_item
    memory = (bins.memory - bins.memory_capacity) * space.memory.per_item
    return hinge(jnp.maximum(time, 0) + jnp.maximum(memory, 0))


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
    excess = rows.min_over_points(interference - row(space.limit, bin_))
    return rows.max_and_argmax(
        jnp.where(place == bin_, excess * landscape.item_data(space).per_item, -INFINITE)
    )


def table_row(space: Landscape, bin_: Array) -> Array:
    """The rows of `LaneState.table` for each lane's bins (lanes, n)."""
    return jnp.arange(len(bin_))[:, None] * space.problem.bins + bin_


def _sum(values: Array) -> Array:
    return values.sum(axis=1, keepdims=True)
