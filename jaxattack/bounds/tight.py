"""A last backward pass with optimised slopes and, in L2, quadratic terms.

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
from jaxattack.bounds.activations import Activation, Curve, Maximum, Relu
from jaxattack.bounds.backward import walk
from jaxattack.bounds.linear import Convolution, Dense, Linear
from jaxattack.bounds.network import behind_moves
from jaxattack.bounds.nodes import Node, Values
from jaxattack.bounds.propagation import Enclosure, Problem
from jaxattack.bounds.regions import Interval, Region

STEPS = 120
RATE = 0.12
PROBES = 2  # vectors of power iteration for each dense layer
ROWS = 20  # tuned together

Tree = dict[str, Array]  # keyed by what it is and by the node's number
Terms = tuple[Array, Array]  # A and Q


class Tuning(NamedTuple):
    """The state of the search for one row's multipliers."""

    free: Tree  # slopes, and the logarithms of λ and d
    probes: Tree
    optimizer: Any


@dataclasses.dataclass(frozen=True)
class Tightener:
    problem: Problem
    curved: list[Node]  # the nodes that may carry a Q
    convolutions: Values  # their σ²
    optimizer: optax.GradientTransformation

    @classmethod
    def of(cls, problem: Problem, norm: float) -> "Tightener":
        relus = [node.parents[0] for node in problem.network.activations if isinstance(node, Relu)]
        curved = problem.network.leading_to(relus) if norm == 2 and problem.plan.inner == "backward" else []
        norms: Values = {
            node: spectral.convolution_squared_norm(node) for node in curved if isinstance(node, Convolution)
        }
        # No momentum: it would carry λ past what the power iteration has seen.
        optimizer = optax.rmsprop(
            optax.cosine_decay_schedule(RATE, STEPS, 0.05), eps=1e-20, bias_correction=True
        )
        return cls(problem, curved, norms, optimizer)

    def _key(self, kind: str, node: Node) -> str:
        return f"{kind} {self.problem.network.nodes.index(node)}"

    def start(self) -> Tuning:
        free, probes = Tree(), Tree()
        for node in self.problem.network.nodes:
            if isinstance(node, Relu | Curve):
                free[self._key("slope", node)] = jnp.zeros(node.shape)
            if isinstance(node, Relu) and node.parents[0] in self.curved:
                free[self._key("level", node)] = jnp.zeros(())
                if not _after_convolution(node.parents[0]):
                    free[self._key("lambda", node)] = jnp.zeros(
                        (2, *node.shape)
                    )  # for Q's share, and the rest
            if isinstance(node, Dense) and node in self.curved:
                probes[self._key("probes", node)] = _probes(node)
                if behind_moves(node.parents[0]).parents and not _after_convolution(
                    node.parents[0], through=True
                ):
                    free[self._key("weights", node)] = jnp.zeros(node.parents[0].size)
        return Tuning(free, probes, self.optimizer.init(free))

    def tune(
        self, state: Tuning, row: Array, region: Region, enclosure: Enclosure, steps: int
    ) -> tuple[Tuning, Array]:
        """Some steps for one row, and an estimate of how far it can fall."""

        def fall(free: Tree, probes: Tree) -> tuple[Array, Tree]:
            found = dict(probes)
            choose = functools.partial(self._choose, free, enclosure)
            spread = functools.partial(self._spread, free, found, enclosure, proved=False)
            return self._fall(row, region, enclosure, choose, spread), found

        def step(state: Tuning, _: None) -> tuple[Tuning, Array]:
            (value, probes), gradient = jax.value_and_grad(fall, has_aux=True)(state.free, state.probes)
            gradient = jax.tree.map(lambda part: jnp.nan_to_num(part / value, posinf=0, neginf=0), gradient)
            updates, following = self.optimizer.update(gradient, state.optimizer)
            return Tuning(optax.apply_updates(state.free, updates), probes, following), value

        state, values = lax.scan(step, state, length=steps)
        return state, values[-1]

    def freeze(self, states: Tuning, rows: Array, region: Region, enclosure: Enclosure) -> Tree:
        """Each row's multipliers, with proved spectral norms. They hold in this region and any smaller."""

        def one(state: Tuning, row: Array) -> Tree:
            frozen = Tree()

            def choose(node: Activation, terms: Terms) -> Terms:
                slope, curvature = self._choose(state.free, enclosure, node, terms)
                frozen[self._key("slope", node)], frozen[self._key("lambda", node)] = slope, curvature
                return slope, curvature

            def spread(node: Dense, curvature: Array) -> Array:
                found = self._spread(state.free, state.probes, enclosure, node, curvature, proved=True)
                return frozen.setdefault(self._key("weights", node), found)

            self._fall(row, region, enclosure, choose, spread)
            return frozen

        return lax.map(lambda pair: one(*pair), (states, rows))

    def falls(self, frozen: Tree, rows: Array, region: Region, enclosure: Enclosure) -> Array:
        """Proved bounds on how far the rows can fall; infinite where there is none."""

        def one(own: Tree, row: Array) -> Array:
            def choose(node: Activation, _: Terms) -> Terms:
                return own[self._key("slope", node)], own[self._key("lambda", node)]

            return self._fall(row, region, enclosure, choose, lambda node, _: own[self._key("weights", node)])

        falls = lax.map(lambda pair: one(*pair), (frozen, rows), batch_size=ROWS)
        return jnp.where(jnp.isfinite(falls), jnp.maximum(falls, 0), jnp.inf)

    def _fall(
        self, row: Array, region: Region, enclosure: Enclosure, choose: Callable, spread: Callable
    ) -> Array:
        """One pass. `choose` gives an activation's slopes and λ; `spread` carries Q through a dense layer."""
        network = self.problem.network

        def step(node: Node, terms: Terms) -> tuple[Sequence[Terms], Array | float]:
            coefficients, curvature = terms
            if isinstance(node, Linear):
                return list(zip(node.pull(coefficients), self._curvature(node, curvature, spread))), 0.0
            assert isinstance(node, Activation)
            centre, bounds = self.problem.centre[node.parents[0]], enclosure.intervals[node.parents[0]]
            if isinstance(node, Maximum):  # Δy² is at most the sum over its window
                pulled, offset = node.pull(coefficients, enclosure.lines[node])
                return [
                    (pulled, node.scatter(jnp.ones_like(enclosure.lines[node][0]) * curvature[None]))
                ], offset
            slope, passed = choose(node, terms)
            if isinstance(node, Curve):
                low, high = enclosure.intervals[node]
                offsets = node.lowest(centre, bounds, coefficients, slope)[0]
                offsets -= curvature / 2 * jnp.maximum(-low, high) ** 2 if node in self.curved else 0
            else:
                assert isinstance(node, Relu)
                offsets = _relu_offsets(node, centre, bounds, terms, (coefficients * slope, passed))
            return [((coefficients * slope), passed)], offsets.sum()

        output = network.nodes[-1]
        row = row.reshape(output.shape)
        (coefficients, curvature), offset = walk(network, {output: (row, jnp.zeros_like(row))}, step)
        return curvature.max() * region.epsilon**2 / 2 - offset - region.minimum(coefficients, careful=True)

    def _curvature(self, node: Linear, curvature: Array, spread: Callable) -> Sequence[Array]:
        """The parents' Q."""
        if node not in self.curved:
            return [jnp.zeros(parent.shape, curvature.dtype) for parent in node.parents]
        if isinstance(node, Dense):
            return [spread(node, curvature.ravel()).reshape(node.parents[0].shape)]
        if isinstance(node, Convolution):
            return [jnp.full(node.parents[0].shape, curvature.max() * self.convolutions[node])]
        totals = node.magnitude(*(jnp.ones(parent.shape, curvature.dtype) for parent in node.parents))
        return node.transposed(node.magnitude, curvature * totals)  # by Cauchy and Schwarz

    def _choose(self, free: Tree, enclosure: Enclosure, node: Activation, terms: Terms) -> Terms:
        """Slopes and λ, as departures from CROWN's lines and from a λ that suits each neuron's interval."""
        coefficients, curvature = lax.stop_gradient(terms[0]), terms[1]
        centre, (low, high) = self.problem.centre[node.parents[0]], enclosure.intervals[node.parents[0]]
        lines, shift = enclosure.lines[node], free[self._key("slope", node)]
        if not isinstance(node, Relu):
            bent = (lines.lower_offset != 0) | (lines.upper_offset != 0)
            slope = jnp.where(coefficients > 0, lines.lower_slope, lines.upper_slope)
            return slope + jnp.where(bent, shift / 4, 0), jnp.zeros_like(curvature)
        unstable, chord = (centre + low < 0) & (centre + high > 0), lines.upper_slope
        slope = chord + jnp.where(unstable, jnp.tanh(2 * shift) * jnp.where(shift >= 0, 1 - chord, chord), 0)
        passed = jnp.where(centre + high > 0, curvature, 0)
        if node.parents[0] not in self.curved:
            return slope, passed
        sizes, widths = jnp.where(unstable, abs(coefficients), 0), jnp.where(unstable, high - low, 0)
        level = 2 * jnp.exp(2 * free[self._key("level", node)])
        if self._key("lambda", node) not in free:
            return slope, passed + jnp.where(unstable, level * sizes.sum() / (widths.sum() + 1e-30), 0)
        kept, own = jnp.exp(free[self._key("lambda", node)])
        return slope, jnp.where(unstable, kept * passed + own * level * sizes / (widths + 1e-30), passed)

    def _spread(
        self, free: Tree, probes: Tree, enclosure: Enclosure, node: Dense, curvature: Array, proved: bool
    ) -> Array:
        """σ² d, without the inputs that can't change. Unless `proved`, σ is estimated from `probes`."""
        low, high = enclosure.intervals[node.parents[0]]
        moving, key = ~(high - low <= 0).ravel(), self._key("probes", node)
        weights = jnp.exp(0.4 * free.get(self._key("weights", node), jnp.zeros(len(moving))))

        def iterate(vectors: Array) -> tuple[Array, Array]:
            vectors = jnp.where(moving[None], vectors + 1e-3 * _probes(node), 0)  # no direction dies out
            images = vectors @ node.weights
            quotients = (images**2 @ curvature) / (vectors**2 @ weights + 1e-30)
            following = lax.stop_gradient((images * curvature[None]) @ node.rows / weights[None])
            return following / (abs(following).max(1, keepdims=True) + 1e-30), quotients

        if proved:
            _, quotients = lax.scan(lambda vectors, _: iterate(vectors), probes[key], length=30)
            scaled = (
                jnp.where(moving, lax.rsqrt(weights), 0)[:, None] * node.weights * jnp.sqrt(curvature)[None]
            )
            return jnp.where(moving, spectral.squared_norm(scaled, quotients[-1].max()) * weights, 0)
        probes[key], quotients = iterate(iterate(probes[key])[0])
        return jnp.where(moving, quotients.mean() * weights, 0)


