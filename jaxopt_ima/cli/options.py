"""What the subcommands that read a system share."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, TextIO

import typer

from jaxsweep.errors import InputError
from jaxsweep.ui.terminal import print_table

if TYPE_CHECKING:
    from jaxopt_ima.spec.design import Design
    from jaxopt_ima.spec.system import System

FORMATS = "JSON, YAML, TOML, xlsx, or a folder of CSV tables"
SystemArgument = Annotated[Path, typer.Argument(metavar="FILE", help=f"The system: {FORMATS}.")]
OptionalSystemArgument = Annotated[
    Path | None, typer.Argument(metavar="[FILE]", help=f"The system: {FORMATS}. By default the paper's.")
]
AllocationArgument = Annotated[
    Path,
    typer.Argument(
        metavar="ALLOCATION", help="An allocation file, the solution.json of `solve`, or a windows.csv."
    ),
]
ColumnOption = Annotated[
    list[str] | None,
    typer.Option(
        "--column",
        metavar="FIELD=HEADING",
        help="Your own heading for a field, such as wcet=C; ignore=HEADING dismisses a column.",
    ),
]
PickOption = Annotated[
    list[str] | None,
    typer.Option(
        metavar="[LEVEL=]POINT",
        help="The point to take from the fronts, or from that of tasks= or partitions= alone: its number, "
        "balanced (the default), utilization or cost.",
    ),
]
WindowsOption = Annotated[
    Path | None,
    typer.Option(metavar="TABLE", help="Your own windows: the columns node, partition, start and duration."),
]
FromOption = Annotated[
    Path | None, typer.Option("--from", metavar="ALLOCATION", help="An existing design, to count moves from.")
]
MovesOption = Annotated[
    int | None,
    typer.Option(min=0, help="How many of its tasks and partitions may move in all. By default 0."),
]
ReportOption = Annotated[
    Path | None, typer.Option(metavar="DIR", help="Write the allocation, CSV tables and an HTML report here.")
]


def open_system(file: Path | None, columns: Iterable[str] | None = None) -> "System":
    """The system in `file`, or the paper's. Imports no JAX, so that a fault in the file shows at once."""
    from jaxopt_ima.formats.headings import IGNORE
    from jaxopt_ima.formats.reading import example, load

    headings: dict[str, str] = {}
    for text in columns or ():
        field, equals, heading = text.partition("=")
        if not equals:
            raise InputError(f"--column {text}: expected FIELD=HEADING, such as wcet=Execution")
        field = field.strip()
        earlier = f"{headings[field]}\n" if field == IGNORE and field in headings else ""
        headings[field] = earlier + heading.strip()
    return example() if file is None else load(file, headings)


def move_limit(system: "System", earlier: Path | None, max_moves: int | None) -> dict[str, Any]:
    """The arguments of `solve` and `check` for --from and --max-moves."""
    from jaxopt_ima.solving.saved import read_allocation

    if earlier is not None:
        return {"origin": read_allocation(system, earlier, earlier=True)[0], "max_moves": max_moves or 0}
    if max_moves is not None:
        raise InputError("--max-moves needs --from ALLOCATION, the design that moves are counted from")
    return {}


def print_rows(title: str, rows: Sequence[Mapping[str, Any]]) -> None:
    """Print records as a table, unless there are none."""
    from jaxopt_ima.reports.summary import table

    if rows:
        print_table(title, *table(rows))


def print_loads(design: "Design") -> None:
    """Print a design's load on each partition and node, and its moves."""
    from jaxopt_ima.reports.summary import units_line

    print_rows(f"Partitions{units_line(design.system)}", design.load_rows("tasks"))
    print_rows(f"Nodes{units_line(design.system)}", design.load_rows("partitions"))
    print_rows(f"Chains{units_line(design.system)}", design.chain_rows())
    print_rows("Changed budgets and windows", design.changes)
    print_rows("Moves", design.moves)
    if design.origin and not design.moves:
        print("Nothing moves.\n")


def print_written(out: Path, written: Sequence[Path], design: "Design", stream: TextIO) -> None:
    """Say what `--out` got, and whether the design in it is an earlier one."""
    print(f"Wrote to {out}: {', '.join(path.name for path in written)}", file=stream)
    if not design.feasible and (out / "allocation.json").exists():
        print(f"{out / 'allocation.json'} and its tables, of an earlier design, were kept.", file=stream)


def broken_rules(design: "Design", most: int | None = None) -> str:
    """A design's violations, a line each; at most `most` of them."""
    lines = [f"  {violation.rule}: {violation.message}" for violation in design.violations]
    more = [f"  and {len(lines) - most} more"] if most and lines[most:] else []
    return "\n".join(lines[:most] + more)
