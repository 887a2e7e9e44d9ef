"""What the rules for ONNX operations share: their table, and feature maps stored with channels last."""

import dataclasses
from collections.abc import Callable
from typing import Any, Literal

import jax.numpy as jnp
import numpy as np

from jaxattack.models.onnx.conventions import TO_CHANNELS_FIRST, TO_CHANNELS_LAST
from jaxattack.models.onnx.reading import Unsupported

# How a rule gets tensors of rank 4:
#   "logical": in ONNX's order.
#   "first", "all": its first input, or all of them, with channels last if they already are; see `Call.axis`.
#   "raw": as they come, `Maps` or not.
Takes = Literal["logical", "first", "all", "raw"]
RULES: dict[str, tuple[Callable[..., Any], Takes]] = {}


def rule(*operations: str, takes: Takes = "logical") -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Register `function(call, *inputs)` for these operations."""

    def register(function: Callable[..., Any]) -> Callable[..., Any]:
        RULES.update(dict.fromkeys(operations, (function, takes)))
        return function

    return register


@dataclasses.dataclass(frozen=True)
class Maps:
    """A tensor that is (N, C, H, W) to ONNX, held as (N, H, W, C), on which convolutions are fast."""

    array: Any
    ndim = 4

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.array.shape[axis] for axis in TO_CHANNELS_FIRST)


def logical(tensor: Any) -> Any:
    if not isinstance(tensor, Maps):
        return tensor
    only_renamed = tensor.shape[1] == 1 or tensor.shape[2:] == (1, 1)
    return tensor.array.reshape(tensor.shape) if only_renamed else tensor.array.transpose(TO_CHANNELS_FIRST)


def channels_last(tensor: Any) -> Any:
    if isinstance(tensor, Maps):
        return tensor.array
    return with_rank(tensor, 4).transpose(TO_CHANNELS_LAST) if tensor.ndim else tensor


def with_rank(array: Any, rank: int) -> Any:
    """The array with leading axes of size 1, as broadcasting would add."""
    return array.reshape((1,) * (rank - array.ndim) + array.shape) if 0 < array.ndim < rank else array


@dataclasses.dataclass(frozen=True)
class Call:
    """One node, as its rule sees it."""

    operation: str
    attributes: dict[str, Any]
    opset: int
    outputs: int
    constant: bool  # whether all inputs are known while tracing, as shapes are
    has_channels_last: bool

    @property
    def xp(self) -> Any:
        """NumPy for constants, so that their results can still serve as shapes."""
        return np if self.constant else jnp

    def get(self, attribute: str, default: Any = None) -> Any:
        return self.attributes.get(attribute, default)

    def axis(self, axis: int, rank: int) -> int:
        """Where an ONNX axis lies in the array at hand."""
        return TO_CHANNELS_FIRST[axis] if self.has_channels_last else axis % rank

    def known(self, value: Any, attribute: str = "", default: Any = None) -> Any:
        """An input as plain numbers; older opsets have it as an attribute."""
        if value is None:
            return self.get(attribute, default)
        if not isinstance(value, np.ndarray):
            raise self.lacks("arguments that depend on the image")
        return value.tolist()

    def lacks(self, feature: str) -> Unsupported:
        return Unsupported(f"{self.operation} with {feature}")
