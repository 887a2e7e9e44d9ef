"""What both commands share: finding subcommands, the compile cache, and errors as exit statuses."""

import functools
import importlib
import os
import pkgutil
import re
import sys
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, NoReturn, TextIO

import platformdirs
import typer

from jaxsweep.errors import InputError

ForceOption = Annotated[
    bool,
    typer.Option("--force", help="Let --out replace inputs, and files that are not our unchanged output."),
]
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
            app.command(found.name)(_interruptible(command))
    return app


def run(package: str, name: str, summary: str) -> None:
    """Run the command. Bad input is exit status 2, Ctrl-C is 130, and a closed pipe changes nothing."""
    sys.stdout.reconfigure(encoding="utf-8")  # type: ignore[union-attr]
    sys.stdout, sys.stderr = _Unbreakable(sys.stdout), _Unbreakable(sys.stderr)
    try:
        _interruptible(lambda: application(package, summary)(prog_name=name))()
    except InputError as error:
        _stop(f"{name}: {error}", 2)
    except OSError as error:
        _stop(f"{name}: {error.filename}: {error.strerror}" if error.filename else f"{name}: {error}", 2)


class _Unbreakable:
    """A stream that goes quiet once its reader, such as `head`, has left, so that the command can finish."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        attribute = getattr(self._stream, name)

        def quietly(*text: str) -> Any:
            try:
                return attribute(*text)
            except BrokenPipeError:
                os.dup2(os.open(os.devnull, os.O_WRONLY), self._stream.fileno())
                return attribute(*text)

        return quietly if name in ("write", "flush") else attribute


def _interruptible(command: Callable[..., Any]) -> Callable[..., None]:
    @functools.wraps(command)
    def wrapper(**options: Any) -> None:
        try:
            command(**options)
        except KeyboardInterrupt:
            _stop("Interrupted.", 130)

    return wrapper


def _stop(message: str, status: int) -> NoReturn:
    print(message, file=sys.stderr)
    sys.exit(status)


def _use_compile_cache() -> None:
    # JAX reads these when it is imported; a user's own values win.
    default = platformdirs.user_cache_path("jax-solvers") / "xla"
    folder = Path(os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", str(default)))
    os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")
    show = warnings.showwarning

    def drop_damaged_entries(message: Warning | str, *place: Any) -> None:
        """JAX compiles again after this warning, but stores nothing while the damaged entry is there.

        The warning names only the function, so each of that function's entries goes.
        """
        found = re.match(r"Error reading persistent compilation cache entry for '([\w.-]+)'", str(message))
        if not (found and os.access(folder, os.W_OK)):
            return show(message, *place)
        for entry in folder.glob(f"{found[1]}-*"):
            entry.unlink(missing_ok=True)

    warnings.showwarning = drop_damaged_entries  # type: ignore[assignment]
