"""Collect a system's plain data from a document and the tables it names, a workbook, or a folder of CSV."""

import dataclasses
import difflib
import functools
import hashlib
import re
from collections.abc import Callable, Mapping, Sequence
from decimal import Decimal
from pathlib import Path
from typing import Any

from jaxopt_ima.formats import layouts, tables
from jaxopt_ima.formats.conversion import convert_units, factor
from jaxopt_ima.formats.documents import read_bytes, read_document
from jaxopt_ima.formats.headings import IGNORE, doubtful_columns, find_headings, words
from jaxopt_ima.formats.resources import read_resources
from jaxopt_ima.formats.sheets import TEXT_TABLES, WORKBOOKS, Cell, Grid, open_workbook, read_csv
from jaxopt_ima.formats.tables import Table, log
from jaxopt_ima.formats.units import split_heading, split_value
from jaxopt_ima.spec.consistency import GROUPS, MAX_ROWS, as_name
from jaxopt_ima.spec.system import FIELDS, REQUIRED, Source
from jaxsweep.errors import InputError, suggest
from jaxsweep.numbers import EXACT, NumberReader
from jaxsweep.text import bare

SETTINGS = {
    "units": ("time", "memory"),
    "weights": ("tasks", "partitions"),
    "settings": ("name", "priority_order"),
}
PARTS = (*FIELDS, *GROUPS, *SETTINGS)  # those that define names come first

Sources = Mapping[str, Callable[[], Grid]]


@dataclasses.dataclass(frozen=True)
class Gathered:
    """A system's data before validation, and where it came from."""

    data: dict[str, Any]
    tables: dict[str, Table]  # the parts of `data` that came from grids
    files: list[Path]  # all that were read

    def source(self, name: str) -> Source:
        """For reports: one SHA-256 of the files' contents in the order read, and the unread columns."""
        content = b"".join(map(read_bytes, dict.fromkeys(self.files)))
        dismissed = (f"{heading} ({part})" for part, table in self.tables.items() for heading in table.unread)
        return Source(name, hashlib.sha256(content).hexdigest(), tuple(dismissed))


def gather(path: Path, columns: Mapping[str, str]) -> Gathered:
    """`columns` maps FIELD or TABLE.FIELD to a heading, and wins over the document's own `columns`."""
    data: dict[str, Any] = {}
    if path.is_dir():
        files = sorted(file for file in path.iterdir() if file.suffix.lower() in TEXT_TABLES)
        # A .txt file is a table only if it is named after a part that no CSV file gives.
        taken = {None, *(_part(file.stem) for file in files if file.suffix.lower() in TEXT_TABLES[:2])}
        files = [
            file for file in files if file.suffix.lower() in TEXT_TABLES[:2] or _part(file.stem) not in taken
        ]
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
        listed = own.get(IGNORE)
        dismissed = [*(listed if isinstance(listed, list) else [listed]), columns.get(IGNORE)]
        merged = {**{field: as_name(heading) for field, heading in own.items()}, **columns}
        columns = merged | {IGNORE: "\n".join(filter(None, map(as_name, dismissed)))}
        workbook = functools.cache(open_workbook)
        sources = {
            part: functools.partial(_referenced, path.parent, data[part], part, columns, workbook)
            for part in PARTS
            if isinstance(data.get(part), str) and part not in SETTINGS
        }
    _check_fields(columns)
    gathered = Gathered(data, {}, [path] if path.is_file() else [])
    _read_parts(path, gathered, sources, columns)
    _check_used(path, gathered, columns)
    _check_unread(gathered, columns)
    convert_units(path, gathered.data, gathered.tables)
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
            others[words(title)] = title
    unknown = others.keys() - {"notes"}  # one letter from nodes, and no slip
    for part in PARTS[:-1]:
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
    word = words(title)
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
            f"{part}: expected a list, or the path of a CSV, .txt or xlsx table, not {reference[:80]!r}"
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
    _, fields = find_headings(grid, part, _columns_of(part, columns))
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
    for part, field in (("tasks", "allowed"), ("partitions", "allowed"), ("chains", "tasks")):
        for row in data[part] if isinstance(data.get(part), list) else ():
            if isinstance(row, dict) and (text := as_name(row.get(field))):
                row[field] = layouts.split_names(
                    re.sub("->|→", ";", text) if part == "chains" else text, names
                )
    read_resources(data, gathered.tables, columns)


