"""Certified radii against exact distances, attacks and bisection; statuses; the command."""

import json
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxattack as ja
from jaxattack.bounds.radius import STATUSES
from jaxattack.bounds.scores import bound_gap
from jaxsweep.errors import InputError

RNG = np.random.default_rng(0)
IMAGES = RNG.uniform(0.3, 0.7, (6, 4, 3, 1)).astype(np.float32)


def apply(layers, images):
    hidden = images.reshape(len(images), -1) - 0.5
    for weights, bias in layers[:-1]:
        hidden = jax.nn.relu(hidden @ weights + bias[None])
    return hidden @ layers[-1][0] + layers[-1][1][None]


def network(*widths):
    shapes = zip((12, *widths), widths)
    layers = [
        (RNG.normal(size=shape) * 2 / shape[0] ** 0.5, RNG.normal(size=shape[1]) / 9) for shape in shapes
    ]
    return ja.Model(apply, jax.tree.map(np.float32, layers))


LINEAR, BINARY = network(4), network(24, 24, 1)
SIDES = (np.asarray(BINARY(IMAGES))[:, 0] > 0).astype(int)


@pytest.mark.parametrize(("norm", "dual"), [(1, np.inf), (2, 2), (math.inf, 1)])
def test_a_linear_model_gets_its_exact_distance(norm, dual):
    scores, weights = np.asarray(LINEAR(IMAGES)), LINEAR.params[0][0]
    exact = np.array(
        [
            min(
                (z[y] - z[j]) / np.linalg.norm(weights[:, y] - weights[:, j], dual)
                for j in range(4)
                if j != y
            )
            for z, y in zip(scores, scores.argmax(1))
        ]
    )
    radius = ja.certify(LINEAR, IMAGES, scores.argmax(1), norm, box=False).radius
    assert (radius < exact).all() and (radius > 0.998 * exact).all()


@pytest.mark.parametrize("options", [{}, {"method": "ibp"}])
def test_the_search_ends_just_below_what_the_bounds_prove(options):
    certificate = ja.certify(BINARY, IMAGES, SIDES, **options)

    def proves(radius):
        lower, upper = ja.score_bounds(BINARY, IMAGES, radius, **options)
        return np.where(SIDES, lower[:, 0] > 0, upper[:, 0] < 0)

    assert proves(certificate.radius).all() and not proves(1.002 * certificate.radius).any()
    assert certificate.evaluations.mean() < 6


@pytest.mark.slow
def test_methods_rank_below_the_closest_example():
    options = [{"method": "ibp"}, {"inner": "forward"}, {}, {"method": "tight"}]
    intervals, forward, crown, tight = (
        ja.certify(BINARY, IMAGES, SIDES, **chosen).radius for chosen in options
    )
    found = ja.attack(jax.random.key(0), BINARY, IMAGES, SIDES, ja.MinimumNorm(norm=2))
    assert found.success.any()
    assert (np.maximum(forward, tight) < found.l2)[found.success].all() and (crown <= tight).all()
    assert 0 < intervals.mean() < forward.mean() < crown.mean() < tight.mean() / 1.05


def test_certify_one_under_jit_and_vmap_agrees_with_certify():
    proofs = jax.jit(jax.vmap(ja.certify_one, (None, 0, 0)))(BINARY, IMAGES, np.r_[1 - SIDES[0], SIDES[1:]])
    np.testing.assert_allclose(proofs.radius, [0, *ja.certify(BINARY, IMAGES, SIDES).radius[1:]], rtol=2e-3)
    assert [list(STATUSES)[code] for code in proofs.status[:2]] == ["misclassified", "certified"]


@pytest.mark.parametrize("options", [{"method": "tight"}, {"inner": "forward"}])
def test_certify_one_lowers_for_accelerators(options):
    kernel = jax.jit(lambda *arguments: ja.certify_one(*arguments, **options))
    exported = jax.export.export(kernel, platforms=("cuda", "tpu"))(BINARY, IMAGES[0], 0)
    products = [line for line in exported.mlir_module().splitlines() if "stablehlo.dot_general" in line]
    assert products and all("HIGHEST" in line for line in products)
    assert "callback" not in exported.mlir_module()


def changed(layer, part, change):
    layers = [list(pair) for pair in BINARY.params]
    layers[layer][part] = change(layers[layer][part])
    return BINARY.replace(params=[tuple(pair) for pair in layers])


