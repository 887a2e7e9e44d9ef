"""Every rule against its primitive, and every method on random networks of those primitives.

`SOUNDNESS_SEEDS=20 pytest tests/attack/bounds/test_soundness.py` draws twenty times as many.
"""

import functools
import itertools
import math
import os

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxattack as ja
from jaxattack.bounds import primitives
from jaxattack.bounds.radius import STATUSES
from jaxattack.core.graph import trace
from tests.attack.bounds import layers

SHAPE = (4, 3, 2)
SEEDS = range(int(os.environ.get("SOUNDNESS_SEEDS", 1)))
quick_jit = functools.partial(jax.jit, compiler_options={"xla_backend_optimization_level": 0})


def several(layer, seed):
    def function(x):
        rng = np.random.default_rng([seed, *layer.__name__.encode()])
        return jnp.concatenate([layer(rng, x).ravel() for _ in range(2 if layer in layers.LINEAR else 1)])

    return function


def box(seed):
    rng = np.random.default_rng(seed)
    middle, radius = rng.normal(size=SHAPE) / 2, rng.random(SHAPE) * (rng.random(SHAPE) > 0.2) / 2
    return np.float32(middle - radius), np.float32(middle + radius)


def test_the_layers_can_call_every_primitive_that_has_a_rule():
    called, left = set(), set(primitives.PARAMETERS) - {"copy_p"}  # `copy`, in other versions of jax
    for seed, layer in [
        *itertools.product([0], layers.LINEAR),
        *itertools.product(range(12), layers.NONLINEAR),
    ]:
        graph = trace(several(layer, seed), jnp.zeros(SHAPE), inline_all=True)
        called |= {o.name for o in graph.needed_for([graph.output]) if o.outputs[0].varies}
    assert not left - called


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("layer", layers.LINEAR)
def test_a_linear_rule_gives_the_range_that_forward_passes_show(layer, seed):
    function, (lower, upper) = several(layer, seed), box(seed)
    steps = np.diag((upper - lower).ravel()).reshape(-1, *SHAPE)

    @quick_jit
    def run(lower, upper, points):
        def doubled(x):  # intervals must pass through the layer too, not only coefficients
            return jnp.stack([y := function(x), jax.nn.relu(y + 50) - 50])

        return ja.output_bounds(doubled, lower, upper, inner="interval"), lax.map(function, points)

    (low, high), values = jax.device_get(run(lower, upper, np.concatenate([[lower], lower + steps])))
    changes = values[1:] - values[0]
    least, greatest = values[0] + changes.clip(max=0).sum(0), values[0] + changes.clip(0).sum(0)
    assert (low <= least + 1e-5).all() and (greatest - 1e-5 <= high).all()
    np.testing.assert_allclose([low[0], high[0]], [least, greatest], atol=2e-3)


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("layer", layers.NONLINEAR)
def test_a_nonlinear_rule_encloses_its_primitive(layer, seed):
    function, (lower, upper) = several(layer, seed), box(seed)
    shares = np.random.default_rng(seed).uniform(-0.5, 1.5, (3000, *SHAPE)).clip(0, 1)
    points = np.float32(lower + shares * (upper - lower)).clip(lower, upper)

    @quick_jit
    def run(lower, upper, points):
        def tilted(x):  # which only the relaxation's lines can bound well
            return jnp.stack([y := function(x), y - jnp.resize(x, y.shape) / 2])

        return ja.output_bounds(tilted, lower, upper, inner="interval"), jax.vmap(tilted)(points)

    (low, high), values = jax.device_get(run(lower, upper, points))
    assert (low <= values.min(0)).all() and (values.max(0) <= high).all()
    assert (high - low).sum() < 2.5 * np.ptp(values, axis=0).sum()


def random_network(seed):
    def apply(_, images):
        rng, x = np.random.default_rng(seed), images[0]
        for nonlinear in (layers.pick(rng, *layers.NONLINEAR), layers.rectifier):
            x = jnp.resize(layers.pick(rng, *layers.LINEAR)(rng, x), SHAPE)
            x = jnp.resize(nonlinear(rng, x @ layers.normal(rng, 2, 2)), SHAPE)
        return x.reshape(1, -1) @ layers.normal(rng, x.size, 2)

    return ja.Model(apply)


