"""Moments of 8 bits: a code for each value, and a scale for each block of consecutive values.

torchao saves a tensor subclass, and bitsandbytes several slots. Both are carried without rounding
wherever each block of the result lies within one block of the source, and are refused otherwise.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from attrs import evolve, field, frozen

from ckptreg.checkpoint import trees
from ckptreg.checkpoint.foreign import Foreign, Global
from ckptreg.errors import UnsupportedError
from ckptreg.tensor import DTYPES, Box, Shape, Shard, Tensor, row_major_strides

Change = Callable[[Sequence[Tensor]], Sequence[Tensor]]

BNB_WRAPPER = "__bnb_optimizer_quant_state__"
"""The slot in which bitsandbytes nests its others, to hide them from FSDP."""

_TORCHAO_CLASSES = ("OptimState8bit", "OptimStateFp8")
_BNB_BLOCKS = (256, 2048, 4096)  # today's, and those of earlier releases
_BAND = 1 << 22  # values whose origin is looked up at once


@frozen(repr=False)
class BlockMoment(Tensor):
    """An 8-bit optimizer moment, stored in blocks. It can be cut, but is never read whole."""

    codes: Tensor
    scales: Tensor
    block: int
    label: str = field(eq=False)
    saved: Foreign | None = field(default=None, eq=False)
    """torchao's record, of which a part keeps all but the codes, the scales and the shape."""

    @staticmethod
    def of(node: Any, label: str) -> "BlockMoment | None":
        """The moment that `node` records, if it is torchao's. Errors call it `label`."""
        match node:
            case Foreign(
                args=(
                    _,
                    Global(module, kind),
                    (_, Global(name=dtype), *_),
                    {"codes": Tensor() as codes, "scale": Tensor() as scales},
                )
            ) if module.startswith("torchao.") and kind in _TORCHAO_CLASSES and dtype in DTYPES:
                if scales.ndim == 1 and scales.numel > 0 and not codes.numel % scales.numel:
                    block = codes.numel // scales.numel
                    return BlockMoment(
                        DTYPES[dtype], codes.shape, codes, scales, block, label, node
                    )
        return None

    @staticmethod
    def in_slots(slots: Mapping[str, Any], owner: str) -> "dict[str, tuple[str, BlockMoment]]":
        """bitsandbytes' moments by the slot of their codes, each with the slot of its scales."""
        found = {}
        for digit in "12":
            codes, scales = slots.get(f"state{digit}"), slots.get(f"absmax{digit}")
            if isinstance(codes, Tensor) and isinstance(scales, Tensor):
                fits = (n for n in _BNB_BLOCKS if scales.shape == (-(-codes.numel // n),))
                if block := next(fits, None):
                    label = f"state{digit} of {owner}"
                    moment = BlockMoment(codes.dtype, codes.shape, codes, scales, block, label)
                    found[f"state{digit}"] = f"absmax{digit}", moment
        return found

    @staticmethod
    def joined(shape: Shape, shards: Sequence[Shard], label: str) -> "BlockMoment":
        """One moment from the shards of ranks, each of which has blocks of its own."""
        parts = [shard.data for shard in shards if isinstance(shard.data, BlockMoment)]
        first = evolve(parts[0], shape=shape, label=label)
        places = [first._blocks_in(shard.box) for shard in shards]
        if len(parts) < len(shards) or None in places or {p.block for p in parts} != {first.block}:
            raise UnsupportedError(
                f"The ranks' parts of {label} are not all in blocks of {first.block} values of the "
                "whole tensor, so they cannot be joined exactly. Have the job dequantize it."
            )
        rows = list(zip(shards, parts, filter(None, places), strict=True))
        codes = [evolve(shard, data=part.codes) for shard, part, _ in rows]
        scales = [Shard(box, part.scales.reshape(box.sizes), s.rank) for s, part, box in rows]
        return evolve(
            first,
            codes=Tensor.from_shards(first.codes.dtype, shape, codes, label),
            scales=Tensor.from_shards(first.scales.dtype, first._grid, scales, label).flatten(),
        )

    @property
    def record(self) -> Foreign:
        """What torchao would pickle."""
        assert self.saved
        rebuild, kind, (_, dtype, _, _, *rest), state = self.saved.args
        args = kind, dtype, self.shape, row_major_strides(self.shape), *rest
        state = {**state, "codes": self.codes, "scale": self.scales}
        return Foreign(self.saved.maker, (rebuild, kind, args, state))

    @property
    def shards(self) -> Sequence[Shard]:
        """The shards of its codes, unless those cut through blocks."""
        shards = self.codes.shards
        if any(self._blocks_in(shard.box) is None for shard in shards):
            return [Shard(Box.whole(self.shape), self)]
        return [evolve(shard, data=self.region(shard.box)) for shard in shards]

    def region(self, box: Box) -> Tensor:
        if box.sizes == self.shape:
            return self
        if not box.numel:
            return Tensor.zeros(self.dtype, box.sizes)
        if (blocks := self._blocks_in(box)) is None:
            raise UnsupportedError(
                f"The slot {self.label} has a scale for each {self.block} values, and a rank's "
                f"part of shape {box.sizes} would cut through them. Choose a layout that gives "
                f"each rank whole blocks of {self.shape}, or --drop optimizer to lose its state."
            )
        scales = self.scales.reshape(self._grid).region(blocks).flatten()
        return evolve(self, shape=box.sizes, codes=self.codes.region(box), scales=scales)

    @property
    def _grid(self) -> Shape:
        """The shape of the scales, with the moment's own dims where each row is whole blocks."""
        *outer, width = self.shape
        return (
            (-(-self.numel // self.block),) if width % self.block else (*outer, width // self.block)
        )

    def _blocks_in(self, box: Box) -> Box | None:
        """The part of the grid that `box` covers, or None if it is not whole blocks."""
        if not self.shape[-1] % self.block:
            start, size, outer = box.offsets[-1], box.sizes[-1], box
        else:
            start, stop = box.span(self.shape)
            size, outer = stop - start, Box.whole((0,))
            if size != box.numel:
                return None
        if start % self.block or (size % self.block and (self.saved or start + size < self.numel)):
            return None
        return outer.along(len(outer.sizes) - 1, start // self.block, -(-size // self.block))


def changed_moments(moments: Sequence[BlockMoment], change: Change) -> list[BlockMoment] | None:
    """The moments after a change that only moves values. None if it would mix blocks."""
    first = moments[0]
    if not all(trees.same(_settings(first), _settings(each)) for each in moments):
        return None
    codes = change([each.codes for each in moments])
    if first.saved and any(each.numel % first.block for each in codes):
        return None
    # Block 0 is for padding, whose scale of zero gives zeros whatever the codes stand for.
    pool = Tensor.concat([Tensor.zeros(first.scales.dtype, (1,)), *(m.scales for m in moments)])
    # Most changes move whole rows, so one number can stand for a stretch of a row.
    coarse = math.gcd(first.block, *(m.shape[-1] if len(m.shape) > 1 else 1 for m in moments))
    for stretch in dict.fromkeys([coarse, 1]):
        try:
            origins = change(list(_block_numbers(moments, stretch)))
        except (ValueError, IndexError):
            continue
        if [(*o.shape[:-1], o.shape[-1] * stretch) for o in origins] != [c.shape for c in codes]:
            continue
        results = []
        for own, origin in zip(codes, origins, strict=True):
            if (scales := _scales_of(origin, first.block // stretch, pool)) is None:
                return None
            results.append(evolve(first, shape=own.shape, codes=own, scales=scales))
        return results
    return None


def _settings(moment: BlockMoment) -> Any:
    state = moment.saved.args[3] if moment.saved else {}
    return moment.block, {k: v for k, v in state.items() if k not in ("codes", "scale")}


def _block_numbers(moments: Sequence[BlockMoment], stretch: int) -> Iterator[Tensor]:
    """For each moment, the number of the block of each `stretch` of its values."""
    start = 1
    for each in moments:
        count = each.scales.numel
        repeated = numbers(start, (count, 1)).take(1, [0] * (each.block // stretch)).flatten()
        shape = (*each.shape[:-1], each.shape[-1] // stretch)
        yield repeated.narrow(0, 0, math.prod(shape)).reshape(shape)
        start += count


def _scales_of(origin: Tensor, block: int, pool: Tensor) -> Tensor | None:
    import numpy as np

    found, flat = [], origin.flatten()
    for start in range(0, flat.numel, _BAND // block * block):
        size = min(_BAND // block * block, flat.numel - start)
        band = np.frombuffer(flat.narrow(0, start, size).tobytes(), "<i4")
        if (band != band[::block].repeat(block)[:size]).any():
            return None
        found.append(band[::block].copy())
    return picked(pool, np.concatenate(found))


def numbers(start: int, shape: Shape) -> Tensor:
    """A tensor that counts up from `start`. A change of it shows where each value comes from."""
    import numpy as np

    values = np.arange(start, start + math.prod(shape), dtype="<i4")
    return Tensor.from_bytes(values.tobytes(), "int32", shape)


def picked(pool: Tensor, indices: Any) -> Tensor:
    """The entries of `pool` at a NumPy vector of indices, as a view for each consecutive run."""
    import numpy as np

    starts = [0, *(np.flatnonzero(np.diff(indices) != 1) + 1).tolist()]
    if len(starts) * 64 > len(indices):  # an index for each is then smaller than the views
        return pool.take(0, indices.tolist())
    stops = [*starts[1:], len(indices)]
    runs = zip(starts, stops, strict=True)
    return Tensor.concat([pool.narrow(0, int(indices[a]), b - a) for a, b in runs])
