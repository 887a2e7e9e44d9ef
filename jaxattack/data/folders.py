"""Data in a folder or an archive: class folders, photos with a CSV of labels, or arrays."""

import collections
import dataclasses
import re
from collections.abc import Container
from pathlib import Path, PurePosixPath

import numpy as np

from jaxattack.data import arrays, photos, tables
from jaxattack.data.dataset import Entry, RawData
from jaxattack.data.listing import Listing, list_files
from jaxattack.data.outputs import without_outputs
from jaxsweep.errors import InputError

SPLITS = {"train": ("train", "training"), "test": ("test", "testing", "val", "valid", "validation")}
LIST_WORDS = ("label", "labels", "annotations", "truth")  # in the name of a .txt file of labels
UNREAD_PHOTOS = (".heic", ".heif", ".avif", ".jxl")  # unless this Pillow has a decoder


def read(source: Path, labels: Path | None, split: str, shape: arrays.Shape, limit: int | None) -> RawData:
    """The data in a folder or an archive, or beside a table of labels. No photo is decoded yet."""
    if source.is_file() and source.suffix.lower() in (*tables.SUFFIXES, ".txt"):
        source, labels = source.parent, source
    everything = list_files(source)
    own = without_outputs(everything)  # saved examples are data only where there is nothing else
    listing = own if _having(own, {*photos.formats(), *arrays.SUFFIXES}) else everything
    pictures = _having(listing, photos.formats())
    if labels:
        found = _with_table(pictures, [Entry.of(labels)], split, required=True)
    elif pictures:
        found = _labelled(source, listing, pictures, split)
    else:
        return _arrays(source, listing, split, shape, limit)
    if unread := _having(listing, UNREAD_PHOTOS - photos.formats().keys()):
        return found.noting(
            f"{len(unread):,} photos that Pillow can't read were skipped, such as {min(unread)}"
        )
    return found


def _labelled(source: Path, listing: Listing, pictures: Listing, split: str) -> RawData:
    """Labels from a CSV file, else from class folders or a .txt list, whichever labels more photos."""
    try:
        return _with_table(pictures, list(_having(listing, tables.SUFFIXES).values()), split)
    except tables.NoImagesNamed as error:
        problem = str(error)
    by_folder = _class_folders(pictures, split)
    has_classes = len(set(by_folder.labels)) > 1
    # Beside class folders lie lists of boxes, of classes and of numbered files, which are no labels.
    lists = {entry: set(re.split("[^a-z]+", _stem(entry))) for entry in _having(listing, (".txt",)).values()}
    other_split = {word for name, words in SPLITS.items() if name != split for word in words}
    likely = [
        entry
        for entry, words in lists.items()
        if words & {*LIST_WORDS, *SPLITS[split]} and not words & other_split
    ]
    try:
        listed = _with_table(pictures, likely or ([] if has_classes else list(lists)), split)
        if not has_classes or len(listed.labels) >= len(pictures):
            return listed
    except InputError as error:
        if not has_classes and not isinstance(error, tables.NoImagesNamed):
            raise
        problem = problem or (str(error) if likely else "")
    if not has_classes and (problem or not len(by_folder.labels)):  # with a problem, the table was meant
        raise InputError(
            problem or f"{source}: no labels; sort the photos into a folder a class, or add labels.csv"
        )
    return by_folder


def _having(listing: Listing, suffixes: Container[str]) -> Listing:
    paths = (path for path in listing if path.suffix.lower() in suffixes)
    return {path: listing[path] for path in sorted(paths, key=lambda path: path.parts)}


