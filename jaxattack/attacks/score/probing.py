"""What PatchSearch learns from its probes: where the model is sensitive, and to which frequencies.

Sensitivity is a Nadaraya–Watson regression of the probes' effects on their places, with a Gaussian kernel.
A texture is a basis function of the DCT over rows, columns and channels. Textures are rated by band: a low,
middle or high frequency in each of the three. Places and bands are drawn by tournament selection.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxattack.attacks.score.sampling import to_index, to_sign
from jaxattack.attacks.score.surrogate import Patches

BANDS_AN_AXIS = 3
BANDS = np.indices((BANDS_AN_AXIS,) * 3).reshape(3, -1).T
PRIOR_WEIGHT = 0.2  # in probes, of the prior that sensitivity peaks mid-image, where objects tend to lie
PRIOR_WIDTH = 0.4  # its deviation, as a share of the side
COLOUR_PRIOR, FLAT_PRIOR = 0.4, 0.7  # first ratings beside grey waves, which work most often
BONUS = 0.6  # UCB's exploration bonus for an unprobed place, as a share of the greatest sensitivity
BONUS_DECAY = 3  # one probe on the spot halves it
MOST_REWARD = 2  # times the expected gain, so that one lucky probe doesn't decide a band
REWARD_WEIGHT = 0.8  # below 1, so that untried bands stay attractive
MOST_EXPONENT = 60  # denormal numbers are slow


class Statistics(NamedTuple):
    """Sums over the probes so far. The maps have an entry for each place of a patch's corner."""

    effects: Array  # (rows, columns): the size of the margin's changes, weighted by the kernel
    counts: Array  # (rows, columns): those weights
    band_rewards: Array  # (bands,): gains, relative to what was expected at their place
    band_counts: Array  # (bands,)

    @property
    def sensitivity(self) -> Array:
        centre = _centre_prior(self.effects.shape)
        guess = self.effects.sum() / jnp.maximum(self.counts.sum(), 1e-6) * centre / centre.mean()
        return (self.effects + PRIOR_WEIGHT * guess) / (self.counts + PRIOR_WEIGHT)


def prior(places: tuple[int, int]) -> Statistics:
    """The statistics before any probe, for corners in a grid of shape `places`."""
    rewards = np.where(BANDS[:, 2] == 0, 1, COLOUR_PRIOR) * np.where(BANDS[:, :2].any(1), 1, FLAT_PRIOR)
    zeros = jnp.zeros(places, jnp.float32)
    return Statistics(zeros, zeros, jnp.asarray(rewards, jnp.float32), jnp.ones(len(BANDS), jnp.float32))


def select_corners(statistics: Statistics, draws: Array) -> Array:
    """Corners (n, 2): for each row of `draws`, of that many random places, the highest confidence bound."""
    sensitivity = statistics.sensitivity
    bound = sensitivity / jnp.maximum(sensitivity.max(), 1e-12)
    bound += BONUS * _centre_prior(bound.shape) / jnp.sqrt(1 + BONUS_DECAY * statistics.counts)
    return jnp.stack(jnp.divmod(_tournament(bound.ravel(), draws), bound.shape[1]), 1)


def select_bands(statistics: Statistics, draws: Array) -> Array:
    """Bands (n,): for each row of `draws`, the best rated of that many random ones."""
    return _tournament(statistics.band_rewards / statistics.band_counts, draws)


def dct_basis(bands: Array, draws: Array, block: tuple[int, ...]) -> Array:
    """A texture (n, d) in each band, from four draws each: its frequencies and its sign."""
    sizes = jnp.array(block)[None]
    frequencies = to_index((jnp.asarray(BANDS)[bands] + draws[:, :3]) / BANDS_AN_AXIS, sizes) * jnp.pi / sizes
    down, across, colour = (
        jnp.cos(frequencies[:, axis, None] * (jnp.arange(size)[None] + 0.5))
        for axis, size in enumerate(block)
    )
    down *= to_sign(draws[:, 3:])
    line = (across[:, :, None] * colour[:, None, :]).reshape(len(bands), 1, -1)
    return (down[:, :, None] * line).reshape(len(bands), -1)


def update(old: Statistics, scored: Patches, bands: Array, is_probe: Array, bandwidth: float) -> Statistics:
    """Add the patches that `is_probe` marks. A band of -1 is no pure texture, and rates none."""
    sensitivity, (corners, _, gains) = old.sensitivity, scored
    # Where little happens, a gain says little about its texture; before any probe, it says nothing.
    expected = sensitivity[corners[:, 0], corners[:, 1]] / jnp.maximum(sensitivity.max(), 1e-12)
    rewards = jnp.clip(gains / jnp.maximum(expected * sensitivity.max(), 1e-12), 0, MOST_REWARD)
    counts = (jnp.arange(len(BANDS))[:, None] == bands[None]) * (is_probe * expected)[None]
    return Statistics(
        old.effects + _kernel_sum(corners, is_probe * jnp.abs(gains), bandwidth, old.effects.shape),
        old.counts + _kernel_sum(corners, is_probe, bandwidth, old.effects.shape),
        old.band_rewards + REWARD_WEIGHT * (counts * rewards[None]).sum(1),
        old.band_counts + counts.sum(1),
    )


def _kernel_sum(corners: Array, heights: Array, bandwidth: float, places: tuple[int, ...]) -> Array:
    """A map of the sum of Gaussian kernels at `corners` (n, 2), with deviation `bandwidth`."""
    offsets = (jnp.arange(size)[None] - corners[:, axis, None] for axis, size in enumerate(places))
    down, across = (jnp.exp(-0.5 * jnp.square(each / bandwidth).clip(max=MOST_EXPONENT)) for each in offsets)
    return (heights[:, None] * down).T @ across


def _centre_prior(places: tuple[int, ...]) -> np.ndarray:
    down, across = (
        np.exp(-0.5 * ((np.arange(size) - (size - 1) / 2) / (PRIOR_WIDTH * size)) ** 2) for size in places
    )
    return np.outer(down, across).astype(np.float32)


def _tournament(worth: Array, draws: Array) -> Array:
    # Unlike a draw in proportion to the worths, this seldom hangs on how the scores were rounded.
    entrants = to_index(draws, len(worth))
    return jnp.take_along_axis(entrants, worth[entrants].argmax(1, keepdims=True), 1)[:, 0]
