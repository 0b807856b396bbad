"""Write verl's folders with its checkpoint managers, and have them resume what ckptreg writes.

python -m tests.trainers.make_verl

The managers and the wrap policy are verl's. The ranks are on the CPU, and the step's `data.pt` and
the run's tracker are written here, as verl's PPO trainer lays them out.
"""

import sys
import tempfile
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
from peft import LoraConfig, get_peft_model
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, ShardingStrategy, fully_shard

import ckptreg
from tests.trainers import rl_jobs
from tests.trainers.rl_jobs import STEP, launch, require, store, train, whole_state

sys.modules["verl.workers.engine"] = mock.MagicMock()  # needs pandas; no manager uses it
from verl.utils.checkpoint.fsdp_checkpoint_manager import FSDPCheckpointManager  # noqa: E402
from verl.utils.fsdp_utils import get_fsdp_wrap_policy  # noqa: E402
from verl.utils.torch_functional import get_cosine_schedule_with_warmup  # noqa: E402

HOME = rl_jobs.FOLDERS / "verl"
TRACKER = "latest_checkpointed_iteration.txt"
JOBS = {
    "fsdp2/actor": {"variant": "fsdp2", "tied": True},
    "fsdp2/critic": {"variant": "fsdp2", "critic": True},
    "fsdp/actor": {"variant": "fsdp", "tied": True, "layers": 2},
    "orig-params/actor": {"variant": "fsdp-orig-params"},
    "lora/actor": {"variant": "fsdp", "lora": "all"},
    "lora-only/actor": {"variant": "fsdp2", "lora": "only"},
    "lora-only-fsdp/actor": {"variant": "fsdp", "lora": "only"},
}


def start(seed, variant, lora=None, replicas=1, **model_options):
    """The model, optimizer and scheduler of verl's FSDP engine, with their manager."""
    model = rl_jobs.qwen(0 if lora == "only" else seed, **model_options)
    layers = model.model.layers
    if lora:
        torch.manual_seed(seed)
        settings = LoraConfig(r=2, lora_alpha=6, target_modules=["q_proj", "o_proj"])
        model = get_peft_model(model, settings)
    sizes = {"ddp": replicas} if replicas > 1 else {}
    sizes["fsdp"] = dist.get_world_size() // replicas
    mesh = init_device_mesh("cpu", tuple(sizes.values()), mesh_dim_names=tuple(sizes))
    if variant == "fsdp2":
        for module in *layers, model:
            fully_shard(module, mesh=mesh)
    else:
        model = FullyShardedDataParallel(
            model,
            auto_wrap_policy=get_fsdp_wrap_policy(model, is_lora=bool(lora)),
            device_id=torch.device("cpu"),
            device_mesh=mesh,
            sharding_strategy=ShardingStrategy["HYBRID_SHARD" if replicas > 1 else "FULL_SHARD"],
            use_orig_params=variant == "fsdp-orig-params",
        )
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01, eps=1e-3)
    scheduler = get_cosine_schedule_with_warmup(optimizer, 3, 8)
    contents = {"save_lora_only": lora == "only"}
    manager = FSDPCheckpointManager(model, optimizer, scheduler, checkpoint_config=contents)
    return model, optimizer, scheduler, manager


def save(scratch):
    for name, job in JOBS.items():
        run, role = name.split("/")
        model, optimizer, scheduler, manager = start(0, **job)
        train(model, optimizer, scheduler, range(STEP))
        step = HOME / run / f"global_step_{STEP}"
        manager.save_checkpoint(str(step / role), global_step=STEP)
        store(whole_state(model, optimizer), HOME / f"{run}-{role}.safetensors")
        train(model, optimizer, scheduler, range(STEP, STEP + 3))
        store(whole_state(model, optimizer), scratch / f"{run}-{role}.safetensors")
        if dist.get_rank() == 0:
            torch.save({"_num_yielded": STEP}, step / "data.pt")
            (step.parent / TRACKER).write_text(str(STEP))


def resume(cases, scratch):
    for name, job, folder in cases:
        run, role = name.split("/")
        model, optimizer, scheduler, manager = start(1, **job)
        manager.load_checkpoint(str(folder / f"global_step_{STEP}" / role))
        require(whole_state(model, optimizer), HOME / f"{run}-{role}.safetensors", rtol=0, atol=0)
        train(model, optimizer, scheduler, range(STEP, STEP + 3))
        require(whole_state(model, optimizer), scratch / f"{run}-{role}.safetensors")
        if dist.get_rank() == 0:
            print(f"verl resumed {folder.name}")


def converted(scratch, name, layout, via=None, **changes):
    """Convert a stored step, perhaps through another format, for a job with these changes."""
    run, role = name.split("/")
    job, source, options = JOBS[name] | changes, HOME / run, {"model": role}
    out = scratch / f"{run}-{role}-{via}-{job['variant']}-{layout}"
    if via:
        ckptreg.convert(source, f"{out}-via", dst_fmt=via, src_options=options)
        source, options = f"{out}-via", {}
    written = {"variant": job["variant"]} if via or "variant" in changes else {}
    ckptreg.convert(
        source,
        out,
        dst_fmt="verl",
        layout=layout,
        src_options=options,
        dst_options=written,
        verify=True,
    )
    return name, job, out


def check(scratch):
    cases = [converted(scratch, name, "dp=3") for name in JOBS]
    cases += [
        converted(scratch, "fsdp/actor", "dp=3", variant="fsdp2"),
        converted(scratch, "fsdp/actor", "dp=3", "hf-trainer", variant="fsdp2"),
        converted(scratch, "fsdp2/actor", "dp=3", "dcp", variant="fsdp"),
    ]
    launch(resume, 3, cases, scratch)
    names = "fsdp/actor", "fsdp2/actor"
    launch(resume, 1, [converted(scratch, name, "dp=1") for name in names], scratch)
    hybrid = [converted(scratch, name, "replicate=2,dp=2", replicas=2) for name in names]
    launch(resume, 4, hybrid, scratch)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        rl_jobs.emptied(HOME)
        launch(save, 2, Path(temporary))
        check(Path(temporary))
