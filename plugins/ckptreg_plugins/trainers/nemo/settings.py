"""NeMo's YAML settings as Megatron's `args`, from which a model's family takes its config."""

from collections.abc import Mapping
from typing import Any

import yaml

from ckptreg import toolkit as kit
from ckptreg.toolkit import Checkpoint, Location

Args = dict[str, Any]

_LARGEST_YAML = 4 << 20  # real ones have kilobytes, and PyYAML is slow
_RENAMED = {
    "seq_len_interpolation_factor": "rotary_seq_len_interpolation_factor",
    "rotary_percentage": "rotary_percent",
    "bias_activation_fusion": "bias_gelu_fusion",
    "bias": "add_bias_linear",
    "qkv_bias": "add_qkv_bias",
    "override_vocab_size": "vocab_size",
    "apply_embedding_scaling": "scale_embeddings",
}
_NORMS = {"rmsnorm": "RMSNorm", "layernorm": "LayerNorm", "layernorm1p": "LayerNorm"}
# Megatron's scaling of RoPE is Llama 3.1's, and has these values built in.
_LLAMA_3 = {"low_freq_factor": 1, "high_freq_factor": 4, "old_context_len": 8192}


def load_yaml(file: Location) -> Mapping[str, Any]:
    """Parse plain YAML. No class that it names is imported."""
    file = file.unrecorded()  # it also travels as a side file
    if file.open().size > _LARGEST_YAML:
        raise kit.UnsupportedError(f"{file} has over {_LARGEST_YAML} bytes of settings.")
    try:
        saved = yaml.safe_load(file.read_text())
    except (yaml.YAMLError, RecursionError, ValueError) as error:
        raise kit.DamagedError(f"{file} is not plain YAML: {error!s:.200}") from error
    if not isinstance(saved, dict):
        raise kit.DamagedError(f"{file} is not a table of settings.")
    return saved


def megatron_args(file: Location, is_nemo_2: bool) -> Args:
    """Empty if the file does not give the sizes of one transformer."""
    saved = load_yaml(file)
    inner = kit.settings_of(saved.get("config" if is_nemo_2 else "mcore_customization_config"))
    saved = inner if is_nemo_2 else {**saved, **inner}
    args = {_RENAMED.get(key, key): value for key, value in saved.items() if _is_plain(value)}
    if not {"hidden_size", "num_attention_heads"} <= args.keys():
        return {}
    with kit.parsing(file, "NeMo settings"):
        args |= _activation(saved, is_nemo_2) | _rope_scaling(args, is_nemo_2)
        norm = str(args.get("normalization", "layernorm")).lower()
        args["normalization"] = _NORMS.get(norm, norm)
        if norm == "layernorm1p":
            args["layernorm_zero_centered_gamma"] = True
        if args.get("transformer_block_type", "pre_ln") != "pre_ln":
            args["apply_residual_connection_post_layernorm"] = True
        # YAML 1.1 takes 1e-5 for text.
        args["layernorm_epsilon"] = float(args.get("layernorm_epsilon", 1e-5))
        args["group_query_attention"] = "num_query_groups" in args
        args.setdefault("kv_channels", args["hidden_size"] // args["num_attention_heads"])
        args.setdefault("rotary_base", 10000)
        if "seq_length" in args:
            args.setdefault("max_position_embeddings", args["seq_length"])
    return args


def _is_plain(value: Any) -> bool:
    """Whether it is a number, a list of numbers, or text that refers to no other setting."""
    if isinstance(value, list):
        return all(isinstance(item, int | float) for item in value)
    return isinstance(value, int | float) or (isinstance(value, str) and "${" not in value)


def _activation(saved: Mapping[str, Any], is_nemo_2: bool) -> Args:
    if is_nemo_2:
        is_gated = bool(saved.get("gated_linear_unit"))
        function = kit.settings_of(saved.get("activation_func")).get("_target_")
        name = function.rpartition(".")[2] if function else "silu" if is_gated else "gelu"
        return {"swiglu": is_gated and name == "silu", "squared_relu": name == "squared_relu"}
    name = saved.get("activation", "gelu")
    return {"swiglu": name in ("swiglu", "fast-swiglu"), "squared_relu": name == "squared-relu"}


def _rope_scaling(args: Args, is_nemo_2: bool) -> Args:
    if not args.get("scale_factor" if is_nemo_2 else "scale_positional_embedding"):
        return {}
    if odd := [f"{k} {args[k]}" for k, usual in _LLAMA_3.items() if args.get(k, usual) != usual]:
        return {"position_embedding_type": f"rope with {kit.some(odd)}"}  # which no family has
    return {"use_rope_scaling": True, "rope_scaling_factor": float(args.get("scale_factor", 8))}


def require_sizes(checkpoint: Checkpoint, args: Args, file: Location) -> None:
    """Refuse settings that describe another model than the weights."""
    if (embedding := checkpoint.model.get("embedding.word_embeddings.weight")) is None:
        return
    layers = {name.split(".")[2] for name in checkpoint.model if name.startswith("decoder.layers.")}
    found = {"hidden_size": embedding.shape[-1], "num_layers": len(layers)}
    if wrong := [f"{k} {args[k]} for their {n}" for k, n in found.items() if args.get(k, n) != n]:
        raise kit.DamagedError(
            f"{file} comes from another run than the weights: it has {kit.some(wrong)}."
        )
