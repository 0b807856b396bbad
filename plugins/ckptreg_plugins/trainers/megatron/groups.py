"""Parameter groups. Megatron saves no members: they follow from each parameter's name and shape."""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

from ckptreg import toolkit as kit
from ckptreg.toolkit import Note, Optimizer, Tensor
from ckptreg_plugins.trainers.megatron.matching import State, UnnamedError
from ckptreg_plugins.trainers.megatron.names import EMBEDDING, HEAD
from ckptreg_plugins.trainers.megatron.options import RATES

Group = Mapping[str, Any]

_DEFAULTS = {
    "is_expert_parallel": False,
    "default_config": True,
    "lr_mult": 1.0,
    "is_decoupled_lr": False,
    "bias_correction": True,  # the fused optimizers need this key, and torch's ignore it
}
_MOMENTS = {"exp_avg", "exp_avg_sq"}
_READ = ("param_groups", "grad_scaler", "param_state_sharding_type")


def _entries(saved: Any) -> Iterator[tuple[Any, Any]]:
    """Yield the entries of an optimizer's state dict, through wrappers and chained optimizers."""
    for key, node in kit.trees.children(saved):
        if key == "optimizer" or type(key) is int:
            yield from _entries(node)
        else:
            yield key, node


def listed_in(saved: Any) -> list[Group]:
    """The groups of all the optimizers in a state dict."""
    return [group for key, node in _entries(saved) if key == "param_groups" for group in node]


def first_entry(saved: Any, wanted: str) -> Any:
    """An entry that chained optimizers repeat, or None."""
    return next((node for key, node in _entries(saved) if key == wanted), None)


def common_step(saved: Any) -> Any:
    """The step that a plain optimizer's parameters share, or None if its groups count."""
    states = (dict(kit.trees.children(node)) for key, node in _entries(saved) if key == "state")
    return next((state["common_step"] for state in states if "common_step" in state), None)


def unread_keys(saved: Any, known: Collection[str] = ()) -> Iterator[Any]:
    """Yield the keys of an optimizer's state dict that the readers have no place for."""
    for key, node in _entries(saved):
        if key == "state" and key not in known:
            yield from (f"state.{at}" for at, _ in kit.trees.children(node) if at != "common_step")
        elif key == "param_state":  # torch's Adam leaves its steps here, which the groups repeat
            slots = (
                slot for _, held in kit.trees.children(node) for slot, _ in kit.trees.children(held)
            )
            yield from (f"{key}.{slot}" for slot in slots if slot != "step")
        elif key not in (*_READ, *known) and any(_leaves(node)):
            yield key


def _leaves(node: Any) -> Iterator[bool]:
    """For each node of a tree, whether it holds a value itself."""
    return (not (n is None or isinstance(n, dict | list)) for _, n in kit.trees.walk(node))


def _decays(name: str, weight: Tensor) -> bool:
    return weight.ndim != 1 and not name.endswith(".bias")


def is_adams(group: Group) -> bool:
    """Tell Adam's groups from those of an optimizer beside it, such as Muon."""
    has_momentum = any(str(key).startswith("momentum") for key in group)
    return group.get("optimizer") == "adam" or (
        {"betas", "eps"} <= group.keys() and not has_momentum
    )


def beside_adam(state: Mapping[Any, Mapping[str, Any]]) -> set[str]:
    """The parameters of another optimizer, in a run that has Adam too."""
    others = [name for name, slots in state.items() if not slots.keys() >= _MOMENTS]
    stateful = {str(name) for name in others if state[name].keys() - {"master", "step"}}
    return stateful if len(others) < len(state) else set()


def _has_own_rate(group: Group) -> bool:
    return bool(group.get("is_decoupled_lr") or not group.get("default_config", True))


def with_rates(groups: Sequence[Group], rates: Mapping[str, float]) -> list[Group]:
    """Set the bounds of the learning rate, except in groups that have bounds of their own."""
    return [group if _has_own_rate(group) else {**group, **rates} for group in groups]


def lack_rates(groups: Sequence[Group]) -> bool:
    return not all(key in group for group in groups for key in RATES)


def _traits(group: Group) -> tuple[bool, ...]:
    """Whether a group is not Adam's, is for experts, has its own learning rate, and decays."""
    for_experts, decays = bool(group.get("is_expert_parallel")), group.get("wd_mult", 1) != 0
    return not is_adams(group), for_experts, _has_own_rate(group), decays


def candidates(
    name: str, weight: Tensor, groups: Sequence[Group], is_beside_adam: bool = False
) -> list[int]:
    """The indices of the groups into which Megatron's rules could have put a parameter."""
    own = is_beside_adam, ".experts." in name, name in (EMBEDDING, HEAD), _decays(name, weight)
    indices = list(range(len(groups)))
    for trait, has in enumerate(own):
        indices = [index for index in indices if _traits(groups[index])[trait] == has] or indices
    return indices


