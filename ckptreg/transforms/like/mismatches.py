"""Collecting the differences between a source and a template, to report each kind once."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Literal

from ckptreg.errors import OptionError, every, some
from ckptreg.notes import Note, Part

_SHOWN = 8
_NoteKind = Literal["info", "warning", "dropped"]


class Mismatches:
    """Sentences, and the items that each applies to. The items replace the sentence's `{}`."""

    def __init__(self) -> None:
        self._items: dict[tuple[str, str], dict[str, None]] = defaultdict(dict)
        self._limits: dict[str, int] = {}
        self.made_up: dict[Part, dict[str, None]] = defaultdict(dict)
        """For each part, the entries of the output whose values are not the source's."""

    def add(self, kind: _NoteKind | Literal["mismatch"], sentence: str, item: object) -> None:
        self._items[kind, sentence][str(item)] = None

    def add_cast(self, kind: _NoteKind, sentence: str, item: object) -> None:
        """Like `add`, for a change of precision. It befalls whole models, so few are named."""
        self._limits[sentence] = 3
        self.add(kind, sentence, item)

    def make_up(self, part: Part, kind: _NoteKind, sentence: str, item: object) -> None:
        """Like `add`, for an entry of the output whose value is not the source's."""
        self.made_up[part][str(item)] = None
        self.add(kind, sentence, item)

    def refuse_mismatches(self) -> None:
        if mismatches := list(self._messages("mismatch")):
            raise OptionError(f"The source does not fit the template. {' '.join(mismatches)}")

    @property
    def notes(self) -> list[Note]:
        kinds: tuple[_NoteKind, ...] = ("info", "warning", "dropped")
        return [Note(kind, message) for kind in kinds for message in self._messages(kind)]

    def _messages(self, wanted: str) -> Iterator[str]:
        for (kind, sentence), items in self._items.items():
            if kind == wanted:
                limit = _SHOWN if kind == "mismatch" else self._limits.get(sentence)
                listed = some(items, limit) if limit else every(items)
                yield sentence.format(listed)
