"""The source's placements: as a `Layout` for any writer, and in full for this plugin's."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

from attrs import evolve

from ckptreg.toolkit import Layout, Rule, Split, trees
from ckptreg_plugins.formats.per_rank.details import Boxes, Places
from ckptreg_plugins.formats.per_rank.local_shards import ByRank, LocalShards
from ckptreg_plugins.formats.per_rank.mesh import Mesh, Spec, split_of

_AXES = {
    "dp": ("dp", "fsdp", "dp_shard", "dp_shard_cp", "hsdp_shard", "shard", "data", "data_parallel"),
    "replicate": ("replicate", "ddp", "dp_replicate", "hsdp_replicate"),
    "tp": ("tp", "tensor", "tensor_parallel", "model", "mp"),
    "ep": ("ep", "expert", "expert_parallel"),
    "pp": ("pp", "pipe", "pipeline", "pipeline_parallel", "stage"),
}


def axis_named(mesh_dim: str) -> str:
    word = mesh_dim.rpartition(".")[2].lower()
    return next((axis for axis, words in _AXES.items() if word in words), mesh_dim)


class SourceLayout:
    def __init__(self, sharded: Mapping[trees.Path, ByRank], world_size: int, group_size: int):
        self._sharded, self._world_size = sharded, world_size
        firsts = [_first(by_rank) for by_rank in sharded.values()]
        used = Counter(local.info.mesh for local in firsts if local.spec)
        meshes = sorted(used, key=lambda mesh: (-len(mesh.sizes), -used[mesh]))
        parents = [local.info.root for local in firsts if local.info.root]
        roots = dict.fromkeys([*meshes, *parents])
        self._roots = [mesh for mesh in roots if math.prod(mesh.sizes) == world_size]
        self._specs = {path: self._rooted(by_rank) for path, by_rank in sharded.items()}
        rooted = [spec for spec in self._specs.values() if spec]
        self.root = next((r for r in self._roots if any(s.root == r for s in rooted)), None)
        self._axes = _axes(self.root, rooted) if self.root else []
        self._group_size = group_size

    def places(self) -> Places:
        return {
            path: (first.shape, self._specs[path] if first.spec else _boxes(by_rank))
            for path, by_rank in self._sharded.items()
            for first in [_first(by_rank)]
        }

    def layout(self, model: Iterable[str]) -> Layout:
        plain = (name for name in model if ("model", name) not in self._sharded)
        rules = {name: Rule(name, mesh=()) for name in plain}
        for path, by_rank in self._sharded.items():
            name = rule_name(path)
            if name not in rules and (path[0] != "optim" or _first(by_rank).shape):
                rules[name] = self._rule(name, path, _first(by_rank).shape)
        exact = [evolve(rule, exact=True) for rule in rules.values()]
        if self.root is None:
            copies, rest = divmod(self._world_size, self._group_size)
            axes = {"replicate": copies, "dp": self._group_size}
            simple = rest or copies == 1
            return Layout({"dp": self._world_size} if simple else axes, exact)
        axes = dict(zip(self._axes, self.root.sizes, strict=True))
        names = dict(zip(axes, self.root.names or axes, strict=True))
        return Layout(axes, exact, {a: name for a, name in names.items() if a != name})

    def _rule(self, name: str, path: trees.Path, shape: tuple[int, ...]) -> Rule:
        spec, by_rank = self._specs[path], self._sharded[path]
        if _first(by_rank).spec is None:
            boxes = [box for box, _ in _boxes(by_rank)]
            dims = [d for d, size in enumerate(shape) if any(b.sizes[d] != size for b in boxes)]
            return Rule(name, {"dp": Split(dims[0])} if dims else {})
        if spec is None or spec.root != self.root:
            return Rule(name)
        splits = {step.mesh_dim: split_of(step, shape) for step in spec.steps}
        placements = {self._axes[dim]: splits.get(dim) for dim in spec.dims}
        is_sub_mesh = len(placements) != len(self._axes)
        return Rule(name, placements, tuple(placements) if is_sub_mesh else None)

    def _rooted(self, by_rank: ByRank) -> Spec | None:
        """The placements on a mesh of all ranks, if there is one that every file agrees with."""
        first = _first(by_rank)
        for root in self._roots:
            if first.spec and (dims := root.dims_of(first.info.mesh)) is not None:
                wanted = ((local, root.coordinate(rank)) for rank, local in by_rank.items())
                if all(s.info.coordinate == tuple(at[d] for d in dims) for s, at in wanted):
                    return first.spec.within(root, dims)
        return None


def rule_name(path: trees.Path) -> str:
    """What rules call the tensor at a path of `Checkpoint.parts`."""
    return str(path[1]) if path[0] in ("model", "optim") else trees.dotted(path[1:])


def _first(by_rank: ByRank) -> LocalShards:
    return next(iter(by_rank.values()))


def _boxes(by_rank: ByRank) -> Boxes:
    placed = ((local.shards, local.info.coordinate) for local in by_rank.values())
    return list({box: at[0] for shards, at in placed if at for box, _ in shards}.items())


def _axes(root: Mesh, specs: Sequence[Spec]) -> list[str]:
    """The layout axis of each mesh dim, from its name or else from whether it cuts anything."""
    cutting = {step.mesh_dim for spec in specs if spec.root == root for step in spec.steps}
    axes: list[str] = []
    for dim in range(len(root.sizes)):
        name = root.names[dim] if root.names else f"dim{dim}"
        word = name.rpartition(".")[2].lower()
        choices = [axis for axis, words in _AXES.items() if word in words]
        if root.names is None:
            choices = ["dp", "tp"] if dim in cutting else ["replicate"]
        elif choices == ["replicate"] and dim in cutting:
            choices = ["dp"]
        others = set(root.names or ()) - {name}
        axes.append(next((axis for axis in choices if axis not in {*axes, *others}), name))
    return axes
