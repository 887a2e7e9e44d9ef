"""timm's networks from the Hugging Face Hub, with their own size, crop, normalisation and class names.

Each is converted once. After that it opens from the cache, without torch or the network.
"""

import dataclasses
import importlib.util
import math
from typing import TYPE_CHECKING, Any, Literal

import pydantic

from jaxattack.core.cache import cache_folder
from jaxattack.core.inputs import DataHints
from jaxattack.models.catalogue import download
from jaxsweep.errors import InputError, suggest
from jaxsweep.files import write_json

if TYPE_CHECKING:
    from jaxattack.core.model import BlackBox, Model

INSTALL = 'needs PyTorch and timm, the extra `torch`: in the project\'s folder, pip install ".[torch]"'


class Description(pydantic.BaseModel, frozen=True, extra="forbid"):
    """What timm knows of a network beyond its layers."""

    format: Literal[1] = 1
    input_shape: tuple[int, int, int]
    mean: tuple[float, ...]
    deviation: tuple[float, ...]
    class_names: tuple[str, ...] | None
    data_hints: DataHints

    def onto(self, model: "Model | BlackBox") -> "Model | BlackBox":
        return dataclasses.replace(model, class_names=self.class_names, data_hints=self.data_hints)


def load_timm(source: str) -> "Model | BlackBox":
    """The network called `timm/NAME`."""
    from jaxattack.models.onnx import load_onnx

    folder = cache_folder() / "models" / source
    file, about = folder / "model.onnx", folder / "description.json"
    try:
        known = Description.model_validate_json(about.read_bytes())
        options: dict[str, Any] = {"layout": "nchw", "mean": known.mean, "deviation": known.deviation}
        return known.onto(dataclasses.replace(load_onnx(file, black_box=False, **options), name=source))
    except (OSError, ValueError, InputError):  # not there yet, or damaged
        module = _create(source)
    from jaxattack.models.pytorch import load_module

    known = describe(module)
    model = load_module(
        module, known.input_shape, name=source, file=file, mean=known.mean, deviation=known.deviation
    )
    write_json(about, known.model_dump())
    return known.onto(model)


def is_timm(module: Any) -> bool:
    return "input_size" in (getattr(module, "pretrained_cfg", None) or ())


def describe(module: Any) -> Description:
    """From the `pretrained_cfg` of a timm network, as its own evaluation reads it."""
    from timm.data import ImageNetInfo, infer_imagenet_subset

    config = module.pretrained_cfg
    channels, height, width = config["input_size"]
    scaled = tuple(math.floor(side / (config.get("crop_pct") or 0.875)) for side in (height, width))
    keeps_aspect = height == width and config.get("crop_mode") != "squash"
    names, aliases = config.get("label_names"), None
    if module.num_classes != config.get("num_classes"):  # a new head
        names = None
    elif not names and (subset := infer_imagenet_subset(module)):
        info = ImageNetInfo(subset)
        long = [info.label_name_to_description(label, detailed=False) for label in info.label_names()]
        names, aliases = [text.split(",")[0] for text in long], tuple(zip(info.label_names(), long))
    hints = DataHints(scaled[0] if keeps_aspect else scaled, config.get("interpolation", "bicubic"), aliases)
    mean, deviation, shape = config["mean"], config["std"], (height, width, channels)
    return Description(input_shape=shape, mean=mean, deviation=deviation, class_names=names, data_hints=hints)


def _create(source: str) -> Any:
    if not all(map(importlib.util.find_spec, ("torch", "timm"))):
        raise InputError(f"{source} {INSTALL}")
    import timm

    name = source.removeprefix("timm/")
    try:
        repository = timm.models.get_pretrained_cfg(name, allow_unregistered=False).hf_hub_id
    except RuntimeError:
        raise InputError(f"timm has no network {name!r}; {suggest(name, timm.list_pretrained())}") from None
    if not repository:
        raise InputError(f"timm has no weights for {name} on the Hub")
    # Left to itself, timm would fall back on a pickle.
    weights = {"file": str(download(repository, "model.safetensors")), "custom_load": False}
    module = timm.create_model(name, pretrained=True, pretrained_cfg_overlay=weights)
    if not module.num_classes:
        raise InputError(
            f"{source} gives features, not classes: choose weights that were tuned, such as *_in1k"
        )
    return module
