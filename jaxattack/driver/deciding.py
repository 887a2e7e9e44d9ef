"""The last stage of `bracket`: branch and bound on the images and radii that are still undecided."""

import math
import time
from collections.abc import Sequence

import numpy as np

from jaxattack.bounds.complete.verifier import Budget, Verifier
from jaxattack.core.box import TINY
from jaxattack.driver.brackets import Bracket
from jaxattack.driver.subject import Subject
from jaxattack.driver.verification import STANDARD_WORK, Verdicts, verify_subject
from jaxsweep.ui.terminal import progress_bar

_FIRST_WORK = STANDARD_WORK / 4  # for each pair in the first sweep: most that can be proved take less
_GROWTH = 4  # from sweep to sweep, so that the repeated work is at most a third
_SETUP_WORK = 2.5e9  # what a pair costs beside CROWN and the search: about a tenth of a core-second
_GROUP = 8  # pairs between two looks at the budget
_PROOFS = {"bounds": "alpha-crown", "branching": "branch-and-bound"}


def decide(
    found: Bracket,
    subject: Subject,
    radii: Sequence[float],
    crown_work: float,
    work: float,
    deadline: float,
    quantize: bool,
    progress: bool,
) -> None:
    """Sweep over the undecided pairs, the most promising first, each sweep with more work for a pair.

    Args:
        crown_work: floating-point operations in one pass of CROWN.
        work: those for all pairs together, unless there is a `deadline`. This default also ends once a group
            of the most promising pairs brings nothing.
    """
    count, timed = len(found.lower), math.isfinite(deadline)
    stuck, each, verifier = np.zeros(count, bool), _FIRST_WORK, Verifier()
    total = deadline - time.monotonic() if timed else 100
    with progress_bar("Branch and bound", total, unit="s" if timed else "%", show=progress) as advance:
        left = math.inf if timed else work
        while (waiting := ~stuck & (_least_undecided(found, radii) > 0)).any():
            while (rows := _most_promising(found, epsilons := waiting * _least_undecided(found, radii))).size:
                if left <= 0 or (start := time.monotonic()) >= deadline:
                    return
                # The kernels work in float32, and a proof must cover the radius as it was given.
                above = np.nextafter(epsilons[rows].astype(np.float32), np.float32(np.inf))
                budget = Budget(work=each, deadline=deadline)
                verdicts = verify_subject(
                    subject.take(rows),
                    above,
                    found.norm,
                    budget,
                    verifier,
                    interruptible=True,
                    quantize=quantize,
                )
                _enter(found, subject, rows, epsilons[rows], verdicts)
                spent = min(verdicts.work.sum() + len(rows) * (crown_work + _SETUP_WORK), left)
                advance(time.monotonic() - start if timed else 100 * spent / work)
                left, waiting[rows] = left - spent, verdicts.status == "proved"
                stuck[rows] = (verdicts.reason == "stuck") | (verdicts.status == "broken")
                if "interrupted" in verdicts.reason:
                    found.interruption = KeyboardInterrupt()
                if found.interruption or (not timed and (verdicts.status == "undecided").all()):
                    return
            each *= _GROWTH


def _least_undecided(found: Bracket, radii: Sequence[float]) -> np.ndarray:
    """For each image (N,), the smallest of `radii` at which it is undecided, or 0."""
    least = np.zeros(len(found.lower))
    for radius in sorted(radii, reverse=True):
        least[found.undecided(radius)] = radius
    return least


def _most_promising(found: Bracket, epsilons: np.ndarray) -> np.ndarray:
    """The group of images whose ε is nearest to the certified radius: the fewest ReLUs are unstable there."""
    rows = np.flatnonzero(epsilons)
    return rows[np.argsort(epsilons[rows] / np.maximum(found.lower[rows], TINY), kind="stable")[:_GROUP]]


def _enter(
    found: Bracket, subject: Subject, rows: np.ndarray, epsilons: np.ndarray, verdicts: Verdicts
) -> None:
    for reason, name in _PROOFS.items():
        proved = (verdicts.status == "proved") & (verdicts.reason == reason)
        found.enter_proofs(rows[proved], epsilons[proved], name)
    broken = verdicts.status == "broken"
    examples, classes = verdicts.adversarial[broken], verdicts.predicted[broken]
    found.enter_examples(rows[broken], subject.images, examples, classes, "branch-and-bound")
