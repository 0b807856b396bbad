"""Finding which parameters lie in a column's buckets, from a few values of each master."""

import struct
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from attrs import evolve, frozen

from ckptreg import toolkit as kit
from ckptreg.toolkit import FlatUnit, Tensor
from ckptreg_plugins.trainers.megatron.matching import UnnamedError, only_match

ALIGNMENT = 64
NAME = "dp_group_idx_{}.gbuf_idx_{}.bucket_idx_{}"
_SAMPLE = 64


@frozen
class Bucket:
    rank: int
    """The index among its optimizer's model-parallel ranks, in the order that `Column` gives."""
    buffer: int
    """The index of the gradient buffer. Each virtual pipeline stage has one for each dtype."""
    number: int
    slots: Mapping[str, Tensor]
    joined: bool = False
    """Whether it is all the buffer's buckets, end to end, with nothing to show where they meet."""
    dtype: str = ""
    """The buffer's dtypes, as Megatron spells them."""
    chain: str = ""
    """The prefix of its optimizer's keys, such as `chained_1.`."""
    for_experts: bool = False

    @property
    def master(self) -> Tensor:
        return self.slots["param"]

    @property
    def is_fp8(self) -> bool:
        """Whether its weights live in FP8, and are saved after that rounding."""
        return "uint8" in self.dtype

    def cut(self, unit: FlatUnit) -> dict[str, dict[str, Any]]:
        """The state of each parameter that `unit` places in this bucket."""
        state: dict[str, dict[str, Any]] = defaultdict(dict)
        for slot, flat in self.slots.items():
            for name, tensor in unit.cut(flat, str(self)).items():
                state[name]["master" if slot == "param" else slot] = tensor
        return state

    def holds(self, weight: Tensor, start: int) -> bool:
        """Whether the master of `weight` seems to begin at the offset `start`."""
        master = self.master[start : start + weight.numel]
        if start < 0 or not 0 < weight.numel == master.numel:
            return False
        return (_is_near if self.is_fp8 else kit.rounds_to)(master, weight.flatten())

    def __str__(self) -> str:
        return self.chain + NAME.format(self.rank, self.buffer, self.number)


def _is_near(master: Tensor, weight: Tensor) -> bool:
    """Whether the first values agree within FP8's precision, which is 1/16 of the largest."""
    exact, rounded = (
        [value for (value,) in struct.iter_unpack("<f", flat[:_SAMPLE].cast("float32").tobytes())]
        for flat in (master, weight)
    )
    bound = max(map(abs, exact)) / 8
    return all(abs(a - b) <= bound for a, b in zip(exact, rounded, strict=True))


@frozen
class _Cursor:
    left: tuple[int, ...]
    """The indices of the current bucket and of those that are still to come."""
    end: int = 0
    """The offset after the last parameter that was matched."""
    base: int = 0
    """In a joined bucket, the offset at which that parameter's own bucket starts."""
    gap: int = 0
    """The padding before that parameter."""

    @property
    def start(self) -> int:
        return self.end + (self.base - self.end) % ALIGNMENT

    def onward(self, buckets: Sequence[Bucket]) -> "_Cursor":
        """Move on to the next bucket if only padding is left in this one."""
        cursor = self
        while cursor.left and cursor.start >= buckets[cursor.left[0]].master.numel:
            cursor = _Cursor(cursor.left[1:])
        return cursor


def inferred_units(buckets: Sequence[Bucket], weights: Mapping[str, Tensor]) -> list[FlatUnit]:
    """Each bucket's contents. Both arguments are in stored order, from the model's end."""
    params: list[list[Any]] = [[] for _ in buckets]
    free = dict(weights)
    for dtype in dict.fromkeys(bucket.dtype for bucket in buckets):
        indices = tuple(index for index, bucket in enumerate(buckets) if bucket.dtype == dtype)
        for name, at in _matched(buckets, _Cursor(indices), free).items():
            params[at.left[0]] += [(None, (at.gap,)), (name, free.pop(name).shape)]
    return [FlatUnit(tuple(each)) for each in params]


