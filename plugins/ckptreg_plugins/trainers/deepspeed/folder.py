"""The folder of a run: its file names, its tags, and the variants that cannot be read."""

import re
from collections.abc import Sequence

from attrs import frozen

from ckptreg import toolkit as kit
from ckptreg.toolkit import Checkpoint, Confidence, Location, Match, RankGrid

MODEL_FILE = r"(zero_pp_rank_(?P<rank>\d+)_)?mp_rank_(?P<mp>\d+)_model_states\.pt"
OPTIMIZER_FILE = r"(bf16_)?zero_pp_rank_(?P<rank>\d+)_mp_rank_(?P<mp>\d+)_optim_states\.pt"
LAYER_FILE = r"layer_(?P<layer>\d{1,6})(-model_(?P<tp>\d+))?-model_states\.pt"
ANY_FILE = r"(.*mp_rank_\d+_(model|optim)|layer_\d+.*model)_states\.pt"
GLOBAL_STATE = "zero/optimizer_state.pt"
MASTER = "fp32"
"""The name of the `master` slot's file in a universal checkpoint."""
ENTRY_NAME = r"(?!\.|optimizer_state\.pt$)[^/\0]+"
"""The names that a universal checkpoint's parameters and slots can have, since each is a path."""

_VARIANTS = {
    "the MoE files of its first releases": r"expert_\d+_mp_rank_.*",
    "NVMe offload": r"offloaded_tensors",
}
_ROOT_FILES = ("latest", "latest_universal", "zero_to_fp32.py", "zero_to_torch.py")
_TAGS_SEARCHED = 200


@frozen
class Kind:
    """The folder layout of one of the two formats."""

    name: str
    tracker: str
    """The file that holds the newest tag."""
    universal: bool

    def is_save(self, folder: Location) -> bool:
        return bool(folder.children(ANY_FILE)) and (folder / "zero").is_dir() == self.universal

    def detect(self, location: Location) -> Match | None:
        folder = _folder(location)
        if self.is_save(folder):
            return Match(Confidence.DIALECT, f"it has {folder.children(ANY_FILE)[0].name}")
        usual = folder.children(r"global_step.*")
        if (folder / self.tracker).is_file() and (usual or self._saves(folder)):
            return Match(Confidence.DIALECT, f"it has DeepSpeed's {self.tracker!r}")
        if not folder.children("latest(_universal)?") and any(map(self.is_save, usual)):
            return Match(Confidence.FORMAT, "it has DeepSpeed's global_step folders")
        return None

    def find(self, location: Location, tag: str | None) -> Location:
        """Find the folder of one save."""
        folder = _folder(location)
        if self.is_save(folder):
            if tag in (None, folder.name):
                return folder
            folder = folder.parent
        return kit.find_save(
            folder,
            tag,
            option="tag",
            tracker=self.tracker,
            named=lambda tag: folder / tag if self.is_save(folder / tag) else None,
            listed=lambda: self._saves(folder),
        )

    def _saves(self, root: Location) -> list[Location]:
        return [child for child in root.children()[:_TAGS_SEARCHED] if self.is_save(child)]


ZERO = Kind("deepspeed", "latest", universal=False)
UNIVERSAL = Kind("deepspeed-universal", "latest_universal", universal=True)


def _folder(location: Location) -> Location:
    """The folder of the save or the run that `location` is a part of."""
    for zero in location.parent, location.parent.parent, location:
        is_inside = zero.name == "zero" and (zero is location or location.is_file())
        if is_inside and zero.parent.children(ANY_FILE):
            return zero.parent
    own = re.fullmatch(f"{ANY_FILE}|latest(_universal)?", location.name, re.I)
    return location.parent if own and location.is_file() else location


def refuse_variants(save: Location) -> None:
    for variant, pattern in _VARIANTS.items():
        if files := save.children(pattern):
            raise unsupported(save, variant, f"it has {files[0].name}")


def refuse_two_runs(grids: Sequence[RankGrid]) -> None:
    if len(grids) > 1:
        raise kit.DamagedError(
            f"{grids[0].folder} has both {grids[0]} and {grids[1]}: two runs were saved under one "
            "tag. Move one run's model and optimizer files to another folder."
        )


def unsupported(save: Location, variant: str, sign: str) -> kit.UnsupportedError:
    return kit.UnsupportedError(
        f"{save} was saved by DeepSpeed with {variant}: {sign}. That variant is not supported. "
        "Export a full state dict from the job instead."
    )


def with_side_files(checkpoint: Checkpoint, save: Location) -> Checkpoint:
    """Add the other files of the save, and those beside its tracker, such as a tokenizer."""
    own = [entry.name for entry in save.children(f"{ANY_FILE}|zero")]
    checkpoint = kit.with_side_files(checkpoint, save, [*own, *_ROOT_FILES])
    if save.parent.children("latest(_universal)?"):
        return kit.with_side_files(checkpoint, save.parent, [save.name, *_ROOT_FILES])
    return checkpoint
