"""Reading DCP, whose pickled `.metadata` says which item holds each box of each tensor."""

import posixpath
import re
from array import array
from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import cache, lru_cache, partial
from itertools import compress, count
from operator import add, attrgetter, gt
from typing import Any

from attrs import Factory, evolve, frozen

from ckptreg import limits
from ckptreg.checkpoint import Foreign, trees
from ckptreg.containers.bounds import checked_tree, read_header
from ckptreg.containers.dcp_items import TensorItem, load_item
from ckptreg.containers.dcp_moments import with_moment_records
from ckptreg.containers.dcp_runs import Places, load_metadata
from ckptreg.containers.faults import parsing
from ckptreg.errors import DamagedError, NotFoundError, UnsupportedError, some
from ckptreg.notes import Note
from ckptreg.storage.location import Location
from ckptreg.storage.placeholders import refuse_placeholder
from ckptreg.tensor import (
    Box,
    DType,
    Shape,
    Source,
    Tensor,
    as_dtype,
    checked_shape,
)
from ckptreg.tensor.columns import Repeated, column
from ckptreg.tensor.leaves import from_tiling
from ckptreg.tensor.tiling import Tiling

DCP_FILES = r"\.metadata|__\d+\.metadata|__\d+_\d+\.distcp"
"""The names of the container's files."""

_ZSTD = "stream.zstd/1"
_PLAIN, _INTEGERS = frozenset({str, int}), frozenset({int})
_OFFSETS = attrgetter("offsets")

_Rows = dict[str, dict[Shape | None, int]]
"""The row of each item, by its key and its chunk's offsets."""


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
    metadata = load_metadata(read_header(source), source.name)
    if not isinstance(metadata, Foreign):
        raise DamagedError(f"{file} is not DCP metadata.")
    return metadata


class _Items:
    """Where the items lie, as columns."""

    def __init__(self, folder: Location) -> None:
        self._folder = folder
        self.files: dict[str, Source] = {}
        self.paths: list[str] = []
        self.starts, self.lengths = array("q"), array("q")
        self.compressed: set[int] = set()

    def add(self, storage_data: dict[Any, Any]) -> _Rows:
        """Add the items of one metadata file, and check that their files hold them."""
        rows: _Rows = defaultdict(dict)
        first, encoded = len(self.paths), {}
        for run, place in storage_data.items():
            if type(run) is not Places:
                run = _one_place(run.state, place.state)
                if transforms := place.state.get("transform_descriptors"):
                    encoded[len(self.paths)] = transforms
            for row, key, offsets in zip(count(len(self.paths)), run.keys, run.offsets):
                rows[key][offsets] = row
            self.paths += run.paths
            self.starts.extend(run.starts)
            self.lengths.extend(run.lengths)
        # Check each file's last item first, so that every file that is absent or short gets named.
        self._folder.map(self._require, dict(zip(self.paths[first:], count(first))).values())
        sizes = map(attrgetter("size"), map(self.files.__getitem__, self.paths[first:]))
        ends = map(add, self.starts[first:], self.lengths[first:])
        for row in compress(count(first), map(gt, ends, sizes)):
            self._require(row)
        for row, transforms in encoded.items():
            if list(transforms) != [_ZSTD]:
                name, found = self.files[self.paths[row]].name, trees.brief(transforms)
                raise UnsupportedError(f"{name} is encoded with {found}. Only zstd is known.")
        self.compressed.update(encoded)
        return rows

    def _require(self, row: int) -> None:
        self.files[self.paths[row]] = (self._folder / self.paths[row]).open()
        file, start, length, _ = self[row]
        if start + length > file.size:
            refuse_placeholder(file)
        file.require(start, length)

    def __getitem__(self, row: int) -> tuple[Source, int, int, bool]:
        """Return an item's file, offset and length, and whether it is compressed."""
        file = self.files[self.paths[row]]
        return file, self.starts[row], self.lengths[row], row in self.compressed


def _one_place(index: dict[str, Any], place: dict[str, Any]) -> Places:
    key, offsets, path = index["fqn"], index.get("offset"), place["relative_path"]
    # Hashing a tuple recurses without any bound.
    if not _PLAIN.issuperset(map(type, (key, path, *(offsets or ())))):
        raise TypeError("an item is not listed by name and offsets")
    start, length = place["offset"], place["length"]
    if type(start) is not int or type(length) is not int or start < 0 or length < 0:
        raise TypeError("an item's place is not two natural numbers")
    return Places([key], [offsets], [path], [start], [length])


def _box(chunk: Foreign, key: str) -> Box:
    box = Box(tuple(chunk.state["offsets"]), tuple(chunk.state["sizes"]))
    if not _INTEGERS.issuperset(map(type, box.offsets + box.sizes)):
        raise TypeError(f"a chunk of {key} is not a box")
    return box


