"""A design's tasks as ARINC 653 processes, and what CREATE_PROCESS would refuse of them."""

from collections.abc import Iterator, Sequence
from fractions import Fraction

from jaxopt_ima.spec.checker import plain
from jaxopt_ima.spec.design import Design, Row
from jaxopt_ima.spec.system import Task

PRIORITIES = 239  # from MIN_PRIORITY_VALUE to MAX_PRIORITY_VALUE


def processes(design: Design, node: str, aperiodic: bool = False) -> list[Row]:
    """The node's rows of `task_results.csv`, each with its kind of `process` and the kernel's `objection`.

    A task with a period is a periodic process. Where the kernel would refuse that, it is an aperiodic one
    that a timer releases, if it states `release: any`, if `aperiodic` is set, or if its partition's
    period was derived, which is done for a release at any time.
    """
    here = [pair for pair in zip(design.system.tasks, design.task_rows()) if pair[1]["node"] == node]
    derived = {row.name for row in design.system.partitions if row.frame is None and row.period is None}
    for task, row in here:
        objection = next(_objections(design, task, row["partition"]), "") if task.period else ""
        free = not task.at_window and (aperiodic or task.release == "any" or row["partition"] in derived)
        row["process"] = "periodic" if task.period and not (objection and free) else "aperiodic"
        if objection and not free and not task.at_window:
            objection += "; or run it as an aperiodic process, and say so with `release: any` or --aperiodic"
        row["objection"] = "" if free else objection
    return [row for _, row in here]


def refusals(partition: str, rows: Sequence[Row]) -> list[str]:
    """Why a kernel would not create this partition's processes, with what to change."""
    found = [row["objection"] for row in rows if row["objection"]]
    if (count := max((row["priority"] for row in rows), default=0)) > PRIORITIES:
        found.append(
            f"{partition} needs {count} priorities, and ARINC 653 has {PRIORITIES}; let tasks share one"
        )
    return found


def _objections(design: Design, task: Task, partition: str) -> Iterator[str]:
    supply = design.supplies[partition]
    period, own = Fraction(task.period or 0), supply.period * supply.unit
    refused = f"ARINC 653's CREATE_PROCESS refuses {task.name} as a periodic process"
    if period % own:
        yield (
            f"{refused}: its period of {plain(period)} is no multiple of {plain(own)}, that of {partition}; "
            "change one of the two"
        )
    if task.due > period:
        yield f"{refused}: its deadline is longer than its period; shorten it"
    openings, _ = supply.arrivals(int(period / own) * supply.period) or ((), 0)
    if task.at_window and any(time * supply.unit % period for time in openings):
        yield (
            f"ARINC 653 releases {task.name} exactly a period apart, but the windows of {partition} open "
            "unevenly; give the node's partitions periods that divide one another, or windows of your own"
        )
