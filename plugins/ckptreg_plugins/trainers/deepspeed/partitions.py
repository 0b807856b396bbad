"""How ZeRO lays parameters into flat groups, and partitions those over ranks. No I/O.

Stages 1 and 2 flatten a whole group and cut it into equal parts. Stage 3 cuts each parameter, and
a rank's flat group is its slices end to end.
"""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from itertools import pairwise
from typing import Any, TypeVar

from attrs import asdict, frozen

from ckptreg import toolkit as kit
from ckptreg.toolkit import FlatUnit, Tensor

T = TypeVar("T")
Shapes = Mapping[str, tuple[int, ...]]

MOMENTUM = "momentum_buffer"

_RANK_ALIGNMENT = 2  # elements: NCCL wants each rank's part to start on 4 bytes
_PARAMETER_ALIGNMENT = 16  # bytes, under `parameter_alignment`


@frozen(kw_only=True)
class Zero:
    """The settings of `zero_optimization` that decide the layout, with DeepSpeed's defaults."""

    stage: int = 2
    sub_group_size: int = 1_000_000_000
    round_robin_gradients: bool = False
    parameter_alignment: bool = False

    @staticmethod
    def stated(ds_config: Any) -> dict[str, Any]:
        """The settings that a saved `ds_config` states. It may be only the path of a file."""
        zero = kit.settings_of(kit.settings_of(ds_config).get("zero_optimization"))
        return {
            key: type(default)(value)
            for key, default in asdict(Zero()).items()
            if isinstance(value := zero.get(key), int | float) and value > 0
        }

    def members(self, flat: Iterable[str], world_size: int) -> list[str]:
        """A flat group's parameters in the optimizer's order."""
        is_shuffled = self.round_robin_gradients and self.stage < 3
        return before_round_robin(list(flat), world_size if is_shuffled else 1)


@frozen
class WholeGroup:
    """A flat group of stage 1 or 2."""

    unit: FlatUnit
    world_size: int

    @staticmethod
    def of(weights: Mapping[str, Tensor], world_size: int, zero: Zero) -> "WholeGroup":
        names = round_robin(list(weights), world_size if zero.round_robin_gradients else 1)
        itemsize = weights[names[0]].dtype.itemsize
        alignment = _PARAMETER_ALIGNMENT // itemsize if zero.parameter_alignment else 1
        unit = FlatUnit.of({name: weights[name] for name in names})
        return WholeGroup(unit.aligned(alignment), world_size)

    @staticmethod
    def as_saved(shapes: Shapes, gaps: Sequence[int], world_size: int) -> "WholeGroup":
        params: list[tuple[str | None, tuple[int, ...]]] = []
        for param, gap in zip(shapes.items(), gaps, strict=True):
            params += [param, (None, (gap,))] if gap else [param]
        return WholeGroup(FlatUnit(tuple(params)), world_size)

    @property
    def shapes(self) -> Shapes:
        return self.unit.shapes

    @property
    def gaps(self) -> list[int]:
        """The padding after each parameter."""
        return [b.start - a.stop for a, b in pairwise(self.unit.spans.values())] + [0]

    @property
    def padded(self) -> FlatUnit:
        return self.unit.padded(_RANK_ALIGNMENT * self.world_size)

    def paddings(self) -> list[int]:
        """The number of elements that pad the end of each rank's part."""
        numel, size = self.unit.numel, self.padded.numel // self.world_size
        return [min(max((rank + 1) * size - numel, 0), size) for rank in range(self.world_size)]

    def wrong_sizes(self, parts: Sequence[Tensor]) -> list[int]:
        """The ranks whose part has a wrong length. Its padding may be there or cut off."""
        size, paddings = self.padded.numel // self.world_size, self.paddings()
        return [
            rank
            for rank, part in enumerate(parts)
            if part.ndim != 1 or not size - paddings[rank] <= part.numel <= size
        ]

    def join(self, parts: Sequence[Tensor], label: str) -> dict[str, Tensor]:
        return self.unit.cut(kit.join_slices(parts, label), label)

    def split(self, tensors: Mapping[str, Tensor], label: str) -> Callable[[int], Tensor]:
        """Return the function that gives a rank's part."""
        return partial(kit.rank_slice, self.padded.flatten(tensors, label), self.world_size)

    def matrices(self) -> list[FlatUnit]:
        """How each rank keeps Muon's momentum: every matrix that touches its part, whole."""
        shapes, ranks = self.shapes, self.padded.fragments(self.world_size)
        return [FlatUnit.of({name: shapes[name] for name in held}) for held in ranks]


@frozen
class SlicedGroup:
    """A sub-group of stage 3."""

    shapes: Shapes
    world_size: int

    @staticmethod
    def all_of(weights: Mapping[str, Tensor], world_size: int, zero: Zero) -> list["SlicedGroup"]:
        """The sub-groups that DeepSpeed makes of one parameter group."""
        groups = []
        for dtype in sorted({weight.dtype.name for weight in weights.values()}):
            shapes, size = {}, 0
            for name, weight in weights.items():
                if weight.dtype.name == dtype:
                    shapes[name], size = weight.shape, size + -(-weight.numel // world_size)
                    if size >= zero.sub_group_size:
                        groups.append(SlicedGroup(shapes, world_size))
                        shapes, size = {}, 0
            groups += [SlicedGroup(shapes, world_size)] if shapes else []
        return groups

    @property
    def length(self) -> int:
        return sum(-(-math.prod(shape) // self.world_size) for shape in self.shapes.values())

    def wrong_sizes(self, parts: Sequence[Tensor]) -> list[int]:
        shape = (self.length,)
        return [rank for rank, part in enumerate(parts) if part.shape != shape]

    def join(self, parts: Sequence[Tensor], label: str) -> dict[str, Tensor]:
        tensors, offset = {}, 0
        for name, shape in self.shapes.items():
            numel = math.prod(shape)
            sizes = [kit.chunk(numel, self.world_size, rank)[1] for rank in range(self.world_size)]
            slices = [part.narrow(0, offset, size) for part, size in zip(parts, sizes, strict=True)]
            tensors[name] = kit.join_slices(slices, label).reshape(shape)
            offset += sizes[0]
        return tensors

    def split(self, tensors: Mapping[str, Tensor], label: str) -> Callable[[int], Tensor]:
        flats = [tensors[name].flatten() for name in self.shapes]
        return lambda rank: Tensor.concat(
            [kit.rank_slice(flat, self.world_size, rank) for flat in flats], name=label
        )


FlatGroup = WholeGroup | SlicedGroup


def round_robin(items: Sequence[T], world_size: int) -> list[T]:
    """The order in which `round_robin_gradients` flattens a group."""
    return [item for rank in range(world_size) for item in items[rank::world_size]]


def before_round_robin(items: Sequence[T], world_size: int) -> list[T]:
    places = round_robin(range(len(items)), world_size)
    return [item for _, item in sorted(zip(places, items, strict=True))]
