"""The two forms in which we pickle a DTensor."""

import math
import struct
from abc import ABC, abstractmethod
from functools import cache, lru_cache
from typing import Any

from ckptreg import toolkit as kit
from ckptreg.toolkit import Foreign, Global, Size, Tensor
from ckptreg_plugins.formats.per_rank.dtensor_decoding import FROM_LOCAL, GETITEM, PARTIAL
from ckptreg_plugins.formats.per_rank.local_shards import dtype_record, subclass_record
from ckptreg_plugins.formats.per_rank.mesh import Dims, Label, Mesh, Spec

_MESH = Global("torch.distributed.device_mesh", "DeviceMesh")
_MESH_LAYOUTS = "torch.distributed._mesh_layout"
_PLACEMENTS = "torch.distributed.tensor.placement_types"
_SPECS = "torch.distributed.tensor._dtensor_spec"


class Encoder(ABC):
    """Makes the records of DTensors. A rank's tensors share one record for each mesh."""

    def __init__(self, device_type: str) -> None:
        self.device_type = device_type
        self.mesh = cache(self._mesh)

    def _mesh(self, root: Mesh, dims: Dims, rank: int) -> Foreign:
        every = tuple(range(len(root.sizes)))
        parent = None if dims == every else self.mesh(root, every, rank)
        return self._new_mesh(root, dims, rank, parent)

    @abstractmethod
    def _new_mesh(self, root: Mesh, dims: Dims, rank: int, parent: Foreign | None) -> Foreign: ...

    @abstractmethod
    def record(self, tensor: Tensor, local: Tensor | Foreign, spec: Spec, rank: int) -> Foreign: ...


class Native(Encoder):
    """The records that torch 2.13 itself saves."""

    def record(self, tensor: Tensor, local: Tensor | Foreign, spec: Spec, rank: int) -> Foreign:
        labels = spec.labels()
        strided = any(label and label.split_factor > 1 for label in labels)
        order: dict[int, tuple[int, ...]] = {}
        for index, label in enumerate(labels):
            if label:
                order[label.dim] = (*order.get(label.dim, ()), index)
        entries = [
            Global(_SPECS, "ShardOrderEntry").instance(args=e) for e in sorted(order.items())
        ]
        meta = Size(tensor.shape), kit.row_major_strides(tensor.shape), dtype_record(tensor)
        saved = {
            "mesh": self.mesh(spec.root, spec.dims, rank),
            "placements": tuple(kind.instance(fields) for kind, fields in map(_placement, labels)),
            "tensor_meta": Global(_SPECS, "TensorMeta").instance(args=meta),
            "shard_order": None if strided else tuple(entries),
            "use_strided_shard_as_shard_order": strided,
            "_hash": None,
        }
        state = {"_local_tensor": local, "_spec": Global(_SPECS, "DTensorSpec").instance(saved)}
        return subclass_record(Global(FROM_LOCAL.module, "DTensor"), tensor, (None, state))

    def _new_mesh(self, root: Mesh, dims: Dims, rank: int, parent: Foreign | None) -> Foreign:
        strides, at = kit.row_major_strides(root.sizes), root.coordinate(rank)
        axes = [
            {"shape": (root.sizes[dim],), "stride": (strides[dim],)}
            if root.sizes[dim] > 1
            else {"shape": (), "stride": ()}
            for dim in dims
        ]
        layout = {"axes": tuple(map(Global(_MESH_LAYOUTS, "_FlatLayout").instance, axes))}
        ranks, rank_map = _all_ranks(math.prod(root.sizes))
        groups = _group_names(root, rank)
        return _MESH.instance(
            {
                "_device_type": self.device_type,
                "_layout": Global(_MESH_LAYOUTS, "_MeshLayout").instance(layout),
                "_rank_map": rank_map,
                "_mesh_dim_names": root.names and tuple(root.names[dim] for dim in dims),
                "_root_mesh": parent,
                "_flatten_rank_map": ranks,
                "_thread_id": None,
                "_flatten_mapping": {},
                "_dim_group_names": [groups[dim] for dim in dims],
                "_rank": rank,
                "_coordinate_on_dim": tuple(at[dim] for dim in dims),
                "_hash": None,
            }
        )


class Portable(Encoder):
    """Calls of torch's public API, which build the DTensor in the loading job's own version."""

    def record(self, tensor: Tensor, local: Tensor | Foreign, spec: Spec, rank: int) -> Foreign:
        placements = tuple(_call(kind, **fields) for kind, fields in map(_placement, spec.labels()))
        mesh = self.mesh(spec.root, spec.dims, 0)  # the call is the same on every rank
        strides = kit.row_major_strides(tensor.shape)
        return _call(FROM_LOCAL, local, mesh, placements, shape=Size(tensor.shape), stride=strides)

    def _new_mesh(self, root: Mesh, dims: Dims, rank: int, parent: Foreign | None) -> Foreign:
        if parent and root.names:
            return GETITEM(parent, tuple(root.names[dim] for dim in dims))
        if parent:
            raise kit.OptionError("A sub-mesh needs names. Give -w mesh_dim_names=.")
        ranks: list[Any] = list(range(math.prod(root.sizes)))
        for size in reversed(root.sizes[1:]):
            ranks = [ranks[start : start + size] for start in range(0, len(ranks), size)]
        return _call(_MESH, self.device_type, ranks, mesh_dim_names=root.names)


def _call(function: Global, *args: Any, **keywords: Any) -> Foreign:
    if not keywords:
        return function(*args)
    return Foreign(Foreign(PARTIAL, (function,), state=(function, (), keywords, None)), args)


def _placement(label: Label | None) -> tuple[Global, dict[str, int]]:
    """The class of a placement, and its fields."""
    if label is None:
        return Global(_PLACEMENTS, "Replicate"), {}
    if label.split_factor == 1:
        return Global(_PLACEMENTS, "Shard"), {"dim": label.dim}
    fields = {"dim": label.dim, "split_factor": label.split_factor}
    return Global(_PLACEMENTS, "_StridedShard"), fields


@lru_cache(maxsize=1)
def _all_ranks(count: int) -> tuple[tuple[int, ...], Tensor]:
    ranks = tuple(range(count))
    return ranks, Tensor.from_bytes(struct.pack(f"<{count}i", *ranks), "int32", (count,))


def _group_names(mesh: Mesh, rank: int) -> list[str]:
    """The process groups of a job's first mesh. torch numbers groups as it makes them."""
    world_size, at = math.prod(mesh.sizes), mesh.coordinate(rank)
    names, made = [], 1
    for dim, size in enumerate(mesh.sizes):
        if size == world_size:
            names.append("0")
            continue
        others = Mesh(None, mesh.sizes[:dim] + mesh.sizes[dim + 1 :])
        names.append(str(made + others.rank(at[:dim] + at[dim + 1 :])))
        made += world_size // size
    return names
