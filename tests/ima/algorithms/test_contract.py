"""What every registered algorithm must do, on a small level that has every kind of rule."""

import dataclasses
import functools
import itertools
import types

import jax
import numpy as np
import pytest

import jaxopt_ima as ima
from jaxopt_ima.algorithms import ALGORITHMS
from jaxopt_ima.problems.allocation import from_level
from jaxopt_ima.solving import search
from jaxopt_ima.solving.budget import Budget
from jaxopt_ima.spec.checker import evaluate
from jaxopt_ima.spec.level import task_level
from jaxopt_ima.study.indicators import non_dominated
from jaxsweep.devices import intermediate_sizes, planned
from jaxsweep.errors import InputError

POPULATION, GENERATIONS, ARCHIVE, RUNS = 18, 80, 8, 3
traces = []


def small_level(memories=(60, 45, 80), wcet=5):
    rows = [(wcet, 9, 9), (1, 30, 12), (7, 4, 16), (2, 22, 8), (4, 15, 20), (3, 8, 15), (6, 12, 25)]
    tasks = [{"name": f"t{i}", "wcet": c, "memory": m, "deadline": d} for i, (c, m, d) in enumerate(rows)]
    tasks[2]["allowed"] = ["p1", "p2"]
    partitions = [
        {"name": f"p{i}", "frame": frame, "memory": memory, "cap": 0.9}
        for i, (frame, memory) in enumerate(zip((14, 30, 22), memories))
    ]
    rules = {"separate": [["t0", "t3"]], "together": [["t4", "t5"]], "replicas": [["t1", "t6"]]}
    level = task_level(ima.System.model_validate({"tasks": tasks, "partitions": partitions, **rules}))
    return dataclasses.replace(level, origin=(0, 0, 0, 1, 2, 2, -1), max_moves=3)


def brute_force(level):
    judged = (evaluate(level, row) for row in itertools.product(range(3), repeat=7))
    return non_dominated([each.objectives for each in judged if each.feasible])


@jax.jit
def batch(keys, problem, algorithm, generations):
    traces.append(type(algorithm))
    return jax.vmap(lambda key, count: ima.optimize(key, problem, algorithm.replace(generations=count)))(
        keys, generations
    )


@jax.jit
def step(state, problem, algorithm):
    return algorithm.step(state, problem)


@pytest.fixture(scope="module", params=list(ALGORITHMS))
def algorithm(request):
    return ALGORITHMS[request.param](
        population_size=POPULATION, generations=GENERATIONS, archive_size=ARCHIVE
    )


@pytest.fixture(scope="module")
def keys():
    return jax.random.split(jax.random.key(0), RUNS)


def runs_of(keys, level, algorithm, generations=(GENERATIONS,) * RUNS):
    fronts = jax.device_get(batch(keys, from_level(level), algorithm, np.array(generations, np.int32)))
    return [ima.Front(*(field[run] for field in fronts)) for run in range(RUNS)]


def test_fronts_have_the_documented_shapes_and_hold_what_they_claim(algorithm, keys):
    level = small_level()
    for front in runs_of(keys, level, algorithm, (GENERATIONS, 3, 6)):
        assert (front.allocations.shape, front.allocations.dtype) == ((ARCHIVE, 7), np.int32)
        assert (front.objectives.shape, front.valid.shape) == ((ARCHIVE, 2), (ARCHIVE,))
        assert front.valid.any() == (front.violation == 0)
        judged = [evaluate(level, row) for row in front.allocations[front.valid]]
        assert all(each.feasible for each in judged)
        exact = np.reshape([each.objectives for each in judged], (-1, 2))
        np.testing.assert_allclose(front.objectives[front.valid], exact, rtol=1e-6)
        assert len(non_dominated(exact)) == len(exact)


@pytest.mark.parametrize("changes", [{}, {"memories": (90, 50, 40), "wcet": 2}])
def test_the_brute_force_front_is_reached(algorithm, keys, changes):
    level = small_level(**changes)
    expected = brute_force(level)
    assert 1 < len(expected) <= ARCHIVE
    for front in runs_of(keys, level, algorithm):
        np.testing.assert_allclose(non_dominated(front.objectives[front.valid]), expected, rtol=1e-6)


