"""A function's jaxpr as one flat list of operations. Only this and `convolution` touch `jax.extend`."""

import dataclasses
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend import core

from jaxsweep.errors import InputError

CALLS = frozenset({"jit", "pjit", "closed_call", "core_call", "remat", "remat2", "checkpoint"})
CUSTOM_DERIVATIVES = frozenset({"custom_jvp_call", "custom_vjp_call", "custom_vjp_call_jaxpr"})
COPIES = frozenset({"copy", "copy_p", "name", "sharding_constraint", "squeeze", "stop_gradient"})
BODIES = ("jaxpr", "call_jaxpr", "fun_jaxpr")  # the parameters in which those keep what they call


@dataclasses.dataclass(eq=False)
class Value:
    """An array in the graph: the argument, a constant, or the result of an operation."""

    shape: tuple[int, ...]
    dtype: Any
    varies: bool = False  # whether it depends on the argument
    constant: Any = None
    source: "Operation | None" = None
    inlined: "Value | None" = None  # the same array, from the body of a softmax with a custom derivative

    @property
    def made_by(self) -> str:
        """The name of the primitive that computes it, if any."""
        return self.source.name if self.source else ""

    @property
    def operands(self) -> tuple["Value", ...]:
        return self.source.inputs if self.source else ()

    def literal(self) -> float | None:
        """Its number, if it is one scalar throughout and known while tracing."""
        if self.made_by == "broadcast_in_dim" or (
            self.made_by == "convert_element_type" and np.issubdtype(self.dtype, np.floating)
        ):
            inner = self.operands[0].literal()
            return None if inner is None else float(np.asarray(inner, self.dtype))
        if self.constant is None or self.shape or isinstance(self.constant, jax.Array):
            return None
        return float(np.asarray(self.constant))


@dataclasses.dataclass(eq=False)
class Operation:
    """One equation of the jaxpr."""

    primitive: Any
    params: dict[str, Any]
    inputs: tuple[Value, ...]
    outputs: tuple[Value, ...] = ()

    @property
    def name(self) -> str:
        return str(self.primitive.name)

    def only_reshapes(self) -> bool:
        """Whether every number keeps its place in memory and, up to a cast between floats, its value."""
        if self.name == "convert_element_type":
            return jax.numpy.issubdtype(self.outputs[0].dtype, np.floating)
        if self.name == "transpose":
            places = np.argsort(self.params["permutation"])
        elif self.name == "broadcast_in_dim":
            places = self.params["broadcast_dimensions"]
        else:
            return self.name in COPIES or (self.name == "reshape" and self.params["dimensions"] is None)
        given, made = self.inputs[0].shape, self.outputs[0].shape
        moved = [place for place, size in zip(places, given) if size > 1]
        return moved == sorted(moved) and math.prod(given) == math.prod(made)

    def __call__(self, *arrays: Any, **changes: Any) -> Any:
        """Apply the primitive to other arrays, with some parameters changed."""
        return self.primitive.bind(*arrays, **self.primitive.get_bind_params({**self.params, **changes}))


Form = Callable[[Operation], Callable[..., Any]]  # another way to compute an operation


@dataclasses.dataclass(frozen=True)
class Graph:
    """A function of one array, as operations in order."""

    argument: Value
    operations: list[Operation]
    output: Value

    def needed_for(self, values: Iterable[Value]) -> list[Operation]:
        """The operations on which these values depend, in order."""
        wanted, needed = set(values), []
        for operation in reversed(self.operations):
            if wanted.intersection(operation.outputs):
                wanted.update(operation.inputs)
                needed.append(operation)
        return needed[::-1]

    def evaluate(self, argument: Any, value: Value, form: Form | None = None) -> Any:
        """The array that `value` takes for this argument, with `form(operation)` run for each operation."""
        return _run(self.needed_for([value]), {self.argument: argument}, form).get(value, value.constant)

    def constants(self, value: Value) -> dict[Value, Any]:
        """The arrays on which `value` depends that don't depend on the argument, such as weights."""
        operations = self.needed_for([value])
        given = {v: v.constant for o in operations for v in o.inputs if v.constant is not None}
        return _run([o for o in operations if not any(v.varies for v in o.inputs)], given)


def _run(operations: list[Operation], arrays: dict[Value, Any], form: Form | None = None) -> dict[Value, Any]:
    for operation in operations:
        function = form(operation) if form else operation
        results = function(*(arrays.get(value, value.constant) for value in operation.inputs))
        arrays.update(zip(operation.outputs, results if operation.primitive.multiple_results else [results]))
    return arrays


