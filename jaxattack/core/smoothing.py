"""A model with its own scores, and the gradients of a smoother one: BPDA (Athalye et al. 2018).

The model's jaxpr is run as it is, but its kinks and jumps get other derivatives:

- Rounding, casts to integers, bit masks and `stop_gradient` pass the gradient straight through.
- A step, wherever it occurs (the slope of a ReLU, a sign, a comparison), becomes a sigmoid of some width.
- Saturating and periodic functions get about the slope that they have under noise of that width.

Each such operation has its own width, which `measure_widths` takes from how far an attack can move its input.
Integers and booleans carry no derivative in JAX, so each gets a float twin that does. The bodies of `scan`,
`while_loop` and `cond` are left as they are.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxattack.core.graph import CUSTOM_DERIVATIVES, Graph, Operation, Value, trace

Width = Callable[[Array], Array]
"""From the input of the next smoothed operation to its width, in that input's units."""

_TINY, _HUGE = 1e-30, 1e18  # the square of the latter is still finite
_GAUSSIAN = 1.7  # the deviation of the normal distribution that is closest to a logistic one of scale 1
_ROUNDING = frozenset({"round", "floor", "ceil", "stop_gradient", "reduce_precision"})
_COMPARISONS = {"gt": 1, "ge": 1, "lt": -1, "le": -1}
_SATURATING = {"tanh": (jnp.tanh, 2.0), "logistic": (lax.logistic, 1.0), "erf": (lax.erf, 2.4)}  # steepness
_PERIODIC = {"sin": jnp.cos, "cos": lambda x: -jnp.sin(x)}
_REARRANGING = "reshape transpose squeeze broadcast_in_dim concatenate slice rev pad copy copy_p"
_ARITHMETIC = "add sub mul div neg max min clamp abs reduce_sum reduce_max dot_general conv_general_dilated"
_FOR_TWINS = frozenset(f"{_REARRANGING} {_ARITHMETIC}".split())
_LOGIC: dict[str, Callable[..., Array]] = {
    "and": jnp.multiply,
    "or": lambda a, b: a + b - a * b,
    "not": lambda a: 1 - a,
}
_SHIFTS = {"shift_left": 1, "shift_right_logical": -1, "shift_right_arithmetic": -1}
_OTHERS = ("convert_element_type", "select_n", "sign", "rem")
_HANDLED = _FOR_TWINS.union(_ROUNDING, _COMPARISONS, _SATURATING, _PERIODIC, _LOGIC, _SHIFTS, _OTHERS)
_OPAQUE = ("pure_callback", "io_callback", "while", "bitcast_convert_type")  # need their own derivative


def smoothed(function: Callable[[Array], Array], argument: Array, widths: Array) -> Array:
    """`function(argument)`, differentiable as above. With `widths` (operations,) of 0 only jumps change."""
    remaining = iter(widths)
    return _Smoother(lambda _: next(remaining)).run(function, argument)


def measure_widths(function: Callable[[Array], Array], argument: Array, moved: Array) -> Array:
    """For each smoothed operation, the root mean square change of its input from `argument` to `moved`."""

    def inputs_at(point: Array) -> list[Array]:
        inputs: list[Array] = []

        def record(value: Array) -> Array:
            inputs.append(value)
            return jnp.float32(0)

        _Smoother(record).run(function, point)
        return inputs

    pairs = jax.vmap(inputs_at)(jnp.stack([argument, moved]))
    changes = (jnp.nan_to_num(pair[1] - pair[0], posinf=0, neginf=0) for pair in pairs)
    return jnp.array([jnp.sqrt(jnp.mean(jnp.square(change))) for change in changes], jnp.float32)


@jax.custom_jvp
def _with_slopes(value: Array, inputs: Sequence[Array], slopes: Sequence[Any]) -> Array:
    """`value`, whose derivative by each of `inputs` is the matching one of `slopes`."""
    return value


@_with_slopes.defjvp
def _(primals: Any, tangents: Any) -> tuple[Array, Array]:
    value, _, slopes = primals
    terms = (jnp.broadcast_to(tangent * slope, value.shape) for tangent, slope in zip(tangents[1], slopes))
    return value, functools.reduce(jnp.add, terms).astype(value.dtype)


def _is_float(value: Value) -> bool:
    return bool(jnp.issubdtype(value.dtype, jnp.floating))


def _step(distance: Array, width: Array) -> Array:
    """A sigmoid from 0 to 1, with the logistic's slope at 0 but no exponential to compute."""
    distance = jnp.clip(distance, -_HUGE, _HUGE)
    return 0.5 + 0.5 * distance * lax.rsqrt(jnp.square(distance) + jnp.square(2 * width) + _TINY)


def _bump(distance: Array, width: Array) -> Array:
    """The derivative of `_step`; nothing if the width is 0."""
    inverse = lax.rsqrt(jnp.square(distance) + jnp.square(2 * width) + _TINY)
    return 2 * jnp.square(width * inverse) * inverse


