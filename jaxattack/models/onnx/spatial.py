"""Rules for ONNX's convolution, pooling and resizing, in two dimensions."""

import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxattack.core.convolution import convolve, convolve_transposed
from jaxattack.core.pooling import max_pool, sum_pool
from jaxattack.core.windows import Geometry, Pair, dilated
from jaxattack.models.onnx.tensors import Call, Maps, channels_last, logical, rule


def _maps(call: Call, x: Any) -> Any:
    if x.ndim != 4:
        raise call.lacks(f"{x.ndim - 2} spatial axes")
    return jnp.asarray(channels_last(x))


def _geometry(call: Call, sides: tuple[int, ...], window: tuple[int, ...]) -> Geometry:
    strides, dilations = tuple(call.get("strides", (1, 1))), tuple(call.get("dilations", (1, 1)))
    pads, automatic = call.get("pads", (0, 0, 0, 0)), call.get("auto_pad", "NOTSET")

    def padding(axis: int) -> Pair:
        if not automatic.startswith("SAME"):
            return pads[axis], pads[axis + 2]
        covered = (math.ceil(sides[axis] / strides[axis]) - 1) * strides[axis]
        total = max(covered + (window[axis] - 1) * dilations[axis] + 1 - sides[axis], 0)
        before = total // 2 if automatic == "SAME_UPPER" else total - total // 2
        return before, total - before

    return Geometry(strides, (padding(0), padding(1)), kernel_dilation=dilations, groups=call.get("group", 1))


@rule("Conv", takes="raw")
def _convolution(call: Call, x: Any, kernel: Any, bias: Any = None) -> Maps:
    maps = _maps(call, x)
    kernel = kernel if call.get("kernel_is_hwio") else logical(kernel).transpose(2, 3, 1, 0)
    maps = convolve(maps, jnp.asarray(kernel, maps.dtype), _geometry(call, maps.shape[1:3], kernel.shape[:2]))
    return Maps(maps if bias is None else maps + bias.reshape(1, 1, 1, -1))


@rule("ConvTranspose", takes="raw")
def _transposed_convolution(call: Call, x: Any, kernel: Any, bias: Any = None) -> Maps:
    maps, kernel = _maps(call, x), logical(kernel).transpose(2, 3, 1, 0)
    strides, dilations = tuple(call.get("strides", (1, 1))), tuple(call.get("dilations", (1, 1)))
    pads, automatic = call.get("pads", (0, 0, 0, 0)), call.get("auto_pad", "NOTSET")
    sizes, margins = [], []
    for axis, side in enumerate(maps.shape[1:3]):
        full = dilated(side, strides[axis]) + dilated(kernel.shape[axis], dilations[axis]) - 1
        full += call.get("output_padding", (0, 0))[axis]
        before, size = pads[axis], full - pads[axis] - pads[axis + 2]
        if call.get("output_shape") or automatic.startswith("SAME"):
            size = call.get("output_shape")[axis - 2] if call.get("output_shape") else side * strides[axis]
            if size > full and not call.get("output_shape"):
                raise call.lacks(f"{automatic} and a kernel smaller than its stride")
            before = (max(full - size, 0) + (automatic != "SAME_UPPER")) // 2
        sizes.append(size)
        margins.append((before, 0))
    geometry = Geometry(strides, (margins[0], margins[1]), (1, 1), dilations, call.get("group", 1))
    maps = convolve_transposed(maps, jnp.asarray(kernel, maps.dtype), geometry, (sizes[0], sizes[1]))
    return Maps(maps if bias is None else maps + bias.reshape(1, 1, 1, -1))


