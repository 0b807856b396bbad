"""The optimizer of a run without ZeRO, read and written. It is keyed by position.

In fp32 it is torch's own state dict. In fp16 and bf16 a wrapper adds the loss scale and the
masters: one for each parameter or, around FusedAdam, one flat tensor for each group.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from attrs import evolve, frozen

from ckptreg import toolkit as kit
from ckptreg.toolkit import Checkpoint, FlatUnit, Location, Note, Optimizer, RankGrid, Tensor
from ckptreg_plugins.trainers.deepspeed import experts, joining, optimizers
from ckptreg_plugins.trainers.deepspeed.model_files import ModelFiles, load_rank_file
from ckptreg_plugins.trainers.deepspeed.options import WriteOptions
from ckptreg_plugins.trainers.deepspeed.partitions import Shapes

EXPERT_STEM = "expp_rank_{}_mp_rank_{:02}_optim_states"
_FLAT = ("fp32_groups_flat", "single_partition_of_fp32_groups")
_SCALER = (
    *("cur_scale", "cur_iter", "last_overflow_iter"),
    *("scale_factor", "scale_window", "cur_hysteresis"),
)


@frozen
class Saved:
    """One rank's optimizer."""

    file: Location
    inner: Mapping[str, Any]
    masters: Sequence[Sequence[Tensor]] = ()
    is_flat: bool = False
    padding: int = 0
    """The most elements that may follow a flat group's last parameter."""
    extra: Mapping[str, Any] | None = None

    @staticmethod
    def of(tree: Mapping[str, Any], file: Location) -> "Saved":
        if "param_groups" in tree:
            return Saved(file, tree, extra=Optimizer.from_tree(tree).extra)
        flat = next((tree[key] for key in _FLAT if key in tree), None)
        if max(tree.get("partition_count", [1])) > 1 or not (flat or "fp32_groups" in tree):
            raise kit.UnsupportedError(
                f"{file} holds only one rank's part of the optimizer, as a bf16 pipeline without "
                "ZeRO saves it, or a wrapper that is not DeepSpeed's. -r optimizer=false reads the "
                "weights alone, and loses the optimizer's state."
            )
        inner = tree.get("optimizer_state_dict") or tree["base_optimizer_state"]
        masters = [[each] for each in flat] if flat else tree["fp32_groups"]
        known = {*optimizers.STRUCTURE, *_FLAT, *_SCALER, "fp32_groups"}
        extra = {key: value for key, value in tree.items() if key not in known}
        if "cur_scale" in tree:
            start = optimizers.loss_scaling(0 if tree["dynamic_loss_scale"] else tree["cur_scale"])
            start["loss_scaler"] |= {key: tree[key] for key in _SCALER if key in tree}
            extra = start | extra
        return Saved(file, inner, masters, bool(flat), int("partition_count" in tree), extra)

    @property
    def groups(self) -> Sequence[Mapping[str, Any]]:
        groups: Sequence[Mapping[str, Any]] = self.inner["param_groups"]
        return groups

    def shape_of(self, key: int) -> tuple[int, ...] | None:
        """The shape of a parameter, if its slots show it."""
        slots = self.inner["state"].get(key, {})
        shapes = {v.shape for k, v in slots.items() if k != "step" and isinstance(v, Tensor)}
        return shapes.pop() if len(shapes) == 1 else None

    def named(self, groups: Sequence[Shapes], weights: Mapping[str, Any]) -> Optimizer:
        state: dict[str, dict[str, Any]] = {}
        for index, (group, shapes) in enumerate(zip(self.groups, groups, strict=True)):
            own = [dict(self.inner["state"].get(key, {})) for key in group["params"]]
            if self.masters:
                own = [{"master": m, **s} for m, s in zip(self.masters[index], own, strict=True)]
            if self.is_flat:
                unit, label = FlatUnit.of(shapes), f"Group {index} of {self.file}"
                cut = {slot: unit.spread(value, label) for slot, value in own[0].items()}
                own = [{slot: each[name] for slot, each in cut.items()} for name in shapes]
            state |= dict(zip(shapes, own, strict=True))
        for name, slots in state.items():
            weight, moment = weights[name], slots.get("exp_avg", weights[name])
            if getattr(moment, "shape", weight.shape) != weight.shape or (
                self.masters and not kit.rounds_to(slots["master"], weight)
            ):
                raise kit.DamagedError(
                    f"The state in {self.file} is not that of {name}: a file is from another run "
                    "or step, or param_names is in the wrong order."
                )
        numbered = [{**group, "params": [index]} for index, group in enumerate(self.groups)]
        named = optimizers.named_optimizer(
            state, numbered, list(map(list, groups)), self.extra or {}
        )
        return evolve(named, state={name: slots for name, slots in named.state.items() if slots})


