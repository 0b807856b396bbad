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
    """A sentence that offers the choice that `word` is a slip for, or else lists the choices."""
    choices = sorted(choices)
    if close := close_matches(word, choices):
        return f"Did you mean {close[0]!r}?"
    limit = 32 if sum(map(len, choices)) < 400 else 12
    return f"Choose from: {some(choices, limit)}." if choices else "There are none."


def close_matches(word: str, choices: Iterable[str]) -> list[str]:
    """The choices that `word` misspells, or else the one that it abbreviates. The best is first."""
    word, spellings = folded(word), {folded(each): each for each in sorted(choices, reverse=True)}
    close = [k for k in difflib.get_close_matches(word, spellings, n=5) if _is_slip(word, k)]
    longer = sorted(key for key in spellings if key.startswith(word))
    if not close and len(word) > 3 and longer and longer[-1].startswith(longer[0]):
        close = longer[:1] if 2 * len(word) >= len(longer[0]) else []
    return [spellings[key] for key in close]


def _is_slip(word: str, choice: str) -> bool:
    # Another number names another thing: int4 is no slip for int64, nor layer 40 for layer 4.
    if re.findall("[0-9]+", word) != re.findall("[0-9]+", choice):
        return False
    matcher = difflib.SequenceMatcher(None, word, choice)
    longest = max(len(word), len(choice))
    wrong = longest - sum(block.size for block in matcher.get_matching_blocks())
    if longest < 5:  # with one other letter, a short word is another word: gpt and opt
        return wrong <= 1 and (set(word) == set(choice) or len(word) + len(choice) == 7)
    return wrong <= (1 if longest < 8 else 2) or matcher.ratio() > 0.93


def folded(name: str) -> str:
    """`name` without what people vary: its letter case, and the marks between its words."""
    return re.sub(r"[-_. ]", "", str(name).lower())


def some(items: Iterable[object], limit: int = 5) -> str:
    """List the first few items and count the rest, for use in a message."""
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
