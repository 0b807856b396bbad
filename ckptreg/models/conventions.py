"""Changing a model's naming convention, and generating its config file."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from attrs import evolve

from ckptreg.checkpoint import Checkpoint
from ckptreg.errors import OptionError, UnsupportedError, nearest, some
from ckptreg.models.architecture import HF, RUNNING, Architecture
from ckptreg.models.config import CONFIG_FILE, has_lm_head, hf_config, normalised, with_tied_head
from ckptreg.models.family import Family
from ckptreg.models.mapping import differ_in_names_alone, mapped
from ckptreg.models.model import Model
from ckptreg.models.shapes import absent, measured
from ckptreg.notes import Note


def with_convention(model: Model, target: str) -> Model:
    """Give the model and its optimizer the names and row order of the `target` convention."""
    checkpoint, family, source = model.checkpoint, model.family, model.convention
    if family is None:
        kind = hf_config(checkpoint).get("model_type")
        names = some(checkpoint.model, 3) + (f" of {kind}" if kind else "")
        raise OptionError(
            f"No architecture knows the names {names}, so they cannot be "
            f"changed to {target}'s. Install a plugin for the architecture. --rename changes "
            "names alone, and is wrong where rows are fused or ordered otherwise."
        )
    if not model.has_tables:
        raise UnsupportedError(f"{family.name} has split rules, and no tables to map names by.")
    target = _named(family, target)
    if target not in family.tables:
        raise OptionError(
            f"{family.name} has no convention {target!r}. {nearest(target, family.tables)}"
        )
    if source == target:
        return model.with_checkpoint(_checked(model, family)) if target == HF else model
    if foreign := model.foreign_type:
        raise UnsupportedError(
            f"The names are like those of {family.name}, but the config is for {foreign}, whose "
            "rows may lie otherwise. If the config is the right one, then to keep every tensor "
            "under its present name, write --to dcp or safetensors."
        )
    checkpoint = checkpoint.with_notes(
        Note("info", f"The model is {family.name}: its {source} names are mapped to {target}."),
        *_config_conflicts(checkpoint, family),
        *family.mapping_notes(checkpoint, source, target),
    )
    if HF in (source, target) or not differ_in_names_alone(checkpoint, family, source, target):
        if source != HF:
            checkpoint = mapped(checkpoint, family, source, HF)
        checkpoint, source = _checked(model.with_checkpoint(checkpoint, HF), family), HF
        checkpoint = family.map_values(checkpoint, model.convention, target)
    if source != target:
        checkpoint = mapped(checkpoint, family, source, target)
    return model.with_checkpoint(checkpoint, target)


def _named(family: Architecture, asked: str) -> str:
    """The convention that a name means. A trainer's bare name means its first variant."""
    if asked in family.tables:
        return asked
    variants = [name for name in family.tables if name.partition("-")[0] == asked]
    return HF if asked == RUNNING else next(iter(variants), asked)


def with_any_convention(model: Model, accepted: Sequence[str]) -> Model:
    """Map the model to the first `accepted` convention that its family has, if it has one."""
    family, source = model.family, model.convention
    # Under one of transformers' own conventions, such as `hf-stacked`, it is rightly named already.
    is_other_model = source.partition("-")[0] == HF and model.foreign_type
    if family and model.has_tables and not is_other_model:
        targets = [source] if source in accepted else [c for c in accepted if c in family.tables]
        if targets and source not in accepted and isinstance(family, Family):
            targets = [family.target_variant(model.checkpoint, targets[0])]
        model = with_convention(model, targets[0]) if targets else model
    return model.with_checkpoint(with_tied_head(model.checkpoint)) if HF in accepted else model


def generate_config(model: Model, name: str) -> tuple[Mapping[str, Any], list[Note]] | None:
    """The content for a file such as `config.json`, if the model's family can make it."""
    checkpoint, family, convention = model.checkpoint, model.family, model.convention
    if family is None or not model.has_tables or model.foreign_type:
        return None
    known = {
        k: tensor for k, tensor in checkpoint.model.items() if family.tables[convention].find(k)
    }
    others = (k for k in checkpoint.model.keys() - known if not family.find_buffer(k))
    if inner := sorted(k for k in others if re.search(r"\.\d+\..*weight$", k)):
        raise OptionError(
            f"The layers of {family.name} have no {some(inner, 3)}, so a generated {name} would "
            "describe another model. Give -w assets=DIR, a folder with the model's own."
        )
    weights = evolve(checkpoint, model=known, optimizer=None, config=model.config)
    weights = weights if convention == HF else mapped(weights, family, convention, HF)
    config = measured(family, family.config(weights), weights.model)
    try:
        return family.config_file(name, weights, config)
    except OptionError:
        # A config that the user gives whole, for weights under transformers' names, needs no more.
        if name == CONFIG_FILE and not model.is_mapped and _has_whole_config(model):
            return None
        raise


def _has_whole_config(model: Model) -> bool:
    """Whether the given settings are a config of their own, and do not just name the model."""
    given = model.checkpoint.config
    # A change of convention measures the sizes, so after one they prove nothing.
    has_sizes = "hidden_size" in model.config and not model.checkpoint.convention
    is_saved = "architectures" in given or "transformers_version" in given
    return "model_type" in given and (has_sizes or is_saved)


def _checked(model: Model, family: Architecture) -> Checkpoint:
    """Compare a model under Hugging Face names with its config, and warn of the differences."""
    config = model.config
    if "quantization_config" in config or not has_lm_head(config) or model.foreign_type:
        return model.checkpoint
    checkpoint = with_tied_head(evolve(model.checkpoint, config=config))
    config = measured(family, config, checkpoint.model)
    if missing := list(absent(family, config, checkpoint.model)):
        _require_all_experts(checkpoint, family, missing)
        message = f"The model lacks {some(missing)}: a loader will leave them uninitialised."
        checkpoint = checkpoint.with_notes(Note("warning", message))
    if others := model.with_checkpoint(checkpoint).unknown_names():
        message = f"{family.name} has no {some(others)}: they are kept, and a loader ignores them."
        checkpoint = checkpoint.with_notes(Note("warning", message))
    return checkpoint


def _require_all_experts(checkpoint: Checkpoint, family: Architecture, missing: list[str]) -> None:
    """A loader stacks a layer's experts, so a gap among them cannot be left to it."""
    find = family.tables[HF].find

    def stack_of(name: str) -> object:
        row, numbers = find(name) or (None, {})
        return "expert" in numbers and (row, *({**numbers, "expert": 0}).items())

    begun = set(filter(None, map(stack_of, checkpoint.model)))
    if gaps := [name for name in missing if stack_of(name) in begun]:
        raise UnsupportedError(f"The experts cannot be filled: the model lacks {some(gaps)}.")


def _config_conflicts(checkpoint: Checkpoint, family: Architecture) -> list[Note]:
    """Warn where `config.json` contradicts the files that the weights were saved with."""
    own, given = normalised(family.settings(checkpoint)), normalised(hf_config(checkpoint))
    differing = {
        key: f"{key} is {given[key]} in config.json and {value} in the checkpoint's own settings"
        for key, value in own.items()
        if isinstance(value, int | float) and key in given and given[key] != value
        if key not in checkpoint.config
    }
    if heads := differing.get("num_attention_heads"):
        raise OptionError(f"{heads}. Say which is right with -w config=JSON.")
    return [Note("warning", f"{text}. The first is used.") for text in differing.values()]
