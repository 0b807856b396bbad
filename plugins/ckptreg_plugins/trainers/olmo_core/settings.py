"""Reading the `TransformerConfig` in OLMo-core's config.json as transformers' settings."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

from ckptreg import toolkit as kit
from ckptreg.toolkit import Checkpoint, blocks

FILE = "olmo_core_config.json"
"""The name of the experiment's config.json among a checkpoint's side files."""

Settings = dict[str, Any]
_MOST_LAYERS = 10_000
_RMS_NORMS = ("rms", "qwen_rms", "nemotron_rms", "cute_rms", "fused_rms")
_ACTIVATIONS = {"silu": "silu", "gelu_tanh": "gelu_pytorch_tanh"}
# Settings of a block or of its attention that change the outputs, and that no family has.
_UNUSUAL = ("gate", "clip_qkv", "scalable_softmax", "qk_norm_per_head_gains", "attention_sinks")
_RESIDUAL_SCALES = ("attention_residual_alpha", "feed_forward_residual_alpha")


def block_of(family: kit.Family) -> str:
    """OLMo-core's name for the place of a family's norms."""
    if not family.has("attention-output-norm"):
        return "default"
    return "peri_norm" if family.has("attention-norm") else "reordered_norm"


def saved_model(checkpoint: Checkpoint) -> Settings:
    model = kit.side_json(checkpoint, FILE).get("model")
    return model if isinstance(model, dict) else {}


def is_complex(checkpoint: Checkpoint) -> bool:
    """Whether the model rotates neighbouring rows."""
    with suppress(kit.CkptregError), kit.parsing("config.json", "OLMo-core's settings"):
        return bool(_attention(_blocks(saved_model(checkpoint))[0])["rope"]["name"] == "complex")
    return False


def read(family: kit.Family, checkpoint: Checkpoint) -> tuple[Settings, list[str]]:
    """The model's settings, and those of them that `family` cannot have."""
    saved = kit.side_json(checkpoint, FILE)
    with kit.parsing("config.json", "OLMo-core's settings"):
        model = saved["model"]
        layers = _blocks(model)
        found = [_layer(block, model) for block in layers]
        windows = [_window(_attention(block), at, len(layers)) for at, block in enumerate(layers)]
        by_place, lacking = _by_window(family, [_rope(block) for block in layers], windows)
        lacking += [f"{key} that differs by layer" for key in found[0] if _differs(found, key)]
        lacking += [text for block in layers for text in _unusual(family, block, model)]
        settings = {
            blocks.HIDDEN: model["d_model"],
            blocks.VOCABULARY: model["vocab_size"],
            "num_hidden_layers": len(layers),
            "tie_word_embeddings": bool(model.get("tie_word_embeddings")),
            **found[0],
            **by_place,
            **_of_data(saved),
        }
    if "query_pre_attn_scalar" in family.defaults:
        settings["query_pre_attn_scalar"] = settings["head_dim"]
    return settings, list(dict.fromkeys(lacking))


def restated(checkpoint: Checkpoint, changed: Mapping[str, Any], old: Sequence[int]) -> Checkpoint:
    """Put a changed vocabulary, or the layers with these `old` numbers, in the file."""
    if not (model := saved_model(checkpoint)):
        return checkpoint
    with kit.parsing("config.json", "OLMo-core's settings"):
        model["vocab_size"] = changed.get(blocks.VOCABULARY, model["vocab_size"])
        if old:
            before = _blocks(model)
            moved = [_pinned(before[at], at, len(before)) for at in old]
            others = {str(at): block for at, block in enumerate(moved) if block != moved[0]}
            model |= {"n_layers": len(old), "block": moved[0], "block_overrides": others or None}
            model.pop("block_pattern", None)
    return kit.with_side_json(checkpoint, FILE, {**kit.side_json(checkpoint, FILE), "model": model})


def _pinned(block: Settings, layer: int, count: int) -> Settings:
    """The block with the window that it has in this layer, wherever it is put."""
    if not (attention := _attention(block)).get("sliding_window"):
        return block
    window = {**attention["sliding_window"], "pattern": [_window(attention, layer, count) or -1]}
    window |= {f"force_full_attention_on_{end}_layer": False for end in ("first", "last")}
    key = "sequence_mixer" if "sequence_mixer" in block else "attention"
    return {**block, key: {**attention, "sliding_window": window}}


def _blocks(model: Settings) -> list[Settings]:
    """Each layer's block. A model has one, or named ones in a pattern, and may override some."""
    if not 0 < (count := model["n_layers"]) <= _MOST_LAYERS:
        raise ValueError(f"n_layers is {count}")
    cycle = [model["block"][name] for name in model.get("block_pattern") or ()] or [model["block"]]
    overrides = model.get("block_overrides") or {}
    return [overrides.get(str(at), cycle[at % len(cycle)]) for at in range(count)]


def _attention(block: Settings) -> Settings:
    return dict(block.get("sequence_mixer") or block["attention"])  # the second is before 2.5


def _differs(layers: Sequence[Settings], key: str) -> bool:
    return any(layer.get(key) != layers[0][key] for layer in layers)


def _layer(block: Settings, model: Settings) -> Settings:
    attention, mlp = _attention(block), block.get("feed_forward") or {}
    heads, activation = attention.get("n_heads", 16), mlp.get("activation", "silu")
    return {
        blocks.HEADS: heads,
        blocks.KV_HEADS: attention.get("n_kv_heads") or heads,
        "head_dim": attention.get("head_dim") or model["d_model"] // heads,
        "intermediate_size": mlp.get("hidden_size"),
        "hidden_act": _ACTIVATIONS.get(activation, activation),
        "rms_norm_eps": _eps(block.get("layer_norm") or {}),
    }


