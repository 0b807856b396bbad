"""From grids of numbered files to each rank's tree, with `LocalShards` in it."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from pathlib import PurePath
from typing import Any

from attrs import evolve, frozen

from ckptreg import toolkit as kit
from ckptreg.toolkit import Location, RankGrid, trees
from ckptreg_plugins.formats.per_rank import naming, sharded_tensor_pickle
from ckptreg_plugins.formats.per_rank.dtensor_decoding import DTensorDecoder, is_dtensor
from ckptreg_plugins.formats.per_rank.files import WORLD_SIZE
from ckptreg_plugins.formats.per_rank.items import item_of
from ckptreg_plugins.formats.per_rank.local_shards import LocalShards, map_with_paths
from ckptreg_plugins.formats.per_rank.naming import CONVENTIONS, Part
from ckptreg_plugins.formats.per_rank.sharded_tensor_pickle import is_sharded_tensor


@frozen
class _File:
    tree: Any
    rank: int | None
    """The rank that saved it, if it records that."""
    world_size: int
    saved_as: str | None


def load_ranks(
    grids: Sequence[RankGrid], shard_order: str | None, are_items: bool = False
) -> tuple[list[Part], list[dict[Any, Any]]]:
    """What each grid holds, and each rank's tree from all of its files."""
    loaded = {grid: _load_grid(grid, shard_order) for grid in sorted(grids, key=_precedence)}
    world_size = _world_size(loaded)
    first = min(_first_number(grid, files[0]) for grid, files in loaded.items())
    saved = []
    for grid, files in loaded.items():
        grid.require_distinct(_savers(grid, files))
        _require_ranks(grid, first, world_size)
        # The rank that a file records counts for more than its name does.
        if {file.rank for file in files} == set(range(len(files))):
            files.sort(key=lambda file: file.rank or 0)
        saved.append([file.tree for file in files])
    _require_ranks(min(loaded, key=len), first, max(map(len, loaded)))
    parts = [Part.item(item_of(g)) for g in loaded] if are_items else _parts_of([*loaded], saved)
    return parts, [naming.assembled(parts, held) for held in zip(*saved, strict=True)]


def odd_file_hint(grids: Sequence[RankGrid], ranks: Sequence[dict[Any, Any]]) -> str:
    """A sentence that names the one file whose sharded tensors differ from the others', if any."""
    held = [frozenset(p for p, n in trees.walk(r) if isinstance(n, LocalShards)) for r in ranks]
    counts = Counter(held)
    odd = [rank for rank, paths in enumerate(held) if counts[paths] == 1]
    if len(odd) != 1:
        return ""
    grid = min(grids, key=_precedence)
    name = grid.name(grid.numbers("rank")[odd[0]])
    return f" {name} holds other tensors than the rest: is it from another run?"


def _precedence(grid: RankGrid) -> tuple[bool, bool, int]:
    name = str(grid).lower()
    return "model" not in name, "optim" not in name, len(name)


def _load_grid(grid: RankGrid, shard_order: str | None) -> list[_File]:
    numbers = grid.numbers("rank")
    first = min(numbers[0], 1)
    return grid.folder.map(lambda n: _load(grid.files[n,], n - first, shard_order), numbers)


def _load(file: Location, rank: int, shard_order: str | None) -> _File:
    decoder, found = DTensorDecoder(rank, shard_order), dict[kit.Foreign, LocalShards]()

    def decode(path: trees.Path, node: Any) -> Any:
        if not isinstance(node, kit.Foreign):
            return node
        if node not in found:
            name = f"{file}: {trees.dotted(path)}"
            if is_sharded_tensor(node):
                found[node] = sharded_tensor_pickle.decode(node, name)
            elif is_dtensor(node):
                found[node] = decoder.decode(node, name)
            elif any(is_dtensor(n) or is_sharded_tensor(n) for _, n in trees.walk(node)):
                raise kit.UnsupportedError(
                    f"{name} is {node!r} with sharded tensors inside. Save its state_dict()."
                )
        return found.get(node, node)

    source = file.open()
    with kit.parsing(file, "sharded state"):
        tree = map_with_paths(kit.load_torch_save(source, shard_lists=False), decode)
        infos = [local.info for local in found.values()]
        own = next((int(info.rank) for info in infos if info.rank is not None), None)
        world_size = max((int(info.world_size) for info in infos), default=0)
        return _File(tree, own, world_size, kit.torch_save_name(source))


