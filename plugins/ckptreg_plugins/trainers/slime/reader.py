"""Reading a step, with the files that its run keeps beside it."""

import re
from typing import Any

from attrs import evolve

from ckptreg import toolkit as kit
from ckptreg.toolkit import Checkpoint, Confidence, Location, Match, Note, Part
from ckptreg_plugins.trainers.slime.table import DATA_KEY, FSDP, MEGATRON, META, Slime, data_file

_STEP = r"iter_\d+"


def _variant(folder: Location) -> str | None:
    if (folder / "metadata.json").is_file() or folder.children(r"mp_rank_\d+.*"):
        return MEGATRON
    if not any((folder / part / ".metadata").is_file() for part in ("model", "optimizer")):
        return None
    if (meta := folder / META).is_file() and meta.open().size < 4096:
        return FSDP if b"rollout_id" in meta.open().read() else None
    is_unfinished = re.fullmatch(_STEP, folder.name) and (folder / "lr_scheduler").is_dir()
    return FSDP if is_unfinished else None


class SlimeReader(Slime, kit.TrainerReader):
    """A run's folder of slime's FSDP or Megatron back end, or one iter_N in it."""

    supersedes = ("megatron",)

    def is_step(self, folder: Location) -> bool:
        return _variant(folder) is not None

    def detect(self, location: Location) -> Match | None:
        is_step = _variant(location)
        variants = [is_step] if is_step else map(_variant, reversed(location.children(_STEP)))
        variant, run = next(filter(None, variants), None), location.parent if is_step else location
        if variant == FSDP:
            # `megatron` claims the tracker too, and can read none of these steps.
            return Match(Confidence.STEP_FOLDER, "it has slime's FSDP parts", stands_alone=True)
        if variant and (run / "rollout").children(r"global_dataset_state_dict_\d+\.pt"):
            return Match(Confidence.STEP_FOLDER, "its run has slime's rollout/")
        return None

    def parts_in(self, folder: Location, model: str, options: Any) -> tuple[str, list[Part]] | None:
        variant = _variant(folder) or (MEGATRON if (folder / "release").is_dir() else None)
        return (variant, self.table(model, variant)) if variant else None

    def finish(self, checkpoint: Checkpoint, folder: Location, options: Any) -> Checkpoint:
        run = folder.parent
        if not re.fullmatch(_STEP, folder.name):
            return checkpoint
        rollout = kit.side_json(checkpoint, META).get("rollout_id", int(folder.name[5:]))
        if type(rollout) is not int:
            raise kit.DamagedError(f"The rollout_id in {folder / META} is no count.")
        if (run / str(self.tracker)).is_file():
            known = [str(self.tracker), "rollout", folder.name]
            beside = kit.with_side_files(Checkpoint(), run, known).side_files
            checkpoint = evolve(checkpoint, side_files={**beside, **checkpoint.side_files})
        if not (data := run / data_file(rollout)).is_file():
            return checkpoint
        details = {**checkpoint.envelope.details, DATA_KEY: data.open()}
        message = f"Only slime reads {data_file(rollout)}, the run's place in its data."
        checkpoint = checkpoint.with_notes(Note("dropped", message, self.name, "optimizer"))
        return evolve(checkpoint, envelope=evolve(checkpoint.envelope, details=details))
