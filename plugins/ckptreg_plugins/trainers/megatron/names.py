"""Translating between torch_dist's keys and the per-layer names of the local layer spec.

A key has no layer number: layers are a leading dim of its tensor, and experts another. Norms have
the names that Transformer Engine gives them, inside the linear module that follows.
"""

import re
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from attrs import frozen

from ckptreg.toolkit import Rule, Split, Tensor

EMBEDDING, HEAD = "embedding.word_embeddings.weight", "output_layer.weight"
EXTRA_STATE = "._extra_state"
SIZE_ARGS = {"pp": "pipeline_model_parallel_size", "tp": "tensor_model_parallel_size"}
EP_ARG, ETP_ARG = "expert_model_parallel_size", "expert_tensor_parallel_size"
CHAIN = r"(?:chained_\d+\.)*"
"""The prefix that tells the keys of chained optimizers apart."""
MASTERS = ("param", "fp32_param")
"""The names under which torch_dist stores the slot of master weights."""
SHARD = r"shard_([\d.]+)_[\d.]+"
"""The end of a sharded object's key: its offsets and the sizes of its grid."""

LAYER = re.compile(r"((?:.*\.)?(?:de|en)coder\.layers)\.(\d{1,9})\.(.+)")
ANY_LAYER = re.compile(
    r"((?:.*\.)?(?:(?:de|en)coder\.layers\.\d{1,9}|mtp\.layers\.\d{1,9}\.transformer_layer))\.(.+)"
)
"""A layer of the model or inside a prediction layer, and the rest of the name."""
_NUMBERED = re.compile(r"(?:.*\.)?(?:(?:de|en)coder|mtp)\.layers\.(\d{1,9})\.(.+)")
_STACKED = re.compile(r"((?:.*\.)?(?:de|en)coder\.layers)\.(\D.*\..+)")
EXPERT = re.compile(r"(.*\.experts)\.local_experts\.(\d{1,9})\.(.+)")
_STACKED_EXPERTS = re.compile(r"(.*\.experts)\.experts\.(linear_fc.+)")
_GROUPED_EXPERT = re.compile(r"(.*\.experts)\.(linear_fc[12]\.(?:weight|bias))(\d{1,9})")
# Each module into which Transformer Engine fuses the norm before it, and that norm's own name.
_FUSED_NORMS = {
    "self_attention.linear_qkv": "input_layernorm",
    "self_attention.in_proj": "input_layernorm",
    "self_attention.linear_q_up_proj": "self_attention.q_layernorm",
    "self_attention.linear_kv_up_proj": "self_attention.kv_layernorm",
    "mlp.linear_fc1": "pre_mlp_layernorm",
}

# The order of `named_parameters()`. A fused norm comes just before the weight of its module.
_SECTIONS = ("embedding.word", "embedding.", "decoder.layers.", "decoder.", "mtp.", "output_layer.")
DELTA_PARTS = ("query", "key", "value", "z", "beta", "alpha")
_ATTENTION_ORDER = (
    *(
        "dt_bias",
        "A_log",
        *(f"{module}.weight.{part}" for module in ("in_proj", "conv1d") for part in DELTA_PARTS),
    ),
    *("out_norm", "out_proj", "core_attention", "linear_proj", "linear_qkv", "linear_q_"),
    *("linear_kv_", "q_", "k_", "kv_"),
)
_ORDER = (
    *("enorm", "hnorm", "eh_proj", "input_layernorm"),
    *(f"self_attention.{name}" for name in _ATTENTION_ORDER),
    *("pre_mlp_layernorm", "mlp.router.weight", "mlp.router", "mlp.experts", "mlp.shared_experts"),
    *("mlp.linear_fc1", "mlp.linear_fc2"),
)

_TP_DIMS = {
    r"(.*\.)?(linear_qkv|linear_fc1|word_embeddings|output_layer)\.(weight|bias)"
    r"|.*\.(linear_q_proj|linear_(q|kv)_up_proj|eh_proj)\.weight|.*\.softmax_offset"
    r"|.*\.self_attention\.(dt_bias|A_log|(in_proj|conv1d)\.weight\.\w+)": 0,
    r".*\.(linear_proj|linear_fc2|self_attention\.out_proj)\.weight": 1,
    r".*\.(linear_proj|linear_fc2)\.bias|.*(layernorm|\.[eh]norm|\.out_norm)\.(weight|bias)"
    r"|.*\.router\.\w+|.*\.gate_weight|.*\.(position|tokentype)_embeddings\.weight": None,
}
_DOWN_PROJECTION = r".*\.linear_(q|kv)_down_proj\.weight"


@frozen
class Place:
    """Where a tensor is stored: a key, and an index on its leading dims."""

    key: str
    index: tuple[int, ...] = ()


def is_megatron(names: Iterable[str]) -> bool:
    marks = (".self_attention.linear_", ".self_attention.A_log")
    return any(LAYER.fullmatch(name) and any(mark in name for mark in marks) for name in names)


def stacked_dims(key: str) -> int:
    return bool(_STACKED.fullmatch(key)) + bool(_STACKED_EXPERTS.fullmatch(key))