def _world_size(loaded: Mapping[RankGrid, Sequence[_File]]) -> int | None:
    """The world size that the files' names or contents give, if they do."""
    files = [pair for grid, held in loaded.items() for pair in zip(grid, held, strict=True)]
    recorded = {file.world_size for _, file in files} - {0}
    named = [int(match[2]) for grid in loaded if (match := WORLD_SIZE.search(str(grid)))]
    if recorded and not named:
        # A sub-mesh gives only a least world size, which the ranks of further files may exceed.
        return max(*recorded, *((file.rank or 0) + 1 for _, file in files))
    for location, file in files:
        if recorded and min(recorded) <= max(named) < file.world_size:
            raise kit.DamagedError(
                f"{location} is from another run: it was saved by {file.world_size} ranks."
            )
    return max([*named, *recorded], default=0) or None


def _first_number(grid: RankGrid, lowest: _File) -> int:
    """1 if the names count from 1. The lowest file's own rank decides, as rank 0 may be missing."""
    number = grid.numbers("rank")[0]
    if not number or (grid.prefix.lower().rstrip("-_.").endswith("rank") and lowest.rank != 0):
        return 0
    return int(lowest.rank is None or lowest.rank < number)


def _require_ranks(grid: RankGrid, first: int, count: int | None) -> None:
    stop = first + count if count else grid.size("rank")
    grid.complete({"rank": range(first, stop) if first else count})


def _savers(grid: RankGrid, files: Sequence[_File]) -> Iterator[int | str | None]:
    """What tells each file's rank: the number that it records, or the name it was saved under."""
    stems = {PurePath(file.name).stem for file in grid}
    # People copy rank 0's random state to other ranks on purpose.
    by_name = re.search("model|optim", str(grid), re.I)
    for file in files:
        named = len(stems) > 1 and file.saved_as in stems and (by_name or file.world_size)
        yield file.saved_as if file.rank is None and named else file.rank


def _parts_of(grids: Sequence[RankGrid], saved: Sequence[Sequence[Any]]) -> list[Part]:
    """The part of the tree that each grid holds, given what its ranks saved."""
    parts: list[Part] = []
    taken: set[Any] = set()
    for grid, ranks in zip(grids, saved, strict=True):
        part = Part.of(grid)
        name, tree = str(grid).lower(), ranks[0]
        stem = re.sub(r"[-_.]*(world_?size.*|rank[-_.]?)?$", "", grid.prefix, flags=re.I)
        key: str | None = stem or str(grid)
        if all(isinstance(each, dict) for each in ranks):
            keys = tuple(dict.fromkeys(key for each in ranks for key in each))
            nested = any(isinstance(value, dict) for value in tree.values())
            if nested and _is_state_dict(part, tree):
                key = "model"
            elif len(grids) == 1:
                key, part = None, evolve(part, keys=keys)
            elif "param_groups" in tree or ("optim" in name and not nested):
                key = key if "optimizer" in taken else "optimizer"
            elif re.search("model|weights", name) and not _holds_a_model(tree):
                key = key if "model" in taken or "ema" in name else "model"
            elif taken.isdisjoint(keys) and (nested or "extra" in name):
                key, part = None, evolve(part, keys=keys)
        if key in taken:
            key = str(grid)
        taken.update(part.keys if key is None else [key])
        parts.append(evolve(part, key=key))
    return parts


def _is_state_dict(part: Part, tree: Mapping[Any, Any]) -> bool:
    """Whether it is a trainer's model file, whatever dicts a module has put beside its tensors."""
    known = part.pattern in (parts[0].pattern for parts in CONVENTIONS.values())
    return known and any(isinstance(value, kit.Tensor | LocalShards) for value in tree.values())


def _holds_a_model(tree: Mapping[Any, Any]) -> bool:
    return any(isinstance(v, dict) and "_extra_state" not in str(k) for k, v in tree.items())
