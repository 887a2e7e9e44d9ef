"""Bounds on any function over a box of inputs, as verification problems pose them."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxattack.bounds.network import build
from jaxattack.bounds.plan import BoundOptions, make_plan
from jaxattack.bounds.propagation import in_full_precision, is_traced
from jaxattack.bounds.regions import Interval, Region
from jaxattack.bounds.scores import both_bounds
from jaxattack.core.graph import trace
from jaxsweep.errors import InputError


def output_bounds(
    function: Callable[[Array], Array],
    lower: Any,
    upper: Any,
    specification: Any = None,
    *,
    method: str = "crown",
    inner: str = "auto",
    memory: int | None = None,
) -> Interval:
    """Lower and upper bounds on `function(x)` for all x with lower ≤ x ≤ upper, in the result's shape.

    Pure and differentiable.

    Args:
        function: From one array to one array. As under `jit`, a new function compiles again and what it
            captures is fixed; the arguments of a `jax.tree_util.Partial` are traced.
        lower, upper: The box, in the input's shape.
        specification: (rows, outputs). Bound `specification @ function(x).ravel()` instead, which is tighter
            than combining bounds afterwards.
        method, inner, memory: As for `certify`.

    >>> import jax, jaxattack as ja
    >>> lower, upper = ja.output_bounds(lambda x: jax.nn.relu(x[0] - x[1]), [0, 0], [2, 1])
    >>> round(float(upper), 3)
    2.0
    """
    options = BoundOptions(method, inner, memory)
    if not callable(function):
        raise InputError(f"function must be callable, not {type(function).__name__}")
    if np.shape(lower) != np.shape(upper) or not np.size(lower):
        came = f"{np.shape(lower)} and {np.shape(upper)}"
        raise InputError(f"lower and upper must have the input's shape, not {came}")
    if not (is_traced(lower) or is_traced(upper)):
        low, high = np.asarray(lower, float), np.asarray(upper, float)
        if (wrong := np.flatnonzero(~(np.isfinite(low) & np.isfinite(high) & (low <= high)))).size:
            came = f"entry {wrong[0]} runs from {low.flat[wrong[0]]} to {high.flat[wrong[0]]}"
            raise InputError(f"the box must be finite with lower ≤ upper, but {came}")
    if jax.tree.leaves(function) == [function]:
        function = jax.tree_util.Partial(function)
    rows = None if specification is None else jnp.asarray(specification, float)
    return _output_bounds(function, jnp.asarray(lower, float), jnp.asarray(upper, float), rows, options)


@functools.partial(jax.jit, static_argnums=4)
@in_full_precision
def _output_bounds(
    function: Any, lower: Array, upper: Array, rows: Array | None, options: BoundOptions
) -> Interval:
    graph = trace(function, lower, inline_all=True)
    network = build(graph, graph.output)
    outputs = network.nodes[-1].size
    if rows is not None and (rows.shape[-1:] != (outputs,) or not rows.size):
        wanted = f"shape (rows, {outputs}), one column an output"
        raise InputError(f"specification must have {wanted}, not {rows.shape}")
    centre = jnp.clip(lower / 2 + upper / 2, lower, upper)
    region = Region(jnp.max(upper - lower), centre - lower, upper - centre)
    plan = make_plan(network, options, differentiable=True)
    matrix = jnp.eye(outputs) if rows is None else rows.reshape(-1, outputs)
    low, high = both_bounds(network, plan, centre, matrix, region)
    shape = graph.output.shape if rows is None else rows.shape[:-1]
    valid = (lower <= upper).all()  # traced ends have not been checked
    return jnp.where(valid, low, jnp.nan).reshape(shape), jnp.where(valid, high, jnp.nan).reshape(shape)
