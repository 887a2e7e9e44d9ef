"""From class names to the model's outputs."""

import json
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from jaxattack.core.inputs import as_labels
from jaxattack.data.dataset import ClassOrder, RawData
from jaxattack.data.tables import LABEL_HEADINGS, SUFFIXES, plain, split_rows
from jaxsweep.errors import InputError, suggest
from jaxsweep.files import StrPath
from jaxsweep.numbers import whole_number
from jaxsweep.text import bare, decode

Classes = StrPath | Sequence[str] | Mapping[str, int]
ORDERS = ("sorted", "from-1")  # what `classes` may say in place of a list
MAX_CLASSES = 1_000_000


def read_classes(classes: Classes) -> dict[str, int]:
    """Each name's output: from a list, a dict, a file, or text such as "cat,dog" or "cat=3,dog=5"."""
    name = "classes"
    given: Any = classes
    if isinstance(classes, str | os.PathLike):
        name = os.fspath(classes)
        if os.path.isfile(name):  # noqa: PTH113 (a long list is too long a name for pathlib)
            given = _read_file(Path(name))
        elif re.search("[,=]", name):
            items = [item.strip() for item in name.split(",")]
            given = dict(item.partition("=")[::2] for item in items) if "=" in name else items
        else:
            raise InputError(
                f"{name}: no such file of classes; write cat,dog or cat=3,dog=5, sorted or from-1"
            )
    pairs = given.items() if isinstance(given, Mapping) else ((item, at) for at, item in enumerate(given))
    mapping: dict[str, int] = {}
    for names, output in pairs:
        if whole_number(output) is None:  # {"0": "cat"} or {"0": ["n02123045", "tabby"]}
            names, output = output, names
        if (number := whole_number(output)) is None or not 0 <= number < MAX_CLASSES:
            raise InputError(f"{name}: {output!r}: {names!r} does not pair a class with an output from 0")
        for item in names if isinstance(names, list) else [names]:
            # ImageNet has two cranes. Such a name is refused only if the data uses it.
            key = str(item).strip()
            mapping[key] = number if mapping.get(key, number) == number else -1
    if not mapping:
        raise InputError(f"{name} lists no classes")
    return mapping


def _read_file(path: Path) -> list[Any] | dict[str, Any]:
    text = decode(path.read_bytes(), str(path))
    if path.suffix.lower() == ".json":
        try:
            document = json.loads(text)
        except json.JSONDecodeError as error:
            raise InputError(f"{path}, line {error.lineno}: {error.msg}") from None
        if not isinstance(document, list | dict):
            raise InputError(f"{path} must hold a list of names, or an object that pairs names with outputs")
        return document
    rows = split_rows(text, f"{path} (classes)")  # never split at spaces, which names may hold
    numbered = [len(cells) > 1 and any(whole_number(cell) is not None for cell in cells) for _, cells in rows]
    if sum(numbered) * 2 >= len(rows) > 0:
        return dict(_pair(cells, f"{path}, line {line}") for line, cells in rows[numbered.index(True) :])
    if path.suffix.lower() in SUFFIXES:
        if any(any(cells[1:]) for _, cells in rows):
            raise InputError(f"{path}: each row must hold a name, or a name and the number of its output")
        names = [cells[0] for _, cells in rows]
        return names[1:] if names and bare(names[0]) in ("name", "classes", *LABEL_HEADINGS) else names
    lines = [line.strip() for line in text.splitlines() if line.strip() and not line.startswith("#")]
    # ImageNet's lists read "n01440764 tench, Tinca tinca".
    return [line.split(" ", 1) if re.match(r"n\d{8} ", line) else line for line in lines]


def _pair(cells: list[str], place: str) -> tuple[str, str]:
    """A row's name and output. The name is its first text; of two numbers, the first is the name."""
    numbers = [cell for cell in cells if whole_number(cell) is not None]
    texts = [cell for cell in cells if cell and cell not in numbers]
    if len(numbers) != (1 if texts else 2):
        raise InputError(f"{place}: expected a name and one number, that of its output")
    return (texts or numbers)[0], numbers[-1]


