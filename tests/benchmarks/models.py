"""The benchmark's models: their shapes, and values that any process can make again."""

import zlib

import torch

ADAM_SLOTS = ("exp_avg", "exp_avg_sq")


def llama(layers=16, dim=2048, ffn=5632, vocabulary=32000):
    """Each name's shape, and the dim on which tensor parallelism splits it."""
    shapes = {"tok_embeddings.weight": ((vocabulary, dim), 0)}
    for index in range(layers):
        layer = {
            **{f"attention.w{kind}": ((dim, dim), 0) for kind in "qkv"},
            "attention.wo": ((dim, dim), 1),
            "feed_forward.w1": ((ffn, dim), 0),
            "feed_forward.w2": ((dim, ffn), 1),
            "feed_forward.w3": ((ffn, dim), 0),
            "attention_norm": ((dim,), None),
            "ffn_norm": ((dim,), None),
        }
        shapes |= {f"layers.{index}.{name}.weight": facts for name, facts in layer.items()}
    return {**shapes, "norm.weight": ((dim,), None), "output.weight": ((vocabulary, dim), 0)}


def opt(layers=12, dim=1024, vocabulary=50272):
    """An OPT under metaseq's names: 205 million parameters, or 2 GB with Adam's moments."""
    shapes = {"embed_tokens.weight": (vocabulary, dim), "embed_positions.weight": (2050, dim)}
    modules = {
        "self_attn.qkv_proj": (3 * dim, dim),
        "self_attn.out_proj": (dim, dim),
        "self_attn_layer_norm": (dim,),
        "fc1": (4 * dim, dim),
        "fc2": (dim, 4 * dim),
        "final_layer_norm": (dim,),
    }
    modules = {
        f"layers.{i}.{name}": shape for i in range(layers) for name, shape in modules.items()
    }
    for name, shape in {**modules, "layer_norm": (dim,)}.items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[:1]}
    return {f"decoder.{name}": (shape, None) for name, shape in shapes.items()}


def small(count=5000):
    return {f"blocks.{index}.weight": ((64, 64), 0) for index in range(count)}


def values(name, shape, dtype=torch.bfloat16):
    """Positive finite numbers from random bits, which are much quicker to draw than normal ones."""
    generator = torch.Generator().manual_seed(zlib.crc32(name.encode()))
    bits = torch.empty(torch.Size(shape).numel() // 4, dtype=torch.int64).random_(
        generator=generator
    )
    return (bits & 0x3FFF3FFF3FFF3FFF).view(torch.bfloat16).reshape(shape).to(dtype)


def state(model, dtype=torch.bfloat16):
    return {name: values(name, shape, dtype) for name, (shape, _) in model.items()}


def adam_slots(name, shape):
    return {slot: values(slot + name, shape, torch.float32) for slot in ADAM_SLOTS}


def checksum(tensor):
    return zlib.crc32(tensor.contiguous().view(torch.uint8).numpy())
