"""Reading an epoch or a step of torchtune, with the recipe state that belongs to it."""

from collections.abc import Sequence
from typing import Any

from attrs import evolve

from ckptreg import toolkit as kit
from ckptreg.toolkit import Checkpoint, Confidence, Location, Match, Note, Optimizer, Part
from ckptreg_plugins.trainers.torchtune import folders, lora, optimizers
from ckptreg_plugins.trainers.torchtune.folders import ADAPTER, RECIPE, SHARED_RECIPE, STEP, WEIGHTS

_PEFT = r"adapter_model\.(safetensors|bin)"
# The export for peft is not read: torchtune reorders Qwen's rows in it, and not DoRA's magnitudes.
_ADAPTER = [Part(ADAPTER, "model", "fsdp-full"), Part("", "copy", files=f"{WEIGHTS}|{_PEFT}")]
_MERGED = [*folders.Torchtune.parts, Part("", "copy", files=f"{ADAPTER}|{_PEFT}")]


class TorchtuneReader(folders.Torchtune, kit.TrainerReader):
    """The output folder of a torchtune recipe, or one of its epochs or steps."""

    supersedes = ("hf", "peft", "safetensors")

    def is_step(self, folder: Location) -> bool:
        if (folder / RECIPE).is_file():
            return bool(STEP.fullmatch(folder.name) or folder.children(f"{WEIGHTS}|{ADAPTER}"))
        return bool(STEP.fullmatch(folder.name)) and (folder.parent / SHARED_RECIPE).is_file()

    def detect(self, location: Location) -> Match | None:
        if self.is_step(location):
            return Match(Confidence.STEP_FOLDER, f"it has torchtune's {RECIPE}")
        steps, shared = folders.steps_in(location), (location / SHARED_RECIPE).parent
        if steps and (shared.is_dir() or any(map(self.is_step, reversed(steps)))):
            return Match(Confidence.RUN_FOLDER, f"it holds torchtune's {steps[-1].name}")
        return None

    def read(self, location: Location, options: Any) -> Checkpoint:
        if not (steps := folders.steps_in(location)):
            return self._read_step(location, options)
        if options.step is None:
            folder, why = folders.newest_step(location)
        elif named := [s for s in steps if options.step in (s.name, s.name.partition("_")[2])]:
            folder, why = named[0], "which -r step names"
        else:
            choices = kit.some((step.name for step in steps), 20)
            raise kit.NotFoundError(
                f"{location} has no step {options.step!r:.80}. It has: {choices}."
            )
        others = [step.name for step in steps if step.name != folder.name]
        location.claimed.setdefault(location.path, set()).update([*others, "recipe_state"])
        rest = f" The run also has {kit.some(others, 10)}." if others else ""
        checkpoint = self._read_step(folder, evolve(options, step=None))
        settings = {file.name: file.open() for file in location.children(r"torchtune_config\.yaml")}
        checkpoint = evolve(checkpoint, side_files={**checkpoint.side_files, **settings})
        return checkpoint.with_notes(Note("info", f"Reading {folder.name}, {why}.{rest}"))

    def _read_step(self, folder: Location, options: Any) -> Checkpoint:
        if options.model is not None or len(self.models(folder)) == 1:
            return super().read(folder, options)
        checkpoint = super().read(folder, evolve(options, model=self.default_model))
        return evolve(
            checkpoint, envelope=evolve(checkpoint.envelope, merged_options={"model": "merged"})
        )

    def models(self, folder: Location) -> Sequence[str]:
        has_both = (folder / ADAPTER).is_file() and folder.children(WEIGHTS)
        return [self.default_model, *(["merged"] if has_both else [])]

    def parts_in(self, folder: Location, model: str, options: Any) -> tuple[str, list[Part]] | None:
        if (folder / ADAPTER).is_file():
            return "", _MERGED if model == "merged" else _ADAPTER
        return "", list(self.parts)

    def finish(self, checkpoint: Checkpoint, folder: Location, options: Any) -> Checkpoint:
        if (folder / ADAPTER).is_file() and not lora.is_adapter(checkpoint):
            return _merged(checkpoint, folder)
        if found := _recipe_of(folder, options.check_steps):
            checkpoint = self._with_recipe(checkpoint, folder, *found)
        else:
            message = f"The run has no recipe state for {folder.name}, so there is no optimizer."
            checkpoint = checkpoint.with_notes(Note("info", message))
        if lora.is_adapter(checkpoint):
            return _as_peft(checkpoint)
        return _with_weights_rows(checkpoint) if options.param_names is None else checkpoint

    def _with_recipe(
        self, checkpoint: Checkpoint, folder: Location, file: Location, recipe: dict[Any, Any]
    ) -> Checkpoint:
        saved = recipe.pop("optimizer", None)
        with kit.parsing(file, "torchtune's optimizer state"):
            optimizer = optimizers.from_saved(saved) if saved else None
        variant = "step" if folder.name.startswith("step_") else "epoch"
        variant = variant if (folder / RECIPE).is_file() else "shared"
        checkpoint = _with_details(
            checkpoint, {RECIPE: folders.Saved(variant, tuple(recipe), saved)}
        )
        step = {"step": recipe["steps_run"]} if type(recipe.get("steps_run")) is int else {}
        return evolve(checkpoint, optimizer=optimizer, extra={**checkpoint.extra, **recipe, **step})


