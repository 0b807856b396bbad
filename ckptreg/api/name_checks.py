"""Whether `from_pretrained` will know a model's names. Those that it does not, it only skips."""

from collections.abc import Collection, Iterator
from contextlib import suppress

from attrs import evolve

from ckptreg.api.conventions import recognise
from ckptreg.architecture.config import CONFIG_FILE, hf_config
from ckptreg.containers.safetensors import load_safetensors
from ckptreg.errors import CkptregError, OptionError, some
from ckptreg.registry import registry
from ckptreg.state.checkpoint import Checkpoint
from ckptreg.state.notes import Note
from ckptreg.storage.location import Location

_WEIGHTS = "model.safetensors"


def with_names_checked(checkpoint: Checkpoint, assets: str | None) -> Checkpoint:
    """Hold the names against the config's architecture, or else the weights beside the assets."""
    config = {**hf_config(checkpoint), **checkpoint.config}
    kind, names = config.get("model_type"), checkpoint.model
    families = [o.item for o in registry().architectures if kind in (o.item.model_types or ())]
    if not families:
        known = _stored_names(Location.of(assets)) if assets and names else ()
        for prefix in _shared_prefixes(names) if known and names.keys().isdisjoint(known) else ():
            if any(name.removeprefix(prefix) in known for name in names):
                return _warned(
                    checkpoint,
                    f"The names are those of the weights in {assets} with {prefix!r} in front. "
                    f"If that is a wrapper's, from_pretrained needs --rename {prefix[:-1]}=.",
                )
        return checkpoint

    def is_known(old: str, new: str) -> bool:
        model = {new + name.removeprefix(old): tensor for name, tensor in names.items()}
        found = recognise(evolve(checkpoint, model=model))
        return bool(found and found[0] in families)

    # transformers adds `model.` itself, and quantized weights have names of their own.
    if not names or "quantization_config" in config or is_known("", "") or is_known("", "model."):
        return checkpoint
    for prefix in _shared_prefixes(names):
        if is_known(prefix, ""):
            raise OptionError(
                f"The names are {kind}'s with {prefix!r} in front, so from_pretrained would load "
                f"none of them. Add --rename {prefix[:-1]}=, or keep them with -w names=keep."
            )
    return _warned(
        checkpoint,
        f"{CONFIG_FILE} is for {kind}, and the names ({some(names, 3)}) are mostly not that "
        "model's: from_pretrained will skip them. Use --rename, or give the right -w assets=DIR.",
    )


def _warned(checkpoint: Checkpoint, message: str) -> Checkpoint:
    return evolve(checkpoint, notes=(*checkpoint.notes, Note("warning", message)))


def _shared_prefixes(names: Collection[str]) -> Iterator[str]:
    """The modules that hold every one of `names`, outermost first."""
    prefix = ""
    for module in next(iter(names)).split(".")[:-1]:
        prefix += f"{module}."
        if all(name.startswith(prefix) for name in names):
            yield prefix


def _stored_names(folder: Location) -> Collection[str]:
    """The names of a model folder's weights. They are only a hint, so they may be unreadable."""
    with suppress(CkptregError, KeyError, TypeError):
        if (index := folder / f"{_WEIGHTS}.index.json").is_file():
            return set(index.read_json()["weight_map"])
        if (file := folder / _WEIGHTS).is_file():
            return load_safetensors(file.open())[0].keys()
    return ()
