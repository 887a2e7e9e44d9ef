"""Our attack at a given ε: restarts of PGD on smoothed gradients, spent where the margin is least.

Each restart aims at one rival class, as in MultiTargeted (Gowal et al. 2019). Short ones screen the classes;
ever longer ones then go to the classes that came nearest, as in successive halving, with an exploration bonus
as in UCB. An image stops when its margin is too large for the gradients that it has had. Only ratios of
logits are used, so their scale changes nothing.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.typing import ArrayLike

from jaxattack.attacks.base import Found, Goal, Limits
from jaxattack.attacks.gradient import descent
from jaxattack.attacks.gradient.descent import LpAttack
from jaxattack.core.box import TINY, into_box, unblocked
from jaxattack.core.model import Model
from jaxattack.core.norms import L1, L2, LINF, ORDERS
from jaxattack.core.smoothing import smoothed
from jaxsweep.pytree import static, traced

_SCREENING = 6  # steps for each class: enough to rank them
_FIRST_LENGTH, _GROWTH = 16, 1.25  # of the later restarts
_SHRINKING = 24  # steps after a first success, on a ball that shrinks at each further one
_LEAST_SHRINK, _MOST_SHRINK = 0.01, 0.3  # shares of the radius; between them, what the margin can spare
_SHRINKING_STRIDE = 0.5  # in radii: stay near the example
_BONUS = 0.05  # each restart makes a class look this much of the clean margin farther
_MOMENTUM = 0.5
_WIDTH_CYCLE = (1.0, 2.5, 0.4)  # later restarts vary the smoothing, since the best width depends on the model
# With a share m of its margin left, an image gets _BUDGET / m^_BUDGET_POWER gradients. On adversarially
# trained networks, every image that 300 gradients broke fell within this.
_BUDGET, _BUDGET_POWER = 14.0, 1.2


class _Tuning(NamedTuple):
    start: float  # the random start's length, in radii
    stride: float  # the first step's, annealed to 0 along a cosine
    screening: int  # times _SCREENING: L1's sparse changes take longer to form


_TUNINGS = {LINF: _Tuning(1.0, 1.5, 1), L2: _Tuning(0.3, 2.0, 1), L1: _Tuning(0.1, 1.0, 2)}


class _RestartState(NamedTuple):
    change: Array  # flat, like the next three
    momentum: Array
    bits: Array  # random; each restart hashes its start from them, which is cheaper than a draw at every step
    best: Array  # the closest example's change or, until there is one, that with the least margin
    fallen: Array  # whether it is an example
    radius: Array  # of the ball, which shrinks after a success
    widths: Array  # of the smoothing, for each unit of radius
    leads: Array  # (classes,): the label's least lead over each, as a share of the clean margin
    tries: Array  # (classes,): restarts aimed at each
    rival: Array
    position: Array  # in this restart, which has `length` steps
    length: Array
    steps: Array
    done: Array
    had_gradient: Array


class RestartPGD(LpAttack):
    """An example within `epsilon`, for any wrong class, and then a closer one. `bracket` runs it.

    Args:
        epsilon: the radius of the ball, with pixels in [0, 1].
        norm: 1, 2 or `math.inf`. A new one compiles again.
        steps: no restart begins after this many gradients.
        effort: a factor on the gradients that an image gets for the margin that it has left.
        rivals: the most classes to screen.
        confidence: an example is misclassified by this many logits. If none is, the best try is kept.
    """

    epsilon: float = traced(1.0, low=0)
    norm: float = static(2, choices=ORDERS)
    steps: int = traced(500, low=1)
    effort: float = traced(1.0, above=0)
    rivals: int = traced(9, low=1)
    confidence: float = traced(0.0, low=0)

    def limits(self, goal: Goal) -> Limits:
        return Limits(self.norm, self.epsilon)

    def init(self, key: Array, model: Model, goal: Goal) -> _RestartState:
        bits = jax.random.bits(key, (goal.image.size,), jnp.uint32)
        classes = jax.eval_shape(model.logits, goal.image[None]).shape[-1]
        zero, zeros, false = jnp.int32(0), jnp.zeros(goal.image.size, jnp.float32), jnp.bool(False)
        return _RestartState(
            change=zeros,
            momentum=zeros,
            bits=bits,
            best=zeros,
            fallen=false,
            radius=jnp.float32(self.epsilon),
            widths=descent.smoothing_widths(key, model, goal, self.lp, self.epsilon),
            leads=jnp.full(classes, jnp.inf, jnp.float32),
            tries=jnp.zeros(classes, jnp.int32),
            rival=zero,
            position=zero,
            length=jnp.int32(_SCREENING * _TUNINGS[self.lp].screening),
            steps=zero,
            done=false,
            had_gradient=false,
        )

    def step(self, state: _RestartState, model: Model, goal: Goal) -> _RestartState:
        pixels, classes, tuning = goal.image.ravel(), jnp.arange(len(state.leads)), _TUNINGS[self.lp]
        restarts, screened, opening = (
            state.tries.sum(),
            jnp.minimum(self.rivals, len(classes) - 1),
            state.position == 0,
        )
        annealing = (1 + jnp.cos(jnp.pi * state.position / state.length)) / 2
        widening = jnp.where(restarts > screened, jnp.array(_WIDTH_CYCLE)[restarts % len(_WIDTH_CYCLE)], 1)
        widths = state.widths * jnp.float32(widening * annealing * state.radius)
        point = descent.quantize_in_ball(goal, state.change, self.lp, state.radius).ravel()
        logits, pull_back = jax.vjp(
            lambda point: smoothed(descent.flat_logits(model, goal), point, widths), point
        )

        own, margin = classes == goal.label, goal.margin(logits)
        rivals = jnp.where(own, -jnp.inf, logits)
        leads = (margin + (rivals.max() - rivals) / goal.unit) / jnp.maximum(goal.clean_margin, TINY)
        least = jnp.fmin(state.leads, leads)
        ranks = jnp.where(
            restarts < screened, jnp.where(state.tries > 0, jnp.inf, least), least + _BONUS * state.tries
        )
        rival = jnp.where(opening, ranks.argmin(), state.rival)
        gradient = descent.zero_nonfinite(
            pull_back(jnp.float32((jnp.int32(classes == rival) - own) / goal.unit))[0]
        )
        slope = self.lp.dual.length(unblocked(pixels, state.change, gradient))
        momentum = jnp.where(opening, 0, _MOMENTUM * state.momentum) + gradient / jnp.maximum(slope, TINY)

        adversarial = descent.is_adversarial(
            goal, logits, self.confidence + descent.COARSENESS * jnp.abs(logits).max()
        )
        fallen, distance = state.fallen | adversarial, self.lp.length(point - pixels)
        spare = jnp.clip(-margin / jnp.maximum(slope * distance, TINY), _LEAST_SHRINK, _MOST_SHRINK)
        radius = jnp.where(adversarial, distance * (1 - spare), state.radius)
        stride = jnp.where(fallen, _SHRINKING_STRIDE, tuning.stride) * annealing * radius
        unit_step = self.lp.steepest(unblocked(pixels, state.change, momentum))
        change = self.lp.project(pixels, state.change + stride * unit_step, radius)

        first, steps, restarts = adversarial & ~state.fallen, state.steps + 1, restarts + opening
        position, length = jnp.where(first, 1, state.position + 1), jnp.where(first, _SHRINKING, state.length)
        ended = position >= length
        following = jnp.where(
            restarts < screened, _SCREENING, _FIRST_LENGTH * _GROWTH ** (restarts - screened)
        )
        budget = jnp.minimum(
            self.effort * tuning.screening * _BUDGET / jnp.clip(least.min(), TINY, 1) ** _BUDGET_POWER,
            self.steps,
        )
        moved = state._replace(
            change=jnp.where(ended, self._start(pixels, state.bits, restarts), change),
            momentum=momentum,
            best=jnp.where(
                adversarial | (~fallen & (leads.min() < state.leads.min())), point - pixels, state.best
            ),
            fallen=fallen,
            radius=radius,
            leads=least,
            tries=state.tries + (opening & (classes == rival)),
            rival=jnp.where(first, leads.argmin(), rival),
            position=jnp.where(ended, 0, position),
            length=jnp.where(ended, following * tuning.screening, length),
            steps=steps,
            done=ended & (fallen | (steps >= budget)),
            had_gradient=state.had_gradient | (slope > 0),
        )
        return optax.tree.cast_like(moved, state)

    def finished(self, state: _RestartState) -> Array:
        return state.done

    def found(self, state: _RestartState, goal: Goal) -> Found:
        return Found(descent.perturb(goal, state.best), state.steps, state.had_gradient)

    def _start(self, pixels: Array, bits: Array, restart: ArrayLike) -> Array:
        """A random change with entries of one size: the top bit of a multiplicative hash gives each sign."""
        odd = jnp.uint32(0x9E3779B1) * (2 * jnp.uint32(restart) ** 2 + 1)
        size = _TUNINGS[self.lp].start * self.epsilon / self.lp.diagonal(pixels.size)
        return into_box(pixels, jnp.where((bits * odd) >> 31, size, -size))
