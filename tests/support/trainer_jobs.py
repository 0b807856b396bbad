"""One small run, as transformers' Trainer, accelerate and plain FSDP2 each take it."""

from types import SimpleNamespace

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import transformers
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_model_state_dict,
    get_state_dict,
    set_state_dict,
)
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

STEPS, SAVED, WARMUP, LR, DECAY = 5, 2, 3, 1e-2, 0.1
ROWS = torch.randint(32, (2 * STEPS, 8), generator=torch.Generator().manual_seed(0))
_SIZES = {"vocab_size": 32, "hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
_DENSE = {**_SIZES, "intermediate_size": 16, "num_key_value_heads": 2}
_SETTINGS = {
    "llama": _DENSE,
    "qwen2": {**_DENSE, "tie_word_embeddings": True},
    "mixtral": {**_DENSE, "num_local_experts": 3},
    # It has no family here, and norms that only their class tells from other weights.
    "gptj": {**_SIZES, "rotary_dim": 4, "n_positions": 8},
}


def new_model(kind, seed=0):
    torch.manual_seed(seed)
    config = transformers.AutoConfig.for_model(
        kind, bos_token_id=1, eos_token_id=2, **_SETTINGS[kind]
    )
    return transformers.AutoModelForCausalLM.from_config(config)


def train(model, folder, resume=None, decay=DECAY):
    """Run Trainer to the last step, and return the weights."""
    arguments = transformers.TrainingArguments(
        str(folder),
        max_steps=STEPS,
        save_steps=SAVED,
        warmup_steps=WARMUP,
        learning_rate=LR,
        weight_decay=decay,
        max_grad_norm=0,
        per_device_train_batch_size=2,
        train_sampling_strategy="sequential",
        use_cpu=True,
        report_to=[],
        disable_tqdm=True,
    )
    rows = [{"input_ids": row, "labels": row} for row in ROWS]
    trainer = transformers.Trainer(model, arguments, train_dataset=rows)
    trainer.train(resume_from_checkpoint=resume and str(resume))
    return model.state_dict()


def new_optimizer(model, grouped=True):
    parameters = list(model.parameters())
    groups = [
        {"params": [p for p in parameters if p.ndim > 1], "weight_decay": DECAY},
        {"params": [p for p in parameters if p.ndim < 2], "weight_decay": 0.0},
    ]
    optimizer = torch.optim.AdamW(groups if grouped else parameters, LR, weight_decay=DECAY)
    return optimizer, transformers.get_linear_schedule_with_warmup(optimizer, WARMUP, STEPS)


def take_steps(model, optimizer, scheduler, first, last):
    for step in range(first, last):
        rows = ROWS[2 * step : 2 * step + 2]
        model(input_ids=rows, labels=rows).loss.backward()
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()


def _sharded(seed, grouped=True):
    model = new_model("llama", seed)
    fully_shard(model, mesh=init_device_mesh("cpu", (dist.get_world_size(),)))
    return model, *new_optimizer(model, grouped)


def _gathered(model):
    return get_model_state_dict(model, options=StateDictOptions(full_state_dict=True))


def on_fsdp2(from_trainer, sharded_step, own):
    """Resume two conversions of Trainer's step, and save a run of its own. Return all weights."""
    from accelerate.utils import FullyShardedDataParallelPlugin, fsdp_utils

    results = {}
    model, optimizer, scheduler = _sharded(seed=1)
    state = dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))
    state |= {"lr_scheduler": scheduler.state_dict(), "step": 0}
    dcp.load(state, checkpoint_id=from_trainer)
    set_state_dict(
        model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"]
    )
    scheduler.load_state_dict(state["lr_scheduler"])
    take_steps(model, optimizer, scheduler, state["step"], STEPS)
    results["dcp"] = _gathered(model)

    # accelerate starts FSDP only on a GPU, so Trainer's loading calls are made directly.
    accelerator = SimpleNamespace(
        is_fsdp2=True, process_index=dist.get_rank(), wait_for_everyone=dist.barrier
    )
    plugin = FullyShardedDataParallelPlugin(fsdp_version=2, state_dict_type="SHARDED_STATE_DICT")
    fsdp_utils.logger = SimpleNamespace(info=print)
    model, optimizer, scheduler = _sharded(seed=1)
    fsdp_utils.load_fsdp_model(plugin, accelerator, model, sharded_step)
    fsdp_utils.load_fsdp_optimizer(plugin, accelerator, optimizer, model, sharded_step)
    scheduler.load_state_dict(torch.load(sharded_step / "scheduler.pt"))
    take_steps(model, optimizer, scheduler, SAVED, STEPS)
    results["fsdp-sharded"] = _gathered(model)

    model, optimizer, scheduler = _sharded(seed=0, grouped=False)
    take_steps(model, optimizer, scheduler, 0, SAVED)
    state = dict(zip(("model", "optim"), get_state_dict(model, optimizer), strict=True))
    progress = {"scheduler": scheduler.state_dict(), "global_step": SAVED, "loader": {"offset": 4}}
    dcp.save({**state, "train": progress}, checkpoint_id=own)
    take_steps(model, optimizer, scheduler, SAVED, STEPS)
    results["own"] = _gathered(model)
    return results
