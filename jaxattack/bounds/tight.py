"""A last backward pass with optimised slopes (α-CROWN, Xu et al. 2021) and, in L2, quadratic terms.

The pass carries A · Δ - ½ Σ Q Δ², with Q ≥ 0. At a ReLU with coefficients c, any slopes g and any λ ≥ 0
give the offset Σ min over t of (c·Δy(t) - ½ Q Δy(t)² - g·t + ½ λ t²), and pass on (g, λ). That is SDP-CROWN's
offset (arXiv 2506.06665), with one λ a neuron. Through a dense layer W, Σ λ Δz² ≤ σ² Σ d Δx² for any weights
d > 0, where σ is the spectral norm of diag(d)^-½ W diag(λ)^½. At the input, Σ Q δ² ≤ max(Q) ε².
RMSProp tunes g, λ and d on estimates of σ; a bound counts only once each σ is proved.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, lax

from jaxattack.bounds import spectral
from jaxattack.bounds.activations import Activation, Elementwise, Maximum, Relu
from jaxattack.bounds.backward import backpropagate
from jaxattack.bounds.linear import Convolution, Dense, Linear
from jaxattack.bounds.network import before_permutations
from jaxattack.bounds.nodes import Node, Values
from jaxattack.bounds.propagation import LayerBounds, Propagator
from jaxattack.bounds.regions import Interval, Region
from jaxattack.core.norms import L2, Norm

STEPS = 120  # more add little to the radius
LEARNING_RATE = 0.12  # λ and d are tuned as logarithms, so a step changes them by about this fraction
PROBES = 2  # vectors of power iteration for each dense layer
ROWS = 20  # tuned together

Params = dict[str, Array]  # keyed by what it is and by the node's number
Terms = tuple[Array, Array]  # A and Q


class DualState(NamedTuple):
    """The state of the search for one row's multipliers."""

    params: Params  # slopes, and the logarithms of λ and d
    probes: Params
    optimizer: Any


