"""A verdict for each image at a given ε, by attacks and branch and bound; and the radii that this narrows."""

import contextlib
import dataclasses
import math
import numbers
import threading
import time
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from typing import Any

import jax
import numpy as np

from jaxattack.attacks.gradient.minimum_norm import MinimumNorm
from jaxattack.attacks.gradient.restarts import RestartPGD
from jaxattack.attacks.loop import CONFIRMED
from jaxattack.bounds.classifier import checked, margins_at
from jaxattack.bounds.complete.verifier import Budget, Decision, Search, Verifier
from jaxattack.bounds.plan import BoundOptions
from jaxattack.bounds.regions import Region
from jaxattack.bounds.search import TOLERANCE
from jaxattack.core.inputs import LEVELS
from jaxattack.core.model import BlackBox, Model
from jaxattack.core.norms import Norm
from jaxattack.driver.attacking import attack_subject
from jaxattack.driver.certification import as_epsilons, boundable
from jaxattack.driver.recheck import BUDGET_ROUNDING, PIXEL_ROUNDING
from jaxattack.driver.scoring import margins_of
from jaxattack.driver.subject import Subject, prepare
from jaxsweep.devices import device_plan
from jaxsweep.errors import InputError
from jaxsweep.ui.terminal import progress_bar

STANDARD_WORK = 5e10  # floating-point operations for one image and ε: about two seconds of a CPU core
FIRST_GAIN = 1.02  # `narrow_radii` first tries this factor, and gives up on an image if even that fails
NARROWINGS = 6  # its tries for each image; they leave a 32nd of the gap to the closest example


@dataclasses.dataclass(frozen=True)
class Verdicts:
    """For each of N images, whether any change within ε alters its class."""

    status: np.ndarray  # "proved", "broken", "undecided" or "misclassified"
    adversarial: np.ndarray  # (N, H, W, C): the example where "broken", else the clean image
    predicted: np.ndarray  # the class of that
    seconds: np.ndarray  # spent on each image, compilation included
    subproblems: np.ndarray  # that branch and bound solved
    work: np.ndarray  # floating-point operations of that, as `verify` counts them
    # What ended the work: "attack", "bounds" or "branching"; if undecided, "limit", "stuck" or "interrupted".
    reason: np.ndarray


def verify(
    model: Model | BlackBox,
    images: Any,
    labels: Any,
    epsilon: Any,
    norm: float = math.inf,
    time_limit: float | None = 30,
    *,
    work: float | None = None,
    memory: int | None = None,
    progress: bool = False,
    interruptible: bool = False,
) -> Verdicts:
    """Prove that no change within `epsilon` alters an image's class, or find one that does.

    Attacks go first, then α-CROWN, then branch and bound on the ReLUs. Pixels stay in [0, 1].

    Args:
        model: A `Model` made of operations that have bounds; any other raises `UnsupportedOperation`.
        images: (N, H, W, C), floats in [0, 1] or uint8.
        labels: (N,) class indices.
        epsilon: The radius in pixel units, () or (N,).
        norm: 1, 2 or `math.inf`.
        time_limit: Seconds for the search on each image, compilation aside; None for no limit.
        work: Floating-point operations for the same. Unlike a time limit, it gives verdicts that repeat.
        memory: Bytes for the arrays of one search.
        progress: Whether to show a progress bar.
        interruptible: Whether Ctrl-C returns the images that are done.

    Returns:
        A status for each image. Every example has been classified again, outside the search.

    >>> import numpy as np, jaxattack as ja
    >>> brighter_than_half = ja.Model(lambda _, images: images.mean((1, 2)) - 0.5)
    >>> ja.verify(brighter_than_half, np.full((2, 2, 2, 1), 0.8), [1, 1], [0.2, 0.4]).status.tolist()
    ['proved', 'broken']
    """
    for name, limit in (("time_limit", time_limit), ("work", work)):
        if limit is not None and not (isinstance(limit, numbers.Real) and float(limit) > 0):
            raise InputError(f"{name} must be a number above 0, or None, not {limit!r}")
    subject, budget = (
        prepare(checked(model), images, labels),
        Budget(time_limit or math.inf, work or math.inf),
    )
    verifier = Verifier(options=BoundOptions(memory=memory))
    return verify_subject(subject, epsilon, norm, budget, verifier, True, progress, interruptible)


