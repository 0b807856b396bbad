"""One legacy rank's part of the model, with its layers and experts given their global numbers."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

from attrs import Factory, frozen

from ckptreg import toolkit as kit
from ckptreg.toolkit import Location, Tensor
from ckptreg_plugins.trainers.megatron import common, folder, fused, legacy_folders, names
from ckptreg_plugins.trainers.megatron.legacy_folders import Place, Sizes
from ckptreg_plugins.trainers.megatron.matching import State

EXPERT = re.compile(r"(.*)\.experts\.local_experts\.(\d{1,9})\.(.+)")
ROUTER = ".router.weight"

_CHUNK = re.compile(r"model(\d*)")
"""The key of the model, or of a virtual pipeline stage."""


@frozen(eq=False)
class Rank:
    place: Place
    sizes: Sizes
    folder: Location
    tree: Mapping[str, Any]
    state_dict: dict[str, Any] = Factory(dict)
    """The rank's part of the model. Layers have their global numbers, and experts not yet."""

    @cached_property
    def args(self) -> Mapping[str, Any]:
        return kit.settings_of(self.tree.get("args"))

    @property
    def extra(self) -> dict[str, Any]:
        items = self.tree.items()
        return {k: v for k, v in items if k not in common.STRUCTURE and not _CHUNK.fullmatch(k)}

    @cached_property
    def stored(self) -> dict[str, Tensor]:
        """The rank's tensors as its optimizer knows them."""
        return {
            name: value
            for name, value in self.state_dict.items()
            if isinstance(value, Tensor) and not name.endswith(names.EXTRA_STATE)
        }

    @cached_property
    def weights(self) -> dict[str, Tensor]:
        """The rank's tensors under their final names."""
        return {self._numbered(name): tensor for name, tensor in self._parts.items()}

    @cached_property
    def module_state(self) -> dict[str, Any]:
        return {self._numbered(k): v for k, v in self.state_dict.items() if k not in self.stored}

    def named(self, state: State) -> State:
        """Put the state of `stored` tensors under the names of `weights`."""
        parts = fused.state_in_parts(state, self._as_alone)
        return {self._numbered(name): slots for name, slots in parts.items()}

    def tensor_rank(self, name: str) -> int:
        """Which of a weight's tensor-parallel parts this rank has."""
        return self.place.tp % self.sizes.etp if EXPERT.fullmatch(name) else self.place.tp

    @cached_property
    def expert_counts(self) -> dict[str, int]:
        """How many experts the rank has in each MLP."""
        counts: dict[str, int] = defaultdict(int)
        for expert in filter(None, map(EXPERT.fullmatch, self._parts)):
            counts[expert[1]] = max(counts[expert[1]], int(expert[2]) + 1)
        return dict(counts)

    @cached_property
    def _as_alone(self) -> dict[str, Tensor]:
        """`stored`, with routers that know only this rank's experts. `fused` counts them so."""
        routers = {name: tensor for name, tensor in self.stored.items() if name.endswith(ROUTER)}
        return self.stored | {k: v[: v.shape[0] // self.sizes.ep] for k, v in routers.items()}

    @cached_property
    def _parts(self) -> dict[str, Tensor]:
        parts = (fused.parts_of(name, each, self._as_alone) for name, each in self.stored.items())
        return {name: tensor for each in parts for name, tensor in each.items()}

    def _numbered(self, name: str) -> str:
        if not (expert := EXPERT.fullmatch(name)):
            return name
        number = self.place.ep * self.expert_counts.get(expert[1], 0) + int(expert[2])
        return f"{expert[1]}.experts.local_experts.{number}.{expert[3]}"


Stages = Sequence[Sequence[Rank]]
"""For each pipeline stage, its tensor- and expert-parallel ranks."""


def load_stages(save: Location) -> Stages:
    sizes, files = legacy_folders.load(save)
    stages: list[list[Rank]] = [[] for _ in range(sizes.pp)]
    for place, (home, tree) in files.items():
        stages[place.pp].append(Rank(place, sizes, home, tree))
    _number_layers(stages)
    for stage in stages:
        _require_alike(stage)
        _require_all_experts(stage[0])
    return stages


def _number_layers(stages: Stages) -> None:
    """Fill each `state_dict`. Stages count layers from 0, and virtual ones circle the pipeline."""
    keys = {key for stage in stages for key in stage[0].tree}
    chunks = sorted((int(m[1] or 0), m[0]) for m in map(_CHUNK.fullmatch, keys) if m)
    offsets: dict[str, int] = {}
    for _, chunk in chunks:
        for stage in stages:
            before = dict(offsets)
            for rank in stage:
                for name, value in rank.tree.get(chunk, {}).items():
                    if layer := names.LAYER.fullmatch(name):
                        number = before.get(layer[1], 0) + int(layer[2])
                        offsets[layer[1]] = max(offsets.get(layer[1], 0), number + 1)
                        name = f"{layer[1]}.{number}.{layer[3]}"
                    rank.state_dict[names.local_name(name)] = value
    for rank in (rank for stage in stages for rank in stage):
        lacking = [chunk for _, chunk in chunks if chunk not in rank.tree]
        # An empty virtual stage need not be saved, but then the others have all the layers.
        is_whole = offsets.get("decoder.layers") == rank.args.get("num_layers", -1)
        if len(lacking) == len(chunks) or (lacking and not is_whole):
            what = kit.some(lacking) or "model"
            raise kit.DamagedError(f"{rank.folder / folder.RANK_FILE} holds no {what}.")


def _require_alike(stage: Sequence[Rank]) -> None:
    """Refuse a rank with other tensors, or with another copy of what expert ranks share."""
    firsts: dict[int, Rank] = {}
    for rank in stage:
        if rank.stored.keys() != stage[0].stored.keys():
            raise kit.DamagedError(f"{rank.folder} has other tensors than {stage[0].folder.name}.")
        if (first := firsts.setdefault(rank.place.tp, rank)) is rank:
            continue
        shared = [n for n, w in rank.stored.items() if w.ndim > 1 and ".experts." not in n][:3]
        if shared and all(_head(rank.stored[n]) != _head(first.stored[n]) for n in shared):
            raise kit.DamagedError(
                f"{rank.folder} is from another run or step than {first.folder.name}: they differ "
                f"in {kit.some(shared)}, of which all expert-parallel ranks have the same copy."
            )


def _head(tensor: Tensor) -> bytes:
    return tensor.flatten()[:64].tobytes()


def _require_all_experts(rank: Rank) -> None:
    for mlp, count in rank.expert_counts.items() if rank.sizes.ep > 1 else ():
        router = rank.stored.get(mlp + ROUTER)
        if router is not None and router.shape[0] != count * rank.sizes.ep:
            raise kit.DamagedError(
                f"{mlp} routes to {router.shape[0]} experts, but {rank.folder} is one of "
                f"{rank.sizes.ep} expert-parallel ranks with {count} each."
            )
