"""A running optimizer, whose keys are parameters, seen under the model's names."""

from collections.abc import Sequence
from copy import deepcopy
from typing import Any

import torch

from ckptreg.errors import OptionError
from ckptreg.live.model import LiveModel, Member
from ckptreg.tensor import Tensor
from ckptreg.tensor.local_shards import from_local_shards


class LiveOptimizer:
    def __init__(self, optimizer: torch.optim.Optimizer, model: LiveModel) -> None:
        if not hasattr(optimizer, "param_groups"):
            raise OptionError(
                f"A {type(optimizer).__name__} is given as the optimizer, and has no param_groups."
            )
        self.optimizer, self._model = optimizer, model
        self.groups = [group["params"] for group in optimizer.param_groups]
        self.parameters = [parameter for group in self.groups for parameter in group]
        if unknown := [p for p in self.parameters if not self.members(p)]:
            raise OptionError(
                f"{len(unknown)} of the optimizer's parameters are not the model's. "
                "Make the optimizer after wrapping the model, and pass the whole model."
            )

    def members(self, parameter: torch.Tensor) -> list[Member]:
        return self._model.members.get(id(parameter), [])

    def names(self, *parameters: torch.Tensor) -> list[str]:
        return [member.names[0] for p in parameters for member in self.members(p)]

    def state_dict(self) -> dict[str, Any]:
        """Return the state keyed by name, with this rank's shards of each slot."""
        saved = self.optimizer.state_dict()
        state: dict[str, dict[str, Any]] = {}
        groups = []
        for group, parameters in zip(saved["param_groups"], self.groups, strict=True):
            settings = {key: value for key, value in group.items() if key != "param_names"}
            groups.append({**settings, "params": self.names(*parameters)})
            for position, parameter in zip(group["params"], parameters, strict=True):
                for slot, value in saved["state"].get(position, {}).items():
                    for member in (members := self.members(parameter)):
                        if is_elementwise(slot, value, parameter.shape):
                            own = from_local_shards(member.shards_in(value))
                        else:  # one `step` tensor under several names would count for each
                            own = deepcopy(value) if len(members) > 1 else value
                        state.setdefault(member.names[0], {})[slot] = own
        return {**saved, "state": state, "param_groups": groups}


def is_elementwise(slot: str, value: Any, shape: Sequence[int]) -> bool:
    """Tell whether a slot has its parameter's shape, and so is split as the parameter is."""
    is_tensor = isinstance(value, Tensor | torch.Tensor)
    return slot != "step" and is_tensor and tuple(value.shape) == tuple(shape)
