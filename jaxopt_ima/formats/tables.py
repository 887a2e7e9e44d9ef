"""Records under headings, with their numbers and units."""

import dataclasses
import logging
import re
from collections.abc import Mapping
from decimal import Decimal
from typing import Any

from jaxopt_ima.formats.headings import HEADING_ROWS, check_headings, find_headings, words
from jaxopt_ima.formats.sheets import Cell, Grid
from jaxopt_ima.formats.units import QUANTITIES, Measure, is_unit, split_heading, split_value
from jaxopt_ima.spec.consistency import MAX_ROWS, Fault
from jaxsweep.errors import InputError
from jaxsweep.numbers import NumberReader

log = logging.getLogger("jaxopt_ima")

TEXT_FIELDS = ("name", "allowed", "from", "to", "release", "tasks", "resources")
DASHES = ("-", "–", "—")  # how people leave a cell empty on purpose
TOTAL = re.compile(r"((grand |sub)?totals?|sum|summe|gesamt):?", re.IGNORECASE)


@dataclasses.dataclass
class Table:
    """The records of one grid, with what messages need to point at a cell."""

    source: str
    rows: list[Any] = dataclasses.field(default_factory=list)
    numbers: list[int] = dataclasses.field(default_factory=list)  # each row's number in the file
    headings: dict[str, str] = dataclasses.field(default_factory=dict)  # by field
    units: dict[str, str] = dataclasses.field(default_factory=dict)  # by field, where a heading names one
    unread: dict[str, list[str]] = dataclasses.field(default_factory=dict)  # the cells under other headings
    amounts: dict[str, dict[int, Cell]] = dataclasses.field(default_factory=dict)  # those, by row number
    separator: str = ""
    faults: list[Fault] = dataclasses.field(default_factory=list)

    def add(self, kind: str, number: int, cells: Mapping[str, Cell], read: NumberReader) -> None:
        """Append the record in row `number`. A cell that is no number becomes one of `faults`."""
        if len(self.rows) == MAX_ROWS[kind]:
            raise self.too_long(kind)
        row: dict[str, Any] = {}
        for field, cell in cells.items():
            try:
                if field in TEXT_FIELDS:
                    row[field] = str(cell).casefold() if field == "release" else str(cell)
                else:
                    text, label = split_value(field, cell) if isinstance(cell, str) else (cell, "")
                    row[field] = Measure(read(text), label) if label else read(text)
            except ValueError as error:
                row[field] = cell
                self.faults.append(((kind, len(self.rows), field), str(error)))
        self.rows.append(row)
        self.numbers.append(number)

    def too_long(self, kind: str) -> InputError:
        return InputError(f"{self.source}: more than the limit of {MAX_ROWS[kind]:,} {kind}")


def read_records(grid: Grid, kind: str, columns: Mapping[str, str]) -> Table:
    """One record a row. `columns` gives the user's heading for a field; an empty one leaves the field out."""
    top, fields = find_headings(grid, kind, columns)
    headings = grid.rows.get(top, {})
    check_headings(grid, kind, top, fields, columns)
    table = Table(grid.source, headings={field: str(headings[column]) for column, field in fields.items()})
    if len(grid.rows) > MAX_ROWS[kind] + 2 * HEADING_ROWS:
        raise table.too_long(kind)
    body, table.unread = {}, {str(cell): [] for column, cell in headings.items() if column not in fields}
    for number, row in grid.rows.items():
        if number <= top or row == headings:
            continue
        if grid.separator and max(row) >= grid.widths[top - 1]:
            fix = f"quote what holds a {grid.separator!r}"
            raise InputError(f"{grid.source} row {number}: more cells than headings; {fix}")
        if grid.separator == " " and len(row) < len(headings) and len(row) > 1:
            fix = "where spaces separate, write - in empty cells, and quote what holds a space"
            raise InputError(f"{grid.source} row {number}: fewer cells than headings; {fix}")
        for column in row.keys() & headings.keys() - fields.keys():
            table.unread[str(headings[column])].append(str(row[column]))
            table.amounts.setdefault(str(headings[column]), {})[number] = row[column]
        body[number] = {
            fields[column]: cell for column, cell in row.items() if column in fields and cell not in DASHES
        }
    body = {number: cells for number, cells in body.items() if cells}
    table.units = _take_units(table.headings, body)
    pairs = (pair for cells in body.values() for pair in cells.items() if pair[0] not in TEXT_FIELDS)
    numeric = (split_value(field, cell)[0] for field, cell in pairs if isinstance(cell, str))
    read, table.separator = NumberReader(numeric, grid.separator), grid.separator
    for number, cells in body.items():
        table.add(kind, number, cells, read)
    _drop_totals(table, kind)
    if not table.rows and kind == "tasks":
        raise InputError(f"{grid.source}: no rows under the headings")
    return table


def _take_units(headings: Mapping[str, str], body: dict[int, dict[str, Cell]]) -> dict[str, str]:
    """Each field's unit: from its heading, a row under that, or all its cells. Strips them from `body`."""
    labels = {field: split_heading(heading)[1] for field, heading in headings.items()}
    for number, cells in list(body.items())[:1]:
        names_units = any(is_unit(QUANTITIES.get(field), words(cell)) for field, cell in cells.items())
        if names_units and not any(re.search(r"\d", str(cell)) for cell in cells.values()):
            labels |= {field: str(cell).strip("()[]") for field, cell in body.pop(number).items()}
    units = {field: label for field, label in labels.items() if is_unit(QUANTITIES.get(field), label)}
    for field in headings.keys() & QUANTITIES:
        rows = [cells for cells in body.values() if field in cells]
        label, *others = {split_value(field, str(cells[field]))[1] for cells in rows} or {""}
        if label and not others and units.setdefault(field, label) == label:
            for cells in rows:
                cells[field] = str(cells[field]).removesuffix(label).strip()
    return {field: units[field] for field in headings if field in units}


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
