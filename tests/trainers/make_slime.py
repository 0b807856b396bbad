"""Write a folder with slime's FSDP checkpoint code, and have it resume what ckptreg writes.

make trainers TRAINERS= SLIME=PATH

PATH is a checkout of slime at dacd086, the last change to the FSDP back end before its removal.

`save`, `load` and the scheduler are slime's. The actor is a stand-in, and the ranks are on the CPU.
"""

import runpy
import tempfile
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace

import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard

import ckptreg
from tests.trainers import rl_jobs
from tests.trainers.rl_jobs import STEP, launch, require, store, train, whole_state

HOME = rl_jobs.FOLDERS / "slime"
# The package's `__init__` needs Ray's actors and SGLang, which these two files do not.
BACK_END = Path(find_spec("slime").origin).parent / "backends/fsdp_utils"
slime = SimpleNamespace(**runpy.run_path(str(BACK_END / "checkpoint.py")))
Scheduler = runpy.run_path(str(BACK_END / "lr_scheduler.py"))["FSDPLRScheduler"]
SCHEDULE = {
    "init_lr": 0.0,
    "max_lr": 0.01,
    "min_lr": 0.0,
    "lr_warmup_steps": 3,
    "lr_decay_steps": 8,
    "lr_decay_style": "cosine",
}


def start(seed, folder, **model_options):
    torch.cuda.synchronize = lambda: None
    model = rl_jobs.qwen(seed, tied=True, **model_options)
    for module in *model.model.layers, model:
        fully_shard(module)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01, eps=1e-3)
    return SimpleNamespace(
        args=SimpleNamespace(save=folder, load=folder),
        model=model,
        optimizer=optimizer,
        lr_scheduler=Scheduler(optimizer, **SCHEDULE),
        global_step=0,
        micro_step=0,
    )


def later(actor):
    train(actor.model, actor.optimizer, actor.lr_scheduler, range(STEP, STEP + 3))
    return whole_state(actor.model, actor.optimizer)


def save(scratch):
    """One rollout of two updates."""
    actor = start(0, HOME / "run")
    train(actor.model, actor.optimizer, actor.lr_scheduler, range(STEP))
    actor.global_step = STEP
    slime.save(actor, 0)
    store(whole_state(actor.model, actor.optimizer), HOME / "expected.safetensors")
    store(later(actor), scratch / "later.safetensors")
    if dist.get_rank() == 0:
        actor.model.config.save_pretrained(HOME / "base")
        (HOME / "run/rollout").mkdir()  # as slime's data source saves it
        torch.save({"sample_offset": 4}, HOME / "run/rollout/global_dataset_state_dict_0.pt")


def resume(folders, scratch):
    for folder, rollout in folders.items():
        actor = start(1, folder)
        slime.finalize_load(actor, slime.load(actor))
        assert (actor.global_step, actor.args.start_rollout_id) == (STEP, rollout)
        require(later(actor), scratch / "later.safetensors")
        if dist.get_rank() == 0:
            print(f"slime resumed {folder.name}")


def check(scratch):
    ckptreg.convert(HOME / "run", scratch / "own", layout="dp=3", verify=True)
    # The stored run of verl has the same model, batches and schedule.
    ckptreg.convert(
        rl_jobs.FOLDERS / "verl/fsdp2",
        scratch / "from-verl",
        dst_fmt="slime",
        src_options={"model": "actor"},
        dst_options={"schedule": SCHEDULE},
        verify=True,
    )
    launch(resume, 3, {scratch / "own": 1, scratch / "from-verl": STEP}, scratch)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        rl_jobs.emptied(HOME)
        launch(save, 2, Path(temporary))
        check(Path(temporary))
