"""Bounds against sampled and attacked points, textbook CROWN in NumPy, and exact optima."""

import itertools
import math
import re

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from scipy import optimize

import jaxattack as ja
from jaxattack.bounds import forward
from jaxattack.bounds.regions import Region
from jaxattack.core.convolution import Geometry, convolve
from jaxattack.core.graph import before_softmax
from jaxattack.core.norms import Norm
from jaxsweep.errors import InputError

SHAPE = (6, 5, 2)


def draws(seed):
    """weights(*shape) gives the same series of random arrays whenever the network is traced."""
    rng = np.random.default_rng(seed)

    def weights(*shape):
        return (1.5 * rng.normal(size=shape) / math.sqrt(math.prod(shape[:-1]))).astype(np.float32)

    return weights


def dense(w, x, outputs):
    x = x.reshape(len(x), -1)
    return x @ w(x.shape[1], outputs) + w(1, outputs) / 5


def convolutions(w, x):
    x = (x - w(1, 1, 1, 2) / 9) / np.float32([[[[0.5, -0.8]]]])
    x = jax.nn.relu(convolve(x, w(3, 3, 2, 4), Geometry(padding=((1, 1), (1, 1)))))
    x = x.transpose(0, 3, 1, 2)
    skip = lax.conv_general_dilated(x, w(4, 1, 1, 4).T.reshape(4, 4, 1, 1), (2, 2), "SAME")
    x = lax.conv_general_dilated(x, w(3, 2, 2, 4).T, (2, 2), ((1, 0), (1, 2)), feature_group_count=2)
    return dense(w, jax.nn.relu(x * w(1, 4, 1, 1) + skip), 3)


def pools(w, x):
    x = lax.conv_transpose(x, w(2, 2, 2, 3), (2, 1), "SAME")
    x = nn.max_pool(x, (3, 2), (2, 1), "SAME")
    x = nn.max_pool(jax.nn.relu(x)[:, :, :4], (2, 2), (2, 2))
    x = jnp.concatenate([nn.avg_pool(x, (2, 2), padding="SAME"), -x], -1)
    left, right = jnp.split(dense(w, x, 12), 2, 1)
    return dense(w, jnp.concatenate([jnp.maximum(left, right), x.min((1, 2))], 1), 3)


def pieces(w, x):
    x = dense(w, jnp.clip(x, 0.1, 0.9), 8)
    x = dense(w, jnp.where(x > 0, x, w(1, 8) * x) + jax.nn.hard_tanh(x), 8)
    return dense(w, jax.nn.leaky_relu(x) - abs(x) + x * (x > 0.2), 3)


def smooth(w, x):
    layers = np.stack([w(6, 6), w(6, 6)])
    x, _ = lax.scan(lambda x, layer: (jnp.tanh(x @ layer), None), dense(w, x, 6), layers)
    return dense(w, 1 / (1 + jnp.exp(-3 * x[:, np.array([0, 0, 5, 2])])), 3)


def perceptron(w, x):
    for width in (80, 70):
        x = jax.nn.relu(dense(w, x, width))
    return dense(w, x, 3)


def model_of(network):
    return ja.Model(lambda _, images: network(draws(0), images))


def reached(model, images, epsilons, norm):
    """The least and greatest scores met by projected gradient steps from random starts."""

    def climb(key, image, epsilon, direction):
        def score(change):
            return model.apply(None, (image + change)[None])[0]

        def step(change, rate):
            gradient = jax.grad(lambda change: score(change) @ direction)(change)
            gradient = jnp.sign(gradient) if norm == math.inf else gradient / (abs(gradient).max() + 1e-12)
            return project(change + rate * epsilon * gradient), score(change)

        def project(change):
            change = jnp.clip(change, -image, 1 - image)
            if norm == math.inf:
                return jnp.clip(change, -epsilon, epsilon)
            return change * jnp.minimum(1, epsilon / (jnp.linalg.vector_norm(change, ord=norm) + 1e-30))

        return lax.scan(step, project(epsilon * jax.random.normal(key, SHAPE)), jnp.geomspace(2, 0.02, 40))[1]

    directions = jnp.tile(jnp.concatenate([jnp.eye(3), -jnp.eye(3)]), (4, 1))
    keys = jax.random.split(jax.random.key(0), len(directions))
    each = jax.vmap(jax.vmap(climb, (0, None, None, 0)), (None, 0, 0, None))
    scores = jax.jit(each)(keys, images, epsilons, directions)
    return scores.min((1, 2)), scores.max((1, 2))