@dataclasses.dataclass(frozen=True)
class DualBound:
    """Maximises the Lagrangian dual of each row's bound."""

    propagator: Propagator
    quadratic: list[Node]  # the nodes that may carry a Q
    convolutions: Values  # their σ²
    optimizer: optax.GradientTransformation

    @classmethod
    def of(cls, propagator: Propagator, norm: Norm) -> "DualBound":
        relus = [node.parents[0] for node in propagator.network.activations if isinstance(node, Relu)]
        quadratic = (
            propagator.network.ancestors(relus) if norm is L2 and propagator.plan.inner == "backward" else []
        )
        norms: Values = {
            node: spectral.convolution_squared_norm(node)
            for node in quadratic
            if isinstance(node, Convolution)
        }
        # No momentum: it would carry λ past what the power iteration has seen.
        schedule = optax.cosine_decay_schedule(LEARNING_RATE, STEPS, 0.05)
        return cls(propagator, quadratic, norms, optax.rmsprop(schedule, eps=1e-20, bias_correction=True))

    def _key(self, kind: str, node: Node) -> str:
        return f"{kind} {self.propagator.network.nodes.index(node)}"

    def init(self) -> DualState:
        """The state at which the bound is close to CROWN's."""
        params, probes = Params(), Params()
        for node in self.propagator.network.nodes:
            if isinstance(node, Relu | Elementwise):
                params[self._key("slope", node)] = jnp.zeros(node.shape)
            if isinstance(node, Relu) and node.parents[0] in self.quadratic:
                params[self._key("level", node)] = jnp.zeros(())
                if not _after_convolution(node.parents[0]):  # one part of λ follows Q, one is its own
                    params[self._key("lambda", node)] = jnp.zeros((2, *node.shape))
            if isinstance(node, Dense) and node in self.quadratic:
                probes[self._key("probes", node)] = _probes(node)
                source = node.parents[0]
                if before_permutations(source).parents and not _after_convolution(source, through=True):
                    params[self._key("weights", node)] = jnp.zeros(source.size)
        return DualState(params, probes, self.optimizer.init(params))

    def optimize(
        self, state: DualState, row: Array, region: Region, layers: LayerBounds, steps: int
    ) -> tuple[DualState, Array]:
        """Some steps for one row, and an estimate of how far it can drop."""

        def drop(params: Params, probes: Params) -> tuple[Array, Params]:
            found = dict(probes)
            multipliers = functools.partial(self._multipliers, params, layers)
            pull_quadratic = functools.partial(self._pull_quadratic, params, found, layers, proved=False)
            return self._drop(row, region, layers, multipliers, pull_quadratic), found

        def step(state: DualState, _: None) -> tuple[DualState, Array]:
            (value, probes), gradient = jax.value_and_grad(drop, has_aux=True)(state.params, state.probes)
            gradient = jax.tree.map(lambda part: jnp.nan_to_num(part / value, posinf=0, neginf=0), gradient)
            updates, following = self.optimizer.update(gradient, state.optimizer)
            return DualState(optax.apply_updates(state.params, updates), probes, following), value

        state, values = lax.scan(step, state, length=steps)
        return state, values[-1]

    def freeze(self, states: DualState, rows: Array, region: Region, layers: LayerBounds) -> Params:
        """Each row's multipliers, with proved spectral norms. They hold in this region and any smaller."""

        def one(state: DualState, row: Array) -> Params:
            frozen = Params()

            def multipliers(node: Activation, terms: Terms) -> Terms:
                slope, curvature = self._multipliers(state.params, layers, node, terms)
                frozen[self._key("slope", node)], frozen[self._key("lambda", node)] = slope, curvature
                return slope, curvature

            def pull_quadratic(node: Dense, curvature: Array) -> Array:
                found = self._pull_quadratic(state.params, state.probes, layers, node, curvature, proved=True)
                return frozen.setdefault(self._key("weights", node), found)

            self._drop(row, region, layers, multipliers, pull_quadratic)
            return frozen

        return lax.map(lambda pair: one(*pair), (states, rows))

    def proved_drops(self, frozen: Params, rows: Array, region: Region, layers: LayerBounds) -> Array:
        """Proved bounds on how far the rows can drop; infinite where there is none."""

        def one(own: Params, row: Array) -> Array:
            def multipliers(node: Activation, _: Terms) -> Terms:
                return own[self._key("slope", node)], own[self._key("lambda", node)]

            return self._drop(
                row, region, layers, multipliers, lambda node, _: own[self._key("weights", node)]
            )

        proved_drops = lax.map(lambda pair: one(*pair), (frozen, rows), batch_size=ROWS)
        return jnp.where(jnp.isfinite(proved_drops), jnp.maximum(proved_drops, 0), jnp.inf)

    def _drop(
        self, row: Array, region: Region, layers: LayerBounds, multipliers: Callable, pull_quadratic: Callable
    ) -> Array:
        """One pass. `multipliers` gives slopes and λ; `pull_quadratic` carries Q through a dense layer."""
        network = self.propagator.network

        def step(node: Node, terms: Terms) -> tuple[Sequence[Terms], Array | float]:
            coefficients, curvature = terms
            if isinstance(node, Linear):
                return list(
                    zip(node.pull(coefficients), self._curvature(node, curvature, pull_quadratic))
                ), 0.0
            assert isinstance(node, Activation)
            centre, bounds = self.propagator.centre[node.parents[0]], layers.intervals[node.parents[0]]
            if isinstance(node, Maximum):  # Δy² is at most the sum over its window
                pulled, offset = node.pull(coefficients, layers.lines[node])
                entries = jnp.ones_like(layers.lines[node][0]) * curvature[None]
                return [(pulled, node.scatter(entries))], offset
            slope, passed = multipliers(node, terms)
            if isinstance(node, Elementwise):
                low, high = layers.intervals[node]
                offsets = node.min_residual(centre, bounds, coefficients, slope)[0]
                offsets -= curvature / 2 * jnp.maximum(-low, high) ** 2 if node in self.quadratic else 0
            else:
                assert isinstance(node, Relu)
                offsets = _relu_offsets(node, centre, bounds, terms, (coefficients * slope, passed))
            return [((coefficients * slope), passed)], offsets.sum()

        output = network.nodes[-1]
        row = row.reshape(output.shape)
        (coefficients, curvature), offset = backpropagate(network, {output: (row, jnp.zeros_like(row))}, step)
        return curvature.max() * region.epsilon**2 / 2 - offset - region.minimum(coefficients, exact=True)

    def _curvature(self, node: Linear, curvature: Array, pull_quadratic: Callable) -> Sequence[Array]:
        """The parents' Q."""
        if node not in self.quadratic:
            return [jnp.zeros(parent.shape, curvature.dtype) for parent in node.parents]
        if isinstance(node, Dense):
            return [pull_quadratic(node, curvature.ravel()).reshape(node.parents[0].shape)]
        if isinstance(node, Convolution):
            return [jnp.full(node.parents[0].shape, curvature.max() * self.convolutions[node])]
        totals = node.magnitude(*(jnp.ones(parent.shape, curvature.dtype) for parent in node.parents))
        return node.transposed(node.magnitude, curvature * totals)  # by Cauchy and Schwarz

    def _multipliers(self, params: Params, layers: LayerBounds, node: Activation, terms: Terms) -> Terms:
        """Slopes and λ, as departures from CROWN's lines and from a λ that suits each neuron's interval."""
        coefficients, curvature = lax.stop_gradient(terms[0]), terms[1]
        centre, (low, high) = self.propagator.centre[node.parents[0]], layers.intervals[node.parents[0]]
        lines, shift = layers.lines[node], params[self._key("slope", node)]
        if not isinstance(node, Relu):
            bent = (lines.lower_offset != 0) | (lines.upper_offset != 0)
            slope = jnp.where(coefficients > 0, lines.lower_slope, lines.upper_slope)
            return slope + jnp.where(bent, shift / 4, 0), jnp.zeros_like(curvature)
        unstable, chord = (centre + low < 0) & (centre + high > 0), lines.upper_slope
        slope = chord + jnp.where(unstable, jnp.tanh(2 * shift) * jnp.where(shift >= 0, 1 - chord, chord), 0)
        passed = jnp.where(centre + high > 0, curvature, 0)
        if node.parents[0] not in self.quadratic:
            return slope, passed
        sizes, widths = jnp.where(unstable, abs(coefficients), 0), jnp.where(unstable, high - low, 0)
        level = 2 * jnp.exp(2 * params[self._key("level", node)])
        if self._key("lambda", node) not in params:
            return slope, passed + jnp.where(unstable, level * sizes.sum() / (widths.sum() + 1e-30), 0)
        kept, own = jnp.exp(params[self._key("lambda", node)])
        return slope, jnp.where(unstable, kept * passed + own * level * sizes / (widths + 1e-30), passed)

    def _pull_quadratic(
        self, params: Params, probes: Params, layers: LayerBounds, node: Dense, curvature: Array, proved: bool
    ) -> Array:
        """σ² d, without the inputs that can't change. Unless `proved`, σ is estimated from `probes`."""
        low, high = layers.intervals[node.parents[0]]
        moving, key = ~(high - low <= 0).ravel(), self._key("probes", node)
        weights = jnp.exp(0.4 * params.get(self._key("weights", node), jnp.zeros(len(moving))))

        def iterate(vectors: Array) -> tuple[Array, Array]:
            vectors = jnp.where(moving[None], vectors + 1e-3 * _probes(node), 0)  # no direction dies out
            images = vectors @ node.weights
            quotients = (images**2 @ curvature) / (vectors**2 @ weights + 1e-30)
            following = lax.stop_gradient((images * curvature[None]) @ node.rows / weights[None])
            return following / (abs(following).max(1, keepdims=True) + 1e-30), quotients

        if proved:
            _, quotients = lax.scan(lambda vectors, _: iterate(vectors), probes[key], length=30)
            scaled = jnp.where(moving, lax.rsqrt(weights), 0)[:, None] * node.weights
            scaled *= jnp.sqrt(curvature)[None]
            return jnp.where(moving, spectral.squared_norm(scaled, quotients[-1].max()) * weights, 0)
        probes[key], quotients = iterate(iterate(probes[key])[0])
        return jnp.where(moving, quotients.mean() * weights, 0)


