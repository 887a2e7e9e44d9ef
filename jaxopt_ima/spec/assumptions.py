"""What a verdict of `check` rests on, in words, for the report and the JSON."""

from collections.abc import Iterator

from jaxopt_ima.spec.checker import plain
from jaxopt_ima.spec.planning import clock
from jaxopt_ima.spec.system import System


def assumptions(system: System) -> Iterator[str]:
    """Those that concern `system`, a sentence or two each."""
    tasks, nodes = system.tasks, system.nodes
    if tasks:
        yield (
            "Tasks run by preemptive fixed priority, for at most their wcet, and never suspend themselves. "
            "The wcet covers caches, interrupts and switches between tasks, and is the same on every node."
        )
        if tasks[0].priority is None:
            yield "No priorities are given: the shortest deadline runs first, and ties in the file's order."
        else:
            first = "smallest" if system.priority_order == "smallest-first" else "largest"
            yield f"The {first} priority runs first. Equal priorities delay each other, in any order."
        if any(task.period and not task.at_window for task in tasks):
            yield (
                "A task with `release: any`, the default, may arrive at any time, at least a period after "
                "its last arrival. That covers every `offset`."
            )
        if any(task.period and task.at_window for task in tasks):
            yield (
                "A task with `release: window` arrives `offset` after its partition's first window of a "
                "period opens, starting with the first period of a major frame."
            )
        if any(not task.period for task in tasks):
            yield (
                "A task without a period runs once. Unless it has `release: any`, it arrives `offset` after "
                "the first window of any one of its partition's periods opens."
            )
        for field, text in (("jitter", "is released late"), ("blocking", "waits for a less urgent one")):
            but = (
                f", beyond its `{field}`"
                if any(getattr(task, field) for task in tasks)
                else f": none states `{field}`"
            )
            yield f"No task {text}{but}."
        if not nodes:
            yield "With no nodes given, a partition gets one whole window, at the same place in each period."
    if nodes:
        yield "Each node is one processor. A partition runs only in its windows, and spare time is left idle."
        if lacking := _without(system, "switch"):
            yield f"A switch between partitions takes no time on {lacking}: no `switch` is stated."
        if lacking := _without(system, "tick"):
            yield f"Windows may start at any time on {lacking}: no `tick` is stated."
    if system.derives_frames:
        yield "Derived budgets are the least that suffice, unless they were spread or given."
        for node in {(node.tick, bool(node.switch)): node for node in nodes}.values():
            tick, shortest = clock(system, node)
            if not node.tick:
                yield f"Where no `tick` is stated, derived times are multiples of {plain(tick)}."
            if shortest > tick:
                yield f"Where no `switch` is stated, derived periods are at least {plain(shortest)}."
    if passed_up := system.passed_up:
        yield f"No partition states {' or '.join(passed_up)}, so each takes its tasks' sum."
    if system.chains:
        yield (
            "A chain's tasks arrive once in every period, sample their inputs as they start, and write as "
            "they finish. Its latency is the sum of their periods and response times, and of the `messages` "
            "from each to the next that cross nodes."
        )


def _without(system: System, field: str) -> str:
    names = [node.name for node in system.nodes if not getattr(node, field)]
    more = f" and {len(names) - 8} more" if names[8:] else ""
    return "any node" if len(names) == len(system.nodes) else ", ".join(names[:8]) + more
