"""What a format should give back, worked out from its declared abilities and nothing else."""

from attrs import evolve

from ckptreg.checkpoint.adam import ADAMW_DEFAULTS, FUSED_DEFAULTS
from ckptreg.contract import Abilities
from ckptreg.testing.snapshot import Bits, Snapshot


def expect(source: Snapshot, can: Abilities, world_size: int) -> tuple[Snapshot, list[str]]:
    """Return what is kept and, for each loss, words of the warning that must report it."""
    kept, losses = source, []
    if kept.has_optimizer and not can.optimizer:
        kept = evolve(kept, optim={}, param_groups=[], optim_extra={})
        losses.append("the optimizer state")
    if kept.has_optimizer and can.slots == "masters":
        kept = _with_masters(kept)
    if kept.optim_extra and not can.optimizer_extra:
        kept = evolve(kept, optim_extra={})
        losses.append("no place for the optimizer's")
    groups = [group for group in kept.param_groups if group["params"] or can.empty_groups]
    if len(groups) < len(kept.param_groups):
        kept = evolve(kept, param_groups=groups)
        losses.append("group(s) with nothing to train")

    if not can.extra:
        model = {k: v for k, v in kept.model.items() if kept.aliases.get(k, k) in kept.weights}
        if kept.extra or len(model) < len(kept.model):
            losses.append("the extra state")
        kept = evolve(kept, model=model, extra={})

    if can.scheduler_key:
        kept = _with_scheduler_at(kept, can.scheduler_key)

    ranks = kept.rank_state
    if ranks and not (can.rank_state and len(ranks) == world_size):
        first = [ranks[0]] if can.extra or can.rank_state else []
        kept = evolve(kept, rank_state=first).normalized()
        losses.append("the state of each rank")
    return kept, losses


def additions(can: Abilities) -> tuple[str, ...]:
    """Return globs for the labels that a format may add. See docs/reference/optimizers.md."""
    keys = () if can.adam is None else FUSED_DEFAULTS if can.adam == "fused" else ADAMW_DEFAULTS
    return (*can.adds, *(f"param_groups/*/{key}" for key in keys))


def _with_scheduler_at(source: Snapshot, key: str) -> Snapshot:
    """Move the only scheduler, or of several the one under `lr_scheduler`."""
    found = [k for k, v in source.extra.items() if isinstance(v, dict) and "last_epoch" in v]
    moved = found if len(found) == 1 else {"lr_scheduler"}.intersection(found)
    return evolve(source, extra={key if k in moved else k: v for k, v in source.extra.items()})


def _with_masters(source: Snapshot) -> Snapshot:
    """Keep only trained parameters, each with a master. See docs/reference/master-weights.md."""
    members = [name for group in source.param_groups for name in group["params"]]
    trained = [name for name in members if source.optim.get(name)] or members
    optim = {
        name: {"master": _widened(source.model[name]), **source.optim.get(name, {})}
        for name in trained
        if source.model[name].data
    }
    groups = [
        {**group, "params": [name for name in group["params"] if name in optim]}
        for group in source.param_groups
    ]
    for group in groups:
        if any("step" in optim[name] for name in group["params"]):
            group.pop("step", None)
    return evolve(source, optim=optim, param_groups=groups)


def _widened(weight: Bits) -> Bits:
    """Cast to float32, keeping every bit. torch would set the quiet bit of a float16 NaN."""
    wide = weight.to("float32")
    if weight.dtype != "float16":
        return wide
    halves, words = memoryview(weight.data).cast("H"), memoryview(bytearray(wide.data)).cast("I")
    for index, half in enumerate(halves):
        if half & 0x7FFF > 0x7C00:
            words[index] = half >> 15 << 31 | 0xFF << 23 | (half & 0x3FF) << 13
    return evolve(wide, data=words.tobytes())


def in_any_order(snapshot: Snapshot) -> Snapshot:
    """Sort each group's members, for a format that keeps them in an order of its own."""
    groups = [{**g, "params": sorted(g["params"], key=str)} for g in snapshot.param_groups]
    return evolve(snapshot, param_groups=groups)
