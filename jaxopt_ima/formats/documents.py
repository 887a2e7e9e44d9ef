"""JSON, YAML and TOML, with numbers kept exact and a key given twice refused."""

import gc
import json
import tomllib
from collections import Counter
from decimal import Decimal
from pathlib import Path
from typing import Any

import yaml

from jaxsweep.errors import InputError
from jaxsweep.text import decode

MAX_BYTES = 16_000_000
MAX_DEPTH = 16
MAX_VALUES = 2_000_000  # in a YAML file once its aliases are expanded, and cells in a table
TOO_DEEP = f"nested more than {MAX_DEPTH} levels deep"
TOO_MANY = f"holds more than {MAX_VALUES:,} values"


def read_bytes(path: Path) -> bytes:
    """The content of a file of at most `MAX_BYTES`."""
    try:
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from None
    if len(content) > MAX_BYTES:
        raise InputError(f"{path}: larger than the limit of {MAX_BYTES // 10**6} MB")
    return content


def read_text(path: Path) -> str:
    """The text of a file that is not empty."""
    if not (text := decode(read_bytes(path), str(path))).strip():
        raise InputError(f"{path}: the file is empty")
    return text


def read_document(path: Path) -> dict[str, Any]:
    """The mapping in a file. YAML's scalars stay text, so that `no` and `007` can be names."""
    parsers = {".json": _json, ".toml": _toml, ".yaml": _yaml, ".yml": _yaml, "": _yaml}
    if (parse := parsers.get(path.suffix.lower())) is None:
        raise InputError(f"{path}: can't read a {path.suffix} file here; save it as JSON, YAML, TOML or xlsx")
    text = read_text(path).replace("\xa0", " ").replace("\r\n", "\n").replace("\r", "\n")
    try:
        document = parse(text)
        _check_size(document)
    except json.JSONDecodeError as error:
        place = f"line {error.lineno}, column {error.colno}"
        raise InputError(f"{path}: {place}: {error.msg} (JSON has no comments or trailing commas)") from None
    except yaml.MarkedYAMLError as error:
        row = error.problem_mark.line if error.problem_mark else 0
        shown = "".join(text.splitlines()[row : row + 1])[:60]
        cause = ", ".join(filter(None, (error.context, error.problem)))
        cause = "indent with spaces, not tabs" if shown.lstrip(" ").startswith("\t") else cause
        cause = "delete Markdown's code fences" if shown.startswith("```") else cause
        raise InputError(f"{path}: line {row + 1}: {cause}, in {shown!r}") from None
    except RecursionError:
        raise InputError(f"{path}: {TOO_DEEP}") from None
    except ArithmeticError:
        raise InputError(f"{path}: a number's exponent is out of range") from None
    except (ValueError, yaml.YAMLError) as error:
        raise InputError(f"{path}: {str(error).splitlines()[0]}") from None
    if not isinstance(document, dict):
        raise InputError(f"{path}: expected a mapping with keys such as tasks and partitions")
    return document


def _check_size(document: Any) -> None:
    """Walk breadth first, which expands YAML's aliases."""
    layer, count = [document], 0
    for _ in range(MAX_DEPTH):
        layer = [value for value in layer if isinstance(value, dict | list)]
        if (count := count + sum(map(len, layer))) > MAX_VALUES:
            raise ValueError(TOO_MANY)
        layer = [value for outer in layer for value in (outer.values() if isinstance(outer, dict) else outer)]
    if any(isinstance(value, dict | list) for value in layer):
        raise ValueError(TOO_DEEP)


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
    collecting = gc.isenabled()
    gc.disable()  # else most of the time goes into scanning PyYAML's nodes, which hold no cycles
    try:
        documents = [document for document in yaml.load_all(text, _Loader) if document is not None]
    finally:
        if collecting:
            gc.enable()
    if len(documents) > 1:
        raise ValueError("holds several YAML documents; delete the --- between them")
    return documents[0] if documents else None


class _Loader(getattr(yaml, "CBaseLoader", yaml.BaseLoader)):  # type: ignore[misc]
    """PyYAML's loader that leaves scalars as text, with null, merge keys and our limits added."""

    depth = count = 0

    def descend_resolver(self, parent: Any, index: Any) -> None:
        """Called for each node as it is parsed: libyaml would recurse until the stack overflows."""
        self.depth, self.count = self.depth + 1, self.count + 1
        if self.depth > MAX_DEPTH + 1 or self.count > MAX_VALUES:
            raise ValueError(TOO_MANY if self.count > MAX_VALUES else TOO_DEEP)

    def ascend_resolver(self) -> None:
        self.depth -= 1

    def construct_scalar(self, node: Any) -> str | None:
        return None if not node.style and node.value in ("", "~", "null", "Null", "NULL") else node.value

    def construct_mapping(self, node: Any, deep: bool = False) -> dict[str, Any]:
        pairs = self.construct_pairs(node)
        try:
            if not all(isinstance(key, str) for key, _ in pairs):
                raise ValueError("a key must be plain text")
            mapping = _mapping(pairs)
            bases = mapping.pop("<<", [])
            for base in bases if isinstance(bases, list) else [bases]:
                if not isinstance(base, dict):
                    raise ValueError("<< needs a mapping")
                mapping, self.count = base | mapping, self.count + len(base)
                if self.count > MAX_VALUES:
                    raise ValueError(TOO_MANY)
        except ValueError as error:
            raise ValueError(f"line {node.start_mark.line + 1}: {error}") from None
        return mapping
