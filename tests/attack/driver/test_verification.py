"""`verify` against the exact distances of a mixed-integer programme, on tiny networks."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import optimize

import jaxattack as ja
from jaxattack.bounds.activations import Relu
from jaxattack.bounds.complete import verifier
from jaxattack.bounds.complete.relus import with_relus
from jaxattack.bounds.complete.verifier import Budget, Verifier
from jaxattack.bounds.network import build
from jaxattack.bounds.regions import Region
from jaxattack.core.graph import trace
from jaxattack.driver.subject import prepare
from jaxattack.driver.verification import verify_subject
from jaxsweep.errors import InputError
from tests.attack.bounds import layers

BIG = 60  # beyond any value in these networks


@pytest.fixture(autouse=True, scope="module")
def quick_compilation():
    jax.config.update("jax_disable_most_optimizations", True)
    yield
    jax.config.update("jax_disable_most_optimizations", False)


def apply(weights, images):
    """A ReLU layer, then a max pool over pairs."""
    first, second, third = weights
    hidden = jax.nn.relu((images.reshape(len(images), -1) - 0.5) @ first[:-1] + first[-1:])
    pooled = (hidden @ second[:-1] + second[-1:]).reshape(len(images), -1, 2).max(2)
    return pooled @ third[:-1] + third[-1:]


def draw(seed):
    rng = np.random.default_rng(seed)
    weights = [layers.normal(rng, rows + 1, columns) for rows, columns in ((6, 8), (8, 8), (4, 3))]
    model = ja.Model(apply, [np.float32(np.r_[matrix[:-1], matrix[-1:] / 4]) for matrix in weights])
    images = np.float32(rng.uniform(-0.2, 1.2, (2, 3, 2, 1)).clip(0, 1))
    return model, images, np.asarray(model(images)).argmax(1)


def exact_distance(weights, image, label):
    """The least L∞ distance to another class. Variables: pixels, ReLUs, maxima, their switches, distance."""
    (first, second, third), point = map(np.float64, weights), image.ravel()[:, None]
    x, h, m, on, left, t, one = np.split(np.eye(32), np.cumsum([6, 8, 4, 8, 4, 1]))
    z = first[:-1].T @ (x - 0.5 * one) + first[-1][:, None] * one
    pairs = second[:-1].T @ h + second[-1][:, None] * one
    scores, a, b = third[:-1].T @ m + third[-1][:, None] * one, pairs[::2], pairs[1::2]
    positive = [x, one - x, t - x + point * one, t + x - point * one, h, h - z, BIG * on - h]
    positive += [z + BIG * (one - on) - h, m - a, m - b, a + BIG * (one - left) - m, b + BIG * left - m]
    binary = np.r_[on, left, one].sum(0)
    ends = optimize.Bounds(np.where(binary, one[0], -np.inf), np.where(binary, 1, np.inf))
    found = [
        optimize.milp(
            t[0], integrality=binary, bounds=ends, constraints=(np.vstack([*positive, gap]), 0, np.inf)
        )
        for gap in np.delete(scores - scores[label], label, 0)
    ]
    return min(result.fun if result.success else math.inf for result in found)


@pytest.fixture(scope="module")
def cases():
    drawn = [draw(seed) for seed in range(8)]
    return [
        (*case, np.array([exact_distance(case[0].params, *pair) for pair in zip(*case[1:])]))
        for case in drawn
    ]


def test_branch_and_bound_alone_agrees_with_a_milp(cases):
    shared, reasons = Verifier(), []
    for model, images, labels, exact in cases:
        for factor in (0.99, 1.01):
            epsilons = np.minimum(factor * exact, 1)
            found = verify_subject(prepare(model, images, labels), epsilons, math.inf, Budget(), shared)
            assert found.status.tolist() == np.where(epsilons < exact, "proved", "broken").tolist()
            assert ((model(found.adversarial).argmax(1) != labels) == (found.status == "broken")).all()
            assert (abs(found.adversarial - images).max((1, 2, 3)) <= epsilons + 1e-6).all()
            reasons += found.reason.tolist()
    assert reasons.count("branching") >= 10


def test_no_broken_image_is_proved_when_attacks_find_nothing(cases, monkeypatch):
    monkeypatch.setattr(verifier._CounterexampleSearch, "checked", lambda *_: None)
    monkeypatch.setattr(verifier, "MOST_ABANDONED", 0)
    for model, images, labels, exact in cases:
        found = verify_subject(
            prepare(model, images, labels), np.minimum(1.001 * exact, 1), math.inf, Budget()
        )
        assert (found.status == "undecided")[exact < 1].all()


def test_verify_gives_each_status_and_keeps_its_budget(cases):
    model, images, labels, exact = cases[0]
    images, epsilons = images[[0, 0, 0, 0]], exact[0] * np.array([0, 0.99, 1.5, 1])
    labels = (labels[0] + np.array([0, 0, 0, 1])) % 3
    found = ja.verify(model, images, labels, epsilons)
    assert found.status.tolist() == ["proved", "proved", "broken", "misclassified"]
    assert found.predicted.tolist() == model(found.adversarial).argmax(1).tolist() and found.seconds[1] > 0
    short = ja.verify(model, images, labels, epsilons, work=1)
    assert (short.status[1], short.reason[1]) == ("undecided", "limit")
    for wrong in ({"time_limit": -1}, {"epsilon": -0.1}, {"norm": 3}):
        with pytest.raises(InputError, match=next(iter(wrong))):
            ja.verify(model, images, labels, **{"epsilon": 0.1, **wrong})


@pytest.mark.slow
def test_complete_radii_close_in_on_the_nearest_l2_example(cases):
    model, images, labels, _ = cases[0]
    tight, complete = (
        ja.certify(model, images, labels, method=name).radius for name in ("tight", "complete")
    )
    beyond = verify_subject(prepare(model, images, labels), 1.03 * complete, 2, Budget())
    assert (1.05 * tight < complete).all() and (beyond.status == "broken").all()
    distances = np.linalg.norm((beyond.adversarial - images).reshape(2, -1), axis=1)
    assert (complete < distances).all()


def test_a_smooth_layer_keeps_its_lines_while_relus_are_split():
    def function(threshold, x):  # |x| - |x| is 0, which only a split shows
        return jnp.tanh(x[1:] + jax.nn.relu(x[:1]) - jax.nn.relu(-x[:1]) - x[:1]) - threshold

    region, least = Region(jnp.float32(1), jnp.array([1, 0.1]), jnp.array([1, 0.1])), np.tanh(-0.1)
    problems = [jax.tree_util.Partial(function, np.float32(least + gap)) for gap in (-0.25, 0.01)]
    proved, broken = (Verifier().prepare(problem, jnp.zeros(2), region)(Budget()) for problem in problems)
    assert (proved.status, broken.status) == ("proved", "broken") and proved.subproblems


@pytest.mark.parametrize("layer", [layers.pooling, layers.clamps, layers.jumps])
def test_activations_rewritten_as_relus_change_as_the_originals_do(layer):
    def function(x):
        rng = np.random.default_rng(0)
        return jnp.concatenate([jax.nn.leaky_relu(x).ravel(), *(layer(rng, x).ravel() for _ in range(2))])

    @jax.jit
    def both(centre, point):
        graph = trace(function, centre, inline_all=True)
        network = with_relus(build(graph, graph.output))
        values, changes = network.at(centre), {network.nodes[0]: point - centre}
        for node in network.nodes[1:]:
            given = [changes[parent] for parent in node.parents]
            if isinstance(node, Relu):
                changes[node] = node.change(values[node.parents[0]], *given)
            elif node in network.activations:
                changes[node] = node.function(values[node.parents[0]] + given[0]) - values[node]
            else:
                changes[node] = node.apply(*given)
        return values[node] + changes[node], function(point)

    for pair in layers.normal(np.random.default_rng(1), 20, 2, 4, 3, 2):
        np.testing.assert_allclose(*both(*pair), atol=1e-5)
