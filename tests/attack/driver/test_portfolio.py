import functools
import math
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxattack as ja
from jaxattack.driver import portfolio
from jaxsweep.errors import InputError

KEY, COUNT, EPSILON = jax.random.key(0), 200, 0.04
draws = np.random.default_rng(0)
LAYERS = [draws.normal(size=shape).astype(np.float32) / 4 for shape in ((36, 24), (24, 4))]
IMAGES = draws.random((COUNT, 6, 6, 1), np.float32)


def network(layers, images):
    return jax.nn.relu((images.reshape(len(images), -1) - 0.5) @ layers[0]) @ layers[1]


def rounded(layers, images):
    return network(layers, jnp.round(255 * images) / 255)


def misleading(layers, images):
    """The network's scores with the gradients of another, in a loop that no rewriting enters."""

    def scores(_, __):
        decoy = network([layers[0][::-1], layers[1]], images)
        return None, decoy + jax.lax.stop_gradient(network(layers, images) - decoy)

    return jax.lax.scan(scores, None, length=1)[1][0]


PLAIN = ja.Model(network, LAYERS)
LABELS = np.asarray(PLAIN(IMAGES)).argmax(1)


def standing(model, count=COUNT, **options):
    options = {"method": "none", "batch_size": 8, "radii": [EPSILON], **options}
    found = ja.bracket(KEY, model, IMAGES[:count], LABELS[:count], math.inf, **options)
    assert (np.asarray(model(found.adversarial)).argmax(1) != LABELS[:count])[found.success].all()
    return found.undecided(EPSILON), found


@functools.cache
def plain():
    return standing(PLAIN)[0]


@pytest.mark.parametrize("name", ["PGD", "APGD", "Square", "MinimumNorm", "DeepFool", "ControlledLp"])
@pytest.mark.slow
def test_no_single_attack_breaks_what_the_portfolio_left(name):
    closest = name in ("MinimumNorm", "DeepFool")
    method = getattr(ja, name)(*[EPSILON] * (not closest), norm=math.inf)
    result = ja.attack(KEY, PLAIN, IMAGES, LABELS, method)
    assert 40 < plain().sum() < 160
    assert (plain() & result.success & (result.linf <= EPSILON * 1.0001)).sum() <= 1


@pytest.mark.parametrize("scale", [1e-6, 1e5])
def test_the_scale_of_the_logits_changes_no_verdict(scale):
    model = PLAIN.replace(params=[LAYERS[0], LAYERS[1] * np.float32(scale)])
    assert (standing(model, 40)[0] == plain()[:40]).all()


def test_rounding_hides_nothing():
    left, found = standing(ja.Model(rounded, LAYERS), 40)
    assert abs(left.sum() - plain()[:40].sum()) <= 2 and not found.notes
    assert set(found.found_by[found.success]) <= {"minimum-norm", "restart-pgd"}


@pytest.mark.slow
def test_scores_and_a_surrogate_beat_misleading_gradients_and_say_so():
    model = ja.Model(misleading, LAYERS)
    left, found = standing(model, 40, queries=200)
    assert left.sum() <= plain()[:40].sum() + 1
    assert "square" in found.found_by and "sees only scores broke" in found.notes[0]
    left, found = standing(model, 40, queries=3, surrogate=PLAIN)
    assert left.sum() <= plain()[:40].sum() + 1
    assert "transfer" in found.found_by and "surrogate broke" in found.notes[0]


def test_a_surrogate_serves_a_black_box():
    box = ja.BlackBox(lambda images: np.maximum((images.reshape(-1, 36) - 0.5) @ LAYERS[0], 0) @ LAYERS[1])
    assert standing(box, 40, queries=3, surrogate=PLAIN)[0].sum() <= plain()[:40].sum() + 1
    with pytest.raises(InputError, match="3 classes"):
        standing(box, 8, surrogate=PLAIN.replace(params=[LAYERS[0], LAYERS[1][:, :3]]))


def test_no_effort_goes_to_a_decided_pair(monkeypatch):
    tried, attack_subject = [], portfolio.attack_subject

    def record(key, subject, method, **options):
        tried.append((options["indices"], getattr(method, "epsilon", None), options["floors"]))
        return attack_subject(key, subject, method, **options)

    monkeypatch.setattr(portfolio, "attack_subject", record)
    _, found = standing(PLAIN, 40, method="crown")
    assert len(tried) > 2 and (found.lower >= EPSILON).any()
    assert all((radii > found.lower[rows]).all() for rows, radii, _ in tried[1:])


@pytest.mark.parametrize("cause", ["Ctrl-C", "The time limit"])
def test_a_stop_keeps_what_is_finished(monkeypatch, cause):
    def restarts(self):
        if cause == "Ctrl-C":
            raise KeyboardInterrupt
        monkeypatch.setattr(portfolio, "time", types.SimpleNamespace(monotonic=lambda: math.inf))

    monkeypatch.setattr(portfolio.Portfolio, "restarts", restarts)
    if cause == "Ctrl-C":
        with pytest.warns(UserWarning, match="unfinished"):
            _, found = standing(PLAIN, 40)
    else:
        _, found = standing(PLAIN, 40, time_limit=1e6)
    assert found.success.all() and not found.attacks_finished and found.missing[-1].startswith(cause)


def test_branch_and_bound_decides_what_crown_and_the_attacks_left():
    left, found = standing(PLAIN, 40, method="auto")
    assert not left.any() and ((found.lower >= EPSILON) == plain()[:40]).all()
    assert {"crown"} < set(found.proved_by)
