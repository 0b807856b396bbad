"""Live torch tensors: where a rank's memory lies in the global shape, and lazy views of it.

Importing this module imports torch.
"""

import math
import sys
from collections.abc import Sequence
from typing import Any

import torch
from attrs import frozen

from ckptreg.errors import UnsupportedError
from ckptreg.tensor.box import Box, Runs, Shape, boxes_of_runs, chunk, cut_runs, length_of
from ckptreg.tensor.dtypes import as_dtype
from ckptreg.tensor.lazy import Shard, Tensor
from ckptreg.tensor.leaves import RankShards
from ckptreg.tensor.ops import Negate, Parameter
from ckptreg.tensor.torch_bridge import TorchStorage

Part = tuple[Box, torch.Tensor]
"""A box of the global tensor, and a view of the local memory that holds it."""


@frozen(eq=False)
class LocalShards:
    """What this rank holds of one tensor."""

    dtype: torch.dtype
    shape: Shape
    parts: Sequence[Part]
    distributed: bool = True
    flat_order: Shape | None = None
    """If given, the boxes are of the tensor flattened with its dims in this order, as in FSDP1."""

    @staticmethod
    def of(tensor: Any) -> "LocalShards":
        """The local part of a DTensor, a ShardedTensor or an ordinary tensor. No rank is asked."""
        if is_dtensor(tensor):
            return LocalShards(tensor.dtype, tuple(tensor.shape), _dtensor_parts(tensor))
        if is_sharded_tensor(tensor):
            whole = tensor.metadata()  # its other attributes warn that the class is deprecated
            dtype = whole.tensor_properties.dtype
            return LocalShards(dtype, tuple(whole.size), _sharded_tensor_parts(tensor))
        shape = tuple(tensor.shape)
        return LocalShards(tensor.dtype, shape, [(Box.whole(shape), tensor.detach())], False)


def is_dtensor(tensor: Any) -> bool:
    return _is_instance(tensor, "DTensor", "tensor", "_tensor")


def is_sharded_tensor(tensor: Any) -> bool:
    return _is_instance(tensor, "ShardedTensor", "_shard.sharded_tensor")


def _is_instance(tensor: Any, kind: str, *modules: str) -> bool:
    """Test for a class of torch.distributed without importing it, which is slow."""
    found = (getattr(sys.modules.get(f"torch.distributed.{name}"), kind, ()) for name in modules)
    return isinstance(tensor, tuple(found))


def _sharded_tensor_parts(tensor: Any) -> list[Part]:
    parts = []
    for shard in tensor.local_shards():
        outer = Box(tuple(shard.metadata.shard_offsets), tuple(shard.metadata.shard_sizes))
        parts += [(box.within(outer), view) for box, view in LocalShards.of(shard.tensor).parts]
    return parts


def _dtensor_parts(tensor: Any) -> list[Part]:
    mesh, coordinate = tensor.device_mesh, tensor.device_mesh.get_coordinate()
    if coordinate is None:
        return []
    held: list[Runs] = [((0, length),) for length in tensor.shape]
    for axis, placement in enumerate(tensor.placements):
        if placement.is_shard() or hasattr(placement, "split_factor"):
            # `_StridedShard` cuts each of `split_factor` sections on its own.
            runs, count = held[placement.dim], getattr(placement, "split_factor", 1)
            sections = [chunk(length_of(runs), count, index)[1] for index in range(count)]
            held[placement.dim] = cut_runs(runs, sections, mesh.size(axis), coordinate[axis])
        elif not placement.is_replicate():
            raise UnsupportedError(
                f"A DTensor is placed as {placement!r}, so no rank holds its values. "
                "Redistribute it to Shard or Replicate."
            )
    with torch.no_grad():  # any operation on the DTensor itself is slow, `detach` too
        local = tensor.to_local().detach()
    expected = tuple(map(length_of, held))
    if tuple(local.shape) != expected and (local.numel() or 0 not in expected):
        raise UnsupportedError(
            f"A DTensor of shape {tuple(tensor.shape)} has a local shape of {tuple(local.shape)}, "
            f"where its placements {tensor.placements} give {expected}."
        )
    pairs = boxes_of_runs(tuple(tensor.shape), held)
    return [(box, local[inner.slices]) for box, inner in pairs if box.numel]


def from_torch(tensor: torch.Tensor) -> Tensor:
    """A lazy view of a live tensor's memory. Of a distributed one, it has this rank's shards."""
    kind = type(tensor)
    if kind not in (torch.Tensor, torch.nn.Parameter):
        if (local := LocalShards.of(tensor)).distributed:
            return from_local_shards(local)
        raise UnsupportedError(f"{kind.__name__} is a tensor subclass whose data is not known.")
    if tensor.layout != torch.strided or tensor.is_quantized or tensor.is_nested or tensor.is_meta:
        raise UnsupportedError("Sparse, quantized, nested and meta tensors are not supported.")
    dtype = as_dtype(tensor.dtype)
    offset = int(tensor.storage_offset()) * dtype.itemsize
    storage = TorchStorage(tensor.untyped_storage())
    lazy = Tensor.from_source(storage, dtype, tensor.shape, offset, tensor.stride())
    if tensor.is_neg() or tensor.is_conj():
        lazy = Negate(dtype, lazy.shape, lazy, tensor.is_neg(), tensor.is_neg() != tensor.is_conj())
    return (
        lazy if kind is torch.Tensor else Parameter(dtype, lazy.shape, lazy, tensor.requires_grad)
    )


def from_local_shards(local: LocalShards) -> Tensor:
    """A lazy view of what this rank holds of a tensor, with the tensor's global shape."""
    if not local.distributed:
        return from_torch(local.parts[0][1])
    dtype, shape, order = as_dtype(local.dtype), local.shape, local.flat_order
    pieces = tuple(Shard(box, from_torch(view)) for box, view in local.parts if box.numel)
    if order is None:
        return RankShards(dtype, shape, pieces)
    stored = RankShards(dtype, (math.prod(shape),), pieces).reshape([shape[dim] for dim in order])
    back = [order.index(dim) for dim in range(len(order))]
    return stored if back == sorted(back) else stored.permute(back)
