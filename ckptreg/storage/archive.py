"""The members of an archive as a read-only store, so that any reader works inside one."""

from collections.abc import Iterable
from typing import Literal

from ckptreg import limits
from ckptreg.errors import DamagedError, NotFoundError
from ckptreg.storage.store import Store
from ckptreg.tensor import Source


class ArchiveStore(Store):
    """A folder at the archive's own path. Nothing outside that path exists."""

    def __init__(self, root: str, label: str, members: Iterable[tuple[str, Source]]) -> None:
        """`label` names the archive in messages. Of two members with one name, the later counts."""
        self._root, self._label = root, label
        self._files: dict[str, Source] = {}
        self._folders: dict[str, set[str]] = {root: set()}
        for name, source in members:
            path = root
            for segment in segments_of(name, label):
                self._folders.setdefault(path, set()).add(segment)
                path = f"{path}/{segment}"
            self._files[path] = source
        if both := self._files.keys() & self._folders.keys():
            raise DamagedError(f"{self.shown(min(both))!r:.200} is both a file and a folder.")

    def kind(self, path: str) -> Literal["file", "folder"] | None:
        return "file" if path in self._files else "folder" if path in self._folders else None

    def names(self, path: str) -> list[str]:
        return list(self._folders[path])

    def open(self, path: str) -> Source:
        if path not in self._files:
            raise NotFoundError(f"{self.shown(path)} is not a file of the archive.")
        return self._files[path]

    def shown(self, path: str) -> str:
        return self._label + path.removeprefix(self._root)


def segments_of(name: str, archive: str) -> list[str]:
    """The parts of a member's path, which must stay inside the archive."""
    segments = [segment for segment in name.split("/") if segment not in ("", ".")]
    if name.startswith("/") or ".." in segments or "\0" in name:
        raise DamagedError(f"{archive} has a member that leads outside it: {name!r:.200}.")
    if len(segments) > limits.NESTING:
        raise DamagedError(f"{archive} has a member that lies over {limits.NESTING} folders deep.")
    return segments
