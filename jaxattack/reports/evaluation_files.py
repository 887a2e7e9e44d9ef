"""An evaluation as files: JSON, a CSV with a row an image, the examples as PNGs, and one HTML page."""

from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from jaxattack.core.norms import Norm
from jaxattack.data.outputs import ATTACK_RESULTS
from jaxattack.reports.evaluation import Evaluation
from jaxattack.reports.examples import save_examples, to_eight_bits, to_png
from jaxsweep.files import StrPath, write_csv, write_json
from jaxsweep.results import ResultFolder
from jaxsweep.ui.pages import figure_uri, new_figure, png_uri, write_page

GALLERY = 12
_CURVE_POINTS = 400
_COLUMNS = "index file label label_name predicted correct status lower upper adversarial_class"
_LATER_COLUMNS = "png png_class png_distance found_by proved_by"


def write_evaluation(folder: StrPath, evaluation: Evaluation, force: bool = False) -> None:
    """Replace the results in `folder` as a whole. `force` also replaces what is not our unchanged output."""
    with ResultFolder.of(folder, force).replacing(ATTACK_RESULTS) as staging:
        _write(staging, evaluation)


def _write(folder: Path, evaluation: Evaluation) -> None:
    found, summary = evaluation.bracket, evaluation.summary()
    write_json(folder / "evaluation.json", summary)
    subject, pngs = evaluation.subject, _write_examples(folder / "examples", evaluation)
    columns = zip(
        range(len(subject.labels)),
        subject.files or [""] * len(subject.labels),
        subject.labels,
        map(evaluation.class_name, subject.labels),
        found.predicted,
        found.correct,
        found.status,
        found.lower,
        found.upper,
        found.adversarial_class,
    )
    rows = (
        [*row, *pngs.get(row[0], ("", "", "")), found.found_by[row[0]], found.proved_by[row[0]]]
        for row in columns
    )
    write_csv(folder / "images.csv", f"{_COLUMNS} {_LATER_COLUMNS}".split(), rows)
    write_page(
        folder / "report.html",
        "jaxattack",
        "evaluation.html",
        title=f"Robustness of {summary['model'] or 'the model'}",
        summary=summary,
        norm=Norm.of(found.norm).name,
        curves=figure_uri(curves(evaluation)),
        gallery=_gallery(evaluation),
        saved=len(pngs),
    )


def _write_examples(folder: Path, evaluation: Evaluation) -> dict[int, tuple[str, int, float]]:
    """Each saved example's path, class and distance. Rounding comes last, so it changes no figure."""
    found, subject, images = evaluation.bracket, evaluation.subject, evaluation.subject.images
    rounded, kept = found.adversarial.copy(), found.success
    if (rows := np.flatnonzero(kept)).size:
        rounded[rows], kept[rows] = to_eight_bits(subject.take(rows), rounded[rows])
    distances = np.linalg.norm((rounded - images).reshape(len(images), -1), found.norm, axis=1)
    saved = save_examples(folder, subject, rounded, kept)
    return {
        row: (f"{folder.name}/{name}", taken_for, distances[row]) for row, (name, taken_for) in saved.items()
    }


def curves(evaluation: Evaluation) -> Figure:
    """Certified and attacked accuracy against ε, with the undecided band between them."""
    found = evaluation.bracket
    widest = max([*evaluation.epsilons, 1e-6])
    if found.success.any():
        most = float(np.quantile(found.upper[found.success], 0.98))
        widest = max([most, *(epsilon for epsilon in evaluation.epsilons if epsilon < 2 * most)])
    radii = np.linspace(0, 1.03 * widest, _CURVE_POINTS)
    certified = [evaluation.certified_accuracy(radius) for radius in radii]
    attacked = [evaluation.attacked_accuracy(radius) for radius in radii]

    figure = new_figure(7.5, 3.8)
    axes = figure.subplots()
    axes.plot(radii, attacked, color="#c2452d", label="attacked: no example found")
    axes.fill_between(radii, certified, attacked, color="#e9dcae", label="undecided")
    axes.plot(radii, certified, color="#1f6fb2", label="certified: none exists")
    for epsilon in evaluation.epsilons:
        axes.axvline(epsilon, color="#9aa3af", linewidth=0.6, linestyle=":")
    axes.set(xlim=(0, radii[-1]), ylim=(0, 1.02), ylabel="accuracy")
    axes.set_xlabel(f"ε: size of the change in {Norm.of(found.norm).name}, with pixels in [0, 1]")
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.legend(loc="upper right", frameon=False)
    return figure


def _gallery(evaluation: Evaluation) -> list[dict[str, Any]]:
    """The images with the closest examples, the weakest first."""
    subject, found, entries = evaluation.subject, evaluation.bracket, []
    broken = np.flatnonzero(found.success)
    shown = slice(3 if subject.images.shape[-1] >= 3 else 1)  # as colour or grey, with no transparency
    for row in broken[np.argsort(found.upper[broken], kind="stable")[:GALLERY]]:
        image, example = subject.images[row], found.adversarial[row]
        gain = 0.5 / np.abs(example - image).max()
        pictures = {"clean": image, "change": 0.5 + gain * (example - image), "example": example}
        entries.append(
            {
                "name": subject.files[row] if subject.files else f"Image {row}",
                "label": evaluation.class_name(subject.labels[row]),
                "taken_for": evaluation.class_name(found.adversarial_class[row]),
                "lower": found.lower[row],
                "upper": found.upper[row],
                "found_by": found.found_by[row],
                "gain": gain,
                **{name: png_uri(to_png(picture[..., shown])) for name, picture in pictures.items()},
            }
        )
    return entries
