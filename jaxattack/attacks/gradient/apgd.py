"""Auto-PGD: Algorithm 1 of Croce and Hein (2020) in L2 and L∞, and of "Mind the box" (2021) in L1."""

import functools
from typing import NamedTuple

import jax.numpy as jnp
import optax
from jax import Array, lax

from jaxattack.attacks.base import Found, Goal, Limits
from jaxattack.attacks.gradient import descent
from jaxattack.attacks.gradient.descent import LpAttack
from jaxattack.attacks.gradient.losses import Loss, loss_value
from jaxattack.core.box import into_box, unblocked
from jaxattack.core.model import Model
from jaxattack.core.norms import L1, ORDERS
from jaxsweep.pytree import static, traced

# All of these are the papers' values.
_ALPHA = 0.75  # the new step's weight against the last one
_RHO = 0.75  # the share of steps between two checkpoints that must have gained
_FIRST_PERIOD, _SHORTENING, _LEAST_PERIOD = 0.22, 0.03, 0.06  # between checkpoints, as shares of the steps
_L1_PERIOD, _L1_FIRST_SPARSITY, _L1_DECAY, _L1_STEADY, _L1_LEAST_STRIDE = 0.04, 0.2, 1.5, 0.95, 0.1
_BISECTIONS = 16  # place the threshold of the largest gradient entries, in place of a sort


class _Iterate(NamedTuple):
    change: Array  # flat
    direction: Array  # in which the loss falls there
    loss: Array


class _APGDState(NamedTuple):
    change: Array  # flat, like the next
    previous: Array
    image: Array  # what the model sees next; at the end, the result
    best: _Iterate
    loss: Array  # at the last step
    checked_loss: Array  # the best at the last checkpoint
    gains: Array  # steps that lowered the loss since then
    position: Array  # steps since then, out of `period`
    period: Array
    halved: Array  # whether that checkpoint halved the stride
    stride: Array  # η, as a share of ε
    sparsity: Array  # in L1, the share of the entries that a step changes
    steps: Array
    done: Array
    had_gradient: Array


