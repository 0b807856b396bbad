"""torchtitan's names. Its oldest releases have Meta's. See docs/how-to/torchtitan.md."""

from collections.abc import Iterator, Mapping
from typing import Any

from ckptreg import toolkit as kit
from ckptreg.toolkit import Checkpoint, Config, Fuse, Note, Rotary, Row, Stack, blocks
from ckptreg_plugins.families.conventions import meta, torchtitan_settings
from ckptreg_plugins.families.conventions.meta import LAYER, QKV, BlockRows

FUSED = "torchtitan-fused"
_ATTENTION, _MLP = f"{LAYER}.attention", f"{LAYER}.feed_forward"
_BALANCE = f"{blocks.ROUTER}.e_score_correction_bias"
_LATENT = {
    "wq": "q_proj",
    "wq_a": "q_a_proj",
    "q_norm": "q_a_layernorm",
    "wq_b": "q_b_proj",
    "wkv_a": "kv_a_proj_with_mqa",
    "kv_norm": "kv_a_layernorm",
    "inner_attention.wkv_b": "kv_b_proj",
    "wo": "o_proj",
}
_DELTA_NET = ["A_log", "dt_bias", "norm.*", "out_proj.*"]
_DELTA_NET += [*(f"in_proj_{k}.*" for k in "qkvzab"), *(f"conv_{k}.*" for k in "qkv")]
_PREDICTION = {**{k: k for k in ("enorm", "hnorm", "eh_proj")}, "mtp_norm": "shared_head.norm"}
_RENAMES_IN_0_2 = {
    "qkv_linear.": "",
    "routed_experts.inner_experts": "experts",
    **dict.fromkeys(("_EFD", "_EDF", "_E"), ""),
    "lm_head": "output",
}


def _modules(ours: str, plain: str, names: Mapping[str, str]) -> list[Row]:
    return [Row(f"{ours}.{own}.*", f"{plain}.{name}.*") for own, name in names.items()]


def _fused_qkv(*rotary: kit.Operation) -> list[Row]:
    by_group = Fuse((blocks.HEADS, blocks.KV_HEADS, blocks.KV_HEADS), blocks.KV_HEADS)
    return [Row(f"{_ATTENTION}.qkv_linear.wqkv.*", QKV, by_group, *rotary)]


def _fused_mlp(ours: str, plain: str) -> list[Row]:
    w13 = Row(f"{ours}.w13.*", blocks.gate_and_up(plain), Stack())
    return [w13, *_modules(ours, plain, {"w2": "down_proj"})]


_QK_NORMS = {
    "qk-norms": _modules(_ATTENTION, blocks.ATTENTION, {n: n for n in ("q_norm", "k_norm")})
}
_LATENT_ATTENTION = {"latent-attention": _modules(_ATTENTION, blocks.ATTENTION, _LATENT)}
_GATED_ATTENTION = [
    Row(f"{_ATTENTION}.wq.*", [QKV[0], f"{blocks.OUTPUT_GATE}.*"], Fuse((1, 1), blocks.HEADS)),
    *_modules(_ATTENTION, blocks.ATTENTION, {f"w{k}": f"{k}_proj" for k in "kvo"}),
]
_DENSE = {"gated-mlp": _fused_mlp(_MLP, blocks.MLP)}
_SPARSE = {
    "experts": _fused_mlp(f"{_MLP}.routed_experts", blocks.EXPERT),
    "router": [Row(f"{_MLP}.router.gate.*", f"{blocks.ROUTER}.*")],
}
_SHARED = {
    "shared-experts": [
        *_fused_mlp(f"{_MLP}.shared_experts", blocks.SHARED),
        Row(f"{_MLP}.shared_experts.gate.*", f"{blocks.MLP}.shared_expert_gate.*"),
    ]
}

# The blocks of torchtitan's models besides Llama 3. A family gets the first whose key it has.
_MODELS: dict[str, BlockRows] = {
    "latent-attention": {
        **_LATENT_ATTENTION,
        **_DENSE,
        "expert-bias": [Row(f"{_MLP}.expert_bias_E", _BALANCE)],
        **_SPARSE,
        **_SHARED,
    },
    "sinks": {
        "sinks": [Row(f"{_ATTENTION}.sinks", f"{blocks.ATTENTION}.sinks")],
        **_SPARSE,
        "clamped-swiglu": [],
    },
    "delta-net": {
        "delta-net": [
            Row(f"{_ATTENTION}.{k}", f"{blocks.LINEAR_ATTENTION}.{k}") for k in _DELTA_NET
        ],
        "gated-attention": _GATED_ATTENTION,
        **_QK_NORMS,
        **_DENSE,
        **_SPARSE,
        **_SHARED,
        "zero-centered-norms": [],
    },
    "qk-norms": {**_QK_NORMS, **_DENSE, **_SPARSE},
}


