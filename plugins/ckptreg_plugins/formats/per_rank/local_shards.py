"""What one rank saved of a sharded tensor, and the joining of all ranks' parts."""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from attrs import frozen

from ckptreg import toolkit as kit
from ckptreg.toolkit import Box, DType, Foreign, Global, Shard, Tensor, trees
from ckptreg_plugins.formats.per_rank.mesh import Mesh, Spec

STRIDED = Global("torch.serialization", "_get_layout")("torch.strided")
CPU = Global("torch", "device")("cpu")


@frozen(eq=False)
class RankInfo:
    """What a file says of the rank that saved it, and of its place in a mesh or process group."""

    rank: int | None
    world_size: int
    """A lower bound: a sub-mesh does not show all ranks."""
    mesh: Mesh
    coordinate: tuple[int, ...] | None
    device: str
    root: Mesh | None = None
    portable: bool = False
    """Whether the job needs the portable form: it saved that, or its torch is 2.5 to 2.12."""


@frozen(eq=False)
class LocalShards:
    dtype: DType
    shape: tuple[int, ...]
    info: RankInfo
    spec: Spec | None
    """A DTensor's placements. A ShardedTensor has none, as its boxes are explicit."""
    shards: Sequence[tuple[Box, Tensor]]
    """A DTensor has one, its local tensor, whose offsets are not known yet."""


ByRank = Mapping[int, LocalShards]


def joined_moment(by_rank: ByRank, name: str) -> "kit.BlockMoment | None":
    """The moment that the ranks' parts make up, if they are torchao's."""
    held = [(rank, local) for rank, local in by_rank.items() if local.shards]
    if not any(isinstance(local.shards[0][1], kit.BlockMoment) for _, local in held):
        return None
    shards = joined(by_rank, name).shards
    return kit.BlockMoment.joined(held[0][1].shape, shards, name)


def joined(by_rank: ByRank, name: str) -> Tensor:
    (first_rank, first), *_ = by_rank.items()
    for rank, local in by_rank.items():
        if (local.dtype, local.shape, local.spec) != (first.dtype, first.shape, first.spec):
            raise kit.DamagedError(
                f"Ranks {first_rank} and {rank} disagree on the dtype, shape or mesh of {name}: "
                f"{_describe(first)} against {_describe(local)}. Are the files from two runs?"
            )
    found: Iterator[Shard]
    if first.spec is None:
        found = (Shard(*pair, rank) for rank, local in by_rank.items() for pair in local.shards)
    else:
        found = _dtensor_shards(first.spec, first.shape, by_rank)
    # Empty shards lie in storages of their own, which would hide a tie.
    shards = [shard for shard in found if shard.box.numel]
    tensor = Tensor.from_shards(first.dtype, first.shape, shards, name)
    return tensor if shards else Tensor.zeros(first.dtype, first.shape)


def _describe(local: LocalShards) -> str:
    return f"{local.dtype} {local.shape} on {local.info.mesh.sizes} ranks"


def _dtensor_shards(spec: Spec, shape: tuple[int, ...], by_rank: ByRank) -> Iterator[Shard]:
    cut, dims = spec.cut(shape), [step.dim for step in spec.steps]
    held = [
        (rank, at, local.shards[0][1], cut.local_shape(spec.root.rank(at)))
        for rank, local in by_rank.items()
        if (at := local.info.coordinate) is not None
    ]
    uneven = any(t.shape != wanted and (t.numel or 0 not in wanted) for *_, t, wanted in held)
    if uneven and len(set(dims)) == len(dims) and all(step.sections == 1 for step in spec.steps):
        yield from _end_to_end(spec, [(r, at, t) for r, at, t, _ in held if t.ndim == len(shape)])
        return
    for rank, at, data, wanted in held:
        if data.shape == wanted:
            boxes = cut.boxes(spec.root.rank(at))
            yield from (Shard(box, data.region(part), rank) for box, part in boxes)
        elif data.numel:
            yield Shard(Box.whole(wanted), data, rank)  # `from_shards` refuses it by name


def _end_to_end(spec: Spec, held: Sequence[tuple[int, Sequence[int], Tensor]]) -> Iterator[Shard]:
    """`from_local` and PhysicsNeMo allow shards of any size, in the order of the ranks."""
    offsets = {}
    for mesh_dim, dim, _ in spec.steps:
        sizes = {at[mesh_dim]: data.shape[dim] for _, at, data in held}
        starts = itertools.accumulate((sizes[index] for index in sorted(sizes)), initial=0)
        offsets[dim] = dict(zip(sorted(sizes), starts, strict=False))
    for rank, at, data in held:
        box = Box.whole(data.shape)
        for mesh_dim, dim, _ in spec.steps:
            box = box.along(dim, offsets[dim][at[mesh_dim]], data.shape[dim])
        yield Shard(box, data, rank)


def map_with_paths(
    node: Any, change: Callable[[trees.Path, Any], Any], path: trees.Path = ()
) -> Any:
    """A copy of a tree with `change(path, leaf)` for each leaf. Lists of numbers are skipped."""
    if isinstance(node, dict):
        items = [(key, map_with_paths(value, change, (*path, key))) for key, value in node.items()]
        return trees.like(node, items)
    if type(node) in (list, tuple) and not {int, float}.issuperset(map(type, node)):
        return type(node)(map_with_paths(item, change, (*path, at)) for at, item in enumerate(node))
    return change(path, node)


def subclass_record(kind: Global, tensor: Tensor, state: Any) -> Foreign:
    """How torch pickles a wrapper subclass with the dtype and shape of `tensor`."""
    shape = tensor.shape
    args = (kind, dtype_record(tensor), shape, kit.row_major_strides(shape), 0, STRIDED, CPU, False)
    rebuild = Global("torch._utils", "_rebuild_wrapper_subclass")
    return Global("torch._tensor", "_rebuild_from_type_v2")(rebuild, kind, args, state)


def dtype_record(tensor: Tensor) -> Global:
    return Global("torch", tensor.dtype.name)
