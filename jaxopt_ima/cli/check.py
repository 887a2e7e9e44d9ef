"""`jaxopt-ima check`."""

import json
import sys

import typer

from jaxopt_ima.cli import options
from jaxsweep.results import ResultFolder
from jaxsweep.ui.cli import ForceOption, JsonOption

MAX_TASKS = 200  # rows on the terminal


def command(
    file: options.SystemArgument,
    allocation: options.AllocationArgument,
    windows: options.WindowsOption = None,
    column: options.ColumnOption = None,
    pick: options.PickOption = None,
    earlier: options.FromOption = None,
    max_moves: options.MovesOption = None,
    as_json: JsonOption = False,
    out: options.ReportOption = None,
    force: ForceOption = False,
) -> None:
    """Verify an allocation in exact arithmetic: each broken rule, and each task's slack."""
    from jaxopt_ima.formats.documents import read_text
    from jaxopt_ima.reports import summary
    from jaxopt_ima.reports.design import write_results
    from jaxopt_ima.solving.choice import choose, parse_picks
    from jaxopt_ima.solving.saved import check, read_allocation
    from jaxopt_ima.spec.level import LEVELS, reported
    from jaxsweep.files import to_json

    system, picks = options.open_system(file, column), parse_picks(pick or ())
    places, solution = read_allocation(system, allocation, picks)
    design = check(system, places, windows=windows, **options.move_limit(system, earlier, max_moves))
    document = None
    if out and solution and pick and design and allocation.parent.resolve() == out.resolve():
        # The folder's own solution must not go on naming another pick.
        document = json.loads(read_text(allocation))
        chosen = choose(solution, {kind: str(at) for kind, at in document.get("picked", {}).items()} | picks)
        document |= {"picked": {kind: at + 1 for kind, at in chosen.items()}, "design": design.saved()}
    results = out and ResultFolder(out, force, [file, allocation, windows, earlier])
    written = write_results(results, design, solution, document=document) if results else []
    if as_json:
        print(to_json(design.document()))
    else:
        few = len(system.tasks) <= MAX_TASKS
        title = "Tasks" if few else f"The {MAX_TASKS} tightest tasks; --json and --out give all"
        rows = design.task_rows() if few else design.tightest(MAX_TASKS)
        options.print_rows(title + summary.units_line(system), rows)
        options.print_loads(design)
        for kind, (level, result) in design.levels.items():
            name, cost = reported(level.cost_name, float(result.cost))
            first, second = summary.shown(result.objectives[0]), summary.shown(cost)
            print(f"{LEVELS[kind].title}: utilization {first}, {summary.label(name)} {second}")
        print("Feasible: every rule holds." if design else f"Not feasible:\n{options.broken_rules(design)}")
        if out:
            options.print_written(out, written, design, sys.stdout)
    raise typer.Exit(0 if design.feasible else 1)