def _parse_entry(entry: dict[str, Any], name: str, key: str) -> tuple[DType, Shape, list[Box]]:
    """A tensor's dtype and shape, and those of its chunks that are not empty."""
    properties = entry["properties"].state
    saved = properties["dtype"] if isinstance(properties, dict) else properties[0]
    dtype = as_dtype(saved.name)
    boxes = (chunk if type(chunk) is Box else _box(chunk, key) for chunk in entry["chunks"])
    filled = [box for box in boxes if 0 not in box.sizes]
    return dtype, checked_shape(entry["size"], dtype, name), filled


class _Index:
    """The entries of one or more metadata files, with the place of each item."""

    def __init__(self, folder: Location) -> None:
        self._folder, self._shown, self._items = folder, str(folder), _Items(folder)
        self._kinds: dict[str, tuple[DType, Shape] | None] = {}  # None for a pickled object
        self._chunks: dict[str, tuple[list[Box], list[int]]] = defaultdict(lambda: ([], []))
        """Each tensor's chunks, and their rows among the items."""
        self._parsed: dict[Foreign, tuple[DType, Shape, list[Box]]] = {}
        """The entries of the file that is being added. Keys may share one."""
        self._objects: list[tuple[str, int]] = []
        self._paths: dict[str, trees.Path] = {}
        self._attributes: dict[str, Any] = {}
        # Most tensors are cut as some other is and lie in the same files, so they share columns.
        self._tiling = cache(_tiling)
        self._holders = cache(partial(_holders, self._items.files))

    def add(self, metadata: dict[str, Any], file: Source) -> None:
        rows = self._items.add(metadata.pop("storage_data"))
        for key, entry in metadata.pop("state_dict_metadata").items():
            if type(key) is not str:
                raise TypeError("a key is not text")
            kind = None
            try:
                if entry.maker.name == "BytesStorageMetadata":
                    self._objects.append((key, rows[key][None]))
                else:
                    kind = self._add_chunks(key, entry, rows.pop(key, {}))
            except KeyError as error:
                raise KeyError(key, *error.args) from None
            if self._kinds.setdefault(key, kind) != kind:
                raise DamagedError(f"{self._folder}: the ranks disagree on what {key} is.")
        self._parsed.clear()
        paths = checked_tree(metadata, file.name, file.size).pop("planner_data", None)
        if isinstance(paths, dict):
            self._paths |= {key: tuple(path) for key, path in paths.items()}
        self._attributes |= metadata

    def _add_chunks(
        self, key: str, entry: Foreign, rows: dict[Shape | None, int]
    ) -> tuple[DType, Shape]:
        if entry not in self._parsed:
            self._parsed[entry] = _parse_entry(entry.state, f"{self._shown}: {key}", key)
        dtype, shape, boxes = self._parsed[entry]
        all_boxes, all_rows = self._chunks[key]
        all_boxes += boxes
        all_rows += map(rows.__getitem__, map(_OFFSETS, boxes))
        return dtype, shape

    def _tensor(self, key: str, dtype: DType, shape: Shape) -> Tensor:
        name, items = f"{self._shown}: {key}", self._items
        boxes, rows = self._chunks.pop(key)
        if not rows:
            return Tensor.from_shards(dtype, shape, (), name)
        files, ranks = self._holders(tuple(map(items.paths.__getitem__, rows)))
        starts = column(list(map(items.starts.__getitem__, rows)))
        lengths = column(list(map(items.lengths.__getitem__, rows)))
        zstd: Sequence[bool] = Repeated(False, len(rows))
        if items.compressed:
            zstd = tuple(map(items.compressed.__contains__, rows))
        fields = Repeated(key, len(rows)), files, starts, lengths, zstd
        tiling = self._tiling(shape, tuple(boxes))
        return from_tiling(dtype, name, TensorItem, tiling, ranks, *fields)

    def contents(self, world_size: int) -> DcpContents:
        objects: dict[str, Any] = {}
        differing = set()
        loaded = self._folder.map(
            lambda item: load_item(item[0], *self._items[item[1]]), self._objects
        )
        for (key, _), value in zip(self._objects, loaded, strict=True):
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


def _tiling(shape: Shape, boxes: tuple[Box, ...]) -> Tiling:
    return Tiling.of(shape, *zip(*boxes, strict=True))


def _holders(
    files: Mapping[str, Source], paths: tuple[str, ...]
) -> tuple[tuple[Source, ...], Sequence[int]]:
    """The columns of files and of ranks for a column of paths."""
    return tuple(map(files.__getitem__, paths)), column(list(map(_rank, paths)))
