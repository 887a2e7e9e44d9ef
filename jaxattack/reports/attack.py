"""One attack's findings as files: JSON, a CSV with a row an image, the examples, and an HTML page."""

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from jax import Array
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from jaxattack.attacks.base import Attack
from jaxattack.core.inputs import as_pixels
from jaxattack.core.model import BlackBox
from jaxattack.driver.attacking import attack_subject
from jaxattack.driver.results import STATUSES, AttackResult
from jaxattack.driver.subject import Subject
from jaxattack.reports.examples import save_examples, to_bytes
from jaxsweep.files import atomic, write_csv, write_json
from jaxsweep.ui.pages import figure_uri, new_figure, save_figure, write_page


class EightBit(NamedTuple):
    """Examples that can be saved as PNG files, with an entry an image."""

    images: np.ndarray
    success: np.ndarray
    predicted: np.ndarray


def eight_bit_examples(
    key: Array, subject: Subject, method: Attack, target: int | None, result: AttackResult
) -> EightBit:
    """The successes that are 8-bit images; on a JAX model, the others are searched for again among those."""
    images, predicted = result.adversarial.copy(), result.predicted.copy()
    success = result.success & (as_pixels(to_bytes(images)) == images).all((1, 2, 3))
    rows = np.flatnonzero(result.success & ~success)
    if rows.size and result.interruption is None and not isinstance(subject.model, BlackBox):
        again = attack_subject(
            key, subject.take(rows), method, target, True, "8-bit examples", result.floor[rows], rows
        )
        images[rows], success[rows], predicted[rows] = again.adversarial, again.success, again.predicted
    return EightBit(images, success, predicted)


def write_attack(
    folder: Path,
    summary: dict[str, Any],
    subject: Subject,
    result: AttackResult,
    pngs: EightBit,
    target: int | None,
) -> None:
    """Write what `jaxattack attack` found."""
    write_json(folder / "attack.json", summary)
    indices = np.array([row["index"] for row in summary["results"]])
    with atomic(folder / "examples.npz") as file:
        np.savez(file, index=indices[result.success], adversarial=result.adversarial[result.success])
    # The re-check has scored these very images, and a black box gets no query beyond those counted.
    known = pngs.predicted if isinstance(subject.model, BlackBox) else None
    saved = save_examples(folder / "examples", subject, pngs.images, pngs.success, target, known, indices)
    rows = [
        {**row, "png": f"examples/{saved[at][0]}" if at in saved else ""}
        for at, row in enumerate(summary["results"])
    ]
    write_csv(folder / "images.csv", list(rows[0]), (list(row.values()) for row in rows))

    pictures = {}
    for name, draw in (("curve", draw_curve), ("map", draw_map)):
        if summary[name] is not None:
            figure = draw(summary[name])
            save_figure(folder / f"{name}.png", figure)
            pictures[name] = figure_uri(figure)
    write_page(
        folder / "report.html",
        "jaxattack",
        "attack.html",
        title=f"{summary['attack']} on {summary['model']}",
        summary=summary,
        pictures=pictures,
        statuses=[(name, count, STATUSES[name]) for name, count in summary["statuses"].items()],
        saved=len(saved),
    )


def draw_curve(curve: dict[str, np.ndarray]) -> Figure:
    figure = new_figure(5.6, 3.6)
    axes = figure.subplots()
    axes.step(curve["queries"], curve["success_rate"], where="post", color="#c2452d")
    top = min(max(1.15 * curve["success_rate"][-1], 0.05), 1.02)
    axes.set(xlim=(0, curve["queries"][-1]), ylim=(0, top), xlabel="queries", ylabel="success rate")
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.grid(color="#e6e9ee")
    return figure


def draw_map(counts: np.ndarray) -> Figure:
    figure = new_figure(4.4, 3.6)
    axes = figure.subplots(subplot_kw={"xlabel": "column", "ylabel": "row"})
    shown = axes.imshow(counts, cmap="Reds", vmin=0, vmax=max(counts.max(), 1), interpolation="nearest")
    figure.colorbar(shown, ticks=MaxNLocator(integer=True), label="examples that change the pixel")
    return figure
