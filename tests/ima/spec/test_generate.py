import itertools

import pytest

import jaxopt_ima as ima
from jaxopt_ima.spec.generator import planted
from jaxsweep.errors import InputError

SHAPES = [(60, 10, 4), (3, 8, 12), (1, 1, 1), (0, 9, 3), (25, 4, 0)]


@pytest.mark.parametrize(("periodic", "rules"), list(itertools.product([False, True], repeat=2)))
def test_the_planted_allocation_passes_the_check(periodic, rules):
    for seed, (shape, slack) in enumerate(itertools.product(SHAPES, [0, 0.05, 0.7])):
        data, allocation = planted(seed, *shape, slack, periodic, rules)
        assert ima.check(ima.System.model_validate(data), allocation).feasible


def test_slack_is_the_spare_share_and_the_seed_decides():
    system = ima.generate(1, 300, 20, 5, slack=0.05)
    assert system == ima.generate(1, 300, 20, 5, slack=0.05) != ima.generate(2, 300, 20, 5, slack=0.05)
    for items, time, bins in (
        (system.tasks, "wcet", system.partitions),
        (system.partitions, "frame", system.nodes),
    ):
        for demand, capacity in ((time, "frame"), ("memory", "memory")):
            share = sum(getattr(row, demand) for row in items) / sum(getattr(row, capacity) for row in bins)
            assert float(share) == pytest.approx(0.95, abs=0.004)


@pytest.mark.parametrize("wrong", [{"slack": 5}, {"tasks": -1}, {"partitions": 0}, {"tasks": 0, "nodes": 0}])
def test_bad_sizes_are_refused(wrong):
    with pytest.raises(InputError, match=next(iter(wrong))):
        ima.generate(0, **wrong)


def test_the_command_writes_a_file_that_loads(cli, tmp_path):
    done = cli(
        "jaxopt_ima", "generate", "--tasks", 30, "--rules", "--seed", 4, "--out", tmp_path / "system.json"
    )
    assert done.returncode == 0, done.stderr
    assert ima.load(tmp_path / "system.json") == ima.generate(4, 30, rules=True)
