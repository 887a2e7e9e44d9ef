"""A comparison for people: the table, box plots, convergence plots, and a folder that holds them."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxopt_ima.spec.level import LEVELS
from jaxopt_ima.study.comparison import PROBLEM, Comparison, LevelComparison
from jaxsweep.files import StrPath, write_csv, write_json
from jaxsweep.results import ResultFolder, ResultKind

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_PLOTS = (f"{level}-{plot}.png" for level in (*LEVELS, PROBLEM) for plot in ("boxes", "convergence"))
COMPARISON = ResultKind(
    "comparison", ("comparison.json", "comparison.html", "table.csv", "runs.csv", *_PLOTS)
)


def header(level: LevelComparison) -> list[str]:
    distance = "IGD" if level.level == PROBLEM else "Gap"
    return ["Algorithm", "Feasible", "Min", "Max", "Mean", "Deviation", distance, "p", "Test", "Evaluations"]


def table(level: LevelComparison) -> list[list[str]]:
    """The rows under `header`."""
    rows = []
    for runs in level.algorithms:
        row = runs.summary()
        distance = ""
        if row["feasible"]:
            distance = f"{row['igd']:.4g}" if level.level == PROBLEM else f"{round(row['gap'], 6) + 0:.2%}"
        rows.append(
            [
                runs.algorithm,
                f"{row['feasible']}/{len(runs.fronts)}",
                *(f"{row[column]:.4f}" for column in ("min", "max", "mean", "deviation")),
                distance,
                "" if runs.p_value is None else f"{runs.p_value:.2g}",
                runs.verdict,
                f"{runs.evaluations:,.0f}",
            ]
        )
    return rows


def write_comparison(comparison: Comparison, folder: StrPath, *, force: bool = False) -> None:
    """Write comparison.json, table.csv, runs.csv, two pictures for each level, and comparison.html."""
    with ResultFolder.of(folder, force).replacing(COMPARISON) as staging:
        _write(comparison, staging)


def _write(comparison: Comparison, folder: Path) -> None:
    from jaxsweep.ui.pages import figure_uri, save_figure, write_page

    levels = comparison.levels.values()
    write_json(folder / "comparison.json", comparison.document())
    summaries = [{"level": level.level, **runs.summary()} for level in levels for runs in level.algorithms]
    write_csv(folder / "table.csv", list(summaries[0]), [list(row.values()) for row in summaries])
    each_run = (
        [
            level.level,
            runs.algorithm,
            seed,
            len(front),
            runs.hypervolume[seed],
            runs.gap[seed],
            runs.igd[seed],
        ]
        for level in levels
        for runs in level.algorithms
        for seed, front in enumerate(runs.fronts)
    )
    write_csv(
        folder / "runs.csv", ["level", "algorithm", "seed", "points", "hypervolume", "gap", "igd"], each_run
    )
    sections: list[dict[str, Any]] = []
    for level in levels:
        figures = {"boxes": _boxes(level), "convergence": _convergence(level)}
        for name, figure in figures.items():
            save_figure(folder / f"{level.level}-{name}.png", figure)
        pictures = {name: figure_uri(figure) for name, figure in figures.items()}
        sections.append({"title": level.title, "rows": table(level), "note": level.note, **pictures})
    context = {"title": "Comparison of algorithms", "header": header(level), "sections": sections}
    write_page(folder / "comparison.html", "jaxopt_ima", "comparison.html", **context)


def _boxes(level: LevelComparison) -> Figure:
    from jaxsweep.ui.pages import new_figure

    names = [runs.algorithm for runs in level.algorithms]
    figure = new_figure(7, 1.2 + 0.35 * len(names))
    axes = figure.subplots()
    axes.boxplot([runs.hypervolume for runs in level.algorithms], orientation="horizontal")
    axes.set_yticks(range(1, len(names) + 1), names, parse_math=False)
    axes.invert_yaxis()
    axes.set(xlabel="hypervolume", title=level.title)
    return figure


def _convergence(level: LevelComparison) -> Figure:
    from jaxsweep.ui.pages import new_figure

    figure = new_figure(8, 3.8)
    axes = figure.subplots()
    for runs in level.algorithms:
        (line,) = axes.plot(runs.generations, runs.convergence.mean(0), label=runs.algorithm)
        quartiles = np.percentile(runs.convergence, [25, 75], axis=0)
        axes.fill_between(runs.generations, *quartiles, color=line.get_color(), alpha=0.1, linewidth=0)
    axes.set(xlabel="generation", ylabel="hypervolume: mean and quartiles", title=level.title)
    for text in figure.legend(loc="outside right center", fontsize="small", frameon=False).get_texts():
        text.set_parse_math(False)
    return figure