def name_at(place: Place) -> str:
    name, index = place.key, list(place.index)
    if layer := _STACKED.fullmatch(name):
        name = f"{layer[1]}.{index.pop(0)}.{layer[2]}"
    if expert := _STACKED_EXPERTS.fullmatch(name):
        name = f"{expert[1]}.local_experts.{index.pop(0)}.{expert[2]}"
    return _with_local_norm(name)


def local_name(name: str) -> str:
    """A module's name for a tensor, as the local spec with sequential experts would have it."""
    name = name.replace(".mtp_model_layer.", ".transformer_layer.")  # its name from 0.17
    if expert := _GROUPED_EXPERT.fullmatch(name):
        return f"{expert[1]}.local_experts.{expert[3]}.{expert[2]}"
    return _with_local_norm(name)


def _with_local_norm(name: str) -> str:
    if ".layer_norm_" in name and (layer := ANY_LAYER.fullmatch(name)):
        host, _, leaf = layer[2].partition(".layer_norm_")
        if host in _FUSED_NORMS:
            return f"{layer[1]}.{_FUSED_NORMS[host]}.{leaf}"
    return name


def with_fused_norm(name: str, model: Collection[str], local_spec: bool = False) -> str:
    """A norm's name in Transformer Engine's layer, or its key under the local spec."""
    layer = ANY_LAYER.fullmatch(name) if "layernorm." in name else None
    if not layer or name.endswith(EXTRA_STATE):
        return name
    norm, _, leaf = layer[2].rpartition(".")
    hosts = [host for host, own in _FUSED_NORMS.items() if own == norm]
    found = [
        h for h in hosts if any(f"{layer[1]}.{h}.weight{end}" in model for end in ("", ".query"))
    ]
    if local_spec:
        # It renames no norm under latent attention, and otherwise both, whatever follows them.
        is_latent = f"{layer[1]}.self_attention.linear_kv_up_proj.weight" in model
        found = [] if is_latent or "." in norm else found or hosts
    return f"{layer[1]}.{found[0]}.layer_norm_{leaf}" if found else name


def place_of(name: str, model: Collection[str], stack_layers: bool, local_spec: bool) -> Place:
    """Invert `name_at`. Prediction layers are never stacked, though their experts are."""
    if not ANY_LAYER.fullmatch(name):
        return Place(name)
    key, index = with_fused_norm(name, model, local_spec), []
    if stack_layers and (layer := LAYER.fullmatch(key)):
        key, index = f"{layer[1]}.{layer[3]}", [int(layer[2])]
    if expert := EXPERT.fullmatch(key):
        key, index = f"{expert[1]}.experts.{expert[3]}", [*index, int(expert[2])]
    return Place(key, tuple(index))


def in_module_order(model: Mapping[str, Tensor], fused_norms: bool = False) -> dict[str, Tensor]:
    """Sort a model as `named_parameters()` lists it. Fused norms are Transformer Engine's."""

    def position(name: str) -> tuple[Any, ...]:
        own = with_fused_norm(name, model) if fused_norms else name
        host, is_fused, _ = own.partition(".layer_norm_")
        own = f"{host}.weight.query" if is_fused else own
        layer, expert = _NUMBERED.fullmatch(own), EXPERT.fullmatch(own)
        rest = layer[2].removeprefix("transformer_layer.") if layer else ""
        inside = (int(layer[1]), _first(_ORDER, rest)) if layer else (0, 0)
        module = host if is_fused else name.rpartition(".")[0]
        place = int(expert[2]) if expert else 0, module, not is_fused, not name.endswith("weight")
        return _first(_SECTIONS, name), *inside, *place

    return {name: model[name] for name in sorted(model, key=position)}


def _first(prefixes: tuple[str, ...], name: str) -> int:
    return next((i for i, prefix in enumerate(prefixes) if name.startswith(prefix)), len(prefixes))


def split_rules(model: Mapping[str, Tensor], args: Mapping[str, Any]) -> list[Rule]:
    """The tensor-parallel rules for the stock modules of `model`. Shapes may be one rank's."""
    key = "num_query_groups" if args.get("group_query_attention") else "num_attention_heads"
    groups = args.get(key)
    whole_groups = type(groups) is int and not groups % args.get("tensor_model_parallel_size", 1)

    def split(name: str, dim: int) -> Split:
        module = name.rpartition(".")[0]
        down = model.get(f"{module[:-1]}2.weight") if module.endswith("fc1") else None
        gated = down is not None and model[name].shape[:1] == (2 * down.shape[-1],)
        heads = groups if whole_groups and module.endswith("linear_qkv") else None
        return Split(dim, (1, 1) if gated else (1,), heads)

    # Transformer Engine gives every rank the whole of latent attention's first projections.
    dims = _TP_DIMS | {_DOWN_PROJECTION: 0 if args.get("transformer_impl") == "local" else None}
    return [
        Rule(name, {"tp": None if dim is None else split(name, dim)})
        for name in model
        for pattern, dim in dims.items()
        if re.fullmatch(pattern, name)
    ]
