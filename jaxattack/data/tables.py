"""Labels in CSV and text files, as people and spreadsheets save them."""

import collections
import functools
import unicodedata
from collections.abc import Iterable
from pathlib import PurePosixPath
from typing import NamedTuple

import numpy as np

from jaxattack.data import photos
from jaxsweep.errors import InputError
from jaxsweep.numbers import whole_number
from jaxsweep.text import bare, decode, split_csv

SUFFIXES = (".csv", ".tsv")
LABEL_HEADINGS = (
    *("label", "labels", "truelabel", "classid", "classindex", "labelid", "target", "class"),
    *("classname", "labelname", "category", "y"),
)
MISSING = ("", "-", "?", "n/a", "#n/a", "na", "nan", "null")

Rows = list[tuple[int, list[str]]]  # line number and cells


class Labels(NamedTuple):
    """A table's labels, one for each of its rows."""

    values: np.ndarray  # text, or for one-hot columns the index of the column
    class_names: tuple[str, ...] | None  # the headings of one-hot columns
    note: str  # where they were found


class NoImagesNamed(InputError):
    """The table is about something else."""


def plain(text: str) -> str:
    """The form in which names are compared: macOS decomposes accents, and people vary case and spaces."""
    return " ".join(unicodedata.normalize("NFKC", text).casefold().split())


def split_rows(text: str, name: str) -> Rows:
    """The rows of a table that hold anything."""
    table, separator = split_csv(text, name)
    rows = [(line, cells) for line, cells in enumerate(table, 1) if any(cells)]
    return [(line, _rejoined(cells)) for line, cells in rows] if separator == " " else rows


def _rejoined(words: list[str]) -> list[str]:
    """A line that was split at spaces, with those in a photo's name and in a class's name put back."""
    end = next((at + 1 for at, word in enumerate(words) if _is_photo(word)), 0)
    if not end or end == len(words):  # no photo, or the label comes first
        return words
    rest = words[end:]
    return [" ".join(words[:end]), *(rest if any(map(str.isdecimal, rest)) else [" ".join(rest)])]


class FileIndex:
    """Finds photos by the end of their path, with or without the extension."""

    def __init__(self, paths: Iterable[PurePosixPath]) -> None:
        self.whole: dict[str, PurePosixPath] = {}
        self.by_name = collections.defaultdict(list)
        for path in paths:
            self.whole[str(path)] = path
            folders = plain(str(path.parent)).split("/")[::-1]
            for name in (path.name, path.stem):
                self.by_name[plain(name)].append((folders, path))

    def find(self, cell: str) -> list[PurePosixPath]:
        """Every photo that a cell could mean."""
        cell = cell.replace("\\", "/").removeprefix("./")
        if cell in self.whole:
            return [self.whole[cell]]
        name, *folders = plain(cell).split("/")[::-1]
        return [
            path
            for above, path in self.by_name.get(name, ())
            if all(given == real or real == "." for given, real in zip(folders, above))
        ]


def read_labels(content: bytes, name: str, index: FileIndex) -> tuple[list[PurePosixPath], Labels]:
    """The listed photos, in the table's order, and their labels. The files' column is known by its cells."""
    try:
        rows = split_rows(decode(content, name), name)
    except InputError as error:
        raise NoImagesNamed(str(error)) from None
    # Where photos are called 0.png to 9.png, labels look like files too; but they repeat.
    named = collections.defaultdict(set)
    for _, cells in rows[:1000]:
        for column, cell in enumerate(cells):
            if index.find(cell):
                named[column].add(cell)
    if not named:
        raise NoImagesNamed(f"{name} names none of the photos: it needs a column of files and one of labels")
    file_column = max(sorted(named), key=lambda at: (any(map(_is_photo, named[at])), len(named[at])))

    def is_data(cells: list[str]) -> bool:
        cell = _cell(cells, file_column)
        return not cells[0].startswith("#") and bool(cell.isdecimal() or _is_photo(cell) or index.find(cell))

    first = next((at for at, (_, cells) in enumerate(rows) if is_data(cells)), 0)
    above = [cells for _, cells in rows[:first] if sum(map(bool, cells)) > 1]
    if name.lower().endswith(".txt"):  # a comment or a title there splits into words too
        above = [cells for cells in above if len(cells) == len(rows[first][1]) and cells[0][:1] != "#"]
    header = next((cells for cells in above[::-1] if _cell(cells, file_column)), above[-1] if above else [])
    data = [(line, cells) for line, cells in rows[first:] if is_data(cells) or not _is_aside(cells, header)]
    labels = _labels(header, data, name, file_column)

    rows_of: dict[PurePosixPath, int] = {}
    for row, (line, cells) in enumerate(data):
        paths = index.find(file := _cell(cells, file_column))
        if len(paths) != 1:
            problem = f"{file!r} may be {paths[0]} or {paths[1]}" if paths else f"there is no photo {file!r}"
            raise InputError(f"{name}, line {line}: {problem}")
        first_label, label = map(str, labels.values[[rows_of.setdefault(paths[0], row), row]])
        if plain(first_label) != plain(label):
            raise InputError(f"{name}, line {line}: {file} is labelled both {first_label!r} and {label!r}")
    return list(rows_of), labels._replace(values=labels.values[list(rows_of.values())])


