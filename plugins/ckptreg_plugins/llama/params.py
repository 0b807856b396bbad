"""Meta's `params.json`, and Mistral's, to and from the settings of `config.json`."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

from ckptreg import toolkit as kit
from ckptreg.toolkit import Checkpoint, Config, Note
from ckptreg_plugins.llama import rope
from ckptreg_plugins.llama.mixtral_tables import EXPERTS
from ckptreg_plugins.llama.tables import HEADS, HIDDEN, INNER, KV_HEADS, VOCABULARY

NAME = "params.json"
_SETTINGS = {
    "dim": HIDDEN,
    "n_layers": "num_hidden_layers",
    "n_heads": HEADS,
    "n_kv_heads": KV_HEADS,
    "norm_eps": "rms_norm_eps",
}
_OPTIONAL = {
    "rope_theta": "rope_theta",
    "head_dim": "head_dim",
    "sliding_window": "sliding_window",
    "max_seq_len": "max_position_embeddings",
    "max_position_embeddings": "max_position_embeddings",
    "tied_embeddings": "tie_word_embeddings",
}
_FLAGS = ("use_scaled_rope", "tied_embeddings")
# `sliding_window` may be a list, with an entry for each layer.
_NUMBERS = [
    key for key in (*_SETTINGS, *_OPTIONAL, *rope.PARAMS) if key not in (*_FLAGS, "sliding_window")
]
_MOE = {"num_experts": EXPERTS, "num_experts_per_tok": "num_experts_per_tok"}
# The tensors' shapes tell these better, or they do not concern the weights.
_UNUSED = {"vocab_size", "multiple_of", "ffn_dim_multiplier", "hidden_dim", "max_batch_size"}
_DEFAULT_EPS = 1e-5  # that of `ModelArgs` in every generation of Meta's code


def saved(checkpoint: Checkpoint) -> Mapping[str, Any]:
    """The content of `params.json`. Empty if there is none, or it is not a model's."""
    params = kit.side_json(checkpoint, NAME)
    params = params["model"] if isinstance(params.get("model"), dict) else params
    params = {key: value for key, value in params.items() if value is not None}
    return params if "n_heads" in params else {}


def read(checkpoint: Checkpoint) -> dict[str, Any]:
    params = saved(checkpoint)
    for key in [key for key in _NUMBERS if key in params]:
        if type(value := params[key]) not in (int, float) or not 0 <= value < math.inf:
            raise kit.DamagedError(f"In {NAME}, {key} must be a number, not {value!r:.80}.")
    for key in _FLAGS:
        if (value := params.get(key, False)) not in (True, False):
            raise kit.DamagedError(f"In {NAME}, {key} must be true or false, not {value!r:.80}.")
    settings = {ours: params[k] for k, ours in (_SETTINGS | _OPTIONAL).items() if k in params}
    if params:
        with kit.parsing(NAME, "Llama settings"):
            settings |= {ours: params["moe"][k] for k, ours in _MOE.items() if "moe" in params}
        settings = {KV_HEADS: settings[HEADS], "rms_norm_eps": _DEFAULT_EPS, **settings}
    if params.get("use_scaled_rope"):
        settings["rope_scaling"] = rope.scaling_of(params)
    if "rope_theta" not in settings:
        settings["rope_theta"] = rope.theta_of(checkpoint)
    return settings


def unread(checkpoint: Checkpoint) -> list[str]:
    known = {*_SETTINGS, *_OPTIONAL, *_UNUSED, *rope.PARAMS, "moe"}
    return [key for key, value in saved(checkpoint).items() if value and key not in known]


def generate(checkpoint: Checkpoint, config: Config) -> tuple[dict[str, Any], list[Note]]:
    """Meta's loaders refuse a key that they do not know, so it has no more than the model needs."""
    params = {key: config[ours] for key, ours in _SETTINGS.items()}
    params |= {"vocab_size": config[VOCABULARY], **_width(config[HIDDEN], config[INNER])}
    if "rope_theta" not in config and "model_type" in config and EXPERTS not in config:
        params["rope_theta"] = 10000.0  # what such a config means to transformers
    else:
        params["rope_theta"] = config["rope_theta"]
    if rope.is_llama3(config.get("rope_scaling")):
        params["use_scaled_rope"] = True
    if EXPERTS in config:
        params = {k: v for k, v in params.items() if k not in _UNUSED or k == "vocab_size"}
        params |= {"head_dim": config["head_dim"], "hidden_dim": config[INNER]}
        params["moe"] = {key: config[ours] for key, ours in _MOE.items()}
    notes = [Note("info", f"{NAME} is generated from the model's config.")]
    if lost := list(_inexpressible(checkpoint, config)):
        message = f"{NAME} cannot express {kit.some(lost)}: Meta's code would run another model."
        notes.append(Note("warning", message))
    return params, notes


def _width(hidden: int, inner: int) -> dict[str, float]:
    """Meta's code scales 8/3 of `hidden`, and rounds up to `multiple_of`."""
    start = 8 * hidden // 3
    if start <= inner:
        return {"multiple_of": inner}
    return {"multiple_of": inner, "ffn_dim_multiplier": (math.ceil(inner / 2) + 0.5) / start}


def _inexpressible(checkpoint: Checkpoint, config: Config) -> Iterator[str]:
    if any(name.endswith(".bias") for name in checkpoint.model):
        yield "biases"
    if EXPERTS not in config and config["head_dim"] * config[HEADS] != config[HIDDEN]:
        yield f"head_dim {config['head_dim']}"
    if config.get("hidden_act", "silu") != "silu":
        yield f"the activation {config['hidden_act']}"
    if config.get("sliding_window") and config.get("use_sliding_window", True):
        yield "a sliding window"
    if (scaling := config.get("rope_scaling")) and not rope.is_metas_own(scaling):
        yield f"the RoPE scaling {scaling}"
