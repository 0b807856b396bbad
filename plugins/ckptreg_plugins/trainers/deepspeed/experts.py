"""Mixtures of experts: their names, their parameter groups, and the ranks that hold them. No I/O.

A rank numbers its own experts from zero. The checkpoint has each under its global number.
"""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from attrs import evolve, frozen

from ckptreg import toolkit as kit
from ckptreg.toolkit import Optimizer, Tensor

MAX_GROUP_SIZE = 178_956_971
"""The elements of one rank's experts at which DeepSpeed starts another parameter group."""

_NAME = re.compile(r"(.*\.deepspeed_moe\.experts\.deepspeed_experts\.)(\d{1,9})(\..+)", re.S)
_GROUP_NAME = re.compile(r"ep_size_([1-9]\d{0,8})")

Group = Mapping[str, Any]


def expert_of(name: str) -> tuple[str, int] | None:
    """The layer and the number of the expert that a tensor belongs to. The layer is a prefix."""
    match = _NAME.fullmatch(name) if "deepspeed_experts" in name else None
    return (match[1], int(match[2])) if match else None


def renumbered(name: str, number: int) -> str:
    """The same tensor of another expert. Any other name stays as it is."""
    return _NAME.sub(rf"\g<1>{number}\g<3>", name) if expert_of(name) else name


def counts_of(names: Iterable[str]) -> dict[str, int]:
    """The number of experts in each layer."""
    counts: dict[str, int] = {}
    for layer, number in filter(None, map(expert_of, names)):
        counts[layer] = max(counts.get(layer, 0), number + 1)
    return counts


@frozen
class Experts:
    """The experts of a model, dealt in equal blocks to `size` expert-parallel ranks."""

    counts: Mapping[str, int]
    size: int

    @staticmethod
    def for_layout(names: Iterable[str], size: int) -> "Experts":
        """Refuse a size that the model does not allow, and a model that lacks an expert."""
        present = set(filter(None, map(expert_of, names := list(names))))
        if not (counts := counts_of(names)) and size > 1:
            raise kit.OptionError(
                f"ep={size} needs the experts of DeepSpeed's MoE layer, and no name has "
                ".deepspeed_moe.experts.deepspeed_experts. in it."
            )
        for layer, count in counts.items():
            if count % size:
                raise kit.OptionError(f"ep={size} does not divide the {count} experts of {layer}*.")
            for number in (number for number in range(count) if (layer, number) not in present):
                raise kit.UnsupportedError(f"The model lacks the expert {layer}{number}.")
        return Experts(counts, size)

    def place(self, name: str) -> tuple[int | None, str]:
        """The rank that holds a tensor, or None if all do, and the name that it has there."""
        if not (expert := expert_of(name)):
            return None, name
        rank, number = divmod(expert[1], self.counts[expert[0]] // self.size)
        return rank, renumbered(name, number)

    def global_name(self, name: str, rank: int) -> str:
        if not (expert := expert_of(name)):
            return name
        return renumbered(name, rank * (self.counts[expert[0]] // self.size) + expert[1])

    def local_optimizer(self, optimizer: Optimizer, rank: int, limit: float) -> Optimizer:
        """The optimizer as one rank has it, with expert groups of at most `limit` elements."""
        if not self.counts:
            return optimizer
        places = {key: self.place(str(key)) for key in optimizer.keys}
        names = {key: name for key, (holder, name) in places.items() if holder in (None, rank)}
        local, groups = optimizer.rekeyed(names.get), list[dict[str, Any]]()
        for group in local.param_groups:
            groups.append({**group, "params": []})
            size = 0
            for name in group["params"]:
                size += (numel := _numel(local.state.get(name, {})))
                if group.get("moe") and size > limit and groups[-1]["params"]:
                    groups.append({**group, "params": []})
                    size = numel
                groups[-1]["params"].append(name)
        return evolve(local, param_groups=groups)


def _numel(slots: Mapping[str, Any]) -> int:
    return max((value.numel for value in slots.values() if isinstance(value, Tensor)), default=0)


def data_ranks(rank: int, size: int, world_size: int, ds_config: Any) -> range:
    """The data-parallel ranks that hold the experts of one of `size` expert-parallel ranks."""
    if kit.settings_of(ds_config).get("use_data_before_expert_parallelism"):
        return range(rank * world_size // size, (rank + 1) * world_size // size)
    return range(rank, world_size, size)


def stated_size(group: Group) -> int | None:
    """The expert-parallel size that a parameter group is named after."""
    match = _GROUP_NAME.fullmatch(str(group.get("name"))) if group.get("moe") else None
    return int(match[1]) if match else None


def same_settings(a: Group, b: Group) -> bool:
    return kit.trees.same({**a, "params": None}, {**b, "params": None})


def with_groups_rejoined(optimizer: Optimizer, limit: float) -> Optimizer:
    """Join the expert groups that DeepSpeed cut at `limit`, and put the experts in order."""
    groups, size = list[dict[str, Any]](), 0
    for group in optimizer.param_groups:
        sizes = [_numel(optimizer.state.get(name, {})) for name in group["params"]]
        is_cut = bool(groups and sizes and group.get("moe")) and size <= limit < size + sizes[0]
        if is_cut and same_settings(groups[-1], group):
            groups[-1]["params"] += group["params"]
        else:
            groups.append({**group, "params": list(group["params"])})
        size = sum(sizes) // (stated_size(group) or 1)
    groups = [{**group, "params": in_order(group["params"])} for group in groups]
    return evolve(optimizer, param_groups=groups)


def in_order(names: Sequence[str]) -> list[str]:
    """Put each layer's experts together, by number, where the first of them stands."""
    firsts: dict[str, int] = {}
    keys = {}
    for index, name in enumerate(names):
        layer, number = expert_of(name) or (name, 0)
        keys[name] = firsts.setdefault(layer, index), number
    return sorted(names, key=keys.__getitem__)


def with_expert_groups(optimizer: Optimizer, experts: Experts, apart: bool) -> Optimizer:
    """Name the expert groups for the new size. With `apart`, as ZeRO needs, all experts get one."""
    if not experts.counts:
        return optimizer
    if len(sizes := set(filter(None, map(stated_size, optimizer.param_groups)))) > 1:
        raise kit.UnsupportedError(
            f"The layers have the expert-parallel sizes {kit.some(sorted(sizes))}, and a layout "
            "has one. --drop optimizer converts the weights alone, and loses the optimizer's state."
        )
    marks, groups, added = {"name": f"ep_size_{experts.size}", "moe": True}, [], []
    for group in optimizer.param_groups:
        members = [name for name in group["params"] if expert_of(name)]
        _require_alike(members, experts)
        if group.get("moe") or not (apart and members):
            groups.append({**group, **marks} if group.get("moe") else group)
            continue
        added.append({**group, **marks, "params": members})
        if dense := [name for name in group["params"] if not expert_of(name)]:
            groups.append({**group, "params": dense})
    return evolve(optimizer, param_groups=[*groups, *added])


def _require_alike(members: Sequence[str], experts: Experts) -> None:
    """Only rank 0 records what a group holds, so each rank must have the same names in it."""
    by_rank: dict[int | None, list[str]] = {rank: [] for rank in range(experts.size)}
    for rank, name in map(experts.place, members):
        by_rank[rank].append(name)
    if any(names != by_rank[0] for names in by_rank.values()):
        raise kit.OptionError(
            f"Under ep={experts.size} the ranks would have different parts of the group with "
            f"{members[0]}. If the job set max_group_size, give it as -r max_group_size=."
        )
