"""Writing the output folder from which a torchtune recipe resumes."""

import re
from typing import Any

from attrs import evolve, frozen

from ckptreg import toolkit as kit
from ckptreg.toolkit import Checkpoint, Note, Optimizer, Part, Plan, PlannedFile, Target
from ckptreg_plugins.trainers.torchtune import folders, lora, optimizers
from ckptreg_plugins.trainers.torchtune.folders import ADAPTER, RECIPE, SHARED_RECIPE, STEP

# What the recipes look up. The job's own total_epochs wins, and its max_steps_per_epoch does not.
_REQUIRED = {"seed": 0, "epochs_run": 0, "total_epochs": None, "max_steps_per_epoch": None}
_REQUIRED |= {"dataloader": None}
_KEYS = (*_REQUIRED, "steps_run", "total_training_steps", "val_dataloader", "rng_state")
_FOLDER = "torchtune-folder"
_UNSUPPORTED_LORA = ("use_rslora", "rank_pattern", "alpha_pattern")


@frozen(kw_only=True)
class WriteOptions(kit.TrainerWriteOptions):
    epochs: int | None = kit.option(None, "The finished epochs. By default the source's.")


class TorchtuneWriter(folders.Torchtune, kit.TrainerWriter):
    Options = WriteOptions
    abilities = evolve(
        kit.TrainerWriter.abilities,
        conventions=("hf",),
        adam="torch",
        config=True,
        slots="regrouped",
        adds=("extra/step", "param_groups/*/initial_lr", *(f"extra/{key}" for key in _KEYS)),
    )

    @property
    def variants(self) -> list[str]:
        return ["shared", "epoch", "step"]

    def parts_for(self, checkpoint: Checkpoint, target: Target) -> list[Part]:
        (weights,) = super().parts_for(checkpoint, target)
        if lora.is_adapter(checkpoint):
            weights = evolve(weights, format="peft", files=r"adapter_model\.\w+")
        folder = checkpoint.envelope.details.get(_FOLDER) or _folder(checkpoint, target)
        return [evolve(weights, path=folder), *([Part(folder, "assets")] if folder else [])]

    def fit(self, checkpoint: Checkpoint, target: Target) -> Checkpoint:
        if lora.is_adapter(checkpoint) and not target.same_format:
            checkpoint = _adapter_alone(checkpoint)
        # Another trainer's files, which the base class leaves out, may tell the epoch.
        epoch = kit.side_json(checkpoint, "trainer_state.json").get("epoch")
        checkpoint = super().fit(checkpoint, target)
        if not (optimizer := checkpoint.optimizer):
            message = (
                "There is no optimizer, so a recipe can start from the output, but not resume."
            )
            return checkpoint.with_notes(Note("info", message))
        if not (optimizer.is_positional and target.same_format):
            checkpoint = _in_one_group(checkpoint, optimizer)
        checkpoint = _with_counters(checkpoint, target, epoch)
        if not folders.belongs_in(checkpoint.extra, target.name):
            own = folders.folder_of(checkpoint.extra, target.name.partition("_")[0])
            raise kit.OptionError(f"torchtune calls this step {own}, and not {target.name}.")
        return checkpoint

    def plan(self, checkpoint: Checkpoint, target: Target) -> Plan:
        folder, saved = _folder(checkpoint, target), checkpoint.envelope.details.get(RECIPE)
        prefix, optimizer = f"{folder}/" if folder else "", checkpoint.optimizer
        keys = [*_KEYS, *(saved.keys if saved else ())] if optimizer else []
        recipe = {key: value for key, value in checkpoint.extra.items() if key in keys}
        placed = [*recipe, *(["step"] if "steps_run" in recipe else [])]
        rest = {key: value for key, value in checkpoint.extra.items() if key not in placed}
        # The rest no longer has the counters that name the folder.
        details = {**checkpoint.envelope.details, _FOLDER: folder}
        envelope = evolve(checkpoint.envelope, details=details)
        plan = super().plan(evolve(checkpoint, extra=rest, envelope=envelope), target)
        files = [
            PlannedFile(prefix + file.name, file.segments)
            if prefix and "/" not in file.name and isinstance(file, PlannedFile)
            else file
            for file in plan.files
        ]
        notes = list(plan.notes)
        if lora.is_adapter(checkpoint):
            own = lora.from_peft(checkpoint) if lora.is_known(checkpoint) else checkpoint
            files.append(PlannedFile(prefix + ADAPTER, kit.plan_torch_save(dict(own.model))))
            if own.optimizer and not own.optimizer.is_positional:
                group = {**own.optimizer.param_groups[0], "params": lora.positions(own)}
                optimizer = evolve(own.optimizer, param_groups=[group])
        else:
            weights = [file.name for file in files if file.name.endswith(".safetensors")]
            notes.append(Note("info", f"The job's checkpoint_files are {kit.some(weights, 3)}."))
            if optimizer and not optimizer.is_positional:
                optimizer = optimizers.for_recipe(checkpoint)
        if optimizer:
            recipe["optimizer"] = optimizers.to_saved(optimizer, saved and saved.optimizer)
            is_shared = folder and _variant(checkpoint, target) == "shared"
            name = SHARED_RECIPE if is_shared else prefix + RECIPE
            files.append(PlannedFile(name, kit.plan_torch_save(recipe)))
        own_files = rf"{folders.WEIGHTS}|adapter_model\.\w+|{RECIPE}|ckptreg_extra\.pt"
        replaces = f"{re.escape(prefix)}({own_files})|{SHARED_RECIPE}"
        return evolve(plan, files=files, notes=notes, replaces=replaces)


