"""Recognise a piecewise linear function of one array, however it is spelled.

Leaky ReLU, PReLU, clamps and the like trace as comparisons, selections, maxima and products. Each value on
the way consists of pieces of a few known lines, and can bend or jump only where two of them cross.
"""

import itertools
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxattack.bounds.activations import Elementwise
from jaxattack.bounds.nodes import Node, UnsupportedOperation
from jaxattack.core.graph import Operation, Value

BENDS = {"max", "min", "clamp", "abs", "select_n", "mul", "sign"}  # if enough of their operands vary
_COMPARISONS = {"gt", "ge", "lt", "le"}
_COPIES = {"convert_element_type", "copy", "copy_p", "stop_gradient"}
_LOGIC = {"and", "or", "not"}
_ELEMENTWISE = BENDS | _COMPARISONS | _COPIES | _LOGIC | {"add", "sub", "neg", "div"}
JUMP_WIDTH = 5e-7  # relative: four float32 steps, within which rounding may put a comparison either way


class Line(NamedTuple):
    slope: Any  # None if the line is known to be flat
    intercept: Any

    def times(self, factor: Any) -> "Line":
        return Line(None if self.slope is None else self.slope * factor, self.intercept * factor)

    def plus(self, other: "Line") -> "Line":
        slopes = [line.slope for line in (self, other) if line.slope is not None]
        return Line(sum(slopes) if slopes else None, self.intercept + other.intercept)


def bends(operation: Operation) -> bool:
    """Whether the operation is nonlinear in a way that may be part of a piecewise linear function."""
    if operation.name == "mul":
        return all(value.varies for value in operation.inputs)
    return operation.inputs[0].varies if operation.name == "select_n" else operation.name in BENDS


def common_source(value: Value, order: dict[Value, int]) -> tuple[Value, list[Operation]] | None:
    """The one array of which `value` is a function entry by entry, and the operations between them."""
    frontier, operations, found = {value}, list[Operation](), None
    while True:
        latest = max(frontier, key=order.__getitem__)
        operation = latest.source
        if operations and len(frontier) == 1 and jnp.issubdtype(latest.dtype, jnp.floating):
            found = latest, operations[::-1]
            if not (operation and operation.name != "mul" and bends(operation)):  # a clamp is two bends
                return found
        if not operation or operation.name not in _ELEMENTWISE:
            return found
        varying = {operand for operand in operation.inputs if operand.varies}
        if any(operand.shape != value.shape for operand in varying):
            return found
        operations.append(operation)
        frontier = (frontier - {latest}) | varying


def piecewise_node(
    parent: Node, source: Value, operations: list[Operation], constants: dict[Value, Any]
) -> Elementwise:
    """One node for the chain of `operations` that `common_source` found."""

    def function(array: Array) -> Array:
        arrays = {source: array.astype(source.dtype)}
        for operation in operations:
            operands = [arrays[v] if v.varies else constants[v] for v in operation.inputs]
            skipped = operation.name == "stop_gradient"
            arrays[operation.outputs[0]] = operands[0] if skipped else operation(*operands)
        return arrays[operations[-1].outputs[0]].astype(float)

    lines, knots = {source: [Line(1.0, 0.0)]}, list[list[Array]]()
    for operation in operations:
        operands = [
            lines[v] if v.varies else [Line(None, jnp.asarray(constants[v]).astype(source.dtype))]
            for v in operation.inputs
        ]
        lines[operation.outputs[0]] = _lines(operation, operands, knots)
    beside = [point for _, *others in knots for point in others]
    return Elementwise((parent,), parent.shape, function, [points[0] for points in knots], beside)


def _lines(operation: Operation, operands: list[list[Line]], knots: list[list[Array]]) -> list[Line]:
    """The lines of which the operation's result consists. Its new knots are added to `knots`."""
    name, first, last = operation.name, operands[0], operands[-1]
    zero, one = Line(None, 0.0), Line(None, 1.0)
    dtype = operation.outputs[0].dtype
    exact = name in _COMPARISONS or operation.inputs[0].dtype == bool
    if dtype not in (jnp.float32, jnp.float64) and not exact:
        raise UnsupportedOperation(name, f"in {dtype}")
    if name in _COPIES:
        return first
    if name == "neg":
        return [line.times(-1) for line in first]
    if name in ("add", "sub"):
        return [a.plus(b if name == "add" else b.times(-1)) for a in first for b in last]
    if name in ("mul", "div") and _flat(last):
        factors = [b.intercept if name == "mul" else 1 / jnp.asarray(b.intercept) for b in last]
        return [a.times(factor) for a in first for factor in factors]
    if name == "mul" and _flat(first):
        return [b.times(a.intercept) for a in first for b in last]
    if name in ("mul", "div"):
        raise UnsupportedOperation(name, "by a value that depends on the input")
    if name == "select_n":
        return [line for case in operands[1:] for line in case]
    if name in _LOGIC:
        return [zero, one]
    compared = [first, [zero]] if name in ("abs", "sign") else operands
    for some, others in itertools.combinations(compared, 2):
        for a, b in itertools.product(some, others):
            knots += _crossing(a, b, jumps=name in _COMPARISONS or name == "sign")
    if name in _COMPARISONS:
        return [zero, one]
    if name == "sign":
        return [zero, one, one.times(-1)]
    return first + [line.times(-1) for line in first] if name == "abs" else list(itertools.chain(*operands))


def _flat(lines: list[Line]) -> bool:
    return all(line.slope is None for line in lines)


def _crossing(first: Line, second: Line, jumps: bool) -> list[list[Array]]:
    """Where two lines meet; for a jump, also just before and after, past any rounding."""
    slope, intercept = first.plus(second.times(-1))
    if slope is None:
        return []
    slope = jnp.where(slope == 0, 1, slope)
    point = -intercept / slope
    if not jumps:
        return [[point]]
    width = jnp.nan_to_num((JUMP_WIDTH * (abs(first.intercept) + abs(second.intercept)) + 1e-30) / abs(slope))
    return [[point, point - width, point + width]]
