"""An ONNX file as a function between flat arrays, with none of a classifier's conventions."""

import dataclasses
import math
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxattack.models.onnx.conventions import TO_CHANNELS_LAST
from jaxattack.models.onnx.program import interpret, split_weights
from jaxattack.models.onnx.reading import OnnxGraph, read_graph
from jaxattack.models.onnx.tensors import Maps
from jaxsweep.errors import InputError

LAYERS = ("Add", "Sub", "MatMul", "Gemm", "Conv")  # whose constants are weights, however few


@dataclasses.dataclass(frozen=True)
class _Flat:
    """Files that differ only in their weights are equal, and share compiled code."""

    graph: OnnxGraph = dataclasses.field(compare=False, repr=False)
    shape: tuple[int, ...]
    structure: str

    def __call__(self, weights: dict[str, Array], entries: Array) -> Array:
        given: Any = jnp.reshape(entries, self.shape)
        if given.ndim == 4 and any(node.operation == "Conv" for node in self.graph.nodes):
            given = Maps(given.transpose(TO_CHANNELS_LAST))
        return jnp.ravel(interpret(self.graph, weights, given))


def load_flat(path: Path, inputs: int) -> jax.tree_util.Partial:
    """The file's function from `inputs` entries to those of its output, both in row-major order.

    An open batch size is 1. One other axis may be open, and takes what is left of `inputs`.
    """
    graph, weights = split_weights(read_graph(path))
    if graph.input_dtype not in (np.float32, np.float64):
        raise InputError(f"{path} takes {graph.input_dtype}; proofs hold only for float32 and float64")
    declared = graph.input_shape or (None,)
    shape = [size or 1 for size in declared]
    if open_axes := [axis for axis, size in enumerate(declared) if not size and (axis or not declared[1:])]:
        shape[open_axes[-1]] = max(inputs // math.prod(shape), 1)
    if len(open_axes) > 1:
        raise InputError(f"{path} leaves the sizes of several axes open: export it with a fixed input shape")
    if math.prod(shape) != inputs:
        came = " × ".join(map(str, shape))
        raise InputError(f"{path} takes {came} inputs, but the property declares {inputs}")
    fixed = {name for node in graph.nodes if node.operation not in LAYERS for name in node.inputs}
    for name, array in list(graph.constants.items()):
        if array.dtype == np.float32 and array.size > 1 and name not in fixed:
            weights[name] = graph.constants.pop(name)
    constants = [(name, array.shape, array.dtype, array.tobytes()) for name, array in graph.constants.items()]
    structure = repr((dataclasses.replace(graph, name="", constants={}), constants))
    if not all(np.isfinite(array).all() for array in weights.values()):
        raise InputError(f"{path} has weights that are NaN or infinite")
    return jax.tree_util.Partial(_Flat(graph, tuple(shape), structure), jax.device_put(weights))
