"""Reading a step of diffusers' training scripts, and telling it from a model or a pipeline."""

from collections.abc import Sequence
from typing import Any

from attrs import evolve, frozen

from ckptreg import toolkit as kit
from ckptreg.toolkit import Checkpoint, Confidence, Location, Match, Note, Part
from ckptreg_plugins.trainers.diffusers import models, order
from ckptreg_plugins.trainers.diffusers.models import CONFIG, NAME, PIPELINE, STEM

LORA = "lora"
_LORA_FILE = "pytorch_lora_weights.safetensors"
# A script without a hook leaves these, and its folder is accelerate's.
_UNHOOKED = r"(model|pytorch_model(_fsdp)?)(_\d+)?(\.safetensors|\.bin)?"
_EMA_SETTINGS = (
    *("decay", "min_decay", "optimization_step", "update_after_step"),
    *("use_ema_warmup", "inv_gamma", "power"),
)


def _parts(model: str) -> tuple[Part, ...]:
    end = "_1" if model == order.DISCRIMINATOR else ""  # it has the second optimizer
    whole = (
        Part(model, "model", NAME),
        Part(model, "assets"),
        Part(f"{model}_ema", "ema", NAME, optional=True),
    )
    return (
        *([Part(_LORA_FILE, "model", "safetensors")] if model == LORA else whole),
        Part(f"optimizer{end}.bin", "optimizer", "fsdp-full"),
        Part(f"scheduler{end}.bin", "scheduler", optional=True),
        Part("scaler.pt", "settings", optional=True),
        Part("custom_checkpoint_*.pkl", "settings", optional=True),
        Part("sampler*.bin", "rank", optional=True),
        Part("random_states_{rank}.pkl", "rank"),
    )


@frozen(kw_only=True)
class ReadOptions(kit.TrainerReadOptions):
    variant: str | None = kit.option(None, "The variant of the weight files, such as fp16.")
    base: Location | None = kit.option(
        None, "The pipeline that a LoRA run adapts. Its configs name the optimizer.", Location.of
    )


class DiffusersReader(kit.TrainerReader):
    """A diffusers model, a pipeline's component, or a step of its training scripts."""

    name = NAME
    Options = ReadOptions
    supersedes = ("safetensors",)
    markers = ("random_states_{rank}.pkl",)
    step_folder = "checkpoint-{step}"
    default_model = "unet"
    parts = _parts(default_model)
    counts_updates = False  # its scheduler takes one step for each process

    def table(self, model: str, variant: str) -> list[Part]:
        return list(_parts(model))

    def models(self, folder: Location) -> Sequence[str]:
        found = models.model_folders(folder)
        found += [LORA] if (folder / _LORA_FILE).is_file() else []
        return list(dict.fromkeys(name.removesuffix("_ema") for name in found))

    def is_step(self, folder: Location) -> bool:
        return super().is_step(folder) and not folder.children(_UNHOOKED)

    def detect(self, location: Location) -> Match | None:
        if _is_model(location) and location.children(rf"{STEM}.*\.safetensors"):
            return Match(Confidence.DIALECT, f"it has {CONFIG} and {STEM}.safetensors")
        if location.children(PIPELINE) and models.model_folders(location):
            return Match(Confidence.DIALECT, f"it has {PIPELINE}")
        return super().detect(location)

    def read(self, location: Location, options: ReadOptions) -> Checkpoint:
        # A finished run has its model or its pipeline beside its steps.
        if location.children(models.WEIGHTS) and options.step is None:
            unused = ["model", "base", "param_names"]
            notes = kit.unused_options(options, unused, f"{location} is one model")
            return models.read_model(location, options.variant).with_notes(*notes)
        if location.children(PIPELINE) and options.step is None:
            return models.read_component(location, options.model, options.variant)
        return super().read(location, options)

    def finish(self, checkpoint: Checkpoint, folder: Location, options: Any) -> Checkpoint:
        found = self.models(folder)
        own = options.model or found[0]
        others = [
            part.path for model in found if model != own for part in _parts(model) if part.format
        ]
        checkpoint = _with_ema_settings(kit.with_side_files(checkpoint, folder, others), own)
        if options.check_steps:
            checkpoint = _with_steps_checked(checkpoint, folder, own)
        if not (checkpoint.optimizer and checkpoint.optimizer.is_positional):
            return checkpoint
        if own == LORA:
            if options.param_names is not None:
                return checkpoint
            return order.with_lora_names(checkpoint, options.base)
        saved = {
            name: checkpoint if name == own else models.read_model(folder.unrecorded() / name)
            for name in order.trained_with(own, [name for name in found if name != LORA])
        }
        return order.with_names(checkpoint, own, saved, options.param_names)


def _is_model(folder: Location) -> bool:
    return folder.is_dir() and (folder / CONFIG).is_file()


def _with_ema_settings(checkpoint: Checkpoint, model: str) -> Checkpoint:
    """The average's config is the model's, with the decay and its schedule added."""
    name = f"{model}_ema/{CONFIG}"
    if not (config := kit.side_json(checkpoint, name)):
        return checkpoint
    settings = {key: config[key] for key in _EMA_SETTINGS if key in config}
    files = {key: file for key, file in checkpoint.side_files.items() if key != name}
    return evolve(
        checkpoint, side_files=files, extra={**checkpoint.extra, "ema_settings": settings}
    )


def _with_steps_checked(checkpoint: Checkpoint, folder: Location, model: str) -> Checkpoint:
    progress = kit.find_progress(checkpoint)
    if not (updates := progress.step):
        return checkpoint
    averaged = checkpoint.extra.get("ema_settings", {}).get("optimization_step")
    # A scheduler that waits for a plateau counts evaluations, and has no `_step_count`.
    is_stepped = progress.scheduler and "_step_count" in progress.scheduler
    scheduled = progress.scheduler["last_epoch"] if progress.scheduler and is_stepped else updates
    wrong = {}
    # A loss scaler skips the updates that overflow, and the average goes on.
    is_scaled = "scaler.pt" in checkpoint.side_files
    if type(averaged) is int and (averaged < updates or (averaged > updates and not is_scaled)):
        wrong[f"{model}_ema"] = averaged
    if type(scheduled) is int and scheduled % updates:
        wrong["the scheduler"] = scheduled
    if wrong:
        listed = kit.some(f"{name} is at step {count}" for name, count in wrong.items())
        raise kit.DamagedError(
            f"The parts of {folder} come from different steps: the optimizer is at step {updates}, "
            f"and {listed}. If the run is known to be so, -r check_steps=false reads it."
        )
    if scheduled == updates:
        return checkpoint
    message = (
        f"The scheduler is at {scheduled} after {updates} updates, because accelerate steps it "
        "once for each process. A job that steps it otherwise goes on at another pace."
    )
    return checkpoint.with_notes(Note("warning", message, about="optimizer"))
