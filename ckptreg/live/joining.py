"""Joining the ranks' checkpoints into one, which is the same on each rank down to key order."""

from collections import Counter
from collections.abc import Mapping, Sequence
from functools import cache, partial
from typing import Any

from attrs import evolve
from zlib_ng.zlib_ng import crc32

from ckptreg.checkpoint import Checkpoint, Optimizer, identical_views, trees
from ckptreg.errors import OptionError, some
from ckptreg.live.exchange import Exchange, RankMemory
from ckptreg.live.pickling import Pickler, Unpickler
from ckptreg.notes import Note
from ckptreg.tensor import Box, Shard, Slice, Tensor, Window, innermost
from ckptreg.tensor.gather import Gatherer, bytes_of
from ckptreg.tensor.leaves import RankShards
from ckptreg.tensor.torch_bridge import TorchStorage, synchronize
from ckptreg.toolkit.ranks import by_key, may_be_copies, separate_rank_state, with_rank_state


def describe(checkpoint: Checkpoint, exchange: Exchange, block_bytes: int) -> bytes:
    """Expose this rank's memory, and pickle the checkpoint with references in its place.

    CRC32s follow, which tell whether ordinary tensors agree.
    """
    (pickler := Pickler()).dump(checkpoint)
    synchronize(storage.device for storage in pickler.storages)
    gatherer = Gatherer(block_bytes)
    pickler.dump([(t, _crc32_of(t, gatherer)) for _, t in checkpoint.tensors() if _is_in_memory(t)])
    exchange.exposed[:] = pickler.storages
    return pickler.stream.getvalue()


def _is_in_memory(tensor: Tensor) -> bool:
    inner = innermost(tensor)
    return isinstance(inner, Window) and isinstance(inner.source, TorchStorage)


