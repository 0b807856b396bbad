"""Reading DCP, whose pickled `.metadata` says which item holds each box of each tensor."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import lru_cache
from operator import itemgetter
from typing import Any

from attrs import Factory, evolve, frozen

from ckptreg import limits
from ckptreg.checkpoint import Foreign, trees
from ckptreg.containers.bounds import checked_tree, read_header
from ckptreg.containers.dcp_items import TensorItem, load_item
from ckptreg.containers.dcp_moments import with_moment_records
from ckptreg.containers.faults import parsing
from ckptreg.containers.unpickler import loads
from ckptreg.errors import DamagedError, NotFoundError, UnsupportedError, some
from ckptreg.notes import Note
from ckptreg.storage.location import Location
from ckptreg.storage.placeholders import refuse_placeholder
from ckptreg.tensor import (
    DType,
    Shape,
    Source,
    Tensor,
    as_dtype,
    checked_shape,
    from_columns,
)

DCP_FILES = r"\.metadata|__\d+\.metadata|__\d+_\d+\.distcp"
"""The names of the container's files."""

_ZSTD = "stream.zstd/1"
_PLAIN, _INTEGERS = frozenset({str, int}), frozenset({int})


@frozen
class DcpContents:
    """The values in a DCP folder, under their flat keys."""

    entries: Mapping[str, Any]
    """Tensors, whose shards are the chunks, and the objects of bytes items."""
    paths: Mapping[str, trees.Path] | None = None
    """Each key's path in the nested state. torch calls this `planner_data`."""
    attributes: Mapping[str, Any] = Factory(dict)
    """The other attributes of the `Metadata` object. torch ignores those that it does not know."""
    world_size: int = 1
    notes: Sequence[Note] = ()


def load_dcp(folder: Location) -> DcpContents:
    """Read `.metadata`, or else every rank's own metadata, and the bytes items."""
    joint = folder / ".metadata"
    files = [joint] if joint.exists() else folder.children(r"__\d+\.metadata")
    if not files:
        raise NotFoundError(f"{folder} has no .metadata: its save did not finish, or it was lost.")
    # Ranks with nothing to write leave empty files, which count towards the world size.
    data_files = folder.map(Location.open, folder.children(r"__\d+_\d+\.distcp"))
    ranks = {_rank(posixpath.basename(file.name)) for file in data_files}
    if max(ranks, default=0) >= limits.RANKS:
        raise DamagedError(f"{data_files[-1].name} claims over {limits.RANKS} ranks.")
    found = {_rank(file.name) for file in files}
    if files != [joint] and (lost := sorted({*ranks, *range(len(found))} - found)):
        raise NotFoundError(f"{folder} lacks {some(f'__{rank}.metadata' for rank in lost)}.")

    index = _Index(folder)
    for file, metadata in zip(files, folder.map(_load_metadata, files), strict=True):
        with parsing(file, "DCP metadata"):
            index.add(metadata.attributes, file.open())
    contents = index.contents(world_size=1 + max(ranks, default=0))
    return evolve(contents, entries=with_moment_records(contents.entries))


@lru_cache(maxsize=4096)
def _rank(file_name: str) -> int:
    match = re.match(r"__(\d{1,7})[_.]", file_name)
    return int(match[1]) if match else 0


def _load_metadata(file: Location) -> Any:
    source = file.open()
    refuse_placeholder(source)
    metadata, _ = loads(read_header(source), source.name)
    if not isinstance(metadata, Foreign):
        raise DamagedError(f"{file} is not DCP metadata.")
    return metadata


