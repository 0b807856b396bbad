"""A mixture of experts that trains under Megatron-Core's own pipeline schedules, on CPU ranks.

    job = Pipeline("--pipeline-model-parallel-size 2 --expert-model-parallel-size 2")
    losses = job.train(range(3))

The flags are those that a conversion's report gives for its layout.
"""

import re
import shlex
import zlib
from argparse import Namespace
from pathlib import Path

import torch
import torch.distributed as dist
from torch.nn import functional

from tests.support.megatron_runner import adapt_experts, run_blocks_on_cpu

VOCABULARY, LENGTH, BATCH = 32, 8, 4
MODEL = {
    "num_layers": 4,
    "hidden_size": 16,
    "num_attention_heads": 4,
    "num_query_groups": 2,
    "kv_channels": 4,
    "ffn_hidden_size": 12,
    "moe_ffn_hidden_size": 12,
    "num_moe_experts": 4,
    "moe_router_load_balancing_type": "none",
    "moe_token_dispatcher_type": "allgather",
    "normalization": "RMSNorm",
    "layernorm_epsilon": 1e-5,
    "add_bias_linear": False,
}
# A large epsilon keeps gradients that are only rounding noise from moving their weights.
ADAM = {"lr": 0.02, "min_lr": 0.002, "adam_eps": 1e-3, "weight_decay": 0.0}
_FIELDS = {"num_virtual_stages_per_pipeline_rank": "virtual_pipeline_model_parallel_size"}


def tokens_of(step):
    generator = torch.Generator().manual_seed(step)
    return torch.randint(VOCABULARY, (BATCH, LENGTH + 1), generator=generator)


def layout_flags(report):
    """The world size and the flags that a report gives for the layout."""
    pattern = r"For this layout, start Megatron with a world size of (\d+) and (.*)\. Its .*"
    (found,) = filter(None, (re.fullmatch(pattern, note.message) for note in report.notes))
    return int(found[1]), found[2]


def _fields(flags):
    fields = {}
    for flag in f" {flags}".split(" --")[1:]:
        name, *value = shlex.split(flag)
        name, value = name.replace("-", "_"), value[0] if value else True
        fields[_FIELDS.get(name, name)] = int(value) if str(value).isdecimal() else value
    return fields


class _Norm(torch.nn.RMSNorm):
    """Megatron's wrapper of torch's norm refuses sequence parallelism, which only needs a mark."""

    def __init__(self, config, hidden_size, eps=1e-5, **_):
        super().__init__(hidden_size, eps)
        self.weight.sequence_parallel = config.sequence_parallel


