"""Many attacks on the same images: a grid over models, attacks, parameters and seeds."""

import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import jax
import numpy as np
from jax import Array

from jaxattack.attacks import ATTACKS
from jaxattack.attacks.base import Attack
from jaxattack.core.inputs import as_images, as_labels
from jaxattack.core.model import BlackBox, Model
from jaxattack.driver.attacking import as_targets, attack_subject, require_fit
from jaxattack.driver.results import COLUMNS, AttackResult
from jaxattack.driver.scoring import scorer_for
from jaxattack.driver.subject import prepare, require_model
from jaxsweep.devices import replicate
from jaxsweep.files import StrPath
from jaxsweep.runs import runner
from jaxsweep.runs.folder import Sweep
from jaxsweep.runs.grid import Variant, by_compilation, named, variants
from jaxsweep.runs.job import RUNS, Block, Job, Measure, Tables, common_arguments, digest

BATCHES_A_CHUNK = 4  # enough that lanes are mostly refilled, few enough that a kill costs little
PROBED_IMAGES = 16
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
    devices = tuple(jax.local_devices())

    def attack_on(model: Model | BlackBox, method: Attack, seed: int, own: slice) -> AttackResult:
        subject = prepare(model, images[own], labels[own], batch_size, devices, quantize=quantize)
        wanted, seed_key = None if targets is None else targets[own], jax.random.fold_in(key, seed)
        result = attack_subject(
            seed_key, subject, method, wanted, quantize, indices=np.arange(len(labels))[own]
        )
        if result.interruption is not None:
            raise result.interruption
        return result

    blocks, hashes = [], {}
    for name, model in given.items():
        require_model(model)
        for variant in grid:
            require_fit(model, variant.method)
        probes = as_images(images[:PROBED_IMAGES], model.input_shape)
        hashes[name] = _fingerprint(model, probes)
        placed = replicate(model, devices) if isinstance(model, Model) else model
        size = BATCHES_A_CHUNK * scorer_for(placed, probes.shape[1:], batch_size, devices).batch_size
        run = functools.partial(attack_on, placed)
        blocks += [_block(name, group, seeds, labels, size, run) for group in by_compilation(grid)]
    slices = (images[start : start + 256] for start in range(0, len(images), 256))
    data = {"count": len(labels), "images": digest(list(map(digest, slices))), "labels": digest(labels)}
    arguments |= {"data": data, "models": hashes, "quantize": quantize}
    arguments["targets"] = None if targets is None else digest(targets)
    measures = [Measure("correct"), Measure("success", among="correct")]
    measures += [Measure(column, among="success") for column in ("queries", "l2", "linf")]
    varied = list(map(_column, vary or ()))
    job = Job("jaxattack", arguments, blocks, ("model",), varied, measures, NOTE, repeats=seeds)
    return runner.run(job, out, chunk_size, progress)


def _block(
    model: str,
    group: list[Variant],
    seeds: int,
    labels: np.ndarray,
    size: int,
    run: Callable[[Attack, int, slice], AttackResult],
) -> Block:
    count = len(labels)

    def start(first: int, last: int, _: int) -> Callable[[], Tables]:
        cell, seed, image = map(int, np.unravel_index(first, (len(group), seeds, count)))
        own = slice(image, image + last - first)
        result = run(group[cell].method, seed, own)
        rows = {"seed": np.full(last - first, seed), "image": np.arange(count)[own], "label": labels[own]}
        found = {"run": np.flatnonzero(result.success), "adversarial": result.adversarial[result.success]}
        return lambda: {RUNS: rows | result.columns(), "examples": found}

    cells = [
        {"model": model, "attack": variant.name}
        | {_column(name): value for name, value in variant.values.items()}
        for variant in group
    ]
    return Block(cells, len(group) * seeds * count, count, lambda: size, start)


def _column(parameter: str) -> str:
    """A varied parameter's column, which must not be that of a result, as `queries` and `ssim` are."""
    return f"{parameter}_asked" if parameter in COLUMNS else parameter


def _fingerprint(model: Model | BlackBox, images: np.ndarray) -> dict[str, Any]:
    """What tells one model from another. A black box has only its name: a probe would cost queries."""
    if isinstance(model, BlackBox):
        return {"function": getattr(model.predict, "__qualname__", None)}
    scorer = scorer_for(model, images.shape[1:])
    weights = jax.make_jaxpr(model.logits)(images[:1]).consts  # those that `apply` captures too
    return {"weights": digest(*weights), "predictions": digest(scorer.clean_logits(images).argmax(1))}