def _crc32_of(tensor: Tensor, gatherer: Gatherer) -> int:
    total = 0
    for band in Box.whole(tensor.shape).bands(gatherer.scratch_bytes // tensor.dtype.itemsize):
        with gatherer.load(tensor, band) as block:
            total = crc32(bytes_of(block), total)
    return total


def joined(descriptions: Sequence[bytes], exchange: Exchange) -> Checkpoint:
    checkpoints: list[Checkpoint] = []
    sums: dict[Tensor, int] = {}
    for rank, description in enumerate(descriptions):
        memory = cache(partial(RankMemory, exchange, rank))  # one object for a tie
        unpickler = Unpickler(description, memory)
        checkpoints.append(unpickler.load())
        sums.update(unpickler.load())
    return _Joiner(sums).checkpoint(checkpoints)


class _Joiner:
    def __init__(self, sums: Mapping[Tensor, int]) -> None:
        self._sums = sums
        self._differing: list[str] = []
        self._chosen: dict[tuple[Tensor, ...], int] = {}
        self._load: Counter[int] = Counter()

    def checkpoint(self, ranks: Sequence[Checkpoint]) -> Checkpoint:
        first = ranks[0]
        model = self._tree("model", {r: dict(c.model) for r, c in enumerate(ranks)})
        states = {r: dict(c.module_state) for r, c in enumerate(ranks)}
        extras = [
            with_rank_state(c.extra, c, rank if rank < len(c.rank_state) else 0)
            for rank, c in enumerate(ranks)
        ]
        extra, rank_state = separate_rank_state(extras, self._shared_tensor, self._are_copies)
        checkpoint = evolve(
            first,
            model=model,
            module_state=self._tree("model", states),
            optimizer=self._optimizer(ranks),
            extra=extra,
            rank_state=rank_state,
            roles={k: v for c in ranks for k, v in c.roles.items()},
            aliases={k: v for c in ranks for k, v in c.aliases.items()} | identical_views(model),
        )
        if self._differing:
            message = f"The ranks' copies of {some(self._differing)} differ, and the first is kept."
            checkpoint = checkpoint.with_notes(Note("warning", message))
        return checkpoint

    def _optimizer(self, ranks: Sequence[Checkpoint]) -> Optimizer | None:
        held = {rank: c.optimizer for rank, c in enumerate(ranks) if c.optimizer}
        if not held:
            return None
        first = next(iter(held.values()))
        models = {tuple(ranks[rank].model) for rank in held}
        if len({len(each.param_groups) for each in held.values()}) > 1 or (
            first.is_positional and len(models) > 1
        ):
            raise OptionError(
                "The ranks' optimizers cannot be joined. They need the same number of groups, "
                "and parameter names where the ranks hold different parts of the model."
            )
        groups = []
        for index in range(len(first.param_groups)):
            each = {rank: dict(optimizer.param_groups[index]) for rank, optimizer in held.items()}
            params = list(dict.fromkeys(key for group in each.values() for key in group["params"]))
            settings = {rank: {**group, "params": None} for rank, group in each.items()}
            groups.append({**self._tree(f"param_groups/{index}", settings), "params": params})
        state = self._tree("optim", {rank: each.to_tree()["state"] for rank, each in held.items()})
        extra = self._tree("optim_extra", {rank: dict(each.extra) for rank, each in held.items()})
        return Optimizer(state, groups, extra)

    def _tree(self, label: str, held: Mapping[int, Any]) -> Any:
        """Join state that should have one value, although some ranks may lack it."""
        first = next(iter(held.values()))
        if all(isinstance(node, dict) for node in held.values()):
            items = by_key(held).items()
            return trees.like(first, ((k, self._tree(f"{label}/{k}", v)) for k, v in items))
        if isinstance(first, Tensor) and isinstance(innermost(first), RankShards):
            return self._tensor(label, held)
        if not all(trees.same(first, node, self._are_copies) for node in held.values()):
            self._differing.append(label)
            return first
        return held[self._writer(held)] if isinstance(first, Tensor) else first

    def _shared_tensor(self, path: trees.Path, held: Mapping[int, Any]) -> Any:
        first = next(iter(held.values()))
        if isinstance(first, Tensor) and (
            isinstance(innermost(first), RankShards)
            or (
                len(held) > 1
                and first in self._sums
                and all(trees.same(first, t, self._are_copies) for t in held.values())
            )
        ):
            return self._tree(trees.dotted(path), held)
        return NotImplemented

    def _are_copies(self, a: Tensor, b: Tensor) -> bool:
        if a not in self._sums or b not in self._sums:  # a lazy tensor, from a file
            return may_be_copies(a, b)
        return (a.dtype, a.shape, self._sums[a]) == (b.dtype, b.shape, self._sums[b])

    def _tensor(self, label: str, held: Mapping[int, Any]) -> Tensor:
        """Turn the ranks' views of their own shards into the same view of the whole tensor."""
        first: Tensor = next(iter(held.values()))
        for rank, other in held.items():
            if type(other) is not type(first) or other.dtype != first.dtype:
                raise OptionError(f"{label} is of another kind or dtype on rank {rank}.")
            if other.shape != first.shape:
                raise OptionError(f"{label} is {first.shape}, but {other.shape} on rank {rank}.")
        if not isinstance(first, RankShards):
            inputs = ({r: t.inputs[i] for r, t in held.items()} for i in range(len(first.inputs)))
            return first.with_inputs([self._tensor(label, each) for each in inputs])
        shards = []
        boxes = by_key({r: {s.box: s.data for s in t.pieces} for r, t in held.items()})
        for box, copies in sorted(boxes.items(), key=lambda item: item[0].offsets):
            data = copies[rank := self._writer(copies)]
            # The schedule keeps views apart, where it would read across stored shards in one block.
            view = Slice(data.dtype, data.shape, data, Box.whole(data.shape))
            shards.append(Shard(box, view, rank))
        return Tensor.from_shards(first.dtype, first.shape, shards, label)

    def _writer(self, copies: Mapping[int, Tensor]) -> int:
        """Choose whose replica is written: the least busy rank's, and the same one for a tie."""
        if (key := tuple(copies.values())) not in self._chosen:
            rank = self._chosen[key] = min(copies, key=self._load.__getitem__)
            self._load[rank] += copies[rank].nbytes
        return self._chosen[key]
