"""One move: a unit weighs every move and swap at once, and a heat bath picks one.

A lane lowers cost + Σ over bins of (a weight × broken rules + another × utilization above its target).

XLA hands operations to other threads once more than eight are ready, which halves the speed of a loop this
short. That is why fields are packed, and read and written together.
"""

import functools

import jax
import jax.numpy as jnp
from jax import Array

from jaxopt_ima.algorithms.memetic.landscape import CLASHES, COST, Effect, Landscape, Traits, effect, traits
from jaxopt_ima.algorithms.memetic.lanes import (
    NEVER,
    Bins,
    Lanes,
    hinge,
    latest,
    overload,
    surplus_moves,
    table_row,
    unpacked,
)
from jaxopt_ima.algorithms.memetic.rows import Rows, added, cell, column, highest, least, packed, pick, row
from jaxopt_ima.problems.arrays import product


def move(
    land: Landscape, lanes: Lanes, coldness: Array, target: Array, unit: Array, noise: Array, inertia: Array
) -> Lanes:
    """Swap each lane's `unit` with the unit or hole that lowers the energy most, less Gumbel `noise`.

    A lane stays where it is unless that beats `inertia`, the noise of doing nothing. A swap's effect on the
    deadlines is estimated for all candidates, and worked out for the chosen one.
    """
    table, bins, here = lanes.table, unpacked(lanes.sheet), unpacked(pick(lanes.sheet, unit))
    index, own = jnp.arange(len(land.leader))[None], traits(land, unit)
    acts = effect(land, unit, own)
    # For each candidate: what changes in the unit's bin, and in the candidate's.
    nearby = row(table.pairs, table_row(land, here.place)) - pick(lanes.felt, unit) - acts.pairs
    far = _less(column(table.pairs, table_row(land, bins.place), unit), lanes.felt + acts.pairs)

    def swapped(
        there: Bins, partner: Array, others: Traits, near: Rows, far: Rows
    ) -> tuple[Bins, Bins, Array, Array]:
        """Both bins but for their lateness, the items away, and the energy, after a swap."""

        def change(values: Array, bin_: Array) -> Array:
            return cell(values, bin_, partner) - cell(values, bin_, unit)

        def after(bin_: Bins, sign: int, pairs: Rows) -> Bins:
            time = (
                others.time - own.time if len(land.time.demand) == 1 else change(land.time.demand, bin_.place)
            )
            clashes = 0 if land.clashes is None else pairs[CLASHES]
            memory = bin_.memory + sign * (others.memory - own.memory)
            return bin_._replace(time=bin_.time + sign * time, memory=memory, clashes=bin_.clashes + clashes)

        ends, away = (after(here, 1, near), after(there, -1, far)), lanes.away
        energy = product(coldness, near[COST] + far[COST])
        energy += _penalty(land, here, ends[0], target) + _penalty(land, there, ends[1], target)
        if land.away is not None:
            away += change(land.away, here.place) - change(land.away, there.place)
            energy += product(lanes.away_weight, surplus_moves(land, away) - surplus_moves(land, lanes.away))
        return *ends, away, energy

    possible = (bins.place != here.place) & (land.leader[None] == index)
    if land.allowed is not None:
        possible &= row(land.allowed, here.place) & cell(land.allowed, bins.place, unit)
    energy = swapped(bins, index, traits(land), jnp.unstack(nearby, axis=1), far)[3]
    energy += _lateness_guess(land, table, unit, own, here, bins, acts)
    gain, other = highest(jnp.where(possible, noise - energy, -NEVER))

    there = unpacked(pick(lanes.sheet, other))
    others, near = traits(land, other), jnp.unstack(pick(nearby, other), axis=1)
    far = _less(column(table.pairs, table_row(land, there.place), unit), pick(lanes.felt + acts.pairs, other))
    new_here, new_there, away, energy = swapped(there, other, others, near, far)
    leaves = (land.leader[None] == other) & (index < land.problem.items)
    place = jnp.where(land.leader[None] == unit, there.place, jnp.where(leaves, here.place, bins.place))
    shift = jax.tree.map(jnp.subtract, effect(land, other, others), acts)
    if table.wait is not None:
        new_here = _timed(land, new_here, place, row(table.wait, table_row(land, here.place)) + shift.wait)
        new_there = _timed(land, new_there, place, row(table.wait, table_row(land, there.place)) - shift.wait)
        energy += _lateness_penalty(here, new_here.lateness) + _lateness_penalty(there, new_there.lateness)
    accepted = (gain > -NEVER / 2) & (pick(noise[:, None], other)[:, 0] - energy > inertia)

    def update(values: Array, at_here: Array, at_there: Array) -> Array:
        changed = jnp.where(accepted, place, -1)[:, None]
        values = jnp.where(changed == there.place[:, None], at_there, values)
        return jnp.where(changed == here.place[:, None], at_here, values)

    first = jnp.arange(2)[None] == 0
    rows = table_row(land, jnp.where(first, here.place, there.place))
    signs = jnp.where(accepted, jnp.where(first, 1, -1), 0)[:, :, None, None]
    table = jax.tree.map(lambda sums, change: added(sums, rows, signs * change[:, None]), table, shift)
    return lanes._replace(
        sheet=update(lanes.sheet, packed(new_here), packed(new_there)),
        table=table,
        felt=update(lanes.felt, row(table.pairs, rows[:, :1]), row(table.pairs, rows[:, 1:])),
        cost=lanes.cost + accepted * (near[COST] + far[COST]),
        away=jnp.where(accepted, away, lanes.away),
    )


