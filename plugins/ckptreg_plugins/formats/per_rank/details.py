"""What the reader keeps of a source, so that the writers can save it in the same form."""

from collections.abc import Mapping, Sequence

from attrs import Factory, frozen

from ckptreg.toolkit import Box, Checkpoint, trees
from ckptreg_plugins.formats.per_rank.mesh import Spec
from ckptreg_plugins.formats.per_rank.naming import Part

DETAILS_KEY = "per-rank"

Boxes = Sequence[tuple[Box, int]]
"""A ShardedTensor's shards, each with its holder's rank in the process group."""
Places = Mapping[trees.Path, tuple[tuple[int, ...], Spec | Boxes | None]]


@frozen(kw_only=True)
class SourceDetails:
    parts: tuple[Part, ...] = ()
    places: Places = Factory(dict)
    """The shape and place of each sharded tensor, by its path in `Checkpoint.parts`."""
    devices: tuple[str, ...] = ("cpu",)
    unnamed_dims: int | None = None
    """How many dims the mesh had, if they had no names."""
    portable: bool = False
    slice_lengths: Mapping[object, Sequence[int]] = Factory(dict)
    renumbered: tuple[str, ...] = ()
    """The axes on which each rank counted its layers or experts from zero."""
    empty_groups: bool = False
    """Whether a stage's optimizer had a group without parameters."""
    fsdp_version: object = None
    folder_files: frozenset[str] = frozenset()
    """The side files that lay in verl's subfolder."""

    @staticmethod
    def of(checkpoint: Checkpoint) -> "SourceDetails":
        saved: SourceDetails = checkpoint.envelope.details.get(DETAILS_KEY, SourceDetails())
        return saved