def test_an_infeasible_level_gives_the_least_violating_allocation(algorithm, keys):
    level = small_level(memories=(30, 30, 30))  # 100 of memory into 3 × 27
    for front in runs_of(keys, level, algorithm):
        assert not front.valid.any()
        broken = evaluate(level, front.allocations[0]).violations
        assert 19 <= sum(each.excess for each in broken) <= front.violation < 30


def test_new_numbers_cause_no_new_trace(algorithm, keys):
    runs_of(keys, small_level(), algorithm)
    before = len(traces)
    halved = jax.tree.map(lambda value: value / 2 if isinstance(value, float) else value, algorithm)
    runs_of(keys, small_level(wcet=4), halved, (1, 2, 3))
    assert len(traces) == before


@pytest.mark.slow
def test_a_run_stepped_alone_from_the_host_equals_its_lane_bit_for_bit(algorithm, keys):
    level, lengths = small_level(), (4, 11, 30)
    problem, fronts = from_level(level), runs_of(keys, level, algorithm, lengths)
    for key, length, expected in zip(keys, lengths, fronts):
        own = algorithm.replace(generations=length)
        state = own.init(key, problem)
        for _ in range(length):
            state = step(state, problem, own)
        jax.tree.map(np.testing.assert_array_equal, own.front(state, problem), expected)


@pytest.mark.slow
def test_a_step_without_jit_agrees(algorithm, keys):
    problem = from_level(small_level())
    state = step(algorithm.init(keys[0], problem), problem, algorithm)
    eager, compiled = algorithm.step(state, problem), step(state, problem, algorithm)
    jax.tree.map(functools.partial(np.testing.assert_allclose, rtol=1e-5, atol=1e-6), eager, compiled)


def test_keys_matter(algorithm, keys):
    problem = from_level(small_level())
    first, second = (step(algorithm.init(key, problem), problem, algorithm) for key in keys[:2])
    differ = jax.tree.map(lambda a, b: a.size > ARCHIVE and not np.array_equal(a, b), first, second)
    assert any(jax.tree.leaves(differ))


def test_it_lowers_for_accelerators_without_callbacks(algorithm, keys):
    arguments = keys, from_level(small_level()), algorithm
    with planned(accelerator=True):  # a new function, since a cached trace would keep the CPU's plan
        run = jax.jit(jax.vmap(lambda *given: ima.optimize.__wrapped__(*given), (0, None, None)))
        text = run.trace(*arguments).lower(lowering_platforms=("cuda", "tpu")).as_text()
    assert "stablehlo.while" in text
    assert "callback" not in text


def test_under_the_accelerators_plan_the_host_hears_once_in_32_generations(algorithm, keys, monkeypatch):
    """A compiled call has no callbacks, so the calls bound the transfers. Here each takes a whole second."""
    calls, problem = [], from_level(small_level())

    def compiled_call(state, problem, algorithm, steps):
        calls.append(steps)
        for _ in range(steps):
            state = step(state, problem, algorithm)
        return state, algorithm.front(state, problem)

    monkeypatch.setattr(search, "_start", lambda *_: algorithm.init(keys[0], problem))
    monkeypatch.setattr(search, "_continue", compiled_call)
    monkeypatch.setattr(search, "time", types.SimpleNamespace(monotonic=lambda: len(calls)))
    with planned(accelerator=True):
        found = search.search(keys[0], small_level(), algorithm.replace(generations=96), Budget(), False)
    assert [steps for steps in calls if steps] == [32, 32, 32]
    assert all(evaluate(small_level(), row).feasible for row in found)


def test_memory_is_linear_in_the_population(algorithm, keys):
    problem = from_level(small_level())
    traced = ima.optimize.trace(keys[0], problem, algorithm.replace(population_size=100_000))
    assert max(intermediate_sizes(traced.jaxpr)) < 2_000 * 100_000


def test_it_traces_with_64_bit_types_enabled(algorithm):
    with jax.enable_x64(True):
        front = jax.eval_shape(ima.optimize, jax.random.key(0), from_level(small_level()), algorithm)
    assert (front.allocations.dtype, front.objectives.dtype) == (np.int32, np.float32)


@pytest.mark.parametrize("field", ["population_size", "generations", "archive_size"])
def test_bad_parameters_are_refused_by_name(algorithm, field):
    with pytest.raises(InputError, match=field):
        algorithm.replace(**{field: 0})
