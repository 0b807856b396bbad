"""Comparing tensors bit for bit, a block at a time."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from attrs import frozen

from ckptreg.engine.executor import run_steps
from ckptreg.engine.settings import Settings
from ckptreg.engine.worker import Worker
from ckptreg.errors import DamagedError, some
from ckptreg.state.box import Box
from ckptreg.state.notes import Comparison, Note
from ckptreg.state.numbers import as_numbers
from ckptreg.state.tensor import Tensor

_SLICE = 1 << 16  # elements widened at a time, which bounds the temporaries
_SHOWN = 10


@frozen
class Difference:
    count: int = 0
    """Elements whose bits differ."""
    largest: float = 0.0
    """The largest absolute difference. NaN against anything else counts as infinite."""

    def __add__(self, other: "Difference") -> "Difference":
        return Difference(self.count + other.count, max(self.largest, other.largest))


@frozen
class _Compare:
    pair: int
    left: Tensor
    right: Tensor
    box: Box

    @property
    def nbytes(self) -> int:
        return self.box.numel * self.left.dtype.itemsize

    def run(self, worker: Worker) -> Difference:
        difference = Difference()
        with worker.load(self.left, self.box) as left, worker.load(self.right, self.box) as right:
            unequal = (left != right).reshape(-1)
            for start in range(0, unequal.size, _SLICE) if unequal.any() else ():
                part = slice(start, start + _SLICE)
                if unequal[part].any():
                    a, b = (bits.reshape(-1)[part][unequal[part]] for bits in (left, right))
                    difference += Difference(a.size, self._largest(a, b))
        return difference

    def _largest(self, left: Any, right: Any) -> float:
        wide = np.complex128 if self.left.dtype.kind == "complex" else np.float64
        with np.errstate(all="ignore"):
            a, b = (as_numbers(bits, self.left.dtype).astype(wide) for bits in (left, right))
            largest = float(np.abs(a - b).max())
        return np.inf if np.isnan(largest) else largest


def differences(pairs: Sequence[tuple[Tensor, Tensor]], settings: Settings) -> list[Difference]:
    """How the tensors of each pair differ. The two have one dtype and shape."""
    steps = [
        _Compare(index, left, right, band)
        for index, (left, right) in enumerate(pairs)
        for band in Box.whole(left.shape).bands(settings.block_bytes // left.dtype.itemsize)
    ]
    found = [Difference()] * len(pairs)
    for step, difference in zip(steps, run_steps(steps, settings), strict=True):
        found[step.pair] += difference
    return found


def run_comparisons(comparisons: Iterable[Comparison], settings: Settings) -> list[Note]:
    """A warning for each problem that is real. A fatal one is raised."""
    comparisons = list(comparisons)
    for each in comparisons:
        if (each.left.dtype, each.left.shape) != (each.right.dtype, each.right.shape):
            raise DamagedError(f"{each.problem} ({each.left} against {each.right}).")
    found = differences([(each.left, each.right) for each in comparisons], settings)
    problems: dict[tuple[str, bool], Difference] = {}
    for comparison, difference in zip(comparisons, found, strict=True):
        if difference.count:
            key = comparison.problem, comparison.fatal
            problems[key] = problems.get(key, Difference()) + difference
    messages = {
        key: f"{key[0]} ({difference.count} values differ, by up to {difference.largest:.3g})"
        for key, difference in problems.items()
    }
    if fatal := [message for (_, is_fatal), message in messages.items() if is_fatal]:
        raise DamagedError(f"{some(fatal, _SHOWN)}.")
    return [Note("warning", f"{message}.") for message in messages.values()]