class APGD(LpAttack):
    """PGD with momentum and a step size that adapts itself, from a random point of the ball.

    At each checkpoint where the loss has stalled, the step is halved, from the best point so far.
    In L1 the steps are sparse, and follow the sparsity of that point.

    Args:
        epsilon: the radius of the ball, with pixels in [0, 1].
        norm: 1, 2 or `math.inf`. A new one compiles again.
        steps: the most gradients an image.
        loss: "ce", "margin", "dlr", or a function of (logits, label). A new one compiles again.

    Example:
        >>> import jax, jaxattack as ja
        >>> model, (images, labels) = ja.load_model("mnist-mlp"), ja.load_data("digits", limit=4)
        >>> ja.attack(jax.random.key(0), model, images, labels, ja.APGD(3.0, loss="dlr")).success_rate
        1.0
    """

    epsilon: float = traced(1.0, low=0)
    norm: float = static(2, choices=ORDERS)
    steps: int = traced(100, low=1)
    loss: Loss = static("ce")

    def limits(self, goal: Goal) -> Limits:
        return Limits(self.norm, self.epsilon)

    def init(self, key: Array, model: Model, goal: Goal) -> _APGDState:
        noise = self.lp.sample(key, goal.image.size)
        change = into_box(goal.image.ravel(), jnp.float32(self.epsilon / self.lp.length(noise)) * noise)
        infinity, zero, false = jnp.float32(jnp.inf), jnp.int32(0), jnp.bool(False)
        return _APGDState(
            change=change,
            previous=change,
            image=descent.quantize_in_ball(goal, change, self.lp, self.epsilon),
            best=_Iterate(change, jnp.zeros_like(change), infinity),
            loss=infinity,
            checked_loss=infinity,
            gains=zero,
            position=zero,
            period=self._share(_L1_PERIOD if self.lp is L1 else _FIRST_PERIOD),
            halved=~false,
            stride=jnp.float32(1 if self.lp is L1 else 2),
            sparsity=jnp.float32(_L1_FIRST_SPARSITY),
            steps=zero,
            done=false,
            had_gradient=false,
        )

    def step(self, state: _APGDState, model: Model, goal: Goal) -> _APGDState:
        objective, pixels = functools.partial(loss_value, self.loss, goal), goal.image.ravel()
        logits, direction = descent.logits_and_grad(model, state.image, objective)
        here = _Iterate(state.change, direction, objective(logits))
        moved = state._replace(
            best=optax.tree.where(here.loss < state.best.loss, here, state.best),
            loss=here.loss,
            gains=state.gains + (here.loss < state.loss),
            position=state.position + 1,
            steps=state.steps + 1,
            had_gradient=state.had_gradient | jnp.any(direction != 0),
        )
        at_checkpoint = moved.position >= moved.period
        checked, back = self._l1_checkpoint(moved) if self.lp is L1 else self._checkpoint(moved)
        zero = jnp.zeros_like(moved.position)
        moved = optax.tree.where(at_checkpoint, checked._replace(gains=zero, position=zero), moved)
        start, direction, _ = optax.tree.where(at_checkpoint & back, moved.best, here)

        if self.lp is L1:
            unit_step = _sparse_step(unblocked(pixels, start, direction), moved.sparsity)
        else:
            unit_step = self.lp.steepest(direction)
        change = self.lp.project(pixels, start + moved.stride * self.epsilon * unit_step, self.epsilon)
        if self.lp is not L1:  # Eq. 2
            alpha = jnp.where(state.steps > 0, _ALPHA, 1)
            change = start + alpha * (change - start) + (1 - alpha) * (start - state.previous)
            change = self.lp.project(pixels, change, self.epsilon)
        adversarial, last = descent.is_adversarial(goal, logits), moved.steps >= self.steps
        image = descent.quantize_in_ball(
            goal, jnp.where(last, moved.best.change, change), self.lp, self.epsilon
        )
        moved = moved._replace(
            change=change,
            previous=start,
            image=jnp.where(adversarial, state.image, image),
            done=adversarial | last,
        )
        return optax.tree.cast_like(moved, state)

    def finished(self, state: _APGDState) -> Array:
        return state.done

    def found(self, state: _APGDState, goal: Goal) -> Found:
        return Found(state.image, state.steps, state.had_gradient)

    def _share(self, share: float) -> Array:
        return jnp.maximum(jnp.int32(jnp.round(share * self.steps)), 1)

    def _checkpoint(self, state: _APGDState) -> tuple[_APGDState, Array]:
        """The state after a checkpoint, and whether to return to the best point: conditions 1 and 2."""
        stalled = (state.gains <= _RHO * state.period) | (
            ~state.halved & (state.best.loss >= state.checked_loss)
        )
        period = jnp.maximum(state.period - self._share(_SHORTENING), self._share(_LEAST_PERIOD))
        stride = jnp.where(stalled, state.stride / 2, state.stride)
        return state._replace(
            checked_loss=state.best.loss, period=period, halved=stalled, stride=stride
        ), stalled

    def _l1_checkpoint(self, state: _APGDState) -> tuple[_APGDState, Array]:
        """While the best point is getting sparser, steps stay long and start from it."""
        sparsity = jnp.mean(state.best.change != 0) / _L1_DECAY
        thinning = sparsity < _L1_STEADY * state.sparsity
        stride = jnp.where(thinning, 1, jnp.maximum(state.stride / _L1_DECAY, _L1_LEAST_STRIDE))
        return state._replace(sparsity=sparsity, stride=stride), thinning


def _sparse_step(direction: Array, sparsity: Array) -> Array:
    """Equal steps, of L1 length 1 in all, on about the largest `sparsity` of the entries."""
    sizes = jnp.abs(direction)

    def bisect(round_: Array, threshold: Array) -> Array:
        higher = threshold + largest * jnp.float32(0.5 ** (round_ + 1))
        return jnp.where(jnp.sum(sizes > higher) >= count, higher, threshold)

    largest, count = sizes.max(), jnp.maximum(jnp.floor(sparsity * sizes.size), 1)
    signs = jnp.where(sizes > lax.fori_loop(0, _BISECTIONS, bisect, 0 * largest), jnp.sign(direction), 0)
    return signs / jnp.maximum(L1.length(signs), 1)
