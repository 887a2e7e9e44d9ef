"""Linear operations: forwards on changes and on intervals, backwards on coefficients."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxattack.bounds.nodes import Node, UnsupportedOperation
from jaxattack.bounds.regions import Interval
from jaxattack.core.convolution import Geometry, convolve, convolve_transposed
from jaxattack.core.graph import Operation, Value
from jaxattack.core.norms import L2, Norm

# Each entry of the result is a different entry of the operand, or a constant.
_PERMUTATIONS = {"transpose", "reshape", "slice", "dynamic_slice", "rev", "pad", "split", "unstack"}
# Each entry of the result is a sum of entries of the operands, and of constants.
_SUMS = _PERMUTATIONS | {
    *("add", "add_any", "broadcast_in_dim", "concatenate", "stack", "tile", "gather", "select_n"),
    *("reduce_sum", "reduce_window_sum", "dynamic_update_slice", "scatter", "scatter-add"),
}


@dataclasses.dataclass(eq=False)
class Linear(Node):
    """An affine function of its parents."""

    apply: Callable[..., Array]  # `function` without its constant term
    magnitude: Callable[..., Array]  # `apply` with the absolute values of its weights
    permutes: bool = False  # whether it only moves and scales entries, and copies none
    products: int = 0  # for each entry of the result
    terms: int = 0  # the length of the longest sum that is rounded

    @property
    def work(self) -> float:
        return 2.0 * self.size * self.products + (0 if self.permutes else super().work)

    def interval(self, *inputs: Interval) -> Interval:
        """Interval arithmetic, in midpoint-radius form."""
        middle = self.apply(*((low + high) / 2 for low, high in inputs))
        radius = self.magnitude(*((high - low) / 2 for low, high in inputs))
        return middle - radius, middle + radius

    def term_sums(self, *magnitudes: Array) -> Array:
        """For each entry, a bound on Σ|term| of the sum that computes it, from those of the parents."""
        return self.magnitude(*magnitudes)

    def pull(self, coefficients: Array) -> Sequence[Array]:
        """The coefficients on the parents that give the same linear function."""
        return self.transposed(self.apply, coefficients)

    def transposed(self, function: Callable[..., Array], array: Array) -> Sequence[Array]:
        """The transpose of a linear `function` of the parents, applied to `array`."""
        _, pull = jax.vjp(function, *(jnp.zeros(parent.shape, array.dtype) for parent in self.parents))
        return pull(array)


class Scale(Linear):
    """Each entry, in its place in memory, times its own factor: biases, normalisation and reshapes."""

    def __init__(self, parent: Node, shape: tuple[int, ...], function: Any, factor: Any = None) -> None:
        self.factor = None if factor is None else jnp.broadcast_to(factor, shape)

        def times(factor: Array | None) -> Callable[[Array], Array]:
            return lambda change: change.reshape(shape) if factor is None else change.reshape(shape) * factor

        sizes = None if self.factor is None else abs(self.factor)
        super().__init__((parent,), shape, function, times(self.factor), times(sizes), permutes=True)


class WeightedLayer(Linear):
    """A layer with `weights` whose last axis is the outputs'."""

    def __init__(self, parent: Node, shape: tuple[int, ...], weights: Array) -> None:
        weights = lax.optimization_barrier(weights)  # or XLA would fold captured weights, very slowly
        self.weights, sizes = weights, abs(weights)
        self._squares = weights**2

        def apply(change: Array) -> Array:
            return self.product(change, weights)

        products = math.prod(weights.shape[:-1])
        super().__init__((parent,), shape, apply, apply, lambda x: self.product(x, sizes), products=products)

    def product(self, array: Array, weights: Array) -> Array:
        raise NotImplementedError

    def dual_norms(self, gain: Array, norm: Norm) -> Array:
        """Each output's largest change when the input is `gain` times a point of the unit L1 or L2 ball."""
        if norm is L2:
            underflow = self.products * jnp.finfo(gain.dtype).tiny * (1 + gain.max() ** 2)
            return jnp.sqrt(self.product(gain**2, self._squares) + underflow)
        return self.largest_terms(gain)

    def largest_terms(self, gain: Array) -> Array:
        raise NotImplementedError


