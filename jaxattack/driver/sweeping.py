"""Many attacks on the same images: a grid over models, attacks, parameters and seeds."""

import math
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import numpy as np
from jax import Array

from jaxattack.core.inputs import as_labels
from jaxattack.driver.analyses import Analysis, AnalysisRows
from jaxattack.driver.attacking import as_targets, attack_subject, require_fit
from jaxattack.driver.methods import METHODS
from jaxattack.driver.pool import take
from jaxattack.driver.results import COLUMNS
from jaxattack.driver.source import Source, data_hashes
from jaxattack.driver.subject import require_model
from jaxsweep.devices import device_plan
from jaxsweep.errors import InputError
from jaxsweep.files import StrPath
from jaxsweep.runs import runner
from jaxsweep.runs.folder import Sweep
from jaxsweep.runs.grid import Variant, by_compilation, named, variants
from jaxsweep.runs.job import RUNS, Block, Job, Measure, Tables, common_arguments, digest

CPU_IMAGES, ACCELERATOR_IMAGES = 32, 256  # that a device gets of an analysis's chunk: some minutes of work
MEASURES = (
    Measure("correct"),
    Measure("success", among="correct"),
    *(Measure(column, among="success") for column in ("queries", "l2", "linf")),
)
NOTE = (
    "A run is one attack on one image. success is a share of the rightly classified images; queries and the "
    "distances are means over the successes. An image counts once in an interval, however many seeds it had."
)


def sweep(
    key: Array,
    models: Any,
    images: Any,
    labels: Any,
    attacks: Any,
    *,
    seeds: int = 1,
    vary: Mapping[str, Iterable[Any]] | None = None,
    targets: Any = None,
    batch_size: int | None = None,
    quantize: bool = False,
    out: StrPath | None = None,
    chunk_size: int | None = None,
    progress: bool = False,
) -> Sweep:
    """Run each attack on each model and image, on all local devices.

    Seed s gives what `attack` gives with `jax.random.fold_in(key, s)`. The result has `rows`, one for each
    setting, seed and image, and the table "examples", with `adversarial` for each success.

    Args:
        models: a `Model` or `BlackBox`, a list of them, or a dictionary that names them.
        images: (N, H, W, C), uint8 or floats in [0, 1]. They are read a chunk at a time.
        labels: (N,) class indices.
        attacks: a name or an attack, a list of them, or a dictionary that names them. In their place,
            `Certify`, `Verify` or `Evaluate` ("certify", "verify", "evaluate") sweeps that function.
        seeds: the runs of each setting on each image.
        vary: values for parameters. Traced ones share one compilation.
        targets, batch_size, quantize, progress: as in `attack`.
        out: a folder to write, or to resume.
        chunk_size: the runs that are stored together, and that a kill may lose.
    """
    job = job_of(key, models, images, labels, attacks, seeds, vary, targets, batch_size, quantize)
    return runner.run(job, out, chunk_size, progress)


def job_of(
    key: Array,
    models: Any,
    images: Any,
    labels: Any,
    methods: Any,
    seeds: int = 1,
    vary: Mapping[str, Iterable[Any]] | None = None,
    targets: Any = None,
    batch_size: int | None = None,
    quantize: bool = False,
) -> Job:
    """What `sweep` hands to the runner."""
    given = named(models, lambda model: getattr(model, "name", None) or "model", "model")
    grid = variants(methods, vary, METHODS)
    arguments = common_arguments(key, seeds, grid)
    images = images if hasattr(images, "shape") else np.asarray(images)
    labels = as_labels(labels, len(images))
    targets = None if targets is None else as_targets(targets, labels)
    analysis = _analysis_of(grid, targets)
    blocks, hashes = [], {}
    for name, model in given.items():
        require_model(model)
        for variant in [] if analysis else grid:
            require_fit(model, variant.method)
        source = Source(model, images, labels, batch_size, quantize)
        hashes[name] = source.fingerprint()
        if analysis:
            blocks += [_analysis_block(key, name, source, variant, seeds) for variant in grid]
        else:
            blocks += [_block(key, name, source, group, seeds, targets) for group in by_compilation(grid)]
    arguments |= {"data": data_hashes(images, labels), "models": hashes, "quantize": quantize}
    arguments["targets"] = None if targets is None else digest(targets)
    measures, note = (analysis.measures, analysis.note) if analysis else (MEASURES, NOTE)
    varied = [_column(name, grid[0]) for name in vary or ()]
    return Job("jaxattack", arguments, blocks, ("model",), varied, measures, note, repeats=seeds)


