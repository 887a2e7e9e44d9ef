"""AS-ES, the active subspace evolution strategy: a bandit picks cells, a rank-one CMA-ES fills them.

Equations are numbered as in the AS-ES paper. Arrays over the image are stored by cell, as (K, d).
Where m doesn't divide a side, the last cells are moved inwards to fit, and the pixels that they then share
with their neighbours are masked out.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxattack.attacks.base import Goal
from jaxattack.attacks.score.patches import PatchPopulation, cut, project
from jaxattack.attacks.score.sampling import ranks, to_choice, to_normal, uniforms
from jaxsweep.pytree import static, traced


class Bandit(NamedTuple):
    rewards: Array  # R (K, W): each cell's queue, as a ring
    visits: Array  # Nᵢ (K,)
    preference: Array  # pᵢ (K,)

    @property
    def mean_reward(self) -> Array:
        return self.rewards.sum(1) / jnp.clip(self.visits, 1, self.rewards.shape[1])  # Eq. 12


class Strategy(NamedTuple):
    """Cell k's covariance is diag(variance[k]) + Σₛ shares[s] · p pᵀ, where p is paths[k, s]."""

    mean: Array  # m (K, d)
    path: Array  # p (K, d)
    variance: Array  # (K, d)
    paths: Array  # (K, memory, d): the last paths, as a ring
    shares: Array  # (memory,)
    step_size: Array  # σ
    step_path: Array  # (K, d)


class ASESState(NamedTuple):
    key: Array
    generation: Array  # t
    bandit: Bandit
    strategy: Strategy
    cells: Array  # (λ,): where the last candidates lie
    changes: Array  # δ_B (λ, d)
    noise: Array  # (λ, d): the standard normal draws behind them


