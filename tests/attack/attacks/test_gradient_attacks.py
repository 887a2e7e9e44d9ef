"""On a linear model the closest example is known: an LP in L1 and L∞, a small QP in L2."""

import functools
import math

import jax
import numpy as np
import pytest
from scipy.fft import dctn
from scipy.optimize import brentq, linprog
from skimage.metrics import structural_similarity

import jaxattack as ja
from jaxsweep.errors import InputError

NORMS = [1, 2, math.inf]
SHAPE, CLASSES, COUNT = (12, 11, 1), 4, 8
KEY = jax.random.key(0)

draws = np.random.default_rng(0)
WEIGHTS = (draws.normal(size=(math.prod(SHAPE), CLASSES)) * [0.5, 1, 1, 2]).astype(np.float32)
IMAGES = (np.clip(draws.integers(-100, 355, (COUNT, *SHAPE)), 0, 255) / 255).astype(np.float32)
SCORES = IMAGES.reshape(COUNT, -1) @ WEIGHTS
LABELS = SCORES.argmax(1)
TARGETS = SCORES.argmin(1)


def linear(weights, images):
    return images.reshape(len(images), -1) @ weights


MODEL = ja.Model(linear, WEIGHTS)


@functools.partial(jax.jit, static_argnames="quantize")
def _run(methods, model, targets, quantize):
    def one(method, image, label, target):
        return ja.attack_one(KEY, model, image, label, method, target, quantize)

    return jax.vmap(one)(methods, IMAGES, LABELS, targets)


def run(method, model=MODEL, targets=-1, quantize=False):
    """The kernel on every image. A parameter may hold a value for each."""
    methods = jax.tree.map(lambda leaf: np.broadcast_to(leaf, COUNT), method)
    return jax.device_get(_run(methods, model, np.broadcast_to(targets, COUNT), quantize))


def distances(result, norm):
    assert result.adversarial.min() >= 0 and result.adversarial.max() <= 1
    return np.linalg.norm((result.adversarial.astype(float) - IMAGES).reshape(COUNT, -1), norm, axis=1)


def to_plane(image, normal, gain, norm):
    """The shortest change in the box whose product with `normal` is `gain`."""
    room, slope = np.where(normal > 0, 1 - image, image), np.abs(normal)
    if room @ slope < gain:
        return math.inf
    if norm == 1:
        return linprog(np.ones(len(room)), [-slope], [-gain], bounds=np.stack([0 * room, room], 1)).fun
    way = slope if norm == 2 else np.ones(len(room))
    scale = brentq(lambda scale: np.minimum(scale * way, room) @ slope - gain, 0, 1e9)
    return np.linalg.norm(np.minimum(scale * way, room), norm)


@functools.cache
def closest(norm):
    weights = WEIGHTS.astype(float).T
    return np.array(
        [
            min(
                to_plane(image.ravel(), weights[rival] - weights[label], scores[label] - scores[rival], norm)
                for rival in range(CLASSES)
                if rival != label
            )
            for image, scores, label in zip(IMAGES.astype(float), SCORES, LABELS)
        ]
    )


def scikit_ssim(result):
    options = dict(gaussian_weights=True, use_sample_covariance=False, data_range=1, channel_axis=-1)  # noqa: C408
    pairs = zip(IMAGES, result.adversarial)
    return np.array([structural_similarity(*pair, full=True, **options)[1].mean() for pair in pairs])


def reached(result):
    return (result.adversarial.reshape(COUNT, -1) @ WEIGHTS).argmax(1)


@pytest.mark.parametrize("norm", NORMS)
def test_controlled_lp_lands_on_its_radius_and_wins_just_past_the_optimum(norm):
    # L1 converges slowly, and one image's short trials pick the wrong class.
    for factor, wins in ((0.98, 0), (1.2, COUNT - 1) if norm == 1 else (1.02, COUNT), (3, COUNT)):
        radii = factor * closest(norm)
        result = run(ja.ControlledLp(radii.astype(np.float32), norm=norm))
        assert distances(result, norm) == pytest.approx(radii, rel=1e-4)
        assert result.success.sum() >= wins and result.success.any() == (factor > 1)


@pytest.mark.parametrize("norm", NORMS)
def test_controlled_lp_lands_wherever_the_box_allows_even_with_no_gradient(norm):
    farthest = np.linalg.norm(np.maximum(IMAGES, 1 - IMAGES).reshape(COUNT, -1), norm, axis=1)
    flat = ja.Model(linear, WEIGHTS * (np.arange(len(WEIGHTS)) < 60)[:, None])
    for model in (MODEL, flat):
        for share in (0, 0.99, 1.5):
            result = run(ja.ControlledLp(share * farthest, norm=norm), model)
            expected = min(share, 1) * farthest * result.correct
            assert distances(result, norm) == pytest.approx(expected, rel=1e-4)


def test_one_step_of_algorithm_1_follows_equation_16():
    alpha, radius = 0.7, 0.01
    result = run(ja.ControlledLp(np.float32(radius), alpha=np.float32(alpha), steps=1))
    for image, example, scores in zip(IMAGES, result.adversarial, SCORES):
        rival, label = np.argsort(scores)[-2:]
        pull = (WEIGHTS[:, rival] - WEIGHTS[:, label]).reshape(SHAPE) + alpha * dctn(image, norm="ortho")
        change = np.clip(image + 1e-4 * pull, 0, 1) - image
        assert example - image == pytest.approx(radius * change / np.linalg.norm(change), abs=1e-5)


