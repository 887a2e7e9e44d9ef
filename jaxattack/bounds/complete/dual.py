"""The Lagrangian dual of a reduced network's linear relaxation, for a batch of subproblems at once.

It is β-CROWN's (Wang et al. 2021): a lower slope α for each ReLU that is not split, and a multiplier β for
the sign of each one that is. Any α in [0, 1] and β of the right sign give a sound bound. They are tuned by
primal-dual steps (Arrow and Hurwicz): the relaxation's own solution moves a little at a time and is handed
down to a subproblem's children, which makes its supergradients far steadier than those at a vertex.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxattack.bounds.activations import Relaxation
from jaxattack.bounds.complete.packing import Packed, PackedLayer, totals
from jaxattack.bounds.propagation import in_full_precision
from jaxattack.core.norms import LINF

TINY = 1e-20


class Rates(NamedTuple):
    """Step sizes. Each is relative to its variable's range and to the typical size of its gradient."""

    primal: float
    slope: float
    multiplier: float | None  # None where nothing is split
    decay: float  # of the last two, over one run of steps


# Both were tuned on the count of subproblems, on convolutional networks for MNIST and CIFAR-10.
COLD = Rates(primal=1e3, slope=3.0, multiplier=None, decay=0.1)  # from CROWN's slopes
WARM = Rates(primal=0.7, slope=0.5, multiplier=4.5, decay=0.3)  # from a parent's solution
LARGEST_SLOPE_STEP = 0.5
# β's step is in proportion to its neuron's coefficient, plus this share of the layer's mean and of β itself.
# The last lets it grow without limit, which proves a branch empty.
MULTIPLIER_FLOOR = 0.3


class PrimalDual(NamedTuple):
    """A batch of subproblems, one a column. The lists have an array for each hidden layer."""

    change: Array  # δ
    sides: list[Array]  # 1 where a ReLU is split to be active, -1 where inactive, else 0
    duals: list[Array]  # α, or β where it is split
    heights: list[Array]  # where h lies between its lower line (0) and its upper one (1)


class Solution(NamedTuple):
    iterate: PrimalDual
    bound: Array  # the best of all steps, less the allowance for rounding
    coefficients: list[Array]  # on each h, in the last step


def initial(problem: Packed, count: int) -> PrimalDual:
    """`count` copies of the whole problem, with CROWN's slopes."""
    slopes = [(layer.lower + layer.upper > 0).astype(float) for layer in problem.layers[:-1]]
    slopes = [jnp.repeat(slope, count, 1) for slope in slopes]
    zeros = [jnp.zeros_like(slope) for slope in slopes]
    assert problem.region.down is not None  # `pack` sets it
    change = jnp.zeros((jnp.size(problem.region.down), count))
    return PrimalDual(change, sides=zeros, duals=slopes, heights=[zero + 0.5 for zero in zeros])


def splittable(layer: PackedLayer) -> Array:
    """Which neurons are ReLUs that may take either sign."""
    return (layer.lower < 0) & (layer.upper > 0) & (layer.lines is None)


def relaxation(layer: PackedLayer, side: Array, dual: Array) -> Relaxation:
    """The lines between which h lies. Those of a split ReLU coincide."""
    if layer.lines is not None:
        return layer.lines
    low, high = jnp.minimum(layer.lower, 0), jnp.maximum(layer.upper, 0)
    chord, active = high / jnp.maximum(high - low, TINY), (side > 0).astype(dual.dtype)
    above = jnp.where(side == 0, chord, active)
    below = jnp.where((side == 0) & splittable(layer), dual, above)
    return Relaxation(below, jnp.zeros((1, 1)), above, jnp.where(side == 0, -chord * low, 0))


def _backward(
    problem: Packed, iterate: PrimalDual, objective: list[Array]
) -> tuple[Array, Array, list[Array]]:
    """Back-substitution of Σ objective · z. Gives the offset, and the coefficients on δ and on each h."""
    on_z, on_h, offset = list[Array](), list[Array](), jnp.array(0.0)
    for number, layer in reversed(list(enumerate(problem.layers))):
        pulled, terms = objective[number], jnp.array(0.0)
        if number < len(iterate.sides):
            side, dual = iterate.sides[number], iterate.duals[number]
            lines = relaxation(layer, side, dual)
            on_h.insert(0, problem.layers[number + 1].backward.times(jnp.concatenate(on_z)))
            positive, negative = jnp.maximum(on_h[0], 0), jnp.minimum(on_h[0], 0)
            pulled += positive * lines.lower_slope + negative * lines.upper_slope - side * dual
            terms = positive * lines.lower_offset + negative * lines.upper_offset
        on_z.insert(0, pulled)
        offset += totals(terms + pulled * layer.bias - abs(pulled) * layer.error)
    return offset, problem.layers[0].backward.times(jnp.concatenate(on_z)), on_h


