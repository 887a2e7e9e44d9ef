"""MSQ-MODE on the paper's system, with the paper's budget."""

import json

import jax
import numpy as np
import pytest

import jaxopt_ima as ima
from jaxopt_ima.study.indicators import gap

many = jax.jit(jax.vmap(ima.optimize, (0, None, None)))


@pytest.fixture(scope="module")
def keys():
    return jax.random.split(jax.random.key(0), 30)


@pytest.mark.parametrize(
    ("level", "make", "most"),
    [("tasks", ima.task_problem, 0.15), ("partitions", ima.partition_problem, 0.02)],
)
@pytest.mark.slow
def test_every_run_is_feasible_and_near_the_exact_front(shared, keys, level, make, most):
    fronts = many(keys, make(ima.example()), ima.MSQMODE(population_size=100, generations=150))
    reference = json.loads((shared / "ima" / "paper.front.json").read_text())[level]
    assert np.all(fronts.evaluations == 15_000)
    assert gap(fronts.objectives, fronts.valid, reference).mean() <= most


@pytest.fixture(scope="module")
def states():
    """states(**parameters) are the states after each generation of one run on the task level."""
    problem, step = ima.task_problem(ima.example()), jax.jit(ima.MSQMODE.step)

    def run(**parameters):
        algorithm = ima.MSQMODE(**parameters)
        found = [algorithm.init(jax.random.key(0), problem)]
        for _ in range(algorithm.generations):
            found.append(step(algorithm, found[-1], problem))
        return jax.device_get(found[1:])

    return run


def test_a_run_alone_equals_its_lane_among_thirty_bit_for_bit(states, keys):
    problem, algorithm = ima.task_problem(ima.example()), ima.MSQMODE()
    fronts = many(keys.at[7].set(jax.random.key(0)), problem, algorithm)
    jax.tree.map(
        np.testing.assert_array_equal,
        algorithm.front(states()[-1], problem),
        jax.tree.map(lambda field: field[7], fronts),
    )


def test_constraints_come_in_by_their_infeasibility_rate(states):
    run = states()
    assert np.bincount([state.memory.stage for state in run]).tolist() == [14, 15, 15, 15, 91]
    rates = (run[14].population.scores.violations > 0).mean(1)
    assert rates.any()
    np.testing.assert_array_equal(np.argsort(run[-1].memory.priority), np.argsort(-rates, kind="stable"))


def test_a_stage_ends_early_once_the_population_has_settled(states):
    stages = [state.memory.stage for state in states(generations=400, final_share=0.0, switch_threshold=1e9)]
    assert np.bincount(stages)[1:4].tolist() == [21, 21, 21]


def test_a_stage_starts_from_the_archive_and_new_individuals(states):
    before, after = states()[59:61]
    old, new = ({tuple(row) for row in state.population.genes.T} for state in (before, after))
    members = {tuple(row) for row in before.archive.members.T[np.isfinite(before.archive.objectives[0])]}
    assert members <= new
    assert len(new) == 100
    assert old & new <= members


def test_each_part_switches_off(states):
    def outer_share(state):
        return np.isin(state.population.genes.astype(int) * 7 >> 16, (0, 6)).mean()

    whole, bare = states(), states(chaotic_start=False, q_learning=False, stages=False)
    assert outer_share(whole[0]) == pytest.approx(0.49, abs=0.05)
    assert outer_share(bare[0]) == pytest.approx(2 / 7, abs=0.05)
    assert bare[0].memory.stage == 4
    assert np.array_equal(bare[0].memory.agents.scale, bare[-1].memory.agents.scale)
    assert not np.array_equal(whole[0].memory.agents.scale, whole[-1].memory.agents.scale)


def test_the_categorical_coding_comes_near_the_exact_front(shared, keys):
    fronts = many(keys[:10], ima.task_problem(ima.example()), ima.MSQMODE(coding="categorical"))
    reference = json.loads((shared / "ima" / "paper.front.json").read_text())["tasks"]
    assert gap(fronts.objectives, fronts.valid, reference).mean() <= 0.06
