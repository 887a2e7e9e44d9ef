"""Look-ups and reductions over (lanes, width) arrays, in the forms that XLA runs fastest on a CPU."""

from collections.abc import Iterable, Sequence

import jax
import jax.numpy as jnp
from jax import Array

Rows = Sequence[Array]


def at(table: Array, index: Array) -> Array:
    """`table[index]` without the wrapping that would double the cost of a small look-up."""
    return table.at[index].get(mode="promise_in_bounds", wrap_negative_indices=False)


def scatter_add(table: Array, index: Array, rows: Array) -> Array:
    return table.at[index].add(rows, mode="promise_in_bounds", wrap_negative_indices=False)


def row(table: Array, index: Array) -> Array:
    """Rows by index (lanes, 1). A table with one row holds for every index."""
    return at(table, index[:, 0]) if len(table) > 1 else table


def cell(table: Array, index: Array, entry: Array) -> Array:
    """`table[index, entry]`, likewise. XLA vectorises a look-up by one index, and not one by two."""
    return at(table.ravel(), index * table.shape[1] + entry if len(table) > 1 else entry)


def column(table: Array, index: Array, unit: Array) -> Rows:
    """`table[index, k, unit]` for each k, of a (rows, k, width) table."""
    _, depth, width = table.shape
    return [cell(table.reshape(len(table), -1), index, k * width + unit) for k in range(depth)]


def pick(values: Array, index: Array) -> Array:
    """(lanes, k, 1): each lane's entries at `index` (lanes, 1), of (lanes or 1, k, width)."""
    count, depth, width = values.shape
    starts = (jnp.arange(count * depth) * width).reshape(count, depth, 1)
    return at(values.ravel(), starts + index[:, None])


def pack(fields: Iterable[Array]) -> Array:
    """Fields of 32 bits as one array, along axis 1, so that one operation reads or writes them all."""
    return jnp.stack([as_int(field) for field in fields], axis=1)


def as_int(values: Array) -> Array:
    return jax.lax.bitcast_convert_type(values, jnp.int32)


def as_float(values: Array) -> Array:
    return jax.lax.bitcast_convert_type(values, jnp.float32)


def max_int(values: Array) -> Array:
    """Each lane's largest integer. XLA vectorises a long reduction only if it has two results."""
    lowest = jnp.int32(-(2**31))
    pair = jax.lax.reduce(
        (values, values), (lowest, lowest), lambda *two: tuple(map(jnp.maximum, *two)), (1,)
    )
    return jnp.maximum(*pair)[:, None]


def max_and_argmax(values: Array) -> tuple[Array, Array]:
    """Each lane's largest float, less its last bits, and its index. `argmax` takes 20 times as long."""
    width = values.shape[1]
    mask = (1 << (width - 1).bit_length()) - 1

    def ordered(signed: Array) -> Array:
        return signed ^ ((signed >> 31) & 0x7FFFFFFF)

    best = max_int((ordered(as_int(values)) & ~mask) | jnp.arange(width)[None])
    return as_float(ordered(best & ~mask)), best & mask
