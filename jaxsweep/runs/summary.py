"""results.csv, and each cell's means with their confidence intervals, as a table, plots and a page."""

import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from matplotlib.figure import Figure
from scipy.special import ndtri, stdtrit

from jaxsweep.files import write_csv
from jaxsweep.results import ResultKind
from jaxsweep.runs.folder import RESULTS, Sweep
from jaxsweep.runs.job import Job
from jaxsweep.ui.pages import figure_uri, new_figure, save_figure, write_page

QUANTILE = 0.975  # for intervals of 95%
MOST_LINES = 12  # more panels, or more entries in a legend, can't be read
SUMMARY = ResultKind("sweep")


class Estimate(NamedTuple):
    mean: float
    low: float
    high: float


class CellSummary(NamedTuple):
    labels: dict[str, Any]
    runs: int
    estimates: dict[str, Estimate]

    def document(self) -> dict[str, Any]:
        numbers = {
            f"{column}_{part}": value
            for column, estimate in self.estimates.items()
            for part, value in estimate._asdict().items()
        }
        return {**self.labels, "runs": self.runs, **numbers}


def write_results(folder: Path, sweep: Sweep, job: Job) -> None:
    """Write results.csv, summary.csv, summary.html and a plot for each varied parameter."""
    header = list(next(sweep.parts())[1])
    lines = (
        line for _, rows in sweep.parts() for line in zip(*(column.tolist() for column in rows.values()))
    )
    write_csv(folder / RESULTS, header, lines)

    cells = sweep.summary = summarize(sweep, job)
    documents = [cell.document() for cell in cells]
    write_csv(folder / "summary.csv", list(documents[0]), (list(each.values()) for each in documents))
    plots = {}
    for name in job.varied:
        figure = _plot(cells, name, job)
        save_figure(folder / f"summary-{name}.png", figure)
        plots[name] = figure_uri(figure)
    header, rows = table(cells)
    context = {"title": f"{job.kind} sweep", "header": header, "rows": rows, "plots": plots, "note": job.note}
    write_page(folder / "summary.html", "jaxsweep", "summary.html", **context)


def table(cells: Sequence[CellSummary]) -> tuple[list[str], list[list[Any]]]:
    """A header and rows for people."""

    def text(estimate: Estimate) -> str:
        if math.isnan(estimate.low):
            return "" if math.isnan(estimate.mean) else f"{estimate.mean:.4g}"
        return "{:.4g} [{:.4g}, {:.4g}]".format(*estimate)

    labels = (["" if value is None else value for value in cell.labels.values()] for cell in cells)
    rows = [[*own, cell.runs, *map(text, cell.estimates.values())] for own, cell in zip(labels, cells)]
    return [*cells[0].labels, "runs", *cells[0].estimates], rows


def summarize(sweep: Sweep, job: Job) -> list[CellSummary]:
    """One pass over the chunks, keeping only sums."""
    starts = np.cumsum([0] + [len(block.cells) for block in job.blocks])
    runs, sums = np.zeros(starts[-1], int), np.zeros((starts[-1], len(job.measures), 3))
    shares = [False] * len(job.measures)
    for chunk, rows in sweep.parts():
        cell = starts[chunk.block] + sweep.cells_of(chunk)
        np.add.at(runs, cell, 1)
        for index, (column, among) in enumerate(job.measures):
            counted = rows[among] if among else slice(None)
            np.add.at(sums[:, index], cell[counted], rows[column][counted, None].astype(float) ** [0, 1, 2])
            shares[index] = rows[column].dtype == bool
    labels = [cell for block in job.blocks for cell in block.cells]
    return [
        CellSummary(cell, int(count), dict(_estimates(job, cell_sums, shares)))
        for cell, count, cell_sums in zip(labels, runs, sums)
    ]


def _estimates(job: Job, sums: np.ndarray, shares: Sequence[bool]) -> Iterator[tuple[str, Estimate]]:
    """Wilson's interval for a share, and Student's for a mean."""
    for measure, (count, total, squares), share in zip(job.measures, sums.tolist(), shares):
        mean, size = total / count if count else math.nan, count / job.repeats
        centre, half = mean, math.nan
        if share and count:
            weight = ndtri(QUANTILE) ** 2 / size
            centre = (mean + weight / 2) / (1 + weight)
            half = math.sqrt(weight * mean * (1 - mean) + weight**2 / 4) / (1 + weight)
        elif size > 1:
            variance = max(squares - total * mean, 0) / (count - 1)
            half = stdtrit(size - 1, QUANTILE) * math.sqrt(variance / size)
        yield measure.column, Estimate(mean, round(float(centre - half), 12), round(float(centre + half), 12))


def _plot(cells: Sequence[CellSummary], name: str, job: Job) -> Figure:
    """A panel for each measure and subject, and a line for each setting of the other parameters."""
    others = [
        other for other in cells[0].labels if other != name and len({c.labels[other] for c in cells}) > 1
    ]
    by_row = [other for other in others if other in job.subjects]
    panels: dict[str, dict[str, list[CellSummary]]] = {}
    for cell in cells:
        if cell.labels[name] is not None:
            title = ", ".join(str(cell.labels[other]) for other in by_row)
            line = ", ".join(
                f"{other} {cell.labels[other]}" if other in job.varied else str(cell.labels[other])
                for other in others
                if other not in by_row and cell.labels[other] is not None
            )
            panels.setdefault(title, {}).setdefault(line, []).append(cell)
    columns = list(cells[0].estimates)
    shown = list(panels.items())[:MOST_LINES]
    figure = new_figure(3.1 * len(columns), 2.6 * len(shown))
    for row, (title, lines) in zip(figure.subplots(len(shown), len(columns), squeeze=False), shown):
        for axes, column in zip(row, columns):
            for line, points in lines.items():
                values = [point.labels[name] for point in points]
                _draw(axes, values, [point.estimates[column] for point in points], line)
            axes.set(xlabel=name, ylabel=column)
            axes.set_title(title, parse_math=False, fontsize="medium")
        if 1 < len(lines) <= MOST_LINES:
            for text in row[0].legend(fontsize="x-small").get_texts():
                text.set_parse_math(False)
    return figure


def _draw(axes: Any, values: list[Any], estimates: list[Estimate], label: str) -> None:
    if all(type(value) in (int, float) and math.isfinite(value) for value in values):
        values, estimates = map(list, zip(*sorted(zip(values, estimates))))
    else:
        values = list(map(str, values))
    mean, low, high = np.transpose(estimates)
    axes.errorbar(
        values, mean, np.abs([mean - low, high - mean]), marker="o", markersize=3, capsize=2, label=label
    )
