"""Carrying out a plan: claim, compare, write, verify, publish."""

from collections.abc import Callable, Mapping, Sequence
from itertools import count
from typing import Any

from ckptreg.engine import identity
from ckptreg.engine.destination import Destination, Leftover
from ckptreg.engine.executor import executor_of, run_steps
from ckptreg.engine.overflow import Overflows, add_overflows, overflow_notes
from ckptreg.engine.record import Job, RoundRecord
from ckptreg.engine.settings import RESUMABLE, Settings
from ckptreg.errors import DestinationError, StorageError
from ckptreg.state.notes import Note
from ckptreg.state.source import Source
from ckptreg.storage.location import Location

Compare = Callable[[Settings], list[Note]]
Verify = Callable[[Location, Settings], list[Note]]
Vet = Callable[[Sequence[Note]], None]


class Run:
    """With a collective executor, every process makes one and only the leader's has effects."""

    def __init__(self, destination: Destination, sources: Mapping[str, Source]) -> None:
        self._destination, self._sources = destination, sources
        self._settings = destination.order.settings
        self._executor = executor_of(self._settings)
        self._claimed = False
        self._resumable = False  # whether the staging holds work that a later run could take up

    def carry_out(self, compare: Compare, verify: Verify | None, vet: Vet) -> list[Note]:
        """The notes that `compare` and `verify` give. They, or `vet`, raise to stop the run."""
        try:
            job, leftover = self._claim()
        except BaseException:
            self._release(self._resumable)  # a refused run does not cost another's work
            raise
        try:
            notes = self._write(job, leftover, compare, verify, vet)
        except BaseException as error:
            interrupted = isinstance(error, StorageError) or not isinstance(error, Exception)
            if keep := interrupted and self._resumable:
                error.add_note(RESUMABLE)
            self._release(keep)
            raise
        self._release(keep=False)
        return notes

    def _claim(self) -> tuple[Job, Leftover]:
        """This job, and what is done of it."""
        plan, settings = self._destination.order.plan, self._settings
        digests = identity.outline(plan), identity.provenance(plan, self._sources)
        self._executor.agree("the plan", (digests, settings.verify, settings.resume))

        job = Job(*digests, settings.block_bytes)

        def claim() -> Leftover:
            self._claimed = True
            leftover = self._destination.claim()
            self._resumable = len(leftover.entries) > 1 and not leftover.published
            leftover = self._taken_up(job, leftover)
            if not leftover.published:
                self._destination.check()
            return leftover

        return job, self._executor.once(claim)

    def _taken_up(self, job: Job, leftover: Leftover) -> Leftover:
        if not (self._settings.resume and leftover.entries):
            return Leftover()
        if why := job.obstacle(leftover.entries[0]):
            if not self._resumable:
                return Leftover()
            raise DestinationError(
                f"Cannot resume writing {self._destination.order.location}: {why}. "
                "Leave out --resume to start again."
            )
        self._settings.with_block(leftover.entries[0]["block_bytes"])  # if the budget allows it
        return leftover

    def _write(
        self, job: Job, leftover: Leftover, compare: Compare, verify: Verify | None, vet: Vet
    ) -> list[Note]:
        destination, once, settings = self._destination, self._executor.once, self._settings
        entries = leftover.entries
        if entries:  # the steps must be cut as they were
            settings = settings.with_block(entries[0]["block_bytes"])
        self._resumable = len(entries) > 1 and not leftover.published
        if leftover.published:
            checked = verify(destination.order.location, settings) if verify else []
            return [*(_recorded_notes(entries) or []), *checked]

        staging = once(lambda: self._stage(job, resume=bool(entries)))
        if (notes := _recorded_notes(entries)) is None:
            notes = compare(settings)
            if self._executor.leads:
                destination.record({"notes": [[note.kind, note.message] for note in notes]})
        vet(notes)
        rounds = destination.rounds(staging, settings.block_bytes)
        results: Any = None
        overflows: Overflows = {}
        for number in count():
            try:
                steps = rounds.send(results)
            except StopIteration:
                break
            record = RoundRecord(number, entries, self._saver(job))
            results = run_steps(steps, settings, record)
            add_overflows(overflows, record.overflows)
        notes += overflow_notes(overflows)
        vet(notes)
        once(destination.write_callbacks)
        if verify:
            notes += verify(once(destination.preview), settings)
        once(self._publish)
        return notes

    def _stage(self, job: Job, resume: bool) -> Any:
        staging = self._destination.stage(resume)
        if not resume:
            self._destination.record(job.entry())
        return staging

    def _saver(self, job: Job) -> Callable[[Any], None]:
        def save(entry: Any) -> None:
            if self._executor.leads and job.provenance:
                self._destination.record(entry)
                self._resumable = True

        return save

    def _publish(self) -> None:
        # Each read checks its own file. This finds one that changed after its last read.
        self._destination.order.location.map(
            lambda source: source.read(0, min(source.size, 1)), self._sources.values()
        )
        self._destination.publish()

    def _release(self, keep: bool) -> None:
        if self._claimed:
            self._destination.release(keep)


def _recorded_notes(entries: Sequence[Any]) -> list[Note] | None:
    saved = next((entry["notes"] for entry in entries if "notes" in entry), None)
    return None if saved is None else [Note(*note) for note in saved]
