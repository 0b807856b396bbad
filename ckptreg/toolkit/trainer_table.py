"""The table that describes a trainer's step folder."""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, ClassVar, Literal

from attrs import evolve, field, frozen

from ckptreg.checkpoint import trees
from ckptreg.storage.location import Location

EMA = "ema"
"""The key of the extra state under which a moving average of the weights lies."""
LEFTOVERS_VERSION = 1

Kind = Literal["model", "optimizer", "ema", "scheduler", "settings", "rank", "assets", "copy"]
_PLACEHOLDERS = {r"\{rank\}": r"\d+", r"\{step\}": r"\d+", r"\*": "[^/]*"}


@frozen
class Part:
    """One file or folder of a step. docs/how-to/adding-a-trainer.md describes each kind."""

    path: str
    """Its place in the step folder, where "" is that folder. It may have `{model}`, `{step}`,
    `{rank}` and, if it is never made, `*`."""
    kind: Kind
    format: str | None = None
    """The format that reads and writes it. Without one, it is a small JSON or torch.save file."""
    variants: tuple[str, ...] = field(default=(), kw_only=True)
    """The forms of the folder that have this part. By default all do."""
    files: str | None = field(default=None, kw_only=True)
    """A regular expression for the entries of `path` that show the part to be there."""
    optional: bool = field(default=False, kw_only=True)
    """Whether a folder that can resume may lack it."""
    step: trees.Path | None = field(default=None, kw_only=True)
    """Where the step count lies in it."""
    scheduler: trees.Path | None = field(default=None, kw_only=True)
    """Where the scheduler's state lies in it. In a `scheduler` part, that is the top by default."""
    has_extra: bool = field(default=False, kw_only=True)
    """Whether its format also holds the extra state and each rank's own."""
    default: Any = field(default=None, kw_only=True, hash=False)
    """The contents of a small file, for a source that has no such file."""
    read_options: Mapping[str, Any] = field(factory=dict, kw_only=True, hash=False)
    write_options: Mapping[str, Any] = field(factory=dict, kw_only=True, hash=False)

    @property
    def is_carried(self) -> bool:
        """Whether it travels as a side file, byte for byte."""
        return self.format is None and self.kind in ("scheduler", "settings", "rank")

    @property
    def scheduler_path(self) -> trees.Path | None:
        return () if self.kind == "scheduler" and self.scheduler is None else self.scheduler

    @property
    def pattern(self) -> str:
        """A regular expression for its paths."""
        return _pattern(self.path)

    @property
    def label(self) -> str:
        """Its name in a message."""
        return self.path or f"the {self.kind}'s files"

    def found_in(self, folder: Location) -> list[Location]:
        found = find(folder, self.path)
        return [each for each in found if each.children(self.files)] if self.files else found


def _pattern(path: str) -> str:
    pattern = re.escape(path)
    for placeholder, meaning in _PLACEHOLDERS.items():
        pattern = pattern.replace(placeholder, meaning)
    return pattern


def find(folder: Location, path: str) -> list[Location]:
    """The entries of `folder` that a path with placeholders stands for."""
    found = [folder]
    for segment in filter(None, path.split("/")):
        found = [child for parent in found for child in parent.children(_pattern(segment))]
    return found


class Trainer:
    """The parts of a trainer's step folder. Mix it into a `TrainerReader` and a `TrainerWriter`."""

    name: ClassVar[str]
    parts: ClassVar[Sequence[Part]]
    markers: ClassVar[tuple[str, ...]]
    """Paths that a step folder of this trainer has, and others lack."""
    step_folder: ClassVar[str | None] = None
    """The name of a step folder in the run's, such as `checkpoint-{step}`."""
    tracker: ClassVar[str | None] = None
    """The file in the run's folder that gives the newest complete step's number or name.
    Without one, a step is complete once it has the markers."""
    counts_updates: ClassVar[bool] = True
    """Whether the step count is that of the optimizer's updates, so that the two must agree."""
    default_model: ClassVar[str] = ""
    """What `{model}` stands for in the output, unless the source or the user says."""

    @property
    def variants(self) -> list[str]:
        """The forms of the folder, in the order in which a reader looks for them."""
        return list(dict.fromkeys(name for part in self.parts for name in part.variants)) or [""]

    def _leftovers_file(self, model: str) -> str:
        """The file for extra state that the trainer has no place for."""
        suffix = "" if model == self.default_model else f"_{model.replace('/', '_')}"
        return f"ckptreg_extra{suffix}.pt"

    def _state_files(self, parts: Iterable[Part], names: Iterable[str]) -> list[str]:
        """The files among `names` that describe only the run. Other settings may be the model's."""
        own = [
            part.pattern
            for part in parts
            if part.is_carried and (part.kind != "settings" or part.path in self.markers)
        ]
        return [k for k in names if any(re.fullmatch(f"{p}(/.*)?", k, re.I | re.S) for p in own)]

    def table(self, model: str, variant: str) -> list[Part]:
        """The parts of one model in one form of the folder."""
        return [
            evolve(part, path=part.path.replace("{model}", model).strip("/"))
            for part in self.parts
            if variant in part.variants or not part.variants
        ]


@frozen
class StepDetails:
    """What a trainer's reader remembers for its writer."""

    model: str
    variant: str


def of_kind(table: Sequence[Part], kind: Kind) -> Part | None:
    return next((part for part in table if part.kind == kind), None)
