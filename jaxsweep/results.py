"""The one way of writing results: a folder's are replaced as a whole, and nobody else's file is lost.

A hidden ledger in the folder holds the SHA-256 of each file that was written there. Only a file that
still has its hash, and that the command did not read, is replaced or removed without `force`.
"""

import contextlib
import dataclasses
import hashlib
import json
import os
import shutil
import signal
import tempfile
import threading
from collections.abc import Iterator, Sequence
from pathlib import Path, PurePosixPath
from signal import SIGINT
from typing import NamedTuple, Self

from jaxsweep.errors import InputError
from jaxsweep.files import PARTIAL, StrPath, write_json, write_text

LEDGER = ".jax-solvers.json"
FORMAT_VERSION = 1


class ResultKind(NamedTuple):
    """Results that take one another's place in a folder, such as designs.

    Attributes:
        name: as the ledger stores it. Results of other kinds stay; so do all if it is empty.
        patterns: globs of the usual files. One that the ledger lacks must not stay beside new results.
        outdates: other kinds that go too.
    """

    name: str
    patterns: tuple[str, ...] = ()
    outdates: tuple[str, ...] = ()


class Written(NamedTuple):
    """A file's entry in the ledger."""

    sha256: str
    kind: str
    subject: str


@dataclasses.dataclass
class ResultFolder:
    """Where results go. It may stand for its path.

    Args:
        path: the folder, which need not exist.
        force: replace files that are not our own unchanged output, and inputs.
        inputs: the files and folders that the command read. Even `force` never just deletes one.
    """

    path: Path
    force: bool = False
    inputs: Sequence[StrPath | None] = ()
    reserved: bool = dataclasses.field(default=False, init=False)

    def __fspath__(self) -> str:
        return str(self.path)

    @classmethod
    def of(cls, folder: StrPath, force: bool = False) -> Self:
        """`folder` itself, if it is one already."""
        return folder if isinstance(folder, cls) else cls(Path(folder), force)

    def reserve(self, kind: ResultKind) -> None:
        """Refuse now, before the work, a folder that `replacing` might refuse after it."""
        self._staging().rmdir()
        self._stale(kind, "", read_ledger(self.path), {})
        self.reserved = True

    @contextlib.contextmanager
    def replacing(self, kind: ResultKind, subject: str = "") -> Iterator[Path]:
        """Yield an empty folder, whose files then replace the earlier results of this kind.

        After any failure the earlier results are as they were. Those with the same `subject`, such as
        the digest of a design, belong with the new ones and stay.
        """
        staging, keep = self._staging(), False
        try:
            yield staging
            keep = self.reserved
            with _exclusive(self.path):
                self._swap(staging, kind, subject)
        except InputError as error:
            if not keep:
                raise
            kept = staging.rename(self.path / f"unsaved-{staging.stem[1:]}")  # long work is never dropped
            raise InputError(f"{error}. The new results are in {kept}") from None
        finally:
            shutil.rmtree(staging, ignore_errors=True)

    def _staging(self) -> Path:
        if self.path.exists() and not self.path.is_dir():
            raise InputError(f"{self.path}: File exists, and --out must be a folder")
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            return Path(tempfile.mkdtemp(PARTIAL, ".", self.path))
        except OSError as error:
            raise InputError(f"can't write to {self.path}: {error.strerror}") from None

    def _swap(self, staging: Path, kind: ResultKind, subject: str) -> None:
        """Old files go before new ones come, so that not even a kill leaves the two side by side."""
        ledger = read_ledger(self.path)
        paths = (path for path in staging.rglob("*") if path.is_file())
        new = {path.relative_to(staging).as_posix(): _digest(path) for path in paths}
        stale = self._stale(kind, subject, ledger, new)
        for name in new:
            (self.path / name).parent.mkdir(parents=True, exist_ok=True)
        files = {name: ledger[name] for name in ledger.keys() - stale if (self.path / name).exists()}
        files |= {name: Written(sha256, kind.name, subject) for name, sha256 in new.items()}
        entries = {name: entry._asdict() for name, entry in sorted(files.items())}
        write_json(staging / LEDGER, {"version": FORMAT_VERSION, "files": entries})
        for name in stale:
            if len(new) > 1 if name in new else not self._is_input(name):  # a lone file is swapped at once
                (self.path / name).unlink()
        for name in (LEDGER, *new):
            (staging / name).replace(self.path / name)
        for parent in {(self.path / name).parent for name in stale} - {self.path}:
            with contextlib.suppress(OSError):
                parent.rmdir()  # if it is empty now

    def _stale(
        self, kind: ResultKind, subject: str, ledger: dict[str, Written], new: dict[str, str]
    ) -> set[str]:
        """The files that `new` ones replace or outdate. Raises if one of them may not go."""
        found = (path for pattern in kind.patterns for path in self.path.glob(pattern))
        usual = {path.relative_to(self.path).as_posix() for path in found}
        ours = {name for name, old in ledger.items() if old.kind and old.kind in (kind.name, *kind.outdates)}
        current = {name for name in ours if subject and ledger[name].subject == subject}
        stale, faults = set(), []
        for name in sorted((usual - ledger.keys()) | (ours - current) | new.keys()):
            if (path := self.path / name).is_dir():
                raise InputError(f"{path} is a folder, where a file belongs: choose another --out")
            if not path.exists() or (sha256 := _digest(path)) == new.get(name):
                continue
            stale.add(name)
            if self._is_input(name):
                faults.append(f"{path} is an input of this command")
            elif name not in ledger:
                faults.append(f"{path} is not recorded as this program's output")
            elif ledger[name].sha256 != sha256:
                faults.append(f"{path} has been changed since it was written")
        if faults and not self.force:
            more = f" (and {len(faults) - 1:,} more would be lost)" if faults[1:] else ""
            raise InputError(f"{faults[0]}{more}: choose another --out, or pass --force to replace it")
        return stale

    def _is_input(self, name: str) -> bool:
        """An input folder covers its files only if it lies inside ours, where it is itself a result."""
        places = [self.path / part for part in (PurePosixPath(name), *PurePosixPath(name).parents[:-1])]
        read = [Path(source).expanduser() for source in self.inputs if source]
        return any(source.exists() and place.samefile(source) for source in read for place in places)


