"""The local file system.

Reads are explicit, never through mmap, whose page faults are very slow on network file systems.
A file holds no descriptor, so there may be thousands.
"""

import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Literal

from attrs import field, frozen

from ckptreg.errors import CkptregError, DamagedError, NotFoundError, StorageError, UnsupportedError
from ckptreg.storage.descriptors import borrow, give_back
from ckptreg.storage.store import Store, StoredFile
from ckptreg.tensor import Source

# Every command and every function of the library imports this module before it needs the system.
if not hasattr(os, "preadv"):
    raise UnsupportedError("ckptreg runs only on Linux and macOS 11 or later: on Windows, use WSL.")


@contextmanager
def explained(action: str, path: object) -> Iterator[None]:
    """Turn the operating system's errors into ours."""
    try:
        yield
    except CkptregError:
        raise
    except OSError as error:
        raise explain(error, action, path) from error


def explain(error: OSError, action: str, path: object) -> Exception:
    kind = NotFoundError if isinstance(error, FileNotFoundError) else StorageError
    return kind(f"Cannot {action} {path}: {error.strerror or error}.")


@frozen(cache_hash=True)
class LocalFile(StoredFile):
    name: str
    size: int
    modified_ns: int
    absolute_path: str
    inode: int = field(default=0, eq=False)
    changed_ns: int = field(default=0, eq=False)
    """The inode's time of change, which no program can set. Both are 0 in another process."""

    def __reduce__(self) -> tuple[Any, ...]:
        """Leave the inode out, because another machine may have its own copy at this path."""
        return LocalFile, (self.name, self.size, self.modified_ns, self.absolute_path)

    def stamp(self) -> tuple[str, int, int]:
        # Mounts of object stores number their files anew each time, and keep only one time.
        inode = 0 if self.changed_ns == self.modified_ns else self.inode
        return os.path.realpath(self.absolute_path), self.changed_ns, inode

    def read_into(self, offset: int, buffer: memoryview) -> None:
        try:
            descriptor = borrow(self.absolute_path, os.O_RDONLY)
            try:
                while buffer and (count := os.preadv(descriptor, [buffer], offset)):
                    buffer, offset = buffer[count:], offset + count
                now = os.fstat(descriptor)
            finally:
                give_back(self.absolute_path, os.O_RDONLY, descriptor)
        except OSError as error:
            raise explain(error, "read", self.name) from error
        # One sign is not enough: a new link changes the time, and FUSE may renumber a file.
        swapped = self.inode and now.st_ino != self.inode and now.st_ctime_ns != self.changed_ns
        if buffer or swapped or (now.st_size, now.st_mtime_ns) != (self.size, self.modified_ns):
            raise DamagedError(f"{self.name} has changed since it was opened.")


@frozen
class LocalStore(Store):
    def kind(self, path: str) -> Literal["file", "folder"] | None:
        return "folder" if os.path.isdir(path) else "file" if os.path.lexists(path) else None

    def names(self, path: str) -> list[str]:
        with explained("list", path):
            return os.listdir(path)

    def spelled(self, path: str) -> str:
        folder, wanted = os.path.split(path)
        if os.path.lexists(path) or not os.access(f"{folder}/", os.R_OK):
            return path
        alike = [os.path.join(folder, n) for n in self.names(folder) if n.lower() == wanted.lower()]
        return alike[0] if len(alike) == 1 and not os.path.isdir(alike[0]) else path

    def open(self, path: str) -> Source:
        if os.path.islink(path) and not os.path.exists(path):
            raise NotFoundError(f"{path} is a link to {os.readlink(path)}, which does not exist.")
        with explained("read", path):
            found = os.stat(path)
        if not stat.S_ISREG(found.st_mode):
            raise DamagedError(f"{path} is not a regular file.")
        identity = os.path.abspath(path), found.st_ino, found.st_ctime_ns
        return LocalFile(path, found.st_size, found.st_mtime_ns, *identity)


def entry_path(path: str | os.PathLike[str]) -> str:
    """Resolve all links in `path` but the last, to name its entry however it is reached."""
    folder, name = os.path.split(path)
    return os.path.join(os.path.realpath(folder), name)