def _read_part(
    gathered: Gathered, part: str, grid: Grid, columns: Mapping[str, str], names: set[str]
) -> None:
    gathered.files.append(grid.path)
    if part in SETTINGS:
        values = layouts.read_settings(grid, SETTINGS[part])
        if part == "settings":  # the keys at the top of a document; the sheet may hold others of its own
            values = {key: values[words(key)] for key in SETTINGS[part] if words(key) in values}
        gathered.data.update(values if part == "settings" else {part: values})
        return
    own = _columns_of(part, columns)
    if part in GROUPS:
        table = layouts.read_groups(grid, names)
    elif not grid.rows and part in ("nodes", "delays", "messages", "chains"):
        table = Table(grid.source)
    elif part == "delays" and len(find_headings(grid, part, own)[1]) < 2:
        table = layouts.read_matrix(grid, names)
    else:
        table = tables.read_records(grid, part, own)
    gathered.tables[part], gathered.data[part] = table, table.rows


def _columns_of(part: str, columns: Mapping[str, str]) -> dict[str, str]:
    keys = ((field, key) for field in FIELDS.get(part, ()) for key in (field, f"{part}.{field}"))
    return {field: columns[key] for field, key in (*keys, (IGNORE, IGNORE)) if key in columns}


def _check_fields(columns: Mapping[str, str]) -> None:
    known = [key for part, fields in FIELDS.items() for field in fields for key in (field, f"{part}.{field}")]
    for key in columns:
        if key not in (*known, IGNORE):
            raise InputError(
                f"column {key}={columns[key]}: {key!r} is no field; {suggest(key, dict.fromkeys(known))}"
            )


def _check_used(path: Path, gathered: Gathered, columns: Mapping[str, str]) -> None:
    """A mistyped heading must not drop an optional field unseen."""
    for key, heading in columns.items():
        part, _, field = key.rpartition(".")
        used = [each.headings.get(field, "") for name, each in gathered.tables.items() if part in ("", name)]
        if heading and key != IGNORE and not any(bare(text).startswith(bare(heading)) for text in used):
            raise InputError(f"{path}: column {key}={heading}: no table has the heading {heading!r}")


def _check_unread(gathered: Gathered, columns: Mapping[str, str]) -> None:
    """Refuse unread columns that may matter, and name the others."""
    parts = (gathered.data.get(part) for part in ("tasks", "partitions", "nodes"))
    names = {
        as_name(row.get("name"))
        for rows in parts
        if isinstance(rows, list)
        for row in rows
        if isinstance(row, dict)
    }
    unread, faults = {part: table for part, table in gathered.tables.items() if table.unread}, []
    for part, table in unread.items():
        own = [row.get("name") for row in table.rows]
        others = {heading: cells for heading, cells in table.unread.items() if cells != own}
        found = doubtful_columns(part, others, _columns_of(part, columns), names)
        faults += [f"{table.source}: {fault}" for fault in found]
    if faults:
        raise InputError("\n".join(faults))
    for table in unread.values():
        log.warning("%s: ignoring the columns %s", table.source, ", ".join(map(repr, table.unread)))


def read_table(
    path: Path,
    texts: Sequence[str],
    times: Sequence[str],
    optional: Sequence[str] = (),
    unit: str | None = None,
) -> list[dict[str, Any]]:
    """The rows of a CSV file, or of a workbook's only sheet, under fixed headings in any spelling.

    Args:
        path: the file.
        texts: headings whose cells are text, less the apostrophe that keeps one from being a formula.
        times: headings whose cells are read as exact decimals in `unit`.
        optional: like `texts`, but rows lack those that the table lacks.
        unit: the system's unit of time. Without it, a heading or a cell that names a unit is refused.
    """
    grid = _referenced(path.parent, path.name, "rows", {}, open_workbook)
    for top in grid.rows:
        at = {bare(split_heading(str(cell))[0]): column for column, cell in grid.rows[top].items()}
        if all(bare(key) in at for key in (*texts, *times)):
            break
    else:
        raise InputError(f"{grid.source}: expected the columns {', '.join((*texts, *times))}")
    columns = {key: at[bare(key)] for key in (*texts, *times, *optional) if bare(key) in at}
    body = {
        n: {key: row.get(at, "") for key, at in columns.items()} for n, row in grid.rows.items() if n > top
    }
    typed = (row[key] for row in body.values() for key in times)
    read = NumberReader(
        (split_value("period", cell)[0] for cell in typed if isinstance(cell, str)), grid.separator
    )

    def value(key: str, cell: Cell, place: str) -> str | Decimal:
        if key not in times:
            return re.sub(r"^'(?=\s*[=+@-])", "", str(cell))
        number, label = split_value("period", cell) if isinstance(cell, str) else (cell, "")
        label = label or split_heading(str(grid.rows[top][columns[key]]))[1]
        try:
            exact = read(number)
        except ValueError as error:
            raise InputError(f"{place}, {key}: {error}") from None
        if label and not unit:
            raise InputError(f"{place}: {key} is in {label}, but the system names no unit; set units.time")
        return EXACT.multiply(exact, factor(place, "period", label, unit)) if label and unit else exact

    return [
        {key: value(key, cell, f"{grid.source} row {n}") for key, cell in row.items()}
        for n, row in body.items()
    ]
