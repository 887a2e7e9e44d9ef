"""PatchSearch: one patch anywhere, found by random probes and refined along a surrogate's gradient.

A patch's gain is the fall of the margin that it causes. Three published techniques are combined:

- Probes draw from the DCT basis, as SimBA does (Guo et al., 2019), at places chosen by an upper confidence
  bound (Auer et al., 2002): see `probing`.
- Mutations are a (1 + λ) evolution strategy, guided by the gradient of a local Gaussian process, as in
  Guided ES (Maheswaranathan et al., 2019): see `surrogate`.
- A patch and its descendants are a lineage, whose best member is its elite. The lineages are the arms of a
  bandit, as in MetaMax (György and Kocsis, 2011), and each generation mutates one elite.

The constants were chosen on CIFAR-10's last 1,000 test images, with a ResNet-20 and a LeNet.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxattack.attacks.base import Goal
from jaxattack.attacks.score import probing
from jaxattack.attacks.score.patches import PatchPopulation, cut, stretch, unit
from jaxattack.attacks.score.sampling import RESERVED, to_index, to_normal, uniforms
from jaxattack.attacks.score.surrogate import Patches, blank, gain_gradient, similarity
from jaxsweep.pytree import traced

POPULATION = 8  # λ: small, since each generation learns from the last
LINEAGES = 24
ARCHIVE = 20 * POPULATION  # recent patches that the surrogate can draw on

DONORS = 12  # a probe may copy the content of one of this many best elites
BAND_TOURNAMENT, CORNER_TOURNAMENT = 8, 16  # entrants: more are greedier
PROBE_HALF_LIFE = 35  # queries after which the probes' share has fallen half way to `exploration`
PROBE_FADE = 0.3  # the last share of the budget, where probes die out: a late find could not be refined
TEXTURED = 0.7  # the share of probes that try a new texture
JITTER = 0.2  # noise on a texture or a moved patch, so that no candidate repeats another

MOVED, RETEXTURED = 0.22, 0.1  # the shares of mutations that move the parent, and that mostly replace it
LEAST_STEP = 0.25  # the share of `step_size` that a long lineage keeps
HALF_LIFE = 32  # mutations that halve a lineage's step above the least, and its exploration bonus
LEAST_GUIDANCE, GUIDANCE_RANGE = 0.3, 1.4  # the gradient's weight against unit noise varies: fits may be poor
TEXTURE_WEIGHT = 0.7  # in a step's noise: networks respond more to waves than to white noise
PARENT_WEIGHT = 0.6  # in a retextured patch
BORDER_NOISE = 0.7  # on the pixels that a moved patch newly covers
LEAST_SHIFT = 0.75  # pixels: rounds to a move in any direction

BONUS = 0.5  # the share by which refinement may raise a new lineage's gain
EARLY_BONUS, BONUS_RAMP = 0.4, 300  # its share at first, and queries a unit of growth: greed wins early
STALL_SCALE, MOST_STALL = 1000, 0.6  # mutations a unit of penalty, and its cap: a lineage converges
REFINEMENT, TOO_LATE = 200, 0.3  # queries that refine a patch; with this share of them left, no bonus
COPY_MUTATIONS = 16  # what a copied content counts as having had already


class PatchSearchState(NamedTuple):
    key: Array
    num_queries: Array
    statistics: probing.Statistics
    elites: Patches
    num_mutations: Array  # for each elite, those tried in its lineage
    parent: Array  # the elite that was mutated last
    archive: Patches  # a ring
    population: Patches  # the last generation
    is_probe: Array  # which of its members were probes
    bands: Array  # the frequency band of their texture, or -1


class Draws(NamedTuple):
    """A generation's random material, a row for each candidate. Probes and mutations use the same."""

    role: Array  # (n, 1), uniform, as are the next two
    operator: Array
    amount: Array
    shifts: Array  # (n, 2): short moves of a corner
    corners: Array  # (n, 2): promising places
    bands: Array
    textures: Array  # (n, d), of norm 1, as is the next
    noise: Array


