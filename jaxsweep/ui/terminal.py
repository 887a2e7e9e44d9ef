"""Tables and progress for people. Users' text is never read as markup."""

import contextlib
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

Advance = Callable[[float], None]
LOG_INTERVAL = 10.0  # seconds between lines when standard error is a file


def print_table(title: str, header: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    """Print a table on standard output. Floats get five significant digits; nothing is cut off."""
    from rich import box
    from rich.console import Console
    from rich.table import Table

    table = Table(box=box.SIMPLE_HEAD, show_edge=False)
    for heading in header:
        table.add_column(heading, overflow="fold")
    for row in rows:
        table.add_row(*(f"{cell:.5g}" if isinstance(cell, float) else str(cell) for cell in row))
    console = Console(markup=False, emoji=False, highlight=False, width=None if sys.stdout.isatty() else 200)
    console.print(title, style="bold")
    console.print(table)
    console.print()


@contextlib.contextmanager
def progress_bar(description: str, total: float, *, unit: str = "", show: bool = True) -> Iterator[Advance]:
    """Yield `advance(amount)`. Shows rate and time left on standard error: a bar, or a line now and then."""
    if not show:
        yield lambda amount: None
        return
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TextColumn

    start = logged = time.monotonic()
    done = 0.0
    console = Console(stderr=True)
    columns = TextColumn("{task.description}", markup=False), BarColumn(), TextColumn("{task.fields[pace]}")
    bar = Progress(*columns, console=console, transient=True, redirect_stdout=False)
    task = bar.add_task(description, total=total, pace="")

    def advance(amount: float) -> None:
        nonlocal done, logged
        done, now = done + amount, time.monotonic()
        if not done:
            return
        rate = done / max(now - start, 1e-9)
        pace = f"{done:,.0f} of {total:,.0f} {unit}, {rate:,.1f}/s, {max(total - done, 0) / rate:,.0f} s left"
        bar.update(task, completed=done, pace=pace)
        if not console.is_terminal and now - logged > LOG_INTERVAL:
            logged = now
            print(f"{description}: {pace}", file=sys.stderr, flush=True)

    with bar if console.is_terminal else contextlib.nullcontext():
        yield advance
