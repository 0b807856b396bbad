"""`accelerate`: a folder of `Accelerator.save_state`.

    random_states_R.pkl, scheduler.bin, sampler.bin, scaler.pt, custom_checkpoint_N.pkl
    model.safetensors or pytorch_model.bin, optimizer.bin      plain
    pytorch_model_fsdp.bin, optimizer.bin                      FSDP, full
    pytorch_model_fsdp_0/, optimizer_0/                        FSDP, sharded
    pytorch_model/, latest                                     DeepSpeed

A further model, with its optimizer and its scheduler, has the same names ending in _1, _2.
"""

import re
from collections.abc import Sequence
from typing import Any

from attrs import evolve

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

_MODEL = r"(?:model|pytorch_model(?:_fsdp)?)(?:_(\d+))?(?:\.safetensors|\.bin)?"


def _parts(index: str) -> tuple[Part, ...]:
    end, whole = "" if index == "0" else f"_{index}", ("plain", "bin")
    tag = {"tag": f"pytorch_model{end}"}
    return (
        Part(f"model{end}.safetensors", "model", "safetensors", variants=("plain",)),
        Part(
            f"pytorch_model{end}.bin",
            "model",
            "fsdp-full",
            variants=("bin",),
            write_options=WHOLE_MODEL,
        ),
        Part(
            f"optimizer{end}.bin",
            "optimizer",
            "fsdp-full",
            variants=whole,
            optional=True,
            write_options=BY_POSITION,
        ),
        *fsdp_parts(end, index),
        Part(
            "",
            "model",
            "deepspeed",
            variants=("deepspeed",),
            files=tag["tag"],
            has_extra=True,
            scheduler=ENGINE_SCHEDULER,
            read_options=tag,
            write_options=tag,
        ),
        Part(f"scheduler{end}.bin", "scheduler", optional=True),
        Part("scaler.pt", "settings", optional=True),
        Part("custom_checkpoint_*.pkl", "settings", optional=True),
        Part("sampler*.bin", "rank", optional=True),
        Part("dl_state_dict*.bin", "rank", optional=True),
        # `load_state` passes over states that it cannot use, and other readers need the name.
        Part("random_states_{rank}.pkl", "rank", default={}),
    )


def _with_optimizers(table: list[Part], count: int) -> list[Part]:
    """The table of a lone model that has `count` optimizers."""
    first = [part for part in table if part.path == "optimizer.bin" and part.optional]
    return table + [evolve(p, path=f"optimizer_{n}.bin") for p in first for n in range(1, count)]


class Accelerate(kit.Trainer):
    name = "accelerate"
    markers = ("random_states_{rank}.pkl",)
    step_folder = "checkpoint_{step}"
    parts = _parts("0")
    default_model = "0"
    counts_updates = False  # its scheduler takes one step for each process

    def table(self, model: str, variant: str) -> list[Part]:
        return [part for part in _parts(model) if variant in part.variants or not part.variants]


class AccelerateReader(Accelerate, kit.TrainerReader):
    """A folder of accelerate's Accelerator.save_state."""

    supersedes = ("hf", "safetensors", "dcp", "fsdp-full", "deepspeed")

    def models(self, folder: Location) -> Sequence[str]:
        found = (re.fullmatch(_MODEL, entry.name, re.I) for entry in folder.children(_MODEL))
        return list(dict.fromkeys(match[1] or "0" for match in found if match))

    def is_step(self, folder: Location) -> bool:
        # diffusers' scripts save their models in folders of their own, through a hook.
        return bool(self.models(folder)) and super().is_step(folder)

    def parts_in(self, folder: Location, model: str, options: Any) -> tuple[str, list[Part]] | None:
        found = super().parts_in(folder, model, options)
        if not found or len(self.models(folder)) > 1:
            return found
        return found[0], _with_optimizers(found[1], len(folder.children(r"optimizer(_\d+)?\.bin")))

    def finish(self, checkpoint: Checkpoint, folder: Location, options: Any) -> Checkpoint:
        optimizer = checkpoint.optimizer
        if not (optimizer and optimizer.is_positional) or options.param_names is not None:
            return checkpoint
        model = kit.running_model(checkpoint)
        # The script makes the groups. Only a lone one is known to be `model.parameters()`.
        doubt = model.doubt or "the script chose its groups"
        return kit.name_positions(model.checkpoint, [[model.parameters]], self.name, doubt)


class AccelerateWriter(Accelerate, kit.TrainerWriter):
    Options = WriteOptions
    abilities = ABILITIES

    def default_variant(self, checkpoint: Checkpoint, target: Target) -> str:
        return "plain" if fits_safetensors(checkpoint) else "bin"

    def parts_for(self, checkpoint: Checkpoint, target: Target) -> list[Part]:
        count = len(checkpoint.envelope.optimizers)
        return _with_optimizers(super().parts_for(checkpoint, target), count)

    def fit(self, checkpoint: Checkpoint, target: Target) -> Checkpoint:
        if not re.fullmatch(r"0|[1-9][0-9]*", target.options.model or "0"):
            raise kit.OptionError("accelerate numbers its models, so -w model takes 0, 1, ...")
        optimizer = checkpoint.optimizer
        is_by_position = any(
            p.write_options == BY_POSITION for p in self.parts_for(checkpoint, target)
        )
        if optimizer and not optimizer.is_positional and is_by_position and order.is_needed(target):
            checkpoint, model = order.job_order(checkpoint, target, self.name)
            if model:  # the groups are the script's, and each is in the model's order
                groups = [set(group["params"]) for group in optimizer.param_groups]
                sorted_groups = [[k for k in model.parameters if k in each] for each in groups]
                checkpoint = kit.regroup(checkpoint, sorted_groups)
        return super().fit(checkpoint, target)
