"""The operators that make children from the genes (items, P) of their parents."""

from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxopt_ima.algorithms.draws import Draws
from jaxopt_ima.algorithms.evolutionary.genes import GENE, ONE, slots_of
from jaxopt_ima.problems.allocation import AllocationProblem
from jaxopt_ima.problems.arrays import computed_once, look_up, take

_RATE_BITS = 14  # of F and CR in fixed point, so that F times a difference of genes fits int32


def distinct_others(draws: Draws, own: Array, limit: ArrayLike) -> Array:
    """(3, P) indices below `limit` that differ from one another and from `own` (P,)."""
    first, second, third = (draws.below(own.shape, limit - taken) for taken in (1, 2, 3))
    third += third >= second
    second, third = second + (second >= first), third + (third >= first)
    others = jnp.stack([first, second, third])
    return others + (others >= own[None])


def differential(
    draws: Draws, genes: Array, donors: Array, scale: ArrayLike, crossover_rate: ArrayLike
) -> Array:
    """DE/rand/1/bin with `donors` (3, P), and F and CR as scalars or (P,)."""
    items, size = genes.shape
    rates = (jnp.full(size, rate * 2**_RATE_BITS).astype(jnp.int32) for rate in (scale, crossover_rate))
    choices = jnp.stack([*donors, draws.below((size,), items), *rates])
    *donor, forced, factor, threshold = computed_once(choices)
    base, plus, minus = (take(genes, index).astype(jnp.int32) for index in donor)
    mutant = base + (((plus - minus) * factor[None]) >> _RATE_BITS)
    crossed = (draws.bits(genes.shape) >> (32 - _RATE_BITS)).astype(jnp.int32) < threshold[None]
    return _either(crossed | (jnp.arange(items)[:, None] == forced[None]), mutant.astype(GENE), genes)


def crossover(draws: Draws, mothers: Array, fathers: Array, rate: ArrayLike) -> Array:
    """Uniform crossover for a share `rate` of the pairs; the other children copy their mother."""
    mated = draws.uniform((1, mothers.shape[1])) < rate
    return _either(mated & (draws.bits(mothers.shape) >> 31 == 1), fathers, mothers)


def mutate(
    draws: Draws, problem: AllocationProblem, children: Array, parents: Sequence[Array], rate: ArrayLike
) -> Array:
    """Mutate a share `rate` of the children, and any that would only repeat one of its `parents`.

    One item moves to another bin or, half of the time, two items trade bins.
    """
    items, size = children.shape
    slots, chosen = slots_of(problem, children), draws.uniform((size,)) < rate
    for parent in parents:
        chosen |= (slots == slots_of(problem, parent)).all(0)
    pair = draws.below((2, size), items)
    (one, other), (one_slot, other_slot) = look_up(children, pair, axis=0), look_up(slots, pair, axis=0)
    trading = (draws.uniform((size,)) < 0.5) & (one_slot != other_slot)
    width = ONE // (problem.bins if problem.choice_counts is None else problem.choice_counts[pair[0]])
    moved = one.astype(jnp.int32) + width + draws.below((size,), jnp.maximum(ONE - 2 * width, 0))
    changes = (  # two pairs of an item, or -1 for none, and its new gene
        jnp.where(chosen, pair[0], -1),
        jnp.where(trading, other, moved),
        jnp.where(chosen & trading, pair[1], -1),
        one,
    )
    item = jnp.arange(items)[:, None]
    for changed, gene in computed_once(jnp.stack(changes).astype(jnp.int32)).reshape(2, 2, 1, size):
        children = _either(item == changed, gene.astype(GENE), children)
    return children


def _either(condition: Array, first: Array, second: Array) -> Array:
    """`where` in bit masks. Next to look-ups, `where` becomes a branch, which random draws mispredict."""
    mask = -condition.astype(GENE)
    return first & mask | second & ~mask