class Pipeline:
    """One rank of a job. `changes` are fields of `TransformerConfig`."""

    def __init__(self, flags, dtype=torch.float32, tied=False, ddp=None, optimizer=None, **changes):
        run_blocks_on_cpu()
        from megatron.core import parallel_state as mpu
        from megatron.core.distributed import (
            DistributedDataParallel,
            DistributedDataParallelConfig,
            finalize_model_grads,
        )
        from megatron.core.optimizer import OptimizerConfig
        from megatron.core.transformer import TransformerConfig

        self.mpu, self.tied, self.fields = mpu, tied, MODEL | changes | _fields(flags)
        self.precision = {"bf16": dtype == torch.bfloat16, "params_dtype": dtype}
        self.config = config = TransformerConfig(
            **self.fields,
            **self.precision,
            pipeline_dtype=dtype,
            gated_linear_unit=True,
            activation_func=functional.silu,
            hidden_dropout=0.0,
            attention_dropout=0.0,
            use_cpu_initialization=True,
            finalize_model_grads_func=finalize_model_grads,
        )
        mpu.destroy_model_parallel()
        mpu.initialize_model_parallel(
            config.tensor_model_parallel_size,
            config.pipeline_model_parallel_size,
            config.virtual_pipeline_model_parallel_size,
            expert_model_parallel_size=config.expert_model_parallel_size,
            expert_tensor_parallel_size=config.expert_tensor_parallel_size,
        )
        virtual = config.virtual_pipeline_model_parallel_size
        self.chunks = [self._chunk(stage) for stage in (range(virtual) if virtual else [None])]
        self.settings = {"use_distributed_optimizer": True, **ADAM, **(optimizer or {})}
        self.ddp = {"use_distributed_optimizer": self.settings["use_distributed_optimizer"]}
        self.ddp |= {"grad_reduce_in_fp32": True, **(ddp or {})}
        self.wrapped = [
            DistributedDataParallel(
                config, DistributedDataParallelConfig(**self.ddp), chunk, disable_bucketing=n > 0
            )
            for n, chunk in enumerate(self.chunks)
        ]
        self.optimizer = self._optimizer(
            OptimizerConfig(**self.settings, **self.precision, clip_grad=0.0)
        )

    def _optimizer(self, config):
        from megatron.core.optimizer import get_megatron_optimizer

        return get_megatron_optimizer(config, self.wrapped)

    def _chunk(self, stage):
        from megatron.core.models.gpt import GPTModel
        from megatron.core.models.gpt.gpt_layer_specs import get_gpt_decoder_block_spec

        config, mpu = self.config, self.mpu
        spec = get_gpt_decoder_block_spec(config, False, normalization="RMSNorm", vp_stage=stage)
        spec.layer_norm = _Norm
        for layer in spec.layer_specs:
            layer.submodules.input_layernorm = layer.submodules.pre_mlp_layernorm = _Norm
        torch.manual_seed(0)
        chunk = GPTModel(
            config,
            spec,
            VOCABULARY,
            64,
            pre_process=mpu.is_pipeline_first_stage(False, stage),
            post_process=mpu.is_pipeline_last_stage(False, stage),
            share_embeddings_and_output_weights=self.tied,
            position_embedding_type="rope",
            vp_stage=stage,
        ).to(config.params_dtype)
        for name, parameter in chunk.named_parameters():
            # Copies of a tensor get equal values, and the parts and experts of others do not.
            is_tied = self.tied and ("word_embeddings" in name or "output_layer" in name)
            seed = ["tied"] if is_tied else [name, stage, mpu.get_pipeline_model_parallel_rank()]
            if "experts" in name:
                seed += [
                    mpu.get_expert_model_parallel_rank(),
                    mpu.get_expert_tensor_parallel_rank(),
                ]
            elif parameter.ndim == 2 and "router" not in name:
                seed.append(mpu.get_tensor_model_parallel_rank())
            torch.manual_seed(zlib.crc32(str(seed).encode()))
            parameter.data.normal_(float(parameter.ndim == 1), 0.3)
        adapt_experts(chunk)
        return chunk

    def train(self, steps):
        """Take these steps, and return each one's mean loss over all ranks."""
        from megatron.core.pipeline_parallel import get_forward_backward_func

        mpu, losses = self.mpu, []
        for step in steps:
            rows = tokens_of(step)[
                mpu.get_data_parallel_rank() :: mpu.get_data_parallel_world_size()
            ]
            for chunk in self.wrapped:
                chunk.zero_grad_buffer()
            self.optimizer.zero_grad()
            results = get_forward_backward_func()(
                forward_step_func=_forward,
                data_iterator=[iter(rows[:, None]) for _ in self.chunks],
                model=self.wrapped,
                num_microbatches=len(rows),
                seq_length=LENGTH,
                micro_batch_size=1,
            )
            self.optimizer.step()
            total = torch.tensor(float(sum(result["loss"] for result in results)))
            dist.all_reduce(total)
            losses.append(total.item() / BATCH / self.config.tensor_model_parallel_size)
        return losses

    def _sharded(self, metadata, loading=False):
        group = self.mpu.get_data_parallel_group(with_context_parallel=True)
        metadata = {**metadata, "dp_cp_group": group, "checkpoint_version": 3.0}
        state = {
            f"model{n}": chunk.sharded_state_dict(metadata=metadata)
            for n, chunk in enumerate(self.chunks)
        }
        optimizer = self.optimizer.sharded_state_dict(state, is_loading=loading, metadata=metadata)
        return state | {"optimizer": optimizer}

    def _args(self):
        """The part of Megatron-LM's `args` that describes the model, layout and optimizer."""
        sizes = [f"{axis}_model_parallel_size" for axis in ("tensor", "pipeline", "expert")]
        args = {**self.fields, **self.settings, **{key: getattr(self.config, key) for key in sizes}}
        return Namespace(
            **args,
            num_experts=self.config.num_moe_experts,
            swiglu=True,
            group_query_attention=True,
            position_embedding_type="rope",
            rotary_base=10000,
            max_position_embeddings=64,
            vocab_size=VOCABULARY,
            transformer_impl="local",
            untie_embeddings_and_output_weights=not self.tied,
            accumulate_allreduce_grads_in_fp32=True,
            overlap_grad_reduce=self.ddp.get("overlap_grad_reduce", False),
            ddp_bucket_size=self.ddp.get("bucket_size"),
        )

    def save(self, root, iteration, sharding="dp_reshardable", args=True):
        from megatron.core import dist_checkpointing

        (folder := Path(root) / f"iter_{iteration:07}").mkdir(parents=True, exist_ok=True)
        dist.barrier()
        metadata = {"chained_optim_avoid_prefix": sharding != "fully_sharded_bucket_space"}
        metadata |= {"distrib_optim_sharding_type": sharding} if sharding else {}
        common = {"iteration": iteration, "checkpoint_version": 3.0}
        common |= {"args": self._args()} if args else {}
        dist_checkpointing.save(
            self._sharded(metadata) | common, str(folder), content_metadata=metadata
        )
        (Path(root) / "latest_checkpointed_iteration.txt").write_text(str(iteration))
        dist.barrier()

    def load(self, root):
        from megatron.core import dist_checkpointing

        (folder,) = map(str, Path(root).glob("iter_*"))
        self.optimizer.step()  # torch's Adam has no state before its first
        metadata = dist_checkpointing.load_content_metadata(folder)
        state = dist_checkpointing.load(self._sharded(metadata, loading=True), folder)
        for n, chunk in enumerate(self.chunks):
            chunk.load_state_dict(state[f"model{n}"])
        with torch.no_grad():  # some forms copy into fp32 parameters without this
            self.optimizer.load_state_dict(state["optimizer"])
        # Megatron gives the states of torch's Adam one tensor for their step, and each advances it.
        for each in self.optimizer.chained_optimizers:
            for slots in each.optimizer.state.values():
                slots.update({"step": slots["step"].clone()} if "step" in slots else {})
        return state


def _forward(rows, model):
    tokens = next(rows)
    output = model(tokens[:, :-1], None, None, labels=tokens[:, 1:].contiguous())
    return output, _loss


def _loss(losses):
    mean = losses.float().mean()
    return mean, {"loss": mean.item()}
