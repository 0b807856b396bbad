"""Pickles of live state that leave the tensors' memory out, and refer to it by number."""

import io
import pickle
from collections.abc import Callable
from typing import Any

from ckptreg.tensor import Source
from ckptreg.tensor.torch_bridge import TorchStorage


class Pickler(pickle.Pickler):
    def __init__(self) -> None:
        self.stream = io.BytesIO()
        super().__init__(self.stream)
        self.storages: dict[TorchStorage, int] = {}
        """The memory that was left out, and its numbers, in order."""

    def persistent_id(self, node: Any) -> tuple[int, int] | None:
        if type(node) is TorchStorage:
            return self.storages.setdefault(node, len(self.storages)), node.size
        return None


class Unpickler(pickle.Unpickler):
    """Unpickles what the ranks of this job have pickled. It must never be given a file."""

    def __init__(self, data: bytes, memory: Callable[[int, int], Source]) -> None:
        """`memory` gives the source that stands in for a storage, from its number and size."""
        super().__init__(io.BytesIO(data))
        self._memory = memory

    def persistent_load(self, reference: tuple[int, int]) -> Source:
        return self._memory(*reference)
