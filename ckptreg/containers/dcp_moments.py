"""torchao's moments in DCP, which lists them as float tensors and pickles each chunk's object."""

import re
from collections.abc import Mapping
from typing import Any

from attrs import evolve

from ckptreg.checkpoint.block_moments import BlockMoment
from ckptreg.containers.dcp_items import TensorItem, load_item
from ckptreg.tensor import Tensor

_LEARNING_RATE = re.compile(r"param_groups\..*\.lr$")
_MOMENT = re.compile(r"\.(exp_avg|exp_avg_sq|max_exp_avg_sq)$")


def with_moment_records(entries: Mapping[str, Any]) -> Mapping[str, Any]:
    """Put torchao's record of the whole moment in place of each such tensor.

    Only the chunks show this. They are looked at if a learning rate is a tensor, as torchao's is.
    """
    if not any(
        k.endswith(".lr") and _LEARNING_RATE.search(k) and isinstance(v, Tensor)
        for k, v in entries.items()
    ):
        return entries
    return {
        key: _record(key, value) if isinstance(value, Tensor) and _MOMENT.search(key) else value
        for key, value in entries.items()
    }


def _record(key: str, tensor: Tensor) -> Any:
    shards = (shard for shard in tensor.shards if shard.box.numel)
    if (first := next(shards, None)) is None or not _moment(key, first.data):
        return tensor
    parts = [evolve(s, data=_moment(key, s.data) or s.data) for s in (first, *shards)]
    return BlockMoment.joined(tensor.shape, parts, key).record


def _moment(key: str, item: Tensor) -> BlockMoment | None:
    if not isinstance(item, TensorItem) or (
        item.file.read(item.offset, 2) != b"PK" and not item.zstd
    ):
        return None
    return BlockMoment.of(load_item(key, item.file, item.offset, item.length, item.zstd), key)
