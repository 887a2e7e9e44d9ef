"""What a partition is supplied with: on a given node, or while its node is not yet known."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Iterator
from fractions import Fraction
from typing import TYPE_CHECKING

from jaxopt_ima.spec.supply import Fluid, Supply, common_unit, whole_units
from jaxopt_ima.spec.windows import MajorFrame, Reservation, build_frame, reservation_on

if TYPE_CHECKING:  # the kernels import this module, and must not need pydantic
    from jaxopt_ima.spec.system import Node, Partition, System

Option = tuple[Fraction, Fraction, Fraction]  # a partition's frame and period on a node, and the switch


def supplies_on(system: System, node: int, partitions: Iterable[int]) -> dict[int, Supply] | None:
    """What `check` builds for these `partitions` on `node`, all by index; None if they have no table."""
    host, rows = system.nodes[node], {index: system.partitions[index] for index in sorted(partitions)}
    budgets = tuple((row.name, reservation_on(host, row)) for row in rows.values())
    frame = built_frame(Fraction(host.frame or 0), Fraction(host.switch), budgets)
    return None if frame is None else {index: frame.supplies[row.name] for index, row in rows.items()}


@functools.lru_cache(4096)
def built_frame(
    length: Fraction, switch: Fraction, budgets: tuple[tuple[str, Reservation], ...]
) -> MajorFrame | None:
    """`build_frame`, remembered: a search asks for the same nodes again and again."""
    return build_frame(length, switch, dict(budgets))


def assumed_supplies(system: System, best: bool = True) -> list[Supply]:
    """For each partition one whole window a period, on the `best` node that may hold it, or the worst."""

    def rate(option: Option) -> tuple[Fraction, Option]:
        frame, period, switch = option
        return (frame - switch) / period, option

    return [Supply.whole(*(max if best else min)(options, key=rate)) for options in _options(system)]


def ideal_supplies(system: System) -> list[Supply]:
    """For each partition a supply that no table of its budget beats, for proofs.

    That is its rate without breaks; or the whole processor, where a task may be released with its window.
    """
    phased = {task.allowed for task in system.tasks if task.at_window}
    names = {name for allowed in phased for name in allowed or ()}
    supplies: list[Supply] = []
    for partition, options in zip(system.partitions, _options(system)):
        frames, periods, switches = zip(*options)
        times = max(frames), min(periods), max(max(frames) - min(switches), Fraction(0))
        unit = common_unit(times)
        budget, period, usable = whole_units(times, unit)
        total = period if None in phased or partition.name in names else min(usable, period)
        supplies.append(Fluid(unit, budget, period, usable, period, ((0, total),) * (total > 0), (0,)))
    return supplies


def _options(system: System) -> Iterator[set[Option]]:
    """For each partition, what it would get on each kind of node that may hold it."""

    def kinds(nodes: Iterable[Node]) -> list[Node]:
        return list({(node.frame, node.tick, node.switch): node for node in nodes}.values())

    def on(nodes: list[Node], partition: Partition) -> set[Option]:
        found = {(*reservation_on(node, partition), Fraction(node.switch)) for node in nodes}
        frame = Fraction(partition.frame or 0)
        alone = frame, Fraction(partition.period or frame), Fraction(0)
        return {option for option in found if option[0] <= option[1]} or found or {alone}

    by_name, anywhere = {node.name: node for node in system.nodes}, kinds(system.nodes)
    for row in system.partitions:
        yield on(kinds(map(by_name.__getitem__, row.allowed)) if row.allowed else anywhere, row)
