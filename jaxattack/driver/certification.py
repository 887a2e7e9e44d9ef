"""Certified radii and bounds on scores, for any number of images."""

import contextlib
import dataclasses
import functools
import math
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxattack.bounds.classifier import checked, logit_network
from jaxattack.bounds.plan import METHODS, BoundOptions, BoundPlan, make_plan
from jaxattack.bounds.propagation import in_full_precision, is_traced
from jaxattack.bounds.radius import STATUSES, CertifiedRadius, prove
from jaxattack.bounds.regions import Interval, Region, in_pixel_range
from jaxattack.bounds.scores import bound_scores
from jaxattack.core.batching import map_batches
from jaxattack.core.inputs import as_images, as_pixels
from jaxattack.core.model import BlackBox, Model
from jaxattack.core.norms import LINF, Norm
from jaxattack.driver.subject import Subject, prepare
from jaxsweep.devices import blocks_threads, device_plan, round_up, working_bytes
from jaxsweep.errors import InputError

CALL_WORK = 5e10  # floating-point operations in one compiled call on a CPU, between reports of progress
LARGEST_CALL = 64  # images, so that small networks report progress too


@dataclasses.dataclass(frozen=True)
class Certificate:
    """For each image, a `radius` in the `norm` within which no change alters its class."""

    radius: np.ndarray  # ε_NNS, in pixel units
    status: np.ndarray  # a key of `STATUSES`
    evaluations: np.ndarray  # bounds that the search took
    method: str
    norm: float
    inner: str  # how the hidden layers were bounded: "backward", "forward" or "interval"

    @property
    def messages(self) -> dict[str, str]:
        """What each status that occurs means."""
        return {status: message for status, message in STATUSES.items() if status in self.status}


def certify(
    model: Model | BlackBox,
    images: Any,
    labels: Any,
    norm: float = 2,
    *,
    method: str = "crown",
    box: bool = True,
    inner: str = "auto",
    memory: int | None = None,
    batch_size: int | None = None,
    progress: bool = False,
    interruptible: bool = False,
) -> Certificate:
    """The largest radius around each image in which `method` proves that the model keeps the label.

    A new model function, image shape or option compiles again.

    Args:
        model: A `Model` made of operations that have bounds; any other raises `UnsupportedOperation`.
        images: (N, H, W, C), floats in [0, 1] or uint8.
        labels: (N,) class indices.
        norm: 1, 2 or `math.inf`.
        method: "ibp" (intervals), "crown", "tight" (α-CROWN, and SDP-CROWN's offsets in L2), or "complete",
            which raises `tight`'s radius towards the closest example with a fixed amount of `verify`.
        box: Whether to use that pixels lie in [0, 1].
        inner: How hidden layers are bounded: "backward", "forward", "interval", or "auto" to pick by cost.
        memory: Bytes for the working arrays.
        batch_size: The most images worked on at once.
        progress: Whether to show a progress bar.
        interruptible: Whether Ctrl-C returns the images that are done.

    Returns:
        A radius in pixel units and a status for each image.

    >>> import numpy as np, jaxattack as ja
    >>> brighter_than_half = ja.Model(lambda _, images: images.mean((1, 2)) - 0.5)
    >>> ja.certify(brighter_than_half, np.full((1, 2, 2, 1), 0.8), [1], norm=np.inf).radius.round(2)
    array([0.3], dtype=float32)
    """
    subject = prepare(checked(model), images, labels, batch_size)
    return certify_subject(subject, norm, method, box, inner, memory, progress, interruptible)


