"""The tables that describe a family: its weights, and how each convention stores them.

Names are patterns. A placeholder such as `{layer}` stands for a number.
"""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property, lru_cache
from operator import attrgetter

from attrs import field, frozen

from ckptreg.models.config import Count
from ckptreg.models.operations import Operation

Numbers = Mapping[str, int]
"""A value for each placeholder."""
Texts = tuple[str, ...]

_PLACEHOLDER = re.compile(r"\{(\w+)\}")
_NUMBER = re.compile(r"(\{\w+\}|[0-9]+)")
_COUNT = re.compile(r"0|[1-9][0-9]{0,8}")


@frozen
class Weight:
    """A tensor of the family under its plain name, through which all conventions map."""

    name: str
    shape: tuple[Count | None, ...]
    """The length of each dim, or None for any. Configs are checked and completed from it."""
    tp: int | None = field(default=None, kw_only=True)
    """The dim that tensor parallelism cuts. None replicates."""
    heads: Count | None = field(default=None, kw_only=True)
    """The attention heads on that dim."""
    optional: bool = field(default=False, kw_only=True)
    only_in: str | None = field(default=None, kw_only=True)
    """The setting that lists the layers that have it. By default, all do."""
    not_in: str | None = field(default=None, kw_only=True)
    """The setting that lists the layers that lack it."""
    copy_of: str | None = field(default=None, kw_only=True)
    """The weight that it repeats. A convention with no row for it leaves it out."""


@frozen(init=False, slots=False)
class Row:
    """One tensor of a convention, the weights in it, and the operations that lead to them.

    A placeholder that only the weights have is stacked: it is a leading dim of the tensor.
    Names that end in `.*` stand for a module's weight and its bias.
    """

    name: str
    weights: tuple[str, ...]
    operations: tuple[Operation, ...]
    after_layers: bool
    """Whether it is for the prediction layers after the model's last, and counts them from 0."""
    offset: int
    """What is added to the stored values to give the weight. It is 1 for a zero-centred norm."""

    def __init__(
        self,
        name: str,
        weights: str | Iterable[str],
        *operations: Operation,
        after_layers: bool = False,
        offset: int = 0,
    ) -> None:
        object.__setattr__(self, "offset", offset)
        object.__setattr__(self, "after_layers", after_layers)
        object.__setattr__(self, "name", name)
        names = (weights,) if isinstance(weights, str) else tuple(weights)
        object.__setattr__(self, "weights", names)
        object.__setattr__(self, "operations", operations)

    @cached_property
    def stacked(self) -> list[str]:
        own = placeholders(self.name)
        return [key for key in placeholders(self.weights[0]) if key not in own]

    @property
    def stacked_dims(self) -> slice:
        start = self.operations[0].stack_dim if self.operations else 0
        return slice(start, start + len(self.stacked))

    @property
    def only_renames(self) -> bool:
        return not (self.operations or self.stacked)

    def renamed(self, parts: Mapping[str, str], after_layers: bool = False) -> "Row":
        """The row with these parts of its name replaced, one after another."""
        name = self.name
        for old, new in parts.items():
            name = name.replace(old, new)
        later = after_layers or self.after_layers
        if (name, later) == (self.name, self.after_layers):
            return self
        return Row(name, self.weights, *self.operations, after_layers=later, offset=self.offset)

    def stores_as(self, other: "Row") -> bool:
        """Whether the two differ in their names alone."""
        form = attrgetter("weights", "operations", "stacked", "offset")
        return form(self) == form(other)


class Table:
    """A convention's rows, in the order of the model's modules."""

    def __init__(self, rows: Iterable[Row], weights: Sequence[Weight]) -> None:
        known = {weight.name for weight in weights}
        self.rows: list[Row] = []
        for row in rows:
            if not (plain := expanded(row, known)):
                raise ValueError(f"the row for {row.name} names a weight that the family lacks")
            self.rows += plain
        self._names = Patterns(row.name for row in self.rows)
        self._by_name = {row.name: row for row in self.rows}
        self.by_weight, self.after_layers = (
            {name: row for row in self.rows if row.after_layers == later for name in row.weights}
            for later in (False, True)
        )
        self._first: dict[str, int] = {}
        for index, row in enumerate(self.rows):
            for found in _PLACEHOLDER.finditer(row.name):
                self._first.setdefault(row.name[: found.start()], index)
            self._first[row.name] = index

    def find(self, name: str) -> tuple[Row, Numbers] | None:
        found = self._names.find(name)
        return found and (self._by_name[found[0]], found[1])

    def rows_of(self, names: Iterable[str]) -> Iterator[Row]:
        """The row of each of `names` that matches one."""
        return (row for row, _ in filter(None, map(self.find, names)))

    def position(self, name: str) -> list[int]:
        """A sort key that keeps the tensors of one layer, and of one expert, together."""
        pattern, numbers = self._names.find(name) or ("", {})
        key = []
        for found in _PLACEHOLDER.finditer(pattern):
            key += [self._first[pattern[: found.start()]], numbers[found[1]]]
        return [*key, self._first.get(pattern, len(self.rows))]


class Patterns:
    """An index that finds the pattern for a name by the text between the name's numbers."""

    def __init__(self, patterns: Iterable[str]) -> None:
        self._by_outline: dict[Texts, list[tuple[str, Texts]]] = {}
        for pattern in patterns:
            outline, slots = _split_at_numbers(pattern)
            self._by_outline.setdefault(outline, []).append((pattern, slots))

    def find(self, name: str) -> tuple[str, Numbers] | None:
        outline, texts = _split_at_numbers(name)
        for pattern, slots in self._by_outline.get(outline, ()):
            numbers = {}
            for slot, text in zip(slots, texts, strict=True):
                if slot[0] == "{" and _COUNT.fullmatch(text):
                    numbers[slot[1:-1]] = int(text)
                elif slot[0] == "{" or slot != text:
                    break
            else:
                return pattern, numbers
        return None


@lru_cache(maxsize=1 << 14)  # every table of every family is asked about each name
def _split_at_numbers(name: str) -> tuple[Texts, Texts]:
    """Split a name into its literal text, and its numbers and placeholders."""
    parts = _NUMBER.split(name)
    return tuple(parts[::2]), tuple(parts[1::2])


def placeholders(pattern: str) -> list[str]:
    return _PLACEHOLDER.findall(pattern)


def as_glob(pattern: str) -> str:
    return _PLACEHOLDER.sub("*[0-9]", pattern)


def expanded(row: Row, known: set[str]) -> list[Row]:
    """The rows for the weight and the bias that a final `*` stands for, where they are known."""
    if not row.name.endswith("*"):
        return [row] if known.issuperset(row.weights) else []
    return [
        Row(
            row.name.replace("*", leaf),
            weights,
            *row.operations,
            after_layers=row.after_layers,
            offset=row.offset,
        )
        for leaf in ("weight", "bias")
        if known.issuperset(weights := [weight.replace("*", leaf) for weight in row.weights])
    ]
