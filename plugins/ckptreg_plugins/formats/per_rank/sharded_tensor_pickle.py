"""Pickled ShardedTensors, which are the same from torch 2.1 on."""

from collections.abc import Sequence
from typing import Any

from ckptreg import toolkit as kit
from ckptreg.toolkit import Box, Foreign, Global, Size, Tensor
from ckptreg_plugins.formats.per_rank.details import Boxes
from ckptreg_plugins.formats.per_rank.local_shards import (
    STRIDED,
    LocalShards,
    RankInfo,
    dtype_record,
    subclass_record,
)
from ckptreg_plugins.formats.per_rank.mesh import Mesh

_HOME = "torch.distributed._shard"
_KIND = Global(f"{_HOME}.sharded_tensor.api", "ShardedTensor")
_REMOTE_DEVICE = Global("torch.distributed.remote_device", "_remote_device")
_METADATA = f"{_HOME}.sharded_tensor.metadata"
_FEW_SHARDS = 16  # for more, it pays to pickle their list once for all ranks


def is_sharded_tensor(node: Any) -> bool:
    return kit.subclass_of(node) == _KIND


def decode(node: Foreign, name: str) -> LocalShards:
    local_shards, metadata, group, *_ = node.args[3]
    shards, device = [], "cpu"
    for shard in local_shards:
        data, place = shard.attributes["tensor"], shard.attributes["metadata"].attributes
        if not isinstance(data, Tensor):
            raise kit.UnsupportedError(f"{name} is a ShardedTensor around {data!r}, not a tensor.")
        offsets, sizes = (tuple(map(int, place[key])) for key in ("shard_offsets", "shard_sizes"))
        shards.append((Box(offsets, sizes), data))
        device = ":".join(map(str, place["placement"].attributes["_device"].args))
    ranks = {key: int(value) for key, value in group.attributes.items()}
    mesh = Mesh(None, (ranks["local_world_size"],))
    at = (mesh.rank([ranks["local_rank"]]),)
    info = RankInfo(ranks["global_rank"], ranks["global_world_size"], mesh, at, device)
    dtype = kit.as_dtype(node.args[2][1].name)
    return LocalShards(dtype, tuple(metadata.attributes["size"]), info, None, shards)


class Encoder:
    """Makes one tensor's records on one process group. Each describes all the shards."""

    def __init__(
        self, tensor: Tensor, boxes: Boxes, group: Sequence[int], devices: Sequence[str]
    ) -> None:
        """`group` has the global ranks of its members, and ranks take the `devices` in turn."""
        self._tensor, self._group = tensor, group
        self._held: dict[int, list[tuple[Box, Foreign]]] = {}
        places, described = [], []
        for box, holder in boxes:
            rank = group[holder]
            kind, _, index = devices[rank % len(devices)].partition(":")
            saved_device = Global("torch", "device")(kind, *([int(index)] if index else []))
            place = {"_worker_name": None, "_rank": rank, "_device": saved_device}
            places.append(_REMOTE_DEVICE.instance(place))
            fields = {"shard_offsets": list(box.offsets), "shard_sizes": list(box.sizes)}
            state = None, {**fields, "placement": places[-1]}
            described.append(Global(f"{_HOME}.metadata", "ShardMetadata").instance(state))
            self._held.setdefault(holder, []).append((box, described[-1]))

        contiguous = Global(_METADATA, "MEM_FORMAT_ENCODING")(0)
        properties = dtype_record(tensor), STRIDED, False, contiguous, False
        metadata = Global(_METADATA, "ShardedTensorMetadata").instance(
            {
                "shards_metadata": described,
                "size": Size(tensor.shape),
                "tensor_properties": Global(_METADATA, "TensorProperties").instance(properties),
            }
        )
        if (dim := _chunked_dim([box for box, _ in boxes], tensor.shape)) is None:
            kind_of_spec = Global(f"{_HOME}.sharding_spec.api", "EnumerableShardingSpec")
            spec = kind_of_spec.instance({"shards": described})
        else:
            kind_of_spec = Global(f"{_HOME}.sharding_spec.chunk_sharding_spec", "ChunkShardingSpec")
            spec = kind_of_spec.instance({"dim": dim, "placements": places})
        self._shared: Sequence[Any] = metadata, spec
        if len(boxes) > _FEW_SHARDS:
            self._shared = kit.Recurring(metadata), kit.Recurring(spec)

    def record(self, group_rank: int, world_size: int) -> Foreign:
        local = [
            Global(f"{_HOME}.sharded_tensor.shard", "Shard").instance(
                (None, {"tensor": self._tensor.region(box), "metadata": described})
            )
            for box, described in self._held.get(group_rank, ())
        ]
        group = Global(_KIND.module, "ShardedTensor.ProcessGroupState").instance(
            {
                "local_rank": group_rank,
                "global_rank": self._group[group_rank],
                "local_world_size": len(self._group),
                "global_world_size": world_size,
            }
        )
        metadata, spec = self._shared
        state = local, metadata, group, spec, False
        return subclass_record(_KIND, self._tensor, state)


def _chunked_dim(boxes: Sequence[Box], shape: tuple[int, ...]) -> int | None:
    """The dim on which the boxes are what `torch.chunk` gives, if there is one."""
    whole = Box.whole(shape)
    for dim, length in enumerate(shape):
        chunks = (whole.along(dim, *kit.chunk(length, len(boxes), i)) for i in range(len(boxes)))
        if all(box == wanted for box, wanted in zip(boxes, chunks, strict=True)):
            return dim
    return None
