"""Workers, and the steps that they run."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

from zlib_ng.zlib_ng import crc32

from ckptreg.engine.overflow import Overflows, add_overflows, overflowing
from ckptreg.errors import DamagedError
from ckptreg.state.box import Box
from ckptreg.state.elementwise import Cast
from ckptreg.state.gather import Array, Gatherer
from ckptreg.state.source import Extent, Source
from ckptreg.state.tensor import Elementwise


class Step(Protocol):
    """Work on at most one block. It is plain data, and can be run anywhere, or again."""

    @property
    def nbytes(self) -> int:
        """Its share of the progress bar."""

    def run(self, worker: "Worker") -> Any: ...


Task = Sequence[Step]
"""Steps that are handed over together, so that tiny ones do not each pay for it."""


class RecordPart(NamedTuple):
    """Part of a record that has a checksum, as it was read."""

    record: Extent
    offset: int
    size: int
    crc32: int


class Outcome(NamedTuple):
    results: list[Any]
    """One for each step."""
    record_parts: list[RecordPart]
    overflows: Overflows


class Worker(Gatherer):
    """One thread's buffers. It sums what it reads, so that corruption is not passed on."""

    def __init__(self, block_bytes: int) -> None:
        super().__init__(block_bytes)
        self._record_parts: list[RecordPart] = []
        self._overflows: Overflows = {}

    def read(self, source: Source, offset: int, buffer: memoryview) -> None:
        source.read_into(offset, buffer)
        if isinstance(source, Extent) and source.crc32:
            if len(buffer) == source.size:
                require_crc32(source, crc32(buffer))
            else:
                self._record_parts.append(RecordPart(source, offset, len(buffer), crc32(buffer)))

    def apply(self, tensor: Elementwise, box: Box, values: Array, out: Array) -> None:
        tensor.apply(values, out)
        if isinstance(tensor, Cast) and tensor.label:
            add_overflows(self._overflows, {tensor.label: overflowing(tensor, box, values, out)})

    def run(self, task: Task) -> Outcome:
        self._record_parts, self._overflows = [], {}
        return Outcome([step.run(self) for step in task], self._record_parts, self._overflows)


def require_crc32(record: Extent, found: int) -> None:
    if found != record.crc32:
        raise DamagedError(
            f"{record.name} is corrupt: its CRC32 is {found:08x}, and {record.crc32:08x} was saved."
        )
