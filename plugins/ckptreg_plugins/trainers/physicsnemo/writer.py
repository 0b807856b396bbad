"""Writing an epoch that `load_checkpoint` loads, or one archive that `Module.load` does."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from attrs import evolve, frozen

from ckptreg import toolkit as kit
from ckptreg.toolkit import Checkpoint, Note, Part, Plan, PlannedFile, Segment, Target, Tensor
from ckptreg_plugins.trainers.physicsnemo import files
from ckptreg_plugins.trainers.physicsnemo.files import ARGS, EPOCH, METADATA, NAME, SCHEDULER

# What `load_checkpoint` takes from the training state, and the step, which the optimizer has too.
_LOADED = (SCHEDULER, "scaler_state_dict", "static_capture_state_dict", EPOCH, "metadata", "step")


@frozen(kw_only=True)
class WriteOptions(kit.TrainerWriteOptions):
    epoch: int | None = kit.option(None, "By default the source's epoch, or else its step.")

    def __attrs_post_init__(self) -> None:
        if (self.epoch or 0) < 0:
            raise ValueError("epoch cannot be negative")


class PhysicsNemoWriter(kit.TrainerWriter):
    """The table serves only `fit`, because the files' names have the epoch and not the step."""

    name = NAME
    Options = WriteOptions
    abilities = evolve(
        kit.TrainerWriter.abilities,
        adds=(*kit.TrainerWriter.abilities.adds, f"extra/{EPOCH}", f"extra/{SCHEDULER}*"),
        scheduler_key=SCHEDULER,
        options={"model": "FullyConnected"},
    )
    parts = (
        Part("*.mdlus", "model", "fsdp-full", variants=("mdlus",)),
        Part("*.pt", "model", "fsdp-full", variants=("pt",)),
        Part("checkpoint.*.pt", "optimizer", "fsdp-full", scheduler=(SCHEDULER,)),
    )

    def default_variant(self, checkpoint: Checkpoint, target: Target) -> str:
        source = checkpoint.envelope.details.get(files.SOURCE)
        return str(source.variant) if source else "mdlus"

    def fit(self, checkpoint: Checkpoint, target: Target) -> Checkpoint:
        if _is_one_file(target):
            message = f"{target.name} holds only weights. A folder also gets the training state."
            notes = [Note("dropped", message)] if checkpoint.optimizer or checkpoint.extra else []
            return evolve(checkpoint, optimizer=None, extra={}).with_notes(*notes)
        if not target.same_format or target.options.step is not None:
            checkpoint = _with_scheduler_in_place(super().fit(checkpoint, target))
        return _with_epoch(checkpoint, target.options.epoch)

    def plan(self, checkpoint: Checkpoint, target: Target) -> Plan:
        state_dict = evolve(checkpoint, optimizer=None, extra={}, rank_state=())
        bare = evolve(checkpoint.envelope, model_path=(), optimizer_path=None, key_order=())
        weights = kit.plan_torch_save(evolve(state_dict, envelope=bare).to_tree())
        if _is_one_file(target):
            archive, notes = _archive(checkpoint, weights)
            file = PlannedFile(target.name, archive)
            return Plan([file], single_file=True, notes=notes, placed=(ARGS, METADATA))
        model, epoch = _class_name(checkpoint, target), _epoch(checkpoint, target.options.epoch)
        suffix = self.parts_for(checkpoint, target)[0].path.removeprefix("*")
        content, notes = (weights, []) if suffix == ".pt" else _archive(checkpoint, weights)
        planned = [PlannedFile(f"{model}.0.{epoch}{suffix}", content)]
        if state := _training_state(checkpoint):
            planned.append(PlannedFile(f"{files.STATE}.0.{epoch}.pt", kit.plan_torch_save(state)))
        return Plan(
            planned,
            replaces=rf"({model}|{files.STATE})\.0\.{epoch}\.(mdlus|pt)",
            shares_folder=True,
            notes=[*notes, *_job_notes(checkpoint, target)],
            read_options={"model": model, "step": str(epoch)},
            placed=() if suffix == ".pt" else (ARGS, METADATA),
        )


def _is_one_file(target: Target) -> bool:
    return not target.is_folder and target.name.lower().endswith(files.SUFFIX)


