"""PatchSearch: one patch anywhere, found by scouting and refined along a surrogate's slope.

A patch's gain is the fall of the margin that it causes. Each generation mixes scouts, which try textures
and the best contents so far at promising places, with variations of one patch. A patch and
its descendants are a line; the best of each line is its leader, and the most promising leader is varied.
The constants were chosen on CIFAR-10's last 1,000 test images, with a ResNet-20 and a LeNet.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxattack.attacks.base import Goal
from jaxattack.attacks.score import scouting
from jaxattack.attacks.score.patches import PatchAttack, cut, paste, stretch, unit
from jaxattack.attacks.score.sampling import RESERVED, to_index, to_normal, uniforms
from jaxattack.attacks.score.surrogate import Patches, blank, resemblance, slope
from jaxsweep.pytree import traced

GENERATION = 8
LINES = 24
RECENT = 20 * GENERATION  # patches that the surrogate can draw on
ELITE = 12  # scouts copy the contents of this many best leaders
KIND_ENTRANTS, PLACE_ENTRANTS = 8, 16
OPENING = 35  # queries after which the scouts' share has fallen half way
REFINEMENT = 200  # queries that bring a patch near its best
TEXTURED = 0.7  # the share of scouts that try a new texture
MOVED, RETEXTURED = 0.22, 0.1  # the shares of variations that move the parent, and that mostly replace it


class State(NamedTuple):
    key: Array
    spent: Array
    survey: scouting.Survey
    leaders: Patches
    effort: Array  # for each leader, the variations tried in its line
    parent: Array  # the leader that was varied last
    recent: Patches  # a ring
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

    exploration: float = traced(0.33, low=0, high=1)  # the scouts' share once the opening is over
    step_size: float = traced(0.5, above=0)  # a variation's first distance, as a share of `epsilon`

    def init(self, key: Array, goal: Goal) -> State:
        block = self.block(goal)
        places = goal.image.shape[0] - block[0] + 1, goal.image.shape[1] - block[1] + 1
        survey, effort = scouting.new_survey(places), jnp.zeros(LINES, jnp.float32)
        leaders, recent, tried = (blank(count, math.prod(block)) for count in (LINES, RECENT, GENERATION))
        scouts, kinds = jnp.zeros(GENERATION, bool), jnp.zeros(GENERATION, jnp.int32)
        return State(key, jnp.int32(0), survey, leaders, effort, jnp.int32(0), recent, tried, scouts, kinds)

    def ask(self, state: State, goal: Goal) -> tuple[Array, State]:
        key, draws = self._draw(state, goal)
        first, left = state.spent == 0, self.queries - RESERVED - state.spent
        share = self.exploration + (1 - self.exploration) / (1 + (state.spent / OPENING) ** 2)
        share *= jnp.minimum(left / (0.3 * self.queries), 1)  # a late find could not be refined
        scouts, textured = first | (draws.role < share), first | (draws.move < TEXTURED)

        elite = jax.lax.top_k(state.leaders.gains, ELITE)[1]
        donors = elite[to_index(draws.amount[:, 0] ** 2, jnp.clip(state.spent, 1, ELITE))]
        probes = jnp.where(textured, draws.textures + 0.2 * draws.noise, state.leaders.contents[donors])
        parent = _promise(state.leaders.gains, state.effort, state.spent, left).argmax()
        state = state._replace(parent=parent.astype(jnp.int32))
        corners, variations = self._vary(state, draws, goal)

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
        place = state.spent % RECENT
        recent = (jax.lax.dynamic_update_slice_in_dim(*pair, place, 0) for pair in zip(state.recent, tried))
        leaders, effort = _promote(state, tried, reach)
        return state._replace(
            spent=state.spent + GENERATION,
            survey=scouting.record(
                state.survey, tried.corners, state.kinds, tried.gains, state.scouts, reach
            ),
            leaders=leaders,
            effort=effort,
            recent=Patches(*recent),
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

    def _vary(self, state: State, draws: Draws, goal: Goal) -> tuple[Array, Array]:
        """Corners (n, 2) and directions (n, d) near the parent's."""
        parent = state.leaders.take(state.parent[None])
        distance = self.step_size * (0.25 + 0.75 / (1 + state.effort[state.parent] / 32))
        uphill = (0.3 + 1.4 * draws.amount) * slope(state.recent, parent, self.side(goal) / 2)
        # The part off the slope is what the next fit learns from.
        stepped = parent.contents + distance * (uphill + unit(draws.noise + 0.7 * draws.textures))
        moved, retextured = draws.move < MOVED, draws.move > 1 - RETEXTURED
        directions = jnp.where(retextured, draws.textures + 0.6 * parent.contents, stepped)
        corners = jnp.clip(parent.corners + moved * draws.hops, 0, jnp.array([state.survey.probes.shape]) - 1)
        # A moved patch takes its content along, or leaves it on its pixels and gets noise on the new ones.
        stayed = _reframe(parent.contents, corners - parent.corners, self.block(goal))
        stayed = jnp.where(stayed == 0, 0.7 * draws.noise, stayed)
        carried = jnp.where(draws.amount < 0.5, parent.contents + 0.2 * draws.noise, stayed)
        return corners, jnp.where(moved, carried, directions)


def _reframe(content: Array, hops: Array, block: tuple[int, int, int]) -> Array:
    """A content (1, d) as seen from corners that lie `hops` (n, 2) away, with zeros outside it."""
    height, width, _ = block
    canvas = jnp.pad(content.reshape(block), ((height, height), (width, width), (0, 0)))
    return cut(canvas, jnp.maximum(hops + jnp.array([[height, width]]), 0), block)


def _promise(gains: Array, effort: Array, spent: ArrayLike, left: ArrayLike) -> Array:
    """The gain that each line may reach. Hope in fresh lines grows during the search, and ends with it."""
    growth = 0.5 * jnp.minimum(0.4 + spent / 300, 1) / (1 + effort / 32) - jnp.minimum(effort / 1000, 0.6)
    return gains * (1 + jnp.sign(gains) * growth * jnp.clip(left / REFINEMENT - 0.3, 0, 1))


def _promote(state: State, tried: Patches, reach: float) -> tuple[Patches, Array]:
    """The leaders and their efforts, once the best variation has met its parent and the scouts joined."""
    pool = Patches(*map(jnp.concatenate, zip(state.leaders, tried)))
    family = jnp.concatenate([jnp.arange(LINES) == state.parent, ~state.scouts])
    heir = jnp.where(family, pool.gains, -jnp.inf).argmax()
    superseded = family & (jnp.arange(len(family)) != heir)
    pool = pool._replace(gains=jnp.where(superseded, -jnp.inf, pool.gains))

    # A scout that repeats a leader, or copies a refined content, has less to hope for than a new texture.
    effort = state.effort.at[state.parent].add((~state.scouts).sum())
    inherited = (resemblance(tried, state.leaders, reach) * effort[None]).max(1)
    inherited = jnp.maximum(inherited, 16 * (state.kinds < 0))
    effort = jnp.where(family, effort[state.parent], jnp.concatenate([effort, inherited]))
    kept = jax.lax.top_k(jnp.maximum(_promise(pool.gains, effort, jnp.inf, jnp.inf), pool.gains), LINES)[1]
    return pool.take(kept), effort[kept]
