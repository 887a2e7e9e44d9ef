"""Batched depth-first branch and bound on ReLUs, as one compiled loop over a stack of fixed size.

The ReLU that is split is the one whose upper line's intercept costs the bound most (as in BaBSR, Bunel et al.
2020), weighted by its pseudo-cost: how much of that estimate its earlier splits really gained.
"""

import functools
import itertools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxattack.bounds.complete import dual
from jaxattack.bounds.complete.dual import TINY, PrimalDual
from jaxattack.bounds.complete.packing import Packed
from jaxattack.bounds.propagation import in_full_precision

STEPS = 3  # for each subproblem; eight take twice as long, and save a tenth to a fifth of the tree
PRIOR_SPLITS = 3  # a pseudo-cost starts from the average, with the weight of this many splits
WORSE_SIDE, BETTER_SIDE = 0.25, 0.6  # the powers in which the pseudo-costs of a split's two sides count
FIRST_LAYER_WEIGHT = 0.3  # rising to 1 for the last: an early split gains less than its intercept promises
RETRIES = 200  # rounds for a subproblem with no split left, whose dual is that of a plain linear programme
RETRY_HALVING = 25  # after so many of them, its steps are half as long
RESERVE = 8  # in the last eighth of the stack one subproblem is taken at a time, so that it grows slowly


class Branch(NamedTuple):
    """What sets a subproblem apart from its parent."""

    output: Array  # that is to be proved positive
    neuron: Array  # that is split, numbered through all layers; -1 for none
    side: Array
    bound: Array  # the parent's
    estimate: Array  # of the gain
    retries: Array


class Tree(NamedTuple):
    """The open subproblems, and what has been learnt from the closed ones."""

    iterates: Array  # (capacity, floats): each one's parent's
    branches: Branch  # (capacity,)
    size: Array
    pseudo_costs: Array  # (sides, neurons, 2): the summed gains, and the summed estimates of them
    solved: Array  # subproblems so far
    abandoned: Array  # those that could be neither closed nor split
    changes: Array  # (batch, inputs): the solutions of the last batch
    outputs: Array  # (batch,): what they minimise
    bounds: Array  # (batch,)


def _flat(iterate: PrimalDual) -> Array:
    # Fused with its neighbours, the transposition takes a quarter of the whole search.
    return lax.optimization_barrier(lax.optimization_barrier(jnp.concatenate(jax.tree.leaves(iterate))).T)


@functools.partial(jax.jit, static_argnums=3)
def plant(roots: PrimalDual, outputs: Array, bounds: Array, capacity: int) -> Tree:
    """A tree of those of a batch of roots whose bounds are not positive, the lowest on top."""
    batch, order = len(outputs), jnp.argsort(jnp.where(bounds > 0, jnp.inf, -bounds))
    none = jnp.zeros(batch, jnp.int32)
    roots_only = _flat(roots), Branch(outputs, none - 1, 0.0 * none, bounds, 0.0 * none, retries=none)
    iterates, branches = jax.tree.map(
        lambda rows: jnp.zeros((capacity, *rows.shape[1:]), rows.dtype).at[:batch].set(rows[order]),
        roots_only,
    )
    pseudo_costs, zero = jnp.zeros((2, sum(map(len, roots.sides)), 2)), jnp.int32(0)
    size = jnp.sum(~(bounds > 0), dtype=jnp.int32)
    return Tree(iterates, branches, size, pseudo_costs, zero, zero, roots.change.T, outputs, bounds)


@functools.partial(jax.jit, donate_argnums=1)
@in_full_precision
def grow(problem: Packed, tree: Tree, rounds: Array) -> Tree:
    """Bound and split a batch from the top of the stack, `rounds` times or until it is empty or full."""

    def unfinished(state: tuple[Array, Tree]) -> Array:
        return (state[0] < rounds) & (state[1].size > 0) & (state[1].size < len(tree.iterates))

    start = jnp.array(0), tree
    return lax.while_loop(unfinished, lambda state: (state[0] + 1, _round(problem, state[1])), start)[1]


