"""Files behind a network, where a request costs as much as a megabyte does.

So each folder is listed once, and small reads are served from pages. Both are remembered only for
as long as the checkpoint that was opened: opening it again sees the store as it is then.
"""

import os
import posixpath
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache, partial
from itertools import chain
from typing import Any, Literal

from attrs import field, frozen

from ckptreg.errors import DamagedError, NotFoundError, StorageError
from ckptreg.extras import needs_extra
from ckptreg.storage.cache import Cache
from ckptreg.storage.client import FOLDER, WEAK, Client, DeniedError, Entry
from ckptreg.storage.store import Store, StoredFile, split_parent
from ckptreg.storage.urls import S3_SCHEMES, Url
from ckptreg.tensor import Source

UNFINISHED = ".ckptreg-unfinished"
"""The suffix of a mark: a file that lists, joined by slashes, the files beside it that must not be
read yet."""

_IN_FLIGHT = 32
_PAGE = 64 << 10  # takes about as long to fetch as one byte does
_PAGES_KEPT = 4 * _IN_FLIGHT
_LONGEST_MERGE = 256 << 10


@frozen
class RemoteStore(Store):
    client: Client
    # Failures are remembered too, or every reader would wait out the same retries in detection.
    _entries: Cache[Entry | None] = field(factory=Cache, init=False, eq=False, repr=False)
    _folders: Cache[dict[str, Entry]] = field(factory=Cache, init=False, eq=False, repr=False)
    _unfinished: Cache[set[str]] = field(factory=Cache, init=False, eq=False, repr=False)
    pages: Cache[bytearray] = field(
        factory=lambda: Cache(_PAGES_KEPT), init=False, eq=False, repr=False
    )

    concurrency = _IN_FLIGHT

    @staticmethod
    def of(url: Url) -> "RemoteStore":
        url.remember()
        # These imports put off botocore, huggingface_hub and fsspec.
        if len(url.links) == 1 and url.main.scheme in S3_SCHEMES:
            with needs_extra(url.main.public, "s3"):
                from ckptreg.storage.s3 import S3Client
            return RemoteStore(S3Client(url))
        if url.main.scheme == "hf":
            with needs_extra(url.main.public, "huggingface_hub"):
                from ckptreg.storage.hub import HubClient
            return RemoteStore(HubClient(url))
        from ckptreg.storage.filesystems import FsspecClient, WebClient

        web = url.main.scheme in ("http", "https")
        return RemoteStore(WebClient(url) if web else FsspecClient(url))

    def __reduce__(self) -> tuple[Any, ...]:
        return RemoteStore, (self.client,)

    def shown(self, path: str) -> str:
        return self.client.url.shown(path)

    def kind(self, path: str) -> Literal["file", "folder"] | None:
        entry = self._entry(path)
        return entry.kind if entry else None

    def names(self, path: str) -> list[str]:
        return list(self._folder(path))

    def open(self, path: str) -> Source:
        self._entry(path)  # first, as its errors are the clearest
        self.refuse_unfinished(*split_parent(path))
        return self.open_unfinished(path)

    def open_unfinished(self, path: str) -> Source:
        entry = self._entry(path)
        if entry and entry.kind == "file" and entry.size is None:
            entry = self._entries.get((path, "in full"), lambda: self.client.stat(path))
        if entry is None:
            raise NotFoundError(f"{self.shown(path)} does not exist.")
        if entry.kind != "file":
            raise DamagedError(f"{self.shown(path)} is not a regular file.")
        if entry.size is None:
            raise StorageError(f"The server does not tell the size of {self.shown(path)}.")
        return RemoteFile(self.shown(path), entry.size, entry.version, path, self)

    def refuse_unfinished(self, folder: str, name: str | None = None) -> None:
        """Raise if a conversion has begun to show its files in `folder`: any, or the one named."""
        covered = self._unfinished.get(folder, lambda: self._marked(folder))
        if name in covered if name else covered:
            raise DamagedError(
                f"{self.shown(folder)} is unfinished: a conversion is writing it, or was stopped. "
                "Run that command again, with --resume."
            )

    def _marked(self, folder: str) -> set[str]:
        try:
            names = self.names(folder) if self.client.lists_everything else []
        except DeniedError:  # one may be allowed to read a file, and not to list its folder
            return set()
        marks = [posixpath.join(folder, name) for name in names if name.endswith(UNFINISHED)]
        texts = [(self.client.get(mark) or b"").decode(errors="replace") for mark in marks]
        return {name for text in texts for name in text.split("/")}

    def _folder(self, path: str) -> dict[str, Entry]:
        return self._folders.get(path, lambda: self.client.entries(path))

    def _entry(self, path: str) -> Entry | None:
        return self._entries.get(path, lambda: self._look_up(path))

    def _look_up(self, path: str) -> Entry | None:
        parent, name = split_parent(path)
        top = split_parent(parent)[0]
        if name and (parent in self._entries or top in self._entries or top in self._folders):
            with suppress(DeniedError):  # the file may be open to one to whom its folder is not
                above = self._entry(parent)
                if above == FOLDER and self.client.lists_everything:
                    return self._folder(parent).get(name)
                if above is None and self.client.lists_everything and not parent.endswith("://"):
                    return None
                if above and above.kind == "file":
                    return None
        try:
            entry = self.client.stat(path)
        except DeniedError:
            # Rights are often given under a prefix, of which the folder's own name falls short.
            if self._folder(path):
                return FOLDER
            raise
        return entry or (FOLDER if self._folder(path) else None)


