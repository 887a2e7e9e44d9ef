"""Text files and CSV tables, as people and spreadsheets save them."""

import csv
import io
import re
from collections.abc import Iterator
from itertools import islice

from jaxsweep.errors import InputError

SEPARATORS = "|\t;,"  # the rarer in ordinary text first, so that it wins a tie
SAMPLE = 200  # rows that choose the separator: more than any title block


def decode(content: bytes, source: str) -> str:
    """A file's UTF-8 text. `source` names the file in the message if it is something else."""
    try:
        return content.decode("utf-8-sig")
    except UnicodeDecodeError:
        raise InputError(f'{source} is not UTF-8 text: save it as UTF-8 ("CSV UTF-8" in Excel)') from None


def bare(heading: str) -> str:
    """A heading's letters and digits in lower case, so that `TaskName` and `task name` are one."""
    return re.sub(r"[\W_]", "", heading.casefold()) or heading


def split_csv(text: str, source: str) -> tuple[list[list[str]], str]:
    """A table's rows of stripped cells, blank rows included, and the separator that splits the most rows.

    Decimal commas and lists in a cell split some rows, but only the separator splits the headings too.
    In a .txt file where that splits no more than half of them, spaces separate.
    """
    text = re.sub(r"(?m)\Asep=.?|^```\w*", "", text)  # Excel's hint and Markdown's fences are no rows
    text += "\n\n\n"  # an open quote swallows these

    def rows(separator: str) -> Iterator[list[str]]:
        return csv.reader(io.StringIO(text, newline=None), delimiter=separator, skipinitialspace=True)

    try:
        separator = max(SEPARATORS, key=lambda mark: sum(len(row) > 1 for row in islice(rows(mark), SAMPLE)))
        filled = [row for row in islice(rows(separator), SAMPLE) if any(row) and not row[0].startswith("#")]
        if source.lower().endswith(".txt") and 2 * sum(len(row) > 1 for row in filled) <= len(filled):
            separator, text = " ", re.sub(r"(?<! ) +(?=[\r\n])", "", text)
        table = [[cell.strip() for cell in row] for row in rows(separator)]
    except csv.Error as error:
        raise InputError(f"{source}: {error}; is a quote left open?") from None
    if table[-1]:
        raise InputError(f"{source} row {len(table)}: a quote is never closed")
    return table, separator
