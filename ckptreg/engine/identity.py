"""Digests of plans, by which two ranks, or a run and its resumption, know that they agree.

Options and transforms are never compared: whatever they change shows in the plan.
"""

import hashlib
from collections.abc import Mapping
from functools import cache
from typing import Any

import attrs

from ckptreg.plan import Checksum, Plan, PlannedFile
from ckptreg.state.box import Box
from ckptreg.state.dtypes import DType
from ckptreg.state.source import Memory, Source
from ckptreg.state.tensor import Shard, Tensor
from ckptreg.storage.local import LocalFile

_PLAIN = frozenset({int, str, bool, float, bytes, range, type(None)})


class _Unknowable(Exception):
    """Something may have changed without showing it, as a live tensor's memory may."""


def outline(plan: Plan) -> str:
    """A digest of the files' names, their literal bytes, and the dtypes and shapes between."""
    digest = hashlib.sha256()
    for file in plan.files:
        digest.update(ascii((file.name, plan.single_file)).encode())
        for segment in file.segments if isinstance(file, PlannedFile) else ():
            if isinstance(segment, Tensor):
                digest.update(f"{segment.dtype.name}{segment.shape}".encode())
            else:
                digest.update(b"crc" if isinstance(segment, Checksum) else segment)
    return digest.hexdigest()


def provenance(plan: Plan, sources: Mapping[str, Source]) -> str | None:
    """A digest of the source's files, and of where each planned byte comes from.

    None if the bytes could differ while the digest stayed the same.
    """
    if not sources:
        return None
    describe, digest = _Describer(), hashlib.sha256()
    try:
        digest.update(ascii(sorted(map(describe, sources.values()))).encode())
        for file in plan.files:
            for segment in file.segments if isinstance(file, PlannedFile) else ():
                if isinstance(segment, Tensor):
                    digest.update(describe(segment).encode())
    except _Unknowable:
        return None
    return digest.hexdigest()


class _Describer:
    """Text for plain data. What many tensors share is described once, and stands as its digest."""

    def __init__(self) -> None:
        self._shared: dict[int, tuple[Any, str]] = {}

    def __call__(self, node: Any) -> str:
        kind = type(node)
        if kind in _PLAIN:
            return ascii(node)
        if kind is Box:
            return f"{node.offsets}{node.sizes}"
        if kind is Shard:
            return self(node.box) + self(node.data)
        if kind is DType:
            return str(node.name)
        if known := self._shared.get(id(node)):
            return known[1]
        if isinstance(node, tuple | list):
            plain = _PLAIN.issuperset(map(type, node))
            return ascii(node) if plain else f"({','.join(map(self, node))})"
        text = self._record(node)
        if isinstance(node, Source) or len(text) > 500:
            text = hashlib.sha256(text.encode()).hexdigest()[:32]
            self._shared[id(node)] = node, text
        return text

    def _record(self, node: Any) -> str:
        if isinstance(node, Memory):
            return hashlib.sha256(node.data).hexdigest()
        if isinstance(node, LocalFile):  # its name is the path as it was typed
            return ascii((node.absolute_path, node.size, node.modified_ns))
        kind: type = type(node)
        parts = [self(getattr(node, name)) for name in _compared_fields(kind)]
        return f"{kind.__name__}({','.join(parts)})"


@cache
def _compared_fields(kind: type) -> list[str]:
    if not attrs.has(kind):
        raise _Unknowable
    return [field.name for field in attrs.fields(kind) if field.eq]
