"""What both commands share: finding subcommands, the compile cache, and errors as exit statuses."""

import importlib
import os
import pkgutil
import sys
from typing import Annotated

import platformdirs
import typer

from jaxsweep.errors import InputError

JsonOption = Annotated[bool, typer.Option("--json", help="Print one JSON document.")]
SeedOption = Annotated[int, typer.Option(min=0, max=2**32 - 1, help="Seed of the random draws.")]
SetOption = Annotated[
    list[str] | None, typer.Option("--set", metavar="NAME=VALUE", help="Any other parameter of the method.")
]


def application(package: str, summary: str) -> typer.Typer:
    """A command whose subcommands are the modules of `package` that define `command`.

    Those modules import JAX inside `command`, so that help and errors in files come at once.
    """
    app = typer.Typer(
        help=summary,
        add_completion=False,
        no_args_is_help=True,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
    )
    app.callback()(_use_compile_cache)
    for found in pkgutil.iter_modules(importlib.import_module(package).__path__):
        if command := getattr(importlib.import_module(f"{package}.{found.name}"), "command", None):
            app.command(found.name)(command)
    return app


def run(package: str, name: str, summary: str) -> None:
    """Run the command, with bad input as exit status 2."""
    sys.stdout.reconfigure(encoding="utf-8")  # type: ignore[union-attr]
    try:
        application(package, summary)(prog_name=name)
    except InputError as error:
        _refuse(name, str(error))
    except OSError as error:
        _refuse(name, f"{error.filename}: {error.strerror}" if error.filename else str(error))


def _refuse(name: str, message: str) -> None:
    print(f"{name}: {message}", file=sys.stderr)
    sys.exit(2)


def _use_compile_cache() -> None:
    # JAX reads these when it is imported; a user's own values win.
    os.environ.setdefault(
        "JAX_COMPILATION_CACHE_DIR", str(platformdirs.user_cache_path("jax-solvers") / "xla")
    )
    os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")
