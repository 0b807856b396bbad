"""Questions about what a tensor is made of. They follow `Tensor.inputs`, and read nothing."""

import math
from collections.abc import Hashable, Iterable, Iterator, Sequence
from itertools import repeat

from ckptreg.tensor.box import Box
from ckptreg.tensor.lazy import Op, Reshape, Shard, Sharded, Slice, Tensor, Zeros
from ckptreg.tensor.ops import Marked
from ckptreg.tensor.resharded import Resharded, ShardTable


def walk(tensors: Iterable[Tensor], seen: set[int] | None = None) -> Iterator[Tensor]:
    """The tensors and all that they are made of, each object once and before its inputs.

    `seen` holds the ids of what earlier calls have visited, and is added to.
    """
    seen = set() if seen is None else seen
    pending = list(tensors)[::-1]
    while pending:
        if id(tensor := pending.pop()) not in seen:
            seen.add(id(tensor))
            yield tensor
            pending += tensor.inputs[::-1]


def innermost(tensor: Tensor) -> Tensor:
    """The leaf that is reached by always taking the first input that is not empty."""
    while inputs := tensor.inputs:
        tensor = inputs[0]
        if 0 in tensor.shape:
            tensor = next((each for each in inputs if each.numel), tensor)
    return tensor


def view_key(tensor: Tensor) -> Hashable | None:
    """A key that tensors share when they are the same stored bytes. None if it stores none."""
    leaf = innermost(tensor)
    return tensor if tensor.numel and leaf.numel and type(leaf) is not Zeros else None


def replicas(tensor: Tensor, seen: set[int] | None = None) -> Iterator[tuple[Shard, Shard]]:
    """Each shard that is read to make `tensor`, paired with each copy of it that is not."""
    for each in walk([tensor], seen):
        if type(each) is Sharded:
            for first, copy in each.tiling.replicas:
                yield each.shards[first], each.shards[copy]


def stored_bytes(tensor: Tensor, box: Box | None = None) -> int:
    """The bytes that the sources hold for a box of `tensor`, by default for all of it."""
    box = box or Box.whole(tensor.shape)
    if not (box.numel and tensor.inputs and tensor.op_depth()):
        leaf = innermost(tensor)
        return 0 if type(leaf) is Zeros else box.numel * leaf.dtype.itemsize
    parts = list(tensor.input_boxes(box))
    total = sum(stored_bytes(*part) for part in parts)
    # A view's input boxes may span elements that it skips.
    return total if isinstance(tensor, Op) else total * box.numel // sum(b.numel for _, b in parts)


def bytes_read_alone(tensor: Tensor, wanted: Box | None = None) -> int:
    """What reading a tensor costs when no other output shares the read: whole stored rows."""
    total = 0
    for base, box in runs(tensor, wanted):
        stored = base.tiling.sizes[0] if isinstance(base, Sharded) else base.shape
        numel = math.prod([*box.sizes[:1], *map(max, box.sizes[1:], stored[1:])])
        total += stored_bytes(base, box) * numel // box.numel
    return total


def runs(tensor: Tensor, box: Box | None = None) -> Iterator[tuple[Tensor, Box]]:
    """Boxes of underlying tensors whose row-major bytes, end to end, are those of `box`.

    This sees through slices, reshapes and joins on dim 0, so that the engine can tell which
    outputs want parts of one tensor, and read that tensor once.
    """
    box = box or Box.whole(tensor.shape)
    if not box.numel:
        return
    if keeps_order(tensor, box):
        for part in tensor.input_boxes(box):
            yield from runs(*part)
    else:
        yield tensor, box


def shard_runs(table: ShardTable, rows: Sequence[int]) -> Iterator[tuple[Tensor, Sequence[Box]]]:
    """The `runs` of some shards that are not empty. Boxes of one tensor may come together."""
    if isinstance(table, Resharded):
        boxes = list(map(table.tiling.boxes.__getitem__, rows))
        asked = boxes if isinstance(table.base, Reshape) else boxes[:1]  # only there does it vary
        if not any(map(keeps_order, repeat(table.base), asked)):
            yield table.base, boxes
            return
    for data in map(table.data.__getitem__, rows):
        yield from ((base, [box]) for base, box in runs(data))


def keeps_order(tensor: Tensor, box: Box) -> bool:
    """Whether `runs` should replace a box by its input boxes."""
    if isinstance(tensor, Reshape):
        start, stop = box.span(tensor.shape)
        return stop - start == box.numel
    if isinstance(tensor, Sharded):
        # Stored shards stay joined: a block may span many of them, and the plan stays small.
        joins_views = bool(tensor.inputs) and type(tensor.inputs[0]) in (Slice, Reshape)
        return joins_views and tensor.tiling.cuts_only_dim_0
    return isinstance(tensor, (Slice, Marked, Resharded))
