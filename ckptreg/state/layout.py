"""Parallel layouts: a named mesh of ranks, and rules for how it cuts each tensor."""

import fnmatch
import math
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from functools import cached_property

from attrs import Factory, evolve, field, frozen

from ckptreg import limits
from ckptreg.errors import DamagedError, OptionError, some
from ckptreg.state.box import Box, Shape, chunk
from ckptreg.state.tensor import Shard, Tensor

# These two need no rule: `dp` cuts dim 0 of whatever the other axes leave, `replicate` nothing.
DATA_AXES = ("dp", "replicate")


@frozen
class Split:
    """A cut along one dim."""

    dim: int
    sections: tuple[int, ...] = (1,)
    """The proportions of fused parts, such as (4, 1, 1) for Q, K, V. Each is cut on its own."""
    heads: int | None = None
    """A count of attention heads that the number of ranks must divide."""


Placements = Mapping[str, Split | None]
"""For each mesh axis, how it cuts a tensor. None replicates. An absent axis is not in its mesh."""


@frozen
class Rule:
    """How some axes place the tensors whose names match. An earlier rule wins, axis by axis."""

    match: str
    """A glob. A pattern equal to a name matches it, whatever characters it has."""
    placements: Placements = field(factory=dict, hash=False)
    mesh: tuple[str, ...] | None = None
    """The sub-mesh that these tensors live on; () makes them plain. Other axes hold copies."""


@frozen
class Layout:
    """Mesh axes in order, the last counting fastest, and the rules that place tensors on them."""

    axes: Mapping[str, int] = field(factory=dict, hash=False)
    rules: Sequence[Rule] = field(default=(), hash=False, repr=False)
    mesh_names: Mapping[str, str] = field(default=Factory(dict), hash=False, repr=False)
    """What the job's `DeviceMesh` calls an axis, where that is not the axis's own name."""

    def __attrs_post_init__(self) -> None:
        if not all(type(size) is int and size > 0 for size in self.axes.values()):
            raise OptionError(f"Every size in a layout must be a positive integer: {self}.")
        if self.world_size > limits.RANKS:
            raise OptionError(f"Layout {self} has more than {limits.RANKS} ranks.")

    @staticmethod
    def parse(layout: "Layout | Mapping[str, int] | str") -> "Layout":
        """A layout from `"dp=8,tp=2"` or `{"dp": 8, "tp": 2}`."""
        if not isinstance(layout, str):
            return layout if isinstance(layout, Layout) else Layout(dict(layout))
        axes: dict[str, int] = {}
        for part in layout.split(","):
            match = re.fullmatch(r"\s*([A-Za-z_][\w.]*)\s*=\s*(\d{1,18})\s*", part)
            if not match or match[1] in axes:
                raise OptionError(
                    f"Cannot read layout {layout!r}. Name each axis once, as in dp=8,tp=2."
                )
            axes[match[1]] = int(match[2])
        return Layout(axes)

    @property
    def world_size(self) -> int:
        return math.prod(self.axes.values())

    @property
    def model_axes(self) -> list[str]:
        """The axes that cut something and need rules to say what."""
        return [axis for axis, size in self.axes.items() if size > 1 and axis not in DATA_AXES]

    def size(self, axis: str) -> int:
        return self.axes.get(axis, 1)

    def coordinate(self, rank: int) -> dict[str, int]:
        indices = {}
        for axis, size in reversed(list(self.axes.items())):
            rank, indices[axis] = divmod(rank, size)
        return dict(reversed(indices.items()))

    def with_rules(self, rules: Iterable[Rule]) -> "Layout":
        """This layout, falling back on `rules` where its own are silent."""
        return evolve(self, rules=(*self.rules, *rules))

    def uncovered(self, names: Iterable[str]) -> dict[str, list[str]]:
        """For each axis that needs rules, the names for which it has none."""
        needy = self.model_axes
        missing: dict[str, list[str]] = {}
        for name in names if needy else ():
            stated, mesh = self._stated(name)
            for axis in needy:
                if axis in mesh and axis not in stated:
                    missing.setdefault(axis, []).append(name)
        return missing

    def require_rules(self, names: Iterable[str]) -> None:
        for axis, missing in self.uncovered(names).items():
            raise OptionError(
                f"No rule says how {axis!r} splits {some(missing)}. Give one with --rules."
            )

    def placements(self, name: str, ndim: int) -> dict[str, Split | None]:
        """How each axis of its mesh, in mesh order, places the tensor called `name`."""
        self.require_rules([name])
        stated, mesh = self._stated(name)
        placed = {}
        for axis in filter(mesh.__contains__, self.axes):
            split = stated.get(axis, Split(0) if axis == "dp" else None) if ndim else None
            if split and not -ndim <= split.dim < ndim:
                raise OptionError(f"A rule splits {name} on dim {split.dim}; it has {ndim} dims.")
            placed[axis] = split and evolve(split, dim=split.dim % ndim)
        return placed

    def cut(self, name: str, shape: Shape) -> "Cut":
        """How this layout cuts a tensor. An optimizer slot is cut under its parameter's name."""
        splits = [(a, s) for a, s in self.placements(name, len(shape)).items() if s]
        for axis, split in splits:
            count, length = self.axes[axis], shape[split.dim]
            if split.heads and split.heads % count:
                raise OptionError(
                    f"{axis}={count} would break the attention heads of {name}: "
                    f"{count} does not divide its {split.heads} heads."
                )
            if count > 1 and length % sum(split.sections):
                raise OptionError(
                    f"{name} has {length} entries on dim {split.dim}, "
                    f"which cannot be sections in the proportions {split.sections}."
                )
        splits = [(axis, split) for axis, split in splits if self.axes[axis] > 1]
        return Cut(self, shape, tuple(sorted(splits, key=lambda pair: pair[0] == "dp")))

    def join(self, name: str, parts: Sequence[Tensor]) -> Tensor:
        """The tensor of which `parts` are what each rank holds: the inverse of `Cut.local`."""
        placements = self.placements(name, parts[0].ndim)
        shape = list(parts[0].shape)
        if any(part.ndim != len(shape) for part in parts):
            raise DamagedError(f"The ranks disagree on how many dims {name} has.")
        for dim in {split.dim for split in placements.values() if split}:
            cutting = {axis for axis, split in placements.items() if split and split.dim == dim}
            shape[dim] = sum(
                part.shape[dim]
                for rank, part in enumerate(parts)
                if not any(i for axis, i in self.coordinate(rank).items() if axis not in cutting)
            )
        cut, shards = self.cut(name, tuple(shape)), []
        for rank, part in enumerate(parts):
            if part.shape != cut.local_shape(rank):
                raise DamagedError(
                    f"Rank {rank} holds {part.shape} of {name}, "
                    f"where its share of {tuple(shape)} under {self} is {cut.local_shape(rank)}."
                )
            shards += [Shard(box, part.region(local), rank) for box, local in cut.boxes(rank)]
        return Tensor.from_shards(parts[0].dtype, shape, shards, name)

    def _stated(self, name: str) -> tuple[Placements, Collection[str]]:
        exact, globs = self._index
        matching = {*exact.get(name, ()), *(index for index, glob in globs if glob.match(name))}
        rules = [self.rules[index] for index in sorted(matching)]
        stated = {axis: split for rule in rules[::-1] for axis, split in rule.placements.items()}
        return stated, next((rule.mesh for rule in rules if rule.mesh is not None), self.axes)

    @cached_property
    def _index(self) -> tuple[dict[str, list[int]], list[tuple[int, re.Pattern[str]]]]:
        """A source's own placements are one rule a tensor, too many to try in turn."""
        exact: dict[str, list[int]] = {}
        globs = []
        for index, rule in enumerate(self.rules):
            exact.setdefault(rule.match, []).append(index)
            if re.search(r"[*?\[]", rule.match):
                globs.append((index, re.compile(fnmatch.translate(rule.match))))
        return exact, globs

    def __str__(self) -> str:
        return ",".join(f"{axis}={size}" for axis, size in self.axes.items()) or "one rank"


