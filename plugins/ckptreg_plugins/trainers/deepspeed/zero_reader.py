"""Reading ZeRO's optimizer files: each data-parallel rank's part of the masters and the slots."""

from collections import defaultdict
from collections.abc import Container, Iterator, Mapping, Sequence
from itertools import chain
from typing import Any

from attrs import evolve, frozen

from ckptreg import toolkit as kit
from ckptreg.toolkit import FlatUnit, Location, Note, Optimizer, RankGrid, Tensor
from ckptreg_plugins.trainers.deepspeed import experts, folder, model_files, optimizers
from ckptreg_plugins.trainers.deepspeed.model_files import ModelFiles
from ckptreg_plugins.trainers.deepspeed.optimizers import unread
from ckptreg_plugins.trainers.deepspeed.partitions import (
    MOMENTUM,
    FlatGroup,
    SlicedGroup,
    WholeGroup,
    Zero,
)

_WEIGHTS_ALONE = "-r optimizer=false reads the weights alone, and loses the optimizer's state."
_TOP_LEVEL = ("optimizer_state_dict", "ds_config", "ds_version")
_LEAST_SAMPLE = 8  # elements: fewer might agree by chance


Samples = Mapping[tuple[Location, Location], bool]
"""For an optimizer file and a file of weights, whether a master in one rounds to the other's."""


@frozen
class _Flat:
    """A flat group under global names, and the data-parallel ranks that hold its parts."""

    index: int
    group: FlatGroup
    ranks: Sequence[int]


