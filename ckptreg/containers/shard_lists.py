"""Passing over the lists in which a pickled ShardedTensor describes the shards of all ranks.

Every rank's file has them, so they grow with the square of the ranks, and they add nothing to what
each rank says of its own shards. They are nearly the same bytes in every file, so most blocks of
items are recognised by comparison with the file before, and only the others are matched.
"""

import re
from collections import OrderedDict
from collections.abc import Callable
from contextlib import suppress
from typing import Any, ClassVar

from ckptreg.checkpoint import Foreign, Global, trees
from ckptreg.containers.torch_pickle import subclass_of
from ckptreg.containers.unpickler import Runs
from ckptreg.errors import DamagedError

_SHARDED_TENSOR = Global("torch.distributed._shard.sharded_tensor.api", "ShardedTensor")
_FIELDS = ("shards_metadata", "shards", "placements")
_KEY_BYTES = 24  # enough to reach a memo index, which tells one block from another
_SKIPPED = object()

# These opcodes of protocol 2 make numbers, short texts, containers and calls, but name no class.
_PLAIN = (
    rb"r....|[hKq].|[jJ]....|M..|[\]})NR\x81\x85\x86a]|\x8a\x05.{5}|X\x03\0\0\0...|X\x04\0\0\0...."
)
_INNERMOST = rb"\((?:%b)*+[eu]" % _PLAIN
_MARKED = rb"\((?:%b|%b|b)*+u" % (_PLAIN, _INNERMOST)
_ITEM = rb"(?:h.|j....)(?:\)\x81(?:%b|%b)*+b|(?=[hje]))" % (_PLAIN, _MARKED)
_BLOCK = re.compile(rb"(?:%b){1,16}+" % _ITEM, re.S)


def without_shard_lists(data: bytes, load: Callable[[Runs | None], Any]) -> Any:
    """Return `load(runs)`, with the lists left out if nothing but ShardedTensors has them."""
    skipper = _Skipper(data)
    with suppress(DamagedError):  # as when something that was passed over is fetched later
        tree = load(skipper)
        if not (skipper.blocks and _misses_items(tree)):
            _Skipper.earlier = skipper.blocks
            return tree
    return load(None)


class _Skipper:
    earlier: ClassVar[dict[bytes, bytes]] = {}
    """The blocks of the file that was last read."""

    def __init__(self, data: bytes) -> None:
        self._data, self.memo, self.blocks = data, list[Any](), dict[bytes, bytes]()

    def read(self, stack: list[Any], marks: list[int], at: int) -> int:
        mark = marks[-1] if marks else 0
        if mark < 2 or type(stack[mark - 1]) is not list or stack[mark - 2] not in _FIELDS:
            return at
        data, start = self._data, at
        while True:
            block = self.earlier.get(key := data[at : at + _KEY_BYTES])
            if not (block and data.startswith(block, at)):
                if not (match := _BLOCK.match(data, at)):
                    break
                block = match[0]
            self.blocks[key] = block
            at += len(block)
        if at > start:
            stack.append(_SKIPPED)
        return at


def _misses_items(tree: Any) -> bool:
    """Whether a list that was passed over can be reached other than through a ShardedTensor."""
    pending, seen = [tree], set()
    while pending:
        if (node := pending.pop()) is _SKIPPED:
            return True
        if isinstance(node, dict | list | tuple | Foreign) and id(node) not in seen:
            seen.add(id(node))
            if subclass_of(node) != _SHARDED_TENSOR:
                pending += [child for _, child in trees.children(node)]
            if type(node) is OrderedDict:
                pending.append(vars(node))
    return False
