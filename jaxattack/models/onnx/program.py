"""An ONNX graph as a `Model`: constants are folded once, and the rest is interpreted while JAX traces."""

import collections
import dataclasses
import hashlib
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxattack.core.model import Model
from jaxattack.models.onnx import arithmetic, classical, quantization, shaping, spatial  # noqa: F401
from jaxattack.models.onnx.conventions import Conventions
from jaxattack.models.onnx.reading import OnnxGraph, OnnxNode, Unsupported
from jaxattack.models.onnx.tensors import RULES, Call, Maps, channels_last, logical
from jaxsweep.errors import InputError

LARGEST_STATIC = 8  # floats in a constant that is compiled in, since it may be a limit or a scale of sizes


class NodeFailed(Unsupported):
    """A rule failed on its inputs: either the file is wrong, or it uses a form that the rule doesn't know."""


@dataclasses.dataclass(frozen=True)
class Program:
    """A model's `apply`. Files that differ only in their weights are equal, and share compiled code."""

    graph: OnnxGraph = dataclasses.field(compare=False, repr=False)  # without the weights
    conventions: Conventions
    digest: str

    def __call__(self, weights: dict[str, Array], images: Array) -> Array:
        images, batch = self.conventions.normalise(jnp.asarray(images)), self.conventions.batch
        count = len(images)
        if batch in (None, count):
            return self._scores(weights, images)
        groups = jnp.pad(images, [(0, -count % batch), *[(0, 0)] * 3]) if count % batch else images
        scores = jax.vmap(self._scores, (None, 0))(weights, groups.reshape(-1, batch, *images.shape[1:]))
        return scores.reshape(len(groups), -1)[:count]

    def _scores(self, weights: dict[str, Array], images: Array) -> Array:
        graph, conventions = self.graph, self.conventions
        as_maps = len(conventions.declared) == 3 and not conventions.flat and conventions.layout == "nchw"
        scores = interpret(graph, weights, Maps(images) if as_maps else conventions.arrange(images))
        return jnp.reshape(scores, (len(images), -1))


def interpret(graph: OnnxGraph, weights: dict[str, Any], inputs: Any) -> Any:
    """The graph's output, given its weights and its input in ONNX's order or as `Maps`."""
    values = {**graph.constants, **weights, graph.input: inputs}
    for node in graph.nodes:
        values.update(_run(graph, node, values))
    if graph.output not in values:
        raise Unsupported(f"{graph.name}: the ONNX importer lacks that output of {node.operation}")
    return logical(values[graph.output])


def split_weights(graph: OnnxGraph) -> tuple[OnnxGraph, dict[str, np.ndarray]]:
    """The simplified graph with only the constants that are compiled in, and the others."""
    if missing := sorted({node.operation for node in graph.nodes} - RULES.keys()):
        raise Unsupported(f"{graph.name}: the ONNX importer lacks {', '.join(missing)}")
    graph = _lay_out_weights(_fold_batch_norms(_fold_constants(graph)))
    used = {name for node in graph.nodes for name in node.inputs} | {graph.output}
    static = {name: array for name, array in graph.constants.items() if name in used}
    weights = {
        name: static.pop(name)
        for name, array in list(static.items())
        if array.dtype in (np.float32, np.int8, np.uint8) and array.size > LARGEST_STATIC
    }
    return dataclasses.replace(graph, constants=static), weights


def as_model(graph: OnnxGraph, conventions: Conventions, name: str) -> Model:
    """Raises `Unsupported` if the importer lacks an operation, or a form of one."""
    graph, weights = split_weights(graph)
    constants = [(name, array.shape, array.dtype, array.tobytes()) for name, array in graph.constants.items()]
    digest = hashlib.sha256(repr((dataclasses.replace(graph, name="", constants={}), constants)).encode())
    program = Program(graph, conventions, digest.hexdigest())
    _try_out(program, weights)
    whole = graph.input_dtype.kind in "iu"
    return Model(program, jax.device_put(weights), conventions.shape, name=name, whole_levels=whole)


def _try_out(program: Program, weights: dict[str, np.ndarray]) -> None:
    """Trace the program, so that what is lacking shows while onnxruntime can still take over."""
    for shape in program.conventions.likely_shapes():
        example = jax.ShapeDtypeStruct((program.conventions.batch or 1, *shape), jnp.float32)
        try:
            jax.eval_shape(program, weights, example)
            return
        except InputError as error:
            # Where the size is only a guess, it may be what an operation fails on.
            if type(error) is Unsupported or program.conventions.shape or program.conventions.size:
                raise


