"""`attack`: the clean pass, the search in refilled lanes, and the re-check."""

import copy
import dataclasses
import math
import threading
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import numpy as np
from jax import Array

from jaxattack.attacks.base import UNTARGETED, Attack, Goal, ScoreAttack
from jaxattack.core.inputs import as_labels
from jaxattack.core.model import BlackBox, Model
from jaxattack.driver.certification import certify_subject
from jaxattack.driver.lanes import Task
from jaxattack.driver.pool import Finished, Pool
from jaxattack.driver.recheck import recheck, unattacked
from jaxattack.driver.results import AttackResult
from jaxattack.driver.scoring import margins_of
from jaxattack.driver.subject import Subject, prepare
from jaxsweep.devices import Devices
from jaxsweep.errors import InputError
from jaxsweep.ui.terminal import Advance, progress_bar

LEAST_RECHECK = 64  # examples that are checked together, so that the host's part of it counts for little


def attack(
    key: Array,
    model: Model | BlackBox,
    images: Any,
    labels: Any,
    method: Attack,
    *,
    targets: Any = None,
    batch_size: int | None = None,
    quantize: bool = False,
    progress: bool = False,
    floors: Any = None,
    first_index: int = 0,
    devices: Devices = None,
) -> AttackResult:
    """Attack each rightly classified image, and check every result again outside the search.

    Args:
        key: image i draws from `jax.random.fold_in(key, first_index + i)`.
        model: a `Model`, or a `BlackBox` for the attacks that need only scores.
        images: (N, H, W, C), uint8 or floats in [0, 1].
        labels: (N,) class indices.
        method: an attack, such as `PGD(8 / 255)` or `Square()`.
        targets: the class that each image, or all of them, must be taken for. None accepts any wrong class.
        batch_size: the most images in one call of the model. It changes no image's draws.
        quantize: search among 8-bit images, starting from the nearest one to each clean image.
        progress: show a progress bar on standard error.
        floors: each image's certified radius in the attack's norm, if you have it already.
        first_index: the index of the first image in a larger set, from which its draws follow.
        devices: JAX devices to spread each batch over.

    Returns:
        An `AttackResult`. After Ctrl-C, or an exception in a `BlackBox`, it warns and returns the finished
        images; the others have the status `interrupted`, and `interruption` holds the cause.

    >>> import jax, jaxattack as ja
    >>> model, (images, labels) = ja.load_model("mnist-mlp"), ja.load_data("digits", limit=4)
    >>> ja.attack(jax.random.key(0), model, images, labels, ja.PGD(5.0)).success_rate
    1.0
    """
    require_fit(model, method)
    subject = prepare(model, images, labels, batch_size, devices, quantize=quantize)
    indices = first_index + np.arange(len(subject.labels))
    result = attack_subject(key, subject, method, targets, quantize, progress, floors, indices)
    if result.interruption is not None:
        left = np.count_nonzero(result.status == "interrupted")
        warnings.warn(f"stopped by {result.interruption!r}: {left} images are unfinished", stacklevel=2)
    return result


