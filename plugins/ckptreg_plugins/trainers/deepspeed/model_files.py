"""Opening the `model_states.pt` files, which both formats have."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import chain
from typing import Any

from attrs import Factory, frozen

from ckptreg import toolkit as kit
from ckptreg.toolkit import Location, RankGrid
from ckptreg_plugins.trainers.deepspeed import folder
from ckptreg_plugins.trainers.deepspeed.partitions import Shapes, Zero, before_round_robin

STRUCTURE = frozenset(
    {
        "module",
        "buffer_names",
        "optimizer",
        "param_shapes",
        "frozen_param_shapes",
        "frozen_param_fragments",
        "shared_params",
        "dp_world_size",
        "mp_world_size",
        "checkpoint_parallel_dimensions",
        "universal_checkpoint_info",
    }
)
"""The keys that describe the files. The others are the run's own state."""

AXES = ("mp", "rank")
"""The model-parallel and the data-parallel rank, in the names of the files."""

NONE_IF_UNUSED = ("lr_scheduler", "data_sampler", "random_ltd")
_SAME_IN_A_RUN = ("global_steps", "global_samples", "dp_world_size", "mp_world_size")
_SAME_ON_DATA_RANKS = ("param_shapes", "frozen_param_shapes")


def load_rank_file(file: Location) -> dict[str, Any]:
    source = file.open()
    tree = kit.load_torch_save(source)
    if not isinstance(tree, dict):
        raise kit.DamagedError(f"{file} holds {tree!r:.80}, not DeepSpeed's state.")
    # The prefix says nothing of the rank, and the loader takes either spelling.
    name = (kit.torch_save_name(source) or "").removeprefix("bf16_")
    if name.endswith("_states") and not file.name.lower().endswith(f"{name}.pt"):
        raise kit.DamagedError(f"{file} is a copy of {name}.pt. Restore the original.")
    return tree


@frozen
class ModelFiles:
    """The model files of one model-parallel rank: a stage's, or a tensor-parallel slice of that."""

    grid: RankGrid
    trees: Sequence[Mapping[str, Any]]
    homes: Mapping[str, Location] = Factory(dict)
    """The file of each entry of the module that lies in a layer's or an expert's own."""

    def updated(
        self,
        homes: Mapping[str, Location] | None = None,
        without: Sequence[str] = (),
        **entries: Any,
    ) -> "ModelFiles":
        """The same rank, with other entries in its first file."""
        first = {key: value for key, value in self.first.items() if key not in without} | entries
        return ModelFiles(self.grid, [first, *self.trees[1:]], {**self.homes, **(homes or {})})

    @property
    def number(self) -> int:
        return self.grid.numbers("mp")[0]

    @property
    def info(self) -> Mapping[str, Any]:
        return self.first.get("universal_checkpoint_info") or {}

    @property
    def save(self) -> Location:
        return self.grid.folder

    @property
    def sliced(self) -> bool:
        """Whether the files are stage 3's: one a rank, with placeholders for the parameters."""
        return "rank" in self.grid.named_axes

    @property
    def first(self) -> Mapping[str, Any]:
        return self.trees[0]

    @property
    def world_size(self) -> int:
        return int(self.first["dp_world_size"])

    @property
    def param_shapes(self) -> list[Shapes]:
        groups = self.first.get("param_shapes") or []
        return [{name: tuple(shape) for name, shape in group.items()} for group in groups]

    def settings(self, file: Mapping[str, Any] | None = None) -> Zero:
        """The settings in the config of this or another `file`, or else in the flat groups."""
        ds_config = (file or self.first).get("ds_config")
        stated = Zero.stated(ds_config)
        if not isinstance(ds_config, dict) and not self.sliced:
            places = {name: place for place, name in enumerate(self.first["module"] or ())}
            orders = [[places.get(name, -1) for name in group] for group in self.param_shapes]
            stated["round_robin_gradients"] = any(o != sorted(o) for o in orders) and all(
                before_round_robin(order, self.world_size) == sorted(order) for order in orders
            )
        return Zero(**{**stated, "stage": 3 if self.sliced else min(stated.get("stage", 2), 2)})


def load_stages(save: Location, either: bool = False) -> list[list[ModelFiles]]:
    """For each pipeline stage, the model files of its tensor-parallel ranks.

    With `either`, a folder may have both kinds of model file, and the whole one is taken.
    """
    folder.refuse_variants(save)
    if not (grids := RankGrid.find(save, folder.MODEL_FILE, AXES)):
        raise kit.NotFoundError(f"{save} has no model_states.pt file, which holds the names.")
    if not either:
        folder.refuse_two_runs(grids)
    grid = min(grids, key=lambda grid: len(grid.named_axes))
    first = load_rank_file(grid.first)
    with kit.parsing(grid.first, "a DeepSpeed model file"):
        if first.get("ds_autoep_layers"):
            raise folder.unsupported(save, "AutoEP", f"{grid.first.name} lists such layers")
        count = first["dp_world_size"] if "rank" in grid.named_axes else 1
        files = grid.complete({"mp": first.get("mp_world_size", 1), "rank": count})
        trees = [first, *save.map(load_rank_file, files[1:])]
        grid.require_same_run([{k: tree.get(k) for k in _SAME_IN_A_RUN} for tree in trees])
        ranks = [
            ModelFiles(grid.select("mp", number), trees[number * count : (number + 1) * count])
            for number in grid.numbers("mp")
        ]
        for rank in ranks:
            marks = [{k: tree.get(k) for k in _SAME_ON_DATA_RANKS} for tree in rank.trees]
            rank.grid.require_same_run(marks)
        size = _slice_count(ranks)
        stages = [ranks[start : start + size] for start in range(0, len(ranks), size)]
        return [[_as_slice(r, stage[0]) if size > 1 else r for r in stage] for stage in stages]


def _slice_count(ranks: Sequence[ModelFiles]) -> int:
    """The tensor-parallel size. Older releases do not record it."""
    first, save = ranks[0].first, ranks[0].save
    args = kit.settings_of(first.get("args")) if len(ranks) > 1 else {}
    if sizes := first.get("checkpoint_parallel_dimensions"):
        if sizes["pp_degree"] * sizes["tp_degree"] != len(ranks):
            sign = f"its {len(ranks)} model-parallel ranks are neither stages nor slices"
            raise folder.unsupported(save, "sequence parallelism", sign)
        return int(sizes["tp_degree"])
    size = args.get("tensor_model_parallel_size") or args.get("model_parallel_size")
    if not size and (grids := RankGrid.find(save, folder.LAYER_FILE)):
        size = grids[0].size("tp")
    if not size:
        names = [[*(r.first["module"] or ()), *chain(*r.param_shapes)] for r in ranks]
        size = next((i for i, each in enumerate(names) if each != names[0]), len(ranks))
    if size < 1 or len(ranks) % size:
        raise kit.DamagedError(f"{save} has {len(ranks)} model files, and {size} slices a layer.")
    return int(size)


def _as_slice(rank: ModelFiles, first: ModelFiles) -> ModelFiles:
    """Only the first rank records the ties, and Megatron-DeepSpeed nests its state dict."""

    def entries(node: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
        for key, value in node.items():
            if isinstance(value, dict) and not key.endswith("_extra_state"):
                yield from entries(value, f"{prefix}{key}.")
            else:
                yield prefix + key, value

    if module := rank.first["module"]:
        module = kit.trees.like(module, entries(module))
    return rank.updated(module=module, shared_params=first.first.get("shared_params"))
