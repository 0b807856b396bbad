"""When each bundled plugin is needed. Importing them all takes longer than many conversions.

`ckptreg.plugin_index.Listing` describes a row. Signs may be generous, since the readers still
decide. A plugin without a row is always imported.
"""

from typing import Any

_ANY_FILE = r"^[^/]*$"

PLUGINS: dict[str, dict[str, Any]] = {
    "dcp": {
        "formats": ("dcp",),
        "signs": r"\.metadata$|\.distcp$|shard-|/pytorch_model_fsdp_|/optimizer_",
    },
    "deepspeed": {
        "formats": ("deepspeed", "deepspeed-universal"),
        "signs": rf"{_ANY_FILE}|^zero/|_states\.pt$|/latest|/global_step",
        "conventions": True,
        "is_general": True,
    },
    "diffusers": {
        "formats": ("diffusers",),
        "signs": r"/diffusion_pytorch_model|/model_index\.json|/random_states_|/checkpoint-",
    },
    "fairscale": {"formats": ("fairscale",), "signs": "consolidated"},
    "flax-names": {"conventions": True, "is_general": True},
    "fsdp-full": {
        "formats": ("fsdp-full",),
        "signs": rf"{_ANY_FILE}|\.(pth?|ckpt|bin)$",
        "suffixes": (".pt", ".pth", ".ckpt", ".bin"),
    },
    "gguf": {"formats": ("gguf",), "signs": rf"{_ANY_FILE}|\.gguf$", "suffixes": (".gguf",)},
    "hf": {"formats": ("hf",), "signs": r"config\.json$|/snapshots$|^(pytorch_)?model[^/]*$"},
    "huggingface": {
        "formats": ("accelerate", "hf-trainer"),
        "signs": r"/trainer_state\.json|/random_states_|/checkpoint[-_]\d",
    },
    "megatron": {
        "formats": ("megatron",),
        "signs": rf"{_ANY_FILE}|metadata|mp_rank_|/latest_checkpointed|/iter_|/release$",
    },
    "metaseq": {"formats": ("metaseq",), "signs": rf"{_ANY_FILE}|\.(pth?|bin|ckpt|torch)$"},
    "nanotron": {
        "formats": ("nanotron",),
        "signs": r"/checkpoint_metadata\.json|/optimizer$|/\d+$",
    },
    "nanotron-names": {"conventions": True},
    "nemo": {"formats": ("nemo",), "signs": r"\.nemo$|/context$|/model_config\.yaml|-last$"},
    "olmo-core": {
        "formats": ("olmo-core",),
        "signs": r"/model_and_optim|/\.metadata\.json|/step\d",
    },
    "olmo-core-names": {"conventions": True},
    "orbax": {"formats": ("orbax",), "signs": r"_METADATA$|\.ocdbt$|\.orbax-checkpoint-tmp"},
    "peft": {"formats": ("peft",), "signs": "adapter_"},
    "per-rank": {
        "formats": ("dtensor", "sharded-tensor"),
        "signs": rf"{_ANY_FILE}|/(?!.*\.(safetensors|distcp)$).*\d",
    },
    "physicsnemo": {"formats": ("physicsnemo",), "signs": r"\.mdlus$|\.\d+\.\d+\.pt$"},
    "safetensors": {
        "formats": ("safetensors",),
        "signs": rf"{_ANY_FILE}|\.safetensors",
        "suffixes": (".safetensors",),
    },
    "slime": {
        "formats": ("slime",),
        "signs": r"/metadata\.json|/mp_rank_|/iter_|/model$|/optimizer$",
    },
    "torchtune": {"formats": ("torchtune",), "signs": r"recipe_state|(epoch|step)_\d"},
    "torchtune-names": {"conventions": True},
    "verl": {
        "formats": ("verl",),
        "signs": r"global_step_|_world_size_|/(dist_)?ckpt|/(model|optimizer|extra|actor|critic)$",
    },
}
