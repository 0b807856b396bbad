"""What a place that holds files must offer for reading."""

from abc import ABC, abstractmethod
from typing import Literal

from ckptreg.state.source import Source


class Store(ABC):
    __slots__ = ()

    concurrency = 1
    """How many small requests are worth having in flight."""

    @abstractmethod
    def kind(self, path: str) -> Literal["file", "folder"] | None:
        """What is at `path`, following links."""

    @abstractmethod
    def names(self, path: str) -> list[str]:
        """The entries of a folder, in any order."""

    @abstractmethod
    def open(self, path: str) -> Source:
        """The file as it is now. Reading it after it has changed is an error."""
