"""The card beside a model's weights: what the network is, how it was trained and what it scores."""

import re
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import pydantic
from pydantic import Field, NonNegativeInt, PositiveInt

from jaxsweep.errors import InputError, suggest

CARD_FILE = "card.json"
WEIGHTS_FILE = "weights.safetensors"
DEFAULT_WIDTHS = {
    "mlp": 1024,
    "vgg16": 64,
    "cnn4": 16,
    "cnn7": 64,
    "wide-resnet": 128,
    "resnext": 32,
    "densenet": 32,
}
DEFAULT_MLP_DEPTH = 3

ROBUST_SETTINGS = {"robust", "epsilon", "norm", "attack_steps"}

Share = Annotated[float, Field(ge=0, lt=1)]


def parse_architecture(text: str) -> tuple[str, int, int]:
    """Family, depth and width of `mlp-6x1024` (the paper's 6 × [1024]), `vgg16` or `vgg16-16` (narrowed)."""
    if mlp := re.fullmatch(r"mlp-([1-9]\d*)x([1-9]\d*)", text):
        return "mlp", int(mlp[1]), int(mlp[2])
    family, width = re.fullmatch(r"(?s)(.*?)(?:-([1-9]\d*))?", text).groups()  # type: ignore[union-attr]
    if family not in DEFAULT_WIDTHS:
        hint = "an MLP is mlp-DEPTHxWIDTH" if text.startswith("mlp") else suggest(family, DEFAULT_WIDTHS)
        raise InputError(f"unknown architecture {text!r}; {hint}")
    return family, DEFAULT_MLP_DEPTH, int(width or DEFAULT_WIDTHS[family])


def _first_fault(error: pydantic.ValidationError) -> str:
    fault = error.errors()[0]
    place = ".".join(map(str, fault["loc"]))
    return (f"{place}: " if place else "") + fault["msg"].removeprefix("Value error, ")


class Recipe(pydantic.BaseModel, frozen=True, extra="forbid", allow_inf_nan=False):
    """How to train: AdamW, with a linear warm-up over a tenth of the steps and then a cosine decay."""

    epochs: Annotated[float, Field(gt=0)] = 10  # may be a fraction
    batch_size: PositiveInt = 128
    learning_rate: Annotated[float, Field(gt=0)] = 1e-3
    head_rate_factor: Annotated[float, Field(gt=0)] = 1  # multiplies the rate of the last layer
    weight_decay: Annotated[float, Field(ge=0)] = 0.01
    label_smoothing: Share = 0
    dropout: Share = 0  # before the last layer
    shift: NonNegativeInt = 0  # move each image by up to this many pixels
    flip: bool = False  # mirror half of the images, left to right
    start: str | None = None  # a model whose weights are copied wherever name and shape agree
    freeze: tuple[str, ...] = ()  # beginnings of the names of weights that stay as they start
    robust: Literal["pgd", "certified"] | None = None
    epsilon: Annotated[float, Field(gt=0)] | None = None  # the radius to withstand, with pixels in [0, 1]
    norm: Literal["1", "2", "inf"] = "inf"
    attack_steps: PositiveInt = 7  # of PGD, for each batch

    @pydantic.field_validator("norm", mode="before")
    @classmethod
    def _as_text(cls, norm: Any) -> Any:
        """JSON has no infinity."""
        return f"{norm:g}" if isinstance(norm, int | float) else norm

    @pydantic.model_validator(mode="after")
    def _consistent(self) -> Self:
        if (self.robust is None) != (self.epsilon is None):
            raise ValueError("robust (pgd or certified) and epsilon go together: give both or neither")
        if self.norm == "inf" and (self.epsilon or 0) >= 0.5:
            raise ValueError(
                "epsilon is for pixels in [0, 1], such as 8/255; from 0.5 any image can turn grey"
            )
        if self.robust == "certified" and (self.dropout or self.label_smoothing):
            raise ValueError("certified training has a loss of its own, without dropout or label_smoothing")
        return self

    @classmethod
    def checked(cls, **settings: Any) -> Self:
        try:
            return cls(**settings)
        except pydantic.ValidationError as error:
            raise InputError(f"training setting {_first_fault(error)}") from None


class Card(pydantic.BaseModel, frozen=True, extra="forbid", allow_inf_nan=False):
    """The content of `card.json`."""

    format: Literal[1] = 1
    architecture: str
    input_shape: tuple[PositiveInt, PositiveInt, PositiveInt]
    mean: tuple[float, ...]  # for each channel, of pixels in [0, 1]
    deviation: tuple[Annotated[float, Field(gt=0)], ...]
    classes: PositiveInt
    class_names: tuple[str, ...] | None = None
    storage: Literal["int8", "float32"] = "float32"
    base: Literal["imagenet-vgg16"] | None = None  # supplies the weights that the file leaves out
    data: str = ""
    recipe: Recipe | None = None
    run: str = ""  # a digest of the key, data and settings of the training run
    accuracy: float | None = None  # as stored, on `test_images` images that it was not trained on
    test_images: int = 0
    robust_accuracy: float | None = None  # within the recipe's ε: certified, or left standing by attacks
    robust_test_images: int = 0  # the first so many of the test images
    notes: str = ""

    @pydantic.model_validator(mode="after")
    def _consistent(self) -> Self:
        parse_architecture(self.architecture)
        if not len(self.mean) == len(self.deviation) == self.input_shape[2]:
            raise ValueError(f"mean and deviation need one value for each of {self.input_shape[2]} channels")
        if self.class_names and len(self.class_names) != self.classes:
            raise ValueError(f"{len(self.class_names)} class names for {self.classes} classes")
        return self

    def robustness(self) -> str:
        """The robust accuracy in words, or nothing."""
        if self.robust_accuracy is None or not self.recipe:
            return ""
        verdict = "are certified" if self.recipe.robust == "certified" else "withstand the attacks"
        threat = f"L{self.recipe.norm.replace('inf', '∞')} {self.recipe.epsilon:.4g}"
        return f"{self.robust_accuracy:.2%} of {self.robust_test_images:,} test images {verdict} at {threat}."

    def identity(self) -> str:
        """The text that tells runs apart. What only robust training uses is no part of an ordinary run's."""
        unused = set() if self.recipe and self.recipe.robust else ROBUST_SETTINGS
        return self.model_dump_json(
            exclude={"robust_accuracy": True, "robust_test_images": True, "recipe": unused}
        )


def read_card(folder: Path) -> Card:
    path = folder / CARD_FILE
    if not path.is_file():
        raise InputError(f"{folder} holds no {CARD_FILE}, so it is no model that `jaxattack train` finished")
    try:
        return Card.model_validate_json(path.read_text("utf-8-sig", errors="replace"))
    except pydantic.ValidationError as error:
        raise InputError(f"{path}: {_first_fault(error)}") from None
