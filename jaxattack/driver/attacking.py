"""`attack`: the clean pass, the search in refilled lanes, and the re-check."""

import dataclasses
import warnings
from typing import Any

import jax
import numpy as np
from jax import Array

from jaxattack.attacks.base import UNTARGETED, Attack, Goal, ScoreAttack
from jaxattack.core.inputs import LEVELS, as_images, as_labels
from jaxattack.core.model import BlackBox, Model
from jaxattack.driver.pool import Harvest, Pool
from jaxattack.driver.recheck import margins_of, recheck, unattacked
from jaxattack.driver.results import AttackResult
from jaxattack.driver.scoring import ModelScorer, Scorer, scorer_for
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
        images: (N, H, W, C), uint8 or floats in [0, 1].
        targets: the class that each image, or all of them, must be taken for. None accepts any wrong class.
        batch_size: the most images in one call of the model. It changes no image's draws.
        quantize: search among 8-bit images, starting from the nearest one to each clean image.
        floors: each image's certified radius in the attack's norm, if you have it already.
        first_index: the index of the first image in a larger set, from which its draws follow.
        devices: JAX devices to spread each batch over.

    After Ctrl-C, or an exception in a `BlackBox`, it warns and returns the finished images; the others have
    the status `interrupted`, and `interruption` holds the cause.
    """
    require_fit(model, method)
    images = as_images(images, model.input_shape)
    if quantize:
        images = np.rint(images * LEVELS) / LEVELS
    as_labels(labels, len(images))  # before any query is paid for
    scorer = scorer_for(model, images.shape[1:], batch_size, devices)
    logits = scorer.clean_logits(images)
    labels = as_labels(labels, *logits.shape)
    targets = as_targets(targets, labels, logits.shape[1])
    floor = np.zeros(len(images), np.float32)
    if floors is not None:
        floor[:] = floors
    elif method.floor_norm is not None:
        from jaxattack.driver.certification import certify

        floor[:] = certify(model, images, labels, norm=method.floor_norm, progress=progress).radius
    goals = Goal(images, labels, targets, margins_of(logits, labels, targets), floor, quantize)  # type: ignore[arg-type]
    result = unattacked(goals, logits)
    if isinstance(scorer, ModelScorer) and scorer.depends_on_batch(images, logits):
        result.status[:] = "unstable_model"
        return result

    pool = Pool(key, scorer, goals, method, np.flatnonzero(result.correct), first_index, result.queries)
    unchecked: list[Harvest] = []
    try:
        with progress_bar(
            type(method).__name__, result.correct.sum(), unit="images", show=progress
        ) as advance:
            for harvest in pool.run():
                unchecked.append(harvest)
                advance(len(harvest.rows))
                # A black box may fail at any call, so nothing that it has finished is left waiting.
                if scorer.model is None or sum(len(each.rows) for each in unchecked) >= scorer.batch_size:
                    _settle(result, unchecked, scorer, goals, method)
    except BaseException as error:
        if not isinstance(error, KeyboardInterrupt) and error is not scorer.failure:
            raise
        result = dataclasses.replace(result, interruption=error)
    _settle(result, unchecked, scorer, goals, method)
    if result.interruption is not None:
        left = np.count_nonzero(result.status == "interrupted")
        warnings.warn(f"stopped by {result.interruption!r}: {left} images are unfinished", stacklevel=2)
    return result


def _settle(
    result: AttackResult, unchecked: list[Harvest], scorer: Scorer, goals: Goal, method: Attack
) -> None:
    if unchecked:
        harvest = jax.tree.map(lambda *parts: np.concatenate(parts), *unchecked)
        unchecked.clear()
        recheck(result, harvest, scorer, goals, method)


def require_fit(model: Any, method: Any) -> None:
    if not isinstance(model, Model | BlackBox):
        raise InputError(f"model must be a Model or a BlackBox, not {type(model).__name__}: wrap it in one")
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
    if targets is None:
        return np.full_like(labels, UNTARGETED)
    every = np.full(len(labels), targets) if np.ndim(targets) == 0 else targets
    checked = as_labels(every, len(labels), classes, "targets")
    if (same := np.flatnonzero(checked == labels)).size:
        raise InputError(
            f"targets must differ from labels, but image {same[0]} has {labels[same[0]]} as both"
        )
    return checked
