"""A pickle writer for trees and inert records.

`pickle` imports every class that it names, and its output depends on which equal values are one
object. This writer does neither. It uses protocol 2, and only the opcodes that
`torch.load(weights_only=True)` understands.
"""

import pickle
import struct
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterable
from functools import lru_cache
from typing import Any, NamedTuple

from attrs import define, field, frozen

from ckptreg.checkpoint import Foreign, Global, Size
from ckptreg.errors import UnsupportedError
from ckptreg.tensor import Tensor

_LONG_TUPLE = 64


@frozen
class PersistentId:
    """A reference to something that is stored outside the pickle."""

    value: Any


@frozen
class Opcodes:
    """A value that is pickled already. It may fetch the `names` of `dumps`, but not memoize."""

    data: bytes | bytearray


class Filled(NamedTuple):
    """The value `make(text)`. Values of one `form` differ only in that text, so share opcodes."""

    form: tuple[Any, ...]
    make: Callable[[Any], Any]
    text: str


_BLANK = object()


@define(eq=False)
class Recurring:
    """A large value without tensors that many files hold. It is not pickled anew for each.

    It is saved apart from the rest of the tree, so the two share no object once they are loaded.
    """

    value: Any
    _pickled: tuple[range, bytes] | None = field(default=None, init=False, repr=False)

    def _opcodes(self, first_index: int) -> tuple[range, bytes]:
        """Return the memo indices that it takes, from the given one on, and its opcodes."""
        if (pickled := self._pickled) is None or pickled[0].start != first_index:
            pickler = _Pickler(unsupported, first_index)
            pickler.save(self.value)
            pickled = self._pickled = range(first_index, pickler.index), bytes(pickler.out)
        return pickled


def unsupported(node: Any) -> Any:
    raise UnsupportedError(
        f"Cannot save a {type(node).__name__}. "
        "Checkpoint.from_state_dict turns objects and torch tensors into what can be saved."
    )


def dumps(
    tree: Any, substitute: Callable[[Any], Any] = unsupported, names: Iterable[str | Global] = ()
) -> bytes:
    """Pickle `tree`. `substitute` gives what to save for each leaf that is not plain data.

    The distinct `names` become the first entries of the memo, in order.
    """
    pickler = _Pickler(substitute)
    pickler.out += pickle.PROTO + b"\x02"
    for name in names:
        pickler.save(name)
        pickler.out += pickle.POP  # which `weights_only` lacks
    pickler.save(tree)
    pickler.out += pickle.STOP
    return bytes(pickler.out)


def dump_pickle(tree: Any, key_of: Callable[[Tensor], Any] = unsupported) -> bytes:
    """Pickle `tree`, with `key_of(tensor)` standing for each tensor."""
    return dumps(
        tree,
        lambda node: PersistentId(key_of(node)) if isinstance(node, Tensor) else unsupported(node),
    )


