"""Records under headings: which column gives which field, and in what unit."""

import dataclasses
import difflib
import itertools
import logging
import re
from collections.abc import Mapping
from decimal import Decimal
from typing import Any

from jaxopt_ima.formats.sheets import Cell, Grid
from jaxopt_ima.formats.units import QUANTITIES, UNSCALED, scale
from jaxopt_ima.spec.system import FIELDS, MAX_ROWS, REQUIRED, Fault
from jaxsweep.errors import InputError
from jaxsweep.numbers import NumberReader

log = logging.getLogger("jaxopt_ima")

TEXT_FIELDS = ("name", "allowed", "from", "to")
SYNONYMS = {
    "wcet": ("execution", "execution time", "worst case execution time"),
    "frame": ("major frame", "frame time", "budget"),
    "memory": ("memory size", "ram"),
    "allowed": ("allowed partitions", "allowed nodes"),
    "from": ("source",),
    "to": ("destination", "target"),
}
DASHES = ("-", "–", "—")  # how people leave a cell empty on purpose
HEADING_ROWS = 30  # how far down the headings may stand
TOTAL = re.compile(r"((grand |sub)?totals?|sum|summe|gesamt):?", re.IGNORECASE)


@dataclasses.dataclass
class Table:
    """The records of one grid, with what messages need to point at a cell."""

    source: str
    rows: list[Any] = dataclasses.field(default_factory=list)
    numbers: list[int] = dataclasses.field(default_factory=list)  # each row's number in the file
    headings: dict[str, str] = dataclasses.field(default_factory=dict)  # by field
    units: dict[str, str] = dataclasses.field(default_factory=dict)  # by field, where a heading names one
    faults: list[Fault] = dataclasses.field(default_factory=list)

    def add(self, kind: str, number: int, cells: Mapping[str, Cell], read: NumberReader) -> None:
        """Append the record in row `number`. A cell that is no number becomes one of `faults`."""
        if len(self.rows) == MAX_ROWS[kind]:
            raise self.too_long(kind)
        row: dict[str, Any] = {}
        for field, cell in cells.items():
            try:
                row[field] = str(cell) if field in TEXT_FIELDS else read(cell)
            except ValueError as error:
                row[field] = cell
                self.faults.append(((kind, len(self.rows), field), str(error)))
        self.rows.append(row)
        self.numbers.append(number)

    def too_long(self, kind: str) -> InputError:
        return InputError(f"{self.source}: more than the limit of {MAX_ROWS[kind]:,} {kind}")


def words(heading: Cell) -> str:
    """A heading in lower case, with single spaces in place of its punctuation."""
    return " ".join(re.findall(r"[^\W_]+", str(heading).casefold())) or str(heading)


def read_records(grid: Grid, kind: str, columns: Mapping[str, str]) -> Table:
    """One record a row. `columns` gives the user's heading for a field; an empty one leaves the field out."""
    top, fields = find_headings(grid, kind, columns)
    headings = grid.rows.get(top, {})
    _check_headings(grid.source, kind, headings, fields, columns)
    table = Table(grid.source, headings={field: str(headings[column]) for column, field in fields.items()})
    if len(grid.rows) > MAX_ROWS[kind] + 2 * HEADING_ROWS:
        raise table.too_long(kind)
    body = {}
    for number, row in grid.rows.items():
        if number <= top or row == headings:
            continue
        if grid.separator and max(row) >= grid.widths[top - 1]:
            fix = f"quote what holds a {grid.separator!r}"
            raise InputError(f"{grid.source} row {number}: more cells than headings; {fix}")
        body[number] = {
            fields[column]: cell for column, cell in row.items() if column in fields and cell not in DASHES
        }
    body = {number: cells for number, cells in body.items() if cells}
    table.units = _take_units(table.headings, body)
    numeric = (cell for cells in body.values() for field, cell in cells.items() if field not in TEXT_FIELDS)
    read = NumberReader(numeric, grid.separator)
    for number, cells in body.items():
        table.add(kind, number, cells, read)
    _drop_totals(table, kind)
    if not table.rows and kind == "tasks":
        raise InputError(f"{grid.source}: no rows under the headings")
    return table


