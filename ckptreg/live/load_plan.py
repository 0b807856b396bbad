"""What a load will do and all that is wrong with it, and the fills that then read into memory."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from attrs import Factory, define, frozen

from ckptreg.checkpoint import Checkpoint
from ckptreg.engine.execution import Rounds
from ckptreg.engine.settings import Settings
from ckptreg.engine.worker import Worker
from ckptreg.errors import OptionError, some
from ckptreg.tensor import Box, Tensor
from ckptreg.tensor.gather import bits_of
from ckptreg.tensor.local_shards import LocalShards
from ckptreg.tensor.torch_bridge import synchronize, torch_dtype, wrap

_SHOWN = 30


@frozen(eq=False)
class Fill:
    """A step that copies `tensor` into `target`, which has its shape and any dtype or strides."""

    tensor: Tensor
    target: torch.Tensor

    @property
    def nbytes(self) -> int:
        return self.tensor.nbytes

    def blocks(self, block_bytes: int) -> Iterator["Fill"]:
        if 0 < self.nbytes <= block_bytes:
            yield Fill(self.tensor, self.target.detach())
            return
        for band in Box.whole(self.tensor.shape).bands(block_bytes // self.tensor.dtype.itemsize):
            yield Fill(self.tensor.region(band), self.target.detach()[band.slices])

    @torch.inference_mode()  # the one mode in which every kind of tensor may be written to
    def run(self, worker: Worker) -> None:
        tensor, target, whole = self.tensor, self.target, Box.whole(self.tensor.shape)
        is_plain = type(target) is torch.Tensor and target.is_cpu and target.is_contiguous()
        if is_plain and target.dtype == torch_dtype(tensor.dtype):
            memory = target.as_strided([tensor.numel], [1]).view(torch.uint8).numpy()
            worker.fill(tensor, whole, bits_of(memory, tensor.dtype, tensor.shape))
        else:
            with worker.load(tensor, whole) as block:
                target.copy_(wrap(block, tensor.dtype).view(tensor.shape))


def fills_of(tensor: Tensor, shards: LocalShards) -> list[Fill]:
    """Return the fills that bring this rank's part of `tensor` into `shards`."""
    if (order := shards.flat_order) is not None:
        tensor = (tensor if list(order) == sorted(order) else tensor.permute(order)).flatten()
    return [Fill(tensor.region(box), view) for box, view in shards.parts if box.numel]


def run_fills(fills: Sequence[Fill], settings: Settings) -> None:
    """Run the fills, and check the CRC32 of each record that they read whole.

    `run_steps` would also read the rest of other records, which are other ranks' shards.
    """
    devices = {fill.target.device for fill in fills}
    synchronize(devices)
    Rounds(settings).run([step for fill in fills for step in fill.blocks(settings.block_bytes)])
    synchronize(devices)


def lossy_casts(fills: Iterable[Fill]) -> set[str]:
    """Describe the casts among `fills` that may round values."""
    casts = {(torch_dtype(fill.tensor.dtype), fill.target.dtype) for fill in fills}
    return {
        f"{saved} to {live}".replace("torch.", "")
        for saved, live in casts
        if saved != live and saved.itemsize >= live.itemsize
    }


@define
class LoadPlan:
    fills: list[Fill] = Factory(list)
    finishers: list[Callable[[], Any]] = Factory(list)
    """These are called once the fills are done."""
    missing: list[str] = Factory(list)
    unexpected: list[str] = Factory(list)
    misshaped: list[str] = Factory(list)
    faults: list[str] = Factory(list)
    """Each fault and each warning is a whole sentence."""
    warnings: list[str] = Factory(list)

    def check_shape(self, label: str, saved: Any, shape: tuple[int, ...]) -> bool:
        """Tell whether `saved` is a tensor of this shape, and record it if it is not."""
        if isinstance(saved, Tensor) and saved.shape == shape:
            return True
        found = saved.shape if isinstance(saved, Tensor) else type(saved).__name__
        self.misshaped.append(f"{label} (saved {found}, wanted {shape})")
        return False

    def fill(self, label: str, saved: Any, shards: LocalShards) -> None:
        if self.check_shape(label, saved, shards.shape):
            self.fills += fills_of(saved, shards)

    def validate(self, checkpoint: Checkpoint, strict: bool) -> None:
        """Raise all faults together. Unless `strict`, missing and unexpected keys only warn."""
        one_sided = _listed("Missing from the checkpoint", self.missing)
        one_sided += _listed("Unexpected in the checkpoint", self.unexpected)
        lines = [*_listed("Mis-shaped", self.misshaped), *dict.fromkeys(self.faults)]
        if strict and one_sided:
            advice = "strict=False loads the rest: what is missing keeps its present values."
            lines = [*one_sided, *lines, advice]
        if lines:
            source = checkpoint.origin.path if checkpoint.origin else "The checkpoint"
            raise OptionError("\n  ".join([f"{source} does not fit. Nothing is changed.", *lines]))
        self.warnings += one_sided


def _listed(title: str, keys: list[str]) -> list[str]:
    return [f"{title}: {some(keys, _SHOWN)}."] if keys else []
