"""Array operations for kernels whose last axis is the population, and whose results must not depend on
how runs are batched."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

Tree = TypeVar("Tree")
LARGEST_FLOAT = float(np.finfo(np.float32).max)
_LONGEST_COUNTED = 512
_PAIRS_BLOCK = 25  # measured: a comparison of three keys runs five times as slowly in blocks of 29
_VECTOR = 8  # floats in a CPU's register
BLOCK = 32  # XLA's CPU backend unrolls a reduction up to this long inside the loop over the population


def product(first: ArrayLike, second: ArrayLike) -> Array:
    """first · second, rounded before anything is added to it.

    XLA fuses a product into a sum, or doesn't, depending on the shapes; the last bit would follow.
    """
    return jnp.minimum(jnp.multiply(first, second), LARGEST_FLOAT)


def computed_once(values: Tree) -> Tree:
    """Arrays, kept out of the loops that read them.

    XLA's CPU backend would compute an individual's draws again for each of its genes, and it ignores
    `optimization_barrier` when it fuses. It doesn't fuse through a loop, even one that never runs.
    """

    def through_loop(values: Tree) -> Tree:
        never = jax.lax.optimization_barrier(jnp.array(False))
        return jax.lax.while_loop(
            lambda carry: carry[0],
            lambda carry: (~carry[0], jax.tree.map(lambda each: each[::-1], carry[1])),
            (never, values),
        )[1]

    return jax.lax.platform_dependent(values, cpu=through_loop, default=lambda values: values)


@jax.custom_batching.custom_vmap
def in_any_run(flag: Array) -> Array:
    """Whether a scalar is true in this run or any other of its batch. A `cond` on it stays a branch under
    `vmap`, so rare work is skipped; the branch must do no harm to the runs whose own flag is false."""
    return flag


@in_any_run.def_vmap
def _in_any_run_of_batch(size: int, batched: Sequence[bool], flags: Array) -> tuple[Array, bool]:
    return in_any_run(flags.any()), False


def take(values: Array, columns: Array) -> Array:
    """values[..., columns] for columns (n,) known to be in range."""
    index = jnp.broadcast_to(columns, values.shape[:-1] + columns.shape)
    return look_up(values, index, axis=-1)


def look_up(values: Array, index: Array, axis: int) -> Array:
    """`take_along_axis` for indices known to be in range."""
    return jnp.take_along_axis(values, index, axis, mode="promise_in_bounds", wrap_negative_indices=False)


def in_blocks(values: Array) -> Array:
    """(n,) values as (blocks, length, 1), padded with the greatest value of their type."""
    blocks = -(-len(values) // _PAIRS_BLOCK)
    greatest: Any = {"f": np.inf, "b": True}.get(values.dtype.kind) or jnp.iinfo(values.dtype).max
    return jnp.pad(values, (0, -len(values) % blocks), constant_values=greatest).reshape(blocks, -1, 1)


def over_pairs(function: Callable[[Any, Any], Array], others: Any, own: Any) -> Array:
    """(blocks, m): `function(others, own)` on each block of pairs, which are never written to memory.

    Args:
        function: takes `others` as `in_blocks` gives them and `own` as (1, 1, m), and reduces over axis 1.
        others: a pytree of arrays (n,).
        own: a pytree of arrays (m,).
    """
    size = len(jax.tree.leaves(own)[0])
    own = jax.tree.map(lambda values: jnp.pad(values, (0, -size % _VECTOR))[None, None], own)
    # XLA vectorises the loop over the pairs only if it holds nothing else.
    return computed_once(function(*computed_once((jax.tree.map(in_blocks, others), own))))[:, :size]


def first_true(flags: Array, size: int) -> Array:
    """The indices of the first `size` true flags (n,), followed by zeros if there are fewer."""
    places = jnp.where(flags, jnp.cumsum(flags, dtype=jnp.int32) - 1, size)
    return jnp.zeros(size, jnp.int32).at[places].set(jnp.arange(len(flags), dtype=jnp.int32), mode="drop")


def order_by(keys: Sequence[Array]) -> Array:
    """The stable order of (n,) keys, the first deciding. On short arrays, counting beats XLA's sort."""
    index = jnp.arange(len(keys[0]))
    if len(index) > _LONGEST_COUNTED:
        return jax.lax.sort((*keys, index), num_keys=len(keys))[-1]

    def count_before(others: Sequence[Array], own: Sequence[Array]) -> Array:
        before = others[-1] < own[-1]
        for theirs, mine in zip(others[-2::-1], own[-2::-1]):
            before = (theirs < mine) | ((theirs == mine) & before)
        return before.sum(1, dtype=jnp.int32)

    place = over_pairs(count_before, (*keys, index), (*keys, index)).sum(0)
    return index.at[place].set(index, mode="promise_in_bounds", unique_indices=True)
