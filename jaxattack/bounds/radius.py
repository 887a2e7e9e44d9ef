"""The certified radius ε_NNS of one image (Eq. 4): every margin is proved positive within it."""

import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxattack.bounds.classifier import Classifier, check, classifier_of
from jaxattack.bounds.plan import Options, Plan, make_plan
from jaxattack.bounds.propagation import Known, Problem, in_full_precision, rounding
from jaxattack.bounds.regions import Region
from jaxattack.bounds.search import largest_radius
from jaxattack.inputs import LEVELS, as_pixels
from jaxattack.metrics import length
from jaxattack.models.model import Model
from jaxsweep.errors import InputError

STATUSES = {
    "certified": "No change within the radius alters the class.",
    "too_loose": "The radius is proved but tiny: the bounds are too loose for this network. "
    "That speaks of the method, not of the model, which may be far more robust.",
    "misclassified": "The clean image is not given its label, so the radius is 0.",
    "tie": "The label leads by no more than rounding could undo, so the radius is 0.",
    "not_finite": "The model's scores for the clean image are NaN or infinite, so the radius is 0.",
}
LOOSE_SHARE = 0.1  # of the first-order distance to the boundary
SAFETY = 4  # times the allowance for rounding that bounds on scores have
UNBOUNDED = 1e6  # where the search ends if there is no box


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
    check(model, norm)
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


def prove(classifier: Classifier, plan: Plan, image: Array, label: Array, norm: float, box: bool) -> Proof:
    problem = Problem.at(classifier.network, plan, image[None], norm)
    rows, margins = classifier.margins(label, problem.output)
    around = functools.partial(Region.around, image[None], norm=norm, box=box)
    limit = length(jnp.maximum(image, 1 - image), norm) if box else jnp.float32(UNBOUNDED)

    probe = around(1e-3)
    rates, sizes = problem.first_order(rows, lambda gradient: -probe.minimum(gradient) / probe.epsilon)
    linear = rates / margins
    distance = jnp.minimum(1 / linear.max(), limit)  # to the boundary, to first order
    finite = jnp.isfinite(problem.output).all()
    leads = finite & (margins > SAFETY * rounding(jnp.zeros(()), sizes)).all()

    def shares_at(radius: Array, known: Known) -> tuple[Array, Known]:
        region = around(radius)
        enclosure = problem.enclose(region, known)
        falls, sizes = problem.falls(rows, region, enclosure)
        room = margins - SAFETY * rounding(jnp.minimum(falls, margins), sizes)
        shares = jnp.where(room > 0, falls / room, jnp.inf)
        # The search never returns above a radius that failed, so its bounds hold from now on.
        keep = functools.partial(jnp.where, jnp.all(shares < 1))
        return shares, jax.tree.map(keep, known, problem.known(enclosure))

    guess = jnp.where(leads, jnp.where(distance > 0, distance, limit) * 0.6, 0)
    radius, evaluations, _ = largest_radius(shares_at, problem.nothing_known(), guess, linear, limit)

    faint = 0.5 / LEVELS * (1 if norm == math.inf else image.size ** (1 / norm))  # half a level everywhere
    loose = ~(radius >= jnp.fmin(LOOSE_SHARE * distance, faint))
    faults = {"not_finite": ~finite, "misclassified": (margins < 0).any(), "tie": ~leads, "too_loose": loose}
    status = jnp.select(list(faults.values()), [list(STATUSES).index(name) for name in faults], 0)
    return Proof(radius, status, evaluations)