def read_label_column(content: bytes, name: str) -> Labels:
    """The labels of an array's images, one a row."""
    rows = split_rows(decode(content, name), name)
    first = next((at + 1 for at, (_, cells) in enumerate(rows) if _headed_column(cells) is not None), 0)
    if not first and rows and len(rows[0][1]) > 1 and not _flag_columns(rows[:1]) and _flag_columns(rows[1:]):
        first = 1  # the classes' names
    header, data = rows[first - 1][1] if first else [], rows[first:]
    if (
        name.lower().endswith(".txt")
        and not header
        and not any(cell.isdecimal() for _, cells in data for cell in cells)
    ):
        data = [(line, [" ".join(cells)]) for line, cells in data]  # names with spaces in them
    return _labels(header, data, name, None)


def _is_photo(cell: str) -> bool:
    return f".{cell.rpartition('.')[2].lower()}" in photos.formats() and "." in cell


def _is_aside(cells: list[str], header: list[str]) -> bool:
    """A comment, or the header again, as when files were joined."""
    return cells[0].startswith("#") or cells == header


def _cell(cells: list[str], column: int) -> str:
    return cells[column] if column < len(cells) else ""


def _label(cells: list[str], column: int, place: str) -> str:
    if _cell(cells, column).lower() in MISSING:
        raise InputError(f"{place}: no label in {', '.join(cells)!r}")
    return cells[column]


def _headed_column(header: list[str]) -> int | None:
    headings = list(map(bare, header))
    return next((headings.index(known) for known in LABEL_HEADINGS if known in headings), None)


def _flag_columns(data: Rows) -> list[int]:
    """The columns that hold 0 and 1. A stray cell must be refused, and not make its class vanish."""
    flags = []
    for column in range(max((len(cells) for _, cells in data), default=0)):
        counts = collections.Counter(filter(None, (_cell(cells, column) for _, cells in data)))
        if (
            counts
            and sum(n for cell, n in counts.items() if whole_number(cell) in (0, 1)) >= 0.75 * counts.total()
        ):
            flags.append(column)
    return flags


def _one_hot(header: list[str], data: Rows, name: str, file_column: int | None) -> Labels | None:
    """The labels, if each class has a column of 0 and 1."""
    flags, number = [at for at in _flag_columns(data) if at != file_column], functools.cache(whole_number)
    values = np.array([[number(_cell(cells, at) or 0) for at in flags] for _, cells in data], float)
    right = ((values == 1).sum(1) == 1) & np.isin(values, (0, 1)).all(1)
    if (values == 1).any(0).sum() < 2 or not (header or right.all()):
        return None
    for line, cells in (data[row] for row in np.flatnonzero(~right)):
        raise InputError(
            f"{name}, line {line}: one class must have 1 and the others 0, in {', '.join(cells)!r:.80}"
        )
    names = tuple(_cell(header, at) for at in flags) if header else None
    return Labels(
        values.argmax(1), names, f"The classes are the {len(flags)} columns of 0 and 1 in {name}, in order"
    )


def _labels(header: list[str], data: Rows, name: str, file_column: int | None) -> Labels:
    """From the column with a usual heading, the only other one, one-hot columns, or that after the file."""
    others = sorted({at for _, cells in data for at, cell in enumerate(cells) if cell} - {file_column})
    column = _headed_column(header)
    if column is None or column == file_column:
        if len(others) > 1 and (one_hot := _one_hot(header, data, name, file_column)):
            return one_hot
        # Tiny ImageNet's and Oxford Pets' lists go on with boxes and other numbers.
        is_list = name.lower().endswith(".txt") and not header and file_column == 0
        if len(others) != 1 and not (is_list and others):
            problem = "several columns could hold the labels" if others else "there is no column of labels"
            raise InputError(f"{name}: {problem}; head the right one 'label'")
        column = others[0]
    values = [_label(cells, column, f"{name}, line {line}") for line, cells in data]
    if file_column is not None and header and _cell(header, column) in values:
        raise InputError(f"{name}, above line {data[0][0]}: there is no photo {_cell(header, file_column)!r}")
    title = repr(header[column]) if _cell(header, column) else column + 1
    return Labels(np.array(values), None, f"Labels are column {title} of {name}")
