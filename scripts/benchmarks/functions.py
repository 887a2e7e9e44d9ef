"""The evolutionary algorithms on real variables, beside pymoo's and EvoX's NSGA-II."""

import functools
import time
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

import jaxopt_ima as ima
from jaxopt_ima.algorithms import ALGORITHMS
from jaxopt_ima.study.indicators import non_dominated
from scripts.benchmarks.harness import Row, timed
from scripts.suites import GENERATIONS, many, pymoo_run

RUNS, PEER_RUNS = 30, 2  # a peer runs one at a time, so its time is scaled up
EVOX_GENERATIONS = 250


def case_mw_beside_pymoo() -> Iterator[Row]:
    """The suite's dearest function, with its cosines, and one with three objectives."""
    for name in ("mw2", "mw4"):
        work = f"{name.upper()}, {RUNS} runs of 60,000 evaluations"
        yield from (_ours(work, name, algorithm, GENERATIONS) for algorithm in ("msq-mode", "nsga2"))

        def run(seed: int, generations: int = GENERATIONS, name: str = name) -> np.ndarray:
            found = pymoo_run("nsga2", name, seed, generations)
            return found["F"][found["CV"][:, 0] <= 0]

        yield _peer(work, name, "pymoo NSGA-II", run)


def case_zdt_beside_evox() -> Iterator[Row]:
    yield from _beside_evox("zdt1", (False, True))


def case_dtlz_beside_evox() -> Iterator[Row]:
    yield from _beside_evox("dtlz2", (False,))


def case_vast_population() -> Iterator[Row]:
    problem, keys = ima.benchmark("mw4"), jax.random.split(jax.random.key(0), 1)
    for name in ("msq-mode", "nsga2"):
        for size in (1_000, 100_000):
            algorithm = ALGORITHMS.build(name, {"population_size": size, "generations": 20})
            first, warm, fronts = timed(functools.partial(many, keys, problem, algorithm), 1)
            pace = f"{warm / np.sum(fronts.evaluations) * 1e9:.0f} ns an evaluation"
            yield Row(f"MW4, 20 generations of {size:,}, {name}", name, first, warm, pace)


def _ours(work: str, name: str, algorithm: str, generations: int) -> Row:
    problem, keys = ima.benchmark(name), jax.random.split(jax.random.key(0), RUNS)
    method = ALGORITHMS.build(algorithm, {"generations": generations})
    first, warm, fronts = timed(functools.partial(many, keys, problem, method), 1)
    return Row(
        work, algorithm, first, warm, _quality(ima.igd(fronts.objectives, problem.front, fronts.valid))
    )


def _peer(work: str, name: str, peer: str, run: Callable[..., np.ndarray]) -> Row:
    loading, start = timed(functools.partial(run, 0, 3), repeats=0)[0], time.perf_counter()
    found = [run(seed) for seed in range(PEER_RUNS)]
    warm = (time.perf_counter() - start) * RUNS / PEER_RUNS
    distances = [ima.igd(non_dominated(own), ima.benchmark(name).front) for own in found]
    return Row(work, f"{peer}, from {PEER_RUNS} runs", loading + warm, warm, _quality(distances), peer=True)


def _quality(distances: Any) -> str:
    return f"median IGD {np.median(distances):.4f}"


def _beside_evox(name: str, compilations: tuple[bool, ...]) -> Iterator[Row]:
    work = f"{name.upper()}, {RUNS} runs of 25,000 evaluations"
    yield _ours(work, name, "nsga2", EVOX_GENERATIONS)
    for compiled in compilations:
        yield _peer(work, name, "EvoX NSGA-II" + ", compiled" * compiled, _evox(name, compiled))


def _evox(name: str, compiled: bool) -> Callable[..., np.ndarray]:
    import evox
    import torch
    from evox.problems.numerical import DTLZ2

    class ZDT1(evox.core.Problem):
        def evaluate(self, x: Any) -> Any:
            g = 1 + 9 * x[:, 1:].mean(1)
            return torch.stack([x[:, 0], g - torch.sqrt(x[:, 0] * g)], 1)

    ours = ima.benchmark(name)
    size, count = ours.num_variables, ours.num_objectives
    problem = ZDT1() if name == "zdt1" else DTLZ2(size, count)
    method = evox.algorithms.NSGA2(100, count, torch.zeros(size), torch.ones(size))
    workflow = evox.workflows.StdWorkflow(method, problem)
    step = evox.compile(workflow.step) if compiled else workflow.step

    def run(seed: int, generations: int = EVOX_GENERATIONS) -> np.ndarray:
        torch.manual_seed(seed)
        workflow.algorithm.pop = torch.rand(100, size)
        workflow.init_step()
        for _ in range(generations - 1):
            step()
        return workflow.algorithm.fit.numpy().copy()

    return run
