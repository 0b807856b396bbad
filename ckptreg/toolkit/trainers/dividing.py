"""Dividing a checkpoint's state among the parts of a trainer's table."""

import re
from collections.abc import Sequence
from typing import Any

from attrs import evolve

from ckptreg.checkpoint import Checkpoint, Envelope, trees
from ckptreg.checkpoint.packing import saved_optimizers
from ckptreg.checkpoint.progress import SCHEDULER, STEP, find_progress
from ckptreg.tensor import Source, Tensor
from ckptreg.toolkit.trainer_table import EMA, Part, of_kind


def has_state_for(part: Part, checkpoint: Checkpoint) -> bool:
    if part.kind == "ema":
        return _ema(checkpoint) is not None
    return part.kind != "scheduler" or find_progress(checkpoint).scheduler is not None


def _ema(checkpoint: Checkpoint) -> dict[str, Tensor] | None:
    saved = checkpoint.extra.get(EMA)
    is_copy = isinstance(saved, dict) and saved and saved.keys() <= checkpoint.model.keys()
    return saved if is_copy else None


def state_of(part: Part, table: Sequence[Part], whole: Checkpoint, is_own: bool) -> Checkpoint:
    """The share of the checkpoint that one part holds."""
    old = whole.envelope
    envelope = old if is_own else Envelope(details=old.details, step_in_groups=old.step_in_groups)
    envelope = evolve(envelope, decoupled_weight_decay=old.decoupled_weight_decay)
    if part.kind == "optimizer" and part.write_options.get("optimizer_by") == "positions":
        # torch keeps the groups' `param_names` through a job, so no reader has to prove them again.
        envelope = evolve(envelope, lists_param_names=True)
    has_optimizer = part.kind == ("optimizer" if of_kind(table, "optimizer") else "model")
    optimizer = whole.optimizer if has_optimizer else None
    if optimizer and len(holders := [each for each in table if each.kind == "optimizer"]) > 1:
        optimizer = saved_optimizers(optimizer, old)[holders.index(part)][1]
        envelope = evolve(envelope, optimizers=())
    state = evolve(
        whole,
        model={"model": whole.model, "copy": whole.model, "ema": _ema(whole) or {}}.get(
            part.kind, {}
        ),
        aliases=whole.aliases if part.kind in ("model", "copy") else {},
        module_state=whole.module_state if holds_module_state(part) else {},
        optimizer=optimizer,
        extra=unplaced_extra(table, whole) if part.has_extra else {},
        rank_state=whole.rank_state if part.has_extra else (),
        envelope=envelope,
        notes=(),
        comparisons=(),
    )
    return evolve(state, extra=with_progress_of(state.extra, part, whole, state.rank_state))


def holds_module_state(part: Part) -> bool:
    return part.kind == "model" and (part.has_extra or "model_key" in part.write_options)


def with_progress_of(tree: Any, part: Part, whole: Checkpoint, ranks: Sequence[Any] = ()) -> Any:
    """Put the step and the scheduler where `part` has them, unless each rank has its own."""
    progress = find_progress(whole)
    for path, value in (part.step, progress.step), (part.scheduler_path, progress.scheduler):
        if path is not None and value is not None and not any(trees.has(r, path) for r in ranks):
            tree = trees.replaced(tree, path, value)
    return tree


def unplaced_extra(table: Sequence[Part], checkpoint: Checkpoint) -> dict[Any, Any]:
    """The extra state, less the entries that the reader restores from a part."""
    progress, written = find_progress(checkpoint), bool(checkpoint.optimizer)
    # Without these keys, the reader would restore the values under another that it finds.
    rest = {key: value for key, value in checkpoint.extra.items() if key not in (STEP, SCHEDULER)}
    others = find_progress(evolve(checkpoint, extra=rest, optimizer=None))
    placed = {
        STEP: others.step_path is None
        and type(checkpoint.extra.get(STEP)) is int
        and any(part.step is not None and _is_made(part, checkpoint) for part in table),
        SCHEDULER: progress.scheduler_path == (SCHEDULER,)
        and others.scheduler is None
        and any(p.scheduler_path is not None and (written or p.kind == "model") for p in table),
        EMA: of_kind(table, "ema") and _ema(checkpoint),
    }
    return {key: value for key, value in checkpoint.extra.items() if not placed.get(key)}


def _is_made(part: Part, checkpoint: Checkpoint) -> bool:
    if part.kind in ("optimizer", "scheduler"):
        return bool(checkpoint.optimizer)
    return bool(part.format or part.default is not None or carried_files(part, checkpoint))


def carried_files(part: Part, checkpoint: Checkpoint) -> dict[str, Source]:
    pattern = re.compile(f"{part.pattern}(/.*)?", re.I | re.S)
    return {name: file for name, file in checkpoint.side_files.items() if pattern.fullmatch(name)}


def has_progress(part: Part) -> bool:
    return part.step is not None or part.scheduler_path is not None
