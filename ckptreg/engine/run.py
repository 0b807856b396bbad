"""Executing a plan: claim the destination, compare, write, verify and publish."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from attrs import evolve

from ckptreg.engine.batches import Batch, Batches
from ckptreg.engine.execution import Rounds, executor_of
from ckptreg.engine.identity import PlanDigest, require_unchanged
from ckptreg.engine.record import Job, TaskRecord
from ckptreg.engine.schedule import Schedule
from ckptreg.engine.settings import RESUMABLE, Progress, Settings
from ckptreg.engine.stages import begin_stage
from ckptreg.errors import DestinationError, StorageError
from ckptreg.notes import Note
from ckptreg.plan import Estimate
from ckptreg.storage.location import Location
from ckptreg.storage.staging.destination import Destination, PreviousRun
from ckptreg.storage.staging.output import Output, Receipts
from ckptreg.tensor import Source
from ckptreg.tensor.checked_reads import checked_together
from ckptreg.tensor.overflow import Overflows, add_overflows, overflow_notes
from ckptreg.wording import for_caller

_SAVED = ("notes", "replaced", "sizes", "all_overflows")
"""What the record keeps for the report of a resumed run."""


class Checks(NamedTuple):
    """The caller's checks of a run. Each may raise to stop it."""

    compare: Callable[[Settings], list[Note]] = lambda settings: []
    """Compares source tensors before anything is written."""
    verify: Callable[[Location, Settings], list[Note]] | None = None
    """Reads the output back before it is published."""
    allow: Callable[[Sequence[Note]], None] = lambda notes: None
    """Is shown the notes as they arise."""
    nbytes: int = 0
    """The work of these checks, for the progress bar."""


class Result(NamedTuple):
    notes: Sequence[Note]
    replaced: Sequence[str]
    """The old files that were replaced or deleted."""
    sizes: Mapping[str, int]
    """The sizes of the files that callbacks made."""
    estimate: Estimate | None = None
    """The cost, if this was a dry run."""


