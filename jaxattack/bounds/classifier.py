"""A classifier as bounds see it: a network up to its logits, and its margins as rows of coefficients."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxattack.bounds.network import Network, build
from jaxattack.core.graph import Graph, Value, find_logits, trace
from jaxattack.core.model import BlackBox, Model, as_scores
from jaxsweep.errors import InputError


class LogitNetwork(NamedTuple):
    """A model, cut before its final softmax or sigmoid."""

    network: Network  # of a batch of one image
    head: str  # what turns the network's output into the model's scores: see `find_logits`
    threshold: float  # above which a single score means class 1

    def margins(self, label: Array, logits: Array) -> tuple[Array, Array]:
        """The label's margin over each other class, as rows (rivals, outputs) and as values.

        A label that is no class has no margin.
        """
        rows, classes = _margin_rows(label, len(logits)), len(logits)
        if classes == 1:
            margins = rows[0] * (logits - self.threshold)
        else:
            margins = logits[label] - logits[rows.argmin(1)]
        return rows, jnp.where((label >= 0) & (label < max(classes, 2)), margins, -jnp.inf)


def _margin_rows(label: Array, classes: int) -> Array:
    if classes == 1:
        return jnp.where(label == 1, 1, -1).astype(float).reshape(1, 1)
    rivals = jnp.arange(classes - 1) + (jnp.arange(classes - 1) >= label)
    return jax.nn.one_hot(label, classes)[None] - jax.nn.one_hot(rivals, classes)


def _cut(model: Model, image: Array) -> tuple[Graph, Value, str, float]:
    """The model's graph, its logits, and a `LogitNetwork`'s head and threshold."""
    graph = trace(functools.partial(model.apply, model.params), image, inline_all=True)
    jax.eval_shape(lambda scores: as_scores(scores, 1), jax.ShapeDtypeStruct(graph.output.shape, jnp.float32))
    head, logits = find_logits(graph.output)
    return graph, logits, head, 0.5 if model.probabilities and not head else 0.0


def logit_network(model: Model, shape: tuple[int, ...]) -> LogitNetwork:
    """The model on images of `shape` (H, W, C). Raises `UnsupportedOperation` if it can't be bounded."""
    graph, logits, head, threshold = _cut(model, jnp.zeros((1, *shape), jnp.float32))
    return LogitNetwork(build(graph, logits), head, threshold)


def margins_at(model: Model, label: Array, image: Array) -> Array:
    """The label's margins (rivals,) for a batch of one image, as a function that bounds can read."""
    graph, value, _, threshold = _cut(model, image)
    logits = jnp.ravel(graph.evaluate(image, value))
    return _margin_rows(label, len(logits)) @ (logits - threshold if len(logits) == 1 else logits)


def checked(model: Model | BlackBox) -> Model:
    """The model, if bounds can read its operations."""
    if isinstance(model, BlackBox):
        raise InputError(
            f"bounds need a Model's operations, and {model.name or 'a BlackBox'} gives only scores"
        )
    if not isinstance(model, Model):
        raise InputError(f"bounds need a Model, whose operations they can read, not a {type(model).__name__}")
    if model.key is not None:
        raise InputError("bounds need a model whose scores are fixed, and this one is random")
    return model
