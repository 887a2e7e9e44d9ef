"""`attack`: the clean pass, the search in refilled lanes, and the re-check."""

import dataclasses
import warnings
from typing import Any

import jax
import numpy as np
from jax import Array

from jaxattack.attacks.base import UNTARGETED, Attack, Goal, ScoreAttack
from jaxattack.core.inputs import as_labels
from jaxattack.core.model import BlackBox, Model
from jaxattack.driver.certification import certify_subject
from jaxattack.driver.pool import Finished, Pool
from jaxattack.driver.recheck import margins_of, recheck, unattacked
from jaxattack.driver.results import AttackResult
from jaxattack.driver.subject import Subject, prepare
from jaxsweep.devices import Devices
from jaxsweep.errors import InputError
from jaxsweep.ui.terminal import progress_bar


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
    result = attack_subject(key, subject, method, targets, quantize, progress, floors, first_index)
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
    progress: bool = False,
    floors: Any = None,
    first_index: int = 0,
) -> AttackResult:
    """`attack`, on inputs that are prepared already. An interruption is only recorded, in the result."""
    require_fit(subject.model, method)
    subject = subject.quantized() if quantize else subject
    scorer, labels, logits = subject.scorer, subject.labels, subject.logits
    targets = as_targets(targets, labels, logits.shape[1])
    floor = np.zeros(len(labels), np.float32)
    if floors is not None:
        floor[:] = floors
    elif method.floor_norm is not None:
        floor[:] = certify_subject(subject, method.floor_norm, progress=progress).radius
    goals = Goal(subject.images, labels, targets, margins_of(logits, labels, targets), floor, quantize)  # type: ignore[arg-type]
    result = unattacked(subject, floor)
    if subject.unstable:
        result.status[:] = "unstable_model"
        return result

    pool = Pool(key, scorer, goals, method, np.flatnonzero(result.correct), first_index, result.queries)
    unchecked: list[Finished] = []
    name, count = type(method).__name__, result.correct.sum()
    # A black box may fail at any call, so nothing that it has finished is left waiting.
    enough = 1 if isinstance(scorer.model, BlackBox) else scorer.batch_size
    try:
        with progress_bar(name, count, unit="images", show=progress) as advance:
            for finished in pool.run():
                unchecked.append(finished)
                advance(len(finished.rows))
                if sum(len(each.rows) for each in unchecked) >= enough:
                    recheck(result, unchecked, scorer, goals, method)
    except BaseException as error:
        if not isinstance(error, KeyboardInterrupt) and error is not scorer.failure:
            raise
        result = dataclasses.replace(result, interruption=error)
    if unchecked:
        recheck(result, unchecked, scorer, goals, method)
    return result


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
