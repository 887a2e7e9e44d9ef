"""What `--out` writes: the allocation, CSV tables and one self-contained HTML page."""

from collections.abc import Mapping
from fractions import Fraction
from pathlib import Path
from typing import TYPE_CHECKING, Any

from jaxopt_ima.reports import summary
from jaxopt_ima.solving.solution import LevelSolution, Solution
from jaxopt_ima.spec.checker import plain
from jaxopt_ima.spec.design import FORMAT_VERSION, Design, Row
from jaxopt_ima.spec.level import LEVELS
from jaxsweep.files import StrPath, write_csv, write_json

if TYPE_CHECKING:
    from matplotlib.figure import Figure

TIGHTEST = 10  # tasks that the report shows unfolded
TICKS = 4  # intervals on a Gantt chart's axis


def write_results(folder: StrPath, design: Design, solution: Solution | None = None) -> list[Path]:
    """Write the files and return their paths. A design that breaks a rule replaces no allocation or table.

    No name is that of an input table, so the folder may be the one that holds the system.

    Args:
        folder: Gets `allocation.json`, the CSV tables and `report.html`.
        design: As `check` gives it.
        solution: As `solve` gives it, for the fronts in the report.
    """
    allocation = Path(folder) / ("allocation.json" if design.feasible else "least_violating.json")
    write_json(allocation, {"version": FORMAT_VERSION, **design.allocation})
    written = [allocation]
    tables = {
        "task_results": design.task_rows(),
        "partition_results": design.load_rows("tasks"),
        "node_results": design.load_rows("partitions"),
        "windows": design.window_rows(),
    }
    for name, rows in tables.items():
        if rows and design.feasible:
            written.append(allocation.with_name(f"{name}.csv"))
            cells = (["; ".join(x) if isinstance(x, list) else x for x in row.values()] for row in rows)
            write_csv(written[-1], list(rows[0]), cells)
    written.append(allocation.with_name("report.html"))
    _write_page(written[-1], design, solution)
    return written


def fronts_figure(solution: Solution, chosen: Mapping[str, int | None] | None = None) -> "Figure":
    """A matplotlib figure of the fronts side by side.

    Args:
        solution: As `solve` gives it, with at least one front that isn't empty.
        chosen: By level, the index of a point to ring, as `choose` gives it.
    """
    from jaxsweep.ui.pages import new_figure

    levels = [level for level in solution if level.front]
    figure = new_figure(4.8 * len(levels), 3.2)
    for level, axes in zip(levels, figure.subplots(1, len(levels), squeeze=False)[0]):
        points = [(point.utilization, point.cost) for point in level.front]
        axes.step(*zip(*points), "o-", where="post", color="#2f6fb3", linewidth=0.8, markersize=4)
        if (index := (chosen or {}).get(level.level)) is not None:
            ring = {"markersize": 12, "fillstyle": "none", "color": "#c2571a", "markeredgewidth": 1.8}
            axes.plot(*points[index], "o", **ring)
        axes.set(xlabel="utilization", ylabel=summary.label(level.cost_name))
        axes.set_title(f"{LEVELS[level.level].title}: {level.status}", fontsize=11, parse_math=False)
        axes.margins(0.08)
        axes.locator_params(nbins=6)
        axes.ticklabel_format(useOffset=False)
        axes.spines[["top", "right"]].set_visible(False)
    return figure


def _write_page(path: Path, design: Design, solution: Solution | None) -> None:
    from jaxsweep.ui.pages import figure_uri, write_page

    levels = list(solution or ())
    chosen = {level.level: _position(level, design) for level in levels}
    drawn = solution and any(level.front for level in levels) and figure_uri(fronts_figure(solution, chosen))
    context = {"design": design, "summary": summary, "levels": levels, "chosen": chosen, "fronts": drawn}
    context |= {"tightest": design.tightest(TIGHTEST), "charts": _charts(design)}
    write_page(path, "jaxopt_ima", "report.html", title=design.system.name or "Allocation report", **context)


def _position(level: LevelSolution, design: Design) -> int | None:
    allocation = design.allocation.get(level.level)
    return next((index for index, point in enumerate(level.front) if point.allocation == allocation), None)


def _charts(design: Design) -> list[dict[str, Any]]:
    """For each node its axis and, for each partition, the windows in percent of the major frame."""
    charts = []
    for node in design.system.nodes:
        frame, lanes = Fraction(node.frame), dict[str, list[Row]]()
        for window in design.windows.get(node.name, ()):
            bar = {"left": float(100 * window.start / frame), "width": float(100 * window.duration / frame)}
            span = {"start": plain(window.start), "end": plain(window.start + window.duration)}
            lanes.setdefault(window.partition, []).append(bar | span)
        if lanes:
            ticks = [summary.shown(plain(frame * step / TICKS)) for step in range(TICKS + 1)]
            charts.append({"node": node.name, "lanes": lanes, "ticks": ticks})
    return charts
