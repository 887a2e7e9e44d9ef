"""The real coding that the paper's five algorithms share.

Genes are (items, P) uint16: fractions of 1 in fixed point, so that sums wrap round and never leave [0, 1).
The coding itself keeps to `allowed`, `together` and `max_moves`.
"""

import jax
import jax.numpy as jnp
from jax import Array

from jaxopt_ima.algorithms.draws import Draws
from jaxopt_ima.problems.allocation import AllocationProblem
from jaxopt_ima.problems.arrays import look_up, product

BITS = 16
ONE = 2**BITS
GENE = jnp.uint16


def decode(problem: AllocationProblem, genes: Array) -> Array:
    """Eq. 15: each gene picks one of the bins open to its item. Allocations (items, P), in kernel order."""
    if problem.leader is not None:
        genes = genes[problem.leader]
    if problem.choices is None:
        return slots_of(problem, genes)
    return look_up(problem.choices, slots_of(problem, genes), axis=1)


def limit_moves(draws: Draws, problem: AllocationProblem, genes: Array) -> Array:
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
    moves = jnp.where(slots_of(problem, genes) != slot, weight[:, None], 0)
    so_far, start = moves.cumsum(0), draws.below((1, size), items)
    wrapped = jnp.where(index[:, None] < start, so_far[-1:], 0)
    count = so_far - look_up(so_far - moves, start, axis=0) + wrapped
    return jnp.where((moves > 0) & (count > allowance), _gene_of(problem, slot), genes)


def uniform_genes(draws: Draws, shape: tuple[int, ...]) -> Array:
    return draws.bits(shape).astype(GENE)


def chaotic_genes(noise: Array) -> Array:
    """Eq. 14 with θ = 4: an orbit of the logistic map along each individual, from uniform genes `noise`.

    Noise in the last bit keeps an orbit out of float32's short cycles, and the clip keeps it off 0 and 1.
    """

    def iterate(z: Array, jitter: Array) -> tuple[Array, Array]:
        shake = (jitter.astype(jnp.float32) / ONE - 0.5) / ONE
        z = jnp.clip(product(4 * z, 1 - z) + shake, 1 / ONE, 1 - 1 / ONE)
        return z, (z * ONE).astype(GENE)

    return jax.lax.scan(iterate, noise[-1].astype(jnp.float32) / ONE, noise)[1]


def _slot_counts(problem: AllocationProblem) -> Array | int:
    return problem.bins if problem.choice_counts is None else problem.choice_counts[:, None]


def slots_of(problem: AllocationProblem, genes: Array) -> Array:
    """Each gene's index among the bins open to its item."""
    return genes.astype(jnp.int32) * _slot_counts(problem) >> BITS


def _gene_of(problem: AllocationProblem, slots: Array) -> Array:
    return ((slots + 0.5) * (ONE / _slot_counts(problem))).astype(GENE)
