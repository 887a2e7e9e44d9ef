"""The certified radius ε_NNS of one image (Eq. 4): every margin is proved positive within it."""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxattack.bounds import tight
from jaxattack.bounds.classifier import LogitNetwork, checked, logit_network
from jaxattack.bounds.forward import BoundsByRadius
from jaxattack.bounds.plan import BoundOptions, BoundPlan, make_plan
from jaxattack.bounds.propagation import LayerBounds, Preactivations, Propagator, in_full_precision
from jaxattack.bounds.regions import Region, in_pixel_range
from jaxattack.bounds.rounding import allowance, entry_errors
from jaxattack.bounds.search import largest_radius
from jaxattack.core.inputs import LEVELS, as_pixels
from jaxattack.core.model import Model
from jaxattack.core.norms import Norm
from jaxsweep.errors import InputError

STATUSES = {
    "certified": "No change within the radius alters the class.",
    "too_loose": "The radius is proved but tiny: the bounds are too loose for this network. "
    "That speaks of the method, not of the model, which may be far more robust.",
    "misclassified": "The clean image is not given its label, so the radius is 0.",
    "tie": "The label leads by no more than rounding could undo, so the radius is 0.",
    "not_finite": "The model's scores for the clean image are NaN or infinite, so the radius is 0.",
    "interrupted": "The run was stopped before this image, so the radius is 0.",
    "out_of_range": "The image has pixels outside [0, 1], so the radius is 0.",
}
FIRST_GUESS = 0.5  # of the first-order distance to the boundary: about what CROWN proves on small networks
LOOSE_SHARE = 0.1  # of the same; a radius below it says more of the bounds than of the model
UNBOUNDED = 1e6  # where the search ends if there is no box
TUNED_RIVALS = 10  # the closest classes; farther ones rarely limit the radius
ROUNDS = 4  # of tuning, between which the radius moves and the hidden layers are bounded again

Tightening = Callable[[Array, Region, LayerBounds], Array]


class CertifiedRadius(NamedTuple):
    """What `certify_one` proves of one image."""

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
) -> CertifiedRadius:
    """`certify` for one (H, W, C) image, as a pure function for `jit` and `vmap`.

    The model's parameters, the image and the label are traced; the other arguments are those of `certify`,
    and are static.

    Returns:
        Scalars: the `radius` in pixel units, which has no gradient; the `status`, an index into `STATUSES`
        with 0 for "certified"; and the bound `evaluations` that the search took.
    """
    if jnp.ndim(image) != 3 or jnp.ndim(label):
        came = f"{jnp.shape(image)} and {jnp.shape(label)}"
        raise InputError(f"certify_one takes one image (H, W, C) and one label, not shapes {came}")
    options = BoundOptions(method, inner, memory)
    return _certify_one(checked(model), as_pixels(image), label, Norm.of(norm), box, options)


@functools.partial(jax.jit, static_argnums=(3, 4, 5))
@in_full_precision
def _certify_one(
    model: Model, image: Array, label: Array, norm: Norm, box: bool, options: BoundOptions
) -> CertifiedRadius:
    model, image = jax.lax.stop_gradient((model, image))
    classifier = logit_network(model, image.shape)
    return prove(classifier, make_plan(classifier.network, options), image, label, norm, box)


@dataclasses.dataclass(frozen=True)
class MarginBounds:
    """One image's margins, and for a radius the ratio of each one's proved drop to its clean value."""

    propagator: Propagator
    rows: Array
    clean: Array
    region: Region  # of any radius
    table: BoundsByRadius | None

    def layer_bounds(self, radius: Array, known: Preactivations | None) -> tuple[Region, LayerBounds]:
        region = self.region.replace(epsilon=radius)
        return region, self.propagator.layer_bounds(region, self.table.at(radius) if self.table else known)

    def ratios(
        self, radius: Array, known: Preactivations, tighten: Tightening | None = None
    ) -> tuple[Array, Preactivations]:
        region, layers = self.layer_bounds(radius, known)
        drops, errors = self.propagator.drops(self.rows, region, layers)
        drops = tighten(drops, region, layers) if tighten else drops
        slack = self.clean - allowance(self.propagator.network, jnp.minimum(drops, self.clean), errors)
        ratios = jnp.where(slack > 0, drops / slack, jnp.inf)
        # The search never returns above a radius that failed, so that one's bounds hold from then on.
        keep = functools.partial(jnp.where, jnp.all(ratios < 1))
        return ratios, jax.tree.map(keep, known, self.propagator.preactivations(layers))


