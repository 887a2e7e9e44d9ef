"""Seeded systems of any size, with a planted solution: the allocation is drawn, then limits fitted to it."""

import math
import random
from collections.abc import Sequence
from typing import Any

from jaxopt_ima.spec.consistency import MAX_ROWS
from jaxopt_ima.spec.system import System
from jaxopt_ima.spec.unsized import planted_unsized
from jaxsweep.errors import InputError

Row = dict[str, Any]

# Enough of each rule to bind, and few enough to leave the search a choice.
ROWS_PER_PAIR = {"separate": 4, "together": 12, "replicas": 20}
LINKS_PER_PARTITION = 8  # on average, so that the graph of delays stays sparse at any size
RESTRICTED_SHARE, OPEN_SHARE = 0.15, 0.4  # of the items that get `allowed`, and of the bins that it lists
CAPPED_SHARE, CAP_PERCENT = 0.25, 80


def generate(
    seed: int,
    tasks: int = 60,
    partitions: int = 10,
    nodes: int = 4,
    *,
    slack: float = 0.25,
    periodic: bool = False,
    rules: bool = False,
    unsized: bool = False,
) -> System:
    """A feasible system in which about `slack` of each partition's and node's time and memory is spare.

    It has deadlines, `separate` pairs and delays. Times are in ms and memory in KiB.

    Args:
        seed: The same seed and sizes give the same system.
        tasks, partitions, nodes: How many of each. With no tasks, or no nodes, that level is left out.
        slack: The spare share, at least 0 and below 1.
        periodic: Gives the tasks harmonic periods.
        rules: Adds `together`, `allowed`, `replicas` and `cap`.
        unsized: Periodic tasks with messages and chains, and no frame or period for partitions and nodes.
            The tasks then use 1 − `slack` of the nodes' time, or less where that would not fit.

    >>> import jaxopt_ima as ima
    >>> len(ima.generate(0, tasks=12, partitions=4, nodes=2).tasks)
    12
    """
    return System.model_validate(planted(seed, tasks, partitions, nodes, slack, periodic, rules, unsized)[0])


def planted(
    seed: int,
    tasks: int,
    partitions: int,
    nodes: int,
    slack: float,
    periodic: bool,
    rules: bool,
    unsized: bool = False,
) -> tuple[Row, dict[str, dict[str, str]]]:
    """The content of a system file, and the allocation that it was built around."""
    for name, count, least in (("tasks", tasks, 0), ("partitions", partitions, 1), ("nodes", nodes, 0)):
        if not least <= count <= MAX_ROWS[name]:
            raise InputError(f"{name} must be from {least} to {MAX_ROWS[name]:,}, not {count}")
    if not tasks and not nodes:
        raise InputError("a system needs tasks or nodes")
    if not 0 <= slack < 1:
        raise InputError(f"slack is a share, at least 0 and below 1, such as 0.05; not {slack}")
    draw = random.Random(seed)
    if unsized:
        if not tasks or not nodes:
            raise InputError("budgets are derived only in a system with tasks and nodes")
        found, places = planted_unsized(draw, tasks, partitions, nodes, slack)
        holders, hosts = ([int(name[1:]) - 1 for name in places[kind].values()] for kind in places)
        _add_rules(draw, found, holders, hosts, rules, links=False)
        return {field: value for field, value in found.items() if value}, places
    task_rows = [_item(draw, f"t{index + 1}", "wcet", 1) for index in range(tasks)]
    partition_rows = [_item(draw, f"p{index + 1}", "frame", 5) for index in range(partitions)]
    node_rows = [_item(draw, f"n{index + 1}", "frame", 25) for index in range(nodes)]
    holders = _fill(draw, task_rows, "wcet", partition_rows, slack, rules)
    hosts = _fill(draw, partition_rows, "frame", node_rows, slack, rules) if nodes else []
    if periodic:
        _give_periods(draw, task_rows, partition_rows, node_rows, slack)
    else:
        _give_deadlines(draw, task_rows, holders, slack)

    system: Row = {"version": 1, "tasks": task_rows, "partitions": partition_rows, "nodes": node_rows}
    system["units"] = {"time": "ms", "memory": "KiB"}
    levels = _add_rules(draw, system, holders, hosts, rules, links=True)
    allocation = {
        level: {row["name"]: bin_rows[bin_]["name"] for row, bin_ in zip(rows, bins)}
        for level, (rows, bins, bin_rows) in zip(("tasks", "partitions"), levels)
    }
    return {field: value for field, value in system.items() if value}, allocation


