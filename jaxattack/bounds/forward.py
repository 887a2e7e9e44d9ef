"""Bounds on the hidden layers of networks that are too large for a backward pass from every neuron.

This is affine arithmetic, as in the zonotopes of DeepZ (Singh et al. 2018), with slopes fixed at the centre.
Each activation is replaced by its tangent at the centre plus an error, which is 0 for a stable neuron.
A hidden neuron's change is then exactly linear in the input's change and in the errors before it. The
coefficients come from forward passes: one for each entry of the input and one for each unstable neuron.
They don't depend on the radius, so one sweep serves many radii. Errors for which the budget of passes
doesn't suffice are carried as intervals.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxattack.bounds.activations import Activation
from jaxattack.bounds.backward import compact
from jaxattack.bounds.linear import Linear
from jaxattack.bounds.network import Network
from jaxattack.bounds.nodes import Node, Values
from jaxattack.bounds.plan import BoundPlan
from jaxattack.bounds.regions import Interval, Region
from jaxattack.core.norms import L1, L2, LINF
from jaxsweep.devices import round_up

ERROR_WORK = 4e11  # floating-point operations for the passes of unstable neurons
# The radii of one sweep: they span a factor of 18, and interpolating over a step of 1.25 loses little.
NUM_RADII, RADIUS_RATIO = 14, 1.25
BUDGET_BISECTIONS = 8  # of six decades, which finds the largest affordable radius within 6%

Layers = list[Array]  # one array for each activation
Gather = Callable[[Array, Array], Array]  # a layer's total, and a chunk of its coefficients, to a new total


@dataclasses.dataclass(frozen=True)
class Linearization:
    """The network with every activation replaced by its tangent."""

    network: Network
    centre: Values
    plan: BoundPlan
    slopes: Values

    @classmethod
    def at(cls, network: Network, centre: Values, plan: BoundPlan) -> "Linearization":
        return cls(network, centre, plan, {a: a.slope(centre[a.parents[0]]) for a in network.activations})

    def costs(self) -> Array:
        """For each activation, the work of a pass from it to the last."""
        nodes = self.network.nodes[: self.network.nodes.index(self.network.activations[-1]) + 1]
        after = dict(zip(nodes[::-1], np.cumsum([0] + [node.work for node in nodes[::-1]])))
        return jnp.array([after[node] for node in self.network.activations], float)

    def push(self, layer: Array | None, indices: Array, gather: Gather, totals: Layers) -> Layers:
        """Pass a unit change of each of these entries, of one activation or else the input, forwards."""
        nodes, activations = self.network.nodes, self.network.activations
        dtype = self.centre[nodes[0]].dtype

        def units(node: Node, here: Array | bool) -> Array:
            chosen = (indices[:, None] == jnp.arange(node.size)[None]) & here
            return chosen.astype(dtype).reshape(-1, *node.shape)

        changes, totals, first = {nodes[0]: units(nodes[0], layer is None)}, list(totals), 1
        for number, end in enumerate(activations):
            last = nodes.index(end)
            segment, first = nodes[first : last + 1], last + 1
            later = {parent for node in nodes[first:] for parent in node.parents}
            kept = [node for node in segment if node in later or node is end]

            def run(total: Array, segment: list = segment, kept: list = kept) -> tuple[Layers, Array]:
                *linear, end = segment
                found = dict(changes)
                for node in linear:
                    found[node] = jax.vmap(node.apply)(*(found[parent] for parent in node.parents))
                source = found[end.parents[0]]
                found[end] = jax.vmap(functools.partial(end.push, self.slopes[end]))(source)
                return [found[node] for node in kept], gather(total, source.reshape(len(indices), -1))

            def skip(total: Array, number: int = number, kept: list = kept) -> tuple[Layers, Array]:
                return [units(node, (node is kept[-1]) & (layer == number)) for node in kept], total

            if layer is None:
                outputs, totals[number] = run(totals[number])
            else:
                outputs, totals[number] = lax.cond(layer < number, run, skip, totals[number])
            changes.update(zip(kept, outputs))
        return totals

    def from_input(self, region: Region) -> tuple[Array, Layers]:
        """The region's middle, and how far each activation's input can stray from its value there."""
        start, rows = self.network.nodes[0], self.plan.rows
        low, high = region.interval(start.shape)
        chunks = -(-start.size // rows)
        radii = jnp.pad((high - low).ravel() / 2, (0, chunks * rows - start.size))

        def chunk(number: Array, totals: Layers) -> Layers:
            def gather(total: Array, changes: Array) -> Array:
                if region.norm is LINF:
                    return total + lax.dynamic_slice_in_dim(radii, number * rows, rows) @ abs(changes)
                if region.norm is L1:
                    return jnp.maximum(total, abs(changes).max(0))
                return total + (changes**2).sum(0)

            return self.push(None, number * rows + jnp.arange(rows), gather, totals)

        tiny = (
            start.size * jnp.finfo(low.dtype).tiny if region.norm is L2 else 0
        )  # for squares that underflow
        totals = [jnp.full(node.parents[0].size, tiny, low.dtype) for node in self.network.activations]
        totals = self.plan.repeat(jnp.int32(chunks), chunks, chunk, totals)
        if region.norm is LINF:
            return (low + high) / 2, totals
        dual_norms = map(jnp.sqrt, totals) if region.norm is L2 else totals
        return jnp.zeros_like(low), [region.epsilon * dual_norm for dual_norm in dual_norms]

    def intervals(
        self, middle: Array, radii: Layers, tracked: Layers
    ) -> tuple[list[Interval], list[Interval]]:
        """Each activation's input bounds and errors. `radii` cover the input and the `tracked` errors."""
        middles, remainders = {self.network.nodes[0]: middle}, {self.network.nodes[0]: jnp.zeros_like(middle)}
        bounds, errors = list[Interval](), list[Interval]()
        for node in self.network.nodes[1:]:
            if isinstance(node, Linear):
                middles[node] = node.apply(*(middles[parent] for parent in node.parents))
                remainders[node] = node.magnitude(*(remainders[parent] for parent in node.parents))
                continue
            assert isinstance(node, Activation)
            source, slope, number = node.parents[0], self.slopes[node], len(bounds)
            radius = radii[number].reshape(source.shape) + abs(remainders[source])
            middle = middles[source]
            bounds.append((jnp.minimum(middle - radius, 0), jnp.maximum(middle + radius, 0)))
            low, high = node.error(self.centre[source], bounds[-1])
            errors.append((low, high))
            middles[node] = node.push(slope, middle) + (low + high) / 2
            own = jnp.where(tracked[number].reshape(node.shape), 0, (high - low) / 2)
            remainders[node] = node.push(abs(slope), remainders[source]) + own
        return bounds, errors

    def sweep(self, middle: Array, radii: Layers, scales: Array, max_growth: Array | float) -> list[Interval]:
        """Bounds (scales, *shape) for each activation, with the input's part grown by each of `scales`.

        No more work goes to a scale once its bounds are as wide as the input's part alone at `max_growth`.
        """
        activations, rows, costs = self.network.activations, self.plan.rows, self.costs()
        length = round_up(max(node.size for node in activations), rows)
        middles = jax.vmap(lambda scale: scale * middle)(scales)

        def layer(state: ForwardState, number: Array) -> tuple[ForwardState, None]:
            bounds, errors = jax.vmap(self.intervals, (0, 0, None))(middles, state.radii, state.tracked)

            def widths_of(error: Interval) -> Array:
                widths = (error[1] - error[0]).reshape(len(scales), -1) / 2
                return jnp.pad(widths, ((0, 0), (0, length - widths.shape[1])))

            widths = lax.switch(number, [functools.partial(widths_of, error) for error in errors])
            # Track the unstable neurons of the largest scale that half of the remaining budget covers.
            affordable = (widths != 0).sum(1) * costs[number] <= state.budget / 2
            growth = jnp.stack([now.sum(1) / first.sum() for now, first in zip(state.radii, radii)])[number]
            affordable &= ~(growth > max_growth)
            wanted = ((widths != 0) & affordable[:, None]).any(0) & (number < len(activations) - 1)
            order, _, count = compact(wanted, length)

            def chunk(position: Array, radii: Layers) -> Layers:
                indices = lax.dynamic_slice_in_dim(order, position * rows, rows)
                weights = jnp.where((position * rows + jnp.arange(rows) < count)[None], widths[:, indices], 0)
                return self.push(
                    number, indices, lambda total, changes: total + weights @ abs(changes), radii
                )

            grown = self.plan.repeat(-(-count // rows), length // rows, chunk, state.radii)
            tracked = [jnp.where(number == i, wanted[: len(m)], m) for i, m in enumerate(state.tracked)]
            return ForwardState(grown, tracked, state.budget - count * costs[number], bounds), None

        blank = [jnp.zeros((len(scales), *node.parents[0].shape), middle.dtype) for node in activations]
        start = ForwardState(
            radii=[scales[:, None] * radius[None] for radius in radii],
            tracked=[jnp.zeros(node.size, bool) for node in activations],
            budget=jnp.asarray(2 * ERROR_WORK, float),
            bounds=list(zip(blank, blank)),
        )
        return lax.scan(layer, start, jnp.arange(len(activations)))[0].bounds


class ForwardState(NamedTuple):
    """The state of a sweep between two activations."""

    radii: Layers  # (scales, inputs of the activation)
    tracked: Layers  # the errors that have had their own pass
    budget: Array
    bounds: list[Interval]


def bounds_over(network: Network, centre: Values, region: Region, plan: BoundPlan) -> list[Interval]:
    """Bounds on the change of each activation's input."""
    tangent = Linearization.at(network, centre, plan)
    bounds = tangent.sweep(*tangent.from_input(region), jnp.ones(1, region.epsilon.dtype), math.inf)
    return jax.tree.map(lambda array: array[0], bounds)


class BoundsByRadius(NamedTuple):
    """Bounds for a rising series of radii that starts at 0, from one sweep."""

    radii: Array
    bounds: list[Interval]
    convex: bool  # whether bounds are convex in the radius, so that they may be interpolated

    @classmethod
    def up_to(cls, network: Network, centre: Values, region: Region, plan: BoundPlan) -> "BoundsByRadius":
        """It ends at the region's radius, or where the unstable neurons would outgrow their budget."""
        tangent = Linearization.at(network, centre, plan)
        down, up = jax.tree.map(lambda room: (room > 0).astype(room.dtype), (region.down, region.up))
        middle, radii = tangent.from_input(Region(jnp.ones_like(region.epsilon), down, up, region.norm))

        def halve(_: int, bracket: Interval) -> Interval:
            trial, counts = jnp.sqrt(bracket[0]) * jnp.sqrt(bracket[1]), []
            for node, radius in zip(network.activations, radii):
                reach = trial * radius.reshape(node.parents[0].shape)
                low, high = node.error(centre[node.parents[0]], (-reach, reach))
                counts.append((high > low).sum())
            fits = jnp.stack(counts) @ tangent.costs() <= ERROR_WORK / 2
            return jnp.where(fits, trial, bracket[0]), jnp.where(fits, bracket[1], trial)

        _, top = lax.fori_loop(0, BUDGET_BISECTIONS, halve, (region.epsilon * 1e-6, region.epsilon))
        scales = top * RADIUS_RATIO ** jnp.arange(1.0 - NUM_RADII, 1.0)
        swept = tangent.sweep(middle, radii, scales, 2 * region.epsilon)
        bounds = jax.tree.map(lambda array: jnp.concatenate([jnp.zeros_like(array[:1]), array]), swept)
        return cls(jnp.pad(scales, (1, 0)), bounds, all(node.convex for node in network.activations))

    def at(self, radius: Array) -> list[Interval]:
        """Bounds that hold within any radius; past the last one they are NaN, which tells nothing."""
        above = jnp.clip(jnp.sum(self.radii < radius), 1, NUM_RADII)
        share = (radius - self.radii[above - 1]) / (self.radii[above] - self.radii[above - 1])
        share = jnp.where(radius > self.radii[-1], jnp.nan, share if self.convex else 1)
        return jax.tree.map(lambda array: (1 - share) * array[above - 1] + share * array[above], self.bounds)
