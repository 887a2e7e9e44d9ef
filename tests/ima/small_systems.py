"""Random systems that are small enough for brute force, with every kind of rule. About half are feasible."""

import dataclasses
import itertools
import random

from jaxopt_ima import System
from jaxopt_ima.spec.checker import evaluate
from jaxopt_ima.spec.level import partition_level, task_level


def small_system(seed, tasks=5, partitions=3, nodes=2, replicas=False):
    draw = random.Random(seed)
    periodic, huge = draw.random() < 0.4, draw.choice([1, 1, 10**20])

    def memory(low, high):
        return draw.randint(low * huge, high * huge)

    def names(letter, count, size):
        return [f"{letter}{index}" for index in draw.sample(range(count), min(size, count))]

    rows = {
        "tasks": [{"wcet": draw.randint(1, 8) / 2, "memory": memory(1, 9)} for _ in range(tasks)],
        "partitions": [{"frame": draw.randint(4, 11), "memory": memory(9, 25)} for _ in range(partitions)],
        "nodes": [
            {
                "frame": draw.choice([12, 24, 24, 48]),
                "memory": memory(12 * partitions // nodes, 35 * partitions // nodes),
            }
            for _ in range(nodes)
        ],
    }
    priorities = draw.random() < 0.3
    for task in rows["tasks"]:
        task["deadline"] = draw.randint(3, 9)
        if periodic:
            task["period"] = draw.choice([12, 15, 20, 24, 31])
            task["deadline"] = task["period"] - draw.randint(0, 3)
        if priorities:
            task["priority"] = draw.randint(0, 5)
    for partition in rows["partitions"]:
        if periodic and draw.random() < 0.9:
            partition["period"] = draw.choice([12, 12, 12, 12, 16, 24])
    for table, holders in (("tasks", "partitions"), ("partitions", "nodes"), ("nodes", None)):
        for index, row in enumerate(rows[table]):
            row["name"] = f"{table[0]}{index}"
            if holders and draw.random() < 0.2:
                row["allowed"] = names(holders[0], len(rows[holders]), draw.randint(1, 2))
            if table != "tasks" and draw.random() < 0.2:
                row["cap"] = 0.8
    for rule in ("separate", "together"):
        groups = [names("t", tasks, draw.choice([2, 2, 3])), names("t", tasks, 2), names("p", partitions, 2)]
        rows[rule] = [group for group in groups if len(group) > 1 and draw.random() < 0.3]
    rows["replicas"] = [names("t", tasks, 2) for _ in range(2 * replicas)]
    rows["delays"] = [
        {"from": f"p{first}", "to": f"p{second}", "delay": draw.randint(0, 9)}
        for first, second in itertools.permutations(range(partitions), 2)
        if draw.random() < 0.5
    ]
    return System.model_validate({**rows, "weights": {"tasks": draw.choice([0.5, 0.3, 1])}})


def small_level(seed):
    """Tasks for an even seed and partitions for an odd one; a quarter have an origin and a limit on moves."""
    draw = random.Random(-seed)
    level = partition_level(small_system(seed, 1, 5, 3)) if seed % 2 else task_level(small_system(seed))
    if draw.random() < 0.25:
        origin = tuple(draw.randrange(-1, len(level.bins)) for _ in level.items)
        level = dataclasses.replace(level, origin=origin, max_moves=draw.randint(0, 3))
    return level


def every_feasible(level):
    rows = level.allowed or [[True] * len(level.bins)] * len(level.items)
    allocations = itertools.product(*(itertools.compress(itertools.count(), row) for row in rows))
    return [found for allocation in allocations if (found := evaluate(level, allocation)).feasible]


def pareto(evaluations):
    points = {(found.utilization, found.cost) for found in evaluations}
    return sorted(p for p in points if not any(q != p and q[0] <= p[0] and q[1] <= p[1] for q in points))
