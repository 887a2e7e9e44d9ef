"""What an attack is: one image's goal, the limits that an example must keep, and the two interfaces."""

import abc
from typing import TYPE_CHECKING, Any, NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxattack.core.inputs import LEVELS
from jaxattack.core.model import Model
from jaxsweep.pytree import PyTree, static

UNTARGETED = -1
CROSSING = 1e-4
"""How far past the boundary, in logits, a search goes, so that rounding in another batch can't undo it."""
ORDINARY_LOGITS = 1, 64  # the range of a trained network's largest logit, which thresholds are chosen for


class Goal(PyTree):
    """One image to be misclassified."""

    image: Array  # (H, W, C) float32 in [0, 1]; on the 8-bit grid if `quantize`
    label: Array
    target: Array  # the class to reach, or UNTARGETED
    clean_margin: Array  # `margin` of the clean image, which has cost one query
    floor: Array  # ε_NNS, if the attack asks for it with `floor_norm`; else 0
    quantize: bool = static(False)
    unit: ArrayLike = 1.0  # of the logits: see `logit_unit`
    slack: ArrayLike = 0.0  # in units: how much farther to go, where the search's scores are noisy

    def margin(self, logits: Array) -> Array:
        """The loss of logits (..., classes): negative where the attack has won."""
        return margin(logits, self.label, self.target) / self.unit + self.slack

    def snap(self, images: Array) -> Array:
        """Clip to [0, 1] and, if `quantize`, round towards the clean image, which grows no distance."""
        images = jnp.clip(images, 0, 1)
        if not self.quantize:
            return images
        clean = jnp.broadcast_to(self.image, images.shape)
        change = (images - clean) * LEVELS
        return (jnp.round(clean * LEVELS) + jnp.trunc(change + jnp.sign(change) * 1e-3)) / LEVELS


def logit_unit(peak: Any) -> Any:
    """What margins are measured in, for logits whose largest is `peak` in size: 1, unless tiny or huge."""
    return (peak + (peak == 0)) / peak.clip(*ORDINARY_LOGITS)


def margin(logits: Array, label: Array, target: Array) -> Array:
    """The label's lead over its best rival or, with a target, the best rival's lead over the target."""
    own = jnp.arange(logits.shape[-1]) == jnp.where(target == UNTARGETED, label, target)
    lead = jnp.where(own, logits, 0).sum(-1) - jnp.where(own, -jnp.inf, logits).max(-1)
    return jnp.where(target == UNTARGETED, lead, -lead)


class Limits(NamedTuple):
    """An attack's threat model. The driver checks each example against it; None means no limit."""

    norm: float = 2
    radius: ArrayLike | None = None  # ‖example − image‖ is at most this
    pixels: ArrayLike | None = None  # at most this many pixels change
    patch: int | None = None  # all changes lie in one square of this side
    ssim: ArrayLike | None = None  # SSIM to the clean image is at least this
    exact: bool = False  # `radius` or `ssim` is to be met, not just kept; the 8-bit grid waives this


class Attack(PyTree, abc.ABC):
    """Every method sees one image; the driver and users batch them with `vmap`. Every field has a default."""

    @abc.abstractmethod
    def limits(self, goal: Goal) -> Limits: ...

    @property
    def floor_norm(self) -> float | None:
        """The norm in which this attack needs the certified radius as `goal.floor`, if it does."""
        return None

    @property
    def floor_method(self) -> str:
        """The method of `certify` that gives that radius."""
        return "crown"


class Found(NamedTuple):
    """What a gradient attack has to show."""

    image: Array  # the best example or, failing that, the best try; passed through `goal.snap`
    queries: Array  # images that the model has scored for it, with or without a gradient
    had_gradient: Array  # false if every gradient was zero or not finite


class GradientAttack(Attack):
    """An attack that calls the model itself. The state is any pytree of fixed shapes and types."""

    @abc.abstractmethod
    def init(self, key: Array, model: Model, goal: Goal) -> Any: ...

    @abc.abstractmethod
    def step(self, state: Any, model: Model, goal: Goal) -> Any:
        """One iteration, usually one gradient. What it returns for a finished state is ignored."""

    @abc.abstractmethod
    def finished(self, state: Any) -> Array: ...

    @abc.abstractmethod
    def found(self, state: Any, goal: Goal) -> Found: ...


class ScoreAttack(Attack):
    """An attack that only sees margins, and never calls the model.

    A subclass has a traced field `queries`, the whole budget. Its caller counts the queries, cuts the last
    generation to fit, snaps the candidates, keeps the best one and stops at the first success.
    """

    if TYPE_CHECKING:

        @property
        def queries(self) -> int: ...

    @abc.abstractmethod
    def init(self, key: Array, goal: Goal) -> Any: ...

    @abc.abstractmethod
    def ask(self, state: Any, goal: Goal) -> tuple[Array, Any]:
        """Candidates (n, H, W, C), each within the limits, and the state that remembers their draws."""

    @abc.abstractmethod
    def tell(self, state: Any, margins: Array, goal: Goal) -> Any:
        """Learn from the candidates' margins (n,)."""
