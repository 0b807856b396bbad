"""Writing a model folder, after checking the weights against the class that its config names."""

import re
from collections.abc import Mapping
from typing import Any

from attrs import frozen

from ckptreg import toolkit as kit
from ckptreg.toolkit import Checkpoint, Note, Plan, Target
from ckptreg_plugins.trainers.diffusers import models
from ckptreg_plugins.trainers.diffusers.classes import build
from ckptreg_plugins.trainers.diffusers.models import CONFIG, NAME, STEM

_OWN_FILES = rf"{STEM}(-\d+-of-\d+)?\.(safetensors|bin)(\.index\.json)?"
_LORA = re.compile(r"\.lora([._]|$)")
# `from_pretrained` still takes the names that attention blocks once had.
_OLD_NAMES = {"query": "to_q", "key": "to_k", "value": "to_v", "proj_attn": "to_out.0"}


@frozen(kw_only=True)
class WriteOptions:
    max_shard_size: int = kit.option(
        10**10, "The size of a shard in bytes, or as text such as 2GB.", kit.parse_size
    )
    check_class: bool = kit.option(True, "Compare the weights with the class in config.json.")


class DiffusersWriter(kit.Writer):
    name = NAME
    Options = WriteOptions
    abilities = kit.Abilities(dtypes=kit.SAFETENSORS_DTYPES, config=True)

    def fit(self, checkpoint: Checkpoint, target: Target) -> Checkpoint:
        """Apply `-w config`, which gives a whole config or changes the saved one."""
        saved, stated = kit.side_json(checkpoint, CONFIG), checkpoint.config
        given = {k: v for k, v in stated.items() if k in saved or "_class_name" in stated}
        return kit.with_side_json(checkpoint, CONFIG, {**saved, **given}) if given else checkpoint

    def plan(self, checkpoint: Checkpoint, target: Target) -> Plan:
        if not checkpoint.model:
            raise kit.UnsupportedError("The checkpoint has no model tensors to write as diffusers.")
        config = kit.side_json(checkpoint, CONFIG)
        if "_class_name" not in config:
            raise kit.OptionError(_without_config(checkpoint, config))
        is_as_read = checkpoint.envelope.details.get(models.SOURCE) == models.fingerprint(
            checkpoint
        )
        is_checked = target.options.check_class and not is_as_read
        notes = _class_notes(checkpoint, config) if is_checked else []
        size = target.options.max_shard_size
        files = kit.plan_safetensors_folder(checkpoint.model, {"format": "pt"}, size, STEM)
        return Plan(files, replaces=_OWN_FILES, notes=notes)


def _without_config(checkpoint: Checkpoint, config: Mapping[str, Any]) -> str:
    if "model_type" in config:
        return "This is a model of transformers, as a pipeline's text encoders are. Use --to hf."
    if all(map(_LORA.search, checkpoint.model)):
        return (
            "This is a LoRA adapter, and no whole model. --to safetensors writes a file that "
            "load_lora_weights takes."
        )
    return (
        f"from_pretrained needs a {CONFIG} with a _class_name, and the checkpoint has none. "
        "Give -w assets=DIR, a folder with the model's config."
    )


def _class_notes(checkpoint: Checkpoint, config: Mapping[str, Any]) -> list[Note]:
    built = "it is quantized" if config.get("quantization_config") else build({"model": config})
    if isinstance(built, str):
        return [
            Note("warning", f"Whether from_pretrained takes the weights is not known: {built}.")
        ]
    wanted = {name: tuple(shape) for name, shape in built["model"].shapes.items()}
    shapes = {k if k in wanted else _present_name(k): t.shape for k, t in checkpoint.model.items()}
    if wrong := [name for name, shape in wanted.items() if shapes.get(name) != shape]:
        raise kit.OptionError(
            f"from_pretrained would not load the class in {CONFIG}: the checkpoint lacks "
            f"{kit.some(wrong, 3)}, or has another shape. Its names are such as "
            f"{next(iter(shapes))}. --rename changes names, and -w check_class=false writes them "
            "as they are."
        )
    unknown = [name for name in shapes if name not in wanted]
    message = f"from_pretrained passes over {kit.some(unknown)}, which the class lacks."
    return [Note("warning", message)] if unknown else []


def _present_name(name: str) -> str:
    return ".".join(_OLD_NAMES.get(segment, segment) for segment in name.split("."))
