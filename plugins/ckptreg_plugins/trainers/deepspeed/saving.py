"""What both writers save: the model files, the tag and the tracker."""

import re
from collections import OrderedDict
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import Any

from ckptreg import toolkit as kit
from ckptreg.toolkit import Checkpoint, Note, Optimizer, Plan, PlannedFile, Target, Tensor
from ckptreg_plugins.trainers.deepspeed import folder
from ckptreg_plugins.trainers.deepspeed.details import Details, excluded_ties
from ckptreg_plugins.trainers.deepspeed.model_files import NONE_IF_UNUSED
from ckptreg_plugins.trainers.deepspeed.options import SaveOptions
from ckptreg_plugins.trainers.deepspeed.partitions import Shapes

VERSION = "0.20.3"
"""The release whose files the writers imitate. Its loaders refuse a file that names none."""

MODULE_ONLY = Note("info", "There is no optimizer, so the job must pass load_module_only=True.")


def under_saved_names(checkpoint: Checkpoint, options: SaveOptions) -> Checkpoint:
    """Put back the wrapper segments that the resuming job's names have."""
    if not (options.wrappers == "keep" if options.wrappers else Details.of(checkpoint)):
        return checkpoint
    names = checkpoint.envelope.model_names
    return kit.rename_parameters(checkpoint, {k: saved for k, saved in names.items() if k != saved})


def names_with_role(checkpoint: Checkpoint, kind: str) -> list[str]:
    """The first names of the tensors of one kind, in a checkpoint that has been prepared."""
    return [name for name, role in checkpoint.roles.items() if role.kind == kind]


def optimizer_or_masters(checkpoint: Checkpoint) -> Optimizer:
    """The optimizer. Without one, the masters of all trainable parameters make one group."""
    if checkpoint.optimizer:
        return checkpoint.optimizer
    names = names_with_role(checkpoint, "trained")
    return Optimizer(
        {name: {"master": kit.master_of(checkpoint.model[name], name)} for name in names},
        [{"params": names}] if names else [],
    )


def model_tree(checkpoint: Checkpoint, groups: Sequence[Shapes], world_size: int) -> dict[str, Any]:
    """A model file with whole tensors. What is neither frozen nor in a flat group is a buffer."""
    model, aliases = checkpoint.model, checkpoint.aliases
    frozen = names_with_role(checkpoint, "frozen")
    parameters = {*frozen, *(name for group in groups for name in group)}
    excluded = excluded_ties(checkpoint)
    # Given a table, the loader looks up each of the job's frozen parameters in it. A LoRA run
    # that was saved without its base model must have none.
    listed = bool(frozen) and not excluded
    shapes = _sizes({name: model[name].shape for name in frozen})
    fragments = OrderedDict((name, model[name]) for name in frozen)
    return {
        "module": OrderedDict({**model, **checkpoint.module_state}),
        "buffer_names": [name for name in model if aliases.get(name, name) not in parameters],
        "optimizer": None,
        "param_shapes": [_sizes(group) for group in groups] or None,
        "frozen_param_shapes": shapes if listed else None,
        "frozen_param_fragments": fragments if listed else None,
        "shared_params": {**excluded, **aliases},
        "dp_world_size": world_size,
        "mp_world_size": 1,
        **dict.fromkeys(NONE_IF_UNUSED),
        **checkpoint.extra,
    }


def sliced_tree(whole: Mapping[str, Any], rank: int) -> dict[str, Any]:
    """The model file that `rank` saves under stage 3, given the result of `model_tree`."""
    buffers = set(whole["buffer_names"])
    module = OrderedDict(
        (name, Tensor.zeros(v.dtype, (0,)) if isinstance(v, Tensor) and name not in buffers else v)
        for name, v in whole["module"].items()
    )
    fragments = whole["frozen_param_fragments"] and OrderedDict(
        (name, kit.rank_slice(tensor.flatten(), whole["dp_world_size"], rank))
        for name, tensor in whole["frozen_param_fragments"].items()
    )
    return {**whole, "module": module, "frozen_param_fragments": fragments}


def _sizes(shapes: Shapes) -> dict[str, kit.Size]:
    return OrderedDict((name, kit.Size(shape)) for name, shape in shapes.items())


def tag_of(checkpoint: Checkpoint, target: Target, suffix: str = "") -> str:
    details = Details.of(checkpoint)
    steps = checkpoint.extra["global_steps"]
    usual = f"global_step{steps if isinstance(steps, int) else 0}{suffix}"
    tag: str = target.options.tag or (details.tag if details and target.same_format else usual)
    if tag != tag.strip() or not re.fullmatch(r"(?!\.+$|latest(_universal)?$)[^/\0]+", tag):
        raise kit.OptionError(f"The tag must be a folder's name, which {tag!r} cannot be.")
    return tag


def state_file(tag: str, stem: str, tree: Mapping[str, Any]) -> PlannedFile:
    return kit.lazy_file(f"{tag}/{stem}.pt", partial(kit.plan_torch_save, name=stem), tree)


def plan_save(kind: folder.Kind, tag: str, files: list[PlannedFile], notes: Iterable[Note]) -> Plan:
    return Plan(
        [*files, PlannedFile(kind.tracker, [tag.encode()])],
        replaces=f"{re.escape(tag)}/({folder.ANY_FILE}|zero/.*)",
        shares_folder=True,
        notes=list(notes),
    )
