"""The state of `Memetic`'s lanes: where each item is, and the sums that make a swap cheap to judge.

Arrays are (lanes, width), or (lanes, 1) for one value a lane. Every item carries a copy of its bin's state,
because XLA updates such copies several times as fast as it looks values up. Floats are never summed along an
axis, since the order of such a sum depends on the size of the batch.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxopt_ima.algorithms.memetic_landscape import Effect, Landscape, at, effect
from jaxopt_ima.arrays import product

LEAST_BREACH = 0.1  # what breaking a rule by however little counts for, in items
NEVER = 1e30


class Bins(NamedTuple):
    """The state of each item's bin."""

    time: Array  # load less capacity
    memory: Array
    time_rate: Array
    memory_rate: Array
    utilization: Array
    clashes: Array  # pairs that should be separate
    lateness: Array  # of the task with the least slack, in items; negative if it is in time
    tightest: Array  # that task


class Lanes(NamedTuple):
    place: Array
    table: Effect  # a row for each lane and bin: the sum of the effects of the bin's units
    felt: Effect  # what each item's bin does to its cost and clashes
    bins: Bins
    cost: Array  # (lanes, 1)
    away: Array  # (lanes, 1) how many items have left their origin


def settle(land: Landscape, allocations: Array) -> Lanes:
    """Lanes that stand at `allocations` (lanes, items), which keep units together."""
    (size, items), bins = allocations.shape, land.problem.bins
    index = jnp.arange(len(land.leader))[None]
    holes = jnp.broadcast_to((index[:, items:] - items) % bins, (size, index.size - items))
    place = jnp.concatenate([allocations, holes], axis=1)
    rows = table_row(land, place)

    def add(item: Array, table: Effect) -> Effect:
        unit = jnp.full((size, 1), jnp.where(land.leader[item] == item, item, items))
        return jax.tree.map(lambda sums, acts: added(sums, rows[:, item], acts), table, effect(land, unit))

    shapes = jax.eval_shape(effect, land, place[:, :1])
    empty = jax.tree.map(lambda acts: jnp.zeros((size * bins, *acts.shape[1:]), acts.dtype), shapes)
    table = jax.lax.fori_loop(0, items, add, empty)
    felt = jax.tree.map(lambda sums: cell(sums, rows, index), table._replace(wait=None))

    def total(values: Array) -> Array:
        return at(added(jnp.zeros(size * bins, jnp.int32), rows, jnp.broadcast_to(values, rows.shape)), rows)

    time, memory = (total(cell(need.demand, place, index)) for need in (land.time, land.memory))
    lateness, tightest = jnp.full(place.shape, -1, jnp.float32), 0 * place
    if table.wait is not None:
        each = jnp.tile(jnp.arange(bins), size)[:, None]
        lateness, tightest = (
            at(values[:, 0], rows)
            for values in latest(land, jnp.repeat(place, bins, axis=0), each, table.wait)
        )
    clashes = 0 * place if felt.clashes is None else total(felt.clashes) // 2
    time, memory = time - at(land.time.capacity, place), memory - at(land.memory.capacity, place)
    cost = land.base_cost + _sum(felt.cost >> 1) + _sum(felt.cost & 1) // 2
    away = 0 * cost if land.away is None else _sum(cell(land.away, place, index))
    return Lanes(
        place, table, felt, bin_state(land, place, time, memory, clashes, lateness, tightest), cost, away
    )


def bin_state(land: Landscape, bin_: Array, time: Array, memory: Array, *rest: Array) -> Bins:
    """`Bins` with the rates and the utilization filled in."""
    time_rate, memory_rate = at(land.time.rate, bin_), at(land.memory.rate, bin_)
    used = product(time_rate, time + at(land.time.capacity, bin_))
    used += product(memory_rate, memory + at(land.memory.capacity, bin_))
    return Bins(time, memory, time_rate, memory_rate, used, *rest)


def by_bin(land: Landscape, values: Array) -> Array:
    """(lanes, bins): the copies that the first holes carry."""
    return values[:, land.problem.items : land.problem.items + land.problem.bins]


def breach(land: Landscape, bins: Bins) -> Array:
    """By how many items' worth a bin breaks its rules."""
    return overload(land, bins.time, bins.memory) + hinge(bins.lateness) + bins.clashes


def overload(land: Landscape, time: Array, memory: Array) -> Array:
    return hinge(jnp.maximum(time * land.time.per_item, 0) + jnp.maximum(memory * land.memory.per_item, 0))


def hinge(excess: Array) -> Array:
    return jnp.where(excess > 0, excess + LEAST_BREACH, 0)


def surplus_moves(land: Landscape, away: Array) -> Array:
    limit = land.problem.max_moves
    return jnp.zeros_like(away) if limit is None else jnp.maximum(away - limit, 0)


def latest(land: Landscape, place: Array, bin_: Array, wait: Array) -> tuple[Array, Array]:
    """The lateness of the tightest task in `bin_`, and that task, given the `wait` that the bin causes."""
    assert land.tasks is not None
    excess = least(wait - row(land.tasks.limit, bin_))
    return highest(jnp.where(place == bin_, excess * land.tasks.per_item[None], -NEVER))


def least(values: Array) -> Array:
    """The minimum over the points of the deadline test, written out so that it fuses."""
    return functools.reduce(jnp.minimum, jnp.unstack(values, axis=1))


def highest(values: Array) -> tuple[Array, Array]:
    """Each lane's largest float, less its last bits, and its index. On CPU `argmax` takes 20 times as long."""
    width = values.shape[1]
    mask = (1 << (width - 1).bit_length()) - 1

    def ordered(bits: Array) -> Array:
        return bits ^ ((bits >> 31) & 0x7FFFFFFF)

    bits = ordered(jax.lax.bitcast_convert_type(values, jnp.int32))
    best = largest((bits & ~mask) | jnp.arange(width)[None])
    return jax.lax.bitcast_convert_type(ordered(best & ~mask), jnp.float32), best & mask


def largest(values: Array) -> Array:
    """Each lane's largest integer. On CPU, XLA vectorises a long reduction only if it has two results."""
    lowest = jnp.int32(-(2**31))
    pair = jax.lax.reduce(
        (values, values), (lowest, lowest), lambda *pairs: tuple(map(jnp.maximum, *pairs)), (1,)
    )
    return jnp.maximum(*pair)[:, None]


def pick(values: Array, index: Array) -> Array:
    """Each lane's `values[index]`. XLA vectorises a look-up by one index, and not one by two."""
    return cell(values, jnp.arange(len(index))[:, None], index)


def row(table: Array, index: Array) -> Array:
    """Rows by index (lanes, 1); a table with one row holds for every bin."""
    return at(table, index[:, 0]) if len(table) > 1 else table


def cell(table: Array, index: Array, unit: Array) -> Array:
    """`table[index, unit]`, likewise."""
    return at(table.ravel(), index * table.shape[1] + unit if len(table) > 1 else unit)


def table_row(land: Landscape, bin_: Array) -> Array:
    return jnp.arange(len(bin_))[:, None] * land.problem.bins + bin_


def added(table: Array, index: Array, rows: Array) -> Array:
    return table.at[index].add(rows, mode="promise_in_bounds", wrap_negative_indices=False)


def _sum(values: Array) -> Array:
    return values.sum(axis=1, keepdims=True)
