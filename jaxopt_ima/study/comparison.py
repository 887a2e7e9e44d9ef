"""The paper's study (Table 4, Fig. 4) for any system or problem: many runs, scored on one scale."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from jax import Array
from numpy.typing import ArrayLike

from jaxopt_ima.algorithms import ALGORITHMS
from jaxopt_ima.algorithms.base import Algorithm
from jaxopt_ima.algorithms.msq_mode import MSQMODE
from jaxopt_ima.problems.base import Problem
from jaxopt_ima.solving.budget import Budget, BudgetExhausted
from jaxopt_ima.solving.exact.dynamic_programme import MOST_WORK, exact_front, work
from jaxopt_ima.spec.checker import evaluate
from jaxopt_ima.spec.level import LEVELS, Level
from jaxopt_ima.spec.system import System
from jaxopt_ima.study.indicators import REFERENCE, gap, igd, non_dominated, scaled_hypervolume
from jaxopt_ima.study.references import checked_references
from jaxopt_ima.study.subjects import reference_of, subjects_of
from jaxopt_ima.study.sweeping import job_of
from jaxsweep.errors import InputError
from jaxsweep.runs import runner
from jaxsweep.runs.grid import variants
from jaxsweep.runs.job import Table

FORMAT = 1
PROBLEM = "problem"  # the one level of a comparison on a `Problem`
PAPER = ("msq-mode", "nsga2", "cmoead", "ccmo", "pps")
PARTS = {"chaotic_start": "chaotic start", "q_learning": "Q-learning", "stages": "stages"}
SIGNIFICANCE = 0.05  # the paper's
SNAPSHOTS = 30  # points on a convergence curve
PROOF_WORK = 10.0  # nominal seconds that proving a level's front may take


class Runs(NamedTuple):
    """One algorithm on one level. Run r of every algorithm has the same seed."""

    algorithm: str
    fronts: list[np.ndarray]  # each run's objectives (n, M), checked on the host
    hypervolume: np.ndarray  # (runs,)
    gap: np.ndarray  # (runs,) infinite for a run with nothing feasible; NaN on a problem that is no level
    igd: np.ndarray  # (runs,) in the objectives' own units; likewise infinite
    evaluations: float  # in a run, on average
    generations: np.ndarray  # (snapshots,)
    convergence: np.ndarray  # (runs, snapshots) the hypervolume at those generations
    p_value: float | None = None  # of Wilcoxon's signed-rank test against the first algorithm
    verdict: str = ""  # the first algorithm is better (+), worse (−) or no different (≈)

    def summary(self) -> dict[str, Any]:
        feasible = np.array([len(front) > 0 for front in self.fronts])
        return {
            "algorithm": self.algorithm,
            "feasible": int(feasible.sum()),
            "min": self.hypervolume.min(),
            "max": self.hypervolume.max(),
            "mean": self.hypervolume.mean(),
            "deviation": self.hypervolume.std(ddof=1),
            "gap": self.gap[feasible].mean() if feasible.any() else None,
            "igd": self.igd[feasible].mean() if feasible.any() else None,
            "p_value": self.p_value,
            "verdict": self.verdict,
            "evaluations": self.evaluations,
        }


@dataclasses.dataclass(frozen=True)
class LevelComparison:
    """Every algorithm on one level, on one scale."""

    level: str
    cost_name: str
    best: np.ndarray  # (M,) the objectives that the hypervolume scales to 0
    worst: np.ndarray  # (M,) and to 1
    reference: np.ndarray  # (m, M) the front that gaps are measured to
    reference_source: str
    algorithms: list[Runs]

    @property
    def title(self) -> str:
        return "The problem" if self.level == PROBLEM else LEVELS[self.level].title

    @property
    def distance(self) -> str:
        """The name of the distance to the reference front that the table shows."""
        return "IGD" if self.level == PROBLEM else "gap"

    @property
    def note(self) -> str:
        if not len(self.reference):
            return "No run found a feasible point."
        names = ["utilization", self.cost_name.replace("_", " ")]
        if self.level == PROBLEM:
            names = [f"objective {index + 1} from" for index in range(len(self.best))]
        ranges = [f"{name} {low:.6g} to {high:.6g}" for name, low, high in zip(names, self.best, self.worst)]
        return (
            f"The hypervolume scales {' and '.join(ranges)} to [0, 1], with the reference point "
            f"at {REFERENCE} in each; a run with nothing feasible scores 0. "
            f"The {self.distance} is the feasible runs' mean, to "
            f"{self.reference_source}. Wilcoxon's signed-rank test at {SIGNIFICANCE}: "
            f"{self.algorithms[0].algorithm} is better (+), worse (−) or no different (≈)."
        )

    def document(self) -> dict[str, Any]:
        return {
            "scaling": {
                "best": self.best,
                "worst": self.worst,
                "reference_point": [REFERENCE] * len(self.best),
            },
            "reference_front": {"source": self.reference_source, "points": self.reference},
            "algorithms": [
                runs.summary()
                | {
                    "hypervolumes": runs.hypervolume,
                    "gaps": runs.gap,
                    "igds": runs.igd,
                    "fronts": runs.fronts,
                }
                for runs in self.algorithms
            ],
        }


@dataclasses.dataclass(frozen=True)
class Comparison:
    """What `compare` returns."""

    levels: dict[str, LevelComparison]

    def document(self) -> dict[str, Any]:
        """What `compare --json` prints. It holds no times, so that equal runs print equal text."""
        return {"version": FORMAT, **{name: level.document() for name, level in self.levels.items()}}


def compare(
    key: Array,
    system: System | Problem,
    algorithms: Any = PAPER,
    *,
    runs: int = 30,
    ablations: bool = True,
    reference: Mapping[str, ArrayLike] | None = None,
    levels: Sequence[str] | None = None,
    progress: bool = False,
) -> Comparison:
    """Run each algorithm `runs` times on each level, and test each against the first.

    Args:
        key: run r of every algorithm draws from `jax.random.fold_in(key, r)`.
        system: as `load` gives it; or any problem, whose one level is called "problem".
        algorithms: names or instances, as for `sweep`. By default the paper's five.
        runs: of each algorithm on each level, at least 2.
        ablations: add MSQ-MODE, if it is among them, with each of its parts switched off in turn.
        reference: a level's reference front, (m, M), by the level's name. Without one, it is a problem's own
            `front`, or proved where that is quick, or else made of the best points of all the runs.
        levels: "tasks", "partitions" or both; by default those that the system has.
        progress: show a bar on standard error.

    Returns:
        In `levels[name].algorithms`, each algorithm's fronts, hypervolumes, gaps and IGDs, and its p-value.
    """
    if runs < 2:
        raise InputError(f"a comparison needs at least 2 runs, not {runs}")
    references = checked_references(reference or {}, "reference", getattr(system, "num_objectives", None))
    methods = {variant.name: variant.method for variant in variants(algorithms, None, ALGORITHMS)}
    for name, method in list(methods.items()):
        if ablations and isinstance(method, MSQMODE):
            parts = [field for field in PARTS if getattr(method, field)]
            methods |= {f"{name} without {PARTS[field]}": method.replace(**{field: False}) for field in parts}
    subjects = subjects_of({"system": system}, levels)
    job = job_of(key, subjects, variants(methods, None, ALGORITHMS), runs, SNAPSHOTS)
    result = runner.run(job, None, progress=progress)
    found: dict[str, dict[str, list[Table]]] = {}
    for run, (front, snapshots) in enumerate(zip(result.each("fronts"), result.each("snapshots"))):
        kind = result.rows["level"][run] if "level" in result.rows else PROBLEM
        name, evaluations = result.rows["algorithm"][run], result.rows["evaluations"][run]
        record = {**snapshots, "front": front["objectives"], "evaluations": evaluations}
        found.setdefault(str(kind), {}).setdefault(str(name), []).append(record)
    compared = [
        _compared(getattr(subject, "level", subject.problem), methods, by_method, references.get(kind))
        for subject, (kind, by_method) in zip(subjects.each, found.items(), strict=True)
    ]
    return Comparison(dict(zip(found, compared)))


def _compared(
    level: Level | Problem,
    methods: Mapping[str, Algorithm],
    found: Mapping[str, list[Table]],
    given: np.ndarray | None,
) -> LevelComparison:
    points = np.concatenate([run["front"] for runs in found.values() for run in runs])
    reference, source = _reference_front(level, given, points)
    # On a problem, a poor run's points may lie so far out that all good runs would score alike.
    everything = np.concatenate([points, reference]) if isinstance(level, Level) else reference
    everything = everything if len(reference) else np.zeros((1, points.shape[1]))
    best, worst = everything.min(0), everything.max(0)

    def scored(name: str, runs: list[Table]) -> Runs:
        fronts = [run["front"] for run in runs]
        generations = np.arange(1, SNAPSHOTS + 1) * methods[name].generations // SNAPSHOTS
        generations = np.unique(np.maximum(generations, 1))
        histories = ([run["objectives"][run["generation"] == each] for each in generations] for run in runs)
        points, valid = _padded(fronts)
        measurable = len(reference) and isinstance(level, Level)
        gaps = gap(points, valid, reference) if measurable else np.full(len(runs), np.inf)
        return Runs(
            algorithm=name,
            fronts=fronts,
            hypervolume=scaled_hypervolume(points, valid, best, worst),
            gap=gaps if isinstance(level, Level) else gaps * np.nan,
            igd=igd(points, reference, valid) if len(reference) else gaps,
            evaluations=float(np.mean([run["evaluations"] for run in runs])),
            generations=generations,
            convergence=np.array(
                [scaled_hypervolume(*_padded(history), best, worst) for history in histories]
            ),
        )

    first, *others = (scored(name, runs) for name, runs in found.items())
    tested = [first, *(_tested(first, other) for other in others)]
    kind, cost_name = (level.kind, level.cost_name) if isinstance(level, Level) else (PROBLEM, "")
    return LevelComparison(kind, cost_name, best, worst, reference, source, tested)


def _reference_front(
    level: Level | Problem, given: np.ndarray | None, found: np.ndarray
) -> tuple[np.ndarray, str]:
    if given is not None:
        return given, "the given front"
    if isinstance(level, Problem):
        if (own := reference_of(level)) is not None:
            return own, "the problem's front"
    elif work(level) <= MOST_WORK:
        try:
            proved = [evaluate(level, row).objectives for row in exact_front(level, Budget(work=PROOF_WORK))]
        except BudgetExhausted:
            pass
        else:
            return non_dominated(proved), "the proved front"
    return non_dominated(found), "the best points of all these runs"


def _padded(fronts: Sequence[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """Fronts of any sizes as (fronts, n, M), and which rows are real."""
    sizes = np.array([len(front) for front in fronts])
    valid = np.arange(max(sizes.max(), 1))[None] < sizes[:, None]
    points = np.zeros((*valid.shape, fronts[0].shape[1]))
    points[valid] = np.concatenate(fronts)
    return points, valid


def _tested(first: Runs, other: Runs) -> Runs:
    from scipy.stats import rankdata, wilcoxon

    # Equal fronts must tie, however their areas were summed.
    differences = np.round(first.hypervolume - other.hypervolume, 12)
    differences = differences[differences != 0]
    p_value = float(wilcoxon(differences).pvalue) if len(differences) else 1.0
    ahead = rankdata(np.abs(differences)) @ np.sign(differences) > 0
    return other._replace(p_value=p_value, verdict="≈" if p_value >= SIGNIFICANCE else "+" if ahead else "−")
