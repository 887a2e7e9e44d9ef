"""`load_model`: a model from its name, its folder, an ONNX file or the user's own Python."""

import importlib
import inspect
import os
import re
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from jaxattack.models import catalogue
from jaxsweep.errors import InputError, suggest
from jaxsweep.files import StrPath

if TYPE_CHECKING:
    from jaxattack.core.model import BlackBox, Model

Kind = Literal["card", "onnx", "python"]
PYTHON_SOURCE = re.compile(r"(?P<module>.+\.py|[^\W\d][\w.]*):(?P<name>[^\W\d]\w*)")
PICKLES = (".pt", ".pth", ".pkl", ".pickle", ".ckpt", ".joblib")


def load_model(source: StrPath, **onnx_options: Any) -> "Model | BlackBox":
    """Open a classifier. No pickle is ever loaded.

    Args:
        source: a bundled name, a folder from `train`, an `.onnx` file, or "module:name". That name is a
            `Model` or `BlackBox`, a function without arguments that returns one, or a function from NumPy
            images to scores.
        **onnx_options: what an ONNX file does not say of itself: `layout` ("nchw" or "nhwc"), `input_range`
            (1 or 255), `mean` and `deviation` (of pixels in [0, 1]), `output` (the scores' name) and
            `black_box` (whether to run it in onnxruntime).

    Returns:
        A `Model`, or a `BlackBox` if only scores can be had. Either takes (N, H, W, C) pixels in [0, 1].

    >>> import jaxattack as ja
    >>> ja.load_model("mnist-mlp").input_shape
    (28, 28, 1)
    """
    source = os.fspath(source)
    kind = kind_of(source)
    if kind == "onnx":
        from jaxattack.models.onnx import load_onnx

        return load_onnx(Path(source).expanduser(), **onnx_options)
    if onnx_options:
        raise InputError(f"{', '.join(onnx_options)}: only for ONNX files, and {source} is not one")
    if kind == "python":
        return _from_python(source)
    card, weights = catalogue.find_card(source), catalogue.find_weights(source)
    from jaxattack.models.restoring import restore

    return restore(card, weights, Path(source).resolve().name)


def kind_of(source: str) -> Kind:
    """What `source` stands for. Imports no JAX, so that a wrong name is refused at once."""
    path = Path(source).expanduser()
    if source in catalogue.model_names() or (source and path.is_dir()):
        catalogue.find_card(source)
        return "card"
    if path.is_file() and path.suffix.lower() == ".onnx":
        return "onnx"
    if path.is_file():
        why = "a pickle, which could run code" if path.suffix.lower() in PICKLES else "not an .onnx file"
        raise InputError(f"{source} is {why}: pass an ONNX export, a trained folder or module:function")
    if PYTHON_SOURCE.fullmatch(source):
        return "python"
    if path.suffix or len(path.parts) > 1:
        raise InputError(f"{source}: no such file or folder")
    raise InputError(f"unknown model {source!r}; {suggest(source, catalogue.model_names())}")


def _from_python(source: str) -> "Model | BlackBox":
    from jaxattack.core.model import BlackBox, Model

    module, _, name = source.rpartition(":")
    is_file = module.endswith(".py")
    if is_file and not Path(module).is_file():
        raise InputError(f"{module}: no such file")
    # An installed command does not look in the working directory, as `python` would.
    folder = str(Path(module).resolve().parent if is_file else Path.cwd())
    if folder not in sys.path:
        sys.path.insert(0, folder)
    try:
        names = vars(importlib.import_module(Path(module).stem if is_file else module))
    except (ImportError, SyntaxError) as error:
        raise InputError(f"can't import {module}: {error}") from error
    if name not in names:
        public = [known for known in names if not known.startswith("_")]
        raise InputError(f"{module} has no {name!r}; {suggest(name, public)}")
    found = names[name]
    if callable(found) and not isinstance(found, Model | BlackBox):
        try:
            inspect.signature(found).bind()
        except TypeError:  # it needs an argument, so it is the classifier itself
            return BlackBox(found, name=source)
        found = found()
    if isinstance(found, Model | BlackBox):
        return found
    if inspect.isroutine(found):
        return BlackBox(found, name=source)
    raise InputError(f"{source} must give a jaxattack.Model or BlackBox, not {type(found).__name__}")
