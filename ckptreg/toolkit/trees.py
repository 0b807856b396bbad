"""Saved trees: dicts, lists, tuples and inert records, nested around values and lazy tensors."""

from ckptreg.checkpoint.trees import (
    Path,
    children,
    dotted,
    get,
    has_structure,
    like,
    map_leaves,
    merged,
    replaced,
    same,
    tensors,
    walk,
)

__all__ = [
    "Path",
    "children",
    "dotted",
    "get",
    "has_structure",
    "like",
    "map_leaves",
    "merged",
    "replaced",
    "same",
    "tensors",
    "walk",
]
