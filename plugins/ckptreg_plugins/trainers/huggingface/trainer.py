"""`hf-trainer`: a `checkpoint-N` of transformers' Trainer, from version 4 or 5.

trainer_state.json, training_args.bin, scheduler.pt, rng_state[_R].pth, scaler.pt
model.safetensors or adapter_model.safetensors, optimizer.pt       plain and PEFT runs
pytorch_model_fsdp.bin, optimizer.bin                              FSDP, full
pytorch_model_fsdp_0/, optimizer_0/                                FSDP, sharded
global_stepN/, latest                                              DeepSpeed
"""

from collections.abc import Sequence
from typing import Any

from attrs import evolve, frozen

from ckptreg import toolkit as kit
from ckptreg.toolkit import Checkpoint, Location, Part, Target
from ckptreg_plugins.trainers.huggingface import order
from ckptreg_plugins.trainers.huggingface.parts import (
    ABILITIES,
    BY_POSITION,
    ENGINE_SCHEDULER,
    WHOLE_MODEL,
    WriteOptions,
    fits_safetensors,
    fsdp_parts,
)

_WEIGHTS = r"(model|pytorch_model)(-\d+-of-\d+)?\.(safetensors|bin)(\.index\.json)?"
_ADAPTER = r"adapter_model\.(safetensors|bin)"
_SHARDED, _WHOLE = ("deepspeed", "fsdp", "fsdp-sharded"), ("plain", "bin", "peft")
# Trainer computes with the batch size, and its next save fails unless this callback is listed.
_STATE = {
    "epoch": 0,
    "train_batch_size": 1,
    "stateful_callbacks": {"TrainerControl": {"args": {}, "attributes": {}}},
}


class HfTrainer(kit.Trainer):
    name = "hf-trainer"
    markers = ("trainer_state.json",)
    step_folder = "checkpoint-{step}"
    parts = (
        Part(
            "",
            "model",
            "deepspeed",
            variants=("deepspeed",),
            files=r"global_step\d+",
            has_extra=True,
            scheduler=ENGINE_SCHEDULER,
        ),
        *fsdp_parts("", "0"),
        Part("", "model", "hf", variants=("plain",), files=rf"(?!pytorch_model\.bin$){_WEIGHTS}"),
        Part(
            "pytorch_model.bin", "model", "fsdp-full", variants=("bin",), write_options=WHOLE_MODEL
        ),
        Part("", "model", "peft", variants=("peft",), files=_ADAPTER),
        Part("", "copy", variants=_SHARDED, files=f"{_WEIGHTS}|{_ADAPTER}"),
        Part("optimizer.pt", "optimizer", "fsdp-full", variants=_WHOLE, write_options=BY_POSITION),
        Part("scheduler.pt", "scheduler", variants=("fsdp", "fsdp-sharded", *_WHOLE)),
        Part("scheduler.pt", "scheduler", variants=("deepspeed",), optional=True),
        Part("trainer_state.json", "settings", step=("global_step",), default=_STATE),
        Part("training_args.bin", "settings", optional=True),
        Part("scaler.pt", "settings", optional=True),
        Part("rng_state*.pth", "rank"),
    )


@frozen(kw_only=True)
class ReadOptions(kit.TrainerReadOptions):
    base: str | None = kit.option(
        None, "The folder of a PEFT run's base model. By default, the one that the adapter names."
    )


class HfTrainerReader(HfTrainer, kit.TrainerReader):
    """A checkpoint-N folder of transformers' Trainer."""

    Options = ReadOptions
    supersedes = ("hf", "peft", "safetensors", "dcp", "fsdp-full", "deepspeed")

    def finish(self, checkpoint: Checkpoint, folder: Location, options: Any) -> Checkpoint:
        checkpoint = order.with_saved_adapter_names(checkpoint)
        given = options.param_names
        if not checkpoint.optimizer or checkpoint.model.keys() >= set(
            given or checkpoint.optimizer.keys
        ):
            return checkpoint
        model = kit.running_model(checkpoint, order.base_config(checkpoint, options.base))
        if given is not None:
            return model.checkpoint
        # A job that brings its own optimizer commonly has one group.
        orders: list[Sequence[Sequence[str]]] = [order.decay_groups(model), [model.parameters]]
        doubt = model.doubt
        if doubt and order.ADAPTER_CONFIG in checkpoint.side_files and options.base is None:
            doubt += " (-r base=DIR gives that model's folder)"
        return kit.name_positions(model.checkpoint, orders, self.name, doubt)


