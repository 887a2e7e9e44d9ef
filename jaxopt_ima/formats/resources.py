"""Further resources in tables: a column for each, or `power: 12; ports: 4` in the column `resources`."""

import re
from collections.abc import Mapping
from typing import Any

from jaxopt_ima.formats.headings import is_dismissed
from jaxopt_ima.formats.tables import DASHES, Table
from jaxopt_ima.formats.units import split_heading
from jaxopt_ima.spec.consistency import as_name
from jaxsweep.numbers import NumberReader
from jaxsweep.text import bare

_PARTS = ("tasks", "partitions", "nodes")
_PREFIX = re.compile(r"resources? ?[.:] ?(.+)", re.IGNORECASE)


def read_resources(data: dict[str, Any], tables: Mapping[str, Table], columns: Mapping[str, str]) -> None:
    """Fill the rows' `resources`, from columns headed `resources.NAME` or by a name that any table uses."""
    grids = {part: tables[part] for part in _PARTS if part in tables}
    cells: dict[str, list[tuple[int, str, Any]]] = {part: [] for part in grids}  # row, resource and text
    for part, table in grids.items():
        for index, row in enumerate(table.rows):
            pairs = [
                re.split("[:=]", pair)
                for pair in re.split(r"[;|\n]|,(?!\d)", row.get("resources", "").strip("{}; "))
                if pair
            ]
            if all(len(pair) == 2 for pair in pairs):  # else validation names it
                row.pop("resources", None)
                cells[part] += [(index, as_name(name), value.strip()) for name, value in pairs]
    rows = (
        row
        for part in _PARTS
        if isinstance(data.get(part), list)
        for row in data[part]
        if isinstance(row, dict)
    )
    names = [
        as_name(name) for row in rows if isinstance(row.get("resources"), dict) for name in row["resources"]
    ]
    names += [name for own in cells.values() for _, name, _ in own]
    stems = {heading: split_heading(heading)[0] for table in grids.values() for heading in table.unread}
    prefixed = {heading: found[1] for heading, stem in stems.items() if (found := _PREFIX.fullmatch(stem))}
    known = {bare(name): name for name in (*prefixed.values(), *names)}
    for part, table in grids.items():
        at = {number: index for index, number in enumerate(table.numbers)}
        for heading in list(table.unread):
            if (name := known.get(bare(prefixed.get(heading, stems[heading])))) and not is_dismissed(
                heading, columns
            ):
                del table.unread[heading]
                given = table.amounts.get(heading, {}).items()
                cells[part] += [
                    (at[number], name, cell) for number, cell in given if number in at and cell not in DASHES
                ]
        read = NumberReader((cell for _, _, cell in cells[part] if isinstance(cell, str)), table.separator)
        for index, name, cell in cells[part]:
            try:
                if isinstance(amounts := table.rows[index].setdefault("resources", {}), dict):
                    amounts[name] = read(cell)
            except ValueError as error:
                table.faults.append(((part, index, "resources", name), str(error)))
