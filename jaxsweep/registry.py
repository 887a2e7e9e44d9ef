"""Algorithms and attacks by name, imported only when they are asked for."""

import dataclasses
import pkgutil
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from jaxsweep.errors import InputError, suggest
from jaxsweep.numbers import parse_value


class Registry(Mapping[str, type]):
    """Maps a name on the command line to a class, given as `module:Class`."""

    def __init__(self, kind: str, entries: Mapping[str, str]) -> None:
        self._kind, self._entries = kind, entries

    def __getitem__(self, name: str) -> type:
        return pkgutil.resolve_name(self._entries[name])

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries)

    def __len__(self) -> int:
        return len(self._entries)

    def including(self, entries: Mapping[str, str]) -> "Registry":
        """A registry with these entries too."""
        return Registry(self._kind, {**self._entries, **entries})

    def name_of(self, instance: object) -> str:
        """The registered name of an instance's class, or else the class's own name."""
        kind = type(instance)
        path = f"{kind.__module__}:{kind.__name__}"
        return next((name for name, entry in self._entries.items() if entry == path), kind.__name__)

    def build(self, name: str, parameters: Mapping[str, Any]) -> Any:
        """An instance of the class called `name`. Parameters that are None keep their default."""
        return self.build_all([name], parameters)[name]

    def build_all(self, names: Sequence[str], parameters: Mapping[str, Any]) -> dict[str, Any]:
        """An instance of each class, with those of the parameters that it has. Each must fit some class."""
        for name in names:
            if name not in self._entries:
                raise InputError(f"unknown {self._kind} {name!r}: {suggest(name, self)}")
        given = {parameter: value for parameter, value in parameters.items() if value is not None}
        require_parameters([self[name] for name in names], given)
        return {
            name: self[name](**{field: given[field] for field in fields_of(self[name]) if field in given})
            for name in names
        }


def fields_of(kind: Any) -> dict[str, dataclasses.Field[Any]]:
    return {field.name: field for field in dataclasses.fields(kind)}


def require_parameters(kinds: Sequence[type], names: Iterable[str]) -> None:
    """Refuse a name that is a field of none of the dataclasses."""
    known = {field: None for kind in kinds for field in fields_of(kind)}
    for name in names:
        if name not in known:
            owners = " or ".join(dict.fromkeys(kind.__name__ for kind in kinds))
            raise InputError(f"{name!r} is no parameter of {owners}: {suggest(name, known)}")


def parse_assignments(assignments: list[str] | None, option: str) -> dict[str, str]:
    """`NAME=TEXT` arguments of `option` as a dictionary; dashes in a name stand for underscores."""
    parsed: dict[str, str] = {}
    for assignment in assignments or []:
        name, _, text = assignment.partition("=")
        name = name.strip().replace("-", "_")
        if not name or not text:
            raise InputError(f"{option} takes NAME=VALUE, not {assignment!r}")
        if name in parsed:
            raise InputError(f"{option} names {name!r} twice")
        parsed[name] = text
    return parsed


def parse_settings(assignments: list[str] | None) -> dict[str, Any]:
    """The parameters given as `--set NAME=VALUE`."""
    return {name: parse_value(text) for name, text in parse_assignments(assignments, "--set").items()}


def parse_vary(assignments: list[str] | None) -> dict[str, list[Any]]:
    """The axes given as `--vary NAME=V1,V2`."""
    texts = parse_assignments(assignments, "--vary")
    return {name: [parse_value(value) for value in text.split(",")] for name, text in texts.items()}
