"""From a function's graph to the nodes that bounds pass through."""

import dataclasses
import itertools
import math
from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxattack.bounds import piecewise
from jaxattack.bounds.activations import (
    Activation,
    Elementwise,
    Maximum,
    Relu,
    sigmoid_tangency,
    tanh_tangency,
)
from jaxattack.bounds.linear import Linear, Scale, linear_node
from jaxattack.bounds.nodes import Node, UnsupportedOperation, Values
from jaxattack.bounds.primitives import check_dtypes, check_parameters
from jaxattack.core.graph import Graph, Operation, Value, sigmoid_exponent

Rule = tuple[tuple[Value, ...], Callable[..., Node]]  # the values it needs, and a node from their nodes


@dataclasses.dataclass(frozen=True)
class Network:
    """Nodes in order, from the input to the output."""

    nodes: list[Node]

    @classmethod
    def ending_in(cls, start: Node, end: Node) -> "Network":
        """The nodes on which `end` depends."""
        nodes, pending = {start: None}, [end]
        while pending:
            if missing := [parent for parent in pending[-1].parents if parent not in nodes]:
                pending += missing[::-1]
            else:
                nodes[pending.pop()] = None
        network = cls(list(nodes))
        for node in network.activations:
            before = before_permutations(node.parents[0])
            if isinstance(before, Activation):
                node.stacked = before.feeds_stacked = True
        return network

    @property
    def activations(self) -> list[Activation]:
        return [node for node in self.nodes if isinstance(node, Activation)]

    def at(self, point: Array) -> Values:
        """Every node's value."""
        values = {self.nodes[0]: point.astype(float)}
        for node in self.nodes[1:]:
            values[node] = node.function(*(values[parent] for parent in node.parents))
        return values

    def ancestors(self, ends: Iterable[Node]) -> list[Node]:
        """These nodes and all on which they depend, in order."""
        found = set(ends)
        for node in reversed(self.nodes):
            if node in found:
                found.update(node.parents)
        return [node for node in self.nodes if node in found]


def before_permutations(node: Node) -> Node:
    """The node whose entries these are, moved and scaled."""
    while isinstance(node, Linear) and node.permutes:
        node = node.parents[0]
    return node


def build(graph: Graph, output: Value) -> Network:
    """The network that computes `output`. Raises `UnsupportedOperation` for the first that has no rule."""
    for operation in graph.needed_for([graph.output]):  # a final softmax must not round its logits either
        check_dtypes(operation)
    constants, start = graph.constants(output), Node((), graph.argument.shape, lambda: jnp.zeros(()))
    if not output.varies:
        fixed = constants.get(output, output.constant)

        def zero(change: Array) -> Array:
            return jnp.zeros(output.shape, change.dtype)

        return Network([start, Linear((start,), output.shape, lambda x: zero(x) + fixed, zero, zero)])
    values = [graph.argument, *(v for operation in graph.needed_for([output]) for v in operation.outputs)]
    order = {value: position for position, value in enumerate(values)}
    rules, wanted = {}, {output}
    for value in reversed(values[1:]):
        if value in wanted:
            rules[value] = _rule(value, order, constants)
            wanted.update(rules[value][0])
    made = {graph.argument: start}
    for value, (operands, make) in reversed(rules.items()):
        made[value] = make(*(made[operand] for operand in operands))
        if value.dtype == bool:
            raise UnsupportedOperation(value.made_by, "as a number")
    return Network.ending_in(start, made[output])


def _rule(value: Value, order: dict[Value, int], constants: dict[Value, Any]) -> Rule:
    operation = value.source
    assert operation is not None
    name, varying = operation.name, tuple(operand for operand in operation.inputs if operand.varies)
    if exponent := sigmoid_exponent(value):
        while value is not exponent and value.source:
            check_parameters(value.source)
            value = next(operand for operand in value.operands if operand.varies)
        return (exponent,), lambda node: _sigmoid(_negated(node))
    check_parameters(operation)
    if name == "logistic":
        return varying, _sigmoid
    if name == "tanh":
        return varying, lambda node: Elementwise((node,), node.shape, lax.tanh, tangency=tanh_tangency)
    if name in ("reduce_max", "reduce_min", "reduce_window_max", "reduce_window_min"):
        return varying, lambda node: _extreme(name, node, value.shape, _windows(operation))
    if not piecewise.bends(operation):
        return varying, lambda *parents: linear_node(value, parents, constants)
    if found := piecewise.common_source(value, order):
        source, operations = found
        for step in operations:
            check_parameters(step)
        if len(operations) == 1 and name == "max" and any(v.literal() == 0 for v in operation.inputs):
            return (source,), lambda node: Relu((node,), node.shape, lambda x: jnp.maximum(x, 0))
        return (source,), lambda node: piecewise.piecewise_node(node, source, operations, constants)
    if name in ("max", "min") and len(varying) == 2:
        return varying, lambda *parents: _extreme(name, _pair(parents, value.shape), value.shape, lambda x: x)

    def refuse(*_: Node) -> Node:  # only once the operands are built, which may name a better cause
        raise UnsupportedOperation(name, "of several values that depend on the input")

    return tuple(operand for operand in varying if operand.dtype != bool), refuse


def _sigmoid(node: Node) -> Node:
    return Elementwise((node,), node.shape, lax.logistic, tangency=sigmoid_tangency)


def _negated(node: Node) -> Node:
    return Scale(node, node.shape, jnp.negative, -1)


def _pair(parents: tuple[Node, ...], shape: tuple[int, ...]) -> Node:
    def stack(*arrays: Array) -> Array:
        return jnp.stack([jnp.broadcast_to(array, shape) for array in arrays])

    return Linear(parents, (2, *shape), stack, stack, stack)


def _extreme(name: str, parent: Node, shape: tuple[int, ...], windows: Callable[[Array], Array]) -> Node:
    if name.endswith("max"):
        return Maximum(parent, shape, windows)
    return _negated(Maximum(_negated(parent), shape, windows))


def _windows(operation: Operation) -> Callable[[Array], Array]:
    """The function that lays a pooling's input out as (entries of a window, *result), padded with 0."""
    params, given, made = operation.params, operation.inputs[0].shape, operation.outputs[0].shape
    if "axes" in params:
        axes = tuple(params["axes"])
        return lambda array: jnp.moveaxis(array, axes, range(len(axes))).reshape(-1, *made)
    sizes, strides, dilations = (params[f"window_{key}"] for key in ("dimensions", "strides", "dilation"))
    padding = [(low, high, gap - 1) for (low, high), gap in zip(params["padding"], params["base_dilation"])]
    tiled = tuple(count * size for count, size in zip(made, sizes)) == given and sizes == strides
    if tiled and math.prod(dilations) == 1 and not any(map(any, padding)):
        split = list(itertools.chain(*zip(made, sizes)))
        order = (*range(1, len(split), 2), *range(0, len(split), 2))
        return lambda array: array.reshape(split).transpose(order).reshape(-1, *made)

    def windows(array: Array) -> Array:
        padded, entries = lax.pad(array, jnp.zeros((), array.dtype), padding), []
        for tap in itertools.product(*map(range, sizes)):
            starts = [offset * dilation for offset, dilation in zip(tap, dilations)]
            ends = [start + (count - 1) * stride + 1 for start, count, stride in zip(starts, made, strides)]
            entries.append(jax.lax.slice(padded, starts, ends, strides))
        return jnp.stack(entries)

    return windows
