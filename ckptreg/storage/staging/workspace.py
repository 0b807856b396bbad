"""The hidden folder in which a local destination is made.

    .NAME.ckptreg-staging/     beside the destination, or inside it if that is a mount point
        lock                   held by the one run that may write
        record                 JSON lines: a header, then the resume record's entries
        new-TOKEN/             the output

The token is new for each fresh start. So a run that has lost its claim (a stray worker, or a file
system without locks) finds its files gone, and cannot write into those of the next.
"""

import errno
import fcntl
import hashlib
import json
import os
import shutil
import time
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from ckptreg.errors import DestinationError, StorageError
from ckptreg.storage.local import explained
from ckptreg.storage.system import boot_id, if_supported, is_mount_point, sync

_VERSION = 1
_SUFFIX = ".ckptreg-staging"
_LONGEST_NAME = 200
_SYNCED = "synced"  # a line that says that the work of all the lines before it is on the disk
_SYNC_SECONDS = 30.0  # the most work that a loss of power costs


def workspace_path(destination: Path) -> Path:
    inside = destination / _SUFFIX
    if destination.is_dir() and (
        inside.exists() or is_mount_point(destination) or not os.access(destination.parent, os.W_OK)
    ):
        return inside
    name = destination.name
    if len(os.fsencode(name)) > _LONGEST_NAME:
        name = hashlib.sha256(os.fsencode(name)).hexdigest()
    return destination.parent / f".{name}{_SUFFIX}"


class Workspace:
    def __init__(self, path: Path, fsync: bool) -> None:
        self.path, self._fsync = path, fsync
        self.staged = path / "new"
        self.sizes: dict[str, int] = {}
        self._lock: int | None = None
        self._record: int | None = None
        self._made: list[Path] = []
        self._synced_at = time.monotonic()

    @property
    def held(self) -> bool:
        return self._lock is not None

    def acquire(self, shown: str) -> None:
        self._made = [folder for folder in self.path.parents if not folder.exists()]
        if self.path.is_symlink():
            raise DestinationError(f"{self.path} is a link. Remove the link, not its target.")
        while not self.held:  # a run that is ending may remove the folder, or the lock, meanwhile
            self.path.mkdir(parents=True, exist_ok=True)
            with suppress(FileNotFoundError):
                self._try_lock(shown)

    def _try_lock(self, shown: str) -> None:
        descriptor = os.open(self.path / "lock", os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o666)
        try:
            try:
                with if_supported(errno.ENOLCK):
                    fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except (BlockingIOError, PermissionError):
                raise DestinationError(f"Another run is writing to {shown}.") from None
            if os.path.samestat(os.fstat(descriptor), os.stat(self.path / "lock")):
                self._lock = descriptor
        finally:
            if not self.held:
                os.close(descriptor)

    def entries(self, published: bool) -> list[Any]:
        """Return an earlier run's entries, as far as their work is sure to be on the disk."""
        lines = []
        with suppress(FileNotFoundError, ValueError), (self.path / "record").open("rb") as file:
            for line in file:  # a kill may have cut the last one short
                lines.append(json.loads(line))
        if not lines:
            return []
        header, *lines = lines
        if not isinstance(header, dict) or header.get("version") != _VERSION:
            return [header, None]  # no job's first entry, so it is not resumed
        self.staged, self.sizes = self.path / Path(header["staged"]).name, header["sizes"]
        if not published and not self.has_sizes(self.staged.joinpath):
            return []
        if not published and header["boot"] != boot_id():  # what was only cached is gone
            synced = (at for at, line in enumerate(lines) if line == _SYNCED)
            lines = lines[: max(synced, default=0)]
        return [line for line in lines if line != _SYNCED]

    def bytes_staged(self) -> int:
        """Return the room that an earlier run has taken, which this one either uses or frees."""
        return sum(file.stat().st_size for file in self.path.glob("new-*/**/*") if file.is_file())

    def has_sizes(self, path_of: Callable[[str], Path]) -> bool:
        """Whether each file of the record lies at `path_of(name)` with its recorded size."""
        files = ((path_of(name), size) for name, size in self.sizes.items())
        return all(file.is_file() and file.stat().st_size == size for file, size in files)

    def start(self, sizes: dict[str, int]) -> None:
        """Throw away what an earlier run staged."""
        self._clear()
        self.staged, self.sizes = self.path / f"new-{os.urandom(4).hex()}", sizes
        self.staged.mkdir()

    def open_record(self, entries: Iterable[Any]) -> None:
        header = {"version": _VERSION, "staged": self.staged.name, "sizes": self.sizes}
        lines = [{**header, "boot": boot_id()}, *entries]
        if resumed := len(lines) > 1 and self._fsync:
            self.sync_staged(self.sizes)
        text = "".join(map(_line, [*lines, _SYNCED] if resumed else lines))
        write_file(self.path / "record", text, bool(resumed))
        self._record = os.open(self.path / "record", os.O_WRONLY | os.O_APPEND)

    def append(self, entry: Any) -> None:
        with explained("write", self.path / "record"):
            self._append(entry)
            if self._fsync and time.monotonic() - self._synced_at > _SYNC_SECONDS:
                self.sync_staged(self.sizes)
                self._append(_SYNCED)
                sync(self.path / "record")
                self._synced_at = time.monotonic()

    def _append(self, entry: Any) -> None:
        assert self._record is not None
        data = _line(entry).encode()
        while data:
            data = data[os.write(self._record, data) :]

    def sync_staged(self, names: Collection[str]) -> None:
        paths = [*map(Path, names), *folders_of(names)]
        try:
            sync(*(self.staged / path for path in paths), self.path)
        except StorageError:
            # The system reports lost writes only once, so no recorded work can be trusted.
            (self.path / "record").unlink(missing_ok=True)
            raise

    def sync_parents(self) -> None:
        """Sync the entries of the folders that were created to hold the destination."""
        sync(*(folder.parent for folder in self._made))

    def release(self, keep: bool) -> None:
        with suppress(OSError):
            if self._record is not None:
                os.close(self._record)
        try:
            with suppress(OSError):
                if self.held and not keep:
                    self._clear()
                    (self.path / "lock").unlink()
        finally:
            if self._lock is not None:
                os.close(self._lock)  # before the folder goes: NFS keeps a name for an open file
            self._lock = self._record = None
        with suppress(OSError):
            for folder in [self.path, *self._made]:
                folder.rmdir()

    def _clear(self) -> None:
        (self.path / "record").unlink(missing_ok=True)  # first, as it vouches for the rest
        for entry in sorted(self.path.iterdir(), key=Path.is_file):
            if entry.is_dir():
                shutil.rmtree(entry)
            elif entry.name != "lock":
                entry.unlink()


def write_file(path: Path, text: str, durable: bool, via: Path | None = None) -> None:
    """Make a small file appear whole. It is drafted in the folder `via`, by default its own."""
    draft = (via or path.parent) / "draft"
    draft.write_text(text)
    if durable:
        sync(draft)
    os.replace(draft, path)
    if durable:
        sync(path.parent)


def folders_of(names: Iterable[str]) -> set[Path]:
    return {folder for name in names for folder in Path(name).parents}


def _line(entry: Any) -> str:
    return json.dumps(entry, separators=(",", ":")) + "\n"
