"""An OPT model's settings: from metaseq's `cfg`, and to Hugging Face's `config.json`."""

from collections.abc import Mapping
from typing import Any

from ckptreg import toolkit as kit
from ckptreg.toolkit import Checkpoint, Config, Note
from ckptreg_plugins.opt.tables import DECODER, HEADS, HIDDEN, INNER, LAYER

# metaseq's `gelu` is the tanh approximation.
_ACTIVATIONS = {"relu": "relu", "gelu": "gelu_new", "relu_squared": "relu2"}
_HEADS = ("decoder.output_projection.weight", "lm_head.weight")
_TOKENS = {"pad_token_id": 1, "bos_token_id": 2, "eos_token_id": 2}
_SIZES = ("vocab_size", HIDDEN, "word_embed_proj_dim", INNER, "num_hidden_layers", HEADS)
_UNSUPPORTED = "metaseq_only"
_POSITION_OFFSET = 2


def read(checkpoint: Checkpoint) -> dict[str, Any]:
    """From the flags in `cfg.model`, or in the `args` of older files."""
    flags = kit.settings_of(kit.settings_of(checkpoint.extra.get("cfg")).get("model"))
    flags = flags or kit.settings_of(checkpoint.extra.get("args"))
    headless = not any(name in checkpoint.model for name in _HEADS)
    settings = {
        "tie_word_embeddings": flags.get("share_decoder_input_output_embed", headless or None)
    }
    if type(heads := flags.get("decoder_attention_heads")) is not int or heads < 1:
        return settings
    activation = str(flags.get("activation_fn", "relu"))
    unsupported = {
        "scaled embeddings": flags.get("no_scale_embedding") is False,
        "ALiBi": flags.get("alibi"),
        f"the activation {activation}": activation not in _ACTIVATIONS,
    }
    return settings | {
        HEADS: heads,
        "activation_function": _ACTIVATIONS.get(activation),
        "do_layer_norm_before": flags.get("decoder_normalize_before", True),
        _UNSUPPORTED: [what for what, used in unsupported.items() if used] or None,
    }


def generate(checkpoint: Checkpoint, config: Config) -> tuple[Mapping[str, Any], list[Note]]:
    model, layer = checkpoint.model, LAYER.format(layer=0)
    positions = model.get(f"{DECODER}.embed_positions.weight")
    if positions is None or _UNSUPPORTED in config:
        what = kit.some(config.get(_UNSUPPORTED, ["a model without learned positions"]))
        raise kit.UnsupportedError(
            f"transformers' OPT cannot express {what}. --to safetensors keeps the weights."
        )
    made = {"architectures": ["OPTForCausalLM"], "model_type": "opt"} | {
        key: config[key] for key in (*_SIZES, "activation_function", "do_layer_norm_before")
    }
    affine = f"{layer}.final_layer_norm.weight" in model
    unnormed = affine and f"{DECODER}.final_layer_norm.weight" not in model
    made |= {
        "max_position_embeddings": positions.shape[0] - _POSITION_OFFSET,
        "enable_bias": f"{layer}.fc1.bias" in model,
        "layer_norm_elementwise_affine": affine,
        "_remove_final_layer_norm": unnormed and config["do_layer_norm_before"],
    }
    defaults = {key: value for key, value in _TOKENS.items() if key not in config}
    listed = ", ".join(f"{key} {value}" for key, value in defaults.items())
    message = "config.json is generated." + (f" These are defaults: {listed}." if listed else "")
    return made | defaults | config, [Note("info", message)]