IMAGES = np.random.default_rng(1).uniform(-0.3, 1.3, (12, *SHAPE)).clip(0, 1).astype(np.float32)
CASES = [
    (convolutions, 2, "crown", "auto"),
    (pools, math.inf, "crown", "auto"),
    (pieces, math.inf, "crown", "auto"),
    (smooth, 1, "crown", "auto"),
]


def check_soundness(network, norm, method, inner):
    model = model_of(network)
    epsilons = np.float32([0, *np.geomspace(1e-3, 1, 11)]) * {1: 6, 2: 2, math.inf: 0.5}[norm]
    lower, upper = ja.score_bounds(model, IMAGES, epsilons, norm, method=method, inner=inner)
    least, greatest = reached(model, IMAGES, epsilons, norm)
    assert np.isfinite(lower).all() and np.isfinite(upper).all()
    assert (lower <= least).all() and (greatest <= upper).all()
    assert (upper - lower)[0].max() < 1e-4
    if method != "ibp":
        assert (upper - lower)[1].sum() < 3 * (greatest - least)[1].sum()


@pytest.mark.parametrize(("network", "norm", "method", "inner"), CASES)
def test_no_point_lies_outside_the_bounds(network, norm, method, inner):
    check_soundness(network, norm, method, inner)


def test_the_forward_method_is_sound_when_its_budget_runs_out(monkeypatch):
    monkeypatch.setattr(forward, "ERROR_WORK", 1e5)
    check_soundness(lambda w, x: perceptron(w, nn.max_pool(x * w(1, 1, 1, 2), (2, 2))), 2, "crown", "forward")


@pytest.mark.slow
def test_tight_bounds_enclose_a_dense_sample_of_three_pixels():
    class Network(nn.Module):
        @nn.compact
        def __call__(self, x):
            x = nn.relu(nn.BatchNorm(use_running_average=True)(nn.Conv(4, (1, 2))(x))).reshape(len(x), -1)
            return nn.Dense(2)(nn.relu(nn.Dense(12)(x) + x))

    rng, network = np.random.default_rng(4), Network()
    images, epsilons = rng.uniform(-0.2, 1.2, (4, 1, 3, 1)).clip(0, 1), np.array([0.03, 0.1, 0.3, 1])
    changes = rng.normal(size=(2000, 4, 3))
    changes *= epsilons[:, None] / np.maximum(np.linalg.norm(changes, axis=2, keepdims=True), 1)
    points = (images + changes.reshape(-1, *images.shape)).clip(0, 1).reshape(-1, 1, 3, 1)
    shapes = jax.eval_shape(network.init, jax.random.key(0), points[:1])
    widths = []
    for _ in range(12):
        variables = jax.tree.map(lambda leaf: rng.normal(size=leaf.shape).astype(np.float32), shapes)
        model = ja.Model(
            network.apply, {**variables, "batch_stats": jax.tree.map(abs, variables["batch_stats"])}
        )
        lower, upper = ja.score_bounds(model, images, epsilons, method="tight")
        scores = np.reshape(model(points), (-1, 4, 2))
        assert (lower <= scores.min(0)).all() and (scores.max(0) <= upper).all()
        plain = ja.score_bounds(model, images, epsilons)
        assert (lower >= plain[0] - 1e-5).all() and (upper <= plain[1] + 1e-5).all()
        widths.append([(upper - lower).sum(), (plain[1] - plain[0]).sum(), np.ptp(scores, axis=0).sum()])
    tight, crown, sampled = np.transpose(widths)
    assert (tight < 1.7 * sampled).all() and (tight < crown).all()
    assert (tight - sampled).sum() < 0.6 * (crown - sampled).sum()  # it closes 47% of CROWN's gap


def textbook_crown(layers, point, epsilon, dual):
    bounds = []
    for weights, bias in layers:
        ends = []
        for sign in (1, -1):
            rows, offset = sign * weights.T, sign * bias
            for (earlier, earlier_bias), (low, high) in zip(layers[: len(bounds)][::-1], bounds[::-1]):
                chord = high.clip(0) / (high.clip(0) - low.clip(max=0))
                offset = offset - rows.clip(max=0) @ (chord * low.clip(max=0))
                rows = rows.clip(0) * (low + high > 0) + rows.clip(max=0) * chord
                rows, offset = rows @ earlier.T, offset + rows @ earlier_bias
            ends.append(sign * (rows @ point + offset - epsilon * np.linalg.norm(rows, dual, axis=1)))
        bounds.append(ends)
    return bounds[-1]


