"""A network over one region, reduced to its unstable neurons.

A stable ReLU is linear, and is multiplied out. For the input's change δ, what is left is, layer by layer,

    z = weights · (δ, h of the earlier layers) + bias,    h = relu(z),

and one more such layer for the outputs. For a smooth activation, z and h are changes from the centre, and h
lies between two fixed lines.
"""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxattack.bounds import rounding
from jaxattack.bounds.activations import Activation, Relaxation, Relu
from jaxattack.bounds.backward import backpropagate
from jaxattack.bounds.complete.relus import with_relus
from jaxattack.bounds.linear import Linear
from jaxattack.bounds.network import Network, build
from jaxattack.bounds.nodes import Node
from jaxattack.bounds.plan import BoundOptions, make_plan
from jaxattack.bounds.propagation import Propagator, in_full_precision
from jaxattack.bounds.regions import Region
from jaxattack.core.graph import trace

Function = Callable[[Array], Array]  # a pytree, such as a `jax.tree_util.Partial`
ROWS = 64  # neurons that are back-substituted in one call


class Neurons(NamedTuple):
    """What bound propagation knows of one activation, flattened."""

    centre: Array  # of z
    lower: Array
    upper: Array
    unstable: Array
    slope: Array  # of the stable ones; 0 for the others
    lines: Relaxation | None  # None for ReLUs


class Survey(NamedTuple):
    """CROWN's pass over the whole network."""

    outputs: Array  # at the centre
    bounds: Array  # proved lower bounds of the outputs
    layers: list[Neurons]
    errors: list[Array | None]  # each node's allowance for rounding


def _network(function: Function, centre: Array) -> Network:
    graph = trace(function, centre, inline_all=True)
    return with_relus(build(graph, graph.output))


@functools.partial(jax.jit, static_argnums=3)
@in_full_precision
def survey(function: Function, centre: Array, region: Region, options: BoundOptions) -> Survey:
    """Bound every neuron and every output of `function` over the region around `centre`."""
    network = _network(function, centre)
    propagator = Propagator.at(network, make_plan(network, options), centre, region.norm)
    layers = propagator.layer_bounds(region, propagator.forward_bounds(region))
    drops, errors = propagator.drops(jnp.eye(propagator.output.size), region, layers)
    neurons = []
    for node in network.activations:
        value, lines = propagator.centre[node.parents[0]], layers.lines[node]
        low, high = layers.intervals[node.parents[0]]
        if isinstance(node, Relu):
            low, high = value + low, value + high
            # The neuron nearest its bend always counts, so that no layer drops out and changes the shape.
            unstable = ~((low >= 0) | (high <= 0)) | _nearest_zero(value)
            found = Neurons(value, low, high, unstable, (~unstable & (high > 0)).astype(float), None)
        else:
            exact = (lines[0] == lines[2]) & (lines.lower_offset == 0) & (lines.upper_offset == 0)
            exact &= ~_nearest_zero(value)
            found = Neurons(jnp.zeros_like(value), low, high, ~exact, jnp.where(exact, lines[0], 0), lines)
        neurons.append(jax.tree.map(jnp.ravel, found))
    bounds = propagator.output - drops - rounding.allowance(network, drops, errors)
    each = rounding.entry_errors(network, propagator.centre, layers.intervals)
    bounds = jnp.where(bounds < jnp.inf, bounds, -jnp.inf)
    return Survey(propagator.output, bounds, neurons, [each.get(node) for node in network.nodes])


def _nearest_zero(array: Array) -> Array:
    return (jnp.arange(array.size) == abs(array).argmin()).reshape(array.shape)


