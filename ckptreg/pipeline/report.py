"""The last stage of `convert`: the report of what it did."""

import math
from collections.abc import Mapping
from typing import Any

import attrs

from ckptreg.engine.run import Result
from ckptreg.notes import Note, warnings_in
from ckptreg.pipeline.planning import Planned
from ckptreg.pipeline.request import Request
from ckptreg.plan import Estimate
from ckptreg.storage.urls import public


@attrs.frozen(kw_only=True)
class Report:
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
