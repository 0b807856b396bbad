"""Reading the long runs of records in a `.metadata` without running their opcodes one by one.

Nearly all of that pickle is two kinds of record: the chunks of each tensor, and the entries of
`storage_data`. Once the unpickler has read two of a kind, it is known how this file spells their
classes and fields, and one regular expression matches the rest. A record that does not match, as
where a frame begins inside it, is left to the unpickler.
"""

import re
from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cache
from itertools import chain, repeat
from typing import Any, Literal, Self

from attrs import frozen

from ckptreg import limits
from ckptreg.checkpoint import Global, Size
from ckptreg.containers.dcp_repeats import UNMADE, RepeatedEntries
from ckptreg.containers.pickler import fetching
from ckptreg.containers.unpickler import loads
from ckptreg.tensor import Box

METADATA = "torch.distributed.checkpoint.metadata"
CHUNK, INDEX = Global(METADATA, "ChunkStorageMetadata"), Global(METADATA, "MetadataIndex")
STORAGE_INFO = Global("torch.distributed.checkpoint.filesystem", "_StorageInfo")

_CLASSES = {"Chunk": CHUNK, "Index": INDEX, "Info": STORAGE_INFO, "Size": Global("torch", "Size")}
_WINDOW = 256 << 10  # bounds the matches that are held at once

# In these patterns <NAME> is a part below, or else the opcode that fetches that class or field.
_PREFIX = r"(?:[KMJ]|\x8a[\x05\x06])"
_DIGITS = r"(?<=K).|(?<=M)..|(?<=J)...[\0-\x7f]|(?<=\x05)....[\0-\x7f]|(?<=\x06).....[\0-\x7f]"
_PARTS = {
    "new": r"\)\x81<put>\}<put>\(",
    "size": r"<Size>(?:<tuple><put>|\))\x85<put>R<put>|<get>",
    "tuple": rf"(?:<int>(?:\x85|<int>(?:\x86|<int>\x87))|\(<int>{{4,{limits.DIMS}}}t)",
    "text": r"\x8c.[ -~]*+\x94|<get>",
    "int": r"(?:K.|M..|J...[\0-\x7f]|\x8a\x05....[\0-\x7f]|\x8a\x06.....[\0-\x7f])",
    "number": f"{_PREFIX}({_DIGITS})",
    "get": r"(?:h.|j....)",
}
_CHUNK_FIELDS = r"<Chunk><new><offsets>(<size>)<sizes>(<size>)ub"
_CHUNK = _CHUNK_FIELDS.replace("(", "(?:")  # most chunks repeat, so their fields are rarely wanted
_PLACE = (
    r"<Index><new><fqn>(<text>)<index>(?:<int>|N)(?:<offset>(<size>)|)ub"
    r"<Info><new><relative_path>(<text>)<offset><number><length><number>ub"
)
_NUMBER = re.compile(_PARTS["number"].encode(), re.S)
_FETCH = re.compile(_PARTS["get"].encode(), re.S)
_SLOT = re.compile(r"<(\w+)>")

_Decoded = tuple[Any, tuple[Any, ...]]
"""A value, and what its opcodes add to the memo."""


@frozen(eq=False)
class Places:
    """Consecutive entries of `storage_data`, as columns. It is one key there, without a value."""

    keys: Sequence[str]
    offsets: Sequence[Size | None]
    paths: Sequence[str]
    starts: Sequence[int]
    lengths: Sequence[int]


def load_metadata(data: bytes, name: str) -> Any:
    """Parse as `loads` does, except that a chunk may be a `Box`, and entries may be `Places`."""
    with suppress(_Irregular), _Runs(data) as runs:
        return loads(data, name, runs=runs)[0]
    return loads(data, name)[0]


@cache
def _names(template: str) -> frozenset[str | Global]:
    """The classes and fields that a pattern fetches."""
    slots = set(_SLOT.findall(template)) - {"put"}
    own = frozenset(_CLASSES.get(slot, slot) for slot in slots - _PARTS.keys())
    return own.union(*(_names(_PARTS[slot]) for slot in slots & _PARTS.keys()))


def _integers(spellings: Iterable[bytes]) -> Iterator[int]:
    order: Literal["little"] = "little"
    return map(int.from_bytes, spellings, repeat(order))


class _Irregular(Exception):
    """The pickle does something that only the unpickler alone gets right."""


class _Memo(list[Any]):
    def __init__(self) -> None:
        self.fetched: dict[str | Global, int] = {}
        """The index by which each name was last fetched."""

    def __getitem__(self, index: Any) -> Any:
        value = list.__getitem__(self, index)
        if type(value) is str or type(value) is Global:
            self.fetched[value] = index
        elif value is UNMADE:
            raise _Irregular
        return value

    def __setitem__(self, index: Any, value: Any) -> None:
        raise _Irregular


