"""The files of a folder or an archive. Archives are read in place: nothing in one names a file to write."""

import functools
import io
import os
import shutil
import tarfile
import tempfile
import threading
import weakref
import zipfile
import zlib
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import IO

from jaxattack.data.dataset import Entry
from jaxsweep.errors import InputError
from jaxsweep.results import LEDGER

Listing = dict[PurePosixPath, Entry]
MAX_BYTES = 16 * 2**30  # that an archive may unpack to
MAX_FILES = 2_000_000


def list_files(source: Path) -> Listing:
    """Every file but hidden ones other than our ledgers, by its path inside `source`."""
    if source.is_dir():
        return _folder(source, PurePosixPath(), frozenset())
    try:
        # A tar file that ends with a zip file inside it would pass for one, so tar comes first.
        if tarfile.is_tarfile(source):
            return _tar(source)
        if zipfile.is_zipfile(source):
            return _zip(source)
    except (tarfile.TarError, zipfile.BadZipFile, zlib.error, EOFError) as error:
        raise InputError(f"{source} is a damaged archive: {error}") from None
    raise InputError(
        f"{source} is not a folder, an .npz, .npy, CSV or .txt file, or a whole zip or tar archive"
    )


def _hidden(name: str) -> bool:
    return (name.startswith(".") and name != LEDGER) or name in ("__MACOSX", "@eaDir")


def _folder(root: Path, inside: PurePosixPath, above: frozenset[Path]) -> Listing:
    listing: Listing = {}
    if (real := (root / inside).resolve()) in above:  # a link back up
        return listing
    with os.scandir(root / inside) as found:
        children = [child for child in found if not _hidden(child.name)]
    for child in children:
        if child.is_dir():
            listing |= _folder(root, inside / child.name, above | {real})
        elif child.is_file() or not Path(child).exists():  # a broken link is reported when it is read
            listing[inside / child.name] = Entry.of(child.path)
        _check_size(root, len(listing), 0)
    return listing


def _check_size(source: Path, files: int, size: int) -> None:
    if files > MAX_FILES:
        raise InputError(f"{source} holds more than {MAX_FILES:,} files, the most that is read")
    if size > MAX_BYTES:
        raise InputError(
            f"{source} unpacks to more than {MAX_BYTES >> 30} GiB: unpack it, and pass the folder"
        )


def _member_path(source: Path, name: str) -> PurePosixPath | None:
    """A member's path, or nothing if it is hidden."""
    path = PureWindowsPath(name)  # splits at both kinds of slash
    if path.anchor or ".." in path.parts:
        raise InputError(f"{source} is refused: its member {name!r} points outside the archive")
    return None if any(map(_hidden, path.parts)) else PurePosixPath(*path.parts)


def _zip(source: Path) -> Listing:
    archive = zipfile.ZipFile(source)
    members = [member for member in archive.infolist() if not member.is_dir()]
    _check_size(source, len(members), sum(member.file_size for member in members))
    return {
        path: Entry(f"{source}: {path}", functools.partial(archive.open, member))
        for member in members
        if (path := _member_path(source, member.filename))
    }


class _Spool:
    """One nameless temporary file for a tar's members, which can otherwise be read only in order."""

    def __init__(self) -> None:
        self.file, self.lock = tempfile.TemporaryFile(), threading.Lock()  # noqa: SIM115
        weakref.finalize(self, self.file.close)

    def open(self, start: int, size: int) -> IO[bytes]:
        with self.lock:
            self.file.seek(start)
            return io.BytesIO(self.file.read(size))


def _tar(source: Path) -> Listing:
    listing: Listing = {}
    spool, total = _Spool(), 0
    with tarfile.open(source) as archive:
        for count, member in enumerate(archive, 1):
            path, total = _member_path(source, member.name), total + member.size
            _check_size(source, count, total)
            if path and member.isfile():
                start = spool.file.tell()
                shutil.copyfileobj(archive.extractfile(member), spool.file)  # type: ignore[arg-type]
                listing[path] = Entry(f"{source}: {path}", functools.partial(spool.open, start, member.size))
            elif path and member.islnk() and (first := _member_path(source, member.linkname)) in listing:
                listing[path] = listing[first]  # tar stores a file with two names once
    return listing
