"""How an evolutionary algorithm holds and varies a problem's variables."""

import abc
from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxopt_ima.problems.draws import Draws

BITS = 16  # of a fraction
ONE = 2**BITS


class Mutation(NamedTuple):
    rate: ArrayLike | None  # the share of children that mutate; None for the coding's own
    distribution_index: ArrayLike  # η of polynomial mutation
    reset_rate: ArrayLike  # the share of mutated real variables that are drawn anew instead


class Coding(abc.ABC):
    """Genes are (D, P), like columns. Make and use a coding within one traced function."""

    dtype: ClassVar[Any]
    discrete: ClassVar[bool]  # whether fronts have few points, and children often repeat their parents
    needs_good_base: ClassVar[bool] = False  # whether `differential` is local to its first donor

    @abc.abstractmethod
    def from_fractions(self, fractions: Array) -> Array:
        """The genes that lie so far along each variable's range, given as uint16 shares of `ONE`."""

    @abc.abstractmethod
    def encode(self, columns: Array) -> Array:
        """Genes that decode to these candidates."""

    @abc.abstractmethod
    def decode(self, genes: Array) -> Array:
        """The candidates that `Problem.score` takes."""

    @abc.abstractmethod
    def differential(
        self, draws: Draws, genes: Array, donors: Sequence[Array], scale: ArrayLike, crossover_rate: ArrayLike
    ) -> Array:
        """DE/1/bin: a child for each of `genes`, from three donors' genes. F and CR are scalars or (P,)."""

    @abc.abstractmethod
    def crossover(
        self, draws: Draws, mothers: Array, fathers: Array, rate: ArrayLike, index: ArrayLike
    ) -> Array:
        """A child of each pair: for a share `rate` a mix of both, else the mother. `index` is SBX's η."""

    @abc.abstractmethod
    def mutate(self, draws: Draws, children: Array, parents: Sequence[Array], mutation: Mutation) -> Array:
        """The children after mutation. A discrete coding also changes any that repeats one of `parents`."""

    def repair(self, draws: Draws, genes: Array) -> Array:
        """The children, mended to keep the rules that the coding knows."""
        return genes


def uniform_fractions(draws: Draws, shape: tuple[int, ...]) -> Array:
    return draws.bits(shape).astype(jnp.uint16)
