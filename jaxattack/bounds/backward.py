"""CROWN (Zhang et al. 2018): back-substitution of a linear function of a node down to the input."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxattack.bounds.activations import Activation, Relaxation
from jaxattack.bounds.linear import Dense, Linear, Scale
from jaxattack.bounds.network import Network
from jaxattack.bounds.nodes import Node, Values
from jaxattack.bounds.plan import BoundPlan
from jaxattack.bounds.regions import Interval, Region
from jaxattack.bounds.rounding import squared_error

Relaxations = dict[Node, Relaxation]
FEW_NEURONS = 64  # up to here it is quicker to bound all than to pick some


class LinearBound(NamedTuple):
    """coefficients · δ + offset, which lies below the function that was back-substituted."""

    coefficients: Array
    offset: Array
    error: Array  # the allowance for rounding in the nodes on the way


def backpropagate(
    network: Network, start: dict[Node, Any], step: Callable[[Node, Any], tuple[Sequence[Any], Any]]
) -> tuple[Any, Any]:
    """Carry what `start` holds back to the input, adding it up where paths meet.

    `step(node, carried)` gives what each parent receives, or nothing, and an offset. Returns what reaches
    the input, if anything, and the sum of the offsets.
    """
    carried, total = dict(start), 0.0
    for node in reversed(network.nodes[1:]):
        if node in carried:
            parts, offset = step(node, carried.pop(node))
            total = total + offset
            for parent, part in zip(node.parents, parts):
                carried[parent] = jax.tree.map(jnp.add, carried[parent], part) if parent in carried else part
    return carried.get(network.nodes[0]), total


def back_substitute(
    network: Network, start: Values, lines: Relaxations, errors: Values | None = None
) -> LinearBound:
    """Bound Σ start[node] · Δnode from below. `errors` are the nodes' allowances for rounding."""
    squares = []

    def step(node: Node, coefficients: Array) -> tuple[Sequence[Array], Array | float]:
        if errors and node in errors:
            squares.append(squared_error(coefficients, errors[node]))
        if isinstance(node, Activation):
            pulled, offset = node.pull(coefficients, lines[node])
            return [pulled], offset
        assert isinstance(node, Linear)
        return node.pull(coefficients), 0.0

    coefficients, offset = backpropagate(network, start, step)
    return LinearBound(coefficients, offset, lax.stop_gradient(jnp.sqrt(sum(squares, jnp.zeros(())))))


def interval_bound(network: Network, row: Array, intervals: dict[Node, Interval], region: Region) -> Array:
    """IBP's lower bound of row · Δoutput, with the last linear layers elided (Gowal et al. 2018)."""

    def step(node: Node, coefficients: Array) -> tuple[Sequence[Array], Array | float]:
        if isinstance(node, Linear):
            return node.pull(coefficients), 0.0
        return [], jnp.sum(coefficients * jnp.where(coefficients > 0, *intervals[node]))

    coefficients, offset = backpropagate(network, {network.nodes[-1]: row}, step)
    return offset if coefficients is None else offset + region.minimum(coefficients, exact=True)


def refine(
    network: Network,
    node: Activation,
    centre: Array,
    bounds: Interval,
    lines: Relaxations,
    region: Region,
    plan: BoundPlan,
) -> Interval:
    """CROWN's bounds on the activation's input where `bounds` leave it unstable, and `bounds` elsewhere.

    The side that faces zero goes first. If that shows the neuron to be stable, the other is never bounded.
    """
    source = node.parents[0]

    @jax.vmap
    def bound(index: Array, lower: Array) -> Array:
        sign = jnp.where(lower, 1, -1).astype(centre.dtype)
        pulled = back_substitute(network, _one_neuron(source, index, sign), lines)
        return sign * jnp.minimum(pulled.offset + region.minimum(pulled.coefficients), 0)

    if source.size <= min(FEW_NEURONS, plan.rows // 2):
        both = jnp.arange(2 * source.size)
        low, high = bound(both % source.size, both < source.size).reshape(2, *source.shape)
        wanted = node.unstable(centre, bounds)
        return jnp.where(wanted, low, bounds[0]), jnp.where(wanted, high, bounds[1])
    rows = min(plan.rows, source.size)
    chunks = -(-source.size // rows)

    def one_side(turn: Array, bounds: Interval) -> Interval:
        wanted, lower = node.unstable(centre, bounds), (centre > 0) ^ (turn == 1)
        order, places, count = compact(wanted, chunks * rows)

        def chunk(number: Array, found: Array) -> Array:
            indices = lax.dynamic_slice_in_dim(order, number * rows, rows)
            return found.at[number].set(bound(indices, lower.ravel()[indices]))

        found = plan.repeat(-(-count // rows), chunks, chunk, jnp.zeros((chunks, rows))).ravel()[places]
        return jnp.where(wanted & lower, found, bounds[0]), jnp.where(wanted & ~lower, found, bounds[1])

    return lax.fori_loop(0, 2, one_side, bounds)


def compact(wanted: Array, length: int) -> tuple[Array, Array, Array]:
    """The flat indices of the wanted entries, padded to `length`; each one's place there; their number."""
    places = jnp.cumsum(wanted.ravel(), dtype=jnp.int32) - 1
    slots = jnp.zeros(length, jnp.int32).at[jnp.where(wanted.ravel(), places, length)]
    order = slots.set(jnp.arange(wanted.size, dtype=jnp.int32), mode="drop")
    return order, jnp.maximum(places, 0).reshape(wanted.shape), places[-1] + 1


def _one_neuron(node: Node, index: Array, weight: Array) -> Values:
    """Coefficients for `weight` times one entry. A dense layer's are one row, which takes no product."""
    while isinstance(node, Scale):
        weight = weight if node.factor is None else weight * node.factor.ravel()[index]
        node = node.parents[0]
    if isinstance(node, Dense):
        return {node.parents[0]: (weight * node.rows[index]).reshape(node.parents[0].shape)}
    return {node: jnp.where(jnp.arange(node.size) == index, weight, 0).reshape(node.shape)}
