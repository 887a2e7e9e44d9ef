"""Check every kernel on this machine's accelerator against its CPU, then measure both, and write a table.

    python -m scripts.accelerator_check [WORD ...] [--out FILE]     # the rows whose names hold any WORD

It needs no network and no data. Each side runs in a process of its own and starts nothing new after its share
of ten minutes. Without an accelerator, the second side is the CPU under the accelerator's plan.
"""

import argparse
import dataclasses
import functools
import os
import pickle
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

import jaxattack as ja
import jaxopt_ima as ima
from jaxattack.attacks import ATTACKS
from jaxopt_ima.algorithms import ALGORITHMS
from jaxopt_ima.problems.allocation import from_level
from jaxopt_ima.spec.bulk_checker import BulkChecker
from jaxopt_ima.spec.level import LEVELS
from jaxsweep.devices import out_of_memory, planned
from jaxsweep.files import write_text

SECONDS_A_SIDE = 270
LONGEST_CALL = 1.0  # seconds; a side whose call took longer skips the larger sizes of that series
RUNS, IMAGES, SHAPE = 16, 8, (8, 8, 3)
many = jax.jit(jax.vmap(ima.optimize, (0, None, None)))


class Check(NamedTuple):
    """`run` gives figures, or raises if they fail its own test. The sides may differ by the tolerances."""

    name: str
    run: Callable[[], Any]
    relative: float
    absolute: float = 0.0


def keys(count: int) -> jax.Array:
    return jax.random.split(jax.random.key(0), count)


def search_allocations(name: str, kind: str, periodic: bool) -> float:
    """The mean product of a front's least objectives. Each point must pass the exact check."""
    level = LEVELS[kind].build(ima.generate(0, 20, 6, 3, slack=0.4, periodic=periodic, rules=True))
    sizes = {"population_size": 8, "generations": 20} if name == "memetic" else {}
    fronts = jax.device_get(many(keys(RUNS), from_level(level), ALGORITHMS.build(name, sizes)))
    exact = BulkChecker(level).objectives(fronts.variables[fronts.valid])
    np.testing.assert_allclose(fronts.objectives[fronts.valid], exact, rtol=1e-3)
    return fronts.objectives[fronts.valid.any(1)].min(1).prod(1).mean()


def search_function(name: str) -> float:
    """The mean sum of a point's three objectives, which is 1 on the front."""
    fronts = jax.device_get(many(keys(RUNS), FUNCTION, ALGORITHMS.build(name, {"population_size": 32})))
    scored = ima.evaluate(FUNCTION, fronts.variables)
    np.testing.assert_allclose(scored.objectives[fronts.valid], fronts.objectives[fronts.valid], rtol=1e-4)
    return fronts.objectives[fronts.valid].sum(1).mean()


def simplex(_: None, x: jax.Array) -> Any:
    return x[:3] / x[:3].sum() * (1 + ((x[3:] - 0.5) ** 2).sum()), x[0] - 0.9


FUNCTION = ima.FunctionProblem(simplex, 0.01, np.ones(12))


def network(weights: Any, images: jax.Array) -> jax.Array:
    maps = images - 0.5
    for kernel in weights[:-1]:
        maps = jax.nn.relu(ja.convolve(maps, kernel, ja.Geometry(strides=(2, 2), padding=((1, 1), (1, 1)))))
    return maps.reshape(len(maps), -1) @ weights[-1]


