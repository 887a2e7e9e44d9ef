"""`solve`, its exact method and `Memetic`, beside pygmo's NSGA-II."""

import json
import time
from collections.abc import Iterator

import jax
import numpy as np

import jaxopt_ima as ima
from jaxopt_ima.spec.level import task_level
from jaxopt_ima.study.indicators import gap
from scripts import SHARED
from scripts.benchmarks.harness import Row, command, timed
from scripts.benchmarks.scheduling_peers import pygmo_nsga2
from scripts.fronts import known_fronts, points

PEER_SECONDS = 10


def quality(front: object, name: str) -> str:
    front = np.reshape(np.asarray(front, float), (-1, 2))
    if not len(front):
        return "nothing feasible"
    return f"gap {gap(front, np.ones(len(front), bool), known_fronts(name)['tasks']):.2%}"


def tasks_alone(system: ima.System) -> ima.System:
    fields = system.model_dump(include={"tasks", "partitions", "separate"}, exclude_none=True)
    return ima.System.model_validate(fields)


def peer(work: str, system: ima.System, name: str) -> Row:
    start = time.perf_counter()
    front = pygmo_nsga2(task_level(system), 0, seconds=PEER_SECONDS).front()
    seconds = time.perf_counter() - start
    return Row(work, "pygmo NSGA-II", seconds, seconds, quality(front, name), peer=True)


def case_exact_front() -> Iterator[Row]:
    work = "The paper's system: the best fronts"
    first, warm, solution = timed(lambda: ima.solve(0, ima.example()), repeats=1)
    yield Row(
        work, "solve", first, warm, f"{solution.tasks.status}, {quality(points(solution.tasks), 'paper')}"
    )
    first, warm, text = timed(lambda: command("jaxopt_ima", "solve", "--json"), repeats=1)
    yield Row(work, "jaxopt-ima solve", first, warm, json.loads(text)["tasks"]["status"])
    yield peer(work, ima.example(), "paper")


def case_memetic_large() -> Iterator[Row]:
    work, system = (
        "200 tasks on 24 partitions: the best front",
        tasks_alone(ima.load(SHARED / "ima/large.json")),
    )
    first, warm, solution = timed(lambda: ima.solve(0, system, time_limit=0.8), repeats=1)
    yield Row(work, "solve, time limit 0.8 s", first, warm, quality(points(solution.tasks), "large"))
    problem, algorithm = ima.task_problem(system), ima.Memetic(population_size=8, generations=50)
    first, warm, front = timed(lambda: ima.optimize(jax.random.key(0), problem, algorithm))
    yield Row(
        work, "Memetic(8, 50) under optimize", first, warm, quality(front.objectives[front.valid], "large")
    )
    yield peer(work, system, "large")


def case_solve_huge() -> Iterator[Row]:
    arguments = "solve", SHARED / "ima/huge.json", "--time-limit", 3, "--json"
    first, warm, text = timed(lambda: command("jaxopt_ima", *arguments), repeats=0)
    levels = [json.loads(text)[level] for level in ("tasks", "partitions")]
    found = ", ".join(f"{level['status']} ({len(level['front'])} points)" for level in levels)
    yield Row("2,000 tasks, 120 partitions, 16 nodes", "jaxopt-ima solve --time-limit 3", first, warm, found)


def case_solve_msq_mode_again() -> Iterator[Row]:
    first, warm, text = timed(lambda: command("jaxopt_ima", "solve", "--algorithm", "msq-mode", "--json"))
    front = [
        (point["utilization"], point["mean_finish_time"]) for point in json.loads(text)["tasks"]["front"]
    ]
    work = "The paper's system by MSQ-MODE, start-up included"
    yield Row(work, "jaxopt-ima solve --algorithm msq-mode", first, warm, quality(front, "paper"))
