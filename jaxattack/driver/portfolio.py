"""The attacks of `bracket`, in order. Each stage works on the images and radii that are still undecided."""

import dataclasses
import math
import time
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax import Array

from jaxattack.attacks.base import Attack
from jaxattack.attacks.gradient.minimum_norm import MinimumNorm
from jaxattack.attacks.gradient.restarts import RestartPGD
from jaxattack.attacks.score.sparse_rs import SparseRS
from jaxattack.attacks.score.square import Square
from jaxattack.core.model import BlackBox, Model
from jaxattack.core.norms import L1, Norm
from jaxattack.driver.attacking import attack_subject
from jaxattack.driver.brackets import AT_RADIUS, Bracket
from jaxattack.driver.results import AttackResult
from jaxattack.driver.subject import Subject

_CLOSER = 0.85  # a search for a closer example tries this share of the distance so far,
_CLOSER_STEPS, _CLOSER_ROUNDS = 12, 8  # with so many gradients, and again after each success
_MISLED = 0.05  # where restarts break this share of what `MinimumNorm` left, and two at least, the loss is rough,
_ROUGH_EFFORT = 3.0  # and what still stands gets this much more
_PROBED, _LEAST_QUERIES = 8, 200  # the least images and queries with which gradients are checked against scores
_QUERIES_A_GRADIENT = 0.5  # that check's budget: about a fifth of the time that the gradients took
_BEATEN = 0.25  # the share of probed images on which scores must get nearer for gradients to count as masked
_MASKED_QUERIES = 5  # times `queries`, when they do: AutoAttack's 5,000 by default
_RUNGS = 9  # radii, each half the one before, for images that have no example at all
_MOST_PIXELS = 64  # for Sparse-RS, whose state grows with them
_TRANSFER_STEPS, _NEVER = 70, 1e9  # a transferred example should be as confident as it can be


