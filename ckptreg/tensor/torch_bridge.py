"""torch's memory and dtypes, as sources and arrays of bits. Importing this module imports torch."""

from collections.abc import Iterable
from typing import Any

import torch

from ckptreg.errors import UnsupportedError
from ckptreg.tensor.box import Box
from ckptreg.tensor.dtypes import DType
from ckptreg.tensor.gather import Array, Gatherer, Readable, bits_of, bytes_of
from ckptreg.tensor.source import Memory, Source


class TorchStorage(Source):
    """The memory under a live tensor, on any device."""

    def __init__(self, storage: torch.UntypedStorage) -> None:
        self.data = torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
        self._identity = (storage.device, storage.data_ptr(), storage.nbytes())
        self.size, self.name = storage.nbytes(), f"<tensor on {storage.device}>"
        self.device = storage.device

    def read_into(self, offset: int, buffer: memoryview) -> None:
        if buffer:
            part = self.data[offset : offset + len(buffer)]
            torch.frombuffer(buffer, dtype=torch.uint8).copy_(part)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, TorchStorage) and self._identity == other._identity

    def __hash__(self) -> int:
        return hash(self._identity)

    def __reduce__(self) -> tuple[Any, ...]:
        return Memory, (self.read(), self.name)


def torch_dtype(dtype: DType) -> torch.dtype:
    found = getattr(torch, dtype.name, None)
    if not isinstance(found, torch.dtype):
        raise UnsupportedError(f"torch {torch.__version__} has no dtype {dtype}.")
    return found


def synchronize(devices: Iterable[torch.device]) -> None:
    """Wait for all streams: the engine's threads do not use the caller's."""
    for device in set(devices):
        if device.type != "cpu":
            getattr(torch, device.type).synchronize(*([] if device.type == "mps" else [device]))


def wrap(bits: Array, dtype: DType) -> torch.Tensor:
    """A flat torch tensor over the memory of a contiguous, non-empty array."""
    return torch.frombuffer(bytes_of(bits), dtype=torch_dtype(dtype))


def as_torch(bits: Array, dtype: DType) -> torch.Tensor:
    """A torch tensor with the shape and the memory of a contiguous array."""
    if not bits.size:
        return torch.empty(bits.shape, dtype=torch_dtype(dtype), device="cpu")
    return wrap(bits, dtype).view(bits.shape)


def to_torch(tensor: Readable, gatherer: Gatherer) -> torch.Tensor:
    """Read a lazy tensor into a new torch tensor."""
    out = torch.empty(tensor.shape, dtype=torch_dtype(tensor.dtype), device="cpu")
    if out.numel():
        bits = bits_of(out.view(-1).view(torch.uint8).numpy(), tensor.dtype, tensor.shape)
        gatherer.fill(tensor, Box.whole(tensor.shape), bits)
    return out