def attacked(model, image, epsilon, norm):
    """Scores (starts, steps, 2) on projected gradient steps from random starts, up and down each score."""

    def project(change):
        change = jnp.clip(change, -image, 1 - image)
        if norm == math.inf:
            return jnp.clip(change, -epsilon, epsilon)
        return change * jnp.minimum(1, epsilon / (jnp.linalg.vector_norm(change, ord=norm) + 1e-30))

    def climb(start, direction):
        def step(change, rate):
            # Forward mode, since jax can't transpose some of these layers.
            scores, push = jax.linearize(lambda change: model.apply(None, (image + change)[None])[0], change)
            gradient = (jax.vmap(push)(jnp.eye(change.size).reshape(-1, *SHAPE)) @ direction).reshape(SHAPE)
            gradient = jnp.sign(gradient) if norm == math.inf else gradient / (abs(gradient).max() + 1e-12)
            return project(change + rate * epsilon * gradient), scores

        return lax.scan(step, project(epsilon * start), jnp.geomspace(2, 0.02, 20))[1]

    directions = np.tile(np.float32([[1, 0], [-1, 0], [0, 1], [0, -1]]), (8, 1))
    starts = layers.normal(np.random.default_rng(0), len(directions), *SHAPE)
    return lax.map(lambda pair: climb(*pair), (starts, directions))


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize(
    ("number", "options"),
    list(enumerate([{"method": "ibp"}, {"method": "crown"}, {"inner": "forward"}, {"method": "tight"}])),
)
def test_no_method_excludes_a_score_that_an_attack_reaches(number, options, seed):
    model, norm = random_network(4 * seed + number), (1, math.inf, 1, 2, math.inf, 2)[(number + seed) % 6]

    @quick_jit
    def run(image, epsilon):
        return ja.score_bounds(model, image[None], epsilon, norm, **options), attacked(
            model, image, epsilon, norm
        )

    rng = np.random.default_rng(seed)
    for epsilon in np.float32([0, 1e-3, 0.03, 0.1, 0.3, 1]) * (1 if norm == math.inf else 3):
        (lower, upper), scores = run(np.float32(rng.uniform(-0.3, 1.3, SHAPE).clip(0, 1)), epsilon)
        assert np.isfinite([lower, upper]).all()
        assert (lower[0] <= scores.min((0, 1))).all() and (scores.max((0, 1)) <= upper[0]).all()


def test_a_parameter_that_a_rule_does_not_know_is_refused(monkeypatch):
    monkeypatch.setitem(primitives.PARAMETERS, "slice", "start_indices limit_indices")
    with pytest.raises(ja.UnsupportedOperation, match="'slice' with the parameter 'strides'"):
        ja.output_bounds(lambda x: lax.slice(x, (0,), (3,), (2,)), np.zeros(3), np.ones(3))


@pytest.mark.parametrize(
    ("cause", "function"),
    [
        ("precision", lambda x: jnp.dot(x, np.ones((4, 2), np.float32), precision="bfloat16")),
        ("precision", lambda x: jnp.dot(x, np.ones((4, 2), np.float32), precision="BF16_BF16_F32_X3")),
        (
            "precision",
            lambda x: lax.conv(x[None], np.ones((2, 1, 4), np.float32), (1,), "VALID", "high")[..., 0],
        ),
        (
            "precision",
            jax.default_matmul_precision("tensorfloat32")(lambda x: x @ np.ones((4, 2), np.float32)),
        ),
        ("accuracy", lambda x: lax.tanh(x, accuracy=lax.Tolerance(atol=0.1))),
        ("float16", lambda x: jax.nn.softmax(x.astype(jnp.float16))),
    ],
)
def test_a_model_that_asks_for_less_than_float32_is_refused(cause, function):
    with pytest.raises(ja.UnsupportedOperation, match=cause):
        ja.plan_for(ja.Model(lambda _, images: function(images.reshape(1, 4))), (2, 2, 1))


def against_zero(score):
    return ja.Model(lambda _, x: jnp.stack([score(x[..., 0]), jnp.zeros(len(x))], 1))