def _less(rows: Rows, amounts: Array) -> Rows:
    return [values - amounts[:, depth] for depth, values in enumerate(rows)]


def _penalty(land: Landscape, before: Bins, after: Bins, target: Array) -> Array:
    broken = overload(land, after) - overload(land, before) + (after.clashes - before.clashes)
    above = jnp.maximum(after.utilization, target) - jnp.maximum(before.utilization, target)
    per_item = land.problem.items / land.problem.bins / (target + 1e-20)
    return product(before.rules_weight, broken) + product(before.target_weight, above * per_item)


def _lateness_penalty(before: Bins, lateness: Array) -> Array:
    return product(before.rules_weight, hinge(lateness) - hinge(before.lateness))


def _timed(land: Landscape, bin_: Bins, place: Array, wait: Array) -> Bins:
    lateness, tightest = latest(land, place, bin_.place, wait)
    return bin_._replace(lateness=lateness, tightest=tightest)


def _lateness_guess(
    land: Landscape, table: Effect, unit: Array, own: Traits, here: Bins, bins: Bins, acts: Effect
) -> Array:
    """Each swap's penalty for lateness, judged by the two that move and by each bin's tightest task."""
    if land.limit is None or table.wait is None or acts.wait is None:
        return jnp.float32(0)
    index, others = jnp.arange(len(land.leader))[None], traits(land)

    def exchanged(task: Array) -> Array:
        """How much later `task` is if the candidate takes the unit's place in its bin."""
        time = jnp.where(index < task, others.time, 0) - jnp.where(unit < task, own.time, 0)
        return product(time, land.time.per_item)

    stays = jnp.where(unit == here.tightest, -1, here.lateness + exchanged(here.tightest))
    excess = least(row(table.wait, table_row(land, here.place)) - acts.wait - row(land.limit, here.place))
    near = jnp.maximum(stays, excess * others.per_item)

    stays = jnp.where(index == bins.tightest, -1, bins.lateness - exchanged(bins.tightest))
    waits, limits = (
        column(table.wait, table_row(land, bins.place), unit),
        column(land.limit, bins.place, unit),
    )
    excess = functools.reduce(jnp.minimum, map(jnp.subtract, waits, limits))
    far = jnp.maximum(stays, product(excess, own.per_item) - exchanged(unit))
    return _lateness_penalty(here, near) + _lateness_penalty(bins, far)
