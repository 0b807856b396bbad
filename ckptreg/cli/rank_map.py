"""A drawing of which rank holds which part of a tensor.

The parts are found by asking who holds a box, and halving the box until the answer is one. That
sees through any view, so flat partitions and stacked layers need no code of their own.
"""

import os
from collections.abc import Iterator, Sequence
from itertools import groupby, islice, product

from attrs import frozen

from ckptreg.checkpoint import Checkpoint
from ckptreg.cli import terminal
from ckptreg.tensor import Box, Tensor
from ckptreg.tensor.lazy import Reshape, Sharded
from ckptreg.tensor.source import Extent
from ckptreg.tensor.walks import walk

_ROWS_DRAWN, _COLUMNS_DRAWN = 32, 16

Holders = set[int | str]
"""Ranks, or else the names of files."""


def drawing(checkpoint: Checkpoint, tensor: Tensor, width: int) -> Iterator[str]:
    """A grid of the parts. The last dim that is cut runs across, unless it is dim 0."""
    finder, whole = _Finder.of(checkpoint), Box.whole(tensor.shape)
    every_dim = {dim: finder.spans(tensor, dim) for dim in range(tensor.ndim) if tensor.numel}
    spans = {dim: each for dim, each in every_dim.items() if len(each) > 1}
    across = [dim for dim in list(spans)[-1:] if dim]
    down = [dim for dim in spans if dim not in across]
    columns = list(islice(product(*(spans[dim] for dim in across)), _COLUMNS_DRAWN + 1))
    rows = list(islice(product(*(spans[dim] for dim in down)), _ROWS_DRAWN + 1))

    def cell(corner: Sequence[range]) -> str:
        box = whole
        for dim, span in zip(spans, corner, strict=True):
            box = box.along(dim, span.start, len(span))
        return _describe(finder.holders(tensor, box)) if box.numel else "empty"

    cells = [[cell([*row, *column]) for column in columns] for row in rows[:_ROWS_DRAWN]]
    labels = [_index(down, row) for row in rows[:_ROWS_DRAWN]]
    heads = [_index(across, column) for column in columns]
    margin = max(map(len, labels))
    size = max(len(text) for texts in (heads, *cells) for text in texts)
    count = min(len(columns), _COLUMNS_DRAWN, max(2, (width - margin - 2) // (size + 3)))
    border = f"{'':{margin}} +" + f"{'-' * (size + 2)}+" * count
    if across:
        yield f"{'':{margin}}   " + "   ".join(head.ljust(size) for head in heads[:count]).rstrip()
    yield border
    for label, row in zip(labels, cells, strict=True):
        yield f"{label:>{margin}} | " + " | ".join(text.ljust(size) for text in row[:count]) + " |"
        yield border
    if len(rows) > len(cells) or len(columns) > count:
        yield "These are only the first parts."


@frozen
class _Finder:
    knows_ranks: bool
    """Whether shards are numbered among all ranks. Some readers count within one axis."""
    folder: str

    @staticmethod
    def of(checkpoint: Checkpoint) -> "_Finder":
        last = checkpoint.layout.world_size - 1 if checkpoint.layout else 0
        made_of = walk(tensor for _, tensor in checkpoint.tensors())
        tables = (each for each in made_of if isinstance(each, Sharded))
        path = checkpoint.origin.path if checkpoint.origin else ""
        return _Finder(last > 0 and any(last in table.ranks for table in tables), path)

    def holders(self, tensor: Tensor, box: Box) -> Holders:
        if self.knows_ranks and isinstance(tensor, Sharded) and _has_ranks(tensor):
            rows = {row for row, _, _ in tensor.tiling.find(box)}
            rows.update(copy for first, copy in tensor.tiling.replicas if first in rows)
            return {int(tensor.ranks[row]) for row in rows}
        if source := getattr(tensor, "source", None) or getattr(tensor, "file", None):
            while isinstance(source, Extent):
                source = source.parent
            inside = source.name.removeprefix(self.folder.rstrip("/") + "/")
            return {inside if inside != source.name else os.path.basename(inside)}
        return {each for part in _input_boxes(tensor, box) for each in self.holders(*part)}

    def spans(self, tensor: Tensor, dim: int) -> list[range]:
        """The first spans of `dim` in each of which the holders stay the same."""
        runs = groupby(self._bands(tensor, Box.whole(tensor.shape), dim), lambda band: band[1])
        groups = ([box for box, _ in run] for _, run in islice(runs, _ROWS_DRAWN + 1))
        return [range(boxes[0].offsets[dim], boxes[-1].stops[dim]) for boxes in groups]

    def _bands(self, tensor: Tensor, box: Box, dim: int) -> Iterator[tuple[Box, Holders]]:
        found = self.holders(tensor, box)
        ends = (box.along(dim, at, 1) for at in (box.offsets[dim], box.stops[dim] - 1))
        if all(self.holders(tensor, end) == found for end in ends):
            yield box, found
        else:
            for half in box.halves(dim):
                yield from self._bands(tensor, half, dim)


def _has_ranks(tensor: Sharded) -> bool:
    """Parts that a reader has joined all have rank 0, whatever files they come from."""
    return any(tensor.ranks) or not tensor.inputs


def _input_boxes(tensor: Tensor, box: Box) -> list[tuple[Tensor, Box]]:
    """A reshape asks for whole rows. One that takes a layer out of a stack can be exact."""
    if isinstance(tensor, Reshape) and (added := tensor.base.ndim - tensor.ndim) > 0:
        ones = (1,) * added
        if tensor.base.shape == (*ones, *tensor.shape):
            return [(tensor.base, Box((0,) * added + box.offsets, ones + box.sizes))]
    return list(tensor.input_boxes(box))


def _describe(holders: Holders) -> str:
    ranks = [each for each in holders if isinstance(each, int)]
    texts = [f"rank{'s' * (len(ranks) > 1)} {terminal.ranges(ranks)}"] if ranks else []
    texts += sorted(terminal.printable(each) for each in holders if isinstance(each, str))
    return (
        f"{texts[0]} and {len(texts) - 1} more" if len(texts) > 1 else "".join(texts) or "unknown"
    )


def _index(dims: Sequence[int], spans: Sequence[range]) -> str:
    """A part as Python would index it, such as `[:, 0:4]`."""
    texts = {dim: f"{span.start}:{span.stop}" for dim, span in zip(dims, spans, strict=True)}
    return f"[{', '.join(texts.get(dim, ':') for dim in range(max(dims) + 1))}]" if dims else ""
