"""Planning the weight files, and a config that matches the weights."""

import json
import re
from collections.abc import Collection, Mapping
from typing import Any

from attrs import evolve, frozen

from ckptreg import toolkit as kit
from ckptreg.toolkit import Checkpoint, Note, Plan, PlannedFile, Target
from ckptreg_plugins.formats.hf.files import CONFIG, FORMAT, WEIGHT_FILES

_ADAPTER = re.compile(r"(^|[._])lora([._]|$)|\.base_layer\.|\.modules_to_save\.", re.I)
_DIFFUSERS_ADAPTER = re.compile(r"\.lora(_linear_layer)?\.(down|up)\.")
_TOKENIZER = re.compile(r"tokenizer|vocab|spiece|preprocessor", re.I)
_HEAD = "lm_head.weight"
_TIED = "tie_word_embeddings"
_RESTORED = "ckptreg_restored"  # the tied names that the loader restores, if transformers was asked


@frozen(kw_only=True)
class WriteOptions:
    max_shard_size: int = kit.option(
        5 * 10**9, "The size of a shard in bytes, or as text such as 2GB.", kit.parse_size
    )


class HfWriter(kit.Writer):
    name = FORMAT
    Options = WriteOptions
    abilities = kit.Abilities(
        ties=True,
        dtypes=kit.SAFETENSORS_DTYPES,
        conventions=("hf", "hf-base"),
        fixed_names=True,
        config=True,
    )

    def plan(self, checkpoint: Checkpoint, target: Target) -> Plan:
        if not checkpoint.model:
            raise kit.UnsupportedError("The checkpoint has no model tensors to write as hf.")
        saved = kit.side_json(checkpoint, CONFIG)
        _refuse_adapters(checkpoint, saved)
        config, notes = (
            (dict(saved), []) if "model_type" in saved else _generate_config(checkpoint, target)
        )
        if saved and "model_type" not in saved:
            notes.append(Note("dropped", f"The source's {CONFIG} is no model's, and is replaced."))
        notes += _untie_distinct_head(checkpoint, config) + _dtype_notes(checkpoint, config)
        if not any(_TOKENIZER.match(name) for name in checkpoint.side_files):
            notes.append(Note("info", "There is no tokenizer. -w assets=DIR adds one."))
        restored = checkpoint.config.get(_RESTORED)
        checkpoint = evolve(checkpoint, config=config)

        left_out = _restored_by_loader(checkpoint, restored)
        tensors = {k: tensor for k, tensor in checkpoint.model.items() if k not in left_out}
        if copies := [k for k, first in checkpoint.aliases.items() if {k, first} <= tensors.keys()]:
            message = f"The config does not tie {kit.some(copies)}, so each is stored as a copy."
            notes.append(Note("info", message))
        metadata = {"format": "pt", **_tie_metadata(checkpoint, tensors)}
        files = kit.plan_safetensors_folder(tensors, metadata, target.options.max_shard_size)
        if config != saved or CONFIG not in checkpoint.side_files:
            files.insert(0, PlannedFile(CONFIG, [json.dumps(config, indent=2).encode() + b"\n"]))
        return Plan(files, replaces=WEIGHT_FILES, notes=notes)


def _refuse_adapters(checkpoint: Checkpoint, config: Mapping[str, Any]) -> None:
    adapters = [name for name in checkpoint.model if _ADAPTER.search(name)]
    # A few models, such as Zamba 2, have such modules of their own, and settings for them.
    if adapters and not re.search(r"lora|adapter", " ".join(config)):
        advice = "--merge-lora adds them to the weights, and --to peft writes them alone."
        if any(map(_DIFFUSERS_ADAPTER.search, adapters)):
            advice = "They have diffusers' names, and cannot be merged. Give --to safetensors."
        raise kit.UnsupportedError(
            f"The model has LoRA adapters ({kit.some(adapters, 3)}), which from_pretrained would "
            f"ignore. {advice}"
        )


