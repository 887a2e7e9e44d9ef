"""What `attack` does for every method: inputs, counts, statuses, and stopping."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxattack as ja
from jaxattack.attacks.base import Limits
from jaxattack.driver.attacking import attack_subject
from jaxattack.driver.scoring import margins_of
from jaxattack.driver.subject import prepare
from jaxsweep import InputError

KEY = jax.random.key(0)
RANDOM = np.random.default_rng(1)
IMAGES = RANDOM.integers(0, 256, (20, 6, 9, 1)).astype(np.uint8)
PIXELS = IMAGES.astype(np.float32) / 255
WEIGHTS = RANDOM.normal(size=(54, 4)).astype(np.float32)
GRADIENT, SCORES = ja.PGD(epsilon=0.2, norm=2, steps=10), ja.SparseRS(queries=40, pixels=1)


def linear(weights, images):
    return (images.reshape(len(images), -1) - 0.5) @ weights


MODEL, LABELS = ja.Model(linear, WEIGHTS), linear(WEIGHTS, PIXELS).argmax(1)


def run(model=MODEL, method=GRADIENT, images=IMAGES, labels=LABELS, **options):
    return ja.attack(KEY, model, images, labels, method, **options)


@pytest.mark.parametrize("method", [GRADIENT, SCORES])
def test_refilled_lanes_change_no_result(method):
    whole, refilled = run(method=method), run(method=method, batch_size=3)
    assert 0 < whole.success.sum() < len(IMAGES)
    np.testing.assert_array_equal(whole.queries, refilled.queries)
    np.testing.assert_allclose(whole.adversarial, refilled.adversarial, atol=1e-5)


def test_misclassified_images_are_counted_apart_and_left_alone():
    labels = np.where(np.arange(20) < 5, (LABELS + 1) % 4, LABELS)
    result = run(labels=labels)
    assert list(result.status[:5]) == ["misclassified"] * 5
    assert not result.success[:5].any() and (result.queries[:5] == 1).all()
    np.testing.assert_array_equal(result.adversarial[:5], PIXELS[:5])
    assert result.success_rate == result.success[5:].mean()
    assert np.isnan(run(labels=(LABELS + 1) % 4).success_rate)


def test_a_saturated_softmax_weakens_no_attack():
    sharp = ja.Model(lambda weights, images: jax.nn.softmax(100 * linear(weights, images)), WEIGHTS)
    np.testing.assert_array_equal(run(sharp).success, run().success)
    box = ja.BlackBox(lambda images: np.asarray(jax.nn.softmax(5 * linear(WEIGHTS, images))))
    np.testing.assert_array_equal(run(box, SCORES).queries, run(method=SCORES).queries)


def test_an_ensemble_of_probabilities_is_attacked_in_logarithms():
    def ensemble(weights, images):
        return (jax.nn.softmax(3 * linear(weights, images)) + jax.nn.softmax(4 * linear(weights, images))) / 2

    assert run(ja.Model(ensemble, WEIGHTS)).success.sum() >= run().success.sum() - 1


@pytest.mark.parametrize("head", [lambda score: score, jax.nn.sigmoid])
def test_a_single_score_means_two_classes(head):
    def apply(weights, images):
        return head(linear(weights, images)[:, 0])

    labels = linear(WEIGHTS, PIXELS)[:, 0] > 0
    box = ja.BlackBox(lambda images: apply(WEIGHTS, images))
    for result in (run(ja.Model(apply, WEIGHTS), labels=labels), run(box, SCORES, labels=labels)):
        assert result.correct.all() and result.success.any()
        assert ((linear(WEIGHTS, result.adversarial)[:, 0] > 0) != labels)[result.success].all()


def test_quantized_examples_survive_being_saved():
    result = run(quantize=True)
    saved = np.rint(result.adversarial * 255).astype(np.uint8)
    np.testing.assert_array_equal(saved.astype(np.float32) / 255, result.adversarial)
    assert result.success.any() and (np.argmax(MODEL(saved), 1) != LABELS)[result.success].all()
    assert result.l2.max() <= 0.2 + 1e-5


def test_a_model_without_gradients_is_not_called_robust():
    flat = ja.Model(lambda weights, images: linear(weights, jnp.round(images * 255) / 255), WEIGHTS)
    result = run(flat)
    assert "not_found" not in result.status and "no_gradient" in result.status


def test_a_model_that_depends_on_its_batch_is_scored_one_image_at_a_time():
    def scaled_by_batch(weights, images):
        return linear(weights, images - images.mean() + 0.5)

    def scaled_alone(weights, images):
        return linear(weights, images - images.mean((1, 2, 3), keepdims=True) + 0.5)

    labels = scaled_alone(WEIGHTS, PIXELS).argmax(1)
    subject = prepare(ja.Model(scaled_by_batch, WEIGHTS), IMAGES, labels)
    result, twin = attack_subject(KEY, subject, GRADIENT), run(ja.Model(scaled_alone, WEIGHTS), labels=labels)
    assert result.correct.all() and 0 < result.success.sum() < len(IMAGES)
    np.testing.assert_array_equal(result.status, twin.status)
    assert "scored alone" in subject.notes[0] and "random" not in subject.notes[0]


def noisy(weights, images, key):
    return linear(weights, images + 0.1 * jax.random.normal(key, images.shape))


def noisy_by_place(weights, images):
    return noisy(weights, images, KEY)


NOISE = np.random.default_rng(0)


def noisy_service(images):
    return linear(WEIGHTS, images + 0.1 * NOISE.normal(size=images.shape))


@pytest.mark.parametrize(
    ("model", "method"),
    [
        (ja.Model(noisy, WEIGHTS, key=KEY), GRADIENT),
        (ja.Model(noisy_by_place, WEIGHTS), GRADIENT),
        (ja.BlackBox(noisy_service, random=True), SCORES.replace(queries=200)),
    ],
)
@pytest.mark.slow
def test_a_random_model_falls_only_where_most_draws_are_wrong(model, method):
    subject = prepare(model, IMAGES, LABELS)
    result, plain = attack_subject(KEY, subject, method), run(method=method)
    assert "most of 33" in subject.notes[0] and "unstable_model" not in result.status
    assert (result.success | ~result.correct).sum() >= plain.success.sum() - 2
    draws = [noisy_service(result.adversarial).argmax(1) != LABELS for _ in range(200)]
    assert np.mean(draws, 0)[result.success].min() > 0.35 and np.mean(draws, 0)[result.success].mean() > 0.6


def test_a_black_box_that_hides_its_randomness_is_named():
    result = run(ja.BlackBox(noisy_service), SCORES)
    assert (result.status[result.correct] == "unstable_model").mean() > 0.8


@pytest.mark.parametrize("scale", [1e-5, 1e5])
def test_the_scale_of_the_logits_changes_no_verdict(scale):
    np.testing.assert_array_equal(
        run(ja.Model(linear, WEIGHTS * scale), SCORES).status, run(method=SCORES).status
    )


def test_each_image_may_have_parameters_of_its_own():
    subject, radii = prepare(MODEL, IMAGES, LABELS), np.resize([0.2, 0.0], 20)
    result = attack_subject(KEY, subject, GRADIENT.replace(epsilon=radii))
    np.testing.assert_array_equal(result.success, run().success & (radii > 0))
    np.testing.assert_array_equal(result.margin < 0, result.success)
    assert set(attack_subject(KEY, subject, GRADIENT, deadline=0).status) == {"interrupted"}


def test_scores_that_are_not_finite_are_named():
    assert set(run(ja.Model(linear, WEIGHTS * np.nan)).status) == {"bad_scores"}


def test_a_kernel_that_breaks_its_limits_is_not_believed():
    class Overreaching(ja.SparseRS):
        def limits(self, goal):
            return Limits(radius=1e-3)

    result = run(method=Overreaching(queries=40, pixels=1))
    assert "rejected" in result.status and not result.success.any()
    np.testing.assert_array_equal(result.adversarial, PIXELS)


@pytest.mark.parametrize("queries", [1, 2, 3, 7])
def test_tiny_budgets_are_kept(queries):
    seen = []
    box = ja.BlackBox(lambda images: seen.append(len(images)) or linear(WEIGHTS, images))
    result = run(box, SCORES.replace(queries=queries))
    assert result.queries.max() <= queries and result.queries.sum() == sum(seen)


@pytest.mark.parametrize("error", [ConnectionError("gone"), KeyboardInterrupt()])
def test_finished_images_are_kept_when_a_black_box_stops(error):
    seen = []

    def predict(images):
        seen.append(len(images))
        if len(seen) == 25:
            raise error
        return linear(WEIGHTS, images)

    with pytest.warns(UserWarning, match="unfinished"):
        result = run(ja.BlackBox(predict), SCORES)
    whole, done = run(method=SCORES), result.status != "interrupted"
    assert result.interruption is error and 0 < done.sum() < len(IMAGES)
    np.testing.assert_array_equal(result.status[done], whole.status[done])
    assert result.queries.sum() == sum(seen)


def test_images_are_converted_where_that_is_certain():
    expected, knowing = MODEL(PIXELS), MODEL.replace(input_shape=(6, 9, 1))
    for images in (IMAGES, IMAGES.astype(int), PIXELS[..., 0], PIXELS.astype(float) - 3e-8):
        np.testing.assert_allclose(MODEL(images), expected, atol=1e-5)
    np.testing.assert_allclose(knowing(PIXELS.transpose(0, 3, 1, 2)), expected, atol=1e-5)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"images": PIXELS * 255}, "divide by 255"),
        ({"images": PIXELS - 0.5}, "normalise"),
        ({"images": PIXELS.transpose(0, 3, 1, 2)}, "channels first"),
        ({"images": PIXELS[0]}, "one image"),
        ({"images": PIXELS * np.nan}, "NaN"),
        ({"images": PIXELS[:, :5]}, "can't be traced"),
        ({"labels": LABELS[:3]}, r"shape \(20,\)"),
        ({"labels": LABELS + 4}, "from 0 to 3"),
        ({"targets": LABELS}, "differ"),
        ({"batch_size": 0}, "batch_size"),
        ({"model": ja.BlackBox(print)}, "needs gradients"),
        ({"model": linear}, "wrap"),
    ],
)
def test_bad_input_names_its_cause(changes, cause):
    with pytest.raises(InputError, match=cause):
        run(**changes)


def test_attack_one_says_why_it_left_an_image_alone():
    images = np.stack([PIXELS[0], PIXELS[0], 10 * PIXELS[0], PIXELS[0] * np.nan, PIXELS[0]])
    labels = np.array([LABELS[0], (LABELS[0] + 1) % 4, LABELS[0], LABELS[0], 4])
    examples = jax.vmap(ja.attack_one, (None, None, 0, 0, None))(KEY, MODEL, images, labels, ja.BIM(3.0))
    assert examples.status_name.tolist() == ["success", "misclassified", *["bad_input"] * 3]
    assert examples.success.tolist() == [True] + [False] * 4
    np.testing.assert_array_equal(examples.adversarial[1:], images[1:])
    training = ja.Model(
        lambda weights, images: linear(weights, images - images.mean(0, keepdims=True)), WEIGHTS
    )
    assert jax.jit(ja.attack_one)(KEY, training, PIXELS[0], 1, ja.FGSM()).status_name == "unstable_model"


def test_an_exhaustive_attack_takes_every_step_on_every_image():
    labels, attack = (LABELS + np.arange(20) % 2) % 4, functools.partial(ja.attack_one, exhaustive=True)
    examples = jax.vmap(attack, (None, None, 0, 0, None))(KEY, MODEL, PIXELS, labels, GRADIENT)
    before, after = (
        margins_of(linear(WEIGHTS, np.asarray(x)), labels) for x in (PIXELS, examples.adversarial)
    )
    assert (examples.queries == 12).all() and (after < before - 0.5).all()
    with pytest.raises(InputError, match="with a limit"):
        attack(KEY, MODEL, PIXELS[0], 0, ja.DeepFool())


def test_a_model_of_whole_levels_gets_only_those():
    levels = 255 * run(MODEL.replace(whole_levels=True), images=PIXELS * 0.999).adversarial
    np.testing.assert_allclose(levels, np.rint(levels), atol=1e-4)


def test_a_few_queries_show_whether_a_black_box_is_random():
    def by_batch(images):
        return linear(WEIGHTS, images - images.mean() + 0.5)

    boxes = noisy_service, by_batch, functools.partial(linear, WEIGHTS)
    scorers = [prepare(ja.BlackBox(predict), IMAGES, LABELS).probed().scorer for predict in boxes]
    assert [(each.random, each.batch_size == 1) for each in scorers] == [(1, 0), (0, 1), (0, 0)]
