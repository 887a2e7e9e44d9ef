"""Rules for the ONNX operations that only move or describe data."""

import math
from typing import Any

import numpy as np
from jax import lax
from onnx import helper

from jaxattack.models.onnx.conventions import TO_CHANNELS_FIRST, TO_CHANNELS_LAST
from jaxattack.models.onnx.tensors import Call, Maps, logical, rule


@rule("Identity", takes="raw")
def _identity(call: Call, x: Any) -> Any:
    return x


@rule("Dropout", takes="raw")
def _dropout(call: Call, x: Any, ratio: Any = None, training: Any = None) -> Any:
    if call.known(training):
        raise call.lacks("training mode (export the model after eval())")
    return x


@rule("Cast", "CastLike", takes="first")
def _cast(call: Call, x: Any, like: Any = None) -> Any:
    dtype = helper.tensor_dtype_to_np_dtype(call.get("to")) if call.get("to") else logical(like).dtype
    if dtype in (np.float16, np.float32, np.float64):
        return x.astype(np.float32)  # half and double precision run as float32
    if dtype.kind not in "biu":
        raise call.lacks(f"the type {dtype.name}")
    return x.astype(dtype if call.constant or dtype.itemsize < 8 else np.int32)


@rule("Shape", takes="raw")
def _shape(call: Call, x: Any) -> Any:
    return np.array(x.shape[call.get("start", 0) : call.get("end")], np.int64)


@rule("Size", takes="raw")
def _size(call: Call, x: Any) -> Any:
    return np.array(math.prod(x.shape), np.int64)


@rule("ConstantOfShape")
def _filled(call: Call, shape: Any) -> Any:
    return np.full(call.known(shape), call.get("value", np.zeros(1, np.float32)).ravel()[0])


@rule("Range")
def _range(call: Call, start: Any, limit: Any, step: Any) -> Any:
    return np.arange(call.known(start), call.known(limit), call.known(step), dtype=start.dtype)


@rule("Reshape")
def _reshape(call: Call, x: Any, shape: Any = None) -> Any:
    sizes = enumerate(call.known(shape, "shape"))
    return x.reshape([size or (0 if call.get("allowzero") else x.shape[axis]) for axis, size in sizes])


@rule("Flatten")
def _flatten(call: Call, x: Any) -> Any:
    return x.reshape(math.prod(x.shape[: call.get("axis", 1)]), -1)


@rule("Squeeze")
def _squeeze(call: Call, x: Any, axes: Any = None) -> Any:
    axes = call.known(axes, "axes")
    return x.squeeze(None if axes is None else tuple(axes))


@rule("Unsqueeze")
def _unsqueeze(call: Call, x: Any, axes: Any = None) -> Any:
    return call.xp.expand_dims(x, tuple(np.ravel(call.known(axes, "axes")).tolist()))


@rule("Transpose", takes="raw")
def _transpose(call: Call, x: Any) -> Any:
    order = tuple(call.get("perm", range(x.ndim)[::-1]))
    if isinstance(x, Maps):
        axes = [call.axis(axis, 4) for axis in order]
        return x.array if order == TO_CHANNELS_LAST else x.array.transpose(axes)
    return Maps(x) if order == TO_CHANNELS_FIRST and not call.constant else x.transpose(order)


@rule("Expand")
def _expand(call: Call, x: Any, shape: Any) -> Any:
    return call.xp.broadcast_to(x, np.broadcast_shapes(x.shape, tuple(call.known(shape))))


@rule("Tile")
def _tile(call: Call, x: Any, repeats: Any) -> Any:
    return call.xp.tile(x, call.known(repeats))


@rule("Concat", takes="all")
def _concatenate(call: Call, *inputs: Any) -> Any:
    return call.xp.concatenate(inputs, call.axis(call.get("axis"), inputs[0].ndim))


@rule("Split", takes="first")
def _split(call: Call, x: Any, sizes: Any = None) -> Any:
    axis = call.axis(call.get("axis", 0), x.ndim)
    sizes = call.known(sizes, "split") or [math.ceil(x.shape[axis] / call.outputs)] * call.outputs
    return list(call.xp.split(x, np.cumsum(sizes)[:-1].tolist(), axis))


@rule("Gather")
def _gather(call: Call, x: Any, indices: Any) -> Any:
    axis = call.get("axis", 0) % x.ndim
    if isinstance(indices, np.ndarray) and not indices.ndim:
        return x[(slice(None),) * axis + (int(indices),)]
    return call.xp.take(x, indices, axis)


@rule("Slice", takes="first")
def _slice(
    call: Call, x: Any, starts: Any = None, ends: Any = None, axes: Any = None, steps: Any = None
) -> Any:
    starts, ends = call.known(starts, "starts"), call.known(ends, "ends")
    axes, steps = call.known(axes, "axes") or range(len(starts)), call.known(steps) or [1] * len(starts)
    for axis, start, end, step in zip(axes, starts, ends, steps):
        axis = call.axis(axis, x.ndim)
        start = max(start, -x.shape[axis])  # Python would give a backward slice from there no elements
        start, end, step = slice(start, end, step).indices(x.shape[axis])
        if call.constant or step < 0:
            x = x[(slice(None),) * axis + (slice(start, end if end >= 0 else None, step),)]
        else:
            x = lax.slice_in_dim(x, start, max(start, end), step, axis)
    return x


@rule("Pad", takes="first")
def _pad(call: Call, x: Any, pads: Any = None, value: Any = None, axes: Any = None) -> Any:
    pads, axes = call.known(pads, "pads"), call.known(axes) or range(x.ndim)
    margins = [(0, 0)] * x.ndim
    for axis, before, after in zip(axes, pads, pads[len(axes) :]):
        margins[call.axis(axis, x.ndim)] = before, after
    if min(pads) < 0 and (call.constant or call.get("mode", "constant") != "constant"):
        raise call.lacks("negative margins")
    if call.get("mode", "constant") != "constant":
        return call.xp.pad(x, margins, call.get("mode"))
    filler = np.ravel(call.known(value, "value", 0)).astype(x.dtype)[0]
    if call.constant:
        return np.pad(x, margins, constant_values=filler)
    return lax.pad(x, filler, [(*margin, 0) for margin in margins])
