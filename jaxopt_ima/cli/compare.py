"""`jaxopt-ima compare`."""

import textwrap
from pathlib import Path
from typing import Annotated, Any

import typer

from jaxopt_ima.algorithms import ALGORITHMS
from jaxopt_ima.cli.options import ColumnOption, OptionalSystemArgument, open_system
from jaxsweep.errors import InputError
from jaxsweep.files import to_json
from jaxsweep.registry import parse_settings
from jaxsweep.results import ResultFolder
from jaxsweep.ui.cli import ForceOption, JsonOption, SeedOption, SetOption
from jaxsweep.ui.terminal import print_table


def command(
    file: OptionalSystemArgument = None,
    problem: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="In place of a system: a benchmark such as mw3, or FILE.py:NAME."),
    ] = None,
    algorithm: Annotated[
        list[str] | None,
        typer.Option(help=f"May be repeated: {', '.join(ALGORITHMS)}. By default the paper's five."),
    ] = None,
    runs: Annotated[int, typer.Option("--runs", "--seeds", min=2, help="Runs of each algorithm.")] = 30,
    population: Annotated[int | None, typer.Option(help="Individuals in a run.")] = None,
    generations: Annotated[int | None, typer.Option(help="Generations in a run.")] = None,
    settings: SetOption = None,
    ablations: Annotated[bool, typer.Option(help="Add MSQ-MODE without each of its parts in turn.")] = True,
    reference: Annotated[
        Path | None, typer.Option(help='Fronts for the gap: {"tasks": [[utilization, cost], ...], ...}.')
    ] = None,
    level: Annotated[list[str] | None, typer.Option(help="tasks or partitions; by default both.")] = None,
    column: ColumnOption = None,
    seed: SeedOption = 0,
    as_json: JsonOption = False,
    out: Annotated[Path | None, typer.Option(help="A folder for the tables, the plots and a page.")] = None,
    force: ForceOption = False,
) -> None:
    """Compare algorithms over many runs: hypervolume, gap, Wilcoxon tests and plots."""
    from jaxopt_ima.formats.documents import read_document
    from jaxopt_ima.study.references import checked_references

    if problem and file:
        raise InputError("give a system or --problem, not both")
    system: Any = None if problem else open_system(file, column)
    if problem:
        from jaxopt_ima.study.subjects import open_problem

        system = open_problem(problem)
    count = system.num_objectives if problem else None
    fronts = checked_references(read_document(reference), str(reference), count) if reference else None
    fixed = {"population_size": population, "generations": generations, **parse_settings(settings)}
    import jax

    from jaxopt_ima.reports.comparison import COMPARISON, header, table, write_comparison
    from jaxopt_ima.study.comparison import PAPER, compare

    methods = ALGORITHMS.build_all(algorithm or PAPER, fixed)
    if results := out and ResultFolder(out, force, [file, reference]):
        results.reserve(COMPARISON)
    comparison = compare(
        jax.random.key(seed),
        system,
        methods,
        runs=runs,
        ablations=ablations,
        reference=fronts,
        levels=level,
        progress=True,
    )
    if results:
        write_comparison(comparison, results)
    if as_json:
        print(to_json(comparison.document()))
    else:
        for compared in comparison.levels.values():
            print_table(
                f"{problem or compared.title}: hypervolume over {runs} runs",
                header(compared),
                table(compared),
            )
            print(textwrap.fill(compared.note, 100), end="\n\n")
    if not as_json:
        print(f"Wrote comparison.html, its plots and tables in {out}" if out else "--out DIR adds the plots.")
