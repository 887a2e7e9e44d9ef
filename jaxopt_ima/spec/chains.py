"""The latency of chains of tasks that sample their inputs: Σ (T + R), plus messages (Davare et al.)."""

import collections
import itertools
from collections.abc import Iterator, Mapping
from fractions import Fraction
from typing import Any

from jaxopt_ima.spec.checker import Violation, plain
from jaxopt_ima.spec.supply import Supply
from jaxopt_ima.spec.system import System, Task


def transit(system: System, allocation: Mapping[str, Any]) -> dict[str, Fraction]:
    """By chain, the delays of the messages from each task to the next that cross nodes."""
    holders, hosts = allocation.get("tasks", {}), allocation.get("partitions", {})
    delays: dict[tuple[str, str], Fraction] = collections.defaultdict(Fraction)
    for row in system.messages if system.chains else ():
        if hosts.get(holders.get(row.source)) != hosts.get(holders.get(row.to)):
            delays[row.source, row.to] += Fraction(row.delay)
    return {
        row.name: sum(map(delays.__getitem__, itertools.pairwise(row.tasks)), Fraction(0))
        for row in system.chains
    }


def sampling_wait(task: Task, supply: Supply | None) -> Fraction:
    """The longest time between two arrivals: the period, unless it follows windows that open unevenly."""
    period = Fraction(task.period or 0)
    if not supply or not period or not task.at_window or period % (supply.period * supply.unit):
        return period
    times, repeat = supply.arrivals(int(period / supply.unit)) or ((), 0)
    return (
        max(later - earlier for earlier, later in itertools.pairwise([*times, times[0] + repeat]))
        * supply.unit
    )


def late_chains(system: System, latencies: Mapping[str, Fraction | None]) -> Iterator[Violation]:
    for chain in system.chains:
        latency, due = latencies[chain.name], Fraction(chain.deadline)
        if latency is None:
            yield Violation(
                "chain", (chain.name,), None, None, f"{chain.name} holds a task that may never finish"
            )
        elif latency > due:
            text = f"{chain.name} takes up to {plain(latency)}, {plain(latency - due)} more than its deadline"
            yield Violation("chain", (chain.name,), None, latency - due, text, float(1 - due / latency))