def test_statuses_give_radius_zero_and_say_why():
    wrong = ja.certify(BINARY, IMAGES, 1 - SIDES)
    broken = ja.certify(changed(0, 0, lambda weights: weights * np.nan), IMAGES, SIDES)
    score = BINARY(IMAGES[:1])[0]
    level = changed(2, 1, lambda bias: bias - score + np.float32(3e-7))
    tied = ja.certify(level, IMAGES[:1], [1])
    assert [set(c.status) for c in (wrong, broken, tied)] == [{"misclassified"}, {"not_finite"}, {"tie"}]
    assert not any(c.radius.any() for c in (wrong, broken, tied))


def test_a_deep_network_gets_its_tiny_radius_and_too_loose():
    deep = network(*[24] * 12, 2)
    certificate = ja.certify(deep, IMAGES, deep(IMAGES).argmax(1), method="ibp")
    assert (certificate.radius > 0).all() and (certificate.radius < 1e-5).all()
    assert "not of the model" in certificate.messages["too_loose"]


def test_a_class_that_never_changes_is_certified_over_the_whole_box():
    certificate = ja.certify(changed(2, 1, lambda bias: bias + 1e3), IMAGES, np.ones(6))
    np.testing.assert_allclose(
        certificate.radius, np.linalg.norm(np.maximum(IMAGES, 1 - IMAGES).reshape(6, -1), axis=1), 1e-5
    )


def test_a_saturated_softmax_changes_no_radius():
    def probabilities(layers, images):
        return jax.nn.softmax(1e3 * apply(layers, images))

    labels = LINEAR(IMAGES).argmax(1)
    radii = [
        ja.certify(m, IMAGES, labels, box=False).radius for m in (LINEAR, LINEAR.replace(apply=probabilities))
    ]
    np.testing.assert_allclose(*radii, rtol=2e-3)


def test_the_bound_gap_is_the_upper_bound_of_the_lead():
    gap, gradient = jax.value_and_grad(bound_gap, 1)(BINARY, IMAGES[0], 1, -1, 0.1, 2)
    assert float(gap) == pytest.approx(float(ja.score_bounds(BINARY, IMAGES, 0.1)[1][0, 0]), abs=1e-4)
    assert bound_gap(BINARY, IMAGES[0] - 1e-3 * jnp.sign(gradient), 1, -1, 0.1, 2) < gap


def test_large_networks_get_a_cheaper_plan():
    def stack(kernels, images):
        for kernel in kernels:
            images = jax.nn.relu(jax.lax.conv(images, kernel, (1, 1), "SAME"))
        return images.mean((2, 3))

    model = ja.Model(stack, [np.zeros((64, 64, 3, 3), np.float32)] * 4)
    plans = [ja.plan_for(model, (64, side, side)).inner for side in (4, 16, 224)]
    assert plans == ["backward", "forward", "interval"]


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: ja.certify(ja.BlackBox(BINARY), IMAGES, SIDES), "BlackBox"),
        (lambda: ja.certify(BINARY, IMAGES, SIDES, 3), "norm"),
        (lambda: ja.certify(BINARY, IMAGES, SIDES, method="alpha"), "method"),
        (lambda: ja.certify(BINARY, IMAGES, SIDES + 2), "labels"),
        (lambda: ja.certify_one(BINARY, IMAGES, SIDES), "one image"),
        (lambda: ja.score_bounds(BINARY, IMAGES, -0.1), "epsilon"),
        (lambda: ja.score_bounds(BINARY, IMAGES, [0.1, 0.2]), "one an image"),
    ],
)
def test_bad_input_is_named(call, cause):
    with pytest.raises(InputError, match=cause):
        call()


def test_the_command_certifies_the_bundled_digits(cli, tmp_path):
    done = cli("jaxattack", "certify", "--limit", 12, "--epsilon", "0.01,5", "--json", "--out", tmp_path)
    summary = json.loads(done.stdout)
    assert summary["mean_radius"] > 0.25 and len(summary["results"]) == 12
    assert [at["certified_accuracy"] for at in summary["robustness"]] == [summary["clean_accuracy"], 0]
    assert len((tmp_path / "certificates.csv").read_text().splitlines()) == 13
