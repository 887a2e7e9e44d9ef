"""Many attacks on the same images: a grid over models, attacks, parameters and seeds."""

import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import jax
import numpy as np
from jax import Array

from jaxattack.attacks import ATTACKS
from jaxattack.core.inputs import as_labels
from jaxattack.driver.attacking import as_targets, attack_subject, require_fit
from jaxattack.driver.pool import take
from jaxattack.driver.results import COLUMNS
from jaxattack.driver.source import Source, data_hashes
from jaxattack.driver.subject import require_model
from jaxsweep.files import StrPath
from jaxsweep.runs import runner
from jaxsweep.runs.folder import Sweep
from jaxsweep.runs.grid import Variant, by_compilation, named, variants
from jaxsweep.runs.job import RUNS, Block, Job, Measure, Tables, common_arguments, digest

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
        attacks: a name or an attack, a list of them, or a dictionary that names them.
        seeds: the runs of each setting on each image.
        vary: values for parameters. Traced ones share one compilation.
        targets, batch_size, quantize, progress: as in `attack`.
        out: a folder to write, or to resume.
        chunk_size: the runs that are stored together, and that a kill may lose.
    """
    given = named(models, lambda model: getattr(model, "name", None) or "model", "model")
    grid = variants(attacks, vary, ATTACKS)
    arguments = common_arguments(key, seeds, grid)
    images = images if hasattr(images, "shape") else np.asarray(images)
    labels = as_labels(labels, len(images))
    if targets is not None:
        targets = as_targets(targets, labels)
    blocks, hashes = [], {}
    for name, model in given.items():
        require_model(model)
        for variant in grid:
            require_fit(model, variant.method)
        source = Source(model, images, labels, batch_size, quantize)
        hashes[name] = source.fingerprint()
        blocks += [_block(key, name, source, group, seeds, targets) for group in by_compilation(grid)]
    arguments |= {"data": data_hashes(images, labels), "models": hashes, "quantize": quantize}
    arguments["targets"] = None if targets is None else digest(targets)
    measures = [Measure("correct"), Measure("success", among="correct")]
    measures += [Measure(column, among="success") for column in ("queries", "l2", "linf")]
    varied = list(map(_column, vary or ()))
    job = Job("jaxattack", arguments, blocks, ("model",), varied, measures, NOTE, repeats=seeds)
    return runner.run(job, out, chunk_size, progress)


def _block(key: Array, model: str, source: Source, group: list[Variant], seeds: int, targets: Any) -> Block:
    """A lane is a setting, a seed and an image, so a chunk fills its batches however few the images are."""
    shape = len(group), seeds, len(source.labels)
    methods = jax.tree.map(lambda *values: np.array(values), *(variant.method for variant in group))
    norm = group[0].method.floor_norm

    def start(first: int, last: int, _: int) -> Callable[[], Tables]:
        cell, seed, image = np.unravel_index(np.arange(first, last), shape)
        result = attack_subject(
            key,
            source.subject(image),
            take(methods, cell),
            None if targets is None else targets[image],
            source.quantize,
            floors=None if norm is None else source.floors(image, norm),
            indices=np.stack([seed, image], 1),
        )
        if result.interruption is not None:
            raise result.interruption
        rows = {"seed": seed, "image": image, "label": source.labels[image]}
        found = {"run": np.flatnonzero(result.success), "adversarial": result.adversarial[result.success]}
        return lambda: {RUNS: rows | result.columns(), "examples": found}

    cells = [
        {"model": model, "attack": variant.name}
        | {_column(name): value for name, value in variant.values.items()}
        for variant in group
    ]
    return Block(cells, math.prod(shape), math.prod(shape), source.chunk_size, start)


def _column(parameter: str) -> str:
    """A varied parameter's column, which must not be that of a result, as `queries` and `ssim` are."""
    return f"{parameter}_asked" if parameter in COLUMNS else parameter
