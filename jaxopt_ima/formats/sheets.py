"""CSV files and the sheets of xlsx workbooks, as grids of cells."""

import csv
import dataclasses
import io
import itertools
import re
import unicodedata
import warnings
import zipfile
from collections.abc import Callable, Iterable
from decimal import Decimal
from pathlib import Path
from typing import Any

from jaxopt_ima.formats.documents import MAX_BYTES, MAX_VALUES, read_bytes, read_text
from jaxsweep.errors import InputError

TEXT_TABLES = (".csv", ".tsv")
WORKBOOKS = (".xlsx", ".xlsm")
MAX_UNPACKED = 4 * MAX_BYTES

Cell = str | Decimal  # a number only where a workbook stores one; blank is ""


@dataclasses.dataclass(frozen=True)
class Grid:
    source: str  # the file, and the sheet, for messages
    rows: dict[int, dict[int, Cell]]  # what isn't blank, by row number from 1 and column from 0
    separator: str = ""  # of a CSV file, like the next
    widths: tuple[int, ...] = ()  # cells in each line, blank ones included


def read_csv(path: Path) -> Grid:
    text = read_text(path)

    def parse(separator: str, strict: bool = False) -> Any:
        return csv.reader(
            io.StringIO(text, newline=None), delimiter=separator, skipinitialspace=True, strict=strict
        )

    try:
        # Decimal commas and lists in a cell split some rows, but only the separator splits the headings too.
        separator = max(
            "\t;,", key=lambda mark: sum(len(row) > 1 for row in itertools.islice(parse(mark), 50))
        )
        rows = _filled(str(path), parse(separator))
    except csv.Error as error:
        raise InputError(f"{path}: {error}; is a quote left open?") from None
    try:
        list(parse(separator, strict=True))
    except csv.Error as error:
        if "end of data" in str(error):  # the open quote has swallowed the rows below it
            raise InputError(f"{path} row {max(rows, default=1)}: a quote is never closed") from None
    if text.startswith("sep="):
        del rows[1]
    return Grid(str(path), rows, separator, tuple(map(len, parse(separator))))


def open_workbook(path: Path) -> dict[str, Callable[[], Grid]]:
    """For each sheet's name, a function that reads it."""
    import openpyxl

    content = read_bytes(path)

    def guarded(read: Callable[[], Any]) -> Any:
        try:
            with warnings.catch_warnings(
                action="ignore"
            ):  # of styles and extensions, which don't matter here
                return read()
        except InputError:
            raise
        except Exception as error:  # openpyxl passes on whatever its zip and XML readers raise
            cause = str(error) if content else "the file is empty"
            raise InputError(f"{path}: not a readable xlsx workbook ({cause})") from None

    def workbook(data_only: bool) -> Any:
        with zipfile.ZipFile(io.BytesIO(content)) as archive:
            if sum(entry.file_size for entry in archive.infolist()) > MAX_UNPACKED:
                raise InputError(f"{path}: unpacks to more than the limit of {MAX_UNPACKED // 10**6} MB")
        return openpyxl.load_workbook(io.BytesIO(content), read_only=True, data_only=data_only)

    def grid(name: str) -> Grid:
        source, sheet = f"{path}, sheet {name}", formulas[name]
        sheet.reset_dimensions()  # some writers state them wrongly
        rows = _filled(source, sheet.iter_rows(values_only=True))
        with sheet._get_source() as file:  # a read-only sheet has no other way to its merged cells
            xml = file.read()
        if re.search(rb"<(\w+:)?f[ >/]", xml):
            _use_saved_values(rows, workbook(data_only=True)[name])
        _fill_merged(rows, xml)
        return Grid(source, rows)

    def reader(name: str) -> Callable[[], Grid]:
        return lambda: guarded(lambda: grid(name))

    formulas = guarded(lambda: workbook(data_only=False))
    return {sheet.title: reader(sheet.title) for sheet in formulas.worksheets}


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


def _fill_merged(rows: dict[int, dict[int, Cell]], xml: bytes) -> None:
    """A cell merged down several rows holds for each of them."""
    from openpyxl.utils import column_index_from_string

    last = max(rows, default=0)
    for letters, top, bottom in re.findall(rb'mergeCell ref="([A-Z]+)(\d+):[A-Z]+(\d+)"', xml):
        column = column_index_from_string(letters.decode()) - 1
        if (value := rows.get(int(top), {}).get(column)) is not None:
            for number in rows.keys() & range(int(top), min(int(bottom), last) + 1):
                rows[number] = dict(sorted({**rows[number], column: value}.items()))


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