class PatchSearch(PatchPopulation):
    """Our attack under AS-ES's limits: one square of side `patch`, anywhere, within `epsilon` in L2.

    Args:
        patch: the side in pixels; by default a tenth of the image's shorter side. Each value compiles again.
        epsilon: the largest L2 change, with pixels in [0, 1].
        queries: the budget of each image.
        exploration: the share of a generation that probes new places, after the first few.
        step_size: a mutation's first distance, as a share of `epsilon`.
    """

    exploration: float = traced(0.33, low=0, high=1)
    step_size: float = traced(0.5, above=0)

    def init(self, key: Array, goal: Goal) -> PatchSearchState:
        block, zero = self.block(goal), jnp.int32(0)
        places = goal.image.shape[0] - block[0] + 1, goal.image.shape[1] - block[1] + 1
        return PatchSearchState(
            key=key,
            num_queries=zero,
            statistics=probing.prior(places),
            elites=blank(LINEAGES, block),
            num_mutations=jnp.zeros(LINEAGES, jnp.float32),
            parent=zero,
            archive=blank(ARCHIVE, block),
            population=blank(POPULATION, block),
            is_probe=jnp.zeros(POPULATION, bool),
            bands=jnp.zeros(POPULATION, jnp.int32),
        )

    def ask_patches(self, state: PatchSearchState, goal: Goal) -> tuple[Array, Array, PatchSearchState]:
        key, draws = self._draw(state, goal)
        spent = state.num_queries
        first, left = spent == 0, self.queries - RESERVED - spent
        share = self.exploration + (1 - self.exploration) / (1 + (spent / PROBE_HALF_LIFE) ** 2)
        share *= jnp.minimum(left / (PROBE_FADE * self.queries), 1)
        is_probe, textured = first | (draws.role < share), first | (draws.operator < TEXTURED)

        best = jax.lax.top_k(state.elites.gains, DONORS)[1]
        donors = best[to_index(draws.amount[:, 0] ** 2, jnp.clip(spent, 1, DONORS))]
        probes = jnp.where(textured, draws.textures + JITTER * draws.noise, state.elites.contents[donors])
        parent = _upper_confidence(state.elites.gains, state.num_mutations, spent, left).argmax()
        state = state._replace(parent=parent.astype(jnp.int32))
        corners, mutants = self._mutate(state, draws, goal)

        corners = jnp.where(is_probe, draws.corners, corners)
        clean = cut(goal.image, corners, self.block(goal))
        changes = stretch(jnp.where(is_probe, probes, mutants), clean, self.epsilon)
        state = state._replace(
            key=key,
            population=state.population._replace(corners=corners, contents=unit(changes)),
            is_probe=is_probe[:, 0],
            bands=jnp.where(textured[:, 0], draws.bands, -1),
        )
        return corners, clean + changes, state

    def tell(self, state: PatchSearchState, margins: Array, goal: Goal) -> PatchSearchState:
        scored, bandwidth = state.population._replace(gains=goal.clean_margin - margins), self.side(goal) / 2
        slot = state.num_queries % ARCHIVE
        archive = (jax.lax.dynamic_update_slice_in_dim(*pair, slot, 0) for pair in zip(state.archive, scored))
        elites, num_mutations = _select(state, scored, bandwidth)
        return state._replace(
            num_queries=state.num_queries + POPULATION,
            statistics=probing.update(state.statistics, scored, state.bands, state.is_probe, bandwidth),
            elites=elites,
            num_mutations=num_mutations,
            archive=Patches(*archive),
        )

    def _draw(self, state: PatchSearchState, goal: Goal) -> tuple[Array, Draws]:
        block, split = self.block(goal), 9 + BAND_TOURNAMENT + CORNER_TOURNAMENT
        key, draws = uniforms(state.key, POPULATION, split + math.prod(block))
        role, operator, amount, turn, distance, waves, bands, places, noise = jnp.split(
            draws, [1, 2, 3, 4, 5, 9, 9 + BAND_TOURNAMENT, split], 1
        )
        bearings = jnp.cos(jnp.pi * (2 * turn - jnp.array([[0, 0.5]])))
        shifts = jnp.round((LEAST_SHIFT + distance**2 * self.side(goal) / 2) * bearings).astype(jnp.int32)
        corners = probing.select_corners(state.statistics, places)
        bands = probing.select_bands(state.statistics, bands)
        textures = unit(probing.dct_basis(bands, waves, block))
        return key, Draws(role, operator, amount, shifts, corners, bands, textures, unit(to_normal(noise)))

    def _mutate(self, state: PatchSearchState, draws: Draws, goal: Goal) -> tuple[Array, Array]:
        """Corners (n, 2) and directions (n, d) near the parent's."""
        parent, age = state.elites.take(state.parent[None]), state.num_mutations[state.parent]
        distance = self.step_size * (LEAST_STEP + (1 - LEAST_STEP) / (1 + age / HALF_LIFE))
        gradient = gain_gradient(state.archive, parent, self.side(goal) / 2)
        guided = (LEAST_GUIDANCE + GUIDANCE_RANGE * draws.amount) * gradient
        # The part off the gradient is what the next fit learns from.
        stepped = parent.contents + distance * (guided + unit(draws.noise + TEXTURE_WEIGHT * draws.textures))
        moved, retextured = draws.operator < MOVED, draws.operator > 1 - RETEXTURED
        directions = jnp.where(retextured, draws.textures + PARENT_WEIGHT * parent.contents, stepped)
        last_corner = jnp.array([state.statistics.counts.shape]) - 1
        corners = jnp.clip(parent.corners + moved * draws.shifts, 0, last_corner)
        # A moved patch takes its content along, or leaves it on its pixels and gets noise on the new ones.
        stayed = _translate(parent.contents, corners - parent.corners, self.block(goal))
        stayed = jnp.where(stayed == 0, BORDER_NOISE * draws.noise, stayed)
        carried = jnp.where(draws.amount < 0.5, parent.contents + JITTER * draws.noise, stayed)
        return corners, jnp.where(moved, carried, directions)


