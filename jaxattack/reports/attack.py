"""One attack's findings as files: JSON, a CSV with a row an image, the examples, and an HTML page."""

from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from jaxattack.core.model import BlackBox
from jaxattack.driver.results import STATUSES, AttackResult
from jaxattack.driver.subject import Subject
from jaxattack.reports.examples import PNG_CHANNELS, save_examples
from jaxsweep.files import write_csv, write_json
from jaxsweep.ui.pages import figure_uri, new_figure, save_figure, write_page


def write_attack(
    folder: Path, summary: dict[str, Any], subject: Subject, result: AttackResult, target: int | None
) -> None:
    """Write what `jaxattack attack` found among 8-bit images."""
    write_json(folder / "attack.json", summary)
    saved = save_examples(
        folder / "examples",
        subject,
        result.adversarial,
        result.success & (subject.images.shape[-1] in PNG_CHANNELS),
        target,
        # The re-check has scored these very images, and a black box gets no query beyond those counted.
        predicted=result.predicted if isinstance(subject.model, BlackBox) else None,
    )
    rows = [
        {**row, "png": f"examples/{saved[row['index']][0]}" if row["index"] in saved else ""}
        for row in summary["results"]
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
