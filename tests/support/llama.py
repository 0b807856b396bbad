"""Small Llamas under Meta's names, filled so that any misplaced element shows."""

import json

import torch

PARAMS = {"dim": 96, "n_layers": 2, "n_heads": 12, "n_kv_heads": 4, "norm_eps": 1e-5}
"""Heads of size 8. 3 divides every size but the count of KV heads."""


def meta_weights(vocabulary=36, inner=24):
    dim, keys = 96, 32
    shapes = {"tok_embeddings.weight": (vocabulary, dim)}
    for layer in range(2):
        modules = {
            "attention.wq": (dim, dim),
            "attention.wk": (keys, dim),
            "attention.wv": (keys, dim),
            "attention.wo": (dim, dim),
            "feed_forward.w1": (inner, dim),
            "feed_forward.w2": (dim, inner),
            "feed_forward.w3": (inner, dim),
            "attention_norm": (dim,),
            "ffn_norm": (dim,),
        }
        shapes |= {f"layers.{layer}.{name}.weight": shape for name, shape in modules.items()}
    shapes |= {"norm.weight": (dim,), "output.weight": (vocabulary, dim)}
    return {
        name: torch.arange(torch.Size(shape).numel()).reshape(shape) + 10_000.0 * index
        for index, (name, shape) in enumerate(shapes.items())
    }


def save_meta(folder, weights=None, **params):
    """A one-rank checkpoint as Meta released them. A setting of None is left out."""
    folder.mkdir(parents=True)
    torch.save(meta_weights() if weights is None else weights, folder / "consolidated.00.pth")
    params = {k: v for k, v in (PARAMS | {"rope_theta": 5e5} | params).items() if v is not None}
    (folder / "params.json").write_text(json.dumps(params))
    return folder


def said(report, kind=None):
    """A report's notes, as one text."""
    return " ".join(note.message for note in report.notes if kind in (None, note.kind))