class _Smoother:
    """Runs a graph, keeping each value's array and a float twin that carries the derivative."""

    def __init__(self, width: Width) -> None:
        self.width = width

    def run(self, function: Callable[[Array], Array], argument: Array) -> Array:
        return self._graph(trace(function, argument), argument)

    def _graph(self, graph: Graph, argument: Array) -> Array:
        arrays, twins = {graph.argument: argument}, {graph.argument: argument}
        for operation in graph.needed_for([graph.output]):
            inputs = [arrays.get(value, value.constant) for value in operation.inputs]
            results = operation(*inputs)
            arrays.update(
                zip(operation.outputs, results if operation.primitive.multiple_results else [results])
            )
            if not any(value in twins for value in operation.inputs):
                continue
            output = operation.outputs[0]
            twin = self._twin(
                operation, arrays[output], inputs, [twins.get(value) for value in operation.inputs]
            )
            if twin is not None:
                (arrays if _is_float(output) else twins)[output] = twin
            twins.update({value: arrays[value] for value in operation.outputs if _is_float(value)})
        return arrays.get(graph.output, graph.output.constant)

    def _twin(self, operation: Operation, result: Array, inputs: list[Any], twins: list[Any]) -> Array | None:
        """The result as floats with their smoothed derivative, or None if there is no rule for it."""
        name, output = operation.name, operation.outputs[0]
        if name in CUSTOM_DERIVATIVES:
            return self._activation(operation, inputs)
        if name not in _HANDLED:
            return None
        value = lax.stop_gradient(result if _is_float(output) else jnp.float32(result))
        floats = [
            jnp.asarray(array, jnp.float32) if twin is None else twin for array, twin in zip(inputs, twins)
        ]
        if (
            slopes := self._slopes(operation, [jnp.float32(lax.stop_gradient(each)) for each in floats])
        ) is not None:
            return _with_slopes(value, floats, slopes)
        if _is_float(output):
            return None
        if name in _LOGIC:
            return _LOGIC[name](*floats)
        changes = dict.fromkeys({"preferred_element_type", "out_dtype"} & set(operation.params))
        return _with_slopes(value, [operation(*map(jnp.float32, floats), **changes)], [1.0])

    def _slopes(self, operation: Operation, inputs: list[Array]) -> list[Any] | None:
        """The derivative of an elementwise operation by each of its inputs."""
        name, first = operation.name, inputs[0]
        if name in _ROUNDING or name == "convert_element_type":
            return [1.0]
        if name == "rem":  # mostly seen in x - x % step, which rounds
            return [0.0, 0.0]
        if name in _SHIFTS:
            return [2 ** (_SHIFTS[name] * inputs[1]), 0.0]
        if name in _LOGIC and operation.outputs[0].dtype != bool:  # a mask that drops low bits
            return [-1.0] if name == "not" else [1.0, 1.0]
        if name in ("max", "min"):
            lead = (first - inputs[1]) * (1 if name == "max" else -1)
            share = _step(lead, self.width(lead))
            return [share, 1 - share]
        if name == "clamp":
            low, middle, high = inputs
            width = self.width(middle)
            return [0.0, _step(middle - low, width) - _step(middle - high, width), 0.0]
        if name == "abs":
            return [2 * _step(first, self.width(first)) - 1]
        if name == "sign":
            return [2 * _bump(first, self.width(first))]
        if name in _COMPARISONS:
            lead = first - inputs[1]
            slope = _COMPARISONS[name] * _bump(lead, self.width(lead))
            return [slope, -slope]
        if name == "select_n":
            if len(inputs) != 3:
                return [0.0, *(first == case for case in range(len(inputs) - 1))]
            # A branch that is not taken may be infinite: that is what many selections guard against.
            jump = jnp.nan_to_num(inputs[2] - inputs[1], posinf=0, neginf=0)
            return [jump, 1 - first, first]
        if name in _SATURATING:
            function, steepness = _SATURATING[name]
            widening = lax.rsqrt(1 + jnp.square(steepness * self.width(first)))
            return [jax.jvp(function, (first * widening,), (jnp.broadcast_to(widening, first.shape),))[1]]
        if name in _PERIODIC:
            return [_PERIODIC[name](first) * jnp.exp(-jnp.square(_GAUSSIAN * self.width(first)) / 2)]
        return None

    def _activation(self, operation: Operation, inputs: list[Any]) -> Array | None:
        """An elementwise function with a derivative of its own, such as `jax.nn.relu`: run its definition."""
        varying = [at for at, value in enumerate(operation.inputs) if value.varies]
        (at, *others), output = varying, operation.outputs[0]
        if (
            others
            or len(operation.outputs) > 1
            or not _is_float(operation.inputs[at])
            or not _is_float(output)
        ):
            return None
        graph = trace(
            lambda array: operation(*inputs[:at], array, *inputs[at + 1 :])[0], inputs[at], inline_all=True
        )
        shapes = {value.shape for each in graph.operations for value in each.outputs if value.varies}
        names = {each.name for each in graph.operations}
        return (
            self._graph(graph, inputs[at]) if shapes == {output.shape} and names.isdisjoint(_OPAQUE) else None
        )