def _translate(content: Array, shifts: Array, block: tuple[int, int, int]) -> Array:
    """A content (1, d) as seen from corners that lie `shifts` (n, 2) away, with zeros outside it."""
    height, width, _ = block
    canvas = jnp.pad(content.reshape(block), ((height, height), (width, width), (0, 0)))
    return cut(canvas, jnp.maximum(shifts + jnp.array([[height, width]]), 0), block)


def _upper_confidence(gains: Array, num_mutations: Array, spent: ArrayLike, left: ArrayLike) -> Array:
    """Each lineage's gain with an exploration bonus, as in UCB: it falls with the mutations tried."""
    bonus = BONUS * jnp.minimum(EARLY_BONUS + spent / BONUS_RAMP, 1) / (1 + num_mutations / HALF_LIFE)
    bonus -= jnp.minimum(num_mutations / STALL_SCALE, MOST_STALL)
    return gains * (1 + jnp.sign(gains) * bonus * jnp.clip(left / REFINEMENT - TOO_LATE, 0, 1))


def _select(state: PatchSearchState, scored: Patches, bandwidth: float) -> tuple[Patches, Array]:
    """The next elites and their counts: (1 + λ) selection in the parent's lineage; a probe starts its own."""
    pool = Patches(*map(jnp.concatenate, zip(state.elites, scored)))
    family = jnp.concatenate([jnp.arange(LINEAGES) == state.parent, ~state.is_probe])
    survivor = jnp.where(family, pool.gains, -jnp.inf).argmax()
    superseded = family & (jnp.arange(len(family)) != survivor)
    pool = pool._replace(gains=jnp.where(superseded, -jnp.inf, pool.gains))

    # A probe that repeats an elite, or copies a refined content, earns less of a bonus than a new texture.
    counts = state.num_mutations.at[state.parent].add((~state.is_probe).sum())
    inherited = (similarity(scored, state.elites, bandwidth) * counts[None]).max(1)
    inherited = jnp.maximum(inherited, COPY_MUTATIONS * (state.bands < 0))
    counts = jnp.where(family, counts[state.parent], jnp.concatenate([counts, inherited]))
    worth = jnp.maximum(_upper_confidence(pool.gains, counts, jnp.inf, jnp.inf), pool.gains)
    kept = jax.lax.top_k(worth, LINEAGES)[1]
    return pool.take(kept), counts[kept]
