"""The last stage of `convert`: the report of what it did."""

import logging
import math
from collections.abc import Iterator, Mapping
from typing import Any

import attrs

from ckptreg.engine.run import Result
from ckptreg.errors import some
from ckptreg.notes import Note, warnings_in
from ckptreg.pipeline.planning import Planned
from ckptreg.pipeline.request import Request
from ckptreg.plan import Estimate
from ckptreg.printing import Summarized
from ckptreg.sizes import format_size
from ckptreg.storage.urls import public
from ckptreg.wording import is_command, printable

logger = logging.getLogger("ckptreg")


@attrs.frozen(kw_only=True, repr=False)
class Report(Summarized):
    """What a conversion wrote, or in a dry run would write, and what it changed or dropped."""

    src: str | None
    """None for a checkpoint that was made in memory."""
    src_fmt: str | None
    dst: str
    dst_fmt: str
    layout: Mapping[str, int]
    tensors: int
    aliases: Mapping[str, str]
    files: Mapping[str, int]
    """Each file's name and size."""
    replaced: tuple[str, ...] = ()
    """The old files that `overwrite` replaced or deleted, or in a dry run would."""
    notes: tuple[Note, ...]
    dry_run: bool
    estimate: Estimate | None = None
    """Only for a dry run."""
    seconds: float

    @property
    def nbytes(self) -> int:
        return sum(self.files.values())

    @property
    def world_size(self) -> int:
        return math.prod(self.layout.values())

    @property
    def warnings(self) -> list[str]:
        """What `strict` would have refused: doubts, and all that was dropped unasked."""
        return warnings_in(self.notes)

    def to_dict(self) -> dict[str, Any]:
        """Plain data, as `--json` prints it."""
        notes = [{"kind": note.kind, "message": note.message} for note in self.notes]
        return {
            **attrs.asdict(self),
            "notes": notes,
            "warnings": self.warnings,
            "nbytes": self.nbytes,
            "world_size": self.world_size,
        }

    def __repr__(self) -> str:
        verb = "would write" if self.dry_run else "wrote"
        counts = f"{self.tensors} tensors, {format_size(self.nbytes)}"
        warnings = f"{len(self.warnings)} warning{'s' * (len(self.warnings) != 1)}"
        return f"<Report: {verb} {self.dst!r} ({self.dst_fmt}), {counts}, {warnings}>"

    def _summary_rows(self) -> Iterator[tuple[str, object]]:
        yield "source", f"{self.src} ({self.src_fmt})" if self.src else "memory"
        if self.layout:
            yield "layout", ",".join(f"{axis}={size}" for axis, size in self.layout.items())
        yield "files", some(self.files)
        yield "time", f"{self.seconds:.2f} s"
        yield from ((note.kind, note.message) for note in self.notes)


def log_report(report: Report) -> None:
    """Tell a caller who ignores the report of each loss. The command prints the report itself."""
    if is_command():
        return
    for note in report.notes:
        level = logging.INFO if note.kind == "info" else logging.WARNING
        logger.log(level, "%s", printable(note.message))
    logger.info("%r", report)


def report_of(request: Request, planned: Planned, result: Result, seconds: float) -> Report:
    origin = request.source.origin
    return Report(
        src=origin.path if origin else None,
        src_fmt=origin.format if origin else None,
        dst=public(request.dst),
        dst_fmt=request.writer.name,
        layout=dict(planned.layout.axes),
        tensors=sum(1 for _ in planned.checkpoint.tensors()),
        aliases=dict(planned.checkpoint.aliases),
        files={file.name: file.size for file in planned.plan.files} | dict(result.sizes),
        replaced=tuple(result.replaced),
        notes=tuple(dict.fromkeys([*planned.plan.notes, *result.notes])),
        dry_run=result.estimate is not None,
        estimate=result.estimate,
        seconds=seconds,
    )
