"""Expanding a plan's lazy files in batches, so that planning memory does not grow with the output.

The engine passes over the batches twice: to validate, measure and digest the files before anything
is written, and then to write them. The first batch is kept in between, so a plan that fits in one
is planned once. Only the files of one batch share the read of a tensor, so batches are large.
A file with a table of segments stays a table until it is scheduled.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import TypeVar

from ckptreg.errors import PluginError
from ckptreg.plan import Checksum, Plan, PlannedFile, Segment

T = TypeVar("T")
Batch = list[PlannedFile]

# Every rank and every resumed run must cut the same batches, so no setting changes this.
BATCH_BYTES = 256 << 20
_SEGMENT_BYTES = 256  # about the memory that a segment takes, with its part of the steps


class Batches:
    def __init__(self, plan: Plan) -> None:
        files = [file for file in plan.files if isinstance(file, PlannedFile)]
        lazy = (file for file in files if file.is_lazy)
        # The other files are in memory anyway, and a checksum in one may cover another's tensors.
        self._first = [file for file in files if not file.is_lazy]
        _require_summed_tensors(self._first)
        self._first += _next_batch(lazy)
        self._rest = list(lazy)

    def map(self, function: Callable[[Batch], T], last_pass: bool = False) -> list[T]:
        """Call `function` on each batch, and let it go. The first stays until `last_pass`."""
        results = [function(self._first)]
        if last_pass:
            del self._first
        return [*results, *map(function, iter(partial(_next_batch, iter(self._rest)), []))]


def _next_batch(files: Iterator[PlannedFile]) -> Batch:
    batch, held = [], 0
    for file in files:
        if file.table:
            counts = Counter(file.table.frames)
            held += sum(_memory(frame.segments) * count for frame, count in counts.items())
        else:
            file = file.expanded()
            _require_summed_tensors([file])  # where a batch ends must not decide what is valid
            held += _memory(file.segments)
        batch.append(file)
        if held >= BATCH_BYTES:
            break
    return batch


def _memory(segments: Sequence[Segment]) -> int:
    literal = sum([len(segment) for segment in segments if type(segment) is bytes])
    return literal + _SEGMENT_BYTES * len(segments)


def _require_summed_tensors(files: Batch) -> None:
    """Refuse a checksum of a tensor that is not a segment of one of these files."""
    segments = [segment for file in files for segment in file.segments]
    checksums = (segment for segment in segments if isinstance(segment, Checksum))
    summed = {id(part): part for each in checksums for part in each.parts}
    for stray in map(summed.get, summed.keys() - map(id, segments)):
        if not isinstance(stray, bytes):
            raise PluginError(
                f"The plan has a checksum of a {stray!s} that is in no file. "
                "A lazy file's checksums and tensors must be its own."
            )