def load(model: ModelFiles) -> list[Saved]:
    """The optimizer of each expert-parallel rank, or the only one. Empty if none was saved."""
    tree = model.first.get("optimizer")
    first = [] if tree is None else [Saved.of(tree, model.grid.first)]
    if not experts.counts_of(model.first["module"] or ()):
        return first
    pattern = rf"expp_rank_(?P<ep>\d+)_mp_rank_0*{model.number}_optim_states\.pt"
    if not (grids := RankGrid.find(model.save, pattern)):
        if first:
            raise kit.NotFoundError(f"{model.save} lacks {EXPERT_STEM.format(0, model.number)}.pt.")
        return []
    sizes = (experts.stated_size(group) for each in first for group in each.groups)
    files = grids[0].complete({"ep": max(filter(None, sizes), default=None)})
    trees = zip(model.save.map(load_rank_file, files), files, strict=True)
    return [Saved.of(each["optimizer"], file) for each, file in trees if each["optimizer"]]


def named_optimizer(model: ModelFiles, saved: Sequence[Saved]) -> Optimizer:
    """The optimizer of all expert-parallel ranks, under global names."""
    module, ranks = model.first["module"], []
    dealt = experts.Experts(experts.counts_of(module), len(saved))
    for rank, each in enumerate(saved):
        groups = [
            {dealt.global_name(name, rank): shape for name, shape in group.items()}
            for group in model.param_shapes
        ]
        ranks.append(each.named(groups, module))
    optimizer = joining.join_optimizers(ranks) if ranks[1:] else ranks[0]
    listed = set(optimizer.keys)
    if any(name not in listed and experts.renumbered(name, 0) in listed for name in module):
        stem = EXPERT_STEM.format(len(saved), model.number)
        raise kit.NotFoundError(f"{model.save} lacks {stem}.pt: some experts have no state.")
    return optimizer


def is_wrapped(checkpoint: Checkpoint) -> bool:
    """Whether the job trains in 16 bits, and so has masters."""
    keys = checkpoint.optimizer.keys if checkpoint.optimizer else ()
    return any(checkpoint.model[str(key)].dtype.name != "float32" for key in keys)


def scaling_notes(checkpoint: Checkpoint) -> list[Note]:
    """The warning for the moments of an fp16 run that enters or leaves stage 0."""
    optimizer = checkpoint.optimizer or Optimizer()
    scale = kit.settings_of(optimizer.extra.get("loss_scaler")).get("cur_scale", 1)
    if scale == 1 or kit.main_dtype(checkpoint) != "float16":
        return []
    message = (
        "Under stage 0 in fp16, DeepSpeed 0.20.3 divides the gradients by a loss scale "
        f"({scale}) that it never applied. The moments are carried as they are, so a run of that "
        "version takes other steps after it enters or leaves stage 0, until they have adapted."
    )
    return [Note("warning", message, about="optimizer")]


def is_flat(optimizer: Optimizer, options: WriteOptions) -> bool:
    """Whether the groups are FusedAdam's, and not torch's, LAMB's or Muon's."""
    if options.fused_adam is not None:
        return options.fused_adam
    return all(
        optimizers.is_fused(group)
        and group.keys().isdisjoint({"maximize", "max_coeff", "use_muon"})
        for group in optimizer.param_groups
    )


def saved_tree(optimizer: Optimizer, flat: bool) -> dict[str, Any]:
    """What one rank saves. An optimizer without masters is an fp32 job's."""
    if not optimizer.masters:
        return _with_integer_steps(optimizer).numbered().to_tree()
    if flat:
        units = {
            str(index): FlatUnit.of({n: optimizer.state[n]["master"] for n in group["params"]})
            for index, group in enumerate(optimizer.param_groups)
        }
        optimizer = kit.flatten_optimizer(optimizer, units)
    inner = evolve(_with_integer_steps(optimizer), extra={}).numbered().to_tree()
    masters = [
        [inner["state"][key].pop("master") for key in group["params"]]
        for group in inner["param_groups"]
    ]
    inner["state"] = {key: slots for key, slots in inner["state"].items() if slots}
    extra = dict(optimizer.extra)
    scaler = {"cur_iter": 0, **extra.pop("loss_scaler")}
    tree = {**extra, **{key: scaler[key] for key in _SCALER if key in scaler}}
    key, masters_tree = (
        (_FLAT[0], [each[0] for each in masters]) if flat else ("fp32_groups", masters)
    )
    return {**tree, "optimizer_state_dict": inner, key: masters_tree}


def _with_integer_steps(optimizer: Optimizer) -> Optimizer:
    """Count as the fused classes do, in the groups that suit them. torch's take that too."""
    state = dict(optimizer.state)
    for group in filter(optimizers.is_fused, optimizer.param_groups):
        for key in (key for key in group["params"] if "step" in state.get(key, {})):
            state[key] = {**state[key], "step": kit.step_count(state[key]["step"])}
    groups = [
        group
        if not optimizers.is_fused(group) or (step := optimizer.greatest_step(group)) is None
        else {**group, "step": kit.step_count(step)}
        for group in optimizer.param_groups
    ]
    return evolve(optimizer, state=state, param_groups=groups)
