"""Finding the files of a checkpoint's ranks, and refusing a set that is not one whole save.

The cost grows with the ranks that are present, never with the sizes that they claim.
"""

import re
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from itertools import islice
from operator import contains
from typing import Any

from attrs import evolve, field, frozen

from ckptreg.checkpoint import trees
from ckptreg.containers.torch_save import torch_save_name
from ckptreg.errors import DamagedError, NotFoundError, OptionError, some
from ckptreg.layout.grid import Mesh, NameTemplate
from ckptreg.storage.location import Location

Coordinates = tuple[int, ...]

_NAMED = 5  # missing files in one message


def _in_rank_order(files: Mapping[Coordinates, Location]) -> Mapping[Coordinates, Location]:
    return {at: files[at] for at in sorted(files)}


@frozen(eq=False)
class RankGrid:
    """The entries of one folder whose names differ only in their ranks' coordinates."""

    folder: Location
    axes: tuple[str, ...]
    """The last counts fastest."""
    files: Mapping[Coordinates, Location] = field(converter=_in_rank_order)
    """The files that are present, in rank order."""
    _template: NameTemplate

    @staticmethod
    def find(folder: Location, pattern: str, axes: Sequence[str] = ()) -> list["RankGrid"]:
        """Each grid of entries that match `pattern`, which has a group of digits for each axis.

        `axes` defaults to all the named groups. A group that a name lacks counts as 0.
        """
        regex = re.compile(pattern, re.I | re.S)
        axes = tuple(axes or regex.groupindex)
        found: dict[Hashable, tuple[NameTemplate, dict[Coordinates, Location]]] = {}
        for file in folder.children(pattern):
            match = regex.fullmatch(file.name)
            assert match
            template = NameTemplate.of(match, axes)
            key = tuple(map(str.lower, template.texts)), tuple(template.digits)
            _, files = found.setdefault(key if template.digits else file.name, (template, {}))
            at = tuple(int(match[axis] or 0) for axis in axes)
            if (other := files.setdefault(at, file)) is not file:
                place = ", ".join(f"{axis} {index}" for axis, index in zip(axes, at, strict=True))
                raise DamagedError(
                    f"{other} and {file.name} are both {place}. Move one of them away."
                )
        return [RankGrid(folder, axes, files, template) for template, files in found.values()]

    @property
    def first(self) -> Location:
        return next(iter(self))

    @property
    def named_axes(self) -> tuple[str, ...]:
        """The axes that have a number in the names."""
        return tuple(self._template.digits)

    @property
    def prefix(self) -> str:
        """The text before the first number."""
        return self._template.texts[0]

    @property
    def suffix(self) -> str:
        """The text after the last number."""
        return self._template.texts[-1]

    def numbers(self, axis: str) -> list[int]:
        """The coordinates on `axis` that have a file, in order."""
        index = self.axes.index(axis)
        return sorted({at[index] for at in self.files})

    def size(self, axis: str) -> int:
        """The size of `axis` that the names show. Missing last ranks make it too small."""
        return self.numbers(axis)[-1] + 1

    def name(self, *coordinates: int) -> str:
        """The name of the file at these coordinates, which need not exist."""
        return self._template.name(dict(zip(self.axes, coordinates, strict=True)))

    def select(self, axis: str, number: int) -> "RankGrid":
        """The files at one coordinate of `axis`."""
        index = self.axes.index(axis)
        if files := {at: file for at, file in self.files.items() if at[index] == number}:
            return evolve(self, files=files)
        present = some(self.numbers(axis), 16)
        raise OptionError(f"{self.folder} has no {axis} {number}, only {present}.")

    def inside(self, name: str) -> "RankGrid":
        """For a grid of folders: the grid of their files called `name`. It may be empty."""
        files = {at: file for at, home in self.files.items() if (file := home / name).is_file()}
        texts = (*self._template.texts[:-1], f"{self.suffix}/{name}")
        return evolve(self, files=files, template=evolve(self._template, texts=texts))

    def complete(
        self, sizes: Mapping[str, int | range | None] | None = None, hint: str = ""
    ) -> list[Location]:
        """The files in rank order, refusing a grid with one missing or one beyond `sizes`.

        An axis without a size has the one that the names show, so a missing last rank passes:
        call this again once a header gives the size. `hint` ends the message for missing files.
        """
        sizes = sizes or {}
        if unknown := [axis for axis in sizes if axis not in self.axes]:
            raise ValueError(f"the grid has no axis {some(unknown)}, only {some(self.axes)}")
        extents = {axis: self._extent(axis, sizes.get(axis)) for axis in self.axes}
        # len() and itertools.product both fail on a range as long as a file's name can claim.
        mesh = Mesh({axis: max(extent.stop - extent.start, 0) for axis, extent in extents.items()})
        ranks = f"{mesh.world_size} ranks" + (f" ({mesh})" if len(self.axes) > 1 else "")
        foreign = [at for at in self.files if not all(map(contains, extents.values(), at))]
        if missing := mesh.world_size - len(self.files) + len(foreign):
            places = map(mesh.coordinate, range(mesh.world_size))
            wanted = (tuple(extents[axis][at[axis]] for axis in at) for at in places)
            absent = (self.name(*at) for at in wanted if at not in self.files)
            rest = max(missing - _NAMED, 0)
            lost = some(islice(absent, _NAMED)) + (f" and {rest} more" if rest else "")
            if rest > len(self.files) > 0 and not any(sizes.values()):
                last = self.files[max(self.files, key=max)].name
                hint = f"If {last} is not of this checkpoint, move it away. {hint}"
            raise NotFoundError(
                f"{self.folder} lacks {lost}. The files of all {ranks} are needed. {hint}".rstrip()
            )
        if foreign:
            names = some(self._relative(self.files[at]) for at in foreign)
            raise DamagedError(
                f"{self.folder} was saved by {ranks}, but also has {names}. "
                "Move away what is left from another run."
            )
        return list(self)

    def require_same_run(self, marks: Sequence[Mapping[str, Any]]) -> None:
        """Refuse a file from another save. `marks` has each file's step, seed and the like."""
        files = list(self)
        for what in dict.fromkeys(key for mark in marks for key in mark):
            values = [mark.get(what) for mark in marks]
            odd = [rank for rank, value in enumerate(values) if not trees.same(values[0], value)]
            if not odd:
                continue
            # If the first file differs from all the others, it is the foreign one.
            foreign, usual = (0, 1) if len(odd) == len(files) - 1 > 1 else (odd[0], 0)
            raise DamagedError(
                f"{files[foreign]} is from another run or step than "
                f"{self._relative(files[usual])}: they differ in their {what}"
                f"{_difference(values[foreign], values[usual])}."
            )

    def require_distinct(self, savers: Iterable[Hashable]) -> None:
        """Refuse a copied file. `savers` has the rank that each file records, or None."""
        firsts: dict[Hashable, Location] = {}
        for file, saver in zip(self, savers, strict=False):
            if saver is not None and (earlier := firsts.setdefault(saver, file)) is not file:
                raise DamagedError(
                    f"{earlier} and {self._relative(file)} were both saved by "
                    f"{f'rank {saver}' if isinstance(saver, int) else 'one rank'}: "
                    "one is a copy, and the file that it replaced is needed."
                )

    def _extent(self, axis: str, size: int | range | None) -> range:
        if size is None:
            return range(self.size(axis) if self.files else 1)
        if isinstance(size, range):
            return size
        if type(size) is not int or size < 1:
            raise DamagedError(f"{self.folder} claims {size!r:.80} ranks on {axis!r}.")
        return range(size)

    def _relative(self, file: Location) -> str:
        return "/".join(file.path.split("/")[-1 - self.suffix.count("/") :])

    def __iter__(self) -> Iterator[Location]:
        return iter(self.files.values())

    def __len__(self) -> int:
        return len(self.files)

    def __contains__(self, file: Location) -> bool:
        """Whether one of the files has the name of `file`."""
        return any(each.name == file.name for each in self)

    def __str__(self) -> str:
        return str(self._template)


