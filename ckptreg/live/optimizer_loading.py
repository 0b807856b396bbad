"""Planning the load of a saved optimizer into a running one."""

from collections.abc import Mapping, Sequence
from functools import partial
from itertools import chain
from typing import Any

import torch
from attrs import frozen

from ckptreg.checkpoint import (
    MASTER,
    MASTER_PARAM,
    Checkpoint,
    Optimizer,
    remainders,
    step_count,
    trees,
)
from ckptreg.checkpoint.block_moments import BlockMoment
from ckptreg.checkpoint.one_optimizer import with_one_optimizer
from ckptreg.checkpoint.packing import saved_optimizers
from ckptreg.checkpoint.torch_trees import real_tree
from ckptreg.errors import some
from ckptreg.live.block_moments import block_moment, local_part
from ckptreg.live.load_plan import LoadPlan
from ckptreg.live.model import LiveModel
from ckptreg.live.optimizer import LiveOptimizer, is_elementwise
from ckptreg.live.optimizer_kind import OptimizerKind
from ckptreg.tensor import Tensor
from ckptreg.tensor.local_shards import LocalShards
from ckptreg.tensor.remainders import JoinedMaster, split_master
from ckptreg.tensor.torch_bridge import torch_dtype

State = Mapping[str, Any]

# These say how this job runs its steps, and not what a step is. Some need a certain device.
_JOB_SETTINGS = ("params", "param_names", "foreach", "fused", "capturable", "differentiable")
_FROM_THE_WEIGHT = object()
"""Stands for a master that is copied from its weight, once that is loaded."""


def plan_optimizers(
    optimizers: Sequence[torch.optim.Optimizer],
    model: LiveModel,
    checkpoint: Checkpoint,
    plan: LoadPlan,
) -> dict[str, Tensor]:
    """Add the optimizers to `plan`. Return the masters to load in place of the rounded weights."""
    lives = [LiveOptimizer(optimizer, model) for optimizer in optimizers]
    if checkpoint.optimizer is None:
        plan.missing.append("an optimizer")
        return {}
    if (saved := _keyed_by_name(checkpoint.optimizer, lives, model, plan)) is None:
        return {}
    own = {name for live in lives for name in live.names(*live.parameters)}
    plan.unexpected += [f"optim/{key}" for key in saved.state if key not in own]
    masters: dict[str, Tensor] = {}
    for live in lives:
        masters |= _plan_optimizer(live, saved, model, checkpoint, plan)
    return masters


def for_one_optimizer(checkpoint: Checkpoint, live: LiveOptimizer) -> Checkpoint:
    """Of several saved optimizers, take the one that is `live`, unless `live` spans them."""
    sizes, names = list(map(len, live.groups)), set(live.names(*live.parameters))
    saved = (
        saved_optimizers(checkpoint.optimizer, checkpoint.envelope) if checkpoint.optimizer else []
    )
    for index, (_, each, _) in enumerate(saved if len(saved) > 1 else ()):
        has_sizes = [len(group["params"]) for group in each.param_groups] == sizes
        if has_sizes if each.is_positional else names <= set(each.keys):
            return with_one_optimizer(checkpoint, index)
    return checkpoint


def _plan_optimizer(
    live: LiveOptimizer, saved: Optimizer, model: LiveModel, checkpoint: Checkpoint, plan: LoadPlan
) -> dict[str, Tensor]:
    kind = OptimizerKind(live.optimizer, saved, checkpoint.envelope)
    saved = saved.with_steps_settled().with_master_slots()
    _Loader(live, saved, kind, plan).add_to_plan()
    if remainders(saved) and not kind.master_slot:
        plan.warnings.append(
            "The low 16 bits of the master weights are not loaded: the optimizer keeps none."
        )
    masters, found = dict[str, Tensor](), saved.masters
    for names in model.tied_names():
        if master := found.get(names[0]):
            if torch_dtype(master.dtype) == model.entries[names[0]].dtype:
                masters |= dict.fromkeys(names, master)
            elif not kind.master_slot:
                plan.warnings.append(
                    f"The {master.dtype} master weights are not loaded: the optimizer keeps none, "
                    "and the model has another dtype."
                )
    return masters


