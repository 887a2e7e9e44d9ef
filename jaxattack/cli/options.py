"""The options that choose a model and its data, for every subcommand."""

import dataclasses
import functools
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from jaxsweep.numbers import parse_numbers
from jaxsweep.results import ResultFolder, ResultKind

if TYPE_CHECKING:
    from jaxattack.driver.subject import Subject

DEFAULT_MODEL = "mnist-mlp"
DEFAULT_DATA = "digits"


DataOption = Annotated[
    str,
    typer.Option(
        metavar="SOURCE",
        help="digits, mnist, cifar10, an .npz or .npy file, a folder of photos, or an archive.",
    ),
]


@dataclasses.dataclass(frozen=True)
class DataOptions:
    """How to read the data: the arguments of `open_data`."""

    limit: Annotated[int | None, typer.Option(min=1, metavar="N", help="Use only N images.")] = None
    labels: Annotated[
        str | None,
        typer.Option(metavar="FILE", help="The CSV, .txt or .npy file of labels, if it is not found."),
    ] = None
    classes: Annotated[
        str | None,
        typer.Option(
            metavar="LIST",
            help="The model's output for each class: cat,dog or cat=3,dog=5, a file, sorted or from-1.",
        ),
    ] = None
    resize: Annotated[
        str | None, typer.Option(metavar="SIZE", help="Scale the shorter side to SIZE, or to HEIGHTxWIDTH.")
    ] = None
    crop: Annotated[str | None, typer.Option(metavar="SIZE", help="Then cut this out of the centre.")] = None


@dataclasses.dataclass(frozen=True)
class Inputs(DataOptions):
    """A model and its data."""

    model: Annotated[
        str,
        typer.Option(
            metavar="SOURCE",
            help="A name from `jaxattack models`, a trained folder, FILE.onnx, timm/NAME or FILE.py:NAME.",
        ),
    ] = DEFAULT_MODEL
    data: DataOption = DEFAULT_DATA
    layout: Annotated[
        Literal["nchw", "nhwc"] | None,
        typer.Option(
            case_sensitive=False, help="ONNX, PyTorch: channels first or last, if the file does not show it."
        ),
    ] = None
    input_range: Annotated[
        int | None, typer.Option(metavar="1|255", help="ONNX, PyTorch: white's value, if it does not show.")
    ] = None
    mean: Annotated[
        str | None,
        typer.Option(metavar="R,G,B", help="ONNX, PyTorch: subtract this from pixels in [0, 1] first."),
    ] = None
    deviation: Annotated[
        str | None,
        typer.Option("--deviation", "--std", metavar="R,G,B", help="ONNX, PyTorch: then divide by this."),
    ] = None
    onnx_output: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="ONNX: the output with the scores, if there are several."),
    ] = None
    channels: Annotated[
        Literal["rgb", "bgr"] | None,
        typer.Option(
            case_sensitive=False, help="The order in which the model takes colours; rgb by default."
        ),
    ] = None
    allow_chance: Annotated[
        bool,
        typer.Option(
            "--allow-chance",
            help="Go on even if clean accuracy is near chance, or far better with other options.",
        ),
    ] = False

    def open(self, model: str | None = None, batch_size: int | None = None) -> "Subject":
        """Load the model (or another) and the data, and show clean accuracy on standard error."""
        from jaxattack.driver.opening import open_subject

        onnx = {
            "layout": self.layout,
            "input_range": self.input_range,
            "mean": parse_numbers("--mean", self.mean),
            "deviation": parse_numbers("--deviation", self.deviation),
            "output": self.onnx_output,
        }
        data = {field.name: getattr(self, field.name) for field in dataclasses.fields(DataOptions)}
        given = {name: value for name, value in onnx.items() if value is not None}
        return open_subject(
            self.model if model is None else model,
            self.data,
            given,
            data,
            self.channels,
            self.allow_chance,
            batch_size,
        )

    def reserve(self, out: Path | None, force: bool, kind: ResultKind) -> ResultFolder | None:
        """The folder for results of this kind, refused now if it would be after the work."""
        if out is None:
            return None
        results = ResultFolder(out, force, [self.model, self.data, self.labels])
        results.reserve(kind)
        return results


def with_inputs(command: Callable[..., None]) -> Callable[..., None]:
    """Show Typer the fields of the command's first parameter, an `Inputs` or `DataOptions`, as options.

    A command may declare one of them itself, to change its type or default; it then gets the value too.
    """
    first, *own = inspect.signature(command).parameters.values()
    declared = {parameter.name for parameter in own}
    fields = inspect.signature(first.annotation).parameters
    added = sorted(
        (parameter for name, parameter in fields.items() if name not in declared),
        key=lambda parameter: parameter.name not in ("model", "data"),
    )

    @functools.wraps(command)
    def wrapper(**values: Any) -> None:
        command(
            first.annotation(**{name: values[name] for name in fields}),
            **{name: values[name] for name in declared},
        )

    parameters = [
        parameter.replace(kind=parameter.KEYWORD_ONLY) for parameter in (*added[:2], *own, *added[2:])
    ]
    wrapper.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    wrapper.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return wrapper
