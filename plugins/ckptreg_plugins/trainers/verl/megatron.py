"""By default, verl's Megatron back end saves the weights only in transformers' format."""

from collections.abc import Callable, Mapping

from attrs import evolve

from ckptreg import toolkit as kit
from ckptreg.toolkit import Checkpoint, Location, Note, Part, Tensor
from ckptreg_plugins.trainers.verl.table import HF_WEIGHTS, SPLIT

_VOCABULARY = ("embedding.word_embeddings.weight", "output_layer.weight")


def exported_weights(role: Location, variant: str, assets: Part) -> Part | None:
    """The part with the weights, if no `dist_ckpt` has them."""
    home = role / "model" if variant == SPLIT else role
    if (home / "huggingface" / "adapter").is_dir():
        return Part(f"{assets.path}/adapter", "model", "peft")
    index = home / "dist_ckpt" / ".metadata"
    if index.is_file() and _has_weights(home / "dist_ckpt"):
        return None
    return Part(assets.path, "model", "hf", files=HF_WEIGHTS)


def _has_weights(save: Location) -> bool:
    keys = kit.load_dcp(save.unrecorded()).entries
    return not all(
        key.startswith(("optimizer.", "chained_", "rng_state", "common_")) for key in keys
    )


def with_saved_state(
    exported: Checkpoint, read: Callable[[Mapping[str, Tensor]], Checkpoint]
) -> Checkpoint:
    """Add the state that `read` finds for these weights, which it gets in Megatron's form."""
    try:
        mapped = kit.in_convention(exported, "megatron")
        # verl does not pad the vocabulary.
        rows = kit.side_json(exported, "config.json").get("vocab_size")
        weights = {k: t[:rows] if k in _VOCABULARY else t for k, t in mapped.model.items()}
    except (kit.OptionError, kit.UnsupportedError) as error:
        message = f"The optimizer and the scheduler in dist_ckpt cannot be read. {error}"
        return exported.with_notes(Note("dropped", message, about="optimizer"))
    if "lm_head.weight" in exported.aliases:
        weights.pop(_VOCABULARY[1], None)
    saved = read(weights)
    named = kit.in_convention(evolve(saved, side_files=exported.side_files), "hf")
    return evolve(
        exported,
        optimizer=named.optimizer,
        extra=saved.extra,
        comparisons=(*exported.comparisons, *saved.comparisons),
    ).with_notes(*saved.notes)