def _run(graph: OnnxGraph, node: OnnxNode, values: dict[str, Any]) -> dict[str, Any]:
    """The node's outputs."""
    function, takes = RULES[node.operation]
    try:
        if "axis" in node.attributes and "broadcast" in node.attributes:
            raise Unsupported(f"{node.operation} with the broadcasting of opsets before 7")
        inputs = [values[name] if name else None for name in node.inputs]
        given = [value for value in inputs if value is not None]
        deciding = given if takes == "all" else given[:1]
        last = takes != "logical" and any(isinstance(value, Maps) for value in deciding)
        last = last and all(value.ndim <= 4 for value in deciding)
        if takes != "raw":
            moved = len(deciding) if last else 0
            inputs = [*map(channels_last, inputs[:moved]), *map(logical, inputs[moved:])]
        constant = all(isinstance(value, np.ndarray) for value in given)
        call = Call(node.operation, node.attributes, graph.opset, len(node.outputs), constant, last)
        results = function(call, *inputs)
    except Unsupported as error:
        raise Unsupported(f"{graph.name}: the ONNX importer lacks {error}") from None
    except KeyError as error:  # such as the indices of MaxPool
        raise Unsupported(
            f"{graph.name}: the ONNX importer lacks {error}, which {node.operation} needs"
        ) from None
    except (TypeError, ValueError, IndexError, ArithmeticError) as error:
        cause = str(error).splitlines()[0]
        raise NodeFailed(
            f"{graph.name}: {node.operation} fails on its way to {node.outputs[0]!r}: {cause}"
        ) from error

    results = results if isinstance(results, list) else [results]
    results = [np.asarray(result) if np.isscalar(result) else result for result in results]
    results = list(map(Maps, results)) if last and takes != "raw" else results
    return {name: result for name, result in zip(node.outputs, results) if result is not None}


def _as_float32(array: Any) -> np.ndarray:
    array = np.asarray(logical(array))
    return array if array.dtype.kind in "biuO" else array.astype(np.float32, copy=False)


def _fold_constants(graph: OnnxGraph) -> OnnxGraph:
    constants, nodes = {name: _as_float32(array) for name, array in graph.constants.items()}, []
    for node in graph.nodes:
        if all(name in constants for name in node.inputs if name):
            constants |= {name: _as_float32(array) for name, array in _run(graph, node, constants).items()}
        else:
            nodes.append(node)
    return dataclasses.replace(graph, nodes=nodes, constants=constants)


def _fold_batch_norms(graph: OnnxGraph) -> OnnxGraph:
    """Merge each batch normalisation into the convolution before it, if nothing else reads that one."""
    constants = dict(graph.constants)
    nodes: dict[str, OnnxNode] = {}
    readers = collections.Counter([graph.output, *(name for node in graph.nodes for name in node.inputs)])
    for node in graph.nodes:
        before = nodes.get(node.inputs[0]) if node.operation == "BatchNormalization" else None
        if (
            before
            and before.operation == "Conv"
            and readers[node.inputs[0]] == len(node.outputs) == 1
            and {*before.inputs[1:], *node.inputs[1:]} <= constants.keys()
        ):
            kernel, *bias = (constants[name] for name in before.inputs[1:])
            scale, shift, mean, variance = (constants[name] for name in node.inputs[1:])
            factor = scale / np.sqrt(variance + np.float32(node.attributes.get("epsilon", 1e-5)))
            names = f"{node.outputs[0]} kernel", f"{node.outputs[0]} bias"
            constants |= zip(names, ((kernel.T * factor).T, (sum(bias) - mean) * factor + shift))
            del nodes[node.inputs[0]]
            node = dataclasses.replace(before, inputs=(before.inputs[0], *names), outputs=node.outputs)
        nodes[node.outputs[0]] = node
    return dataclasses.replace(graph, nodes=list(nodes.values()), constants=constants)


def _lay_out_weights(graph: OnnxGraph) -> OnnxGraph:
    """Transpose kernels once, instead of in every call."""
    constants, nodes = dict(graph.constants), []
    for node in graph.nodes:
        kernel = constants.get(node.inputs[1]) if node.operation in ("Conv", "ConvInteger", "Gemm") else None
        if kernel is not None and (kernel.ndim == 4 or node.attributes.get("transB")):
            name = f"{node.inputs[1]} transposed"
            constants[name] = np.ascontiguousarray(kernel.transpose(*range(2, kernel.ndim), 1, 0))
            attributes = node.attributes | {"kernel_is_hwio": True, "transB": 0}
            node = OnnxNode(
                node.operation, (node.inputs[0], name, *node.inputs[2:]), node.outputs, attributes
            )
        nodes.append(node)
    return dataclasses.replace(graph, nodes=nodes, constants=constants)
