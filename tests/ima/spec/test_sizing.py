"""Derived budgets, periods and major frames, against brute force and against `check` itself."""

import itertools
import math
import random
from fractions import Fraction

import pytest

import jaxopt_ima as ima
from jaxsweep.errors import InputError


def on_one_node(groups, node, partitions=None, **rest):
    """The system and the allocation in which partition i holds the tasks `groups[i]`."""
    tasks = [{"name": f"t{i}_{j}", **task} for i, group in enumerate(groups) for j, task in enumerate(group)]
    rows = [{"name": f"p{i}", **(partitions or {}).get(i, {})} for i in range(len(groups))]
    system = ima.System(tasks=tasks, partitions=rows, nodes=[{"name": "n", **node}], **rest)
    holders = {task["name"]: "p" + task["name"][1:].split("_")[0] for task in tasks}
    return system, {"tasks": holders, "partitions": {row["name"]: "n" for row in rows}}


def least_budget(tasks, period, switch):
    """By a scan of every budget and every span. Deadlines are periods, and the shortest runs first."""
    tasks = sorted(tasks, key=lambda task: task["period"])

    def in_time(net, rank):
        return any(
            span // period * net + max(0, span % period - (period - net))
            >= sum(-(-span // task["period"]) * task["wcet"] for task in tasks[: rank + 1])
            for span in range(1, tasks[rank]["period"] + 1)
        )

    nets = range(1, period - switch + 1)
    return next(
        (net + switch for net in nets if all(in_time(net, rank) for rank in range(len(tasks)))), math.inf
    )


def packs(needs, taken=frozenset()):
    """Whether offsets give all one whole window a period; `needs` are (period, budget), shortest first."""
    if not needs:
        return True
    (period, budget), frame = needs[0], needs[-1][0]
    for offset in range(period - budget + 1):
        ticks = {begin + offset + tick for begin in range(0, frame, period) for tick in range(budget)}
        if not ticks & taken and packs(needs[1:], taken | ticks):
            return True
    return False


def harmonic_optimum(groups, switch, whole=True):
    periods = range(1, 1 + max(task["period"] for group in groups for task in group))
    choices = [[]]
    for group in groups:
        own = [
            (period, budget)
            for period in periods
            if (budget := least_budget(group, period, switch)) <= period
        ]
        choices = [
            [*old, new]
            for old in choices
            for new in own
            if all(max(new[0], p) % min(new[0], p) == 0 for p, _ in old)
        ]
    loads = sorted(
        (sum(Fraction(budget, period) for period, budget in needs), sorted(needs)) for needs in choices
    )
    return next((load for load, needs in loads if load <= 1 and (not whole or packs(needs))), None)


def random_groups(draw):
    def task():
        period = draw.choice([draw.randint(12, 60), 20, 30, 40, 60])
        return {"wcet": draw.randint(1, max(period // 10, 1)), "period": period}

    return [[task() for _ in range(draw.randint(1, 3))] for _ in range(draw.randint(1, 4))]


def test_the_load_is_never_above_the_harmonic_optimum_of_brute_force():
    draw, compared = random.Random(0), 0
    for _ in range(20):
        groups, switch = random_groups(draw), draw.randint(0, 1)
        design = ima.check(*on_one_node(groups, {"tick": 1, "switch": switch}))
        if optimum := harmonic_optimum(groups, switch):
            assert design.feasible
            assert design.loads["n"] <= optimum
            compared += 1
    assert compared > 15


def every_field(seed):
    draw = random.Random(seed)
    groups = [*random_groups(draw), []]
    for task in itertools.chain(*groups):
        task["period"] *= 2
        task |= draw.choice([{}, {}, {"jitter": 3}, {"blocking": 1}, {"deadline": task["period"] + 25}])
        if task["period"] % 20 == 0 and draw.random() < 0.4:
            task |= {"release": "window", "offset": draw.choice([0, 0, 3])}
    groups[0] += [{"wcet": 2, "deadline": 150}] * (draw.random() < 0.3)
    stated = {
        0: draw.choice([{}, {}, {"period": 20}, {"cap": 0.8}, {"frame": 8, "period": 20}, {"frame": 8}])
    }
    node = {"tick": draw.choice([0.5, 1]), "switch": draw.choice([0, 0.5])} | draw.choice(
        [{}, {}, {"frame": 40}]
    )
    return on_one_node(groups, node, stated)


def test_derived_times_keep_every_rule_and_no_budget_could_be_a_tick_less():
    feasible = 0
    for seed in range(40):
        system, allocation = every_field(seed)
        if not (design := ima.check(system, allocation)):
            assert system.partitions[0].frame or max(design.loads.values()) > 0.9, seed
            continue
        feasible, saved, tick = feasible + 1, design.saved(), float(system.nodes[0].tick)
        again = ima.check(system, saved)
        assert (again.feasible, again.finish, again.saved()) == (True, design.finish, saved)
        assert (
            ima.check(system, {key: saved[key] for key in saved if key != "budgets"}).finish == design.finish
        )
        assert design.budgets[system.partitions[-1].name].frame == 0
        for row in system.partitions[:-1]:
            budget = saved["budgets"][row.name]
            assert (row.period or budget["period"]) == budget["period"]
            if not row.frame:
                budgets = saved["budgets"] | {row.name: budget | {"frame": budget["frame"] - tick}}
                assert not ima.check(system, allocation | {"budgets": budgets, "frames": saved["frames"]}), (
                    seed
                )
    assert feasible > 28


def test_spreading_fills_the_cap_and_reaches_the_headroom_of_brute_force():
    groups = [[{"wcet": 2, "period": 20}], [{"wcet": 3, "period": 20}, {"wcet": 4, "period": 60}], []]
    system, allocation = on_one_node(
        groups, {"tick": 1, "switch": 1, "cap": 0.9}, {0: {"period": 20}, 1: {"period": 20}}
    )
    least = ima.check(system, allocation)
    spread = least.spread()

    def headroom(first):
        budgets = {"p0": {"frame": first}, "p1": {"frame": 18 - first}}
        return ima.check(system, allocation | {"budgets": budgets}).headroom

    assert (spread.feasible, spread.loads["n"], spread.budgets["p2"].frame) == (True, Fraction(9, 10), 0)
    assert spread.headroom == max(map(headroom, range(1, 18))) > least.headroom
    for design in filter(None, (ima.check(*every_field(seed)) for seed in range(8))):
        assert design.spread().feasible
        assert design.spread().headroom >= design.headroom


def test_with_no_tick_or_switch_the_periods_stay_sane_and_that_is_said():
    design = ima.check(*on_one_node([[{"wcet": 1, "period": 21}], [{"wcet": 7, "period": 47}]], {}))
    assert design.feasible
    assert all(period >= 5.25 and (frame * 100).denominator == 1 for frame, period in design.budgets.values())
    assert all(text in " ".join(design.assumptions) for text in ("multiples of 0.01", "at least 5.25"))


def test_tasks_that_run_once_get_their_sum_once_in_a_frame():
    groups = [[{"wcet": 2, "deadline": 9}, {"wcet": 3, "deadline": 30}], [{"wcet": 4, "deadline": 5}]]
    design = ima.check(*on_one_node(groups, {"tick": 1, "switch": 1}))
    assert (design.feasible, design.budgets) == (True, {"p0": (6, 30), "p1": (5, 30)})
    partitions = [{"name": "p", "frame": 2, "period": 20}, {"name": "q", "frame": 2, "period": 30}]
    system = ima.System(partitions=partitions, nodes=[{"name": "n"}, {"name": "idle"}])
    assert ima.check(system, {"partitions": {"p": "n", "q": "n"}}).frames == {"n": 60}


def test_the_period_of_a_partition_that_takes_no_time_binds_nothing():
    system, allocation = on_one_node(
        [[{"wcet": 2, "period": 20}], []], {"tick": 1, "frame": 20}, {1: {"period": 7}}
    )
    assert ima.check(system, ima.check(system, allocation).saved()).budgets["p1"] == (0, 7)
    assert ima.check(system, ima.check(system, allocation).saved())
    allocation["tasks"]["t0_0"] = "p1"
    assert [fault.rule for fault in ima.check(system, allocation).violations] == ["periods"]


def test_what_no_budget_can_serve_or_no_node_hold_breaks_a_rule():
    late = ima.check(*on_one_node([[{"wcet": 5, "period": 10, "deadline": 4}]], {"tick": 1}))
    full = ima.check(*on_one_node([[{"wcet": 6, "period": 10}]] * 2, {"tick": 1}))
    assert [[fault.rule for fault in design.violations] for design in (late, full)] == [
        ["deadline"],
        ["time"],
    ]
    assert [fault.rule for fault in ima.check(full.system, {}).violations] == ["unplaced", "unplaced"]
    with pytest.raises(InputError, match="can't be taken one by one"):
        ima.task_problem(full.system)


def test_a_certified_design_keeps_its_budgets_and_windows_unless_they_must_change():
    groups = [[{"wcet": 2, "period": 20}], [{"wcet": 2, "period": 20}], [{"wcet": 3, "period": 40}]]
    node = {"tick": 1, "switch": 1}
    certified = ima.check(*on_one_node(groups, node)).saved()

    def after(index, task):
        changed = [group + [task] * (at == index) for at, group in enumerate([*groups, []])]
        design = ima.check(*on_one_node(changed, node), origin=certified)
        assert design.feasible
        return {(row["name"], row["what"]) for row in design.changes}

    assert after(3, {"wcet": 2, "period": 40}) == set()
    assert after(0, {"wcet": 2, "period": 20}) == {("p0", "frame"), ("p0", "windows")}
    assert ("p1", "windows") in after(3, {"wcet": 1, "period": 5})


def test_the_generic_avionics_platform_needs_less_than_its_harmonic_optimum(shared):
    system = ima.load(shared / "ima/real/gap.yaml")
    hosts = {row.name: "mission_computer" for row in system.partitions}
    design = ima.check(
        system, {"tasks": {task.name: task.allowed[0] for task in system.tasks}, "partitions": hosts}
    )
    assert design.feasible
    assert design.loads["mission_computer"] <= 0.9494