def _class_name(checkpoint: Checkpoint, target: Target) -> str:
    source = checkpoint.envelope.details.get(files.SOURCE)
    stated = source.stem if source else kit.side_json(checkpoint, ARGS).get("__name__")
    name = target.options.model or stated
    if not (isinstance(name, str) and re.fullmatch(r"\w+", name)) or name == files.STATE:
        raise kit.OptionError(
            "load_checkpoint finds a model's file by the name of its class. "
            "Give that name, as in -w model=FullyConnected."
        )
    return name


def _with_scheduler_in_place(checkpoint: Checkpoint) -> Checkpoint:
    progress, extra = kit.find_progress(checkpoint), dict(checkpoint.extra)
    if progress.scheduler_path:
        if len(progress.scheduler_path) == 1:
            del extra[progress.scheduler_path[0]]
        extra[SCHEDULER] = progress.scheduler
    return evolve(checkpoint, extra=extra)


def _epoch(checkpoint: Checkpoint, asked: int | None) -> int:
    source = checkpoint.envelope.details.get(files.SOURCE)
    found = asked, checkpoint.extra.get(EPOCH), source and source.epoch
    counts = (count for count in found if type(count) is int and count >= 0)
    return next(counts, kit.find_progress(checkpoint).step or 0)


def _with_epoch(checkpoint: Checkpoint, asked: int | None) -> Checkpoint:
    """Record the epoch, which `load_checkpoint` returns."""
    epoch, is_own = _epoch(checkpoint, asked), files.SOURCE in checkpoint.envelope.details
    is_settled = is_own or checkpoint.extra.get(EPOCH) == epoch
    if not (checkpoint.optimizer or checkpoint.extra) or (asked is None and is_settled):
        return checkpoint
    message = f"The source counts no epochs, so the epoch is its step, {epoch}. -w epoch=N sets it."
    notes = [Note("warning", message)] if asked is None else []
    return evolve(checkpoint, extra={**checkpoint.extra, EPOCH: epoch}).with_notes(*notes)


def _training_state(checkpoint: Checkpoint) -> dict[Any, Any]:
    if not (optimizer := checkpoint.optimizer):
        return dict(checkpoint.extra)
    # A sharded job needs names, and a plain job's `load_state_dict` takes them for positions.
    is_numbered = (
        files.SOURCE in checkpoint.envelope.details and checkpoint.envelope.named_by_option
    )
    saved = (optimizer.numbered() if is_numbered else optimizer).to_tree()
    return {**checkpoint.extra, files.OPTIMIZER: saved}


def _job_notes(checkpoint: Checkpoint, target: Target) -> list[Note]:
    if target.same_format:
        return []
    notes = []
    if unread := [key for key in checkpoint.extra if key not in _LOADED]:
        message = f"load_checkpoint passes over {kit.some(unread)}, which the training state keeps."
        notes.append(Note("warning", message))
    if checkpoint.optimizer:
        message = "The job's optimizer must have the source's groups, with the same order in each."
        notes.append(Note("info", message))
    return notes


def _archive(checkpoint: Checkpoint, weights: list[Segment]) -> tuple[list[Segment], list[Note]]:
    """Plan the tar form, which every release loads and which needs no checksum of `model.pt`."""
    members: dict[str, Sequence[Segment]] = {files.WEIGHTS: weights}
    for name in ARGS, METADATA:
        file = checkpoint.side_files.get(name)
        members[name] = [Tensor.from_source(file, "uint8", (file.size,)) if file else b"{}"]
    message = (
        f"The source has no {ARGS}, so Module.from_checkpoint cannot build the model. A job that "
        "builds it can load the weights. -w assets=DIR adds the file."
    )
    return _plan_tar(members), [] if ARGS in checkpoint.side_files else [Note("info", message)]


def _plan_tar(members: Mapping[str, Sequence[Segment]]) -> list[Segment]:
    import tarfile  # every command imports this module

    segments: list[Segment] = []
    for name, content in members.items():
        header = tarfile.TarInfo(name)
        header.size = PlannedFile(name, content).size
        segments += [header.tobuf(), *content, bytes(-header.size % tarfile.BLOCKSIZE)]
    return [*segments, bytes(2 * tarfile.BLOCKSIZE)]
