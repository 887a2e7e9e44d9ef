"""`jaxopt-ima solve`."""

import sys
from collections.abc import Mapping
from typing import TYPE_CHECKING, Annotated

import typer

from jaxopt_ima.cli import options
from jaxsweep.errors import InputError
from jaxsweep.registry import parse_settings
from jaxsweep.results import ResultFolder
from jaxsweep.ui.cli import ForceOption, JsonOption, SeedOption, SetOption

if TYPE_CHECKING:
    from jaxopt_ima.solving.solution import Solution
    from jaxopt_ima.spec.design import Design

MAX_POINTS = 20  # rows of a front on the terminal


def command(
    file: options.OptionalSystemArgument = None,
    algorithm: Annotated[
        str, typer.Option(help="auto, exact, memetic, msq-mode, nsga2, cmoead, ccmo or pps.")
    ] = "auto",
    seed: SeedOption = 0,
    population: Annotated[int | None, typer.Option(min=1, help="Individuals, or lanes of search.")] = None,
    generations: Annotated[int | None, typer.Option(min=1, help="A budget that repeats exactly.")] = None,
    time_limit: Annotated[
        float | None, typer.Option(metavar="SECONDS", help="Search time for each level.")
    ] = None,
    settings: SetOption = None,
    column: options.ColumnOption = None,
    pick: options.PickOption = None,
    earlier: options.FromOption = None,
    max_moves: options.MovesOption = None,
    spread: Annotated[
        bool, typer.Option("--spread", help="Hand spare time to derived budgets, for the most headroom.")
    ] = False,
    as_json: JsonOption = False,
    out: options.ReportOption = None,
    force: ForceOption = False,
) -> None:
    """Find both Pareto fronts, and recommend one design."""
    from jaxopt_ima.reports.design import DESIGN, write_results
    from jaxopt_ima.solving.choice import allocation_of, choose, parse_picks
    from jaxopt_ima.solving.saved import check
    from jaxopt_ima.spec.level import LEVELS
    from jaxsweep.files import to_json

    system, picks = options.open_system(file, column), parse_picks(pick or ())
    if spread and all(row.frame for row in system.partitions):
        raise InputError("--spread widens derived budgets, and every partition states its frame")
    limit = options.move_limit(system, earlier, max_moves)
    if results := out and ResultFolder(out, force, [file, earlier]):
        results.reserve(DESIGN)

    from jaxopt_ima.solving.solver import solve

    parameters = {"population_size": population, "generations": generations, **parse_settings(settings)}
    solution = solve(
        seed, system, algorithm, parameters=parameters, time_limit=time_limit, progress=True, **limit
    )
    document = solution.document()
    try:
        chosen, wrong_pick = choose(solution, picks, limit.get("origin")), None
    except InputError as error:  # the search is saved all the same
        chosen, wrong_pick = choose(solution, {}, limit.get("origin")), error
    allocation = allocation_of(solution, chosen)
    if spread:  # from the places alone: budgets that an allocation states would stand
        allocation = {kind: allocation[kind] for kind in LEVELS if kind in allocation}
    design = check(system, allocation, **limit)
    design = design.spread() if spread and design else design
    document["picked"] = {kind: index + 1 for kind, index in chosen.items()}
    document["design"] = design.saved() if design.feasible else None
    document |= {"moves": design.moves, "changes": design.changes} if limit else {}
    written = write_results(results, design, solution, document=document) if results else []
    if wrong_pick:
        raise wrong_pick
    if as_json:
        print(to_json(document))
    else:
        _print(solution, chosen, design)
    if out:
        options.print_written(out, written, design, sys.stderr if as_json else sys.stdout)
    if as_json and solution.feasible and not design.feasible:
        print(f"The chosen design breaks:\n{options.broken_rules(design, 20)}", file=sys.stderr)
    if solution.interrupted:
        print("Interrupted: these are the best results so far.", file=sys.stderr)
        raise typer.Exit(130)
    raise typer.Exit(0 if design.feasible else 1)


def _print(solution: "Solution", chosen: Mapping[str, int], design: "Design") -> None:
    from jaxopt_ima.reports import summary
    from jaxopt_ima.solving.offer import thinned

    for level in solution:
        rows, lines = summary.front_rows(level, chosen.get(level.level)), list(summary.remarks(level))
        if len(rows) > MAX_POINTS:
            kept = set(thinned(range(len(rows)), MAX_POINTS))
            lines.append(f"The front has {len(rows)} points; --json and --out give all.")
            rows = [rows[index] for index in sorted(kept | {chosen[level.level]})]
        title = "\n".join([summary.headline(level), *lines])
        if rows:
            options.print_rows(title, rows)
        else:
            print(title, end="\n\n")
    options.print_loads(design)
    if design.feasible:
        options.print_rows("Tightest deadlines", design.tightest(5))
    else:
        which = "chosen" if solution.feasible else "least-violating"
        print(f"The {which} allocation, above, breaks:\n{options.broken_rules(design, 20)}")
    if solution.assumptions:
        print("\nAssumed:", *solution.assumptions, sep="\n  ")
