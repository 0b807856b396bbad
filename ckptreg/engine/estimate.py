"""What a plan would cost, worked out without moving a byte."""

from collections.abc import Sequence

from ckptreg.engine.executor import batched
from ckptreg.engine.machine import resident_bytes
from ckptreg.engine.schedule import Schedule
from ckptreg.engine.settings import Settings
from ckptreg.engine.worker import Step
from ckptreg.plan import Estimate, Plan, PlannedFile
from ckptreg.state.tensor import Derived, Sharded, Tensor, Zeros


class _Nowhere:
    def write(self, name: str, offset: int, data: bytes | memoryview) -> None:
        raise AssertionError("an estimate runs no step")


def estimate(plan: Plan, settings: Settings, steps: Sequence[Step] | None = None) -> Estimate:
    """`steps` are those that a destination would run, if they are not the schedule's own."""
    files = [file for file in plan.files if isinstance(file, PlannedFile)]
    copies = Schedule(files, _Nowhere(), settings.block_bytes).copies
    copied = sum(copy.box.numel * _stored_width(copy.tensor) for copy in copies)
    compared = [side for each in plan.comparisons for side in (each.left, each.right)]
    written = sum(file.size for file in plan.files)
    read = copied + sum(side.numel * _stored_width(side) for side in compared)
    tasks = sum(1 for _ in batched(copies if steps is None else steps, settings.block_bytes))
    return Estimate(
        read_bytes=read + (copied + written if settings.verify else 0),
        write_bytes=written,
        files=len(plan.files),
        tasks=tasks,
        peak_memory=resident_bytes() + settings.buffer_bytes,
    )


def _stored_width(tensor: Tensor) -> int:
    """The bytes that the source has for each element, before any cast."""
    while isinstance(tensor, Derived) or (isinstance(tensor, Sharded) and tensor.pieces):
        tensor = tensor.base if isinstance(tensor, Derived) else tensor.pieces[0].data
    return 0 if isinstance(tensor, Zeros) else tensor.dtype.itemsize
