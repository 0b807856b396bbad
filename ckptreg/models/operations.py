"""The reversible operations that the rows of a convention's table use. Most act on dim 0."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from itertools import accumulate

from attrs import evolve, frozen

from ckptreg.layout import Split
from ckptreg.models.config import Config, Count
from ckptreg.tensor import Tensor


class Operation(ABC):
    """A lazy, reversible change of tensors. It raises `ValueError` if the config does not fit."""

    stack_dim: int = 0
    """Where the stacked dims begin in the tensor of a row that has this as its first operation."""

    @abstractmethod
    def to_hf(self, tensors: Sequence[Tensor], config: Config) -> Sequence[Tensor]: ...

    @abstractmethod
    def from_hf(self, tensors: Sequence[Tensor], config: Config) -> Sequence[Tensor]: ...

    def split(self, split: Split, config: Config) -> Split | None:
        """Turn a weight's `split` into that of the result of `from_hf`, or None if unknown."""
        return split


@frozen
class Fuse(Operation):
    """Several weights in one tensor, with rows in the proportions of `sections`.

    With `groups`, each weight is that many blocks, and the tensor has one block of each in turn.
    """

    sections: tuple[Count, ...]
    groups: Count = 1

    def to_hf(self, tensors: Sequence[Tensor], config: Config) -> Sequence[Tensor]:
        (fused,) = tensors
        block, groups = self._block(fused.shape[0], config), config.count(self.groups)
        if groups > 1 and set(block) == {1}:  # a view for each row would be too many
            by_group = fused.reshape((groups, len(block), *fused.shape[1:]))
            return [by_group[:, index] for index in range(len(block))]
        return [
            Tensor.concat([fused.narrow(0, g * sum(block) + at, rows) for g in range(groups)])
            for at, rows in zip(accumulate(block, initial=0), block, strict=False)
        ]

    def from_hf(self, tensors: Sequence[Tensor], config: Config) -> Sequence[Tensor]:
        lengths, groups = [tensor.shape[0] for tensor in tensors], config.count(self.groups)
        block = self._block(sum(lengths), config)
        if [rows * groups for rows in block] != lengths:
            raise ValueError(f"{lengths} rows are not in the proportions {self.sections}")
        if groups > 1 and set(block) == {1}:
            rest = tensors[0].shape[1:]
            columns = [tensor.reshape((groups, 1, *rest)) for tensor in tensors]
            return [Tensor.concat(columns, 1).reshape((sum(lengths), *rest))]
        pairs = list(zip(tensors, block, strict=True))
        return [Tensor.concat([t.narrow(0, g * n, n) for g in range(groups) for t, n in pairs])]

    def split(self, split: Split, config: Config) -> Split | None:
        if split.dim != 0:
            return split
        if self.groups != 1:
            return Split(0, heads=config.known(self.groups))
        sections = tuple(filter(None, map(config.known, self.sections)))
        return evolve(split, sections=sections) if len(sections) == len(self.sections) else None

    def _block(self, rows: int, config: Config) -> list[int]:
        """The number of rows that each weight has in one group."""
        parts, groups = [config.count(s) for s in self.sections], config.count(self.groups)
        if any(rows * part % (sum(parts) * groups) for part in parts):
            raise ValueError(f"{rows} rows are not {groups} group(s) in the proportions {parts}")
        return [rows * part // (sum(parts) * groups) for part in parts]


@frozen
class Stack(Operation):
    """Weights of one shape in one tensor, along a new first dim."""

    count: int = 2

    def to_hf(self, tensors: Sequence[Tensor], config: Config) -> Sequence[Tensor]:
        (stack,) = tensors
        if stack.shape[:1] != (self.count,):
            raise ValueError(f"{stack.shape} is no stack of {self.count} weights")
        return [stack[index] for index in range(self.count)]

    def from_hf(self, tensors: Sequence[Tensor], config: Config) -> Sequence[Tensor]:
        if len(shapes := {tensor.shape for tensor in tensors}) > 1:
            raise ValueError(f"the shapes {sorted(shapes)} cannot be stacked")
        return [Tensor.concat([tensor.reshape((1, *tensor.shape)) for tensor in tensors])]

    def split(self, split: Split, config: Config) -> Split | None:
        return evolve(split, dim=split.dim + 1)


@frozen
class Transpose(Operation):
    """A matrix with its inputs as rows, as in GPT-2's `Conv1D`."""

    def to_hf(self, tensors: Sequence[Tensor], config: Config) -> Sequence[Tensor]:
        return [tensor.permute((1, 0)) for tensor in tensors]

    def from_hf(self, tensors: Sequence[Tensor], config: Config) -> Sequence[Tensor]:
        return self.to_hf(tensors, config)

    def split(self, split: Split, config: Config) -> Split | None:
        return evolve(split, dim=1 - split.dim)


@frozen(init=False)
class Rotary(Operation):
    """Reorders rotary rows from adjacent pairs to Hugging Face's pairs of `j` and `j + d/2`.

    It takes a head count for each tensor, or None for one that is not rotated.
    """

    heads: tuple[Count | None, ...]

    def __init__(self, *heads: Count | None) -> None:
        object.__setattr__(self, "heads", heads)

    def to_hf(self, tensors: Sequence[Tensor], config: Config) -> Sequence[Tensor]:
        return self._reordered(tensors, config, inverse=False)

    def from_hf(self, tensors: Sequence[Tensor], config: Config) -> Sequence[Tensor]:
        return self._reordered(tensors, config, inverse=True)

    def _reordered(self, tensors: Sequence[Tensor], config: Config, inverse: bool) -> list[Tensor]:
        results = []
        for tensor, heads in zip(tensors, self.heads, strict=True):
            if heads is not None:
                rows, count = tensor.shape[0], config.count(heads)
                if not rows or rows % (2 * count):
                    raise ValueError(f"{rows} rows are not {count} heads of an even size")
                size = rows // count
                head = [*range(0, size, 2), *range(1, size, 2)]
                head = sorted(range(size), key=head.__getitem__) if inverse else head
                tensor = tensor.take(0, (at + row for at in range(0, rows, size) for row in head))
            results.append(tensor)
        return results


@frozen
class Pad(Operation):
    """Padding rows, which `to_hf` cuts off at `size` and `from_hf` adds as zeros.

    The padded size is the next multiple of `multiple`. Where a setting is unknown, all rows stay.
    """

    size: Count = "vocab_size"
    multiple: Count = "padded_vocab_size"

    def to_hf(self, tensors: Sequence[Tensor], config: Config) -> Sequence[Tensor]:
        (padded,) = tensors
        return [padded.narrow(0, 0, min(config.known(self.size) or padded.numel, padded.shape[0]))]

    def from_hf(self, tensors: Sequence[Tensor], config: Config) -> Sequence[Tensor]:
        (tensor,) = tensors
        if rows := -tensor.shape[0] % (config.known(self.multiple) or 1):
            return [Tensor.concat([tensor, Tensor.zeros(tensor.dtype, (rows, *tensor.shape[1:]))])]
        return tensors
