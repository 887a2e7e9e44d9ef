"""The parts of the evolutionary algorithms against plain NumPy, moocore and hand-worked cases."""

import dataclasses
import itertools
import math

import jax
import jax.numpy as jnp
import moocore
import numpy as np
import pytest
from scipy import spatial, stats

import jaxopt_ima as ima
from jaxopt_ima.algorithms.archive import empty_archive, offer, offer_in_batches
from jaxopt_ima.algorithms.evolutionary import agents, generation, settling, survival
from jaxopt_ima.algorithms.msq_mode import chaotic_fractions
from jaxopt_ima.problems.allocation import from_level
from jaxopt_ima.problems.arrays import order_by
from jaxopt_ima.problems.base import Scores
from jaxopt_ima.problems.coding import Mutation, uniform_fractions
from jaxopt_ima.problems.draws import Draws
from jaxopt_ima.problems.real_coding import RealCoding
from jaxopt_ima.spec.checker import evaluate
from jaxopt_ima.spec.level import task_level
from jaxsweep.devices import planned

SEED = np.array([1, 2], np.uint32)
offer = jax.jit(offer)


def drawn(function, *arguments, generation=0):
    return jax.device_get(jax.jit(lambda *given: function(Draws(SEED, generation), *given))(*arguments))


def test_draws_are_uniform_and_unrelated():
    def twice(draws):
        return draws.uniform((100, 200)).ravel(), draws.uniform((20_000,))

    first, second = drawn(twice)
    later, _ = drawn(twice, generation=1)
    for other in (second, later, np.roll(first, 1), np.roll(first, 200)):
        counts, *_ = np.histogram2d(first, other, 16, [[0, 1], [0, 1]])
        assert stats.chisquare(counts.ravel()).pvalue > 1e-3


def offered(archive, points, violations):
    points = np.array(points, np.float32).T
    return offer(archive, points.astype(np.int32), Scores(tuple(points), np.array([violations], np.float32)))


def held(archive):
    points = np.column_stack(archive.objectives)
    filled = np.isfinite(points[:, 0])
    np.testing.assert_array_equal(archive.members.T[filled], points[filled])
    return points[filled].tolist()


def test_the_archive_holds_the_front_of_the_least_violating():
    draw, archive, seen = np.random.default_rng(0), empty_archive(40, 2), np.zeros((0, 3))
    for least in (3, 2, 4, 0, 0, 1, 0, 0):
        first = draw.integers(0, 30, 25)
        batch = np.column_stack([first, 30 - first + draw.integers(0, 8, 25), draw.integers(least, 6, 25)])
        archive, seen = offered(archive, batch[:, :2], batch[:, 2]), np.concatenate([seen, batch])
        best = np.unique(seen[seen[:, 2] == seen[:, 2].min(), :2], axis=0)
        assert held(archive) == moocore.filter_dominated(best).tolist()
        assert archive.violation == seen[:, 2].min()


def test_a_full_archive_drops_by_nearest_neighbours_in_scaled_objectives():
    # Scaled, the second and third are nearest, and the third has the nearer other neighbour.
    points = [[0, 1000], [4, 600], [5, 550], [8, 540], [10, 0]]
    assert held(offered(empty_archive(4, 2), points, [0] * 5)) == [*points[:2], *points[3:]]


@pytest.mark.parametrize("size", [5, 40])
def test_the_accelerators_merge_admits_what_the_loop_does(size):
    draw, archive = np.random.default_rng(0), empty_archive(size, 1)
    loop, merge = (jax.jit(lambda *given: offer.__wrapped__(*given)) for _ in range(2))
    for turn in range(12):
        first = draw.integers(0, 30, 25).astype(np.float32)
        second = 40 - turn // 2 - first + draw.integers(0, 6, 25).astype(np.float32)
        given = (
            archive,
            np.arange(25)[None] + 25 * turn,
            Scores((first, second), np.float32([first % 4 == 0])),
        )
        archive = loop(*given)
        with planned(accelerator=True):
            merged = merge(*given)
        np.testing.assert_array_equal(merged.objectives, archive.objectives)
        filled = np.isfinite(archive.objectives[0])
        np.testing.assert_array_equal(merged.members[0, filled], archive.members[0, filled])
    assert "sort[" in str(merge.trace(*given).jaxpr) and "sort[" not in str(loop.trace(*given).jaxpr)


