"""Accounting for state that a source may have and that the reader did not interpret."""

import re
from collections.abc import Iterable, Iterator, Sequence

from attrs import frozen

from ckptreg.checkpoint import trees
from ckptreg.checkpoint.checkpoint import Checkpoint
from ckptreg.errors import every
from ckptreg.notes import Note, Part

OPTIMIZER = re.compile(r"optim|adam|exp_avg|moment|(?<![a-z])opt([-_]?state|\.[a-z]+$)", re.I)
PROGRESS = re.compile(
    r"sched|scaler|rng|random|sampler|loader|train(er|ing)?[-_]?(state|args)", re.I
)
_SCHEDULER_FILES = ("scheduler.pt", "scheduler.bin")
# The names under which a published model has its weights again, for other libraries.
_WEIGHTS = re.compile(
    r"(.*/)?((pytorch_|tf_|flax_|rust_)?model|consolidated)[-.][^/]*|.*\.(onnx|gguf|tflite)"
    r"|(original|onnx|openvino|coreml)/.*",
    re.I | re.S,
)


@frozen(kw_only=True)
class UnreadFiles(Note):
    """The note on files of the source's folder that may hold state, and are left out."""

    files: tuple[str, ...]
    part: Part | None
    """The part that the files' names suggest. Dropping that part accepts their loss."""


@frozen(kw_only=True)
class Waiver(Note):
    """The note by which `--drop` accepts the loss of a part, whichever files may hold it."""

    part: str


def unread_notes(files: Sequence[str], folder: object) -> Iterator[Note]:
    by_part: dict[Part | None, list[str]] = {}
    for name in files:
        by_part.setdefault(_part_of(name), []).append(name)
    for part, names in by_part.items():
        what = {"optimizer": "the optimizer", "extra": "training state", None: "state"}[part]
        message = (
            f"These files in {folder} may hold {what}, and are not read or carried along: "
            f"{every(names)}."
        )
        yield UnreadFiles("dropped", message, files=tuple(names), part=part)


def unread_entries(keys: Iterable[object], where: object, about: Part | None = None) -> list[Note]:
    """The note on entries of a file that the reader has no place for, if there are any."""
    if not (names := list(dict.fromkeys(map(str, keys)))):
        return []
    return [Note("dropped", f"These entries of {where} are not read: {every(names)}.", about=about)]


def _part_of(name: str) -> Part | None:
    # Below the first folder, a name may be that of a whole other checkpoint's file.
    first = name.partition("/")[0]
    return "optimizer" if OPTIMIZER.search(first) else "extra" if PROGRESS.search(first) else None


def unread_files(checkpoint: Checkpoint) -> list[str]:
    notes = (note for note in checkpoint.notes if isinstance(note, UnreadFiles))
    return [name for note in notes for name in note.files]


def is_waived(checkpoint: Checkpoint, *parts: Part) -> bool:
    return any(isinstance(note, Waiver) and note.part in parts for note in checkpoint.notes)


def optimizer_places(checkpoint: Checkpoint) -> list[str]:
    """Where optimizer state may lie, other than in `checkpoint.optimizer` under a model's name."""
    # Once an optimizer has been read, a file with a neutral name is unlikely to be another.
    has_state = bool(checkpoint.optimizer and checkpoint.optimizer.state)
    places = [
        name
        for name in unread_files(checkpoint)
        if _part_of(name) == "optimizer"
        or not (has_state or _part_of(name) or _WEIGHTS.fullmatch(name))
    ]
    places += filter(OPTIMIZER.search, checkpoint.side_files)
    for state in checkpoint.extra, *checkpoint.rank_state[:1]:
        paths = (path for path, _ in trees.tensors(dict(state)))
        places += (f"extra/{path[0]}" for path in paths if OPTIMIZER.search(trees.dotted(path)))
    if checkpoint.optimizer and not checkpoint.optimizer.is_positional:
        state = checkpoint.optimizer.state
        places += (f"optim/{key}" for key in state if state[key] and key not in checkpoint.model)
    if any(note.kind == "dropped" and note.about == "optimizer" for note in checkpoint.notes):
        places.append("the part of its files that the reader could not use")
    return list(dict.fromkeys(places))


def progress_files(checkpoint: Checkpoint) -> list[str]:
    """The files, carried or left out, that may hold a scheduler, random states or a step."""
    return list(filter(PROGRESS.search, [*unread_files(checkpoint), *checkpoint.side_files]))


def lone_scheduler(checkpoint: Checkpoint) -> str | None:
    """The scheduler's file of a step folder from which the optimizer has been deleted."""
    if checkpoint.optimizer or is_waived(checkpoint, "optimizer") or optimizer_places(checkpoint):
        return None
    return next((name for name in checkpoint.side_files if name in _SCHEDULER_FILES), None)