class _Pickler:
    def __init__(self, substitute: Callable[[Any], Any], index: int = 0) -> None:
        self.out = bytearray()
        self._substitute = substitute
        # Text and globals by value, records by identity. Each maps to the opcode that fetches it.
        self._memo: dict[str | Global | Foreign, bytes] = {}
        self._forms: dict[tuple[Any, ...], tuple[bytes, bytes] | None] = {}
        """The opcodes around the text of each form that has come twice."""
        self._blank: int | None = None
        """While a form is being pickled, where its text belongs. Nothing is memoized meanwhile."""
        self.index = index
        """The next free index of the memo."""

    def save(self, node: Any) -> None:
        out, kind = self.out, type(node)
        if kind is str or kind is Global or kind is Foreign:
            if fetch := self._memo.get(node):
                out += fetch
            elif kind is Foreign:
                self._record(node)
            else:
                self._name(node)
        elif kind is int:
            out += pickled_integer(node)
        elif kind is tuple:
            self._tuple(node)
        elif kind is dict:
            out += pickle.EMPTY_DICT
            self._entries(node.items())
        elif kind is list:
            out += pickle.EMPTY_LIST
            self._items(node)
        elif kind is bool:
            out += pickle.NEWTRUE if node else pickle.NEWFALSE
        elif node is None:
            out += pickle.NONE
        elif kind is float:
            out += pickle.BINFLOAT + struct.pack(">d", node)
        elif kind is PersistentId:
            self.save(node.value)
            out += pickle.BINPERSID
        elif kind is Opcodes:
            out += node.data
        elif kind is Recurring:
            indices, opcodes = node._opcodes(self.index)
            out += opcodes
            self.index = indices.stop
        elif kind in _AS_RECORD:
            self._record(_AS_RECORD[kind](node), remember=False)
        elif node is _BLANK:
            self._blank = len(out)
        elif type(substitute := self._substitute(node)) is Filled:
            self._fill(*substitute)
        else:
            self._once(substitute)

    def _once(self, node: Any) -> None:
        self.save(node)
        if type(node) is Foreign:  # it is made for this one use, and need not be kept
            self._memo.pop(node, None)

    def _fill(self, form: tuple[Any, ...], make: Callable[[Any], Any], text: str) -> None:
        if form not in self._forms:  # this puts the form's names in the memo
            self._forms[form] = None
            self._once(make(text))
            return
        if (around := self._forms[form]) is None:
            self._blank = start = len(self.out)
            self.save(make(_BLANK))
            around = bytes(self.out[start : self._blank]), bytes(self.out[self._blank :])
            self._forms[form], self._blank = around, None
            del self.out[start:]
        self.out += _spelled(text).join(around)

    def _remember(self, node: str | Global | Foreign) -> None:
        if self._blank is not None:
            return
        index, self.index = self.index, self.index + 1
        fetch = self._memo[node] = fetching(index)
        self.out += (pickle.BINPUT if index < 256 else pickle.LONG_BINPUT) + fetch[1:]

    def _name(self, node: str | Global) -> None:
        if isinstance(node, str):
            self.out += _spelled(node)
        elif "\n" in str(node):
            raise UnsupportedError(f"{str(node)!r} is not a name that pickle can hold.")
        elif "." in node.name:
            owner, _, name = node.name.rpartition(".")
            getter = Global("builtins", "getattr")
            self._record(getter(Global(node.module, owner), name), remember=False)
        else:
            lines = f"{node.module}\n{node.name}\n"
            self.out += pickle.GLOBAL + lines.encode(errors="surrogatepass")
        self._remember(node)

    def _tuple(self, items: tuple[Any, ...]) -> None:
        if len(items) > 3:
            self.out += pickle.MARK
        if len(items) > _LONG_TUPLE and set(map(type, items)) == {int}:
            self.out += _integers(items)
        else:
            for item in items:
                self.save(item)
        self.out += _TUPLES[min(len(items), 4)]

    def _items(self, items: list[Any]) -> None:
        if items:
            self.out += pickle.MARK
            for item in items:
                self.save(item)
            self.out += pickle.APPENDS

    def _entries(self, entries: Iterable[tuple[Any, Any]]) -> None:
        if entries:
            self.out += pickle.MARK
            for key, value in entries:
                self.save(key)
                self.save(value)
            self.out += pickle.SETITEMS

    def _record(self, record: Foreign, remember: bool = True) -> None:
        self.save(record.maker)
        self._tuple(record.args)
        self.out += pickle.NEWOBJ if record.new else pickle.REDUCE
        if remember:
            self._remember(record)
        self._items(record.items)
        self._entries(record.entries)
        if record.state is not None:
            self.save(record.state)
            self.out += pickle.BUILD


def _spelled(text: str) -> bytes:
    data = text.encode("utf-8", "surrogatepass")
    return pickle.BINUNICODE + struct.pack("<I", len(data)) + data


def fetching(index: int) -> bytes:
    """The opcode that fetches an entry of the memo."""
    if index < 256:
        return pickle.BINGET + bytes([index])
    return pickle.LONG_BINGET + struct.pack("<I", index)


@lru_cache(maxsize=2)
def _integers(values: tuple[int, ...]) -> bytes:
    """Cached because each rank's DeviceMesh lists all ranks, which would take quadratic time."""
    return b"".join(map(pickled_integer, values))


@lru_cache(maxsize=4096)
def pickled_integer(value: int) -> bytes:
    if 0 <= value < 256:
        return pickle.BININT1 + bytes([value])
    if 0 <= value < 1 << 16:
        return pickle.BININT2 + struct.pack("<H", value)
    if -(1 << 31) <= value < 1 << 31:
        return pickle.BININT + struct.pack("<i", value)
    data = value.to_bytes(value.bit_length() // 8 + 1, "little", signed=True)
    if len(data) < 256:
        return pickle.LONG1 + bytes([len(data)]) + data
    return pickle.LONG4 + struct.pack("<i", len(data)) + data


_TUPLES = (pickle.EMPTY_TUPLE, pickle.TUPLE1, pickle.TUPLE2, pickle.TUPLE3, pickle.TUPLE)
_SIZE, _ORDERED_DICT = Global("torch", "Size"), Global("collections", "OrderedDict")
_AS_RECORD: dict[type, Callable[[Any], Foreign]] = {
    Size: lambda size: _SIZE(tuple(size)),
    OrderedDict: lambda ordered: Foreign(
        _ORDERED_DICT, state=vars(ordered) or None, entries=list(ordered.items())
    ),
    Counter: lambda counts: Global("collections", "Counter")(dict(counts)),
    bytes: lambda data: Global("_codecs", "encode")(data.decode("latin1"), "latin1"),
    bytearray: lambda data: Global("builtins", "bytearray")(bytes(data)),
    complex: lambda number: Global("builtins", "complex")(number.real, number.imag),
    set: lambda items: Global("builtins", "set")(sorted(items, key=repr)),
    frozenset: lambda items: Global("builtins", "frozenset")(sorted(items, key=repr)),
}