@functools.partial(jax.jit, static_argnums=4)
@in_full_precision
def _rows(
    function: Function, centre: Array, found: Survey, indices: Array, layer: int
) -> tuple[list[Array | None], Array]:
    """Some neurons' coefficients on the input and on each earlier activation, and their rounding errors."""
    network = _network(function, centre)
    activations, errors = network.activations, dict(zip(network.nodes, found.errors))
    end = activations[layer].parents[0] if layer < len(activations) else network.nodes[-1]

    def one(index: Array) -> tuple[list[Array | None], Array]:
        met, squares = dict[Node, Array](), [jnp.zeros(())]

        def step(node: Node, coefficients: Array) -> tuple[Sequence[Array], float]:
            if (error := errors[node]) is not None:
                squares.append(rounding.squared_error(coefficients, error))
            if isinstance(node, Linear):
                return node.pull(coefficients), 0.0
            assert isinstance(node, Activation)
            met[node] = coefficients.ravel()
            return [coefficients * found.layers[activations.index(node)].slope.reshape(node.shape)], 0.0

        start = {end: (jnp.arange(end.size) == index).astype(float).reshape(end.shape)}
        first, _ = backpropagate(network, start, step)
        return [first.ravel(), *map(met.get, activations[:layer])], jnp.sqrt(sum(squares))

    return jax.vmap(one)(indices)


class ReducedLayer(NamedTuple):
    """The unstable neurons of one activation, or the outputs that are still to be proved."""

    indices: np.ndarray  # of those, among all of their kind
    weights: list[np.ndarray]  # (neurons, sources), for δ and for each earlier layer
    bias: np.ndarray
    error: np.ndarray  # the allowance for rounding in z
    lower: np.ndarray  # of z
    upper: np.ndarray
    lines: Relaxation | None  # None for ReLUs


def reduced_bytes(found: Survey, inputs: int) -> int:
    """The size of the dense matrices that `reduce` would make."""
    counts = np.array(
        [inputs, *(np.count_nonzero(layer.unstable) for layer in found.layers), len(found.bounds)]
    )
    return int(4 * counts[1:] @ counts.cumsum()[:-1])


def reduce(function: Function, centre: Array, region: Region, found: Survey) -> list[ReducedLayer]:
    """Each activation's unstable neurons, and last the outputs that `found` doesn't prove positive."""
    neurons, outputs, bounds = jax.device_get((found.layers, found.outputs, found.bounds))
    neurons.append(Neurons(outputs, bounds, outputs, unstable=~(bounds > 0), slope=outputs, lines=None))
    low, high = jax.device_get(region.interval(centre.shape))
    # For δ and each layer so far: its place among the activations, its entries, h at the centre, max |h|.
    sources = [(0, np.arange(low.size), np.zeros(low.size, low.dtype), np.maximum(-low, high).ravel())]
    layers = []
    for number, known in enumerate(neurons):
        indices = np.flatnonzero(known.unstable)
        size, chunks = min(ROWS, known.unstable.size), []
        for first in range(0, len(indices), size):
            chunk = np.resize(indices[first : first + size], size)
            rows, error = jax.device_get(_rows(function, centre, found, chunk, number))
            kept = [
                np.zeros((size, len(own)), low.dtype) if rows[place] is None else rows[place].take(own, 1)
                for place, own, _, _ in sources
            ]
            chunks.append([error, *kept])
        error, *weights = (np.concatenate(parts)[: len(indices)] for parts in zip(*chunks))
        own = jax.tree.map(operator.itemgetter(indices), known)
        bias = own.centre - sum(
            np.einsum("ij,j", block, source[2]) for block, source in zip(weights, sources)
        )
        # The dual adds these terms up again, in an order of its own.
        terms = abs(bias) + sum(np.einsum("ij,j", abs(block), s[3]) for block, s in zip(weights, sources))
        length = len(indices) + sum(block.shape[1] for block in weights)
        error = error + rounding.UNIT_ROUNDOFF * rounding.DEVIATIONS * math.sqrt(length) * terms
        layers.append(
            ReducedLayer(indices, weights, bias, error, own.lower - error, own.upper + error, own.lines)
        )
        sources.append((number + 1, indices, own.centre.clip(0), _reach(own)))
    return layers


def _reach(neurons: Neurons) -> np.ndarray:
    """A bound on |h|."""
    if neurons.lines is None:
        return np.clip(neurons.upper, 0, None)
    below, under, above, over = map(np.abs, neurons.lines)
    return np.maximum(below, above) * np.maximum(-neurons.lower, neurons.upper) + np.maximum(under, over)
