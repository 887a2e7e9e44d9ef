"""Both ends of each image's distance to a misclassification: attacks, bounds, and the order of the two."""

import math
import numbers
import sys
import time
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
from jax import Array

from jaxattack.attacks.gradient.minimum_norm import MinimumNorm
from jaxattack.attacks.score.square import Square
from jaxattack.bounds.classifier import checked
from jaxattack.bounds.nodes import UnsupportedOperation
from jaxattack.bounds.plan import METHODS, BoundPlan
from jaxattack.core.model import BlackBox, Model
from jaxattack.core.norms import Norm
from jaxattack.driver.brackets import Bracket
from jaxattack.driver.certification import certify_subject, plan_for
from jaxattack.driver.deciding import decide
from jaxattack.driver.portfolio import Portfolio
from jaxattack.driver.results import STATUSES
from jaxattack.driver.scoring import Scorer
from jaxattack.driver.subject import Subject, prepare
from jaxsweep.devices import Devices, device_plan
from jaxsweep.errors import InputError

_SLOW_IMAGE, _SLOW_RUN = 1.0, 120.0  # estimated seconds; past both, "auto" settles for cheaper bounds
_PROBED = 2  # images on which interval bounds are tried, to see whether they are of any use
_USEFUL = 0.01  # of the distance to an example; a smaller certified radius tells nothing
_BOUNDS_SHARE = 0.5  # of the time that is left, so that the attacks after them get their turn
_BRANCHING = 20.0  # estimated seconds of branch and bound, unless a time limit buys more
_PASSES = 600  # forward passes that the attacks on an image are worth, as a rule


def bracket(
    key: Array,
    model: Model | BlackBox,
    images: Any,
    labels: Any,
    norm: float = 2,
    *,
    method: str | None = "auto",
    steps: int | None = None,
    queries: int = 1000,
    radii: Sequence[float] = (),
    batch_size: int | None = None,
    quantize: bool = False,
    progress: bool = False,
    time_limit: float | None = None,
    surrogate: Model | None = None,
    devices: Devices = None,
) -> Bracket:
    """Search for each image's closest example with a portfolio of attacks, and certify a radius around it.

    Args:
        key, model, images, labels, batch_size, quantize, progress, devices: as in `attack`.
        norm: 1, 2 or `math.inf`.
        method: one of `certify`'s; "none" or None for no bounds; or "auto", which is CROWN where that is
            affordable, else CROWN on interval bounds, and nothing where those prove nothing useful. After
            CROWN, "auto" spends a fixed amount of branch and bound on what is undecided at `radii`.
        steps: gradients an image for the first search, by `MinimumNorm`: 40, or 100 in L1.
        queries: for each image and radius, in attacks that see only scores.
        radii: sizes of change, in pixel units, that matter most: the attacks work hardest to pass them.
        time_limit: seconds after which no further work begins. A compilation under way is finished.
            Branch and bound uses all that the other stages leave.
        surrogate: another `Model` of the same images and classes, from which examples are transferred.

    Returns:
        A `Bracket`, with distances in pixel units. What could not be done is listed in its `missing`. After
        Ctrl-C it warns, and returns what is finished.
    """
    Norm.of(norm)
    subject = prepare(model, images, labels, batch_size, devices).probed()
    found = bracket_subject(
        key, subject, norm, method, steps, queries, radii, quantize, progress, time_limit, surrogate
    )
    warn_if_interrupted(found)
    return found


def warn_if_interrupted(found: Bracket) -> None:
    if found.interruption is not None:
        warnings.warn(f"stopped by {found.interruption!r}: the brackets are unfinished", stacklevel=3)


def bracket_subject(
    key: Array,
    subject: Subject,
    norm: float = 2,
    method: str | None = "auto",
    steps: int | None = None,
    queries: int = 1000,
    radii: Sequence[float] = (),
    quantize: bool = False,
    progress: bool = False,
    time_limit: float | None = None,
    surrogate: Model | None = None,
) -> Bracket:
    """`bracket`, on inputs that are prepared already. An interruption is only recorded, in the result."""
    _check(method, radii, time_limit)
    other = None if surrogate is None else _surrogate_scorer(subject, surrogate)
    MinimumNorm(norm, steps), Square(queries=queries)  # these check the rest, before any work is done
    deadline = math.inf if time_limit is None else time.monotonic() + time_limit
    found = Bracket.unexamined(norm, subject)
    found.notes.extend(subject.notes)
    attacks = Portfolio(key, subject, found, tuple(radii), steps, queries, quantize, progress, deadline)
    try:
        if isinstance(subject.model, BlackBox):
            name = subject.model.name or "The model"
            found.missing.append(
                f"{name} gives only scores, no bounds and no gradients: nothing is certified."
            )
        else:
            if progress:
                _print_estimate(subject)
            attacks.closest()
            _certify(found, subject, method, radii, progress, deadline)
            attacks.restarts()
        if other is not None:
            attacks.transfer(other)
        attacks.scores()
        if (
            method in ("auto", "complete")
            and found.bound_method in ("crown", "complete")
            and not found.interruption
        ):
            _branch(found, subject, radii, deadline, quantize, progress)
    except KeyboardInterrupt as interruption:
        found.interruption, found.attacks_finished = interruption, False
    if not found.attacks_finished:
        cause = "Ctrl-C" if found.interruption else "The time limit"
        found.missing.append(f"{cause} cut the attacks short: a full run may find more and closer examples.")
    for status, count in zip(*np.unique(found.status[np.isnan(found.upper)], return_counts=True)):
        found.missing.append(f"{count} images got no fair attack: {STATUSES[status]}.")
    return found


