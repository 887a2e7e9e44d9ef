"""Bounds on a function's outputs over one region. All are pure and differentiable."""

import functools

import jax
import jax.numpy as jnp
from jax import Array

from jaxattack.bounds.classifier import LogitNetwork, checked, logit_network
from jaxattack.bounds.intervals import interval_lower_bounds
from jaxattack.bounds.network import Network
from jaxattack.bounds.plan import BoundOptions, BoundPlan, make_plan
from jaxattack.bounds.propagation import Propagator, in_full_precision
from jaxattack.bounds.regions import Interval, Region
from jaxattack.bounds.rounding import allowance
from jaxattack.bounds.tight import tight_drops
from jaxattack.core.model import Model
from jaxattack.core.norms import LINF, Norm

PAIRED_CLASSES = 16  # up to here, probabilities are bounded through the difference of each pair of logits


def lower_bounds(propagator: Propagator, rows: Array, region: Region) -> Array:
    """A lower bound of each of rows · output; -inf where there is none."""
    if propagator.plan.method == "ibp" and region.norm is LINF:
        point = propagator.centre[propagator.network.nodes[0]]
        return interval_lower_bounds(propagator.network, point, rows, region)
    layers = propagator.layer_bounds(region, propagator.forward_bounds(region))
    drops, errors = propagator.drops(rows, region, layers)
    if propagator.plan.method == "tight" and propagator.network.activations:
        drops = jnp.minimum(drops, tight_drops(propagator, rows, region, layers))
    bounds = rows @ propagator.output - drops - allowance(propagator.network, drops, errors)
    return jnp.where(bounds < jnp.inf, bounds, -jnp.inf)


def both_bounds(network: Network, plan: BoundPlan, point: Array, rows: Array, region: Region) -> Interval:
    """Lower and upper bounds of rows · output, over the region around `point`."""
    propagator = Propagator.at(network, plan, point, region.norm)
    lower, negated = lower_bounds(propagator, jnp.concatenate([rows, -rows]), region).reshape(2, -1)
    return lower, -negated


def bound_scores(
    classifier: LogitNetwork, plan: BoundPlan, image: Array, region: Region, logits: bool
) -> Interval:
    """Bounds (outputs,) on the model's own scores, or on its logits."""
    classes = classifier.network.nodes[-1].size
    bound = functools.partial(both_bounds, classifier.network, plan, image[None], region=region)
    identity = jnp.eye(classes)
    if logits or not classifier.head:
        return bound(identity)
    if classifier.head == "sigmoid":
        lower, upper = map(jax.nn.log_sigmoid, bound(identity))
    else:
        if classes <= PAIRED_CLASSES:  # most[i, j] bounds logit j - logit i from above
            propagator = Propagator.at(classifier.network, plan, image[None], region.norm)
            pairs = (identity[:, None] - identity[None]).reshape(-1, classes)
            most = -lower_bounds(propagator, pairs, region).reshape(classes, classes)
        else:
            lower, upper = bound(identity)
            most = upper[None] - lower[:, None]
        most = jnp.where(identity > 0, 0, most)
        lower, upper = -jax.nn.logsumexp(most, 1), -jax.nn.logsumexp(-most, 0)
    lower, upper = lower * (1 + 1e-6) - 1e-6, jnp.minimum(upper * (1 - 1e-6) + 1e-6, 0)  # the head's rounding
    return (lower, upper) if classifier.head == "log_softmax" else (jnp.exp(lower), jnp.exp(upper))


def bound_gap(
    model: Model, image: Array, label: Array, target: Array, epsilon: Array | float, norm: float | Norm
) -> Array:
    """CROWN's upper bound of the label's margin over its closest rival, for one image.

    This is ħ of Eq. 19 in the paper on minimum adversarial examples.
    With a `target` other than -1, the margin is that of the best other class over the target.
    """
    return _bound_gap(checked(model), image, label, target, epsilon, Norm.of(norm))


@functools.partial(jax.jit, static_argnums=5)
@in_full_precision
def _bound_gap(model: Model, image: Array, label: Array, target: Array, epsilon: Array, norm: Norm) -> Array:
    classifier = logit_network(model, image.shape)
    plan = make_plan(classifier.network, BoundOptions(), differentiable=True)
    propagator = Propagator.at(classifier.network, plan, image[None], norm)
    targeted = target >= 0
    rows, margins = classifier.margins(jnp.where(targeted, target, label), propagator.output)
    sign, region = jnp.where(targeted, 1, -1), Region.around(image[None], epsilon, norm, True)
    layers = propagator.layer_bounds(region, propagator.forward_bounds(region))
    gaps = propagator.drops(sign * rows, region, layers)[0] - sign * margins
    return jnp.where(targeted, gaps.max(), gaps.min())
