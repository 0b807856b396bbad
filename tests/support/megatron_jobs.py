"""Megatron-Core's own model, optimizers and `dist_checkpointing`, made to run on CPU ranks."""

import contextlib
import gc
import multiprocessing
import os
import sys
from argparse import Namespace
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist


@cache
def run_on_cpu():
    """Megatron asks for CUDA in many places. None of them changes a value."""
    os.environ["TORCHDYNAMO_DISABLE"] = "1"
    sys.modules["triton"] = None
    import megatron.core  # noqa: F401  # before the patches, which torch's own imports mind

    def on_cpu(function):
        def call(*args, **options):
            if str(options.get("device")).startswith("cuda"):
                options["device"] = "cpu"
            return function(*args, **options)

        return call

    for name in ("tensor", "zeros", "empty", "ones", "full", "arange"):
        setattr(torch, name, on_cpu(getattr(torch, name)))
    torch.cuda.current_device = lambda: "cpu"
    torch.cuda.device_count = lambda: 1
    torch.cuda.synchronize = torch.cuda.empty_cache = lambda *_: None
    torch.cuda.Stream = torch.cuda.current_stream = mock.MagicMock()
    torch.cuda.stream = lambda _: contextlib.nullcontext()
    torch.Tensor.cuda = lambda self, *_, **__: self
    kind = torch.Tensor.type
    torch.Tensor.type = lambda self, *args: (
        kind(self, *args) if args else kind(self).replace("torch.", "torch.cuda.")
    )

    # Each layout makes dozens of groups, whose threads poll until the process ends. So reuse them.
    groups, new_group = {}, dist.new_group

    def shared_group(ranks=None, **options):
        if (key := ranks and tuple(ranks)) not in groups:
            groups[key] = new_group(ranks, **options)
        return groups[key]

    dist.new_group, dist.destroy_process_group = shared_group, lambda *_: None

    from megatron.core.dist_checkpointing.strategies import filesystem_async, torch as strategy
    from megatron.core.optimizer.distrib_optimizer import DistributedOptimizer
    from megatron.core.tensor_parallel import random

    random.CudaRNGStatesTracker.fork = lambda *_: contextlib.nullcontext()
    # The saver would spawn this process, and so import torch again.
    filesystem_async._results_queue = multiprocessing.get_context("fork").Manager().Queue()
    shard = strategy.ShardMetadata
    strategy.ShardMetadata = lambda *args, **options: shard(
        *(arg.replace("/cuda", "/cpu") if isinstance(arg, str) else arg for arg in args),
        **{k: v.replace("/cuda", "/cpu") if isinstance(v, str) else v for k, v in options.items()},
    )
    # With torch's Adam in place of a fused one, it looks for a step that it did not load.
    restore = DistributedOptimizer._set_main_param_and_optimizer_states

    def restore_with_step(self, parameter, tensors):
        step = self._get_main_param_and_optimizer_states(parameter)["step"].clone()
        return restore(self, parameter, {**tensors, "step": step})

    DistributedOptimizer._set_main_param_and_optimizer_states = restore_with_step
    gc.freeze()  # each save and load collects garbage, which is slow with all that was imported


@dataclass(frozen=True)
class Job:
    model: dict
    """Fields of `TransformerConfig`."""
    vocabulary: int
    tied: bool = True
    positions: int = 0
    """The size of a learned, frozen position embedding. With none, it is rotary."""
    tp: int = 1
    pp: int = 1
    ep: int = 1
    dtype: torch.dtype = torch.bfloat16
    optimizer: str | None = "distributed"
    ddp: dict = field(default_factory=dict)

    def start(self):
        run_on_cpu()
        return Running(self)


