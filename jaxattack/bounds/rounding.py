"""The allowance for float32 rounding, in our arithmetic and in the model's own.

It follows the usual probabilistic error analysis. With the unit roundoff u = 2⁻²⁴:

1. A sum of n terms is rounded n times, each time by at most u times the partial sum. Whatever the order, no
   partial sum exceeds T = (Σ|term| + |sum|) / 2, and on the way up to T and back their mean square is T² / 3.
   Independent, uniform errors then have a deviation of u √n T / 3.
2. There are two such sums: ours at the centre, and the model's at some point of the region, for which T is
   taken over the whole region. Six deviations of their difference are below 3 u √n T.
3. Equal terms, as in a plain image, are all rounded the same way. That bias is at most u n |sum| / 2 for each
   of the two. So an entry is allowed u (3 √n T + n |sum|).
4. An entry's error reaches a bound through that entry's coefficient in the back-substitution. The errors of
   different entries add in squares.
5. The bound on the change is itself made of sums, mostly of terms of one sign. It is allowed the worst case
   for those: u times the summed lengths of the sums on its way.
"""

import math

import jax.numpy as jnp
from jax import Array, lax

from jaxattack.bounds.activations import Elementwise
from jaxattack.bounds.linear import Linear
from jaxattack.bounds.network import Network
from jaxattack.bounds.nodes import Node, Values
from jaxattack.bounds.regions import Interval

UNIT_ROUNDOFF = 2.0**-24
DEVIATIONS = 3  # times u √n T: step 2
# Roundings' worth of error in two evaluations of an activation; XLA's tanh alone is off by up to 8.
ACTIVATION_ROUNDINGS = 16
CONCRETIZATION_ROUNDINGS = 32  # in the minimum over the region, whose sums XLA adds as a tree


def entry_errors(network: Network, centre: Values, intervals: dict[Node, Interval] | None = None) -> Values:
    """The allowance for each entry of each node that rounds: within `intervals`, or else at the centre."""

    def largest(node: Node) -> Array:
        change = jnp.maximum(-intervals[node][0], intervals[node][1]) if intervals else 0
        return lax.stop_gradient(abs(centre[node]) + change)

    errors = Values()
    for node in network.nodes[1:]:
        if isinstance(node, Elementwise):  # a piecewise one may be spelled as sums that cancel
            terms = largest(node) + (largest(node.parents[0]) if node.knots else 0)
            errors[node] = UNIT_ROUNDOFF * ACTIVATION_ROUNDINGS * terms
        elif isinstance(node, Linear) and node.terms:
            total = abs(centre[node])
            partial = (node.term_sums(*map(largest, node.parents)) + total) / 2
            errors[node] = UNIT_ROUNDOFF * (DEVIATIONS * math.sqrt(node.terms) * partial + node.terms * total)
    return {node: lax.stop_gradient(error) for node, error in errors.items()}


def squared_error(coefficients: Array, errors: Array) -> Array:
    """One node's part in step 4. An infinite entry, such as padding, is harmless if it is not used."""
    return jnp.sum(jnp.where(coefficients == 0, 0, coefficients * errors) ** 2)


def allowance(network: Network, drops: Array, errors: Array) -> Array:
    """What a bound must give up, from how far it `drops` and the `errors` that reach it by step 4."""
    terms = sum(node.terms for node in network.nodes if isinstance(node, Linear))
    return lax.stop_gradient(errors + UNIT_ROUNDOFF * (terms + CONCRETIZATION_ROUNDINGS) * drops)