class _Fields(dict[Any, tuple[Any, ...]]):
    """Decodes each distinct spelling once. Looking one up gives what it adds to the memo."""

    def __init__(self, decode: Callable[[Any], _Decoded]) -> None:
        self._decode, self.decoded = decode, dict[Any, Any]()

    def __missing__(self, spelling: Any) -> tuple[Any, ...]:
        self.decoded[spelling], self[spelling] = self._decode(spelling)
        return self[spelling]

    def column(self, spellings: Sequence[Any]) -> list[Any]:
        return list(map(self.decoded.__getitem__, spellings))


class _Runs:
    def __init__(self, data: bytes) -> None:
        self._data, self.memo = data, _Memo()
        self._patterns: dict[str, re.Pattern[bytes]] = {}
        # torch's protocol 4 memoizes every object. Our protocol 2 memoizes only names.
        self._memoizes = data[:2] >= b"\x80\x04"
        self._record = (UNMADE, UNMADE) * self._memoizes  # an object and its dict
        self._chunks, self._texts = _Fields(self._chunk), _Fields(self._text)
        self._sizes, self._entries = _Fields(self._size), RepeatedEntries(data, self.memo)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        vars(self).clear()  # the fields refer back to this, and would keep the data and the memo

    def read(self, stack: list[Any], marks: list[int], at: int) -> int:
        depth = len(marks)
        field = stack[marks[-1] - 2] if depth in (2, 4) and marks[-1] >= 2 else None
        if depth == 4 and field == "chunks":
            return self._read_chunks(stack, at)
        if depth != 2 or (len(stack) - marks[-1]) % 2:
            return at
        if field == "state_dict_metadata":
            return self._entries.read(stack, at)
        return self._read_places(stack, at) if field == "storage_data" else at

    def _read_chunks(self, stack: list[Any], at: int) -> int:
        records = self._match(_CHUNK, at)
        self.memo.extend(chain.from_iterable(map(self._chunks.__getitem__, records)))
        stack += self._chunks.column(records)
        return at + sum(map(len, records))

    def _read_places(self, stack: list[Any], at: int) -> int:
        if not (matches := self._match(_PLACE, at)):
            return at
        records, keys, offsets, paths, *numbers = zip(*matches, strict=True)
        texts, sizes = self._texts, self._sizes
        text, size = texts.__getitem__, sizes.__getitem__
        # The memo grows record by record, because one may fetch what the one before has spelled.
        added = zip(map(text, keys), map(size, offsets), map(text, paths), strict=True)
        self.memo.extend(chain.from_iterable(chain.from_iterable(added)))
        starts, lengths = (array("q", _integers(column)) for column in numbers)
        columns = texts.column(keys), sizes.column(offsets), texts.column(paths), starts, lengths
        stack += Places(*columns), None
        return at + sum(map(len, records))

    def _match(self, template: str, at: int) -> list[Any]:
        """The bytes of each record of the run that begins at `at`, and any fields."""
        if template not in self._patterns and not self.memo.fetched.keys() >= _names(template):
            return []
        matches = self._pattern(template).findall(self._data, at, at + _WINDOW)
        return matches if matches and any(matches[-1]) else matches[:-1]

    def _pattern(self, template: str) -> re.Pattern[bytes]:
        if template not in self._patterns:
            pattern = self._spelled(f"({template})|.+")  # `.+` ends a search where the run ends
            self._patterns[template] = re.compile(pattern.encode("latin1"), re.S)
        return self._patterns[template]

    def _spelled(self, template: str) -> str:
        def spelling(slot: re.Match[str]) -> str:
            if slot[1] == "put":
                return r"\x94" * self._memoizes
            if slot[1] in _PARTS:
                return self._spelled(_PARTS[slot[1]])
            index = self.memo.fetched[_CLASSES.get(slot[1], slot[1])]
            return re.escape(fetching(index).decode("latin1"))

        return _SLOT.sub(spelling, template)

    def _chunk(self, record: bytes) -> _Decoded:
        [(_, offsets, sizes)] = self._pattern(_CHUNK_FIELDS).findall(record)
        memoized = self._record + self._sizes[offsets] + self._sizes[sizes]
        return Box(*map(tuple, self._sizes.column([offsets, sizes]))), memoized

    def _text(self, spelling: bytes) -> _Decoded:
        """Each text is the first field of a record, so this adds that record to the memo too."""
        if _FETCH.fullmatch(spelling):
            return self._fetch(spelling, str), self._record
        if spelling[1] != len(text := spelling[2:-1].decode()):
            raise _Irregular
        return text, (*self._record, text)

    def _size(self, spelling: bytes) -> _Decoded:
        if not spelling:
            return None, ()
        if (fetch := _FETCH.match(spelling)) and fetch.end() < len(spelling):
            size = Size(_integers(_NUMBER.findall(spelling, fetch.end())))
            tuples = (UNMADE,) * (2 if size else 1)  # the empty tuple is never memoized
            return size, (*tuples, size) * self._memoizes
        size = self._fetch(spelling, Size)
        if len(size) > limits.DIMS or not {int}.issuperset(map(type, size)):
            raise _Irregular
        return size, ()

    def _fetch(self, spelling: bytes, kind: type) -> Any:
        index = int.from_bytes(spelling[1:], "little")
        if index >= len(self.memo) or type(value := self.memo[index]) is not kind:
            raise _Irregular
        return value
