"""Writing a DCP folder that `dcp.load` reads into any sharding."""

import re
from collections.abc import Iterator
from typing import Any

from attrs import evolve, frozen

from ckptreg import toolkit as kit
from ckptreg.toolkit import Box, Checkpoint, Layout, Plan, PlannedFile, Shard, Target, Tensor
from ckptreg_plugins.formats.dcp import conventions as names, stages
from ckptreg_plugins.formats.dcp.job_settings import settings_notes
from ckptreg_plugins.formats.dcp.nesting import flattened

_OWN_FILES = rf"({names.ACCELERATE_FOLDERS}/)?({kit.DCP_FILES})|{names.RANK_SAFETENSORS}|SUCCESS"


@frozen(kw_only=True)
class WriteOptions(kit.TreeWriteOptions):
    meta: bool | None = kit.option(
        None, "Save the epoch in meta.pt. By default, meta.pt is written if the source had it."
    )
    success: bool | None = kit.option(
        None, "Write a SUCCESS marker last. By default, if the source had one."
    )
    accelerate: bool | None = kit.option(
        None, "Write accelerate's model and optimizer folders. By default, if the source had them."
    )


class DcpWriter(kit.Writer):
    name = names.NAME
    Options = WriteOptions
    abilities = kit.Abilities(optimizer=True, extra=True, axes=None, adam="torch-by-key")

    def fit(self, checkpoint: Checkpoint, target: Target) -> Checkpoint:
        saved = checkpoint.envelope.details.get(names.STAGES)
        if not (saved and saved.series):
            return checkpoint
        layout = stages.layout_of(checkpoint, saved, target)
        return kit.stages.in_joined_order(checkpoint, layout, ["pp"])

    def plan(self, checkpoint: Checkpoint, target: Target) -> Plan:
        advice: list[kit.Note] = []
        # The source's nesting is kept with its own names, and a template's with the template's.
        if checkpoint.convention in names.TORCHTITAN_NAMES and not checkpoint.envelope.model_names:
            target = evolve(target, options=_for_torchtitan(target.options))
            advice += _torchtitan_notes(checkpoint)
        wanted = _conventions(checkpoint, target.options)
        if wanted.accelerate:
            options = evolve(target.options, model_key="model", optimizer_key="optimizer")
            target = evolve(target, options=options)
        if not target.keeps_layout:
            checkpoint = _distributed(checkpoint, target.layout)
            advice += settings_notes(checkpoint, target.layout)
        tree, notes = kit.tree_from_checkpoint(checkpoint, target)
        if saved := checkpoint.envelope.details.get(names.STAGES):
            tree = stages.divided(tree, checkpoint, saved, target)

        files, replaces = [], _OWN_FILES
        if wanted.meta_keys is not None:
            meta = {key: tree.pop(key) for key in wanted.meta_keys if key in tree}
            files.append(PlannedFile(names.META, kit.plan_torch_save(meta)))
        elif names.META not in checkpoint.side_files:
            replaces += f"|{re.escape(names.META)}"
        for prefix, part in (_accelerate_parts(tree) if wanted.accelerate else {"": tree}).items():
            files += kit.plan_dcp(flattened(part, target.layout.world_size), prefix)
        if wanted.success:
            files.append(PlannedFile(names.SUCCESS, [b"ok\n"]))
        return Plan(files, replaces=replaces, notes=[*notes, *advice])


def _distributed(checkpoint: Checkpoint, layout: Layout) -> Checkpoint:
    """Cut the tensors into the shards that `layout` gives. Rank 0 holds all that is not split."""

    def shard(key: str | int, tensor: Tensor) -> Tensor:
        return layout.cut(str(key), tensor.shape).shard(tensor)

    def whole(tensor: Tensor) -> Tensor:
        if len(tensor.shards) == 1 and tensor.shards[0].rank == 0:
            return tensor
        on_rank_0 = Shard(Box.whole(tensor.shape), tensor)
        return Tensor.from_shards(tensor.dtype, tensor.shape, [on_rank_0])

    kit.require_rules(checkpoint, layout)
    if optimizer := checkpoint.optimizer:
        state = {
            key: {slot: kit.BlockMoment.of(v, f"{slot} of {key}") or v for slot, v in own.items()}
            for key, own in optimizer.state.items()
        }
        checkpoint = evolve(checkpoint, optimizer=evolve(optimizer, state=state))
    placed = kit.map_parameters(checkpoint, shard, whole)
    # A tie is cut under its first name, but a tied head lies on the last stage.
    apart = (
        k for k in checkpoint.aliases if layout.rule_for(k).only_on and not layout.uncovered([k])
    )
    return evolve(
        placed, model={**placed.model, **{k: shard(k, checkpoint.model[k]) for k in apart}}
    )


def _conventions(checkpoint: Checkpoint, options: WriteOptions) -> names.Conventions:
    source: names.Conventions = checkpoint.envelope.details.get(names.NAME, names.Conventions())
    meta_keys = None if options.meta is False else source.meta_keys
    if options.meta and meta_keys is None and names.META not in checkpoint.side_files:
        if "epoch" not in checkpoint.extra:
            raise kit.OptionError("meta.pt holds the epoch, and this checkpoint has no `epoch`.")
        meta_keys = ("epoch",)
    return names.Conventions(
        meta_keys,
        source.success if options.success is None else options.success,
        source.accelerate if options.accelerate is None else options.accelerate,
    )


def _accelerate_parts(tree: dict[Any, Any]) -> dict[str, dict[Any, Any]]:
    """Split the state among accelerate's folders. The model's is last, with the extra state."""
    further = [key for key in tree if re.fullmatch(names.ACCELERATE_FOLDERS, str(key))]
    parts = {f"{key}/": tree.pop(key) for key in further if isinstance(tree[key], dict)}
    if "optimizer" in tree:
        parts[f"{names.ACCELERATE_OPTIMIZER}/"] = {"optimizer": tree.pop("optimizer")}
    return {**parts, f"{names.ACCELERATE_MODEL}/": tree}


def _for_torchtitan(options: WriteOptions) -> WriteOptions:
    """Default to torchtitan's nesting: the model's keys at the top, and a flattened optimizer."""
    return evolve(
        options,
        model_key=options.model_key or "",
        optimizer_key=options.optimizer_key or "optimizer",
        flatten_optimizer=options.flatten_optimizer is not False
        and options.optimizer_by != "positions",
        accelerate=bool(options.accelerate),
    )


def _torchtitan_notes(checkpoint: Checkpoint) -> Iterator[kit.Note]:
    held = {*checkpoint.extra, *(key for state in checkpoint.rank_state for key in state)}
    held |= {"optimizer"} if checkpoint.optimizer else set()
    if lacking := [key for key in names.TORCHTITAN_STATE if key not in held]:
        message = (
            "torchtitan loads the output as initial weights: as step-0, or by initial_load_path. "
            f"To resume from it, the job also needs {kit.some(lacking)}: give --like one of its "
            "step folders."
        )
        yield kit.Note("info", message)
