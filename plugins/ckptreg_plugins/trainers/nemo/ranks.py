"""Joining NeMo 1's state dicts, one for each tensor- and pipeline-parallel rank."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from attrs import evolve

from ckptreg import toolkit as kit
from ckptreg.toolkit import Checkpoint, Layout, Location, Rule, Split, Tensor
from ckptreg_plugins.trainers.nemo import folder, settings

EXTRA_STATE = "._extra_state"
FUSED_NORMS = {
    "self_attention.linear_qkv.layer_norm_": "input_layernorm.",
    "mlp.linear_fc1.layer_norm_": "pre_mlp_layernorm.",
}
"""Transformer Engine's names for a layer's norms, and their own."""

_LAYER = re.compile(r"(.*coder\.layers)\.(\d{1,9})\.(.+)")
_COLUMNS = (
    r"linear_qkv|linear_fc1|query_key_value|query|key_value|dense_h_to_4h(_2)?"
    r"|word_embeddings|output_layer"
)
_ROWS = r"linear_proj|linear_fc2|attention\.dense|dense_4h_to_h"
_DIMS = {
    rf"(.*\.)?({_COLUMNS})\.(weight|bias)": 0,
    rf".*({_ROWS})\.weight": 1,
    rf".*(({_ROWS})\.bias|layernorm\.\w+|layer_norm_\w+|\.inv_freq|\.router\.weight"
    r"|(position|tokentype)_embeddings\.weight)": None,
}
_DOWN_PROJECTIONS = {"linear_fc1": "linear_fc2", "dense_h_to_4h": "dense_4h_to_h"}


def read(place: Location, rules: Sequence[Rule], config: Location) -> Checkpoint:
    grids = kit.RankGrid.find(place, folder.RANK_FOLDER, ("pp", "tp"))
    grid = kit.only_one(grids, place, "set of rank folders", lambda each: each.first.name)
    saved = settings.load_yaml(config)
    sizes = {"tp": "tensor_model_parallel_size", "pp": "pipeline_model_parallel_size"}
    stated = {axis: saved[key] for axis, key in sizes.items() if type(saved.get(key)) is int}
    homes, size = grid.complete(stated), grid.size("tp")
    ranks = place.map(_load, homes)
    model: dict[str, Tensor] = {}
    module_state: dict[str, Any] = {}
    layers: dict[str, int] = {}
    for start in range(0, len(ranks), size):
        stage = ranks[start : start + size]
        for home, rank in zip(homes[start:], stage, strict=False):
            if rank.keys() != stage[0].keys():
                raise kit.DamagedError(f"{home} has other tensors than {homes[start].name}.")
        names = _numbered(list(stage[0]), layers)
        weights = {k: t for k, t in stage[0].items() if _is_weight(k, t)}
        layout = Layout({"tp": size}, [*rules, *_split_rules(weights)])
        layout.require_rules(weights)
        joined = {names[k]: layout.join(k, [rank[k] for rank in stage]) for k in weights}
        for name in joined.keys() & model.keys():  # such as RoPE's frequencies, on every stage
            joined[name] = kit.replicated([model[name], joined[name]], name)
        model |= joined
        module_state |= {names[k]: v for k, v in stage[0].items() if k not in weights}
    checkpoint = Checkpoint(
        model, module_state={k: v for k, v in module_state.items() if v is not None}
    )
    is_tied = saved.get("share_embeddings_and_output_weights", True) and len(ranks) > size
    return _without_tied_head(checkpoint) if is_tied else checkpoint


def _without_tied_head(checkpoint: Checkpoint) -> Checkpoint:
    """The last stage has a copy of a tied embedding."""
    model = dict(checkpoint.model)
    head = next((name for name in model if name.endswith("output_layer.weight")), "")
    embedding = head.replace("output_layer", "embedding.word_embeddings")
    if embedding not in model:
        return checkpoint
    problem = f"The last stage's copy of {embedding} differs, though the settings tie them"
    same = kit.Comparison(model[embedding], model.pop(head), problem, fatal=True)
    return evolve(checkpoint, model=model, comparisons=[same])


def _load(home: Location) -> dict[str, Any]:
    file = home / folder.WEIGHTS
    with kit.parsing(file, "state dict"):
        return {str(name): value for name, value in kit.load_torch_save(file.open()).items()}


def _is_weight(name: str, value: Any) -> bool:
    return isinstance(value, Tensor) and not name.endswith(EXTRA_STATE)


def _numbered(names: Sequence[str], layers: dict[str, int]) -> dict[str, str]:
    """Each stage counts its layers from 0. `layers` has the count so far, and is brought up."""
    before, numbered = dict(layers), {name: name for name in names}
    for layer in filter(None, map(_LAYER.fullmatch, names)):
        number = before.get(layer[1], 0) + int(layer[2])
        layers[layer[1]] = max(layers.get(layer[1], 0), number + 1)
        numbered[layer[0]] = f"{layer[1]}.{number}.{layer[3]}"
    return numbered


def _split_rules(weights: Mapping[str, Tensor]) -> list[Rule]:
    def split(name: str, dim: int) -> Split:
        # Each rank has its part of the gate, and then its part of the up projection.
        parent, _, module = name.rpartition(".")[0].rpartition(".")
        down = weights.get(f"{parent}.{_DOWN_PROJECTIONS.get(module)}.weight")
        is_gated = down is not None and weights[name].shape[:1] == (2 * down.shape[-1],)
        return Split(dim, (1, 1) if is_gated else (1,))

    return [
        Rule(name, {"tp": None if dim is None else split(name, dim)}, exact=True)
        for name in weights
        for pattern, dim in _DIMS.items()
        if re.fullmatch(pattern, name)
    ]
