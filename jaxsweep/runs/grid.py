"""Grids over the parameters of algorithms and attacks."""

import dataclasses
import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxsweep.errors import InputError
from jaxsweep.registry import Registry, fields_of, require_parameters

MOST_VARIANTS = 100_000  # each is a line of the manifest and of the summary


class Variant(NamedTuple):
    """One method with one value for each varied parameter."""

    name: str
    method: Any
    values: dict[str, Any]  # None for a varied parameter that this method lacks

    def describe(self) -> dict[str, Any]:
        fields = dataclasses.fields(self.method)
        return {"class": type(self.method).__name__} | {f.name: getattr(self.method, f.name) for f in fields}


def named(things: Any, name_of: Any, what: str) -> dict[str, Any]:
    """One thing, a list or a dictionary, as a dictionary. Equal names in a list get a number."""
    if isinstance(things, Mapping):
        found = {str(name): thing for name, thing in things.items()}
    else:
        found = {}
        for thing in things if isinstance(things, list | tuple) else [things]:
            name = name_of(thing)
            numbered = (f"{name}-{number}" for number in itertools.count(2))
            found[next(each for each in itertools.chain([name], numbered) if each not in found)] = thing
    if not found:
        raise InputError(f"a sweep needs at least one {what}")
    return found


def variants(methods: Any, vary: Mapping[str, Iterable[Any]] | None, registry: Registry) -> list[Variant]:
    """Every method with every combination of the values in `vary` that it has a parameter for."""
    given = named(methods, lambda each: each if isinstance(each, str) else registry.name_of(each), "method")
    built = {
        name: registry.build(each, {}) if isinstance(each, str) else each for name, each in given.items()
    }
    for method in built.values():
        if isinstance(method, type) or not dataclasses.is_dataclass(method):
            raise InputError(
                f"a method is a name or an instance, such as {next(iter(registry))!r}, not {method!r}"
            )
    axes = {name: _axis(name, values) for name, values in (vary or {}).items()}
    require_parameters([type(method) for method in built.values()], axes)
    if (count := math.prod(map(len, axes.values())) * len(built)) > MOST_VARIANTS:
        raise InputError(f"the grid has {count:,} settings; the most is {MOST_VARIANTS:,}")
    grid = []
    for name, method in built.items():
        fields = fields_of(method)
        own = [axis for axis in axes if axis in fields]
        for combination in itertools.product(*(axes[axis] for axis in own)):
            values = {axis: _typed(fields[axis], value) for axis, value in zip(own, combination)}
            grid.append(Variant(name, method.replace(**values), dict.fromkeys(axes) | values))
    return grid


def by_compilation(grid: Sequence[Variant]) -> list[list[Variant]]:
    """The variants that differ only in traced values, together."""
    groups: dict[Any, list[Variant]] = {}
    for variant in grid:
        groups.setdefault((variant.name, jax.tree.structure(variant.method)), []).append(variant)
    return list(groups.values())


def _axis(name: str, values: Iterable[Any]) -> list[Any]:
    if isinstance(values, str) or not isinstance(values, Iterable):
        raise InputError(f"vary takes a list of values for {name!r}, not {values!r}")
    axis = [value.item() if isinstance(value, np.generic | jax.Array) else value for value in values]
    if not axis or len(set(axis)) < len(axis):
        raise InputError(f"the values of {name!r} must be at least one and all different, not {axis}")
    return axis


def _typed(field: dataclasses.Field[Any], value: Any) -> Any:
    """1 and 1.5 must be one type, or they would compile apart."""
    traced_float = not field.metadata.get("static") and field.type in (float, float | None)
    return float(value) if traced_float and type(value) is int else value
