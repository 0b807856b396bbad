"""The resume record: which job this is, and which of its steps are done.

A destination stores the entries and knows nothing of them. The first names the job. Each later one
is a finished task, or what the report needs of a finished stage.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from importlib import metadata
from typing import Any

from attrs import frozen

from ckptreg.engine.worker import Outcome
from ckptreg.tensor.checksums import RecordChecksums, key_of
from ckptreg.tensor.overflow import Overflows, add_overflows

_VERSION = 3
_Save = Callable[[dict[str, Any]], None]


@frozen
class Job:
    outline: str
    provenance: str | None
    block_bytes: int

    def entry(self) -> dict[str, Any]:
        return {
            "version": [_VERSION, metadata.version("ckptreg")],  # releases may cut other steps
            "plan": [self.outline, self.provenance],
            "block_bytes": self.block_bytes,
        }

    def mismatch(self, first: Any) -> str | None:
        """Say why this job cannot resume the record that begins with `first`, if it cannot."""
        ours = self.entry()
        if not isinstance(first, dict) or first.get("version") != ours["version"]:
            return "another version of ckptreg began it"
        if self.provenance is None:
            return "the source is in memory or has no version, so nothing shows that it is the same"
        return None if first["plan"] == ours["plan"] else "the source or the options have changed"


class TaskRecord:
    """The finished tasks of all rounds.

    Each carries the CRC32s of what it read, or a corrupt source record that lay across the
    interruption would go unchecked.
    """

    def __init__(self, entries: Sequence[Any] = (), save: _Save | None = None) -> None:
        self._save, self._round = save, -1
        self.checksums = RecordChecksums()
        self.overflows: Overflows = {}
        self._results: dict[int, dict[int, Any]] = defaultdict(dict)
        self._restore([entry for entry in entries if "round" in entry])

    def _restore(self, tasks: Sequence[Any]) -> None:
        self.checksums.passed.update(key for task in tasks for key in task["passed"])
        readers = defaultdict(list)
        for task in tasks:
            add_overflows(self.overflows, task["overflows"])
            self._results[task["round"]].update(zip(task["steps"], task["results"], strict=True))
            for key, *piece in task["read"]:
                if key not in self.checksums.passed:
                    readers[key].append((task, tuple(piece)))
        # A record that is still unchecked is found again by rerunning one task that read from it.
        again = {id(pieces[-1][0]): pieces[-1][0] for pieces in readers.values()}
        for key, pieces in readers.items():
            for task, piece in pieces:
                if id(task) not in again:
                    self.checksums.recall(key, piece)
        for task in again.values():
            for step in task["steps"]:
                self._results[task["round"]].pop(step, None)

    def begin_round(self) -> dict[int, Any]:
        """Move to the next round, and return the results of its steps that need not run again."""
        self._round += 1
        return self._results.pop(self._round, {})

    def add(self, steps: Sequence[int], outcome: Outcome) -> None:
        """Check what a finished task has read, and record the task."""
        self.checksums.add(outcome.record_parts)
        add_overflows(self.overflows, outcome.overflows)
        if self._save is None:
            return
        read = [(key_of(record), *piece) for record, *piece in outcome.record_parts]
        self._save(
            {
                "round": self._round,
                "steps": list(steps),
                "results": outcome.results,
                "overflows": outcome.overflows,
                "read": [part for part in read if part[0] not in self.checksums.passed],
                "passed": list({part[0] for part in read} & self.checksums.passed),
            }
        )
