"""Between torchtune's LoRA adapters and peft's, with their optimizer state."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from attrs import evolve

from ckptreg import toolkit as kit
from ckptreg.toolkit import Checkpoint, Config, Tensor, blocks
from ckptreg_plugins.trainers.torchtune.convention import LINEARS, PAIRED_TYPES, ROTATED

CONFIG = "adapter_config.json"
_TYPES = (*PAIRED_TYPES, "qwen2", "qwen3")  # transformers fuses the projections of Phi
# In the order of a module's parameters. DoRA alone has a magnitude.
_PARTS = {
    "magnitude": "lora_magnitude_vector",
    "lora_a.weight": "lora_A.weight",
    "lora_b.weight": "lora_B.weight",
}
_PREFIX = "base_model.model."
_RUNNING_NAME = re.compile(
    r"(?<=lora_magnitude_vector)(\.default)?\.weight|(?<=lora_[AB])\.default"
)


def is_adapter(checkpoint: Checkpoint) -> bool:
    return any(".lora_" in name for name in checkpoint.model)


def is_known(checkpoint: Checkpoint) -> bool:
    return kit.side_json(checkpoint, "config.json").get("model_type") in _TYPES


def saved_name(name: str) -> str:
    """The name in peft's file for a name of a running PeftModel."""
    return _RUNNING_NAME.sub("", name)


def _config(checkpoint: Checkpoint) -> Config:
    saved = kit.side_json(checkpoint, "config.json")
    config = Config({key: value for key, value in saved.items() if value is not None})
    return Config({blocks.KV_HEADS: config[blocks.HEADS], **config})


def _modules(config: Config) -> Iterator[tuple[str, str, int]]:
    """Each module with parameters: both its names, and how many frozen parameters it has.

    The names are empty for modules that take no adapter.
    """
    kind = config["model_type"]
    yield "", "", 1
    for layer in config.layers:
        for own, plain in LINEARS.items():
            has_bias = kind == "qwen2" and plain in (blocks.Q, blocks.K, blocks.V)
            yield own.format(layer=layer), plain.format(layer=layer), 1 + has_bias
            if kind == "qwen3" and plain == blocks.OUT:
                yield "", "", 2
        yield "", "", 4 if kind == "gemma2" else 2
    yield "", "", 1
    if not config.get("tie_word_embeddings", kind.startswith("gemma")):
        yield "output", blocks.HEAD, 1


def peft_names(checkpoint: Checkpoint) -> dict[str, str]:
    """peft's name for each tensor that an adapter of this model can have."""
    return {
        f"{own}.{part}": f"{_PREFIX}{plain}.{theirs}"
        for own, plain, _ in _modules(_config(checkpoint))
        for part, theirs in _PARTS.items()
        if own
    }


def positions(checkpoint: Checkpoint) -> list[str]:
    """The recipe's parameters, for an adapter under torchtune's names. The base's get a number."""
    order: list[str] = []
    for own, _, frozen in _modules(_config(checkpoint)):
        order += map(str, range(len(order), len(order) + frozen))
        order += (name for part in _PARTS if (name := f"{own}.{part}") in checkpoint.model)
    return order


def to_peft(checkpoint: Checkpoint) -> Checkpoint:
    settings = kit.side_json(checkpoint, CONFIG)
    if settings and any(name.endswith(".magnitude") for name in checkpoint.model):
        # torchtune leaves this out, and peft would then ignore the magnitudes.
        checkpoint = kit.with_side_json(checkpoint, CONFIG, {**settings, "use_dora": True})
    renamed = kit.rename_parameters(checkpoint, peft_names(checkpoint))
    return _reordered(renamed, lambda rotary: rotary.to_hf)


def from_peft(checkpoint: Checkpoint) -> Checkpoint:
    names = {theirs: own for own, theirs in peft_names(checkpoint).items()}
    return kit.rename_parameters(_reordered(checkpoint, lambda rotary: rotary.from_hf), names)


def _reordered(
    checkpoint: Checkpoint,
    direction: Callable[[kit.Rotary], Callable[[Sequence[Tensor], Config], Sequence[Tensor]]],
) -> Checkpoint:
    """Reorder the tensors that have a row for each row of the queries or the keys."""
    config, optimizer = _config(checkpoint), checkpoint.optimizer
    model = dict(checkpoint.model)
    state: dict[Any, Mapping[str, Any]] = dict(optimizer.state) if optimizer else {}
    for module, rotary in ROTATED.items() if config["model_type"] in PAIRED_TYPES else ():
        pattern = rf".*\.{module.rpartition('.')[2]}\.lora_(B\.weight|magnitude_vector)"
        for name in (name for name in checkpoint.model if re.fullmatch(pattern, name)):
            slots = {
                k: v for k, v in state.get(name, {}).items() if isinstance(v, Tensor) and v.ndim
            }
            if odd := [k for k, tensor in slots.items() if tensor.shape != model[name].shape]:
                raise kit.UnsupportedError(
                    f"The rows of {name} cannot be reordered in {kit.some(odd)}."
                )
            with kit.parsing("config.json", f"the settings of a model with {name}"):
                model[name] = direction(rotary)([model[name]], config)[0]
            if slots:
                moved = {k: direction(rotary)([tensor], config)[0] for k, tensor in slots.items()}
                state[name] = {**state[name], **moved}
    return evolve(checkpoint, model=model, optimizer=optimizer and evolve(optimizer, state=state))
