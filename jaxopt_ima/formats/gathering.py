"""Collect a system's plain data from a document and the tables it names, a workbook, or a folder of CSV."""

import dataclasses
import difflib
import functools
from collections.abc import Callable, Mapping
from decimal import Decimal
from fractions import Fraction
from pathlib import Path
from typing import Any

from jaxopt_ima.formats import layouts, tables
from jaxopt_ima.formats.documents import read_document
from jaxopt_ima.formats.sheets import TEXT_TABLES, WORKBOOKS, Grid, open_workbook, read_csv
from jaxopt_ima.formats.tables import Table, log
from jaxopt_ima.formats.units import QUANTITIES, digits, scale
from jaxopt_ima.spec.system import FIELDS, GROUPS, MAX_ROWS, REQUIRED, as_name
from jaxsweep.errors import InputError, suggest
from jaxsweep.numbers import EXACT

SETTINGS = {"units": ("time", "memory"), "weights": ("tasks", "partitions")}
PARTS = (*FIELDS, *GROUPS, *SETTINGS)  # those that define names come first

Sources = Mapping[str, Callable[[], Grid]]


@dataclasses.dataclass(frozen=True)
class Gathered:
    """A system's data before validation, and where it came from."""

    data: dict[str, Any]
    tables: dict[str, Table]  # the parts of `data` that came from grids


def gather(path: Path, columns: Mapping[str, str]) -> Gathered:
    """`columns` maps FIELD or TABLE.FIELD to a heading, and wins over the document's own `columns`."""
    data: dict[str, Any] = {}
    if path.is_dir():
        files = sorted(file for file in path.iterdir() if file.suffix.lower() in TEXT_TABLES)
        sources = _by_part(path, {file.stem: functools.partial(read_csv, file) for file in files})
    elif path.suffix.lower() in WORKBOOKS:
        sources = _by_part(path, open_workbook(path))
    elif path.suffix.lower() in TEXT_TABLES:
        raise InputError(
            f"{path}: one table is not a whole system. Pass a folder with tasks.csv and partitions.csv, or a "
            f"YAML file that says `tasks: {path.name}` and lists the partitions"
        )
    else:
        data = {key: value for key, value in read_document(path).items() if key != "$schema"}
        own = data.pop("columns", None) or {}
        if not isinstance(own, dict):
            raise InputError(f"{path}: columns: expected a mapping such as {{wcet: Execution}}")
        columns = {**{field: as_name(heading) for field, heading in own.items()}, **columns}
        workbook = functools.cache(open_workbook)
        sources = {
            part: functools.partial(_referenced, path.parent, data[part], part, columns, workbook)
            for part in PARTS
            if isinstance(data.get(part), str) and part not in SETTINGS
        }
    _check_fields(columns)
    gathered = Gathered(data, {})
    _read_parts(path, gathered, sources, columns)
    _check_used(path, gathered, columns)
    _convert_units(gathered)
    return gathered


def _by_part(path: Path, sources: Sources) -> Sources:
    """Sheets or files by the part that they are named after."""
    parts: dict[str, Callable[[], Grid]] = {}
    others = {}
    for title, read in sources.items():
        if (part := _part(title)) in parts:
            raise InputError(f"{path}: two tables are named {part}")
        if part:
            parts[part] = read
        else:
            others[tables.words(title)] = title
    unknown = others.keys() - {"notes"}  # one letter from nodes, and no slip
    for part in PARTS:
        if part not in parts and (near := difflib.get_close_matches(part, unknown, n=1, cutoff=0.8)):
            raise InputError(
                f"{path}: table {others[near[0]]!r}: did you mean {part!r}? Rename it either way"
            )
    if "partitions" not in parts:
        found = ", ".join(map(repr, sources)) or "none"
        raise InputError(f"{path}: needs a table named partitions, and tasks or nodes (found: {found})")
    if others:
        log.warning("%s: ignoring the tables %s", path, ", ".join(map(repr, others.values())))
    return parts


def _part(title: str) -> str | None:
    word = tables.words(title)
    return next((part for part in PARTS if part in (word, word + "s")), None)


def _referenced(
    folder: Path, reference: str, part: str, columns: Mapping[str, str], workbook: Callable[[Path], Sources]
) -> Grid:
    """The table at `tasks.csv`, `book.xlsx` or `book.xlsx#Sheet`, relative to the system file."""
    name, _, title = reference.rpartition("#")
    if not name.lower().endswith(WORKBOOKS):
        name, title = reference, ""
    path = folder / name.replace("\\", "/")
    if path.suffix.lower() in TEXT_TABLES:
        return read_csv(path)
    if path.suffix.lower() not in WORKBOOKS:
        raise InputError(
            f"{part}: expected a list, or the path of a CSV or xlsx table, not {reference[:80]!r}"
        )
    sheets = workbook(path)
    if title and title not in sheets:
        raise InputError(f"{path}: no sheet {title!r}; {suggest(title, sheets)}")
    titles = [title] if title else [title for title in sheets if _part(title) == part] or list(sheets)
    grids = [sheets[title]() for title in titles]
    grids = [grid for grid in grids if grid.rows] or grids[:1]
    if len(grids) > 1 and part in FIELDS:
        grids = [grid for grid in grids if _has_headings(grid, part, columns)]
    if len(grids) != 1:
        raise InputError(
            f"{path}: which sheet holds the {part}? Write {name}#SHEET, with one of {', '.join(sheets)}"
        )
    return grids[0]


