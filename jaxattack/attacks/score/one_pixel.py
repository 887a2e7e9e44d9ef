"""The One-Pixel attack (Su, Vargas and Sakurai, 2019), on evosax's differential evolution."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxattack.attacks.base import Goal
from jaxattack.attacks.score.pixels import PixelAttack, paint
from jaxattack.attacks.score.sampling import to_index, to_normal, uniforms
from jaxsweep.pytree import static, traced


class OnePixelState(NamedTuple):
    key: Array
    evolution: Any  # evosax's state
    trials: Array  # (population, pixels, 2 + C): row, column and colour, each scaled to [0, 1] but unclipped


class OnePixel(PixelAttack):
    """DE/rand/1 without crossover, over the rows, columns and colours of `pixels` pixels.

    Args:
        pixels: the most pixels changed. Each value compiles again.
        queries: the budget of each image.
        population_size: the queries of a generation. Each value compiles again.
        weight: F, the differential weight.
    """

    pixels: int = static(1, low=1)
    population_size: int = static(400, low=4)
    weight: float = traced(0.5, low=0, high=2)  # F

    def init(self, key: Array, goal: Goal) -> OnePixelState:
        key, draws = uniforms(key, self.population_size, self.slots(goal), 2 + goal.image.shape[2])
        first = draws.at[..., 2:].set(0.5 + 0.5 * to_normal(draws[..., 2:]))
        evolution, unscored = _evolution(first.shape), jnp.full(len(first), jnp.inf, jnp.float32)
        return OnePixelState(key, evolution.init(key, first, unscored, self._parameters(evolution)), first)

    def ask(self, state: OnePixelState, goal: Goal) -> tuple[Array, OnePixelState]:
        key, own = jax.random.split(state.key)
        evolution = _evolution(state.trials.shape)
        trials, _ = evolution.ask(own, state.evolution, self._parameters(evolution))
        trials = jnp.where(state.evolution.generation_counter == 0, state.trials, trials)
        inside, (height, width, _) = jnp.clip(trials, 0, 1), goal.image.shape
        positions = to_index(inside[..., 0], height) * width + to_index(inside[..., 1], width)
        candidates = jax.vmap(paint, (None, 0, 0))(goal.image, positions, inside[..., 2:])
        return candidates, state._replace(key=key, trials=trials)

    def tell(self, state: OnePixelState, margins: Array, goal: Goal) -> OnePixelState:
        evolution = _evolution(state.trials.shape)
        told, _ = evolution.tell(
            state.key, state.trials, margins, state.evolution, self._parameters(evolution)
        )
        return state._replace(evolution=told)

    def _parameters(self, evolution: Any) -> Any:
        return evolution.default_params.replace(differential_weight=self.weight)


@functools.cache  # evosax traces again for each new instance
def _evolution(shape: tuple[int, ...]) -> Any:
    from evosax.algorithms import DifferentialEvolution  # brings Flax, which the other kernels do without

    class RandomBase(DifferentialEvolution):
        """evosax ranks the whole population to draw each member's partners, which costs more than a query."""

        def _ask(self, key: Array, state: Any, params: Any) -> tuple[Array, Any]:
            base, plus, minus = state.population[partners(key, self.population_size)]
            return base + params.differential_weight * (plus - minus), state

    with jax.ensure_compile_time_eval():
        return RandomBase(shape[0], np.zeros(shape[1:], np.float32))


def partners(key: Array, size: int) -> Array:
    """For each member, three others (3, size), distinct and uniformly drawn."""
    first, second, third = to_index(jax.random.uniform(key, (3, size)), size - jnp.arange(1, 4)[:, None])
    third += third >= second
    offsets = jnp.stack([first, second + (second >= first), third + (third >= first)])
    return (jnp.arange(size)[None] + 1 + offsets) % size
