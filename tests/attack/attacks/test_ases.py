"""AS-ES against the paper's equations, written out in NumPy over the whole image."""

import math
from collections import deque

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import ndtri, softmax

import jaxattack as ja
from jaxattack.attacks.base import UNTARGETED, Goal
from jaxattack.attacks.score.sampling import uniforms

SHAPE, SIDE, WINDOW, MEMORY = (8, 7, 2), 3, 4, 8  # 3 divides neither side
RANDOM = np.random.default_rng(0)
IMAGE = RANDOM.random(SHAPE).astype(np.float32)
GOAL = Goal(jnp.asarray(IMAGE), jnp.int32(0), jnp.int32(UNTARGETED), jnp.float32(9), jnp.float32(0))
METHOD = ja.ASES(SIDE, 0.8, window=WINDOW, memory=MEMORY, covariance_rate=0.2, temperature=0.3)
CELL_OF = np.broadcast_to(
    (np.arange(8)[:, None] // SIDE * 3 + np.arange(7)[None] // SIDE)[..., None], SHAPE
).ravel()
CELLS, SIZE, POPULATION = 9, 18, 4 + 3 * int(math.log(8 * 7 * 2))
init, ask, tell = map(jax.jit, (ja.ASES.init, ja.ASES.ask, ja.ASES.tell))


def stored_pixels(cell):
    """The flat indices of the values that the kernel stores for a cell, and which of them are the cell's."""
    top, left = min(cell // 3 * SIDE, 8 - SIDE), min(cell % 3 * SIDE, 7 - SIDE)
    indices = np.arange(IMAGE.size).reshape(SHAPE)[top : top + SIDE, left : left + SIDE].ravel()
    return indices, CELL_OF[indices] == cell


def whole(by_cell):
    flat = np.zeros(IMAGE.size)
    for cell, values in enumerate(np.asarray(by_cell)):
        indices, own = stored_pixels(cell)
        flat[indices[own]] = values[own]
    return flat


def covariance_block(strategy, cell):
    paths, own = np.asarray(strategy.paths, float)[cell], stored_pixels(cell)[1]
    block = (
        np.diag(np.asarray(strategy.variance)[cell]) + paths.T @ np.diag(np.asarray(strategy.shares)) @ paths
    )
    return block[np.ix_(own, own)]


class Paper:
    def __init__(self):
        self.queues = [deque(maxlen=WINDOW) for _ in range(CELLS)]
        self.visits, self.preference, self.t = np.zeros(CELLS), np.full(CELLS, 1 / CELLS), 0
        self.mean, self.path = np.zeros((2, IMAGE.size))
        self.covariance = np.eye(IMAGE.size)

    def averages(self):
        return np.array([np.mean(queue) if queue else 0 for queue in self.queues])  # Eq. 12

    def probabilities(self):
        epsilon = 0.1 + 0.9 * math.exp(-0.01 * self.t)  # Eq. 14
        explore = (self.visits == 0) / max(np.sum(self.visits == 0), 1)
        if self.visits.all():
            explore = softmax((self.averages() + np.sqrt(2 * np.log(self.visits.sum()) / self.visits)) / 0.3)
        return epsilon * explore + (1 - epsilon) * self.preference / self.preference.sum()  # Eq. 15-18

    def update(self, cells, changes, margins, sigma):
        order = np.argsort(margins)
        for cell, rank in zip(cells, np.argsort(order) + 1):
            self.queues[cell].append((POPULATION - rank) / sum(range(POPULATION + 1)))  # Eq. 10-11
            self.visits[cell] += 1
        self.preference = 0.9 * self.preference + 0.1 * self.averages()  # Eq. 13
        weights = math.log((POPULATION + 1) / 2) - np.log(np.arange(1, POPULATION // 2 + 1))
        weights /= weights.sum()
        mean, parents = weights @ changes[order[: len(weights)]], 1 / np.sum(weights**2)  # Eq. 19
        rate = (4 + parents / SIZE) / (SIZE + 4 + 2 * parents / SIZE)
        self.path = (1 - rate) * self.path + math.sqrt(rate * (2 - rate) * parents) * (
            mean - self.mean
        ) / sigma
        self.covariance = 0.8 * self.covariance + 0.2 * np.outer(self.path, self.path)  # Eq. 20-21
        self.mean, self.t = mean, self.t + 1


def test_each_generation_equals_the_equations_on_the_same_draws():
    state, paper = init(METHOD, jax.random.key(0), GOAL), Paper()
    slopes = np.random.default_rng(1).normal(size=IMAGE.size)
    for generation in range(MEMORY + 3):
        draws = np.asarray(uniforms(state.key, POPULATION, 1 + SIZE + MEMORY)[1])
        noise, before = ndtri(draws[:, 1:]), jax.device_get(state.strategy)
        candidates, state = ask(METHOD, state, GOAL)
        cells = np.searchsorted(np.cumsum(paper.probabilities()), draws[:, 0])
        np.testing.assert_array_equal(state.cells, cells)

        changes, sigma = np.zeros((POPULATION, IMAGE.size)), float(before.step_size)
        for change, cell, normal in zip(changes, cells, noise):
            # This factor times its transpose is the cell's covariance, which is checked below.
            factor = np.c_[
                np.diag(np.sqrt(before.variance[cell])), before.paths[cell].T * np.sqrt(before.shares)[None]
            ]
            indices, own = stored_pixels(cell)
            change[indices[own]] = paper.mean[indices[own]] + sigma * (factor @ normal)[own]  # Eq. 6-8
            change *= min(1, 0.8 / np.linalg.norm(change))
        changes = np.clip(IMAGE.ravel() + changes, 0, 1) - IMAGE.ravel()
        np.testing.assert_allclose(np.reshape(candidates, changes.shape), IMAGE.ravel() + changes, atol=2e-5)

        state = tell(METHOD, state, (changes @ slopes).astype(np.float32), GOAL)
        paper.update(cells, changes, changes @ slopes, sigma)
        np.testing.assert_allclose(state.bandit.mean_reward, paper.averages(), atol=1e-6)
        np.testing.assert_allclose(state.bandit.preference, paper.preference, atol=1e-6)
        np.testing.assert_allclose(whole(state.strategy.mean), paper.mean, atol=1e-5)
        np.testing.assert_allclose(whole(state.strategy.path), paper.path, atol=1e-4)
        for cell in range(CELLS):
            ours, exact = (
                covariance_block(state.strategy, cell),
                paper.covariance[np.ix_(*[cell == CELL_OF] * 2)],
            )
            compared = np.asarray if generation < MEMORY else np.diag
            np.testing.assert_allclose(compared(ours), compared(exact), atol=1e-4)
    assert paper.visits.min() > WINDOW


def search(margins_of, generations):
    method = METHOD.replace(covariance_rate=0.01, temperature=1.0)
    state, history = init(method, jax.random.key(1), GOAL), []
    for _ in range(generations):
        candidates, state = ask(method, state, GOAL)
        history.append(np.reshape(np.asarray(candidates) - IMAGE, (POPULATION, -1)))
        state = tell(method, state, margins_of(history[-1]).astype(np.float32), GOAL)
    return state, np.concatenate(history)


def test_candidates_keep_to_one_cell_and_epsilon_and_cover_the_image():
    _, changes = search(lambda changes: changes.sum(1), 20)
    assert all(len(set(CELL_OF[change != 0])) == 1 for change in changes)
    assert np.linalg.norm(changes, axis=1).max() <= 0.8
    assert changes.any(0).all()


def test_it_settles_on_planted_cells():
    planted = np.isin(CELL_OF, [1, 3])
    state, changes = search(lambda changes: 9 - changes @ planted, 300)
    assert set(np.argsort(state.bandit.preference)[-2:].tolist()) == {1, 3}
    assert changes[-500:, planted].any(1).mean() > 0.5  # 2 in 9 by chance


def test_the_step_size_holds_when_the_scores_say_nothing():
    random = np.random.default_rng(2)
    state, changes = search(lambda changes: random.random(len(changes)), 40)
    assert 0.1 < state.strategy.step_size < 2.5
    assert np.median(np.linalg.norm(changes[-100:], axis=1)) > 0.5


@pytest.mark.parametrize(
    ("shape", "side", "population"), [((28, 28, 1), 2, 22), ((64, 64, 3), 6, 31), ((224, 224, 3), 22, 37)]
)
def test_the_defaults_are_the_papers_and_the_state_grows_with_the_image_only(shape, side, population):
    goal = GOAL.replace(image=jnp.zeros(shape))
    state = jax.eval_shape(ja.ASES().init, jax.random.key(0), goal)
    assert state.changes.shape == (population, side * side * shape[2])
    assert sum(leaf.size for leaf in jax.tree.leaves(state)) < 80 * math.prod(shape)
