"""The two stores of an item's zarr keys: plain files, and OCDBT.

TensorStore decodes OCDBT's manifest and B-tree from copies in memory, and is given no path. Each
file that they name is opened through the `Location`, so it lies inside the checkpoint, and may be
in any store that ckptreg reads.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any
from urllib.parse import unquote

from attrs import frozen

from ckptreg import toolkit as kit
from ckptreg.toolkit import Location, Source

MANIFEST = "manifest.ocdbt"
_LARGEST_NODE = 256 << 20  # Orbax allows a node 100 MB before compression

Store = Callable[[str], Source | None]
"""Gives the value of a key, or None if there is none."""


@frozen
class Inline(Source):
    """A small value that lies in a node of the B-tree."""

    data: bytes
    size: int
    name: str

    def read_into(self, offset: int, buffer: memoryview) -> None:
        buffer[:] = self.data[offset : offset + len(buffer)]


def open_store(item: Location, use_ocdbt: bool | None) -> Store:
    """The store of an item. Older metadata does not say which kind it is."""
    if not (use_ocdbt or (item / MANIFEST).is_file()):
        return partial(_file, item)
    with kit.parsing(item / MANIFEST, "OCDBT"):
        return partial(_value, item, dict(_entries(item)))


def _file(item: Location, key: str) -> Source | None:
    try:
        return (item / key).open()
    except kit.NotFoundError:
        return None


def _value(item: Location, entries: dict[str, bytes | str], key: str) -> Source | None:
    entry = entries.get(key)
    if isinstance(entry, bytes):
        return Inline(entry, len(entry), f"{key} in {item}")
    return None if entry is None else _extent(item, entry)


def _entries(item: Location) -> Iterator[tuple[str, bytes | str]]:
    """Each key of the newest version, with its value or with a reference to that."""
    newest = _decoded((item / MANIFEST).open(), is_node=False)["versions"][-1]
    pending = [(newest["root"]["location"], b"")] if "location" in newest["root"] else []
    seen = set()
    while pending:
        reference, prefix = pending.pop()
        if reference in seen:
            raise ValueError("its B-tree has a node twice")
        seen.add(reference)
        # A reference is KIND:BASE:PATH:OFFSET:SIZE, and a node's base is that of all within it.
        base = f":{reference.split(':')[1]}"
        for entry in _decoded(_extent(item, reference), is_node=True)["entries"]:
            if "location" in entry:
                child = entry["location"].replace(":", base, 1)
                pending.append((child, prefix + entry["subtree_common_prefix"]))
            elif "inline_value" in entry:
                yield (prefix + entry["key"]).decode(), entry["inline_value"]
            else:
                yield (
                    (prefix + entry["key"]).decode(),
                    entry["indirect_value"].replace(":", base, 1),
                )


def _extent(item: Location, reference: str) -> Source:
    _, base, path, offset, size = reference.split(":")
    return (item / unquote(base + path)).open().extent(int(offset), int(size))


def _decoded(source: Source, is_node: bool) -> Any:
    with kit.needs_extra(f"Reading {source.name}", "orbax"):
        import tensorstore
    if source.size > _LARGEST_NODE:
        raise ValueError(f"it has a node of {source.size} bytes")
    memory = tensorstore.KvStore.open({"driver": "memory"}).result()
    memory["node" if is_node else MANIFEST] = source.read()
    node = f"btreenode::node:0:{source.size}" if is_node else None
    return tensorstore.ocdbt.dump(memory, node).result()
