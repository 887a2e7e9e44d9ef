"""PatchSearch: one patch anywhere, found by scouting and refined along a surrogate's slope.

A patch's gain is the fall of the margin that it causes. Each generation mixes scouts, which try textures
and the best contents so far at promising places, with variations of the archive's most promising patch.
The constants were chosen on CIFAR-10's last 1,000 test images, with a ResNet-20 and a LeNet.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxattack.attacks import scouting
from jaxattack.attacks.base import Goal
from jaxattack.attacks.patches import PatchAttack, cut, paste, stretch, unit
from jaxattack.attacks.sampling import RESERVED, to_index, to_normal, uniforms
from jaxattack.attacks.surrogate import Patches, blank, slope
from jaxsweep.pytree import traced

GENERATION = 8
ARCHIVE = 96
ELITE = 12  # scouts copy the contents of this many best patches
KIND_ENTRANTS, PLACE_ENTRANTS = 8, 16
OPENING = 35  # queries after which the scouts' share has fallen half way
REFINEMENT = 150  # queries that bring a patch near its best
TEXTURED = 0.5  # the share of scouts that try a new texture
MOVED, RETEXTURED = 0.18, 0.15  # the shares of variations that move the parent, and that mostly replace it


class State(NamedTuple):
    key: Array
    spent: Array
    survey: scouting.Survey
    effort: Array  # for each place of a corner, the variations tried near it
    archive: Patches
    tried: Patches  # the last generation
    scouts: Array  # which of them were scouts
    kinds: Array  # their kind of texture, or -1


class Draws(NamedTuple):
    """A generation's random material, a row for each candidate. Scouts and variations use the same."""

    role: Array  # (n, 1), uniform, as are the next two
    move: Array
    amount: Array
    hops: Array  # (n, 2): short moves of a corner
    corners: Array  # (n, 2): promising places
    kinds: Array
    textures: Array  # (n, d), of norm 1, as is the next
    noise: Array


class PatchSearch(PatchAttack):
    """Our attack under AS-ES's limits: one square of side `patch`, anywhere, within `epsilon` in L2.

    Each new `patch` compiles again; the other parameters can be swept under `vmap`.
    """

    exploration: float = traced(0.22, low=0, high=1)  # the scouts' share once the opening is over
    step_size: float = traced(0.4, above=0)  # a variation's first distance, as a share of `epsilon`

    def init(self, key: Array, goal: Goal) -> State:
        block = self.block(goal)
        places = goal.image.shape[0] - block[0] + 1, goal.image.shape[1] - block[1] + 1
        survey, effort = scouting.new_survey(places), jnp.zeros(places, jnp.float32)
        archive, tried = blank(ARCHIVE, math.prod(block)), blank(GENERATION, math.prod(block))
        scouts, kinds = jnp.zeros(GENERATION, bool), jnp.zeros(GENERATION, jnp.int32)
        return State(key, jnp.int32(0), survey, effort, archive, tried, scouts, kinds)

    def ask(self, state: State, goal: Goal) -> tuple[Array, State]:
        key, draws = self._draw(state, goal)
        first, left = state.spent == 0, self.queries - RESERVED - state.spent
        share = self.exploration + (1 - self.exploration) / (1 + (state.spent / OPENING) ** 2)
        share *= jnp.minimum(left / (0.3 * self.queries), 1)  # a late find could not be refined
        scouts, textured = first | (draws.role < share), first | (draws.move < TEXTURED)

        elite = jax.lax.top_k(state.archive.gains, ELITE)[1]
        donors = elite[to_index(draws.amount[:, 0] ** 2, jnp.clip(state.spent, 1, ELITE))]
        probes = jnp.where(textured, draws.textures + 0.2 * draws.noise, state.archive.contents[donors])
        corners, variations = self._vary(state, draws, left, goal)

        corners = jnp.where(scouts, draws.corners, corners)
        clean = cut(goal.image, corners, self.block(goal))
        changes = stretch(jnp.where(scouts, probes, variations), clean, self.epsilon)
        return paste(goal.image, corners, self.block(goal), clean + changes), state._replace(
            key=key,
            tried=state.tried._replace(corners=corners, contents=unit(changes)),
            scouts=scouts[:, 0],
            kinds=jnp.where(textured[:, 0], draws.kinds, -1),
        )

    def tell(self, state: State, margins: Array, goal: Goal) -> State:
        tried, reach = state.tried._replace(gains=goal.clean_margin - margins), self.side(goal) / 2
        effort = state.effort + scouting.blots(tried.corners, ~state.scouts, reach, state.effort.shape)
        weakest = jax.lax.top_k(-_promise(state.archive, effort, REFINEMENT), GENERATION)[1]
        return state._replace(
            spent=state.spent + GENERATION,
            survey=scouting.record(
                state.survey, tried.corners, state.kinds, tried.gains, state.scouts, reach
            ),
            effort=effort,
            archive=Patches(*(old.at[weakest].set(new) for old, new in zip(state.archive, tried))),
        )

    def _draw(self, state: State, goal: Goal) -> tuple[Array, Draws]:
        block, split = self.block(goal), 9 + KIND_ENTRANTS + PLACE_ENTRANTS
        key, draws = uniforms(state.key, GENERATION, split + math.prod(block))
        role, move, amount, turn, distance, waves, kinds, places, noise = jnp.split(
            draws, [1, 2, 3, 4, 5, 9, 9 + KIND_ENTRANTS, split], 1
        )
        bearings = jnp.cos(jnp.pi * (2 * turn - jnp.array([[0, 0.5]])))
        hops = jnp.round((0.75 + distance**2 * self.side(goal) / 2) * bearings).astype(jnp.int32)
        corners, kinds = scouting.pick_corners(state.survey, places), scouting.pick_kinds(state.survey, kinds)
        textures = unit(scouting.textures(kinds, waves, block))
        return key, Draws(role, move, amount, hops, corners, kinds, textures, unit(to_normal(noise)))

    def _vary(self, state: State, draws: Draws, left: Array, goal: Goal) -> tuple[Array, Array]:
        """Corners (n, 2) and directions (n, d) near those of the most promising patch."""
        parent = state.archive.take(_promise(state.archive, state.effort, left).argmax(keepdims=True))
        effort = state.effort[parent.corners[0, 0], parent.corners[0, 1]]
        distance = self.step_size * (0.25 + 0.75 / (1 + effort / 64))
        uphill = (0.3 + 1.4 * draws.amount) * slope(state.archive, parent, self.side(goal) / 2)
        # The part off the slope is what the next fit learns from.
        stepped = parent.contents + distance * (uphill + unit(draws.noise + 0.7 * draws.textures))
        moved, retextured = draws.move < MOVED, draws.move > 1 - RETEXTURED
        directions = jnp.where(retextured, draws.textures + 0.6 * parent.contents, stepped)
        corners = jnp.clip(parent.corners + moved * draws.hops, 0, jnp.array([state.effort.shape]) - 1)
        return corners, jnp.where(moved, parent.contents + 0.2 * draws.noise, directions)


def _promise(patches: Patches, effort: Array, left: ArrayLike) -> Array:
    """The gain that each patch may reach in `left` queries: 40% more if its place is untried."""
    tries = effort[patches.corners[:, 0], patches.corners[:, 1]]
    growth = 0.4 / (1 + tries / 32) - jnp.minimum(tries / 1500, 0.5)
    return patches.gains * (1 + jnp.sign(patches.gains) * growth * jnp.minimum(left / REFINEMENT, 1))
