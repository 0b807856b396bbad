"""The executor of a collective write, which runs each step on the rank that holds its bytes."""

from collections.abc import Sequence

from attrs import frozen
from zlib_ng.zlib_ng import crc32

from ckptreg.engine.executors.collective import Collective
from ckptreg.engine.steps import Copy
from ckptreg.engine.worker import Step, Worker
from ckptreg.live.exchange import Exchange, RankMemory
from ckptreg.tensor import Box, Tensor, Window
from ckptreg.tensor.stored_runs import stored_runs


class Owners(Collective):
    def __init__(self, exchange: Exchange) -> None:
        super().__init__(exchange.rank, exchange.size, exchange.all_gather)

    def own_steps(self, steps: Sequence[Step]) -> Sequence[int]:
        owners = [
            _owner(s.tensor, s.box, i) if isinstance(s, Copy) else None for i, s in enumerate(steps)
        ]
        free = [index for index, owner in enumerate(owners) if owner is None]
        mine = [free[index] for index in super().own_steps([steps[index] for index in free])]
        return sorted([*mine, *(index for index, owner in enumerate(owners) if owner == self.rank)])

    def local_step(self, step: Step) -> Step:
        if isinstance(step, Copy) and all(write.box == step.box for write in step.writes):
            data = _in_host_memory(step.tensor, step.box)
            return step if data is None else _DirectWrite(step, data)
        return step


@frozen
class _DirectWrite:
    """A `Copy` whose block is in memory already, and so needs no buffer."""

    copy: Copy
    data: memoryview

    @property
    def nbytes(self) -> int:
        return self.copy.nbytes

    def run(self, worker: Worker) -> list[int]:
        writes = self.copy.writes
        crc = crc32(self.data) if any(write.summed for write in writes) else 0
        for write in writes:
            self.copy.output.write(write.name, write.offset, self.data)
        return [crc if write.summed else 0 for write in writes]


def _in_host_memory(tensor: Tensor, box: Box) -> memoryview | None:
    """Return the bytes of a box, if they lie in order in this rank's host memory."""
    if not (isinstance(tensor, Window) and isinstance(tensor.source, RankMemory)):
        return None
    match stored_runs(tensor, box):
        case [(_, int(offset), int(size))]:
            return tensor.source.view(offset, size)
    return None


def _owner(tensor: Tensor, box: Box, turn: int) -> int | None:
    """Find the rank that holds most of a box. Ranks that hold as much take turns."""
    while parts := list(tensor.input_boxes(box)):
        most = max(part.numel for _, part in parts)
        largest = [pair for pair in parts if pair[1].numel == most]
        tensor, box = largest[turn % len(largest)]
    source = tensor.source if isinstance(tensor, Window) else None
    return source.rank if isinstance(source, RankMemory) else None
