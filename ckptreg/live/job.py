"""What every entry point needs of the calling job: its ranks, and the checkpoint that it names."""

import warnings
from collections.abc import Iterable, Mapping
from typing import Any

import torch
import torch.distributed as dist

from ckptreg.checkpoint import Checkpoint, rank_keys, trees
from ckptreg.engine.executors.collective import Collective
from ckptreg.engine.settings import Settings
from ckptreg.errors import OptionError, some
from ckptreg.layout import Rule
from ckptreg.reading.opening import Readable, open_checkpoint
from ckptreg.reading.rules import load_rules
from ckptreg.tensor import Shape
from ckptreg.verify.scans import run_comparisons

Loadable = Readable | Mapping[Any, Any]
"""A path, a `Checkpoint` or a state dict."""

NOT_IN_GROUP = "This rank is not in the group that it was given."


def is_distributed() -> bool:
    return dist.is_available() and dist.is_initialized()


def ranks_of(group: Any, no_dist: bool = False) -> Collective:
    """Return the ranks that share their errors: the group's, the world's, or this one alone."""
    if no_dist or not is_distributed():
        return Collective(0, 1, lambda item: [item])
    if dist.get_rank(group) < 0:
        raise OptionError(NOT_IN_GROUP)
    return Collective.of_group(group)


def device_of(kind: str) -> torch.device:
    """Return this rank's device of a type."""
    if kind == "cpu":
        return torch.device(kind)
    return torch.device(kind, getattr(torch, kind).current_device())


def device_types(group: Any) -> list[str]:
    """List the device types whose tensors a process group can send."""
    # gloo takes CUDA tensors too, but only by way of the CPU.
    if isinstance(group, dist.ProcessGroupGloo) or str(dist.get_backend(group)) == "gloo":
        return ["cpu"]
    return [pair.partition(":")[0] for pair in dist.get_backend_config(group).split(",")]


def open_on_ranks(
    source: Loadable,
    options: Mapping[str, Any],
    ranks: Collective,
    settings: Settings,
    shapes: Mapping[str, Shape] | None = None,
) -> Checkpoint:
    """Open a checkpoint, and run this rank's part of the reader's fatal comparisons.

    `shapes` tell how to join tensor-parallel parts, where neither files nor rules do.
    """
    options = dict(options)
    if isinstance(source, Mapping):
        return Checkpoint.from_state_dict(source, **options)
    by_shape = (Rule(name, shape=shape, exact=True) for name, shape in (shapes or {}).items())
    rules = (*load_rules(options.pop("rules", ())), *by_shape)
    checkpoint = open_checkpoint(source, options.pop("fmt", None), options, rules)
    fatal = [comparison for comparison in checkpoint.comparisons if comparison.fatal]
    run_comparisons(fatal[ranks.rank :: ranks.size], settings)
    return checkpoint


def extra_of_rank(checkpoint: Checkpoint, ranks: Collective, warnings: list[str]) -> dict[Any, Any]:
    """Return the extra state, with what this rank saved for itself.

    Every rank gets all the keys that have a rank's number in them: only the job knows its own.
    """
    found, saved = rank_keys.find_series(checkpoint.rank_state)
    extra = rank_keys.pooled(checkpoint.extra, found)
    if len(saved) == ranks.size:
        return trees.merged(extra, saved[ranks.rank])
    if any(saved):
        warnings.append(
            f"The world size goes from {len(saved)} to {ranks.size}, so every rank gets "
            f"rank 0's own state: {some(saved[0])}."
        )
    return trees.merged(extra, saved[0] if saved else {})


def warn(messages: Iterable[str]) -> None:
    """Issue each warning once. Only entry points call this, so warnings point at their caller."""
    for message in dict.fromkeys(messages):
        warnings.warn(message, stacklevel=3)