def _eps(norm: Settings) -> float:
    return 1e-5 if norm.get("eps") is None else float(norm["eps"])


def _unusual(family: kit.Family, block: Settings, model: Settings) -> Iterator[str]:
    attention, kind = _attention(block), block.get("name", "default")
    rope, qk_norm = attention.get("rope") or {}, attention.get("qk_norm")
    if kind != block_of(family):
        yield f"the block {kind}"
    yield from (key for key in _UNUSUAL if attention.get(key))
    yield from (key for key in _RESIDUAL_SCALES if block.get(key) not in (None, 1))
    if not rope or rope.get("no_global_rope"):
        yield "layers without rotary positions"
    if rope.get("partial_rotary_factor", 1) != 1:
        yield "partial_rotary_factor"
    if qk_norm and not family.has(
        "qk-norms" if attention.get("use_head_qk_norm") else "wide-qk-norms"
    ):
        yield "these norms of the queries and keys"
    norms = list(
        filter(None, [block.get("layer_norm"), qk_norm, model["lm_head"].get("layer_norm")])
    )
    if any(norm.get("name") not in _RMS_NORMS for norm in norms):
        yield "norms other than RMSNorm"
    if len(set(map(_eps, norms))) > 1:
        yield "norms with different eps"
    scale = math.sqrt(model["d_model"]) if family.has("scaled-embedding") else 1
    if not math.isclose(model.get("embed_scale") or 1, scale):
        yield f"embed_scale {model.get('embed_scale')}"


def _window(attention: Settings, layer: int, count: int) -> int | None:
    if not (window := attention.get("sliding_window")):
        return None
    first, last = (
        window.get(f"force_full_attention_on_{k}_layer", True) for k in ("first", "last")
    )
    if (first and layer == 0) or (last and layer == count - 1):
        return None
    size = window["pattern"][(layer - bool(first)) % len(window["pattern"])]
    return None if size == -1 else int(size)


def _rope(block: Settings) -> Settings:
    """A layer's `rope_theta` and `rope_scaling`. The type of an unknown scaling is None."""
    rope = _attention(block).get("rope") or {}
    theta, own = float(rope.get("theta", 500_000)), rope.get("scaling")
    if not own:
        return {"rope_theta": theta}
    kind = str(own.get("_CLASS_")).rpartition(".")[2].removesuffix("RoPEScalingConfig")
    scaling: Settings = {"original_max_position_embeddings": own.get("old_context_len", 8192)}
    if own.get("attention_rescale_factor", 1) != 1 and kind != "YaRN":
        scaling = {"rope_type": None}
    elif kind == "ABF":
        return {"rope_theta": float(own["new_theta"])}
    elif kind == "PI":
        scaling = {"rope_type": "linear", "factor": float(own["factor"])}
    elif kind == "YaRN":
        scaling |= {"rope_type": "yarn"}
        scaling |= {key: float(own[key]) for key in ("factor", "beta_fast", "beta_slow")}
    elif kind == "Stepwise":
        scaling |= {"rope_type": "llama3", "factor": float(own["factor"])}
        scaling["low_freq_factor"] = 1 / (1 - own["low_freq_proportion"])
        scaling["high_freq_factor"] = 1 / own["high_freq_proportion"]
    else:
        scaling = {"rope_type": None}
    return {"rope_theta": theta, "rope_scaling": scaling}


def _by_window(
    family: kit.Family, ropes: Sequence[Settings], windows: Sequence[int | None]
) -> tuple[Settings, list[str]]:
    """The settings in which layers with a window may differ from the others, and what is unfit."""
    has_both = "sliding_window" in family.defaults
    full = next((rope for rope, window in zip(ropes, windows, strict=True) if not window), ropes[0])
    settings, local = dict(full), full
    if has_both:  # OLMo 3 and Gemma 3 scale the positions only where there is no window
        local = {"rope_theta": full["rope_theta"]}
        kinds = ("sliding" if window else "full" for window in windows)
        settings["layer_types"] = [f"{kind}_attention" for kind in kinds]
    sizes = sorted(set(filter(None, windows)))
    if sizes or has_both:
        settings["sliding_window"] = sizes[0] if sizes else family.defaults["sliding_window"]
    if "rope_local_base_freq" in family.defaults:
        first = next((at for at, window in enumerate(windows) if window), 0)
        local = {"rope_theta": ropes[first]["rope_theta"]}
        settings["rope_local_base_freq"] = local["rope_theta"]
        settings["sliding_window_pattern"] = [*windows, None].index(None) + 1
    is_mistral = all(windows) and "mistral" in family.model_types
    faults = {
        "these sliding windows": len(sizes) > 1 or (sizes and not (has_both or is_mistral)),
        "rotary positions that differ by layer": list(ropes)
        != [local if w else full for w in windows],
        "this scaling of the rotary positions": not full.get("rope_scaling", {}).get(
            "rope_type", 1
        ),
    }
    return settings, [text for text, is_so in faults.items() if is_so]


def _of_data(saved: Settings) -> Settings:
    """The length of the sequences and the special tokens, where the experiment records them."""
    dataset = saved.get("dataset") or {}
    tokenizer = dataset.get("tokenizer") or {}
    length = (saved.get("train_module") or {}).get("max_sequence_length")
    found = {f"{k}_token_id": tokenizer.get(f"{k}_token_id") for k in ("bos", "eos", "pad")}
    found["max_position_embeddings"] = length or dataset.get("sequence_length")
    return {key: value for key, value in found.items() if value is not None}
