"""Pickled DTensors, in the forms of torch 2.1 to 2.14 and in our portable one."""

import math
import struct
from collections.abc import Iterator
from operator import index
from typing import Any

from attrs import evolve

from ckptreg import toolkit as kit
from ckptreg.toolkit import Box, Foreign, Global, Tensor
from ckptreg_plugins.formats.per_rank.local_shards import LocalShards, RankInfo
from ckptreg_plugins.formats.per_rank.mesh import Label, Mesh, Spec

PARTIAL = Global("functools", "partial")
FROM_LOCAL = Global("torch.distributed.tensor", "DTensor.from_local")
GETITEM = Global("operator", "getitem")
_OLD_HOME = "torch.distributed._tensor"


def is_dtensor(node: Any) -> bool:
    """Whether `node` records a DTensor, or a subclass such as PhysicsNeMo's `ShardTensor`."""
    if kit.subclass_of(node):
        return "_spec" in _attributes(node)
    return isinstance(node, Foreign) and _unbound(node)[0] == FROM_LOCAL


def _attributes(node: Foreign) -> dict[str, Any]:
    return Foreign(node.maker, state=node.args[3]).attributes


def _unbound(call: Foreign) -> tuple[Any, dict[str, Any]]:
    """The function and the keywords of a call, which pickle can make only through `partial`."""
    if isinstance(call.maker, Foreign) and call.maker.maker == PARTIAL:
        match call.maker.state:
            case (function, (), dict() as keywords, _):
                return function, keywords
    return call.maker, {}


class DTensorDecoder:
    """Decodes the DTensors of one file, and each of their few meshes only once."""

    def __init__(self, file_rank: int, shard_order: str | None) -> None:
        self._file_rank, self._shard_order = file_rank, shard_order
        self._infos: dict[Foreign, RankInfo] = {}

    def decode(self, node: Foreign, name: str) -> LocalShards:
        if kit.subclass_of(node):
            held = _attributes(node)
            local, saved, shape = held["_local_tensor"], held["_spec"].attributes, node.args[2][2]
            mesh, placements, order = saved["mesh"], saved["placements"], saved.get("shard_order")
        else:
            (local, mesh, placements), shape, order = node.args, _unbound(node)[1]["shape"], None
        local = kit.BlockMoment.of(local, name) or local
        if not isinstance(local, Tensor):
            raise kit.UnsupportedError(
                f"{name} is a DTensor around {local!r}, not around a tensor."
            )
        if mesh not in self._infos:
            self._infos[mesh] = _rank_info(mesh) if mesh.new else self._portable_rank_info(mesh)
        info, shape = self._infos[mesh], tuple(map(index, shape))
        pairs = zip(placements, info.mesh.sizes, strict=True)
        labels = [_label(placement, len(shape), name) for placement, _ in pairs]
        spec = Spec.from_labels(info.mesh, labels)
        if not any(label and label.split_factor > 1 for label in labels):
            spec = self._ordered(spec, order, _may_mislabel(node, mesh), name)
        return LocalShards(local.dtype, shape, info, spec, [(Box.whole(local.shape), local)])

    def _ordered(self, spec: Spec, saved_order: Any, ambiguous: bool, name: str) -> Spec:
        """Settle which of several plain `Shard`s of one tensor dim cuts first."""
        dims = [step.dim for step in spec.steps if spec.root.sizes[step.mesh_dim] > 1]
        if len(set(dims)) == len(dims):
            return spec
        order = [mesh_dim for entry in saved_order or () for mesh_dim in entry.args[1]]
        if self._shard_order == "fsdp":
            order = sorted(step.mesh_dim for step in spec.steps)
            order.append(order.pop(0))
        elif ambiguous and not self._shard_order:
            raise kit.OptionError(
                f"{name} is cut twice on one dim, and before torch 2.5 the files do not say in "
                "which order. Give -r shard_order=fsdp if FSDP2 wrapped a tensor-parallel model, "
                "or -r shard_order=mesh if distribute_tensor made it. The wrong one scrambles it."
            )
        if not order:
            return spec
        return evolve(spec, steps=tuple(sorted(spec.steps, key=lambda s: order.index(s.mesh_dim))))

    def _portable_rank_info(self, call: Foreign) -> RankInfo:
        whole, names = call.args if call.maker == GETITEM else (call, None)
        device, ranks = whole.args
        sizes = []
        while isinstance(ranks, list):
            sizes.append(len(ranks))
            ranks = ranks[0]
        root = Mesh(_names(_unbound(whole)[1]["mesh_dim_names"]), tuple(sizes))
        dims = [(root.names or ()).index(name) for name in names] if names else range(len(sizes))
        mesh = Mesh(_names(names) or root.names, tuple(sizes[dim] for dim in dims))
        at = root.coordinate(self._file_rank)
        coordinate = tuple(at[dim] for dim in dims)
        return RankInfo(None, math.prod(sizes), mesh, coordinate, str(device), root, portable=True)


