"""Frozen dataclass pytrees, and the checked parameters of algorithms and attacks."""

import dataclasses
import math
import numbers
from collections.abc import Sequence
from typing import Any, ClassVar, Self, dataclass_transform

import jax

from jaxsweep.errors import InputError


def static(default: Any = dataclasses.MISSING, **limits: Any) -> Any:
    """A field that fixes a shape or picks code: each new value compiles again. Limits as in `traced`."""
    return dataclasses.field(default=default, metadata={"static": True, "limits": limits})


def traced(default: Any = dataclasses.MISSING, **limits: Any) -> Any:
    """A number that can be swept under `vmap`, with `low` and `high` (inclusive), `above` or `choices`."""
    return dataclasses.field(default=default, metadata={"limits": limits})


@dataclass_transform(frozen_default=True, field_specifiers=(dataclasses.field,))
class PyTree:
    """Subclasses are frozen dataclasses whose fields are leaves, unless declared `static`.

    The limits of `static` and `traced` fields are checked when they are plain values. JAX rebuilds
    instances without `__init__`, so neither these checks nor `__post_init__` run on its placeholders.
    """

    __dataclass_fields__: ClassVar[dict[str, Any]]

    def __init_subclass__(cls) -> None:
        fields = dataclasses.fields(dataclasses.dataclass(frozen=True)(cls))
        fixed = tuple(field.name for field in fields if field.metadata.get("static"))
        leaves = tuple(field.name for field in fields if field.name not in fixed)

        def flatten(tree: PyTree) -> tuple[list[Any], tuple[Any, ...]]:
            return [getattr(tree, name) for name in leaves], tuple(getattr(tree, name) for name in fixed)

        def unflatten(fixed_values: tuple[Any, ...], leaf_values: Any) -> PyTree:
            tree = object.__new__(cls)
            vars(tree).update(zip(fixed + leaves, (*fixed_values, *leaf_values)))
            return tree

        jax.tree_util.register_pytree_node(cls, flatten, unflatten)

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            value = getattr(self, field.name)
            if value is not None and not getattr(value, "ndim", 0) and not isinstance(value, jax.Array):
                whole = field.type in (int, int | None)
                if wanted := _unmet(value, whole, **field.metadata.get("limits", {})):
                    raise InputError(f"{type(self).__name__}: {field.name} must be {wanted}, not {value!r}")

    def replace(self, **changes: Any) -> Self:
        """A copy with some fields changed."""
        return dataclasses.replace(self, **changes)


def _unmet(
    value: Any,
    whole: bool,
    low: float | None = None,
    above: float | None = None,
    high: float | None = None,
    choices: Sequence[Any] | None = None,
) -> str:
    """What `value` should have been, or nothing if it is within the limits."""
    if choices is not None:
        return "" if value in choices else "one of " + ", ".join(map(repr, choices))
    if low is None and above is None and high is None:
        return ""
    if not isinstance(value, numbers.Integral if whole else numbers.Real) or not math.isfinite(value):
        return "a whole number" if whole else "a finite number"
    if low is not None and value < low:
        return f"at least {low}"
    if above is not None and value <= above:
        return f"above {above}"
    return f"at most {high}" if high is not None and not value <= high else ""
