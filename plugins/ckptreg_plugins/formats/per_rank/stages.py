"""Reading ranks that hold only their own pipeline stage or experts."""

import math
from collections.abc import Mapping, Sequence
from itertools import accumulate, permutations
from typing import Any

from attrs import evolve, frozen

from ckptreg import toolkit as kit
from ckptreg.toolkit import Layout, Note, OnlyOn, Optimizer, Rule
from ckptreg_plugins.formats.per_rank.local_shards import LocalShards
from ckptreg_plugins.formats.per_rank.source_layout import axis_named

Model = Mapping[str, Any]

_NOUNS = {"pp": "layers", "ep": "experts"}


@frozen
class Stages:
    grid: Layout | None
    """The ranks on `pp`, `ep` and other axes. None if they lie on no such grid."""
    names: Sequence[Mapping[str, str]]
    """For each rank, the global name of each entry of its model."""
    renumbered: Mapping[str, Sequence[int]]
    """For each axis whose ranks count their layers or experts from zero, each rank's first."""

    @staticmethod
    def of(models: Sequence[Model]) -> "Stages | None":
        """None if all ranks hold the same model."""
        models = [
            {k: v for k, v in each.items() if isinstance(v, LocalShards | kit.Tensor)}
            for each in models
        ]
        grid = _saved_grid(models) or _apparent_grid(models)
        names, renumbered = [{name: name for name in model} for model in models], {}
        for axis in _NOUNS if grid else ():
            if grid and (offsets := _offsets(models, grid, axis)):
                renumbered[axis] = offsets
                names = [
                    {old: shifted(new, axis, offset) for old, new in own.items()}
                    for own, offset in zip(names, offsets, strict=True)
                ]
        held = {frozenset(own.values()) for own in names}
        return Stages(grid, names, renumbered) if len(held) > 1 else None

    def global_name(self, name: Any, rank: int) -> Any:
        for axis, offsets in self.renumbered.items() if isinstance(name, str) else ():
            name = shifted(name, axis, offsets[rank])
        return name

    def placed(self, layout: Layout, saved_names: Mapping[str, str]) -> tuple[Layout, list[Note]]:
        """The source's layout with the holders of each tensor, and notes on the joining."""
        staged = (
            evolve(layout, axes=self.grid.axes) if self.grid and not layout.model_axes else layout
        )
        holders: dict[str, list[int]] = {}
        for rank, own in enumerate(self.names):
            for name in own.values():
                holders.setdefault(name, []).append(rank)
        places = {ranks: _place(ranks, staged) for ranks in {*map(tuple, holders.values())}}
        notes = [
            Note(
                "info", f"Each rank of {a} counts its {_NOUNS[a]} from 0. They get global numbers."
            )
            for a in self.renumbered
        ]
        if None in places.values():
            message = (
                "The ranks hold different parts of the model, as pipeline stages do, but on no "
                "regular mesh. They are joined into one."
            )
            return layout, [*notes, Note("warning", message)]
        axes = {axis for place in places.values() for axis in place or ()}
        rules = []
        for name, saved in ((k, v) for k, v in saved_names.items() if v in holders):
            copied = axes - layout.rule_for(name).placements.keys()
            place = places[tuple(holders[saved])] or {}
            rules.append(Rule(name, {**dict.fromkeys(copied), **place}, exact=True))
        return evolve(staged, rules=(*rules, *layout.rules)), notes


def shifted(name: str, axis: str, offset: int) -> str:
    """The name with `offset` added to the number of its layer or expert."""
    if not (found := kit.stages.number_in(name, axis)):
        return name
    return f"{name[: found.start()]}{int(found[0]) + offset}{name[found.end() :]}"


def _saved_grid(models: Sequence[Model]) -> Layout | None:
    """The mesh of all ranks, if the DTensors record one with `pp` or `ep`."""
    infos = {local.info for local in models[0].values() if isinstance(local, LocalShards)}
    for mesh in (mesh for info in infos for mesh in (info.root, info.mesh) if mesh and mesh.names):
        axes = dict(zip(map(axis_named, mesh.names or ()), mesh.sizes, strict=True))
        if math.prod(axes.values()) == len(models) and axes.keys() & _NOUNS.keys():
            return Layout(axes)
    return None