@pytest.mark.parametrize("direction", ["margin", "bound"])
def test_tau_is_counted_from_the_certified_radius(direction):
    result = ja.attack(KEY, MODEL, IMAGES, LABELS, ja.ControlledLp(tau=0.05, direction=direction))
    assert result.floor == pytest.approx(closest(2), rel=0.02)
    assert distances(result, 2) == pytest.approx(result.floor + 0.05, rel=1e-4)
    assert result.success.mean() >= (1 if direction == "margin" else 0.75)


def test_an_example_that_meets_the_certified_radius_ends_the_search():
    result = ja.attack(KEY, MODEL, IMAGES, LABELS, ja.MinimumNorm(), floors=closest(2))
    assert result.success.all() and np.median(result.queries) < 15


def test_radius_and_tau_exclude_each_other():
    with pytest.raises(InputError, match="radius or tau"):
        ja.ControlledLp(radius=1.0, tau=0.1)


def test_controlled_ssim_lands_on_its_target():
    for target in (0.2, 0.7, 0.999, 1.0):
        result = run(ja.ControlledSSIM(target))
        assert scikit_ssim(result) == pytest.approx(target, abs=1e-3)
        assert distances(result, 2).all() == (target < 1)
        assert result.success.all() or target > 0.7


@pytest.mark.parametrize("norm", NORMS)
def test_minimum_norm_finds_the_optimum(norm):
    result = run(ja.MinimumNorm(norm))
    assert result.success.all()
    assert distances(result, norm) == pytest.approx(closest(norm), rel=0.02 if norm == 1 else 0.005)


@pytest.mark.parametrize("norm", NORMS)
def test_minimum_norm_ends_on_a_close_8_bit_image(norm):
    result = run(ja.MinimumNorm(norm), quantize=True)
    levels = result.adversarial * 255
    assert np.abs(levels - levels.round()).max() < 1e-4
    assert (reached(result) != LABELS).all()
    assert (distances(result, norm) <= 1.03 * closest(norm) + {1: 2, 2: 2, math.inf: 1}[norm] / 255).all()


@pytest.mark.parametrize("norm", NORMS)
def test_deepfool_is_near_the_optimum(norm):
    result = run(ja.DeepFool(norm))
    assert result.success.all()
    assert np.median(distances(result, norm) / closest(norm)) == pytest.approx(1.02, abs=0.01)


@pytest.mark.parametrize("norm", NORMS)
def test_pgd_wins_inside_its_ball_and_stops(norm):
    radii = (1.5 * closest(norm)).astype(np.float32)
    result = run(ja.PGD(radii, norm))
    assert result.success.all() and (result.queries < 50).all()
    assert (distances(result, norm) <= radii * (1 + 1e-5)).all()


def test_fgsm_is_the_sign_of_the_cross_entropy_gradient():
    odds = np.exp(SCORES.astype(float) - SCORES.max(1, keepdims=True)) * (
        np.arange(CLASSES) != LABELS[:, None]
    )
    gradients = (odds - np.eye(CLASSES)[LABELS] * odds.sum(1, keepdims=True)) @ WEIGHTS.T
    expected = np.clip(IMAGES + 0.1 * np.sign(gradients).reshape(IMAGES.shape), 0, 1)
    assert run(ja.FGSM(0.1, math.inf)).adversarial == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize(
    "method",
    [
        ja.ControlledLp(np.float32(4)),
        ja.ControlledSSIM(0.2),
        ja.MinimumNorm(),
        ja.DeepFool(),
        ja.PGD(np.float32(4)),
    ],
    ids=lambda method: type(method).__name__,
)
def test_targets_are_reached(method):
    assert (reached(run(method, targets=TARGETS)) == TARGETS).all()


@pytest.mark.parametrize(
    "method", [ja.ControlledLp(np.float64(4)), ja.MinimumNorm()], ids=["controlled", "minimum"]
)
def test_64_bit_mode_works(method):
    with jax.enable_x64(True):
        assert run(method, quantize=True).success.all()


def test_a_change_of_under_one_level_a_pixel_survives_the_grid():
    radius = 0.4 * math.sqrt(math.prod(SHAPE)) / 255
    found = distances(run(ja.ControlledLp(radius), quantize=True), 2)
    assert (found <= radius * (1 + 1e-5)).all() and (found > 0.9 * radius).all()


@pytest.mark.parametrize(("norm", "loss"), [(1, "margin"), (2, "dlr"), (math.inf, "ce")])
def test_apgd_wins_near_the_optimum_and_reaches_targets(norm, loss):
    def attack(radii, **options):
        result = run(ja.APGD(np.float32(radii), norm, loss=loss), **options)
        assert (distances(result, norm) <= radii * (1 + 1e-5)).all()
        return result

    assert not attack(0.98 * closest(norm)).success.any()
    # An untargeted loss heads for the runner-up, which need not be the nearest class.
    second = SCORES.argsort(1)[:, -2]
    normals, gains = WEIGHTS.T[second] - WEIGHTS.T[LABELS], np.ptp(np.sort(SCORES)[:, -2:], axis=1)
    planes = np.array([to_plane(*each, norm) for each in zip(IMAGES.reshape(COUNT, -1), normals, gains)])
    assert attack(1.15 * planes).success.all()
    assert (
        reached(attack(np.full(COUNT, 0.5 * IMAGES[0].size ** (1 / norm)), targets=TARGETS)) == TARGETS
    ).all()


@pytest.mark.parametrize("attack", [ja.FGSM, ja.ControlledLp, ja.DeepFool, ja.MinimumNorm])
def test_a_users_loss_steers_the_attack(attack):
    result = run(attack(loss=lambda logits, label: logits[3]))
    change = (result.adversarial - IMAGES).reshape(COUNT, -1)
    assert (change * WEIGHTS[:, 3] >= -1e-6).all() and (change @ WEIGHTS[:, 3] > 0).all()
    with pytest.raises(InputError, match="loss must be"):
        attack(loss="hinge")
