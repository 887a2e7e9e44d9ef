"""Sweeps beside the bare kernels that they run, and how long the commands take to answer."""

import subprocess
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import jax
import numpy as np

import jaxattack as ja
import jaxopt_ima as ima
from jaxattack.driver import sweeping
from jaxopt_ima.algorithms import ALGORITHMS
from jaxopt_ima.study.subjects import subjects_of
from jaxopt_ima.study.sweeping import job_of
from jaxsweep.devices import device_plan, planned
from jaxsweep.runs.folder import Chunk, write_chunk
from jaxsweep.runs.grid import variants
from scripts import SHARED
from scripts.benchmarks.harness import Row, command, timed
from scripts.samples import CIFAR, RESNET

KEY = jax.random.key(0)
RUNS, BARE_RUNS, BARE_IMAGES = 10_000, 125, 500


def into_folder(sweep, *arguments, **options):
    with tempfile.TemporaryDirectory() as folder:
        return sweep(KEY, *arguments, out=folder, **options).rows


def case_scheduling_sweep() -> Iterator[Row]:
    work = f"{RUNS:,} MSQ-MODE runs, paper's task level"
    system, algorithm = ima.example(), ima.MSQMODE()
    first, warm, rows = timed(
        lambda: into_folder(ima.sweep, system, algorithm, seeds=RUNS, levels=["tasks"]), 1
    )
    yield Row(work, "`sweep`, checked and written", first, warm, f"{rows['feasible'].mean():.1%} feasible")
    kernel, problem = jax.jit(jax.vmap(ima.optimize, (0, None, None))), ima.task_problem(system)
    batches = jax.random.split(KEY, (RUNS // BARE_RUNS, BARE_RUNS))
    kernel(batches[0], problem, algorithm).valid.block_until_ready()
    _, warm, found = timed(lambda: [kernel(keys, problem, algorithm).valid.any(1) for keys in batches], 0)
    yield Row(
        work,
        f"bare `vmap(optimize)`, {BARE_RUNS} at a time",
        np.nan,
        warm,
        f"{np.mean(found):.1%} feasible",
        True,
    )


def case_scheduling_host_share() -> Iterator[Row]:
    """The host's work on a chunk (check, score, write) beside the wait for its kernels."""
    systems = {
        "large": ima.load(SHARED / "ima/large.json"),
        "60 periodic tasks": ima.generate(0, periodic=True),
    }
    grid, runs = variants(ima.MSQMODE(coding="categorical"), None, ALGORITHMS), 64
    for name, system in systems.items():
        (block,) = job_of(KEY, subjects_of({name: system}, ["tasks"]), grid, runs, 0).blocks
        first, kernels, finish = timed(lambda block=block: block.start(0, runs, runs), 1)
        with tempfile.TemporaryDirectory() as folder:
            chunk = Chunk(0, 0, runs, 0, Path(folder) / "chunk.npz")
            host = timed(lambda chunk=chunk, finish=finish: write_chunk(chunk, finish()))[1]
        share = (
            f"{finish()['runs']['points'].sum():,} points; the host's work is {host / kernels:.2%} of that"
        )
        yield Row(f"A chunk of {runs} categorical MSQ-MODE runs, {name}", "kernels", first, kernels, share)


def case_attack_sweep() -> Iterator[Row]:
    model, (images, labels) = ja.load_model("mnist-mlp"), ja.load_data(SHARED / "data/mnist_test.npz")
    work, method = f"PGD-L2 on {len(images):,} digits, `mnist-mlp`", ja.PGD(epsilon=1.0, norm=2, steps=50)
    first, warm, rows = timed(lambda: into_folder(ja.sweep, model, images, labels, method), 1)
    yield Row(work, "`sweep`, checked and written", first, warm, f"{rows['success'].mean():.1%} broken")
    kernel = jax.jit(jax.vmap(ja.attack_one, (0, None, 0, 0, None)))
    parts = len(images) // BARE_IMAGES
    batches = list(
        zip(jax.random.split(KEY, (parts, BARE_IMAGES)), np.split(images, parts), np.split(labels, parts))
    )

    def bare(batches):
        return [kernel(keys, model, some, own, method).success for keys, some, own in batches]

    jax.block_until_ready(bare(batches[:1]))
    _, warm, found = timed(lambda: bare(batches), 0)
    yield Row(
        work,
        f"bare `vmap(attack_one)`, {BARE_IMAGES} at a time",
        np.nan,
        warm,
        f"{np.mean(found):.1%} broken",
        True,
    )


def case_attack_sweep_few_images() -> Iterator[Row]:
    model, (images, labels) = ja.load_model("mnist-mlp"), ja.load_data("digits", limit=4)
    work, method, radii = "PGD-L2, 64 values of ε × 4 digits", ja.PGD(steps=100), np.linspace(0.01, 0.3, 64)
    first, warm, rows = timed(
        lambda: ja.sweep(KEY, model, images, labels, method, vary={"epsilon": radii}).rows
    )
    rate = rows["queries"].sum() / warm
    batch = np.tile(images, (64, 1, 1, 1)), np.tile(labels, 64)
    *times, result = timed(lambda: ja.attack(KEY, model, *batch, method.replace(epsilon=0.15)))
    whole = result.queries.sum() / times[1]
    yield Row(
        work, "`sweep`", first, warm, f"{rate:,.0f} gradients/s, {rate / whole:.0%} of one batch's rate"
    )
    yield Row(work, "`attack` on 256 images at one ε", *times, f"{whole:,.0f} gradients/s", True)


def case_attack_host_share() -> Iterator[Row]:
    """With one stream, this thread's CPU time is the host's work, and the other threads' the kernels'."""
    for source, data, count in (("mnist-mlp", "digits", 64), (RESNET, CIFAR, 4)):
        inputs, cores = (ja.load_model(source), *ja.load_data(data, limit=count)), device_plan().streams
        with planned(streams=1), tempfile.TemporaryDirectory() as folder:
            (block,) = sweeping.job_of(KEY, *inputs, ja.ASES()).blocks
            chunk = Chunk(0, 0, count, 0, Path(folder) / "chunk.npz")
            first = timed(lambda block=block, count=count: block.start(0, count, count), 0)[0]
            clocks = time.perf_counter, time.thread_time, time.process_time
            before = [clock() for clock in clocks]
            write_chunk(chunk, block.start(0, count, count)())
            warm, host, both = (clock() - start for clock, start in zip(clocks, before))
        share = f"the host's work is {host * cores / (both - host):.2%} of the kernels' time on all cores"
        yield Row(f"A chunk of {count} AS-ES runs, {Path(source).stem}", "kernels", first, warm, share)


def case_sweep_commands() -> Iterator[Row]:
    lines = {
        "jaxopt_ima": "sweep --algorithm msq-mode --seeds 100 --vary generations=50,150",
        "jaxattack": "sweep --attack pgd --set norm=2 --vary epsilon=0.5,1,2",
    }
    for package, line in lines.items():

        def run(package=package, line=line):
            with tempfile.TemporaryDirectory() as folder:
                command(package, *line.split(), "--out", folder)
                return len((Path(folder) / "results.csv").read_text().splitlines()) - 1

        first, warm, count = timed(run, 1)
        yield Row(f"`{package.replace('_', '-')} {line}`", "command", first, warm, f"{count} rows")


def case_answers() -> Iterator[Row]:
    def status(*line):
        try:
            command(*line)
        except subprocess.CalledProcessError as error:
            return error.returncode
        return 0

    with tempfile.TemporaryDirectory() as folder:
        system, data = Path(folder) / "system.json", Path(folder) / "images.npz"
        system.write_text('{"tasks": [{"name": "t1", "wcet": -1}]}')
        data.write_text("no archive")
        lines = {
            "`jaxopt-ima --help`": ("jaxopt_ima", "--help"),
            "`jaxattack --help`": ("jaxattack", "--help"),
            "`jaxopt-ima solve` on a bad file": ("jaxopt_ima", "solve", system),
            "`jaxattack evaluate` on a bad file": ("jaxattack", "evaluate", "--data", data),
        }
        for work, line in lines.items():
            first, warm, code = timed(lambda line=line: status(*line))
            yield Row(work, "command", first, warm, f"exit status {code}")
