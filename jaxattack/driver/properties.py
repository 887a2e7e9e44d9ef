"""Decide a VNN-LIB property of an ONNX network."""

import dataclasses
import functools
import math
import time
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import Partial

from jaxattack.bounds.complete import input_splits
from jaxattack.bounds.complete.verifier import Budget, Verifier
from jaxattack.bounds.propagation import in_full_precision
from jaxattack.bounds.regions import Region
from jaxattack.data.vnnlib import Conjunction, Property, read_property
from jaxattack.models.onnx.flat import load_flat
from jaxsweep.errors import InputError, naming, suggest
from jaxsweep.files import StrPath

SPLITS = ("auto", "inputs", "neurons")
FEW_INPUTS = 10  # up to here "auto" splits the inputs; halving them all takes 2ⁿ boxes
CONDITIONS = 4  # their number is padded to a multiple of this, so that more properties share compiled code
FIRST_TURN, TURN_GROWTH = 1.0, 4  # seconds for each of several boxes, so that a hard one hides no easy one
ANSWERS = {"proved": "unsat", "broken": "sat", "timeout": "timeout", "unknown": "unknown"}


@dataclasses.dataclass(frozen=True)
class Answer:
    """What `verify_property` found. `str` gives VNN-COMP's result file."""

    result: str  # "unsat" (the property holds), "sat", "timeout", or "unknown" (more time would not help)
    inputs: np.ndarray | None  # after "sat", the counterexample's X_0, X_1, …
    outputs: np.ndarray | None  # and the network's Y_0, Y_1, … there
    subproblems: int
    seconds: float

    def __str__(self) -> str:
        if self.inputs is None or self.outputs is None:
            return self.result
        pairs = [
            f"({letter}_{index} {np.format_float_positional(value, trim='0')})"
            for letter, values in (("X", self.inputs), ("Y", self.outputs))
            for index, value in enumerate(values)
        ]
        return f"{self.result}\n(" + "\n ".join(pairs) + ")"


def verify_property(
    network: StrPath, property: StrPath, time_limit: float = 300, split: str = "auto"
) -> Answer:
    """Prove a VNN-LIB property of an ONNX network, or find an input that violates it.

    Args:
        network: An ONNX file with one input of any shape. X_i and Y_j count its entries in row-major order.
        property: A .vnnlib or .vnnlib.gz file, which states what must not happen.
        time_limit: Seconds, reading and compiling included. A compilation that has begun is finished.
        split: What branch and bound splits: "inputs", "neurons", or "auto": inputs if there are up to 10.

    Returns:
        An `Answer`. Its counterexample has been run through the network and checked against the property.
    """
    began = time.monotonic()
    if split not in SPLITS:
        raise InputError(f"split can't be {split!r}; {suggest(str(split), SPLITS)}")
    if not time_limit > 0:
        raise InputError(f"the time limit must be a number of seconds above 0, not {time_limit!r}")
    stated = read_property(Path(property))
    function = load_flat(Path(network), stated.inputs)
    outputs = _outputs.eval_shape(function, np.zeros(stated.inputs, np.float32)).size
    if outputs != stated.outputs:
        raise InputError(f"{network} has {outputs} outputs, but {property} declares {stated.outputs}")
    check = _Check(function, stated)
    few = split == "inputs" or (split == "auto" and stated.inputs <= FEW_INPUTS)
    with naming(network):
        status, subproblems = (_split_inputs if few else _split_neurons)(check, began + time_limit)
    return Answer(ANSWERS[status], *check.found, subproblems, time.monotonic() - began)


_outputs: Any = jax.jit(in_full_precision(lambda function, point: function(point)))


@dataclasses.dataclass
class _Check:
    """Trusts no search: runs a point through the network again, and keeps it if it violates the property."""

    function: Partial
    stated: Property
    found: tuple[np.ndarray | None, np.ndarray | None] = None, None

    def __call__(self, point: np.ndarray) -> bool:
        for unsafe in self.stated.unsafe:
            # Searches round a box outwards. If it holds no float32, the network gets the nearest.
            inputs = np.clip(np.clip(point, *_float32_box(unsafe, inward=True)), unsafe.lower, unsafe.upper)
            if np.allclose(inputs, point, rtol=1e-5, atol=1e-6 * np.max(unsafe.upper - unsafe.lower)):
                outputs = np.asarray(_outputs(self.function, inputs.astype(np.float32)), float)
                if np.isfinite(outputs).all() and unsafe.holds(inputs, outputs):
                    self.found = inputs, outputs
                    return True
        return False


