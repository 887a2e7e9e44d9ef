"""An ONNX file as a `BlackBox`, run by onnxruntime."""

from pathlib import Path

import numpy as np

from jaxattack.core.model import BlackBox
from jaxattack.models.onnx.conventions import Conventions
from jaxattack.models.onnx.reading import Graph
from jaxsweep.errors import InputError


def as_black_box(path: Path, graph: Graph, conventions: Conventions, name: str) -> BlackBox:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4  # its errors are raised as well
    options.add_session_config_entry(
        "session.intra_op.allow_spinning", "0"
    )  # JAX needs the cores between calls
    local = [
        provider
        for provider in ("CUDAExecutionProvider", "CPUExecutionProvider")
        if provider in onnxruntime.get_available_providers()
    ]
    try:
        session = onnxruntime.InferenceSession(path, options, providers=local)
    except Exception as error:  # its exceptions share no other base
        raise InputError(f"{name}: onnxruntime can't load it: {str(error).splitlines()[0]}") from None

    def predict(images: np.ndarray) -> np.ndarray:
        inputs = conventions.arrange(conventions.normalise(images))
        inputs = (np.rint(inputs) if graph.input_dtype.kind in "iu" else inputs).astype(graph.input_dtype)
        size = conventions.batch or len(inputs)
        batches = (
            np.resize(inputs[at : at + size], (size, *inputs.shape[1:])) for at in range(0, len(inputs), size)
        )
        answers = [
            session.run([graph.output], {graph.input: batch})[0].reshape(size, -1) for batch in batches
        ]
        return np.concatenate(answers)[: len(inputs)]

    return BlackBox(predict, conventions.shape, name=name)
