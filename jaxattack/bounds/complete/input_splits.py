"""Branch and bound on the input's box, for functions of a few inputs.

A counterexample is a point at which no output is positive. Each box is bounded by CROWN from the start, so
every split tightens all hidden layers. The outputs' linear lower bounds then cut off the part of the box in
which one of them is positive (as in Clip-and-Verify, 2025), and the rest is halved. The attack tries each
box's centre and the corner at which its bound is least, and the lowest values guide the order.
"""

import functools
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxattack.bounds import rounding
from jaxattack.bounds.activations import Relaxation, Relu
from jaxattack.bounds.backward import Relaxations, back_substitute
from jaxattack.bounds.complete.relus import with_relus
from jaxattack.bounds.linear import Linear
from jaxattack.bounds.network import Network, build
from jaxattack.bounds.nodes import Values
from jaxattack.bounds.plan import BoundOptions, make_plan
from jaxattack.bounds.propagation import Propagator, in_full_precision
from jaxattack.bounds.regions import Region
from jaxattack.core.graph import trace
from jaxattack.core.norms import LINF
from jaxsweep.devices import device_plan

Function = Callable[[Any, Array], Array]  # a pytree; from a problem's parameters and a flat input to outputs

CPU_BATCH, ACCELERATOR_BATCH = 32, 4096  # boxes; on a CPU more would leave the cache
RATES = (0.5, 0.5, 0.3, 0.2, 0.1, 0.05)  # of the steps on the outputs' weights and the ReLUs' lower slopes
OUTWARD = 1 + 8 * rounding.UNIT_ROUNDOFF  # makes up for the few roundings in a length
SORTED_BOXES = 2**15  # with more than these open, the search is depth first, which bounds its memory
SORTING_ROUNDS = 2  # between two sorts
MOST_ABANDONED = 4096  # boxes; after the first there is no proof, only the hope of a counterexample
LINEAR_SHARE = 0.1  # of an input's own effect on the bound, in the choice of the split
TINY = 1e-30


class Boxes(NamedTuple):
    """Open subproblems."""

    lower: Any  # (boxes, inputs)
    upper: Any
    problem: Any  # (boxes,): the index of each one's parameters
    value: Any  # (boxes,): the least that the attack met in it or in its parent


class Examined(NamedTuple):
    """What one pass finds of a box."""

    lower: Any  # of the part that may hold a counterexample
    upper: Any
    closed: Any  # whether there is no such part
    hopeless: Any  # whether it is the allowance for rounding that keeps it open
    axis: Any  # to halve next
    point: Any  # the attack's best
    value: Any  # the largest output there


class Outcome(NamedTuple):
    status: str  # "proved", "broken", "timeout" or "unknown" (more time would not help)
    point: np.ndarray | None
    boxes: int