def candidates(seed, count=60):
    draw = np.random.default_rng(seed)
    violation = np.where(draw.random(count) < 0.2, draw.random(count), 0)
    return np.array([violation, draw.random(count), 1000 * draw.random(count)], np.float32)


nsga2_rule = jax.jit(survival.by_front_and_crowding, static_argnums=1)
spea2_rule = jax.jit(survival.by_strength_and_density, static_argnums=1)


@pytest.mark.parametrize("seed", range(3))
def test_nsga2_survival_equals_the_textbook(seed):
    violation, *objectives = values = candidates(seed)
    feasible = np.flatnonzero(violation == 0)
    points = np.transpose(objectives)[feasible].astype(float)
    ranks, crowding = moocore.pareto_rank(points), np.full(len(points), np.inf)
    for rank in set(ranks):
        front = sorted(np.flatnonzero(ranks == rank), key=lambda index: points[index, 0])
        for before, own, after in zip(front, front[1:], front[2:]):
            crowding[own] = (abs(points[after] - points[before]) / np.ptp(points, axis=0)).sum()
    expected = feasible[np.lexsort((points[:, 0], -crowding, ranks))]
    np.testing.assert_array_equal(nsga2_rule(values, 30)[:30], expected[:30])


@pytest.mark.parametrize("seed", range(3))
def test_spea2_survival_equals_the_textbook(seed):
    values = candidates(seed)
    violation, points = values[0], values[1:].T.astype(float)
    beats = np.array(
        [
            [v < w or (v == w and (p <= q).all() and (p < q).any()) for w, q in zip(violation, points)]
            for v, p in zip(violation, points)
        ]
    )
    scaled = points / np.ptp(points, axis=0)
    distances = np.sort(np.linalg.norm(scaled[:, None] - scaled[None], axis=2), axis=1)
    fitness = beats.sum(1) @ beats + 1 / (distances[:, math.isqrt(60)] + 2)
    np.testing.assert_allclose(fitness[np.array(spea2_rule(values, 30))], np.sort(fitness), atol=1e-5)


@pytest.mark.parametrize("rule", [nsga2_rule, spea2_rule])
def test_repeats_come_last_and_a_crowded_front_keeps_its_ends(rule):
    line = np.random.default_rng(0).random(50).astype(np.float32)
    values = np.array([np.zeros(60), [*line, *line[:10]], [*(1 - line), *(1 - line[:10])]], np.float32)
    order = np.array(rule(values, 30))
    assert set(order[50:]) == set(range(50, 60))
    assert {line.argmin(), line.argmax()} <= set(order[:30])


def test_a_large_population_survives_in_groups():
    values = np.array([np.random.default_rng(0).permutation(46) + 1, np.ones(46), np.ones(46)], np.float32)
    best = jax.jit(lambda values: survival.survivors(survival.by_front_and_crowding, values, 23, 8))(values)
    expected = [sorted(range(group, 46, 3), key=values[0].__getitem__)[:8] for group in range(3)]
    np.testing.assert_array_equal(best, np.transpose(expected).ravel()[:23])


@pytest.mark.parametrize("count", [50, 600])
def test_both_ways_to_order_equal_lexsort(count):
    keys = np.random.default_rng(0).integers(0, 5, (2, count))
    np.testing.assert_array_equal(jax.jit(order_by)(list(keys)), np.lexsort(keys[::-1]))


def test_a_population_scored_in_pieces_scores_the_same(monkeypatch):
    problem = ima.partition_problem(ima.example())
    population = jnp.array(np.random.default_rng(0).integers(0, 2**16, (7, 50)), jnp.uint16)
    whole = jax.jit(lambda: generation.scores_of(problem, problem.coding("real"), population))()
    monkeypatch.setattr(generation, "GENES_AT_ONCE", 7 * 20)
    jax.tree.map(
        np.testing.assert_array_equal,
        jax.jit(lambda: generation.scores_of(problem, problem.coding("real"), population))(),
        whole,
    )


