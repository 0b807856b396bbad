"""What a conversion has to tell its user."""

from typing import Literal

from attrs import frozen

from ckptreg.state.tensor import Tensor

Part = Literal["optimizer", "extra", "rank-state"]
"""What can be left out of a checkpoint as a whole."""


@frozen
class Note:
    """A line of the report.

    `dropped` names input that the output lacks, and `warning` a doubt about what it holds;
    `strict` refuses both. `info` is a choice or a change that was asked for or loses nothing.
    """

    kind: Literal["info", "warning", "dropped"]
    message: str
    unless_format: str | None = None
    """A target format for which the note does not hold."""
    about: Part | None = None
    """A part that takes the note with it when it is left out."""


@frozen
class Comparison:
    """Two tensors that ought to hold the same bits. The engine finds out while it converts."""

    left: Tensor
    right: Tensor
    problem: str
    """What it means if they differ, as a sentence without its full stop."""
    fatal: bool = False
    """Whether a difference stops the conversion. If not, it is a warning."""