def prove(
    classifier: LogitNetwork, plan: BoundPlan, image: Array, label: Array, norm: Norm, box: bool
) -> CertifiedRadius:
    """Search for the largest radius around one (H, W, C) image that the plan's method proves."""
    propagator = Propagator.at(classifier.network, plan, image[None], norm)
    rows, clean = classifier.margins(label, propagator.output)
    farthest = jnp.maximum(image, 1 - image).astype(float)
    limit = norm.length(farthest) if box else jnp.asarray(UNBOUNDED, float)
    region = Region.around(image[None], 1e-3, norm, box)
    rates, errors = propagator.first_order(
        rows,
        lambda gradient: -region.minimum(gradient) / region.epsilon,
        entry_errors(classifier.network, propagator.centre),
    )
    linear = rates / clean
    distance = jnp.fmin(1 / abs(linear).max(), limit)  # to the boundary, to first order
    finite = jnp.isfinite(propagator.output).all()
    valid = in_pixel_range(image) | (not box)
    decisive = valid & finite & (clean > errors).all()

    guess, table = FIRST_GUESS * distance, None
    if plan.inner == "forward":
        table = BoundsByRadius.up_to(
            propagator.network, propagator.centre, region.replace(epsilon=distance), plan
        )
        guess = jnp.minimum(guess, table.radii[-1] / 2)
    margins = MarginBounds(propagator, rows, clean, region, table)
    guess = jnp.where(decisive, guess, 0)
    radius, count = largest_radius(margins.ratios, propagator.unbounded(), guess, linear, limit)
    if plan.method == "tight" and propagator.network.activations:
        radius, more = _tightened(margins, radius, linear, limit)
        count += more

    half_level = 0.5 / LEVELS * norm.diagonal(image.size)  # half a level everywhere
    loose = ~(radius >= jnp.fmin(LOOSE_SHARE * distance, half_level))
    faults = {
        "out_of_range": ~valid,
        "not_finite": ~finite,
        "misclassified": (clean < 0).any(),
        "tie": ~decisive,
        "too_loose": loose,
    }
    status = jnp.select(list(faults.values()), [list(STATUSES).index(name) for name in faults], 0)
    return CertifiedRadius(radius, status.astype(jnp.int32), count)


def _tightened(margins: MarginBounds, proved: Array, linear: Array, limit: Array) -> tuple[Array, Array]:
    """Tune the closest rivals' multipliers while moving towards their radius; then freeze them and search."""
    propagator = margins.propagator
    dual = tight.DualBound.of(propagator, margins.region.norm)
    _, closest = jax.lax.top_k(linear, min(len(linear), TUNED_RIVALS))
    rows, clean = margins.rows[closest], margins.clean[closest]

    def optimize(
        state: tuple[Array, tight.DualState], _: None
    ) -> tuple[tuple[Array, tight.DualState], Array]:
        radius, states = state
        region, layers = margins.layer_bounds(radius, None)
        steps = tight.STEPS // ROUNDS
        states, drops = jax.vmap(lambda s, row: dual.optimize(s, row, region, layers, steps))(states, rows)
        crown_drops = propagator.drops(rows, region, layers)[0]
        # A ratio grows about as a power of the radius, and no faster than CROWN's did on the way here.
        power = jnp.fmin(jnp.fmax(jnp.log((crown_drops / clean).max()) / jnp.log(radius / proved), 1), 6)
        wanted = radius * (jnp.fmin(drops, crown_drops) / clean).max() ** (-1 / power)
        return (jnp.fmin(jnp.fmax(wanted, 1.01 * proved), limit), states), radius

    first = jnp.minimum(proved * (1.2 if dual.quadratic else 1.03), limit)
    states = jax.vmap(lambda _: dual.init())(rows)
    (radius, states), _ = jax.lax.scan(optimize, (first, states), length=ROUNDS)
    ceiling = jnp.minimum(1.02 * radius, limit)
    region, layers = margins.layer_bounds(ceiling, None)
    frozen = dual.freeze(states, rows, region, layers)

    def tighten(drops: Array, region: Region, layers: LayerBounds) -> Array:
        return drops.at[closest].min(dual.proved_drops(frozen, rows, region, layers))

    ratios = functools.partial(margins.ratios, tighten=tighten)
    guess = jnp.where(proved > 0, radius, 0)
    radius, count = largest_radius(ratios, propagator.preactivations(layers), guess, linear, ceiling)
    return jnp.maximum(radius, proved), count + ROUNDS + 1
