"""One move of `Memetic`'s lanes: a unit weighs every move and swap at once, and a heat bath picks one.

A lane lowers cost + Σ over bins of (a weight × broken rules + another × utilization above its target). A
weight rises while its bin offends and sinks while it doesn't, so no penalty needs tuning to a system.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxopt_ima.algorithms.memetic_landscape import Effect, Landscape, at, effect
from jaxopt_ima.algorithms.memetic_lanes import (
    NEVER,
    Bins,
    Lanes,
    added,
    bin_state,
    breach,
    cell,
    highest,
    hinge,
    latest,
    least,
    overload,
    pick,
    row,
    surplus_moves,
    table_row,
)
from jaxopt_ima.arrays import product

Change = tuple[Array, Array]  # for each candidate: in the unit's bin, and in the candidate's


class Weights(NamedTuple):
    """Penalties for an excess of one item, in temperatures. Every item carries its bin's."""

    rules: Array
    target: Array
    moves: Array  # (lanes, 1)


class Climate(NamedTuple):
    """What stays fixed through one generation, (lanes, 1) each."""

    coldness: Array  # 1 / temperature, in units of cost
    target: Array  # the utilization to stay below
    rise: Weights  # a weight's factor for a move after which its bin offends
    fall: Weights  # and for any other move
    floor: Weights
    ceiling: Weights


def move(
    land: Landscape,
    lanes: Lanes,
    weights: Weights,
    climate: Climate,
    unit: Array,
    noise: Array,
    inertia: Array,
) -> tuple[Lanes, Weights]:
    """Swap each lane's `unit` with the unit or hole that lowers the energy most, less Gumbel `noise`.

    A lane stays where it is unless that beats `inertia`, the noise of doing nothing. A swap's effect on the
    deadlines is estimated for all candidates, and worked out for the chosen one.
    """
    place, table, felt, bins = lanes.place, lanes.table, lanes.felt, lanes.bins
    index, home = jnp.arange(place.shape[1])[None], pick(place, unit)
    home_row, acts = table_row(land, home), effect(land, unit)
    here, (here_rules, here_target) = jax.tree.map(lambda values: pick(values, unit), (bins, weights[:2]))

    def own_change(values: Array) -> Change:
        near = row(values, home) - cell(values, home, unit)
        return near, cell(values, place, unit) - cell(values, place, index) if len(values) > 1 else -near

    def pair_change(sums: Array, own: Array, between: Array) -> Change:
        far = cell(sums, table_row(land, place), unit) - own
        return row(sums, home_row) - pick(own, unit) - between, far - between

    time, memory = own_change(land.time.demand), own_change(land.memory.demand)
    cost = sum(pair_change(table.cost, felt.cost, acts.cost))
    clashes = away = (0 * place, 0 * place)
    if table.clashes is not None:
        clashes = pair_change(table.clashes, felt.clashes, acts.clashes)  # type: ignore[arg-type]

    def penalty(bin_: Bins, rules: Array, target: Array, side: int) -> Array:
        broken = overload(land, bin_.time + time[side], bin_.memory + memory[side]) + clashes[side]
        above = bin_.utilization - climate.target
        rise = product(bin_.time_rate, time[side]) + product(bin_.memory_rate, memory[side])
        higher = (jnp.maximum(above + rise, 0) - jnp.maximum(above, 0)) * (
            land.problem.items / land.problem.bins
        )
        return product(rules, broken - overload(land, bin_.time, bin_.memory)) + product(target, higher)

    energy = product(climate.coldness, cost) - noise
    energy += penalty(here, here_rules, here_target, 0) + penalty(bins, weights.rules, weights.target, 1)
    if land.away is not None:
        away = own_change(land.away)
        surplus = surplus_moves(land, lanes.away + sum(away)) - surplus_moves(land, lanes.away)
        energy += product(weights.moves, surplus)
    possible = (place != home) & (land.leader[None] == index)
    if land.allowed is not None:
        possible &= row(land.allowed, home) & cell(land.allowed, place, unit)
    energy = jnp.where(possible, energy, NEVER)
    guess = 0 * energy
    if land.tasks is not None:
        near, far = _lateness_guess(land, lanes, unit, home, here, acts)
        guess = product(here_rules, hinge(near)) + product(weights.rules, hinge(far) - hinge(bins.lateness))
    _, other = highest(-energy - guess)

    there, needed = pick(place, other), pick(energy, other)
    there_row = table_row(land, there)
    yonder, (far_rules, far_target) = jax.tree.map(lambda values: pick(values, other), (bins, weights[:2]))
    leaves = (land.leader[None] == other) & (index < land.problem.items)
    swapped = jnp.where(land.leader[None] == unit, there, jnp.where(leaves, home, place))
    shift = jax.tree.map(jnp.subtract, effect(land, other), acts)

    def after(before: Bins, bin_: Array, side: int) -> Bins:
        late = before.lateness, before.tightest
        if table.wait is not None:
            wait = row(table.wait, table_row(land, bin_)) + (1 - 2 * side) * shift.wait
            late = latest(land, swapped, bin_, wait)
        olds, changes = (before.time, before.memory, before.clashes), (time, memory, clashes)
        return bin_state(
            land, bin_, *(old + pick(change[side], other) for old, change in zip(olds, changes)), *late
        )

    new_here, new_yonder = after(here, home, 0), after(yonder, there, 1)
    needed += product(here_rules, hinge(new_here.lateness) - hinge(here.lateness))
    needed += product(far_rules, hinge(new_yonder.lateness) - hinge(yonder.lateness))
    accepted = needed < -inertia

    place = jnp.where(accepted, swapped, place)
    changed = jnp.where(accepted, home, -1), jnp.where(accepted, there, -1)

    def update(values: Array, near: Array, far: Array) -> Array:
        return jnp.where(place == changed[0], near, jnp.where(place == changed[1], far, values))

    def transfer(sums: Array, rows: Array) -> Array:
        sign = accepted.reshape(-1, *[1] * (rows.ndim - 1))
        return added(added(sums, home_row[:, 0], rows * sign), there_row[:, 0], -rows * sign)

    table = jax.tree.map(transfer, table, shift)
    lanes = Lanes(
        place=place,
        table=table,
        felt=jax.tree.map(
            lambda own, sums: update(own, row(sums, home_row), row(sums, there_row)),
            felt,
            table._replace(wait=None),
        ),
        bins=jax.tree.map(update, bins, new_here, new_yonder),
        cost=lanes.cost + accepted * pick(cost, other),
        away=lanes.away + accepted * pick(sum(away), other),
    )
    rules, target = (
        update(weights.rules, here_rules, far_rules),
        update(weights.target, here_target, far_target),
    )
    return lanes, _adapted(land, lanes, Weights(rules, target, weights.moves), climate)


