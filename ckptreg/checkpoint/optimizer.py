"""Optimizer state, and the forms in which torch saves it."""

import struct
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from attrs import Factory, evolve, frozen

from ckptreg.checkpoint import trees
from ckptreg.errors import DamagedError, OptionError, some
from ckptreg.tensor import Marked, Tensor, view_key

Key = str | int

MASTER = "master"
"""The slot for the full-precision copy of a low-precision parameter."""
MASTER_PARAM = "master_param"
"""Transformer Engine's master slot. If int16, it is a remainder: the bits that bfloat16 lacks."""

# These always have their parameter's shape, so they can show that names were attached wrongly.
_SHAPED_SLOTS = ("exp_avg", "exp_avg_sq", "max_exp_avg_sq", "momentum_buffer", MASTER)


@frozen(repr=False)
class _OwnCopy(Marked):
    """A view that equals no other parameter's, and so is saved in a storage of its own."""

    owner: Key


@frozen
class Optimizer:
    """An optimizer's state, in the form of torch's state dict but with lazy, whole tensors."""

    state: Mapping[Key, Mapping[str, Any]] = Factory(dict)
    """Each parameter's slots. The keys are integers where the file gave only positions."""
    param_groups: Sequence[Mapping[str, Any]] = ()
    """Each group's hyperparameters and `params`. torch pairs groups by this order."""
    extra: Mapping[str, Any] = Factory(dict)
    """What was saved beside the state and the groups, such as a loss scale."""

    @property
    def keys(self) -> list[Key]:
        """Every parameter, with state or not, in the order of the groups."""
        grouped = [key for group in self.param_groups for key in group["params"]]
        return list(dict.fromkeys([*grouped, *self.state]))

    @property
    def is_positional(self) -> bool:
        return any(isinstance(key, int) for key in self.keys)

    @property
    def masters(self) -> dict[Key, Tensor]:
        return {k: s[slot] for k, s in self.state.items() if (slot := _master_slot(s))}

    def with_master_slots(self, like: "Optimizer | None" = None) -> "Optimizer":
        """Move every master weight to the slot `master`, or to the slot that `like` uses."""
        wanted = next(filter(None, map(_master_slot, like.state.values() if like else ())), MASTER)
        state = dict(self.state)
        for key, slots in self.state.items():
            if (found := _master_slot(slots)) not in (None, wanted):
                state[key] = {wanted if k == found else k: value for k, value in slots.items()}
        return evolve(self, state=state)

    def require_names(self, purpose: str) -> None:
        """Refuse an optimizer that is keyed by position. `purpose` begins the message."""
        if self.is_positional:
            raise OptionError(
                f"{purpose} needs the optimizer's parameters by name, and it has only positions. "
                "Give -r param_names=FILE, or --drop optimizer to lose its state."
            )

    def rekeyed(self, rekey: Callable[[Any], Key | None]) -> "Optimizer":
        """The optimizer under other keys, without the parameters whose new key is None.

        A group stays even if it is emptied, because torch pairs groups by position.
        """
        state = {new: slots for old, slots in self.state.items() if (new := rekey(old)) is not None}
        groups = [
            {**group, "params": [key for key in map(rekey, group["params"]) if key is not None]}
            for group in self.param_groups
        ]
        return evolve(self, state=state, param_groups=groups)

    def numbered(self) -> "Optimizer":
        """The optimizer keyed by position, as `torch.optim.Optimizer.state_dict` is."""
        if self.is_positional:
            return self
        return self.rekeyed({key: index for index, key in enumerate(self.keys)}.__getitem__)

    def named(self, names: Sequence[str], model: Mapping[str, Tensor]) -> "Optimizer":
        """Give position `i` the name `names[i]`. Names that contradict `model` are refused."""
        keys = self.keys
        if set(keys) != set(range(len(names))) or len(set(names)) != len(names):
            raise OptionError(
                f"The optimizer has {len(keys)} parameters, "
                f"but param_names gives {len(set(names))} distinct names."
            )
        if model and (unknown := [name for name in names if name not in model]):
            raise OptionError(f"param_names has names that the model lacks: {some(unknown)}.")
        named = self.rekeyed(names.__getitem__)
        for name, slots in named.state.items() if model else ():
            shape = model[str(name)].shape
            for slot in _SHAPED_SLOTS:
                if isinstance(value := slots.get(slot), Tensor) and value.shape != shape:
                    raise OptionError(
                        f"param_names is in the wrong order: {name} has shape {shape}, "
                        f"and the {slot} at its position has {value.shape}."
                    )
        return named

    @staticmethod
    def from_tree(tree: Mapping[Any, Any]) -> "Optimizer":
        """Read `{"state": ..., "param_groups": ...}`. DCP leaves out an empty `state`."""
        if not is_nested(tree):
            raise DamagedError("The optimizer is not a dict of `state` and `param_groups`.")
        extra = {key: tree[key] for key in tree if key not in ("state", "param_groups")}
        return Optimizer(tree.get("state", {}), list(tree["param_groups"]), extra)

    def to_tree(self) -> dict[str, Any]:
        """Return the dict that torch's `load_state_dict` takes, with lazy tensors."""
        return {
            "state": self._unshared_state(),
            "param_groups": [dict(group) for group in self.param_groups],
            **self.extra,
        }

    def _unshared_state(self) -> dict[Key, dict[str, Any]]:
        """Copy the `step` that an FSDP1 unit shares, or each parameter would advance it."""
        seen: set[object] = set()

        def own(key: Key, value: Any) -> Any:
            if not isinstance(value, Tensor) or value.ndim:
                return value
            repeated = (view := view_key(value)) in seen
            seen.add(view)
            return _OwnCopy(value.dtype, value.shape, value, key) if repeated else value

        return {
            key: {slot: own(key, value) for slot, value in slots.items()}
            for key, slots in self.state.items()
        }

    @staticmethod
    def from_flat_tree(tree: Mapping[str, Any]) -> "Optimizer":
        """Read torch's flattened form. Parameters with equal settings are taken to be a group."""
        settings: dict[str, dict[str, Any]] = {}
        for key, value in tree.items():
            if key.startswith("param_groups."):
                name, _, setting = key.removeprefix("param_groups.").rpartition(".")
                settings.setdefault(name, {})[setting] = value
        state: dict[Key, dict[str, Any]] = {}
        for key, value in tree.items():
            if key.startswith("state."):
                name = rest = key.removeprefix("state.")
                while (name := name.rpartition(".")[0]) and name not in settings:
                    pass  # nested slots have dots of their own
                name = name or rest.rpartition(".")[0]
                state.setdefault(name, {})[rest[len(name) + 1 :]] = value
        groups: list[tuple[dict[str, Any], list[str]]] = []
        for name, values in settings.items():
            members = next((names for known, names in groups if trees.same(known, values)), None)
            if members is None:
                groups.append((values, members := []))
            members.append(name)
        return Optimizer(state, [{**values, "params": names} for values, names in groups])

    def to_flat_tree(self) -> dict[str, Any]:
        self.require_names("The flattened form")
        if self.extra:
            raise OptionError(f"A flattened optimizer has no place for {some(self.extra)}.")
        flat = {
            f"state.{name}.{slot}": value
            for name, slots in self._unshared_state().items()
            for slot, value in slots.items()
        }
        for group in self.param_groups:
            for name in group["params"]:
                flat |= {f"param_groups.{name}.{k}": v for k, v in group.items() if k != "params"}
        return flat

    def with_step_in_slots(self) -> "Optimizer":
        """Move a `step` that groups keep, as Apex's optimizers do, to each of their parameters."""
        if any("step" in slots for slots in self.state.values()):
            return self
        state, groups = dict(self.state), []
        for group in self.param_groups:
            members = [key for key in group["params"] if key in state] if "step" in group else []
            state |= {key: {**state[key], "step": group["step"]} for key in members}
            groups.append({k: v for k, v in group.items() if k != "step" or not members})
        return evolve(self, state=state, param_groups=groups)

    def with_step_in_groups(self) -> "Optimizer":
        """Move `step` from the parameters to their group, where they all agree on it."""
        state, groups = dict(self.state), []
        for group in self.param_groups:
            steps = {k: state[k]["step"] for k in group["params"] if "step" in state.get(k, ())}
            first = next(iter(steps.values()), None)
            if steps and all(trees.same(first, step) for step in steps.values()):
                state |= {key: trees.without(state[key], ("step",)) for key in steps}
                group = {**group, "step": first}
            groups.append(group)
        return evolve(self, state=state, param_groups=groups)

    def greatest_step(self, group: Mapping[str, Any]) -> int | None:
        """The highest count of steps that a group or any of its parameters has."""
        owners = [group, *(self.state.get(key, {}) for key in group["params"])]
        steps = {id(step): step for each in owners if _is_count(step := each.get("step"))}
        return max(map(step_count, steps.values()), default=None)

    def with_steps_settled(self) -> "Optimizer":
        """Where a group and its parameters both have a `step`, the lower one is brought up.

        An optimizer advances one of the two, and saves the other as it once loaded it.
        """
        state, groups = dict(self.state), []
        for group in self.param_groups:
            if _is_count(group.get("step")):
                count = step_count(group["step"])
                for key in group["params"]:
                    if _is_count(own := state.get(key, {}).get("step")) and step_count(own) < count:
                        step = step_tensor(count) if isinstance(own, Tensor) else count
                        state[key] = {**state[key], "step": step}
                if (greatest := self.greatest_step(group)) != count:
                    group = {**group, "step": greatest}
            groups.append(group)
        return evolve(self, state=state, param_groups=groups)


