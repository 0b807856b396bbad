"""Check weights against the config. `from_pretrained` skips unknown names without failing."""

import re
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from typing import Any, Literal

from attrs import evolve

from ckptreg.checkpoint import Checkpoint
from ckptreg.errors import CkptregError, OptionError, some
from ckptreg.models.architecture import HF, Architecture
from ckptreg.models.config import CONFIG_FILE, HEAD, has_lm_head, hf_config
from ckptreg.models.model import Model
from ckptreg.models.shapes import absent, measured
from ckptreg.notes import Note
from ckptreg.pipeline.other_models.asking import LoadingInfo, loading_info, shapes_of
from ckptreg.pipeline.other_models.mapping import (
    Described,
    is_quantized,
    settings_of,
    states_quantization,
)
from ckptreg.reading.detection import for_weights
from ckptreg.reading.opening import open_checkpoint
from ckptreg.recognition import model_of
from ckptreg.registry import registry
from ckptreg.storage.location import Location
from ckptreg.tensor import Shape

KEEP_ANYWAY = "-w names=keep writes them as they are, for a loader of your own."
_LAYER = re.compile(r"(.*?\.\d+\.).*weight", re.S)


def notes_for_hf(model: Model, assets: str | None) -> list[Note]:
    """Raise `OptionError` if the weights are known not to load. The model has its final names."""
    checkpoint = model.checkpoint
    config = settings_of(checkpoint)
    if not checkpoint.model:
        return []
    if not states_quantization(checkpoint):
        return _check(model, config, assets)
    if is_quantized(checkpoint):
        return _check_quantized(checkpoint, config)
    message = f"{CONFIG_FILE} has a quantization_config, and no weight is quantized."
    return [*_check(model, config, assets), Note("warning", message)]


def notes_for_loaded(model: Model, source: Checkpoint) -> list[Note]:
    """Raise `OptionError` if transformers, asked about `source`, found that it does not load."""
    found = model.family.description.loading if isinstance(model.family, Described) else None
    return (
        _against_transformers(found, source.model, "auto_map" in settings_of(source))
        if found
        else []
    )


def is_like_assets(checkpoint: Checkpoint, assets: str | None) -> bool:
    """Whether the config, names and shapes are those of the model in `assets`, which loads."""
    if not assets or settings_of(checkpoint) != _config_in(assets):
        return False
    return _shapes_in(assets) == shapes_of(checkpoint)


def _check_quantized(checkpoint: Checkpoint, config: Mapping[str, Any]) -> list[Note]:
    """Refuse only if no name is known. Schemes rename the codes, but not norms and embeddings."""
    shapes = shapes_of(checkpoint)
    result = loading_info(config, shapes) if isinstance(config.get("model_type"), str) else None
    if isinstance(result, LoadingInfo) and len(result.unexpected) == len(shapes):
        return _against_transformers(result, shapes, "auto_map" in config)
    return [_unchecked("the model is quantized")]


def _check(model: Model, config: Mapping[str, Any], assets: str | None) -> list[Note]:
    kind, names = config.get("model_type"), model.checkpoint.model
    family, convention = model.identity()
    if isinstance(family, Described) and family.description.loading:
        return notes_for_loaded(model, model.checkpoint)
    if family and convention == HF and kind in (None, *family.model_types) and has_lm_head(config):
        return _against_family(model, family, "auto_map" in config)
    if not isinstance(kind, str):
        return []  # the writer asks for a config
    _require_family_names(model, kind, "auto_map" in config)

    if is_like_assets(model.checkpoint, assets):
        return []
    shapes = shapes_of(model.checkpoint)
    result = loading_info(config, shapes)
    if isinstance(result, LoadingInfo):
        return _against_transformers(result, names, "auto_map" in config)
    return [*_against_assets(shapes, assets), _unchecked(result)]


def _against_family(model: Model, family: Architecture, own_code: bool) -> list[Note]:
    """Refuse missing and unknown weights, of which mapping has warned, if they change the model."""
    if not family.weights:
        return []
    checkpoint, weights, unknown = model.checkpoint, model.checkpoint.model, model.unknown_names()
    missing = list(absent(family, measured(family, model.config, weights), weights))
    optional = family.optional_weights(checkpoint) if hf_config(checkpoint) else {}
    unknown += [name for name, wanted in optional.items() if not wanted and name in weights]
    # A reward model or a classifier has a smaller head of its own in place of the vocabulary's.
    largest = max(tensor.numel for tensor in weights.values())
    if missing == [HEAD] and all(weights[name].numel < largest / 2 for name in unknown):
        missing = []
    if fault := _fault(f"the config's {family.name}", weights, missing, unknown):
        return _refusal(fault, own_code)
    lacking = some(name for name, wanted in optional.items() if wanted and name not in weights)
    message = f"The model lacks {lacking}, which its {CONFIG_FILE} calls for."
    return [Note("warning", message)] if lacking else []


