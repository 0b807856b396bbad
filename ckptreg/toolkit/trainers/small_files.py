"""Planning the files of a step that no format writes: settings, assets and leftover state."""

import json
from collections.abc import Sequence
from typing import Any

from ckptreg.checkpoint import Checkpoint, trees
from ckptreg.checkpoint.progress import find_progress
from ckptreg.containers.torch_save import plan_torch_save
from ckptreg.errors import some
from ckptreg.layout import Layout
from ckptreg.notes import Note
from ckptreg.pipeline.rank_policy import entry_names
from ckptreg.plan import CallbackFile, PlannedFile, Segment
from ckptreg.tensor import Source, Tensor
from ckptreg.toolkit.trainer_table import LEFTOVERS_VERSION, Part, of_kind
from ckptreg.toolkit.trainers.dividing import (
    carried_files,
    has_progress,
    has_state_for,
    holds_module_state,
    unplaced_extra,
    with_progress_of,
)
from ckptreg.toolkit.trainers.reader import load_small

File = PlannedFile | CallbackFile


def plan_leftovers(
    trainer: str, name: str, table: Sequence[Part], checkpoint: Checkpoint, counts_differ: bool
) -> tuple[list[File], list[Note]]:
    """The file that keeps the state which no part holds, and the warning about that state."""
    extra = {} if any(part.has_extra for part in table) else unplaced_extra(table, checkpoint)
    module_state = {} if any(map(holds_module_state, table)) else dict(checkpoint.module_state)
    if not (extra or module_state or counts_differ):
        return [], []
    saved = {"version": LEFTOVERS_VERSION, "extra": extra, "module_state": module_state}
    saved["check_steps"] = not counts_differ  # or the reader would refuse what the user asked for
    progress, unread = find_progress(checkpoint), extra
    has_scheduler = any(part.scheduler_path is not None for part in table)
    if has_scheduler and (path := progress.scheduler_path) and trees.has(unread, path):
        unread = trees.without(unread, path)
    while (own := find_progress(Checkpoint(extra=unread))).step_path and own.step == progress.step:
        unread = trees.without(unread, own.step_path)
    names = [*entry_names(unread), *module_state]
    message = (
        f"{trainer} has no place for {some(names, 10)}, so the next job does "
        f"not get that state. It is kept in {name}, which only ckptreg reads."
    )
    notes = [Note("warning", message)] if names else []
    return [PlannedFile(name, plan_torch_save(saved))], notes


def plan_small_part(part: Part, checkpoint: Checkpoint, layout: Layout) -> list[File]:
    """The source's own files for a small part, with the present step and scheduler in them."""
    carried = carried_files(part, checkpoint)
    files: list[File] = []
    for name, file in carried.items():
        saved = load_small(file) if has_progress(part) else None
        tree = with_progress_of(saved, part, checkpoint)
        files.append(
            PlannedFile(name, _copy(file) if trees.same(saved, tree) else _dump(name, tree))
        )
    is_scheduler = part.kind == "scheduler" and has_state_for(part, checkpoint)
    if carried or (part.default is None and not is_scheduler):
        return files
    tree = with_progress_of(part.default, part, checkpoint)
    names = {part.path.replace("{rank}", str(rank)): None for rank in range(layout.world_size)}
    return [PlannedFile(name, _dump(name, tree)) for name in names]


def _copy(file: Source) -> list[Segment]:
    return [Tensor.from_source(file, "uint8", (file.size,))]


def _dump(name: str, tree: Any) -> Sequence[Segment]:
    if name.lower().endswith(".json"):
        return [json.dumps(tree, indent=2).encode() + b"\n"]
    return plan_torch_save(tree)


def plan_assets(
    table: Sequence[Part], checkpoint: Checkpoint, made: set[str]
) -> dict[str, File | None]:
    """The model's config and tokenizer, each with its file in the trainer's folder for them."""
    if not (home := of_kind(table, "assets")):
        return {}
    own = {part.path.partition("/")[0] for part in table}
    places = {
        name: f"{home.path}/{name}"
        for name in checkpoint.side_files
        if name not in made and not ("/" in name and name.partition("/")[0] in own)
    }
    return {
        name: None if place in made else PlannedFile(place, _copy(checkpoint.side_files[name]))
        for name, place in places.items()
    }
