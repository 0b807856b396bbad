"""A model's settings, under the names that Hugging Face's `config.json` gives them."""

import json
import math
import re
from collections.abc import Iterable, Mapping
from typing import Any

from attrs import evolve

from ckptreg import limits
from ckptreg.checkpoint import Checkpoint
from ckptreg.errors import DamagedError, OptionError, UnsupportedError, some

CONFIG_FILE = "config.json"
CHAT_TEMPLATES = "additional_chat_templates"  # the subfolder that tokenizers read
DTYPE_KEYS = ("dtype", "torch_dtype")  # transformers 5's name, and 4's

Count = int | str
"""A number, a setting's name, or a sum of products of those, such as `2*hidden_size+head_dim`."""


def settings_in(count: Count | None) -> set[str]:
    return set(re.findall(r"[^+*\d][^+*]*", count)) if isinstance(count, str) else set()


HEAD = "lm_head.weight"
# A config does not name what it ties. With these embeddings, transformers' head is `lm_head`.
_EMBEDDINGS = (
    "model.embed_tokens.weight",
    "model.decoder.embed_tokens.weight",
    "decoder.embed_tokens.weight",
    "transformer.wte.weight",
    "transformer.word_embeddings.weight",
)
_OTHER_HEADS = ("trocr", "whisper")  # but for these types
# transformers 4 left the setting out wherever it was true, which is the default for these.
_TIED_UNLESS_SAID = ("gpt2", "gpt_bigcode", "gpt_neo", "opt", "bloom", "falcon", "gemma", "gemma2")


class Config(dict[str, Any]):
    """A model's settings. Indexing a missing key raises an error that says how to give it."""

    def __missing__(self, key: str) -> Any:
        raise OptionError(
            f"The checkpoint does not tell the model's {key}, and it is never guessed. "
            "Give -w assets=DIR, a folder with the model's config.json or params.json, "
            f"or -w config='{{\"{key}\": ...}}'."
        )

    @property
    def layers(self) -> range:
        """The numbers of the model's layers. It is empty if their count is unknown."""
        return range(min(self.known("num_hidden_layers") or 0, limits.LAYERS))

    def count(self, count: Count) -> int:
        total = 0
        for term in str(count).split("+"):
            factors = [int(key) if key.isdecimal() else self[key] for key in term.split("*")]
            if not all(type(factor) is int and factor > 0 for factor in factors):
                raise OptionError(f"The model's {term} must be a positive integer, not {factors}.")
            total += math.prod(factors)
        return total

    def known(self, count: Count | None) -> int | None:
        """Like `count`, but None if a setting is missing or no number, such as a per-layer list."""
        try:
            return None if count is None else self.count(count)
        except OptionError:
            return None


def cannot_express(target: str, settings: Iterable[str]) -> UnsupportedError:
    """The error to raise for settings that change the outputs, and that `target` cannot state."""
    return UnsupportedError(
        f"{target} cannot express {some(settings, 10)}, so the model would give other outputs "
        "there. Its own format holds it, as do dcp and safetensors without -w names."
    )


def side_json(checkpoint: Checkpoint, name: str) -> dict[str, Any]:
    """The JSON object in one of a checkpoint's side files. Empty if there is no such file."""
    file = next((f for k, f in checkpoint.side_files.items() if k.lower() == name), None)
    if file is None:
        return {}
    if file.size > limits.TEXT_BYTES:
        raise DamagedError(f"{file.name} is too large for a config: {file.size} bytes.")
    data = file.read()
    try:
        saved = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise DamagedError(f"{file.name} is not valid JSON: {error}.") from error
    if not isinstance(saved, dict):
        raise DamagedError(f"{file.name} is not a JSON object.")
    return saved


def hf_config(checkpoint: Checkpoint) -> dict[str, Any]:
    """The checkpoint's `config.json`, or an empty dict unless that file is transformers'."""
    saved = side_json(checkpoint, CONFIG_FILE)
    return saved if isinstance(saved.get("model_type"), str) else {}


def has_lm_head(config: Mapping[str, Any]) -> bool:
    """Whether the config is a causal language model's. One that names no class is taken to be."""
    return bool(
        re.search("ForCausalLM|LMHeadModel", str(config.get("architectures") or "LMHeadModel"))
    )


def normalised(saved: Mapping[str, Any]) -> dict[str, Any]:
    """Drop null settings, and rewrite transformers 5's `rope_parameters` in the form of 4."""
    config = {key: value for key, value in saved.items() if value is not None}
    rope = config.get("rope_parameters")
    if isinstance(rope, dict) and not is_by_layer(rope):
        scaling = dict(config.pop("rope_parameters"))
        for key in scaling.keys() & {"rope_theta", "partial_rotary_factor"}:
            config[key] = scaling.pop(key)  # transformers then ignores the outer one
        if scaling.get("rope_type", "default") != "default":
            config.setdefault("rope_scaling", scaling)
    return config


def is_by_layer(rope: Any) -> bool:
    """Whether `rope_parameters` has a dict for each type of layer, which 4 has no form for."""
    return isinstance(rope, dict) and any(isinstance(each, dict) for each in rope.values())


def with_floats(settings: Mapping[str, Any], like: Mapping[str, Any]) -> dict[str, Any]:
    """Write 7 as 7.0 where `like` has a float. transformers 5 refuses an integer there."""
    return {
        key: float(value) if type(value) is int and type(like.get(key)) is float else value
        for key, value in settings.items()
    }


def with_tied_head(checkpoint: Checkpoint) -> Checkpoint:
    """Make the head an alias where the config says so. Copies are compared before a write."""
    config, model = {**hf_config(checkpoint), **checkpoint.config}, checkpoint.model
    embedding = next((name for name in _EMBEDDINGS if name in model), None)
    tied = config.get("tie_word_embeddings", config.get("model_type") in _TIED_UNLESS_SAID)
    if not tied or embedding is None or {HEAD, embedding} & checkpoint.aliases.keys():
        return checkpoint
    if HEAD not in model and (not has_lm_head(config) or config.get("model_type") in _OTHER_HEADS):
        return checkpoint
    return evolve(
        checkpoint,
        model={**model, HEAD: model.get(HEAD, model[embedding])},
        aliases={**checkpoint.aliases, HEAD: embedding},
    )