@pytest.mark.parametrize(("norm", "dual", "epsilon"), [(2, 2, 0.2), (math.inf, 1, 0.03)])
def test_without_the_box_it_is_textbook_crown(norm, dual, epsilon):
    w = draws(0)
    kernel, rest = w(3, 3, 2, 8), [(w(*shape), w(1, shape[1]) / 5) for shape in ((72, 70), (70, 3))]

    def convolution(x):
        x = lax.conv_general_dilated(x, kernel, (2, 2), "SAME", dimension_numbers=("NHWC", "HWIO", "NHWC"))
        return x.reshape(len(x), -1)

    def apply(_, images):
        x = convolution(images)
        for weights, bias in rest:
            x = jax.nn.relu(x) @ weights + bias
        return x

    matrix = np.asarray(convolution(np.eye(60, dtype=np.float32).reshape(60, *SHAPE)), float)
    layers = [(matrix, np.zeros(72)), *((weights.astype(float), bias[0]) for weights, bias in rest)]
    found = ja.score_bounds(ja.Model(apply), IMAGES, epsilon, norm, box=False, memory=100_000)
    expected = [textbook_crown(layers, image.ravel(), epsilon, dual) for image in IMAGES]
    np.testing.assert_allclose(np.stack(found, 1), expected, atol=1e-4)


@pytest.mark.parametrize("norm", [1, 2])
def test_the_minimum_over_a_ball_in_a_box_is_exact(norm):
    rng = np.random.default_rng(2)
    minimum = jax.jit(lambda region, a: (region.minimum(a), region.minimum(a, exact=True)))
    for epsilon in (0.05, 0.7, 1.5, 30):
        point, coefficients = rng.uniform(-0.3, 1.3, 12).clip(0, 1), rng.normal(size=12)
        room, sizes = np.where(coefficients > 0, point, 1 - point), abs(coefficients)
        if norm == 1:
            exact = optimize.linprog(-sizes, np.ones((1, 12)), [epsilon], bounds=[(0, r) for r in room]).fun
        else:
            step = optimize.brentq(
                lambda t, s=sizes, r=room, e=epsilon: np.linalg.norm(np.minimum(t * s, r)) + 1e-9 * t - e,
                0,
                1e12,
            )
            exact = -sizes @ np.minimum(step * sizes, room)
        quick, careful = minimum(
            Region.around(jnp.asarray(point), epsilon, Norm.of(norm), True), coefficients
        )
        assert quick <= exact + 1e-5
        assert careful == pytest.approx(exact, rel=1e-3)


def test_bounds_have_the_gradients_that_differences_show():
    def width(scale, image, epsilon):
        model = ja.Model(lambda scale, images: perceptron(draws(0), scale * images), scale)
        return ja.score_bounds(model, image[None], epsilon, math.inf, box=False)[1].sum()

    point, step = (1.0, IMAGES[0], 0.02), 2e-4
    both = jax.jit(jax.value_and_grad(width, (0, 1, 2)))
    gradients = jax.device_get(both(*point)[1])
    for moved, direction in enumerate((5.0, np.sign(gradients[1]) / 4, 0.2)):
        ends = [
            float(both(*(p + s * direction if i == moved else p for i, p in enumerate(point)))[0])
            for s in (-step, step)
        ]
        assert np.sum(gradients[moved] * direction) == pytest.approx(
            (ends[1] - ends[0]) / (2 * step), rel=0.03
        )


def test_a_box_and_a_specification_by_hand():
    def function(x):
        return jnp.stack([jax.nn.relu(x[0] + x[1]), x[0] + x[1]])

    lower, upper = ja.output_bounds(function, [-1, 0], [2, 1], [[1, 0], [1, -1]])
    np.testing.assert_allclose([lower, upper], [[0, 0], [3, 1]], atol=1e-4)
    with pytest.raises(InputError, match="entry 1 runs from 2"):
        ja.output_bounds(function, [0, 2], [1, 1])


def read_box(path):
    found = {"<=": {}, ">=": {}}
    for side, index, number in re.findall(r"\(assert \(([<>]=) X_(\d+) (\S+?)\)\)", path.read_text()):
        found[side][int(index)] = float(number)
    return [np.array([ends[index] for index in sorted(ends)]) for ends in (found[">="], found["<="])]