def _adapted(land: Landscape, lanes: Lanes, weights: Weights, climate: Climate) -> Weights:
    def scaled(weight: Array, excess: Array, rise: Array, fall: Array, floor: Array, ceiling: Array) -> Array:
        return jnp.clip(weight * jnp.where(excess > 0, rise, fall), floor, ceiling)

    above = lanes.bins.utilization - climate.target
    excess = Weights(breach(land, lanes.bins), above, surplus_moves(land, lanes.away))
    return jax.tree.map(scaled, weights, excess, climate.rise, climate.fall, climate.floor, climate.ceiling)


def _lateness_guess(
    land: Landscape, lanes: Lanes, unit: Array, home: Array, here: Bins, acts: Effect
) -> Change:
    """Both bins' lateness after each swap, judged by the two that move and by each bin's tightest task."""
    assert land.tasks is not None and lanes.table.wait is not None
    place, bins, wait, limit = lanes.place, lanes.bins, lanes.table.wait, land.tasks.limit
    index = jnp.arange(place.shape[1])[None]
    mass = land.time.demand * land.time.per_item
    own_mass = at(mass[0], unit)

    def weighs(first: Array, mass: Array, second: Array) -> Array:
        return jnp.where(first < second, mass, 0)

    stays = here.lateness + weighs(index, mass, here.tightest) - weighs(unit, own_mass, here.tightest)
    excess = least(row(wait, table_row(land, home)) - acts.wait - row(limit, home))
    near = jnp.maximum(jnp.where(unit == here.tightest, -1, stays), excess * land.tasks.per_item[None])

    stays = bins.lateness + weighs(unit, own_mass, bins.tightest) - weighs(index, mass, bins.tightest)
    points = (jnp.arange(wait.shape[1]) * index.size)[None, :, None] + unit[:, None]
    waits = cell(wait.reshape(len(wait), -1), table_row(land, place)[:, None], points)
    excess = least(waits - cell(limit.reshape(len(limit), -1), place[:, None], points))
    arrives = product(excess, at(land.tasks.per_item, unit)) - weighs(index, mass, unit)
    return near, jnp.maximum(jnp.where(index == bins.tightest, -1, stays), arrives)
