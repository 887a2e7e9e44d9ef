"""A model and images as a sweep holds them: read a chunk at a time, and known by their hashes."""

import contextlib
import functools
import inspect
import math
from typing import Any

import jax
import numpy as np

from jaxattack.core.model import BlackBox, Model
from jaxattack.driver.certification import certify_subject
from jaxattack.driver.scoring import PROBED_IMAGES, scorer_for
from jaxattack.driver.subject import Subject, checked_inputs, classify
from jaxsweep.devices import Devices, device_plan
from jaxsweep.runs.job import digest, program_digest

BATCHES_A_CHUNK = 4  # a stream: enough that lanes are mostly refilled, few enough that a kill costs little
CHUNK_FLOATS = 2**26  # in a chunk's images, of which the host holds a few copies
HASHED_IMAGES = 256  # at a time


class Source:
    """Subjects for any rows of a data set, on `devices` or on all local ones."""

    def __init__(
        self,
        model: Model | BlackBox,
        images: Any,
        labels: np.ndarray,
        batch_size: int | None,
        quantize: bool,
        devices: Devices = None,
    ) -> None:
        self.model, self.images, self.labels, self.quantize = model, images, labels, quantize
        self.probes = checked_inputs(model, images[:PROBED_IMAGES], labels[:PROBED_IMAGES], quantize)
        self.scorer = scorer_for(
            model, self.probes[0].shape[1:], batch_size, devices or tuple(jax.local_devices())
        )
        self.batch_size = batch_size
        self._floors: dict[tuple[float, str], np.ndarray] = {}

    @functools.cached_property
    def by_device(self) -> list["Source"]:
        """A source with its own copy of the model for each device, for work that the host steers."""
        if len(devices := self.scorer.devices or ()) < 2:
            return [self]
        data = self.images, self.labels, self.batch_size, self.quantize
        return [Source(jax.device_put(self.model, device), *data, (device,)) for device in devices]

    def subject(self, rows: np.ndarray) -> Subject:
        """The images `rows`, which may repeat. Each is read and classified once."""
        distinct, places = np.unique(rows, return_inverse=True)
        inputs = checked_inputs(self.model, self.images[distinct], self.labels[distinct], self.quantize)
        subject = classify(self.scorer, *inputs)
        return subject if np.array_equal(distinct, rows) else subject.take(places)

    def floors(self, rows: np.ndarray, norm: float, method: str) -> np.ndarray:
        """The certified radii of the images `rows`. Each is certified once, for all settings and seeds."""
        radii = self._floors.setdefault((norm, method), np.full(len(self.labels), np.nan, np.float32))
        if (missing := np.unique(rows[np.isnan(radii[rows])])).size:
            radii[missing] = certify_subject(self.subject(missing), norm, method).radius
        return radii[rows]

    def chunk_size(self) -> int:
        batches = BATCHES_A_CHUNK * device_plan(self.scorer.devices).streams
        return max(
            min(batches * self.scorer.batch_size, CHUNK_FLOATS // math.prod(self.probes[0].shape[1:])), 1
        )

    def fingerprint(self) -> dict[str, Any]:
        """What tells one model from another. A black box has only its code: a probe would cost queries."""
        if isinstance(self.model, BlackBox):
            code = ""
            with contextlib.suppress(OSError, TypeError):
                code = inspect.getsource(self.model.predict)
            return {"function": getattr(self.model.predict, "__qualname__", None), "program": digest(code)}
        subject = classify(self.scorer, *self.probes)
        return {
            "weights": digest(*jax.tree.leaves(self.model.params)),
            "program": program_digest(Model.logits, self.model, subject.images[:1]),
            "predictions": None if self.scorer.random else digest(subject.predicted),
        }


def data_hashes(images: Any, labels: np.ndarray) -> dict[str, Any]:
    slices = (images[start : start + HASHED_IMAGES] for start in range(0, len(images), HASHED_IMAGES))
    return {"count": len(labels), "images": digest(list(map(digest, slices))), "labels": digest(labels)}
