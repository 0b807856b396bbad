"""What crosses into a trainer's folder from another format, and what stays behind."""

import re
from collections.abc import Sequence
from typing import Any

from attrs import evolve

from ckptreg.checkpoint import Checkpoint, Optimizer
from ckptreg.checkpoint.progress import SCHEDULER, STEP, find_progress, with_value
from ckptreg.checkpoint.unread import is_waived
from ckptreg.contract import Writer
from ckptreg.errors import OptionError, every, some
from ckptreg.notes import Note
from ckptreg.registry import registry
from ckptreg.toolkit.trainer_table import Part, Trainer, of_kind


def without_foreign_files(
    checkpoint: Checkpoint, own: Trainer, table: Sequence[Part]
) -> Checkpoint:
    """Leave out another trainer's small files, and the trainer's own state if it was dropped."""
    kept = _files_of(table, checkpoint)
    foreign: dict[str, Part] = {}
    for other in (offer.item for offer in registry().readers):
        if isinstance(other, Trainer) and other.name != own.name:
            parts = other.table("*", other.variants[0])
            if _files_of([part for part in parts if part.kind == "rank"], checkpoint):
                foreign |= {k: p for k, p in _files_of(parts, checkpoint).items() if k not in kept}
    foreign.pop("config.json", None)  # one trainer's name for its settings is the model's config
    gone = {k for k, part in kept.items() if part.kind == "scheduler" and not checkpoint.optimizer}
    if is_waived(checkpoint, "extra"):
        gone |= {k for k, part in kept.items() if part.kind != "settings"}
    files = {k: file for k, file in checkpoint.side_files.items() if k not in {*foreign, *gone}}
    checkpoint = evolve(checkpoint, side_files=files)
    if lost := [name for name, part in foreign.items() if part.kind != "scheduler"]:
        message = f"{own.name} has no place for another trainer's {every(lost)}."
        checkpoint = checkpoint.with_notes(Note("dropped", message))
    return checkpoint


def _files_of(table: Sequence[Part], checkpoint: Checkpoint) -> dict[str, Part]:
    return {
        name: part
        for part in table
        if part.is_carried
        for name in checkpoint.side_files
        if re.fullmatch(f"{part.pattern}(/.*)?", name, re.I | re.S)
    }


def with_progress_settled(
    checkpoint: Checkpoint, trainer: Trainer, table: Sequence[Part], step: int | None
) -> Checkpoint:
    """Give the checkpoint the step and the scheduler that the trainer needs, or warn."""
    if step is not None:
        if step < 0:
            raise OptionError(f"The step cannot be negative, and {step} is.")
        checkpoint = with_value(checkpoint, find_progress(checkpoint).step_path or (STEP,), step)
    progress, optimizer = find_progress(checkpoint), checkpoint.optimizer
    if not optimizer:
        return checkpoint.with_notes(*_without_optimizer(checkpoint, trainer, table))
    notes = []
    if progress.step is None:
        message = "The source records no step count, so the run starts at 0. -w step=N sets it."
        notes.append(Note("warning", message))
    ranks = [part for part in table if part.kind == "rank" and not part.optional]
    if ranks and not _files_of(ranks, checkpoint):
        message = (
            f"The source has none of {trainer.name}'s random states, so the job draws its own."
        )
        notes.append(Note("info", message))
    places = [part for part in table if part.scheduler_path is not None]
    # A part's format with names of its own also has its own scheduler, and reports on that.
    is_left = isinstance(trainer, Writer) and trainer.abilities.fixed_names
    if progress.scheduler is not None and not (places or is_left):
        message = (
            f"{trainer.name} saves no scheduler. The job computes its learning rate from the step "
            "and its own settings."
        )
        notes.append(Note("info", message))
    has_file = _files_of(places, checkpoint)
    is_own = trainer.name in checkpoint.envelope.details or has_file
    # Without its scheduler's file, transformers' Trainer passes over the optimizer too.
    is_required = not has_file and any(p.kind == "scheduler" and not p.optional for p in places)
    is_wanted = places and not (is_own or SCHEDULER in checkpoint.extra)
    if progress.scheduler is None and (is_required or is_wanted):
        if (foreign := checkpoint.extra.get(SCHEDULER)) is not None:
            checkpoint = with_value(checkpoint, (f"{SCHEDULER}_of_source",), foreign)
        state = _scheduler_at(progress.step or 0, optimizer)
        checkpoint = with_value(checkpoint, (SCHEDULER,), state)
        message = (
            "The source has none of torch's schedulers, so the job's own schedule goes on from "
            f"step {progress.step or 0}. Check that it is the schedule of the run."
        )
        notes.append(Note("warning", message))
    elif places and progress.scheduler is not None and progress.scheduler_path and not is_own:
        # `LambdaLR` demands this entry, and other schedulers pass over it. DCP leaves it out.
        state = {"lr_lambdas": [None] * len(optimizer.param_groups), **progress.scheduler}
        checkpoint = with_value(checkpoint, progress.scheduler_path, state)
    return checkpoint.with_notes(*notes)


def _without_optimizer(
    checkpoint: Checkpoint, trainer: Trainer, table: Sequence[Part]
) -> list[Note]:
    parts = [part.label for part in table if part.kind in ("optimizer", "scheduler")]
    if not of_kind(table, "optimizer"):
        return []
    message = (
        f"The source has no optimizer, so the output has no {some(parts)}. A job of "
        f"{trainer.name} starts its optimizer afresh, and its schedule from the warm-up."
    )
    return [Note("info" if is_waived(checkpoint, "optimizer") else "warning", message)]


def _scheduler_at(step: int, optimizer: Optimizer) -> dict[str, Any]:
    """The state that puts one of torch's schedulers at `step`, and leaves it its own settings."""
    groups = optimizer.param_groups
    return {
        "last_epoch": step,
        "_step_count": step + 1,
        "_last_lr": [group.get("lr") for group in groups],
        "lr_lambdas": [None] * len(groups),
    }