def number_labels(
    found: RawData,
    mapping: dict[str, int] | str | None,
    model_names: Sequence[str] | None,
    aliases: Sequence[Sequence[str]] | None = None,
) -> tuple[np.ndarray, tuple[str, ...] | None, ClassOrder]:
    """Labels as outputs, the names of the outputs, and how they were numbered.

    A name is looked up in `mapping`, else among the model's or the file's names, else read as a number.
    `aliases` holds further names for each of the model's.
    In place of a mapping there may stand one of `ORDERS`.
    """
    labels, own = found.labels, found.class_names
    if labels.dtype.kind not in "US":
        labels = as_labels(labels, len(labels), len(own) if own else None)
        if own and mapping != "from-1" and (mapping or _among(own, model_names)):
            labels = np.array(own)[labels]
    distinct, rows = np.unique(labels.ravel(), return_inverse=True)
    used = distinct.astype(str).tolist()
    values = [whole_number(text) for text in used]
    numeric, known = None not in values, model_names or own
    how: ClassOrder = "given" if mapping else "model"
    if mapping == "from-1":
        if wrong := [text for text, value in zip(used, values) if value is None or value < 1]:
            raise InputError(f"--classes from-1 needs whole numbers from 1, but one label is {wrong[0]!r}")
        return as_labels(np.array(values)[rows] - 1, len(rows)), own, how
    if isinstance(mapping, str):
        used = list(map(str, values)) if numeric and not found.by_class else used
        mapping = {name: output for output, name in enumerate(sorted(set(used)))}
    if mapping is None and known and labels.dtype.kind in "US" and (not numeric or _among(used, known)):
        names: Any = [[name, *others] for name, others in zip(known, aliases)] if aliases else list(known)
        mapping = read_classes(names)
    if mapping and not (numeric and mapping.keys().isdisjoint(used)):
        return _look_up(used, mapping)[rows], _names(mapping), how
    if numeric:
        how = "numeric" if labels.dtype.kind in "US" else "labels"
        return as_labels(np.array(values)[rows], len(rows)), _names(mapping) if mapping else own, how
    if len(used) < 2 and found.by_class:
        raise InputError(
            f"no labels: every photo is in {used[0]!r}; sort them into class folders, or use --classes"
        )
    if not found.by_class and sum(values[row] is not None for row in rows) * 2 > len(rows):
        raise InputError(f"most labels are whole numbers, but one is {used[values.index(None)]!r}")
    # Folders differ even if only in case; in a table, "Cat" or "cat." is a slip for "cat".
    keys = used if found.by_class else [plain(text).rstrip(".") for text in used]
    order = sorted(set(keys))
    return np.searchsorted(order, keys).astype(np.int32)[rows], tuple(order), "sorted"


def order_note(order: ClassOrder, outputs: np.ndarray, names: Sequence[str] | None) -> str:
    """What was guessed about the order of the classes, and the option that says otherwise."""
    if order == "sorted" and names:
        first = ", ".join(f"{name}={output}" for output, name in enumerate(names[:4])) + ", ..." * (
            len(names) > 4
        )
        return f"The classes were numbered in sorted order ({first}); --classes gives another"
    if order not in ("numeric", "labels") or outputs.min() == outputs.max():
        return ""
    others = ["--classes from-1 counts from 1"] * int(outputs.min() == 1)
    others += ["--classes sorted takes text order (0, 1, 10, 2)"] * int(
        order == "numeric" and outputs.max() > 9
    )
    if order == "labels" and not others:
        return ""
    return "; ".join(
        [f"The labels {outputs.min()} to {outputs.max()} were taken as the model's outputs", *others]
    )


def _among(names: Sequence[str], others: Sequence[str] | None) -> bool:
    return {*map(plain, names)} <= {*map(plain, others or ())}


def _look_up(used: list[str], mapping: dict[str, int]) -> np.ndarray:
    loosely = {plain(name): output for name, output in mapping.items()}
    outputs = [mapping.get(text, loosely.get(plain(text))) for text in used]
    for text, output in zip(used, outputs):
        if output is None:
            raise InputError(
                f"no output for the class {text!r} (map it with --classes); {suggest(text, mapping)}"
            )
        if output < 0:
            raise InputError(f"the class {text!r} is listed for more than one output")
    return np.array(outputs, np.int32)


def _names(mapping: dict[str, int]) -> tuple[str, ...]:
    first = {output: name for name, output in reversed(mapping.items())}
    return tuple(first.get(output, str(output)) for output in range(max(first, default=-1) + 1))
