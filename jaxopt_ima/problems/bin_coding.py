"""Two codings of allocations: the paper's real one (Eq. 15), and a categorical one.

Genes are uint16: fractions of 1 in fixed point, so that sums wrap round and never leave [0, 1). Each picks
one of the *slots*, the bins open to its item. The coding itself keeps to `allowed`, `together` and
`max_moves`.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxopt_ima.problems.arrays import computed_once, look_up
from jaxopt_ima.problems.coding import BITS, ONE, Coding, Mutation
from jaxopt_ima.problems.draws import Draws

if TYPE_CHECKING:
    from jaxopt_ima.problems.allocation import AllocationProblem

GENE = jnp.uint16
_RATE_BITS = 14  # of F and CR in fixed point, so that F times a difference of genes fits int32
_MUTATION_RATE = 0.1  # the paper's


class BinCoding(Coding):
    """The paper's: a difference of genes is a number, though bins have no order."""

    dtype, discrete = GENE, True

    def __init__(self, problem: AllocationProblem) -> None:
        self.problem = problem
        self.slot_counts = problem.bins if problem.choice_counts is None else problem.choice_counts[:, None]

    def from_fractions(self, fractions: Array) -> Array:
        return fractions

    def encode(self, columns: Array) -> Array:
        if self.problem.choices is not None:
            columns = look_up(jnp.argsort(self.problem.choices, axis=1), columns, axis=1)
        return self._gene_of(jnp.minimum(columns, self.slot_counts - 1))

    def decode(self, genes: Array) -> Array:
        problem = self.problem
        slots = self._slots(genes if problem.leader is None else genes[problem.leader])
        return slots if problem.choices is None else look_up(problem.choices, slots, axis=1)

    def differential(
        self, draws: Draws, genes: Array, donors: Sequence[Array], scale: ArrayLike, crossover_rate: ArrayLike
    ) -> Array:
        items, size = genes.shape
        rates = (jnp.full(size, rate * 2**_RATE_BITS).astype(jnp.int32) for rate in (scale, crossover_rate))
        forced, factor, threshold = computed_once(jnp.stack([draws.below((size,), items), *rates]))
        base, plus, minus = (donor.astype(jnp.int32) for donor in donors)
        mutant = base + (((plus - minus) * factor[None]) >> _RATE_BITS)
        crossed = (draws.bits(genes.shape) >> (32 - _RATE_BITS)).astype(jnp.int32) < threshold[None]
        return _either(crossed | (jnp.arange(items)[:, None] == forced[None]), mutant.astype(GENE), genes)

    def crossover(
        self, draws: Draws, mothers: Array, fathers: Array, rate: ArrayLike, index: ArrayLike
    ) -> Array:
        """Uniform crossover."""
        mated = draws.uniform((1, mothers.shape[1])) < rate
        return _either(mated & (draws.bits(mothers.shape) >> 31 == 1), fathers, mothers)

    def mutate(self, draws: Draws, children: Array, parents: Sequence[Array], mutation: Mutation) -> Array:
        rate = _MUTATION_RATE if mutation.rate is None else mutation.rate
        return self._move_or_swap(draws, children, parents, rate)

    def repair(self, draws: Draws, genes: Array) -> Array:
        """Send back to their origin the moves past `max_moves`, counting on from a random item."""
        problem = self.problem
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
        moves = jnp.where(self._slots(genes) != slot, weight[:, None], 0)
        so_far, start = moves.cumsum(0), draws.below((1, size), items)
        wrapped = jnp.where(index[:, None] < start, so_far[-1:], 0)
        count = so_far - look_up(so_far - moves, start, axis=0) + wrapped
        return jnp.where((moves > 0) & (count > allowance), self._gene_of(slot), genes)

    def _move_or_swap(
        self, draws: Draws, children: Array, parents: Sequence[Array], rate: ArrayLike
    ) -> Array:
        """In a share `rate` of the children, and in any that repeats one of its `parents`, one item moves to
        another bin or, half of the time, two items swap bins."""
        items, size = children.shape
        slots, chosen = self._slots(children), draws.uniform((size,)) < rate
        for parent in parents:
            chosen |= (slots == self._slots(parent)).all(0)
        pair = draws.below((2, size), items)
        (one, other), (one_slot, other_slot) = look_up(children, pair, axis=0), look_up(slots, pair, axis=0)
        swapping = (draws.uniform((size,)) < 0.5) & (one_slot != other_slot)
        counts = self.problem.choice_counts
        width = ONE // (self.problem.bins if counts is None else counts[pair[0]])
        moved = one.astype(jnp.int32) + width + draws.below((size,), jnp.maximum(ONE - 2 * width, 0))
        changes = (  # two pairs of an item, or -1 for none, and its new gene
            jnp.where(chosen, pair[0], -1),
            jnp.where(swapping, other, moved),
            jnp.where(chosen & swapping, pair[1], -1),
            one,
        )
        item = jnp.arange(items)[:, None]
        for changed, gene in computed_once(jnp.stack(changes).astype(jnp.int32)).reshape(2, 2, 1, size):
            children = _either(item == changed, gene.astype(GENE), children)
        return children

    def _slots(self, genes: Array) -> Array:
        return genes.astype(jnp.int32) * self.slot_counts >> BITS

    def _gene_of(self, slots: Array) -> Array:
        return ((slots + 0.5) * (ONE / self.slot_counts)).astype(GENE)


class CategoricalCoding(BinCoding):
    """Two genes differ or they don't, so a difference is a move or a swap, added to a good base (DE/best)."""

    needs_good_base = True

    def differential(
        self, draws: Draws, genes: Array, donors: Sequence[Array], scale: ArrayLike, crossover_rate: ArrayLike
    ) -> Array:
        """The child is the base, with its parent's bin for a share CR of the items. Then an item moves, or
        two swap, with the chance F, and always if the child would repeat the base or the parent."""
        base = donors[0]
        rate = computed_once(jnp.full(genes.shape[1], crossover_rate, jnp.float32))
        children = _either(draws.uniform(genes.shape) < rate[None], genes, base)
        return self._move_or_swap(draws, children, (genes, base), scale)


def _either(condition: Array, first: Array, second: Array) -> Array:
    """`where` in bit masks. Next to look-ups, `where` becomes a branch, which random draws mispredict."""
    mask = -condition.astype(GENE)
    return first & mask | second & ~mask
