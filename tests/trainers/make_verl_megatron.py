"""Write verl's Megatron folders with its checkpoint manager, and have it resume ckptreg's.

python -m tests.trainers.make_verl_megatron

It is apart from `make_verl`, because running Megatron on the CPU changes torch for the process.
"""

import shutil
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import torch
import torch.distributed as dist
from omegaconf import OmegaConf
from transformers import LlamaConfig

import ckptreg
from tests.support.megatron_jobs import Job
from tests.trainers import rl_jobs
from tests.trainers.rl_jobs import STEP, launch, store

HOME = rl_jobs.FOLDERS / "verl-megatron"
MODEL = {
    "num_layers": 1,
    "hidden_size": 8,
    "ffn_hidden_size": 12,
    "num_attention_heads": 2,
    "num_query_groups": 2,
    "normalization": "RMSNorm",
    "add_bias_linear": False,
}
CONFIG = LlamaConfig(
    architectures=["LlamaForCausalLM"],
    num_hidden_layers=1,
    hidden_size=8,
    intermediate_size=12,
    num_attention_heads=2,
    vocab_size=16,
    rope_theta=500,
)


def start():
    job = Job(MODEL, 16, tied=False).start()
    from megatron.core.optimizer_param_scheduler import OptimizerParamScheduler
    from megatron.core.tensor_parallel import get_cuda_rng_tracker

    sys.modules["verl.workers.engine"] = mock.MagicMock()  # needs pandas; no manager uses it
    from verl.utils.checkpoint.megatron_checkpoint_manager import MegatronCheckpointManager

    get_cuda_rng_tracker().set_states({"model-parallel-rng": torch.zeros(8, dtype=torch.uint8)})
    for group in job.optimizer.param_groups:
        group["min_lr"] = 0.0
    scheduler = OptimizerParamScheduler(
        job.optimizer, 0.0, 0.5, 0.0, 3, 8, "cosine", 0.01, 0.01, 8, "constant"
    )
    contents = ["model", "optimizer", "extra"]
    engine = {
        "dist_ckpt_optim_fully_reshardable": False,
        "distrib_optim_fully_reshardable_mem_efficient": False,
    }
    manager = MegatronCheckpointManager(
        SimpleNamespace(model=SimpleNamespace(path=""), megatron=SimpleNamespace(**engine)),
        OmegaConf.create(
            {"save_contents": contents, "load_contents": contents, "async_save": False}
        ),
        CONFIG,
        job.config,
        "actor",
        [job.ddp],
        "LlamaForCausalLM",
        CONFIG,
        torch.bfloat16,
        False,
        None,
        job.optimizer,
        scheduler,
        use_distributed_optimizer=True,
        use_checkpoint_opt_param_scheduler=True,
        use_dist_checkpointing=True,
    )
    return job, scheduler, manager


def train(job, scheduler, steps):
    """Steps on made-up gradients, which are the same at any world size. Returns the weights."""
    for step in steps:
        torch.manual_seed(step)
        for parameter in job.model.parameters():
            parameter.main_grad.copy_(torch.randn(parameter.shape))
        job.optimizer.step()
        scheduler.step(1)
    return {f"model/{k}": v.detach().clone() for k, v in job.model.named_parameters()}


def save(scratch):
    job, scheduler, manager = start()
    store(train(job, scheduler, range(STEP)), HOME / "expected.safetensors")
    role = HOME / "run" / f"global_step_{STEP}" / "actor"
    manager.save_checkpoint(str(role), global_step=STEP)
    store(train(job, scheduler, range(STEP, STEP + 3)), scratch / "later.safetensors")
    if dist.get_rank() == 0:
        CONFIG.save_pretrained(role / "model/huggingface")  # verl saves it with its bridge
        (HOME / "run/latest_checkpointed_iteration.txt").write_text(str(STEP))


def resume(folders, scratch):
    for folder in folders:
        job, scheduler, manager = start()
        # Loading the weights detaches the tensors by which verl then looks up a fully reshardable
        # optimizer's parameters, so each gets a call of its own.
        for contents in ["model"], ["optimizer", "extra"]:
            manager.checkpoint_load_contents = contents
            manager.load_checkpoint(str(folder / "actor"))
        # With torch's Adam in place of a fused one, Megatron loads one step tensor for them all.
        for slots in job.optimizer.chained_optimizers[0].optimizer.state.values():
            slots["step"] = slots["step"].clone()
        later = train(job, scheduler, range(STEP, STEP + 3))
        rl_jobs.require(later, scratch / "later.safetensors", rtol=0, atol=0)
        print(f"verl resumed {folder}")


def check(scratch):
    out = scratch / f"global_step_{STEP}"
    ckptreg.convert(HOME / "run", out, verify=True)
    # The bridge does not run here, so its weights are those that ckptreg wrote beside the shards.
    exported = shutil.copytree(HOME / "run" / out.name, scratch / "exported" / out.name)
    shutil.rmtree(exported / "actor/model")
    shutil.copytree(out / "actor/model/huggingface", exported / "actor/model/huggingface")
    (exported / "actor/ckpt_contents.json").unlink()
    ckptreg.convert(exported, again := scratch / "again" / out.name, verify=True)
    launch(resume, 1, [out, again], scratch)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        rl_jobs.emptied(HOME)
        launch(save, 2, Path(temporary))
        check(Path(temporary))