def _generate_config(checkpoint: Checkpoint, target: Target) -> tuple[dict[str, Any], list[Note]]:
    if made := kit.config_file(checkpoint, CONFIG, target):
        config, notes = dict(made[0]), made[1]
    elif "model_type" in checkpoint.config:
        config, notes = {k: v for k, v in checkpoint.config.items() if k != _RESTORED}, []
    elif "_class_name" in kit.side_json(checkpoint, CONFIG):
        raise kit.OptionError(
            f"The {CONFIG} is that of a model of diffusers, and hf is for those of transformers. "
            "Give --to diffusers."
        )
    else:
        raise kit.OptionError(
            f"from_pretrained needs a {CONFIG}. The checkpoint has none, and no architecture knows "
            f"the names {kit.some(checkpoint.model, 3)}. If they are Hugging Face's, give "
            "-w assets=DIR, a folder with the model's config and tokenizer."
        )
    if made:
        config.setdefault(_TIED, _HEAD in {*checkpoint.aliases, *checkpoint.aliases.values()})
    if dtype := kit.main_dtype(checkpoint):
        config |= {"torch_dtype": dtype, "dtype": dtype}  # transformers 4's name, and 5's
    return config, notes


def _untie_distinct_head(checkpoint: Checkpoint, config: dict[str, Any]) -> list[Note]:
    """Turn off the config's tie if the head has its own values, which a loader would overwrite."""
    declared = kit.with_tied_head(evolve(checkpoint, config=config)).aliases
    if _HEAD not in declared or _HEAD in checkpoint.aliases:
        return []
    config[_TIED] = False
    return [Note("info", f"{_TIED} is set to false, so that {_HEAD} is loaded as it is.")]


def _dtype_notes(checkpoint: Checkpoint, config: Mapping[str, Any]) -> list[Note]:
    """Note a config whose dtype is not the weights', because transformers 5 casts to it."""
    stated, actual = config.get("dtype") or config.get("torch_dtype"), kit.main_dtype(checkpoint)
    if stated is None or actual in (None, stated) or "quantization_config" in config:
        return []
    message = (
        f"The weights are {actual}, and {CONFIG} has them loaded as {stated}. "
        f"""-w config='{{"dtype": "{actual}"}}' changes that."""
    )
    return [Note("info", message)]


def _restored_by_loader(checkpoint: Checkpoint, known: Collection[str] | None) -> set[str]:
    """The tied names that need not be stored: those `known`, or else those of word embeddings."""
    config = checkpoint.config
    groups: dict[str, list[str]] = {}
    for alias, first in checkpoint.aliases.items():
        groups.setdefault(first, [first]).append(alias)
    if known is not None:
        return {k for tie in groups.values() if {*tie} - {*known} for k in tie if k in known}
    if config.get(_TIED) is False:
        return set()
    text = config.get("text_config")
    vocabulary = (text if isinstance(text, dict) else config).get("vocab_size")
    declared = kit.with_tied_head(evolve(checkpoint, aliases={})).aliases
    left_out: set[str] = set()
    for names in groups.values():
        is_embedding = config.get(_TIED) and checkpoint.model[names[0]].shape[:-1] == (vocabulary,)
        if is_embedding or (_HEAD in names and declared.get(_HEAD) in names):
            kept = min(
                names, key=lambda name: ("shared" not in name, "head" in name or "cls" in name)
            )
            left_out |= set(names) - {kept}
    return left_out


def _tie_metadata(checkpoint: Checkpoint, stored: Mapping[str, Any]) -> dict[str, str]:
    """Map each tied name to the stored one, for the ties that the reader cannot infer."""
    stored_alias = {first: alias for alias, first in checkpoint.aliases.items() if alias in stored}
    ties: dict[str, str] = {}
    for alias, first in checkpoint.aliases.items():
        kept = first if first in stored else stored_alias[first]
        ties |= {name: kept for name in (alias, first) if name != kept}
    implied = kit.with_tied_head(evolve(checkpoint, model=stored, aliases={})).aliases
    return {k: v for k, v in ties.items() if implied.get(k) != v}