class _Index:
    """The entries of one or more metadata files, with the place of each item."""

    def __init__(self, folder: Location) -> None:
        self._folder = folder
        self._files: dict[str, Source] = {}
        self._kinds: dict[str, tuple[DType, Shape] | None] = {}  # None for a pickled object
        self._chunks: dict[str, list[tuple[Any, ...]]] = defaultdict(list)
        self._objects: list[tuple[str, Source, int, int, bool]] = []
        self._paths: dict[str, trees.Path] = {}
        self._attributes: dict[str, Any] = {}

    def add(self, metadata: dict[str, Any], file: Source) -> None:
        places = {}
        for index, place in metadata.pop("storage_data").items():
            key, offsets = index.state["fqn"], index.state.get("offset")
            # Hashing a tuple recurses without any bound.
            parts = key, place.state["relative_path"], *(offsets or ())
            if not _PLAIN.issuperset(map(type, parts)):
                raise TypeError("an item is not listed by name and offsets")
            places[key, offsets] = place.state
        # Check each file's last item first, so that every file that is absent or short gets named.
        in_order = sorted(places.values(), key=itemgetter("offset"))
        self._folder.map(self._locate, {p["relative_path"]: p for p in in_order}.values())
        for key, entry in metadata.pop("state_dict_metadata").items():
            if type(key) is not str:
                raise TypeError("a key is not text")
            kind = None
            if entry.maker.name == "BytesStorageMetadata":
                self._objects.append((key, *self._locate(places[key, None])))
            else:
                kind = self._add_chunks(key, entry.state, places)
            if self._kinds.setdefault(key, kind) != kind:
                raise DamagedError(f"{self._folder}: the ranks disagree on what {key} is.")
        paths = checked_tree(metadata, file.name, file.size).pop("planner_data", None)
        if isinstance(paths, dict):
            self._paths |= {key: tuple(path) for key, path in paths.items()}
        self._attributes |= metadata

    def _add_chunks(
        self, key: str, entry: dict[str, Any], places: dict[Any, Any]
    ) -> tuple[DType, Shape]:
        """Add a row for each chunk: its box, its rank, and the fields of its `TensorItem`."""
        properties, rows = entry["properties"].state, self._chunks[key]
        saved = properties["dtype"] if isinstance(properties, dict) else properties[0]
        dtype = as_dtype(saved.name)
        for chunk in entry["chunks"]:
            offsets, sizes = tuple(chunk.state["offsets"]), tuple(chunk.state["sizes"])
            if not _INTEGERS.issuperset(map(type, offsets + sizes)):
                raise TypeError(f"a chunk of {key} is not a box")
            if 0 not in sizes:
                place = places[key, offsets]
                rank = _rank(place["relative_path"])
                rows.append((offsets, sizes, rank, key, *self._locate(place)))
        return dtype, checked_shape(entry["size"], dtype, f"{self._folder}: {key}")

    def _tensor(self, key: str, dtype: DType, shape: Shape) -> Tensor:
        name = f"{self._folder}: {key}"
        if not (rows := self._chunks.pop(key)):
            return Tensor.from_shards(dtype, shape, (), name)
        return from_columns(dtype, shape, name, TensorItem, *zip(*rows, strict=True))

    def _locate(self, place: dict[str, Any]) -> tuple[Source, int, int, bool]:
        """Return an item's file, offset and length, and whether it is compressed."""
        name, offset, length = place["relative_path"], place["offset"], place["length"]
        if name not in self._files:
            self._files[name] = (self._folder / name).open()
        file = self._files[name]
        if type(offset) is not int or type(length) is not int:
            raise TypeError("an item's place is not two integers")
        if offset + length > file.size:
            refuse_placeholder(file)
        file.require(offset, length)
        transforms = place.get("transform_descriptors")
        if transforms and list(transforms) != [_ZSTD]:
            raise UnsupportedError(
                f"{file.name} is encoded with {trees.brief(transforms)}. Only zstd is known."
            )
        return file, offset, length, bool(transforms)

    def contents(self, world_size: int) -> DcpContents:
        objects: dict[str, Any] = {}
        differing = set()
        loaded = self._folder.map(lambda item: load_item(*item), self._objects)
        for (key, *_), value in zip(self._objects, loaded, strict=True):
            if key in objects and not trees.same(objects[key], value):
                differing.add(key)
            objects.setdefault(key, value)
        entries = {
            key: self._tensor(key, *kind) if kind else objects[key]
            for key, kind in self._kinds.items()
        }
        message = f"The ranks saved different values of {some(sorted(differing))}"
        notes = [Note("warning", f"{message}; the first is kept.")] if differing else []
        return DcpContents(entries, self._paths or None, self._attributes, world_size, notes)
