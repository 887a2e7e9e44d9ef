"""The attacks of `bracket`, in order. Each stage works on the images and radii that are still undecided."""

import dataclasses
import time
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax import Array

from jaxattack.attacks.base import Attack, GradientAttack
from jaxattack.attacks.gradient.minimum_norm import MinimumNorm
from jaxattack.attacks.gradient.restarts import RestartPGD
from jaxattack.attacks.loop import CONFIRMED
from jaxattack.attacks.score.sparse_rs import SparseRS
from jaxattack.attacks.score.square import Square
from jaxattack.core.box import TINY
from jaxattack.core.model import Model
from jaxattack.core.norms import L1, L2, LINF, Norm
from jaxattack.driver.attacking import attack_subject
from jaxattack.driver.brackets import Bracket
from jaxattack.driver.scoring import Scorer, margins_of
from jaxattack.driver.subject import Subject

_CLOSER = 0.85  # a search for a closer example tries this share of the distance so far,
_CLOSER_STEPS, _CLOSER_ROUNDS = 12, 8  # with so many gradients, and again after each success
_LATE = 100  # gradients; an example that takes more was found by luck of the restart
_ROUGH = 0.05  # if this share of the images, and two at least, fall so late, the loss is rough,
_ROUGH_EFFORT = 3.0  # and what still stands gets this much more
_FIRST_STEPS = {L1: 100, L2: 40, LINF: 40}  # fewer than `MinimumNorm` takes alone, since restarts follow
_PROBED, _LEAST_QUERIES = 8, 200  # the least with which gradients are checked against scores
_QUERIES_A_GRADIENT = 0.3  # that check's budget: about a seventh of the time that the gradients took
_BEATEN = 0.25  # if scores get nearer on this share of those images, the gradients count as masked
_MASKED_QUERIES = 5  # times `queries`, when they do: AutoAttack's 5,000 by default
_RUNGS = 9  # radii, each half the one before, for images that have no example at all
_MOST_PIXELS = 64  # for Sparse-RS, whose state grows with them
_TRANSFER_STEPS, _NEVER = 70, 1e9  # a transferred example should be as confident as it can be