def _require_family_names(model: Model, kind: str, own_code: bool) -> None:
    """Refuse names that are not those of the family whose `model_type` the config states."""
    checkpoint = model.checkpoint
    # transformers loads the later families under further names, and is asked about those.
    offers = [offer for offer in registry().architectures if not offer.gives_way]
    families = [offer.item for offer in offers if kind in (offer.item.model_types or ())]

    def is_known(old: str, new: str) -> bool:
        renamed = {new + k.removeprefix(old): tensor for k, tensor in checkpoint.model.items()}
        return model_of(evolve(checkpoint, model=renamed)).family in families

    # transformers adds `model.` itself.
    if not families or own_code or model.family in families or is_known("", "model."):
        return
    if wrapped := [name for name in checkpoint.model if ".base_layer." in name]:
        raise OptionError(
            f"The model has LoRA adapters around its weights ({some(wrapped, 3)}), so "
            "from_pretrained would not load them. --merge-lora adds the adapters to the weights, "
            "and --to peft writes them alone."
        )
    if all(".lora_" in name for name in checkpoint.model):
        raise OptionError("The source has only a LoRA adapter, and no base. --to peft writes it.")
    for prefix in _shared_prefixes(checkpoint.model):
        if is_known(prefix, ""):
            raise OptionError(
                f"The names are {kind}'s with {prefix!r} in front, so from_pretrained would load "
                f"none of them. Add --rename {prefix[:-1]}=, which takes that off."
            )
    raise OptionError(
        f"{CONFIG_FILE} is for {kind}, and the names ({some(checkpoint.model, 3)}) are mostly not "
        f"that model's, so from_pretrained would start its weights at random. {KEEP_ANYWAY}"
    )


def _against_transformers(
    result: LoadingInfo, names: Collection[str], own_code: bool
) -> list[Note]:
    model = f"transformers' {result.model_class}"
    if result.error:
        return _refusal(f"{model} fails to load these weights ({result.error}).", own_code)
    if result.misshapen:
        return _refusal(f"{model} needs other shapes: {some(result.misshapen, 3)}.", own_code)
    if fault := _fault(model, names, result.missing, result.unexpected):
        if result.prefix:
            fault += f" They load with --rename {result.prefix}=."
        return _refusal(fault, own_code)
    notes = []
    if result.missing:
        message = f"The model lacks {some(result.missing)}: {model} starts them at random."
        notes.append(Note("warning", message))
    if result.unexpected:
        # A spare head or pooler is usual in published models. Whole spare layers are not.
        kind: Literal["info", "warning"] = (
            "warning" if any(map(_LAYER.fullmatch, result.unexpected)) else "info"
        )
        notes.append(Note(kind, f"{model} has no {some(result.unexpected)}, and ignores them."))
    if result.stated_class:
        message = (
            f"{CONFIG_FILE} names {result.stated_class}, and the weights have another head. "
            f"Load them with that head's class and settings: they fit {model}, for one."
        )
        notes.append(Note("warning", message))
    return notes


def _fault(
    model: str, names: Collection[str], missing: Collection[str], unknown: Collection[str]
) -> str | None:
    """Say why the output would load as another model. Missing weights alone are no such reason."""
    if missing and unknown:
        return (
            f"from_pretrained would start {len(missing)} weights of {model} at random "
            f"({some(missing, 3)}), and ignore {len(unknown)} of these ({some(unknown, 3)})."
        )
    known = {*names} - {*unknown}
    layers = {match[1] for name in known if (match := _LAYER.fullmatch(name))}
    inner = [k for k in unknown if (match := _LAYER.fullmatch(k)) and match[1] in layers]
    # A `bias` with no weight beside it is the causal mask that older models saved.
    inner += [k for k in unknown if k.endswith(".bias") and f"{k[:-4]}weight" in known]
    if inner:
        return (
            f"The layers of {model} have no {some(inner, 3)}, so from_pretrained would ignore "
            "them and compute something else."
        )
    return None


def _refusal(fault: str, own_code: bool) -> list[Note]:
    if own_code:
        return [Note("warning", f"{fault} The model's own code may take them: it is never run.")]
    raise OptionError(
        f"{fault} If the config is another model's, give the right one with -w assets=DIR. "
        + KEEP_ANYWAY
    )


def _against_assets(shapes: Mapping[str, Shape], assets: str | None) -> list[Note]:
    """Compare names with the weights beside the config. A loader may know others, so only warn."""
    base = _shapes_in(assets) if assets else {}
    if not base or 2 * len(shapes.keys() & base.keys()) > len(base):
        return []
    for prefix in _shared_prefixes(shapes):
        if any(name.removeprefix(prefix) in base for name in shapes):
            message = (
                f"The names are those of the weights in {assets} with {prefix!r} in front. "
                f"If that is a wrapper's, from_pretrained needs --rename {prefix[:-1]}=."
            )
            return [Note("warning", message)]
    lacking = some((name for name in base if name not in shapes), 3)
    message = f"The model lacks most of the weights in {assets} ({lacking}), and may not load."
    return [Note("warning", message)]


def _unchecked(reason: str) -> Note:
    return Note("info", f"ckptreg cannot tell whether from_pretrained takes the names: {reason}.")


def _shared_prefixes(names: Collection[str]) -> Iterator[str]:
    """The modules that hold every one of `names`, outermost first."""
    prefix = ""
    for module in next(iter(names)).split(".")[:-1]:
        prefix += f"{module}."
        if all(name.startswith(prefix) for name in names):
            yield prefix


def _shapes_in(assets: str) -> dict[str, Shape]:
    with suppress(CkptregError):  # the folder need not have weights
        return dict(shapes_of(open_checkpoint(Location.of(assets), suffices=for_weights)))
    return {}


def _config_in(assets: str) -> Any:
    file = Location.of(assets) / CONFIG_FILE
    return file.read_json() if file.is_file() else None
