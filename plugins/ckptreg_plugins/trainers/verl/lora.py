"""verl keeps three of peft's settings, in `lora_train_meta.json`, and the running model's names."""

import json
import re

from attrs import evolve

from ckptreg import toolkit as kit
from ckptreg.toolkit import Checkpoint, Location, Note, PlannedFile

CONFIG, META = "adapter_config.json", "lora_train_meta.json"
_FACTOR = re.compile(r"(base_model\.model\.)?(?P<module>.+)\.lora_(embedding_)?A\b.*")
_SAVED_NAME = re.compile(r"(\.lora_(embedding_)?[AB])(?=(\.weight)?$)")
_NOT_IN_VERL = ("use_rslora", "use_dora", "rank_pattern", "alpha_pattern")


def with_config(checkpoint: Checkpoint, role: Location) -> Checkpoint:
    """Give an adapter peft's config: the one that verl exported, or one made of its settings."""
    meta = kit.side_json(checkpoint, META)
    files = {name: file for name, file in checkpoint.side_files.items() if name != META}
    if (exported := role / "lora_adapter" / CONFIG).is_file():
        files[CONFIG] = exported.open()
    checkpoint = evolve(checkpoint, side_files=files)
    if CONFIG in files or not meta:
        return checkpoint
    modules = [match["module"] for match in map(_FACTOR.fullmatch, checkpoint.model) if match]
    config = {"peft_type": "LORA", **meta, "target_modules": modules}
    return kit.with_side_json(checkpoint, CONFIG, config)


def as_run(checkpoint: Checkpoint) -> Checkpoint:
    """Put back the adapter's name, which peft leaves out of its files."""
    names = {k: new for k in checkpoint.model if (new := _SAVED_NAME.sub(r"\1.default", k)) != k}
    config = kit.side_json(checkpoint, CONFIG)
    if unknown := [key for key in _NOT_IN_VERL if config.get(key)]:
        message = f"The adapter has {kit.some(unknown)}, which verl's FSDP engine does not set."
        checkpoint = checkpoint.with_notes(Note("warning", message))
    return kit.rename_parameters(checkpoint, names) if names else checkpoint


def meta_files(checkpoint: Checkpoint, prefix: str) -> list[PlannedFile]:
    config = kit.side_json(checkpoint, CONFIG)
    meta = {key: config[key] for key in ("r", "lora_alpha", "task_type") if key in config}
    return [PlannedFile(prefix + META, [json.dumps(meta, indent=4).encode()])] if meta else []