def find_headings(grid: Grid, kind: str, columns: Mapping[str, str]) -> tuple[int, dict[int, str]]:
    """The number of the row that names the most fields, and the field in each of its columns."""
    own = kind.removesuffix("s")
    synonyms = {**SYNONYMS, "name": (f"{own} name", own, f"{own} id", "id")}

    def match(row: Mapping[int, Cell]) -> dict[int, str]:
        whole = {column: words(cell) for column, cell in row.items()}
        bare = {column: words(_split_unit(str(cell))[0]) for column, cell in row.items()}
        found: dict[int, str] = {}
        # The user's headings first, as typed and then in any case (T and t may differ); ours next.
        wanted = [(field, heading, row) for field, heading in columns.items()]
        wanted += [
            (field, words(heading), texts) for texts in (whole, bare) for field, heading in columns.items()
        ]
        fields = [field for field in FIELDS[kind] if columns.get(field) != ""]
        wanted += [(field, field, bare) for field in fields]
        wanted += [(field, synonym, bare) for field in fields for synonym in synonyms.get(field, ())]
        for field, heading, texts in wanted:
            if field not in found.values():
                found |= {
                    column: field for column, text in texts.items() if text == heading and column not in found
                }
        return found

    rows = itertools.islice(grid.rows.items(), HEADING_ROWS)
    matches = [(number, match(row)) for number, row in rows]
    return max(
        matches, key=lambda pair: (len(set(pair[1].values())), len(grid.rows[pair[0]])), default=(0, {})
    )


def _check_headings(
    source: str, kind: str, headings: Mapping[int, Cell], fields: dict[int, str], columns: Mapping[str, str]
) -> None:
    unread = [str(cell) for column, cell in headings.items() if column not in fields]
    extra = {words(_split_unit(heading)[0]): heading for heading in unread}
    faults = []
    for field in FIELDS[kind]:
        matched = [repr(str(headings[column])) for column in fields if fields[column] == field]
        cutoff = 0.75 if len(field) < 5 else 0.8  # one wrong letter
        near = [extra[text] for text in difflib.get_close_matches(field, extra, 1, cutoff)]
        if len(matched) > 1:
            faults.append(f"the columns {' and '.join(matched)} both give {field}; rename one")
        elif not matched and near and columns.get(field) != "":
            fix = f"rename it or pass --column '{field}={near[0]}'; --column {field}= ignores it"
            faults.append(f"column {near[0]!r}: did you mean {field!r}? If so, {fix}")
        elif not matched and field in REQUIRED[kind]:
            found = ", ".join(repr(str(cell)[:40]) for cell in itertools.islice(headings.values(), 20))
            faults.append(f"no column gives {field}; pass --column {field}=HEADING (found: {found})")
    if faults:
        raise InputError("\n".join(f"{source}: {fault}" for fault in faults))
    if unread:
        log.warning("%s: ignoring the columns %s", source, ", ".join(map(repr, unread)))


def _split_unit(heading: str) -> tuple[str, str]:
    """`WCET (ms)`, `wcet_ms` and `WCET in ms` all give the stem and `ms`."""
    if found := re.fullmatch(r"(.+?)\s*[(\[（](?:in )?(.*)[)\]）]", heading[:200], re.DOTALL):
        return found[1], found[2].strip()
    found = re.fullmatch(r"(.+?)(?: in |[\s_/,]+)([^\W_]+)", heading[:200], re.DOTALL)
    if found and (scale("time", found[2]) or scale("memory", found[2])):
        return found[1], found[2]
    return heading, ""


def _take_units(headings: Mapping[str, str], body: dict[int, dict[str, Cell]]) -> dict[str, str]:
    """Each field's unit: from its heading, a row under that, or all its cells. Strips them from `body`."""
    labels = {field: _split_unit(heading)[1] for field, heading in headings.items()}
    for number, cells in list(body.items())[:1]:
        names_units = any(_is_unit(field, words(cell)) for field, cell in cells.items())
        if names_units and not any(re.search(r"\d", str(cell)) for cell in cells.values()):
            labels |= {field: str(cell).strip("()[]") for field, cell in body.pop(number).items()}
    units = {field: label for field, label in labels.items() if _is_unit(field, label)}
    for field in headings.keys() & QUANTITIES:
        rows = [cells for cells in body.values() if field in cells]
        split = [re.fullmatch(r"(.*\d) ?([^\W\d_]+)", str(cells[field])) for cells in rows]
        label, *others = {found[2] if found else "" for found in split} or {""}
        if not others and _is_unit(field, label) and units.setdefault(field, label) == label:
            for cells in rows:
                cells[field] = str(cells[field]).removesuffix(label).strip()
    return {field: units[field] for field in headings if field in units}


def _is_unit(field: str, label: str) -> bool:
    return field in QUANTITIES and bool(scale(QUANTITIES[field], label) or label.casefold() in UNSCALED)


def _drop_totals(table: Table, kind: str) -> None:
    if len(table.rows) < 2 or not TOTAL.fullmatch(table.rows[-1].get("name", "")):
        return
    *rows, last = table.rows
    sums = {
        field: sum(row[field] for row in rows if isinstance(row.get(field), Decimal))
        for field in last.keys() & QUANTITIES
    }
    if any(last[field] == total for field, total in sums.items()):
        log.warning("%s: ignoring the totals in row %d", table.source, table.numbers.pop())
        table.rows, table.faults = rows, [fault for fault in table.faults if fault[0][1] != len(rows)]
    else:
        table.faults.append(((kind, len(rows), "name"), "looks like a row of totals; delete or rename it"))
