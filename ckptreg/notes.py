"""Diagnostics: the notes of a report, and the faults that `check` finds."""

from collections.abc import Iterable
from typing import Literal

from attrs import field, frozen

from ckptreg.wording import for_caller

Part = Literal["optimizer", "extra", "rank-state"]
"""What can be left out of a checkpoint as a whole."""
PART_OF_LABEL = {"optim": "optimizer", "rank_state": "rank-state"}
"""The parts that labels spell in another way. Users may type either."""


def _worded(message: str) -> str:
    return for_caller(str(message))


@frozen
class Note:
    """A line of the report.

    `dropped` names input that the output lacks, and `warning` a doubt about what it holds;
    `strict` refuses both. `info` is a choice or a change that was asked for or loses nothing.
    """

    kind: Literal["info", "warning", "dropped"]
    message: str = field(converter=_worded)
    unless_format: str | None = None
    """A target format for which the note does not hold."""
    about: Part | None = None
    """A part that takes the note with it when it is left out."""
    is_fault: bool = False
    """Whether it shows damage that a conversion can live with. `check` lists it as a fault."""


def warnings_in(notes: Iterable[Note]) -> list[str]:
    """The messages that `strict` refuses."""
    return [note.message for note in notes if note.kind != "info"]


FaultKind = Literal[
    "unreadable",
    "checksum",
    "replicas",
    "tie",
    "master",
    "not-finite",
    "inconsistent",
    "no-weights",
]


@frozen
class Fault:
    kind: FaultKind
    message: str = field(converter=_worded)
    tensors: tuple[str, ...] = ()
    """The labels of those that it touches, where they are known."""