def _mean_size(array: Array) -> Array:
    return totals(abs(array))[None] / len(array) + TINY


def _step(
    problem: Packed, iterate: PrimalDual, objective: list[Array], rates: Rates, scale: Array, progress: Array
) -> Solution:
    offset, on_change, on_h = _backward(problem, iterate, objective)
    region, primal = problem.region, rates.primal * scale[None]
    scale = scale * rates.decay**progress
    if region.norm is LINF:
        low, high = (end[:, None] for end in region.interval(on_change.shape[:1]))
        least = totals(jnp.minimum(on_change * low, on_change * high))
        stride = (high - low) * (primal / _mean_size(on_change))
        change = jnp.clip(iterate.change - stride * on_change, low, high)
    else:  # the gradient of a minimum is where it lies
        minimum = jax.value_and_grad(functools.partial(region.minimum, exact=True))
        least, change = jax.vmap(minimum, 1, (0, 1))(on_change)
        change = iterate.change + jnp.minimum(primal, 1) * (change - iterate.change)
    bound, sources, duals, heights = offset + least, [change], [], []
    for layer, side, dual, height, on in zip(problem.layers, *iterate[1:], on_h):
        assert layer.forward is not None
        z = layer.forward.times(jnp.concatenate(sources)) + layer.bias
        lines, typical = relaxation(layer, side, dual), _mean_size(on)
        height = jnp.clip(height - on * (primal / typical), 0, 1)
        below, above = lines.lower_slope * z + lines.lower_offset, lines.upper_slope * z + lines.upper_offset
        sources.append(below + height * (above - below))
        inverse_width = 1 / (layer.upper - layer.lower + TINY)
        gradient = z * inverse_width
        moved = dual + scale[None] * jnp.clip(rates.slope * gradient, -LARGEST_SLOPE_STEP, LARGEST_SLOPE_STEP)
        moved = jnp.clip(moved, 0, 1)
        if rates.multiplier is not None:
            size = abs(on) + MULTIPLIER_FLOOR * (typical + dual + abs(bound)[None] * inverse_width)
            multiplier = jnp.maximum(dual - (scale * rates.multiplier)[None] * size * side * gradient, 0)
            moved = jnp.where(side == 0, moved, multiplier)
        duals.append(moved)
        heights.append(height)
    return Solution(PrimalDual(change, iterate.sides, duals, heights), bound, on_h)


def solve(
    problem: Packed,
    iterate: PrimalDual,
    objective: list[Array],
    steps: Array | int,
    rates: Rates,
    scale: Array,
) -> Solution:
    """Lower bounds on Σ objective · z, by `steps` steps whose sizes are scaled by `scale` (subproblems,)."""

    def step(number: Array, best: Solution) -> Solution:
        found = _step(problem, best.iterate, objective, rates, scale, number / steps)
        return found._replace(
            bound=jnp.maximum(best.bound, jnp.where(found.bound < jnp.inf, found.bound, -jnp.inf))
        )

    start = Solution(
        iterate, jnp.full_like(scale, -jnp.inf), [jnp.zeros_like(dual) for dual in iterate.duals]
    )
    return lax.fori_loop(0, steps, step, start)


@jax.jit
@in_full_precision
def bound_neurons(problem: Packed, neurons: Array, signs: Array, steps: Array) -> tuple[Array, PrimalDual]:
    """α-CROWN's lower bounds on signs · z of `neurons`, which are numbered through all layers."""
    sizes = [len(layer.bias) for layer in problem.layers]
    chosen = jnp.where(jnp.arange(sum(sizes))[:, None] == neurons[None], signs[None], 0)
    start = initial(problem, len(neurons))
    found = solve(problem, start, list(lax.split(chosen, sizes)), steps, COLD, jnp.ones(len(neurons)))
    return found.bound, found.iterate
