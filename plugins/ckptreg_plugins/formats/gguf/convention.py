"""How llama.cpp names and stores the blocks of a model."""

from collections.abc import Mapping, Sequence
from typing import Any

from attrs import frozen

from ckptreg import toolkit as kit
from ckptreg.toolkit import Checkpoint, Config, Note, Rotary, Row, Tensor, blocks
from ckptreg_plugins.formats.gguf import rope
from ckptreg_plugins.formats.gguf.architectures import (
    LLAMA,
    NAME,
    QWEN2_ORDER,
    ROPE_DIVISORS,
    Architecture,
    architecture_of,
    has_usual_heads,
)

_LAYER = "blk.{layer}"
_PROJECTIONS = ("gate", "up", "down")
_NORMS = {
    "attention-norm": f"{_LAYER}.attn_norm",
    "attention-output-norm": f"{_LAYER}.post_attention_norm",
    "mlp-norm": f"{_LAYER}.ffn_norm",
    "mlp-output-norm": f"{_LAYER}.post_ffw_norm",
    "final-norm": "output_norm",
}


@frozen
class Shifted(kit.Op):
    """float32 values plus a number."""

    base: Tensor
    amount: float

    def compute(self, box: kit.Box, values: Any) -> Any:
        return values + self.amount


@frozen
class PlusOne(kit.Operation):
    """Gemma's norms multiply by 1 + weight, which they add in float32. GGUF stores the sum."""

    def to_hf(self, tensors: Sequence[Tensor], config: Config) -> Sequence[Tensor]:
        return [_shifted(tensor.cast("float32"), -1.0) for tensor in tensors]

    def from_hf(self, tensors: Sequence[Tensor], config: Config) -> Sequence[Tensor]:
        return [_shifted(kit.master_of(tensor, "A norm"), 1.0) for tensor in tensors]


def _shifted(tensor: Tensor, amount: float) -> Tensor:
    return Shifted(tensor.dtype, tensor.shape, tensor, amount)


def _rows(architecture: Architecture, is_zero_centered: bool) -> dict[str, list[Row]]:
    """A bias has a row only where the architecture loads one."""
    is_llama = architecture is LLAMA
    leaf = "*" if is_llama else "weight"
    qkv_leaf = "*" if architecture.name == "qwen2" else leaf

    def projection(name: str, module: str, heads: str | None = None) -> Row:
        order = [Rotary(heads)] if is_llama and heads else []
        return Row(f"{_LAYER}.{name}.{qkv_leaf}", f"{module}.{qkv_leaf}", *order)

    def norm(name: str, module: str) -> Row:
        return Row(f"{name}.weight", f"{module}.weight", *([PlusOne()] if is_zero_centered else []))

    return {
        "embedding": [Row("token_embd.weight", f"{blocks.EMBEDDING}.weight")],
        "attention": [
            projection("attn_q", blocks.Q, blocks.HEADS),
            projection("attn_k", blocks.K, blocks.KV_HEADS),
            projection("attn_v", blocks.V),
            Row(f"{_LAYER}.attn_output.{leaf}", f"{blocks.OUT}.{leaf}"),
        ],
        "qk-norms": [
            norm(f"{_LAYER}.attn_{k}_norm", f"{blocks.ATTENTION}.{k}_norm") for k in ("q", "k")
        ],
        "gated-mlp": [
            Row(f"{_LAYER}.ffn_{k}.{leaf}", f"{blocks.MLP}.{k}_proj.{leaf}") for k in _PROJECTIONS
        ],
        "router": [Row(f"{_LAYER}.ffn_gate_inp.weight", f"{blocks.ROUTER}.weight")],
        "experts": [
            Row(f"{_LAYER}.ffn_{k}_exps.weight", f"{blocks.EXPERT}.{k}_proj.weight")
            for k in _PROJECTIONS
        ],
        **{kind: [norm(name, blocks.NORMS[kind])] for kind, name in _NORMS.items()},
        "head": [Row("output.weight", f"{blocks.HEAD}.weight")],
        **{kind: [] for kind in ("rotary", "zero-centered-norms", "scaled-embedding")},
    }


class Gguf(kit.Convention):
    name = NAME

    def variants(self, family: kit.Family) -> Mapping[str, Mapping[str, list[Row]]]:
        return {
            variant: _rows(architecture, family.has("zero-centered-norms"))
            for variant in (NAME, QWEN2_ORDER)
            if (architecture := architecture_of(family, variant))
        }

    def target_variant(self, family: kit.Family, checkpoint: Checkpoint, first: str) -> str:
        config = family.config(checkpoint)
        # llama.cpp's llama computes a Qwen2 too, and with heads of any size.
        is_qwen2 = config.get("model_type") == "qwen2" and has_usual_heads(config)
        return QWEN2_ORDER if is_qwen2 and QWEN2_ORDER in family.tables else first

    def mapping_notes(
        self, family: kit.Family, checkpoint: Checkpoint, source: str, target: str
    ) -> list[Note]:
        if NAME in (source, target) and checkpoint.optimizer and family.has("zero-centered-norms"):
            raise kit.UnsupportedError(
                f"GGUF adds 1 to the norms of {family.name}, and an optimizer cannot follow that. "
                "--drop optimizer maps the weights alone, and loses the optimizer's state."
            )
        if source == NAME and ROPE_DIVISORS in checkpoint.model:
            rope.require_scaling(family.config(checkpoint), checkpoint.model[ROPE_DIVISORS])
        is_shifted = target == NAME and family.has("zero-centered-norms")
        return [Note("info", "1 is added to each norm, in float32.")] if is_shifted else []

    def config_file(
        self, family: kit.Family, name: str, checkpoint: Checkpoint, config: Config
    ) -> tuple[Mapping[str, Any], list[Note]] | None:
        """Under the name of a variant, the settings for the file's header."""
        architecture = architecture_of(family, name) if name in (NAME, QWEN2_ORDER) else None
        if not architecture:
            return None
        from ckptreg_plugins.formats.gguf.settings import header_settings

        return header_settings(architecture, family, checkpoint, config)


@kit.hookimpl
def ckptreg_conventions() -> list[kit.Convention]:
    return [Gguf()]