def _probes(node: Dense) -> Array:
    return jnp.asarray(np.random.default_rng(0).normal(size=(PROBES, node.parents[0].size)), float)


def _relu_offsets(node: Relu, centre: Array, bounds: Interval, before: Terms, after: Terms) -> Array:
    """Each minimum lies at an end, at the bend, or where the parabola on one side of it turns."""
    (coefficients, curvature), (slope, passed) = before, after

    def height(change: Array) -> Array:
        output = node.change(centre, change)
        return output * (coefficients - curvature / 2 * output) - change * (slope - passed / 2 * change)

    dead = slope / jnp.maximum(passed, 1e-30)
    live = (slope - coefficients + curvature * jnp.minimum(centre, 0)) / jnp.maximum(
        passed - curvature, 1e-30
    )
    points = [
        jnp.clip(point, *bounds) for point in (-centre, lax.stop_gradient(dead), lax.stop_gradient(live))
    ]
    return functools.reduce(jnp.minimum, map(height, [*bounds, *points]))


def _after_convolution(node: Node, through: bool = False) -> bool:
    """Whether Q goes from here to a convolution, which only heeds the largest; `through` one activation."""
    if isinstance(node, Dense | Convolution):
        return isinstance(node, Convolution)
    if isinstance(node, Activation) and not through:
        return False
    return any(
        _after_convolution(parent, isinstance(node, Linear | Maximum) and through) for parent in node.parents
    )


def tight_falls(problem: Problem, rows: Array, region: Region, enclosure: Enclosure) -> Array:
    """How far each row can fall. Gradients treat the multipliers as constants."""

    def still(table: dict[Node, Any]) -> dict[Node, Any]:
        return {node: lax.stop_gradient(entry) for node, entry in table.items()}

    tightener = Tightener.of(dataclasses.replace(problem, centre=still(problem.centre)), region.norm)
    fixed = lax.stop_gradient(region), Enclosure(still(enclosure.intervals), still(enclosure.lines))
    states = lax.map(
        lambda row: tightener.tune(tightener.start(), row, *fixed, STEPS)[0], rows, batch_size=ROWS
    )
    frozen = lax.stop_gradient(tightener.freeze(lax.stop_gradient(states), rows, *fixed))
    return dataclasses.replace(tightener, problem=problem).falls(frozen, rows, region, enclosure)