def verify_subject(
    subject: Subject,
    epsilon: Any,
    norm: float,
    budget: Budget,
    verifier: Verifier | None = None,
    attack: bool = False,
    progress: bool = False,
    interruptible: bool = False,
    quantize: bool = False,
) -> Verdicts:
    """`verify`, on prepared inputs, in their order. Images not begun by the budget's deadline are left.

    Args:
        budget: For each image.
        verifier: One that was used before compiles less.
        attack: Whether to run `RestartPGD` first.
        quantize: Whether only 8-bit examples count.
    """
    verifier, count, lp = verifier or Verifier(), len(subject.labels), Norm.of(norm)
    boundable(subject, verifier.options)
    epsilons = np.broadcast_to(as_epsilons(epsilon, count), count)
    status, reason = np.where(subject.correct, "undecided", "misclassified"), np.full(count, "", "U11")
    reason[subject.correct] = "interrupted"
    counts = {"seconds": np.zeros(count), "subproblems": np.zeros(count, int), "work": np.zeros(count)}
    found = Verdicts(status, np.array(subject.images), subject.predicted, reason=reason, **counts)
    quantize |= subject.model.whole_levels
    with contextlib.suppress(*[KeyboardInterrupt] * interruptible):
        if attack:
            _attack(found, subject, epsilons, lp, progress)
        _search(found, subject, epsilons, lp, budget, verifier, progress, quantize)
    return found


def _attack(found: Verdicts, subject: Subject, epsilons: np.ndarray, norm: Norm, progress: bool) -> None:
    if not (rows := np.flatnonzero(subject.correct & (epsilons > 0))).size:
        return
    start, method = time.monotonic(), RestartPGD(epsilons[rows], norm.order)  # type: ignore[arg-type]
    result = attack_subject(jax.random.key(0), subject.take(rows), method, progress=progress)
    broken = rows[result.success]
    found.status[broken], found.reason[broken] = "broken", "attack"
    found.adversarial[broken], found.predicted[broken] = (
        result.adversarial[result.success],
        result.predicted[result.success],
    )
    found.seconds[rows] += (time.monotonic() - start) * result.queries / result.queries.sum()
    if result.interruption:
        raise result.interruption


def _search(
    found: Verdicts,
    subject: Subject,
    epsilons: np.ndarray,
    norm: Norm,
    budget: Budget,
    verifier: Verifier,
    progress: bool,
    quantize: bool,
) -> None:
    """Problems are prepared in order, so that their shapes repeat in each run, and searched side by side."""
    model, rows = jax.device_put(subject.model), np.flatnonzero(found.status == "undecided")
    units, streams = (
        np.broadcast_to(subject.scorer.units(subject.logits), len(epsilons)),
        device_plan().streams,
    )
    budget, running = dataclasses.replace(budget, stop=threading.Event()), dict[Future, int]()

    def timed(row: int, search: Search) -> Decision:
        start, decision = time.monotonic(), search(budget)
        found.seconds[row] += time.monotonic() - start
        return decision

    def finish(most: int) -> None:
        while len(running) > most:
            for done in wait(running, return_when=FIRST_COMPLETED).done:
                row = running.pop(done)
                _enter(found, subject, row, done.result(), epsilons[row], norm, quantize)
                advance(1)

    with (
        progress_bar("Verifying", len(rows), unit="images", show=progress) as advance,
        ThreadPoolExecutor(streams) as pool,
    ):
        try:
            for row in rows:
                finish(streams - 1)
                if (start := time.monotonic()) > budget.deadline:
                    found.reason[rows[rows >= row]] = "limit"
                    break
                centre, verifier.slack = subject.images[row][None], -2 * CONFIRMED * float(units[row])
                function = jax.tree_util.Partial(margins_at, model, subject.labels[row])
                search = verifier.prepare(function, centre, _region(centre, epsilons[row], norm))
                found.seconds[row] += time.monotonic() - start
                running[pool.submit(timed, int(row), search)] = int(row)
            finish(0)
        finally:
            budget.stop.set()


