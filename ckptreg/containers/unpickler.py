"""An inert pickle reader. It imports nothing and calls nothing that a pickle names.

`pickle.Unpickler` is unsafe even with stand-in classes: it allocates by the sizes and memo indices
that a file claims, and lets the file set attributes on whatever it has built.
"""

import re
import struct
from _compat_pickle import IMPORT_MAPPING, NAME_MAPPING
from collections import Counter, OrderedDict
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any, Protocol

from ckptreg import limits
from ckptreg.checkpoint import Foreign, Global, Size
from ckptreg.containers.bounds import checked_tree
from ckptreg.containers.faults import parsing
from ckptreg.errors import DamagedError
from ckptreg.tensor import Tensor

Calls = Mapping[Global, Callable[..., Any]]
"""Decoders for the calls that a pickle makes. One returns `NotImplemented` to keep the record."""


class Runs(Protocol):
    """Reads runs of records that are alike, faster than their opcodes can be run."""

    @property
    def memo(self) -> Any: ...

    def read(self, stack: list[Any], marks: list[int], at: int) -> int:
        """Push the records that begin at `at`, after a mark or a record. Return where they end."""


class TruncatedPickleError(DamagedError):
    """The data ends before the pickle does."""


_NUMBERS = {74: struct.Struct("<i"), 71: struct.Struct(">d")}
_SHORTS = re.compile(rb"(?:M..){1,256}", re.S)
_LONG_LIST = 256
_CONSTANTS = {78: None, 136: True, 137: False, 41: ()}
_KEY_NODES = 1000
_COPIED = frozenset({list, tuple, Size, dict, OrderedDict, Counter, str, bytes})


def _text(data: bytes) -> str:
    return data.decode("utf-8", "surrogatepass")


def _integer(data: bytes) -> int:
    if len(data) > limits.INTEGER_BYTES:
        raise ValueError(f"an integer has over {limits.INTEGER_BYTES} bytes")
    return int.from_bytes(data, "little", signed=True)


# Opcode to the width of its length prefix, and its decoder.
_COUNTED: dict[int, tuple[int, Callable[[bytes], Any]]] = {
    140: (1, _text),  # SHORT_BINUNICODE
    88: (4, _text),  # BINUNICODE
    141: (8, _text),  # BINUNICODE8
    85: (1, _text),  # SHORT_BINSTRING: Python 2's str, which torch.load takes for UTF-8
    84: (4, _text),  # BINSTRING
    67: (1, bytes),  # SHORT_BINBYTES
    66: (4, bytes),  # BINBYTES
    142: (8, bytes),  # BINBYTES8
    150: (8, bytearray),  # BYTEARRAY8
    138: (1, _integer),  # LONG1
    139: (4, _integer),  # LONG4
}


def _decimal(line: bytes) -> int:
    if len(line) > 2 * limits.INTEGER_BYTES:
        raise ValueError(f"an integer has over {2 * limits.INTEGER_BYTES} digits")
    return int(line.removesuffix(b"L"))


def _index(line: bytes) -> int:
    if (index := _decimal(line)) < 0:
        raise ValueError("a memo index is negative")
    return index


# Protocols 0 and 1 spell these values as a line of text.
_LINES: dict[int, Callable[[bytes], Any]] = {
    73: lambda line: line == b"01" if line in (b"00", b"01") else _decimal(line),  # INT
    76: _decimal,  # LONG
    70: float,  # FLOAT
    86: lambda line: line.decode("raw-unicode-escape"),  # UNICODE
    83: lambda line: _text(line[1:-1].decode("unicode-escape").encode("latin1")),  # STRING
}


def _key(key: Any) -> Any:
    """Hashing a tuple recurses without any bound, so a key's size is checked first."""
    pending = [key]
    for _ in range(_KEY_NODES):
        if not pending:
            return key
        if isinstance(node := pending.pop(), tuple):
            pending += node
    raise ValueError("a key is too large")


def _sequence(items: Any) -> Any:
    if not isinstance(items, (list, tuple)):
        raise TypeError("expected a list")
    return items


def _encode(text: Any, encoding: Any = None) -> Any:
    return text.encode("latin1") if type(text) is str and encoding == "latin1" else NotImplemented


def _getattr(owner: Any, name: Any) -> Any:
    nested = isinstance(owner, Global) and type(name) is str and len(owner.name) < _KEY_NODES
    return Global(owner.module, f"{owner.name}.{name}") if nested else NotImplemented


