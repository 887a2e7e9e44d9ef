"""A model and data opened together for a command, and checked against each other before any work."""

import contextlib
import dataclasses
import functools
import sys
import types
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxattack.core.inputs import LEVELS, as_labels
from jaxattack.data import in_memory, open_data
from jaxattack.models.catalogue import find_card
from jaxattack.models.hub import is_timm
from jaxattack.models.loading import find_object, from_object, is_torch_module, kind_of, load_model
from jaxsweep.errors import InputError

if TYPE_CHECKING:
    from jaxattack.driver.subject import Subject

NEAR_CHANCE = 0.1  # of the way from chance to perfect
FEWEST_TO_JUDGE = 8  # a sound model may well miss all of fewer images


def open_subject(
    source: str,
    data_name: str,
    onnx_options: dict[str, Any],
    data_options: dict[str, Any],
    channels: str | None,
    allow_chance: bool,
    batch_size: int | None,
) -> "Subject":
    """Files are read before JAX is imported, so that a mistake in one is reported at once."""
    kind, model = kind_of(source), None
    if channels == "bgr":  # the user gives these in the order of the images
        onnx_options = {
            name: value[::-1] if isinstance(value, list | tuple) else value
            for name, value in onnx_options.items()
        }
    range_unknown, notes = False, list[str]()
    described: Any
    if kind == "card":
        described = find_card(source)
    elif kind == "onnx":
        described, range_unknown, notes = _describe_onnx(source, **onnx_options)
    elif kind == "timm":
        described = model = load_model(source, **onnx_options)
    elif is_torch_module(found := find_object(source)) and not is_timm(found):
        described = types.SimpleNamespace(input_shape=None)  # it is converted at the data's size
        range_unknown = not onnx_options.keys() & {"input_range", "mean", "deviation"}
        notes += ["The module gets pixels in [0, 1]; see --input-range, --mean"] * range_unknown
    else:
        described = model = from_object(found, source, **onnx_options)
    data = open_data(data_name, model=described, **data_options)
    if described.input_shape and data.images.shape[1:] != tuple(described.input_shape):
        raise InputError(
            f"{source} takes images of shape (H, W, C) = {tuple(described.input_shape)}, but {data_name} has "
            f"{data.images.shape[1:]}: choose other --data, or use --resize or --crop"
        )
    images = in_memory(data)
    if kind == "python" and not model:
        model = from_object(found, source, input_shape=images.shape[1:], **onnx_options)
    model = model or load_model(source, **onnx_options)
    if channels == "bgr":
        model = _blue_first(model, images.shape[3])
    order_unknown = channels is None and kind not in ("card", "timm") and images.shape[3] == 3
    notes += ["The model gets its channels as RGB; see --channels"] * order_unknown

    from jaxattack.core.model import Model
    from jaxattack.driver.readings import usual_readings
    from jaxattack.driver.scoring import scorer_for
    from jaxattack.driver.subject import Subject

    images = np.rint(images * LEVELS) / LEVELS if model.whole_levels else images
    scorer = scorer_for(model, images.shape[1:], batch_size)
    logits = scorer.clean_logits(images)
    classes = logits.shape[1]
    if data.alphabetical and len(data.class_names or ()) != classes:
        raise InputError(
            f"{data_name} has {len(data.class_names or ())} named classes and the model has "
            f"{classes} outputs: say which is which with --classes"
        )
    if data.labels.min() >= 1 and data.labels.max() == classes:
        raise InputError(
            f"the labels of {data_name} run up to {classes}, and the model's outputs up to {classes - 1}: "
            "if they count from 1, pass --classes from-1 (or sorted, for folders taken in text order)"
        )
    labels = as_labels(data.labels, len(images), classes)
    known = model.class_names or data.class_names or ()
    names = (*known[:classes], *map(str, range(len(known), classes)))
    logits, guesses = scorer.calibrate(images, labels, logits), (*data.notes, *notes)
    subject = Subject(
        scorer, images, labels, logits, names, data.files, model.name or source, data_name, guesses
    )
    if not allow_chance:
        readings = usual_readings(images.shape[3], order_unknown, range_unknown)
        free = kind == "onnx" or isinstance(model, Model)  # another black box's queries may cost money
        numbered = data.class_order in ("numeric", "labels") and data_options.get("classes") is None
        reopen = (
            functools.partial(open_data, data_name, model=described, **data_options) if numbered else None
        )
        _stop_for_better(subject, readings if free else [], reopen)
        _stop_near_chance(subject, kind == "onnx" or range_unknown)
    _report(subject)
    return subject


