"""Finding the `mp_rank_TT[_PPP][_EEE]` folders of one save, and refusing an incomplete set.

A number is in the names only if its axis is larger than 1, so a second number may be the stage or
the expert rank. Where the experts have less tensor parallelism than the rest, only some pairs of a
tensor rank and an expert rank exist.
"""

from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from typing import Any, NamedTuple

from attrs import frozen

from ckptreg import toolkit as kit
from ckptreg.toolkit import Location, RankGrid, Tensor
from ckptreg_plugins.trainers.megatron import common, folder, names

Tree = Mapping[str, Any]

_TP, _PP, _EP = r"mp_rank_(?P<tp>\d{2,3})", r"_(?P<pp>\d{3})", r"_(?P<ep>\d{3})"
_SIZE_ARGS = {**names.SIZE_ARGS, "ep": "expert_model_parallel_size"}
_ETP_ARG = "expert_tensor_parallel_size"
_RUN_ARGS = ("seed", "lr", "save", "load", "world_size", "consumed_train_samples", "data_path")
_SHAPE_ARGS = (*_SIZE_ARGS.values(), _ETP_ARG, "num_layers", "num_experts")
_NAMED = 5  # missing folders in one message


class Place(NamedTuple):
    pp: int
    ep: int
    tp: int


@frozen
class Sizes:
    pp: int
    ep: int
    tp: int
    etp: int
    """The tensor parallelism of the experts."""

    def place(self, stage: int, rank: int) -> Place:
        """The folder of a process, given its rank among those of its stage."""
        return Place(stage, rank // self.etp % self.ep, rank % self.tp)

    @property
    def savers(self) -> int:
        """How many of a stage's processes hold one copy of its model between them."""
        return max(self.tp, self.etp * self.ep)

    def needed(self) -> Iterator[Place]:
        return (self.place(p, rank) for p in range(self.pp) for rank in range(self.savers))


def load(save: Location) -> tuple[Sizes, dict[Place, tuple[Location, Tree]]]:
    """The job's sizes, and each rank's folder and the contents of its file, in rank order."""
    grid = _grid(save, f"{_TP}(?:{_PP})?(?:{_EP})?")
    first = _load_rank(grid.first)
    args = kit.settings_of(first.get("args"))
    common.check_version(first, save)
    if any(isinstance(tree, dict) and "language_model" in tree for tree in first.values()):
        raise kit.UnsupportedError(
            f"{save} is a legacy Megatron checkpoint with the model classes from before "
            "Megatron-Core (`language_model`), which is not supported. Save it as a Megatron-Core "
            "model with --ckpt-format torch_dist."
        )
    stated = {axis: args.get(key) or None for axis, key in _SIZE_ARGS.items()}
    stated["ep"] = stated["ep"] or _expert_ranks(first)
    if stated["ep"] not in (None, 1) and stated["pp"] in (None, 1) and len(grid.named_axes) == 2:
        grid = _grid(save, f"{_TP}{_EP}(?:{_PP})?")
    sizes = _sizes(grid, stated, args)
    _require_complete(grid, sizes)
    trees = [first, *save.map(_load_rank, list(grid)[1:])]
    _require_one_save(grid, trees)
    homes = zip(grid.files.items(), trees, strict=True)
    return sizes, {Place(*at): (home, tree) for (at, home), tree in homes}


def _load_rank(home: Location) -> Any:
    return kit.load_torch_save((home / folder.RANK_FILE).open())


def _grid(save: Location, pattern: str) -> RankGrid:
    grid, *others = RankGrid.find(save, pattern, Place._fields)
    if others:
        raise kit.DamagedError(
            f"{save} has both {grid.first.name} and {others[0].first.name}, which no one layout "
            "saves. Move away what is left from another run."
        )
    return grid


def _expert_ranks(tree: Tree) -> int | None:
    """For a file without args: how many times its experts go into those that its router knows."""
    model = tree.get("model", tree.get("model0", {}))
    for name, router in model.items():
        if name.endswith(".router.weight") and isinstance(router, Tensor):
            prefix = f"{name.removesuffix('.router.weight')}.experts.local_experts."
            own = (key for key in map(names.local_name, model) if key.startswith(prefix))
            if count := len({key.removeprefix(prefix).partition(".")[0] for key in own}):
                return router.shape[0] // count
    return None


def _sizes(grid: RankGrid, stated: Mapping[str, Any], args: Mapping[str, Any]) -> Sizes:
    sizes = {axis: stated[axis] or grid.size(axis) for axis in Place._fields}
    sizes["etp"] = (args.get("num_experts") and args.get(_ETP_ARG)) or sizes["tp"]
    for axis, size in sizes.items():
        if type(size) is not int or not 0 < size <= 1000:  # the names have three digits
            raise kit.DamagedError(f"{grid.folder} claims {size!r:.80} ranks on {axis!r}.")
    if sizes["tp"] % sizes["etp"]:
        raise kit.UnsupportedError(
            f"{grid.folder} is from a job with tp={sizes['tp']}, and {sizes['etp']} for experts. "
            "The folders' names do not tell its ranks apart, and they may have overwritten each "
            "other. Save it with --ckpt-format torch_dist."
        )
    return Sizes(**sizes)


def _require_complete(grid: RankGrid, sizes: Sizes) -> None:
    extents = {"pp": sizes.pp, "ep": sizes.ep, "tp": sizes.tp}
    if sizes.ep > 1 and "ep" not in grid.named_axes:
        raise kit.DamagedError(
            f"{grid.first} has the experts of one of {sizes.ep} expert-parallel ranks, and no "
            "expert rank in its name. The folders of all of them are needed."
        )
    if sizes.etp == sizes.tp:
        grid.complete(extents)
        return
    absent = (grid.name(*at) for at in sizes.needed() if at not in grid.files)
    if lost := list(islice(absent, _NAMED)):
        raise kit.NotFoundError(
            f"{grid.folder} lacks {kit.some(lost)}. With tp={sizes.tp}, ep={sizes.ep} and "
            f"{sizes.etp} for the experts' tp, each stage needs {sizes.savers} folders."
        )
    for at, home in grid.files.items():
        if any(index >= size for index, size in zip(at, extents.values(), strict=True)):
            raise kit.DamagedError(
                f"{home} is no rank of {kit.Layout(extents)}. Move away what is left from another "
                "run."
            )


def _require_one_save(grid: RankGrid, trees: Sequence[Tree]) -> None:
    marks, savers = [], []
    for tree in trees:
        args = kit.settings_of(tree.get("args"))
        settings = {key: args.get(key) for key in (*_RUN_ARGS, *_SHAPE_ARGS)}
        marks.append({"iteration": tree.get("iteration"), **settings})
        # Megatron's converters save all the files from one process.
        is_alone = args.get("world_size", 1) < len(trees) or "rng_state" not in tree
        savers.append(None if is_alone else args.get("rank"))
    grid.require_same_run(marks)
    grid.require_distinct(savers)
