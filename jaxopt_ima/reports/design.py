"""What `--out` writes: the allocation, CSV tables and one self-contained HTML page."""

import hashlib
import itertools
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from jaxopt_ima.reports import summary
from jaxopt_ima.solving.solution import LevelSolution, Solution
from jaxopt_ima.spec.checker import plain
from jaxopt_ima.spec.design import FORMAT_VERSION, Design, Row
from jaxopt_ima.spec.level import LEVELS
from jaxsweep.files import StrPath, to_json, write_csv, write_json
from jaxsweep.results import ResultFolder, ResultKind
from jaxsweep.version import __version__

if TYPE_CHECKING:
    from matplotlib.figure import Figure

NO_DESIGN = ResultKind("no design", ("no_solution.json", "least_violating.json", "report.html"))
_TABLES = (
    "task_results.csv",
    "partition_results.csv",
    "node_results.csv",
    "chain_results.csv",
    "windows.csv",
)
DESIGN = ResultKind(
    "design", ("solution.json", "allocation.json", *_TABLES, *NO_DESIGN.patterns), outdates=(NO_DESIGN.name,)
)
TIGHTEST = 10  # tasks that the report shows unfolded
TICKS = 4  # intervals on a Gantt chart's axis


def write_results(
    folder: StrPath,
    design: Design,
    solution: Solution | None = None,
    *,
    document: Mapping[str, Any] | None = None,
    force: bool = False,
) -> list[Path]:
    """Replace the design in a folder as a whole, and return the new files' paths.

    An allocation that breaks a rule is no design: it replaces only the report and an earlier such allocation.

    Args:
        folder: Gets `allocation.json`, the CSV tables and `report.html`. It may also hold the system.
        design: As `check` gives it.
        solution: As `solve` gives it, for the fronts in the report.
        document: To save as `solution.json`, or as `no_solution.json` if `solution` has no front.
        force: Also replace files that are not our own unchanged output; else they raise InputError.
    """
    kind, subject = (DESIGN, digest(design)) if design.feasible else (NO_DESIGN, "")
    with ResultFolder.of(folder, force).replacing(kind, subject) as staging:
        written = _write_design(staging, design, solution)
        if document and solution is not None:
            written.insert(0, staging / ("solution.json" if solution.feasible else "no_solution.json"))
            write_json(written[0], document)
    return [Path(folder) / path.name for path in written]


def digest(design: Design) -> str:
    """What tells one design from another. Units are left out, since `export` may add them."""
    places = {kind: sorted(bins.items()) for kind, bins in design.allocation.items() if kind in LEVELS}
    content = [design.system.model_dump_json(exclude={"units"}), sorted(places.items()), design.window_rows()]
    return hashlib.sha256(to_json(content).encode()).hexdigest()


def _write_design(folder: Path, design: Design, solution: Solution | None) -> list[Path]:
    allocation = folder / ("allocation.json" if design.feasible else "least_violating.json")
    write_json(allocation, {"version": FORMAT_VERSION, **design.saved()})
    written = [allocation]
    tables = {
        "task_results": design.task_rows(),
        "partition_results": design.load_rows("tasks"),
        "node_results": design.load_rows("partitions"),
        "chain_results": design.chain_rows(),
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
        points = [tuple(level.objectives(point.utilization, point.cost).values()) for point in level.front]
        axes.step(*zip(*points), "o-", where="post", color="#2f6fb3", linewidth=0.8, markersize=4)
        if (index := (chosen or {}).get(level.level)) is not None:
            ring = {"markersize": 12, "fillstyle": "none", "color": "#c2571a", "markeredgewidth": 1.8}
            axes.plot(*points[index], "o", **ring)
        axes.set(xlabel="utilization", ylabel=summary.label(list(level.objectives(1, 1))[1]))
        axes.set_title(f"{summary.title(level)}: {level.status}", fontsize=11, parse_math=False)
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
    content = design.system.model_dump_json(exclude_defaults=True).encode()
    context |= {"version": __version__, "content_hash": hashlib.sha256(content).hexdigest()}
    write_page(path, "jaxopt_ima", "report.html", title=design.system.name or "Allocation report", **context)


def _position(level: LevelSolution, design: Design) -> int | None:
    allocation = design.allocation.get(level.level)
    same = (
        point.allocation == allocation
        and (not point.design or point.design["tasks"] == design.allocation["tasks"])
        for point in level.front
    )
    return next(itertools.compress(itertools.count(), same), None)


def _charts(design: Design) -> list[dict[str, Any]]:
    """For each node its axis and, for each partition, the windows in percent of the major frame."""
    charts = []
    for node in design.system.nodes:
        frame, lanes = design.schedules[node.name].length, dict[str, list[Row]]()
        for window in design.windows.get(node.name, ()):
            bar = {"left": float(100 * window.start / frame), "width": float(100 * window.duration / frame)}
            span = {"start": plain(window.start), "end": plain(window.start + window.duration)}
            lanes.setdefault(window.partition, []).append(bar | span)
        if lanes:
            ticks = [summary.shown(plain(frame * step / TICKS)) for step in range(TICKS + 1)]
            charts.append({"node": node.name, "lanes": lanes, "ticks": ticks})
    return charts
