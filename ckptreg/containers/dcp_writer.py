"""Planning a DCP folder: one data file for each rank, and the `.metadata` that lists its items.

There may be millions of chunks, so none has an object of its own. What tensors that are cut alike
have in common is worked out once, and each chunk adds a row to its file and some opcodes.
"""

from collections import defaultdict
from collections.abc import Sequence
from functools import cache, lru_cache, partial
from operator import attrgetter
from typing import Any, NamedTuple

from zlib_ng.zlib_ng import crc32

from ckptreg.checkpoint import Foreign, Global, Size
from ckptreg.containers.dcp import DcpContents
from ckptreg.containers.dcp_runs import CHUNK, INDEX, METADATA, STORAGE_INFO
from ckptreg.containers.pickler import Opcodes, dumps, fetching, pickled_integer
from ckptreg.containers.torch_save import plan_torch_save
from ckptreg.containers.zip import plan_zip
from ckptreg.plan import Checksum, Frame, PlannedFile, Segment, SegmentTable
from ckptreg.tensor import Box, DType, Shape, Tensor
from ckptreg.tensor.resharded import ShardTable, shard_table
from ckptreg.tensor.tiling import Tiling

_SIZE = Global("torch", "Size")
_SCALARS = frozenset({int, float, bool, str, type(None)})
_FIELDS = ("offsets", "sizes", "fqn", "index", "offset", "relative_path", "length")
_NAMES: tuple[str | Global, ...] = (CHUNK, INDEX, STORAGE_INFO, _SIZE, *_FIELDS)
_GET = {name: fetching(index) for index, name in enumerate(_NAMES)}
# A record is its class, these opcodes, the names and values of its fields, and the end.
_NEW, _END = b")\x81}(", b"ub"


class _Item(NamedTuple):
    """A chunk or an object, whatever its key, file and position."""

    frame: Frame
    shard: int | None
    """The row of the shard that it stores, if it stores one."""
    holders: Sequence["_DataFile"]
    before: bytes
    """The opcodes of its entry in `storage_data` between its key and its file."""
    after: bytes
    """Those after its position."""


class _DataFile:
    def __init__(self, name: str, fetch: bytes) -> None:
        self.name, self.size, self.table = name, 0, SegmentTable()
        self.opcodes = fetch + _GET["offset"]


def plan_dcp(contents: DcpContents, prefix: str = "") -> list[PlannedFile]:
    """Plan one data file for each rank, then `.metadata`. Each distinct shard becomes a chunk.

    Of the ranks that hold a shard, the one with least to write so far writes it.
    """
    paths = [f"__{rank}_0.distcp" for rank in range(contents.world_size)]
    names = dict.fromkeys([*_NAMES, *paths, *contents.entries])
    get = {name: fetching(index) for index, name in enumerate(names)}
    files = tuple(_DataFile(path, get[path]) for path in paths)
    chunks_of, properties_of = cache(partial(_chunks, files)), cache(_properties)
    is_object = Global(METADATA, "BytesStorageMetadata").instance()
    entries, places = {}, bytearray(b"}(")
    for key, value in contents.entries.items():
        tensor = shard_table(value) if isinstance(value, Tensor) else None
        if tensor is None:
            items = [_item(Frame(_plan_object(value)), None, files[:1], b"N")]
            entries[key] = is_object
        else:
            items, chunks = chunks_of(tensor.dtype, tensor.tiling, tensor.ranks)
            state = {"properties": properties_of(tensor.dtype), "size": Size(tensor.shape)}
            entries[key] = Global(METADATA, "TensorStorageMetadata").instance(
                state | {"chunks": chunks}
            )
        _place(items, tensor, _GET[INDEX] + _NEW + _GET["fqn"] + get[key], places)
    places += b"u"

    metadata = {
        "state_dict_metadata": entries,
        "planner_data": None if contents.paths is None else dict(contents.paths),
        "storage_data": Opcodes(places),
        "storage_meta": None,
        "version": "1.0.0",
        **contents.attributes,
    }
    pickled = dumps(Global(METADATA, "Metadata").instance(metadata), names=names)
    return [
        *(PlannedFile(prefix + file.name, file.table) for file in files),
        PlannedFile(f"{prefix}.metadata", [pickled]),
    ]