class Dense(WeightedLayer):
    """One vector times a matrix (inputs, outputs)."""

    def __init__(self, parent: Node, shape: tuple[int, ...], weights: Array) -> None:
        super().__init__(parent, shape, weights)
        self.rows = self.weights.T

    def product(self, array: Array, weights: Array) -> Array:
        return (array.ravel() @ weights).reshape(self.shape)

    def pull(self, coefficients: Array) -> Sequence[Array]:
        return [(coefficients.ravel() @ self.rows).reshape(self.parents[0].shape)]

    def largest_terms(self, gain: Array) -> Array:
        return (abs(self.weights) * gain.reshape(-1, 1)).max(0).reshape(self.shape)


class Convolution(WeightedLayer):
    """A 2-D convolution in any layout, computed as NHWC."""

    def __init__(self, parent: Node, shape: tuple[int, ...], kernel: Array, params: dict[str, Any]) -> None:
        given, taps, made = params["dimension_numbers"]  # each lists the batch, the features, then space
        self.given, self.made = ((axes[0], *axes[2:], axes[1]) for axes in (given, made))
        keys = "window_strides", "padding", "lhs_dilation", "rhs_dilation", "feature_group_count"
        self.geometry = Geometry._make(params[key] for key in keys)
        self.area = parent.shape[given[2]], parent.shape[given[3]]
        super().__init__(parent, shape, kernel.transpose(*taps[2:], taps[1], taps[0]))

    def product(self, array: Array, weights: Array) -> Array:
        return convolve(array.transpose(self.given), weights, self.geometry).transpose(np.argsort(self.made))

    def pull(self, coefficients: Array) -> Sequence[Array]:
        maps = coefficients.transpose(self.made)
        pulled = convolve_transposed(maps, self.weights, self.geometry, self.area)
        return [pulled.transpose(np.argsort(self.given))]

    def term_sums(self, *magnitudes: Array) -> Array:
        # Winograd's method and FFTs, ours or cuDNN's, spread a pixel's rounding beyond the kernel's reach.
        # So every pixel counts as the largest of its channel.
        groups, peaks = self.geometry.groups, magnitudes[0].transpose(self.given).max((0, 1, 2))
        taps = abs(self.weights).sum((0, 1)).reshape(self.weights.shape[2], groups, -1)
        sums = (taps * peaks.reshape(groups, -1).T[:, :, None]).sum(0).ravel()
        return lax.broadcast_in_dim(sums, self.shape, (self.made[3],))

    def largest_terms(self, gain: Array) -> Array:
        largest = abs(self.weights).max((0, 1, 2)) * gain.max()
        return lax.broadcast_in_dim(largest, self.shape, (self.made[3],))


def linear_node(value: Value, parents: tuple[Node, ...], constants: dict[Value, Any]) -> Linear:
    """The node for the operation that made `value`, whose varying operands are `parents`."""
    operation = value.source
    assert operation is not None
    node = _linear_node(operation, value, parents, constants)
    narrows = operation.name == "convert_element_type" and operation.inputs[0].dtype != value.dtype
    node.terms = max(_sum_length(operation), narrows)
    return node


def _linear_node(
    operation: Operation, value: Value, parents: tuple[Node, ...], constants: dict[Value, Any]
) -> Linear:
    name, varies = operation.name, [operand.varies for operand in operation.inputs]
    fixed = [jnp.asarray(constants[v], v.dtype) for v in operation.inputs if not v.varies]

    def using(others: Sequence[Any], **changes: Any) -> Callable[..., Array]:
        def call(*arrays: Array) -> Array:
            varying, rest = iter(arrays), iter(others)
            given = [next(varying).astype(v.dtype) if v.varies else next(rest) for v in operation.inputs]
            results = jax.tree.leaves(_bind(operation, given, changes))
            return results[operation.outputs.index(value)].astype(float)

        return call

    in_place = len(parents) == 1 and parents[0].size == math.prod(value.shape)
    if operation.only_reshapes():
        return Scale(parents[0], value.shape, lambda x: x.reshape(value.shape))
    if in_place and (name in ("add", "sub", "neg", "mul") or (name == "div" and varies[0])):
        signs = {"neg": -1, "sub": None if varies[0] else -1, "add": None}
        factor = signs[name] if name in signs else fixed[0] if name == "mul" else 1 / fixed[0]
        return Scale(parents[0], value.shape, using(fixed), factor)
    if name in _SUMS or name == "sub":
        blank = [jnp.zeros_like(c) if jnp.issubdtype(c.dtype, jnp.floating) else c for c in fixed]
        indexing = _defined_indexing(operation)
        function = using(fixed, **indexing)
        apply = using(blank, **indexing, **({"fill_value": 0} if name == "gather" else {}))
        if name == "scatter":
            scatter, undefined = function, _written_twice(operation, constants[operation.inputs[1]])

            def function(*arrays: Array) -> Array:
                return jnp.where(undefined, jnp.nan, scatter(*arrays))

        def added(*radii: Array) -> Array:
            return sum((jnp.broadcast_to(radius, value.shape) for radius in radii), jnp.zeros(value.shape))

        permutes = name in _PERMUTATIONS and varies[0] and len(parents) == 1
        return Linear(parents, value.shape, function, apply, added if name == "sub" else apply, permutes)
    if name not in ("mul", "div", "dot_general", "conv_general_dilated"):
        raise UnsupportedOperation(name)
    if len(parents) > 1 or (name == "div" and varies[1]):
        raise UnsupportedOperation(name, "by a value that depends on the input")
    if layer := _layer(operation, parents[0], value, fixed[0].astype(float)):
        return layer
    exact = {"precision": (lax.Precision.HIGHEST,) * 2} if "precision" in operation.params else {}
    apply, products = using(fixed, **exact), fixed[0].size // max(value.shape, default=1)
    return Linear(parents, value.shape, apply, apply, using([abs(fixed[0])], **exact), products=products)


