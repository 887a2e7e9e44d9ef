"""Time each feature beside its peers, and print a Markdown table.

    python -m scripts.benchmark [WORD ...]     # the cases whose names hold any WORD; all by default

Each case runs in a new process with no compile cache, so that its first call includes compilation.
"""

import argparse
import dataclasses
import json
import math
import os
import pkgutil
import re
import resource
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

from scripts import benchmarks
from scripts.benchmarks.harness import Row

HEADER = ["Work", "Solver", "First call, s", "Warm, s", "Peer ÷ ours", "Peak MB", "Quality"]
MARK = "row: "
JAX_CACHE = "JAX_COMPILATION_CACHE_DIR", "JAX_PERSISTENT_CACHE"


def cases() -> Iterator[str]:
    """Read, not imported: a new process would inherit this one's peak memory."""
    for path in sorted(Path(benchmarks.__path__[0]).glob("*.py")):
        names = re.findall(r"^def (case_\w+)", path.read_text(encoding="utf-8"), re.MULTILINE)
        yield from (f"{path.stem}:{name}" for name in names)


def run_here(case: str) -> None:
    """Print each row, with the most memory that this process or a command of it has held so far."""
    for row in pkgutil.resolve_name(f"{benchmarks.__name__}.{case}")():
        peak = max(
            resource.getrusage(who).ru_maxrss for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN)
        )
        megabytes = peak / (2**20 if sys.platform == "darwin" else 2**10)
        print(MARK + json.dumps([dataclasses.asdict(row), megabytes]), flush=True)


def run_apart(case: str) -> bool:
    """Print the case's lines of the table, and say whether it ran to its end."""
    ours: dict[str, float] = {}
    environment = {name: value for name, value in os.environ.items() if not name.startswith(JAX_CACHE)}
    line = [sys.executable, "-m", "scripts.benchmark", "--case", case]
    with subprocess.Popen(line, stdout=subprocess.PIPE, text=True, env=environment) as process:
        for printed in process.stdout or ():
            if printed.startswith(MARK):
                fields, megabytes = json.loads(printed.removeprefix(MARK))
                print_row(cells(Row(**fields), megabytes, ours))
    if process.returncode:
        print(f"{case} failed", file=sys.stderr)
    return not process.returncode


def cells(row: Row, megabytes: float, ours: dict[str, float]) -> list[str]:
    work = "" if row.work in ours else row.work
    ratio = f"{row.warm / ours[row.work]:.3g}" if row.peer and row.work in ours else ""
    ours.setdefault(row.work, row.warm)
    memory = "" if row.peer else f"{megabytes:.0f}"
    first = "" if math.isnan(row.first) else f"{row.first:.3g}"
    return [work, row.solver, first, f"{row.warm:.3g}", ratio, memory, row.quality]


def print_row(texts: list[str]) -> None:
    print("| " + " | ".join(texts) + " |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("words", nargs="*")
    parser.add_argument("--case", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.case:
        return run_here(arguments.case)
    chosen = [case for case in cases() if any(word in case for word in arguments.words or [""])]
    print_row(HEADER)
    print_row(["---"] * len(HEADER))
    if not all([run_apart(case) for case in chosen]):  # noqa: C419 (every case runs, whichever fails)
        sys.exit(1)


if __name__ == "__main__":
    main()
