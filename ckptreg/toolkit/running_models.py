"""A model as a running job has it: under its own names, and in the order of `named_parameters`."""

import os
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from importlib import import_module
from typing import Any

from attrs import evolve, frozen

from ckptreg.checkpoint import Checkpoint
from ckptreg.checkpoint.key_order import order_is_evidence
from ckptreg.contract import Target
from ckptreg.errors import CkptregError, DamagedError
from ckptreg.models.architecture import HF, RUNNING
from ckptreg.models.config import CONFIG_FILE, hf_config
from ckptreg.models.conventions import with_convention
from ckptreg.models.model import Model
from ckptreg.pipeline.other_models.asking import parameters_of, shapes_of
from ckptreg.pipeline.other_models.mapping import in_form
from ckptreg.recognition import model_of, other_type
from ckptreg.storage.location import Location
from ckptreg.toolkit.families import config_file
from ckptreg.transforms.lora.keys import SAVED, adapter_keys, plain_name
from ckptreg.transforms.lora.settings import ADAPTER_CONFIG

# The order in which peft adds its parameters to a module, after the module's own.
_ADAPTER_PARTS = ("lora_A", "lora_B", "lora_embedding_A", "lora_embedding_B")


@frozen
class RunningModel:
    """A checkpoint as the training job's model has it, with its parameters in order."""

    checkpoint: Checkpoint
    """The checkpoint, with the running model's names if the files have others."""
    parameters: Sequence[str] = ()
    """Its parameters, in order. Empty if the order is not known."""
    layer_norms: Collection[str] = ()
    """Those that belong to an `nn.LayerNorm`."""
    doubt: str | None = None
    """Why the order is not known."""


def running_model(
    checkpoint: Checkpoint, base_config: Location | None = None, target: Target | None = None
) -> RunningModel:
    """Ask transformers for the order of the model's parameters, or else take that of its keys.

    `base_config` serves an adapter without a config. With a `target`, a family may make the config.
    """
    config = running_config(checkpoint, target)
    if base_config and not config:
        config = base_config.unrecorded().read_json()
        if not isinstance(config, dict):
            raise DamagedError(f"{base_config} is not a JSON object.")
    is_adapter = ADAPTER_CONFIG in checkpoint.side_files
    if "model_type" in config:
        shapes = {plain_name(name): shape for name, shape in shapes_of(checkpoint).items()}
        answer = parameters_of(
            {k: v for k, v in config.items() if k != "quantization_config"}, shapes
        )
    elif is_adapter:
        answer = f"the order is the base model's, whose {CONFIG_FILE} was not found"
    else:
        answer = f"there is no {CONFIG_FILE} from which transformers could build the model"
    if isinstance(answer, str):
        return _by_keys(checkpoint, answer)
    names, norms = answer
    if is_adapter or any(".lora_" in name for name in checkpoint.model):
        return _with_adapter(checkpoint, names, norms)
    checkpoint = checkpoint if checkpoint.model.keys() >= set(names) else _as_run(checkpoint)
    if 2 * len(checkpoint.model.keys() & set(names)) <= len(names):
        return _by_keys(checkpoint, f"the names are not those of the model in {CONFIG_FILE}")
    first = [checkpoint.aliases.get(name, name) for name in names]
    return RunningModel(checkpoint, tuple(dict.fromkeys(first)), norms)


def running_config(checkpoint: Checkpoint, target: Target | None = None) -> Mapping[str, Any]:
    """The model's `config.json`: the source's, or one that its family makes. Empty if neither."""
    if (saved := hf_config(checkpoint)) or not target:
        return saved
    with suppress(CkptregError):
        if made := config_file(checkpoint, CONFIG_FILE, target):
            return made[0]
    return {}


def local_config(name: str) -> Location | None:
    """The config of a model that is a folder on this machine, or is in the Hugging Face cache."""
    if os.path.isfile(path := os.path.join(name, CONFIG_FILE)) and name:
        return Location.of(os.path.abspath(path))
    with suppress(ImportError, ValueError):
        cached = import_module("huggingface_hub").try_to_load_from_cache(name, CONFIG_FILE)
        return Location.of(cached) if isinstance(cached, str) else None
    return None


def _by_keys(checkpoint: Checkpoint, doubt: str) -> RunningModel:
    if not order_is_evidence(checkpoint):
        return RunningModel(checkpoint, doubt=doubt)
    roles = checkpoint.find_roles()
    names = [name for name, role in roles.items() if role.kind != "buffer"]
    # Of torch's modules, only a norm has a weight with one dim.
    norms = [k for k in names if checkpoint.model[k].ndim == 1 and k.endswith(".weight")]
    return RunningModel(checkpoint, names, norms)


def _as_run(checkpoint: Checkpoint) -> Checkpoint:
    """Map the names that `save_pretrained` gave. An optimizer has the running model's already."""
    optimizer = checkpoint.optimizer
    aside = optimizer if optimizer and not checkpoint.model.keys() >= set(optimizer.keys) else None
    model = model_of(evolve(checkpoint, optimizer=None) if aside else checkpoint)
    mapped: Model | str = model
    if other_type(model):
        mapped = in_form(model, RUNNING, HF)
    elif model.family and model.has_tables and model.convention == HF:
        mapped = with_convention(model, RUNNING) if RUNNING in model.family.tables else model
    if isinstance(mapped, str):
        return checkpoint
    return evolve(mapped.checkpoint, optimizer=aside or mapped.checkpoint.optimizer)


def _with_adapter(
    checkpoint: Checkpoint, base: Sequence[str], norms: Collection[str]
) -> RunningModel:
    """An adapter's parameters stand where the module that they adapt has its own."""
    places = {name: at for at, name in enumerate(base)}
    places |= {name.rpartition(".")[0]: at for name, at in places.items()}
    keys, found = adapter_keys(checkpoint.model), {}
    for name in checkpoint.model:
        key = keys.get(name)
        if key is None or key.part == SAVED:
            own, rank = plain_name(key.module + key.leaf if key else name), -1
        else:
            own = plain_name(key.module)
            rank = (
                _ADAPTER_PARTS.index(key.part)
                if key.part in _ADAPTER_PARTS
                else len(_ADAPTER_PARTS)
            )
        if own in places:
            found[name] = (places[own], rank, name.endswith("bias"), own)
        elif key:
            return RunningModel(checkpoint, doubt=f"the base model has no module {own}")
    in_norms = [name for name in found if found[name][-1] in norms]
    return RunningModel(checkpoint, sorted(found, key=found.__getitem__), in_norms)