@functools.cache
def subject(count: int = IMAGES, shape: tuple[int, ...] = SHAPE, width: int = 8) -> tuple[Any, ...]:
    """A convolutional network with random weights, images, and the labels that it gives them."""
    draw = np.random.default_rng(0)
    sizes = [(3, 3, 3, width), (3, 3, width, width), (shape[0] * shape[1] // 16 * width, 10)]
    weights = [
        (draw.normal(size=size) * (4 / np.prod(size[:-1])) ** 0.5).astype(np.float32) for size in sizes
    ]
    model, images = ja.Model(network, weights), draw.random((count, *shape), np.float32)
    return model, images, np.array(jax.jit(model.logits)(images).argmax(1))


def scores_and_gradient() -> np.ndarray:
    model, images, _ = subject()
    gradient = jax.jit(jax.grad(lambda images: model.logits(images)[:, 0].sum()))(images)
    return np.append(jax.jit(model.logits)(images), gradient)


def attack(name: str) -> float:
    """The share of the images broken. The driver scores each example again at the highest precision."""
    wanted = {"queries": 300, "epsilon": 1.0, "radius": 1.0, "norm": 2, "patch": 2, "ssim": 0.8}
    fields = {field.name for field in dataclasses.fields(ATTACKS[name])}
    result = ja.attack(
        keys(1)[0], *subject(), ATTACKS.build(name, {k: wanted[k] for k in fields & wanted.keys()})
    )
    assert set(result.status) <= {"success", "not_found", "unreachable"}, set(result.status)
    return result.success.mean()


def checks() -> Iterator[Check]:
    yield Check("network: scores and gradient", scores_and_gradient, 1e-4, 1e-5)
    for method in ("ibp", "crown", "tight"):
        yield Check(f"radius: {method}", lambda m=method: ja.certify(*subject(), method=m).radius, 0.03)
    levels = [(name, "tasks", False) for name in ALGORITHMS]
    levels += [("memetic", "tasks", True), ("msq-mode", "tasks", True), ("memetic", "partitions", False)]
    for name, kind, periodic in levels:
        run = functools.partial(search_allocations, name, kind, periodic)
        yield Check(f"allocation: {name}, {'periodic ' * periodic}{kind}", run, 0.05)
    for name in ("msq-mode", "nsga2", "cmoead"):
        yield Check(f"function: {name}", functools.partial(search_function, name), 0.05)
    for name in ATTACKS:
        yield Check(f"attack: {name}", functools.partial(attack, name), 0, 2.5 / IMAGES)


def evaluations(problem: Any, algorithm: Any, runs: int) -> Callable[[], float]:
    return lambda: float(many(keys(runs), problem, algorithm).evaluations.sum())


def series() -> Iterator[tuple[str, str, list[int], Callable[[int], Callable[[], float]]]]:
    """A name, what it counts, its sizes, and for a size a call that returns its count."""
    tasks = ima.task_problem(ima.example())
    runs, sizes = [32, 1024, 32_768], [1000, 30_000, 1_000_000]
    yield (
        "runs of msq-mode",
        "evaluations",
        runs,
        lambda n: evaluations(tasks, ima.MSQMODE(generations=50), n),
    )
    yield "runs of nsga2", "evaluations", runs, lambda n: evaluations(FUNCTION, ima.NSGA2(generations=20), n)
    yield (
        "population of msq-mode",
        "evaluations",
        sizes,
        lambda n: evaluations(FUNCTION, ima.MSQMODE(n, 20), 1),
    )

    def queries(method: Any, count: int) -> Callable[[], float]:
        given = subject(count, (32, 32, 3), 32)
        return lambda: float(ja.attack(keys(1)[0], *given, method).queries.sum())

    batches = [16, 256, 4096]
    yield "images of pgd", "queries", batches, functools.partial(queries, ja.PGD(1e-4, steps=20))
    yield (
        "images of as-es",
        "queries",
        batches,
        functools.partial(queries, ja.ASES(epsilon=1e-4, queries=200)),
    )


def measure(words: list[str]) -> dict[str, Any]:
    """One side's results by name: figures, counts a second, or a text that says why there are none."""
    deadline, found = time.monotonic() + SECONDS_A_SIDE, {"device": jax.devices()[0].device_kind}

    def attempt(name: str, run: Callable[[], Any]) -> None:
        if any(word in name for word in words or [""]):
            try:
                found[name] = np.asarray(run()) if time.monotonic() < deadline else "not run: out of time"
            except ModuleNotFoundError as error:
                found[name] = f"not run: needs {error.name}"
            except Exception as error:
                cause = " ".join(f"{type(error).__name__}: {error}".split())[:200]
                found[name] = "not run: out of memory" if out_of_memory(error) else f"FAILED: {cause}"
            print(f"{found['device']}: {name}", file=sys.stderr, flush=True)

    for check in checks():
        attempt(check.name, check.run)
    for name, unit, sizes, make in series():
        seconds = [0.0]

        def rate(size: int, make: Any = make, seconds: list[float] = seconds) -> float:
            (call := make(size))()
            began, count = time.perf_counter(), call()
            seconds.append(time.perf_counter() - began)
            return count / seconds[-1]

        for size in sizes:
            if seconds[-1] < LONGEST_CALL:
                attempt(f"speed: {size:,} {name}, {unit} a second", functools.partial(rate, size))
    return found


def table(cpu: dict[str, Any], device: dict[str, Any]) -> list[str]:
    name = "CPU, with the accelerator's plan" if device["device"] == "cpu" else device["device"]
    lines = [f"{name}, beside {os.cpu_count()} CPU cores; jax {jax.__version__}", ""]
    lines += [f"| Row | CPU | {name} | Result |", "|---|---|---|---|"]
    limits = {check.name: (check.relative, check.absolute) for check in checks()}
    for row in list(device | cpu)[1:]:
        both = cpu.get(row, "not run: too slow"), device.get(row, "not run: too slow")
        if texts := [each for each in both if isinstance(each, str)]:
            result = min(texts)  # a failure comes first
        elif row in limits:
            result = "agrees" if np.allclose(both[1], both[0], *limits[row]) else "FAILED: the two differ"
        else:
            result = f"{both[1] / both[0]:.3g} times as fast"
        cells = ("" if isinstance(each, str) else f"{np.mean(each):.4g}" for each in both)
        lines.append(f"| {row} | {' | '.join(cells)} | {result} |")
    return lines


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("words", nargs="*")
    parser.add_argument("--out", type=Path, default=Path("out/accelerator-check.md"))
    parser.add_argument("--side", choices=["cpu", "device"], help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.side:
        with planned(accelerator=options.side == "device"):
            options.out.write_bytes(pickle.dumps(measure(options.words)))
        return
    sides = []
    with tempfile.TemporaryDirectory() as folder:
        for side, settings in (("cpu", {"JAX_PLATFORMS": "cpu"}), ("device", {})):
            path = Path(folder) / side
            line = [sys.executable, "-m", "scripts.accelerator_check", "--side", side, "--out", str(path)]
            subprocess.run([*line, *options.words], env=os.environ | settings, check=True)
            sides.append(pickle.loads(path.read_bytes()))
    text = "\n".join(table(*sides)) + "\n"
    write_text(options.out, text)
    print(text)
    sys.exit("FAILED" in text)


if __name__ == "__main__":
    main()
