"""Print the manual's tables of IGD on the MW and LIR-CMOP suites: the baselines, pymoo, and MSQ-MODE's
parts.

    python -m scripts.suites ours|pymoo|parts [--runs N] [--cache FOLDER]

Every run has a population of 100 and 60,000 evaluations. pymoo's take minutes, so they are kept in the cache.
"""

import argparse
import collections
import functools
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from scipy.stats import mannwhitneyu

import jaxopt_ima as ima
from jaxopt_ima.algorithms import ALGORITHMS
from jaxopt_ima.study.comparison import PAPER, PARTS, SIGNIFICANCE
from jaxopt_ima.study.indicators import non_dominated

MW, LIRCMOP = ([f"{suite}{number}" for number in range(1, 15)] for suite in ("mw", "lircmop"))
GENERATIONS, MOST_CONSTRAINTS = 600, 4
many = jax.jit(jax.vmap(ima.optimize, (0, None, None)))


def pymoo_run(algorithm: str, name: str, seed: int, generations: int = GENERATIONS) -> dict[str, Any]:
    """The last population's objectives F and violations CV, with pymoo's default operators."""
    from pymoo.algorithms.moo.ctaea import CTAEA
    from pymoo.algorithms.moo.nsga2 import NSGA2
    from pymoo.optimize import minimize
    from pymoo.problems import get_problem
    from pymoo.util.ref_dirs import get_reference_directions

    problem = get_problem(name)
    directions = get_reference_directions(
        "das-dennis", problem.n_obj, n_partitions=99 if problem.n_obj == 2 else 12
    )
    method = NSGA2(100) if algorithm == "nsga2" else CTAEA(directions)
    population = minimize(problem, method, ("n_eval", 100 * generations), seed=seed).pop
    return {"F": population.get("F"), "CV": population.get("CV")}


def pymoo_igd(found: Any, name: str) -> float:
    return ima.igd(non_dominated(found["F"][found["CV"][:, 0] <= 0]), ima.benchmark(name).front)


@functools.cache
def problems_of(names: tuple[str, ...], padded: bool) -> dict[str, ima.FunctionProblem]:
    """Problems of one shape share a function, which `params` switches, and so one compilation.

    `padded` adds constraints that are always met. Only MSQ-MODE's stages can tell.
    """
    given, groups, merged = {name: ima.benchmark(name) for name in names}, collections.defaultdict(list), {}
    for name, own in given.items():
        groups[
            own.num_variables, own.num_objectives, MOST_CONSTRAINTS if padded else own.num_constraints
        ].append(name)

    def branch(name: str, count: int, x: Any) -> Any:
        objectives, constraints = map(jnp.asarray, given[name].evaluate(None, x))
        return objectives, jnp.pad(constraints, (0, count - len(constraints)))

    for (*_, count), group in groups.items():
        branches = [functools.partial(branch, name, count) for name in group]

        def evaluate(index: Any, x: Any, branches: Any = branches) -> Any:
            return jax.lax.switch(index, branches, x)

        merged |= {name: given[name].replace(evaluate=evaluate, params=k) for k, name in enumerate(group)}
    return merged


def igds(names: Sequence[str], name: str, algorithm: ima.Algorithm, runs: int) -> np.ndarray:
    problem = problems_of(tuple(names), not isinstance(algorithm, ima.MSQMODE))[name]
    keys = jax.random.split(jax.random.key(0), runs)
    fronts = many(keys, problem.replace(front=None), algorithm.replace(generations=GENERATIONS))
    return ima.igd(fronts.objectives, problem.front, fronts.valid)


def show(cells: Iterable[Any]) -> None:
    print("|", " | ".join(f"{1000 * c:.1f}" if isinstance(c, float) else c for c in cells), "|", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", choices=["ours", "pymoo", "parts"])
    parser.add_argument("--runs", type=int, default=11)
    parser.add_argument("--cache", type=Path, default=Path("out/pymoo"))
    options = parser.parse_args()
    if options.table == "ours":
        methods = ALGORITHMS.build_all(PAPER[1:], {}) | {"nsga2, no resets": ima.NSGA2(reset_rate=0.0)}
        show(["Median IGD × 1000", *methods])
        for name in MW:
            show([name, *(np.median(igds(MW, name, each, options.runs)) for each in methods.values())])
    elif options.table == "pymoo":
        options.cache.mkdir(parents=True, exist_ok=True)

        def cached(algorithm: str, name: str, seed: int) -> float:
            if not (path := options.cache / f"{algorithm}-{name}-{seed}.npz").exists():
                np.savez(path, **pymoo_run(algorithm, name, seed))
            return pymoo_igd(np.load(path), name)

        show(["Median IGD × 1000", "pymoo NSGA-II", "pymoo C-TAEA"])
        for name in MW:
            show(
                [
                    name,
                    *(
                        np.median([cached(a, name, seed) for seed in range(options.runs)])
                        for a in ("nsga2", "ctaea")
                    ),
                ]
            )
    else:
        show(["Median IGD × 1000", "MSQ-MODE", *(f"without {part}" for part in PARTS.values())])
        for name in MW + LIRCMOP:
            methods = [ima.MSQMODE(), *(ima.MSQMODE(**{field: False}) for field in PARTS)]
            whole, *others = (igds(MW + LIRCMOP, name, each, options.runs) for each in methods)
            tests = [mannwhitneyu(whole, other) for other in others]
            signs = [
                "≈" if not p < SIGNIFICANCE else "+" if u < options.runs**2 / 2 else "−" for u, p in tests
            ]
            show(
                [
                    name,
                    np.median(whole),
                    *(f"{1000 * np.median(own):.1f} {sign}" for own, sign in zip(others, signs)),
                ]
            )


if __name__ == "__main__":
    main()
