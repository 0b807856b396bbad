"""Giving Adam's groups the keys that the target's optimizer reads."""

from collections.abc import Iterator, Mapping
from typing import Any

from attrs import evolve

from ckptreg.checkpoint import MASTER_PARAM, Checkpoint, Optimizer, adam, step_count, step_tensor
from ckptreg.checkpoint.adam import DECOUPLED, Group
from ckptreg.contract import Adam
from ckptreg.errors import some
from ckptreg.notes import Note
from ckptreg.tensor import Tensor


def with_adam_groups(checkpoint: Checkpoint, kind: Adam) -> Checkpoint:
    """Add what the target's Adam looks up. No saved setting is changed or removed."""
    saved = checkpoint.optimizer
    if saved is None or not any(adam.is_adam(saved, group) for group in saved.param_groups):
        return checkpoint
    optimizer, envelope = saved.with_steps_settled(), checkpoint.envelope
    if kind == "torch" and _is_transformer_engines(checkpoint, optimizer):
        message = (
            "The optimizer keeps Transformer Engine's form, with the step in its groups. "
            "--weights master gives torch's AdamW a state that it loads."
        )
        envelope = evolve(envelope, step_in_groups=True)
        checkpoint = evolve(checkpoint, optimizer=optimizer, envelope=envelope)
        return checkpoint.with_notes(Note("info", message))

    added: dict[str, Any] = {}
    groups, warnings = [], list[str]()
    for group in optimizer.param_groups:
        if adam.is_adam(optimizer, group):
            wanted = _wanted(group, kind, envelope.decoupled_weight_decay)
            added |= (lacking := {k: v for k, v in wanted.items() if k not in group})
            warnings += _warnings(group, kind, envelope.decoupled_weight_decay)
            group = {**group, **lacking}
        groups.append(group)
    optimizer = evolve(optimizer, param_groups=groups)
    said = list(_additions(added, optimizer, kind, envelope.decoupled_weight_decay))
    if kind != "fused" and envelope.step_in_groups:
        optimizer = _with_step_in_both(optimizer)
        envelope = evolve(envelope, step_in_groups=False)
        said.append(
            "Each parameter gets its group's step, as torch's Adam needs. Transformer Engine's "
            "load_state_dict refuses that: for such a job, give --like one of its checkpoints."
        )
    return evolve(checkpoint, optimizer=optimizer, envelope=envelope).with_notes(
        *(Note("info", message) for message in said),
        *(Note("warning", message) for message in dict.fromkeys(warnings)),
    )


def _is_transformer_engines(checkpoint: Checkpoint, optimizer: Optimizer) -> bool:
    """Recognise Transformer Engine's state. No one state dict suits both it and torch."""
    counts = checkpoint.envelope.step_in_groups or any("step" in g for g in optimizer.param_groups)
    return counts and any(MASTER_PARAM in slots for slots in optimizer.state.values())


def _wanted(group: Group, kind: Adam, decoupled: bool | None) -> Mapping[str, Any]:
    if kind == "fused":
        return {"bias_correction": adam.corrects_bias(group)}
    # `load_state_dict` supplies defaults itself, but its L2 decay is wrong after a fused Adam.
    if not (adam.is_fused(group) or kind == "torch-by-key"):
        return {}
    if adam.is_torchs(group) and not adam.is_fused(group):
        # An older torch does not say if it was Adam or AdamW. Given None, each keeps its own way.
        return {**adam.ADAMW_DEFAULTS, DECOUPLED: decoupled}
    return {**adam.ADAMW_DEFAULTS, DECOUPLED: decoupled is not False}


def _additions(
    added: Mapping[str, Any], optimizer: Optimizer, kind: Adam, decoupled: bool | None
) -> Iterator[str]:
    listed = some((f"{key}={value}" for key, value in added.items()), len(added))
    if added:
        reader = "the fused Adam classes" if kind == "fused" else "torch's AdamW"
        yield f"Added to the optimizer's groups, for {reader}: {listed}."
    if added.get(DECOUPLED) and decoupled is None:
        yield (
            "The source does not record whether its weight decay was decoupled. It is taken to be, "
            "which is the default of the fused Adam classes."
        )
    if added and kind == "torch-by-key" and "initial_lr" not in optimizer.param_groups[0]:
        yield (
            "A job with one of torch's LR schedulers also asks for the groups' initial_lr, which "
            "the source lacks. For such a job, give --like one of its checkpoints, or load with "
            "ckptreg.StorageReader."
        )


def _warnings(group: Group, kind: Adam, decoupled: bool | None) -> Iterator[str]:
    """Warn of settings that the target's usual optimizer loads and then ignores."""
    ignored = some(adam.ignored_settings(group, by_torch=kind != "fused"))
    is_l2 = adam.decay_is_decoupled(group, decoupled) is False
    if kind == "fused":
        if ignored:
            yield f"The fused Adam classes ignore {ignored}. The job must use torch's Adam."
        if is_l2:
            yield (
                "The source's weight decay is an L2 penalty, and a fused Adam decouples it by "
                "default. The job must set adam_w_mode to false, or use torch.optim.Adam."
            )
    elif adam.is_fused(group) or not adam.is_torchs(group):
        if ignored:
            yield f"torch's Adam ignores {ignored}, and so will take other steps."
        if is_l2:
            yield (
                "The source's weight decay is an L2 penalty, and AdamW decouples it whatever it "
                "loads. The job must use torch.optim.Adam."
            )


def _with_step_in_both(optimizer: Optimizer) -> Optimizer:
    """Put the step in each parameter's state for torch, and keep the group's for Apex."""
    groups = optimizer.with_step_in_groups().param_groups
    state = {
        # A capturable fused Adam has an integer tensor of shape (1,), where torch's is 0-d.
        key: {**slots, "step": step_tensor(step_count(slots["step"]))}
        if isinstance(slots.get("step"), Tensor)
        else slots
        for key, slots in optimizer.state.items()
    }
    return evolve(optimizer, state=state, param_groups=groups)