def _place(items: Sequence[_Item], tensor: ShardTable | None, key: bytes, out: bytearray) -> None:
    """Add each item to a file, and its entry of `storage_data` to `out`."""
    for frame, shard, holders, before, after in items:
        file = holders[0] if len(holders) == 1 else min(holders, key=attrgetter("size"))
        out += b"".join((key, before, file.opcodes, pickled_integer(file.size), after))
        file.size += frame.size
        file.table.frames.append(frame)
        file.table.tensors.append(None if shard is None else tensor)
        file.table.shards.append(shard or 0)


def _chunks(
    files: Sequence[_DataFile], dtype: DType, tiling: Tiling, ranks: Sequence[int]
) -> tuple[list[_Item], Opcodes]:
    """Return an item for each distinct shard, and torch's list of those chunks."""
    copies: dict[Box, list[int]] = defaultdict(list)
    for row, box in enumerate(tiling.boxes):
        if box.numel:
            copies[box].append(row)
    items, records = [], list[bytes]()
    # An empty tensor still needs a chunk.
    for number, (box, rows) in enumerate((copies or {Box.whole(tiling.shape): []}).items()):
        offsets, sizes = map(_size, box)
        records += _GET[CHUNK], _NEW, _GET["offsets"], offsets, _GET["sizes"], sizes, _END
        holders = [files[ranks[row]] for row in rows] or files
        index = pickled_integer(number) + _GET["offset"] + offsets
        items.append(_item(_frame(dtype, box.sizes), rows[0] if rows else None, holders, index))
    return items, Opcodes(b"](" + b"".join(records) + b"e")


def _item(frame: Frame, shard: int | None, holders: Sequence[_DataFile], index: bytes) -> _Item:
    before = _GET["index"] + index + _END + _GET[STORAGE_INFO] + _NEW + _GET["relative_path"]
    return _Item(frame, shard, holders, before, _GET["length"] + pickled_integer(frame.size) + _END)


@lru_cache(maxsize=1024)
def _frame(dtype: DType, shape: Shape) -> Frame:
    """Chunks of one shape differ only in their data, so they share their headers' bytes."""
    return Frame(plan_torch_save(Tensor.zeros(dtype, shape)))


def _plan_object(value: Any) -> Sequence[Segment]:
    """Plan what `plan_torch_save` does. There may be a great many numbers and texts."""
    if type(value) not in _SCALARS:
        return plan_torch_save(value)
    pickled = dumps(value)
    crc = crc32(pickled).to_bytes(4, "little")
    parts = [
        part if type(part) is bytes else crc if type(part) is Checksum else pickled
        for part in _archive_of_pickle(len(pickled))
    ]
    return (b"".join(parts),)


@lru_cache(maxsize=1024)
def _archive_of_pickle(size: int) -> list[Segment]:
    pickled = Tensor.zeros("uint8", (size,))
    records: dict[str, bytes | Tensor] = {
        "data.pkl": pickled,
        "byteorder": b"little",
        "version": b"3\n",
    }
    return plan_zip((f"archive/{name}", [record]) for name, record in records.items())


def _size(values: Shape) -> bytes:
    """The opcodes of a `torch.Size`, which is called with a tuple."""
    return _GET[_SIZE] + dumps(tuple(values))[2:-1] + b"\x85R"


def _properties(dtype: DType) -> Foreign:
    # torch 2.1 has these classes here, and every later torch still exports them from here.
    module = "torch.distributed._shard.sharded_tensor.metadata"
    strided = Global("torch.serialization", "_get_layout")("torch.strided")
    contiguous = Global(module, "MEM_FORMAT_ENCODING")(0)
    state = (Global("torch", dtype.name), strided, False, contiguous, False)
    return Global(module, "TensorProperties").instance(state)