@frozen
class Cut:
    """Which elements of one tensor each rank of a layout holds."""

    layout: Layout
    shape: Shape
    splits: tuple[tuple[str, Split], ...]
    """The axes that cut, in the order in which they do."""

    def local_shape(self, rank: int) -> Shape:
        return tuple(sum(size for _, size in runs) for runs in self._runs(rank))

    def boxes(self, rank: int) -> list[tuple[Box, Box]]:
        """Each box that `rank` holds, in the global tensor and in its local one."""
        whole = Box.whole(self.shape)
        pairs = [(whole, whole)]
        for dim, runs in enumerate(self._runs(rank)):
            if runs != [(0, self.shape[dim])]:
                pairs = [
                    (box.along(dim, offset, size), local.along(dim, at, size))
                    for box, local in pairs
                    for at, offset, size in _numbered(runs)
                ]
        return pairs

    def local(self, tensor: Tensor, rank: int) -> Tensor:
        """What `rank` holds of `tensor`."""
        for dim, runs in enumerate(self._runs(rank)):
            tensor = Tensor.concat([tensor.narrow(dim, *run) for run in runs], dim)
        return tensor

    def _runs(self, rank: int) -> list[list[tuple[int, int]]]:
        """For each dim, the offsets and sizes held. There is always one, be it empty."""
        coordinate = self.layout.coordinate(rank)
        held = [[(0, length)] for length in self.shape]
        for axis, split in self.splits:
            runs, kept, start = held[split.dim], [], 0
            length = sum(size for _, size in runs)
            for share in split.sections:
                section = length * share // sum(split.sections)
                skip, size = chunk(section, self.layout.axes[axis], coordinate[axis])
                kept += _part_of_runs(runs, start + skip, start + skip + size)
                start += section
            held[split.dim] = kept or [(self.shape[split.dim], 0)]
        return held


def _numbered(runs: list[tuple[int, int]]) -> Iterator[tuple[int, int, int]]:
    """Each run's position in the joined runs, its offset and its size."""
    at = 0
    for offset, size in runs:
        yield at, offset, size
        at += size


def _part_of_runs(runs: list[tuple[int, int]], start: int, stop: int) -> list[tuple[int, int]]:
    clipped = ((o - at, max(at, start), min(at + n, stop)) for at, o, n in _numbered(runs))
    return [(shift + low, high - low) for shift, low, high in clipped if low < high]
