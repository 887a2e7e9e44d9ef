"""Hand a node's spare time to the derived budgets, so that the least headroom is largest."""

import dataclasses
from fractions import Fraction

from jaxopt_ima.spec.budgets import Workload
from jaxopt_ima.spec.given import NodePlan
from jaxopt_ima.spec.planning import Planner
from jaxopt_ima.spec.response import TaskTiming, headroom
from jaxopt_ima.spec.windows import Reservation

PRECISION = 1024  # the common headroom is bisected to one part in this many


def spread(planner: Planner) -> dict[str, NodePlan]:
    """The `planner`'s plans with the same periods and larger budgets, up to each node's `cap`."""
    plans = dict(planner.plans)
    for name in plans:
        plans[name] = _spread_node(planner, name, plans)
    return plans


def _spread_node(planner: Planner, name: str, plans: dict[str, NodePlan]) -> NodePlan:
    node, least = planner.nodes[name], plans[name]
    kept = {window.partition for window in least.kept}
    rows = [row for row in planner.rows[name] if planner.derived(row) and row.name not in kept]
    workloads = {row.name: planner.workload(node, row, False) for row in rows if planner.held[row.name]}
    accepts, unit, tick = planner.acceptor(name, plans), planner.unit, planner.clocks[name][0]
    if not workloads or not accepts(least):
        return least

    def factors(plan: NodePlan) -> dict[str, Fraction]:
        return {key: headroom(own.tasks, planner.supply(node, plan, key)) for key, own in workloads.items()}

    def better(plan: NodePlan, budgets: dict[str, Reservation]) -> NodePlan | None:
        """The plan with those budgets, if it holds and its headrooms, the least first, are no smaller."""
        other = planner.replanned(node, plan, plan.budgets | budgets)
        return (
            other
            if accepts(other) and sorted(factors(other).values()) >= sorted(factors(plan).values())
            else None
        )

    # Water filling: first the highest headroom that all can reach, then what is left to whoever has least.
    best, low = least, PRECISION
    high = int(PRECISION * min(Fraction(t.deadline, t.wcet) for own in workloads.values() for t in own.tasks))
    while high - low > low // PRECISION:
        middle, budgets = (low + high) // 2, {}
        for key, workload in workloads.items():
            frame, period = (int(time / unit) * PRECISION for time in best.budgets[key])
            budgets[key] = best.budgets[key]._replace(
                frame=_grown(workload, middle).least(period, frame) * unit / PRECISION
            )
        found = better(best, budgets)
        best, low, high = (found, middle, high) if found else (best, low, middle)
    steps = {
        key: max(
            (Fraction(node.cap) - best.load) * best.budgets[key].period // (4 * len(workloads) * tick), 1
        )
        for key in workloads
    }
    while steps:
        key = min(steps, key=factors(best).__getitem__)
        old = best.budgets[key]
        if found := better(best, {key: old._replace(frame=old.frame + steps[key] * tick)}):
            best = found
        elif half := steps.pop(key) // 2:
            steps[key] = half
    return best


def _grown(workload: Workload, factor: int) -> Workload:
    """In a unit that is PRECISION times finer, with execution times of `factor` / PRECISION as much."""
    finer = (TaskTiming(*(time and time * PRECISION for time in task)) for task in workload.tasks)  # type: ignore[arg-type]
    tasks = tuple(task._replace(wcet=task.wcet // PRECISION * factor) for task in finer)
    tick, switch = workload.tick * PRECISION, workload.switch * PRECISION
    return dataclasses.replace(workload, tasks=tasks, tick=tick, switch=switch, cap=Fraction(1))
