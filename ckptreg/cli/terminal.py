"""The commands' output. Results go to stdout; progress, notes and errors go to stderr."""

import errno
import json
import math
import os
import shutil
import sys
import textwrap
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import groupby, zip_longest
from typing import TYPE_CHECKING, Any, TextIO

from ckptreg.errors import StorageError
from ckptreg.wording import printable as printable

if TYPE_CHECKING:
    from ckptreg.notes import Note

_NARROWEST_COLUMN = 11


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"


def ranges(numbers: Iterable[int]) -> str:
    """Numbers as `0-3,8`. A long list loses its middle."""
    ordered = enumerate(sorted(set(numbers)))
    runs = [[n for _, n in run] for _, run in groupby(ordered, lambda pair: pair[1] - pair[0])]
    texts = [f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs]
    return ",".join(texts if len(texts) <= 6 else [*texts[:3], "...", texts[-1]])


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
        # An unbuffered stream passes over a short write. `print` ends with a second, which fails.
        print(text.encode(encoding, "backslashreplace").decode(encoding), file=stream)


def flush() -> None:
    with _writing("stdout") as stream:
        stream.flush()


def say(text: object = "") -> None:
    _print(printable(text))


def say_verbatim(text: str) -> None:
    """Print lines of our own, which hold nothing from a checkpoint."""
    _print(text.rstrip("\n"))


def say_stderr(kind: str, text: object) -> None:
    _print(f"{kind}: {printable(text)}", "stderr")


def say_notes(notes: Iterable["Note"], quiet: bool = False) -> None:
    """Print the notes. Warnings are printed even if `quiet`, so that no loss is silent."""
    for note in notes:
        if note.kind != "info" or not quiet:
            say_stderr("note" if note.kind == "info" else "warning", note.message)


def width(in_a_pipe: int = 80) -> int:
    return shutil.get_terminal_size((in_a_pipe, 0)).columns


def say_wrapped(text: object) -> None:
    say_verbatim(textwrap.fill(printable(text), width(), break_on_hyphens=False))


def say_table(rows: Iterable[Sequence[object]], indent: int = 0, fit: int | None = None) -> None:
    """Print aligned columns. To `fit` a width, the widest after the first are wrapped."""
    cells = [[printable(cell) for cell in row] for row in rows]
    sizes = [max(map(len, column)) for column in zip(*cells, strict=True)]
    if fit:
        sizes[1:] = (min(size, fit) for size in sizes[1:])
        for _ in range(indent + sum(sizes) + 2 * len(sizes[1:]) - fit):
            if (widest := max(sizes[1:], default=0)) > _NARROWEST_COLUMN:
                sizes[sizes.index(widest, 1)] -= 1
    for row in cells:
        for line in zip_longest(*map(_wrapped, row, sizes), fillvalue=""):
            _print(" " * indent + "  ".join(map(str.ljust, line, sizes)).rstrip())


def _wrapped(text: str, size: int) -> list[str]:
    return [text] if len(text) <= size else textwrap.wrap(text, size, break_on_hyphens=False)


def say_json(result: Any) -> None:
    _print(json.dumps(_strict_json(result), indent=2, default=str))


def _strict_json(value: Any) -> Any:
    """JSON has no NaN or infinity, so they become text."""
    if isinstance(value, dict):
        return {str(key): _strict_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_strict_json(item) for item in value]
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value
