"""What every way of writing asks of its arguments. This module does not import torch."""

from collections.abc import Mapping
from typing import Any

from ckptreg.checkpoint import Checkpoint
from ckptreg.pipeline.convert import RunOptions
from ckptreg.reading.opening import Readable
from ckptreg.tensor import innermost
from ckptreg.tensor.leaves import RankShards

_OF_CONVERT = {"layout", "rules", "transforms", "like", "dry_run", *RunOptions.__annotations__}


def convert_arguments(fmt: str | None, options: Mapping[str, Any]) -> dict[str, Any]:
    """Sort the keywords of `write` into those of `convert` and those of the format's writer."""
    arguments = {key: value for key, value in options.items() if key in _OF_CONVERT}
    of_writer = {key: value for key, value in options.items() if key not in _OF_CONVERT}
    transforms = list(options.get("transforms", ()))
    return {**arguments, "transforms": transforms, "dst_fmt": fmt, "dst_options": of_writer}


def has_rank_shards(checkpoint: Readable) -> bool:
    tensors = checkpoint.tensors() if isinstance(checkpoint, Checkpoint) else ()
    return any(isinstance(innermost(tensor), RankShards) for _, tensor in tensors)
