"""Naming the optimizer's parameters. safetensors sorts its keys, so the order is the class's."""

import re
from collections.abc import Mapping, Sequence
from itertools import permutations

from ckptreg import toolkit as kit
from ckptreg.toolkit import Checkpoint, Location, Tensor
from ckptreg_plugins.trainers.diffusers.classes import Built, build
from ckptreg_plugins.trainers.diffusers.models import CONFIG, NAME

DISCRIMINATOR = "discriminator"
_ENCODER = "text_encoder"
_UNTRAINED = ("_target", "_teacher")
_MOST_MODELS = 4  # every order of the models is tried
# The spellings of each of an adapter's parts, in the order in which peft adds them to a module.
_LORA_PARTS = (
    r"lora_A|lora\.down|lora_linear_layer\.down",
    r"lora_B|lora\.up|lora_linear_layer\.up",
    r"lora_embedding_A",
    r"lora_embedding_B",
    r"lora_magnitude_vector",
)


def trained_with(own: str, models: Sequence[str]) -> list[str]:
    """The models that may share the optimizer of `own`."""
    if own == DISCRIMINATOR:
        return [own]
    return [k for k in models if k == own or not (k == DISCRIMINATOR or k.endswith(_UNTRAINED))]


def with_names(
    checkpoint: Checkpoint, own: str, saved: Mapping[str, Checkpoint], names: Sequence[str] | None
) -> Checkpoint:
    configs = {model: kit.side_json(each, CONFIG) for model, each in saved.items()}
    built = build(configs) if names is None else "the names are given"
    if isinstance(built, str):
        tensors = {model: each.model for model, each in saved.items()}
        return kit.name_shared_positions(checkpoint, own, tensors, (), NAME, built, names)
    parameters = {model: _parameters(each, built[model]) for model, each in saved.items()}
    trained = [model for model in saved if not model.endswith(_UNTRAINED)]
    return kit.name_shared_positions(checkpoint, own, parameters, _orders(trained), NAME)


def _orders(models: Sequence[str]) -> list[list[str]]:
    """The scripts list the denoiser first, and then the text encoders by their numbers."""
    encoders = sorted(model for model in models if model.startswith(_ENCODER))
    others = [model for model in models if model not in encoders]
    firsts = permutations(others) if len(others) <= _MOST_MODELS else ()
    return [[*first, *encoders] for first in firsts]


def _plain(name: str) -> str:
    """CLIP's text encoder has this segment in some releases of transformers."""
    return name.removeprefix("text_model.")


def _parameters(checkpoint: Checkpoint, built: Built) -> dict[str, Tensor]:
    saved = {_plain(name): name for name in checkpoint.model}
    names = [saved[name] for name in map(_plain, built.parameters) if name in saved]
    return {name: checkpoint.model[name] for name in names}


def with_lora_names(checkpoint: Checkpoint, base: Location | None) -> Checkpoint:
    """An adapter's parameters stand where the module that they adapt has its own."""
    if base is None:
        doubt = "the order is the base model's, and -r base=DIR must give its pipeline"
        return kit.name_positions(checkpoint, (), NAME, doubt)
    components = list(dict.fromkeys(name.partition(".")[0] for name in checkpoint.model))
    built = build({name: (base / name / CONFIG).read_json() for name in components})
    if isinstance(built, str):
        return kit.name_positions(checkpoint, (), NAME, built)
    listed = {name: _in_lora_order(checkpoint, name, built[name]) for name in components}
    apart = [[listed[name] for name in order] for order in _orders(components)]
    joined = [[[name for group in groups for name in group]] for groups in apart]
    return kit.name_positions(checkpoint, [*joined, *apart], NAME)


def _in_lora_order(checkpoint: Checkpoint, component: str, built: Built) -> list[str]:
    places = {_plain(name): at for at, name in enumerate(built.parameters)}
    places |= {name.rpartition(".")[0]: at for name, at in places.items()}
    found = {}
    for name in checkpoint.model:
        head, _, inner = name.partition(".")
        if head != component:
            continue
        parts = (re.split(rf"\.(?:{part})\b", _plain(inner)) for part in _LORA_PARTS)
        modules = ((at, pieces[0]) for at, pieces in enumerate(parts) if len(pieces) > 1)
        rank, module = next(modules, (-1, _plain(inner)))
        if module not in places:
            raise kit.OptionError(f"-r base is another model: its {component} lacks {module}.")
        found[name] = places[module], rank, name.endswith("bias")
    return sorted(found, key=found.__getitem__)