def _variant(checkpoint: Checkpoint, target: Target) -> str:
    saved = checkpoint.envelope.details.get(RECIPE)
    return str(target.options.variant or (saved.variant if saved else "shared"))


def _folder(checkpoint: Checkpoint, target: Target) -> str:
    """The step's folder in the output. It is empty if the output is named like a step itself."""
    unit = "step" if _variant(checkpoint, target) == "step" else "epoch"
    return "" if STEP.fullmatch(target.name) else folders.folder_of(checkpoint.extra, unit)


def _adapter_alone(checkpoint: Checkpoint) -> Checkpoint:
    """The adapter of a peft run, if torchtune has such adapters."""
    settings = kit.side_json(checkpoint, lora.CONFIG)
    if unsupported := [key for key in _UNSUPPORTED_LORA if settings.get(key)]:
        raise kit.cannot_express("torchtune", unsupported)
    base = kit.local_config(str(settings.get("base_model_name_or_path") or ""))
    if base and "config.json" not in checkpoint.side_files:
        files = {**checkpoint.side_files, "config.json": base.open()}
        checkpoint = evolve(checkpoint, side_files=files)
    if not lora.is_known(checkpoint):
        raise kit.OptionError(
            "torchtune's optimizer lists the base's parameters too, so it takes the config.json of "
            "a Llama, Mistral, Qwen or Gemma. Give -w assets=DIR, the folder of the base model."
        )
    known = set(lora.peft_names(checkpoint).values())
    names = {k: new if (new := lora.saved_name(k)) in known else None for k in checkpoint.model}
    others = [name for name, new in names.items() if new is None]
    state = checkpoint.optimizer.state if checkpoint.optimizer else {}
    has_base = any(".base_layer." in name for name in others)
    trained = [k for k in others if state.get(k) or not has_base or re.search("lora_|_to_save", k)]
    if trained:
        raise kit.cannot_express("An adapter of torchtune", trained)
    message = (
        f"The recipe reads the base from checkpoint_dir, so {kit.some(others, 3)} are left out."
    )
    notes = [Note("info", message)] if others else []
    return kit.rename_parameters(checkpoint, names).with_notes(*notes)


def _in_one_group(checkpoint: Checkpoint, optimizer: Optimizer) -> Checkpoint:
    """Give the optimizer the one group that a recipe builds, in the recipe's order."""
    optimizer.require_names("torchtune's order of parameters")
    if lora.is_adapter(checkpoint):
        checkpoint = kit.regroup(checkpoint, [list(lora.peft_names(checkpoint).values())])
    else:
        checkpoint = kit.regroup(checkpoint, [optimizers.parameters(checkpoint)])
        ordered = optimizers.for_weights(optimizers.for_recipe(checkpoint), checkpoint)
        checkpoint = evolve(checkpoint, optimizer=ordered)
    assert checkpoint.optimizer
    (group,) = checkpoint.optimizer.param_groups
    if "initial_lr" in group or RECIPE in checkpoint.envelope.details:
        return checkpoint
    # torch's schedulers refuse to go on from a later step without it.
    groups = [{**group, "initial_lr": group.get("lr")}]
    message = (
        f"The source has no initial_lr, so a schedule peaks at the present lr, {group.get('lr')}."
    )
    optimizer = evolve(checkpoint.optimizer, param_groups=groups)
    return evolve(checkpoint, optimizer=optimizer).with_notes(Note("warning", message))


def _with_counters(checkpoint: Checkpoint, target: Target, epoch: Any) -> Checkpoint:
    """Add what a recipe looks up, and put the step where it reads that."""
    extra: dict[Any, Any] = dict(checkpoint.extra)
    step, epochs, notes = kit.find_progress(checkpoint).step, target.options.epochs, []
    if epochs is not None and epochs < 0:
        raise kit.OptionError(f"The epochs cannot be negative, and {epochs} is.")
    is_foreign = "epochs_run" not in extra
    if epochs is None and is_foreign and isinstance(epoch, float) and epoch.is_integer():
        epochs = int(epoch)
    if is_foreign:
        extra = {**_REQUIRED, **extra}
        message = (
            "The recipe must have optimizer_in_bwd off. It begins an epoch of its data, with "
            "seed 0 and without max_steps_per_epoch."
        )
        notes.append(Note("info", message))
    if is_foreign and epochs is None and step and _variant(checkpoint, target) == "shared":
        message = (
            "torchtune 0.6 counts its steps from the finished epochs, which the source does not "
            "tell, so its schedule starts the warm-up again. -w epochs=N gives them."
        )
        notes.append(Note("warning", message))
    extra |= {} if epochs is None else {"epochs_run": epochs}
    if step is not None and (is_foreign or "step" in extra or target.options.variant):
        extra |= {"step": step, "steps_run": step}
    return evolve(checkpoint, extra=extra).with_notes(*notes)
