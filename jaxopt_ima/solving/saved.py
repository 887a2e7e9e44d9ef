"""Designs that users hand in: an allocation, or the whole solution that `solve` saved."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from jaxopt_ima.formats.allocations import read_windows, validated
from jaxopt_ima.formats.documents import read_document
from jaxopt_ima.formats.sheets import TEXT_TABLES, WORKBOOKS
from jaxopt_ima.solving.choice import allocation_of, choose
from jaxopt_ima.solving.solution import LevelSolution, Point, Solution
from jaxopt_ima.spec.design import Allocation, Design
from jaxopt_ima.spec.level import LEVELS
from jaxopt_ima.spec.system import System
from jaxsweep.errors import InputError
from jaxsweep.files import StrPath


def check(
    system: System,
    allocation: Mapping[str, Any] | StrPath,
    *,
    windows: StrPath | None = None,
    origin: Mapping[str, Mapping[str, Any]] | None = None,
    max_moves: int | None = None,
) -> Design:
    """Verify an allocation in exact arithmetic, with no use of the kernels.

    Args:
        system: As `load` gives it.
        allocation: `{"tasks": {"t1": "p5"}, "partitions": {"p1": "n2"}}`, or a file that holds one. What it
            leaves out counts as a broken rule; a name that the system lacks raises InputError. Its
            `windows` are analysed as they are, and built as `solve` builds them if it has none.
        windows: A table with the columns node, partition, start and duration, to analyse in their place.
        origin: An earlier allocation, to count moves from.
        max_moves: How many tasks and partitions may lie elsewhere than in `origin`.

    Returns:
        A Design, which is true if every rule holds. Its times are in the system's unit.

    >>> import jaxopt_ima as ima
    >>> tasks = [{"name": "t1", "wcet": 3, "deadline": 2}]
    >>> system = ima.System(tasks=tasks, partitions=[{"name": "p1", "frame": 5}])
    >>> ima.check(system, {"tasks": {"t1": "p1"}}).violations[0].message
    't1 finishes at 3 in p1, 1 after its deadline'
    """
    if isinstance(allocation, Mapping):
        places = validated(system, allocation, "allocation")
    else:
        places, _ = read_allocation(system, allocation)
    return Design(
        system, read_windows(system, Path(windows), places) if windows else places, origin or {}, max_moves
    )


def read_allocation(
    system: System, path: StrPath, picks: Mapping[str, str] | None = None, *, earlier: bool = False
) -> tuple[Allocation, Solution | None]:
    """The allocation in a file, and the fronts if the file is a saved solution; `picks` chooses among them.

    An `earlier` allocation may name what the system no longer has.
    """
    if Path(path).suffix.lower() in (*TEXT_TABLES, *WORKBOOKS) and not picks:
        return read_windows(system, Path(path), {}), None
    document, solution = read_document(Path(path)), None
    if any(isinstance(part, dict) and isinstance(part.get("front"), list) for part in document.values()):
        try:
            solution = _solution(document)
            saved = {kind: str(number) for kind, number in document.get("picked", {}).items()}
        except (AttributeError, KeyError, TypeError, ValueError, ZeroDivisionError) as error:
            raise InputError(f"{path}: not a solution as `solve` saves it ({error!r})") from None
        chosen = choose(solution, {**saved, **(picks or {})})
        # The saved pick has its windows, which a later version might build otherwise.
        design = document.get("design") if chosen == choose(solution, saved) else None
        design = design if isinstance(design, dict) else allocation_of(solution, chosen)
        document = {"version": document.get("version", 1), **design}
    elif picks:
        raise InputError(f"{path}: --pick needs the fronts in a solution.json, and this is one allocation")
    return validated(system, document, str(path), earlier=earlier), solution


def _solution(document: Mapping[str, Any]) -> Solution:
    def level(kind: str) -> LevelSolution | None:
        if (part := document.get(kind)) is None:
            return None
        periodic = any("headroom" in point for point in part["front"])
        front = tuple(
            Point(
                float(point["utilization"]),
                1 / float(point["headroom"]) if periodic else float(point[LEVELS[kind].cost_name]),
                dict(point["allocation"]),
                point.get("design"),
                int(point.get("changes", 0)),
            )
            for point in part["front"]
        )
        return LevelSolution(kind, part["status"], str(part.get("method", "")), front, periodic=periodic)

    return Solution(level("tasks"), level("partitions"))
