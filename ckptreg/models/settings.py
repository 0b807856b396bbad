"""Keeping a model's `config.json` true to what the user states and to what a cast changes."""

import json
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from difflib import get_close_matches
from typing import Any

from attrs import evolve

from ckptreg.checkpoint import Checkpoint, trees
from ckptreg.errors import CkptregError
from ckptreg.models.config import CONFIG_FILE, DTYPE_KEYS, hf_config, is_by_layer, with_floats
from ckptreg.models.model import Model
from ckptreg.notes import Note
from ckptreg.tensor import Memory

# The settings that conversions ask for, which a config may well lack.
_USUAL = (
    *("model_type", "architectures", "vocab_size", "padded_vocab_size", "hidden_size", "head_dim"),
    *("intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads"),
    *("rms_norm_eps", "rope_theta", "rope_scaling", "max_position_embeddings", "sliding_window"),
    *("tie_word_embeddings", "bos_token_id", "eos_token_id", "pad_token_id", *DTYPE_KEYS),
    *("use_sliding_window", "num_local_experts", "num_experts_per_tok"),
)


def with_settings(checkpoint: Checkpoint, settings: Mapping[str, Any]) -> Checkpoint:
    """State settings of the model, and put them in its `config.json` if it has one."""
    dtypes = {k: settings[given] for given in DTYPE_KEYS if given in settings for k in DTYPE_KEYS}
    checkpoint = evolve(checkpoint, config=trees.merged(checkpoint.config, {**settings, **dtypes}))
    if not (saved := hf_config(checkpoint)):
        return checkpoint
    patched = trees.merged(saved, with_floats(settings, like=saved))
    if isinstance(rope := patched.get("rope_parameters"), dict) and not is_by_layer(rope):
        if "rope_scaling" in settings:
            scaling = settings["rope_scaling"]
            rope = rope | scaling if scaling else {**rope, "rope_type": "default"}
            patched["rope_scaling"] = scaling and trees.without(rope, ("rope_theta",))
        if "rope_theta" in settings:
            rope = {**rope, "rope_theta": settings["rope_theta"]}
        patched["rope_parameters"] = rope
    return with_side_json(checkpoint, CONFIG_FILE, patched)


def misspelt_settings(model: Model, settings: Mapping[str, Any]) -> list[Note]:
    """Warn of each key that is nearly a known one, or that `config.json` has by another name."""
    checkpoint = model.checkpoint
    known = {*_USUAL, *hf_config(checkpoint), *checkpoint.config}
    elsewhere: dict[str, str] = {}
    with suppress(CkptregError):  # the settings may be given because the files' own are faulty
        elsewhere = _other_names(model)
        known.update(model.family.settings(checkpoint) if model.family else ())
    messages = [
        f"The model has no setting {key!r}. Did you mean {close!r}?"
        for key in settings
        if key not in known
        for close in get_close_matches(str(key), known, n=1, cutoff=0.87)
    ]
    messages += [
        f"{CONFIG_FILE} has {key} under {own}, and transformers follows that. Give it there."
        for key, own in elsewhere.items()
        if key in settings and own not in settings
    ]
    return [Note("warning", message) for message in messages]


def _other_names(model: Model) -> dict[str, str]:
    """The settings that the model's `config.json` holds under another key, and that key."""
    from ckptreg.models.family import Family  # slow to import

    saved, family = hf_config(model.checkpoint), model.family
    names = dict(family.synonyms) if isinstance(family, Family) else {}
    if is_by_layer(saved.get("rope_parameters")):
        names |= dict.fromkeys(("rope_theta", "rope_scaling"), "rope_parameters")
    return {key: own for key, own in names.items() if own in saved}


def with_dtype_in_config(checkpoint: Checkpoint) -> Checkpoint:
    """Write a cast's dtype into the config. transformers casts what it loads to that dtype."""
    dtype = next((checkpoint.config[key] for key in DTYPE_KEYS if key in checkpoint.config), None)
    try:
        saved = hf_config(checkpoint) if dtype else {}
    except CkptregError as error:
        message = f"{error} It is copied as it is, and may state another dtype."
        return checkpoint.with_notes(Note("warning", message))
    if (patched := _with_dtype(saved, dtype)) == saved:
        return checkpoint
    note = Note("info", f"{CONFIG_FILE} now states {dtype}.")
    return with_side_json(checkpoint, CONFIG_FILE, patched).with_notes(note)


def _with_dtype(config: Mapping[str, Any], dtype: Any) -> dict[str, Any]:
    """Set the dtype at every level: a model of several parts has a config for each part."""
    patched = dict(config)
    for key, value in config.items():
        if key in DTYPE_KEYS and isinstance(value, str):
            patched[key] = dtype
        elif isinstance(value, dict) and key != "quantization_config":
            patched[key] = _with_dtype(value, dtype)
    return patched


def with_side_json(checkpoint: Checkpoint, name: str, content: Mapping[str, Any]) -> Checkpoint:
    """The checkpoint with this JSON object as a side file."""
    file = Memory(json.dumps(content, indent=2).encode() + b"\n", name)
    return evolve(checkpoint, side_files={**checkpoint.side_files, name: file})


def main_dtype(checkpoint: Checkpoint) -> str | None:
    """Name the dtype with the most weight elements, among those that a model can compute in."""
    sizes: Counter[str] = Counter()
    for tensor in checkpoint.model.values():
        if tensor.dtype.kind == "float" and tensor.dtype.itemsize > 1:
            sizes[tensor.dtype.name] += tensor.numel
    return max(sizes, key=sizes.__getitem__, default=None)