def trace(function: Callable[[Any], Any], argument: Any, *, inline_all: bool = False) -> Graph:
    """The graph of a function of one array to one array, with nested `jit` calls inlined.

    With `inline_all`, so are functions with custom derivatives and choices by platform; scans are unrolled.
    """
    graph = _flatten(function, argument, CALLS | CUSTOM_DERIVATIVES if inline_all else CALLS)
    if inline_all and any(operation.name == "scan" for operation in graph.operations):
        with jax.disable_jit():
            return _flatten(function, argument, CALLS | CUSTOM_DERIVATIVES)
    return graph


def _flatten(function: Callable[[Any], Any], argument: Any, inlined: frozenset[str]) -> Graph:
    operations: list[Operation] = []

    def walk(closed: Any, arguments: Sequence[Value]) -> list[Value]:
        jaxpr = getattr(closed, "jaxpr", closed)
        values = dict(zip(jaxpr.invars, arguments, strict=True))
        for variable, array in zip(jaxpr.constvars, getattr(closed, "consts", ())):
            values[variable] = Value(variable.aval.shape, variable.aval.dtype, constant=array)

        def read(atom: Any) -> Value:
            if isinstance(atom, core.Literal):
                kind: Any = atom.aval
                return Value(kind.shape, kind.dtype, constant=atom.val)
            return values[atom]

        for equation in jaxpr.eqns:
            inputs = tuple(map(read, equation.invars))
            if equation.primitive.name in inlined:
                outputs = walk(_body(equation.params), inputs)
            elif inlined > CALLS and equation.params.get("branches_platforms"):
                outputs = walk(_platform_branch(equation.params), inputs[1:])
            else:
                operation = Operation(equation.primitive, equation.params, inputs)
                varies = any(value.varies for value in inputs)
                outputs = [
                    Value(v.aval.shape, v.aval.dtype, varies, source=operation) for v in equation.outvars
                ]
                operation.outputs = tuple(outputs)
                operations.append(operation)
                if operation.name in CUSTOM_DERIVATIVES:
                    open_softmax(operation)
            values.update(zip(equation.outvars, outputs))
        return [read(atom) for atom in jaxpr.outvars]

    def open_softmax(call: Operation) -> None:
        """Let `find_logits` see into a softmax or logsumexp. Whatever else uses it keeps its derivative."""
        start = len(operations)
        results = walk(_body(call.params), call.inputs)
        names = {operation.name for operation in operations[start:]}
        if names >= {"exp", "reduce_sum"} and names.isdisjoint({"dot_general", "conv_general_dilated"}):
            for value, result in zip(call.outputs, results):
                value.inlined = result
        else:
            del operations[start:]

    # A new lambda each time: JAX caches traces by function, and the function may have captured tracers.
    closed = jax.make_jaxpr(lambda array: function(array))(argument)
    start = Value(argument.shape, jax.numpy.result_type(argument), varies=True)
    outputs = walk(closed, [start])
    if len(outputs) != 1:
        raise InputError(f"the function must return one array, such as its scores, not {len(outputs)}")
    return Graph(start, operations, outputs[0])


def _body(params: dict[str, Any]) -> Any:
    return next(params[key] for key in BODIES if key in params)


def _platform_branch(params: dict[str, Any]) -> Any:
    """This platform's branch of `lax.platform_dependent`; the default, if that has a batching rule."""
    here = {"gpu": {"cuda", "rocm"}}.get(jax.default_backend(), {jax.default_backend()})
    for platforms, branch in zip(params["branches_platforms"], params["branches"]):
        has_batching_rule = any(equation.primitive.name == "custom_vmap_call" for equation in branch.eqns)
        if platforms and here.intersection(platforms) and not has_batching_rule:
            return branch
    return params["branches"][-1]


def before_softmax(
    function: Callable[[jax.Array], jax.Array], images: jax.Array, form: Form | None = None
) -> jax.Array:
    """`function(images)`, stopped before a final softmax, log-softmax or single sigmoid. Same shape."""
    graph = trace(function, images)
    _, logits = find_logits(graph.output)
    return jax.numpy.reshape(graph.evaluate(images, logits, form), graph.output.shape)


def find_logits(scores: Value) -> tuple[str, Value]:
    """What made the scores ("softmax", "log_softmax", "sigmoid" or "") and the value that went in."""
    rows = scores.shape[0] if scores.shape else 1
    if np.prod(scores.shape) == rows:
        last = sigmoid_exponent(_unwrapped(scores)) or _unwrapped(scores)
        made_by = "logistic" if last is _unwrapped(scores) else "neg"
        return ("sigmoid", last.operands[0]) if last.made_by == made_by else ("", scores)
    return _softmax(scores, rows) or ("", scores)


