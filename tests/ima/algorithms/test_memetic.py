"""What is particular to `Memetic`; the contract suite covers the rest."""

import dataclasses
import json
import statistics

import jax
import numpy as np
import pytest

import jaxopt_ima as ima
from jaxopt_ima.algorithms.base import advance
from jaxopt_ima.algorithms.memetic.landscape import build_landscape
from jaxopt_ima.algorithms.memetic.lanes import per_bin, violation
from jaxopt_ima.algorithms.memetic.rows import max_and_argmax
from jaxopt_ima.problems.allocation import from_level
from jaxopt_ima.spec.checker import evaluate
from jaxopt_ima.spec.generator import planted
from jaxopt_ima.spec.level import partition_level, task_level
from jaxopt_ima.study.indicators import gap


@pytest.mark.parametrize("build", [task_level, partition_level])
@pytest.mark.slow
def test_running_sums_equal_the_exact_check_under_every_rule(build):
    data, design = planted(1, 30, 14, 4, 0.1, periodic=True, rules=True)
    fullest = statistics.mode(design["tasks"].values())
    data["together"].append([task for task, holder in design["tasks"].items() if holder == fullest])
    del data["partitions"][0]["period"]  # its load on a node now depends on the node
    level = build(ima.System.model_validate(data))
    level = dataclasses.replace(level, origin=level.indexed(design[level.kind]), max_moves=12)
    problem, algorithm = from_level(level), ima.Memetic(population_size=32, generations=100, archive_size=8)

    @jax.jit
    def run(key, problem):
        lanes, landscape = (
            advance(algorithm.init(key, problem), problem, algorithm, 2).lanes,
            build_landscape(problem),
        )
        bins = per_bin(landscape, lanes)
        return (
            lanes,
            violation(landscape, bins).max(axis=1),
            bins.utilization.max(axis=1),
            bins.lateness.max(axis=1),
        )

    lanes, broken, used, late = jax.device_get(run(jax.random.key(0), problem))
    found = [evaluate(level, place[np.asarray(problem.position)]) for place in lanes.bin_state[:, 0]]
    rules = [{found.rule for found in one.violations} - {"moves"} for one in found]
    assert any(rules)
    assert not {"together", "allowed"} & set().union(*rules)
    assert (broken > 0).tolist() == [bool(kinds) for kinds in rules]
    cost = (
        1 + late * problem.bins / problem.items if level.periodic else lanes.cost * float(problem.cost_unit)
    )
    objectives = np.column_stack([used, cost])
    truth = np.array([one.objectives for one in found])
    bounded = truth[:, 1] < 1e9  # else a task has no supply at all by its deadline
    np.testing.assert_allclose(objectives[bounded], truth[bounded], rtol=1e-5)
    assert lanes.num_moved[:, 0].tolist() == [
        np.not_equal(one.allocation, level.origin).sum() for one in found
    ]


def test_max_and_argmax_finds_the_largest_of_either_sign():
    values = (
        np.random.default_rng(0).normal(size=(6, 48)).astype(np.float32)
        - np.arange(6, dtype=np.float32)[:, None]
    )
    value, index = jax.jit(max_and_argmax)(values)
    np.testing.assert_array_equal(index[:, 0], values.argmax(axis=1))
    np.testing.assert_allclose(value[:, 0], values.max(axis=1), rtol=1e-4)


def test_a_short_run_comes_near_the_best_known_front(shared):
    problem = ima.task_problem(ima.load(shared / "ima/medium.json"))
    front = ima.optimize(jax.random.key(0), problem, ima.Memetic(population_size=16, generations=400))
    reference = json.loads((shared / "ima/medium.front.json").read_text())["tasks"]
    assert gap(front.objectives, front.valid, reference) < 0.01
