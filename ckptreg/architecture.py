"""Architectures: what the files of a model family do not say about themselves."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import ClassVar

from ckptreg.state.checkpoint import Checkpoint
from ckptreg.state.layout import Rule


class Architecture(ABC):
    name: ClassVar[str]

    @abstractmethod
    def convention(self, checkpoint: Checkpoint) -> str | None:
        """Which of this family's naming conventions the model's names follow, if any."""

    @abstractmethod
    def split_rules(self, checkpoint: Checkpoint, convention: str) -> Sequence[Rule]:
        """How model parallelism cuts the tensors. Head counts come from the checkpoint's config."""