def _float32_box(unsafe: Conjunction, inward: bool = False) -> tuple[np.ndarray, np.ndarray]:
    def rounded(end: np.ndarray, up: bool) -> np.ndarray:
        near = end.astype(np.float32)
        beyond = np.nextafter(near, np.float32(np.inf if up else -np.inf))
        return np.where(near < end if up else near > end, beyond, near)

    return rounded(unsafe.lower, inward), rounded(unsafe.upper, not inward)


class _Conditions(NamedTuple):
    """Conjunctions in float32, filled up with copies of their own conditions."""

    on_outputs: Any  # (conjunctions, conditions, outputs)
    on_inputs: Any  # None if no condition has any
    constants: Any

    @classmethod
    def of(cls, unsafe: list[Conjunction], multiple: int) -> "_Conditions":
        size = multiple * math.ceil(max(len(each.constants) for each in unsafe) / multiple)

        def stacked(field: str) -> np.ndarray:
            arrays = [getattr(each, field) for each in unsafe]
            return np.array([rows[np.arange(size) % len(rows)] for rows in arrays], np.float32)

        mixed = any(each.on_inputs.any() for each in unsafe)
        return cls(stacked("on_outputs"), stacked("on_inputs") if mixed else None, stacked("constants"))


def _margins(function: Partial, conditions: _Conditions, point: Array) -> Array:
    """By how much each condition fails, flattened."""
    outputs = function(point)
    margins = outputs @ conditions.on_outputs.reshape(-1, outputs.size).T + conditions.constants.ravel()
    if conditions.on_inputs is None:
        return margins
    return margins + point @ conditions.on_inputs.reshape(-1, point.size).T


def _largest_margins(function: Partial, conditions: _Conditions, point: Array) -> Array:
    """For each conjunction, a number that is positive where it fails."""
    margins = _margins(function, conditions, point)
    count, size = conditions.constants.shape
    return margins if size == 1 else margins.reshape(count, size).max(1)


def _split_inputs(check: _Check, deadline: float) -> tuple[str, int]:
    unsafe = check.stated.unsafe
    lower, upper = map(np.array, zip(*map(_float32_box, unsafe)))
    function, conditions = Partial(_margins, check.function), _Conditions.of(unsafe, CONDITIONS)
    outcome = input_splits.search(function, conditions, lower, upper, check, deadline)
    return outcome.status, outcome.boxes


@functools.cache
def _verifier() -> Verifier:
    """One for the process, since it remembers which shapes are compiled."""
    return Verifier()


def _split_neurons(check: _Check, deadline: float) -> tuple[str, int]:
    boxes: dict[bytes, list[Conjunction]] = {}
    for unsafe in check.stated.unsafe:
        boxes.setdefault(unsafe.lower.tobytes() + unsafe.upper.tobytes(), []).append(unsafe)
    left, turn, subproblems, status = list(boxes.values()), FIRST_TURN, 0, "proved"
    while left:
        budget, unfinished = Budget(seconds=turn if left[1:] else math.inf, deadline=deadline), []
        for group in left:
            if time.monotonic() > deadline:
                return "timeout", subproblems
            lower, upper = _float32_box(group[0])
            centre = np.clip(lower / 2 + upper / 2, lower, upper)
            down, up = (input_splits.OUTWARD * side for side in (centre - lower, upper - centre))
            region = jax.device_put(Region(np.maximum(down, up).max(), down, up))
            function = Partial(_largest_margins, check.function, _Conditions.of(group, 1))
            decision = _verifier().prepare(function, jnp.asarray(centre), region)(budget)
            subproblems += decision.subproblems
            if decision.point is not None and check(decision.point):
                return "broken", subproblems
            if decision.status == "timeout":
                unfinished.append(group)
            elif decision.status != "proved":
                status = "unknown"
        left, turn = unfinished, turn * TURN_GROWTH
    return status, subproblems
