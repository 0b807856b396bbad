"""Planning a DCP folder: one data file for each rank, and the `.metadata` that lists its items."""

from collections import defaultdict
from collections.abc import Iterator
from functools import lru_cache
from operator import attrgetter
from typing import Any, NamedTuple

from ckptreg.checkpoint import Foreign, Global, Size
from ckptreg.checkpoint.block_moments import BlockMoment
from ckptreg.containers.dcp import DcpContents
from ckptreg.containers.pickler import dumps, unsupported
from ckptreg.containers.torch_save import plan_torch_save
from ckptreg.plan import Checksum, PlannedFile, Segment, lazy_file, size_of
from ckptreg.tensor import Box, DType, Shape, Shard, Tensor

_METADATA = "torch.distributed.checkpoint.metadata"
_CHUNK, _INDEX = Global(_METADATA, "ChunkStorageMetadata"), Global(_METADATA, "MetadataIndex")
_STORAGE_INFO = Global("torch.distributed.checkpoint.filesystem", "_StorageInfo")


class _Index(NamedTuple):
    key: str
    number: int | None = None
    offsets: Shape | None = None


class _Place(NamedTuple):
    relative_path: str
    offset: int
    length: int


def plan_dcp(contents: DcpContents, prefix: str = "") -> list[PlannedFile]:
    """Plan one data file for each rank, then `.metadata`. Each distinct shard becomes a chunk.

    Of the ranks that hold a shard, the one with least to write so far writes it.
    """
    files = [_DataFile(f"__{rank}_0.distcp") for rank in range(contents.world_size)]
    entries, places = {}, {}
    for key, value in contents.entries.items():
        value = BlockMoment.of(value, key) or value
        if not isinstance(value, Tensor):
            entries[key] = Global(_METADATA, "BytesStorageMetadata").instance()
            places[_Index(key)] = files[0].add(plan_torch_save(value))
            continue
        chunks: list[Box] = []
        for box, data, ranks in _chunks(value):
            file = min([files[rank] for rank in ranks] or files, key=attrgetter("size"))
            item = plan_torch_save(data.record) if isinstance(data, BlockMoment) else data
            places[_Index(key, len(chunks), box.offsets)] = file.add(item)
            chunks.append(box)
        state = {"properties": _properties(value.dtype), "size": Size(value.shape)}
        entries[key] = Global(_METADATA, "TensorStorageMetadata").instance(
            state | {"chunks": chunks}
        )

    metadata = {
        "state_dict_metadata": entries,
        "planner_data": None if contents.paths is None else dict(contents.paths),
        "storage_data": places,
        "storage_meta": None,
        "version": "1.0.0",
        **contents.attributes,
    }
    pickled = dumps(Global(_METADATA, "Metadata").instance(metadata), _record)
    return [
        *(lazy_file(prefix + file.name, file.segments) for file in files),
        PlannedFile(f"{prefix}.metadata", [pickled]),
    ]


def _chunks(tensor: Tensor) -> Iterator[tuple[Box, Tensor, list[int]]]:
    """Yield each distinct shard's box and data, and the ranks that hold it."""
    copies: dict[Box, list[Shard]] = defaultdict(list)
    for shard in tensor.shards:
        if shard.box.numel:
            copies[shard.box].append(shard)
    for box, shards in copies.items():
        yield box, shards[0].data, [shard.rank for shard in shards]
    if not copies:  # an empty tensor still needs a chunk
        yield Box.whole(tensor.shape), tensor, []


class _DataFile:
    """The items of one `.distcp` file: tensors, and the segments of pickled objects."""

    def __init__(self, name: str) -> None:
        self.name, self.size = name, 0
        self._items: list[Tensor | list[Segment]] = []

    def add(self, item: Tensor | list[Segment]) -> _Place:
        segments = _template(item.dtype, item.shape) if isinstance(item, Tensor) else item
        place = _Place(self.name, self.size, sum(map(size_of, segments)))
        self._items.append(item)
        self.size += place.length
        return place

    def segments(self) -> list[Segment]:
        segments: list[Segment] = []
        for item in self._items:
            segments += _tensor_item(item) if isinstance(item, Tensor) else item
        return segments


def _tensor_item(data: Tensor) -> list[Segment]:
    checksum = Checksum((data,))
    return [
        part if isinstance(part, bytes) else checksum if isinstance(part, Checksum) else data
        for part in _template(data.dtype, data.shape)
    ]


@lru_cache(maxsize=1024)
def _template(dtype: DType, shape: Shape) -> list[Segment]:
    """Chunks of one shape differ only in their data, so they share their headers' bytes."""
    return plan_torch_save(Tensor.zeros(dtype, shape))


def _record(node: Any) -> Any:
    """Make torch's record for a chunk's entry as it is pickled, so that they are not all kept."""
    if type(node) is Box:
        return _CHUNK.instance({"offsets": Size(node.offsets), "sizes": Size(node.sizes)})
    if type(node) is _Index:
        offset = {} if node.offsets is None else {"offset": Size(node.offsets)}
        return _INDEX.instance({"fqn": node.key, "index": node.number, **offset})
    return _STORAGE_INFO.instance(node._asdict()) if type(node) is _Place else unsupported(node)


def _properties(dtype: DType) -> Foreign:
    # torch 2.1 has these classes here, and every later torch still exports them from here.
    module = "torch.distributed._shard.sharded_tensor.metadata"
    strided = Global("torch.serialization", "_get_layout")("torch.strided")
    contiguous = Global(module, "MEM_FORMAT_ENCODING")(0)
    state = (Global("torch", dtype.name), strided, False, contiguous, False)
    return Global(module, "TensorProperties").instance(state)