def attack_subject(
    key: Array,
    subject: Subject,
    method: Attack,
    targets: Any = None,
    quantize: bool = False,
    progress: bool | str = False,
    floors: Any = None,
    indices: np.ndarray | None = None,
    deadline: float = math.inf,
    search_model: Model | None = None,
) -> AttackResult:
    """`attack`, on inputs that are prepared already. An interruption is only recorded, in the result.

    Args:
        method: each of its traced parameters may be an array (N,), with a value for each image.
        progress: whether to show a progress bar, or its label.
        indices: (N,), or (N, k): what is folded into `key`, in turn, for each image's draws.
        deadline: the `time.monotonic()` at which to stop. Images that are unfinished then are `interrupted`.
        search_model: what the attack sees in place of the model, which still gives the verdicts.
    """
    require_fit(subject.model, jax.tree.map(lambda _: 0, method))
    quantize = quantize or subject.model.whole_levels
    subject = subject.quantized() if quantize else subject
    scorer, labels, count = subject.scorer, subject.labels, len(subject.labels)
    targets = as_targets(targets, labels, subject.logits.shape[1])
    floor = np.zeros(count, np.float32)
    if floors is not None:
        floor[:] = floors
    elif method.floor_norm is not None:
        floor[:] = certify_subject(
            subject, method.floor_norm, method.floor_method, progress=bool(progress)
        ).radius
    units = scorer.units(subject.logits)
    margins, slack = margins_of(subject.logits, labels, targets) / units, scorer.slack / units
    goals = Goal(subject.images, labels, targets, margins + slack, floor, quantize, units, slack)  # type: ignore[arg-type]
    folds = np.reshape(np.arange(count) if indices is None else indices, (count, -1)).astype(np.uint32)
    tasks = Task(goals, jax.tree.map(lambda leaf: _for_each(leaf, count), method), folds)  # type: ignore[arg-type]
    result, rows = unattacked(subject, floor, margins), np.flatnonzero(subject.correct)
    model = search_model or scorer.search_model
    pool = Pool(key, scorer, model, tasks, result.queries)
    label = progress if isinstance(progress, str) else type(method).__name__
    try:
        with progress_bar(label, len(rows), unit="images", show=bool(progress)) as advance:
            _search(pool, rows, result, deadline, advance)
    except BaseException as error:
        if not isinstance(error, KeyboardInterrupt) and error is not scorer.failure:
            raise
        return dataclasses.replace(result, interruption=error)
    return result


def _for_each(parameter: Any, count: int) -> np.ndarray:
    array = np.asarray(parameter)
    return np.broadcast_to(
        array.astype({"f": np.float32, "i": np.int32}.get(array.dtype.kind, array.dtype)), count
    )


def _search(pool: Pool, rows: np.ndarray, result: AttackResult, deadline: float, advance: Advance) -> None:
    """Attack `rows` and enter them in `result`. A stream's share is fixed, so timing changes no result."""
    # A black box may fail at any call, so nothing that it has finished is left waiting.
    enough = 1 if isinstance(pool.model, BlackBox) else max(pool.scorer.batch_size, LEAST_RECHECK)
    stop, streams = threading.Event(), pool.streams_for(len(rows))

    def stream(share: np.ndarray) -> None:
        own = copy.copy(pool)
        unchecked: list[Finished] = []
        try:
            for finished in own.run(share, math.ceil(len(rows) / streams)):
                unchecked += finished
                advance(sum(len(each.rows) for each in finished))
                if sum(len(each.rows) for each in unchecked) >= enough:
                    recheck(result, unchecked, pool.scorer, pool.tasks)
                if stop.is_set() or time.monotonic() > deadline:
                    break
            unchecked += (finished := own.flush())
            advance(sum(len(each.rows) for each in finished))
        finally:
            if unchecked:
                recheck(result, unchecked, pool.scorer, pool.tasks)

    if not len(rows) or time.monotonic() > deadline:
        return
    with ThreadPoolExecutor(streams) as threads:
        try:
            others = [threads.submit(stream, rows[first::streams]) for first in range(1, streams)]
            stream(rows[::streams])
            for other in others:
                other.result()
        finally:
            stop.set()


def require_fit(model: Any, method: Any) -> None:
    """Refuse what is no attack, or one that this model can't serve."""
    if not isinstance(method, Attack):
        raise InputError(f"method must be an attack, such as ASES() or PGD(), not {method!r}")
    name = type(method).__name__
    if any(np.ndim(leaf) for leaf in jax.tree.leaves(method)):
        raise InputError(f"{name}'s parameters must be single numbers; `sweep` runs several values")
    if isinstance(model, BlackBox) and not isinstance(method, ScoreAttack):
        raise InputError(
            f"{name} needs gradients, and {model.name or 'a BlackBox'} gives only scores: try Square"
        )


def as_targets(targets: Any, labels: np.ndarray, classes: int | None = None) -> np.ndarray:
    """The class (N,) that each image must be taken for, or UNTARGETED."""
    if targets is None:
        return np.full_like(labels, UNTARGETED)
    every = np.full(len(labels), targets) if np.ndim(targets) == 0 else targets
    checked = as_labels(every, len(labels), classes, "targets")
    if (same := np.flatnonzero(checked == labels)).size:
        raise InputError(
            f"targets must differ from labels, but image {same[0]} has {labels[same[0]]} as both"
        )
    return checked
