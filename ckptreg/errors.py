"""Everything that ckptreg raises on purpose."""

import difflib
import re
from collections import Counter
from collections.abc import Iterable, Sequence

from ckptreg import wording


class CkptregError(Exception):
    """The base of every refusal. Its message is written for the user, and says what to try."""

    others: Sequence["CkptregError"] = ()
    """What was wrong with further files that were tried along with this one."""
    _function: str | None = None

    def __init__(self, *args: object) -> None:
        super().__init__(*args)
        self._function = wording.called_function()

    def __str__(self) -> str:
        return wording.for_caller(super().__str__(), self._function)


class NotFoundError(CkptregError, FileNotFoundError):
    """A path, or a file that a checkpoint needs, is absent."""


class DamagedError(CkptregError, ValueError):
    """A checkpoint's files are cut short, corrupt or inconsistent with each other."""


class UnsupportedError(CkptregError, NotImplementedError):
    """The input is sound, but ckptreg or the target format cannot represent it."""


class OptionError(CkptregError, ValueError):
    """An argument is wrong, or one is needed because the files cannot tell."""


class DestinationError(CkptregError, OSError):
    """The output cannot be written where it was asked for."""


class StorageError(CkptregError, OSError):
    """The file system or object store failed."""


class PluginError(CkptregError):
    """A plugin is broken or breaks its contract."""


def kind_of(error: CkptregError) -> str:
    """Name the error's class in this module. Other subclasses are details that may change."""
    return next(kind.__name__ for kind in type(error).__mro__ if kind.__module__ == __name__)


def nearest(word: str, choices: Iterable[str]) -> str:
    """A sentence that offers the choice closest to a mistyped `word`, or else lists them all."""
    choices = sorted(choices)
    if close := difflib.get_close_matches(word.lower(), choices, n=1, cutoff=0.5):
        return f"Did you mean {close[0]!r}?"
    return f"Choose from: {some(choices, 12)}." if choices else "There are none."


def some(items: Iterable[object], limit: int = 5) -> str:
    """The first few items, and a count of the rest."""
    texts = [str(item) for item in items]
    rest = f" and {len(texts) - limit} more" if len(texts) > limit else ""
    return ", ".join(map(wording.as_name, texts[:limit])) + rest


def every(items: Iterable[object]) -> str:
    """All the items. In a long list, those that differ only in their numbers become one glob."""
    texts = [str(item) for item in items]
    if len(texts) <= 64:
        return some(texts, 64)
    counts, last = Counter(map(outline, texts)), {outline(text): text for text in texts}
    return some((f"{k} ({n} of them)" if n > 1 else last[k] for k, n in counts.items()), 256)


def outline(name: str) -> str:
    """`name` with a `*` for each number."""
    return re.sub("[0-9]+", "*", name)
