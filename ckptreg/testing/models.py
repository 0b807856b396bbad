"""A small model of a real architecture, under Hugging Face's names, with Adam's state."""

from collections.abc import Mapping
from typing import Any

from attrs import frozen

from ckptreg.testing.optimizers import master_for, step
from ckptreg.testing.snapshot import Bits, Snapshot, Tree
from ckptreg.testing.training import STATE

_WIDTH, _INNER, _WORDS, _LAYERS = 16, 24, 32, 2


@frozen
class Model:
    snapshot: Snapshot
    config: Mapping[str, Any]


def llama(dtype: str = "float32") -> Model:
    """Make a Llama with grouped queries and an untied head."""
    layer = {
        "input_layernorm": (_WIDTH,),
        "self_attn.q_proj": (_WIDTH, _WIDTH),
        "self_attn.k_proj": (_WIDTH // 2, _WIDTH),
        "self_attn.v_proj": (_WIDTH // 2, _WIDTH),
        "self_attn.o_proj": (_WIDTH, _WIDTH),
        "post_attention_layernorm": (_WIDTH,),
        "mlp.gate_proj": (_INNER, _WIDTH),
        "mlp.up_proj": (_INNER, _WIDTH),
        "mlp.down_proj": (_WIDTH, _INNER),
    }
    shapes = {
        "model.embed_tokens.weight": (_WORDS, _WIDTH),
        **{f"model.layers.{n}.{k}.weight": v for n in range(_LAYERS) for k, v in layer.items()},
        "model.norm.weight": (_WIDTH,),
        "lm_head.weight": (_WORDS, _WIDTH),
    }
    config = {
        "model_type": "llama",
        "hidden_size": _WIDTH,
        "num_hidden_layers": _LAYERS,
        "num_attention_heads": 4,
        "vocab_size": _WORDS,
        "intermediate_size": _INNER,
        "num_key_value_heads": 2,
        "rms_norm_eps": 1e-5,
        "rope_theta": 5e5,
        "tie_word_embeddings": False,
    }
    return with_adam(shapes, {}, dtype, config)


def with_adam(
    shapes: Mapping[str, tuple[int, ...]],
    aliases: dict[str, str],
    dtype: str,
    config: Mapping[str, Any],
) -> Model:
    masters = {name: master_for(name, shape) for name, shape in shapes.items()}
    model = {name: master.to(dtype) for name, master in masters.items()}
    optim: Tree = {name: {"step": step(3)} for name in shapes}
    for name, slots in optim.items():
        for slot in "exp_avg", "exp_avg_sq":
            slots[slot] = Bits.noise("float32", shapes[name], name + slot)
        if dtype != "float32":
            slots["master"] = masters[name]
    snapshot = Snapshot(
        model=model | {alias: model[name] for alias, name in aliases.items()},
        aliases=aliases,
        optim=optim,
        param_groups=[{"lr": 0.01, "betas": (0.9, 0.95), "eps": 1e-8, "params": list(shapes)}],
        extra={key: STATE[key] for key in ("epoch", "step", "scheduler")},
    )
    return Model(snapshot, config)
