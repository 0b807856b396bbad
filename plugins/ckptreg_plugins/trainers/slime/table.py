"""The parts of a run. Its folders count rollouts, of which each may have several updates.

latest_checkpointed_iteration.txt, rollout/global_dataset_state_dict_N.pt
iter_N/{model,optimizer,lr_scheduler}/, rng.pt, meta.json      FSDP, after N rollouts
iter_N/                                                        Megatron's own, after rollout N
"""

from ckptreg import toolkit as kit
from ckptreg.toolkit import Part

FSDP, MEGATRON = "fsdp", "megatron"
META = "meta.json"
DATA_KEY = "slime-data"
"""The key of the details that has the file with the run's place in its data."""
_DCP = {"accelerate": False, "flatten_optimizer": False}


def data_file(rollout: object) -> str:
    return f"rollout/global_dataset_state_dict_{rollout}.pt"


class Slime(kit.Trainer):
    name = "slime"
    markers = (META,)
    step_folder = "iter_{step}"
    tracker = "latest_checkpointed_iteration.txt"
    parts = (
        Part(
            "model",
            "model",
            "dcp",
            variants=(FSDP,),
            files=r"\.metadata",
            read_options={"model_key": "model_state.model"},
            write_options={**_DCP, "model_key": "model_state.model"},
        ),
        Part(
            "optimizer",
            "optimizer",
            "dcp",
            variants=(FSDP,),
            files=r"\.metadata|.*\.distcp",
            write_options={**_DCP, "optimizer_key": "optim_state.optim", "optimizer_by": "names"},
        ),
        Part(
            "lr_scheduler",
            "scheduler",
            "dcp",
            variants=(FSDP,),
            files=r"\.metadata|.*\.distcp",
            scheduler=("lr_scheduler_state", "lr_scheduler"),
            write_options=_DCP,
        ),
        Part(META, "settings", variants=(FSDP,), step=("global_step",)),
        Part("rng.pt", "rank", variants=(FSDP,)),
        Part("", "model", "megatron", variants=(MEGATRON,), has_extra=True),
    )
