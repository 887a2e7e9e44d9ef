"""pygmo's and pymoo's NSGA-II on one level of a system, with a vectorised NumPy fitness.

Like our algorithms, each peer is credited with every feasible point that it evaluates. The fitness knows the
paper's rules only: capacities, deadlines of tasks that run once, and `separate`.
"""

import itertools
import time

import numpy as np

from jaxopt_ima.spec.level import Level
from jaxopt_ima.study.indicators import non_dominated

PENALTY = 10  # Eq. 16–17; pygmo's NSGA-II takes no constraints


class Fitness:
    """Scores batches of allocations (n, items), whose tasks are in priority order, and keeps the scores."""

    def __init__(self, level: Level) -> None:
        order = np.array(level.timing.order if level.timing else range(len(level.items)))
        position = np.argsort(order)
        self.items, self.bins, self.cost_unit = len(order), len(level.bins), float(level.cost_unit)
        self.demands = [np.array(row.demand, float)[order, 0] for row in (level.time, level.memory)]
        self.capacities = [np.array(row.capacity, float) for row in (level.time, level.memory)]
        shares = (level.weight, level.time), (1 - level.weight, level.memory)
        self.rates = [np.array([float(share / size) for size in row.size]) for share, row in shares]
        self.deadlines = np.array(level.timing.deadlines, float)[order] if level.timing else None
        pairs = [pair for group in level.separate for pair in itertools.combinations(group, 2)]
        self.separate = position[np.array(pairs, int).reshape(-1, 2)].T
        self.delays = np.array(level.delays, int).reshape(-1, 3).T
        self.seen: list[tuple[np.ndarray, np.ndarray]] = []

    def __deepcopy__(self, memo: dict) -> "Fitness":
        return self  # both peers copy their problem, and the record must stay in one place

    def __call__(self, allocations: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Objectives (n, 2) and violations (n,)."""
        places = allocations.astype(np.int16)
        count = len(places)
        cells = (places + self.bins * np.arange(count)[:, None]).ravel()
        loads = [
            np.bincount(cells, np.tile(row, count), count * self.bins).reshape(count, -1)
            for row in self.demands
        ]
        violation = 2.0 * (places[:, self.separate[0]] == places[:, self.separate[1]]).sum(1)
        for load, capacity in zip(loads, self.capacities):
            violation += np.maximum(load - capacity, 0).sum(1)
        if self.deadlines is None:
            cost = (places[:, self.delays[0]] != places[:, self.delays[1]]) @ self.delays[2]
        else:
            by_bin = places.argsort(axis=1, kind="stable")
            before = (loads[0].cumsum(1) - loads[0]).ravel()[np.sort(cells.reshape(count, -1))]
            finish = self.demands[0][by_bin].cumsum(1) - before
            violation += np.maximum(finish - self.deadlines[by_bin], 0).sum(1)
            cost = finish.sum(1)
        utilization = (loads[0] * self.rates[0] + loads[1] * self.rates[1]).max(1)
        objectives = np.column_stack([utilization, cost * self.cost_unit])
        self.seen.append((objectives, violation))
        return objectives, violation

    @property
    def evaluations(self) -> int:
        return sum(len(violation) for _, violation in self.seen)

    def front(self) -> np.ndarray:
        """The non-dominated feasible objectives so far, (n, 2); n may be 0."""
        return non_dominated(np.concatenate([points[violation == 0] for points, violation in self.seen]))


class _PygmoProblem:
    def __init__(self, fitness: Fitness) -> None:
        self.scorer = fitness

    def get_bounds(self) -> tuple[list[int], list[int]]:
        return [0] * self.scorer.items, [self.scorer.bins - 1] * self.scorer.items

    def get_nobj(self) -> int:
        return 2

    def get_nix(self) -> int:
        return self.scorer.items

    def batch_fitness(self, flat: np.ndarray) -> np.ndarray:
        objectives, violation = self.scorer(flat.reshape(-1, self.scorer.items))
        return (objectives + PENALTY * violation[:, None]).ravel()

    fitness = batch_fitness


def pygmo_nsga2(
    level: Level, seed: int, population: int = 100, generations: int = 150, seconds: float = 0
) -> Fitness:
    """One run of `generations`, the first population included, or as many as fit in `seconds`."""
    import pygmo

    end, fitness = time.perf_counter() + seconds, Fitness(level)
    batch = pygmo.bfe(pygmo.member_bfe())
    individuals = pygmo.population(pygmo.problem(_PygmoProblem(fitness)), population, b=batch, seed=seed)
    method = pygmo.nsga2(
        gen=20 if seconds else generations - 1, cr=0.9, m=min(0.1, 2 / fitness.items), seed=seed
    )
    method.set_bfe(batch)
    algorithm = pygmo.algorithm(method)
    individuals = algorithm.evolve(individuals)
    while time.perf_counter() < end:
        individuals = algorithm.evolve(individuals)
    return fitness


def pymoo_nsga2(level: Level, seed: int, population: int = 100, generations: int = 150) -> Fitness:
    """One run, set up as pymoo's manual does for integer variables."""
    from pymoo.algorithms.moo.nsga2 import NSGA2
    from pymoo.core.problem import Problem
    from pymoo.operators.crossover.sbx import SBX
    from pymoo.operators.mutation.pm import PM
    from pymoo.operators.repair.rounding import RoundingRepair
    from pymoo.operators.sampling.rnd import IntegerRandomSampling
    from pymoo.optimize import minimize

    fitness = Fitness(level)

    class Allocation(Problem):
        def _evaluate(self, allocations: np.ndarray, out: dict, *_: object, **__: object) -> None:
            out["F"], out["G"] = fitness(allocations)

    problem = Allocation(n_var=fitness.items, n_obj=2, n_ieq_constr=1, xl=0, xu=fitness.bins - 1, vtype=int)
    algorithm = NSGA2(
        pop_size=population,
        sampling=IntegerRandomSampling(),
        crossover=SBX(prob=0.9, eta=3.0, vtype=float, repair=RoundingRepair()),
        mutation=PM(prob=1.0, eta=3.0, vtype=float, repair=RoundingRepair()),
        eliminate_duplicates=True,
    )
    minimize(problem, algorithm, ("n_gen", generations), seed=seed)
    return fitness
