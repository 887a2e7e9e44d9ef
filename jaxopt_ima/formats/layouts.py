"""Grids that are not records under headings: a delay matrix, groups of names, and settings."""

import re
from collections import Counter
from collections.abc import Collection
from typing import Any

from jaxopt_ima.formats.headings import words
from jaxopt_ima.formats.sheets import Cell, Grid
from jaxopt_ima.formats.tables import DASHES, TOTAL, Table
from jaxsweep.errors import InputError
from jaxsweep.numbers import NumberReader

_MEMBER = re.compile(
    r"((task|partition|name|member|item|replica)s? ?\w?|first|second|third|[a-z])", re.IGNORECASE
)
_REMARK = re.compile(r"(group|rule|id|comment|note|reason|remark)s?", re.IGNORECASE)


def read_matrix(grid: Grid, names: Collection[str]) -> Table:
    """Delays from the partition that labels a row to the one that heads a column."""
    spellings = {name.casefold(): name for name in names}

    def name_in(cell: Cell) -> str:
        return str(cell) if str(cell) in names else spellings.get(str(cell).casefold(), str(cell))

    named = {at: [key for key in row if name_in(row[key]) in names] for at, row in grid.rows.items()}
    top = next((number for number, columns in named.items() if len(columns) > 1), None)
    body = {number: row for number, row in grid.rows.items() if top and number > top}
    labels = Counter(column for number in body for column in named[number])
    if top is None or not labels:
        raise InputError(
            f"{grid.source}: expected the columns from, to and delay, or a matrix labelled by partitions"
        )
    [(side, _)] = labels.most_common(1)
    heads = {column: name_in(cell) for column, cell in grid.rows[top].items() if column != side}
    # A column of numbers under a misspelt name must be refused, so only those without numbers are extra.
    numeric = {column for row in body.values() for column, cell in row.items() if str(cell)[0].isdigit()}
    extra = {column: head for column, head in heads.items() if head not in names and column not in numeric}
    entries: list[tuple[int, dict[str, Cell]]] = [
        (number, {"from": name_in(row.get(side, "")), "to": heads.get(column, ""), "delay": cell})
        for number, row in body.items()
        for column, cell in row.items()
        if column != side and column not in extra and cell not in DASHES
    ]
    table, read = Table(grid.source), NumberReader((entry["delay"] for _, entry in entries), grid.separator)
    table.unread = {heading: [] for heading in extra.values()}
    for number, entry in entries:
        if not any(entry[end] not in names and TOTAL.fullmatch(str(entry[end])) for end in ("from", "to")):
            table.add("delays", number, entry, read)
    return table


def read_groups(grid: Grid, names: Collection[str]) -> Table:
    """One group a row. Only a title and headings such as `task 1` are skipped, never a misspelt rule."""
    table = Table(grid.source)
    remarks: set[int] = set()
    for number, row in grid.rows.items():
        cells = {
            column: str(cell) for column, cell in row.items() if column not in remarks and cell not in DASHES
        }
        members = [name for cell in cells.values() for name in split_names(cell, names)]
        if not table.rows and not any(name in names for name in members):
            if len(members) < 2 and len(grid.rows) > 1:
                continue
            if all(_MEMBER.fullmatch(words(cell)) or _REMARK.fullmatch(cell) for cell in cells.values()):
                remarks = {column for column, cell in cells.items() if _REMARK.fullmatch(cell)}
                continue
        table.rows.append(members)
        table.numbers.append(number)
    return table


def read_settings(grid: Grid, keys: Collection[str]) -> dict[str, Any]:
    """Units or weights: a key and its value in each row, or a row of keys and a row of values."""
    rows = [list(row.values()) for row in grid.rows.values()]
    if (
        len(rows) == 2
        and len(rows[0]) == len(rows[1])
        and all(words(cell) in map(words, keys) for cell in rows[0])
    ):
        rows = [list(pair) for pair in zip(*rows)]
    if rows and words(rows[0][-1]) in ("value", "unit", "weight"):
        del rows[0]
    return {words(row[0]): row[1] for row in rows if len(row) > 1}


def split_names(text: str, names: Collection[str]) -> list[str]:
    """The names in one cell, which semicolons, commas, bars, line breaks or spaces may separate."""
    for marks in ("", ";|\n", ";|\n,", ";|\n, "):
        parts = [part.strip() for part in re.split(f"[{marks}]", text) if part.strip()] if marks else [text]
        if all(part in names for part in parts):
            return parts
    return [part.strip() for part in re.split("[;|\n,]", text) if part.strip()]