_Outcome = tuple[np.ndarray, np.ndarray]
"""Which images (N,) came closer, and the share of its clean margin that each has left, or NaN."""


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
        self.norm, self.calls, self.gradients, self.late = Norm.of(self.found.norm), 0, 0, 0
        self.quantize |= self.subject.model.whole_levels
        self.searched = self.subject.quantized() if self.quantize else self.subject
        self.blind = self.found.correct  # where there are no gradients
        self.margins = np.full(len(self.subject.labels), np.inf)  # that gradients left, at each `next_radii`
        self.widest = 0.5 * self.norm.diagonal(
            self.subject.images[0].size
        )  # every entry moves by half its range

    def next_radii(self) -> np.ndarray:
        """For each image (N,), the largest of `radii` at which it is undecided, or 0."""
        radii = np.zeros(len(self.found.upper))
        for radius in sorted(self.radii):
            radii[self.found.undecided(radius)] = radius
        return radii

    def closest(self) -> None:
        """A first example for every image."""
        self._run(
            "minimum-norm",
            self.found.correct,
            MinimumNorm(self.norm.order, self.steps or _FIRST_STEPS[self.norm], smooth=True),
        )
        self.blind = self.found.status == "no_gradient"

    def restarts(self) -> None:
        """Gradients at fixed radii: a little below each distance so far, then at the radii asked for."""
        found, before = self.found, self.next_radii()
        self._descend(found.correct & ~np.isfinite(found.upper), self.widest, _CLOSER_STEPS)
        self._closer(found.success)
        self._pass_radii(1.0)
        if self.late >= max(_ROUGH * np.count_nonzero(before), 2):
            self._pass_radii(_ROUGH_EFFORT)

    def transfer(self, surrogate: Scorer) -> None:
        """Examples that are made on another model, and judged on this one."""
        found, before = self.found, self.next_radii()
        left, lost = found.correct, found.correct & (self.blind | ~found.success)
        for radius in self._ladder(lost):
            asked = left & found.undecided(radius) & (lost | (radius in self.radii))
            method = RestartPGD(radius, self.norm.order, _TRANSFER_STEPS, confidence=_NEVER)
            left = left & (~asked | self._run("transfer", asked, method, surrogate)[0])
        self._note_beaten(before, "Examples transferred from the surrogate")

    def scores(self) -> None:
        """An attack on scores alone: on a few images as a check, and on all if that beats the gradients."""
        found, before = self.found, self.next_radii()
        if (lost := found.correct & (self.blind | ~found.success)).any():
            if isinstance(self.subject.model, Model) and found.attacks_finished:
                found.missing.append(
                    f"Gradients gave no example for {lost.sum()} images. Attacks that see only scores took "
                    "over, so the true distances may be far smaller than those found."
                )
            self._down_the_ladder(lost, self._ladder(lost), self.queries)
        if isinstance(self.subject.model, Model) and self._gradients_are_masked(~lost):
            self._down_the_ladder(
                found.correct.copy(), sorted(self.radii, reverse=True), _MASKED_QUERIES * self.queries
            )
        self._note_beaten(before, "An attack that sees only scores")

    def _closer(self, chosen: np.ndarray) -> None:
        for _ in range(_CLOSER_ROUNDS):
            radii = _CLOSER * self.found.upper
            # Where a radius that was asked for is nearly as large, the full search there serves.
            chosen = chosen & self.found.undecided(radii) & (self.next_radii() < _CLOSER * radii)
            chosen = self._descend(chosen, radii, _CLOSER_STEPS)[0]

    def _pass_radii(self, effort: float) -> None:
        chosen = self.found.correct
        while (chosen := chosen & ((radii := self.next_radii()) > 0)).any():
            chosen, margins = self._descend(chosen, radii, round(effort * RestartPGD.steps), effort)
            self.margins = np.where(chosen, np.inf, np.fmin(self.margins, margins))

    def _descend(self, chosen: np.ndarray, radii: Any, steps: int, effort: float = 1) -> _Outcome:
        return self._run("restart-pgd", chosen, RestartPGD(radii, self.norm.order, steps, effort))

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
        """The radii asked for and, if some image is `lost` with no example, ever smaller ones."""
        rungs = [self.widest / 2**rung for rung in range(_RUNGS)] if (lost & self.found.correct).any() else []
        return sorted({*rungs, *self.radii}, reverse=True)

    def _down_the_ladder(self, left: np.ndarray, radii: Sequence[float], queries: int) -> None:
        """An image leaves at the first radius where it stands."""
        for radius in radii:
            asked = left & self.found.undecided(radius)
            if self.norm is not L1 or radius >= self.subject.images.shape[-1]:
                left = left & (~asked | self._search(asked, np.full(len(left), radius), queries)[0])

    def _search(self, chosen: np.ndarray, radii: np.ndarray, queries: int) -> _Outcome:
        if self.norm is not L1:
            return self._run("square", chosen, Square(radii, self.norm.order, queries))  # type: ignore[arg-type]
        # Square has no L1 form. Sparse-RS changes whole pixels, each by at most 1 a channel.
        pixels = np.minimum(radii // self.subject.images.shape[-1], _MOST_PIXELS).astype(int)
        closer, margins = np.zeros(len(radii), bool), np.full(len(radii), np.nan)
        for count in np.unique(pixels[chosen & (pixels > 0)]).tolist():
            method = SparseRS(pixels=count, queries=queries)
            some, theirs = self._run("sparse-rs", chosen & (pixels == count), method)
            closer, margins = closer | some, np.fmin(margins, theirs)
        return closer, margins

    def _run(
        self, name: str, chosen: np.ndarray, method: Attack, surrogate: Scorer | None = None
    ) -> _Outcome:
        """Attack the `chosen` images (N,). A parameter of `method` may have a value (N,) for each."""
        found, rows = self.found, np.flatnonzero(chosen)
        closer, margins = np.zeros(len(chosen), bool), np.full(len(chosen), np.nan)
        self.calls += 1
        if not rows.size:
            return closer, margins
        if found.interruption or time.monotonic() >= self.deadline:
            found.attacks_finished = False
            return closer, margins
        subject, key = self.searched.take(rows), jax.random.fold_in(self.key, self.calls)
        result = attack_subject(
            key,
            dataclasses.replace(subject, scorer=surrogate or subject.scorer),
            jax.tree.map(lambda leaf: leaf[rows] if np.ndim(leaf) else leaf, method),
            quantize=self.quantize,
            progress=self.progress and name,
            floors=found.lower[rows],
            indices=rows,
            deadline=self.deadline,
        )
        if result.interruption is not None and not isinstance(result.interruption, KeyboardInterrupt):
            raise result.interruption
        found.interruption = result.interruption
        found.attacks_finished &= "interrupted" not in result.status
        if surrogate:
            logits = subject.scorer.judge(result.adversarial, np.arange(len(rows)), subject.labels)
            won = margins_of(logits, subject.labels) / subject.scorer.units(subject.logits) < CONFIRMED
            closer[rows[won]] = found.enter_examples(
                rows[won], self.subject.images, result.adversarial[won], logits.argmax(1)[won], name
            )
            return closer, margins
        closer[rows] = found.enter_attack(rows, self.subject.images, result, name)
        clean = margins_of(subject.logits, subject.labels) / subject.scorer.units(subject.logits)
        margins[rows] = result.margin / np.maximum(clean, TINY)
        if isinstance(method, GradientAttack):
            self.gradients += int(result.queries.sum())
        if isinstance(method, RestartPGD):
            self.late += int(np.count_nonzero(result.success & (result.queries > _LATE)))
        return closer, margins

    def _note_beaten(self, before: np.ndarray, what: str) -> None:
        broken = np.count_nonzero((before > 0) & ~self.found.undecided(before))
        if broken and self.gradients:
            self.found.notes.append(
                f"{what} broke {broken} images that gradients had left standing. The model masks its "
                "gradients, so an attack designed for it may well break more."
            )
