"""A model and data opened together for a command, and checked against each other before any work."""

import sys
import types
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxattack.core.inputs import as_labels
from jaxattack.data import in_memory, open_data
from jaxattack.models.catalogue import find_card
from jaxattack.models.loading import kind_of, load_model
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
    allow_chance: bool,
    batch_size: int | None,
) -> "Subject":
    """Files are read before JAX is imported, so that a mistake in one is reported at once."""
    kind, model = kind_of(source), None
    notes: list[str] = []
    described: Any
    if kind == "card":
        described = find_card(source)
    elif kind == "onnx":
        described, notes = _describe_onnx(source, **onnx_options)
    else:
        described = model = load_model(source, **onnx_options)
    data = open_data(data_name, model=described, **data_options)
    if described.input_shape and data.images.shape[1:] != tuple(described.input_shape):
        raise InputError(
            f"{source} takes images of shape (H, W, C) = {tuple(described.input_shape)}, but {data_name} has "
            f"{data.images.shape[1:]}: choose other --data, or use --resize or --crop"
        )
    images = in_memory(data)
    model = model or load_model(source, **onnx_options)

    from jaxattack.driver.scoring import scorer_for
    from jaxattack.driver.subject import Subject

    scorer = scorer_for(model, images.shape[1:], batch_size)
    logits = scorer.clean_logits(images)
    classes = logits.shape[1]
    if data.alphabetical and len(data.class_names or ()) != classes:
        raise InputError(
            f"{data_name} has {len(data.class_names or ())} named classes and the model has "
            f"{classes} outputs: say which is which with --classes"
        )
    labels = as_labels(data.labels, len(images), classes)
    known = model.class_names or data.class_names or ()
    names = (*known[:classes], *map(str, range(len(known), classes)))
    subject = Subject(
        scorer,
        images,
        labels,
        scorer.calibrate(images, labels, logits),
        names,
        data.files,
        model.name or source,
        data_name,
    )
    if not allow_chance:
        _stop_near_chance(subject, kind == "onnx")
    _report(subject, [*data.notes, *notes])
    return subject


def _describe_onnx(source: str, output: str | None = None, **options: Any) -> tuple[Any, list[str]]:
    from jaxattack.models.onnx.conventions import read_conventions
    from jaxattack.models.onnx.reading import read_graph

    conventions = read_conventions(read_graph(Path(source).expanduser(), output), **options)
    note = "The file shows no preprocessing, so it gets pixels in [0, 1]; see --input-range and --mean"
    return types.SimpleNamespace(input_shape=conventions.shape), [note] * conventions.assumed_range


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


def _report(subject: "Subject", notes: list[str]) -> None:
    print(
        f"Clean accuracy of {subject.model_name} on {subject.data_name}: "
        f"{subject.accuracy:.1%} ({subject.correct.sum():,} of {len(subject.labels):,})",
        *notes,
        sep="\n",
        file=sys.stderr,
    )
