"""The driver for all work that only reads tensors: comparing, hashing and counting.

A conversion stops at the first bad checksum. `check`, `diff` and `digest` go on to the end, and
list each fault with the tensors that it affects.
"""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Literal, NamedTuple

from attrs import evolve, field, frozen

from ckptreg.engine.execution import run_steps
from ckptreg.engine.settings import Settings
from ckptreg.engine.worker import Step, Worker
from ckptreg.errors import CkptregError, DamagedError, NotFoundError, some
from ckptreg.notes import Fault, FaultKind
from ckptreg.tensor import Box, Extent, Tensor
from ckptreg.tensor.checksums import RecordChecksums, RecordPart


@frozen
class Scan(ABC):
    """A question about a tensor's values, which is answered box by box.

    Scans that ask the same of the very same tensors are equal, so a tied weight is read once.
    """

    tensor: Tensor = field(eq=id)
    label: str = field(default="", eq=False, kw_only=True)
    """What messages call the tensor."""

    def boxes(self, block_bytes: int) -> Iterable[Box]:
        return Box.whole(self.tensor.shape).bands(block_bytes // self.tensor.dtype.itemsize)

    @abstractmethod
    def read(self, worker: Worker, box: Box) -> Any:
        """Answer the question for one box."""

    def combine(self, answers: list[Any]) -> Any:
        """Make the scan's result from the answers of the boxes that could be read, in order."""
        return answers


class ScanResults(NamedTuple):
    results: dict[Scan, Any]
    faults: list[Fault]


def run_scans(
    scans: Iterable[Scan],
    settings: Settings,
    collect: Literal["nothing", "checksums", "everything"] = "nothing",
) -> ScanResults:
    """Run each distinct scan once, in one pass over the data.

    `collect` says which damage is listed among the faults. Other damage is raised. With
    `everything`, each record that is touched is also read to its end, so that it can be checked.
    """
    answers: dict[Scan, list[Any]] = {scan: [] for scan in scans}
    block_bytes = settings.block_bytes
    steps = [_ScanStep(scan, box) for scan in answers for box in scan.boxes(block_bytes)]
    log = _FaultLog(thorough=collect == "everything")
    if collect == "nothing":
        outcomes = run_steps(steps, settings)
    else:
        outcomes = log.run(steps, settings)
        log.run(log.gaps(block_bytes), evolve(settings, progress=None))
    for step, outcome in zip(steps, outcomes, strict=True):
        if not isinstance(outcome, CkptregError):
            answers[step.scan].append(outcome)
    return ScanResults({scan: scan.combine(each) for scan, each in answers.items()}, log.faults())


@frozen
class _ScanStep:
    scan: Scan
    box: Box

    @property
    def nbytes(self) -> int:
        return self.box.numel * self.scan.tensor.dtype.itemsize

    def run(self, worker: Worker) -> Any:
        return self.scan.read(worker, self.box)


class _RecordingWorker(Worker):
    """Borrows a worker's buffers, and records the checksums of one step without checking them."""

    def __init__(self, worker: Worker) -> None:
        super().__init__(worker.scratch_bytes)
        self._spare = worker._spare

    def note_sum(self, part: RecordPart) -> None:
        self.record_parts.append(part)


@frozen
class _RecordedStep:
    """A step that returns its result or its error, and the checksums of what it read."""

    step: Step

    @property
    def nbytes(self) -> int:
        return self.step.nbytes

    def run(self, worker: Worker) -> tuple[Any, list[RecordPart]]:
        recorder = _RecordingWorker(worker)
        try:
            return self.step.run(recorder), recorder.record_parts
        except (DamagedError, NotFoundError) as error:
            return error, []


class _FaultLog:
    """Runs steps past damage, and remembers which tensors each fault affects."""

    def __init__(self, thorough: bool) -> None:
        self._thorough = thorough
        self._checksums: dict[Extent, RecordChecksums] = defaultdict(RecordChecksums)
        self._corrupt: dict[Extent, str] = {}
        self._labels: dict[Extent, list[str]] = defaultdict(list)
        self._unreadable: dict[str, list[str]] = defaultdict(list)

    def run(self, steps: Sequence[Step], settings: Settings) -> list[Any]:
        """Return each step's result, or the error that kept it from reading."""
        outcomes = run_steps(list(map(_RecordedStep, steps)), settings)
        for step, (result, parts) in zip(steps, outcomes, strict=True):
            label = step.scan.label if isinstance(step, _ScanStep) else ""
            for part in parts:
                self._labels[part.record].append(label)
                with self._checking(part.record) as checksums:
                    checksums.add([part])
            if isinstance(result, CkptregError):
                if not self._thorough:
                    raise result
                self._unreadable[str(result)].append(label)
        return [result for result, _ in outcomes]

    def gaps(self, block_bytes: int) -> list[Step]:
        """Return the steps that read the rest of the records that are still to be checked."""
        steps: list[Step] = []
        for record in [record for record in self._checksums if record not in self._corrupt]:
            with self._checking(record) as checksums:
                steps += checksums.gaps(block_bytes, however_long=self._thorough)
        return steps

    def faults(self) -> list[Fault]:
        return [
            *(_fault("unreadable", text, labels) for text, labels in self._unreadable.items()),
            *(_fault("checksum", text, self._labels[key]) for key, text in self._corrupt.items()),
        ]

    @contextmanager
    def _checking(self, record: Extent) -> Iterator[RecordChecksums]:
        try:
            yield self._checksums[record]
        except DamagedError as error:
            self._corrupt[record] = str(error)


def _fault(kind: FaultKind, message: str, labels: Iterable[str]) -> Fault:
    labels = tuple(dict.fromkeys(filter(None, labels)))
    return Fault(kind, f"{message} It affects {some(labels)}." if labels else message, labels)
