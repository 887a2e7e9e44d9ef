"""Interval bound propagation (Gowal et al. 2018) on its own, at the cost of two forward passes.

`Propagator` carries changes from a centre, and follows rounding errors backwards for each row. That gives
certified radii their last digits, and is far too dear for a training step. Here each node's allowance for
rounding simply widens its interval.
"""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array

from jaxattack.bounds import rounding
from jaxattack.bounds.activations import Activation, Relu
from jaxattack.bounds.backward import backpropagate
from jaxattack.bounds.classifier import logit_network
from jaxattack.bounds.linear import Linear
from jaxattack.bounds.network import Network
from jaxattack.bounds.nodes import Node, Values
from jaxattack.bounds.propagation import first_layer_norms
from jaxattack.bounds.regions import Interval, Region
from jaxattack.core.model import Model
from jaxattack.core.norms import LINF, Norm


def margin_bounds(model: Model, images: Array, labels: Array, epsilon: Array | float, norm: Norm) -> Array:
    """Lower bounds (N, classes - 1) on each label's margins over the other classes, within `epsilon`."""
    classifier = logit_network(model, images.shape[1:])
    network = classifier.network

    def one(image: Array, label: Array) -> Array:
        rows, offsets = classifier.margins(label, jnp.zeros(network.nodes[-1].size))
        return offsets + interval_lower_bounds(
            network, image, rows, Region.around(image, epsilon, norm, True)
        )

    return jax.vmap(one)(images[:, None], labels)


def interval_lower_bounds(network: Network, point: Array, rows: Array, region: Region) -> Array:
    """A lower bound of each of rows · output, with the rows folded into the last linear layers."""
    middles, radii, errors = _propagate(network, point, region)
    start, end = network.nodes[0], network.nodes[-1]

    def step(node: Node, coefficients: Array) -> tuple[Sequence[Array], Array | float]:
        if isinstance(node, Linear):
            return node.pull(coefficients), jnp.sum(abs(coefficients) * errors[node])
        return [], jnp.vdot(abs(coefficients), radii[node])

    def drop(row: Array) -> Array:
        left, total = backpropagate(network, {end: row}, step)
        if left is None:
            return total
        return total + (jnp.sum(abs(left) * radii[start]) if region.norm is LINF else -region.minimum(left))

    drops = jax.vmap(drop)(rows.reshape(-1, *end.shape))
    bounds = rows @ middles[end].ravel() - drops - rounding.allowance(network, drops, jnp.zeros(()))
    return jnp.where(bounds < jnp.inf, bounds, -jnp.inf)


def _propagate(network: Network, point: Array, region: Region) -> tuple[Values, Values, Values]:
    """Each node's interval as its midpoint and radius, and the part of that radius that its rounding adds."""
    start, dual_norms = network.nodes[0], first_layer_norms(network, region.norm)
    # In L1 and L2 the ball's own shape serves the first layer better than the box of pixels does.
    down, up = (region if region.norm is LINF else region.replace(down=None, up=None)).interval(start.shape)
    middles, radii, errors = Values(), Values(), Values()
    middles[start], radii[start] = _midpoint_radius((point + down, point + up))
    for node in network.nodes[1:]:
        if isinstance(node, Linear):
            middles[node] = node.function(*(middles[parent] for parent in node.parents))
            if node in dual_norms:
                radii[node] = region.epsilon * dual_norms[node]
            else:
                radii[node] = node.magnitude(*(radii[parent] for parent in node.parents))
        else:
            assert isinstance(node, Activation)
            parent = node.parents[0]
            middles[node], radii[node] = _midpoint_radius(_range(node, middles[parent], radii[parent]))
        changes = {each: (-radii[each], radii[each]) for each in (node, *node.parents)}
        own = rounding.entry_errors(Network([start, node]), middles, changes)
        errors[node] = own.get(node, jnp.zeros(()))
        radii[node] += errors[node]
    return middles, radii, errors


def _range(node: Activation, middle: Array, radius: Array) -> Interval:
    if isinstance(node, Relu):  # whose gradient at 0 is 0 this way, so that dead neurons stay out of the loss
        return jax.nn.relu(middle - radius), jax.nn.relu(middle + radius)
    low, high = node.interval(middle, (-radius, radius))
    return node.function(middle) + low, node.function(middle) + high


def _midpoint_radius(interval: Interval) -> tuple[Array, Array]:
    """With the radius widened by the roundings of the ends and of the midpoint."""
    middle, radius = (interval[1] + interval[0]) / 2, (interval[1] - interval[0]) / 2
    return middle, radius + jax.lax.stop_gradient(4 * rounding.UNIT_ROUNDOFF * (abs(middle) + radius))
