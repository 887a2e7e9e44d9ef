"""Rules for ONNX's quantised operations.

Quantised values that depend on the image are whole numbers held in float32, so that the only operation
without a gradient is `round`, which attacks can pass straight through.
"""

from typing import Any

import jax.numpy as jnp
import numpy as np
from onnx import helper

from jaxattack.models.onnx.tensors import RULES, Call, Maps, channels_last, rule

UINT8_TOP = 255


def _along_axis(call: Call, parameter: Any, x: Any) -> Any:
    """A scale or zero point, for the tensor, an axis or blocks of it, shaped to broadcast against `x`."""
    if parameter is None:
        return np.float32(0)
    parameter = parameter.astype(np.float32)
    if parameter.size == 1:
        return parameter.reshape(())
    axis = call.axis(call.get("axis", 1), x.ndim)
    if not call.get("block_size"):
        return parameter.reshape([-1 if other == axis else 1 for other in range(x.ndim)])
    parameter = channels_last(parameter) if call.has_channels_last else parameter
    return parameter.take(np.arange(x.shape[axis]) // call.get("block_size"), axis)


def _to_levels(call: Call, scaled: Any, zero: Any, dtype: Any) -> Any:
    if "int" not in dtype.name:
        raise call.lacks(f"the type {dtype.name}")
    limits = jnp.iinfo(dtype)
    return call.xp.clip(call.xp.round(scaled) + zero, int(limits.min), int(limits.max))


@rule("QuantizeLinear", takes="first")
def _quantize(call: Call, x: Any, scale: Any, zero: Any = None) -> Any:
    if call.get("precision"):
        raise call.lacks("a precision")
    if zero is not None and not call.get("output_dtype"):
        raise call.lacks("a computed zero point")
    dtype = helper.tensor_dtype_to_np_dtype(call.get("output_dtype") or helper.TensorProto.UINT8)
    return _to_levels(call, x / _along_axis(call, scale, x), _along_axis(call, zero, x), dtype)


@rule("DequantizeLinear", takes="first")
def _dequantize(call: Call, x: Any, scale: Any, zero: Any = None) -> Any:
    return (x.astype(np.float32) - _along_axis(call, zero, x)) * _along_axis(call, scale, x)


@rule("DynamicQuantizeLinear", takes="raw")
def _quantize_dynamically(call: Call, x: Any) -> list[Any]:
    array, xp = x.array if isinstance(x, Maps) else x, call.xp
    low, high = xp.minimum(array.min(), 0), xp.maximum(array.max(), 0)
    scale = xp.where(high > low, (high - low) / UINT8_TOP, 1)
    zero = xp.round(xp.clip(-low / scale, 0, UINT8_TOP))
    levels = _to_levels(call, array / scale, zero, np.dtype(np.uint8))
    return [Maps(levels) if isinstance(x, Maps) else levels, scale, zero]


def _centred(x: Any, zero: Any, axis: int) -> Any:
    """Less its zero point, which is one number or one for each place along `axis`."""
    if isinstance(x, Maps):
        return Maps(_centred(x.array, zero, axis))
    if zero is None:
        return x.astype(np.float32)
    if zero.ndim <= 1:
        zero = zero.reshape([-1 if other == axis % x.ndim else 1 for other in range(x.ndim)])
    return x.astype(np.float32) - zero.astype(np.float32)


@rule("MatMulInteger")
def _integer_product(call: Call, x: Any, y: Any, x_zero: Any = None, y_zero: Any = None) -> Any:
    return RULES["MatMul"][0](call, _centred(x, x_zero, -2), _centred(y, y_zero, -1))


@rule("ConvInteger", takes="raw")
def _integer_convolution(call: Call, x: Any, kernel: Any, x_zero: Any = None, kernel_zero: Any = None) -> Any:
    outputs_axis = -1 if call.get("kernel_is_hwio") else 0
    return RULES["Conv"][0](call, _centred(x, x_zero, 0), _centred(kernel, kernel_zero, outputs_axis))
