"""The common dict, which both kinds of checkpoint have, and what the two readers share."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from attrs import evolve, frozen

from ckptreg import toolkit as kit
from ckptreg.toolkit import Checkpoint, Comparison, Location, Note, Optimizer
from ckptreg_plugins.megatron import names
from ckptreg_plugins.megatron.formats import NAME
from ckptreg_plugins.megatron.groups import UnnamedError

VERSION = 3.0
RECORD, RECORD_VERSION = "ckptreg", 1
"""Our entry of the common dict, for what Megatron has no place for. Megatron ignores it."""
STRUCTURE = frozenset({"model", "optimizer", "checkpoint_version", "content_metadata", RECORD})

Named = tuple[Optimizer, Sequence[Note], Sequence[Comparison]]


@frozen
class Saved:
    """What the readers remember for the writer."""

    distributed: bool
    """Whether the optimizer was the distributed one."""
    places: Mapping[str, names.Place]
    """Those of a torch_dist source: of its tensors, and of its `_extra_state` entries."""

    @staticmethod
    def of(checkpoint: Checkpoint) -> "Saved | None":
        saved: Saved | None = checkpoint.envelope.details.get(NAME)
        return saved


def check_version(common: Mapping[str, Any], folder: Location) -> None:
    if common.get("checkpoint_version", VERSION) < 2:
        raise kit.UnsupportedError(
            f"{folder} has checkpoint_version {common['checkpoint_version']}, whose attention rows "
            "lie otherwise. Load and save it with a newer Megatron first."
        )
    if common.get(RECORD, {}).get("version", 0) > RECORD_VERSION:
        raise kit.UnsupportedError(f"{folder} is from a newer ckptreg. Upgrade.")


def with_optimizer(
    checkpoint: Checkpoint, folder: Location, named: Callable[[], Named]
) -> Checkpoint:
    """State that cannot be named is left out, so that the weights still convert."""
    try:
        optimizer, notes, comparisons = named()
    except UnnamedError as error:
        message = f"The optimizer state of {folder} cannot be read: {error}."
        note = Note("dropped", message, about="optimizer")
        return evolve(checkpoint, notes=(*checkpoint.notes, note))
    return evolve(
        checkpoint,
        optimizer=optimizer,
        notes=(*checkpoint.notes, *notes),
        comparisons=(*checkpoint.comparisons, *comparisons),
    )
