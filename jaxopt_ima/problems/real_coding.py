"""Real and integer variables in a box, with the usual operators: SBX, polynomial mutation and bounded DE.

A gene is the variable itself, as float32. An integer's gene is real too, reaches half a unit past each bound,
and is rounded when it is decoded.
"""

from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxopt_ima.problems.arrays import computed_once, product
from jaxopt_ima.problems.coding import ONE, Coding, Mutation
from jaxopt_ima.problems.draws import Draws

_ROUNDING = 2.0**-23


class RealCoding(Coding):
    dtype, discrete = jnp.float32, False

    def __init__(self, lower: Array, upper: Array, integer: Array | None) -> None:
        self.bounds = lower[:, None], upper[:, None]
        self.integer = None if integer is None else integer[:, None]
        # A child that is clipped stays a rounding inside its bound. On the bound itself float32 may give a
        # vanishing factor the wrong sign, as in cos(π/2), and nothing then dominates the worst such points.
        margins = [
            jnp.minimum(jnp.abs(bound) * _ROUNDING, (upper - lower)[:, None] / 2) for bound in self.bounds
        ]
        if self.integer is not None:
            margins = [jnp.where(self.integer, -0.5, margin) for margin in margins]
        self.lower, self.upper = self.bounds[0] + margins[0], self.bounds[1] - margins[1]

    def from_fractions(self, fractions: Array) -> Array:
        return self._along((fractions.astype(jnp.float32) + 0.5) / ONE)

    def encode(self, columns: Array) -> Array:
        return columns

    def decode(self, genes: Array) -> Array:
        if self.integer is None:
            return genes
        return jnp.clip(jnp.where(self.integer, jnp.round(genes), genes), *self.bounds)

    def differential(
        self, draws: Draws, genes: Array, donors: Sequence[Array], scale: ArrayLike, crossover_rate: ArrayLike
    ) -> Array:
        """A gene that would leave the box lands midway between its parent and the bound, as in JADE."""
        count, size = genes.shape
        rates = (jnp.full(size, rate, jnp.float32) for rate in (scale, crossover_rate))
        forced = draws.below((size,), count).astype(jnp.float32)
        forced, factor, threshold = computed_once(jnp.stack([forced, *rates]))[:, None]
        base, plus, minus = computed_once(donors)
        mutant = base + product(factor, plus - minus)
        inside = self._clipped(mutant)
        mutant = jnp.where(inside == mutant, mutant, (inside + genes) / 2)
        crossed = draws.uniform(genes.shape) < threshold
        return jnp.where(crossed | (jnp.arange(count, dtype=jnp.float32)[:, None] == forced), mutant, genes)

    def crossover(
        self, draws: Draws, mothers: Array, fathers: Array, rate: ArrayLike, index: ArrayLike
    ) -> Array:
        """Simulated binary crossover (Deb and Agrawal 1995) of half of the variables."""
        mated, mothers, fathers = computed_once(
            (draws.uniform((1, mothers.shape[1])) < rate, mothers, fathers)
        )
        side, share, flags = _signed_draw(draws, mothers.shape)
        spread = _root(share, side / (index + 1))  # β
        spread = jnp.where(flags & 1 == 0, spread, -spread)
        child = (mothers + fathers + product(spread, mothers - fathers)) / 2
        return jnp.where(mated & (flags & 2 == 0), self._clipped(child), mothers)

    def mutate(self, draws: Draws, children: Array, parents: Sequence[Array], mutation: Mutation) -> Array:
        """Polynomial mutation (Deb and Goyal 1996) of one variable in D, on average; by default in every
        child. An integer moves by 1 at least."""
        count, size = children.shape
        chosen = draws.uniform((size,)) < (1 if mutation.rate is None else mutation.rate)
        chance, children = computed_once((jnp.where(chosen[None], jnp.float32(1 / count), 0), children))
        side, share, _ = _signed_draw(draws, children.shape)
        step = product(1 - _root(share, 1 / (mutation.distribution_index + 1)), self.upper - self.lower)
        if self.integer is not None:
            step = jnp.where(self.integer, jnp.maximum(step, 1), step)
        lot = draws.uniform(children.shape)
        mutant = jnp.where(lot < chance * mutation.reset_rate, self._along(share), children + side * step)
        return jnp.where(lot < chance, self._clipped(mutant), children)

    def _along(self, shares: Array) -> Array:
        return self._clipped(self.lower + product(shares, self.upper - self.lower))

    def _clipped(self, genes: Array) -> Array:
        return jnp.clip(genes, self.lower, self.upper)


def _signed_draw(draws: Draws, shape: tuple[int, ...]) -> tuple[Array, Array, Array]:
    """From one hash: a sign, a uniform number in (0, 1], and two more random bits."""
    bits = draws.bits(shape)
    share = ((bits >> 8).astype(jnp.int32) + 1).astype(jnp.float32) * 2.0**-24
    return jnp.where(bits & 4 == 0, jnp.float32(1), -1), share, bits & 3


def _root(values: Array, exponent: ArrayLike) -> Array:
    """`values ** exponent`. On a CPU, XLA vectorises exp and log, but not a power."""
    return jnp.exp(jnp.log(values) * exponent).astype(jnp.float32)