def _check(method: Any, radii: Any, time_limit: Any) -> None:
    if method not in (None, "none", "auto", *METHODS):
        raise InputError(f"method must be auto, none or one of {', '.join(METHODS)}, not {method!r}")
    if not all(isinstance(radius, numbers.Real) and 0 <= float(radius) < math.inf for radius in radii):
        raise InputError(f"radii must be finite and at least 0, not {radii!r}")
    if time_limit is not None and not (isinstance(time_limit, numbers.Real) and float(time_limit) > 0):
        raise InputError(f"time_limit must be a number of seconds above 0, not {time_limit!r}")


def _surrogate_scorer(subject: Subject, surrogate: Any) -> Scorer:
    if not isinstance(surrogate, Model):
        raise InputError(f"surrogate must be a Model, which has gradients, not {type(surrogate).__name__}")
    rows = slice(subject.scorer.batch_size)
    other = prepare(surrogate, subject.images[rows], 0 * subject.labels[rows])
    if (theirs := other.logits.shape[1]) != (ours := subject.logits.shape[1]):
        raise InputError(f"the surrogate has {theirs} classes, but the model has {ours}")
    return other.scorer


def _print_estimate(subject: Subject) -> None:
    """From the time of one batch, which is compiled already."""
    rows, start = np.arange(min(len(subject.labels), subject.scorer.batch_size)), time.monotonic()
    subject.scorer.logits(subject.images, rows)
    seconds = _PASSES * subject.correct.sum() * (time.monotonic() - start) / len(rows)
    print(f"Attacks: roughly {_duration(seconds)}, and compilation.", file=sys.stderr)


def _plan(subject: Subject) -> BoundPlan:
    return plan_for(checked(subject.model), subject.images.shape[1:])


def _flops(subject: Subject) -> float:
    devices = subject.scorer.devices
    return device_plan(devices).flops * len(devices or [None])


def _duration(seconds: float) -> str:
    return f"{seconds / 60:,.0f} minutes" if seconds > 120 else f"{max(seconds, 1):.0f} s"


def _certify(
    found: Bracket,
    subject: Subject,
    method: str | None,
    radii: Sequence[float],
    progress: bool,
    deadline: float,
) -> None:
    if method in (None, "none"):
        found.missing.append("Bounds were not asked for: nothing is certified.")
        return
    if subject.scorer.random or subject.scorer.depends_on_batch:
        found.missing.append("Bounds need scores that depend on the image alone: nothing is certified.")
        return
    try:
        _plan(subject)  # only traces, and names what has no bounds
        if found.interruption or (left := deadline - time.monotonic()) <= 0:
            found.missing.append("The run ended before the bounds: nothing is certified.")
            return
        deadline = time.monotonic() + _BOUNDS_SHARE * left
        inner = _affordable_inner(found, subject, radii, progress) if method == "auto" else "auto"
        if inner is None:
            return
        method = "crown" if method == "auto" else method
        certificate = certify_subject(
            subject, found.norm, method, inner=inner, progress=progress, interruptible=True, deadline=deadline
        )
    except UnsupportedOperation as error:
        found.missing.append(f"Nothing is certified: {error}")
        return
    found.bound_method = "crown-ibp" if method == "crown" and certificate.inner == "interval" else method
    rows = np.flatnonzero(found.correct)
    found.enter_proofs(rows, certificate.radius[rows], found.bound_method)
    if "interrupted" in certificate.status and time.monotonic() < deadline:
        found.interruption = KeyboardInterrupt()
    for status, message in certificate.messages.items():
        if status not in ("certified", "misclassified"):
            found.missing.append(f"Bounds on {np.sum(certificate.status == status)} images: {message}")


def _affordable_inner(found: Bracket, subject: Subject, radii: Sequence[float], progress: bool) -> str | None:
    """How CROWN should bound the hidden layers; None if what is affordable would prove nothing useful."""
    plan, rows = _plan(subject), np.flatnonzero(found.correct)
    each = plan.work / _flops(subject)
    if not rows.size or (plan.inner != "interval" and (each <= _SLOW_IMAGE or each * len(rows) <= _SLOW_RUN)):
        if progress:
            print(f"Bounds: roughly {_duration(each * len(rows))}, and compilation.", file=sys.stderr)
        return "auto"
    why = "The network is too large for full CROWN"
    if plan.inner != "interval":
        why = f"Full CROWN (--method crown) would take about {_duration(each * len(rows))}"
    if progress:
        print(f"{why}. Trying interval bounds.", file=sys.stderr)
    rows = rows[np.argsort(-found.upper[rows])[:_PROBED]]  # the most robust
    radius = certify_subject(subject.take(rows), found.norm, "ibp").radius
    if (radius < np.fmin(_USEFUL * found.upper[rows], min(filter(None, radii), default=math.inf))).all():
        found.missing.append(f"{why}, and intervals prove only {radius.max():.1g}: bounds were skipped.")
        return None
    found.missing.append(f"{why}, so the hidden layers got interval bounds, which are far looser.")
    return "interval"


def _branch(
    found: Bracket, subject: Subject, radii: Sequence[float], deadline: float, quantize: bool, progress: bool
) -> None:
    def pairs() -> int:
        return sum(int(found.undecided(radius).sum()) for radius in radii)

    plan, work = _plan(subject), _BRANCHING * _flops(subject)
    if not pairs() or plan.inner != "backward":  # a deeper network has too many unstable neurons to split
        return
    if progress:
        print(f"Branch and bound on {pairs():,} undecided pairs of image and ε.", file=sys.stderr)
    decide(found, subject, radii, plan.work, work, deadline, quantize, progress)
    if pairs() and deadline == math.inf:
        found.missing.append(
            f"{pairs():,} pairs of image and ε are undecided: --time-limit buys more branch and bound."
        )