@frozen
class Partitions:
    """The optimizer files of one model-parallel rank."""

    model: ModelFiles
    grid: RankGrid
    ranks: Sequence[Mapping[str, Any]]
    trees: Sequence[Mapping[str, Any]]
    """The whole files. `ranks` are their `optimizer_state_dict`s."""
    flats: Sequence[_Flat]
    """A group of experts occurs once for each expert-parallel rank."""

    @staticmethod
    def load(model: ModelFiles, grid: RankGrid) -> "Partitions":
        save, world_size, files = model.save, model.world_size, list(grid)
        trees = save.map(model_files.load_rank_file, files)
        ranks = [tree["optimizer_state_dict"] for tree in trees]
        key = "fp32_flat_groups" if model.sliced else "single_partition_of_fp32_groups"
        if any(rank.get("ds_zero_partition_groups") for rank in ranks):
            raise folder.unsupported(save, "AutoEP", "groups span other ranks")
        sizes = _expert_sizes(model, ranks[0])
        for file, rank in zip(files, ranks, strict=True):
            if key in rank and len(rank[key]) != len(sizes):
                raise kit.DamagedError(f"{file} has other groups than {model.grid.first.name}.")
            counts = rank["partition_count"]
            counts = counts if type(counts) is list else [counts] * len(sizes)
            if key not in rank or counts != [world_size / size for size in sizes]:
                raise kit.DamagedError(
                    f"{file} is of another ZeRO stage or world size than {model.grid.first.name}."
                )
        gaps, flats = ranks[0].get("param_alignment_paddings"), []
        counts = experts.counts_of(model.first["module"])
        for index, (local, size) in enumerate(zip(model.param_shapes, sizes, strict=True)):
            for rank in range(size):
                name_of = experts.Experts(counts, size).global_name
                shapes = {name_of(name, rank): shape for name, shape in local.items()}
                holders = experts.data_ranks(rank, size, world_size, model.first.get("ds_config"))
                own_gaps = gaps[index] if gaps else [0] * len(shapes)
                group = (
                    SlicedGroup(shapes, world_size)
                    if model.sliced
                    else WholeGroup.as_saved(shapes, own_gaps, len(holders))
                )
                flats.append(_Flat(index, group, holders))
        ranks = [{**rank, "fp32_flat_groups": rank[key]} for rank in ranks]
        return Partitions(model, grid, ranks, trees, flats)

    @property
    def expert_size(self) -> int:
        return max(len(self.ranks) // len(flat.ranks) for flat in self.flats)

    def masters(self) -> dict[str, Tensor]:
        masters: dict[str, Tensor] = {}
        for flat in self.flats:
            parts = [self.ranks[rank]["fp32_flat_groups"][flat.index] for rank in flat.ranks]
            for at in flat.group.wrong_sizes(parts):
                raise kit.DamagedError(
                    f"{[*self.grid][flat.ranks[at]]} has {parts[at].numel} master weights in group "
                    f"{flat.index}, which does not fit the parameters in "
                    f"{self.model.grid.first.name}."
                )
            masters |= flat.group.join(parts, f"Group {flat.index} of {self.model.save}")
        return masters

    def samples(self, skipped: Container[str]) -> Samples:
        """Stages 1 and 2 hold each weight twice, which shows a file from another run."""
        model, files = self.model, list(self.grid)
        module, pairs = model.first["module"], defaultdict[Any, list[Any]](list)
        for flat in self.flats:
            if not isinstance(group := flat.group, WholeGroup):
                return {}
            shapes, fragments = group.shapes, group.padded.fragments(group.world_size)
            for rank, held in zip(flat.ranks, fragments, strict=True):
                for name, part in held.items():
                    is_usable = part.numel >= _LEAST_SAMPLE and name not in skipped
                    if is_usable and name in module and module[name].shape == shapes[name]:
                        masters = self.ranks[rank]["fp32_flat_groups"][flat.index]
                        home = model.homes.get(name, model.grid.first)
                        pairs[files[rank], home].append((masters, module[name], part))

        def rounds_to_weights(key: Any) -> bool | None:
            for masters, weight, (at, start, size) in pairs[key]:
                if any(masters.narrow(0, at, _LEAST_SAMPLE).tobytes()):
                    master = masters.narrow(0, at, size)
                    return kit.rounds_to(master, weight.flatten().narrow(0, start, size))
            return None

        results = zip(pairs, model.save.map(rounds_to_weights, list(pairs)), strict=True)
        return {key: result for key, result in results if result is not None}

    def settings(self) -> Zero:
        ds_config = self.trees[0].get("ds_config")
        zero = self.model.settings(self.trees[0])
        if any(map(any, self.ranks[0].get("param_alignment_paddings") or ())):
            zero = evolve(zero, parameter_alignment=True)
        inner = self.ranks[0].get("optimizer_state_dict")
        if inner and not isinstance(ds_config, dict):
            numbers = [i for group in inner["param_groups"] for i in group["params"][:-1]]
            full = [self.flats[i].group for i in numbers]
            lengths = [group.length for group in full if isinstance(group, SlicedGroup)]
            zero = evolve(zero, sub_group_size=min([zero.sub_group_size, *lengths]))
        return zero

    def optimizer(self, masters: Mapping[str, Tensor], zero: Zero) -> Optimizer | None:
        inner = [_inner_optimizer(rank) for rank in self.ranks]
        if not any(inner):
            return None
        self.grid.require_same_run([{"hyperparameters": each["param_groups"]} for each in inner])
        state = {name: {"master": master} for name, master in masters.items()}
        members: list[list[str]] = [[] for _ in self.model.param_shapes]
        for flat in self.flats:
            members[flat.index] += zero.members(flat.group.shapes, len(flat.ranks))
            ranks = [dict(inner[rank]["state"].get(flat.index, {})) for rank in flat.ranks]
            if units := self._matrices(flat):
                for name, value in _momentum(units, [each.pop(MOMENTUM, None) for each in ranks]):
                    state[name][MOMENTUM] = value
            grid = self._grid_of(flat)
            grid.require_same_run([{"optimizer's slots": set(slots)} for slots in ranks])
            for slot in ranks[0]:
                for name, value in self._slot(flat, slot, [each[slot] for each in ranks]).items():
                    state[name][slot] = value
        return optimizers.named_optimizer(state, inner[0]["param_groups"], members, self.ranks[0])

    def _grid_of(self, flat: _Flat) -> RankGrid:
        return evolve(
            self.grid, files={at: f for at, f in self.grid.files.items() if at[1] in flat.ranks}
        )

    def _is_muon(self, flat: _Flat) -> bool:
        inner = _inner_optimizer(self.ranks[0])
        groups = (group for group in inner.get("param_groups", ()) if flat.index in group["params"])
        is_stepped = MOMENTUM in inner.get("state", {}).get(flat.index, {})
        return is_stepped and not self.model.sliced and any(g.get("use_muon") for g in groups)

    def _matrices(self, flat: _Flat) -> list[FlatUnit] | None:
        """What each rank's momentum holds, if this is a group of Muon's with whole matrices."""
        if not self._is_muon(flat) or not isinstance(flat.group, WholeGroup):
            return None
        units = flat.group.matrices()
        states = (_inner_optimizer(self.ranks[r])["state"].get(flat.index, {}) for r in flat.ranks)
        sizes = [state[MOMENTUM].numel if MOMENTUM in state else 0 for state in states]
        return units if sizes == [unit.numel for unit in units] else None

    @property
    def has_partitioned_momentum(self) -> bool:
        return any(self._is_muon(flat) and not self._matrices(flat) for flat in self.flats)

    def unread(self) -> list[Note]:
        """Notes on what the files hold besides the partitions and rank 0's loss scale."""
        model, inner = self.model, [_inner_optimizer(rank) for rank in self.ranks]
        where = f"the optimizer files in {model.save}"
        notes = unread(chain(*self.trees), _TOP_LEVEL, where)
        notes += unread(chain(*inner), ("state", "param_groups"), f"the inner optimizer in {where}")
        state = chain(*(each.get("state", {}) for each in inner))
        notes += unread(state, range(len(model.param_shapes)), f"the state in {where}")
        if model.first.get("optimizer") is not None:
            notes += unread(["optimizer"], (), model.grid.first)
        first = self.ranks[0]
        own = [key for key in dict.fromkeys(chain(*self.ranks)) if key not in optimizers.STRUCTURE]
        if not any(inner):
            return notes + unread(own, (), where)
        if differing := [
            key
            for key in own
            if not all(kit.trees.same(first.get(key), rank.get(key)) for rank in self.ranks)
        ]:
            message = f"The ranks' optimizers differ in {kit.some(differing)}. Rank 0's is kept."
            notes.append(Note("warning", message, about="optimizer"))
        if not any(group.keys() - {"params"} for group in inner[0]["param_groups"]):
            message = (
                "elastic_checkpoint saved no hyperparameters, so the job must supply its own: "
                "give --like one of its checkpoints, or load with ckptreg.load_into."
            )
            notes.append(Note("info", message, about="optimizer"))
        return notes

    def _slot(self, flat: _Flat, slot: str, values: Sequence[Any]) -> Mapping[str, Any]:
        group = flat.group
        if all(
            isinstance(value, Tensor) and value.ndim for value in values
        ) and not group.wrong_sizes(values):
            return group.join(values, f"The {slot} in {self.model.save}")
        if any(tensor.numel > 1 for _, tensor in kit.trees.tensors(values)):
            raise kit.UnsupportedError(
                f"The optimizer in {self.model.save} keeps {slot!r} for each rank's partition and "
                f"not for each element, so it cannot be given to parameters. {_WEIGHTS_ALONE}"
            )
        self._grid_of(flat).require_same_run([{f"optimizer's {slot}": value} for value in values])
        return dict.fromkeys(group.shapes, values[0])


def refuse_foreign_files(samples: Samples) -> None:
    """Refuse a file whose masters or weights do not match, where those of others do."""
    matched = {file for files, result in samples.items() if result for file in files}
    for (masters, weights), result in samples.items() if matched else ():
        if not result:
            is_weights = masters in matched and weights not in matched
            raise kit.DamagedError(
                f"{weights if is_weights else masters} is from another run or step: unlike others, "
                f"the masters in {masters.name} do not round to the weights in {weights.name}."
            )


def _expert_sizes(model: ModelFiles, first: Mapping[str, Any]) -> list[int]:
    """For each flat group, the number of ranks that have different experts in it."""
    groups = _inner_optimizer(first).get("param_groups", ())
    stated = {index: experts.stated_size(group) for group in groups for index in group["params"]}
    sizes, local = [], experts.counts_of(chain(*model.param_shapes))
    whole = experts.counts_of(model.first["module"])
    for index, shapes in enumerate(model.param_shapes):
        size, layers = 1, experts.counts_of(shapes)
        if layers and not model.sliced:
            size = stated.get(index) or model.world_size // first["partition_count"][index]
            if any(local[layer] * size != whole[layer] for layer in layers):
                raise kit.DamagedError(
                    f"The optimizer files in {model.save} have {size} expert-parallel rank(s), "
                    f"which does not fit the experts in {model.grid.first.name}."
                )
        sizes.append(size)
    return sizes


def _momentum(units: Sequence[FlatUnit], buffers: Sequence[Any]) -> Iterator[tuple[str, Tensor]]:
    """Each matrix's momentum. The copies of one that crosses a boundary are compared."""
    held = {r: unit.cut(buffers[r], MOMENTUM) for r, unit in enumerate(units) if unit.numel}
    return ((name, kit.replicated(copies, name)) for name, copies in kit.by_key(held).items())


def _inner_optimizer(rank: Mapping[str, Any]) -> Mapping[str, Any]:
    """The state dict of the optimizer that ZeRO wraps, whose parameters are the flat groups."""
    saved = rank.get("optimizer_state_dict") or rank.get("base_optimizer_state") or {}
    if not isinstance(saved, list):
        return saved
    # `elastic_checkpoint` saves the slots alone.
    key = "base_optimizer_state_step"
    step = {"step": rank[key]} if key in rank else {}
    return {
        "state": {index: {**step, **slots} for index, slots in enumerate(saved)},
        "param_groups": [{"params": [index]} for index in range(len(saved))],
    }