def _with_prediction_layers(rows: BlockRows) -> BlockRows:
    """Add DeepSeek's prediction layers, which have its layers' blocks in a list of their own."""
    own = (row for kind, each in rows.items() if kind != "attention" for row in each)
    layer = [row for row in own if row.name.startswith(LAYER)]
    layer += _modules(LAYER, blocks.LAYER, _PREDICTION)
    later = [row.renamed({LAYER: f"mtp_{LAYER}"}, after_layers=True) for row in layer]
    return {**rows, "multi-token-prediction": later}


def _renamed(rows: BlockRows, parts: Mapping[str, str]) -> BlockRows:
    return {kind: [row.renamed(parts) for row in each] for kind, each in rows.items()}


def _llama() -> dict[str, BlockRows]:
    """Llama 3 is the one model whose rotary pairs lie otherwise than in transformers."""
    qkv, dense = meta.separate_qkv(f"{_ATTENTION}.qkv_linear"), {"gated-mlp": meta.separate_mlp()}
    return {
        "torchtitan": meta.model(qkv, dense, "lm_head"),
        "torchtitan-output": meta.model(qkv, dense),
        FUSED: meta.model(
            _fused_qkv(Rotary(blocks.HEADS, blocks.KV_HEADS, None)), _DENSE, "lm_head"
        ),
    }


def _unfused(model: str) -> dict[str, BlockRows]:
    """Releases 0.2 and 0.3. They give all experts a balancing bias, which only DeepSeek has."""
    if model == "qk-norms":
        own = {**_QK_NORMS, "gated-mlp": meta.separate_mlp()}
    elif model == "latent-attention":
        moe, weights = f"{LAYER}.moe", {"w1_EFD": "gate", "w2_EDF": "down", "w3_EFD": "up"}
        own = {
            **_renamed(_LATENT_ATTENTION, {"inner_attention.": ""}),
            "gated-mlp": meta.separate_mlp(),
            "expert-bias": [Row(f"{moe}.expert_bias_E", _BALANCE)],
            "experts": [
                Row(
                    f"{moe}.routed_experts.inner_experts.{ours}", f"{blocks.EXPERT}.{k}_proj.weight"
                )
                for ours, k in weights.items()
            ],
            "router": [Row(f"{moe}.router.gate.*", f"{blocks.ROUTER}.*")],
            "shared-experts": meta.separate_mlp(f"{moe}.shared_experts", blocks.SHARED),
        }
    else:
        return {}
    qkv = _modules(
        f"{_ATTENTION}.qkv_linear", blocks.ATTENTION, {f"w{k}": f"{k}_proj" for k in "qkv"}
    )
    rows = meta.model(qkv, own, "lm_head")
    return {
        "torchtitan-0.3": _with_prediction_layers(rows),
        "torchtitan-0.2": {**_renamed(rows, _RENAMES_IN_0_2), "multi-token-prediction": []},
    }


class Torchtitan(kit.Convention):
    name = "torchtitan"

    def variants(self, family: kit.Family) -> Mapping[str, BlockRows]:
        if not (model := next(filter(family.has, _MODELS), None)):
            return _llama()
        rows = meta.model(_fused_qkv(), _MODELS[model], "lm_head")
        return {FUSED: _with_prediction_layers(rows), **_unfused(model)}

    def settings(self, family: kit.Family, checkpoint: Checkpoint) -> Mapping[str, Any]:
        # Other releases of Llama are read by the rules for Meta's files.
        is_ours = "tok_embeddings.weight" in checkpoint.model and (
            any(map(family.has, _MODELS)) or "layers.0.feed_forward.w13.weight" in checkpoint.model
        )
        return torchtitan_settings.implied(family) if is_ours else {}

    def mapping_notes(
        self, family: kit.Family, checkpoint: Checkpoint, source: str, target: str
    ) -> Iterator[Note]:
        if source.startswith(self.name):
            torchtitan_settings.require_same_model(family, family.config(checkpoint))
        if target in meta.TORCHTITAN_VARIANTS:
            message = (
                f"The {target} names are those of torchtitan before 0.4. For 0.4, which has wqkv "
                f"and w13, give -w names={FUSED}."
            )
            yield Note("info", message)
        elif target.startswith(self.name):
            yield from torchtitan_settings.target_notes(family, checkpoint)

    def config_file(
        self, family: kit.Family, name: str, checkpoint: Checkpoint, config: Config
    ) -> None:
        torchtitan_settings.require_stated(family, checkpoint, config)
