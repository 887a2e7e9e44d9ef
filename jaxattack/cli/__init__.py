"""The `jaxattack` command. Each module here that defines `command` is a subcommand."""

from jaxsweep.ui.cli import run


def main() -> None:
    run(__name__, "jaxattack", "Measure how robust an image classifier is.")