class Running:
    def __init__(self, job):
        from megatron.core import parallel_state as mpu
        from megatron.core.models.gpt import GPTModel
        from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
        from megatron.core.transformer import TransformerConfig

        mpu.destroy_model_parallel()
        mpu.initialize_model_parallel(job.tp, job.pp, expert_model_parallel_size=job.ep)
        self.job, self.mpu = job, mpu
        torch.manual_seed(0)
        self.config = config = TransformerConfig(
            **job.model,
            gated_linear_unit=True,
            activation_func=torch.nn.functional.silu,
            hidden_dropout=0.0,
            attention_dropout=0.0,
            use_cpu_initialization=True,
            bf16=job.dtype == torch.bfloat16,
            params_dtype=job.dtype,
            pipeline_dtype=job.dtype,
            tensor_model_parallel_size=job.tp,
            pipeline_model_parallel_size=job.pp,
            expert_model_parallel_size=job.ep,
        )
        self.model = GPTModel(
            config,
            get_gpt_layer_local_spec(config.num_moe_experts, normalization=config.normalization),
            job.vocabulary,
            job.positions or 64,
            pre_process=mpu.is_pipeline_first_stage(),
            post_process=mpu.is_pipeline_last_stage(),
            share_embeddings_and_output_weights=job.tied,
            position_embedding_type="learned_absolute" if job.positions else "rope",
            rotary_base=500,
        ).to(job.dtype)
        if job.positions and self.model.pre_process:
            self.model.embedding.position_embeddings.weight.requires_grad_(False)
        self.optimizer = job.optimizer and self._stepped_optimizer()

    def _stepped_optimizer(self):
        from megatron.core.distributed import (
            DistributedDataParallel as Ddp,
            DistributedDataParallelConfig as DdpConfig,
        )
        from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer

        distributed = self.job.optimizer == "distributed"
        settings = DdpConfig(use_distributed_optimizer=distributed, **self.job.ddp)
        self.ddp = Ddp(self.config, settings, self.model)
        config = OptimizerConfig(
            lr=0.5,
            clip_grad=0.0,
            bf16=self.config.bf16,
            params_dtype=self.job.dtype,
            use_distributed_optimizer=distributed,
        )
        optimizer = get_megatron_optimizer(config, [self.ddp])
        optimizer.step()  # torch's Adam has no state before its first
        return optimizer

    def _sharded(self, metadata, optimizer, loading=False):
        group = self.mpu.get_data_parallel_group(with_context_parallel=True)
        metadata = {**metadata, "dp_cp_group": group}
        state = {"model": self.model.sharded_state_dict(metadata=metadata)}
        if optimizer:
            state["optimizer"] = optimizer.sharded_state_dict(
                state, is_loading=loading, metadata=metadata
            )
        return state

    def load(self, root):
        """As `megatron.training.checkpointing.load_checkpoint` does, which is not in the wheel."""
        from megatron.core import dist_checkpointing

        tracked = (Path(root) / "latest_checkpointed_iteration.txt").read_text()
        folder = str(Path(root) / (tracked if tracked == "release" else f"iter_{int(tracked):07}"))
        metadata = dist_checkpointing.load_content_metadata(folder)
        state = dist_checkpointing.load(self._sharded(metadata, self.optimizer, True), folder)
        self.model.load_state_dict(state["model"])
        if self.optimizer:
            self.optimizer.load_state_dict(state["optimizer"])
        return state

    def _args(self):
        return Namespace(
            **self.job.model,
            group_query_attention=True,
            swiglu=True,
            rotary_base=500,
            vocab_size=24,
            tensor_model_parallel_size=self.job.tp,
            pipeline_model_parallel_size=self.job.pp,
            untie_embeddings_and_output_weights=not self.job.tied,
        )

    def save(self, folder, sharding="dp_reshardable", args=True, **metadata):
        from megatron.core import dist_checkpointing

        Path(folder).mkdir(parents=True, exist_ok=True)
        dist.barrier()
        metadata |= {"distrib_optim_sharding_type": sharding, "chained_optim_avoid_prefix": True}
        state = self._sharded(metadata, self.optimizer) | ({"args": self._args()} if args else {})
        dist_checkpointing.save(state, str(folder), content_metadata=metadata)

    def save_legacy(self, folder):
        """As `save_checkpoint` does under `--ckpt-format torch`."""
        name = f"mp_rank_{self.mpu.get_tensor_model_parallel_rank():02}"
        name += f"_{self.mpu.get_pipeline_model_parallel_rank():03}" * (self.job.pp > 1)
        (rank := Path(folder) / name).mkdir(parents=True, exist_ok=True)
        if self.job.optimizer == "distributed":
            self.optimizer.save_parameter_state(rank / "distrib_optim.pt")
        if self.mpu.get_data_parallel_rank() == 0:
            state = {"model": self.model.state_dict(), "optimizer": self.optimizer.state_dict()}
            common = {"args": self._args(), "checkpoint_version": 3.0}
            torch.save(state | common, rank / "model_optim_rng.pt")
        dist.barrier()

    def held(self):
        """This rank's tensors under the corpus's keys, each with the flat range that it has."""
        first_layer = self.model.decoder.layers[0].layer_number - 1
        held = {}
        for name, parameter in self.model.named_parameters():
            parts = name.split(".")
            if parts[1] == "layers":
                parts[2] = str(int(parts[2]) + first_layer)
            if "local_experts" in parts:
                count = self.config.num_moe_experts // self.job.ep
                parts[6] = str(int(parts[6]) + count * self.mpu.get_expert_model_parallel_rank())
            name = ".".join(parts)
            if self.job.tied and name == "output_layer.weight":
                name = "embedding.word_embeddings.weight"
            held[f"model/{name}"] = parameter.detach().flatten().clone(), slice(None)
            slots, span = self._slots(parameter)
            held |= {
                f"optim/{name}/{k}": (v.detach().flatten().clone(), span) for k, v in slots.items()
            }
        return held

    def _slots(self, parameter):
        for each in self.optimizer.chained_optimizers if self.optimizer else ():
            if self.job.optimizer == "distributed" and parameter in each.model_param_gbuf_map:
                slots = each._get_main_param_and_optimizer_states(parameter)
                span = each._get_model_param_range_map(parameter)["param"]
                slots["master"] = slots.pop("param")
                return slots, slice(span.start, span.end)
            master = getattr(parameter, "main_param", parameter)
            if self.job.optimizer == "plain" and master in each.optimizer.state:
                slots = each.optimizer.state[master]
                return slots | ({} if master is parameter else {"master": master}), slice(None)
        return {}, None

    def logits(self, tokens):
        length = tokens.shape[1]
        mask = torch.ones(length, length).triu(1).bool()[None, None]
        with torch.no_grad():
            return self.model(tokens, None, mask, runtime_gather_output=True)