def _apparent_grid(models: Sequence[Model]) -> Layout | None:
    """The grid that the names show. The first stage differs at least by its embedding."""
    held = [frozenset(model) for model in models]
    dense = {
        own: frozenset(k for k in own if not kit.stages.number_in(k, "ep")) for own in set(held)
    }
    first = [own for own in held if dense[own] == dense[held[0]]]
    sizes = {"pp": len(held) // len(first), "ep": len(set(first))}
    sizes["dp"] = len(first) // sizes["ep"]
    axes = [axis for axis, size in sizes.items() if size > 1]
    for order in (
        permutations(axes) if axes != ["dp"] and math.prod(sizes.values()) == len(held) else ()
    ):
        grid, seen = Layout({axis: sizes[axis] for axis in order}), dict[object, object]()
        places = ([grid.coordinate(rank).get(axis) for axis in _NOUNS] for rank in range(len(held)))
        if all(
            seen.setdefault((pp, ep), own) == own and seen.setdefault(pp, dense[own]) == dense[own]
            for (pp, ep), own in zip(places, held, strict=True)
        ):
            return grid
    return None


def _offsets(models: Sequence[Model], grid: Layout, axis: str) -> list[int] | None:
    """Each rank's first global number, if every rank of the axis has the numbers from 0 up."""
    numbers: list[set[int]] = [set() for _ in range(grid.size(axis))]
    at = [grid.coordinate(rank).get(axis, 0) for rank in range(len(models))]
    lists: list[set[str]] = [set() for _ in numbers]
    for model, index in zip(models, at, strict=True):
        for name, value in model.items():
            if found := kit.stages.number_in(name, axis):
                mesh = value.info.mesh.names if isinstance(value, LocalShards) else None
                if axis in map(axis_named, mesh or ()):
                    return None  # the ranks of the axis share this tensor
                numbers[index].add(int(found[0]))
                lists[index].add(name[: found.start()] if axis == "pp" else "")
    if len(numbers) == 1 or any(own != set(range(len(own) or 1)) for own in numbers):
        return None
    if not set.intersection(*lists):
        return None
    if len(set.union(*lists)) > 1:
        raise kit.UnsupportedError(
            f"Each stage counts from 0 in several lists: {kit.some(sorted(set.union(*lists)))}. "
            "Their global numbers cannot be told. Save the stages under the whole model's names."
        )
    starts = list(accumulate(map(len, numbers), initial=0))
    return [starts[index] for index in at]


def _place(ranks: Sequence[int], layout: Layout) -> dict[str, OnlyOn] | None:
    places = [layout.coordinate(rank) for rank in ranks]
    held = {axis: sorted({at[axis] for at in places}) for axis in layout.axes}
    partial = {axis: OnlyOn(own) for axis, own in held.items() if len(own) < layout.axes[axis]}
    is_box = math.prod(map(len, held.values())) == len(ranks)
    return partial if is_box and partial.keys().isdisjoint({"dp", "replicate"}) else None


def named_optimizer(
    saved: Mapping[str, Any], stages: Stages, rank: int, order: Sequence[str] | None
) -> Optimizer | None:
    """A rank's optimizer under global names. None if nothing names its positions."""
    optimizer = Optimizer.from_tree(saved)
    groups = optimizer.param_groups
    if optimizer.is_positional:
        listed = [name for group in groups for name in group.get("param_names", ())]
        own = set(stages.names[rank].values())
        listed = [stages.global_name(k, rank) for k in listed] or [
            k for k in order or () if k in own
        ]
        if len(listed) != len(optimizer.keys):
            return None
        optimizer = optimizer.rekeyed(dict(zip(optimizer.keys, listed, strict=True)).__getitem__)
    else:
        optimizer = optimizer.rekeyed(lambda key: stages.global_name(key, rank))
    groups = [{k: v for k, v in g.items() if k != "param_names"} for g in optimizer.param_groups]
    return evolve(optimizer, param_groups=groups)
