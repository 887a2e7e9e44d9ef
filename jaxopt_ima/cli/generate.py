"""`jaxopt-ima generate`."""

from pathlib import Path
from typing import Annotated

import typer

from jaxsweep.errors import InputError
from jaxsweep.files import to_json
from jaxsweep.results import write_file
from jaxsweep.ui.cli import ForceOption, SeedOption


def command(
    tasks: Annotated[int, typer.Option(help="How many tasks; 0 leaves that level out.")] = 60,
    partitions: Annotated[int, typer.Option(help="How many partitions.")] = 10,
    nodes: Annotated[int, typer.Option(help="How many nodes; 0 leaves that level out.")] = 4,
    slack: Annotated[float, typer.Option(help="The share of time and memory that is spare.")] = 0.25,
    periodic: Annotated[bool, typer.Option("--periodic", help="Give tasks and partitions periods.")] = False,
    rules: Annotated[bool, typer.Option("--rules", help="Add together, allowed, replicas and cap.")] = False,
    unsized: Annotated[
        bool, typer.Option("--unsized", help="Leave all budgets to be derived, and add messages and chains.")
    ] = False,
    seed: SeedOption = 0,
    out: Annotated[Path | None, typer.Option(help="A .json or .yaml file; else standard output.")] = None,
    force: ForceOption = False,
) -> None:
    """Make up a system of any size that is sure to have an allocation."""
    from jaxopt_ima.spec.generator import planted

    if out and out.suffix.lower() not in (".json", ".yaml", ".yml"):  # JSON is YAML too
        raise InputError(f"--out takes a .json or .yaml file, not {out}")
    system, _ = planted(seed, tasks, partitions, nodes, slack, periodic, rules, unsized)
    if out:
        write_file(out, to_json(system) + "\n", force=force)
    else:
        print(to_json(system))