def _round(problem: Packed, tree: Tree) -> Tree:
    batch, capacity = len(tree.outputs), len(tree.iterates)
    first = jnp.maximum(tree.size - batch, 0)
    kept = jnp.maximum(tree.size - jnp.clip(capacity - capacity // RESERVE - tree.size, 1, batch), 0)
    live = (first + jnp.arange(batch) >= kept) & (first + jnp.arange(batch) < tree.size)
    rows, branch = jax.tree.map(lambda stack: lax.dynamic_slice_in_dim(stack, first, batch), tree[:2])

    *hidden, last = problem.layers
    objective = [jnp.zeros((len(layer.bias), batch)) for layer in hidden]
    objective.append(jax.nn.one_hot(branch.output, len(last.bias), axis=0))
    scale = 1 / (1 + branch.retries / RETRY_HALVING)
    found = dual.solve(problem, _children(problem, rows, branch), objective, STEPS, dual.WARM, scale)
    bound = jnp.maximum(found.bound, branch.bound)

    seen = jnp.stack([bound - branch.bound, branch.estimate], 1)
    counts = (live & (branch.neuron >= 0) & jnp.isfinite(seen).all(1))[:, None]
    pseudo_costs = tree.pseudo_costs.at[(branch.side > 0).astype(int), branch.neuron].add(
        jnp.where(counts, seen, 0)
    )
    neuron, estimate = _best_split(problem, found, pseudo_costs, tree.solved)

    leaf, still_open = neuron < 0, live & ~(bound > 0)
    abandoned = still_open & leaf & (branch.retries >= RETRIES)
    children = jnp.where(still_open & ~abandoned, 2 - leaf, 0)
    place = kept + jnp.cumsum(children) - children
    stacks, rows = tree[:2], _flat(found.iterate)
    for number, side in enumerate((-1.0, 1.0)):
        child = Branch(branch.output, neuron, jnp.full(batch, side), bound, estimate, branch.retries + leaf)
        places = jnp.where(children > number, place + number, capacity)
        stacks = jax.tree.map(
            lambda old, new, at=places: old.at[at].set(new, mode="drop"), stacks, (rows, child)
        )
    return Tree(
        iterates=stacks[0],
        branches=stacks[1],
        size=(kept + children.sum()).astype(jnp.int32),
        pseudo_costs=pseudo_costs,
        solved=tree.solved + live.sum(dtype=jnp.int32),
        abandoned=tree.abandoned + abandoned.sum(dtype=jnp.int32),
        changes=found.iterate.change.T,
        outputs=branch.output,
        bounds=jnp.where(live, bound, jnp.inf),
    )


def _children(problem: Packed, rows: Array, branch: Branch) -> PrimalDual:
    """The parents' iterates, each with one more split, whose multiplier starts at 0."""
    leaves, structure = jax.tree.flatten(jax.eval_shape(lambda: dual.initial(problem, 1)))
    parent = jax.tree.unflatten(structure, lax.split(rows.T, [len(leaf) for leaf in leaves]))
    ends = np.cumsum([0, *map(len, parent.sides)])
    split = [
        jnp.arange(first, last)[:, None] == branch.neuron[None] for first, last in itertools.pairwise(ends)
    ]
    sides = [jnp.where(here, branch.side[None], side) for here, side in zip(split, parent.sides)]
    return parent._replace(sides=sides, duals=[jnp.where(here, 0, d) for here, d in zip(split, parent.duals)])


def _best_split(
    problem: Packed, found: dual.Solution, pseudo_costs: Array, solved: Array
) -> tuple[Array, Array]:
    """For each subproblem, the neuron to split, or -1 if none is left; and the estimate of the gain."""
    estimates, weights = [], []
    layer_weights = np.linspace(1, FIRST_LAYER_WEIGHT, len(found.coefficients))[::-1]
    for layer, side, on_h, weight in zip(
        problem.layers, found.iterate.sides, found.coefficients, layer_weights
    ):
        intercept = dual.relaxation(layer, side, side).upper_offset
        # A ReLU that costs nothing now may yet be needed to close the branch.
        estimate = jnp.fmax(-on_h, 1e-6) * intercept
        estimates.append(jnp.where((side == 0) & dual.splittable(layer), estimate, -1))
        weights.append(jnp.full(len(side), weight))
    gains, estimated = pseudo_costs.sum((0, 1)) + TINY
    prior = PRIOR_SPLITS * estimated / (solved + 1)
    ratios = (pseudo_costs[..., 0] / prior + gains / estimated + 1e-6) / (pseudo_costs[..., 1] / prior + 1)
    factors = jnp.concatenate(weights) * ratios.min(0) ** WORSE_SIDE * ratios.max(0) ** BETTER_SIDE
    each = jnp.concatenate(estimates)
    neuron = (each * factors[:, None]).argmax(0).astype(jnp.int32)
    estimate = jnp.take_along_axis(each, neuron[None], 0)[0]
    return jnp.where(estimate >= 0, neuron, -1), estimate
