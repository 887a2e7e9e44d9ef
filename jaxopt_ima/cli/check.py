"""`jaxopt-ima check`."""

import typer

from jaxopt_ima.cli import options
from jaxsweep.ui.cli import JsonOption


def command(
    file: options.SystemArgument,
    allocation: options.AllocationArgument,
    column: options.ColumnOption = None,
    pick: options.PickOption = None,
    earlier: options.FromOption = None,
    max_moves: options.MovesOption = None,
    as_json: JsonOption = False,
    out: options.ReportOption = None,
) -> None:
    """Verify an allocation in exact arithmetic: each broken rule, and each task's slack."""
    from jaxopt_ima.reports import summary
    from jaxopt_ima.reports.design import write_results
    from jaxopt_ima.solving.choice import parse_picks
    from jaxopt_ima.solving.saved import check, read_allocation
    from jaxopt_ima.spec.level import LEVELS
    from jaxsweep.files import to_json

    system = options.open_system(file, column)
    places, solution = read_allocation(system, allocation, parse_picks(pick or ()))
    design = check(system, places, **options.move_limit(system, earlier, max_moves))
    written = write_results(out, design, solution) if out else []
    if as_json:
        print(to_json(design.document()))
    else:
        options.print_rows(f"Tasks{summary.units_line(system)}", design.task_rows())
        options.print_loads(design)
        for kind, (level, result) in design.levels.items():
            utilization, cost = map(summary.shown, result.objectives)
            print(f"{LEVELS[kind].title}: utilization {utilization}, {summary.label(level.cost_name)} {cost}")
        print("Feasible: every rule holds." if design else f"Not feasible:\n{options.broken_rules(design)}")
        if written:
            print(f"Wrote to {out}: {', '.join(path.name for path in written)}")
    raise typer.Exit(0 if design.feasible else 1)
