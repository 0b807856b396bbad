"""Building models on the meta device. Only the process that `classes` starts imports this."""

import sys
from importlib import import_module
from typing import Any

# These would have the libraries look for kernels or quantizers, and change no parameter's place.
_IGNORED = ("quantization_config", "auto_map", "attn_implementation", "_attn_implementation")
# diffusers imports these if they are installed, which takes most of the time.
_UNNEEDED = ("bitsandbytes", "deepspeed", "gguf", "peft", "torchao")


def answer(configs: dict[str, dict[str, Any]]) -> dict[str, Any]:
    absent: dict[str, Any] = dict.fromkeys(_UNNEEDED)
    sys.modules.update(absent)
    return describe(configs)


def describe(configs: dict[str, dict[str, Any]]) -> dict[str, Any]:
    return {name: _described(config) for name, config in configs.items()}


def _described(saved: dict[str, Any]) -> dict[str, Any]:
    config = {key: value for key, value in saved.items() if key not in _IGNORED}
    is_diffusers = "_class_name" in config
    if is_diffusers:
        kind = _model_class("diffusers", config["_class_name"], "ModelMixin")
    else:
        kind = _model_class("transformers", config["architectures"][0], "PreTrainedModel")
    with import_module("accelerate").init_empty_weights():
        model = kind.from_config(config) if is_diffusers else kind(kind.config_class(**config))
    return {
        "parameters": [name for name, _ in model.named_parameters()],
        "shapes": {name: list(tensor.shape) for name, tensor in model.state_dict().items()},
    }


def _model_class(library: str, name: str, base: str) -> Any:
    module = import_module(library)
    kind = getattr(module, name, None)
    if not (isinstance(kind, type) and issubclass(kind, getattr(module, base))):
        raise LookupError(f"{library} has no model {name!r}, and a model's own code is never run")
    return kind
