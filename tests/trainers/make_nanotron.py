"""Write folders/nanotron with nanotron's model, optimizer and `save`, on pp=2, dp=2 and tp=2.

Its attention needs flash_attn, which is a stand-in here, so there is no forward pass. The loss is
half the sum of the squared weights, which lets one process compute the expected state.
"""

import json
import os
import shutil
import sys
import tempfile
import zlib
from pathlib import Path
from unittest.mock import MagicMock, patch

import numpy as np
import torch
import torch.distributed as dist
from safetensors.torch import save_file

FOLDER = Path(__file__).parent / "folders/nanotron"
FLASH = ["", ".flash_attn_interface", ".layers", ".layers.rotary", ".ops", ".ops.triton"]
SIZES = {"hidden_size": 16, "intermediate_size": 6, "num_hidden_layers": 1, "vocab_size": 18}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "tie_word_embeddings": True}
STEPS, RANKS = 2, 8


def initial(name, shape):
    generator = torch.Generator().manual_seed(zlib.crc32(name.encode()))
    return torch.randn(tuple(map(int, shape)), generator=generator).bfloat16()


def build(context):
    from nanotron import config, models
    from nanotron.models import llama
    from nanotron.trainer import mark_tied_parameters

    settings, ranks = config.LlamaConfig(**SIZES), config.ParallelismArgs(dp=2, pp=2, tp=2)
    p2p, cpu = llama.P2P, torch.device("cpu")
    with patch.object(llama, "P2P", lambda group, device: p2p(group, cpu)):
        model = models.build_model(
            lambda: llama.LlamaForTraining(settings, context, ranks),
            context,
            torch.bfloat16,
            device=cpu,
        )
    mark_tied_parameters(model, context, ranks)
    shapes = {}
    for name, weight in model.get_named_params_with_correct_tied():
        info = weight.get_sharded_info() if weight.is_sharded else None
        shapes[name] = list(map(int, info.unsharded_shape if info else weight.shape))
        whole = initial(name, shapes[name])
        if not info:
            weight.data.copy_(whole)
        for pair in info.local_global_slices_pairs if info else ():
            weight.data[pair.local_slices] = whole[pair.global_slices]
    return model, settings, shapes


def run(rank, work):
    from nanotron import config, helpers, serialize
    from nanotron.parallel import ParallelContext

    os.environ.update(WORLD_SIZE=str(RANKS), RANK=str(rank))
    dist.init_process_group("gloo", init_method=f"file://{work}/store", rank=rank, world_size=RANKS)
    ParallelContext.set_device = lambda self: None
    context = ParallelContext(2, 2, 2)
    model, settings, shapes = build(context)
    schedule = config.LRSchedulerArgs(0.1, lr_warmup_steps=4, lr_warmup_style="linear")
    options = config.OptimizerArgs(
        zero_stage=1,
        weight_decay=0.01,
        clip_grad=None,
        adam_eps=1e-8,
        adam_beta1=0.9,
        adam_beta2=0.999,
        torch_adam_is_fused=False,
        accumulate_grad_in_fp32=True,
        learning_rate_scheduler=schedule,
    )

    def on_cpu(make):
        return lambda *sizes, **given: make(*sizes, **given | {"device": "cpu"})

    with patch("torch.empty", on_cpu(torch.empty)), patch("torch.zeros", on_cpu(torch.zeros)):
        optimizer, accumulator = helpers.init_optimizer_and_grad_accumulator(
            model, options, context
        )
    scheduler = helpers.lr_scheduler_builder(optimizer, schedule, 10)
    for _ in range(STEPS):
        accumulator.backward(
            sum(weight.float().square().sum() / 2 for weight in model.parameters())
        )
        optimizer.step(), optimizer.zero_grad(), scheduler.step()
    step = FOLDER / f"run/{STEPS}"
    progress = {"last_train_step": STEPS, "consumed_train_samples": 8}
    serialize.save(
        *(None, model, optimizer, scheduler, context, step),
        should_save_config=False,
        sanity_checks=False,
        checkpoint_metadata=progress,
    )
    (step / "model_config.json").write_text(json.dumps(vars(settings)))
    Path(work, f"{rank}.json").write_text(json.dumps(shapes))
    dist.barrier()


def expected(name, shape):
    master = initial(name, shape).float()
    optimizer = torch.optim.AdamW([master], weight_decay=0.01)
    for step in range(STEPS):
        master.grad, optimizer.param_groups[0]["lr"] = master.bfloat16().float(), 0.1 * step / 4
        optimizer.step()
    slots = {"master": master, **optimizer.state[master]}
    return {f"model/{name}": master.bfloat16(), **{f"optim/{name}/{k}": slots[k] for k in slots}}


def main():
    np.set_printoptions(legacy="1.25")  # this release cannot read the sizes that NumPy 2 prints
    for name in *FLASH, ".ops.triton.layer_norm":
        sys.modules[f"flash_attn{name}"] = MagicMock(__spec__=MagicMock())
    sys.modules["nanotron.config.config"] = MagicMock()  # breaks an import cycle of this release
    import nanotron.logging

    del sys.modules["nanotron.config.config"]
    import nanotron.trainer  # noqa: F401

    shutil.rmtree(FOLDER, ignore_errors=True)
    (FOLDER / f"run/{STEPS}").mkdir(parents=True)
    with tempfile.TemporaryDirectory() as work:
        torch.multiprocessing.start_processes(run, (work,), RANKS, start_method="fork")
        stages = [json.loads(file.read_text()) for file in Path(work).glob("*.json")]
    (FOLDER / "run/latest.txt").write_text(str(STEPS))
    shapes = {name: shape for stage in stages for name, shape in stage.items()}
    tensors = {k: t for name, shape in shapes.items() for k, t in expected(name, shape).items()}
    save_file(tensors, FOLDER / "expected.safetensors")


if __name__ == "__main__":
    main()
