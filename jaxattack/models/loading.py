"""`load_model`: a model from its name, its folder, an ONNX file or the user's own Python."""

import importlib
import inspect
import os
import re
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from jaxattack.core.inputs import CHANNELS
from jaxattack.models import catalogue
from jaxattack.models.hub import INSTALL, describe, is_timm, load_timm
from jaxsweep.errors import InputError, suggest

if TYPE_CHECKING:
    from jaxattack.core.model import BlackBox, Model

Kind = Literal["card", "onnx", "python", "timm"]
PYTHON_SOURCE = re.compile(r"(?P<module>.+\.py|[^\W\d][\w.]*):(?P<name>[^\W\d]\w*)")
TIMM_SOURCE = re.compile(r"timm/\w[\w.-]*")
PICKLES = (".pt", ".pth", ".pkl", ".pickle", ".ckpt", ".joblib")


def load_model(source: Any, **options: Any) -> "Model | BlackBox":
    """Open a classifier. No pickle is ever loaded.

    Args:
        source: a bundled name, a folder from `train`, an `.onnx` file, a `torch.nn.Module`, "timm/NAME" or
            "module:name". That name is a `Model`, a `BlackBox` or a PyTorch module, a function without
            arguments that returns one, or a function from NumPy images to scores.
        **options: what an ONNX file or a PyTorch module does not say of itself: `layout` ("nchw" or
            "nhwc"), `input_range` (1 or 255), `mean` and `deviation` (of pixels in [0, 1]), and `black_box`
            (whether to run it in its own framework). For a file, `output` names the scores; a module needs
            `input_shape` (H, W, C).

    Returns:
        A `Model`, or a `BlackBox` if only scores can be had. Either takes (N, H, W, C) pixels in [0, 1].

    >>> import jaxattack as ja
    >>> ja.load_model("mnist-mlp").input_shape
    (28, 28, 1)
    """
    if is_torch_module(source):
        return from_torch(source, **options)
    if not isinstance(source, str | os.PathLike):
        raise InputError(
            f"a model is loaded from a name, a path or a torch.nn.Module, not a {type(source).__name__}"
        )
    source = os.fspath(source)
    kind = kind_of(source)
    if kind == "onnx":
        from jaxattack.models.onnx import load_onnx

        return load_onnx(Path(source).expanduser(), **options)
    if kind == "python":
        return from_object(find_object(source), source, **options)
    _refuse_options(source, options)
    if kind == "timm":
        return load_timm(source)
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
    if TIMM_SOURCE.fullmatch(source):
        return "timm"
    if PYTHON_SOURCE.fullmatch(source):
        return "python"
    if path.suffix or len(path.parts) > 1:
        raise InputError(f"{source}: no such file or folder")
    raise InputError(f"unknown model {source!r}; {suggest(source, catalogue.model_names())}")


def is_torch_module(thing: object) -> bool:
    return "torch" in sys.modules and isinstance(thing, sys.modules["torch"].nn.Module)


def from_torch(
    module: Any, name: str | None = None, input_shape: Any = None, **options: Any
) -> "Model | BlackBox":
    """A network from timm knows its own size and normalisation, which the options may override."""
    from jaxattack.models import pytorch

    if "output" in options:
        raise InputError("output (--onnx-output) is only for ONNX files: make the module return its scores")
    known = describe(module) if is_timm(module) else None
    if known:
        options = {"mean": known.mean, "deviation": known.deviation} | options
    shape = tuple(np.ravel(known.input_shape if known and input_shape is None else input_shape).tolist())
    if len(shape) != 3 or not all(isinstance(side, int) and side > 0 for side in shape):
        raise InputError(
            f"a PyTorch module needs input_shape=(H, W, C), such as (224, 224, 3), not {input_shape}"
        )
    if shape[0] in CHANNELS and shape[2] not in CHANNELS:
        raise InputError(
            f"input_shape is (H, W, C), whatever the module's layout: pass {(*shape[1:], shape[0])}"
        )
    model = pytorch.load_module(module, shape, name=name, **options)
    return known.onto(model) if known and known.input_shape == shape else model


def from_object(found: Any, source: str, **options: Any) -> "Model | BlackBox":
    """A model from what `find_object` gave."""
    if is_torch_module(found):
        return from_torch(found, source, **options)
    _refuse_options(source, options)
    return found


def _refuse_options(source: str, options: dict[str, Any]) -> None:
    if options:
        raise InputError(
            f"{', '.join(options)}: only for ONNX files and PyTorch modules, and {source} is neither"
        )


def find_object(source: str) -> Any:
    """The `Model`, `BlackBox` or PyTorch module that "module:name" stands for."""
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
        lacks_extra = getattr(error, "name", None) in ("torch", "timm")
        raise InputError(
            f"{module} {INSTALL}" if lacks_extra else f"can't import {module}: {error}"
        ) from error
    if name not in names:
        public = [known for known in names if not known.startswith("_")]
        raise InputError(f"{module} has no {name!r}; {suggest(name, public)}")
    found = names[name]
    if callable(found) and not (isinstance(found, Model | BlackBox) or is_torch_module(found)):
        try:
            inspect.signature(found).bind()
        except TypeError:  # it needs an argument, so it is the classifier itself
            return BlackBox(found, name=source)
        found = found()
    if isinstance(found, Model | BlackBox) or is_torch_module(found):
        return found
    if inspect.isroutine(found):
        return BlackBox(found, name=source)
    raise InputError(
        f"{source} must give a jaxattack.Model or BlackBox or a torch.nn.Module, not {type(found).__name__}"
    )