def _bind(operation: Operation, operands: list[Array], changes: dict[str, Any]) -> Any:
    """Apply the operation, spelled otherwise in the two forms that jax can't transpose."""
    if operation.name == "broadcast_in_dim":
        places = operation.params["broadcast_dimensions"]
        ordered = operands[0].transpose(np.argsort(places))
        return lax.broadcast_in_dim(ordered, operation.outputs[0].shape, sorted(places))
    if operation.name == "pad" and operation.inputs[1].varies:
        array, filler = operands
        zero = jnp.zeros((), array.dtype)
        return jnp.where(operation(jnp.ones_like(array), zero) > 0, operation(array, zero), filler)
    return operation(*operands, **changes)


def _defined_indexing(operation: Operation) -> dict[str, Any]:
    """Parameters under which indexing does what XLA does with it, and has the true transpose.

    jax's transposes trust promises: they drop an index past the end that the gather itself clamps.
    """
    if "mode" not in operation.params:
        return {}
    modes, mode = lax.GatherScatterMode, operation.params["mode"]
    if mode == modes.PROMISE_IN_BOUNDS:
        mode = modes.CLIP if operation.name == "gather" else modes.FILL_OR_DROP
    return {"mode": mode, "unique_indices": False, "indices_are_sorted": False}


def _written_twice(operation: Operation, indices: Array) -> Array:
    """The entries to which a scatter writes several updates, of which any may win."""
    target, _, updates = (value.shape for value in operation.inputs)
    numbers, mode = operation.params["dimension_numbers"], _defined_indexing(operation)["mode"]
    return lax.scatter_add(jnp.zeros(target), indices, jnp.ones(updates), numbers, mode=mode) > 1


def _sum_length(operation: Operation) -> int:
    """The most terms that are rounded into one entry of the result; 0 if entries are only copied."""
    params, shapes = operation.params, [value.shape for value in operation.inputs]
    match operation.name:
        case "add" | "add_any" | "sub" | "mul" | "div":
            return 1
        case "reduce_sum":
            return math.prod(shapes[0][axis] for axis in params["axes"])
        case "dot_general":
            return math.prod(shapes[0][axis] for axis in params["dimension_numbers"][0][0])
        case "conv_general_dilated":
            return math.prod(shapes[1][axis] for axis in params["dimension_numbers"].rhs_spec[1:])
        case "reduce_window_sum":
            return math.prod(params["window_dimensions"])
        case "scatter-add":
            return math.prod(shapes[1][:-1])
    return 0


def _layer(operation: Operation, parent: Node, value: Value, weights: Array) -> WeightedLayer | None:
    side = int(operation.inputs[1].varies)
    if operation.name == "conv_general_dilated":
        if not side and weights.ndim == 4 and operation.params["batch_group_count"] == 1:
            return Convolution(parent, value.shape, weights, operation.params)
    elif operation.name == "dot_general":
        contracted, batch = operation.params["dimension_numbers"]
        summed = [axis for _, axis in sorted(zip(contracted[side], contracted[1 - side]))]
        if not batch[0] and math.prod(weights.shape[axis] for axis in summed) == parent.size:
            free = [axis for axis in range(weights.ndim) if axis not in summed]
            return Dense(parent, value.shape, weights.transpose(*summed, *free).reshape(parent.size, -1))
    return None
