"""Translating steps, groups and the loss scaler between DeepSpeed's conventions and torch's."""

from collections.abc import Container, Iterable, Mapping, Sequence
from typing import Any

from ckptreg import toolkit as kit
from ckptreg.toolkit import Note, Optimizer, Tensor

STRUCTURE = frozenset(
    {
        "base_optimizer_state",
        "base_optimizer_state_step",
        "single_partition_of_fp32_groups",
        "fp32_flat_groups",
        "optimizer_state_dict",
        "param_groups",
        "zero_stage",
        "partition_count",
        "group_paddings",
        "param_alignment_paddings",
        "param_slice_mappings",
        "ds_version",
        "ds_config",
        "universal_checkpoint_info",
    }
)
"""The keys that describe the partitions. The others, such as the loss scale, are state."""

_SCALERS = "deepspeed.runtime.fp16.loss_scaler"


def is_fused(group: Mapping[str, Any]) -> bool:
    """Whether a group suits FusedAdam, CPUAdam or FusedLamb, which count steps in integers."""
    return "bias_correction" in group


def decouples_decay(ds_config: Any) -> bool | None:
    """The `adam_w_mode` of the Adam that a config makes. None if the job brought its own."""
    stated = kit.settings_of(kit.settings_of(ds_config).get("optimizer"))
    if (kind := str(stated.get("type")).lower()) not in ("adam", "adamw"):
        return None
    return kind == "adamw" or bool(kit.settings_of(stated.get("params")).get("adam_w_mode", True))


def named_optimizer(
    state: Mapping[str, Mapping[str, Any]],
    saved_groups: Sequence[Mapping[str, Any]],
    flat_groups: Sequence[Sequence[str]],
    wrapper: Mapping[str, Any],
) -> Optimizer:
    """Name the groups, which list flat groups by number. `wrapper` is ZeRO's own state dict."""
    listed = sorted(index for group in saved_groups for index in group["params"])
    if listed != list(range(len(flat_groups))):
        raise ValueError(f"its groups have {len(listed)} flat parts, not {len(flat_groups)}")
    named: dict[str | int, Mapping[str, Any]] = {}
    groups = []
    for saved in saved_groups:
        names = [name for index in saved["params"] for name in flat_groups[index]]
        group = {**saved, "params": names}
        group.pop("param_names", None)  # of the parameters before they were flattened
        named |= {name: state[name] for name in names}
        if is_fused(group):
            # Apex counts in the group and DeepSpeed in slots. Either leaves the other count stale.
            in_group = [group.pop("step")] if "step" in group else []
            for name in names:
                if steps := [state[name]["step"], *in_group] if "step" in state[name] else in_group:
                    step = max(steps, key=kit.step_count) if len(steps) > 1 else steps[0]
                    named[name] = {**state[name], "step": kit.step_tensor(step)}
        groups.append(group)

    extra = {key: value for key, value in wrapper.items() if key not in STRUCTURE}
    scaler = extra.get("loss_scaler")
    if isinstance(scaler, kit.Foreign) and str(scaler.maker).startswith(_SCALERS):
        extra["loss_scaler"] = scaler.attributes  # so that loading it needs no DeepSpeed
    return Optimizer(named, groups, extra)


def unread(keys: Iterable[Any], known: Container[Any], where: object) -> list[Note]:
    """The note on the entries of an optimizer's file that are not `known`."""
    return kit.unread_entries((key for key in keys if key not in known), where, "optimizer")


def saved_group(
    optimizer: Optimizer, group: Mapping[str, Any], indices: Sequence[int]
) -> tuple[dict[str, Any], dict[str, Any]]:
    """A group as it is saved, and the scalar slots that its members share."""
    slots = optimizer.state[group["params"][0]]
    scalars = {slot: slots[slot] for slot in slots if not is_elementwise(optimizer, group, slot)}
    saved = {**group, "params": list(indices)}
    if is_fused(group) and "step" in scalars:
        saved["step"] = scalars["step"] = kit.step_count(scalars["step"])
    return saved, scalars


def is_elementwise(optimizer: Optimizer, group: Mapping[str, Any], slot: str) -> bool:
    """Whether a slot has an entry for each element of each of the group's parameters."""
    members = (optimizer.state[name] for name in group["params"])
    return slot != "step" and all(
        isinstance(value := slots.get(slot), Tensor) and value.shape == slots["master"].shape
        for slots in members
    )


def saved_extra(optimizer: Optimizer) -> dict[str, Any]:
    extra = dict(optimizer.extra)
    if isinstance(scaler := extra.get("loss_scaler"), dict) and "cur_scale" in scaler:
        kind = "DynamicLossScaler" if "scale_window" in scaler else "LossScaler"
        extra["loss_scaler"] = kit.Global(_SCALERS, kind).instance(scaler)
    return extra


def loss_scaling(scale: float) -> dict[str, Any]:
    """The state that a job starts with, given its `loss_scale` setting. 0 is dynamic."""
    scaler: dict[str, Any] = {"cur_scale": scale or 2.0**16, "dynamic": not scale}
    if not scale:
        scaler |= {
            "cur_iter": 0,
            "last_overflow_iter": -1,
            "scale_factor": 2.0,
            "scale_window": 1000,
            "min_scale": 1,
            "delayed_shift": 2,
            "cur_hysteresis": 2,
            "consecutive_hysteresis": False,
            "raise_error_at_min_scale": True,
            "dtype": kit.Global("torch", "float16"),
        }
    return {"loss_scaler": scaler, "dynamic_loss_scale": not scale, "overflow": False}