def test_chaotic_genes_follow_the_logistic_map_and_never_stick():
    noise = np.random.default_rng(0).integers(0, 2**16, (2000, 50)).astype(np.uint16)
    noise[-1, :4] = [0, 2**14, 2**15, 3 * 2**14]  # these would end on 0 or on the fixed point 3/4
    z = np.array(jax.jit(chaotic_fractions)(noise)) / 2**16
    np.testing.assert_allclose(z[1:], 4 * z[:-1] * (1 - z[:-1]), atol=1e-4)
    assert min(len(set(orbit)) for orbit in z.T) > 1500
    shares = np.bincount((z * 7).astype(int).ravel()) / z.size
    np.testing.assert_allclose(shares, np.diff(stats.arcsine.cdf(np.linspace(0, 1, 8))), atol=0.01)


def test_donors_are_distinct_and_uniform():
    own = np.arange(6000, dtype=np.int32) % 5
    donors = drawn(lambda draws: generation.distinct_others(draws, own, 5))
    rows, counts = np.unique(np.vstack([own, donors]).T, axis=0, return_counts=True)
    assert all(len(set(row)) == 4 and max(row) < 5 for row in rows)
    assert len(rows) == 120
    assert stats.chisquare(counts).pvalue > 1e-3


def test_differential_is_rand_1_bin():
    draw = np.random.default_rng(0)
    parents, donors = draw.integers(0, 2**16, (20, 600)), draw.integers(0, 600, (3, 600))
    rates = np.repeat([0, 0.3, 1], 200).astype(np.float32)
    genes, coding = parents.astype(np.uint16), ima.task_problem(ima.example()).coding("real")
    children = drawn(coding.differential, genes, [genes[:, index] for index in donors], 0.75, rates)
    mutants = np.floor(parents[:, donors[0]] + 0.75 * (parents[:, donors[1]] - parents[:, donors[2]])) % 2**16
    assert ((children == mutants) | (children == parents)).all()
    crossed = (children == mutants).mean(0).reshape(3, 200).mean(1)
    np.testing.assert_allclose(crossed, [0.05, 0.05 + 0.95 * 0.3, 1], atol=0.02)


def test_a_child_that_repeats_its_parent_mutates_by_a_move_or_a_swap():
    problem = ima.task_problem(ima.example())
    parents = np.random.default_rng(0).integers(0, 2**16, (18, 500)).astype(np.uint16)
    children = drawn(problem.coding("real").mutate, parents, [parents], Mutation(0.0, 20, 0))
    before, after = parents.astype(int) * 7 >> 16, children.astype(int) * 7 >> 16
    changed = (before != after).sum(0)
    assert set(changed) == {1, 2}
    np.testing.assert_array_equal(np.sort(before, 0)[:, changed == 2], np.sort(after, 0)[:, changed == 2])


def test_the_coding_keeps_to_allowed_together_and_the_limit_on_moves():
    tasks = [{"name": f"t{index}", "wcet": 1, "deadline": 20 - index} for index in range(9)]
    tasks[0]["allowed"], tasks[4]["allowed"] = ["p1", "p3"], ["p2", "p3"]
    partitions = [{"name": f"p{index}", "frame": 20} for index in range(4)]
    document = {"tasks": tasks, "partitions": partitions, "together": [["t3", "t4"], ["t7", "t8"]]}
    level = task_level(ima.System.model_validate(document))
    level = dataclasses.replace(level, origin=(0, 1, 2, 3, 3, -1, 0, 1, 2), max_moves=4)
    problem = from_level(level)
    coding = problem.coding("real")

    def sample(draws):
        return coding.decode(coding.repair(draws, uniform_fractions(draws, (9, 300))))

    allocations = drawn(sample)[problem.position].T
    assert all(evaluate(level, row).feasible for row in allocations)
    assert (allocations != level.origin).any(0).all()


def test_agents_learn_by_the_bellman_equation():
    draw = np.random.default_rng(0)
    table, (state, action, outcome) = draw.random((3, 3, 40), np.float32), draw.integers(0, 3, (3, 40))
    learnt = jax.jit(agents.learn)(agents.Agents(table, state, action, None, None), outcome, 0.1, 0.9)
    expected = table.copy()
    for agent, (s, a, following) in enumerate(zip(state, action, outcome)):
        target = (1, -1, 0)[following] + 0.9 * table[following, :, agent].max()
        expected[s, a, agent] += 0.1 * (target - table[s, a, agent])
    np.testing.assert_allclose(learnt.table, expected, atol=1e-6)
    np.testing.assert_array_equal(learnt.state, outcome)


