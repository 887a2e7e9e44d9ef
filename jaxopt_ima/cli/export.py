"""`jaxopt-ima export`."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from jaxopt_ima.cli import options
from jaxsweep.errors import InputError
from jaxsweep.results import ResultFolder, write_file
from jaxsweep.ui.cli import ForceOption


def command(
    file: options.SystemArgument,
    allocation: options.AllocationArgument,
    node: Annotated[str | None, typer.Option(help="By default every node that holds a partition.")] = None,
    template: Annotated[
        str, typer.Option(metavar="NAME|FILE", help="arinc653, a653rs-linux, or your own Jinja template.")
    ] = "arinc653",
    time_unit: Annotated[
        str | None, typer.Option(help="s, ms, us or ns, for a system that names none.")
    ] = None,
    aperiodic: Annotated[
        bool,
        typer.Option("--aperiodic", help="Tasks that can't be periodic processes run as aperiodic ones."),
    ] = False,
    windows: options.WindowsOption = None,
    column: options.ColumnOption = None,
    pick: options.PickOption = None,
    out: Annotated[
        Path | None,
        typer.Option(help="A folder, or for one node a file with an extension. By default standard output."),
    ] = None,
    force: ForceOption = False,
) -> None:
    """Write a node's ARINC 653 XML, or another kernel's format, from a feasible allocation."""
    from jaxopt_ima.reports.design import DESIGN, digest
    from jaxopt_ima.reports.export import configuration, file_names
    from jaxopt_ima.reports.processes import processes
    from jaxopt_ima.reports.summary import shown
    from jaxopt_ima.solving.choice import parse_picks
    from jaxopt_ima.solving.saved import check, read_allocation
    from jaxopt_ima.spec.consistency import as_name
    from jaxsweep.files import write_text

    system = options.open_system(file, column)
    if not system.nodes:
        raise InputError(f"{file}: the system has no nodes, so it has no major frame to export")
    if time_unit:
        if system.units.time not in (None, time_unit):
            raise InputError(
                f"--time-unit {time_unit}: {file} says that its times are in {system.units.time}"
            )
        system = system.model_copy(update={"units": system.units.model_copy(update={"time": time_unit})})
    design = check(system, read_allocation(system, allocation, parse_picks(pick or ()))[0], windows=windows)
    if not design.feasible:
        print(f"Not feasible, so not exported:\n{options.broken_rules(design, 20)}", file=sys.stderr)
        raise typer.Exit(1)
    nodes = [as_name(node)] if node else [name for name, table in design.windows.items() if table]
    texts = {name: configuration(design, name, template, aperiodic=aperiodic) for name in nodes}
    folder = out is not None and (out.is_dir() or not out.suffix)
    if len(nodes) > 1 and not folder:
        raise InputError(f"pass --node with one of {', '.join(nodes)}, or --out with a folder for them all")
    if design.sized.partitions[0].memory is not None and not system.units.memory:
        print(f"{file}: units.memory is not set, so memory is taken to be in bytes", file=sys.stderr)
    rows = (row for name in nodes for row in processes(design, name, aperiodic))
    if timed := [row["task"] for row in rows if row.get("period") and row["process"] == "aperiodic"]:
        print(
            f"Create these as aperiodic processes, which a timer releases: {shown(timed, 40)}",
            file=sys.stderr,
        )
    if out is None:
        sys.stdout.write(texts[nodes[0]])
        return
    names = file_names([row.name for row in system.nodes], template)
    inputs = [file, allocation, windows, Path(template)]
    if not folder:
        write_file(out, texts[nodes[0]], force=force, inputs=inputs)
    else:
        kind = DESIGN._replace(patterns=() if node else tuple(names.values()))
        with ResultFolder(out, force, inputs).replacing(kind, digest(design)) as staging:
            for name, text in texts.items():
                write_text(staging / names[name], text)
    for name in nodes:
        print(f"Wrote {out / names[name] if folder else out}")
