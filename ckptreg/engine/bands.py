"""Cutting the boxes that are wanted of a tensor into bands, each of which is read at once."""

from bisect import bisect_right
from collections.abc import Sequence
from operator import add, sub
from typing import NamedTuple

from ckptreg.tensor import Box


class Part(NamedTuple):
    """What a band holds of one wanted box. That is one run of the box's bytes."""

    wanted: int
    """The index of the wanted box."""
    box: Box
    skip: int
    """The bytes of the wanted box that come before this part."""


class Band(NamedTuple):
    box: Box
    """The smallest box that holds the parts."""
    numel: int
    parts: Sequence[Part]
    nbytes: int
    """The size of all parts."""


def in_bands(boxes: tuple[Box, ...], itemsize: int, block_bytes: int) -> list[Band]:
    """Group boxes by bands of one block, cutting those that cross a band's end.

    The result does not depend on the tensor, so it serves all that are cut alike.
    """
    hull = _hull(boxes)
    if hull.numel * itemsize <= block_bytes:
        return [_band([Part(index, box, 0) for index, box in enumerate(boxes)], itemsize)]
    bands = list(hull.bands(block_bytes // itemsize))
    starts = [band.offsets for band in bands]
    parts: list[list[Part]] = [[] for _ in bands]
    for index, box in enumerate(boxes):
        last, skip = tuple(stop - 1 for stop in box.stops), 0
        for band in range(bisect_right(starts, box.offsets) - 1, bisect_right(starts, last)):
            if shared := box.intersect(bands[band]):
                parts[band].append(Part(index, shared, skip))
                skip += shared.numel * itemsize
    return [_band(each, itemsize) for each in parts if each]


def _band(parts: Sequence[Part], itemsize: int) -> Band:
    boxes = [part.box for part in parts]
    hull = _hull(boxes)
    return Band(hull, hull.numel, parts, sum([box.numel for box in boxes]) * itemsize)


def _hull(boxes: Sequence[Box]) -> Box:
    if len(boxes) == 1:
        return boxes[0]
    offsets = tuple(map(min, *[box.offsets for box in boxes]))
    stops = map(max, *[map(add, *box) for box in boxes])
    return Box(offsets, tuple(map(sub, stops, offsets)))
