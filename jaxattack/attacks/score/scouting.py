"""What PatchSearch learns from patches thrown anywhere: where the model is sensitive, and to which textures.

A texture is a cosine wave down the patch, times one across it, times one over the channels. Textures are
rated by kind: a low, middle or high frequency in each of the three.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxattack.attacks.score.sampling import to_index, to_sign

BANDS = 3
KINDS = np.indices((BANDS,) * 3).reshape(3, -1).T
PRIOR_WEIGHT = 0.2  # of the guess that sensitivity peaks in the middle of the image, in probes
CURIOSITY = 0.6  # the worth of a position that nothing is known of, as a share of the greatest sensitivity


class Survey(NamedTuple):
    """Sums over the probes so far. The maps have an entry for each place of a patch's corner."""

    effect: Array  # (rows, columns): the size of the margin's changes, weighted by nearness
    probes: Array  # (rows, columns): those weights
    merit: Array  # (kinds,): gains, relative to what was expected at their place
    trials: Array  # (kinds,)

    @property
    def sensitivity(self) -> Array:
        centre = _centre(self.effect.shape)
        guess = self.effect.sum() / jnp.maximum(self.probes.sum(), 1e-6) * centre / centre.mean()
        return (self.effect + PRIOR_WEIGHT * guess) / (self.probes + PRIOR_WEIGHT)


def new_survey(places: tuple[int, int]) -> Survey:
    """Grey waves start ahead of coloured ones, and waves ahead of a flat patch."""
    merit = np.where(KINDS[:, 2] == 0, 1, 0.4) * np.where(KINDS[:, :2].any(1), 1, 0.7)
    blank = jnp.zeros(places, jnp.float32)
    return Survey(blank, blank, jnp.asarray(merit, jnp.float32), jnp.ones(len(KINDS), jnp.float32))


def pick_corners(survey: Survey, draws: Array) -> Array:
    """Corners (n, 2): for each row of `draws`, the most promising of that many random places."""
    sensitivity = survey.sensitivity
    promise = sensitivity / jnp.maximum(sensitivity.max(), 1e-12)
    promise += CURIOSITY * _centre(promise.shape) / jnp.sqrt(1 + 3 * survey.probes)
    return jnp.stack(jnp.divmod(_tournament(promise.ravel(), draws), promise.shape[1]), 1)


def pick_kinds(survey: Survey, draws: Array) -> Array:
    """Kinds (n,): for each row of `draws`, the best rated of that many random ones."""
    return _tournament(survey.merit / survey.trials, draws)


def textures(kinds: Array, draws: Array, block: tuple[int, ...]) -> Array:
    """A texture (n, d) of each kind, from four draws each: its frequencies and its sign."""
    sizes = jnp.array(block)[None]
    frequencies = to_index((jnp.asarray(KINDS)[kinds] + draws[:, :3]) / BANDS, sizes) * jnp.pi / sizes
    down, across, colour = (
        jnp.cos(frequencies[:, axis, None] * (jnp.arange(size)[None] + 0.5))
        for axis, size in enumerate(block)
    )
    down *= to_sign(draws[:, 3:])
    line = (across[:, :, None] * colour[:, None, :]).reshape(len(kinds), 1, -1)
    return (down[:, :, None] * line).reshape(len(kinds), -1)


def record(survey: Survey, corners: Array, kinds: Array, gains: Array, probed: Array, reach: float) -> Survey:
    """Add the patches that `probed` marks. A kind of -1 is no pure texture, and rates none."""
    sensitivity = survey.sensitivity
    # Where little happens, a gain says little about its texture; before any probe, it says nothing.
    expected = sensitivity[corners[:, 0], corners[:, 1]] / jnp.maximum(sensitivity.max(), 1e-12)
    ratios = jnp.clip(gains / jnp.maximum(expected * sensitivity.max(), 1e-12), 0, 2)
    trials = (jnp.arange(len(KINDS))[:, None] == kinds[None]) * (probed * expected)[None]
    places = survey.effect.shape
    return Survey(
        survey.effect + blots(corners, probed * jnp.abs(gains), reach, places),
        survey.probes + blots(corners, probed, reach, places),
        survey.merit + 0.8 * (trials * ratios[None]).sum(1),
        survey.trials + trials.sum(1),
    )


def blots(corners: Array, heights: Array, reach: float, places: tuple[int, ...]) -> Array:
    """A map of the sum of Gaussian bumps at `corners` (n, 2), with deviation `reach`."""
    down, across = (
        jnp.exp(-0.5 * jnp.minimum(jnp.square((jnp.arange(size)[None] - corners[:, axis, None]) / reach), 60))
        for axis, size in enumerate(places)
    )
    return (heights[:, None] * down).T @ across


def _centre(places: tuple[int, ...]) -> np.ndarray:
    down, across = (
        np.exp(-0.5 * ((np.arange(size) - (size - 1) / 2) / (0.4 * size)) ** 2) for size in places
    )
    return np.outer(down, across).astype(np.float32)


def _tournament(worth: Array, draws: Array) -> Array:
    # Unlike a draw in proportion to the worths, this seldom hangs on how the scores were rounded.
    entrants = to_index(draws, len(worth))
    return jnp.take_along_axis(entrants, worth[entrants].argmax(1, keepdims=True), 1)[:, 0]