def step_count(step: Any) -> int:
    """A `step` slot as a number. Torch's optimizers keep a tensor, and fused ones an integer."""
    return int(step.item() if isinstance(step, Tensor) else step)


def step_tensor(step: Any) -> Tensor:
    """A `step` slot as torch's optimizers keep it."""
    if isinstance(step, Tensor):
        return step
    return Tensor.from_bytes(struct.pack("<f", step), "float32", ())


def _is_count(step: Any) -> bool:
    if isinstance(step, Tensor):
        step = step.item() if step.numel == 1 else None
    return type(step) in (int, float) and 0 <= step < 2**63


def _master_slot(slots: Mapping[str, Any]) -> str | None:
    if isinstance(slots.get(MASTER), Tensor):
        return MASTER
    other = slots.get(MASTER_PARAM)
    return MASTER_PARAM if isinstance(other, Tensor) and other.dtype.kind == "float" else None


def remainders(optimizer: Optimizer | None) -> list[Key]:
    """The parameters whose master slot has only the low 16 bits. The weight has the high ones."""
    state = optimizer.state if optimizer else {}
    return [
        key
        for key, slots in state.items()
        if isinstance(value := slots.get(MASTER_PARAM), Tensor) and value.dtype.name == "int16"
    ]


def is_nested(node: Any) -> bool:
    """Whether `node` is what `Optimizer.state_dict` returns."""
    if not isinstance(node, dict) or not isinstance(node.get("param_groups"), list):
        return False
    state = node.get("state", {})
    return (
        isinstance(state, dict)
        and all(isinstance(k, str | int) and isinstance(v, dict) for k, v in state.items())
        and all(
            isinstance(group, dict)
            and isinstance(group.get("params"), list)
            and all(isinstance(key, str | int) for key in group["params"])
            for group in node["param_groups"]
        )
    )


def is_flat(node: Any) -> bool:
    """Whether `node` was made with `flatten_optimizer_state_dict=True`."""
    return (
        isinstance(node, dict)
        and all(isinstance(k, str) and k.startswith(("state.", "param_groups.")) for k in node)
        and all(key.count(".") > 1 for key in node)
        and any(key.startswith("param_groups.") for key in node)
    )
