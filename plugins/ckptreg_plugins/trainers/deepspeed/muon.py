"""Making one optimizer that DeepSpeed can step out of another trainer's, such as Muon beside Adam.

DeepSpeed's `MuonWithAuxAdam` takes its groups from the checkpoint, and asks each for `use_muon`.
It sorts Muon's matrices by their shapes, and the state is then loaded by position.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from attrs import evolve

from ckptreg import toolkit as kit
from ckptreg.toolkit import Checkpoint, Note, Optimizer, Tensor
from ckptreg_plugins.trainers.deepspeed import experts
from ckptreg_plugins.trainers.deepspeed.details import Details
from ckptreg_plugins.trainers.deepspeed.partitions import MOMENTUM

Group = Mapping[str, Any]

_FIXED: dict[str, list[Any]] = {
    "nesterov": [True],
    "ns_steps": [5],
    "ns_coefficients": [(3.4445, -4.775, 2.0315), [3.4445, -4.775, 2.0315]],
    "adjust_lr_fn": [None, "original"],
}
"""The settings of torch's Muon that DeepSpeed's lacks, and the values under which the two agree."""


def with_muon_groups(checkpoint: Checkpoint) -> Checkpoint:
    """Mark the groups of Muon and of Adam. Warn of other optimizers, which cannot become one."""
    optimizer = checkpoint.optimizer
    if not optimizer or Details.of(checkpoint):
        return checkpoint
    groups = optimizer.param_groups
    if any("use_muon" in group for group in groups):
        return checkpoint
    flags = [_is_muon(checkpoint, optimizer, group) for group in groups]
    others = [group for group, is_muon in zip(groups, flags, strict=True) if not is_muon]
    if not (any(flags) and all("exp_avg_sq" in _slots(optimizer, group) for group in others)):
        return checkpoint.with_notes(*_mixed_notes(checkpoint, optimizer))
    groups = [
        {**group, "weight_decay": group.get("weight_decay", 0.0), "use_muon": is_muon}
        for group, is_muon in zip(groups, flags, strict=True)
    ]
    added = Note("info", "Added to the optimizer's groups, for DeepSpeed's Muon: use_muon.")
    doubts = (Note("warning", message) for message in _doubts(checkpoint, groups))
    optimizer = in_job_order(evolve(optimizer, param_groups=groups), checkpoint.model)
    return evolve(checkpoint, optimizer=optimizer).with_notes(added, *doubts)


def in_job_order(optimizer: Optimizer, model: Mapping[str, Tensor]) -> Optimizer:
    """Sort each group of Muon's by shape, greatest first. Equal shapes keep their order."""
    return _reordered(optimizer, lambda group: _by_shape(group["params"], model))


def in_joined_order(checkpoint: Checkpoint, was_sliced: bool = False) -> Checkpoint:
    """Give Muon's groups an order that does not depend on the ranks that held them."""
    optimizer, model = checkpoint.optimizer, checkpoint.model
    if not optimizer or optimizer.is_positional:
        return checkpoint

    def order(group: Group) -> list[str]:
        names = group["params"]
        if was_sliced:  # slices were sorted by their own shapes
            names = filter(set(names).__contains__, model)
        ordered = _by_shape(names, model)
        # DeepSpeed cuts the groups of experts before it sorts them.
        return experts.in_order(ordered) if group.get("moe") else ordered

    return evolve(checkpoint, optimizer=_reordered(optimizer, order))


def _reordered(optimizer: Optimizer, order: Callable[[Group], list[str]]) -> Optimizer:
    groups = [
        {**group, "params": order(group)} if group.get("use_muon") else group
        for group in optimizer.param_groups
    ]
    return evolve(optimizer, param_groups=groups)


def _by_shape(names: Iterable[str], model: Mapping[str, Tensor]) -> list[str]:
    return sorted(names, key=lambda name: model[name].shape, reverse=True)


def _slots(optimizer: Optimizer, group: Group) -> frozenset[str]:
    return frozenset(slot for name in group["params"] for slot in optimizer.state[name])


def _is_muon(checkpoint: Checkpoint, optimizer: Optimizer, group: Group) -> bool:
    """SGD has the same one slot, but also `dampening`."""
    return (
        "momentum" in group
        and "dampening" not in group
        and _slots(optimizer, group) - {"master", "step"} == {MOMENTUM}
        and all(checkpoint.model[name].ndim > 1 for name in group["params"])
    )


def _mixed_notes(checkpoint: Checkpoint, optimizer: Optimizer) -> Iterator[Note]:
    kinds = {_slots(optimizer, group) - {"master"} for group in optimizer.param_groups}
    if len(checkpoint.envelope.optimizers) > 1 and len(kinds) > 1:
        listed = "; ".join(sorted(kit.some(sorted(kind)) for kind in kinds))
        yield Note(
            "warning",
            f"The source's optimizers keep different slots ({listed}), and DeepSpeed steps one "
            "optimizer. The job needs a class of its own that takes all of their groups.",
        )


def _doubts(checkpoint: Checkpoint, groups: Sequence[Group]) -> Iterator[str]:
    ignored = dict.fromkeys(
        f"{key}={group[key]}"
        for group in groups
        for key, agreed in _FIXED.items()
        if group["use_muon"] and key in group and group[key] not in agreed
    )
    if ignored:
        yield f"DeepSpeed's Muon ignores {kit.some(ignored)}, and so will take other steps."

    def is_taken(name: str) -> bool:
        is_matrix = checkpoint.model[name].ndim > 1
        return is_matrix and "embed" not in name.lower() and "lm_head" not in name.lower()

    strays = [name for g in groups for name in g["params"] if is_taken(name) != g["use_muon"]]
    if strays or (not groups[0]["use_muon"] and len(groups) == 2):
        yield (
            'The optimizer type "Muon" of DeepSpeed\'s config makes the first group of all '
            "matrices without embed or lm_head in their names. The source differs in "
            f"{kit.some(strays) or 'the order of its groups'}, so the job must build "
            "MuonWithAuxAdam with the source's groups, and set use_muon on each parameter."
        )
