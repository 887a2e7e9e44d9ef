"""The real coding that the paper's five algorithms share, and the operators that vary it.

Genes are (items, P) uint16: fractions of 1 in fixed point, so that sums wrap round and never leave [0, 1).
The coding itself keeps to `allowed`, `together` and `max_moves`.
"""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxopt_ima.algorithms.draws import Draws
from jaxopt_ima.arrays import computed_once, look_up, product, take
from jaxopt_ima.problem import Problem

BITS = 16
ONE = 2**BITS
GENE = jnp.uint16


def decode(problem: Problem, genes: Array) -> Array:
    """Eq. 15: each gene picks one of the bins open to its item. Allocations (items, P), in kernel order."""
    if problem.leader is not None:
        genes = genes[problem.leader]
    if problem.choices is None:
        return _slots(problem, genes)
    return look_up(problem.choices, _slots(problem, genes), axis=1)


def limit_moves(draws: Draws, problem: Problem, genes: Array) -> Array:
    """Send back to their origin the moves past `max_moves`, counting on from a random item."""
    if problem.origin is None or problem.max_moves is None:
        return genes
    items, size = genes.shape
    index = jnp.arange(items)
    leader = index if problem.leader is None else problem.leader
    home = jnp.full_like(problem.origin, -1).at[leader].max(problem.origin)[leader]
    slot, can_stay = home[:, None], (problem.origin == home) & (home >= 0)
    if problem.choices is not None and problem.choice_counts is not None:
        slot = (problem.choices == slot).argmax(axis=1, keepdims=True)
        can_stay &= slot[:, 0] < problem.choice_counts
    # The rules force some moves; beyond those, a leader moves all who could have stayed with it.
    allowance = problem.max_moves - ((problem.origin >= 0) & ~can_stay).sum()
    weight = jnp.zeros(items, jnp.int32).at[leader].add(can_stay.astype(jnp.int32))
    moves = jnp.where(_slots(problem, genes) != slot, weight[:, None], 0)
    so_far, start = moves.cumsum(0), draws.below((1, size), items)
    count = (
        so_far - look_up(so_far - moves, start, axis=0) + jnp.where(index[:, None] < start, so_far[-1:], 0)
    )
    return jnp.where((moves > 0) & (count > allowance), _gene_of(problem, slot), genes)


def uniform_genes(draws: Draws, shape: tuple[int, int]) -> Array:
    return draws.bits(shape).astype(GENE)


def chaotic_genes(noise: Array) -> Array:
    """Eq. 14 with θ = 4: an orbit of the logistic map along each individual, from uniform genes `noise`.

    Noise in the last bit keeps an orbit out of float32's short cycles, and the clip keeps it off 0 and 1.
    """

    def iterate(z: Array, jitter: Array) -> tuple[Array, Array]:
        z = jnp.clip(product(4 * z, 1 - z) + (jitter - 0.5) / ONE, 1 / ONE, 1 - 1 / ONE)
        return z, (z * ONE).astype(GENE)

    uniform = noise.astype(jnp.float32) / ONE
    return jax.lax.scan(iterate, uniform[-1], uniform)[1]


def distinct_others(draws: Draws, own: Array, limit: ArrayLike) -> Array:
    """(3, P) indices below `limit` that differ from one another and from `own` (P,)."""
    first, second, third = (draws.below(own.shape, limit - taken) for taken in (1, 2, 3))
    third += third >= second
    second, third = second + (second >= first), third + (third >= first)
    others = jnp.stack([first, second, third])
    return others + (others >= own[None])


def differential(draws: Draws, genes: Array, donors: Array, scale: Array, crossover_rate: Array) -> Array:
    """DE/rand/1/bin with `donors` (3, P), and F and CR as scalars or (P,)."""
    items, size = genes.shape
    rates = (jnp.broadcast_to(rate * ONE / 4, (size,)).astype(jnp.int32) for rate in (scale, crossover_rate))
    *donor, forced, scale, crossover_rate = computed_once(
        jnp.stack([*donors, draws.below((size,), items), *rates])
    )
    base, plus, minus = (take(genes, index).astype(jnp.int32) for index in donor)
    mutant = base + ((plus - minus) * scale[None] >> BITS - 2)
    crossed = (draws.bits(genes.shape) >> BITS + 2).astype(jnp.int32) < crossover_rate[None]
    return _either(crossed | (jnp.arange(items)[:, None] == forced[None]), mutant.astype(GENE), genes)


def crossover(draws: Draws, mothers: Array, fathers: Array, rate: ArrayLike) -> Array:
    """Uniform crossover for a share `rate` of the pairs; the other children copy their mother."""
    mated = draws.uniform((1, mothers.shape[1])) < rate
    return _either(mated & (draws.bits(mothers.shape) >> 31 == 1), fathers, mothers)


def mutate(
    draws: Draws, problem: Problem, children: Array, parents: Sequence[Array], rate: ArrayLike
) -> Array:
    """Mutate a share `rate` of the children, and any that would only repeat one of its `parents`.

    One item moves to another bin or, half of the time, two items trade bins.
    """
    items, size = children.shape
    slots, chosen = _slots(problem, children), draws.uniform((size,)) < rate
    for parent in parents:
        chosen |= (slots == _slots(problem, parent)).all(0)
    pair = draws.below((2, size), items)
    (one, other), (one_slot, other_slot) = look_up(children, pair, axis=0), look_up(slots, pair, axis=0)
    trading = (draws.uniform((size,)) < 0.5) & (one_slot != other_slot)
    width = ONE // (problem.bins if problem.choice_counts is None else problem.choice_counts[pair[0]])
    moved = one.astype(jnp.int32) + width + draws.below((size,), jnp.maximum(ONE - 2 * width, 0))
    changes = (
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
    """`where` in bit masks. In a loop with look-ups `where` becomes a branch, which random draws mispredict."""
    mask = -condition.astype(GENE)
    return first & mask | second & ~mask


def _slot_counts(problem: Problem) -> Array | int:
    return problem.bins if problem.choice_counts is None else problem.choice_counts[:, None]


def _slots(problem: Problem, genes: Array) -> Array:
    return genes.astype(jnp.int32) * _slot_counts(problem) >> BITS


def _gene_of(problem: Problem, slots: Array) -> Array:
    return ((slots + 0.5) * (ONE / _slot_counts(problem))).astype(GENE)
