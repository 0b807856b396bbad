"""Megatron's GPT model as a Llama: its `args`, to and from the settings of `config.json`."""

from collections.abc import Iterator, Mapping
from typing import Any

from ckptreg import toolkit as kit
from ckptreg.toolkit import Checkpoint, Config, Note
from ckptreg_plugins.llama import rope, tables
from ckptreg_plugins.llama.tables import HEADS, HIDDEN, KV_HEADS, VOCABULARY

NAME, INTERLEAVED = "megatron", "megatron-interleaved"
_TIED = "tie_word_embeddings"
_SETTINGS = {
    "num_layers": "num_hidden_layers",
    "hidden_size": HIDDEN,
    "num_attention_heads": HEADS,
    "kv_channels": "head_dim",
    "norm_epsilon": "rms_norm_eps",
    "layernorm_epsilon": "rms_norm_eps",  # its later name
    "rotary_base": "rope_theta",
    "max_position_embeddings": "max_position_embeddings",
}
# With another value of one of these, the same tensors are another model.
_LLAMAS = {
    "normalization": "RMSNorm",
    "swiglu": True,
    "rotary_percent": 1.0,
    "apply_layernorm_1p": False,
    "layernorm_zero_centered_gamma": False,
    "apply_residual_connection_post_layernorm": False,
    "attention_output_gate": False,
    "qk_l2_norm": False,
    "no_rope_freq": None,
    "rotary_seq_len_interpolation_factor": None,
    "activation_func_clamp_value": None,
}


def args_of(checkpoint: Checkpoint) -> Mapping[str, Any]:
    """Empty if the checkpoint has none, or those of another trainer."""
    args = kit.settings_of(checkpoint.extra.get("args"))
    return {k: v for k, v in args.items() if v is not None} if "kv_channels" in args else {}


def read(checkpoint: Checkpoint) -> dict[str, Any]:
    args = args_of(checkpoint)
    settings = {ours: args[key] for key, ours in _SETTINGS.items() if key in args}
    if HEADS in settings:
        grouped = args.get("group_query_attention")
        settings[KV_HEADS] = args.get("num_query_groups", 1) if grouped else settings[HEADS]
    if "vocab_size" in args:
        settings[VOCABULARY] = args["vocab_size"] + args.get("vocab_extra_ids", 0)
    if args.get("use_rope_scaling"):
        settings["rope_scaling"] = rope.scaling_of(
            {"rope_scaling_factor": args.get("rope_scaling_factor", 8.0)}
        )
    if tables.MEGATRON_EMBEDDING in checkpoint.model:
        untied = tables.MEGATRON_HEAD in checkpoint.model.keys() - checkpoint.aliases.keys()
        settings[_TIED] = not untied
    return settings


def notes_on_leaving(checkpoint: Checkpoint) -> Iterator[Note]:
    args = args_of(checkpoint)
    if unlike := [f"{k} {args[k]}" for k, usual in _LLAMAS.items() if args.get(k, usual) != usual]:
        raise kit.UnsupportedError(
            f"This Megatron model is no Llama: its args have {kit.some(unlike)}. "
            "Keep its names with -w names=keep, or convert it to dcp or safetensors."
        )
    for key, usual in {"position_embedding_type": "rope", "window_size": None}.items():
        if args.get(key, usual) != usual:
            yield Note(
                "warning", f"Megatron ran the model with {key} {args[key]}, and Llama won't."
            )


def notes_on_arriving(checkpoint: Checkpoint, config: Config) -> Iterator[Note]:
    """A job takes its model from its flags, and a wrong RoPE or tie would not stop the load."""
    flags = ["--swiglu", "--normalization RMSNorm", "--position-embedding-type rope"]
    values = {"rope_theta": "--rotary-base", "rms_norm_eps": "--norm-epsilon"}
    flags += [f"{flag} {config[key]:.15g}" for key, flag in values.items() if key in config]
    if not (config.get(_TIED) or checkpoint.aliases):
        flags.append("--untie-embeddings-and-output-weights")
    scaling = config.get("rope_scaling")
    if scaling and rope.is_metas_own({**scaling, "factor": 8.0}):
        flags.append(f"--use-rope-scaling --rope-scaling-factor {scaling.get('factor', 8.0)}")
    elif scaling:
        yield Note("warning", f"Megatron's flags cannot express the RoPE scaling {scaling}.")
    yield Note("info", f"Besides the sizes, the Megatron job needs {' '.join(flags)}.")