@dataclasses.dataclass
class Portfolio:
    """Lowers `found.upper`, and above all past each of `radii`."""

    key: Array
    subject: Subject
    found: Bracket
    radii: Sequence[float]
    steps: int | None
    queries: int
    quantize: bool
    progress: bool
    deadline: float

    def __post_init__(self) -> None:
        self.norm, self.calls, self.gradients = Norm.of(self.found.norm), 0, 0
        self.searched = self.subject.quantized() if self.quantize or self.subject.model.whole_levels else self.subject
        self.margins = np.full(len(self.subject.labels), np.inf)  # that gradients left, at each `next_radii`
        self.widest = 0.5 * self.norm.diagonal(self.subject.images[0].size)  # every entry moves by half its range

    def next_radii(self) -> np.ndarray:
        """For each image (N,), the largest of `radii` at which it is undecided, or 0."""
        radii = np.zeros(len(self.found.upper))
        for radius in sorted(self.radii):
            radii[self.found.undecided(radius)] = radius
        return radii

    def closest(self) -> None:
        """A first example for every image."""
        self._run("minimum-norm", self.found.correct, lambda _: MinimumNorm(self.norm.order, self.steps, smooth=True))

    def restarts(self) -> None:
        """Gradients at fixed radii: a little below each distance so far, and then at the radii asked for."""
        found, before = self.found, self.next_radii()
        self._descend(found.correct & ~np.isfinite(found.upper), np.full(len(before), self.widest), steps=_CLOSER_STEPS)
        self._closer(found.success)
        self._pass_radii(1.0)
        broken = (before > 0) & ~found.undecided(before)
        if broken.sum() >= max(_MISLED * np.count_nonzero(before), 2):
            self._pass_radii(_ROUGH_EFFORT)

    def transfer(self, surrogate: Model) -> None:
        """Examples that are made on `surrogate` and judged on the model."""

        def method(radii: np.ndarray) -> Attack:
            return RestartPGD(radii, self.norm.order, _TRANSFER_STEPS, confidence=_NEVER)  # type: ignore[arg-type]

        before, left = self.next_radii(), self.found.correct.copy()
        for radius in self._ladder(~self.found.success):
            asked = left & self.found.undecided(radius) & ((radius in self.radii) | (self.found.found_by != "minimum-norm") & (self.found.found_by != "restart-pgd"))
            radii = np.full(len(left), radius, np.float32)
            left &= ~asked | self._run("transfer", asked, lambda rows, radii=radii: method(radii[rows]), search_model=surrogate)[0]
        self._note_beaten(before, "Examples transferred from the surrogate")

    def scores(self) -> None:
        """An attack that sees only scores: on a few images as a check, and on all if that beats the gradients."""
        found, before = self.found, self.next_radii()
        if (lost := found.correct & ~found.success).any():
            if isinstance(self.subject.model, Model):
                found.missing.append(
                    f"Gradients gave no example for {lost.sum()} images. Attacks that see only scores took over, "
                    "so the true distances may be far smaller than those found."
                )
            self._down_the_ladder(lost, self._ladder(lost), self.queries)
        if isinstance(self.subject.model, Model) and self._gradients_are_masked(~lost):
            self._down_the_ladder(found.correct.copy(), sorted(self.radii, reverse=True), _MASKED_QUERIES * self.queries)
        self._note_beaten(before, "An attack that sees only scores")

    def _closer(self, chosen: np.ndarray) -> None:
        for _ in range(_CLOSER_ROUNDS):
            radii = _CLOSER * self.found.upper
            # Where a radius that was asked for is nearly as large, the full search there serves.
            chosen = chosen & self.found.undecided(radii) & (self.next_radii() < _CLOSER * radii)
            chosen = self._descend(chosen, radii, steps=_CLOSER_STEPS)

    def _pass_radii(self, effort: float) -> None:
        chosen = self.found.correct
        while (chosen := chosen & ((radii := self.next_radii()) > 0)).any():
            chosen = self._descend(chosen, radii, effort=effort, steps=round(effort * RestartPGD.steps), noted=True)

    def _descend(self, chosen: np.ndarray, radii: np.ndarray, noted: bool = False, **options: Any) -> np.ndarray:
        def method(rows: np.ndarray) -> Attack:
            return RestartPGD(np.float32(radii[rows]), self.norm.order, **{"effort": 1.0, **options})  # type: ignore[arg-type]

        closer, margins = self._run("restart-pgd", chosen, method)
        if noted:
            self.margins = np.where(closer, np.inf, np.fmin(self.margins, margins))
        return closer

    def _gradients_are_masked(self, among: np.ndarray) -> bool:
        """Whether a random search gets nearer than the gradients did, where those came nearest."""
        radii, budget = self.next_radii(), _QUERIES_A_GRADIENT * self.gradients
        rows = np.flatnonzero(among & (radii > 0))
        rows = rows[np.argsort(self.margins[rows], kind="stable")[: max(_PROBED, int(budget / self.queries))]]
        queries = min(max(int(budget / max(len(rows), 1)), _LEAST_QUERIES), self.queries)
        probed = np.isin(np.arange(len(radii)), rows)
        closer, margins = self._search(probed, radii, queries)
        return bool(closer.any() or (margins < self.margins).sum() > _BEATEN * len(rows))

    def _ladder(self, lost: np.ndarray) -> list[float]:
        """The radii asked for and, if some image is `lost` with no example, ever smaller ones from the widest."""
        rungs = [self.widest / 2**rung for rung in range(_RUNGS)] if (lost & self.found.correct).any() else []
        return sorted({*rungs, *self.radii}, reverse=True)

    def _down_the_ladder(self, left: np.ndarray, radii: Sequence[float], queries: int) -> None:
        """An image leaves at the first radius where it stands."""
        for radius in radii:
            asked = left & self.found.undecided(radius)
            if self.norm is not L1 or radius >= self.subject.images.shape[-1]:
                left = left & (~asked | self._search(asked, np.full(len(left), radius), queries)[0])

    def _search(self, chosen: np.ndarray, radii: np.ndarray, queries: int) -> tuple[np.ndarray, np.ndarray]:
        if self.norm is not L1:
            return self._run("square", chosen, lambda rows: Square(np.float32(radii[rows]), self.norm.order, queries))  # type: ignore[arg-type]
        # Square has no L1 form. Sparse-RS changes whole pixels, each by at most 1 a channel.
        pixels = np.minimum(radii // self.subject.images.shape[-1], _MOST_PIXELS).astype(int)
        closer, margins = np.zeros(len(radii), bool), np.full(len(radii), np.nan)
        for count in np.unique(pixels[chosen & (pixels > 0)]).tolist():
            method = SparseRS(pixels=count, queries=queries)
            some, theirs = self._run("sparse-rs", chosen & (pixels == count), lambda _, method=method: method)
            closer, margins = closer | some, np.fmin(margins, theirs)
        return closer, margins

    def _run(self, name: str, chosen: np.ndarray, method: Any, **options: Any) -> tuple[np.ndarray, np.ndarray]:
        """Run `method(rows)` on the `chosen` images (N,).

        Returns which images (N,) came closer, and the share of its clean margin that each has left.
        """
        found, rows = self.found, np.flatnonzero(chosen)
        closer, margins = np.zeros(len(chosen), bool), np.full(len(chosen), np.nan)
        self.calls += 1
        if not rows.size:
            return closer, margins
        if found.interruption or time.monotonic() >= self.deadline:
            found.attacks_finished = False
            return closer, margins
        subject, attack = self.searched.take(rows), method(rows)
        result = attack_subject(
            jax.random.fold_in(self.key, self.calls), subject, attack, quantize=self.quantize, progress=self.progress and name,
            floors=found.lower[rows], indices=rows, deadline=self.deadline, **options)
        if result.interruption is not None and not isinstance(result.interruption, KeyboardInterrupt):
            raise result.interruption
        found.interruption = result.interruption
        found.attacks_finished &= "interrupted" not in result.status
        closer[rows], margins[rows] = found.enter_attack(rows, self.subject.images, result, name), result.margin / subject.margins
        if isinstance(attack, MinimumNorm | RestartPGD):
            self.gradients += int(result.queries.sum())
        return closer, margins

    def _note_beaten(self, before: np.ndarray, what: str) -> None:
        broken = np.count_nonzero((before > 0) & ~self.found.undecided(before))
        if broken and self.gradients:
            self.found.notes.append(
                f"{what} broke {broken} images that gradients had left standing. The model masks its gradients, "
                "so an attack designed for it may well break more."
            )
