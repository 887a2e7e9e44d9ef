"""CSV files and the sheets of xlsx workbooks, as grids of cells."""

import contextlib
import dataclasses
import functools
import io
import re
import unicodedata
import warnings
import zipfile
from collections.abc import Callable, Iterable, Iterator
from decimal import Decimal
from pathlib import Path
from typing import Any

from jaxopt_ima.formats.documents import MAX_BYTES, MAX_VALUES, read_bytes, read_text
from jaxsweep.errors import InputError
from jaxsweep.text import split_csv

TEXT_TABLES = (".csv", ".tsv", ".txt", ".tab", ".dat")
WORKBOOKS = (".xlsx", ".xlsm")
MAX_UNPACKED = 4 * MAX_BYTES

Cell = str | Decimal  # a number only where a workbook stores one; blank is ""


@dataclasses.dataclass(frozen=True)
class Grid:
    """The cells of one CSV file or sheet."""

    source: str  # the file, and the sheet, for messages
    rows: dict[int, dict[int, Cell]]  # what isn't blank, by row number from 1 and column from 0
    path: Path
    separator: str = ""  # of a CSV file, like the next
    widths: tuple[int, ...] = ()  # cells in each line, blank ones included


def read_csv(path: Path) -> Grid:
    """The cells of a CSV file, whichever its separator."""
    rows, separator = split_csv(read_text(path), str(path))
    return Grid(str(path), _filled(str(path), rows), path, separator, tuple(map(len, rows)))


def open_workbook(path: Path) -> dict[str, Callable[[], Grid]]:
    """For each sheet's name, a function that reads it."""
    import openpyxl
    from openpyxl.worksheet.cell_range import CellRange

    content = read_bytes(path)
    workbook = functools.cache(lambda **mode: openpyxl.load_workbook(io.BytesIO(content), **mode))

    @_reading(path)
    def grid(name: str) -> Grid:
        source, sheet = f"{path}, sheet {name}", workbook(read_only=True)[name]
        sheet.reset_dimensions()  # some writers state them wrongly
        rows = _filled(source, sheet.iter_rows(values_only=True))
        if re.search(rb"<(\w+:)?f[ >/]", xml):
            _use_saved_values(rows, workbook(read_only=True, data_only=True)[name])
        # A cell merged down several rows holds for each of them. Only the slow mode shows merged cells.
        for cells in workbook()[name].merged_cells.ranges if merged else ():
            if (value := rows.get(cells.min_row, {}).get(cells.min_col - 1)) is not None:
                for number in rows.keys() & range(cells.min_row, cells.max_row + 1):
                    rows[number] = dict(sorted({**rows[number], cells.min_col - 1: value}.items()))
        return Grid(source, rows, path)

    with _reading(path), zipfile.ZipFile(io.BytesIO(content)) as archive:
        if sum(entry.file_size for entry in archive.infolist()) > MAX_UNPACKED:
            raise InputError(f"{path}: unpacks to more than the limit of {MAX_UNPACKED // 10**6} MB")
        xml = b"".join(map(archive.read, archive.namelist()))
        merged = [CellRange(ref.decode()).size for ref in re.findall(rb'mergeCell ref="([^"]+)"', xml)]
        if sum(size["rows"] * size["columns"] for size in merged) > MAX_VALUES:
            raise InputError(f"{path}: merges more than {MAX_VALUES:,} cells")
        titles = [sheet.title for sheet in workbook(read_only=True).worksheets]
    return {title: functools.partial(grid, title) for title in titles}


@contextlib.contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        with warnings.catch_warnings(action="ignore"):  # of styles and extensions, which don't matter here
            yield
    except InputError:
        raise
    except Exception as error:  # openpyxl passes on whatever its zip and XML readers raise
        raise InputError(f"{path}: not a readable xlsx workbook ({error})") from None


def _use_saved_values(rows: dict[int, dict[int, Cell]], sheet: Any) -> None:
    """A formula that was never calculated keeps its text, so that it can't pass for a blank cell."""
    sheet.reset_dimensions()
    for number, cells in enumerate(sheet.iter_rows(max_row=max(rows, default=1)), 1):
        for column in list(rows.get(number, ())):
            if (value := _cell(cells[column].value)) != "":
                rows[number][column] = value
            elif cells[column].data_type == "str":
                del rows[number][column]
        if not rows.get(number):
            rows.pop(number, None)


def _filled(source: str, lines: Iterable[Iterable[Any]]) -> dict[int, dict[int, Cell]]:
    rows, count = {}, 0
    for number, line in enumerate(lines, 1):
        if row := {column: cell for column, value in enumerate(line) if (cell := _cell(value)) != ""}:
            rows[number] = row
        if (count := count + len(row)) > MAX_VALUES:
            raise InputError(f"{source}: holds more than {MAX_VALUES:,} cells")
    return rows


def _cell(value: Any) -> Cell:
    if type(value) is float:
        # A spreadsheet shows 15 digits; the rest is the noise of binary arithmetic, as in =0.1+0.2.
        return Decimal(int(value) if value.is_integer() else f"{value:.15g}")
    if type(value) is int:
        return Decimal(value)
    return "" if value is None else unicodedata.normalize("NFC", str(value).replace("\xa0", " ").strip())
