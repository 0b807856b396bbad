"""Copying a job's state into host memory, so that training can go on while the copy is written."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import numpy as np
import torch

from ckptreg.tensor.torch_bridge import TorchStorage, synchronize

_ALIGNMENT = 64
_HEADROOM = 64  # a 64th more, so that a data loader's state may grow without a new buffer
_PORTABLE = 1  # cudaHostRegisterPortable: the memory counts as pinned for every device
_cuda: Any = torch.cuda  # its streams and its runtime have no annotations


class StagingBuffer:
    """One block of memory that is kept between writes. New pages cost more than the copy does."""

    def __init__(self) -> None:
        self._memory, self._is_pinned = np.empty(0, np.uint8), False

    @torch.inference_mode()  # the one mode in which every kind of tensor may be written to
    def copies_of(self, storages: Sequence[TorchStorage]) -> list[torch.Tensor]:
        """Copy the storages' bytes, over the copies that the last call made."""
        starts = [0, *accumulate(each.size + -each.size % _ALIGNMENT for each in storages)]
        devices = {each.device for each in storages}
        streams = {each: _cuda.Stream(each) for each in devices if each.type == "cuda"}
        self._reserve(starts.pop(), pinned=bool(streams))
        synchronize(devices)  # the optimizer's step may still be running, on any stream
        copies = []
        try:
            for storage, start in zip(storages, starts, strict=True):
                copies.append(copy := torch.from_numpy(self._memory[start : start + storage.size]))
                if storage.device in streams:
                    with _cuda.stream(streams[storage.device]):
                        copy.copy_(storage.data, non_blocking=True)
                else:
                    copy.copy_(storage.data)
        finally:
            for stream in streams.values():
                stream.synchronize()
        return copies

    def _reserve(self, size: int, pinned: bool) -> None:
        if size > self._memory.size:
            if self._is_pinned:
                unpinned = _cuda.cudart().cudaHostUnregister(self._memory.ctypes.data)
                _cuda.check_error(int(unpinned))
            self._is_pinned = False
            self._memory = np.empty(size + size // _HEADROOM, np.uint8)
        if pinned and size and not self._is_pinned:
            # It is pinned in place, as torch's stager does: `pin_memory=True` rounds each size up
            # to a power of two, and never gives the memory back.
            region = self._memory.ctypes.data, self._memory.size
            _cuda.check_error(int(_cuda.cudart().cudaHostRegister(*region, _PORTABLE)))
            self._is_pinned = True
