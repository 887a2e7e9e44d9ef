"""Run the annealer on both levels at once. Of this package, only this module imports JAX."""

from fractions import Fraction

import numpy as np

from jaxopt_ima.algorithms.base import Algorithm
from jaxopt_ima.algorithms.memetic.joint import JointMemetic
from jaxopt_ima.problems.design import DesignProblem
from jaxopt_ima.problems.design_tables import period_ladders
from jaxopt_ima.solving.budget import Budget
from jaxopt_ima.solving.joint.candidates import Pair
from jaxopt_ima.solving.level_solver import LevelSolver
from jaxopt_ima.solving.search import UNLIMITED, run_kernel
from jaxopt_ima.solving.search_sizes import design_sizes
from jaxopt_ima.spec.system import System


def search_designs(
    solver: LevelSolver, system: System, problem: DesignProblem, budget: Budget, effort: float
) -> list[tuple[Pair, list[Fraction]]]:
    """The kernel's front by rising load, or else its least-violating point: allocations and periods."""
    chosen = design_sizes(problem, effort) | ({"generations": UNLIMITED} if budget.timed else {})
    given = vars(solver.algorithm) if isinstance(solver.algorithm, Algorithm) else {}
    algorithm = JointMemetic(**(chosen | given | dict(solver.parameters)))
    ladders, found = period_ladders(system)[1], []
    for row in run_kernel(solver.key, problem, algorithm, budget, "designs" if solver.progress else ""):
        holder, host, rung, _, ladder = map(np.ndarray.tolist, np.split(row, np.cumsum(problem.sizes[:-1])))
        periods = [ladders[ladder[node]][step] for node, step in zip(host, rung)]
        found.append(((tuple(holder), tuple(host)), periods))
    return found
