"""Constructed allocations of large levels."""

import pytest

import jaxopt_ima as ima
from jaxopt_ima.solving import search
from jaxopt_ima.solving.construction import constructed
from jaxopt_ima.solving.exact.lower_bounds import lower_bounds
from jaxopt_ima.spec.checker import evaluate
from jaxopt_ima.spec.level import partition_level, task_level


@pytest.mark.parametrize("periodic", [False, True])
def test_constructed_allocations_keep_every_rule(periodic):
    system = ima.generate(3, 300, 30, 5, periodic=periodic, rules=True)
    for level in (task_level(system), partition_level(system)):
        balanced, cheap = (evaluate(level, places) for places in constructed(level))
        assert balanced.feasible
        assert not level.timing or cheap.feasible
        assert not level.timing or balanced.utilization < 1.15 * lower_bounds(level)[0]


def test_a_large_level_needs_no_kernel(monkeypatch):
    monkeypatch.setattr(search, "search", None)
    system = ima.generate(0, 1100, 12, 0, periodic=True)
    level = ima.solve(0, system).tasks
    assert ima.check(system, {"tasks": level.front[0].allocation})
    assert level.front[0].utilization < 1.02 * level.lower_bounds[0]