def _analysis_of(grid: list[Variant], targets: Any) -> Analysis | None:
    """One of the grid's analyses, or None if it is a grid of attacks."""
    analysis = next((each.method for each in grid if isinstance(each.method, Analysis)), None)
    if analysis and any(type(each.method) is not type(analysis) for each in grid):
        raise InputError(
            f"{METHODS.name_of(analysis)} gives other columns than the other methods: sweep it apart"
        )
    if analysis and targets is not None:
        raise InputError(f"targets are for attacks, and {METHODS.name_of(analysis)} takes none")
    return analysis


def _block(key: Array, model: str, source: Source, group: list[Variant], seeds: int, targets: Any) -> Block:
    """A lane is a setting, a seed and an image, so a chunk fills its batches however few the images are."""
    shape = len(group), seeds, len(source.labels)
    methods = jax.tree.map(lambda *values: np.array(values), *(variant.method for variant in group))
    norm, bounds = group[0].method.floor_norm, group[0].method.floor_method

    def start(first: int, last: int, _: int) -> Callable[[], Tables]:
        cell, seed, image = np.unravel_index(np.arange(first, last), shape)
        result = attack_subject(
            key,
            source.subject(image),
            take(methods, cell),
            None if targets is None else targets[image],
            source.quantize,
            floors=None if norm is None else source.floors(image, norm, bounds),
            indices=np.stack([seed, image], 1),
        )
        if result.interruption is not None:
            raise result.interruption
        rows = {"seed": seed, "image": image, "label": source.labels[image]}
        found = {"run": np.flatnonzero(result.success), "adversarial": result.adversarial[result.success]}
        return lambda: {RUNS: rows | result.columns(), "examples": found}

    return Block(_cells(model, group), math.prod(shape), math.prod(shape), source.chunk_size, start)


def _analysis_block(key: Array, model: str, source: Source, variant: Variant, seeds: int) -> Block:
    """Each device takes a part of each chunk, and is steered by a thread of its own."""
    count, sources = len(source.labels), source.by_device

    def start(first: int, last: int, _: int) -> Callable[[], Tables]:
        seed, image = np.divmod(np.arange(first, last), count)

        def run(own: Source, rows: np.ndarray) -> AnalysisRows:
            with jax.default_device(own.scorer.devices[0] if own.scorer.devices else None):
                subject = own.subject(rows).probed()
                own_key = jax.random.fold_in(jax.random.fold_in(key, seed[0]), rows[0])
                found = variant.method.run(own_key, subject, source.quantize)
            return found._replace(columns={"correct": subject.correct} | found.columns)

        parts = np.array_split(image, min(len(sources), len(image)))
        with ThreadPoolExecutor(len(parts)) as threads:
            found = list((threads.map if len(parts) > 1 else map)(run, sources, parts))
        columns = {name: np.concatenate([each.columns[name] for each in found]) for name in found[0].columns}
        rows = {"seed": seed, "image": image, "label": source.labels[image]} | columns
        examples = {
            "run": np.flatnonzero(np.concatenate([each.has_example for each in found])),
            "adversarial": np.concatenate([each.adversarial[each.has_example] for each in found]),
        }
        return lambda: {RUNS: rows, "examples": examples}

    each = ACCELERATOR_IMAGES if device_plan(source.scorer.devices).accelerator else CPU_IMAGES
    return Block(_cells(model, [variant]), seeds * count, count, lambda: each * len(sources), start)


def _cells(model: str, group: list[Variant]) -> list[dict[str, Any]]:
    return [
        {"model": model, "attack": variant.name}
        | {_column(name, variant): value for name, value in variant.values.items()}
        for variant in group
    ]


def _column(parameter: str, variant: Variant) -> str:
    """A varied parameter's column, which must not be that of a result, as `queries` and `ssim` are."""
    is_taken = parameter in COLUMNS and not isinstance(variant.method, Analysis)
    return f"{parameter}_asked" if is_taken else parameter
