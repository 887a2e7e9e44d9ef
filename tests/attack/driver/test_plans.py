"""The accelerator's plan, run on a CPU; and what a sweep shares between its settings."""

import jax
import numpy as np
import pytest

import jaxattack as ja
from jaxattack.attacks import ATTACKS
from jaxattack.driver import lanes, scoring, source
from jaxsweep import InputError
from jaxsweep.devices import planned

KEY = jax.random.key(0)
RANDOM = np.random.default_rng(0)
IMAGES, WEIGHTS = RANDOM.random((8, 5, 5, 1), np.float32), RANDOM.normal(size=(25, 3)).astype(np.float32)


def linear(weights, images):
    return (images.reshape(len(images), -1) - 0.5) @ weights


MODEL, LABELS = ja.Model(linear, WEIGHTS), linear(WEIGHTS, IMAGES).argmax(1)
METHOD = ja.BIM(epsilon=0.2, steps=5)


def spy(monkeypatch, owner, name):
    calls, function = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *given, **more: calls.append(given) or function(*given, **more))
    return calls


@pytest.mark.parametrize("name", ATTACKS)
def test_every_attack_steps_in_a_compiled_loop_on_an_accelerator(name, monkeypatch):
    """Nothing is compiled: the first call of the device is only looked at."""

    def advance(states, tasks, idle, model, until, call):
        assert call.looped and until[0] >= 32 and call.precision == "default"
        raise StopIteration

    monkeypatch.setattr(lanes, "begin", lambda key, model, tasks: lanes.Lanes(None, tasks))
    monkeypatch.setattr(lanes, "select", lambda fresh, slots: fresh)
    monkeypatch.setattr(lanes, "advance", advance)
    with planned(accelerator=True), pytest.raises((StopIteration, RuntimeError), match=r"^$|StopIteration"):
        ja.attack(KEY, MODEL, IMAGES, LABELS, ATTACKS.build(name, {}), floors=0.0)


@pytest.mark.parametrize(
    ("method", "budget", "population"), [(ja.BIM(0.0), "steps", 1), (ja.ASES(2, 0.0), "queries", 13)]
)
def test_thirty_two_generations_cost_one_transfer(method, budget, population, monkeypatch):
    transfers, counts = spy(monkeypatch, jax, "device_get"), []
    for generations in (32, 32 * 11):
        transfers.clear()
        with planned(accelerator=True):
            changes = {budget: generations * population + 2 * (budget == "queries")}
            result = ja.attack(KEY, MODEL, IMAGES, LABELS, method.replace(**changes))
        assert (result.queries == generations * population + 2).all()
        counts.append(len(transfers))
    assert counts[1] - counts[0] == 10


def test_a_search_in_low_precision_still_gives_confirmed_examples():
    def as_on_a_gpu(weights, images):
        """A CPU ignores the precision, so the weights are rounded here as TF32 rounds them."""
        fast = jax.config.jax_default_matmul_precision == "default"
        return linear(jax.lax.reduce_precision(weights, 8, 10) if fast else weights, images)

    with planned(accelerator=True):
        found = ja.attack(KEY, ja.Model(as_on_a_gpu, WEIGHTS), IMAGES, LABELS, ja.MinimumNorm())
    assert found.success.all() and (found.margin < -1e-3).all()  # past what that rounding could undo
    np.testing.assert_allclose(found.l2, ja.certify(MODEL, IMAGES, LABELS).radius, rtol=0.02, atol=0.005)


@pytest.mark.parametrize(("owner", "name", "place"), [(lanes, "advance", 2), (scoring, "_logits", 1)])
def test_a_batch_is_halved_when_memory_runs_out(owner, name, place, monkeypatch):
    expected, function, sizes = ja.attack(KEY, MODEL, IMAGES, LABELS, METHOD), getattr(owner, name), set()

    def limited(*given):
        sizes.add(len(given[place]))
        if len(given[place]) > 4:
            raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory")
        return function(*given)

    limited.trace = function.trace
    monkeypatch.setattr(owner, name, limited)
    result = ja.attack(KEY, MODEL, IMAGES, LABELS, METHOD)
    assert sizes == {8, 4} and 0 < result.success.sum() < 8
    np.testing.assert_array_equal(result.queries, expected.queries)
    np.testing.assert_allclose(result.adversarial, expected.adversarial, atol=1e-6)


def test_a_sweep_certifies_each_image_once(monkeypatch):
    certified = spy(monkeypatch, source, "certify_subject")
    method = ja.ControlledLp(tau=0.1, steps=2)
    rows = ja.sweep(
        KEY, MODEL, IMAGES[:4], LABELS[:4], method, seeds=2, vary={"tau": [0.1, 0.2]}, chunk_size=8
    ).rows
    assert [len(subject.labels) for subject, *_ in certified] == [4] and rows["floor"].all()


def test_certify_is_swept_and_resumes(tmp_path, monkeypatch):
    def sweep():
        return ja.sweep(KEY, MODEL, IMAGES, LABELS, "certify", out=tmp_path, chunk_size=4)

    first = sweep()
    np.testing.assert_allclose(first.rows["radius"], ja.certify(MODEL, IMAGES, LABELS).radius, rtol=1e-5)
    next(first.chunks()).path.unlink()
    runs = spy(monkeypatch, ja.Certify, "run")
    np.testing.assert_array_equal(sweep().rows["radius"], first.rows["radius"])
    assert len(runs) == 1
    with pytest.raises(InputError, match="sweep it apart"):
        ja.sweep(KEY, MODEL, IMAGES, LABELS, ["certify", "pgd"])


@pytest.mark.parametrize(
    ("method", "holds"), [(ja.Verify(norm=2), "proved"), (ja.Evaluate(queries=10), "certified")]
)
def test_verify_and_evaluate_are_swept(method, holds):
    radius = ja.certify(MODEL, IMAGES, LABELS).radius  # all but exact on a linear model
    sweep = ja.sweep(KEY, MODEL, IMAGES, LABELS, method, vary={"epsilon": [0.1, 0.2]})
    robust = np.concatenate([radius > 0.1, radius > 0.2])
    np.testing.assert_array_equal(sweep.rows[holds], robust)
    for run in np.flatnonzero(~robust):
        assert linear(WEIGHTS, sweep.of(run, "examples")["adversarial"]).argmax() != LABELS[run % 8]
    assert 0 < robust.sum() < 16