@frozen(cache_hash=True)
class RemoteFile(StoredFile):
    name: str
    size: int
    version: str
    path: str
    store: RemoteStore = field(repr=False)

    cheap_gap = 1 << 20  # at 50 MB/s a connection and 20 ms a request

    def stamp(self) -> str | None:
        return self.version if self.version and not self.version.startswith(WEAK) else None

    def read_into(self, offset: int, buffer: memoryview) -> None:
        self.require(offset, len(buffer))
        if len(buffer) > _PAGE:
            self._fetch_into(offset, buffer)
            return
        while buffer:
            start = offset - offset % _PAGE
            fetch = partial(self._fetch, start, min(_PAGE, self.size - start))
            page = memoryview(self.store.pages.get((self, start), fetch))
            part = page[offset - start :][: len(buffer)]
            buffer[: len(part)] = part
            buffer, offset = buffer[len(part) :], offset + len(part)

    def read_each(self, offsets: Sequence[int], size: int) -> list[bytes]:
        groups: list[list[int]] = []
        for offset in sorted(set(offsets)):
            self.require(offset, size)
            if not groups or offset > min(groups[-1][-1] + _PAGE, groups[-1][0] + _LONGEST_MERGE):
                groups.append([])
            groups[-1].append(offset)

        def fetch(group: list[int]) -> list[tuple[int, bytes]]:
            start, span = group[0], group[-1] + size - group[0]
            data = self.read(start, span) if self.size <= _PAGE else self._fetch(start, span)
            return [(offset, bytes(data[offset - start :][:size])) for offset in group]

        found = dict(chain.from_iterable(_header_pool(os.getpid()).map(fetch, groups)))
        return [found[offset] for offset in offsets]

    def _fetch(self, offset: int, size: int) -> bytearray:
        data = bytearray(size)
        self._fetch_into(offset, memoryview(data))
        return data

    def _fetch_into(self, offset: int, buffer: memoryview) -> None:
        entry = Entry("file", self.size, self.version)
        self.store.client.read_into(self.path, entry, offset, buffer)


@cache
def _header_pool(process: int) -> ThreadPoolExecutor:
    """Return one pool for all files. Each process has its own, as threads do not survive a fork."""
    return ThreadPoolExecutor(_IN_FLIGHT, "ckptreg-headers")
