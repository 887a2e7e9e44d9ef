"""Rules for ONNX's elementwise operations, products, reductions and normalisations."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxattack.models.onnx.tensors import Call, Maps, logical, rule, with_rank

SAME_AS_NUMPY = {
    **{name: name.lower() for name in ("Abs", "Ceil", "Cos", "Exp", "Floor", "Log", "Round", "Sign", "Sin")},
    **{name: name.lower() for name in ("Sqrt", "Tanh", "Reciprocal")},
    "Neg": "negative",
    "Not": "logical_not",
}
PAIRWISE = {
    **{"Add": "add", "Sum": "add", "Sub": "subtract", "Mul": "multiply", "Max": "maximum", "Min": "minimum"},
    **{"Equal": "equal", "Greater": "greater", "GreaterOrEqual": "greater_equal", "Less": "less"},
    **{"LessOrEqual": "less_equal", "And": "logical_and", "Or": "logical_or"},
}
WRAPPING = ("Add", "Sub", "Mul")
ACTIVATIONS: dict[str, Callable[[Call, Any], Any]] = {
    "Relu": lambda call, x: jax.nn.relu(x),
    "LeakyRelu": lambda call, x: jax.nn.leaky_relu(x, call.get("alpha", 0.01)),
    "Elu": lambda call, x: jax.nn.elu(x, call.get("alpha", 1.0)),
    "Celu": lambda call, x: jax.nn.celu(x, call.get("alpha", 1.0)),
    "Selu": lambda call, x: call.get("gamma", 1.050701) * jax.nn.elu(x, call.get("alpha", 1.6732632)),
    "Gelu": lambda call, x: jax.nn.gelu(x, approximate=call.get("approximate") == "tanh"),
    "Sigmoid": lambda call, x: jax.nn.sigmoid(x),
    "HardSigmoid": lambda call, x: jnp.clip(x * call.get("alpha", 0.2) + call.get("beta", 0.5), 0, 1),
    "HardSwish": lambda call, x: x * jnp.clip(x * (1 / 6) + 0.5, 0, 1),
    "Swish": lambda call, x: x * jax.nn.sigmoid(x * call.get("alpha", 1.0)),
    "Softplus": lambda call, x: jax.nn.softplus(x),
    "Softsign": lambda call, x: jax.nn.soft_sign(x),
    "Mish": lambda call, x: jax.nn.mish(x),
    "Erf": lambda call, x: jax.lax.erf(x),
}
REDUCTIONS = {f"Reduce{name}": name.lower() for name in ("Mean", "Sum", "Max", "Min", "Prod")}


def _aligned(*arrays: Any) -> list[Any]:
    return [with_rank(array, max(array.ndim for array in arrays)) for array in arrays]


@rule(*SAME_AS_NUMPY, takes="first")
def _unary(call: Call, x: Any) -> Any:
    return getattr(call.xp, SAME_AS_NUMPY[call.operation])(x)


@rule(*ACTIVATIONS, takes="first")
def _activation(call: Call, x: Any) -> Any:
    return ACTIVATIONS[call.operation](call, x)


@rule(*PAIRWISE, takes="all")
def _pairwise(call: Call, *inputs: Any) -> Any:
    if call.operation in WRAPPING and len({value.dtype.kind == "f" for value in inputs}) > 1:
        raise call.lacks("integer pixels or levels")  # which are held as floats, and so would not wrap around
    return functools.reduce(getattr(call.xp, PAIRWISE[call.operation]), _aligned(*inputs))


@rule("Div", takes="all")
def _divide(call: Call, x: Any, y: Any) -> Any:
    x, y = _aligned(x, y)
    if y.dtype.kind not in "iu":
        return x / y
    return ((x - call.xp.fmod(x, y)) // y).astype(x.dtype)  # towards 0


@rule("Mod", takes="all")
def _remainder(call: Call, x: Any, y: Any) -> Any:
    return (call.xp.fmod if call.get("fmod") else call.xp.mod)(*_aligned(x, y))


@rule("Pow", takes="all")
def _power(call: Call, x: Any, y: Any) -> Any:
    if isinstance(y, np.ndarray) and not y.ndim and float(y).is_integer() and y >= 0:
        return x ** int(y)  # whose gradient is defined at negative x too
    return call.xp.power(*_aligned(x, y)).astype(x.dtype)


@rule("Where", takes="all")
def _where(call: Call, *inputs: Any) -> Any:
    return call.xp.where(*_aligned(*inputs))


@rule("PRelu", takes="all")
def _prelu(call: Call, x: Any, slope: Any) -> Any:
    x, slope = _aligned(x, slope)
    return slope * x + (1 - slope) * jax.nn.relu(x)


@rule("Clip", takes="first")
def _clip(call: Call, x: Any, low: Any = None, high: Any = None) -> Any:
    low, high = call.known(low, "min"), call.known(high, "max")
    if low is not None:
        x = call.xp.maximum(x, np.ravel(low)[0].item())
    return x if high is None else call.xp.minimum(x, np.ravel(high)[0].item())


@rule("MatMul")
def _matmul(call: Call, x: Any, y: Any) -> Any:
    if y.ndim <= 2 or x.ndim == 1:
        return call.xp.dot(x, y)
    return call.xp.matmul(*_aligned(x, y))


@rule("Gemm")
def _gemm(call: Call, x: Any, y: Any, bias: Any = None) -> Any:
    def scaled(array: Any, attribute: str) -> Any:
        return array if call.get(attribute, 1) == 1 else array * call.get(attribute)

    x = x.reshape(len(x), -1) if call.opset < 13 else x  # old exporters left the flattening to Gemm
    if y.ndim != 2 or (x.ndim != 2 and call.get("transA")):
        raise call.lacks("a transposed or second factor that is no matrix")
    product = scaled(call.xp.dot(x.T if call.get("transA") else x, y.T if call.get("transB") else y), "alpha")
    return product if bias is None else product + with_rank(scaled(bias, "beta"), product.ndim)


@rule("Einsum")
def _einsum(call: Call, *inputs: Any) -> Any:
    return call.xp.einsum(call.get("equation"), *inputs)


@rule(*REDUCTIONS, "ReduceL2", takes="raw")
def _reduce(call: Call, x: Any, axes: Any = None) -> Any:
    axes = call.known(axes, "axes")
    every = () if call.get("noop_with_empty_axes") else range(x.ndim)
    axes = tuple(axis % x.ndim for axis in axes or every)
    array = x.array if isinstance(x, Maps) else x
    over = tuple(call.axis(axis, x.ndim) for axis in axes)
    if call.operation == "ReduceL2":
        reduced = call.xp.sqrt((array * array).sum(over, keepdims=True))
    elif not array.size:
        raise call.lacks("an empty input")
    else:
        reduced = getattr(array, REDUCTIONS[call.operation])(over, keepdims=True)
    reduced = reduced.astype(array.dtype)
    reduced = Maps(reduced) if isinstance(x, Maps) else reduced
    return reduced if call.get("keepdims", 1) else logical(reduced).squeeze(axes)


@rule("Softmax", "LogSoftmax")
def _softmax(call: Call, x: Any) -> Any:
    function = jax.nn.softmax if call.operation == "Softmax" else jax.nn.log_softmax
    if call.opset >= 13:
        return function(x, call.get("axis", -1))
    return function(x.reshape(*x.shape[: call.get("axis", 1)], -1)).reshape(x.shape)


def _by_channel(call: Call, vector: Any, rank: int) -> Any:
    return vector.reshape([-1 if axis == call.axis(1, rank) else 1 for axis in range(rank)])


@rule("BatchNormalization", takes="first")
def _batch_norm(call: Call, x: Any, scale: Any, bias: Any, mean: Any, variance: Any) -> Any:
    if call.get("training_mode") or call.outputs > 1:
        raise call.lacks("training mode (export the model after eval())")
    factor = scale / (variance + call.get("epsilon", 1e-5)) ** 0.5
    return x * _by_channel(call, factor, x.ndim) + _by_channel(call, bias - mean * factor, x.ndim)


def _standardised(call: Call, x: Any, axes: tuple[int, ...]) -> Any:
    centred = x - x.mean(axes, keepdims=True)
    return centred * jax.lax.rsqrt((centred * centred).mean(axes, keepdims=True) + call.get("epsilon", 1e-5))


@rule("InstanceNormalization", takes="first")
def _instance_norm(call: Call, x: Any, scale: Any, bias: Any) -> Any:
    axes = tuple(call.axis(axis, x.ndim) for axis in range(2, x.ndim))
    return _standardised(call, x, axes) * _by_channel(call, scale, x.ndim) + _by_channel(call, bias, x.ndim)


@rule("LayerNormalization")
def _layer_norm(call: Call, x: Any, scale: Any, bias: Any = None) -> Any:
    scaled = _standardised(call, x, tuple(range(call.get("axis", -1) % x.ndim, x.ndim))) * with_rank(
        scale, x.ndim
    )
    return scaled if bias is None else scaled + with_rank(bias, x.ndim)
