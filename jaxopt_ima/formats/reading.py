"""Load a system, and name the file, the row and the field of all that is wrong with it."""

import reprlib
from collections.abc import Iterable, Iterator, Mapping
from decimal import Decimal
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from jaxopt_ima.formats.gathering import SETTINGS, Gathered, gather
from jaxopt_ima.spec.consistency import Fault, Place, as_name, doubtful_priorities, inconsistencies
from jaxopt_ima.spec.system import FIELDS, Inconsistent, System
from jaxsweep.errors import InputError, suggest
from jaxsweep.files import StrPath

MAX_SHOWN = 50  # lines of faults
WORDING = {
    "missing": "missing",
    "decimal_parsing": "{input} is not a number",
    "decimal_type": "{input} is not a number",
    "finite_number": "{input} is not a finite number",
    "greater_than": "must be more than {gt}, not {input}",
    "greater_than_equal": "must be at least {ge}, not {input}",
    "less_than_equal": "must be at most {le}, not {input}",
    "string_too_short": "is empty",
    "too_short": "needs at least {min_length}, and has {actual_length}",
    "dict_type": "expected names with their amounts, as in power: 12, not {input}",
    "tuple_type": "expected a list, not {input}",
    "model_type": "expected a mapping of fields, not {input}",
    "literal_error": "expected {expected}, not {input}",
    "value_error": "{error}",
}


def load(path: StrPath, columns: Mapping[str, str] | None = None) -> System:
    """Read a system from JSON, YAML, TOML, an xlsx workbook or a folder of CSV tables.

    Args:
        path: the file or folder.
        columns: maps a field, such as "wcet" or "tasks.wcet", to its heading in the user's tables;
            "ignore" gives the headings to dismiss, with commas between them.

    Returns:
        The validated system, with exact decimals in its own units. Columns that were not read are
        logged to the logger "jaxopt_ima".

    Raises:
        InputError: with a line for each fault, which names its file, row and field.
    """
    gathered = gather(Path(path), columns or {})
    data = _without_blanks(gathered.data)
    faults = [fault for table in gathered.tables.values() for fault in table.faults]
    try:
        system = System.model_validate(data)
        faults += doubtful_priorities(system)
        if not faults:
            return system.with_source(gathered.source(Path(path).resolve().name))
    except ValidationError as error:
        faults += _unexplained([*_field_faults(error), *inconsistencies(data)], faults)
    raise refusal(_lines(str(path), gathered, faults))


def example() -> System:
    """The paper's system: 18 tasks, 7 partitions and 3 nodes.

    >>> import jaxopt_ima as ima
    >>> len(ima.example().tasks)
    18
    """
    return load(Path(__file__).parents[1] / "data" / "paper.json")


def refusal(lines: list[str]) -> InputError:
    """One error for many faults, a line each."""
    more = [f"and {len(lines) - MAX_SHOWN:,} more"] if len(lines) > MAX_SHOWN else []
    return InputError("\n".join(lines[:MAX_SHOWN] + more))


def _known(place: Place) -> Iterable[str]:
    """The keys that the mapping at `place` may have."""
    return {**FIELDS, **SETTINGS}.get(str(place[0]), ()) if place else (*System.model_fields, "columns")


def _without_blanks(data: dict[str, Any]) -> dict[str, Any]:
    """A field that is null counts as absent. Unknown keys stay, to be refused."""

    def clean(value: Any, known: Iterable[str]) -> Any:
        if isinstance(value, list):
            return [clean(row, known) if isinstance(row, dict) else row for row in value]
        if isinstance(value, dict):
            return {key: entry for key, entry in value.items() if entry is not None or key not in known}
        return value

    return {key: clean(value, _known((key,))) for key, value in clean(data, _known(())).items()}


def _field_faults(error: ValidationError) -> Iterator[Fault]:
    for found in error.errors(include_url=False):
        place, kind, context, given = found["loc"], found["type"], found.get("ctx", {}), found["input"]
        if kind == "extra_forbidden":
            yield place, f"unknown field; {suggest(str(place[-1]).casefold(), _known(place[:-1]))}"
        elif kind == "too_short" and len(given) >= context["min_length"]:
            continue  # only short of the entries that have faults of their own
        elif place == ("version",):
            yield place, f"{given} is not a version that this release reads; it reads 1 and 2"
        elif not isinstance(context.get("error"), Inconsistent):
            shown = str(given)[:40] if isinstance(given, Decimal) else reprlib.repr(given)
            yield place, WORDING[kind].format(input=shown, **context) if kind in WORDING else found["msg"]


def _unexplained(found: list[Fault], earlier: list[Fault]) -> Iterator[Fault]:
    """Drop what follows from another fault: a cell that was no number, or a field that is only misspelt."""
    taken = {place for place, _ in earlier}
    meant = {
        (*place[:-1], text.split("'")[1]) for place, text in found if text.startswith("unknown field; did")
    }
    if meant & {("tasks",), ("partitions",), ("nodes",)}:
        found = [(place, text) for place, text in found if place and " is not among the " not in text]
    for place, text in found:
        if place not in taken and not (text.startswith("missing") and place in meant):
            yield place, text


def _lines(path: str, gathered: Gathered, faults: list[Fault]) -> list[str]:
    """One line for each fault; the same fault in many rows of a table takes one."""
    rows: dict[tuple[Any, str, str], dict[int, None]] = {}
    for place, text in faults:
        part, index = (*place, "", "")[:2]
        field = ".".join(step for step in place[1:] if isinstance(step, str))
        rows.setdefault((part, field, text), {}).update({index: None} if isinstance(index, int) else {})
    lines = []
    for (part, field, text), indices in rows.items():
        table = gathered.tables.get(part)
        numbers = [str(table.numbers[index] if table else index + 1) for index in indices]
        where = table.source if table else f"{path}: {part}" if part else path
        if len(numbers) == 1:
            row = gathered.data[part][next(iter(indices))]
            name = as_name(row.get("name")) if isinstance(row, dict) else ""
            where += f" row {numbers[0]}" + (f" ({name[:40]})" if name and name.isprintable() else "")
        elif numbers:
            more = f" and {len(numbers) - 8} more" if numbers[8:] else ""
            where += f" rows {', '.join(numbers[:8])}{more}"
        heading = table.headings.get(field, field) if table else field
        label = field if heading.casefold() == field.casefold() else f"{field} (column {heading!r})"
        lines.append(f"{where}, {label}: {text}" if field else f"{where}: {text}")
    return lines
