"""Reading a tensor's entry in a `.metadata` by finding the same bytes in an earlier one.

Tensors of one dtype, shape and cut have the same opcodes after their keys, so they share an object.
"""

import re
from collections import deque
from typing import Any, NamedTuple

from ckptreg.checkpoint import Foreign, Global, Size

UNMADE = object()
"""Stands in the memo for an object that was not made, or that now serves several entries."""

_KEY = re.compile(rb"\x8c(.)([ -~]*+)\x94", re.S)
_HEAD = 64  # an entry's dtype and shape lie within this many bytes
_HEADS_KEPT, _ENTRIES_KEPT = 256, 4
_IMMUTABLE = frozenset({str, Size, Global})


class _Entry(NamedTuple):
    opcodes: bytes
    value: Foreign
    memoized: list[Any]
    first_index: int
    """Where its own objects begin in the memo."""


class RepeatedEntries:
    def __init__(self, data: bytes, memo: list[Any]) -> None:
        self._data, self._memo = data, memo
        self._known: dict[bytes, deque[_Entry]] = {}
        self._shared: set[int] = set()
        self._last = 0, 0, 0
        """The offset, and the lengths of the stack and the memo, after the last entry."""

    def read(self, stack: list[Any], at: int) -> int:
        """Push the keys and entries from `at` on, while they repeat. Return where they end."""
        self._learn(stack, at)
        memo = self._memo
        while (key := self._key(at)) and (entry := self._find(key.end())):
            stack += (text := key[2].decode()), entry.value
            memo.append(text)
            memo += entry.memoized
            at = key.end() + len(entry.opcodes)
            if (first := entry.first_index) not in self._shared:
                # To change the first entry through the memo would now change them all.
                self._shared.add(first)
                list.__setitem__(memo, slice(first, first + len(entry.memoized)), entry.memoized)
        self._last = at, len(stack), len(memo)
        return at

    def _key(self, at: int) -> re.Match[bytes] | None:
        key = _KEY.match(self._data, at)
        return key if key and key[1][0] == len(key[2]) else None

    def _find(self, at: int) -> _Entry | None:
        for entry in self._known.get(self._data[at : at + _HEAD], ()):
            if self._data.startswith(entry.opcodes, at):
                return entry
        return None

    def _learn(self, stack: list[Any], end: int) -> None:
        """Keep the entry that the unpickler has just read, if it has read exactly one."""
        start, depth, index = self._last
        key = self._key(start) if len(stack) == depth + 2 else None
        if not key or stack[-2] != key[2].decode() or type(stack[-1]) is not Foreign:
            return
        if len(self._known) >= _HEADS_KEPT:
            self._known.clear()
        opcodes = self._data[key.end() : end]
        added = self._memo[index + 1 :]
        memoized = [each if type(each) in _IMMUTABLE else UNMADE for each in added]
        alike = self._known.setdefault(opcodes[:_HEAD], deque(maxlen=_ENTRIES_KEPT))
        alike.append(_Entry(opcodes, stack[-1], memoized, index + 1))
