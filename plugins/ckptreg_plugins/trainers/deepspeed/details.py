"""What the readers remember of a save for the writers."""

from collections.abc import Mapping, Sequence
from typing import Any

from attrs import evolve, frozen

from ckptreg.toolkit import Checkpoint
from ckptreg_plugins.trainers.deepspeed.experts import MAX_GROUP_SIZE
from ckptreg_plugins.trainers.deepspeed.folder import ZERO
from ckptreg_plugins.trainers.deepspeed.partitions import Zero


@frozen
class Pipeline:
    ties: tuple[tuple[str, ...], ...] = ()
    """The tied layers of each stage, in its order. Empty if the files do not show the stages."""
    empty_layers: tuple[int, ...] | None = None
    """The layers that are modules without tensors. None if the files do not show them all."""

    @property
    def last_ties(self) -> tuple[str, ...]:
        return self.ties[-1] if self.ties else ()


@frozen
class Details:
    tag: str
    zero: Zero
    excluded_ties: Mapping[str, str]
    """Each alias that `exclude_frozen_parameters` left behind, and the weight that it took out.

    An alias is listed both with and without its wrapper segments.
    """
    pipeline: Pipeline | None = None
    max_group_size: float = MAX_GROUP_SIZE
    partitioned_momentum: bool = False
    """Whether Muon's momentum was cut as the masters are."""
    param_names: Sequence[str] | None = None
    """The names that the shapes give to a positional optimizer, for a writer that needs some."""
    vocabulary: tuple[str, ...] = ()
    """The matrices whose rows tensor parallelism may have padded."""

    @staticmethod
    def of(checkpoint: Checkpoint) -> "Details | None":
        details: Details | None = checkpoint.envelope.details.get(ZERO.name)
        return details


def excluded_ties(checkpoint: Checkpoint) -> dict[str, str]:
    """The source's excluded ties whose alias is still in the model."""
    ties = details.excluded_ties if (details := Details.of(checkpoint)) else {}
    return {alias: name for alias, name in ties.items() if alias in checkpoint.model}


def with_details(checkpoint: Checkpoint, **changes: Any) -> Checkpoint:
    details = {ZERO.name: evolve(checkpoint.envelope.details[ZERO.name], **changes)}
    return evolve(checkpoint, envelope=evolve(checkpoint.envelope, details=details))


def pipeline_of(checkpoint: Checkpoint) -> Pipeline | None:
    return details.pipeline if (details := Details.of(checkpoint)) else None


def max_group_size(checkpoint: Checkpoint, asked: float | None) -> float:
    details = Details.of(checkpoint)
    return asked or (details.max_group_size if details else MAX_GROUP_SIZE)