def _difference(a: Any, b: Any) -> str:
    if isinstance(a, set) and isinstance(b, set):
        return f" ({some(sorted(map(str, a ^ b)), 3)})"
    if all(isinstance(each, int | float | str | None) for each in (a, b)):
        return f" ({a!r:.80} and {b!r:.80})"
    return ""


@frozen(eq=False)
class RankFiles:
    """A `RankGrid` of one axis, with its files by number."""

    prefix: str
    suffix: str
    files: Mapping[int, Location]
    digits: int = 1
    """The width to which numbers are padded with zeros."""

    def name(self, rank: int) -> str:
        return self._template.name({"rank": rank})

    @property
    def first(self) -> Location:
        return self.files[min(self.files)]

    def complete(self, count: int | None = None, first: int = 0) -> list[Location]:
        """The files of `count` ranks, as `RankGrid.complete` gives them. Rank 0 is `first`."""
        files: dict[Coordinates, Location] = {(rank,): file for rank, file in self.files.items()}
        stop = max(self.files) + 1 if count is None else first + count
        grid = RankGrid(self.first.parent, ("rank",), files, self._template)
        return grid.complete({"rank": range(first, stop)})

    @property
    def _template(self) -> NameTemplate:
        return NameTemplate((self.prefix, self.suffix), {"rank": self.digits})

    def __str__(self) -> str:
        return str(self._template)


def find_rank_files(folder: Location, pattern: str) -> list[RankFiles]:
    """Each set of files in `folder` that match `pattern`, whose group `rank` is the number."""
    return [
        RankFiles(grid.prefix, grid.suffix, {at[0]: f for at, f in grid.files.items()}, digits)
        for grid in RankGrid.find(folder, pattern, ["rank"])
        if (digits := grid._template.digits.get("rank"))
    ]


def require_own_names(files: Sequence[Location]) -> None:
    """Refuse torch.save files that were saved under each other's names.

    Files that were all given new names, or that record none, pass.
    """
    if len(files) < 2:
        return
    names = {file.name.rpartition(".")[0].lower(): file.name for file in files}
    saved = files[0].map(lambda file: (torch_save_name(file.open()) or "").lower(), files)
    if sorted(saved) != sorted(names):
        return
    for file, stem in zip(files, saved, strict=True):
        if names[stem] != file.name:
            raise DamagedError(
                f"{file} was saved as {names[stem]}: the ranks' files have changed places. "
                "Give each its own name back."
            )
