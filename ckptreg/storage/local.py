"""The local file system.

Reads are explicit, never through mmap, whose page faults are very slow on network file systems.
A file holds no descriptor, so there may be thousands.
"""

import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal

from attrs import frozen

from ckptreg.errors import DamagedError, NotFoundError, StorageError
from ckptreg.state.source import Source
from ckptreg.storage.descriptors import borrow, give_back
from ckptreg.storage.store import Store


@contextmanager
def explained(action: str, path: object) -> Iterator[None]:
    """Turn the operating system's errors into ours."""
    try:
        yield
    except (StorageError, NotFoundError):
        raise
    except OSError as error:
        raise explain(error, action, path) from error


def explain(error: OSError, action: str, path: object) -> Exception:
    kind = NotFoundError if isinstance(error, FileNotFoundError) else StorageError
    return kind(f"Cannot {action} {path}: {error.strerror or error}.")


@frozen(cache_hash=True)
class LocalFile(Source):
    name: str
    size: int
    modified_ns: int
    absolute_path: str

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
        if buffer or (now.st_size, now.st_mtime_ns) != (self.size, self.modified_ns):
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
        return LocalFile(path, found.st_size, found.st_mtime_ns, os.path.abspath(path))


def entry_path(path: str | os.PathLike[str]) -> str:
    """A name for a folder entry that is the same however it is reached. A last link is kept."""
    folder, name = os.path.split(path)
    return os.path.join(os.path.realpath(folder), name)
