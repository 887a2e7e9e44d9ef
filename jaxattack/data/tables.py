"""Labels in CSV files, as people and spreadsheets save them."""

import collections
import re
import unicodedata
from collections.abc import Iterable
from pathlib import PurePosixPath

from jaxattack.data.photos import SUFFIXES as PHOTO_SUFFIXES
from jaxsweep.errors import InputError
from jaxsweep.text import decode, split_csv

SUFFIXES = (".csv", ".tsv")
LABEL_HEADINGS = (
    *("label", "labels", "truelabel", "classid", "classindex", "labelid", "target", "class"),
    *("classname", "labelname", "category", "y"),
)
MISSING = ("", "-", "?", "n/a", "#n/a", "na", "nan", "null")

Rows = list[tuple[int, list[str]]]  # line number and cells


class NoImagesNamed(InputError):
    """The table is about something else."""


def plain(text: str) -> str:
    """The form in which names are compared: macOS decomposes accents, and people vary case and spaces."""
    return " ".join(unicodedata.normalize("NFKC", text).casefold().split())


def heading(cell: str) -> str:
    """A heading's letters and digits, in lower case."""
    return re.sub(r"[\W_]", "", cell.lower())


def split_rows(text: str, name: str) -> Rows:
    """The rows of a CSV file that hold anything."""
    return [(line, cells) for line, cells in enumerate(split_csv(text, name)[0], 1) if any(cells)]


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


def read_labels(content: bytes, name: str, index: FileIndex) -> dict[PurePosixPath, str]:
    """Each listed photo's label, in the table's order. The column of files is known by what it holds."""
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
    header = next((cells for _, cells in rows[:first][::-1] if sum(map(bool, cells)) > 1), [])
    data = [(line, cells) for line, cells in rows[first:] if is_data(cells) or not _is_aside(cells, header)]
    label_column = _label_column(header, data, name, file_column)

    labels: dict[PurePosixPath, str] = {}
    if header and _cell(header, label_column) in {_cell(cells, label_column) for _, cells in data}:
        raise InputError(f"{name}, above line {data[0][0]}: there is no photo {_cell(header, file_column)!r}")
    for line, cells in data:
        file, label = _cell(cells, file_column), _label(cells, label_column, f"{name}, line {line}")
        paths = index.find(file)
        if len(paths) != 1:
            problem = (
                f"{file!r} could be {paths[0]} or {paths[1]}" if paths else f"there is no photo {file!r}"
            )
            raise InputError(f"{name}, line {line}: {problem}")
        if plain(labels.setdefault(paths[0], label)) != plain(label):
            raise InputError(
                f"{name}, line {line}: {file} is labelled both {labels[paths[0]]!r} and {label!r}"
            )
    return labels


def read_label_column(content: bytes, name: str) -> list[str]:
    """The labels of an array's images, one a row."""
    rows = split_rows(decode(content, name), name)
    first = next((at + 1 for at, (_, cells) in enumerate(rows) if _headed_column(cells) is not None), 0)
    column = _label_column(rows[first - 1][1] if first else [], rows[first:], name, None)
    return [_label(cells, column, f"{name}, line {line}") for line, cells in rows[first:]]


def _is_photo(cell: str) -> bool:
    return cell.lower().endswith(PHOTO_SUFFIXES)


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
    headings = list(map(heading, header))
    return next((headings.index(known) for known in LABEL_HEADINGS if known in headings), None)


def _label_column(header: list[str], data: Rows, name: str, file_column: int | None) -> int:
    headed = _headed_column(header)
    if headed is not None and headed != file_column:
        return headed
    others = {column for _, cells in data for column, cell in enumerate(cells) if cell} - {file_column}
    if len(others) != 1:
        problem = "several columns could hold the labels" if others else "there is no column of labels"
        raise InputError(f"{name}: {problem}; head the right one 'label'")
    return others.pop()
