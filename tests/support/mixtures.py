"""A mixture of experts of constant tensors, made without torch."""

from ckptreg import toolkit as kit

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"


def filled(*shape, byte=0):
    return kit.Tensor.from_bytes(
        bytes([byte]) * kit.Tensor.zeros("float32", shape).nbytes, "float32", shape
    )


def mixture(stacked=False, layers=4):
    """A Qwen3 mixture of 4 experts, with its names sorted as safetensors files have them."""
    own = {f"self_attn.{k}_proj": (8, 8) for k in "qkvo"} | {"mlp.gate": (4, 8)}
    own |= {f"self_attn.{k}_norm": (4,) for k in "qk"}
    own |= {"input_layernorm": (8,), "post_attention_layernorm": (8,)}
    if not stacked:
        own |= {
            f"mlp.experts.{n}.{k}_proj": (8, 8) for n in range(4) for k in ("gate", "up", "down")
        }
    own = {f"{name}.weight": shape for name, shape in own.items()}
    if stacked:
        own |= {"mlp.experts.gate_up_proj": (4, 16, 8), "mlp.experts.down_proj": (4, 8, 8)}
    shapes = {f"model.layers.{n}.{k}": shape for n in range(layers) for k, shape in own.items()}
    shapes |= {EMBEDDING: (16, 8), HEAD: (16, 8), "model.norm.weight": (8,)}
    config = {"model_type": "qwen3_moe", "num_attention_heads": 2, "num_experts": 4}
    return kit.Checkpoint({k: filled(*shapes[k]) for k in sorted(shapes)}, config=config)
