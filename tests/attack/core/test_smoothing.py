import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxattack.core.smoothing import measure_widths, smoothed

POINTS = np.linspace(-1.9, 1.9, 12, dtype=np.float32)


@jax.custom_jvp
def blocked(x):
    return 2 * x


blocked.defjvp(lambda primals, tangents: (2 * primals[0], 0 * tangents[0]))


def slopes(function, width):
    """The values and the smoothed derivatives of an elementwise function, if its input moves by `width`."""

    @jax.jit
    def run(points):
        widths = measure_widths(function, points, points + width)
        values, pull_back = jax.vjp(lambda x: smoothed(function, x, widths), points)
        return values, pull_back(jnp.ones_like(values))[0]

    values, found = run(POINTS)
    np.testing.assert_allclose(values, function(jnp.asarray(POINTS)), rtol=1e-6, atol=1e-6)
    return np.asarray(found)


@pytest.mark.parametrize(
    ("function", "slope"),
    [
        (lambda x: jnp.round(7 * x) / 7, 1),
        (lambda x: jnp.floor(3 * x) + jnp.ceil(x), 4),
        (lambda x: ((10 * x).astype(jnp.int8).astype(jnp.int32) * 3 + 1) / 10, 3),
        (lambda x: ((x + 2) * 60).astype(jnp.uint8).__rshift__(2).__lshift__(2) / 60, 1),
        (lambda x: (((x + 2) * 60).astype(jnp.int32) // 4) / 15, 1),
        (lambda x: (((x + 2) * 60).astype(jnp.uint8) & 0xF0) / 60, 1),
        (lambda x: x - x % 0.25, 1),
        (lambda x: x + jax.lax.stop_gradient(jnp.round(x) - x), 1),
        (lambda x: jax.lax.stop_gradient(x), 1),
        (blocked, 2),
    ],
)
def test_rounding_passes_the_gradient_straight_through(function, slope):
    assert slopes(function, 0.0) == pytest.approx(slope, rel=1e-5)


@pytest.mark.parametrize(
    "function",
    [jax.nn.relu, jax.nn.relu6, jnp.abs, jnp.tanh, jax.nn.sigmoid, jnp.sin, jax.nn.leaky_relu, jax.nn.gelu],
)
def test_a_width_of_zero_leaves_true_derivatives(function):
    np.testing.assert_allclose(slopes(function, 0.0), jax.vmap(jax.grad(function))(POINTS), atol=1e-5)


@pytest.mark.parametrize(
    "function",
    [
        jax.nn.relu,
        jnp.sign,
        lambda x: jnp.tanh(50 * x),
        lambda x: 1.0 * (x > 0),
        lambda x: jnp.where(x < 0, 0, 1.0),
    ],
)
def test_a_flat_part_gets_about_its_slope_under_noise(function):
    grid = np.linspace(-8, 8, 4001)
    weights = np.exp(-(grid**2) / 2) * grid * (grid[1] - grid[0]) / np.sqrt(2 * np.pi)
    under_noise = np.asarray(function(jnp.asarray(POINTS[:, None] + grid[None]))) @ weights  # Stein's lemma
    found = slopes(function, 0.5)
    assert (found > 0).all() and np.abs(found - under_noise).max() < 0.3 * under_noise.max()


def test_a_guard_against_infinity_keeps_gradients_finite():
    assert np.isfinite(slopes(lambda x: jnp.maximum(jnp.where(x > 0, x, -jnp.inf), -1.0), 0.3)).all()