def _probes(node: Dense) -> Array:
    return jnp.asarray(np.random.default_rng(0).normal(size=(PROBES, node.parents[0].size)), float)


def _relu_offsets(node: Relu, centre: Array, bounds: Interval, before: Terms, after: Terms) -> Array:
    """Each minimum lies at an end, at the bend, or where the parabola on one side of it turns."""
    (coefficients, curvature), (slope, passed) = before, after

    def objective(change: Array) -> Array:
        output = node.change(centre, change)
        return output * (coefficients - curvature / 2 * output) - change * (slope - passed / 2 * change)

    inactive = slope / jnp.maximum(passed, 1e-30)
    active = slope - coefficients + curvature * jnp.minimum(centre, 0)
    active /= jnp.maximum(passed - curvature, 1e-30)
    points = [jnp.clip(point, *bounds) for point in (-centre, *lax.stop_gradient((inactive, active)))]
    return functools.reduce(jnp.minimum, map(objective, [*bounds, *points]))


def _after_convolution(node: Node, through: bool = False) -> bool:
    """Whether Q goes from here to a convolution, which only heeds the largest; `through` one activation."""
    if isinstance(node, Dense | Convolution):
        return isinstance(node, Convolution)
    if isinstance(node, Activation) and not through:
        return False
    through &= isinstance(node, Linear | Maximum)
    return any(_after_convolution(parent, through) for parent in node.parents)


def tight_drops(propagator: Propagator, rows: Array, region: Region, layers: LayerBounds) -> Array:
    """How far each row can drop. Gradients treat the multipliers as constants."""

    def constant(table: dict[Node, Any]) -> dict[Node, Any]:
        return {node: lax.stop_gradient(entry) for node, entry in table.items()}

    dual = DualBound.of(dataclasses.replace(propagator, centre=constant(propagator.centre)), region.norm)
    fixed = lax.stop_gradient(region), LayerBounds(constant(layers.intervals), constant(layers.lines))
    states = lax.map(lambda row: dual.optimize(dual.init(), row, *fixed, STEPS)[0], rows, batch_size=ROWS)
    frozen = lax.stop_gradient(dual.freeze(lax.stop_gradient(states), rows, *fixed))
    return dataclasses.replace(dual, propagator=propagator).proved_drops(frozen, rows, region, layers)
