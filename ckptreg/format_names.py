"""The other names that people have for the bundled formats. A plugin's own name outranks them."""

from ckptreg.errors import folded

OTHER_NAMES = {
    "dcp": ("distcp", "torch-dcp", "torch.distributed.checkpoint", "distributed-checkpoint"),
    "deepspeed": ("ds", "zero", "deepspeed-zero"),
    "deepspeed-universal": ("universal", "ucp", "ds-universal"),
    "fairscale": ("meta", "meta-llama"),
    "fsdp-full": ("torch", "pytorch", "torch.save", "pt", "pth", "bin", "full", "full-state-dict"),
    "gguf": ("llama.cpp",),
    "hf": ("huggingface", "transformers"),
    "hf-trainer": ("trainer", "huggingface-trainer", "transformers-trainer"),
    "megatron": ("megatron-lm", "megatron-core", "mcore", "core", "torch_dist"),
    "olmo-core": ("olmo",),
    "orbax": ("jax", "ocp"),
    "peft": ("lora", "adapter"),
    "physicsnemo": ("modulus", "mdlus"),
    "safetensors": ("st",),
}

# These stand for several formats, or for a format with an option, so none is chosen in silence.
_ADVICE = {
    "fsdp fsdp1 fsdp2 sharded sharded-state-dict": (
        "FSDP saves a dcp folder, one fsdp-full file, or a dtensor or sharded-tensor file for each "
        "rank. Name one of those."
    ),
    "torchtitan titan": "torchtitan uses dcp. To write its names too, add -w names=torchtitan.",
    "zero1 zero2 zero3": "Name deepspeed. To choose the stage that is written, add -w stage=N.",
    "vllm sglang tgi": "That server loads hf.",
    "ollama ggml": "llama.cpp and Ollama load gguf.",
}


def format_called(name: str) -> str | None:
    """The bundled format that has this other name."""
    wanted = folded(name)
    return next((own for own, names in OTHER_NAMES.items() if wanted in map(folded, names)), None)


def advice_on(name: str) -> str | None:
    """What to say instead of a name that is no single format's."""
    wanted = folded(name)
    return next((v for k, v in _ADVICE.items() if wanted in map(folded, k.split())), None)
