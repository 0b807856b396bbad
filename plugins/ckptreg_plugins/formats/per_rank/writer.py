"""The work that both writers have in common: ordering parameters, and planning the files."""

import json
import re
from collections.abc import Mapping
from difflib import get_close_matches
from functools import partial
from pathlib import PurePath
from typing import Any

from attrs import evolve

from ckptreg import toolkit as kit
from ckptreg.toolkit import Checkpoint, Note, Plan, PlannedFile, Target
from ckptreg_plugins.formats.per_rank import fsdp1_writing, item_metadata, items, naming
from ckptreg_plugins.formats.per_rank.details import SourceDetails
from ckptreg_plugins.formats.per_rank.options import DTensorOptions, WriteOptions
from ckptreg_plugins.formats.per_rank.sharding import Sharder, saved_by, with_shards
from ckptreg_plugins.formats.per_rank.stage_writing import (
    counted_from_zero,
    require_readable_stages,
)

_HUGGING_FACE_FILES = re.compile(
    r"((generation_|preprocessor_)?config|tokenizer.*|special_tokens_map|added_tokens|vocab)\.json"
    r"|tokenizer\.model|merges\.txt|chat_template\..*"
)
_DEVICE_TYPES = ("cpu", "cuda", "xpu", "mps", "hpu", "xla", "mtia", "npu", "mlu", "musa")


def fit(checkpoint: Checkpoint, target: Target) -> Checkpoint:
    staged = kit.stages.axes_of(target.layout, checkpoint.model)
    checkpoint = kit.stages.in_joined_order(_in_order(checkpoint, target), target.layout, staged)
    if not _parts(checkpoint, target)[0].is_verl:
        return checkpoint
    inside = SourceDetails.of(checkpoint).folder_files
    side_files = {}
    for name, source in checkpoint.side_files.items():
        moves = name in inside or _HUGGING_FACE_FILES.fullmatch(name)
        side_files[f"{naming.VERL_FOLDER}/{name}" if moves else name] = source
    return evolve(checkpoint, side_files=side_files)


def plan(checkpoint: Checkpoint, target: Target, sharder: Sharder, flat: bool = False) -> Plan:
    """List each rank's files. With `flat`, the model is saved as FSDP1's flat parameters."""
    parts, layout = _parts(checkpoint, target), target.layout
    slices = fsdp1_writing.sliced_optimizer(checkpoint, target)
    named = evolve(checkpoint, optimizer=None) if slices else checkpoint
    if flat and not any(map(kit.Flat.find, named.model.values())):
        named = fsdp1_writing.flat_model(named, target)
    places = [place for _, place in SourceDetails.of(checkpoint).places.values()]
    if not (target.keeps_layout and places and None not in places):
        kit.require_rules(named, layout)
    sharded, notes = with_shards(named, target, sharder)
    if slices:
        envelope = evolve(sharded.envelope, lists_param_names=False, flat_optimizer=False)
        sharded = evolve(sharded, optimizer=slices, envelope=envelope)
    keys = {part.key for part in parts}
    own_files = {f"{key}_key": key for key in ("model", "optimizer") if key in keys}
    for option, key in own_files.items():
        if key in checkpoint.extra and getattr(checkpoint, key):
            raise kit.OptionError(
                f"The extra state has {key!r}, which a reader would take for the {key}'s own "
                f"files. -w files='rank{{rank}}.pt' -w {option}=KEY keeps both, and "
                f"--exclude extra/{key} loses that entry."
            )
    options = evolve(target.options, **own_files)
    if parts[0].is_item and target.options.files and options.flatten_optimizer is None:
        options = evolve(options, flatten_optimizer=True)  # as torchtitan saves it
    tree, losses = kit.tree_from_checkpoint(sharded, evolve(target, options=options))

    saved, staged = SourceDetails.of(checkpoint), kit.stages.axes_of(layout, checkpoint.model)
    if staged and (slices or flat):
        raise kit.UnsupportedError(f"FSDP1's flat forms cannot be written for {kit.some(staged)}.")
    from_zero = _from_zero(target, saved, staged)
    trained = map(str, checkpoint.optimizer.keys if checkpoint.optimizer else ())
    held = kit.stages.names_by_stage(
        layout, {*checkpoint.model, *trained} if staged else (), staged
    )
    if staged:
        require_readable_stages(checkpoint, staged, held)
    stage_trees: dict[tuple[int, ...], Any] = {} if staged else {(): tree}

    def divided(rank: int) -> dict[naming.Part, Any]:
        if (stage := tuple(map(layout.coordinate(rank).__getitem__, staged))) not in stage_trees:
            own = counted_from_zero(
                kit.stages.part_with(sharded, held[stage], saved.empty_groups), from_zero
            )
            stage_trees[stage] = kit.tree_from_checkpoint(own, evolve(target, options=options))[0]
        return naming.divided(parts, kit.with_rank_state(stage_trees[stage], checkpoint, rank))

    def segments(rank: int, part: naming.Part, name: str) -> list[kit.Segment]:
        return kit.plan_torch_save(saved_by(divided(rank)[part], rank), name=PurePath(name).stem)

    made: dict[naming.Part, list[PlannedFile]] = {}
    for rank in range(layout.world_size):
        for part in divided(rank):
            name = part.name(rank, layout.world_size)
            made.setdefault(part, []).append(kit.lazy_file(name, segments, rank, part, name))
    # The model's files make a checkpoint of the folder, so they come last.
    files = [file for part in sorted(made, key=lambda p: p.key == "model") for file in made[part]]
    if parts[0].is_verl:
        known = SourceDetails.of(checkpoint).fsdp_version if target.same_format else None
        version = 1 if slices else known or sharder.fsdp_version
        config = {"FSDP_version": version, "world_size": layout.world_size}
        files.insert(0, PlannedFile(naming.VERL_CONFIG, [json.dumps(config, indent=4).encode()]))
    patterns = dict.fromkeys(part.pattern for part in [*parts, *made])
    replaces = "|".join([*patterns, re.escape(naming.VERL_CONFIG)])
    if parts[0].is_item:
        tree_of = partial(kit.with_rank_state, tree, checkpoint)
        files.append(
            kit.lazy_file(items.METADATA, item_metadata.segments, tree_of, layout.world_size)
        )
        replaces += f"|{items.FILES}"
    notes += _unused(checkpoint, target, own_files, flat)
    if staged:
        message = (
            f"The world size is {layout.world_size}, with the ranks in the order of {layout}. "
            f"Each file has only that rank's part of {kit.some(staged)}."
        )
        notes.append(Note("info", message))
    return Plan(files, replaces=replaces, notes=(*notes, *sharder.notes, *losses))