@rule("MaxPool", "AveragePool", takes="raw")
def _pool(call: Call, x: Any) -> Maps:
    maps, window = _maps(call, x), tuple(call.get("kernel_shape"))
    sides = maps.shape[1:3]
    geometry = _geometry(call, sides, window)
    if call.get("auto_pad", "").startswith("SAME") and geometry.kernel_dilation != (1, 1):
        raise call.lacks("SAME padding and dilation")  # on which onnxruntime departs from the standard
    padding = list(geometry.padding)
    for axis in (0, 1) if call.get("ceil_mode") else ():
        (before, after), stride = padding[axis], geometry.strides[axis]
        room = sides[axis] + before + after - (window[axis] - 1) * geometry.kernel_dilation[axis] - 1
        if room + -room % stride < sides[axis] + before:  # a window may not start in the padding
            padding[axis] = before, after + -room % stride
    whole = geometry._replace(padding=(padding[0], padding[1]))
    if call.operation == "MaxPool":
        return Maps(max_pool(maps.astype(np.float32), window, whole))
    sums = sum_pool(maps, window, whole)

    def counted(axis: int) -> np.ndarray:
        """How many of its places each window averages over."""
        before, after = geometry.padding[axis]
        starts = np.arange(sums.shape[1 + axis]) * geometry.strides[axis] - before
        places = starts[:, None] + np.arange(window[axis]) * geometry.kernel_dilation[axis]
        low, high = (-before, sides[axis] + after) if call.get("count_include_pad") else (0, sides[axis])
        return ((places >= low) & (places < high)).sum(1)

    return Maps(sums * (1 / np.outer(counted(0), counted(1))).astype(np.float32)[None, :, :, None])


@rule("GlobalAveragePool", "GlobalMaxPool", takes="first")
def _global_pool(call: Call, x: Any) -> Any:
    axes = tuple(call.axis(axis, x.ndim) for axis in range(2, x.ndim))
    return (x.max if call.operation == "GlobalMaxPool" else x.mean)(axes, keepdims=True)


@rule("LRN", takes="raw")
def _response_norm(call: Call, x: Any) -> Maps:
    maps, size = _maps(call, x), call.get("size")
    margins = [(0, 0)] * 3 + [((size - 1) // 2, size // 2)]
    energy = lax.reduce_window(maps * maps, 0.0, lax.add, (1, 1, 1, size), (1, 1, 1, 1), margins)
    return Maps(
        maps * (call.get("bias", 1.0) + call.get("alpha", 1e-4) / size * energy) ** -call.get("beta", 0.75)
    )


@rule("Resize", takes="first")
def _resize(call: Call, x: Any, region: Any = None, scales: Any = None, sizes: Any = None) -> Any:
    """Each axis is resized by a product with a constant matrix, which gradients and bounds pass through."""
    mode, policy = call.get("mode", "nearest"), call.get("keep_aspect_ratio_policy", "stretch")
    if call.opset < 11 or mode == "cubic" or call.get("antialias") or policy != "stretch":
        raise call.lacks(f"mode {mode}, {policy}, antialias {call.get('antialias', 0)} in opset {call.opset}")
    if mode == "linear" and x.dtype.kind != "f":
        raise call.lacks("integers")
    scales, sizes = call.known(scales), call.known(sizes)
    for at, axis in enumerate(call.get("axes", range(x.ndim))):
        axis = call.axis(axis, x.ndim)
        old = np.float32(x.shape[axis])
        scale = np.float32(sizes[at]) / old if sizes else np.float32(scales[at])
        if scale != 1:
            source = _source_places(call, old, sizes[at] if sizes else int(old * scale), scale)
            weights = np.maximum(1 - np.abs(source.clip(0, old - 1) - np.arange(old)[:, None]), 0)
            x = jnp.moveaxis(jnp.tensordot(x, weights.astype(np.float32), (axis, 0)), -1, axis)
    return x


def _source_places(call: Call, old: np.float32, new: int, scale: np.float32) -> np.ndarray:
    """Where each new pixel lies among the old: in float32, as in onnxruntime, since rounding picks rows."""
    places = np.arange(new, dtype=np.float32)
    centres = (places + 0.5) / scale
    mappings = {
        "half_pixel": centres - 0.5,
        "pytorch_half_pixel": centres - 0.5 if new > 1 else places,
        "align_corners": places * (old - 1) / max(new - 1, 1),
        "asymmetric": places / scale,
        "tf_half_pixel_for_nn": centres,
    }
    if (mapping := call.get("coordinate_transformation_mode", "half_pixel")) not in mappings:
        raise call.lacks(mapping)
    source = mappings[mapping].astype(float)
    rounded = {
        "floor": np.floor(source),
        "ceil": np.ceil(source),
        "round_prefer_ceil": np.floor(source + 0.5),
        "round_prefer_floor": np.ceil(source - 0.5),
    }
    return source if call.get("mode") == "linear" else rounded[call.get("nearest_mode", "round_prefer_floor")]
