"""The timing analysis against a simulation, another library, and its own definition of headroom."""

import random
from fractions import Fraction

import numpy as np
import pytest
from response_time_analysis import fp, model

import jaxopt_ima as ima
from jaxopt_ima.spec import busy_windows, response
from jaxopt_ima.spec.response import TaskTiming, headroom, in_time, response_times
from jaxopt_ima.spec.supply import Fluid, Supply
from tests.ima.simulation import usable_ticks, worst_response

FRAME = 12


def random_partition(seed):
    """Up to four tasks with every field, and a table that may be split and uneven."""
    draw = random.Random(seed)
    period, switch = draw.choice([4, 6, 6, 12]), draw.choice([0, 0, 1])
    windows = []
    for begin in range(0, FRAME, period):
        cuts = sorted(draw.sample(range(period + 1), 2 if period == 4 or draw.random() < 0.5 else 4))
        if not windows or draw.random() < 0.5:
            shape = [(start, min(end + switch, period) - start) for start, end in zip(cuts[::2], cuts[1::2])]
        windows += [(begin + start, duration) for start, duration in shape]
    tasks = []
    for index in range(draw.randint(1, 4)):
        task = {"name": f"t{index}", "wcet": draw.randint(1, 2), "priority": draw.randint(1, 3)}
        task |= {"deadline": draw.randint(8, 45), "release": draw.choice(["any", "window"])}
        if draw.random() < 0.8:
            task["period"] = (
                period * draw.randint(1, 24 // period) if task["release"] == "window" else draw.randint(5, 24)
            )
        for field, most in (("jitter", 9), ("blocking", 2), ("offset", 14 * (task["release"] == "window"))):
            task[field] = draw.randint(0, most) * (draw.random() < 0.4)
        tasks.append(task)
    return tasks, windows, period, switch


def checked(tasks, windows, period, switch):
    partitions = [{"name": "p", "frame": 1, "period": period}]
    nodes = [{"name": "n", "frame": FRAME, "switch": switch, "tick": 1}]
    rows = [{"partition": "p", "start": start, "duration": duration} for start, duration in windows]
    allocation = {
        "tasks": {task["name"]: "p" for task in tasks},
        "partitions": {"p": "n"},
        "windows": {"n": rows},
    }
    return ima.check(ima.System(tasks=tasks, partitions=partitions, nodes=nodes), allocation)


def test_response_times_equal_a_simulation_of_the_worst_case(seeds=range(70)):
    compared = beyond_period = 0
    for seed in seeds:
        tasks, windows, period, switch = random_partition(seed)
        design = checked(tasks, windows, period, switch)
        for task in tasks:
            others = [other for other in tasks if other is not task and other["priority"] >= task["priority"]]
            simulated, found = (
                worst_response(task, others, windows, FRAME, period, switch),
                design.finish[task["name"]],
            )
            if found is not None and found <= task["deadline"]:
                assert found == simulated, (seed, task)
                compared, beyond_period = compared + 1, beyond_period + (found > task.get("period", found))
            elif found is not None and found < 50:
                assert found == simulated, (seed, task)
    assert compared > 80
    assert beyond_period > 5


def test_headroom_is_the_largest_factor_that_keeps_every_deadline(seeds=range(150)):
    def holds(level, factor):
        supply = level.timing.supplies[0]
        tasks = [
            TaskTiming(*(time and time * factor.denominator for time in task))._replace(
                wcet=task.wcet * factor.numerator
            )
            for task in (level.timing.tasks[index] for index in level.timing.order)
        ]
        return in_time(tasks, supply.rescaled(supply.unit / factor.denominator))

    for seed in seeds:
        design = checked(*random_partition(seed))
        if factor := design.headroom:
            level = design.levels["tasks"][0]
            assert holds(level, factor), seed
            assert not holds(level, factor + Fraction(1, 10**6)), seed
            assert (factor >= 1) == all(slack is not None and slack >= 0 for slack in design.slack.values())


@pytest.mark.parametrize("whole_processor", [True, False])
def test_response_times_agree_with_the_analysis_verified_in_prosa(whole_processor):
    """It has jitter, ties and long deadlines, and counts from the release. Its supply is below ours."""
    draw, compared = random.Random(3), 0
    for _ in range(60):
        budget, period = (10, 10) if whole_processor else (draw.randint(5, 9), 10)
        rows = [
            (draw.randint(1, 5), draw.randint(8, 40), draw.randint(0, 2), draw.choice([0, 0, 5]))
            for _ in range(4)
        ]
        rows.sort(key=lambda row: row[2])
        ours = response_times(
            [TaskTiming(wcet, every, 10**4, rank, jitter) for wcet, every, rank, jitter in rows],
            Supply.whole(Fraction(budget), Fraction(period)).rescaled(Fraction(1)),
        )
        theirs = [
            model.Task(
                model.PeriodicWithJitter(every, jitter),
                model.FullyPreemptive(model.WCET(wcet)),
                model.Deadline(10**4 + index),
                model.Priority(9 - rank),
            )
            for index, (wcet, every, rank, jitter) in enumerate(rows)
        ]
        supply = (
            model.IdealProcessor()
            if whole_processor
            else model.RateDelayModel(period, budget, period - budget)
        )
        for task, (*_, jitter), found in zip(theirs, rows, ours):
            bound = fp.rta(model.taskset(*theirs), task, supply, horizon=2000).response_time_bound
            if bound is not None:
                assert found <= bound + jitter
                assert not whole_processor or (bound <= found and (jitter or found == bound))
                compared += 1
    assert compared > 150


def test_the_limits_on_effort_err_on_the_safe_side(monkeypatch):
    def analysed():
        response._remembered_times.cache_clear()
        response._remembered_headroom.cache_clear()
        designs = [checked(*random_partition(seed)) for seed in range(120)]
        return [(design.finish, design.slack, design.headroom or 0) for design in designs]

    with monkeypatch.context() as patch:
        for module, name in (response, "MAX_JOBS"), (response, "MAX_POINTS"), (busy_windows, "MAX_STARTS"):
            patch.setattr(module, name, 1)
        rough = analysed()
    exact = analysed()
    assert rough != exact
    for (bounds, slack, low), (finish, _, factor) in zip(rough, exact):
        assert low <= factor
        assert all(finish[task] <= bounds[task] for task in finish if (slack[task] or -1) >= 0)


def test_many_periods_are_summed_in_numpy_to_the_same_times(monkeypatch):
    draw = random.Random(0)
    tasks = [
        TaskTiming(draw.randint(1, 9), period, period, period, draw.randrange(9))
        for period in range(900, 4500, 40)
    ]
    supply = Supply.whole(Fraction(71), Fraction(100))
    vectors = response_times(tasks, supply), headroom(tasks, supply)
    monkeypatch.setattr(busy_windows, "_VECTOR_STREAMS", 10**6)
    tasks = [task._replace(rank=task.rank + 1) for task in tasks]  # not to be remembered
    assert (response_times(tasks, supply), headroom(tasks, supply)) == vectors


def test_the_least_supply_equals_a_scan_of_every_start():
    for seed in range(40):
        _, windows, _, switch = case = random_partition(seed)
        supply = checked(*case).supplies["p"].rescaled(Fraction(1))
        ticks = usable_ticks(windows, FRAME, switch) * 4
        least = [min(sum(ticks[start : start + span]) for start in range(FRAME)) for span in range(30)]
        assert [supply.least(span) for span in range(30)] == least == supply.least(np.arange(30)).tolist()
        assert supply.least(np.array([FRAME * 10**30], object))[0] == least[FRAME] * 10**30


def test_no_table_beats_the_fluid_supply_of_its_rate():
    for seed in range(100):
        timing = checked(*random_partition(seed)).levels["tasks"][0].timing
        for real in timing.supplies:
            tasks = [timing.tasks[index]._replace(offset=None) for index in timing.order]
            fluid = Fluid(real.unit, real.total, real.cycle, real.total, real.cycle, ((0, real.total),), (0,))
            assert headroom(tasks, real) <= headroom(tasks, fluid)
            assert in_time(tasks, real) <= in_time(tasks, fluid)
