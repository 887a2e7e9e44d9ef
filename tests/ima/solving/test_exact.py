"""The exact method, the proofs and the lower bounds, against brute force."""

import json

import numpy as np
import pytest

import jaxopt_ima as ima
from jaxopt_ima.solving.budget import Budget, BudgetExhausted
from jaxopt_ima.solving.exact import milp
from jaxopt_ima.solving.exact.dynamic_programme import exact_front
from jaxopt_ima.solving.exact.lower_bounds import lower_bounds
from jaxopt_ima.solving.exact.parts import only
from jaxopt_ima.solving.exact.proofs import quick_proof
from jaxopt_ima.spec.checker import evaluate
from jaxopt_ima.spec.level import partition_level, task_level
from jaxsweep.errors import InputError
from tests.ima.small_systems import every_feasible, pareto, small_level


@pytest.fixture(scope="module")
def cases():
    return [(level, pareto(every_feasible(level))) for level in map(small_level, range(120))]


def proved(level):
    found = [evaluate(level, allocation) for allocation in exact_front(level, Budget())]
    assert all(one.feasible for one in found)
    return pareto(found)


def test_exact_equals_brute_force_with_every_rule(cases):
    for level, front in cases:
        assert proved(level) == front
    feasible = [level for level, front in cases if front]
    assert 30 < len(feasible) < 100
    for rule in ("periodic", "together", "separate", "allowed", "max_moves"):
        assert sum(bool(getattr(level, rule)) for level in feasible) >= 3


def test_exact_equals_brute_force_where_masks_are_split():
    level = partition_level(ima.generate(3, 0, 9, 3, slack=0.3))
    assert proved(level) == pareto(every_feasible(level))


def test_many_ties_in_cost_take_few_passes():
    sizes = [(3**index * 7919) % 1009 + 1 for index in range(13)]
    partitions = [{"name": f"p{index}", "frame": size} for index, size in enumerate(sizes)]
    nodes = [{"name": f"n{index}", "frame": 9000 + index} for index in range(3)]
    level = partition_level(ima.System.model_validate({"partitions": partitions, "nodes": nodes}))
    found = list(exact_front(level, Budget()))
    loads = np.zeros((1, 3), np.int16)
    for size in sizes:
        loads = (loads[:, None] + size * np.eye(3, dtype=np.int16)[None]).reshape(-1, 3)
    assert float(evaluate(level, found[-1]).utilization) == (loads / (9000 + np.arange(3))).max(1).min()
    assert len(found) < 20


def test_quick_proofs_are_true_of_the_items_that_they_name(cases):
    proofs = [(level, proof) for level, _ in cases if (proof := quick_proof(level))]
    assert len(proofs) > 10
    for level, proof in proofs:
        assert not every_feasible(only(level, proof.items)), proof.reason


def test_the_milp_decides_as_brute_force_does(cases):
    for level, front in cases:
        answer = milp.decide(Budget(), level)
        assert (answer.impossible, bool(answer.allocations)) == (not front, bool(front))


def test_lower_bounds_hold(cases):
    for level, front in cases:
        if front:
            utilization, cost = lower_bounds(level)
            assert 0 < utilization <= front[0][0]
            assert 0 <= cost <= float(front[-1][1])


def test_lower_bounds_are_close_on_a_large_system(shared):
    known = np.array(json.loads((shared / "ima/large.front.json").read_text())["tasks"]).min(axis=0)
    ratios = lower_bounds(task_level(ima.load(shared / "ima/large.json"))) / known
    assert 0.97 < ratios[0] <= 1
    assert 0.85 < ratios[1] <= 1


def test_the_papers_fronts_are_proved(shared):
    reference = json.loads((shared / "ima/paper.front.json").read_text())
    for level in ima.solve(0, ima.example()):
        assert (level.status, level.method) == ("optimal", "exact")
        np.testing.assert_allclose(
            [(p.utilization, p.cost) for p in level.front], reference[level.level], 1e-12
        )


def test_exact_refuses_a_large_level_and_keeps_to_a_budget():
    with pytest.raises(InputError, match="too large for exact: 60 tasks on 10 partitions"):
        ima.solve(0, ima.generate(0), "exact")
    with pytest.raises(BudgetExhausted):
        list(exact_front(task_level(ima.example()), Budget(work=0.05)))
