"""Locations: the paths that readers are given."""

import json
import os
import posixpath
import re
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from itertools import count
from typing import Any, TypeVar

from attrs import evolve, field, frozen

from ckptreg import limits
from ckptreg.errors import CkptregError, DamagedError, NotFoundError, OptionError
from ckptreg.storage.descriptors import kept_open
from ckptreg.storage.local import LocalStore
from ckptreg.storage.placeholders import refuse_placeholder
from ckptreg.storage.remote import RemoteStore
from ckptreg.storage.store import Store, split_parent
from ckptreg.storage.urls import Url, is_url, redacted
from ckptreg.tensor import Source

T = TypeVar("T")
R = TypeVar("R")
PathLike = str | os.PathLike[str]

_MOST_ERRORS = 100
_LITTER = re.compile(
    r"\._.*|\.DS_Store|Thumbs\.db|desktop\.ini|.*:Zone\.Identifier|.*\.(tmp|ckptreg-\w+)",
    re.I | re.S,
)


@frozen(repr=False)
class Location:
    """A file or folder, which need not exist. Much like a read-only `pathlib.Path`."""

    path: str
    """A local path, or a URL without its credentials."""
    store: Store
    opened: dict[str, Source] = field(factory=dict, eq=False)
    """Every file opened through this location or one derived from it."""
    claimed: dict[str, set[str]] = field(factory=dict, eq=False)
    """The folders whose side files a reader took, each with the entries that are its own."""

    @staticmethod
    def of(path: "PathLike | Location") -> "Location":
        """Make the location of a path or a URL."""
        if isinstance(path, Location):
            return path
        text = os.fspath(path)
        if not text or "\0" in text:
            raise OptionError(f"{redacted(text)!r} is not a path.")
        text = re.sub(r"^(file|local)://", "", text, flags=re.I)
        if is_url(text):
            url = Url.parse(text)
            scheme, _, rest = url.main.public.partition("://")
            return Location(f"{scheme}://{rest.rstrip('/')}", RemoteStore.of(url))
        return Location(os.path.expanduser(text).rstrip("/") or "/", LocalStore())

    @property
    def name(self) -> str:
        return posixpath.basename(self.path)

    @property
    def parent(self) -> "Location":
        if self.name in (".", ".."):
            return evolve(self, path=posixpath.join(self.path, ".."))
        return evolve(self, path=split_parent(self.path)[0])

    def __truediv__(self, relative: str) -> "Location":
        """Join a relative path. It may come from metadata, so it must stay inside the folder."""
        if not stays_inside(relative):
            raise DamagedError(f"{self} names a file outside itself: {relative!r:.200}.")
        return evolve(self, path=self.store.spelled(posixpath.join(self.path, relative)))

    def exists(self) -> bool:
        """Whether there is a file or a folder here."""
        return self.store.kind(self.path) is not None

    def is_dir(self) -> bool:
        """Whether there is a folder here."""
        return self.store.kind(self.path) == "folder"

    def is_file(self) -> bool:
        """Whether there is a file here."""
        return self.store.kind(self.path) == "file"

    def children(self, pattern: str = ".*") -> list["Location"]:
        """List a folder's entries whose names match a regular expression, in any letter case.

        They are sorted with numbers by value, and litter such as `.DS_Store` is left out.
        Anything but a folder has none.
        """
        names = self.store.names(self.path) if self.is_dir() else []
        wanted = re.compile(pattern, re.I | re.S)
        kept = [name for name in names if wanted.fullmatch(name) and not _LITTER.fullmatch(name)]
        return [self / name for name in sorted(kept, key=natural_order)]

    def open(self) -> Source:
        """Open the file, and record it as a part of the source."""
        if self.path not in self.opened:
            self.opened[self.path] = self.store.open(self.path)
        return self.opened[self.path]

    def read_text(self) -> str:
        """Read text in any encoding that `json.loads` takes, and without a byte order mark."""
        source = self.open()
        if source.size > limits.TEXT_BYTES:
            raise DamagedError(f"{self} is too large for a text file: {source.size} bytes.")
        data = source.read()
        try:
            return data.decode(json.detect_encoding(data))
        except UnicodeDecodeError as error:
            raise DamagedError(f"{self} is not text: {error}.") from error

    def read_json(self) -> Any:
        """Parse the file as JSON."""
        text = self.read_text()
        try:
            return json.loads(text)
        except (ValueError, RecursionError) as error:
            refuse_placeholder(self.open())
            raise DamagedError(f"{self} is not valid JSON, or is cut short: {error}.") from error

    def unrecorded(self) -> "Location":
        """Return a copy whose opened files do not count as part of the checkpoint."""
        return Location(self.path, self.store)

    def map(self, function: Callable[[T], R], items: Iterable[T]) -> list[R]:
        """Call `function` on each item, in parallel where the store's latency makes that faster.

        A damaged file does not stop the rest from being tried, so that `check` can name them all.
        """
        errors: dict[int, CkptregError] = {}

        def attempt(index: int, item: T) -> Any:
            try:
                with kept_open():
                    return function(item) if len(errors) < _MOST_ERRORS else None
            except (DamagedError, NotFoundError) as error:
                errors[index] = error

        if self.store.concurrency == 1:
            results = list(map(attempt, count(), items))
        else:
            with ThreadPoolExecutor(self.store.concurrency) as pool:
                context = copy_context()  # it says whether reads are checked
                results = list(pool.map(lambda *a: context.copy().run(attempt, *a), count(), items))
        if errors:
            first, *others = (errors[index] for index in sorted(errors))
            first.others = (*first.others, *others)
            raise first
        return results

    def __repr__(self) -> str:
        return self.store.shown(self.path)


def stays_inside(relative: object) -> bool:
    return (
        isinstance(relative, str)
        and "\0" not in relative
        and not {"", ".."} & set(relative.split("/"))
    )


def is_litter(relative: str) -> bool:
    return any(map(_LITTER.fullmatch, relative.split("/")))


def natural_order(name: str) -> list[int | str]:
    """A sort key by which `shard2` comes before `shard10`."""
    parts = re.split(r"([0-9]+)", name)
    return [*(int(part) if index % 2 else part for index, part in enumerate(parts)), -1, name]