def _with_details(checkpoint: Checkpoint, more: dict[str, Any]) -> Checkpoint:
    details = {**checkpoint.envelope.details, **more}
    return evolve(checkpoint, envelope=evolve(checkpoint.envelope, details=details))


def _recipe_of(folder: Location, check: bool) -> tuple[Location, dict[Any, Any]] | None:
    if (file := folder / RECIPE).is_file():
        recipe = folders.load_recipe(file)
        if check and not folders.belongs_in(recipe, folder.name):
            own = folders.folder_of(recipe, folder.name.partition("_")[0])
            raise kit.DamagedError(
                f"The parts of {folder} come from different steps: its {RECIPE} is that of {own}. "
                "If the folder was only renamed, -r check_steps=false reads it."
            )
        return file, recipe
    file = folder.parent / SHARED_RECIPE
    if not (STEP.fullmatch(folder.name) and file.is_file()):
        return None
    is_own = folders.folder_of(folders.load_recipe(file.unrecorded()), "epoch") == folder.name
    return (file, folders.load_recipe(file)) if is_own else None


def _merged(checkpoint: Checkpoint, folder: Location) -> Checkpoint:
    """The merged weights, without what belongs to the adapter."""
    folder.claimed.setdefault(folder.path, set()).add(RECIPE)
    files = {name: file for name, file in checkpoint.side_files.items() if name != lora.CONFIG}
    notes = [note for note in checkpoint.notes if "LoRA adapter" not in note.message]
    message = "The adapter is merged into these weights. The optimizer is the adapter's."
    return evolve(checkpoint, side_files=files, notes=[*notes, Note("info", message)])


def _unnamed(checkpoint: Checkpoint, optimizer: Optimizer, why: str) -> Checkpoint:
    message = f"The optimizer keeps torchtune's positions and row order: {why}"
    note = Note("warning", message, folders.Torchtune.name, about="optimizer")
    return evolve(checkpoint, optimizer=optimizer.numbered()).with_notes(note)


def _another_run(error: object) -> kit.DamagedError:
    return kit.DamagedError(f"{RECIPE} comes from another run than the weights: {error}")


def _with_weights_rows(checkpoint: Checkpoint) -> Checkpoint:
    if not (optimizer := checkpoint.optimizer):
        return checkpoint
    try:
        own = optimizers.in_torchtune_names(evolve(checkpoint, optimizer=None))
    except (kit.OptionError, kit.UnsupportedError):
        return _unnamed(checkpoint, optimizer, "no architecture knows this model's order there.")
    try:
        optimizer = _named(optimizer, optimizers.parameters(own), own)
        return evolve(checkpoint, optimizer=optimizers.for_weights(optimizer, checkpoint))
    except (kit.OptionError, kit.UnsupportedError) as error:  # as with 8-bit moments
        return _unnamed(checkpoint, optimizer, str(error))


def _named(optimizer: Optimizer, order: Sequence[str], own: Checkpoint) -> Optimizer:
    """Name the optimizer by the recipe's order, and leave out what `own` does not have."""
    if optimizer.is_positional:
        if len(order) != len(optimizer.keys):
            raise _another_run(f"it has {len(optimizer.keys)} parameters, and they {len(order)}.")
        optimizer = optimizer.rekeyed(dict(zip(optimizer.keys, order, strict=True)).__getitem__)
    for key, slots in optimizer.state.items():
        weight, moment = own.model.get(str(key)), slots.get("exp_avg", slots.get("state1"))
        if slots and (weight is None or getattr(moment, "shape", weight.shape) != weight.shape):
            raise _another_run(f"they have no parameter like its {key}.")
    return optimizer.rekeyed(lambda key: key if key in own.model else None)


def _as_peft(checkpoint: Checkpoint) -> Checkpoint:
    optimizer = checkpoint.optimizer
    if not (
        lora.is_known(checkpoint) and checkpoint.model.keys() <= lora.peft_names(checkpoint).keys()
    ):
        message = "The adapter keeps torchtune's names, since ckptreg knows no others for it."
        checkpoint = checkpoint.with_notes(Note("warning", message, folders.Torchtune.name))
        return (
            _unnamed(checkpoint, optimizer, "the base's order is unknown.")
            if optimizer
            else checkpoint
        )
    named = optimizer and _named(optimizer, lora.positions(checkpoint), checkpoint)
    return lora.to_peft(evolve(checkpoint, optimizer=named))