@jax.jit(static_argnums=2)
def _region(image: jax.Array, epsilon: jax.Array, norm: Norm) -> Region:
    return Region.around(image, epsilon, norm, True)


def _enter(
    found: Verdicts,
    subject: Subject,
    row: int,
    decision: Decision,
    epsilon: float,
    norm: Norm,
    quantize: bool,
) -> None:
    """Record a decision. An example counts only if it keeps its limits and the model confirms it."""
    found.subproblems[row], found.work[row] = decision.subproblems, decision.work
    found.reason[row] = "limit" if decision.status == "timeout" else "stuck"
    if decision.status == "proved":
        found.status[row], found.reason[row] = "proved", "branching" if decision.subproblems else "bounds"
    if decision.point is None:
        return
    clean, example = subject.images[row][None], np.float32(decision.point).clip(0, 1)
    if quantize:  # towards the clean image, which grows no distance
        steps = (example - clean) * LEVELS
        levels = np.rint(clean * LEVELS) + np.trunc(steps + 1e-3 * np.sign(steps))
        example = (levels / LEVELS).astype(np.float32)
    label = subject.labels[[row]]
    logits = subject.scorer.judge(example, np.arange(1), label)
    wins = margins_of(logits, label) / subject.scorer.units(subject.logits[[row]]) < CONFIRMED
    if wins[0] and norm.distances(clean, example)[0] <= epsilon * (1 + BUDGET_ROUNDING) + PIXEL_ROUNDING:
        found.status[row], found.reason[row] = "broken", "branching" if decision.subproblems else "attack"
        found.adversarial[row], found.predicted[row] = example[0], logits.argmax()


def narrow_radii(
    subject: Subject,
    radii: np.ndarray,
    tries: np.ndarray,
    norm: float,
    options: BoundOptions,
    deadline: float,
    progress: bool,
) -> None:
    """Raise proved `radii` (N,) in place towards the closest examples, and count the `tries`."""
    if not (rows := np.flatnonzero(radii > 0)).size:
        return
    closest = attack_subject(
        jax.random.key(0), subject.take(rows), MinimumNorm(norm), progress=progress, deadline=deadline
    )
    if closest.interruption:
        raise closest.interruption
    budget, verifier = Budget(work=STANDARD_WORK, deadline=deadline), Verifier(options=options)
    lp, failed = Norm.of(norm), np.zeros(len(radii))
    farthest = lp.distances(subject.images[rows], subject.images[rows] < 0.5)  # the box's far corner
    failed[rows] = np.where(closest.success, getattr(closest, lp.column), farthest)
    trials = np.minimum(FIRST_GAIN * radii, (radii + failed) / 2).astype(np.float32)
    for _ in range(NARROWINGS):
        if not (rows := np.flatnonzero((radii > 0) & (failed > (1 + TOLERANCE) * radii))).size:
            return
        verdicts = verify_subject(subject.take(rows), trials[rows], norm, budget, verifier, False, progress)
        proved, broken = verdicts.status == "proved", verdicts.status == "broken"
        radii[rows[proved]], tries[rows] = trials[rows[proved]], tries[rows] + 1
        hopeless = ~broken & (trials[rows] <= np.float32(FIRST_GAIN * 1.001) * radii[rows])
        nearer = np.where(broken, lp.distances(subject.images[rows], verdicts.adversarial), trials[rows])
        failed[rows] = np.where(proved, failed[rows], np.where(hopeless, 0, nearer))
        trials = np.sqrt(radii * failed).astype(np.float32)
