"""The destination: checked before the first byte, staged out of sight, and published by rename."""

import os
import re
import shutil
import tempfile
from collections.abc import Collection, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from ckptreg.engine.destination import Destination, Leftover, Order, Rounds
from ckptreg.engine.output import LocalOutput, sync
from ckptreg.engine.schedule import Put, Schedule
from ckptreg.errors import DestinationError, some
from ckptreg.plan import CallbackFile, PlannedFile
from ckptreg.sizes import format_size
from ckptreg.storage.local import explained
from ckptreg.storage.location import Location


class LocalDestination(Destination):
    def __init__(self, order: Order) -> None:
        super().__init__(order)
        path, self._plan, self._settings = order.location.path, order.plan, order.settings
        self._shown = path
        self._path = Path(os.path.realpath(path) if os.path.isdir(path) else os.path.abspath(path))
        self._names = [file.name for file in self._plan.files]
        self._files = [file for file in self._plan.files if isinstance(file, PlannedFile)]
        self._work: Path | None = None

    def claim(self) -> Leftover:
        return Leftover()

    def check(self) -> None:
        with explained("write to", self._shown):
            self._old = self._old_files(self.order.superseded)
            self._check(self.order.sources)

    def _old_files(self, superseded: Collection[str]) -> list[Path]:
        """What publication replaces or removes."""
        if not self._path.is_dir():
            return [self._path] if os.path.lexists(self._path) else []
        old = {self._path / name for name in self._names}
        old |= {self._path / os.path.relpath(path, self._shown) for path in superseded}
        if self._plan.replaces:
            pattern = re.compile(self._plan.replaces, re.I)
            inside = (path for path in self._path.rglob("*") if not path.is_dir())
            old |= {p for p in inside if pattern.fullmatch(p.relative_to(self._path).as_posix())}
        return sorted(filter(os.path.lexists, old))

    def _check(self, sources: Collection[str]) -> None:
        if self._path.is_dir() == self._plan.single_file and os.path.lexists(self._path):
            is_, wanted = ("folder", "file") if self._plan.single_file else ("file", "folder")
            raise DestinationError(f"{self._shown} is a {is_}, and the output is a {wanted}.")
        if folders := [path for path in self._old if path.is_dir()]:
            raise DestinationError(f"{folders[0]} is a folder, where the output has a file.")
        protected = {_identity(path, follow) for path in sources for follow in (True, False)}
        if clashes := [path for path in self._old if _identity(path, False) in protected]:
            raise DestinationError(
                f"Writing to {self._shown} would replace the source's own {some(clashes, 3)}."
            )
        occupied = (
            self._path.is_dir() and not self._plan.shares_folder and any(self._path.iterdir())
        )
        if (self._old or occupied) and not self._settings.overwrite:
            raise DestinationError(f"{self._shown} already exists. Pass --overwrite to replace it.")

        home = next(path for path in [self._home, *self._home.parents] if os.path.lexists(path))
        if not home.is_dir() or not os.access(home, os.W_OK | os.X_OK):
            raise DestinationError(f"Cannot write {self._shown}: {home} is not a writable folder.")
        needed, free = sum(file.size for file in self._plan.files), shutil.disk_usage(home).free
        if needed > free:
            raise DestinationError(
                f"{self._shown} needs {format_size(needed)}, and only {format_size(free)} is free."
            )

    @property
    def _home(self) -> Path:
        """Where to stage, so as to be on the destination's file system."""
        return self._path if self._path.is_dir() else self._path.parent

    def stage(self, resume: bool) -> LocalOutput:
        with explained("write to", self._home):
            self._home.mkdir(parents=True, exist_ok=True)
            self._work = Path(tempfile.mkdtemp(".ckptreg-staging", ".", self._home))
            self._staged = self._work / "new"
            self._staged.mkdir()
        output = LocalOutput(self._staged, flush_early=self._settings.fsync)
        for file in self._files:
            output.create(file.name, file.size)
        return output

    def rounds(self, staging: LocalOutput, block_bytes: int) -> Rounds:
        schedule = Schedule(self._files, staging, block_bytes)
        checksums = yield schedule.copies
        yield [Put(*header, staging) for header in schedule.headers(checksums)]

    def record(self, entry: Any) -> None:
        pass

    def write_callbacks(self) -> None:
        for callback in self._plan.files:
            if isinstance(callback, CallbackFile):
                path = self._staged / callback.name
                with explained("write", path):
                    path.parent.mkdir(parents=True, exist_ok=True)
                    callback.write(path)

    def preview(self) -> Location:
        staged = self._staged
        return Location.of(staged / self._names[0] if self._plan.single_file else staged)

    def publish(self) -> None:
        staged = self._staged
        self._sync(staged / name for name in self._names)
        self._sync({staged, *((staged / name).parent for name in self._names)})
        with explained("publish", self._shown):
            self._publish(staged)

    def release(self, keep: bool) -> None:
        if self._work:
            shutil.rmtree(self._work, ignore_errors=True)

    def _publish(self, staged: Path) -> None:
        if not self._path.is_dir():
            (staged / self._names[0] if self._plan.single_file else staged).replace(self._path)
            self._sync([self._path.parent])
            return
        # The file that makes the old checkpoint valid goes first, and the new one's comes last.
        for path in sorted(self._old, key=lambda path: path != self._path / self._names[-1]):
            path.unlink()
            if path.parent != self._path:
                with suppress(OSError):
                    path.parent.rmdir()
        for name in self._names:
            (self._path / name).parent.mkdir(parents=True, exist_ok=True)
            (staged / name).replace(self._path / name)
        self._sync({(self._path / name).parent for name in self._names})

    def _sync(self, paths: Collection[Path] | Iterator[Path]) -> None:
        for path in paths if self._settings.fsync else ():
            sync(path)


def _identity(path: str | Path, follow: bool) -> str:
    """A name for a folder entry that is the same however it is reached."""
    folder, name = os.path.split(path)
    return os.path.realpath(path) if follow else os.path.join(os.path.realpath(folder), name)
