"""Telling the state that all ranks share from each rank's own.

Everything here is linear in the number of ranks.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from attrs import evolve

from ckptreg.checkpoint import Checkpoint, trees
from ckptreg.tensor import Box, Extent, Parameter, Shard, Tensor, Window

# Random states are about 5 KiB. Anything much larger is left for the engine to compare.
_SMALL_BYTES = 64 << 10

Join = Callable[[trees.Path, Mapping[int, Any]], Any]
"""Given a path and what the ranks hold there, the one value it stands for, or `NotImplemented`."""


def replicated(copies: Sequence[Tensor] | Mapping[int, Tensor], name: str) -> Tensor:
    """One tensor from each rank's copy. The first is read, and the engine compares the others."""
    by_rank = copies if isinstance(copies, Mapping) else dict(enumerate(copies))
    first = next(iter(by_rank.values()))
    if len(by_rank) == 1:
        return first
    whole = Box.whole(first.shape)
    shards = [Shard(whole, copy, rank) for rank, copy in by_rank.items()]
    tensor = Tensor.from_shards(first.dtype, first.shape, shards, name)
    return evolve(first, base=tensor) if isinstance(first, Parameter) else tensor


def separate_rank_state(
    saved: Sequence[Mapping[Any, Any]],
    join: Join = lambda path, held: NotImplemented,
    are_copies: Callable[[Tensor, Tensor], bool] | None = None,
) -> tuple[dict[Any, Any], tuple[dict[Any, Any], ...]]:
    """Split the ranks' trees into what all share (`extra`) and the rest (`rank_state`).

    Dicts are taken apart key by key; any other value is shared if every rank has the same.
    Large tensors are not read: unless their checksums differ they become replicas.
    `join` is asked first at every node, and what it returns is shared.
    `are_copies` is for a caller who knows more than the recorded checksums tell.
    """
    are_copies = are_copies or may_be_copies

    def visit(path: trees.Path, held: Mapping[int, Any]) -> tuple[Any, Mapping[int, Any]]:
        """The shared part, or `NotImplemented`, and the ranks' own parts."""
        if (joined := join(path, held)) is not NotImplemented:
            return joined, {}
        first = next(iter(held.values()))
        everywhere = len(held) == len(saved)
        if all(isinstance(node, dict) for node in held.values()) and any(held.values()):
            return visit_dicts(path, held)
        if type(first) in (list, tuple) and all(_is_nested_like(first, n) for n in held.values()):
            return visit_lists(path, held)
        if everywhere and all(trees.same(first, node, are_copies) for node in held.values()):
            is_tensor = isinstance(first, Tensor)
            return replicated(held, trees.dotted(path)) if is_tensor else first, {}
        return NotImplemented, held

    def visit_dicts(path: trees.Path, held: Mapping[int, Any]) -> tuple[Any, Mapping[int, Any]]:
        shared: dict[Any, Any] = {}
        own: dict[int, dict[Any, Any]] = {}
        for key, values in by_key(held).items():
            common, rest = visit((*path, key), values)
            if common is not NotImplemented:
                shared[key] = common
            for rank, value in rest.items():
                own.setdefault(rank, {})[key] = value
        if not shared:
            return NotImplemented, held
        parts = {rank: trees.like(held[rank], part) for rank, part in own.items()}
        return trees.like(next(iter(held.values())), shared), parts

    def visit_lists(path: trees.Path, held: Mapping[int, Any]) -> tuple[Any, Mapping[int, Any]]:
        first = next(iter(held.values()))
        items = [
            visit((*path, index), {rank: node[index] for rank, node in held.items()})
            for index in range(len(first))
        ]
        if not any(own for _, own in items):
            return type(first)(common for common, _ in items), {}
        # A list cannot have holes, so each rank keeps all of it.
        return NotImplemented, {
            rank: type(first)(_rejoined(common, own, rank) for common, own in items)
            for rank in held
        }

    shared, own = visit((), dict(enumerate(saved)))
    rank_state = tuple(own.get(rank, {}) for rank in range(len(saved))) if own else ()
    return {} if shared is NotImplemented else shared, rank_state


def by_key(held: Mapping[int, Mapping[Any, Any]]) -> dict[Any, dict[int, Any]]:
    """Regroup the ranks' dicts by key: for each key, the ranks that have it and their values."""
    values: dict[Any, dict[int, Any]] = {}
    for rank, node in held.items():
        for key, value in node.items():
            values.setdefault(key, {})[rank] = value
    return values


def with_rank_state(tree: Mapping[Any, Any], checkpoint: Checkpoint, rank: int) -> dict[Any, Any]:
    """What `rank` saves: the shared `tree`, and its own state put back."""
    return trees.merged(tree, checkpoint.rank_state[rank] if checkpoint.rank_state else {})


def _is_nested_like(first: Sequence[Any], node: Any) -> bool:
    """Whether `node` is a list like `first` with containers in it. Others compare faster whole."""
    return (
        type(node) is type(first)
        and len(node) == len(first)
        and not {int, float, str, bool}.issuperset(map(type, node))
    )


def _rejoined(common: Any, own: Mapping[int, Any], rank: int) -> Any:
    if rank not in own:
        return common
    return own[rank] if common is NotImplemented else trees.merged(common, own[rank])


def may_be_copies(a: Tensor, b: Tensor) -> bool:
    """Compare small tensors bit for bit, and large ones by the checksums that the files record."""
    if a.nbytes <= _SMALL_BYTES or (a.dtype, a.shape) != (b.dtype, b.shape):
        return trees.same_bits(a, b)
    return len({_recorded_checksum(a), _recorded_checksum(b)} - {0}) < 2


def _recorded_checksum(tensor: Tensor) -> int:
    if isinstance(tensor, Window) and isinstance(tensor.source, Extent):
        return tensor.source.crc32 if tensor.source.size == tensor.nbytes else 0
    return 0
