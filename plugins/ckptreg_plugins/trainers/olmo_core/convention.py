"""OLMo-core's names, for its dense models: OLMo 2 and 3, Llama, Qwen3 and Gemma 3."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from attrs import evolve

from ckptreg import toolkit as kit
from ckptreg.toolkit import Checkpoint, Fuse, Note, Rotary, Row, blocks
from ckptreg_plugins.trainers.olmo_core import settings
from ckptreg_plugins.trainers.olmo_core.settings import restated

VARIANTS = NAME, _FUSED, _COMPLEX = "olmo-core", "olmo-core-fused", "olmo-core-complex"
_EMBEDDING, _HEAD = "embeddings.weight", "lm_head.w_out.weight"
_BLOCK = "blocks.{layer}"
_ATTENTION = f"{_BLOCK}.attention"
_QKV = [f"{name}.*" for name in (blocks.Q, blocks.K, blocks.V)]
_MLP = {"w1": "gate_proj", "w2": "down_proj", "w3": "up_proj"}
_BEFORE = {"attention-norm": "attention_norm", "mlp-norm": "feed_forward_norm"}
_AFTER = {"attention-output-norm": "attention_norm", "mlp-output-norm": "feed_forward_norm"}
_AROUND = {**_BEFORE, **{kind: f"post_{name}" for kind, name in _AFTER.items()}}
_NORMS = {"default": _BEFORE, "reordered_norm": _AFTER, "peri_norm": _AROUND}


def _rows(family: kit.Family, qkv: Sequence[Row]) -> dict[str, Sequence[Row]]:
    is_gemma3 = family.has("zero-centered-norms") and family.has("qk-norms")

    def norm(name: str, plain: str) -> Row:
        return Row(f"{name}.*", f"{plain}.*", offset=-1 if is_gemma3 else 0)

    qk_norms = [norm(f"{_ATTENTION}.{k}_norm", f"{blocks.ATTENTION}.{k}_norm") for k in "qk"]
    norms = _NORMS[settings.block_of(family)]
    return {
        "embedding": [Row(_EMBEDDING, f"{blocks.EMBEDDING}.weight")],
        "rotary": [],
        "attention": [*qkv, Row(f"{_ATTENTION}.w_out.*", f"{blocks.OUT}.*")],
        "qk-norms": qk_norms,
        "wide-qk-norms": qk_norms,
        "gated-mlp": [
            Row(f"{_BLOCK}.feed_forward.{ours}.*", f"{blocks.MLP}.{plain}.*")
            for ours, plain in _MLP.items()
        ],
        **{kind: [norm(f"{_BLOCK}.{name}", blocks.NORMS[kind])] for kind, name in norms.items()},
        "final-norm": [norm("lm_head.norm", blocks.FINAL_NORM)],
        "head": [Row(_HEAD, f"{blocks.HEAD}.weight")],
        **({"zero-centered-norms": [], "scaled-embedding": []} if is_gemma3 else {}),
    }


def _is_ours(checkpoint: Checkpoint) -> bool:
    return _EMBEDDING in checkpoint.model and settings.FILE in checkpoint.side_files


def with_stated_tie(checkpoint: Checkpoint) -> Checkpoint:
    """Declare the tie that the settings state. The files have the weight under both names."""
    is_tied = settings.saved_model(checkpoint).get("tie_word_embeddings")
    if not (is_tied and {_EMBEDDING, _HEAD} <= checkpoint.model.keys()):
        return checkpoint
    return evolve(checkpoint, aliases={**checkpoint.aliases, _HEAD: _EMBEDDING})


class OlmoCoreNames(kit.Convention):
    name = NAME

    def variants(self, family: kit.Family) -> Mapping[str, Mapping[str, Sequence[Row]]]:
        q, k, v = (
            Row(f"{_ATTENTION}.w_{own}.*", plain) for own, plain in zip("qkv", _QKV, strict=True)
        )
        heads = blocks.HEADS, blocks.KV_HEADS
        fused = Row(f"{_ATTENTION}.w_qkv.*", _QKV, Fuse((*heads, heads[1])))
        variants = {NAME: _rows(family, [q, k, v]), _FUSED: _rows(family, [fused])}
        if family.has("qk-norms") or family.has("wide-qk-norms"):
            return variants
        paired = [
            Row(row.name, row.weights, Rotary(count))
            for row, count in zip((q, k), heads, strict=True)
        ]
        return {**variants, _COMPLEX: _rows(family, [*paired, v])}

    def variant(self, checkpoint: Checkpoint, apparent: str) -> str:
        is_complex = apparent == NAME and _is_ours(checkpoint) and settings.is_complex(checkpoint)
        return _COMPLEX if is_complex else apparent

    def misfit(self, family: kit.Family, checkpoint: Checkpoint) -> int | None:
        # OLMo 2 and Qwen3 have the same names, and only the first has a norm across the heads.
        norm, output = (
            checkpoint.model.get(f"blocks.0.attention.{k}.weight") for k in ("q_norm", "w_out")
        )
        if norm is not None and output is not None:
            is_wide = norm.shape == output.shape[1:]
            if family.has("qk-norms" if is_wide else "wide-qk-norms") and not _is_ours(checkpoint):
                return 1
        return len(settings.read(family, checkpoint)[1]) if _is_ours(checkpoint) else 0

    def settings(self, family: kit.Family, checkpoint: Checkpoint) -> Mapping[str, Any]:
        return settings.read(family, checkpoint)[0] if _is_ours(checkpoint) else {}

    def restate(
        self, checkpoint: Checkpoint, settings: Mapping[str, Any], layers: Sequence[int]
    ) -> Checkpoint:
        return restated(checkpoint, settings, layers)

    def mapping_notes(
        self, family: kit.Family, checkpoint: Checkpoint, source: str, target: str
    ) -> Iterator[Note]:
        if source in VARIANTS and _is_ours(checkpoint):
            lacking = settings.read(family, checkpoint)[1]
            if source == _FUSED and settings.is_complex(checkpoint):
                lacking.append("complex rotary positions on a fused projection")
            if lacking:
                raise kit.cannot_express(f"The family {family.name}", lacking)
        if target in VARIANTS:
            message = (
                f"The job's TransformerConfig must describe the same model, with the block "
                f"{settings.block_of(family)}. OLMo-core does not read it from the checkpoint."
            )
            yield Note("info", message)

    def map_values(
        self, family: kit.Family, checkpoint: Checkpoint, source: str, target: str
    ) -> Checkpoint:
        biases = [f"{k}.bias".format(layer=0) in checkpoint.model for k in (blocks.Q, blocks.OUT)]
        if target in VARIANTS and any(biases) != all(biases):
            raise kit.cannot_express("OLMo-core", ["biases on only some attention projections"])
        return checkpoint


@kit.hookimpl
def ckptreg_conventions() -> list[kit.Convention]:
    return [OlmoCoreNames()]
