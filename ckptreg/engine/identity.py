"""Digests of plans, by which two ranks, or a run and its resumption, know that they agree.

Options and transforms are never compared: whatever they change shows in the plan. A tensor is
described by its class and its fields, and its inputs are among those.
"""

import hashlib
import marshal
from array import array
from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import cache
from operator import attrgetter
from typing import Any, NamedTuple

import attrs

from ckptreg.errors import CkptregError, DamagedError
from ckptreg.plan import Checksum, Frame, Plan, PlannedFile, Segment, SegmentTable
from ckptreg.storage.local import LocalFile
from ckptreg.storage.store import StoredFile
from ckptreg.tensor import DTYPES, Box, DType, Leaf, Memory, Op, Source, Tensor
from ckptreg.tensor.columns import FEW_ROWS, Integers

_PLAIN = frozenset({int, str, bool, float, bytes, type(None)})
_WORTH_SHARING = 500
_WITHOUT_REFERENCES = 2  # later versions of marshal also show which equal values are one object


class _Opaque(Exception):
    """A part of the plan could change without its description changing, as live memory can."""


class StampedLeaf(NamedTuple):
    """A tensor that reads for itself, and its stamp when the plan was digested."""

    leaf: Leaf
    description: bytes
    first_stamp: str | None

    def stamp(self) -> Hashable:
        return None if self.first_stamp is None else (self.description, self.first_stamp)


def require_unchanged(stored: Source | StampedLeaf) -> None:
    """Refuse a file or a leaf that has changed since it was opened, even after its last read."""
    if isinstance(stored, Source):
        stored.read(0, min(stored.size, 1))
    elif stored.leaf.stamp() != stored.first_stamp:
        raise DamagedError(f"{stored.leaf!r:.200} has changed since it was opened.")


class PlanDigest:
    """The digests of a plan, whose files are added batch by batch."""

    def __init__(self, plan: Plan, sources: Mapping[str, Source]) -> None:
        names = [file.name for file in plan.files]
        self._outline = hashlib.sha256(ascii((names, plan.single_file)).encode())
        self._origins = hashlib.sha256() if sources else None
        self._sources = sources.values()
        self.stored: dict[int, Source | StampedLeaf] = {id(each): each for each in self._sources}
        """The source's files, and every other file and leaf that a planned tensor is made from."""
        # The tables of all batches have the same tensors, which last as long as the plan does.
        self._table_tensors = {id(None): b"-"}
        self._describe_for_tables = _Describer(self.stored)

    def add(self, batch: Sequence[PlannedFile]) -> None:
        tensors: list[Tensor] = []
        tables = [file.table for file in batch if file.table]

        @cache
        def framed(frame: Frame) -> bytes:
            return hashlib.sha256(b"".join(map(_outline, frame.segments))).digest()

        for file in batch:
            self._outline.update(ascii((file.name, file.size)).encode())
            if file.table:
                self._outline.update(b"".join(map(framed, file.table.frames)))
                rows = zip(file.table.frames, file.table.tensors, strict=True)
                segments = [
                    part for frame, tensor in rows if tensor is None for part in frame.segments
                ]
            else:
                segments = list(file.segments)
                for segment in segments:
                    self._outline.update(_outline(segment))
            tensors += [segment for segment in segments if isinstance(segment, Tensor)]
        if self._origins is None:
            return
        describe = _Describer(self.stored)
        try:
            self._origins.update(b"".join(sorted(map(describe, self._sources))))
            for tensor in tensors:
                self._origins.update(describe(tensor))
            for table in tables:
                self._origins.update(self._describe_table(table))
        except CkptregError:
            raise
        except (_Opaque, ValueError):  # marshal refuses a value that is not plain
            self._origins = None

    def _describe_table(self, table: SegmentTable) -> bytes:
        known, ids = self._table_tensors, list(map(id, table.tensors))
        if not known.keys() >= set(ids):
            for key, tensor in zip(ids, table.tensors, strict=True):
                if key not in known:
                    known[key] = hashlib.sha256(self._describe_for_tables(tensor)).digest()
        return b"".join(map(known.__getitem__, ids)) + array("q", table.shards).tobytes()

    @property
    def outline(self) -> str:
        """A digest of the files' names, their literal bytes, and the dtypes and shapes between."""
        return self._outline.hexdigest()

    @property
    def provenance(self) -> str | None:
        """A digest of where each byte comes from, or None if the bytes could differ under it."""
        return self._origins.hexdigest() if self._origins else None

    def for_resuming(self) -> str | None:
        """A provenance that also changes when a file is swapped for one of the same size and time.

        Each machine may have another. It is None if a store could hide such a swap.
        """
        stored = self.stored.values()
        stamps = {each.stamp() for each in stored if isinstance(each, StoredFile | StampedLeaf)}
        if self.provenance is None or None in stamps:
            return None
        described = ascii([self.provenance, *sorted(map(ascii, stamps))])
        return hashlib.sha256(described.encode()).hexdigest()


