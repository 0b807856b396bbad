"""The commands' output. Results go to stdout; progress, notes and errors go to stderr."""

import errno
import json
import math
import os
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, TextIO

from ckptreg.errors import StorageError
from ckptreg.wording import printable as printable

if TYPE_CHECKING:
    from ckptreg.engine.settings import Progress
    from ckptreg.notes import Note


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"


@contextmanager
def _writing(name: str) -> Iterator[TextIO]:
    """Yield `sys.stdout` or `sys.stderr`. A failed write is a `StorageError`, or a broken pipe."""
    if (stream := getattr(sys, name)) is None:
        raise StorageError(f"Cannot write to {name}: {os.strerror(errno.EBADF)}.")
    try:
        yield stream
    except OSError as error:
        # Python would try the buffered text again on exit, and complain again.
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
        if isinstance(error, BrokenPipeError):
            raise
        raise StorageError(f"Cannot write to {name}: {error.strerror}.") from error


def _print(text: str, name: str = "stdout") -> None:
    with _writing(name) as stream:
        encoding = stream.encoding or "utf-8"
        print(text.encode(encoding, "backslashreplace").decode(encoding), file=stream)


def flush() -> None:
    with _writing("stdout") as stream:
        stream.flush()


def say(text: object = "") -> None:
    _print(printable(text))


def say_stderr(kind: str, text: object) -> None:
    _print(f"{kind}: {printable(text)}", "stderr")


def say_notes(notes: Iterable["Note"]) -> None:
    for note in notes:
        say_stderr("note" if note.kind == "info" else "warning", note.message)


def say_table(rows: Iterable[Sequence[object]], indent: int = 0) -> None:
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        _print(" " * indent + "  ".join(map(str.ljust, row, widths)).rstrip())


def say_json(result: Any) -> None:
    _print(json.dumps(_strict_json(result), indent=2, default=str))


def _strict_json(value: Any) -> Any:
    """JSON has no NaN or infinity, so they become text."""
    if isinstance(value, dict):
        return {str(key): _strict_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_strict_json(item) for item in value]
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value


@contextmanager
def progress_bar() -> Iterator["Progress | None"]:
    """Yield a callback that draws a bar with rate and time left, if stderr is a terminal."""
    if not (sys.stderr and sys.stderr.isatty()):
        yield None
        return
    from rich import console, progress

    columns = (
        progress.BarColumn(),
        progress.DownloadColumn(),
        progress.TransferSpeedColumn(),
        progress.TimeRemainingColumn(),
    )
    with progress.Progress(*columns, console=console.Console(stderr=True), transient=True) as bar:
        task = bar.add_task("", total=None)
        yield lambda done, total: bar.update(task, completed=done, total=total)