_VALUES: Calls = {
    Global("collections", "OrderedDict"): lambda items=(): OrderedDict(
        (_key(key), value) for key, value in _sequence(items)
    ),
    Global("collections", "Counter"): lambda counts: Counter(dict(counts.items())),
    Global("builtins", "set"): lambda items=(): set(map(_key, _sequence(items))),
    Global("builtins", "frozenset"): lambda items=(): frozenset(map(_key, _sequence(items))),
    Global("builtins", "bytes"): lambda *args: NotImplemented if args else b"",
    Global("builtins", "bytearray"): lambda data=b"", *rest: (
        bytearray(data) if type(data) is bytes and not rest else NotImplemented
    ),
    Global("builtins", "complex"): complex,
    Global("builtins", "getattr"): _getattr,
    Global("_codecs", "encode"): _encode,
    Global("torch", "Size"): lambda sizes: Size(_sequence(sizes)),
}


def loads(
    data: bytes,
    name: str,
    *,
    start: int = 0,
    calls: Calls | None = None,
    persistent: Callable[[Any], Any] | None = None,
    runs: Runs | None = None,
) -> tuple[Any, int]:
    """Parse the pickle at `start`, of any protocol. Return its object and its end offset."""
    with parsing(name, "pickle"):
        return _run(data, start, name, {**_VALUES, **(calls or {})}, persistent, runs)


def load_pickle(data: bytes, name: str, tensor_of: Callable[[Any], Tensor] | None = None) -> Any:
    """Read any pickle without running it. `name` is what errors call it."""
    tree, end = loads(data, name, persistent=tensor_of)
    return checked_tree(tree, name, end)


