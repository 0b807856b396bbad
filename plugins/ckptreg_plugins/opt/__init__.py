"""`opt`: the OPT family, under metaseq's names and Hugging Face's."""

from collections.abc import Sequence

from ckptreg import toolkit as kit
from ckptreg.toolkit import Checkpoint, Rule
from ckptreg_plugins.opt import config, splits

_METASEQ_ONLY = (
    "decoder.version",
    "decoder.layer_norm.weight",
    "decoder.output_projection.weight",
    "decoder.project_in_dim.weight",
    "decoder.layers.0.self_attn.qkv_proj.weight",
)


class Opt(kit.Architecture):
    name = "opt"

    def convention(self, checkpoint: Checkpoint) -> str | None:
        model = checkpoint.model
        prefix = "model." if "model.decoder.embed_tokens.weight" in model else ""
        marks = ("decoder.embed_tokens.weight", "decoder.layers.0.fc1.weight")
        # BART's and Whisper's decoders have the same names, and cross-attention besides.
        if not all(prefix + mark in model for mark in marks) or any("encoder" in k for k in model):
            return None
        return "metaseq" if any(name in model for name in _METASEQ_ONLY) else "hf"

    def split_rules(self, checkpoint: Checkpoint, convention: str) -> Sequence[Rule]:
        return splits.rules(config.attention_heads(checkpoint))


@kit.hookimpl
def ckptreg_architectures() -> list[kit.Architecture]:
    return [Opt()]