def sigmoid_exponent(value: Value) -> Value | None:
    """w, if the value is `1 / (1 + exp(w))`."""
    if value.made_by == "div" and value.operands[0].literal() == 1:
        total = value.operands[1]
    elif value.source and value.made_by == "integer_pow" and value.source.params["y"] == -1:
        total = value.operands[0]
    else:
        return None
    for one, power in (total.operands, total.operands[::-1]) if total.made_by == "add" else ():
        if one.literal() == 1 and power.made_by == "exp" and power.shape == value.shape:
            return power.operands[0]
    return None


def _softmax(scores: Value, rows: int) -> tuple[str, Value] | None:
    value = _unwrapped(scores)
    if value.made_by in ("log", "exp"):
        needs, gives = ("softmax", "log_softmax") if value.made_by == "log" else ("log_softmax", "softmax")
        found = _softmax(value.operands[0], rows)
        return (gives, found[1]) if found and found[0] == needs else None
    if value.made_by not in ("div", "sub") or not _is_per_row(value.operands[1], rows):
        return None
    top, bottom = _unwrapped(value.operands[0]), _unwrapped(value.operands[1], broadcasts=True)
    if value.made_by == "div":
        exponent = _summed_exponent(bottom, rows)
        if exponent and top.made_by == "exp" and _equivalent(top.operands[0], exponent):
            return "softmax", _unshifted(exponent, rows)
        return None
    # z - log Σ exp z, or z - (log Σ exp(z - shift) + shift)
    terms = bottom.operands if bottom.made_by == "add" else (bottom,)
    for logarithm, *shift in (terms, terms[::-1]):
        logarithm = _unwrapped(logarithm, broadcasts=True)
        exponent = _summed_exponent(logarithm.operands[0], rows) if logarithm.made_by == "log" else None
        if exponent and shift:
            matched = exponent.made_by == "sub" and _equivalent(
                exponent.operands[1], shift[0], broadcasts=True
            )
            exponent = exponent.operands[0] if matched and _is_per_row(exponent.operands[1], rows) else None
        if exponent and _equivalent(top, exponent):
            return "log_softmax", _unshifted(top, rows)
    return None


def _summed_exponent(total: Value, rows: int) -> Value | None:
    """z, if `total` is the sum of exp(z) over each row."""
    total = _unwrapped(total, broadcasts=True)
    if total.made_by == "abs":
        total = _unwrapped(total.operands[0], broadcasts=True)
    if total.made_by != "reduce_sum" or np.prod(total.shape) != rows:
        return None
    terms = _unwrapped(total.operands[0])
    by_rows = rows == 1 or (total.source and 0 not in total.source.params["axes"] and total.shape[0] == rows)
    return terms.operands[0] if terms.made_by == "exp" and by_rows else None


def _unshifted(value: Value, rows: int) -> Value:
    """The value before one number, such as the maximum, was taken from each row."""
    value = _unwrapped(value)
    if value.made_by == "sub":
        logits, shift = value.operands
        if logits.shape == value.shape and shift.varies and _is_per_row(shift, rows):
            return logits
    return value


def _is_per_row(value: Value, rows: int) -> bool:
    """Whether all classes of an image get the same number."""
    if value.source and value.made_by == "broadcast_in_dim":
        inner, axes = value.operands[0], value.source.params["broadcast_dimensions"]
        if all(axis == 0 or size == 1 for axis, size in zip(axes, inner.shape)):
            return np.prod(inner.shape) in (1, rows)
    size = np.prod(value.shape)
    return bool(size == 1 or size == rows == value.shape[0])


def _unwrapped(value: Value, *, broadcasts: bool = False) -> Value:
    """The value before steps that keep every number in its place, and with `broadcasts` before broadcasts."""
    while source := value.source:
        if value.inlined:
            value = value.inlined
        elif source.only_reshapes() or (broadcasts and value.made_by == "broadcast_in_dim"):
            value = value.operands[0]
        else:
            break
    return value


def _equivalent(first: Value, second: Value, *, broadcasts: bool = False, depth: int = 12) -> bool:
    """Whether two values are one, or were computed alike from the same values."""
    first, second = _unwrapped(first, broadcasts=broadcasts), _unwrapped(second, broadcasts=broadcasts)
    if first is second or (first.literal() is not None and first.literal() == second.literal()):
        return True
    if not (depth and first.source and second.source and len(first.source.outputs) == 1):
        return False
    one, other = ((v.made_by, v.shape, len(v.operands)) for v in (first, second))
    alike = one == other and first.source.params == second.source.params
    return alike and all(_equivalent(a, b, depth=depth - 1) for a, b in zip(first.operands, second.operands))
