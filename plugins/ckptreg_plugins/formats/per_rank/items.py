"""The folders of `torch_checkpointing`, on which torchtitan's second checkpointer is built.

<item>_R.pt      for each entry of the state: model, optimizer, ema, lr_scheduler, train_state, ...
metadata.pkl     the world size, and the mesh and placements of each tensor on each rank
"""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from ckptreg import toolkit as kit
from ckptreg.toolkit import Location, RankGrid

METADATA = "metadata.pkl"
STANDARD = ("model", "optimizer", "lr_scheduler", "ema")
"""The items whose names alone show that they belong together."""
FILES = rf"({'|'.join(STANDARD)}|train_state|dataloader)_\d+\.pt|metadata\.pkl"
_GRID = r"\w+_(?P<rank>\d{1,9})\.pt"
_AVERAGE = re.compile(r"state\.(.+)\.ema_params\.[^.]+")
_TAIL_BYTES = 64  # the pickle ends with the world size and its own version


def has_items(folder: Location) -> bool:
    """Whether it is such a folder. Other jobs may have a `metadata.pkl` too."""
    folder = folder.unrecorded()
    if not ((folder / METADATA).is_file() and folder.children(r"model_\d+\.pt")):
        return False
    source = (folder / METADATA).open()
    size = min(source.size, _TAIL_BYTES)
    return bool(re.search(rb"world_size.+version", source.read(source.size - size, size), re.S))


def item_of(grid: RankGrid) -> str:
    return grid.prefix.removesuffix("_")


def item_files(location: Location) -> list[RankGrid]:
    """The grids of all items, if `location` is such a folder or one of its rank files."""
    folder = location if location.is_dir() else location.parent
    if not ((folder is location or re.fullmatch(FILES, location.name)) and has_items(folder)):
        return []
    file = folder / METADATA
    source = file.open()
    with kit.parsing(file, "torch_checkpointing's metadata"):
        metadata = kit.load_pickle(source.read(0, source.size), str(file))
        world_size = int(metadata["world_size"])
        listed = list(metadata["metadata"]) if metadata.get("version") == "2.0" else []
    grids = [g for g in RankGrid.find(folder, _GRID) if g.numbers("rank")[0] < world_size]
    lacking = [f"{item}_0.pt" for item in listed if item not in map(item_of, grids)]
    if lacking and folder is location:
        raise kit.NotFoundError(
            f"{folder} lacks {kit.some(lacking)}, which its {METADATA} lists. "
            "Give the path of model_0.pt to read what is there."
        )
    for grid in grids:
        if grid.size("rank") > world_size:
            raise kit.DamagedError(
                f"{file} is of {world_size} ranks, and {grid} are of more. Are they from two runs?"
            )
        grid.complete({"rank": world_size})
    return grids


def require_one_step(folder: Location, ranks: Sequence[Mapping[Any, Any]]) -> None:
    steps = [kit.settings_of(tree.get("train_state")).get("step") for tree in ranks]
    for rank, step in enumerate(steps):
        if not kit.trees.same(step, steps[0]):
            raise kit.DamagedError(
                f"In {folder}, train_state_{rank}.pt is of step {step!r:.20} and "
                f"train_state_0.pt of step {steps[0]!r:.20}: they are from two saves."
            )


def require_file_names(keys: Iterable[Any]) -> None:
    if odd := [key for key in keys if not (isinstance(key, str) and re.fullmatch(r"\w+", key))]:
        raise kit.UnsupportedError(
            f"Each entry of the state gets files of its name, and these cannot: {kit.some(odd)}. "
            "-w files='rank{rank}.pt' keeps them."
        )


def averaged(key: Any) -> Any:
    """The name of the weight that `key` is a moving average of, or else `key`."""
    match = _AVERAGE.fullmatch(key) if isinstance(key, str) else None
    return match[1] if match else key