def _keyed_by_name(
    saved: Optimizer, lives: Sequence[LiveOptimizer], model: LiveModel, plan: LoadPlan
) -> Optimizer | None:
    """Key `saved` by the first name of each of the model's parameters, or record why not."""
    if not saved.is_positional:
        first = {name: names[0] for names in model.tied_names() for name in names}
        return saved.rekeyed(lambda name: first.get(name, name))
    names = [live.names(*parameters) for live in lives for parameters in live.groups]
    if any(len(live.members(parameter)) > 1 for live in lives for parameter in live.parameters):
        # Flat parameters come unit by unit. FSDP, too, takes positions for the model's order.
        order = {name: index for index, name in enumerate(model.entries)}
        names = [sorted(group, key=order.__getitem__) for group in names]
    positions = [group["params"] for group in saved.param_groups]
    if (counts := list(map(len, positions))) != list(map(len, names)):
        plan.faults.append(
            f"The saved optimizer has only positions, in groups of {counts}, and this one's "
            f"groups are of {list(map(len, names))}. Name the positions with param_names=."
        )
        return None
    known = dict(zip(chain(*positions), chain(*names), strict=True))
    return saved.rekeyed(lambda key: known.get(key, key))


@frozen
class _Loader:
    """Makes the state dict that the live optimizer will load, and plans the fills of its slots."""

    live: LiveOptimizer
    saved: Optimizer
    """The saved optimizer, keyed by name."""
    kind: OptimizerKind
    plan: LoadPlan

    def add_to_plan(self) -> None:
        live, saved, plan = self.live, self.saved, self.plan
        known = set(saved.keys)
        group_of = {key: group for group in saved.param_groups for key in group["params"]}
        state, groups, position = {}, [], 0
        for index, group in enumerate(live.optimizer.param_groups):
            names = live.names(*group["params"])
            sources = [group_of[name] for name in names if name in group_of]
            if not names and len(saved.param_groups) == len(live.groups):
                sources = [saved.param_groups[index]]
            settings = self._settings(sources, index)
            states = [*(saved.state.get(name, {}) for name in names), *sources[:1]]
            if self.kind.step_in_group and (count := self._group_step(states)) is not None:
                settings["step"] = self.kind.group_step(count, group)
            positions = list(range(position, position := position + len(group["params"])))
            groups.append({**group, **settings, "params": positions})
            for at, parameter in zip(positions, group["params"], strict=True):
                absent = [name for name in live.names(parameter) if name not in known]
                plan.missing += [f"optim/{name}" for name in absent if parameter.requires_grad]
                if slots := self._slots(parameter):
                    state[at] = slots
        loaded = {**real_tree(dict(saved.extra)), "state": state, "param_groups": groups}
        plan.finishers.append(partial(self._finish, loaded))

    def _finish(self, loaded: dict[str, Any]) -> None:
        pairs = [(self.live.parameters[at], slots) for at, slots in loaded["state"].items()]
        for parameter, slots in pairs if (name := self.kind.master_slot) else ():
            if slots.get(name) is _FROM_THE_WEIGHT:
                slots[name] = parameter.detach().to(torch.float32, copy=True)
        self.live.optimizer.load_state_dict(loaded)
        # torch has cast each slot to its parameter's dtype, which would round wider state.
        for parameter, slots in () if self.kind.converts_slots else pairs:
            self.live.optimizer.state[parameter].update(
                (slot, value)
                for slot, value in slots.items()
                if is_elementwise(slot, value, parameter.shape) and value.dtype != parameter.dtype
            )

    def _settings(self, sources: Sequence[State], index: int) -> dict[str, Any]:
        """Return a live group's hyperparameters, from the saved groups of its parameters."""
        distinct = {id(group): group for group in sources}.values()
        each = [{k: g[k] for k in g if k not in (*_JOB_SETTINGS, "step")} for g in distinct]
        if not all(trees.same(each[0], other) for other in each):
            self.plan.faults.append(
                f"The optimizer's group {index} mixes parameters that were saved with different "
                f"settings: {some((g['params'][0] for g in distinct), 4)}. Group them as saved."
            )
        settings: dict[str, Any] = real_tree(each[0]) if each else {}
        self.plan.warnings += self.kind.warnings(settings)
        return settings

    def _group_step(self, states: Sequence[State]) -> int | None:
        """Return a group's step, from the saved state of its parameters and their saved group."""
        steps = {id(each["step"]): each["step"] for each in states if "step" in each}
        counts = sorted(set(map(step_count, steps.values())))
        if len(counts) > 1 and not self.kind.step_in_slots:
            self.plan.warnings.append(
                "This optimizer has one step for each group. "
                f"Of {some(counts)}, it gets the greatest."
            )
        return counts[-1] if counts else None

    def _slots(self, parameter: torch.Tensor) -> dict[str, Any]:
        """Make one parameter's new state. Its large tensors are empty until the fills have run."""
        kind, plan, names = self.kind, self.plan, self.live.names(parameter)
        states = [self.saved.state.get(name, {}) for name in names]
        if any(state.keys() != states[0].keys() for state in states):
            plan.faults.append(_cannot_share(names, "slots"))
            return {}
        current = self.live.optimizer.state.get(parameter, {})
        shards = self.live.members(parameter)[0].shards_in(parameter)
        slots = {}
        for slot, first in states[0].items():
            label, old = f"optim/{names[0]}/{slot}", current.get(slot)
            is_scalar = not isinstance(first, Tensor) or not first.ndim or slot == "step"
            if slot in (MASTER, MASTER_PARAM) or (slot == "step" and not kind.step_in_slots):
                continue
            if moment := BlockMoment.of(first, f"{slot} of {names[0]}"):
                slots[slot] = block_moment(
                    moment, self.live.optimizer, parameter, slot == "exp_avg", plan
                )
            elif "qmap1" in states[0] and not shards.distributed:  # bitsandbytes' codes and tables
                slots[slot] = real_tree(first)
            elif is_elementwise(slot, first, shards.shape):
                dtype = kind.slot_dtype(parameter, old)
                is_reusable = is_elementwise(slot, old, parameter.shape) and old.dtype == dtype
                is_reusable = is_reusable and not hasattr(local_part(old), "codes")
                slots[slot] = old if is_reusable else _new_slot(parameter, dtype, shards)
                self._fill(parameter, slot, [state[slot] for state in states], slots[slot])
            elif is_scalar:
                if not all(trees.same(first, state[slot]) for state in states):
                    plan.faults.append(_cannot_share(names, slot))
                value = real_tree(first)
                slots[slot] = kind.slot_step(value) if slot == "step" else value
            elif isinstance(old, torch.Tensor) and shards.flat_order is None:
                slots[slot] = old
                plan.fill(label, first, LocalShards.of(old))
            elif not shards.distributed and _is_factor(first.shape, shards.shape):
                slots[slot] = real_tree(first)
            else:
                plan.check_shape(label, first, shards.shape)
        # A used optimizer shows which parameters it keeps masters of, and a fresh one has them all.
        master = kind.master_slot
        if master and (master in current or not current) and (slots or MASTER in states[0]):
            slots[master] = self._master(parameter, states)
        # FSDP1 gives no gradient, and so no state, to a parameter that lies on other ranks.
        return {} if shards.flat_order is not None and not parameter.numel() else slots

    def _master(self, parameter: torch.Tensor, states: Sequence[State]) -> Any:
        """Make the value of the master slot. The optimizer cannot take a step without one."""
        masters = [state.get(MASTER, state.get(MASTER_PARAM)) for state in states]
        first, kind = masters[0], self.kind
        if isinstance(first, JoinedMaster) and kind.keeps_remainder(parameter, False):
            masters = [master and split_master(master)[1] for master in masters]
            first = masters[0]
        is_low = isinstance(first, Tensor) and first.dtype.name == "int16"
        wants_low = kind.master_slot == MASTER_PARAM and kind.keeps_remainder(parameter, is_low)
        if first is None or is_low != wants_low:
            if first is not None and parameter.dtype != torch.float32:
                self.plan.warnings.append(
                    "The master weights lose their low 16 bits, and start from the model's "
                    "weights: only one of the two optimizers has store_param_remainders."
                )
            return torch.zeros_like(parameter, dtype=torch.int16) if wants_low else _FROM_THE_WEIGHT
        target = torch.zeros_like(parameter, dtype=torch_dtype(first.dtype))
        self._fill(parameter, MASTER, masters, target)
        return target

    def _fill(
        self, parameter: torch.Tensor, slot: str, values: Sequence[Any], target: torch.Tensor
    ) -> None:
        """Plan to fill `target` with the saved value of each of the parameter's members."""
        for member, value in zip(self.live.members(parameter), values, strict=True):
            self.plan.fill(f"optim/{member.names[0]}/{slot}", value, member.shards_in(target))


def _new_slot(parameter: torch.Tensor, dtype: torch.dtype, shards: LocalShards) -> torch.Tensor:
    """Make a slot to be filled. Only a flat parameter has padding, which no fill covers."""
    make = torch.empty_like if shards.flat_order is None else torch.zeros_like
    return make(parameter, dtype=dtype)


def _is_factor(slot: Sequence[int], shape: Sequence[int]) -> bool:
    """Tell whether a slot is its parameter reduced over some dims, as Adafactor's are."""
    if len(slot) == len(shape):
        return all(length in (1, full) for length, full in zip(slot, shape, strict=True))
    lengths = iter(shape)
    return all(length in lengths for length in slot)


def _cannot_share(names: Sequence[str], what: str) -> str:
    return (
        f"{some(names)} are one flat parameter here, and differ in their saved {what}. "
        "Wrap the model with use_orig_params=True."
    )
