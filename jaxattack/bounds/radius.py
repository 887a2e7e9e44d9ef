"""The certified radius ε_NNS of one image (Eq. 4): every margin is proved positive within it."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxattack.bounds import tight
from jaxattack.bounds.classifier import Classifier, checked, classifier_of
from jaxattack.bounds.forward import Ladder
from jaxattack.bounds.plan import Options, Plan, make_plan
from jaxattack.bounds.propagation import Enclosure, Known, Problem, in_full_precision, rounding
from jaxattack.bounds.regions import Region
from jaxattack.bounds.search import largest_radius
from jaxattack.core.inputs import LEVELS, as_pixels
from jaxattack.core.metrics import length
from jaxattack.core.model import Model
from jaxsweep.errors import InputError

STATUSES = {
    "certified": "No change within the radius alters the class.",
    "too_loose": "The radius is proved but tiny: the bounds are too loose for this network. "
    "That speaks of the method, not of the model, which may be far more robust.",
    "misclassified": "The clean image is not given its label, so the radius is 0.",
    "tie": "The label leads by no more than rounding could undo, so the radius is 0.",
    "not_finite": "The model's scores for the clean image are NaN or infinite, so the radius is 0.",
    "interrupted": "The run was stopped before this image, so the radius is 0.",
}
FIRST_GUESS = 0.5  # of the first-order distance to the boundary
LOOSE_SHARE = 0.1  # of the same
SAFETY = 4  # times the allowance for rounding that bounds on scores have
UNBOUNDED = 1e6  # where the search ends if there is no box
TUNED_RIVALS, ROUNDS = 10, 4

Tighten = Callable[[Array, Region, Enclosure], Array]


class Proof(NamedTuple):
    radius: Array  # in pixel units
    status: Array  # an index into STATUSES
    evaluations: Array  # bounds that the search took


def certify_one(
    model: Model,
    image: Array,
    label: Array | int,
    norm: float = 2,
    *,
    method: str = "crown",
    box: bool = True,
    inner: str = "auto",
    memory: int | None = None,
) -> Proof:
    """`certify` for one (H, W, C) image, as a pure function for `jit` and `vmap`.

    The model's parameters, the image and the label are traced. The radius has no gradient.
    """
    model = checked(model, norm)
    if jnp.ndim(image) != 3 or jnp.ndim(label):
        came = f"{jnp.shape(image)} and {jnp.shape(label)}"
        raise InputError(f"certify_one takes one image (H, W, C) and one label, not shapes {came}")
    return _certify_one(model, as_pixels(image), label, norm, box, Options(method, inner, memory))


@functools.partial(jax.jit, static_argnums=(3, 4, 5))
@in_full_precision
def _certify_one(model: Model, image: Array, label: Array, norm: float, box: bool, options: Options) -> Proof:
    model, image = jax.lax.stop_gradient((model, image))
    classifier = classifier_of(model, image.shape)
    return prove(classifier, make_plan(classifier.network, options), image, label, norm, box)


@dataclasses.dataclass(frozen=True)
class Margins:
    """One image's leads over the other classes, and the share of each that a radius may cost."""

    problem: Problem
    rows: Array
    leads: Array
    region: Region  # of any radius
    ladder: Ladder | None

    def enclose(self, radius: Array, known: Known | None) -> tuple[Region, Enclosure]:
        region = self.region.replace(epsilon=radius)
        return region, self.problem.enclose(region, self.ladder.at(radius) if self.ladder else known)

    def shares(self, radius: Array, known: Known, tighten: Tighten | None = None) -> tuple[Array, Known]:
        region, enclosure = self.enclose(radius, known)
        falls, sizes = self.problem.falls(self.rows, region, enclosure)
        falls = tighten(falls, region, enclosure) if tighten else falls
        room = self.leads - SAFETY * rounding(jnp.minimum(falls, self.leads), sizes)
        shares = jnp.where(room > 0, falls / room, jnp.inf)
        # The search never returns above a radius that failed, so that one's bounds hold from then on.
        keep = functools.partial(jnp.where, jnp.all(shares < 1))
        return shares, jax.tree.map(keep, known, self.problem.known(enclosure))


