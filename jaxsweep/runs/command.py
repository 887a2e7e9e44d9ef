"""What the two `sweep` subcommands share."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from jaxsweep.errors import InputError
from jaxsweep.files import to_json
from jaxsweep.ui.terminal import print_table

if TYPE_CHECKING:
    from jaxsweep.runs.folder import Sweep

OutOption = Annotated[Path, typer.Option(help="The sweep's folder. The same command resumes it.")]
SeedsOption = Annotated[int, typer.Option(min=1, help="Runs of each setting.")]
VaryOption = Annotated[
    list[str] | None, typer.Option(metavar="NAME=V1,V2", help="A parameter and its values; may be repeated.")
]
ChunkOption = Annotated[
    int | None, typer.Option(min=1, help="The most runs in a chunk. By default, what fits.")
]
DistributedOption = Annotated[
    bool, typer.Option("--distributed", help="Join the other processes of a Slurm, MPI or TPU job.")
]
CoordinatorOption = Annotated[
    str | None, typer.Option(metavar="HOST:PORT", help="Join by hand: where process 0 listens.")
]
ProcessesOption = Annotated[int | None, typer.Option(min=1, help="With --coordinator: how many processes.")]
ProcessOption = Annotated[int | None, typer.Option(min=0, help="With --coordinator: this one's index.")]


def join(distributed: bool, coordinator: str | None, processes: int | None, process: int | None) -> None:
    """Start jax.distributed, if the options ask for it. It must come before any array is made."""
    by_hand = [coordinator, processes, process]
    if None in by_hand and by_hand != [None] * 3:
        raise InputError("--coordinator, --processes and --process go together")
    if process is not None and processes is not None and process >= processes:
        raise InputError(f"--process counts from 0, so it must be under {processes}")
    import jax

    if coordinator:
        # Left to itself, JAX would listen on every interface and probe for a cluster.
        jax.distributed.initialize(
            coordinator,
            processes,
            process,
            coordinator_bind_address=coordinator,
            cluster_detection_method="deactivate",
        )
    elif distributed:
        try:
            jax.distributed.initialize()
        except ValueError as error:
            raise InputError(f"--distributed found no cluster ({error}): use --coordinator") from None


def report(sweep: "Sweep", as_json: bool) -> None:
    """Print the summary, which only the first process has."""
    if not sweep.summary:
        return
    if as_json:
        print(to_json({"folder": str(sweep.folder), "summary": [cell.document() for cell in sweep.summary]}))
        return
    from jaxsweep.runs.summary import table

    print_table("Means [95% confidence interval]", *table(sweep.summary))
    print(f"Wrote results.csv and summary.html in {sweep.folder}")
