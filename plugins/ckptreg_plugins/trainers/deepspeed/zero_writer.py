"""Making ZeRO's optimizer files: each data-parallel rank's part of the masters and the slots."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import attrs

from ckptreg import toolkit as kit
from ckptreg.toolkit import Optimizer, Tensor
from ckptreg_plugins.trainers.deepspeed import optimizers, saving
from ckptreg_plugins.trainers.deepspeed.partitions import (
    MOMENTUM,
    FlatGroup,
    SlicedGroup,
    WholeGroup,
    Zero,
)

_FRAGMENT = kit.Global("deepspeed.utils.tensor_fragment", "fragment_address")

TreeOfRank = Callable[[int, int], dict[str, Any]]
"""Gives a file's contents, from its data-parallel rank and its place among its experts' holders."""


def flat_groups(
    weights: Mapping[str, Tensor], group: Mapping[str, Any], world_size: int, zero: Zero
) -> Sequence[FlatGroup]:
    members = {name: weights[name] for name in group["params"]}
    if zero.stage == 3:
        return SlicedGroup.all_of(members, world_size, zero)
    return [WholeGroup.of(members, world_size, zero)]


def optimizer_trees(
    optimizer: Optimizer,
    groups: Sequence[Sequence[FlatGroup]],
    zero: Zero,
    with_state: bool,
    whole_momentum: bool,
) -> TreeOfRank:
    """The contents of each rank's optimizer file. Without state, it has only the masters."""
    saved_groups, of_experts = [], list[bool]()
    flat_slots: list[dict[str, Callable[[int], Any]]] = []
    for group, parts in zip(optimizer.param_groups, groups, strict=True):
        numbers = range(len(flat_slots), len(flat_slots) + len(parts))
        saved, scalars = optimizers.saved_group(optimizer, group, numbers)
        saved_groups.append(saved)
        of_experts += [bool(group.get("moe"))] * len(parts)
        flat_slots += [
            {
                slot: _on_every_rank(scalars[slot])
                if slot in scalars
                else _split(optimizer, part, slot, whole_momentum and bool(group.get("use_muon")))
                for slot in optimizer.state[group["params"][0]]
            }
            for part in parts
        ]
    layout_of = _layouts([part for parts in groups for part in parts], zero)
    masters_key, inner_key = (
        ("fp32_flat_groups", "optimizer_state_dict")
        if zero.stage == 3
        else ("single_partition_of_fp32_groups", "base_optimizer_state")
    )

    def tree_of(rank: int, expert_rank: int) -> dict[str, Any]:
        places = [expert_rank if is_of_experts else rank for is_of_experts in of_experts]
        state = [
            {slot: part_of(place) for slot, part_of in each.items()}
            for each, place in zip(flat_slots, places, strict=True)
        ]
        tree = {**optimizers.saved_extra(optimizer), **layout_of(places)}
        tree[masters_key] = [each.pop("master") for each in state]
        if with_state:
            by_number = {index: each for index, each in enumerate(state) if each}
            tree[inner_key] = {"state": by_number, "param_groups": saved_groups}
        config = {"zero_optimization": attrs.asdict(zero)}
        return {"optimizer_state_dict": tree, "ds_config": config, "ds_version": saving.VERSION}

    return tree_of


def _split(optimizer: Optimizer, part: FlatGroup, slot: str, is_muon: bool) -> Callable[[int], Any]:
    tensors = {name: optimizer.state[name][slot] for name in part.shapes}
    if not (is_muon and slot == MOMENTUM and isinstance(part, WholeGroup)):
        return part.split(tensors, slot)
    units, empty = part.matrices(), Tensor.zeros(next(iter(tensors.values())).dtype, (0,))
    return lambda rank: units[rank].flatten(tensors, slot) if units[rank].numel else empty


def _on_every_rank(value: Any) -> Callable[[int], Any]:
    # Equal views would load as one tensor, and each sub-group would advance the others' step.
    if isinstance(value, Tensor):
        value = Tensor.from_bytes(value.tobytes(), value.dtype, value.shape)
    return lambda rank: value


def _layouts(flats: Sequence[FlatGroup], zero: Zero) -> Callable[[Sequence[int]], dict[str, Any]]:
    """What a rank records of the layout, given its place in each group, for DeepSpeed's scripts."""
    common = {"zero_stage": zero.stage, "ds_version": saving.VERSION}
    if not (wholes := [group for group in flats if isinstance(group, WholeGroup)]):
        return lambda places: {**common, "partition_count": flats[0].world_size}
    paddings, gaps = [group.paddings() for group in wholes], [group.gaps for group in wholes]
    fragments = [group.padded.fragments(group.world_size) for group in wholes]
    return lambda places: {
        **common,
        "partition_count": [group.world_size for group in wholes],
        "group_paddings": [by_rank[at] for by_rank, at in zip(paddings, places, strict=True)],
        "param_alignment_paddings": gaps,
        "param_slice_mappings": [
            {
                name: _FRAGMENT.instance({"numel": part.numel, "start": part.rank_offset})
                for name, part in by_rank[at].items()
            }
            for by_rank, at in zip(fragments, places, strict=True)
        ],
    }