def _run(
    data: bytes,
    at: int,
    name: str,
    calls: Calls,
    persistent: Callable[[Any], Any] | None,
    runs: Runs | None,
) -> tuple[Any, int]:
    # One loop, with the commonest opcodes first: a large `.metadata` has many millions.
    stack: list[Any] = []
    marks: list[int] = []
    # A list is far smaller than a dict, and enough while the indices come in order.
    memo: Any = runs.memo if runs else []
    push, pop = stack.append, stack.pop
    end, protocol = len(data), 2
    maker = decode = None
    spare = limits.grown(end // 10)  # items that calls may copy: a few bytes ask for another copy
    # An iterator is much quicker than an index. These two methods act as tell and seek.
    stream: Any = iter(data)
    left, seek = stream.__length_hint__, stream.__setstate__
    fours = zip(stream, stream, stream, stream, strict=False)
    seek(at)

    def take(size: int) -> bytes:
        if size > (rest := left()):
            raise StopIteration
        seek(end - rest + size)
        return data[end - rest : end - rest + size]

    def line() -> bytes:
        at = end - left()
        return take((data.find(b"\n", at) + 1 or end + 1) - at)[:-1]

    def marked() -> list[Any]:
        mark = marks.pop()
        items = stack[mark:]
        del stack[mark:]
        return items

    with suppress(StopIteration):
        for op in stream:
            if op == 148:  # MEMOIZE
                memo.append(stack[-1])
            elif op == 104:  # BINGET
                push(memo[next(stream)])
            elif op == 106:  # LONG_BINGET
                a, b, c, d = next(fours)
                push(memo[a + (b + (c + d * 256) * 256) * 256])
            elif op == 75:  # BININT1
                push(next(stream))
            elif op == 114:  # LONG_BINPUT
                a, b, c, d = next(fours)
                memo = _put(memo, a + (b + (c + d * 256) * 256) * 256, stack[-1])
            elif op == 40:  # MARK
                marks.append(len(stack))
                if runs:
                    seek(runs.read(stack, marks, end - left()))
            elif op == 134:  # TUPLE2
                second = pop()
                stack[-1] = stack[-1], second
            elif op == 133:  # TUPLE1
                stack[-1] = (stack[-1],)
            elif op == 125:  # EMPTY_DICT
                push({})
            elif op in _CONSTANTS:
                push(_CONSTANTS[op])
            elif op == 82:  # REDUCE
                if type(args := pop()) is not tuple:
                    raise TypeError("a call's arguments are not a tuple")
                if stack[-1] is not maker or maker is None:
                    decode = calls.get(maker := _maker(stack[-1]))
                if decode and args and type(args[0]) in _COPIED:
                    spare -= len(args[0])
                    if spare < 0:
                        raise ValueError("it repeats itself into too many objects")
                made = decode(*args) if decode else NotImplemented
                stack[-1] = Foreign(maker, args) if made is NotImplemented else made
            elif op == 117:  # SETITEMS
                items = marked()
                _set_items(stack[-1], items)
            elif op == 129:  # NEWOBJ
                if type(args := pop()) is not tuple:
                    raise TypeError("a call's arguments are not a tuple")
                stack[-1] = Foreign(_maker(stack[-1]), args, True)
            elif op == 98:  # BUILD
                state = pop()
                if type(stack[-1]) is Foreign:
                    stack[-1].state = state
                    if runs:
                        seek(runs.read(stack, marks, end - left()))
                elif (spare := spare - len(state)) < 0:
                    raise ValueError("it repeats itself into too many objects")
                else:
                    _set_attributes(stack[-1], state)
            elif op == 113:  # BINPUT
                memo = _put(memo, next(stream), stack[-1])
            elif op == 77:  # BININT2
                push(next(stream) + next(stream) * 256)
                # Many in a row are read at once: each rank's DeviceMesh lists all ranks.
                if len(stack) > _LONG_LIST and (run := _SHORTS.match(data, end - left())):
                    stack += struct.unpack("<" + "xH" * (len(run[0]) // 3), take(len(run[0])))
            elif op in _COUNTED:
                width, parse = _COUNTED[op]
                size = next(stream) if width == 1 else int.from_bytes(take(width), "little")
                push(parse(take(size)))
            elif op in _NUMBERS:
                push(_NUMBERS[op].unpack(take(_NUMBERS[op].size))[0])
            elif op == 116:  # TUPLE
                push(tuple(marked()))
            elif op == 81:  # BINPERSID
                if persistent is None:
                    raise ValueError("it has a persistent id")
                stack[-1] = persistent(stack[-1])
            elif op == 135:  # TUPLE3
                third, second = pop(), pop()
                stack[-1] = stack[-1], second, third
            elif op == 93:  # EMPTY_LIST
                push([])
            elif op in (97, 101):  # APPEND, APPENDS
                items = [pop()] if op == 97 else marked()
                list.extend(stack[-1].items if type(stack[-1]) is Foreign else stack[-1], items)
            elif op == 115:  # SETITEM
                value, key = pop(), pop()
                _set_items(stack[-1], [key, value])
            elif op == 99:  # GLOBAL
                push(_global(_text(line()), _text(line()), protocol))
            elif op == 147:  # STACK_GLOBAL
                attribute = pop()
                stack[-1] = _global(stack[-1], attribute, protocol)
            elif op == 149:  # FRAME
                take(8)
            elif op == 128:  # PROTO
                protocol = next(stream)
            elif op == 46:  # STOP
                return pop(), end - left()
            elif op == 143:  # EMPTY_SET
                push(set())
            elif op == 144:  # ADDITEMS
                items = marked()
                set.update(stack[-1], map(_key, items))
            elif op == 145:  # FROZENSET
                push(frozenset(map(_key, marked())))
            elif op == 146:  # NEWOBJ_EX, as protocol 2 would spell it
                stack[-3:] = [Global("copyreg", "__newobj_ex__")(*stack[-3:])]
            elif op == 48:  # POP
                pop()
            elif op == 49:  # POP_MARK
                marked()
            elif op in _LINES:
                push(_LINES[op](line()))
            elif op == 112:  # PUT
                memo = _put(memo, _index(line()), stack[-1])
            elif op == 103:  # GET
                push(memo[_index(line())])
            elif op == 108:  # LIST
                push(marked())
            elif op == 100:  # DICT
                items = marked()
                push({})
                _set_items(stack[-1], items)
            elif op == 80:  # PERSID
                raise ValueError("it has tensors in protocol 0, which torch cannot load either")
            else:
                at = end - left() - 1
                raise ValueError(f"opcode {op:#04x} at offset {at} is not supported")
    raise TruncatedPickleError(f"{name} is cut short: its pickle does not end.")


class _SparseMemo(dict[int, Any]):
    def append(self, value: Any) -> None:
        self[len(self)] = value


def _put(memo: Any, index: int, value: Any) -> Any:
    """Store `value` and return the memo. A list never grows to an index that a file claims."""
    if index == len(memo):
        memo.append(value)
        return memo
    memo = _SparseMemo(enumerate(memo)) if type(memo) is list else memo
    memo[index] = value
    return memo


def _global(module: Any, name: Any, protocol: int) -> Global:
    if type(module) is not str or type(name) is not str:
        raise TypeError("a global's name is not text")
    if protocol < 3:  # these spell some names as Python 2 did
        module, name = NAME_MAPPING.get((module, name), (IMPORT_MAPPING.get(module, module), name))
    return Global(module, name)


def _maker(maker: Any) -> Any:
    if not isinstance(maker, (Global, Foreign)):
        raise TypeError("it calls something that is not callable")
    return maker


def _set_items(target: Any, items: list[Any]) -> None:
    """Set the entries that `items` lists as alternating keys and values."""
    if isinstance(target, dict):
        if len(items) % 2:
            raise ValueError("a key has no value")
        pairs = iter(items)
        for key in pairs:
            target[_key(key) if isinstance(key, tuple) else key] = next(pairs)
    elif type(target) is Foreign:
        target.entries += zip(items[::2], items[1::2], strict=True)
    else:
        raise TypeError("it sets an item of something that is not a dict")


def _set_attributes(target: Any, state: Any) -> None:
    if type(target) is OrderedDict and not any(hasattr(OrderedDict, key) for key in state.keys()):  # noqa: SIM118
        vars(target).update(state)
    else:
        raise TypeError(f"it sets attributes on a {type(target).__name__}")
