"""Lower bounds on linear functions of a network's output, over a region around one input."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxattack.bounds import backward, forward, rounding
from jaxattack.bounds.activations import Activation, Relaxation
from jaxattack.bounds.linear import Linear, WeightedLayer
from jaxattack.bounds.network import Network, before_permutations
from jaxattack.bounds.nodes import Node, Values
from jaxattack.bounds.plan import BoundPlan
from jaxattack.bounds.regions import Interval, Region
from jaxattack.core.norms import L2, LINF, Norm

# A box makes intervals lopsided, but in L1 and L2 few neurons at once get far from the centre. So lines are
# fitted no farther from it than this share of the interval.
MAX_ANCHOR_SHIFT = 0.1

Preactivations = list[Interval]  # for each activation, bounds on the change of its input


class LayerBounds(NamedTuple):
    """Every node's interval and every activation's relaxation, over one region."""

    intervals: dict[Node, Interval]
    lines: backward.Relaxations


@dataclasses.dataclass(frozen=True)
class Propagator:
    """Propagates bounds through a network, around one input."""

    network: Network
    plan: BoundPlan
    centre: Values
    dual_norms: Values  # for the first layer, each neuron's largest change in the unit ball

    @classmethod
    def at(cls, network: Network, plan: BoundPlan, point: Array, norm: Norm) -> "Propagator":
        return cls(network, plan, network.at(point), first_layer_norms(network, norm))

    @property
    def output(self) -> Array:
        return self.centre[self.network.nodes[-1]].ravel()

    def unbounded(self) -> Preactivations:
        """Pre-activation bounds that say nothing."""
        centres = (self.centre[node.parents[0]] for node in self.network.activations)
        return [(jnp.full_like(centre, -jnp.inf), jnp.full_like(centre, jnp.inf)) for centre in centres]

    def forward_bounds(self, region: Region) -> Preactivations | None:
        """Pre-activation bounds by the forward method, if that is the plan's."""
        if self.plan.inner != "forward":
            return None
        return forward.bounds_over(self.network, self.centre, region, self.plan)

    def preactivations(self, layers: LayerBounds) -> Preactivations:
        """The bounds on each activation's input."""
        return [layers.intervals[node.parents[0]] for node in self.network.activations]

    def layer_bounds(self, region: Region, known: Preactivations | None = None) -> LayerBounds:
        """Bound every node, first to last. What is `known` must hold throughout the region."""
        start = self.network.nodes[0]
        intervals, lines = {start: region.interval(start.shape)}, backward.Relaxations()
        given = dict(zip(self.network.activations, known or ()))
        for node in self.network.nodes[1:]:
            if isinstance(node, Linear):
                intervals[node] = node.interval(*(intervals[parent] for parent in node.parents))
                if node in self.dual_norms:
                    reach = region.epsilon * self.dual_norms[node]
                    intervals[node] = _meet(intervals[node], (-reach, reach))
                continue
            assert isinstance(node, Activation)
            source, centre = node.parents[0], self.centre[node.parents[0]]
            bounds = _meet(intervals[source], given.get(node, intervals[source]))
            refined = bounds
            if self.plan.inner == "backward" and not node.stacked and not _is_exact(source, region):
                refined = backward.refine(self.network, node, centre, bounds, lines, region, self.plan)
            intervals[source] = _meet(bounds, refined)
            # Without a box, `crown` is the textbook method, whose lines ignore what intervals know.
            textbook = region.down is None and self.plan.method == "crown"
            low, high = refined if textbook else intervals[source]
            anchor = (low + high) / 2
            if region.norm is not LINF and not textbook:
                anchor = jnp.clip(anchor, MAX_ANCHOR_SHIFT * (low - high), MAX_ANCHOR_SHIFT * (high - low))
            lines[node] = node.relax(centre, (low, high), anchor)
            intervals[node] = node.interval(centre, intervals[source])
        return LayerBounds(intervals, lines)

    def map_rows(self, function: Callable[[Any], Any], rows: Any) -> Any:
        """Apply a function to rows (count, outputs), a chunk at a time."""
        shaped = rows.reshape(-1, *self.network.nodes[-1].shape)
        if len(rows) <= self.plan.rows:
            return jax.vmap(function)(shaped)
        return lax.map(function, shaped, batch_size=self.plan.rows)

    def first_order(
        self, rows: Array, measure: Callable[[Array], Array], errors: Values
    ) -> tuple[Array, Array]:
        """`measure` of each row's gradient at the centre, and the part of the `errors` that reaches it."""
        lines = backward.Relaxations()
        for node in self.network.activations:
            slope, zero = node.slope(self.centre[node.parents[0]]), jnp.zeros_like(self.centre[node])
            lines[node] = Relaxation(slope, zero, slope, zero)

        def one(row: Array) -> tuple[Array, Array]:
            pulled = backward.back_substitute(self.network, {self.network.nodes[-1]: row}, lines, errors)
            return measure(pulled.coefficients), pulled.error

        return self.map_rows(one, rows)

    def drops(self, rows: Array, region: Region, layers: LayerBounds) -> tuple[Array, Array]:
        """How far each row · output can drop from its value at the centre, and its rounding error."""
        errors = rounding.entry_errors(self.network, self.centre, layers.intervals)

        def ibp(row: Array) -> Array:
            return backward.interval_bound(self.network, row, layers.intervals, region)

        def crown(row: Array) -> tuple[Array, Array]:
            start = {self.network.nodes[-1]: row}
            pulled = backward.back_substitute(self.network, start, layers.lines, errors)
            bound = pulled.offset + region.minimum(pulled.coefficients, exact=True)
            return jnp.fmax(bound, ibp(row)), pulled.error

        if self.plan.method == "ibp":
            bounds, reached = self.map_rows(ibp, rows), self.first_order(rows, jnp.sum, errors)[1]
        else:
            bounds, reached = self.map_rows(crown, rows)
        return jnp.where(jnp.isnan(bounds), jnp.inf, jnp.maximum(-bounds, 0)), reached


def first_layer_norms(network: Network, norm: Norm) -> Values:
    """For layers that read the input itself, each neuron's largest change in the unit L1 or L2 ball."""
    gains, dual_norms = {network.nodes[0]: jnp.ones(network.nodes[0].shape)}, Values()
    for node in network.nodes[1:] if norm is not LINF else ():
        if isinstance(node, Linear) and node.parents[0] in gains:
            if node.permutes:
                gains[node] = node.magnitude(gains[node.parents[0]])
            elif isinstance(node, WeightedLayer):
                dual_norms[node] = node.dual_norms(gains[node.parents[0]], norm)
    return dual_norms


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
    node = before_permutations(node)
    first_layer = isinstance(node, WeightedLayer) and not before_permutations(node.parents[0]).parents
    return not node.parents or (
        first_layer and (region.norm is LINF or (region.norm is L2 and region.down is None))
    )
