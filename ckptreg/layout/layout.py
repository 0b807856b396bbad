"""A parallel layout: a mesh of ranks, and the rules that place each tensor on it."""

import os
import re
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any

from attrs import Factory, evolve, field, frozen

from ckptreg import limits
from ckptreg.errors import DamagedError, OptionError, some
from ckptreg.layout.cut import Cut, Holders, Parts, assemble, is_holder, require_everywhere
from ckptreg.layout.fsdp_config import FsdpConfig
from ckptreg.layout.grid import Mesh
from ckptreg.layout.rules import Rule, RuleIndex, Split
from ckptreg.notes import Note
from ckptreg.tensor import Shape, Tensor


@frozen
class Layout(Mesh):
    """Mesh axes in order, the last counting fastest, and the rules that place tensors on them."""

    rules: Sequence[Rule] = field(default=(), hash=False, repr=False)
    mesh_names: Mapping[str, str] = field(default=Factory(dict), hash=False, repr=False)
    """What the job's `DeviceMesh` calls an axis, where that is not the axis's own name."""
    defaults: Sequence[Rule] = field(default=(), hash=False, repr=False)
    """Rules that yield to all others, also to those that are added later."""
    notes: Sequence[Note] = field(default=(), eq=False, repr=False)
    """Warnings about the config that it was made from. A conversion reports them."""

    def __attrs_post_init__(self) -> None:
        if not (isinstance(self.axes, Mapping) and isinstance(self.rules, (list, tuple))):
            raise OptionError(
                "Layout takes a dict of sizes and a list of Rules. Give text such as dp=8 to "
                "Layout.parse, and a file or table of rules to rules=."
            )
        if not all(type(size) is int and size > 0 for size in self.axes.values()):
            raise OptionError(f"Every size in a layout must be a positive integer: {self}.")
        if self.world_size > limits.RANKS:
            raise OptionError(f"Layout {self} has more than {limits.RANKS} ranks.")

    @staticmethod
    def parse(layout: "Layout | Mapping[str, int] | str") -> "Layout":
        """A layout from `"dp=8,tp=2"` or `{"dp": 8, "tp": 2}`."""
        if isinstance(layout, Layout | Mapping):
            return layout if isinstance(layout, Layout) else Layout(dict(layout))
        axes: dict[str, int] = {}
        for part in str(layout).split(","):
            match = re.fullmatch(r"\s*([A-Za-z_][\w.]*)\s*=\s*(\d{1,18})\s*", part)
            if not match or match[1] in axes:
                raise OptionError(
                    f"Cannot read layout {layout!r}. Name each axis once, as in dp=8,tp=2."
                )
            axes[match[1]] = int(match[2])
        return Layout(axes)

    @staticmethod
    def from_fsdp_config(
        config: Mapping[str, Any] | str | os.PathLike[str], world_size: int
    ) -> "Layout":
        """The layout of `world_size` ranks under an xtuner-style config, or a JSON file of one."""
        settings = FsdpConfig.load(config)
        axes, names = settings.mesh(world_size)
        return Layout(axes, (), names, settings.rules(), settings.notes)

    @property
    def mesh_dim_names(self) -> tuple[str, ...]:
        """The axes as the job's `DeviceMesh` names them."""
        return tuple(self.mesh_names.get(axis, axis) for axis in self.axes)

    def with_rules(self, rules: Iterable[Rule]) -> "Layout":
        """This layout, falling back on `rules` where its own are silent."""
        return evolve(self, rules=(*self.rules, *rules))

    def uncovered(self, names: Iterable[str]) -> dict[str, list[str]]:
        """For each axis that needs rules, the names for which it has none."""
        missing: dict[str, list[str]] = {}
        for name in names if self.model_axes else ():
            axes = self._unstated(name)
            # A reference shape can stand in for the rule of one axis.
            for axis in axes if len(axes) > 1 or self._index.merged(name).shape is None else ():
                missing.setdefault(axis, []).append(name)
        return missing

    def require_rules(self, names: Iterable[str]) -> None:
        for axis, missing in self.uncovered(names).items():
            hint = "" if axis in ("tp", "ep") else " FSDP's axis is dp, and DDP's is replicate."
            raise OptionError(
                f"No rule says how {axis!r} splits {some(missing)}. Give one with --rules.{hint}"
            )

    def rule_for(self, name: str) -> Rule:
        """One rule that says all that the matching rules say of `name`."""
        return self._index.merged(name)

    def has_own_rule(self, name: str) -> bool:
        """Whether a rule spells out `name`, and is no glob."""
        return name in self._index.by_name

    def holds(self, name: str, rank: int) -> bool:
        """Whether `rank` has the tensor at all, which only an `OnlyOn` rule denies."""
        return is_holder(self, self._holders(name), rank)

    def is_plain(self, name: str) -> bool | None:
        """Whether `name` is on no mesh at all, as buffers are. None if no rule gives its mesh."""
        require_everywhere(name, self._holders(name))
        mesh = self._index.merged(name).mesh
        return None if mesh is None else not mesh

    def placements(self, name: str, ndim: int) -> dict[str, Split | None]:
        """How each axis of its mesh, in mesh order, splits a tensor that every rank has."""
        if (name, ndim) not in self._placed:
            require_everywhere(name, self._holders(name))
            self._placed[name, ndim] = self._splits(name, ndim)
        return dict(self._placed[name, ndim])

    def cut(self, name: str, shape: Shape) -> Cut:
        """How this layout cuts a tensor. An optimizer slot is cut under its parameter's name."""
        if (name, shape) not in self._cuts:
            splits = [(a, split) for a, split in self._splits(name, len(shape)).items() if split]
            for axis, split in splits:
                split.require_fit(name, shape[split.dim], axis, self.axes[axis])
            splits.sort(key=lambda pair: pair[0] == "dp")
            cutting = tuple((axis, split) for axis, split in splits if self.axes[axis] > 1)
            holders = self._holders(name)
            self._cuts[name, shape] = Cut(self, shape, cutting, holders=holders, name=name)
        return self._cuts[name, shape]

    def join(self, name: str, parts: Sequence[Tensor | None]) -> Tensor:
        """The inverse of `Cut.local`, given each rank's part, or None where a rank lacks it."""
        if len(parts) != self.world_size:
            raise DamagedError(f"{name} has {len(parts)} parts, and {self} needs one a rank.")
        holders = self._holders(name)
        for rank, part in enumerate(parts):
            if is_holder(self, holders, rank) == (part is None):
                found, wanted = ("lacks", "there") if part is None else ("has", "elsewhere")
                raise DamagedError(f"Rank {rank} {found} {name}, which the rules put {wanted}.")
        held = {rank: part for rank, part in enumerate(parts) if part is not None}
        if (full := self._index.merged(name).shape) is not None and len(self._unstated(name)) == 1:
            return assemble(self._cut_of_reference(name, full, held), held)
        return assemble(self.cut(name, self._whole_shape(name, held)), held)

    def _whole_shape(self, name: str, parts: Parts) -> Shape:
        """The parts' lengths, summed along each dim that is cut."""
        if len(ndims := {part.ndim for part in parts.values()}) > 1:
            raise DamagedError(f"The ranks disagree on how many dims {name} has.")
        dims = {axis: split.dim for axis, split in self._splits(name, *ndims).items() if split}
        shape, origin = list(parts[min(parts)].shape), self.coordinate(min(parts))
        for dim in set(dims.values()):
            fixed = {axis: index for axis, index in origin.items() if dims.get(axis) != dim}
            shape[dim] = sum(
                part.shape[dim]
                for rank, part in parts.items()
                if fixed.items() <= self.coordinate(rank).items()
            )
        return tuple(shape)

    def _cut_of_reference(self, name: str, full: Shape, parts: Parts) -> Cut:
        """The cut that turns the reference's shape into the parts' shapes."""
        (axis,), rule = self._unstated(name), self._index.merged(name)
        for split in [None, *map(Split, range(len(full)))]:
            candidate = Rule(name, {**rule.placements, axis: split}, rule.mesh)
            cut = Layout(self.axes, [candidate]).cut(name, full)
            if all(part.shape == cut.local_shape(rank) for rank, part in parts.items()):
                return cut
        raise OptionError(
            f"{name} has shape {full} in the reference, and no split of that under {self} gives "
            f"the parts' shapes: {some(part.shape for part in parts.values())}."
        )

    def _splits(self, name: str, ndim: int) -> dict[str, Split | None]:
        """How each axis of its mesh splits the tensor among the ranks that hold it."""
        self.require_rules([name])
        rule, splits = self._index.merged(name), dict[str, Split | None]()
        for axis in (axis for axis in self.axes if rule.mesh is None or axis in rule.mesh):
            split = rule.placements.get(axis, Split(0) if axis == "dp" else None)
            if not (ndim and isinstance(split, Split)):
                splits[axis] = None
            elif -ndim <= split.dim < ndim:
                splits[axis] = split if split.dim >= 0 else evolve(split, dim=split.dim + ndim)
            else:
                raise OptionError(f"A rule splits {name} on dim {split.dim}; it has {ndim} dims.")
        return splits

    def _holders(self, name: str) -> Holders:
        """These apply outside the tensor's sub-mesh too: a stage's mesh has no `pp` axis."""
        found = {
            axis: placement.coordinates(name, axis, self.axes[axis])
            for axis, placement in self._index.merged(name).only_on.items()
            if self.size(axis) > 1
        }
        return {axis: held for axis, held in found.items() if len(held) < self.axes[axis]}

    def _unstated(self, name: str) -> list[str]:
        rule = self._index.merged(name)
        mesh = self.axes if rule.mesh is None else rule.mesh
        return [axis for axis in self.model_axes if axis in mesh and axis not in rule.placements]

    # Writers ask about a name once for each rank and slot, so the answers are kept.

    @cached_property
    def _index(self) -> RuleIndex:
        return RuleIndex((*self.rules, *self.defaults))

    @cached_property
    def _placed(self) -> dict[tuple[str, int], dict[str, Split | None]]:
        return {}

    @cached_property
    def _cuts(self) -> dict[tuple[str, Shape], Cut]:
        return {}
