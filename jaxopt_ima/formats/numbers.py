"""Numbers as they are typed into tables: 1.5 or 1,5; 12,000.5, 12.000,5 or 12 000; 80%."""

import re
import unicodedata
from collections.abc import Iterable
from decimal import Decimal

from jaxopt_ima.formats.sheets import Cell
from jaxopt_ima.formats.units import EXACT

_OTHER = {".": ",", ",": "."}
_STYLES = {
    mark: re.compile(
        rf"[+-]?(\d*|[1-9]\d{{0,2}}([{other} '’]\d{{3}})+)([{mark}]\d*)?([eE][+-]?\d{{1,3}})? ?%?"
    )
    for mark, other in _OTHER.items()
}


class NumberReader:
    """Reads the numbers of one table. Cells such as 1.5 settle what a cell such as 1,234 means."""

    def __init__(self, cells: Iterable[Cell], separator: str) -> None:
        readings = (_readings(cell) for cell in set(cells) if isinstance(cell, str))
        self.marks = {mark for found in readings if len(found) == 1 for mark in found}
        self.semicolons = separator == ";"  # what spreadsheets write where the comma is the decimal mark

    def __call__(self, cell: Cell) -> Decimal:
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
        if self.marks == {","} and "," in cell:
            return found[","]
        large = max(found.values())
        raise ValueError(f"{cell!r} is ambiguous; write {large}, or {cell}0 if the mark is a decimal one")


def _readings(cell: str) -> dict[str, Decimal]:
    """The value with each decimal mark that the text allows."""
    text = unicodedata.normalize("NFKC", cell)
    found = {}
    for mark, style in _STYLES.items():
        if style.fullmatch(text) and re.match(r"[+-]?[.,]?\d", text):
            bare = re.sub(rf"[{_OTHER[mark]} '’%]", "", text).replace(",", ".")
            found[mark] = Decimal(bare).scaleb(-2, EXACT) if text.endswith("%") else Decimal(bare)
    return found
