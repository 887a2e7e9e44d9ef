"""`jaxopt-ima sweep`."""

from pathlib import Path
from typing import Annotated

import typer

from jaxopt_ima.algorithms import ALGORITHMS
from jaxopt_ima.cli.options import ColumnOption, open_system
from jaxsweep.registry import parse_settings, parse_vary
from jaxsweep.results import ResultFolder
from jaxsweep.runs import command as shared
from jaxsweep.ui.cli import ForceOption, JsonOption, SeedOption, SetOption


def command(
    out: shared.OutOption,
    files: Annotated[
        list[Path] | None, typer.Argument(metavar="[FILE]...", help="Systems; by default the paper's.")
    ] = None,
    problem: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME", help="In place of systems: mw3 and the like, or FILE.py:NAME; may be repeated."
        ),
    ] = None,
    algorithm: Annotated[
        list[str] | None, typer.Option(help=f"msq-mode by default; may be repeated: {', '.join(ALGORITHMS)}.")
    ] = None,
    seeds: shared.SeedsOption = 30,
    vary: shared.VaryOption = None,
    population: Annotated[int | None, typer.Option(help="Individuals in a run.")] = None,
    generations: Annotated[int | None, typer.Option(help="Generations in a run.")] = None,
    settings: SetOption = None,
    level: Annotated[list[str] | None, typer.Option(help="tasks or partitions; by default both.")] = None,
    column: ColumnOption = None,
    seed: SeedOption = 0,
    chunk_size: shared.ChunkOption = None,
    as_json: JsonOption = False,
    distributed: shared.DistributedOption = False,
    coordinator: shared.CoordinatorOption = None,
    processes: shared.ProcessesOption = None,
    process: shared.ProcessOption = None,
    force: ForceOption = False,
) -> None:
    """Run algorithms over a grid of systems or problems, parameters and seeds, into a folder that resumes."""
    files = files or []
    stems = [file.stem for file in files]
    names = stems if len(set(stems)) == len(stems) else list(map(str, files))
    paths = dict(zip(names, files)).items() or ([] if problem else [("paper", None)])
    systems = {name: open_system(file, column) for name, file in paths}
    axes = {{"population": "population_size"}.get(name, name): own for name, own in parse_vary(vary).items()}
    fixed = {"population_size": population, "generations": generations, **parse_settings(settings)}
    shared.join(distributed, coordinator, processes, process)
    import jax

    from jaxopt_ima.study.subjects import open_problem
    from jaxopt_ima.study.sweeping import sweep

    result = sweep(
        jax.random.key(seed),
        {**systems, **{text: open_problem(text) for text in problem or ()}},
        ALGORITHMS.build_all(algorithm or ["msq-mode"], fixed),
        seeds=seeds,
        vary=axes,
        levels=level,
        out=ResultFolder(out, force),
        chunk_size=chunk_size,
        progress=True,
    )
    shared.report(result, as_json)
