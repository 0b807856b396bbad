"""Writing a universal checkpoint that has what the loaders of all ZeRO stages look for."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from ckptreg import toolkit as kit
from ckptreg.toolkit import Checkpoint, Note, Optimizer, Plan, Target, Tensor
from ckptreg_plugins.trainers.deepspeed import experts, folder, optimizers, saving, slices
from ckptreg_plugins.trainers.deepspeed.details import (
    Details,
    Pipeline,
    max_group_size,
    pipeline_of,
)
from ckptreg_plugins.trainers.deepspeed.experts import Experts
from ckptreg_plugins.trainers.deepspeed.folder import MASTER
from ckptreg_plugins.trainers.deepspeed.preparation import prepare, with_names


def fit(checkpoint: Checkpoint, target: Target) -> Checkpoint:
    dealt = Experts.for_layout(checkpoint.model, target.layout.size("ep"))
    if ties := list(filter(str.isdecimal, (pipeline_of(checkpoint) or Pipeline()).last_ties)):
        raise kit.OptionError(
            f"Layer {ties[0]} is tied, and a job loads it by a key that a save without ZeRO lacks. "
            f"Give the key of its TiedLayerSpec, as in -r tied_layers=embed:{ties[0]}."
        )
    checkpoint = prepare(with_names(checkpoint), target.options, dealt)
    if (size := target.options.vocab_size) is None:
        return checkpoint
    names = _vocabulary(checkpoint)
    if not names or not all(0 < size <= checkpoint.model[name].shape[0] for name in names):
        raise kit.OptionError(f"The source has no padded vocabulary of {size} rows or more.")
    cut = kit.map_parameters(checkpoint, lambda name, t: t[:size] if name in names else t)
    return cut.with_notes(Note("dropped", f"The rows after the first {size} of {kit.some(names)}."))


def _vocabulary(checkpoint: Checkpoint) -> list[str]:
    details = Details.of(checkpoint)
    names = details.vocabulary if details else ()
    return [name for name in names or slices.vocabulary(checkpoint, {}) if name in checkpoint.model]


def _hints(checkpoint: Checkpoint, target: Target) -> dict[str, dict[str, Any]]:
    """What a tensor-parallel job needs to know of each tensor to take its slice."""
    layout = kit.Layout({"tp": 2}, [*target.layout.rules, *slices.stock_rules(checkpoint)])
    unknown = set(layout.uncovered(checkpoint.model).get("tp", ()))
    hints = {
        name: slices.hints_of(layout.placements(name, tensor.ndim).get("tp"), tensor.shape)
        for name, tensor in checkpoint.model.items()
        if name not in unknown
    }
    padded = _vocabulary(checkpoint)
    return hints | {name: {**hints.get(name, {}), "vocab_tensor": True} for name in padded}


def plan(checkpoint: Checkpoint, target: Target) -> Plan:
    tag = saving.tag_of(checkpoint, target, "_universal")
    hints, plain_names = _hints(checkpoint, target), list(checkpoint.model)
    checkpoint = saving.under_saved_names(checkpoint, target.options)
    hints = {
        k: hints.get(plain, {}) for plain, k in zip(plain_names, checkpoint.model, strict=True)
    }
    dealt = Experts.for_layout(checkpoint.model, target.layout.size("ep"))
    optimizer = saving.optimizer_or_masters(checkpoint)
    limit = max_group_size(checkpoint, target.options.max_group_size)
    ranks = [dealt.local_optimizer(optimizer, rank, limit) for rank in range(dealt.size)]
    state, inner = _saved_state(ranks, hints)
    files = [
        kit.lazy_file(f"{tag}/zero/{_entry(name)}/{_entry(slot)}.pt", kit.plan_torch_save, tree)
        for name, slots in state.items()
        for slot, tree in slots.items()
    ]
    wrapper = {**optimizers.saved_extra(optimizer), "ds_version": saving.VERSION}
    if checkpoint.optimizer:
        wrapper |= {"param_groups": inner["param_groups"], "optimizer_state_dict": inner}
    files.append(kit.lazy_file(f"{tag}/{folder.GLOBAL_STATE}", kit.plan_torch_save, wrapper))

    # Each stage looks for a model file of its own name. One copy of the weights is enough.
    model = checkpoint.model
    shapes = [{name: model[name].shape for name in g["params"]} for g in ranks[0].param_groups]
    whole = saving.model_tree(checkpoint, shapes, world_size=1)
    if dealt.counts:
        whole["buffer_names"] = saving.names_with_role(checkpoint, "buffer")
    lean = saving.sliced_tree(dict(whole, frozen_param_shapes=None, frozen_param_fragments=None), 0)
    files += [
        saving.state_file(tag, "zero_pp_rank_0_mp_rank_00_model_states", lean),
        saving.state_file(tag, "mp_rank_00_model_states", whole),
    ]
    return saving.plan_save(folder.UNIVERSAL, tag, files, _advice(checkpoint, dealt))


def _entry(name: str) -> str:
    if not re.fullmatch(folder.ENTRY_NAME, name) or len(name.encode()) > 250:
        raise kit.UnsupportedError(
            f"A universal checkpoint names files after parameters and slots, and {name!r:.80} "
            "cannot be a file's name. Use --to deepspeed."
        )
    return name


def _saved_state(
    ranks: Sequence[Optimizer], hints: Mapping[str, Mapping[str, Any]]
) -> tuple[dict[str, dict[str, Any]], dict[str, Any]]:
    """The contents of each parameter's files, and the inner optimizer of `optimizer_state.pt`.

    The loader looks for an expert under the name that it has on its rank. So each such file has
    the experts of all `ranks` stacked, and the marks that make a rank take its own.
    """

    def content(name: str, slot: str) -> dict[str, Any]:
        value, marks = ranks[0].state[name][slot], hints.get(name, {})
        if not experts.expert_of(name):
            return {"param": value, **marks}
        if ranks[1:]:
            value = Tensor.concat([r.state[name][slot].reshape((1, *value.shape)) for r in ranks])
            marks = {k: v + 1 if k == "cat_dim" else v for k, v in marks.items()}
        return {"param": value, **marks, "is_expert_param": True, "ep_num_experts": len(ranks)}

    optimizer = ranks[0]
    state: dict[str, dict[str, Any]] = {}
    groups, steps = [], {}
    for index, group in enumerate(optimizer.param_groups):
        saved, scalars = optimizers.saved_group(optimizer, group, [index])
        if others := {*scalars, *optimizer.state[group["params"][0]].keys() & {MASTER}} - {"step"}:
            raise kit.UnsupportedError(
                f"A universal checkpoint cannot hold the slot {kit.some(sorted(others))}. "
                "Use --to deepspeed."
            )
        groups.append(saved)
        steps[index] = scalars
        # This loader gives the optimizer the step as it is. torch's needs a tensor, which the
        # fused ones take too. Under stage 3 sub-groups share it, so they keep their integer.
        if "step" in scalars:
            scalars = {"step": kit.step_tensor(optimizer.state[group["params"][0]]["step"])}
            steps[index] = scalars if "maximize" in group else steps[index]
        for name in group["params"]:
            slots = (slot for slot in optimizer.state[name] if slot not in scalars)
            state[name] = {
                MASTER if k == "master" else k: content(name, k) for k in slots
            } | scalars
    return state, {"state": steps, "param_groups": groups}


def _advice(checkpoint: Checkpoint, dealt: Experts) -> Iterator[Note]:
    if dealt.counts:
        yield Note(
            "info",
            f"The job needs MoE(ep_size={dealt.size}), and any world size that this divides. "
            "--layout ep=N writes for another ep_size.",
        )
    if (padded := _vocabulary(checkpoint)) and "args" in checkpoint.extra:
        yield Note(
            "info",
            f"{padded[0]} has {checkpoint.model[padded[0]].shape[0]} rows, padding included. For a "
            "job that pads to fewer, give the number of tokens as -w vocab_size=.",
        )
    groups = checkpoint.optimizer.param_groups if checkpoint.optimizer else ()
    if any(group.get("use_muon") for group in groups):
        yield Note(
            "warning",
            "The universal loader cuts Muon's momentum as it cuts the masters, which suits only a "
            "job that offloads its optimizer or has one rank. --to deepspeed resumes any.",
        )
    if frozen := saving.names_with_role(checkpoint, "frozen"):
        yield Note(
            "warning",
            "DeepSpeed restores no frozen parameter from a universal checkpoint. The job must set "
            f"{kit.some(frozen)} itself; the model file has them. "
            "--to deepspeed restores them.",
        )
    if not checkpoint.optimizer:
        yield saving.MODULE_ONLY
    elif len(checkpoint.optimizer.param_groups) > 1:
        yield Note(
            "info",
            "Under stage 3, DeepSpeed's universal loader gives every group the first one's "
            "settings, and one step between them. --to deepspeed -w stage=3 resumes exactly.",
        )
    elif optimizers.is_fused(group := checkpoint.optimizer.param_groups[0]):
        fault = (
            "advances the step once for each sub-group"
            if "maximize" in group
            else "cannot have torch's Adam, which refuses this step"
        )
        message = f"A job of stage 3 {fault}. --to deepspeed -w stage=3 resumes exactly."
        yield Note("info", message)
