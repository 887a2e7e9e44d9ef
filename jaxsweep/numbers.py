"""Numbers as people type them.

In tables: 1.5 or 1,5; 12,000.5, 12.000,5 or 12 000; 80%; 0x1000. On the command line: 0.03, 8/255 or inf.
"""

import decimal
import re
import unicodedata
from collections.abc import Iterable
from decimal import Decimal
from typing import Any

from jaxsweep.errors import InputError

EXACT = decimal.Context(prec=200)  # more digits than a sum or product of two numbers of a system has

_THOUSANDS = {".": ",", ",": "."}  # for each decimal mark
_STYLES = {
    mark: re.compile(
        rf"[+-]?(?=[.,]?\d)(\d*|[1-9]\d{{0,2}}([{other} '’]\d{{3}})+)([{mark}]\d*)?([eE][+-]?\d{{1,3}})? ?%?"
    )
    for mark, other in _THOUSANDS.items()
}


class NumberReader:
    """Reads the numbers of one table exactly. Cells such as 1.5 settle what a cell such as 1,234 means.

    Args:
        cells: every cell of the table that should hold a number.
        separator: that of the CSV file, if the table is one.
    """

    def __init__(self, cells: Iterable[str | Decimal], separator: str = "") -> None:
        readings = (_readings(cell) for cell in set(cells) if isinstance(cell, str))
        self.marks = {mark for found in readings if len(found) == 1 for mark in found}
        self.semicolons = separator == ";"  # what spreadsheets write where the comma is the decimal mark

    def __call__(self, cell: str | Decimal) -> Decimal:
        """The cell's value. Raises ValueError if it is no number, or could be two."""
        if isinstance(cell, Decimal):
            return cell
        found = _readings(cell)
        if len(set(found.values())) == 1:
            return next(iter(found.values()))
        if not found and re.fullmatch(r"0[xX][\da-fA-F]{1,16}", cell):
            return Decimal(int(cell, 16))
        if not found:
            unsaved = "; save the workbook in a spreadsheet to calculate it" if cell.startswith("=") else ""
            raise ValueError(f"{cell[:40]!r} is not a number{unsaved}")
        if self.marks == {"."} or ("." in cell and not self.marks and not self.semicolons):
            return found["."]
        if self.marks == {","}:
            return found[","]
        large = max(found.values())
        raise ValueError(f"{cell!r} is ambiguous; write {large}, or {cell}0 if the mark is a decimal one")


def whole_number(cell: Any) -> int | None:
    """The index in a cell: 3, also as "3.0", "3,0" or "3.000e+00". None for anything else."""
    text = str(cell).strip()
    found = {} if re.search(r"[ %'’]|,\d{3}", text) else _readings(text)
    number = found.get(".", found.get(","))
    return int(number) if number is not None and abs(number) < 10**9 and number == int(number) else None


def parse_value(text: str) -> Any:
    """A value on the command line: a number, `inf`, a fraction such as 8/255, a truth value or a word."""
    text = text.strip()
    numerator, slash, denominator = text.partition("/")
    try:
        if slash:
            return float(numerator) / float(denominator)
        return int(text) if text.lstrip("+-").isdecimal() else float(text)
    except (ValueError, ZeroDivisionError):
        return {"true": True, "false": False}.get(text.lower(), text)


def parse_numbers(option: str, text: str | None) -> list[float] | None:
    """The numbers, with commas between them, that were given to `option`; None if it was not given."""
    values = [parse_value(part) for part in (text or "").split(",")]
    if text is not None and any(isinstance(value, str | bool) for value in values):
        raise InputError(f"{option} must be numbers with commas between them, not {text!r}")
    return None if text is None else [float(value) for value in values]


def _readings(cell: str) -> dict[str, Decimal]:
    """The value with each decimal mark that the text allows."""
    if cell.isdecimal():  # most cells, and the same with either mark
        return dict.fromkeys(_STYLES, Decimal(cell))
    text = unicodedata.normalize("NFKC", cell)
    found = {}
    for mark, style in _STYLES.items():
        if style.fullmatch(text):
            bare = re.sub(rf"[{_THOUSANDS[mark]} '’%]", "", text).replace(",", ".")
            found[mark] = Decimal(bare).scaleb(-2, EXACT) if text.endswith("%") else Decimal(bare)
    return found
