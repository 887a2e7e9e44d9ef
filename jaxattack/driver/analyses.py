"""`certify`, `verify` and `evaluate` as methods of a sweep, with a row an image."""

import abc
import math
from typing import Any, ClassVar, NamedTuple

import numpy as np
from jax import Array

from jaxattack.bounds.complete.verifier import Budget
from jaxattack.bounds.plan import METHODS
from jaxattack.core.norms import ORDERS
from jaxattack.driver.bracketing import bracket_subject
from jaxattack.driver.brackets import AT_RADIUS
from jaxattack.driver.certification import certify_subject
from jaxattack.driver.subject import Subject
from jaxattack.driver.verification import verify_subject
from jaxsweep.pytree import PyTree, static
from jaxsweep.runs.job import Measure, Table


class AnalysisRows(NamedTuple):
    """What an analysis found on some images."""

    columns: Table
    adversarial: np.ndarray  # (N, H, W, C)
    has_example: np.ndarray  # (N,)


class Analysis(PyTree, abc.ABC):
    """What a sweep runs in place of an attack. Any field can be varied."""

    measures: ClassVar[tuple[Measure, ...]]
    note: ClassVar[str]  # what the measures mean

    @abc.abstractmethod
    def run(self, key: Array, subject: Subject, quantize: bool) -> AnalysisRows:
        """On one device. Ctrl-C is raised, so that no unfinished row is stored."""


class Certify(Analysis):
    """`certify` in a sweep. A row has its `radius` and `status`.

    Args:
        norm, method, box, inner: as in `certify`.
    """

    norm: float = static(2, choices=ORDERS)
    method: str = static("crown", choices=METHODS)
    box: bool = static(True, choices=(True, False))
    inner: str = static("auto", choices=("auto", "backward", "forward", "interval"))

    measures = Measure("correct"), Measure("radius", among="correct")
    note = "A run certifies one image. radius is the mean over the rightly classified images."

    def run(self, key: Array, subject: Subject, quantize: bool) -> AnalysisRows:
        found = certify_subject(subject, self.norm, self.method, self.box, self.inner)
        columns = {"status": found.status, "radius": found.radius}
        return AnalysisRows(columns, subject.images, np.zeros_like(subject.correct))


class Verify(Analysis):
    """`verify` in a sweep. A row has its `status` and `subproblems`, and whether it is `proved` or `broken`.

    Args:
        epsilon, norm, time_limit: as in `verify`.
    """

    epsilon: float = static(0.01, low=0)
    norm: float = static(math.inf, choices=ORDERS)
    time_limit: float = static(30.0, above=0)

    measures = Measure("correct"), Measure("proved"), Measure("broken")
    note = "A run verifies one image. proved and broken are shares of all the images."

    def run(self, key: Array, subject: Subject, quantize: bool) -> AnalysisRows:
        budget = Budget(self.time_limit, math.inf)
        found = verify_subject(subject, self.epsilon, self.norm, budget, attack=True, quantize=quantize)
        proved, broken = found.status == "proved", found.status == "broken"
        columns = {
            "status": found.status,
            "proved": proved,
            "broken": broken,
            "subproblems": found.subproblems,
        }
        return AnalysisRows(columns, found.adversarial, broken)


class Evaluate(Analysis):
    """`evaluate` in a sweep. A row has the bracket, and whether it is `certified` or `standing` at `epsilon`.

    Args:
        epsilon: the size of change, in pixel units, that attacks and bounds work hardest to decide.
        norm, method, steps, queries: as in `bracket`.
    """

    epsilon: float = static(0.5, low=0)
    norm: float = static(2, choices=ORDERS)
    method: str = static("auto", choices=("auto", "none", *METHODS))
    steps: int | None = static(None, low=4)
    queries: int = static(1000, low=1)

    measures = Measure("correct"), Measure("certified"), Measure("standing")
    note = "A run evaluates one image. certified and standing are the certified and the attacked accuracy."

    def run(self, key: Array, subject: Subject, quantize: bool) -> AnalysisRows:
        options: Any = self.norm, self.method, self.steps, self.queries, [self.epsilon], quantize
        found = bracket_subject(key, subject, *options)
        if found.interruption is not None:
            raise found.interruption
        certified = found.correct & (found.lower >= self.epsilon)
        columns = {name: getattr(found, name).astype(str) for name in ("status", "found_by", "proved_by")}
        columns |= {"lower": found.lower, "upper": found.upper, "certified": certified}
        columns["standing"] = certified | (found.upper > self.epsilon * AT_RADIUS)
        return AnalysisRows(columns, found.adversarial, found.success)
