"""Megatron's common dict, which both kinds of checkpoint have, and the steps of both readers."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from attrs import evolve, frozen

from ckptreg import toolkit as kit
from ckptreg.toolkit import Checkpoint, Comparison, Location, Note, Optimizer
from ckptreg_plugins.trainers.megatron import names, remainders
from ckptreg_plugins.trainers.megatron.matching import UnnamedError
from ckptreg_plugins.trainers.megatron.options import NAME, ReadOptions

VERSION = 3.0
RECORD, RECORD_VERSION = "ckptreg", 2
"""Our entry of the common dict, for what Megatron has no place for. Megatron ignores it."""
RECORD_ENTRY = f"{RECORD}/shard_0_1"
"""From version 2, the DCP entry that holds a record which Megatron's unpickler would refuse."""
STRUCTURE = frozenset({"model", "optimizer", "checkpoint_version", "content_metadata", RECORD})
"""The keys of the common dict that are not extra state."""

OptimizerResult = tuple[Optimizer, Sequence[Note], Sequence[Comparison]]


@frozen
class SourceDetails:
    """What the readers remember for the writer."""

    distributed: bool
    """Whether the optimizer was the distributed one."""
    places: Mapping[str, names.Place]
    """Where a torch_dist source stored each tensor and each `_extra_state` entry."""
    sharding: str | None = None
    """The distributed optimizer's sharding form."""
    common_step: bool | None = None
    """Whether a plain optimizer counted steps in each parameter's state, as torch's Adam does."""

    @staticmethod
    def of(checkpoint: Checkpoint) -> "SourceDetails | None":
        return checkpoint.envelope.details.get(NAME)

    def envelope(self, args: Mapping[str, Any]) -> kit.Envelope:
        decoupled = args.get("decoupled_weight_decay")
        return kit.Envelope(decoupled_weight_decay=decoupled, details={NAME: self})


def check_version(common: Mapping[str, Any], folder: Location) -> None:
    if common.get("checkpoint_version", VERSION) < 2:
        raise kit.UnsupportedError(
            f"{folder} has checkpoint_version {common['checkpoint_version']}, whose attention rows "
            "lie otherwise. Load and save it with a newer Megatron first."
        )
    if common.get(RECORD, {}).get("version", 0) > RECORD_VERSION:
        raise kit.UnsupportedError(f"{folder} is from a newer ckptreg. Upgrade.")


def with_optimizer(
    checkpoint: Checkpoint, folder: Location, read: Callable[[], OptimizerResult]
) -> Checkpoint:
    """Add the optimizer from `read`. If it cannot be named, leave it out and keep the weights."""
    try:
        optimizer, notes, comparisons = read()
    except UnnamedError as error:
        message = f"The optimizer state of {folder} cannot be read: {error}."
        return checkpoint.with_notes(Note("dropped", message, about="optimizer"))
    low = remainders.found_in(optimizer, checkpoint.model)
    checkpoint = evolve(
        checkpoint.with_notes(*notes),
        optimizer=optimizer,
        # A tensor without state may be frozen or a buffer: the files do not say which.
        roles=dict.fromkeys(map(str, optimizer.state), kit.Role("trained")),
        comparisons=(*checkpoint.comparisons, *(() if low else comparisons)),
    )
    return remainders.joined(checkpoint, low) if low else checkpoint


def unused_schema(options: ReadOptions, in_buckets: bool) -> list[Note]:
    unused = [] if in_buckets and options.optimizer else ["schema"]
    return kit.unused_options(options, unused, "no optimizer state is read from buckets")
