"""What every registered attack promises."""

import dataclasses
import functools

import jax
import numpy as np
import pytest

import jaxattack as ja
from jaxattack.attacks import ATTACKS
from jaxattack.attacks.base import ScoreAttack

KEY = jax.random.key(0)
COUNT, SHAPE, QUERIES = 6, (7, 5, 3), 450
RANDOM = np.random.default_rng(0)
IMAGES = RANDOM.integers(40, 215, (COUNT, *SHAPE)).astype(np.uint8)
PIXELS = IMAGES.astype(np.float32) / 255
WEIGHTS = RANDOM.normal(size=(np.prod(SHAPE), 3)).astype(np.float32)
# Each image's best class leads by 0.3, so that a small change in any place will do.
RAW = PIXELS.reshape(COUNT, -1) @ WEIGHTS
WANTED = np.array([RANDOM.permutation([0.3, 0.0, -0.4]) for _ in range(COUNT)])
WEIGHTS += (np.linalg.pinv(PIXELS.reshape(COUNT, -1)) @ (WANTED - RAW)).astype(np.float32)
LABELS = WANTED.argmax(1)
SCORE_ATTACKS = [name for name in ATTACKS if issubclass(ATTACKS[name], ScoreAttack)]
every_attack = pytest.mark.parametrize("name", ATTACKS)


def linear(weights, images):
    return images.reshape(len(images), -1) @ weights


MODEL = ja.Model(linear, WEIGHTS)


def build(name):
    wanted = {"queries": QUERIES, "epsilon": 1.0, "radius": 1.0, "norm": 2, "patch": 2, "ssim": 0.8}
    fields = {field.name for field in dataclasses.fields(ATTACKS[name])}
    return ATTACKS[name](**{field: wanted[field] for field in fields & wanted.keys()})


@functools.cache
def attacked(name):
    return ja.attack(KEY, MODEL, IMAGES, LABELS, build(name))


def batched(method):
    def one(index, image, label):
        return ja.attack_one(jax.random.fold_in(KEY, index), MODEL, image, label, method)

    return jax.vmap(one)(np.arange(COUNT), IMAGES, LABELS)


@every_attack
def test_it_breaks_a_fragile_model_and_reports_truly(name):
    result = attacked(name)
    assert set(result.status) <= {"success", "not_found"}
    assert result.success.sum() >= COUNT - 1
    predicted = linear(WEIGHTS.astype(float), result.adversarial).argmax(1)
    assert (predicted != LABELS)[result.success].all()
    assert result.adversarial.min() >= 0 and result.adversarial.max() <= 1
    change = (result.adversarial - PIXELS).reshape(COUNT, -1)
    np.testing.assert_allclose(result.l2, np.linalg.norm(change, axis=1), atol=1e-5)
    # No example is nearer than the nearest of the linear model's boundaries.
    for label, scores, distance in zip(
        LABELS[result.success], WANTED[result.success], result.l2[result.success]
    ):
        rivals = [rival for rival in range(3) if rival != label]
        slopes = np.linalg.norm(WEIGHTS[:, [label]] - WEIGHTS[:, rivals], axis=0)
        assert distance >= ((scores[label] - scores[rivals]) / slopes).min() * (1 - 1e-3)


@every_attack
@pytest.mark.slow
def test_one_compiled_loop_agrees_with_the_driver_and_new_numbers_trace_nothing(name):
    traces = []

    @jax.jit
    def run(method):
        traces.append(method)
        return batched(method)

    example, result = run(build(name)), attacked(name)
    np.testing.assert_array_equal(example.success, result.success)
    np.testing.assert_array_equal(example.queries, result.queries)
    np.testing.assert_allclose(example.adversarial, result.adversarial, atol=2e-3)
    run(jax.tree.map(lambda number: number * 0.9 if isinstance(number, float) else number, build(name)))
    assert len(traces) == 1


@every_attack
def test_it_lowers_for_accelerators(name):
    method = build(name)
    leaves, structure = jax.tree.flatten(method)
    function = jax.jit(lambda leaves: tuple(batched(jax.tree.unflatten(structure, leaves))))
    assert "callback" not in jax.export.export(function, platforms=("cuda", "tpu"))(leaves).mlir_module()


@pytest.mark.parametrize("name", SCORE_ATTACKS)
@pytest.mark.slow
def test_a_black_box_sees_exactly_the_queries_reported(name):
    batches = []

    def predict(images):
        batches.append(len(images))
        return linear(WEIGHTS, images)

    result = ja.attack(KEY, ja.BlackBox(predict), IMAGES, LABELS, build(name), batch_size=100)
    assert sum(batches) == result.queries.sum()
    assert max(batches) <= 100 and result.queries.max() <= QUERIES
    np.testing.assert_array_equal(result.queries, attacked(name).queries)
    np.testing.assert_allclose(result.adversarial, attacked(name).adversarial, atol=2e-3)


@every_attack
def test_it_reaches_a_target(name):
    targets = WANTED.argmin(1)
    result = ja.attack(KEY, MODEL, IMAGES, LABELS, build(name), targets=targets)
    assert result.success.any()
    assert (linear(WEIGHTS, result.adversarial).argmax(1) == targets)[result.success].all()
