"""An ONNX file as plain nodes and NumPy constants."""

import dataclasses
import math
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx.inliner
from google.protobuf.message import DecodeError
from onnx import external_data_helper, helper, numpy_helper

from jaxsweep.errors import InputError, suggest

STANDARD_DOMAINS = ("", "ai.onnx")


class Unsupported(InputError):
    """The file is sound, but uses something that the importer lacks."""


@dataclasses.dataclass(frozen=True)
class OnnxNode:
    operation: str
    inputs: tuple[str, ...]  # "" stands for an optional input that is left out
    outputs: tuple[str, ...]
    attributes: dict[str, Any]


@dataclasses.dataclass(frozen=True)
class OnnxGraph:
    """Only the nodes that the scores depend on, in order."""

    name: str
    nodes: list[OnnxNode]
    constants: dict[str, np.ndarray]
    input: str
    input_shape: tuple[int | None, ...] | None  # None where any size will do
    input_dtype: np.dtype
    output: str
    opset: int


def read_model(path: Path, content: bytes | None = None) -> onnx.ModelProto:
    """The file with its external weights read in, its functions inlined, and no closing ZipMap."""
    try:
        model = onnx.load_from_string(content or path.read_bytes())
    except DecodeError:
        model = onnx.ModelProto()
    if not model.graph.node or not model.graph.output:
        raise InputError(f"{path} is damaged, or not an ONNX file")
    if model.functions:
        model = onnx.inliner.inline_local_functions(model)
    attached = [attribute.t for node in model.graph.node for attribute in node.attribute]
    for tensor in filter(external_data_helper.uses_external_data, [*model.graph.initializer, *attached]):
        _read_external(path, tensor)
    outputs = {given.name: given for given in model.graph.output}
    for node in model.graph.node:
        if node.op_type == "ZipMap" and node.output[0] in outputs:  # scikit-learn's dict of scores by class
            node.CopyFrom(helper.make_node("Identity", node.input, node.output))
            if not any(entry.domain in STANDARD_DOMAINS for entry in model.opset_import):
                model.opset_import.append(helper.make_opsetid("", 13))
            outputs[node.output[0]].type.CopyFrom(helper.make_tensor_type_proto(onnx.TensorProto.FLOAT, None))
    return model


def _read_external(path: Path, tensor: onnx.TensorProto) -> None:
    """The file may name only what is in its folder. That may be a link, as in the Hub's cache."""
    try:
        place = external_data_helper.ExternalDataInfo(tensor)
        file = path.parent / place.location
        if Path(place.location).is_absolute() or ".." in Path(place.location).parts:
            raise ValueError(f"{place.location} is outside its folder")
        if not file.is_file():  # a link to the model alone leaves its weights beside the original
            file = path.resolve().parent / place.location
        if not file.is_file():
            raise ValueError(f"{place.location} is missing")
        size = min(place.length or math.inf, file.stat().st_size)
        tensor.raw_data = np.fromfile(file, np.uint8, int(size), offset=place.offset or 0).tobytes()
    except ValueError as error:
        raise InputError(f"{path}: can't read the weights: {error}") from None
    tensor.data_location = onnx.TensorProto.DEFAULT
    del tensor.external_data[:]


def read_graph(path: Path, output: str | None = None, model: onnx.ModelProto | None = None) -> OnnxGraph:
    """The graph of the file at `path`, or of its `model` if that has been read."""
    model = model or read_model(path)
    try:
        constants = {tensor.name: numpy_helper.to_array(tensor) for tensor in model.graph.initializer}
        nodes = [_node(node) for node in model.graph.node]
    except (onnx.checker.ValidationError, ValueError, TypeError) as error:
        raise InputError(f"{path}: can't read the weights: {str(error).splitlines()[0]}") from None

    scores = _scores_name(path, model.graph, output)
    wanted, needed = {scores}, []
    for node in reversed(nodes):
        if wanted.intersection(node.outputs):
            wanted.update(node.inputs)
            if node.operation == "Constant" and "sparse_value" not in node.attributes:
                constants[node.outputs[0]] = np.asarray(*node.attributes.values())
            else:
                needed.append(node)
    inputs = [given for given in model.graph.input if given.name not in constants]
    inputs = [given for given in inputs if given.name in wanted] or inputs
    if len(inputs) != 1 or not inputs[0].type.tensor_type.elem_type:
        names = ", ".join(given.name for given in inputs) or "none"
        raise InputError(f"{path}: a classifier takes one tensor, the images; this one's inputs are {names}")
    tensor = inputs[0].type.tensor_type
    shape = tuple(axis.dim_value if axis.dim_value > 0 else None for axis in tensor.shape.dim) or None
    opset = max(
        (entry.version for entry in model.opset_import if entry.domain in STANDARD_DOMAINS), default=1
    )
    dtype = helper.tensor_dtype_to_np_dtype(tensor.elem_type)
    nodes = [_with_type(node, constants) for node in reversed(needed)]
    return OnnxGraph(path.name, nodes, constants, inputs[0].name, shape, dtype, scores, opset)


def _with_type(node: OnnxNode, constants: dict[str, np.ndarray]) -> OnnxNode:
    """Note the type that a node takes from a constant, since constants are about to become float32."""
    position, attribute = {"QuantizeLinear": (2, "output_dtype"), "CastLike": (1, "to")}.get(
        node.operation, (0, "")
    )
    if not attribute or (example := constants.get("".join(node.inputs[position:]))) is None:
        return node
    kind = helper.np_dtype_to_tensor_dtype(example.dtype)
    return dataclasses.replace(node, attributes=node.attributes | {attribute: kind})


def _node(node: onnx.NodeProto) -> OnnxNode:
    def plain(value: Any) -> Any:
        if isinstance(value, onnx.TensorProto):
            return numpy_helper.to_array(value)
        return value.decode(errors="replace") if isinstance(value, bytes) else value

    operation = node.op_type if node.domain in STANDARD_DOMAINS else f"{node.domain}.{node.op_type}"
    attributes = {
        attribute.name: plain(helper.get_attribute_value(attribute)) for attribute in node.attribute
    }
    return OnnxNode(operation, tuple(node.input), tuple(node.output), attributes)


def _scores_name(path: Path, graph: onnx.GraphProto, output: str | None) -> str:
    names = [given.name for given in graph.output]
    if output is not None:
        if output not in names:
            raise InputError(f"{path} has no output {output!r}; {suggest(output, names)}")
        return output
    kinds = onnx.TensorProto
    floats = (kinds.FLOAT, kinds.FLOAT16, kinds.BFLOAT16, kinds.DOUBLE)
    scores = [given.name for given in graph.output if given.type.tensor_type.elem_type in floats]
    if len(scores) != 1 and len(names) > 1:
        raise InputError(
            f"{path} has the outputs {', '.join(names)}: name the scores with --onnx-output (output=)"
        )
    if graph.output[0].type.tensor_type.elem_type == kinds.INT64 and len(names) == 1:
        raise InputError(f"{path} returns only a class: export it with its scores")
    return (scores or names)[0]