def test_the_violated_acas_xu_property_is_not_proved(shared):
    import onnx

    folder = shared / "verification"
    lower, upper = read_box(folder / "vnnlib/test_prop_vnncomp.vnnlib")
    rows = np.eye(5)[:1] - np.eye(5)[1:]  # unsafe if the first output is the least

    def network(layers, x):
        for weights, bias in layers[:-1]:
            x = jax.nn.relu(x @ weights + bias)
        return x @ layers[-1][0] + layers[-1][1]

    def proved(name):
        graph = onnx.load(folder / f"onnx/ACASXU_experimental_v2a_{name}.onnx").graph
        arrays = {array.name: onnx.numpy_helper.to_array(array) for array in graph.initializer}
        mean, *used = (arrays[name] for node in graph.node for name in node.input if name in arrays)
        assert not mean.any()
        function = jax.tree_util.Partial(network, list(zip(used[::2], used[1::2])))
        return bool((ja.output_bounds(function, lower, upper, rows)[0] > 0).any())

    assert not proved("1_7")  # VNN-COMP 2021: sat
    assert proved("1_6")  # unsat


@pytest.mark.parametrize(
    ("name", "activation"),
    [
        ("sin", jnp.sin),
        ("mul", jax.nn.silu),
        ("expm1", jax.nn.elu),
        ("sort", jnp.sort),
        ("bfloat16", lambda x: x.astype(jnp.bfloat16).astype(jnp.float32)),
        ("int32", lambda x: jnp.maximum(x.astype(int), 0).astype(float)),
        ("select_n", lambda x: jnp.where(x[:, ::-1] > 0, x, 0)),
    ],
)
def test_an_unknown_operation_is_refused_by_name(name, activation):
    with pytest.raises(ja.UnsupportedOperation, match=name):
        ja.score_bounds(model_of(lambda w, x: dense(w, activation(dense(w, x, 4)), 3)), IMAGES, 0.1)


def with_custom_derivative(function):
    """As newer versions of jax define softmax and logsumexp."""
    wrapped = jax.custom_jvp(lambda z: function(z))
    wrapped.defjvp(lambda primals, tangents: jax.jvp(function, primals, tangents))
    return wrapped


HEADS = [
    with_custom_derivative(jax.nn.softmax),
    lambda z: z - with_custom_derivative(lambda z: jax.nn.logsumexp(z, 1))(z)[:, None],
    jax.nn.softmax,
    jax.nn.log_softmax,
    jax.vmap(jax.nn.softmax),
    lambda z: z - jax.nn.logsumexp(z, 1, keepdims=True),
    lambda z: jnp.exp(z) / jnp.exp(z).sum(1)[:, None],
    lambda z: jnp.log(jax.nn.softmax(z)),
]


@pytest.mark.parametrize(("head", "count"), list(itertools.product(HEADS, (1, 3))))
def test_a_final_softmax_is_seen_through(head, count):
    logits = np.arange(3.0 * count, dtype=np.float32).reshape(count, 3)
    np.testing.assert_array_equal(before_softmax(head, logits), logits)


def test_custom_derivatives_before_the_softmax_are_kept():
    through = jax.custom_jvp(lambda z: jax.nn.softmax(z))
    through.defjvp(lambda primals, tangents: (through(*primals), *tangents))
    gradient = jax.grad(lambda z: before_softmax(lambda z: through(2 * through(z)), z).sum())(
        jnp.ones((1, 3))
    )
    np.testing.assert_array_equal(gradient, 2)


@pytest.mark.parametrize(
    "head", [lambda z: jax.nn.softmax(z, 0), lambda z: jnp.exp(z) / jnp.exp(2 * z).sum(1)[:, None]]
)
def test_what_only_looks_like_a_softmax_stays(head):
    logits = np.arange(9, dtype=np.float32).reshape(3, 3) / 4
    np.testing.assert_allclose(before_softmax(head, logits), head(logits), rtol=1e-6)


@pytest.mark.parametrize("head", [jax.nn.softmax, lambda z: jax.nn.sigmoid(z[:, :1])])
def test_score_bounds_enclose_the_probabilities_that_the_model_returns(head):
    model = model_of(lambda w, x: head(dense(w, x, 3)))
    lower, upper = ja.score_bounds(model, IMAGES, 0.01, math.inf)
    for change in np.random.default_rng(3).choice([-0.01, 0.01], (20, *IMAGES.shape)):
        scores = model((IMAGES + change).clip(0, 1))
        assert (lower <= scores).all() and (scores <= upper).all()
    assert (upper - lower).max() < 0.15
