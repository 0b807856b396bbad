"""A table of a model's tensors, in which repeated layers and experts are folded into one row."""

import re
from collections.abc import Mapping

from ckptreg.cli import terminal
from ckptreg.tensor import Tensor

# The number of a layer or an expert, as in `layers.0` or Flax's `layers_0`, but not that of `fc1`.
_INDEX = re.compile(r"(?:^|(?<=\.)|(?<=layers_)|(?<=layer_)|(?<=block_))([0-9]{1,9})(?=\.|$)")
_ROWS_SHOWN = 48


def say_layers(model: Mapping[str, Tensor]) -> None:
    groups: dict[object, list[str]] = {}
    for name, tensor in model.items():
        key = *_INDEX.split(name)[::2], tensor.dtype.name, tensor.shape
        groups.setdefault(key, []).append(name)
    listed = list(groups.values())
    rows = [_row(names, model[names[0]]) for names in listed[:_ROWS_SHOWN]]
    heads = "tensor", "count", "dtype", "shape", "split" if any(row[-1] for row in rows) else ""
    terminal.say_table([heads, *rows])
    if left := sum(map(len, listed[_ROWS_SHOWN:])):
        terminal.say(f"... and {terminal.counted(left, 'more tensor')}. --tensors lists them all.")


def _row(names: list[str], first: Tensor) -> tuple[object, ...]:
    pieces = zip(*map(_INDEX.split, names), strict=True)
    name = "".join(
        each[0] if len(set(each)) == 1 else f"{{{terminal.ranges(map(int, each))}}}"
        for each in pieces
    )
    shards = [shard for shard in first.shards if shard.box.numel]
    # Parts that one rank holds were joined by the reader, and are no split.
    starts = [shard.box.offsets for shard in shards] if len({s.rank for s in shards}) > 1 else []
    counts = enumerate(len(set(each)) for each in zip(*starts, strict=True))
    split = ", ".join(f"dim {dim} in {count}" for dim, count in counts if count > 1)
    return name, len(names), first.dtype.name, first.shape, split