def _matched(
    buckets: Sequence[Bucket], first: _Cursor, weights: Mapping[str, Tensor]
) -> dict[str, _Cursor]:
    def take(cursor: _Cursor, name: str) -> _Cursor | None:
        cursor = cursor.onward(buckets)
        for left in [cursor.left] if cursor.end else _orders(buckets, cursor.left):
            bucket, starts = buckets[left[0]], {cursor.start: cursor.base}
            if bucket.joined:
                starts.setdefault(cursor.end, cursor.end)
            for start, base in starts.items():
                if bucket.holds(weights[name], start):
                    return _Cursor(left, start + weights[name].numel, base, start - cursor.end)
        return None

    def describe(cursor: _Cursor) -> str | None:
        cursor = cursor.onward(buckets)
        return f"element {cursor.start} of {buckets[cursor.left[0]]}" if cursor.left else None

    try:
        return only_match(list(weights), first, take, describe)
    except UnnamedError as error:
        advice = "-r schema=FILE can name the buckets' contents, and a wrong order mixes them up"
        raise UnnamedError(f"{error}; {advice}") from error


def _orders(buckets: Sequence[Bucket], left: tuple[int, ...]) -> Iterator[tuple[int, ...]]:
    """Yield `left`, and then that with each other stage's next buffer in front.

    A virtual stage without experts has no buffer for them, so buffers' numbers do not order them.
    """
    yield left
    seen = {buckets[left[0]].rank}
    for index in () if buckets[left[0]].number else left:
        if (head := buckets[index]).rank not in seen:
            seen.add(head.rank)
            own = {i for i in left if _is_in_buffer(buckets[i], head)}
            yield tuple(sorted(left, key=lambda i: i not in own))


def _is_in_buffer(bucket: Bucket, other: Bucket) -> bool:
    return (bucket.chain, bucket.rank, bucket.buffer) == (other.chain, other.rank, other.buffer)


def stated_unit(bucket: Bucket, unit: FlatUnit, weights: Mapping[str, Tensor]) -> FlatUnit:
    """Check a schema's unit against its bucket, and add the gaps that alignment implies."""
    for name, shape in unit.shapes.items():
        if name not in weights or weights[name].shape != shape:
            raise kit.OptionError(f"The schema has {name} {shape}, and rank {bucket.rank} not.")
    unit = unit if bucket.joined else unit.aligned(ALIGNMENT)
    if not unit.numel <= bucket.master.numel <= unit.padded(ALIGNMENT).numel:
        raise kit.OptionError(
            f"The schema does not fit {bucket}: it accounts for {unit.numel} of its "
            f"{bucket.master.numel} elements."
        )
    return unit


def stray_master(
    buckets: Sequence[Bucket], weights: Mapping[str, Tensor]
) -> tuple[str, Bucket, int] | None:
    """Find a weight whose place holds the master of no weight at all, with that place.

    The weights must fill the buckets exactly, and some must have their masters in the expected
    places. Then neither the order nor frozen parameters explain it.
    """
    cursor, fitting, strays = _Cursor(tuple(range(len(buckets)))), False, []
    for name, weight in weights.items():
        if not (cursor := cursor.onward(buckets)).left:
            return None
        bucket, start = buckets[cursor.left[0]], cursor.start
        if start + weight.numel > bucket.master.numel:
            return None
        if bucket.holds(weight, start):
            fitting |= weight.ndim > 1
        else:
            strays.append((name, bucket, start))
        cursor = evolve(cursor, end=start + weight.numel)
    if cursor.onward(buckets).left or not (fitting and strays):
        return None
    # A master that lies in two files can begin as its weight does, so look at several.
    heads = [weight.flatten()[:4] for weight in weights.values()]
    lost = (s for s in strays[:8] if not any(s[1].holds(head, s[2]) for head in heads))
    return next(lost, None)