class Run:
    """With a collective executor, every process makes a run, and only the leader's has effects."""

    def __init__(
        self,
        destination: Destination,
        sources: Mapping[str, Source],
        settings: Settings,
        checks: Checks,
    ) -> None:
        self._destination, self._checks = destination, checks
        self._settings, self._executor = settings, executor_of(settings)
        self._plan = destination.request.plan
        self._batches = Batches(self._plan)
        self._digest = PlanDigest(self._plan, sources)
        self._job: Job | None = None  # only the leader has one, once it goes to claim
        self._resumable = False  # whether the staging holds work that a later run could take up

    def execute(self) -> Result:
        self._agree()
        try:
            previous = self._executor.once(self._claim)
        except BaseException:
            self._release(self._resumable)  # a refused run does not cost another's work
            raise
        total = sum(file.size for file in self._plan.files) + self._checks.nbytes
        begin_stage("Preparing", total)
        progress = self._settings.progress if self._executor.leads else None
        meter = _Meter(progress, total) if progress else None
        try:
            result = self._write(previous, evolve(self._settings, progress=meter))
        except BaseException as error:
            interrupted = isinstance(error, StorageError) or not isinstance(error, Exception)
            if keep := interrupted and self._resumable:
                error.add_note(for_caller(RESUMABLE))
            self._release(keep)
            raise
        self._release(keep=False)
        if meter:
            meter.finish()
        return result

    def _agree(self) -> None:
        """Plan, measure and digest every file, and require the same of all processes."""
        settings, digest = self._settings, self._digest
        self._batches.map(digest.add)
        agreed = digest.outline, digest.provenance, settings.verify, settings.resume
        self._executor.require_same("the plan", agreed)

    def _claim(self) -> PreviousRun:
        """Identify this job, and find what is done of it."""
        digest = self._digest
        self._job = Job(digest.outline, digest.for_resuming(), self._settings.block_bytes)
        self._resumable = True  # a failure to read the record must not cost its work
        previous = self._destination.claim()
        self._resumable = _has_work(previous)
        if not self._resumes(self._job, previous):
            previous = PreviousRun()
        if not previous.published:
            self._destination.check()
        return previous

    def _resumes(self, job: Job, previous: PreviousRun) -> bool:
        if not (self._settings.resume and previous.entries):
            return False
        if why := job.mismatch(previous.entries[0]):
            if not self._resumable:
                return False
            raise DestinationError(
                f"Cannot resume writing {self._destination.request.location}: {why}. "
                "Leave out --resume to discard the finished work and start again."
            )
        self._settings.with_block(previous.entries[0]["block_bytes"])  # if the budget allows it
        return True

    def _write(self, previous: PreviousRun, settings: Settings) -> Result:
        destination, once, entries = self._destination, self._executor.once, previous.entries
        compare, verify, allow, _ = self._checks
        if entries:  # the steps must be cut as they were
            settings = settings.with_block(entries[0]["block_bytes"])
        self._resumable = _has_work(previous)
        saved = {key: entry[key] for entry in entries for key in _SAVED if key in entry}
        notes = [Note(*note) for note in saved.get("notes", ())]
        if previous.published:
            notes += overflow_notes(saved.get("all_overflows", {}))
            notes += verify(destination.request.location, settings) if verify else []
            return Result(notes, saved.get("replaced", ()), saved.get("sizes", {}))

        output = once(lambda: self._stage(resume=bool(entries)))
        destination.replaced.update(saved.get("replaced", ()))
        if "notes" not in saved:
            begin_stage("Comparing replicas")
            notes = compare(settings)
            found = [[note.kind, note.message] for note in notes]
            self._save({"notes": found, "replaced": sorted(destination.replaced)})
        allow(notes)
        record = TaskRecord(entries, self._save)
        begin_stage("Writing")
        receipts = self._write_files(output, settings, record)
        allow(overflow_notes(record.overflows))
        sizes, overflows = once(lambda: self._finish(receipts, record.overflows))
        notes += overflow_notes(overflows)
        allow(notes)
        if verify:
            begin_stage("Verifying")
            notes += verify(once(destination.preview), settings)
        begin_stage("Publishing")
        return Result(notes, once(self._publish), sizes)

    def _stage(self, resume: bool) -> Output:
        assert self._job
        self._destination.stage(resume)
        if not resume:
            self._destination.record(self._job.entry())
        return self._destination.output()

    def _save(self, entry: dict[str, Any]) -> None:
        """A job that cannot be resumed records no work, so that the next run starts afresh."""
        if self._job and self._job.provenance:
            self._destination.record(entry)
            self._resumable |= "round" in entry  # a finished task

    def _write_files(self, output: Output, settings: Settings, record: TaskRecord) -> Receipts:
        rounds, receipts = Rounds(settings, record), Receipts()

        def write(batch: Batch) -> None:
            receipts.update(Schedule(batch, output, settings.block_bytes).execute(rounds.run))

        self._batches.map(write, last_pass=True)
        rounds.finish()
        return receipts

    def _finish(self, receipts: Receipts, earlier: Overflows) -> tuple[dict[str, int], Overflows]:
        """Run the callbacks. Return their files' sizes, and the overflows of the whole run."""
        with checked_together() as overflows:
            sizes = self._destination.finish(receipts)
        add_overflows(overflows, earlier)
        if sizes or overflows:
            self._save({"sizes": sizes, "all_overflows": overflows})
        return sizes, overflows

    def _publish(self) -> list[str]:
        # Each read checks its own file. This finds one that changed after its last read.
        self._destination.request.location.map(require_unchanged, self._digest.stored.values())
        self._destination.publish()
        return sorted(self._destination.replaced)

    def _release(self, keep: bool) -> None:
        if self._job:
            self._destination.release(keep)


def _has_work(previous: PreviousRun) -> bool:
    return len(previous.entries) > 1 and not previous.published


class _Meter:
    """Joins the progress of each round, from nothing to its own total, into that of the run."""

    def __init__(self, progress: Progress, total: int) -> None:
        self._progress, self._total, self._before = progress, total, 0

    def __call__(self, done: int, total: int) -> None:
        self._total = max(self._total, self._before + total)
        self._progress(self._before + done, self._total)
        if done == total:
            self._before += total

    def finish(self) -> None:
        if self._before < self._total:
            self._progress(self._total, self._total)