def _outline(segment: Segment) -> bytes:
    if isinstance(segment, bytes):
        return segment
    return (
        b"crc" if isinstance(segment, Checksum) else f"{segment.dtype.name}{segment.shape}".encode()
    )


class _Describer:
    """Turns a tensor into plain values. What tensors share is described once, by a digest."""

    def __init__(self, stored: dict[int, Source | StampedLeaf]) -> None:
        """The files and leaves that it meets are added to `stored`, by their ids."""
        self._shared: dict[int, Any] = {id(dtype): dtype.name for dtype in DTYPES.values()}
        self._alive: list[Any] = []  # so that no other object gets one of those ids
        self._stored = stored

    def __call__(self, node: Any) -> Any:
        kind = type(node)
        if kind is Box:
            return tuple(node.offsets), tuple(node.sizes)
        if kind is DType:
            return node.name
        if known := self._shared.get(id(node)):
            return known
        if isinstance(node, (tuple, list)) and len(node) <= FEW_ROWS:
            return tuple(node) if _PLAIN.issuperset(map(type, node)) else list(map(self, node))
        if kind in _PLAIN:
            return node
        is_tensor, is_leaf = Tensor in kind.__mro__, Leaf in kind.__mro__  # quick for an ABC too
        fields = self._attributes(node) if is_tensor else self._fields(node)
        data = marshal.dumps(fields, _WITHOUT_REFERENCES)
        if len(data) > _WORTH_SHARING or is_leaf or not is_tensor:
            data = hashlib.sha256(data).digest()[:16]
            self._shared[id(node)] = data
            self._alive.append(node)
        if is_leaf and id(node) not in self._stored:
            self._stored[id(node)] = StampedLeaf(node, data, node.stamp())
        return data

    def _fields(self, node: Any) -> Any:
        kind: type = type(node)
        if isinstance(node, (tuple, list)):  # a long column, which many tensors may share
            return tuple(node) if _PLAIN.issuperset(map(type, node)) else list(map(self, node))
        if kind is Memory:
            return hashlib.sha256(node.data).digest()
        if kind is Integers:
            return node.array.shape, hashlib.sha256(node.array.tobytes()).digest()
        if isinstance(node, type):
            return node.__module__, node.__qualname__
        if StoredFile in kind.__mro__:
            self._stored[id(node)] = node
        if kind is LocalFile:  # its name is the path as it was typed
            return node.absolute_path, node.size, node.modified_ns
        return self._attributes(node)

    def _attributes(self, node: Any) -> list[Any]:
        kind: type = type(node)
        known = self._shared.get
        return [
            each if type(each) in _PLAIN else known(id(each)) or self(each)
            for each in _described_fields(kind)(node)
        ]


@cache
def _described_fields(kind: type) -> Callable[[Any], tuple[Any, ...]]:
    if not attrs.has(kind):
        raise _Opaque
    if not issubclass(kind, Op):
        names = [field.name for field in attrs.fields(kind) if field.eq]
        return attrgetter("__class__.__name__", *names)
    # An op may be anyone's code. A closure, or an `__init__` of its own, can hide what it does.
    makes_itself = "__init__" in vars(kind) and "__attrs_attrs__" not in vars(kind)
    if makes_itself or "<locals>" in kind.__qualname__:
        raise _Opaque
    return attrgetter("__class__", *attrs.fields_dict(kind))
