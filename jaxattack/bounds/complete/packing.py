"""A reduced network as arrays of a few shapes, with its matrices in block-sparse form.

A convolution's neuron reads few inputs, and its neighbours read nearly the same ones. So a matrix is cut into
tiles of neighbours, and each tile keeps only the columns that it uses. Arrays have a row for each neuron
and a column for each subproblem: on a CPU, products in that layout are nearly twice as fast.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxattack.bounds.activations import Relaxation
from jaxattack.bounds.complete.reduction import ReducedLayer
from jaxattack.bounds.regions import Region
from jaxsweep.devices import round_up

TILE = 32  # rows; with 16, tiles use fewer columns but their products are slower by as much
DENSE_SHARE = 0.6  # of the columns; a gathered product runs at that share of a dense one's speed
HEADROOM = 1.15  # of a new shape over the problem that asks for it, so that later ones fit too
MOST_PADDING = 2.2  # work in a compiled shape over the work needed, beyond which a smaller one is compiled
NEGLIGIBLE_WORK = 30_000  # multiplications; a step takes as long for fewer


class Tiles(NamedTuple):
    """A matrix, as dense (rows, columns), or as (tiles, TILE, used columns) with the numbers of those."""

    weights: Array
    columns: Array | None

    def times(self, array: Array) -> Array:
        if self.columns is None:
            return self.weights @ array
        used = array.at[self.columns].get(mode="promise_in_bounds")
        return (self.weights @ used).reshape(-1, array.shape[1])


class PackedLayer(NamedTuple):
    """A `ReducedLayer`, padded with neurons that are always 0. Vectors are columns (neurons, 1)."""

    forward: Tiles | None  # from δ and all earlier layers to this one's z; the outputs need none
    backward: Tiles  # from this and all later layers' z to the source just before this layer
    bias: Array
    error: Array
    lower: Array
    upper: Array
    lines: Relaxation | None


class Packed(NamedTuple):
    """All that the dual needs. The last layer is the outputs."""

    region: Region  # flat, and padded with entries that can't move
    layers: list[PackedLayer]
    input_places: Array  # where each entry of the input lies in δ


class Shape(NamedTuple):
    """What picks the compiled code."""

    smooth: tuple[bool, ...]
    sizes: tuple[int, ...]  # of δ and of each layer
    columns: tuple[int, ...]  # of the tiles: each layer's forward matrix, then each one's backward matrix

    def extents(self) -> list[tuple[int, int]]:
        """Each matrix's rows and columns."""
        sizes, count = self.sizes, len(self.smooth)
        forward = [(sizes[k + 1], sum(sizes[: k + 1])) for k in range(count - 1)]
        return forward + [(sizes[k], sum(sizes[k + 1 :])) for k in range(count)]

    @property
    def work(self) -> int:
        """Multiplications in one step of one subproblem."""
        return NEGLIGIBLE_WORK + sum(rows * used for (rows, _), used in zip(self.extents(), self.columns))

    def holds(self, other: "Shape") -> bool:
        alike = (self.smooth, self.sizes[0]) == (other.smooth, other.sizes[0])
        return alike and bool(np.all(np.array(self.sizes + self.columns) >= other.sizes + other.columns))

    def grown(self) -> "Shape":
        hidden = (round_up(int(HEADROOM * size) + 1, TILE) for size in self.sizes[1:-1])
        shape = self._replace(sizes=(self.sizes[0], *hidden, self.sizes[-1]))
        wanted = zip(
            (round_up(int(HEADROOM * used) + TILE // 2, 8) for used in self.columns), shape.extents()
        )
        return shape._replace(
            columns=tuple(n if n < DENSE_SHARE * total else total for n, (_, total) in wanted)
        )


def pack(
    layers: list[ReducedLayer], region: Region, input_shape: tuple[int, ...], shapes: list[Shape]
) -> tuple[Packed, Shape]:
    """The problem in the cheapest of the `shapes` that suits it; if none does, a new one is added to them."""
    inputs = layers[0].weights[0].shape[1]
    coordinates = np.indices((1, *input_shape), np.float32).reshape(-1, inputs).T
    fields = (_field_centres(layer.weights[0], coordinates) for layer in layers[:-1])
    orders = [_clustered(points) for points in (coordinates, *fields)]
    orders.append(np.arange(len(layers[-1].bias)))
    blocks = [
        [block[order].take(columns, 1) for block, columns in zip(layer.weights, orders)]
        for layer, order in zip(layers, orders[1:])
    ]
    matrices = [np.concatenate(row, 1) for row in blocks[:-1]]
    matrices += [np.concatenate([row[k] for row in blocks[k:]]).T for k in range(len(layers))]
    used = [np.logical_or.reduceat(matrix != 0, np.arange(0, len(matrix), TILE)) for matrix in matrices]
    needed = Shape(
        smooth=tuple(layer.lines is not None for layer in layers),
        sizes=tuple(round_up(len(order), TILE) for order in orders),
        columns=tuple(int(mask.sum(1).max()) for mask in used),
    )
    grown = needed.grown()
    suited = [shape for shape in shapes if shape.holds(needed) and shape.work <= MOST_PADDING * grown.work]
    shape = min(suited or [grown], key=lambda shape: shape.work)
    shapes += [] if suited else [shape]

    def places(first: int, last: int) -> np.ndarray:
        """Where the entries of these layers lie once each is padded."""
        starts = np.cumsum([0, *shape.sizes[first:last]])
        return np.concatenate([start + np.arange(len(own)) for start, own in zip(starts, orders[first:last])])

    count = len(layers)
    spans = [(0, k + 1) for k in range(count - 1)] + [(k + 1, count + 1) for k in range(count)]
    tiles = list(
        map(_tiled, matrices, used, [places(*span) for span in spans], shape.extents(), shape.columns)
    )
    packed = []
    for k, layer in enumerate(layers):
        vectors = layer.bias, layer.error, layer.lower, layer.upper, layer.lines
        columns = jax.tree.map(lambda v, k=k: _padded(v[orders[k + 1]], shape.sizes[k + 1])[:, None], vectors)
        packed.append(PackedLayer(tiles[k] if k < count - 1 else None, tiles[count - 1 + k], *columns))
    ends = jax.device_get(region.interval((inputs,)))
    low, high = (_padded(np.ravel(end)[orders[0]], shape.sizes[0]) for end in ends)
    order = jax.device_put(np.argsort(orders[0]))
    return jax.device_put(Packed(region.replace(down=-low, up=high), packed, order)), shape


def _clustered(points: np.ndarray) -> np.ndarray:
    """An order of points (count, axes) in which those of a tile lie close: the leaves of a k-d tree."""
    if len(points) <= TILE:
        return np.arange(len(points))
    order = np.argsort(points[:, points.var(0).argmax()], kind="stable")
    halves = np.split(order, [round_up(len(points) // 2, TILE)])
    return np.concatenate([half[_clustered(points[half])] for half in halves])


def _field_centres(weights: np.ndarray, coordinates: np.ndarray) -> np.ndarray:
    """The middle of the inputs that each neuron reads."""
    reads = (weights != 0).astype(np.float32)
    return reads @ coordinates / np.maximum(reads.sum(1, keepdims=True), 1)


def _tiled(
    matrix: np.ndarray, used: np.ndarray, places: np.ndarray, extent: tuple[int, int], count: int
) -> Any:
    rows, total = extent
    if count == total:
        dense = np.zeros(extent, matrix.dtype)
        dense[: len(matrix), places] = matrix
        return Tiles(dense, None)  # type: ignore[arg-type]
    weights = np.zeros((rows // TILE, TILE, count), matrix.dtype)
    columns = np.zeros((rows // TILE, count), np.int32)
    for tile, mask in enumerate(used):
        part = matrix[tile * TILE : (tile + 1) * TILE, mask]
        weights[tile, : len(part), : part.shape[1]], columns[tile, : part.shape[1]] = part, places[mask]
    return Tiles(weights, columns)  # type: ignore[arg-type]


def _padded(array: np.ndarray, size: int) -> np.ndarray:
    return np.pad(array, (0, size - len(array)))


def totals(array: Array) -> Array:
    """The sum of each column, as a product: XLA's CPU code for that reduction is many times slower."""
    return jnp.ones(len(array), array.dtype) @ array
