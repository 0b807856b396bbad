"""Writing ShardedTensors for process groups that do not exist yet."""

from collections.abc import Sequence
from typing import Any

from ckptreg import toolkit as kit
from ckptreg.toolkit import Box, Checkpoint, Layout, Target, Tensor
from ckptreg_plugins.formats.per_rank import writer
from ckptreg_plugins.formats.per_rank.details import Boxes, SourceDetails
from ckptreg_plugins.formats.per_rank.mesh import Spec
from ckptreg_plugins.formats.per_rank.sharded_tensor_pickle import Encoder
from ckptreg_plugins.formats.per_rank.sharding import Sharded, Sharder
from ckptreg_plugins.formats.per_rank.stage_writing import among_holders, process_groups

_DEVICES_A_NODE = 8


def plan(checkpoint: Checkpoint, target: Target) -> kit.Plan:
    devices: Sequence[str] = SourceDetails.of(checkpoint).devices
    kind = target.options.device_type or devices[0].partition(":")[0]
    if kind == "cpu":
        devices = [kind]
    elif not devices[0].startswith(f"{kind}:"):
        devices = [f"{kind}:{index}" for index in range(_DEVICES_A_NODE)]
    flat = target.options.local_state_dict
    layout = among_holders(target.layout, checkpoint.model)
    groups = process_groups(target.layout, checkpoint.model)
    return writer.plan(checkpoint, target, _Sharder(layout, groups, devices), flat)


class _Sharder(Sharder):
    """A ShardedTensor has no replicas, so each replica and each stage is a process group."""

    fsdp_version = 1

    def __init__(self, layout: Layout, groups: Sequence[int], devices: Sequence[str]) -> None:
        self._layout, self._devices = layout, devices
        self._groups: list[list[int]] = [[] for _ in range(max(groups) + 1)]
        self._places: list[tuple[int, int]] = []
        """For each rank, its group and its rank in that."""
        for rank, group in enumerate(groups):
            self._places.append((group, len(self._groups[group])))
            self._groups[group].append(rank)

    def as_saved(self, tensor: Tensor, place: Any) -> Sharded | None:
        if isinstance(place, Spec) or any(holder >= len(self._groups[0]) for _, holder in place):
            return None
        return self._sharded(tensor, place)

    def by_rule(self, tensor: Tensor, name: str, whole: bool) -> Sharded | Tensor:
        if whole and tensor.ndim == 1 and tensor.numel and len(self._groups[0]) > 1:
            # Plain on each rank, it would be taken for FSDP1's flat slices and joined.
            return self._sharded(tensor, [(Box.whole(tensor.shape), 0)])
        if whole or not tensor.ndim:
            return tensor
        cut, holders = self._layout.cut(name, tensor.shape), dict[Box, int]()
        if not cut.splits and len(self._groups[0]) > 1:
            return tensor
        for place, rank in enumerate(self._groups[0]):
            for box, _ in cut.boxes(rank):
                if box.numel:
                    holders.setdefault(box, place)
        return self._sharded(tensor, list(holders.items()))

    def _sharded(self, tensor: Tensor, boxes: Boxes) -> Sharded:
        data = tensor.base if isinstance(tensor, kit.Parameter) else tensor
        encoders = [Encoder(data, boxes, group, self._devices) for group in self._groups]

        def record(rank: int) -> kit.Foreign:
            group, place = self._places[rank]
            return encoders[group].record(place, len(self._places))

        return Sharded(record)
