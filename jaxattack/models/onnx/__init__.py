"""ONNX files as plain JAX functions, so that gradients and bounds work on them."""

import importlib.util
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from jaxattack.models.onnx.conventions import read_conventions
from jaxattack.models.onnx.reading import Unsupported, read_graph, read_model
from jaxsweep.errors import InputError

if TYPE_CHECKING:
    from jaxattack.core.model import BlackBox, Model


def load_onnx(
    path: Path,
    *,
    layout: str | None = None,
    input_range: float | None = None,
    mean: float | Sequence[float] | None = None,
    deviation: float | Sequence[float] | None = None,
    output: str | None = None,
    black_box: bool | None = None,
    content: bytes | None = None,
) -> "Model | BlackBox":
    """A model that takes (N, H, W, C) pixels in [0, 1], whatever the file's own conventions are.

    layout: "nchw" or "nhwc", where the file does not show it.
    input_range: 1 or 255, the file's value for white. It is read from the graph's own normalisation, else 1.
    mean, deviation: a normalisation of pixels in [0, 1] that the file expects to have been done.
    output: the name of the scores, where there are several outputs.
    black_box: True runs the file in onnxruntime and False never does. By default that happens only if
        the importer lacks an operation or a form of one, which the `BlackBox` then names.
    content: the file's bytes, if it is not on disk.
    """
    file = read_model(path, content)
    graph = read_graph(path, output, file)
    conventions = read_conventions(graph, layout, input_range, mean, deviation)
    name = path.name
    if not black_box:
        from jaxattack.models.onnx.program import as_model

        try:
            return as_model(graph, conventions, name)
        except Unsupported as error:
            if black_box is False:
                raise
            if not importlib.util.find_spec("onnxruntime"):
                raise Unsupported(
                    f"{error}; with onnxruntime installed, black-box attacks would run"
                ) from None
            name = f"{name} (run by onnxruntime, since {str(error).removeprefix(f'{name}: ')})"
    elif not importlib.util.find_spec("onnxruntime"):
        raise InputError("black_box=True needs onnxruntime: pip install onnxruntime")
    from jaxattack.models.onnx.runtime import as_black_box

    return as_black_box(file, graph, conventions, name)
