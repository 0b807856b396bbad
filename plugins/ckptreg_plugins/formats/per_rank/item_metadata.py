"""Writing `metadata.pkl`, by which `torch_checkpointing` finds each rank's part of a tensor."""

import json
from collections.abc import Callable, Mapping
from functools import cache
from itertools import product
from typing import Any

from ckptreg import toolkit as kit
from ckptreg.toolkit import Tensor, trees
from ckptreg_plugins.formats.per_rank.mesh import Dims, Label, Mesh, Spec
from ckptreg_plugins.formats.per_rank.sharding import Sharded

_RESHARDED = ("model", "optimizer", "ema")  # the items that torchtitan gives a resharder


def segments(saved_by: Callable[[int], Mapping[Any, Any]], world_size: int) -> list[kit.Segment]:
    """Plan the file. `saved_by` gives a rank's items, with `Sharded`s in them."""
    world = Spec(Mesh(None, (world_size,)), (0,), ())
    items: dict[str, dict[trees.Path, dict[Any, Any]]] = {}
    mesh_ranks = cache(_mesh_ranks)
    for rank in range(world_size):
        for item, tree in saved_by(rank).items():
            for path, node in trees.walk(tree) if item in _RESHARDED else ():
                if isinstance(node, Tensor):
                    tensor, spec, device = node, world, "cpu"
                elif isinstance(node, Sharded) and node.dtensor:
                    tensor, spec, device = node.dtensor
                else:
                    continue
                # The ranks of one mesh share an entry, and the first of them stands for the mesh.
                at = list(spec.root.coordinate(rank))
                first = tuple(0 if dim in spec.dims else index for dim, index in enumerate(at))
                groups = items.setdefault(item, {}).setdefault(path, {})
                if first not in groups:
                    ranks = mesh_ranks(spec.root, spec.dims, first)
                    groups[first] = _group(tensor, spec, device, ranks)
    metadata = {
        item: {
            "nested_path_to_metadata": {
                json.dumps(path, separators=(",", ":")): list(groups.values())
                for path, groups in paths.items()
            },
            "rank_to_layout_info": dict.fromkeys(range(world_size)),  # the usual file names
        }
        for item, paths in items.items()
    }
    return [kit.dump_pickle({"metadata": metadata, "world_size": world_size, "version": "2.0"})]


def _mesh_ranks(root: Mesh, dims: Dims, first: tuple[int, ...]) -> tuple[int, ...]:
    places = product(*(range(root.sizes[dim]) for dim in dims))
    moved = (dict(zip(dims, place, strict=True)) for place in places)
    return tuple(root.rank([at.get(dim, own) for dim, own in enumerate(first)]) for at in moved)


def _group(tensor: Tensor, spec: Spec, device: str, ranks: tuple[int, ...]) -> dict[str, Any]:
    names = spec.root.names
    data = {
        "global_shape": list(tensor.shape),
        "dtype": f"torch.{tensor.dtype.name}",
        "stride": list(kit.row_major_strides(tensor.shape)),
        "mesh_spec": {
            "device_type": device,
            "mesh_shape": tuple(spec.root.sizes[dim] for dim in spec.dims),
            "mesh_data": ranks,
            "mesh_dim_names": names and tuple(names[dim] for dim in spec.dims),
        },
        "placements": list(map(_placement, spec.labels())),
    }
    return {
        "sharding_metadata": {"type": "DTensorShardingMetadata", "data": data},
        "ranks": tuple(sorted(ranks)),
    }


def _placement(label: Label | None) -> dict[str, Any]:
    if label is None:
        return {"type": "Replicate"}
    if label.split_factor == 1:
        return {"type": "Shard", "dim": label.dim}
    return {"type": "StridedShard", "dim": label.dim, "split_factor": label.split_factor}
