"""Placements, and the rules that give them to tensors by name."""

import fnmatch
import re
from collections.abc import Iterable, Mapping, Sequence

from attrs import evolve, field, frozen

from ckptreg.errors import OptionError
from ckptreg.layout.grid import DATA_AXES
from ckptreg.layout.numbering import number_in
from ckptreg.tensor import Shape


@frozen
class Split:
    """A cut along one dim."""

    dim: int
    sections: tuple[int, ...] = (1,)
    """The proportions of fused parts, such as (4, 1, 1) for Q, K, V. Each is cut on its own."""
    heads: int | None = None
    """A count of attention heads that the number of ranks must divide."""

    def require_fit(self, name: str, length: int, axis: str, size: int) -> None:
        """Refuse a cut into `size` parts that would break the heads or the sections."""
        if self.heads and self.heads % size:
            raise OptionError(
                f"{axis}={size} would break the attention heads of {name}: "
                f"{size} does not divide its {self.heads} heads."
            )
        if size > 1 and length % sum(self.sections):
            raise OptionError(
                f"{name} has {length} entries on dim {self.dim}, "
                f"which cannot be sections in the proportions {self.sections}."
            )


def _as_tuple(indices: int | Iterable[int]) -> tuple[int, ...]:
    return tuple(indices) if isinstance(indices, Iterable) else (indices,)


@frozen
class OnlyOn:
    """Only some coordinates of an axis hold the tensor, as with a pipeline stage or an expert."""

    indices: tuple[int, ...] = field(converter=_as_tuple)
    """Each holds a copy. A negative index counts from the end."""
    of: int | None = None
    """A count of layers or experts, which the indices then number in place of coordinates.
    An axis of any size that divides the count takes them in equal, consecutive blocks."""

    def __attrs_post_init__(self) -> None:
        if not self.indices or any(type(index) is not int for index in self.indices):
            raise OptionError(f"only_on needs an integer or several, not {self.indices!r:.80}.")
        if self.of is not None and not (type(self.of) is int and self._lies_within(self.of)):
            raise OptionError(f"of={self.of!r:.80} is no count that includes {list(self.indices)}.")

    def coordinates(self, name: str, axis: str, size: int) -> frozenset[int]:
        """The coordinates that hold the tensor `name`, on an axis of this size."""
        count = self.of or size
        if count % size:
            raise OptionError(
                f"{axis}={size} does not divide the {count} layers or experts that {name} is among."
            )
        if not self._lies_within(count):
            raise OptionError(
                f"A rule puts {name} only on {list(self.indices)} of {axis}, which has size {size}."
            )
        return frozenset(index % count // (count // size) for index in self.indices)

    def _lies_within(self, count: int) -> bool:
        return all(-count <= index < count for index in self.indices)


@frozen
class Layers:
    """The layers that each coordinate of an axis holds. Stages may be uneven or interleaved."""

    stages: tuple[tuple[range, ...], ...]

    def place(self, name: str, layer: int) -> OnlyOn:
        held = [at for at, own in enumerate(self.stages) if any(layer in each for each in own)]
        if not held:
            raise OptionError(f"The rule that lists the stages' layers lacks {layer}, of {name}.")
        return OnlyOn(held)


Placement = Split | OnlyOn | Layers | None
"""None replicates."""
Placements = Mapping[str, Placement]


@frozen
class Rule:
    """How some axes place the tensors whose names match. An earlier rule wins, axis by axis."""

    match: str
    """A glob. A pattern equal to a name matches it, whatever characters it has."""
    placements: Placements = field(factory=dict, hash=False)
    mesh: tuple[str, ...] | None = None
    """The sub-mesh that these tensors live on; () makes them plain. Other axes hold copies."""
    shape: Shape | None = None
    """The full shape in a reference model, from which `Layout.join` tells how parts were cut."""
    exact: bool = False
    """Whether `match` is one tensor's name, so that a `*` or `[` in it matches no other."""

    def __attrs_post_init__(self) -> None:
        # Writers cut along the data axes without asking the rules, and would pass over this one.
        for axis in DATA_AXES:
            if isinstance(self.placements.get(axis), OnlyOn | Layers):
                raise OptionError(
                    f"The rule {self.match!r} uses only_on for {axis}, whose ranks all hold every "
                    "tensor. Use an axis such as pp or ep."
                )

    @property
    def only_on(self) -> dict[str, OnlyOn]:
        return {axis: each for axis, each in self.placements.items() if isinstance(each, OnlyOn)}


class RuleIndex:
    """Rules by name, because a source's own placements are one a tensor: too many to try each."""

    def __init__(self, rules: Sequence[Rule]) -> None:
        self._rules = rules
        self.by_name: dict[str, list[int]] = {}
        self._globs: list[tuple[int, re.Pattern[str]]] = []
        self._merged: dict[str, Rule] = {}
        for index, rule in enumerate(rules):
            self.by_name.setdefault(rule.match, []).append(index)
            if not rule.exact and re.search(r"[*?\[]", rule.match):
                self._globs.append((index, re.compile(fnmatch.translate(rule.match))))

    def merged(self, name: str) -> Rule:
        """One rule that says all that the matching rules say of `name`."""
        if name not in self._merged:
            found = {index for index, glob in self._globs if glob.match(name)}
            rules = [self._rules[i] for i in sorted(found.union(self.by_name.get(name, ())))]
            rules = [_for_layer_of(name, rule) for rule in rules]
            self._merged[name] = rules[0] if len(rules) == 1 else _merge(name, rules)
        return self._merged[name]


def layer_lists(rule: Rule) -> dict[str, Layers]:
    return {axis: each for axis, each in rule.placements.items() if isinstance(each, Layers)}


def _for_layer_of(name: str, rule: Rule) -> Rule:
    """Turn lists of layers into the place of this tensor. They say nothing of one in no layer."""
    if not (lists := layer_lists(rule)):
        return rule
    placements = {axis: each for axis, each in rule.placements.items() if axis not in lists}
    if layer := number_in(name, "pp"):
        placements |= {a: each.place(name, int(layer[0])) for a, each in lists.items()}
    return evolve(rule, placements=placements)


def _merge(name: str, rules: Sequence[Rule]) -> Rule:
    placements: dict[str, Placement] = {}
    mesh, shape = None, None
    for rule in rules:
        if mesh is None and rule.mesh is not None:
            mesh = (*rule.mesh, *(a for a, each in placements.items() if isinstance(each, Split)))
        if shape is None:
            shape = rule.shape
        for axis, later in rule.placements.items():
            match placements.setdefault(axis, later), later:
                # A source's own placements do not know of heads, which an architecture does.
                case Split(heads=None | 0) as known, Split(dim, _, heads) if known.dim == dim:
                    placements[axis] = evolve(known, heads=heads)
    return Rule(name, placements, mesh, shape)
