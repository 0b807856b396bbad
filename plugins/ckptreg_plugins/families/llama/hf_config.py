"""Making `config.json` for a model that comes without one."""

from typing import Any

from ckptreg import toolkit as kit
from ckptreg.toolkit import Checkpoint, Config, Note, blocks

_REQUIRED = (
    blocks.HEADS,
    blocks.KV_HEADS,
    "head_dim",
    blocks.HIDDEN,
    "intermediate_size",
    blocks.VOCABULARY,
    "num_hidden_layers",
)
_LLAMA3_VOCABULARY = 128256


def generate(checkpoint: Checkpoint, config: Config) -> tuple[dict[str, Any], list[Note]]:
    """Make `config.json`, with RoPE settings in transformers 4's form, which 5 also reads."""
    made = _model_class(checkpoint, config) | {key: config[key] for key in _REQUIRED}
    if "rope_theta" not in config:
        raise kit.OptionError(
            "The source does not state the model's rope_theta, and it is never guessed. Give "
            "-w rope_theta=10000 for Llama 1 and 2, -w rope_theta=500000 for Llama 3, or "
            "-w assets=DIR with its config.json."
        )
    made |= {"hidden_act": "silu", "rms_norm_eps": config["rms_norm_eps"]}
    defaults = {key: value for key, value in _defaults(config).items() if key not in config}
    listed = ", ".join(f"{key} {value}" for key, value in defaults.items())
    message = f"config.json is generated, with rope_theta {config['rope_theta']}"
    if (scaling := config.get("rope_scaling", {})).get("rope_type") == "llama3":
        message += f" and llama3 scaling by {scaling['factor']}"
    notes = [Note("info", f"{message}." + (f" These are defaults: {listed}." if listed else ""))]
    # Mistral's params.json may list a window for each layer.
    window = {"sliding_window": made["sliding_window"]} if made.get("sliding_window") else {}
    return made | defaults | config | window, notes


def biases(config: Config) -> dict[str, bool]:
    """Whether each linear module has a bias in transformers. Only Llama has settings for it."""
    kind = config.get("model_type")
    attention, mlp = (
        kind == "llama" and bool(config.get(f"{k}_bias")) for k in ("attention", "mlp")
    )
    return {
        **dict.fromkeys([blocks.Q, blocks.K, blocks.V], attention or kind == "qwen2"),
        blocks.OUT: attention,
        **dict.fromkeys([f"{blocks.MLP}.{name}_proj" for name in ("gate", "up", "down")], mlp),
    }


def _model_class(checkpoint: Checkpoint, config: Config) -> dict[str, Any]:
    """Choose transformers' class for the model, with the settings that only that class has."""

    def has_bias(module: str) -> bool:
        return f"{module}.bias".format(layer=0) in checkpoint.model

    window = config.get("sliding_window")
    window = window[0] if window and isinstance(window, list) else window
    kind: dict[str, Any]
    if blocks.EXPERTS in config:
        name, kind = "Mixtral", {"num_experts_per_tok": config["num_experts_per_tok"]}
    elif has_bias(blocks.Q) and not has_bias(blocks.OUT):
        name, kind = "Qwen2", {"use_sliding_window": bool(window)}
        kind |= {"max_window_layers": 0} if window else {}
    elif window or config.get("model_type") == "mistral":
        name, kind = "Mistral", {"sliding_window": None}  # left out, it would be 4096
        if has_bias(blocks.Q) or has_bias(f"{blocks.MLP}.up_proj"):
            raise kit.cannot_express("config.json", ["a sliding window together with biases"])
    else:
        name = "Llama"
        kind = {"attention_bias": has_bias(blocks.Q), "mlp_bias": has_bias(f"{blocks.MLP}.up_proj")}
    kind |= {"sliding_window": window} if window else {}
    return {"architectures": [f"{name}ForCausalLM"], "model_type": name.lower(), **kind}


def _defaults(config: Config) -> dict[str, int]:
    """Defaults from the Llama generation that the model resembles. None changes the logits."""
    llama3 = config[blocks.VOCABULARY] >= _LLAMA3_VOCABULARY and blocks.EXPERTS not in config
    if config.get("rope_scaling"):
        context = 131072
    elif config["rope_theta"] == 10000:
        context = 4096
    else:
        context = 8192 if config["rope_theta"] == 500000 else 16384
    return {
        "max_position_embeddings": context,
        "bos_token_id": 128000 if llama3 else 1,
        "eos_token_id": 128001 if llama3 else 2,
    }