def write_file(path: Path, text: str, *, force: bool = False, inputs: Sequence[StrPath | None] = ()) -> None:
    """Write one result that stands alone, with the care of a `ResultFolder`."""
    with ResultFolder(path.parent, force, inputs).replacing(ResultKind("")) as staging:
        write_text(staging / path.name, text)


def read_ledger(folder: Path) -> dict[str, Written]:
    """What was written in `folder`, by path inside it. A damaged or newer ledger vouches for nothing."""
    try:
        return parse_ledger((folder / LEDGER).read_bytes())
    except FileNotFoundError:
        return {}


def parse_ledger(content: bytes) -> dict[str, Written]:
    """The entries of a ledger, but for any that point outside its folder."""
    try:
        document = json.loads(content)
        files = document["files"] if document["version"] == FORMAT_VERSION else {}
        inside = (name for name in files if not Path(name).anchor and ".." not in Path(name).parts)
        return {name: Written(**files[name]) for name in inside}
    except (ValueError, KeyError, TypeError):
        return {}


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


@contextlib.contextmanager
def _exclusive(folder: Path) -> Iterator[None]:
    """Keep other processes, and Ctrl-C, waiting until the block ends."""
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(ImportError, OSError):  # Windows and some network disks can't lock a folder
            import fcntl

            stack.callback(os.close, handle := os.open(folder, os.O_RDONLY))
            fcntl.flock(handle, fcntl.LOCK_EX)
        if threading.current_thread() is threading.main_thread():
            later = stack.enter_context(contextlib.ExitStack())
            before = signal.signal(SIGINT, lambda *_: later.callback(signal.raise_signal, SIGINT))
            stack.callback(signal.signal, SIGINT, before)
        yield