def named_optimizer(
    state: State, model: Mapping[str, Tensor], saved: Any, known: Mapping[str, int] | None = None
) -> tuple[Optimizer, list[Note]]:
    """Join named `state` with the groups, step and loss scale of the state dict `saved`.

    `known` gives each parameter's group, if the files record it.
    """
    if not (groups := listed_in(saved)):
        raise UnnamedError("it has no parameter groups")
    scaler, others = first_entry(saved, "grad_scaler"), beside_adam(state)
    extra = {} if scaler is None else {"grad_scaler": scaler}
    # A fused Adam does not count in a group that is empty on the rank that saved it.
    counted = next((group["step"] for group in groups if group.get("step") is not None), None)
    shared = common_step(saved)

    members: list[list[str]] = [[] for _ in groups]
    named: dict[str | int, Mapping[str, Any]] = {}
    ambiguous = []
    for name in filter(state.__contains__, model):
        fitting = [known[name]] if known else candidates(name, model[name], groups, name in others)
        index = fitting[0]
        ambiguous += [name] * any(not _are_alike(groups[index], groups[i]) for i in fitting[1:])
        members[index].append(name)
        # An optimizer advances one of these counts, and saves any other as it loaded it.
        found = [state[name].get("step"), groups[index].get("step")]
        if name not in others:
            found += [shared, counted if found == [None, None] else None]
        steps = [step for step in found if step is not None]
        step = max(steps, key=kit.step_count) if len(steps) > 1 else next(iter(steps), None)
        named[name] = {**state[name], **({} if step is None else {"step": kit.step_tensor(step)})}
    listed = [
        {**{key: value for key, value in group.items() if key != "step"}, "params": names}
        for group, names in zip(groups, members, strict=True)
    ]
    message = (
        f"Megatron does not record the parameter groups of {kit.some(ambiguous)}, and several fit. "
        "They are put in the first."
    )
    return Optimizer(named, listed, extra), [Note("warning", message)] if ambiguous else []


def _are_alike(one: Group, other: Group) -> bool:
    return kit.trees.same({**one, "step": None}, {**other, "step": None})


def for_megatron(
    optimizer: Optimizer, model: Mapping[str, Tensor]
) -> tuple[Sequence[Group], list[Note]]:
    """The groups for a job to load: the optimizer's if they are Megatron's, or else new ones.

    Adam has a group with weight decay and one without, and Muon has one. Each takes the settings
    that most of its members had.
    """
    groups = optimizer.param_groups
    if all("wd_mult" in group for group in groups):
        return groups, []
    settings = [{k: v for k, v in group.items() if k != "params"} for group in groups]
    group_of = {name: index for index, group in enumerate(groups) for name in group["params"]}
    made, changed, others = [], [], beside_adam(optimizer.state)
    _require_muons_members(others, group_of, model)
    kinds = [(True, True)] * bool(others) + [(False, True), (False, False)]
    for is_other, decays in kinds:
        own = [name for name in group_of if (name in others) == is_other]
        names = [name for name in own if _decays(name, model[name]) == decays]
        usual = Counter(group_of[name] for name in names or own[:1]).most_common(1)
        chosen = settings[usual[0][0] if usual else 0]
        if not decays and chosen.get("weight_decay"):
            chosen = {**chosen, "weight_decay": 0.0}
        is_kept = [kit.trees.same(each, chosen) for each in settings]
        changed += [name for name in names if not is_kept[group_of[name]]]
        marks = {"optimizer": "adam"} if others and not is_other else {}
        made.append({**_DEFAULTS, **chosen, **marks, "wd_mult": float(decays)})

    added = "".join(f"{k}={v}, " for k, v in _DEFAULTS.items() if any(k not in g for g in groups))
    notes = [Note("info", f"Added to the optimizer's groups, for Megatron: {added}wd_mult.")]
    if changed:
        message = (
            "Megatron makes its own groups, and decays no bias or norm. "
            f"That changes the hyperparameters of {kit.some(changed)}."
        )
        notes.append(Note("warning", message))
    return made, notes


def _require_muons_members(
    others: Collection[str], trained: Collection[str], model: Mapping[str, Tensor]
) -> None:
    """Megatron gives Muon the matrices inside the layers. Its versions differ on the routers."""
    wrong = [
        name
        for name in (trained if others else ())
        if (name in others) != (model[name].ndim == 2 and name not in (EMBEDDING, HEAD))
        and not (model[name].ndim == 2 and ".router." in name)
    ]
    if wrong:
        raise kit.UnsupportedError(
            "Beside Adam, Megatron gives its other optimizer every matrix but the embedding and "
            f"the head, and nothing else. The source differs for {kit.some(wrong)}. --drop "
            "optimizer converts the weights alone, and loses the optimizer's state."
        )
