"""Random calls of every primitive that has a rule, over all its parameters.

Each function takes a NumPy generator and an array of three axes, and applies one call to it.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.ad_checkpoint import checkpoint_name

import jaxattack as ja


def normal(rng, *shape):
    return rng.normal(size=shape).astype(np.float32)


def integers(rng, low, high, count):
    """From low to high, both included."""
    return tuple(rng.integers(low, np.add(high, 1), count).tolist())


def pick(rng, *choices):
    return choices[rng.integers(len(choices))]


def shuffled(rng, count=3):
    return tuple(rng.permutation(count).tolist())


def some_axes(rng):
    return shuffled(rng)[: rng.integers(1, 4)]


def constant_for(rng, x):
    return normal(rng, *(pick(rng, 1, size) for size in x.shape))


def arithmetic(rng, x):
    c = constant_for(rng, x)
    c += np.sign(c) / 2
    spread = x[:, :1] * normal(rng, 1, x.shape[1], 1) - x[:1] + x[..., :1] / c
    return (c - -x * c) / c + (x - c) - spread


def copies(rng, x):
    x = checkpoint_name(jnp.copy(x), "kept") + lax.convert_element_type(lax.stop_gradient(x), jnp.float32)
    mesh = jax.sharding.Mesh(np.array(jax.devices()[:1]), ("device",))
    x = lax.with_sharding_constraint(x, jax.sharding.NamedSharding(mesh, jax.P()))
    return jax.grad(lambda y: (y * x).sum() + (y * x[::-1]).sum())(x)  # its sum is an add_any


def transpose(rng, x):
    return lax.transpose(x[:, : pick(rng, 1, None)], shuffled(rng))


def reshape(rng, x):
    x = lax.reshape(x, (1, *rng.permutation(x.shape).tolist()), pick(rng, None, shuffled(rng), shuffled(rng)))
    return lax.squeeze(x, (0,))


def broadcast(rng, x):
    places, shape = shuffled(rng, 4)[:3], np.full(4, pick(rng, 1, 1, 2))
    shape[list(places)] = x.shape
    return lax.broadcast_in_dim(x, shape.tolist(), places)


def slices(rng, x):
    starts = integers(rng, 0, np.array(x.shape) // 2, 3)
    x = lax.slice(x, starts, integers(rng, np.add(starts, 1), x.shape, 3), integers(rng, 1, 2, 3))
    return lax.rev(x, some_axes(rng))


def dynamic_slices(rng, x):
    part = lax.dynamic_slice(x, jnp.array(integers(rng, -6, 6, 3)), integers(rng, 1, x.shape, 3))
    operands = pick(rng, (x, 2 * part), (normal(rng, *x.shape), part), (x, normal(rng, *part.shape)))
    return lax.dynamic_update_slice(*operands, jnp.array(integers(rng, -6, 6, 3)))


def pad(rng, x):
    widths = [(pick(rng, -1, 0, 2), pick(rng, 0, 1), pick(rng, 0, 1)) for _ in x.shape]
    operands = pick(rng, (x, np.float32(0.7)), (x, x[0, 0, 0]), (normal(rng, *x.shape), x[0, 0, 0]))
    return lax.pad(*operands, widths)


def joins(rng, x):
    first, rest = lax.split(x, (1, x.shape[(axis := int(np.argmax(x.shape)))] - 1), axis)
    x = lax.concatenate([rest, normal(rng, *first.shape), first, first], axis)
    parts = jnp.unstack(x, axis=pick(rng, 0, 1, 2))
    x = jnp.stack([parts[-1], normal(rng, *parts[0].shape), parts[0]], pick(rng, 0, 1, 2))
    return jnp.tile(x, integers(rng, 1, 2, 2))


def select(rng, x):
    return lax.select_n(rng.integers(0, 3, x.shape, np.int32), x, normal(rng, *x.shape), -x[::-1])


def _indexing(rng, x):
    """Indices, some past either end, for two axes; the third is a window or a batch axis."""
    first, second, third = shuffled(rng)
    batched = pick(rng, False, True)
    indices = rng.integers(-1, np.add([x.shape[first], x.shape[second]], 1), (x.shape[third], 2), np.int32)
    sizes = np.ones(3, int)
    sizes[second], sizes[third] = (rng.integers(1, x.shape[second] + 1), 1 if batched else x.shape[third])
    batch = ((third,), (0,)) if batched else ((), ())
    return indices, sizes.tolist(), ((1,) if batched else (1, 2), (first,), (first, second), *batch)


MODES = ("clip", "fill", "promise_in_bounds")


def gather(rng, x):
    indices, sizes, numbers = _indexing(rng, x)
    flags = {"unique_indices": pick(rng, False, True), "mode": pick(rng, *MODES), "fill_value": 0.3}
    return lax.gather(x, indices, lax.GatherDimensionNumbers(*numbers), sizes, **flags)


def scatter_add(rng, x):
    indices, sizes, numbers = _indexing(rng, x)
    updates = 2 * lax.gather(x, indices[::-1], lax.GatherDimensionNumbers(*numbers), sizes, mode="clip")
    target, numbers = pick(rng, x, normal(rng, *x.shape)), lax.ScatterDimensionNumbers(*numbers)
    return lax.scatter_add(target, indices, updates, numbers, mode=pick(rng, *MODES))


def scatter(rng, x):
    rows, mode = np.array([len(x) + 1, *rng.permutation(len(x) - 1)]), pick(rng, *MODES)
    target, updates = pick(rng, (x, -x), (jnp.asarray(normal(rng, *x.shape)), x), (x, normal(rng, *x.shape)))
    return target.at[rows].set(updates, mode=mode, unique_indices=pick(rng, False, True))


def _window(rng, x):
    sizes, strides, base, dilations = (integers(rng, 1, high, 3) for high in (2, 2, pick(rng, 1, 2), 2))
    padding = [(pick(rng, 0, 1), pick(rng, -1, 0, 1)) for _ in x.shape]
    dilations = [gap if length > 3 else 1 for gap, length in zip(dilations, x.shape)]
    padding = [(low, max(high, 3 - length - low)) for (low, high), length in zip(padding, x.shape)]
    tiles = tuple(2 - length % 2 for length in x.shape)
    return pick(rng, *[(sizes, strides, padding, base, dilations)] * 3, (tiles, tiles, "VALID"))


def sums(rng, x):
    return lax.reduce_window(x, 0.0, lax.add, *_window(rng, x)) + x.sum(some_axes(rng)).ravel()[-1]


def dot(rng, x):
    axes, batches = shuffled(rng), rng.integers(2)
    batch, contracted = axes[:batches], axes[batches : batches + pick(rng, 0, 1, 2, 3)]
    shape = [x.shape[axis] for axis in (*batch, *contracted)] + [3]
    order = shuffled(rng, len(shape))
    weights, places = normal(rng, *shape).transpose(order), np.argsort(order).tolist()
    weights /= math.sqrt(weights.size / 3)
    own = places[batches:-1], places[:batches]
    if pick(rng, False, True):
        return lax.dot_general(x, weights, ((contracted, own[0]), (batch, own[1])))
    return lax.dot_general(weights, x, ((own[0], contracted), (own[1], batch)), precision="highest")


def _geometry(rng, count):
    padding = tuple((pick(rng, 1, 2), pick(rng, -1, 0, 1)) for _ in range(count))
    return integers(rng, 1, 2, count), padding, integers(rng, 1, 2, count), integers(rng, 1, 2, count)


def convolution(rng, x):
    """In one to three dimensions and any layout, with the input as the images or as the kernel."""
    count, (features, batches) = pick(rng, 1, 2, 2, 2, 3), pick(rng, (1, 1), (1, 1), (2, 1), (1, 2))
    images = jnp.resize(x, (batches, 4, *(4, 3, 3)[:count]))
    kernel = normal(rng, 4, 4 // features, *integers(rng, 1, 2, count)) / 2
    if rng.random() < 0.2:
        images, kernel = normal(rng, *images.shape), jnp.resize(x, kernel.shape)
    orders = [shuffled(rng, count + 2) for _ in range(3)]
    numbers = lax.ConvDimensionNumbers(*(tuple(np.argsort(order).tolist()) for order in orders))
    operands = images.transpose(orders[0]), kernel.transpose(orders[1])
    return lax.conv_general_dilated(*operands, *_geometry(rng, count), numbers, features, batches)


def own_convolution(rng, x):
    groups = pick(rng, 1, 2, 4)
    kernel = normal(rng, *integers(rng, 1, 2, 2), 4 // groups, pick(rng, 4, 8)) / 2
    return ja.convolve(jnp.resize(x, (1, 4, 3, 4)), kernel, ja.Geometry(*_geometry(rng, 2), groups))


def pooling(rng, x):
    start, combine = pick(rng, (-np.inf, lax.max), (np.inf, lax.min))
    pooled = lax.reduce_window(x, start, combine, *_window(rng, x))
    return jnp.clip(pooled, -9, 9)  # a window may hold only padding


def extremes(rng, x):
    other = pick(rng, x[::-1] * 0.7, x.mean(0, keepdims=True))
    return pick(rng, jnp.max, jnp.min)(pick(rng, jnp.maximum, jnp.minimum)(x, other), shuffled(rng)[:1])


def rectifier(rng, x):
    return jax.nn.relu(x + constant_for(rng, x) / 4)


def clamps(rng, x):
    low = constant_for(rng, x) / 2
    clamped = lax.clamp(jnp.broadcast_to(low, x.shape), x, jnp.broadcast_to(low + pick(rng, -1, 1), x.shape))
    return pick(rng, clamped, abs(x - low), jax.nn.relu6(9 * x), jax.nn.hard_tanh(x), jax.nn.hard_sigmoid(x))


def jumps(rng, x):
    low, slope = constant_for(rng, x) / 2, constant_for(rng, x)
    inside = ((x >= low) & (x < low + 0.5)) | ~(x <= 1)
    return pick(rng, jnp.where(inside, slope * x, x / 3 - 0.2), jnp.sign(x + low), x * (x > 0.2))


def sigmoids(rng, x):
    x = x * constant_for(rng, x) * 3
    return pick(
        rng, jnp.tanh, jax.nn.sigmoid, lambda x: (1 + jnp.exp(x)) ** -1, lambda x: 1 / (1 + jnp.exp(x))
    )(x)


LINEAR = [arithmetic, copies, transpose, reshape, broadcast, slices, dynamic_slices, pad, joins, select]
LINEAR += [gather, scatter_add, scatter, sums, dot, convolution, own_convolution]
NONLINEAR = [pooling, extremes, rectifier, clamps, jumps, sigmoids]
