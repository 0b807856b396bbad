"""Reading one role of a step."""

import re
from collections.abc import Sequence
from typing import Any

from attrs import evolve, frozen

from ckptreg import toolkit as kit
from ckptreg.toolkit import Checkpoint, Location, Match, Part
from ckptreg_plugins.trainers.verl import checks, lora, megatron, positions
from ckptreg_plugins.trainers.verl.table import (
    FSDP,
    FSDP2,
    HF_WEIGHTS,
    RANK_FILE,
    SPLIT,
    UNITS,
    WHOLE,
    Verl,
    step_in,
)


@frozen(kw_only=True)
class ReadOptions(kit.TrainerReadOptions):
    schema: kit.Schema | None = kit.option(
        None, "A JSON file with FSDP1's units, if the wrap policy is not verl's.", kit.load_schema
    )
    count: int | None = kit.option(None, "The step count. By default the folder's name gives it.")


def _variant(role: Location) -> str | None:
    """The back end of a role's folder. The optimizer tells the kinds of FSDP apart later."""
    if role.children(RANK_FILE):
        return FSDP2
    if any((role / part / "dist_ckpt").is_dir() for part in ("model", "optimizer", "extra")):
        return SPLIT
    if (role / "dist_ckpt").is_dir():
        return WHOLE
    return SPLIT if (role / "ckpt_contents.json").is_file() else None


class VerlReader(Verl, kit.TrainerReader):
    """A global_step_N folder of verl, or its run's folder."""

    Options = ReadOptions
    supersedes = ("dtensor", "sharded-tensor")

    def models(self, folder: Location) -> Sequence[str]:
        if _variant(folder):
            return [""]
        # Any folder may be asked, so only a step's own name justifies a look into each subfolder.
        names = "actor|critic" if step_in(folder.name) is None else ".*"
        return [role.name for role in folder.children(names) if _variant(role)]

    def is_step(self, folder: Location) -> bool:
        return bool(self.models(folder))

    def detect(self, location: Location) -> Match | None:
        # A role's own folder stays `dtensor`, and so do the weights that are left of an SFT step.
        if _variant(location) == FSDP2:
            has_all = location.children("optim_.*") and location.children("extra_state_.*")
            if step_in(location.name) is None or not has_all:
                return None
        match = super().detect(location)
        return match and evolve(match, reason="it has the folders or files of verl's steps")

    def parts_in(self, folder: Location, model: str, options: Any) -> tuple[str, list[Part]] | None:
        if not (variant := _variant(role := _role(folder, model))):
            return None
        table = self.table(model, variant)
        if variant == FSDP2:
            checks.require_rank_files(role)
            return variant, table
        checks.require_listed(role, step_in(folder.name) if options.check_steps else None)
        main, _, assets, *rest = table
        if exported := megatron.exported_weights(role, variant, assets):
            return variant, [exported, assets, *rest]
        return variant, [main, evolve(table[1], format=None), assets, *rest]

    def finish(self, checkpoint: Checkpoint, folder: Location, options: Any) -> Checkpoint:
        own = checkpoint.envelope.details[self.name]
        role, step = _role(folder, own.model), step_in(folder.name)
        if step is None and not own.model:  # the user has given a role's folder
            step = step_in(folder.parent.name)
            own = evolve(own, model=own.model if step is None else folder.name)
        step = step if options.count is None else options.count
        # The other roles are named in the report already.
        checkpoint = kit.with_side_files(checkpoint, folder, self.models(folder))
        checkpoint = _with_files_on_top(checkpoint, role, folder)
        if own.variant in FSDP:
            checkpoint = lora.with_config(checkpoint, role)
            checkpoint = positions.named(checkpoint, options.param_names)
            own = evolve(own, variant=_fsdp_variant(checkpoint, role))
            if options.check_steps:
                checkpoint = checkpoint.with_notes(*checks.step_notes(checkpoint, role, step))
        elif "megatron" not in checkpoint.envelope.details and _has_state(role):
            part = self.table("", own.variant)[0]

            def read(weights: Any) -> Checkpoint:
                given = evolve(part, read_options={**part.read_options, "weights": weights})
                return self.read_part(given, [role], options)

            checkpoint = megatron.with_saved_state(checkpoint, read)
        details = {**checkpoint.envelope.details, self.name: own}
        return evolve(
            checkpoint,
            extra={**checkpoint.extra, **({} if step is None else {"step": step})},
            envelope=evolve(checkpoint.envelope, details=details, form_options={}),
        )


def _role(folder: Location, model: str) -> Location:
    return folder / model if model else folder


def _has_state(role: Location) -> bool:
    return (role / "optimizer" / "dist_ckpt").is_dir() or (role / "dist_ckpt").is_dir()


def _fsdp_variant(checkpoint: Checkpoint, role: Location) -> str:
    if proved := checkpoint.envelope.details.get(positions.DETAILS_KEY):
        return str(proved.variant)
    config = role / "fsdp_config.json"
    return FSDP2 if config.is_file() and config.read_json().get("FSDP_version") == 2 else UNITS


def _with_files_on_top(checkpoint: Checkpoint, role: Location, folder: Location) -> Checkpoint:
    """Take the role out of the side files' names, and leave out the lists of files."""
    prefix = "" if role is folder else f"{role.name}/"
    files = {name.removeprefix(prefix): file for name, file in checkpoint.side_files.items()}
    lists = rf"{HF_WEIGHTS}|ckpt_contents\.json"
    kept = {name: file for name, file in files.items() if not re.fullmatch(lists, name)}
    return evolve(checkpoint, side_files=kept)
