"""The parts of a step, as verl 0.9 saves them. The SFT trainer has no folder for the role.

data.pt
ROLE/{model,optim,extra_state}_world_size_N_rank_R.pt, fsdp_config.json, huggingface/   FSDP
ROLE/{model,optimizer,extra}/dist_ckpt, model/huggingface/                              Megatron
ROLE/dist_ckpt, huggingface/                                             Megatron, first layout
"""

import re

from ckptreg import toolkit as kit
from ckptreg.toolkit import Part

FSDP = FSDP2, UNITS, ORIG_PARAMS = "fsdp2", "fsdp", "fsdp-orig-params"
MEGATRON = SPLIT, WHOLE = "megatron", "megatron-v1"
RANK_FILE = r"(model|optim|extra_state)_world_size_\d+_rank_\d+\.pt"
HF_WEIGHTS = r"(model|pytorch_model).*\.(safetensors|bin)(\.index\.json)?"
SCHEDULER = "lr_scheduler"


def _megatron(variant: str, form: str, files: str, assets: str) -> tuple[Part, ...]:
    own, options = (variant,), {"dist_ckpt": form}
    return (
        Part(
            "{model}",
            "model",
            "megatron",
            variants=own,
            files=files,
            has_extra=True,
            read_options={"dist_ckpt": True},
            write_options=options,
        ),
        Part(f"{{model}}/{assets}", "copy", "hf", variants=own, files=HF_WEIGHTS),
        Part(f"{{model}}/{assets}", "assets", variants=own),
    )


class Verl(kit.Trainer):
    name = "verl"
    markers = ()
    step_folder = "global_step_{step}"
    tracker = "latest_checkpointed_iteration.txt"
    counts_updates = False  # a step of PPO has several
    default_model = "actor"
    parts = (
        Part(
            "{model}",
            "model",
            "dtensor",
            variants=FSDP,
            files=RANK_FILE,
            has_extra=True,
            scheduler=(SCHEDULER,),
            write_options={"files": "verl", "optimizer_by": "positions"},
        ),
        Part("{model}/huggingface", "copy", variants=FSDP, files=HF_WEIGHTS),
        Part("{model}/huggingface", "assets", variants=FSDP),
        Part("{model}/lora_adapter", "copy", variants=FSDP, files="adapter_.*"),
        *_megatron(
            SPLIT, "split", r"ckpt_contents\.json|extra|optimizer|model", "model/huggingface"
        ),
        *_megatron(WHOLE, "whole", "dist_ckpt", "huggingface"),
        Part("{model}/transformer_config.json", "settings", variants=MEGATRON, optional=True),
        Part("{model}/ckpt_contents.json", "settings", variants=MEGATRON, optional=True),
        Part("data.pt", "rank", optional=True),
        Part("data_{rank}.pt", "rank", optional=True),
    )


def step_in(folder_name: str) -> int | None:
    """verl records the step count only in the folder's name."""
    match = re.fullmatch(r".*global_step_([0-9]{1,18})", folder_name)
    return int(match[1]) if match else None
