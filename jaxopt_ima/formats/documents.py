"""JSON, YAML and TOML, with numbers kept exact and a key given twice refused."""

import json
import tomllib
from collections import Counter
from collections.abc import Iterator
from decimal import Decimal
from pathlib import Path
from typing import Any

from jaxsweep.errors import InputError

MAX_BYTES = 16_000_000
MAX_DEPTH = 16
MAX_VALUES = 2_000_000  # in a YAML file once its aliases are expanded, and cells in a table
TOO_DEEP = f"nested more than {MAX_DEPTH} levels deep"


def read_bytes(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from None
    if len(content) > MAX_BYTES:
        raise InputError(f"{path}: larger than the limit of {MAX_BYTES // 10**6} MB")
    return content


def read_text(path: Path) -> str:
    try:
        text = read_bytes(path).decode("utf-8-sig")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise InputError(f"{path}: line {line} is not UTF-8 text; save the file as UTF-8") from None
    if not text.strip():
        raise InputError(f"{path}: the file is empty")
    if text.lstrip().startswith("```"):
        raise InputError(f"{path}: starts with a Markdown code fence; delete the lines with ```")
    return text


def read_document(path: Path) -> dict[str, Any]:
    """The mapping in a file. YAML's scalars stay text, so that `no` and `007` can be names."""
    parsers = {".json": _json, ".toml": _toml, ".yaml": _yaml, ".yml": _yaml, "": _yaml}
    if (parse := parsers.get(path.suffix.lower())) is None:
        raise InputError(f"{path}: can't read a {path.suffix} file here; save it as JSON, YAML, TOML or xlsx")
    text = read_text(path).replace("\xa0", " ").replace("\r\n", "\n").replace("\r", "\n")
    try:
        document = parse(text)
    except json.JSONDecodeError as error:
        place = f"line {error.lineno}, column {error.colno}"
        raise InputError(f"{path}: {place}: {error.msg} (JSON has no comments or trailing commas)") from None
    except RecursionError:
        raise InputError(f"{path}: {TOO_DEEP}") from None
    except ArithmeticError:
        raise InputError(f"{path}: a number's exponent is out of range") from None
    except ValueError as error:
        raise InputError(f"{path}: {error}") from None
    if not isinstance(document, dict):
        raise InputError(f"{path}: expected a mapping with keys such as tasks and partitions")
    layer: list[Any] = [document]
    for _ in range(MAX_DEPTH):
        inner = (value for outer in layer for value in (outer.values() if isinstance(outer, dict) else outer))
        layer = [value for value in inner if isinstance(value, dict | list)]
    if layer:
        raise InputError(f"{path}: {TOO_DEEP}")
    return document


def _mapping(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    mapping = dict(pairs)
    if len(mapping) < len(pairs):
        [(key, _)] = Counter(key for key, _ in pairs).most_common(1)
        owner = f" for {mapping['name']!r}" if "name" in mapping else ""
        raise ValueError(f"{key!r} is given twice{owner}")
    return mapping


def _json(text: str) -> Any:
    return json.loads(text, parse_float=Decimal, object_pairs_hook=_mapping)


def _toml(text: str) -> Any:
    return tomllib.loads(text, parse_float=Decimal)


def _yaml(text: str) -> Any:
    """Built from the parser's events, since PyYAML's loaders limit neither depth nor aliases."""
    import yaml

    anchors: dict[str, tuple[Any, int]] = {}
    count = 0

    def children(depth: int) -> Iterator[Any]:
        while not isinstance(event := next(events), yaml.CollectionEndEvent | yaml.DocumentEndEvent):
            yield build(event, depth)

    def build(event: Any, depth: int) -> Any:
        nonlocal count
        line, before = f"line {event.start_mark.line + 1}", count
        if depth > MAX_DEPTH or count > MAX_VALUES:
            raise ValueError(TOO_DEEP if depth > MAX_DEPTH else f"holds more than {MAX_VALUES:,} values")
        count += 1
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in anchors:
                raise ValueError(f"{line}: no anchor &{event.anchor} is complete before this alias")
            value, size = anchors[str(event.anchor)]
            count += size
            return value
        if isinstance(event, yaml.ScalarEvent):
            value = (
                None
                if event.implicit[0] and event.value in ("", "~", "null", "Null", "NULL")
                else event.value
            )
        else:
            value = list(children(depth + 1))
            value = _merged(value, line) if isinstance(event, yaml.MappingStartEvent) else value
        if event.anchor:
            anchors[event.anchor] = value, count - before
        return value

    events = yaml.parse(text, getattr(yaml, "CSafeLoader", yaml.SafeLoader))
    try:
        starts = (event for event in events if isinstance(event, yaml.DocumentStartEvent))
        documents = [value for _ in starts for value in children(0) if value is not None]
    except yaml.MarkedYAMLError as error:
        row = error.problem_mark.line if error.problem_mark else 0
        shown = "".join(text.splitlines()[row : row + 1])[:60]
        raise ValueError(f"line {row + 1}: {error.problem}, in {shown!r}") from None
    except yaml.YAMLError as error:
        raise ValueError(str(error).splitlines()[0]) from None
    if len(documents) > 1:
        raise ValueError("holds several YAML documents; delete the --- between them")
    return documents[0] if documents else None


def _merged(entries: list[Any], line: str) -> dict[str, Any]:
    """A YAML mapping from its keys and values in turn, with what `<<` brings in."""
    if not all(isinstance(key, str) for key in entries[::2]):
        raise ValueError(f"{line}: a key must be plain text")
    try:
        mapping = _mapping(list(zip(entries[::2], entries[1::2])))
    except ValueError as error:
        raise ValueError(f"{line}: {error}") from None
    bases = mapping.pop("<<", [])
    for base in bases if isinstance(bases, list) else [bases]:
        if not isinstance(base, dict):
            raise ValueError(f"{line}: << needs a mapping")
        mapping = base | mapping
    return mapping
