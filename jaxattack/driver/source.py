"""A model and images as a sweep holds them: read a chunk at a time, and known by their hashes."""

import contextlib
import inspect
import math
import re
from typing import Any

import jax
import numpy as np

from jaxattack.core.model import BlackBox, Model
from jaxattack.driver.certification import certify_subject
from jaxattack.driver.scoring import PROBED_IMAGES, scorer_for
from jaxattack.driver.subject import Subject, checked_inputs, classify
from jaxsweep.devices import device_plan, equations
from jaxsweep.runs.job import digest

BATCHES_A_CHUNK = (
    4  # for each stream: enough that lanes are mostly refilled, few enough that a kill costs little
)
CHUNK_FLOATS = 2**26  # in a chunk's images, of which the host holds a few copies
HASHED_IMAGES = 256  # at a time


class Source:
    """Subjects for any rows of a data set, on all local devices."""

    def __init__(
        self, model: Model | BlackBox, images: Any, labels: np.ndarray, batch_size: int | None, quantize: bool
    ) -> None:
        self.model, self.images, self.labels, self.quantize = model, images, labels, quantize
        self.probes = checked_inputs(model, images[:PROBED_IMAGES], labels[:PROBED_IMAGES], quantize)
        self.scorer = scorer_for(model, self.probes[0].shape[1:], batch_size, tuple(jax.local_devices()))
        self._floors: dict[float, np.ndarray] = {}

    def subject(self, rows: np.ndarray) -> Subject:
        """The images `rows`, which may repeat. Each is read and classified once."""
        distinct, places = np.unique(rows, return_inverse=True)
        inputs = checked_inputs(self.model, self.images[distinct], self.labels[distinct], self.quantize)
        subject = classify(self.scorer, *inputs)
        return subject if np.array_equal(distinct, rows) else subject.take(places)

    def floors(self, rows: np.ndarray, norm: float) -> np.ndarray:
        """The certified radii of the images `rows`. Each is certified once, for all settings and seeds."""
        radii = self._floors.setdefault(norm, np.full(len(self.labels), np.nan, np.float32))
        if (missing := np.unique(rows[np.isnan(radii[rows])])).size:
            radii[missing] = certify_subject(self.subject(missing), norm).radius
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
        traced = jax.make_jaxpr(self.model.logits)(subject.images[:1])
        # The text holds the addresses of functions, and only the ends of long literals.
        literals = [atom.val for each in equations(traced) for atom in each.invars if hasattr(atom, "val")]
        return {
            "weights": digest(*map(_bits, traced.consts)),  # those that `apply` captures too
            "program": digest(re.sub(r" at (0x\w+|\S+:\d+)", "", str(traced)), *map(_bits, literals)),
            "predictions": None if self.scorer.random else digest(subject.predicted),
        }


def _bits(array: Any) -> Any:
    is_key = isinstance(array, jax.Array) and jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key)
    return jax.random.key_data(array) if is_key else array


def data_hashes(images: Any, labels: np.ndarray) -> dict[str, Any]:
    slices = (images[start : start + HASHED_IMAGES] for start in range(0, len(images), HASHED_IMAGES))
    return {"count": len(labels), "images": digest(list(map(digest, slices))), "labels": digest(labels)}
