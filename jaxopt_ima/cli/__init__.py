"""The `jaxopt-ima` command. Each module here that defines `command` is a subcommand."""

from jaxsweep.ui.cli import run


def main() -> None:
    run(__name__, "jaxopt-ima", "Allocate tasks to ARINC 653 partitions, and partitions to nodes.")