def search(
    function: Function,
    parameters: Any,
    lower: np.ndarray,
    upper: np.ndarray,
    accept: Callable[[np.ndarray], bool],
    deadline: float,
) -> Outcome:
    """Prove, for several problems, that at each point of its box some output is positive.

    Args:
        function: A `jax.tree_util.Partial`, called as `function(parameters of one problem, flat input)`.
        parameters: A pytree of NumPy arrays with a row for each problem.
        lower, upper: (problems, inputs) in float32.
        accept: Whether a point at which no output seems positive counts as a counterexample.
        deadline: By `time.monotonic`.
    """
    count = len(lower)
    stack = Boxes(lower, upper, np.arange(count), np.zeros(count, lower.dtype))
    example = jax.tree.map(lambda rows: rows[0], parameters)
    batch, examined, abandoned, rounds = _batch(function, example, lower[0]), 0, 0, 0
    while (size := len(stack.value)) and abandoned <= MOST_ABANDONED:
        if time.monotonic() > deadline:
            return Outcome("timeout", None, examined)
        if (rounds := rounds + 1) % SORTING_ROUNDS == 0 and size <= SORTED_BOXES:
            stack = _taken(stack, np.argsort(_promise(stack, rounds // SORTING_ROUNDS), kind="stable"))
        kept = max(size - batch, 0)
        top = _taken(stack, np.resize(np.arange(kept, size), batch))
        own = jax.tree.map(lambda rows, top=top: rows[top.problem], parameters)
        found = jax.device_get(_examine(function, own, top.lower, top.upper))
        top, found = (_taken(each, slice(size - kept)) for each in (top, found))
        examined += size - kept
        for index in np.argsort(found.value)[: np.sum(found.value <= 0)]:
            if accept(found.point[index]):
                return Outcome("broken", found.point[index], examined)
        halves, stuck = _halves(top, found)
        abandoned += stuck
        stack = Boxes(*(np.concatenate([old[:kept], new]) for old, new in zip(stack, halves)))
    return Outcome("unknown" if abandoned else "proved", None, examined)


def _promise(boxes: Boxes, turn: int) -> np.ndarray:
    """By turns the lowest value and the largest volume, or one shallow dip would take all the time."""
    if turn % 2 == 0:
        return -boxes.value
    return np.log(boxes.upper - boxes.lower + TINY).sum(1)


def _taken(table: Any, rows: Any) -> Any:
    return type(table)(*(column[rows] for column in table))


def _halves(boxes: Boxes, found: Examined) -> tuple[Boxes, int]:
    """Both halves of each open box, the most promising last, and how many can't usefully be halved."""
    along = np.arange(found.lower.shape[1]) == found.axis[:, None]
    middle = found.lower / 2 + found.upper / 2
    divisible = (along & (found.lower < middle) & (middle < found.upper)).any(1)
    shrunk = ((found.lower > boxes.lower) | (found.upper < boxes.upper)).any(1)
    going = ~found.closed & ~found.hopeless & (divisible | shrunk)
    lower = np.concatenate([found.lower, np.where(along, middle, found.lower)])
    upper = np.concatenate([np.where(along, middle, found.upper), found.upper])
    halves = Boxes(lower, upper, np.tile(boxes.problem, 2), np.tile(found.value, 2))
    rows = np.flatnonzero(np.tile(going, 2))
    return _taken(halves, rows[np.argsort(-halves.value[rows])]), int(np.sum(~found.closed & ~going))


def _network(function: Function, parameters: Any, point: Array) -> Network:
    graph = trace(functools.partial(function, parameters), point, inline_all=True)
    return with_relus(build(graph, graph.output))


def _batch(function: Function, parameters: Any, point: np.ndarray) -> int:
    """As many boxes as the device likes, or as fit its memory."""
    plan = device_plan()
    shape = jax.eval_shape(_box_bytes, function, parameters, point).shape
    fitting = max(plan.memory // shape[0], 1)
    return min(2 ** (fitting.bit_length() - 1), ACCELERATOR_BATCH if plan.accelerator else CPU_BATCH)


@jax.jit
def _box_bytes(function: Function, parameters: Any, point: Array) -> Array:
    """The memory for one box, as the length of an empty array, so that tracing tells it and is cached."""
    network = _network(function, parameters, point)
    plan = make_plan(network, BoundOptions())
    return jnp.zeros((plan.row_bytes * min(plan.rows, 2 * max(node.size for node in network.nodes)), 0))


@jax.jit
@in_full_precision
@functools.partial(jax.vmap, in_axes=(None, 0, 0, 0))
def _examine(function: Function, parameters: Any, lower: Array, upper: Array) -> Examined:
    centre = jnp.clip(lower / 2 + upper / 2, lower, upper)
    down, up = (centre - lower) * OUTWARD, (upper - centre) * OUTWARD
    region = Region(jnp.maximum(down, up).max(), down, up)
    network = _network(function, parameters, centre)
    propagator = Propagator.at(network, make_plan(network, BoundOptions()), centre, LINF)
    layers = propagator.layer_bounds(region, propagator.forward_bounds(region))
    errors = rounding.entry_errors(network, propagator.centre, layers.intervals)
    outputs, end = propagator.output, network.nodes[-1]

    def with_slopes(slopes: list[Array]) -> Relaxations:
        """The lines under the unstable ReLUs turned about their knees."""
        lines = dict(layers.lines)
        for node, slope in zip(relus, slopes):
            z = propagator.centre[node.parents[0]]
            low, high = layers.intervals[node.parents[0]]
            slope = jnp.where((z + low < 0) & (z + high > 0), slope, lines[node].lower_slope)
            lines[node] = lines[node]._replace(lower_slope=slope, lower_offset=slope * z - jnp.maximum(z, 0))
        return lines

    def estimate(weights: Array, listed: list[Relaxation]) -> Array:
        pulled = back_substitute(network, {end: weights.reshape(end.shape)}, dict(zip(layers.lines, listed)))
        return weights @ outputs + pulled.offset + region.minimum(pulled.coefficients)

    def step(state: Any, rate: Array) -> tuple[Any, Any]:
        """α-CROWN on a convex combination of the outputs, by projected steps of fixed length."""
        weights, slopes = state
        lines = with_slopes(slopes)
        value, (on_weights, listed) = jax.value_and_grad(estimate, (0, 1))(weights, list(lines.values()))
        on_lines = dict(zip(lines, listed))
        gain = on_weights - weights @ on_weights
        gain = jnp.where((weights > 0) | (gain > 0), gain, 0)
        moved = jnp.maximum(weights + rate * gain / (abs(gain).max() + TINY), 0)
        turned = []
        for node, slope in zip(relus, slopes):
            on = on_lines[node].lower_slope + on_lines[node].lower_offset * propagator.centre[node.parents[0]]
            turned.append(jnp.clip(slope + rate * jnp.sign(on), 0, 1))
        gaps = [
            (on_lines[node].lower_offset - on_lines[node].upper_offset)
            * (lines[node].upper_offset - lines[node].lower_offset)
            for node in network.activations
        ]
        return (moved / moved.sum(), turned), (value, state, gaps)

    relus = [node for node in network.activations if isinstance(node, Relu)]
    first = jax.nn.one_hot(outputs.argmax(), outputs.size), [layers.lines[node].lower_slope for node in relus]
    values, *steps = lax.scan(step, first, jnp.array(RATES))[1]
    (weights, slopes), gaps = jax.tree.map(lambda each: each[jnp.nanargmax(values)], steps)
    lines = with_slopes(slopes)

    @jax.vmap
    def proved(row: Array) -> tuple[Array, Array, Array]:
        pulled = back_substitute(network, {end: row.reshape(end.shape)}, lines, errors)
        drop = -pulled.offset - region.minimum(pulled.coefficients)
        allowance = rounding.allowance(network, abs(drop), pulled.error)
        return row @ outputs - drop - allowance, pulled.coefficients, drop < allowance

    bounds, coefficients, flat = proved(jnp.concatenate([weights[None], jnp.eye(outputs.size)]))
    bounds = jnp.where(jnp.isfinite(bounds) & jnp.isfinite(coefficients).all(1), bounds, -jnp.inf)
    # A counterexample lies within -bound / |coefficient| of the side at which that bound is least.
    reach = -bounds[:, None] / abs(coefficients) * OUTWARD
    highest = jnp.where(coefficients > 0, jnp.nextafter(lower[None] + reach, jnp.inf), jnp.inf).min(0)
    lowest = jnp.where(coefficients < 0, jnp.nextafter(upper[None] - reach, -jnp.inf), -jnp.inf).max(0)
    corner = jnp.where(coefficients[0] > 0, lower, upper)
    lower, upper = jnp.fmax(lower, lowest), jnp.fmin(upper, highest)

    tried = jnp.stack([outputs.max(), function(parameters, corner).max()])
    tried = jnp.where(jnp.isnan(tried), jnp.inf, tried)
    blame = _blame(network, lines, dict(zip(network.activations, gaps)), down + up)
    scores = (blame / (down + up + TINY) + LINEAR_SHARE * abs(coefficients[0]) + TINY) * (upper - lower)
    return Examined(
        lower=lower,
        upper=upper,
        closed=(bounds > 0).any() | (lower > upper).any(),
        hopeless=flat.all() | ~jnp.isfinite(outputs).all(),
        axis=jnp.where(jnp.isfinite(scores).all(), scores, upper - lower).argmax(),
        point=jnp.where(tried[1] < tried[0], corner, centre),
        value=tried.min(),
    )


def _blame(network: Network, lines: Relaxations, gaps: Values, widths: Array) -> Array:
    """What the relaxations cost the bound, shared out among the inputs as they move each neuron."""
    moves, blame = {network.nodes[0]: jnp.diag(widths)}, jnp.zeros_like(widths)
    for node in network.nodes[1:]:
        given = [moves[parent] for parent in node.parents]
        if isinstance(node, Linear):
            moves[node] = jax.vmap(node.apply)(*given)
        else:
            moves[node] = given[0] * (lines[node].lower_slope + lines[node].upper_slope)[None] / 2
            sizes = abs(given[0]).reshape(len(widths), -1)
            blame += sizes @ (abs(gaps[node]).ravel() / (sizes.sum(0) + TINY))
    return blame
