"""nanotron's names for its Llama and Qwen2, with the settings in `model_config.json`."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from attrs import evolve

from ckptreg import toolkit as kit
from ckptreg.toolkit import Checkpoint, Fuse, Note, Rotary, Row, blocks

NAME, _INTERLEAVED = "nanotron", "nanotron-interleaved"
FILE = "model_config.json"

_EMBEDDING = "model.token_position_embeddings.pp_block.token_embedding.weight"
_HEAD = "model.lm_head.pp_block.weight"
_LAYER = "model.decoder.{layer}.pp_block"
_HEADS = blocks.HEADS, blocks.KV_HEADS
_SHARED: tuple[str, ...] = (
    *_HEADS,
    blocks.HIDDEN,
    blocks.VOCABULARY,
    "intermediate_size",
    "num_hidden_layers",
)
_SHARED += ("hidden_act", "rms_norm_eps", "rope_theta", "max_position_embeddings")
_SHARED += ("tie_word_embeddings", "bos_token_id", "eos_token_id", "pad_token_id")
# Settings that change the outputs, and that transformers' Llama lacks.
_UNUSUAL: tuple[str, ...] = (
    "no_rope_layer",
    "rope_seq_len_interpolation_factor",
    "sliding_window_size",
)
_UNUSUAL += ("flex_attention_mask", "moe_config")


def _rows(*rotary: Rotary) -> dict[str, list[Row]]:
    qkv = [f"{name}.*" for name in (blocks.Q, blocks.K, blocks.V)]
    norms = {"attention-norm": "input_layernorm", "mlp-norm": "post_attention_layernorm"}
    return {
        "embedding": [Row(_EMBEDDING, f"{blocks.EMBEDDING}.weight")],
        "rotary": [],
        "attention": [
            Row(f"{_LAYER}.attn.qkv_proj.*", qkv, Fuse((*_HEADS, blocks.KV_HEADS)), *rotary),
            Row(f"{_LAYER}.attn.o_proj.*", f"{blocks.OUT}.*"),
        ],
        "gated-mlp": [
            Row(f"{_LAYER}.mlp.gate_up_proj.*", blocks.gate_and_up(blocks.MLP), Fuse((1, 1))),
            Row(f"{_LAYER}.mlp.down_proj.*", f"{blocks.MLP}.down_proj.*"),
        ],
        **{k: [Row(f"{_LAYER}.{name}.*", f"{blocks.NORMS[k]}.*")] for k, name in norms.items()},
        "final-norm": [Row("model.final_layer_norm.pp_block.*", f"{blocks.FINAL_NORM}.*")],
        "head": [Row(_HEAD, f"{blocks.HEAD}.weight")],
    }


def _saved(checkpoint: Checkpoint) -> dict[str, Any]:
    """The model's settings. Other libraries have a file of the same name."""
    return kit.side_json(checkpoint, FILE) if _EMBEDDING in checkpoint.model else {}


def _variant(saved: Mapping[str, Any]) -> str:
    # Until the setting was added, every model rotated neighbouring rows.
    return _INTERLEAVED if saved.get("rope_interleaved", True) else NAME


def with_stated_form(checkpoint: Checkpoint) -> Checkpoint:
    """Add the row order and the tied head, which only the settings show."""
    if not (saved := _saved(checkpoint)):
        return checkpoint
    model, aliases = dict(checkpoint.model), {}
    if saved.get("tie_word_embeddings") and _HEAD not in model:
        model[_HEAD], aliases[_HEAD] = model[_EMBEDDING], _EMBEDDING
    return evolve(checkpoint, model=model, aliases=aliases, convention=_variant(saved))


class NanotronNames(kit.Convention):
    name = NAME

    def variants(self, family: kit.Family) -> Mapping[str, Mapping[str, Sequence[Row]]]:
        return {NAME: _rows(), _INTERLEAVED: _rows(Rotary(*_HEADS, None))}

    def variant(self, checkpoint: Checkpoint, apparent: str) -> str:
        saved = _saved(checkpoint) if apparent == NAME else {}
        return _variant(saved) if saved else apparent

    def settings(self, family: kit.Family, checkpoint: Checkpoint) -> Mapping[str, Any]:
        if not (saved := _saved(checkpoint)):
            return {}
        settings = {key: saved[key] for key in _SHARED if saved.get(key) is not None}
        return {"rope_theta": 10000.0, blocks.KV_HEADS: saved.get(blocks.HEADS), **settings}

    def restate(
        self, checkpoint: Checkpoint, settings: Mapping[str, Any], layers: Sequence[int]
    ) -> Checkpoint:
        saved = _saved(checkpoint)
        changed = {key: value for key, value in settings.items() if key in saved}
        return kit.with_side_json(checkpoint, FILE, saved | changed) if changed else checkpoint

    def mapping_notes(
        self, family: kit.Family, checkpoint: Checkpoint, source: str, target: str
    ) -> Iterator[Note]:
        if source not in (NAME, _INTERLEAVED):
            return
        if not (saved := _saved(checkpoint)) and not checkpoint.convention:
            raise kit.OptionError(
                f"Without {FILE}, nanotron's names do not show the order of the rows. Give "
                f"-w source_names={NAME} for a run with rope_interleaved false, and otherwise "
                f"-w source_names={_INTERLEAVED}."
            )
        if unusual := [key for key in _UNUSUAL if saved.get(key)]:
            raise kit.cannot_express(f"The family {family.name}", unusual)
        if saved.get("rope_scaling"):
            message = f"{FILE} has a rope_scaling, which nanotron never applies. It is left out."
            yield Note("warning", message)


@kit.hookimpl
def ckptreg_conventions() -> list[kit.Convention]:
    return [NanotronNames()]
