"""A network's piecewise linear activations, rewritten as ReLUs, the one kind of neuron that is split."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

from jaxattack.bounds.activations import MASKED, Elementwise, Maximum, Relu
from jaxattack.bounds.linear import Linear, Scale
from jaxattack.bounds.network import Network
from jaxattack.bounds.nodes import Node
from jaxattack.bounds.rounding import ACTIVATION_ROUNDINGS, UNIT_ROUNDOFF


def with_relus(network: Network) -> Network:
    """The same function, in which only smooth activations and jumps are left beside ReLUs.

    It reuses the network's nodes, so `network` itself is spent.
    """
    made = {network.nodes[0]: network.nodes[0]}
    for node in network.nodes[1:]:
        node.parents = tuple(made[parent] for parent in node.parents)
        if isinstance(node, Maximum):
            made[node] = _tournament(node)
        else:
            made[node] = _hinges(node) if isinstance(node, Elementwise) and node.knots else node
    return Network.ending_in(network.nodes[0], made[network.nodes[-1]])


def _relu(parent: Node) -> Relu:
    return Relu((parent,), parent.shape, lambda x: jnp.maximum(x, 0))


def _tournament(node: Maximum) -> Node:
    """A window's maximum by rounds of max(a, b) = b + relu(a - b)."""
    count = len(jax.eval_shape(node.windows, jnp.zeros(node.parents[0].shape)))
    entries: Node = Linear(node.parents, (count, *node.shape), node.entries, node.windows, node.windows)
    while len(entries.shape) and entries.shape[0] > 1:
        entries = _round(entries)
    return Scale(entries, node.shape, lambda x: jnp.where(x[0] > MASKED, x[0], -jnp.inf))


def _round(entries: Node) -> Node:
    """Each entry of the first half against one of the second, which holds the odd one out."""
    count, *shape = entries.shape
    half = count // 2

    def gaps(x: Array) -> Array:
        return x[:half] - x[half : 2 * half]

    def winners(x: Array, _: Array) -> Array:
        return x[half:].at[:half].max(x[:half])

    def added(x: Array, excess: Array) -> Array:
        return jnp.concatenate([x[half : 2 * half] + excess, x[2 * half :]])

    gap = Linear((entries,), (half, *shape), gaps, gaps, lambda x: x[:half] + x[half : 2 * half])
    return Linear((entries, _relu(gap)), (count - half, *shape), winners, added, added)


def _hinges(node: Elementwise) -> Node:
    """y = s · x + Σ (change of slope) · relu(x - knot) + constant. An entry that jumps keeps its own node."""
    (source,), function = node.parents, node.function
    bends = jnp.sort(jnp.stack([jnp.broadcast_to(bend, node.shape) for bend in node.bends]).astype(float), 0)
    bends = jnp.clip(bends, MASKED, -MASKED)
    outside = 1 + abs(bends[:1]), 1 + abs(bends[-1:])
    inside = jnp.concatenate(
        [bends[:1] - outside[0], bends[:-1] / 2 + bends[1:] / 2, bends[-1:] + outside[1]]
    )
    slopes, values = jax.vmap(node.slope)(inside), jax.vmap(function)(inside)
    for piece in range(1, len(bends)):  # equal knots enclose no piece
        slopes = slopes.at[piece].set(jnp.where(bends[piece] > bends[piece - 1], *slopes[piece - 1 :][1::-1]))
    # The function is continuous if each piece, extended to the knots beside it, meets the value there.
    at_bends, continuous = jax.vmap(function)(bends), jnp.ones(node.shape, bool)
    for side in (slice(None, -1), slice(1, None)):
        run = slopes[side] * (bends - inside[side])
        tolerance = ACTIVATION_ROUNDINGS * UNIT_ROUNDOFF * (abs(values[side]) + abs(run))
        continuous &= ((abs(values[side] + run - at_bends) <= tolerance) | (abs(bends) >= -MASKED)).all(0)
    first = jnp.where(continuous, slopes[0], 0)
    turns = jnp.where(continuous[None], slopes[1:] - slopes[:-1], 0)
    bends = jnp.where(turns != 0, bends, -MASKED)  # a ReLU without effect is never active

    def spread(x: Array) -> Array:
        return jnp.broadcast_to(x, bends.shape)

    parents: list[Node] = [
        source,
        _relu(Linear((source,), bends.shape, lambda x: x[None] - bends, spread, spread)),
    ]
    if node.beside_jumps:
        knots = [jnp.where(continuous, -MASKED, knot) for knot in node.knots]
        parents.append(
            Elementwise((source,), node.shape, lambda x: jnp.where(continuous, 0, function(x)), knots)
        )

    def weighted(first: Array, turns: Array) -> Callable[..., Array]:
        return lambda x, hinges, rest=0: first * x + (turns * hinges).sum(0) + rest

    sums = weighted(first, turns), weighted(abs(first), abs(turns))
    return Linear(tuple(parents), node.shape, lambda x, *_: function(x), *sums, terms=ACTIVATION_ROUNDINGS)