@frozen(kw_only=True)
class TrainerOptions(WriteOptions):
    batch_size: int | None = kit.option(
        None, "The job's batch size on one device, for a source without trainer_state.json."
    )


class HfTrainerWriter(HfTrainer, kit.TrainerWriter):
    Options = TrainerOptions
    abilities = ABILITIES

    def default_variant(self, checkpoint: Checkpoint, target: Target) -> str:
        has_base = any(".base_layer." in name and "embed" not in name for name in checkpoint.model)
        if order.ADAPTER_CONFIG in checkpoint.side_files and not has_base:
            return "peft"
        is_plain = _is_pretrained(checkpoint, target) or fits_safetensors(checkpoint)
        return "plain" if is_plain else "bin"

    def parts_for(self, checkpoint: Checkpoint, target: Target) -> list[Part]:
        state = {**_STATE, "train_batch_size": target.options.batch_size or 1}
        table = super().parts_for(checkpoint, target)
        table = [evolve(part, default=state) if part.default else part for part in table]
        if not _is_pretrained(checkpoint, target):  # Trainer then saves a bare state dict
            return [evolve(p, format="safetensors") if p.format == "hf" else p for p in table]
        return table

    def fit(self, checkpoint: Checkpoint, target: Target) -> Checkpoint:
        if checkpoint.optimizer and order.is_needed(target):
            checkpoint = self._in_trainers_groups(checkpoint, target)
        notes = [*self._variant_notes(checkpoint, target), *_state_notes(checkpoint, target)]
        return super().fit(checkpoint, target).with_notes(*notes)

    def _variant_notes(self, checkpoint: Checkpoint, target: Target) -> list[kit.Note]:
        """Name a variant that nobody asked for, if a plain job cannot resume it."""
        variant = self.variant_for(checkpoint, target)
        if target.options.variant or variant not in _SHARDED:
            return []
        engine = "DeepSpeed" if variant == "deepspeed" else "FSDP"
        message = (
            f"The output keeps the source's variant, {variant}, so the job must use {engine}. "
            f"For a job without it, give -w variant={self.default_variant(checkpoint, target)}."
        )
        return [kit.Note("info", message)]

    def _in_trainers_groups(self, checkpoint: Checkpoint, target: Target) -> Checkpoint:
        assert checkpoint.optimizer
        if checkpoint.optimizer.is_positional:
            if "trainer_state.json" in checkpoint.side_files:  # the positions are Trainer's own
                return checkpoint
            raise kit.OptionError(
                "Trainer's groups need the optimizer's parameters by name, and it has only "
                "positions. Give -r param_names=FILE, or -w groups=keep if the job brings the "
                "same optimizer as the source's."
            )
        is_fsdp = any("fsdp" in part.path for part in self.parts_for(checkpoint, target))
        if is_fsdp and order.ADAPTER_CONFIG in checkpoint.side_files:
            raise kit.UnsupportedError(
                "A PEFT run cannot be changed to Trainer's FSDP files. Write -w variant=peft."
            )
        checkpoint, model = order.job_order(checkpoint, target, self.name)
        if model is None:
            return checkpoint
        return kit.regroup(checkpoint, order.decay_groups(model), [{}, {"weight_decay": 0.0}])


def _is_pretrained(checkpoint: Checkpoint, target: Target) -> bool:
    """Whether the model is one of transformers', and not wrapped by peft."""
    is_wrapped = any(".base_layer." in name for name in checkpoint.model)
    return not is_wrapped and bool(kit.running_config(checkpoint, target))


def _state_notes(checkpoint: Checkpoint, target: Target) -> list[kit.Note]:
    if "trainer_state.json" in checkpoint.side_files:
        return kit.unused_options(target.options, ["batch_size"], "the source has its own")
    message = (
        "trainer_state.json is new, and gives a batch size of 1. Trainer 4, and a job with "
        "auto_find_batch_size, take theirs from it: for those, give -w batch_size=N."
    )
    return [] if target.options.batch_size else [kit.Note("info", message)]
