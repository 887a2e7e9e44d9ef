"""Lower bounds on linear functions of a network's output, over a region around one input."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxattack.bounds import backward, forward
from jaxattack.bounds.activations import Activation, Relaxation
from jaxattack.bounds.linear import Linear, Weighted
from jaxattack.bounds.network import Network, behind_moves
from jaxattack.bounds.nodes import Node, Values
from jaxattack.bounds.plan import Plan
from jaxattack.bounds.regions import Interval, Region

# The allowance for float32 rounding, in our arithmetic and in the model's own.
VALUE_ROUNDING = 2.0**-20  # a share of the terms that make up a value
CHANGE_ROUNDING = 2.0**-19  # a share of the bound on its change
# A box makes intervals lopsided, but in L1 and L2 few neurons at once get far from the centre. So lines are
# fitted no farther from it than this share of the interval.
LOPSIDED = 0.1

Known = list[Interval]  # for each activation, bounds on the change of its input


class Enclosure(NamedTuple):
    """What is known of the inner layers over one region."""

    intervals: dict[Node, Interval]
    lines: backward.Lines


@dataclasses.dataclass(frozen=True)
class Problem:
    """A network at one input."""

    network: Network
    plan: Plan
    centre: Values
    spreads: Values  # for the first layer, each neuron's largest change in the unit ball

    @classmethod
    def at(cls, network: Network, plan: Plan, point: Array, norm: float) -> "Problem":
        gains, spreads = {network.nodes[0]: jnp.ones(point.shape)}, Values()
        for node in network.nodes[1:] if norm < math.inf else ():
            if isinstance(node, Linear) and node.parents[0] in gains:
                if node.moves:
                    gains[node] = node.magnitude(gains[node.parents[0]])
                elif isinstance(node, Weighted):
                    spreads[node] = node.dual_norms(gains[node.parents[0]], norm)
        return cls(network, plan, network.at(point), spreads)

    @property
    def output(self) -> Array:
        return self.centre[self.network.nodes[-1]].ravel()

    def nothing_known(self) -> Known:
        centres = (self.centre[node.parents[0]] for node in self.network.activations)
        return [(jnp.full_like(centre, -jnp.inf), jnp.full_like(centre, jnp.inf)) for centre in centres]

    def outline(self, region: Region) -> Known | None:
        """What the forward method, if it is the plan's, knows over this one region."""
        if self.plan.inner != "forward":
            return None
        return forward.bounds_over(self.network, self.centre, region, self.plan)

    def known(self, enclosure: Enclosure) -> Known:
        return [enclosure.intervals[node.parents[0]] for node in self.network.activations]

    def enclose(self, region: Region, known: Known | None = None) -> Enclosure:
        """Bound every node, first to last. What is `known` must hold throughout the region."""
        start = self.network.nodes[0]
        intervals, lines = {start: region.interval(start.shape)}, backward.Lines()
        given = dict(zip(self.network.activations, known or ()))
        for node in self.network.nodes[1:]:
            if isinstance(node, Linear):
                intervals[node] = node.interval(*(intervals[parent] for parent in node.parents))
                if node in self.spreads:
                    spread = region.epsilon * self.spreads[node]
                    intervals[node] = _meet(intervals[node], (-spread, spread))
                continue
            assert isinstance(node, Activation)
            source, centre = node.parents[0], self.centre[node.parents[0]]
            bounds = _meet(intervals[source], given.get(node, intervals[source]))
            refined = bounds
            if self.plan.inner == "backward" and not node.direct and not _is_exact(source, region):
                refined = backward.refine(self.network, node, centre, bounds, lines, region, self.plan)
            intervals[source] = _meet(bounds, refined)
            # Without a box, `crown` is the textbook method, whose lines ignore what intervals know.
            textbook = region.down is None and self.plan.method == "crown"
            low, high = refined if textbook else intervals[source]
            typical = (low + high) / 2
            if region.norm < math.inf and not textbook:
                typical = jnp.clip(typical, LOPSIDED * (low - high), LOPSIDED * (high - low))
            lines[node] = node.relax(centre, (low, high), typical)
            intervals[node] = node.interval(centre, intervals[source])
        return Enclosure(intervals, lines)

    def each(self, function: Callable[[Any], Any], rows: Any) -> Any:
        """Apply a function to rows (count, outputs), a chunk at a time."""
        shaped = rows.reshape(-1, *self.network.nodes[-1].shape)
        if len(rows) <= self.plan.rows:
            return jax.vmap(function)(shaped)
        return lax.map(function, shaped, batch_size=self.plan.rows)

    def first_order(self, rows: Array, measure: Callable[[Array], Array]) -> tuple[Array, Array]:
        """`measure` of each row's gradient at the centre, and the size of the terms in its value."""
        lines = backward.Lines()
        for node in self.network.activations:
            slope, zero = node.slope(self.centre[node.parents[0]]), jnp.zeros_like(self.centre[node])
            lines[node] = Relaxation(slope, zero, slope, zero)

        def one(row: Array) -> tuple[Array, Array]:
            pulled = backward.pull_back(self.network, {self.network.nodes[-1]: row}, lines, self.centre)
            return measure(pulled.coefficients), pulled.size

        return self.each(one, rows)

    def falls(self, rows: Array, region: Region, enclosure: Enclosure) -> tuple[Array, Array]:
        """How far each row · output can fall below its value at the centre, and the size of its terms."""

        def coarse(row: Array) -> Array:
            return backward.by_intervals(self.network, row, enclosure.intervals, region)

        def crown(row: Array) -> tuple[Array, Array]:
            start = {self.network.nodes[-1]: row}
            pulled = backward.pull_back(self.network, start, enclosure.lines, self.centre)
            bound = pulled.offset + region.minimum(pulled.coefficients, careful=True)
            return jnp.fmax(bound, coarse(row)), pulled.size

        if self.plan.method == "ibp":
            bounds, sizes = self.each(coarse, rows), self.first_order(rows, jnp.sum)[1]
        else:
            bounds, sizes = self.each(crown, rows)
        return jnp.where(jnp.isnan(bounds), jnp.inf, jnp.maximum(-bounds, 0)), sizes


def rounding(falls: Array, sizes: Array) -> Array:
    return lax.stop_gradient(VALUE_ROUNDING * sizes + CHANGE_ROUNDING * falls)


def in_full_precision(function: Callable[..., Any]) -> Callable[..., Any]:
    """Keep every product that `function` traces out of TF32 and bfloat16."""

    @functools.wraps(function)
    def wrapped(*arguments: Any, **keywords: Any) -> Any:
        with jax.default_matmul_precision("highest"):
            return function(*arguments, **keywords)

    return wrapped


def is_traced(array: object) -> bool:
    return isinstance(array, jax.core.Tracer)


def _meet(first: Interval, second: Interval) -> Interval:
    """The intersection, in which NaN tells nothing. No change at all is always possible."""
    low, high = jnp.fmax(first[0], second[0]), jnp.fmin(first[1], second[1])
    return jnp.where(low > 0, 0, low), jnp.where(high < 0, 0, high)


def _is_exact(node: Node, region: Region) -> bool:
    """Whether intervals already give this node's true range."""
    node = behind_moves(node)
    first_layer = isinstance(node, Weighted) and not behind_moves(node.parents[0]).parents
    return not node.parents or (
        first_layer and (region.norm == math.inf or (region.norm == 2 and region.down is None))
    )
