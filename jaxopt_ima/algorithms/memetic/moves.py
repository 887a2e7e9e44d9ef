"""One heat-bath (Gibbs) move: a unit weighs every move and swap at once, and the Gumbel-max trick picks one.

A lane's energy is cost / temperature + Σ over bins of (a weight × violation + another × utilization above
the lane's target). Headroom is no sum, so it has a target in place of the cost, under the same weight.

XLA hands operations to other threads once more than eight are ready, which halves the speed of a loop this
short. That is why fields are packed, and read and written together.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxopt_ima.algorithms.memetic import landscape, rows
from jaxopt_ima.algorithms.memetic.landscape import CONFLICTS, COST, Interaction, ItemData, Landscape
from jaxopt_ima.algorithms.memetic.lanes import (
    INFINITE,
    BinState,
    LaneState,
    excess_moves,
    hinge,
    max_lateness,
    overload,
    table_row,
    unpack,
)
from jaxopt_ima.algorithms.memetic.rows import Rows, cell, column, pack, pick, row, scatter_add
from jaxopt_ima.problems.arrays import product


class Target(NamedTuple):
    """What each bin of a lane should stay below, (lanes, 1)."""

    utilization: Array
    lateness: Array | None  # where headroom counts


def move(
    space: Landscape,
    lanes: LaneState,
    inverse_temperature: Array,
    target: Target,
    unit: Array,
    noise: Array,
    stay_noise: Array,
) -> LaneState:
    """Swap each lane's `unit` with the unit or dummy that lowers the energy most, less Gumbel `noise`.

    A lane stays where it is unless that beats `stay_noise`, the noise of doing nothing. A swap's effect on
    the deadlines is estimated for all candidates, and worked out for the chosen one.
    """
    table, bins, here = lanes.table, unpack(lanes.bin_state), unpack(pick(lanes.bin_state, unit))
    index, own = jnp.arange(len(space.leader))[None], landscape.item_data(space, unit)
    own_terms = landscape.interaction(space, unit, own)
    own_row = table_row(space, here.place)

    def delta_there(place: Array, leaving: Array) -> Rows:
        entering = column(table.pairs, table_row(space, place), unit)
        return [values - leaving[:, depth] for depth, values in enumerate(entering)]

    # For each candidate: how the sums over pairs change in the unit's bin, and in the candidate's.
    delta_here = row(table.pairs, own_row) - pick(lanes.pair_cost, unit) - own_terms.pairs
    at_there = delta_there(bins.place, lanes.pair_cost + own_terms.pairs)

    def swapped(
        there: BinState, partner: Array, others: ItemData, at_here: Rows, at_there: Rows
    ) -> tuple[BinState, BinState, Array, Array]:
        """Both bins but for their lateness, the items moved, and the energy, after a swap."""

        def change(values: Array, bin_: Array) -> Array:
            return cell(values, bin_, partner) - cell(values, bin_, unit)

        def after(bin_: BinState, sign: int, pairs: Rows) -> BinState:
            changes = (
                theirs - mine if len(resource.demand) == 1 else change(resource.demand, bin_.place)
                for resource, mine, theirs in zip(space.resources, own.demands, others.demands)
            )
            loads = tuple(load + sign * more for load, more in zip(bin_.loads, changes))
            conflicts = bin_.conflicts + (0 if space.conflicts is None else pairs[CONFLICTS])
            return bin_._replace(loads=loads, conflicts=conflicts)

        ends, num_moved = (after(here, 1, at_here), after(there, -1, at_there)), lanes.num_moved
        energy = product(inverse_temperature, at_here[COST] + at_there[COST])
        energy += _penalty(space, here, ends[0], target.utilization) + _penalty(
            space, there, ends[1], target.utilization
        )
        if space.moved is not None:
            num_moved += change(space.moved, here.place) - change(space.moved, there.place)
            excess = excess_moves(space, num_moved) - excess_moves(space, lanes.num_moved)
            energy += product(lanes.moves_weight, excess)
        return *ends, num_moved, energy

    possible = (bins.place != here.place) & (space.leader[None] == index)
    if space.allowed is not None:
        possible &= row(space.allowed, here.place) & cell(space.allowed, bins.place, unit)
    energy = swapped(bins, index, landscape.item_data(space), jnp.unstack(delta_here, axis=1), at_there)[3]
    energy += _estimated_lateness_penalty(space, lanes, unit, own_terms, target)
    gain, other = rows.max_and_argmax(jnp.where(possible, noise - energy, -INFINITE))

    there = unpack(pick(lanes.bin_state, other))
    others, at_here = landscape.item_data(space, other), jnp.unstack(pick(delta_here, other), axis=1)
    at_there = delta_there(there.place, pick(lanes.pair_cost + own_terms.pairs, other))
    new_here, new_there, num_moved, energy = swapped(there, other, others, at_here, at_there)
    leaves = (space.leader[None] == other) & (index < space.problem.items)
    place = jnp.where(space.leader[None] == unit, there.place, jnp.where(leaves, here.place, bins.place))
    shift = jax.tree.map(jnp.subtract, landscape.interaction(space, other, others), own_terms)
    if table.interference is not None:
        after_here = row(table.interference, own_row) + shift.interference
        after_there = row(table.interference, table_row(space, there.place)) - shift.interference
        new_here = _with_lateness(space, new_here, place, after_here)
        new_there = _with_lateness(space, new_there, place, after_there)
        energy += _lateness_penalty(here, new_here.lateness, target) + _lateness_penalty(
            there, new_there.lateness, target
        )
    accepted = (gain > -INFINITE / 2) & (pick(noise[:, None], other)[:, 0] - energy > stay_noise)

    def update(values: Array, at_here: Array, at_there: Array) -> Array:
        changed = jnp.where(accepted, place, -1)[:, None]
        values = jnp.where(changed == there.place[:, None], at_there, values)
        return jnp.where(changed == here.place[:, None], at_here, values)

    first = jnp.arange(2)[None] == 0
    both = table_row(space, jnp.where(first, here.place, there.place))
    signs = jnp.where(accepted, jnp.where(first, 1, -1), 0)[:, :, None, None]
    table = jax.tree.map(lambda sums, change: scatter_add(sums, both, signs * change[:, None]), table, shift)
    return lanes._replace(
        bin_state=update(lanes.bin_state, *(pack(jax.tree.leaves(end)) for end in (new_here, new_there))),
        table=table,
        pair_cost=update(lanes.pair_cost, row(table.pairs, both[:, :1]), row(table.pairs, both[:, 1:])),
        cost=lanes.cost + accepted * (at_here[COST] + at_there[COST]),
        num_moved=jnp.where(accepted, num_moved, lanes.num_moved),
    )


def _penalty(space: Landscape, before: BinState, after: BinState, target: Array) -> Array:
    broken = overload(space, after) - overload(space, before) + (after.conflicts - before.conflicts)
    above = jnp.maximum(after.utilization, target) - jnp.maximum(before.utilization, target)
    per_item = space.problem.items / space.problem.bins / (target + 1e-20)
    return product(before.violation_weight, broken) + product(before.target_weight, above * per_item)


def _lateness_penalty(before: BinState, lateness: Array, target: Target) -> Array:
    penalty = product(before.violation_weight, hinge(lateness) - hinge(before.lateness))
    if target.lateness is None:
        return penalty
    above = jnp.maximum(lateness, target.lateness) - jnp.maximum(before.lateness, target.lateness)
    return penalty + product(before.target_weight, above)


def _with_lateness(space: Landscape, bin_: BinState, place: Array, interference: Array) -> BinState:
    lateness, critical_task = max_lateness(space, place, bin_.place, interference)
    return bin_._replace(lateness=lateness, critical_task=critical_task)


def _estimated_lateness_penalty(
    space: Landscape, lanes: LaneState, unit: Array, own_terms: Interaction, target: Target
) -> Array:
    """Each swap's penalty for lateness, judged by the two that move and by each bin's critical task."""
    table, bins, here = lanes.table, unpack(lanes.bin_state), unpack(pick(lanes.bin_state, unit))
    if space.limit is None or table.interference is None or own_terms.interference is None:
        return jnp.float32(0)
    index = jnp.arange(len(space.leader))[None]
    own, others = landscape.item_data(space, unit), landscape.item_data(space)

    def exchanged(task: Array | int) -> Array:
        """How much later `task` is if the candidate takes the unit's place in its bin."""
        time = jnp.where(index < task, others.demands[0], 0) - jnp.where(unit < task, own.demands[0], 0)
        return product(time, space.resources[0].per_item)

    # A bin that loses its critical task is taken to be in time, with a headroom that follows its load.
    unknown: tuple[Any, Any] = -1, -1
    if target.lateness is not None:
        unknown = here.lateness + exchanged(index.size), bins.lateness - exchanged(index.size)
    stays = jnp.where(unit == here.critical_task, unknown[0], here.lateness + exchanged(here.critical_task))
    remaining = row(table.interference, table_row(space, here.place)) - own_terms.interference
    by_point = (jnp.unstack(values, axis=1) for values in (remaining, row(space.limit, here.place)))
    at_here = jnp.maximum(stays, landscape.lateness(space, next(by_point), next(by_point), others))

    stays = jnp.where(index == bins.critical_task, unknown[1], bins.lateness - exchanged(bins.critical_task))
    interferences = column(table.interference, table_row(space, bins.place), unit)
    entering = landscape.lateness(space, interferences, column(space.limit, bins.place, unit), own)
    at_there = jnp.maximum(stays, entering - exchanged(unit))
    return _lateness_penalty(here, at_here, target) + _lateness_penalty(bins, at_there, target)