def _with_table(pictures: Listing, candidates: list[Entry], split: str, *, required: bool = False) -> RawData:
    """Labels from the one table that names the photos. Other tables are stray files."""
    named = [entry for entry in candidates if _stem(entry) in ("labels", *SPLITS[split], f"{split}_labels")]
    index, read, strays = tables.FileIndex(pictures), {}, []
    for entry in named or candidates:
        try:
            read[entry.name] = tables.read_labels(entry.read(), entry.name, index)
        except tables.NoImagesNamed as error:
            if required or (named and not entry.name.lower().endswith(".txt")):
                raise InputError(str(error)) from None
            strays.append(str(error))
    if not read:
        raise tables.NoImagesNamed(*strays[:1])
    if len(read) > 1:
        raise InputError(f"{' and '.join(list(read)[:2])} both label the photos: choose one with --labels")
    ((name, (paths, labels)),) = read.items()
    left_out = len(pictures) - len(paths)
    found = RawData([pictures[path] for path in paths], labels.values, labels.class_names, [*map(str, paths)])
    return found.noting(
        labels.note, left_out and f"{left_out:,} photos that {name} does not list were skipped"
    )


def _stem(entry: Entry) -> str:
    return Path(entry.name.rpartition(": ")[2]).stem.lower()


def _class_folders(pictures: Listing, split: str) -> RawData:
    """Classes are the first level with several folders, below any wrappers and any train/test level."""
    paths, depth, is_split, notes = list(pictures), 0, False, []
    while True:
        folders = _by_folder(paths, depth)
        parts = {name.lower(): inside for name, inside in folders.items()}
        if len(folders) > 1 and parts.keys() <= {*SPLITS["train"], *SPLITS["test"]}:
            # A published test folder often has no labels; then the validation folder stands in.
            labelled = {name: parts[name] for name in parts if len(_by_folder(parts[name], depth + 1)) > 1}
            chosen = next((name for name in SPLITS[split] if name in labelled), "")
            paths = labelled.get(chosen, [])
            notes.append(f"Of the folders {', '.join(folders)}, only {chosen} was read")
            is_split = all(labelled.keys() & set(words) for words in SPLITS.values())
        elif len(folders) == 1 and any(len(path.parts) > depth + 2 for path in paths):
            (paths,) = folders.values()
        else:
            break
        depth += 1
    paths = [path for found in folders.values() for path in found]
    outside = len(pictures) - len(paths)
    notes += [f"{outside:,} photos in no class folder were skipped"] if outside and not is_split else []
    entries, labels = [pictures[path] for path in paths], np.array([path.parts[depth] for path in paths])
    return RawData(entries, labels, files=[*map(str, paths)], by_class=True, is_split=is_split).noting(*notes)


def _by_folder(paths: list[PurePosixPath], depth: int) -> dict[str, list[PurePosixPath]]:
    folders = collections.defaultdict(list)
    for path in paths:
        if len(path.parts) > depth + 1:
            folders[path.parts[depth]].append(path)
    return folders


def _arrays(source: Path, listing: Listing, split: str, shape: arrays.Shape, limit: int | None) -> RawData:
    """The one .npz file, or the one pair of .npy files, that a source without photos holds."""
    singles = _having(listing, (".npy",))
    sets: dict[PurePosixPath, Entry | None] = dict.fromkeys(_having(listing, (".npz",)))
    for path in singles:
        beside = arrays.label_file(path.name, (each.name for each in singles if each.parent == path.parent))
        if beside and "label" not in path.stem.lower():
            sets[path] = singles[path.with_name(beside)]
    chosen = list(sets) if len(sets) == 1 else [path for path in sets if split in path.stem.lower()]
    if not sets:
        raise InputError(f"{source} holds no photos, and no arrays with labels")
    if len(chosen) != 1:
        raise InputError(f"{source} holds several data sets, such as {min(sets)} and {max(sets)}: pass one")
    found = arrays.read(listing[chosen[0]], sets[chosen[0]], split, shape, limit)
    found = found.noting(len(sets) > 1 and f"Of several data sets, only {chosen[0]} was read")
    is_split = all(any(part in path.stem.lower() for path in sets) for part in SPLITS)
    return dataclasses.replace(found, is_split=found.is_split or is_split)