def certify_subject(
    subject: Subject,
    norm: float,
    method: str = "crown",
    box: bool = True,
    inner: str = "auto",
    memory: int | None = None,
    progress: bool = False,
    interruptible: bool = False,
    deadline: float = math.inf,
) -> Certificate:
    """`certify`, on prepared inputs. Images not begun by `deadline` (`time.monotonic`) stay "interrupted"."""
    model, images, labels = checked(subject.model), subject.images, subject.labels
    if method not in METHODS:
        raise InputError(f"method must be one of {', '.join(METHODS)}, not {method!r}")
    if method == "complete" and not box:
        raise InputError('method="complete" needs the pixel box: leave box=False out, or take "tight"')
    options = BoundOptions("tight" if method == "complete" else method, inner, memory)
    norm = Norm.of(norm).order
    plan = boundable(subject, options)

    radius, evaluations = np.zeros(len(images), np.float32), np.zeros(len(images), np.int32)
    status = np.where(subject.finite, "misclassified", "not_finite")
    rows = np.flatnonzero(subject.correct)
    status[rows] = "interrupted"
    lanes, threads = _side_by_side(plan, options, len(rows), subject.scorer.batch_size)
    room = lanes * int(np.clip(CALL_WORK // max(plan.work * lanes, 1), 1, LARGEST_CALL))

    def arguments(batch: np.ndarray) -> tuple[Any, ...]:
        padded = np.resize(batch, room)
        return model, images[padded], labels[padded], len(batch), Norm.of(norm), box, options, lanes

    def run(batch: np.ndarray) -> np.ndarray:
        if time.monotonic() > deadline:
            return batch
        proofs = _prove_all(*arguments(batch))
        radius[batch], codes, evaluations[batch] = (part[: len(batch)] for part in jax.device_get(proofs))
        status[batch] = np.array(list(STATUSES))[codes]
        return batch

    if rows.size:
        threads = 1 if blocks_threads(_prove_all.trace(*arguments(rows[:1])).jaxpr) else threads
        size = math.ceil(len(rows) / round_up(math.ceil(len(rows) / room), threads))
        with contextlib.suppress(*[KeyboardInterrupt] * interruptible):
            map_batches(run, rows, size, streams=threads, progress="Certifying" * progress)
            if method == "complete":
                from jaxattack.driver.verification import narrow_radii  # it attacks, and attacks certify

                narrow_radii(subject, radius, evaluations, norm, options, deadline, progress)
    return Certificate(radius, status, evaluations, method, norm, plan.inner)


def boundable(subject: Subject, options: BoundOptions) -> BoundPlan:
    """The plan for a subject whose model can be bounded. Raises `InputError` for any other."""
    model = checked(subject.model)
    if subject.scorer.random or subject.scorer.depends_on_batch:
        raise InputError("the model scores an image differently in another call: is it in training mode?")
    return plan_for(model, subject.images.shape[1:], options)


def plan_for(model: Model, shape: tuple[int, ...], options: BoundOptions | None = None) -> BoundPlan:
    """How the model would be bounded on images of `shape` (H, W, C), without compiling anything.

    The result's `inner` is the method for hidden layers, and its `work` their cost for one image and radius,
    in floating-point operations. Raises `UnsupportedOperation` if the model can't be bounded.
    """
    return _planned.trace(model, tuple(shape), options or BoundOptions()).out_info.plan


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class _Planned:
    plan: BoundPlan


@functools.partial(jax.jit, static_argnums=(1, 2))
def _planned(model: Model, shape: tuple[int, ...], options: BoundOptions) -> _Planned:
    return _Planned(make_plan(logit_network(model, shape).network, options))


def _side_by_side(
    plan: BoundPlan, options: BoundOptions, count: int, most: int | None = None
) -> tuple[int, int]:
    """How many of `count` images are bounded at once: under `vmap`, and on threads.

    A CPU is quickest with one image to a core, whose loops then end as soon as that image is done.
    """
    fitting = int(options.memory or working_bytes(None)) // (plan.rows * plan.row_bytes)
    fitting = max(min(fitting, most or fitting), 1)
    if not device_plan().accelerator:
        return 1, max(min(fitting, count, device_plan().streams), 1)
    return min(fitting, 1 << (count - 1).bit_length()), 1


@functools.partial(jax.jit, static_argnums=(4, 5, 6, 7))
@in_full_precision
def _prove_all(
    model: Model,
    images: Array,
    labels: Array,
    count: Array,
    norm: Norm,
    box: bool,
    options: BoundOptions,
    lanes: int,
) -> CertifiedRadius:
    """Proofs for the first `count` images. What depends only on the weights is done once."""
    classifier = logit_network(model, images.shape[1:])
    one = functools.partial(prove, classifier, make_plan(classifier.network, options), norm=norm, box=box)

    def group(number: Array, found: CertifiedRadius) -> CertifiedRadius:
        some = [lax.dynamic_slice_in_dim(array, number * lanes, lanes) for array in (images, labels)]
        proofs = jax.vmap(one)(*some) if lanes > 1 else one(*(array[0] for array in some))
        return jax.tree.map(
            lambda whole, part: lax.dynamic_update_slice_in_dim(
                whole, part.reshape(lanes).astype(whole.dtype), number * lanes, 0
            ),
            found,
            proofs,
        )

    blank = CertifiedRadius(*(jnp.zeros(len(images), dtype) for dtype in (jnp.float32, jnp.int32, jnp.int32)))
    return lax.fori_loop(0, -(-count // lanes), group, blank)


def as_epsilons(epsilon: Any, count: int) -> Any:
    """One radius, or one for each of `count` images, as float32."""
    if np.shape(epsilon) not in ((), (count,)):
        raise InputError(f"epsilon must be one number or one an image, ({count},), not {np.shape(epsilon)}")
    if is_traced(epsilon):
        return epsilon.astype(jnp.float32)
    given = np.asarray(epsilon)
    if given.dtype.kind not in "uif" or not (np.isfinite(given) & (given >= 0)).all():
        raise InputError(f"epsilon must be finite and at least 0, not {given}")
    return given.astype(np.float32)


def score_bounds(
    model: Model,
    images: Any,
    epsilon: Any,
    norm: float = 2,
    *,
    method: str = "crown",
    box: bool = True,
    logits: bool = False,
    inner: str = "auto",
    memory: int | None = None,
) -> Interval:
    """Lower and upper bounds (N, outputs) on `model(images)` within `epsilon`, one number or one an image.

    They can be differentiated, in reverse mode, with respect to the images, `epsilon` and the parameters.
    Under `jit`, an image outside [0, 1] or a negative `epsilon` can't be refused, and gets NaN.

    Args:
        images: (N, H, W, C), floats in [0, 1] or uint8.
        epsilon: The radius in pixel units, () or (N,). It is traced.
        logits: Whether to bound what goes into a final softmax or sigmoid.
        model, norm, method, box, inner, memory: As for `certify`.
    """
    model = checked(model)
    images = as_pixels(images) if is_traced(images) else as_images(images, model.input_shape)
    epsilons = jnp.broadcast_to(as_epsilons(epsilon, len(images)), len(images))
    return _score_bounds(
        model, images, epsilons, Norm.of(norm), box, logits, BoundOptions(method, inner, memory)
    )


@functools.partial(jax.jit, static_argnums=(3, 4, 5, 6))
@in_full_precision
def _score_bounds(
    model: Model,
    images: Array,
    epsilons: Array,
    norm: Norm,
    box: bool,
    logits: bool,
    options: BoundOptions,
) -> Interval:
    classifier = logit_network(model, images.shape[1:])
    plan = make_plan(classifier.network, options, differentiable=True)

    def one(image: Array, epsilon: Array) -> Interval:
        ends = bound_scores(classifier, plan, image, Region.around(image[None], epsilon, norm, box), logits)
        valid = (in_pixel_range(image) | (not box)) & (epsilon >= 0)  # traced ones have not been checked
        return jnp.where(valid, ends[0], jnp.nan), jnp.where(valid, ends[1], jnp.nan)

    if plan.method == "ibp" and norm is LINF:  # no loop to end early, and a training step needs whole batches
        lanes = int(options.memory or working_bytes(None)) // (
            2 * classifier.network.nodes[-1].size * plan.row_bytes
        )
        return lax.map(
            lambda pair: one(*pair), (images, epsilons), batch_size=min(max(lanes, 1), len(images))
        )
    return _map(one, plan, options, images, epsilons)


def _map(
    function: Callable[..., Interval], plan: BoundPlan, options: BoundOptions, *arrays: Array
) -> Interval:
    lanes, _ = _side_by_side(plan, options, len(arrays[0]))
    return lax.map(lambda entries: function(*entries), arrays, batch_size=lanes if lanes > 1 else None)