def _describe_onnx(source: str, output: str | None = None, **options: Any) -> tuple[Any, bool, list[str]]:
    """What the data is fitted to, whether the pixels' range is a mere guess, and each guess in words."""
    from jaxattack.models.onnx.conventions import read_conventions
    from jaxattack.models.onnx.reading import read_graph

    conventions, notes = read_conventions(read_graph(Path(source).expanduser(), output), **options), []
    if conventions.layout and "layout" not in options:
        notes.append(f"The file seems to take its axes as {conventions.layout.upper()}; see --layout")
    if not options.keys() & {"input_range", "mean", "deviation"}:
        why = "shows no preprocessing" if conventions.assumed_range else "seems to normalise its input"
        notes.append(
            f"The file {why}, so it gets pixels in [0, {conventions.scale[0]:g}]; see --input-range, --mean"
        )
    return types.SimpleNamespace(input_shape=conventions.shape), conventions.assumed_range, notes


def _blue_first(model: Any, channels: int) -> Any:
    """The model behind a reversal of the channels."""
    if channels != 3:
        raise InputError(f"--channels bgr needs images of 3 channels, and these have {channels}")
    if hasattr(model, "predict"):
        return dataclasses.replace(model, predict=lambda images: model.predict(images[..., ::-1].copy()))
    apply = model.apply
    return model.replace(apply=lambda params, images, *key: apply(params, images[..., ::-1], *key))


def _stop_for_better(subject: "Subject", readings: list[Any], reopen: Any) -> None:
    """Stop where another usual reading is far better. `reopen(classes=...)` numbers the labels anew."""
    from jaxattack.driver.readings import better_reading, could_gain

    if not could_gain(subject):
        return
    labellings = {}
    for order in ("from-1", "sorted") if reopen else ():
        with contextlib.suppress(InputError):
            labellings[f"--classes {order}"] = reopen(classes=order).labels
    if better := better_reading(subject, readings, labellings):
        raise InputError(
            f"clean accuracy is {better.before:.1%}, but {better.after:.1%} with {better.options}: "
            "pass that, or --allow-chance to go on as it is"
        )


def _stop_near_chance(subject: "Subject", is_onnx: bool) -> None:
    count, classes = subject.logits.shape
    chance = 1 / classes
    if count < FEWEST_TO_JUDGE or subject.accuracy >= chance + NEAR_CHANCE * (1 - chance):
        return
    labels, predicted = subject.labels, subject.predicted
    # If each label gets an answer of its own, the model sees the images well and only the numbering is off.
    usual = {label: np.bincount(predicted[labels == label]).argmax() for label in set(labels.tolist())}
    consistent = np.mean(predicted == [usual[label] for label in labels.tolist()]) > 0.6
    if not subject.finite.all():
        cause = "the model's scores are not finite"
    elif consistent and count >= 3 * len(usual) > 3 and len(set(usual.values())) > 0.7 * len(usual):
        cause = "the labels seem to be numbered differently from the model's outputs (--classes)"
    elif is_onnx:
        cause = "check the preprocessing (--input-range, --mean, --deviation) and the labels (--classes)"
    else:
        cause = "check that the labels (--classes) and images are of the kind that the model was trained on"
    raise InputError(
        f"clean accuracy is {subject.accuracy:.1%} on {count:,} images, near chance ({chance:.1%}): {cause}. "
        "--allow-chance goes on anyway"
    )


def _report(subject: "Subject") -> None:
    print(
        f"Clean accuracy of {subject.model_name} on {subject.data_name}: "
        f"{subject.accuracy:.1%} ({subject.correct.sum():,} of {len(subject.labels):,})",
        *subject.notes,
        sep="\n",
        file=sys.stderr,
    )