def test_agents_are_epsilon_greedy_and_keep_their_rates_in_bounds():
    table, start = np.zeros((3, 3, 3000), np.float32), np.linspace(0, 1, 3000, dtype=np.float32)
    table[agents.NEITHER, agents.LOWER] = 1
    before = agents.Agents(table, np.full(3000, agents.NEITHER), None, start, start)
    after = drawn(agents.act, before, 0.3, 0.5, True)
    np.testing.assert_allclose(np.bincount(after.action) / 3000, [0.8, 0.1, 0.1], atol=0.025)
    inner = (start > 0.11) & (start < 0.39)
    np.testing.assert_allclose(
        (after.scale - start)[inner], np.array([-0.1, 0.1, 0])[after.action[inner]], atol=1e-6
    )
    np.testing.assert_allclose(
        (after.crossover_rate - start)[inner], np.array([0.1, 0.1, 0])[after.action[inner]], atol=1e-6
    )
    assert 0 <= after.scale.min() <= after.scale.max() <= 1
    assert after.crossover_rate[after.action != agents.KEEP].max() <= 0.5


@pytest.mark.parametrize(
    ("nadir", "recorded", "settled"), [(999.5, 3, True), (998, 3, False), (1000, 2, False)]
)
def test_the_switch_compares_with_the_start_of_the_window(nadir, recorded, settled):
    history = settling.new_history(2, 2)
    for worst in (5000, 1000, 3000, nadir):
        history = settling.record(history, (jnp.array([0.0, 1.0]), jnp.array([2.0, worst])))
    assert settling.has_settled(history, recorded, 1e-3) == settled


def test_batches_keep_the_same_front_in_three_objectives_and_then_spread_it():
    draw, archive, seen = np.random.default_rng(0), empty_archive(30, 3, np.float32, 3), np.zeros((0, 3))
    admit = jax.jit(offer_in_batches)

    def offered(points):
        columns = points.T.astype(np.float32)
        return admit(archive, columns, Scores(tuple(columns), np.zeros((1, 40), np.float32)))

    for _ in range(4):
        batch = draw.integers(0, 4, (40, 3))
        batch[:, 2] += 6 - batch[:, :2].sum(1)
        archive, seen = offered(batch), np.concatenate([seen, batch])
        assert sorted(held(archive)) == moocore.filter_dominated(np.unique(seen, axis=0)).tolist()
    for _ in range(30):
        archive = offered(draw.dirichlet([1, 1, 1], 40) - 1)
    nearest = np.sort(spatial.distance.cdist(held(archive), held(archive)), axis=1)[:, 1]
    assert len(nearest) == 30 and nearest.min() > 0.6 * nearest.mean()


def test_nsga2_survival_in_three_objectives_equals_the_textbook():
    points = np.random.default_rng(0).random((60, 3), np.float32)
    ranks, crowding = moocore.pareto_rank(points), np.zeros(60)
    for rank, values in itertools.product(set(ranks), (points / np.ptp(points, axis=0)).T):
        front = sorted(np.flatnonzero(ranks == rank), key=values.__getitem__)
        crowding[front] += np.r_[np.inf, values[front[2:]] - values[front[:-2]], np.inf][: len(front)]
    expected = np.lexsort((points[:, 0], -crowding, ranks))
    np.testing.assert_array_equal(nsga2_rule(np.vstack([np.zeros(60), points.T]), 30)[:30], expected[:30])


def test_sbx_and_polynomial_mutation_have_their_published_distributions():
    coding, ones = RealCoding(np.float32([-50]), np.float32([50]), None), np.ones((1, 8000), np.float32)

    def children(draws):
        mutants = coding.mutate(draws, 0 * ones, (), Mutation(None, 20, 0))
        return coding.crossover(draws, ones, -ones, 1.0, 3)[0], mutants[0] / 100

    crossed, steps = drawn(children)
    spread = abs(crossed[crossed != 1])
    assert len(spread) == pytest.approx(4000, rel=0.05)
    assert stats.kstest(spread, lambda b: np.where(b < 1, b**4 / 2, 1 - b**-4 / 2)).pvalue > 1e-3
    assert (
        stats.kstest(steps, lambda d: np.where(d < 0, (1 + d) ** 21 / 2, 1 - (1 - d) ** 21 / 2)).pvalue > 1e-3
    )