def _from_zero(target: Target, saved: SourceDetails, staged: list[str]) -> list[str]:
    """The axes on which each rank counts its layers or experts from 0."""
    given = target.options.from_zero
    if unknown := set(given or ()) - {"pp", "ep"}:
        raise kit.OptionError(f"from_zero takes pp and ep, not {kit.some(sorted(unknown))}.")
    return [axis for axis in (saved.renumbered if given is None else given) if axis in staged]


def _unused(
    checkpoint: Checkpoint, target: Target, own_files: Mapping[str, str], flat: bool
) -> list[Note]:
    options: WriteOptions = target.options
    moved = [name for name, key in own_files.items() if getattr(options, name) != key]
    notes = kit.unused_options(options, moved, "that state has files of its own")
    if not checkpoint.optimizer:
        idle = ["param_order", *(() if flat else ("schema", "use_orig_params"))]
        notes += kit.unused_options(options, idle, "there is no optimizer")
    if not (options.use_orig_params and options.schema):
        reason = "only the slices of use_orig_params=true with a schema depend on it"
        notes += kit.unused_options(options, ["param_dtype"], reason)
    if options.device_type not in (None, *_DEVICE_TYPES):
        close = get_close_matches(str(options.device_type).lower(), _DEVICE_TYPES, n=1, cutoff=0.7)
        hint = f"Did you mean {close[0]!r}?" if close else "The job must have a backend for it."
        notes.append(Note("warning", f"{options.device_type!r} is no usual device type. {hint}"))
    return notes


def _parts(checkpoint: Checkpoint, target: Target) -> tuple[naming.Part, ...]:
    parts = target.options.files or SourceDetails.of(checkpoint).parts or naming.CONVENTIONS["verl"]
    if parts[0].is_item and not isinstance(target.options, DTensorOptions):
        # No metadata.pkl can describe ShardedTensors, so further items share one file.
        return tuple(evolve(part, is_item=False) for part in parts if part.key in items.STANDARD)
    return parts


def _in_order(checkpoint: Checkpoint, target: Target) -> Checkpoint:
    """Apply `param_order`. `load_state_dict` pairs by position, and FSDP1 lists unit by unit."""
    optimizer, order = checkpoint.optimizer, target.options.param_order
    if optimizer is None or (optimizer.is_positional and order is None):
        return checkpoint
    places = {name: place for place, name in enumerate(order or checkpoint.model)}
    if lacking := [key for key in optimizer.keys if key not in places]:
        if order is None:
            return checkpoint
        raise kit.OptionError(f"param_order does not place the parameters {kit.some(lacking)}.")
    saved = optimizer.param_groups
    groups = [{**g, "params": sorted(g["params"], key=places.__getitem__)} for g in saved]
    if order is not None:
        return evolve(checkpoint, optimizer=evolve(optimizer, param_groups=groups))
    if target.same_format or [g["params"] for g in groups] == [g["params"] for g in saved]:
        return checkpoint
    message = (
        "The optimizer lists its parameters in another order than the model. If the job calls "
        "Optimizer.load_state_dict, which goes by position, it may need -w param_order=model."
    )
    return checkpoint.with_notes(Note("info", message))
