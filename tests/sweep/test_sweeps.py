"""Both packages' sweeps, from Python."""

import logging

import jax
import numpy as np
import pytest

import jaxattack as ja
import jaxopt_ima as ima
from jaxopt_ima.study import sweeping
from jaxsweep import InputError
from jaxsweep.devices import planned

KEY = jax.random.key(3)
SMALL = ima.MSQMODE(population_size=12, generations=10, archive_size=8)
RANDOM = np.random.default_rng(0)
IMAGES, WEIGHTS = RANDOM.random((10, 5, 5, 1), np.float32), RANDOM.normal(size=(25, 3)).astype(np.float32)


def linear(weights, images):
    return (images.reshape(len(images), -1) - 0.5) @ weights


MODEL, LABELS = ja.Model(linear, WEIGHTS), linear(WEIGHTS, IMAGES).argmax(1)


@pytest.fixture
def compiled(caplog):
    """compiled(name) counts the compilations of a function."""
    with jax.log_compiles(), caplog.at_level(logging.WARNING):
        yield lambda name: sum(f"Compiling jit({name})" in message for message in caplog.messages)


def test_twenty_values_compile_once_and_give_what_optimize_gives(compiled):
    vary = {"generations": range(5, 25)}
    sweep = ima.sweep(KEY, ima.example(), SMALL, seeds=2, vary=vary, levels=["partitions"], chunk_size=7)
    assert compiled("_runs") == 1 and len(sweep.rows["run"]) == 40
    problem = ima.partition_problem(ima.example())
    for seed, generations, found in zip(sweep.rows["seed"], sweep.rows["generations"], sweep.each("fronts")):
        front = ima.optimize(
            jax.random.fold_in(KEY, seed), problem, SMALL.replace(generations=int(generations))
        )
        front = jax.device_get(front)
        assert sorted(found["allocations"].tolist()) == sorted(front.allocations[front.valid].tolist())
        np.testing.assert_allclose(found["objectives"], sorted(front.objectives[front.valid].tolist()), 1e-6)


def test_the_plan_the_chunks_and_a_lack_of_memory_change_no_row(monkeypatch):
    def rows(**options):
        sweep = ima.sweep(KEY, ima.example(), SMALL, seeds=14, levels=["partitions"], **options)
        return sweep.rows | {
            "seconds": 0,
            "fronts": [each["allocations"].tolist() for each in sweep.each("fronts")],
        }

    expected, kernel, sizes = rows(chunk_size=7), sweeping._runs.__wrapped__, []
    fresh = jax.jit(lambda *given: kernel(*given), static_argnums=(5, 6))

    def short_of_memory(key, seeds, *others):
        sizes.append(len(seeds))
        if len(seeds) > 7:
            raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: out of memory")
        return fresh(key, seeds, *others)

    monkeypatch.setattr(sweeping, "_runs", short_of_memory)
    monkeypatch.setattr(sweeping, "optimize", ima.optimize.__wrapped__)  # traced anew, under the plan
    with planned(accelerator=True):
        np.testing.assert_equal(rows(chunk_size=14), expected)
    assert sizes == [14, 7, 7]


def test_an_attack_sweep_gives_what_attack_gives(compiled):
    vary = {"epsilon": [0.05 * step for step in range(1, 20)] + [1]}
    method = ja.BIM(norm=2, steps=5)
    sweep = ja.sweep(KEY, MODEL, IMAGES[:8], LABELS[:8], method, vary=vary, chunk_size=24)
    assert compiled("advance") == 1
    rows = {name: column[24:32] for name, column in sweep.rows.items()}
    result = ja.attack(jax.random.fold_in(KEY, 0), MODEL, IMAGES[:8], LABELS[:8], method.replace(epsilon=0.2))
    assert set(rows["epsilon"]) == {0.2} and 0 < result.success.sum() < 8
    np.testing.assert_array_equal(rows["status"], result.status)
    examples = np.concatenate([sweep.of(run, "examples")["adversarial"] for run in rows["run"]])
    np.testing.assert_array_equal(examples, result.adversarial[result.success])


def test_a_varied_budget_keeps_a_column_of_its_own():
    rows = ja.sweep(KEY, MODEL, IMAGES[:8], LABELS[:8], "sparse-rs", vary={"queries": [9, 30]}).rows
    assert list(rows["queries_asked"]) == [9] * 8 + [30] * 8
    assert (rows["queries"] <= rows["queries_asked"]).all() and rows["queries"].min() < 9


def test_other_weights_or_images_are_another_sweep(tmp_path):
    method = ja.BIM(epsilon=0.2, norm=2, steps=5)
    ja.sweep(KEY, MODEL, IMAGES[:8], LABELS[:8], method, out=tmp_path)
    with pytest.raises(InputError, match=r"models\.model\.weights"):
        ja.sweep(KEY, MODEL.replace(params=WEIGHTS * 2), IMAGES[:8], LABELS[:8], method, out=tmp_path)
    rounding = ja.Model(lambda weights, images: linear(weights, jax.numpy.round(images * 255) / 255), WEIGHTS)
    with pytest.raises(InputError, match=r"models\.model\.program"):
        ja.sweep(KEY, rounding, IMAGES[:8], LABELS[:8], method, out=tmp_path)
    with pytest.raises(InputError, match=r"data\.images"):
        ja.sweep(KEY, MODEL, IMAGES[2:], LABELS[:8], method, out=tmp_path)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"vary": {"generation": [1]}}, "did you mean 'generations'"),
        ({"vary": {"generations": [0]}}, "at least 1"),
        ({"vary": {"generations": [1.5]}}, "whole number"),
        ({"vary": {"generations": [2, 2]}}, "all different"),
        ({"seeds": 0}, "seeds"),
        ({"levels": ["task"]}, "did you mean 'tasks'"),
    ],
)
def test_a_bad_grid_is_refused_before_anything_is_written(options, cause, tmp_path):
    with pytest.raises(InputError, match=cause):
        ima.sweep(KEY, ima.example(), SMALL, out=tmp_path / "out", **options)
    assert not (tmp_path / "out").exists()


def test_replicas_that_no_design_can_part_are_infeasible():
    rows = {
        "tasks": [{"name": name, "wcet": 1, "deadline": 5} for name in "ab"],
        "partitions": [{"name": name, "frame": 9} for name in ("p0", "p1")],
        "nodes": [{"name": "n0", "frame": 30}],
        "replicas": [["a", "b"]],
    }
    sweep = ima.sweep(KEY, ima.System.model_validate(rows), SMALL, seeds=2, levels=["tasks"])
    assert sweep.rows["feasible"].tolist() == [False, False]
