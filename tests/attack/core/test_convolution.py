import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxattack as ja
from jaxattack.core import winograd
from jaxattack.core.convolution import Geometry, convolve
from jaxattack.core.pooling import max_pool

SAME = ((1, 1), (1, 1))
CASES = {
    "winograd, ragged tiles": ((12, 7, 6, 256), (3, 3, 256, 64), Geometry(padding=SAME)),
    "winograd, wide kernel, uneven padding": (
        (4, 17, 16, 32),
        (3, 5, 32, 40),
        Geometry(padding=((2, -1), (0, 3))),
    ),
    "large strided kernel": ((2, 5, 6, 32), (3, 2, 32, 48), Geometry((2, 2), SAME)),
    "colours, strided blocks": ((2, 9, 11, 3), (5, 4, 3, 12), Geometry((2, 3), ((2, 2), (1, 0)))),
    "map smaller than kernel": ((3, 2, 2, 4), (3, 3, 4, 5), Geometry((2, 1), SAME)),
    "grouped and dilated": (
        (2, 9, 8, 4),
        (3, 2, 2, 6),
        Geometry((2, 3), ((1, 0), (1, 2)), (1, 1), (2, 1), 2),
    ),
    "few channels, ragged blocks": ((2, 7, 13, 6), (5, 4, 6, 3), Geometry(padding=((4, 0), (1, 2)))),
    "depthwise": ((2, 7, 6, 5), (3, 3, 1, 5), Geometry((2, 2), SAME, groups=5)),
}


def plain(images, kernel, geometry):
    return lax.conv_general_dilated(images, kernel, *geometry[:4], ("NHWC", "HWIO", "NHWC"), geometry.groups)


def draw(*shapes):
    generator = np.random.default_rng(0)
    return [generator.standard_normal(shape, np.float32) for shape in shapes]


def assert_close(got, wanted):
    for one, other in zip(jax.tree.leaves(got), jax.tree.leaves(wanted), strict=True):
        np.testing.assert_allclose(one, other, atol=2e-5 * np.abs(other).max())


@pytest.mark.parametrize("case", CASES)
def test_values_and_both_gradients_equal_the_plain_convolution(case):
    *shapes, geometry = CASES[case]
    images, kernel = draw(*shapes)
    assert winograd.pays(images, kernel, geometry) == case.startswith("winograd")

    @jax.jit(static_argnums=0)
    def everything(function, images, kernel):
        maps, transpose = jax.vjp(lambda *both: function(*both, geometry), images, kernel)
        return maps, transpose(jnp.cos(jnp.arange(maps.size, dtype=maps.dtype)).reshape(maps.shape))

    assert_close(everything(convolve, images, kernel), everything(plain, images, kernel))


def test_vmap_over_images_and_kernels_and_second_derivatives():
    images, kernels = draw((3, 1, 2, 2, 4), (2, 3, 3, 4, 5))

    @jax.jit(static_argnums=0)
    def curvatures(function):
        def slope(image, kernel):
            gradient = jax.grad(lambda x: jnp.sin(function(x, kernel, Geometry(padding=SAME))).sum())
            return (gradient(image) ** 2).sum()

        return jax.vmap(jax.vmap(jax.grad(slope), (0, None)), (None, 0))(images, kernels)

    assert_close(curvatures(convolve), curvatures(plain))


@pytest.mark.parametrize(("platform", "usual"), [("cpu", 2), ("cuda", 1), ("tpu", 1)])
def test_gradient_lowers_to_channels_last_convolutions_only(platform, usual):
    """Inside a loop, XLA's CPU backend is fast on no other layout. Accelerators get no CPU tricks."""
    images, kernel = draw((2, 8, 8, 4) if platform == "cpu" else (2, 2, 2, 4), (3, 3, 4, 5))
    gradient = jax.jit(jax.grad(lambda x: (convolve(x, kernel, Geometry(padding=SAME)) ** 2).sum()))
    text = gradient.trace(images).lower(lowering_platforms=(platform,)).as_text()
    assert text.count("stablehlo.convolution") == text.count("]->[b, 0, 1, f]") == 2
    assert text.count("[b, 0, 1, f]x[0, 1, i, o]->") == usual
    assert "dot_general" not in text and "stablehlo.case" not in text


@pytest.mark.parametrize(
    ("window", "geometry"), [((2, 2), Geometry((2, 2))), ((3, 3), Geometry((2, 2), SAME))]
)
def test_max_pool_and_its_gradient_equal_reduce_window(window, geometry):
    def reference(maps, window, geometry):
        margins = [(0, 0), *geometry.padding, (0, 0)]
        return lax.reduce_window(maps, -np.inf, lax.max, (1, *window, 1), (1, *geometry.strides, 1), margins)

    @jax.jit(static_argnums=0)
    def both(pool, maps):
        return jax.value_and_grad(lambda x: (pool(x, window, geometry) ** 2).sum())(maps)

    (maps,) = draw((2, 7, 6, 3))
    assert_close(both(max_pool, maps), both(reference, maps))
    # In a flat region, the tied pixels share a window's gradient; they don't each get all of it.
    value, gradient = both(max_pool, np.ones_like(maps))
    assert gradient.sum() == 2 * value


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_every_convolution_of_a_gradient_runs_in_full_precision(platform):
    images, kernel = draw((2, 8, 8, 4), (3, 3, 4, 5))
    both = jax.value_and_grad(lambda *both: (convolve(*both, Geometry()) ** 2).sum(), (0, 1))
    text = jax.jit(both).trace(images, kernel).lower(lowering_platforms=(platform,)).as_text()
    convolutions = [line for line in text.splitlines() if "stablehlo.convolution" in line]
    assert [line.count("precision HIGHEST") for line in convolutions] == [2, 2, 2]


def test_forward_mode_and_shard_map_with_shared_weights():
    images, kernel, *tangents = draw(*[(2, 5, 5, 2), (3, 3, 2, 3)] * 2)
    mesh, split = jax.sharding.Mesh(jax.devices()[:1], "images"), jax.P("images")

    @jax.jit(static_argnums=0)
    def derivatives(function):
        def layer(images, kernel):
            return function(images, kernel, Geometry((2, 1), SAME))

        sharded = jax.shard_map(layer, mesh=mesh, in_specs=(split, jax.P()), out_specs=split)
        gradient = jax.grad(lambda *both: jnp.sin(sharded(*both)).sum(), (0, 1))(images, kernel)
        return jax.jvp(layer, (images, kernel), tuple(tangents)), gradient

    assert_close(derivatives(convolve), derivatives(plain))


def test_a_users_own_flax_layers_are_replaced_and_give_the_same_gradient():
    def network(kernel, images):
        maps = nn.max_pool(plain(images, kernel, Geometry((2, 1), SAME)), (3, 3), (2, 2), "SAME")
        return nn.max_pool(maps, (2, 2), (2, 2)).reshape(len(images), -1)

    images, kernel = draw((2, 9, 8, 4), (3, 3, 4, 5))
    ours = jax.jit(jax.value_and_grad(lambda x: (ja.Model(network, kernel).logits(x) ** 2).sum()))
    assert_close(ours(images), jax.jit(jax.value_and_grad(lambda x: (network(kernel, x) ** 2).sum()))(images))
    text = ours.lower(images).as_text()
    assert "select_and_scatter" not in text and "[0, 1, o, i]" not in text
    assert "stablehlo.scatter" not in ours.trace(images).lower(lowering_platforms=("cuda",)).as_text()