def _add_rules(
    draw: random.Random, system: Row, holders: list[int], hosts: list[int], rules: bool, links: bool
) -> list[Any]:
    """Add what the planted allocation keeps. Returns each level's items, their bins, and the bins' rows."""
    task_rows, partition_rows, node_rows = (system[table] for table in ("tasks", "partitions", "nodes"))
    levels = [(task_rows, holders, partition_rows), (partition_rows[: len(hosts)], hosts, node_rows)]
    system["separate"] = [pair for rows, bins, _ in levels for pair in _pairs(draw, rows, bins, "separate")]
    sparse = LINKS_PER_PARTITION / len(partition_rows)
    linked = [(a, b) for a in range(len(hosts)) for b in range(a) if links and draw.random() < sparse]
    system["delays"] = [
        {"from": f"p{b + 1}", "to": f"p{a + 1}", "delay": draw.randint(5, 180)} for a, b in linked
    ]
    if rules:
        system["together"] = [p for rows, bins, _ in levels for p in _pairs(draw, rows, bins, "together")]
        ends = [hosts[holder] for holder in holders] if hosts else holders
        system["replicas"] = _pairs(draw, task_rows, ends, "replicas")
        for rows, bins, bin_rows in levels:
            for row, own in zip(rows, bins):
                if draw.random() < RESTRICTED_SHARE:
                    kept = [i for i in range(len(bin_rows)) if i == own or draw.random() < OPEN_SHARE]
                    row["allowed"] = [bin_rows[index]["name"] for index in kept]
    return levels


def _item(draw: random.Random, name: str, time: str, scale: int) -> Row:
    """A bin keeps these sizes only if it stays empty."""
    return {"name": name, time: draw.randint(scale, 9 * scale), "memory": draw.randint(8 * scale, 60 * scale)}


def _fill(
    draw: random.Random, items: list[Row], time: str, bins: list[Row], slack: float, caps: bool
) -> list[int]:
    """Deal the items to the bins, some of which are larger than others, and size each bin to its load."""
    sizes = [draw.uniform(1, 2) for _ in bins]
    places = [*range(len(bins)), *draw.choices(range(len(bins)), sizes, k=len(items))][: len(items)]
    draw.shuffle(places)
    held: list[list[Row]] = [[] for _ in bins]
    for item, place in zip(items, places):
        held[place].append(item)
    for bin_, members in zip(bins, held):
        if not members:
            continue
        percent = CAP_PERCENT if caps and draw.random() < CAPPED_SHARE else 100
        for demand, capacity in ((time, "frame"), ("memory", "memory")):
            usable = round(sum(item[demand] for item in members) / (1 - slack))
            bin_[capacity] = -(-usable * 100 // percent)
        if percent < 100:
            bin_["cap"] = percent / 100
    return places


def _give_deadlines(draw: random.Random, tasks: list[Row], holders: Sequence[int], slack: float) -> None:
    """Deadlines that some order meets are met in deadline order too."""
    clocks = dict.fromkeys(holders, 0)
    for index in draw.sample(range(len(tasks)), len(tasks)):
        clocks[holders[index]] += tasks[index]["wcet"]
        finish = clocks[holders[index]] / (1 - slack)
        tasks[index]["deadline"] = math.ceil(finish + draw.uniform(0, 100 * slack))


def _give_periods(
    draw: random.Random, tasks: list[Row], partitions: list[Row], nodes: list[Row], slack: float
) -> None:
    """Every partition gets one period, and each task a power of two of it: any load up to 100% is in time."""
    longest = max(row["frame"] for row in partitions)
    period = max([longest, *(node["frame"] for node in nodes)]) if nodes else round(longest / (1 - slack))
    for row in partitions:
        row["period"] = period
    for node in nodes:
        # The node's frame must be a multiple of the period, so `cap` holds it to its former share.
        percent = math.ceil(node["frame"] * node.pop("cap", 1) * 100 / period)
        node.update(frame=2 * period, memory=-(-node["memory"] * 100 // percent), cap=percent / 100)
    for task in tasks:
        multiple = 2 ** draw.randrange(4)
        task.update(wcet=task["wcet"] * multiple, period=period * multiple)


def _pairs(draw: random.Random, rows: Sequence[Row], bins: Sequence[int], rule: str) -> list[list[str]]:
    """Pairs of names for which the allocation `bins` keeps `rule`."""
    wanted, found, apart = -(-len(rows) // ROWS_PER_PAIR[rule]), set[tuple[int, int]](), rule != "together"
    for _ in range(wanted * 4 * (max(bins, default=0) + 1)):
        first, second = sorted(draw.choices(range(len(rows)), k=2))
        if first != second and (bins[first] != bins[second]) == apart:
            found.add((first, second))
        if len(found) == wanted:
            break
    return [[rows[first]["name"], rows[second]["name"]] for first, second in sorted(found)]
