"""Checking that the parts of a step folder come from one step of one run."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from ckptreg import limits
from ckptreg.checkpoint import Checkpoint, Flat, trees
from ckptreg.checkpoint.progress import count_of, find_progress, is_count, optimizer_step
from ckptreg.containers.faults import parsing
from ckptreg.errors import DamagedError, some
from ckptreg.notes import Note
from ckptreg.storage.location import Location
from ckptreg.tensor import Shape, Source, Tensor
from ckptreg.toolkit.trainer_table import EMA, Part, Trainer, of_kind

_SHAPED_SLOTS = ("exp_avg", "momentum_buffer")
_ESCAPE = "If the run is known to be so, -r check_steps=false reads it."


def load_json(file: Source) -> Any:
    if file.size > limits.TEXT_BYTES:
        raise DamagedError(f"{file.name} is too large for a text file: {file.size} bytes.")
    with parsing(file.name, "JSON"):
        return json.loads(file.read())


def count_in(tree: Any, path: trees.Path, file: Location) -> int:
    if not is_count(step := trees.get(tree, path)):
        raise DamagedError(f"{trees.dotted(path)} in {file} is {trees.brief(step)}, not a count.")
    return count_of(step)


def slot_shape(slots: Mapping[str, Any]) -> Shape | None:
    """The shape of a parameter, if its optimizer state shows it."""
    moments = (slots.get(slot) for slot in _SHAPED_SLOTS)
    return next((m.shape for m in moments if isinstance(m, Tensor) and not Flat.find(m)), None)


def checked(
    checkpoint: Checkpoint,
    trainer: Trainer,
    folder: Location,
    table: Sequence[Part],
    counts: Mapping[str, int],
    options: Any,
) -> Checkpoint:
    """Refuse parts that do not belong together. `counts` is the step that each part states."""
    optimizer = of_kind(table, "optimizer")
    if optimizer:
        _require_model_shapes(checkpoint, optimizer.label, folder)
    if (ema := of_kind(table, "ema")) and ema.found_in(folder):
        shapes = {name: tensor.shape for name, tensor in checkpoint.extra[EMA].items()}
        _require_named_shapes(checkpoint, shapes, ema.label, folder)
    if not options.check_steps:
        return checkpoint
    if len(set(counts.values())) > 1:
        raise _other_step(folder, counts)
    if not trainer.counts_updates or (updates := _updates(checkpoint)) is None:
        return checkpoint

    holder = optimizer.label if optimizer else "the optimizer"
    scheduler, part = find_progress(checkpoint).scheduler, of_kind(table, "scheduler")
    # A scheduler that waits for a plateau counts evaluations, and has no `_step_count`.
    is_stepped = scheduler and part and "_step_count" in scheduler
    lesser = {holder: updates}
    if is_stepped and scheduler and part and type(scheduler["last_epoch"]) is int:
        lesser[part.label] = scheduler["last_epoch"]
    stated = next(iter(counts.values()), max(lesser.values()))
    # A loss scaler skips the updates that overflow, and no file records how many.
    is_scaled = any("scaler" in name for name in checkpoint.side_files) or not optimizer
    if max(lesser.values()) > stated or (min(lesser.values()) < stated and not is_scaled):
        if len(set(lesser.values())) == 1 < len(lesser) and updates < stated:
            message = (
                f"The run is at step {stated}, and {some(lesser)} at step {updates}: they were "
                "started afresh during the run, or come from an earlier step."
            )
            return checkpoint.with_notes(Note("warning", message, about="optimizer"))
        raise _other_step(folder, {**counts, **lesser})
    return checkpoint


def counts_differ(checkpoint: Checkpoint) -> bool:
    """Whether the run, its optimizer and its scheduler are not all at one step."""
    progress, updates = find_progress(checkpoint), _updates(checkpoint)
    scheduled = progress.scheduler["last_epoch"] if progress.scheduler else updates
    return updates is not None and not (
        type(scheduled) is int and progress.step == updates == scheduled
    )


def _updates(checkpoint: Checkpoint) -> int | None:
    """The optimizer's count, less the empty update by which `get_state_dict` makes its state.

    A job that saves before its first step, as OLMo-core does, is one ahead from then on. Its
    groups still have the scheduler's learning rates, and those of the next step have others.
    """
    optimizer, scheduler = checkpoint.optimizer, find_progress(checkpoint).scheduler
    updates = optimizer_step(optimizer)
    if not (optimizer and scheduler and updates):
        return updates
    ours = [updates - 1, [group.get("lr") for group in optimizer.param_groups]]
    is_ahead = trees.same(ours, [scheduler["last_epoch"], scheduler.get("_last_lr")])
    return updates - is_ahead


def _other_step(folder: Location, counts: Mapping[str, int]) -> DamagedError:
    listed = some(f"{name} is at step {count}" for name, count in counts.items())
    return DamagedError(f"The parts of {folder} come from different steps: {listed}. {_ESCAPE}")


def _require_model_shapes(checkpoint: Checkpoint, label: str, folder: Location) -> None:
    state = checkpoint.optimizer.state if checkpoint.optimizer else {}
    shapes = {key: shape for key, slots in state.items() if (shape := slot_shape(slots))}
    named = {key: shape for key, shape in shapes.items() if isinstance(key, str)}
    _require_named_shapes(checkpoint, named, label, folder)
    # A running model may stack or fuse what its files keep apart, and so keeps its last sizes.
    sizes = {size for tensor in checkpoint.model.values() for size in tensor.shape}
    own = {tensor.shape for tensor in checkpoint.model.values()}
    strays = [
        f"{key}, of shape {shape}"
        for key, shape in shapes.items()
        if key not in named and shape not in own and not (len(shape) > 2 and shape[-1] in sizes)
    ]
    if strays:
        raise DamagedError(
            f"{label} in {folder} comes from another run, or trains more than this model: "
            f"the model has no parameter like its number {some(strays, 3)}. "
            "-r optimizer=false reads the weights without it."
        )


def _require_named_shapes(
    checkpoint: Checkpoint, shapes: Mapping[str, Shape], label: str, folder: Location
) -> None:
    model = checkpoint.model
    wrong = [name for name in shapes if name in model and model[name].shape != shapes[name]]
    if wrong or (shapes and model.keys().isdisjoint(shapes)):
        raise DamagedError(
            f"{label} in {folder} comes from another run than the weights: "
            f"the model has no parameter of the name and shape of its {some(wrong or shapes, 3)}."
        )