def prove(classifier: Classifier, plan: Plan, image: Array, label: Array, norm: float, box: bool) -> Proof:
    problem = Problem.at(classifier.network, plan, image[None], norm)
    rows, leads = classifier.margins(label, problem.output)
    limit = (
        length(jnp.maximum(image, 1 - image).astype(float), norm) if box else jnp.asarray(UNBOUNDED, float)
    )
    region = Region.around(image[None], 1e-3, norm, box)
    rates, sizes = problem.first_order(rows, lambda gradient: -region.minimum(gradient) / region.epsilon)
    linear = rates / leads
    distance = jnp.fmin(1 / abs(linear).max(), limit)  # to the boundary, to first order
    finite = jnp.isfinite(problem.output).all()
    clear = finite & (leads > SAFETY * rounding(jnp.zeros(()), sizes)).all()

    guess, ladder = FIRST_GUESS * distance, None
    if plan.inner == "forward":
        ladder = Ladder.up_to(problem.network, problem.centre, region.replace(epsilon=distance), plan)
        guess = jnp.minimum(guess, ladder.radii[-1] / 2)
    margins = Margins(problem, rows, leads, region, ladder)
    radius, count = largest_radius(
        margins.shares, problem.nothing_known(), jnp.where(clear, guess, 0), linear, limit
    )
    if plan.method == "tight" and problem.network.activations:
        radius, more = _tightened(margins, radius, linear, limit)
        count += more

    faint = 0.5 / LEVELS * (1 if norm == math.inf else image.size ** (1 / norm))  # half a level everywhere
    loose = ~(radius >= jnp.fmin(LOOSE_SHARE * distance, faint))
    faults = {"not_finite": ~finite, "misclassified": (leads < 0).any(), "tie": ~clear, "too_loose": loose}
    status = jnp.select(list(faults.values()), [list(STATUSES).index(name) for name in faults], 0)
    return Proof(radius, status.astype(jnp.int32), count)


def _tightened(margins: Margins, proved: Array, linear: Array, limit: Array) -> tuple[Array, Array]:
    """Tune the closest rivals' multipliers while moving towards their radius; then freeze them and search."""
    problem = margins.problem
    tightener = tight.Tightener.of(problem, margins.region.norm)
    _, closest = jax.lax.top_k(linear, min(len(linear), TUNED_RIVALS))
    rows, leads = margins.rows[closest], margins.leads[closest]

    def tune(state: tuple[Array, tight.Tuning], _: None) -> tuple[tuple[Array, tight.Tuning], Array]:
        radius, tunings = state
        region, enclosure = margins.enclose(radius, None)
        steps = functools.partial(
            tightener.tune, region=region, enclosure=enclosure, steps=tight.STEPS // ROUNDS
        )
        tunings, falls = jax.vmap(steps)(tunings, rows)
        plain = problem.falls(rows, region, enclosure)[0]
        # A share grows about as a power of the radius, and no faster than CROWN's did on the way here.
        power = jnp.fmin(jnp.fmax(jnp.log((plain / leads).max()) / jnp.log(radius / proved), 1), 6)
        wanted = radius * (jnp.fmin(falls, plain) / leads).max() ** (-1 / power)
        return (jnp.fmin(jnp.fmax(wanted, 1.01 * proved), limit), tunings), radius

    first = jnp.minimum(proved * (1.2 if tightener.curved else 1.03), limit)
    tunings = jax.vmap(lambda _: tightener.start())(rows)
    (radius, tunings), _ = jax.lax.scan(tune, (first, tunings), length=ROUNDS)
    ceiling = jnp.minimum(1.02 * radius, limit)
    region, enclosure = margins.enclose(ceiling, None)
    frozen = tightener.freeze(tunings, rows, region, enclosure)

    def tighten(falls: Array, region: Region, enclosure: Enclosure) -> Array:
        return falls.at[closest].min(tightener.falls(frozen, rows, region, enclosure))

    shares = functools.partial(margins.shares, tighten=tighten)
    guess = jnp.where(proved > 0, radius, 0)
    radius, count = largest_radius(shares, problem.known(enclosure), guess, linear, ceiling)
    return jnp.maximum(radius, proved), count + ROUNDS + 1
