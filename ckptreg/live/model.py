"""A running model, seen as named tensors of which this rank holds parts. Nothing is gathered."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from attrs import frozen
from torch import nn

from ckptreg.checkpoint.wrappers import unwrapped
from ckptreg.errors import OptionError
from ckptreg.live.fsdp1 import Flattened, flattened_parameters
from ckptreg.tensor import Shape
from ckptreg.tensor.local_shards import LocalShards

_EXTRA_STATE = "_extra_state"


@frozen(eq=False)
class Member:
    """One of the model's own tensors, inside the one that an optimizer is given."""

    names: list[str]
    """A tied tensor has several names."""
    shards_in: Callable[[torch.Tensor], LocalShards]
    """Finds its local shards in that tensor, or in an optimizer slot of that shape."""


class LiveModel:
    """A module under any wrappers. Its names have no wrapper segments."""

    def __init__(self, module: nn.Module) -> None:
        if not hasattr(module, "modules"):
            raise OptionError(f"The model must be an nn.Module, not a {type(module).__name__}.")
        self._module = module
        flattened = list(flattened_parameters(module))
        # This comes before the walk, because it makes FSDP2 put its shards back in the modules.
        self._state_dict = None if flattened else module.state_dict()
        found = _walk(module, flattened)
        plain = unwrapped(found)

        self.members: dict[int, list[Member]] = {}
        """The members of each parameter or buffer, by its id. Only a flat one has several."""
        self.entries: dict[str, Any] = {}
        """The state dict, with a `LocalShards` for each tensor."""
        self._extra_state_owners: dict[str, nn.Module] = {}
        for key, item in found.items():
            if isinstance(item, nn.Module):
                self._extra_state_owners[plain[key]] = item
                self.entries[plain[key]] = item.get_extra_state()
                continue
            members = self.members.setdefault(id(item.parameter), [])
            member = next((each for each in members if each.shards_in is item.shards_in), None)
            if member is None:
                members.append(member := Member([], item.shards_in))
            member.names.append(plain[key])
            if flattened:
                self.entries[plain[key]] = item.shards_in(item.parameter)
        if self._state_dict is not None:
            self._keys = {name: key for key, name in unwrapped(self._state_dict).items()}
            self.entries = {name: _entry(k, self._state_dict[k]) for name, k in self._keys.items()}

    @property
    def shapes(self) -> dict[str, Shape]:
        return {name: v.shape for name, v in self.entries.items() if isinstance(v, LocalShards)}

    def tied_names(self) -> list[list[str]]:
        """List the names of each entry. A tied tensor has several."""
        ties = {n: m.names for members in self.members.values() for m in members for n in m.names}
        groups = (tuple(ties.get(name, [name])) for name in self.entries)
        return [[name for name in names if name in self.entries] for names in dict.fromkeys(groups)]

    def finish_loading(self, objects: Mapping[str, Any]) -> None:
        """Set the entries that are not filled in place, and run the model's load hooks."""
        if self._state_dict is None:
            for name, value in objects.items():
                self._extra_state_owners[name].set_extra_state(value)
        else:
            self._state_dict.update({self._keys[name]: value for name, value in objects.items()})
            self._module.load_state_dict(self._state_dict)


def _entry(key: str, value: Any) -> Any:
    # Extra state that is a tensor is often a pickle, whose length changes.
    is_fixed = isinstance(value, torch.Tensor) and not key.endswith(_EXTRA_STATE)
    return LocalShards.of(value) if is_fixed else value


def _walk(root: nn.Module, flattened: list[Flattened]) -> dict[str, Flattened | nn.Module]:
    """Find each tensor, and each module with extra state, by key and in state dict order."""
    inside: dict[nn.Module, dict[str, Flattened]] = {}
    for item in flattened:
        for module, attribute in item.owners:
            inside.setdefault(module, {})[attribute] = item
    found: dict[str, Flattened | nn.Module] = {}
    for path, module in root.named_modules(remove_duplicate=False):
        prefix = f"{path}." if path else ""
        found |= {prefix + attribute: item for attribute, item in inside.get(module, {}).items()}
        for attribute, tensor in {**module._parameters, **module._buffers}.items():
            is_saved = attribute not in ("_flat_param", *module._non_persistent_buffers_set)
            if tensor is not None and is_saved:
                found.setdefault(prefix + attribute, Flattened([], tensor, LocalShards.of))
        if type(module).get_extra_state is not nn.Module.get_extra_state:
            found[prefix + _EXTRA_STATE] = module
    return found