@pytest.mark.parametrize(
    "score",
    [
        lambda x: x[:, :, jnp.arange(3) + 1][:, 0, 2] - 0.6,  # an index past the end
        lambda x: lax.broadcast_in_dim(x, (len(x), 3, 2), (0, 2, 1))[:, 0, 1] - 0.1,  # it transposes
        lambda x: jnp.pad(x, ((0, 0), (1, 1), (0, 0)), constant_values=-np.inf)[:, 2:].max((1, 2)) - 0.3,
    ],
)
def test_awkward_layouts_get_their_exact_radius(score):
    image = np.float32([[0.5, 0.9, 0.7], [0.2, 0.3, 0.4]])[..., None]
    proof = quick_jit(ja.certify_one, static_argnums=3)(against_zero(score), image, 0, math.inf)
    assert 0.0995 < proof.radius < 0.1 and proof.status == 0


def test_an_entry_that_a_scatter_writes_twice_has_no_bounds():
    bounds = ja.output_bounds(lambda x: jnp.zeros(1).at[np.array([0, 0])].set(x), [0, 2], [1, 3])
    assert np.isinf(bounds).all()


def test_compiled_calls_flag_what_they_cannot_refuse():
    model, image = against_zero(lambda x: x[:, 0, 0] + 0.55), jnp.full((1, 1, 1), -0.5)
    proof = ja.certify_one(model, image, 0, math.inf)
    assert proof.radius == 0 and list(STATUSES)[proof.status] == "out_of_range"
    images, epsilons = jnp.stack([image, 1 - image, -image, -image]), jnp.array([0.1, 0.1, -0.1, 0.1])
    bounds = np.array(quick_jit(ja.score_bounds)(model, images, epsilons))
    assert np.isnan(bounds[:, :3]).all() and np.isfinite(bounds[:, 3]).all()
    assert np.isnan(quick_jit(ja.output_bounds, static_argnums=0)(jnp.negative, 1.0, 0.0)).all()


def encloses_float64(model, images, exact, share):
    """At ε = 0 the bounds hold the exact scores and the model's own, and are under `share` of them wide."""
    lower, upper = np.array(ja.score_bounds(model, images, 0.0, math.inf, method="ibp"))
    for scores in (exact, model(images), np.concatenate([model(image[None]) for image in images])):
        assert (lower <= scores).all() and (scores <= upper).all()
    assert (upper - lower).max() < share * abs(exact).max()


def test_the_allowance_covers_the_longest_sums_at_224_pixels():
    rng, size = np.random.default_rng(0), 224 * 224 * 3
    halves, stripes = np.sign(size / 2 - np.arange(size) - 0.5), np.resize([1, -1], size)
    columns = [rng.normal(size=(size, 4)) / 388, rng.random(size) / size, np.full(size, 1.1 / size)]
    columns += [pattern * rng.random(size) / size for pattern in (halves, stripes)]
    weights = np.float32(np.column_stack(columns))
    images = np.float32([*rng.random((3, size)), np.full(size, 0.7), np.ones(size)])
    model = ja.Model(lambda weights, x: x.reshape(len(x), -1) @ weights, weights)
    encloses_float64(model, images.reshape(-1, 224, 224, 3), np.float64(images) @ np.float64(weights), 0.04)


def test_the_allowance_covers_winograd_layers():
    """A bright pixel rounds into its whole tile, also where the kernel doesn't reach."""
    rng, channels = np.random.default_rng(0), 256
    kernel = layers.normal(rng, 3, 3, channels, channels) / 48
    images = np.zeros((2, 28, 28, channels), np.float32)
    images[0], images[1, 3, 3] = rng.random(images.shape[1:]), 1

    def apply(kernel, images):
        maps = ja.convolve(images, kernel, ja.Geometry(padding=((1, 1), (1, 1))))
        return maps[:, :2, :2, 0].reshape(len(images), -1)

    padded = np.pad(np.float64(images), ((0, 0), (1, 1), (1, 1), (0, 0)))
    windows = [padded[:, row : row + 3, column : column + 3] for row, column in np.ndindex(2, 2)]
    exact = np.einsum("wnijc,ijc->nw", windows, kernel[..., 0])
    encloses_float64(ja.Model(apply, kernel, input_shape=images.shape[1:]), images, exact, 0.01)