def _has_headings(grid: Grid, part: str, columns: Mapping[str, str]) -> bool:
    _, fields = tables.find_headings(grid, part, _columns_of(part, columns))
    return set(REQUIRED[part]) <= set(fields.values())


def _read_parts(path: Path, gathered: Gathered, sources: Sources, columns: Mapping[str, str]) -> None:
    data = gathered.data
    faults: list[str] = []
    names: set[str] = set()
    for part in PARTS:
        try:
            if part in sources and not (faults and part not in ("tasks", "partitions", "nodes")):
                _read_part(gathered, part, sources[part](), columns, names)
        except InputError as error:
            faults.append(str(error))
        if part in MAX_ROWS and isinstance(rows := data.get(part), list):
            if len(rows) > MAX_ROWS[part]:
                raise InputError(f"{path}: more than the limit of {MAX_ROWS[part]:,} {part}")
            names |= {as_name(row.get("name")) for row in rows if isinstance(row, dict)} - {""}
    if faults:
        raise InputError("\n".join(faults))
    for part in ("tasks", "partitions"):
        for row in data[part] if isinstance(data.get(part), list) else ():
            if isinstance(row, dict) and (text := as_name(row.get("allowed"))):
                row["allowed"] = layouts.split_names(text, names)


def _read_part(
    gathered: Gathered, part: str, grid: Grid, columns: Mapping[str, str], names: set[str]
) -> None:
    if part in SETTINGS:
        gathered.data[part] = layouts.read_settings(grid, SETTINGS[part])
        return
    own = _columns_of(part, columns)
    if part in GROUPS:
        table = layouts.read_groups(grid, names)
    elif not grid.rows and part in ("nodes", "delays"):
        table = Table(grid.source)
    elif part == "delays" and len(tables.find_headings(grid, part, own)[1]) < 2:
        table = layouts.read_matrix(grid, names)
    else:
        table = tables.read_records(grid, part, own)
    gathered.tables[part], gathered.data[part] = table, table.rows


def _columns_of(part: str, columns: Mapping[str, str]) -> dict[str, str]:
    keys = ((field, key) for field in FIELDS.get(part, ()) for key in (field, f"{part}.{field}"))
    return {field: columns[key] for field, key in keys if key in columns}


def _check_fields(columns: Mapping[str, str]) -> None:
    known = [key for part, fields in FIELDS.items() for field in fields for key in (field, f"{part}.{field}")]
    for key in columns:
        if key not in known:
            raise InputError(
                f"column {key}={columns[key]}: {key!r} is no field; {suggest(key, dict.fromkeys(known))}"
            )


def _check_used(path: Path, gathered: Gathered, columns: Mapping[str, str]) -> None:
    """A mistyped heading must not drop an optional field unseen."""
    for key, heading in columns.items():
        part, _, field = key.rpartition(".")
        used = [each.headings.get(field, "") for name, each in gathered.tables.items() if part in ("", name)]
        if heading and not any(tables.words(text).startswith(tables.words(heading)) for text in used):
            raise InputError(f"{path}: column {key}={heading}: no table has the heading {heading!r}")


def _convert_units(gathered: Gathered) -> None:
    """Bring columns whose headings name a unit into the system's unit. Without one, they must agree."""
    units = gathered.data.get("units") or {}
    if not isinstance(units, dict):
        return
    declared = {quantity: as_name(label) for quantity, label in units.items()}
    for table in gathered.tables.values():
        for field, label in table.units.items():
            quantity = QUANTITIES[field]
            target = declared.get(quantity) or units.get(quantity) or label
            gathered.data["units"] = units = {**units, quantity: target}
            have, want = scale(quantity, label), scale(quantity, target)
            if (have or label.casefold()) == (want or target.casefold()):
                continue
            if not (have and want):
                raise InputError(f"{table.source}: can't convert {field} from {label} to {target}")
            if not declared.get(quantity):
                raise InputError(
                    f"{table.source}: {field} is in {label} and other numbers are in {target}; "
                    f"set units.{quantity} to the unit of those that name none, such as {label}"
                )
            factor = Decimal(digits(Fraction(have / want)))
            for row in table.rows:
                if isinstance(row.get(field), Decimal):
                    row[field] = EXACT.multiply(row[field], factor)