class ASES(PatchPopulation):
    """The paper's attack: each candidate changes one cell of an m × m grid, by at most `epsilon` in L2.

    `patch`, `window` and `memory` fix shapes, so each new value compiles again; the rest can be swept
    under `vmap`. The covariance is exact for `memory` generations; older paths leave only their diagonal.

    Args:
        patch: the side in pixels; by default a tenth of the image's shorter side. Each value compiles again.
        epsilon: the largest L2 change, with pixels in [0, 1].
        queries: the budget of each image.
        window: how many of its last rewards a cell's mean is taken over.
        temperature: of the softmax over the cells' confidence bounds.
        step_size: the deviation of a pixel's change at the start, and at most.
        covariance_rate: the weight of each rank-one update.
        momentum: of the cells' preferences.
        least_exploration: the share of cells drawn by their bounds, in the end.
        exploration_decay: the rate, a generation, at which that share falls from 1.
        memory: the evolution paths kept.
    """

    window: int = static(30, low=1)  # W
    temperature: float = traced(1.0, above=0)  # τ
    step_size: float = traced(0.5, above=0)  # σ at the start, and at most
    covariance_rate: float = traced(0.01, low=0, high=0.5)  # c₁
    momentum: float = traced(0.9, low=0, high=1)  # α
    least_exploration: float = traced(0.1, low=0, high=1)  # ε_min
    exploration_decay: float = traced(0.01, low=0)  # η
    memory: int = static(48, low=1)

    def init(self, key: Array, goal: Goal) -> ASESState:
        count, size = self.grid(goal)[1].shape
        population = 4 + 3 * int(math.log(goal.image.size))  # λ
        zeros = jnp.zeros((count, size), jnp.float32)
        bandit = Bandit(
            jnp.zeros((count, self.window), jnp.float32),
            jnp.zeros(count, jnp.int32),
            jnp.full(count, 1 / count, jnp.float32),
        )
        paths = jnp.zeros((count, self.memory, size), jnp.float32)
        shares = jnp.zeros(self.memory, jnp.float32)
        strategy = Strategy(zeros, zeros, zeros + 1, paths, shares, jnp.float32(self.step_size), zeros)
        cells, changes = jnp.zeros(population, jnp.int32), jnp.zeros((population, size), jnp.float32)
        return ASESState(key, jnp.int32(0), bandit, strategy, cells, changes, changes)

    def ask_patches(self, state: ASESState, goal: Goal) -> tuple[Array, Array, ASESState]:
        population, size = state.changes.shape
        key, draws = uniforms(state.key, population, 1 + size + self.memory)
        cells = to_choice(draws[:, 0], self.cell_probabilities(state))
        noise, strategy = to_normal(draws[:, 1:]), state.strategy

        along_paths = noise[:, size:] * jnp.sqrt(strategy.shares)[None]
        directions = jnp.sqrt(strategy.variance[cells]) * noise[:, :size]  # y ~ N(0, C)
        directions += (along_paths[:, :, None] * strategy.paths[cells]).sum(1)
        corners, own = (jnp.asarray(table)[cells] for table in self.grid(goal))
        changes = own * (strategy.mean[cells] + strategy.step_size * directions)  # Eq. 6–8

        clean = cut(goal.image, corners, self.block(goal))
        changes = project(changes, clean, self.epsilon)
        state = state._replace(key=key, cells=cells, changes=changes, noise=noise[:, :size])
        return corners, clean + changes, state

    def tell(self, state: ASESState, margins: Array, goal: Goal) -> ASESState:
        return state._replace(
            generation=state.generation + 1,
            bandit=self._reward(state.bandit, state.cells, margins),
            strategy=self._adapt(state, ranks(margins)),
        )

    def grid(self, goal: Goal) -> tuple[np.ndarray, np.ndarray]:
        """Each cell's top left pixel (K, 2), and which of its d values are its own (K, d)."""
        block, sides = self.block(goal), np.array(goal.image.shape[:2])
        starts = np.mgrid[0 : sides[0] : block[0], 0 : sides[1] : block[1]].reshape(2, -1).T
        corners = np.minimum(starts, (sides - block[:2])[None])
        offsets = np.indices(block)[:2].reshape(1, 2, -1)
        return corners.astype(np.int32), (offsets >= (starts - corners)[:, :, None]).all(1)

    def cell_probabilities(self, state: ASESState) -> Array:
        """The chance (K,) that a candidate of the next generation lies in each cell."""
        bandit, least = state.bandit, self.least_exploration
        exploration = least + (1 - least) * jnp.exp(-self.exploration_decay * state.generation)  # Eq. 14
        total = jnp.maximum(bandit.visits.sum(), 1)
        bound = bandit.mean_reward + jnp.sqrt(2 * jnp.log(total) / jnp.maximum(bandit.visits, 1))  # Eq. 15
        unvisited = bandit.visits == 0  # their bound is infinite, so they share all exploration
        explore = jnp.where(
            unvisited.any(),
            unvisited / jnp.maximum(unvisited.sum(), 1),
            jax.nn.softmax(bound / self.temperature),  # Eq. 16
        )
        exploit = bandit.preference / bandit.preference.sum()  # Eq. 18
        return exploration * explore + (1 - exploration) * exploit  # Eq. 17–18

    def _reward(self, bandit: Bandit, cells: Array, margins: Array) -> Bandit:
        population = len(cells)
        # λ − rank. Ties share their last rank, or cells that have no effect at all would be rewarded.
        beaten = (margins[None, :] > margins[:, None]).sum(1)
        rewards = beaten / (population * (population + 1) / 2)  # Eq. 10
        same = cells[:, None] == cells[None, :]
        earlier, later = jnp.tril(same, -1).sum(1), jnp.triu(same, 1).sum(1)
        # A reward that this very generation pushes out again is dropped, so that no slot is written twice.
        slots = jnp.where(later < self.window, (bandit.visits[cells] + earlier) % self.window, self.window)
        bandit = bandit._replace(
            rewards=bandit.rewards.at[cells, slots].set(rewards.astype(jnp.float32), mode="drop"),  # Eq. 11
            visits=bandit.visits.at[cells].add(1),
        )
        preference = self.momentum * bandit.preference + (1 - self.momentum) * bandit.mean_reward  # Eq. 13
        return bandit._replace(preference=jnp.maximum(preference, 1e-20))

    def _adapt(self, state: ASESState, places: Array) -> Strategy:
        old, (population, size) = state.strategy, state.changes.shape
        weights = np.maximum(math.log((population + 1) / 2) - np.log(np.arange(1, population + 1)), 0)
        weights /= weights.sum()
        parents = float(1 / np.square(weights).sum())  # μ_eff

        members = jax.nn.one_hot(state.cells, len(old.mean), dtype=jnp.float32, axis=0)
        members *= jnp.asarray(weights, jnp.float32)[None, places]
        mean = jnp.matmul(members, state.changes, precision="highest")  # Eq. 19
        shift = math.sqrt(parents) * (mean - old.mean) / old.step_size
        path = _cumulate(old.path, shift, (4 + parents / size) / (size + 4 + 2 * parents / size))  # Eq. 20

        slot, keep = state.generation % self.memory, 1 - self.covariance_rate  # Eq. 21
        variance = keep * (old.variance + old.shares[slot] * jnp.square(old.paths[:, slot]))
        paths = old.paths.at[:, slot].set(path)
        shares = (keep * old.shares).at[slot].set(self.covariance_rate)

        # The paper gives no rule for σ. This is CMA-ES's, for the d values that a candidate has. It follows
        # the selected draws: the mean's own shifts mostly undo each other, and would drive σ to 0.
        rate = (parents + 2) / (size + parents + 5)
        damping = 1 + rate + 2 * max(math.sqrt((parents - 1) / (size + 1)) - 1, 0)
        expected = math.sqrt(size) * (1 - 1 / (4 * size) + 1 / (21 * size**2))
        step_path = _cumulate(old.step_path, math.sqrt(parents) * members @ state.noise, rate)
        growth = rate / damping * (jnp.linalg.norm(step_path) / expected - 1)
        # On the sphere the best draws always point outwards, and an unbounded σ would drown the mean.
        step_size = jnp.clip(old.step_size * jnp.exp(growth), 1e-6, self.step_size)
        return Strategy(mean, path, variance, paths, shares, step_size, step_path)


def _cumulate(path: Array, shift: Array, rate: float) -> Array:
    return (1 - rate) * path + math.sqrt(rate * (2 - rate)) * shift