def _may_mislabel(node: Foreign, mesh: Foreign) -> bool:
    """Whether it is from torch 2.2 to 2.4, whose FSDP2 has no `_StridedShard`."""
    kind = kit.subclass_of(node)
    old_mesh = str(mesh.maker).startswith(_OLD_HOME)
    return kind is not None and kind.module.startswith(_OLD_HOME) and not old_mesh


def _label(placement: Foreign, ndim: int, name: str) -> Label | None:
    kind, keywords = _unbound(placement)
    fields = dict(zip(["dim"], placement.args, strict=False)) | keywords | placement.attributes
    if kind.name == "Replicate":
        return None
    if "Partial" in kind.name:
        raise kit.UnsupportedError(
            f"{name} has the placement Partial: no rank holds its value. "
            "Redistribute it to Replicate or Shard before saving."
        )
    if not kind.name.endswith("Shard") or "dim" not in fields:
        raise kit.UnsupportedError(f"{name} has the unknown placement {kind}.")
    factor = max(1, fields.get("split_factor", 1))
    return Label(range(ndim)[fields["dim"]], factor, kind.name == "InterleavedShard")


def _rank_info(record: Foreign) -> RankInfo:
    saved = record.attributes
    mesh, ranks = _mesh(saved), _ranks(saved)
    parent = saved.get("_root_mesh") or saved.get("_parent_mesh")
    root = _mesh(parent.attributes) if parent else None
    # From 2.10 a mesh lists the ranks of its root, and until then its own.
    lister, listed = (
        (parent.attributes, root) if parent and root and "_layout" in saved else (saved, mesh)
    )
    rank, at = saved.get("_rank"), lister.get("_coordinate_on_dim")
    if rank is None and at is not None and len(ranks) == math.prod(listed.sizes):
        rank = ranks[listed.rank(at)]
    coordinate = None if (own := saved["_coordinate_on_dim"]) is None else tuple(own)
    if coordinate is not None:
        mesh.rank(coordinate)
    device = str(saved.get("_device_type") or saved["device_type"])
    newest = "_layout" in saved and "axes" in saved["_layout"].attributes
    oldest = "_parent_mesh" in saved or str(record.maker).startswith(_OLD_HOME)
    return RankInfo(rank, max(ranks) + 1, mesh, coordinate, device, root, not (newest or oldest))


def _mesh(saved: dict[str, Any]) -> Mesh:
    if "_layout" not in saved:
        return Mesh(_names(saved.get("mesh_dim_names")), saved["mesh"].shape)
    layout = saved["_layout"].attributes
    shape = [axis.attributes["shape"] for axis in layout["axes"]] if "axes" in layout else None
    parts = layout["shape"] if shape is None else shape
    sizes = [math.prod(_numbers(part)) for part in ([parts] if type(parts) is int else parts)]
    return Mesh(_names(saved["_mesh_dim_names"]), tuple(sizes))


def _numbers(nested: Any) -> Iterator[int]:
    if isinstance(nested, tuple):
        for part in nested:
            yield from _numbers(part)
    else:
        yield int(nested)


def _names(saved: Any) -> tuple[str, ...] | None:
    return tuple(map(str, saved)) if saved else None


def _ranks(saved: dict[str, Any]) -> tuple[int, ...]:
    if listed := saved.get("_flatten_rank_map") or saved.get("_flatten_mesh_list"):
        return tuple(listed)
    ranks = saved["mesh"]
    code = {"int32": "i", "int64": "q"}[ranks.dtype.name]
    return struct.unpack(f"<{ranks.numel}{code}", ranks.tobytes())
