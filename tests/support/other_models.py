"""A tiny model of any type of transformers, made by shrinking the type's default config."""

import re
from contextlib import suppress

import torch

from ckptreg.pipeline.other_models import asking

_MOST_ELEMENTS = 3_000_000
_LAYERS = re.compile(r"(num|n)_(\w+_)?(layers?|blocks)|(en|de)coder_layers|depth")
# The first pattern that matches a setting gives its size.
_SIZES = {
    r".*token_(id|index)|.*_index|.*_idx": 1,
    r".*vocab.*": 48,
    r".*(per_tok(en)?|top_?k)": 2,
    r"n_group|num_expert_groups?|topk_group|.*n_groups": 1,
    r".*shared_experts?": 1,
    r".*experts": 4,
    r".*(key_value|kv)_heads": 2,
    r"mamba_(n|num)_heads": 8,
    r".*heads?": 4,
    r".*head_(dim|size)|.*d_head|d_kv|kv_channels|rotary_dim": 8,
    r".*(intermediate|ffn|ff|inner).*": 24,
}
_MAMBA = {"mamba_n_heads": 8, "mamba_d_head": 8}
# What the defaults leave open, or what shrinking breaks.
_SETTINGS = {
    **dict.fromkeys(["bamba", "granitemoehybrid"], _MAMBA),
    **{kind: {"head_dim": 8} for kind in ("hunyuan_v1_dense", "hunyuan_v1_moe", "ministral")},
    "dbrx": {"attn_config": {"kv_n_heads": 2, "rope_theta": 1e4}},
    "dots1": {"n_routed_experts": 4, "n_shared_experts": 1, "num_experts_per_tok": 2},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2, "num_dense_layers": 1},
    "mamba2": {"num_heads": 8},
    "nemotron": {"num_key_value_heads": 2},
    "reformer": {"is_decoder": True, "axial_pos_embds": False},
    "xlnet": {"d_head": 8},
}


def ask_in_this_process(monkeypatch):
    """Get the same answers without the seconds that starting a process takes."""
    from ckptreg.pipeline.other_models.child.answers import answer

    monkeypatch.setenv("HF_DEACTIVATE_ASYNC_LOAD", "1")
    ask_child = asking._ask

    def ask(question, *other_library):
        return ask_child(question, *other_library) if other_library else answer(question)

    monkeypatch.setattr(asking, "_ask", ask)


def causal_types():
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

    return sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)


def tiny(kind, auto="AutoModelForCausalLM", **settings):
    """A model with random weights, or None if no shrunken config of the type builds."""
    import transformers

    settings = _SETTINGS.get(kind, {}) | settings
    for layers, kv_heads in (4, 2), (4, 4), (None, 2), (None, 4):
        with suppress(Exception):
            default = transformers.CONFIG_MAPPING[kind]()
            config = type(default).from_dict(
                _shrunk(default.to_dict(), layers, kv_heads) | settings
            )
            with torch.device("meta"):
                size = getattr(transformers, auto).from_config(config).num_parameters()
            if size < _MOST_ELEMENTS:
                return _randomised(getattr(transformers, auto).from_config(config))
    return None


def _randomised(model):
    generator = torch.Generator().manual_seed(0)
    for value in model.state_dict().values():
        if value.is_floating_point():
            value.normal_(0, 0.3, generator=generator)
    return model.eval()


def _shrunk(settings, layers, kv_heads):
    counts = {n for key, n in settings.items() if _LAYERS.fullmatch(str(key)) and type(n) is int}
    small = {}
    for key, value in settings.items():
        if isinstance(value, dict):
            value = _shrunk(value, layers, kv_heads)
        elif isinstance(value, list) and layers and len(value) in counts:
            value = value[:layers]
        elif type(value) is int and _LAYERS.fullmatch(str(key)):
            value = min(value, layers or value)
        elif type(value) is int:
            size = next((n for name, n in _SIZES.items() if re.fullmatch(name, str(key))), 32)
            value = min(value, kv_heads if re.search("(value|kv)_heads", str(key)) else size)
        small[key] = value
    return small
