"""`fully_sharded_model_space`, the distributed optimizer's usual form up to Megatron-Core 0.14.

A slot lies under its weight's key, but as a grid of flattened shards: its shape is the number of
shards along each dim, and then their number of elements.
"""

import math
from collections.abc import Mapping
from itertools import product
from typing import Any

from ckptreg import toolkit as kit
from ckptreg.toolkit import Box, Shard, Tensor

ATTRIBUTE = "mcore_data"
"""The attribute of the DCP's metadata that has the true shapes."""
SHAPE = "nd_reformulated_orig_global_shape"


def unflattened(entries: Mapping[str, Any], attributes: Mapping[str, Any]) -> dict[str, Any]:
    """Give each flattened entry its true shape."""
    shapes = {k: v[SHAPE] for k, v in (attributes.get(ATTRIBUTE) or {}).items() if SHAPE in v}
    return {
        key: _unflattened(key, value, tuple(shapes[key])) if key in shapes else value
        for key, value in entries.items()
    }


def _unflattened(key: str, stored: Tensor, shape: tuple[int, ...]) -> Tensor:
    grid = stored.shape[:-1]
    sizes = tuple(length // max(1, count) for length, count in zip(shape, grid, strict=False))
    if len(grid) != len(shape) or not 0 < math.prod(sizes) == stored.shape[-1]:
        raise kit.DamagedError(f"{key} has shape {stored.shape}, which is no grid over {shape}.")
    shards = [
        Shard(Box(offsets, sizes), stored[index].reshape(sizes))
        for index in product(*map(range, grid))
        for offsets in [tuple(at * size for at, size in zip(index, sizes, strict=True))]
    ]
    return Tensor.from_shards(stored.dtype, shape, shards, key)


def flattened(tensor: Tensor, dim: int, count: int) -> Tensor:
    """A slot as a grid of `count` shards along `dim`."""
    before, (length, *after) = tensor.shape[:dim], tensor.shape[dim:]
    parts = tensor.reshape((math.prod(before), count, length // count * math.prod(after)))
    grid = (count if index == dim else 1 for index in range(tensor.ndim))
    return parts.permute((1, 0, 2)).reshape((*grid, tensor.numel // count))
