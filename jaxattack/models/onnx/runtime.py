"""An ONNX file as a `BlackBox`, run by onnxruntime."""

import numpy as np
import onnx
import onnxruntime

from jaxattack.core.batching import map_batches
from jaxattack.core.model import BlackBox
from jaxattack.models.onnx.conventions import Conventions
from jaxattack.models.onnx.reading import OnnxGraph
from jaxsweep.errors import InputError

LOCAL_PROVIDERS = ("CUDAExecutionProvider", "CPUExecutionProvider")


def as_black_box(file: onnx.ModelProto, graph: OnnxGraph, conventions: Conventions, name: str) -> BlackBox:
    """Run the file on a local device: never through a provider that sends images elsewhere."""
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4  # its errors are raised as well
    # JAX needs the cores between calls.
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    local = [provider for provider in LOCAL_PROVIDERS if provider in onnxruntime.get_available_providers()]
    try:
        session = onnxruntime.InferenceSession(file.SerializeToString(), options, providers=local)
    except Exception as error:  # its exceptions share no other base
        raise InputError(f"{name}: onnxruntime can't load it: {str(error).splitlines()[0]}") from None

    def run(batch: np.ndarray) -> np.ndarray:
        return session.run([graph.output], {graph.input: batch})[0].reshape(len(batch), -1)

    def predict(images: np.ndarray) -> np.ndarray:
        inputs = conventions.arrange(conventions.normalise(images))
        inputs = (np.rint(inputs) if graph.input_dtype.kind in "iu" else inputs).astype(graph.input_dtype)
        return map_batches(run, inputs, conventions.batch or len(inputs), pad=True)

    return BlackBox(predict, conventions.shape, name=name, whole_levels=graph.input_dtype.kind in "iu")
