"""The names of torchtune's running models, in the order of their parameters."""

from collections.abc import Mapping, Sequence

from ckptreg import toolkit as kit
from ckptreg.toolkit import Checkpoint, Rotary, Row, blocks

NAME, _QWEN2 = "torchtune", "torchtune-qwen2"
LAYER = "layers.{layer}"
LINEARS = {
    f"{LAYER}.attn.q_proj": blocks.Q,
    f"{LAYER}.attn.k_proj": blocks.K,
    f"{LAYER}.attn.v_proj": blocks.V,
    f"{LAYER}.attn.output_proj": blocks.OUT,
    f"{LAYER}.mlp.w1": f"{blocks.MLP}.gate_proj",
    f"{LAYER}.mlp.w2": f"{blocks.MLP}.down_proj",
    f"{LAYER}.mlp.w3": f"{blocks.MLP}.up_proj",
}
ROTATED = {blocks.Q: Rotary(blocks.HEADS), blocks.K: Rotary(blocks.KV_HEADS)}
PAIRED_TYPES = ("llama", "mistral", "gemma", "gemma2")
"""The models that rotate neighbouring rows. Qwen and Phi have transformers' order."""
_NORMS = {
    "attention-norm": "sa_norm",
    "mlp-norm": "mlp_norm",
    "attention-output-norm": "sa_scale",
    "mlp-output-norm": "mlp_scale",
}


def _rows(family: kit.Family, is_paired: bool) -> dict[str, Sequence[Row]]:
    linears = [
        Row(f"{own}.*", f"{plain}.*", *([ROTATED[plain]] if is_paired and plain in ROTATED else []))
        for own, plain in LINEARS.items()
    ]
    final = "norm.rms_norm" if family.has("mlp-output-norm") else "norm"
    return {
        "embedding": [Row("tok_embeddings.weight", f"{blocks.EMBEDDING}.weight")],
        "rotary": [],
        "attention": linears[:4],
        "qk-norms": [
            Row(f"{LAYER}.attn.{k}_norm.scale", f"{blocks.ATTENTION}.{k}_norm.weight") for k in "qk"
        ],
        "gated-mlp": linears[4:],
        **{k: [Row(f"{LAYER}.{n}.scale", f"{blocks.NORMS[k]}.weight")] for k, n in _NORMS.items()},
        "final-norm": [Row(f"{final}.scale", f"{blocks.FINAL_NORM}.weight")],
        "head": [Row("output.weight", f"{blocks.HEAD}.weight")],
        **({"zero-centered-norms": [], "scaled-embedding": []} if is_paired else {}),
    }


def variant_for(checkpoint: Checkpoint) -> str:
    """The variant for a model under torchtune's or transformers' names. Only Qwen2 has biases."""
    biases = ("layers.0.attn.q_proj.bias", "model.layers.0.self_attn.q_proj.bias")
    return _QWEN2 if any(name in checkpoint.model for name in biases) else NAME


class TorchtuneNames(kit.Convention):
    name = NAME

    def variants(self, family: kit.Family) -> Mapping[str, Mapping[str, Sequence[Row]]]:
        is_paired = any(kind in PAIRED_TYPES for kind in family.model_types)
        qwen2 = {_QWEN2: _rows(family, is_paired=False)} if "qwen2" in family.model_types else {}
        return {NAME: _rows(family, is_paired), **qwen2}

    def variant(self, checkpoint: Checkpoint, apparent: str) -> str:
        return variant_for(checkpoint) if apparent == NAME else apparent

    def map_values(
        self, family: kit.Family, checkpoint: Checkpoint, source: str, target: str
    ) -> Checkpoint:
        if target in (NAME, _QWEN2) and target != (meant := variant_for(checkpoint)):
            raise kit.OptionError(
                f"torchtune orders this model's rows otherwise. Give -w names={meant}."
            )
        return checkpoint


@kit.hookimpl
def ckptreg_conventions() -> list[kit.Convention]:
    return [TorchtuneNames()]
