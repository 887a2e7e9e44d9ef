"""Scoring only what a patch changes gives what the plain pass gives, wherever the patch lies."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxattack as ja
from jaxattack.attacks import loop
from jaxattack.core.incremental import IncrementalPass
from jaxattack.core.pooling import max_pool

RANDOM = np.random.default_rng(0)
SHAPE, BLOCK = (21, 26, 3), (2, 3)
IMAGES = RANDOM.random((3, *SHAPE), np.float32)
FIRST, SECOND = (RANDOM.normal(size=(3, 3, inputs, 4)).astype(np.float32) / 3 for inputs in (3, 4))
MAP = RANDOM.normal(size=(1, 21, 26, 4)).astype(np.float32)
SAME = ja.Geometry(padding=((1, 1), (1, 1)))


def vgg(images):
    maps = jax.nn.relu(ja.convolve(images[..., ::-1] - 0.5, FIRST, SAME) + 0.1)
    return ja.convolve(max_pool(maps, (2, 2), ja.Geometry(strides=(2, 2))), SECOND, SAME)


def residual(images):
    maps = jnp.tanh(ja.convolve(images, FIRST, SAME) + MAP)
    maps = ja.convolve(maps, SECOND, SAME._replace(strides=(2, 2))) + maps[:, ::2, ::2]
    maps = jnp.pad(
        jnp.concatenate([maps, maps**2], -1), ((0, 0), (2, 0), (1, 3), (1, 1)), constant_values=0.5
    )
    return max_pool(maps, (3, 2), ja.Geometry((2, 1), ((1, 1), (0, 1))))


def channels_first(images):
    planes, kernel = images.transpose(0, 3, 1, 2), FIRST.transpose(3, 2, 0, 1)
    maps = lax.conv_general_dilated(planes, kernel, (3, 1), ((0, 2), (-1, 4)), rhs_dilation=(1, 2))
    return lax.reduce_window(jax.nn.gelu(maps), 0.0, lax.add, (1, 2, 2, 2), (1, 1, 1, 3), "SAME")


def not_local(images):
    maps = ja.convolve(images, FIRST, SAME)
    gated = maps * jax.nn.sigmoid(maps.mean((1, 2), keepdims=True)) + maps[:, ::-1]
    return ja.convolve(gated, SECOND, SAME) + maps


@pytest.mark.parametrize(
    ("network", "local"), [(vgg, True), (residual, True), (channels_first, True), (not_local, False)]
)
def test_every_place_gives_the_plain_result(network, local):
    corners = np.array(list(itertools.product(range(20), range(24))))
    patches, images = RANDOM.random((len(corners), *BLOCK, 3), np.float32), IMAGES[[0] * len(corners)]
    for image, (row, column), patch in zip(images, corners, patches):
        image[row : row + 2, column : column + 3] = patch

    @jax.jit
    def both(images, corners, patches):
        incremental = IncrementalPass(network, SHAPE, BLOCK)
        assert (not incremental.plain) == local and incremental.share < 0.65
        found = incremental(incremental.clean_maps(IMAGES[0]), corners, patches)
        return found, jax.vmap(network)(images[:, None])[:, 0]

    np.testing.assert_allclose(*both(images, corners, patches), atol=2e-5, rtol=1e-5)


@pytest.mark.slow
def test_an_attack_finds_the_same_with_and_without_it(monkeypatch):
    def model():  # a new function each time, so that it is traced anew
        return ja.Model(lambda _, images: vgg(images)[:, 2:8, 3:9].max((1, 2)))

    labels, method = np.argmax(model()(IMAGES), 1), ja.ASES(3, 2.0, 100)
    used, scores = [], IncrementalPass.__call__
    monkeypatch.setattr(IncrementalPass, "__call__", lambda *given: used.append(1) or scores(*given))
    found = ja.attack(jax.random.key(0), model(), IMAGES, labels, method, quantize=True)
    monkeypatch.setattr(loop, "INCREMENTAL_SHARE", 0)
    plain = ja.attack(jax.random.key(0), model(), IMAGES, labels, method, quantize=True)
    assert len(used) == 1 and found.l2.all()
    np.testing.assert_array_equal(found.queries, plain.queries)
    np.testing.assert_allclose(found.margin, plain.margin, atol=1e-4)
