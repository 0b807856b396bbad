"""Real DeepSpeed jobs with stages, experts, tensor slices, Muon, or no ZeRO, on gloo ranks.

All ranks see the same batch, and a weight starts from its global name. So a step does not depend
on the layout.
"""

import importlib
import zlib
from dataclasses import dataclass, field
from unittest.mock import patch

import torch
import torch.distributed as dist
from torch import nn

from tests.support.deepspeed_jobs import _adam_classes, import_deepspeed

WIDTH, TOKENS, EXPERTS = 6, 12, 4
CUTS = {
    "query_key_value.": (0, 1),
    "dense.weight": (1, 1),
    "dense_h_to_4h.": (0, 2),
    "dense_4h_to_h.weight": (1, 1),
}
"""The dim and the number of fused parts of what the tensor-parallel layer cuts."""
AUTO_TP = [
    {"patterns": [r".*fused\.weight$"], "shape": [[4, 2], -1], "partition_dim": 0},
    {"patterns": [r".*mix\.weight$"], "partition_type": "row"},
    {"patterns": [r".*up\.weight$"]},
    {"patterns": [r".*down\.weight$"], "partition_type": "row"},
]


def loss_of(logits, labels):
    return nn.functional.cross_entropy(logits.float().flatten(0, 1), labels.flatten())


class Experts(nn.Module):
    def __init__(self, ep):
        from deepspeed.moe.layer import MoE

        super().__init__()
        expert = nn.Sequential(nn.Linear(WIDTH, 5), nn.Tanh(), nn.Linear(5, WIDTH))
        exact = {"capacity_factor": 4.0, "use_rts": False, "top2_2nd_expert_sampling": False}
        self.moe = MoE(WIDTH, expert, EXPERTS, ep, k=2, **exact)

    def forward(self, hidden):
        return hidden + self.moe(hidden)[0]


class Plain(nn.Module):
    def __init__(self, ep):
        super().__init__()
        self.embed = nn.Embedding(TOKENS, WIDTH)
        self.fused, self.mix = nn.Linear(WIDTH, 6, bias=False), nn.Linear(4, WIDTH, bias=False)
        self.up, self.down = nn.Linear(WIDTH, 13), nn.Linear(13, WIDTH)
        self.blocks = nn.Sequential(*(Experts(ep) for _ in range(2 if ep else 0)))
        self.lm_head = nn.Linear(WIDTH, TOKENS)
        self.register_buffer("scale", torch.ones(1))

    def forward(self, tokens, labels):
        fused = self.fused(self.embed(tokens) * self.scale.item()).tanh()
        queries, keys = fused.split(fused.shape[-1] // 3 * 2, -1)
        hidden = self.mix(queries * keys.repeat_interleave(2, -1))
        return loss_of(self.lm_head(self.blocks(self.down(self.up(hidden).tanh()))), labels)


class _Summed(torch.autograd.Function):
    """Sums over the tensor-parallel ranks, on the way forward or on the way back."""

    @staticmethod
    def forward(context, value, group, forward):
        context.group = None if forward else group
        return _sum(value, group if forward else None)

    @staticmethod
    def backward(context, gradient):
        return _sum(gradient, context.group), None, None


def _sum(value, group):
    value = value.clone()
    if group is not None:
        dist.all_reduce(value, group=group)
    return value


class Sliced(nn.Module):
    """A layer with the names and the cuts of Megatron-DeepSpeed's."""

    def __init__(self, tp):
        super().__init__()
        self.group, self.input_layernorm = None, nn.LayerNorm(WIDTH)
        self.self_attention, self.mlp = nn.Module(), nn.Module()
        self.self_attention.query_key_value = nn.Linear(WIDTH, 3 * WIDTH // tp)
        self.self_attention.dense = nn.Linear(WIDTH // tp, WIDTH)
        self.mlp.dense_h_to_4h = nn.Linear(WIDTH, 16 // tp)
        self.mlp.dense_4h_to_h = nn.Linear(8 // tp, WIDTH)

    def forward(self, hidden):
        def reduced(linear, inner):
            return _Summed.apply(inner @ linear.weight.T, self.group, True) + linear.bias

        copied = _Summed.apply(self.input_layernorm(hidden), self.group, False)
        heads = self.self_attention.query_key_value(copied).unflatten(-1, (-1, 3)).tanh().prod(-1)
        gate, up = self.mlp.dense_h_to_4h(copied).chunk(2, -1)
        inner = gate.tanh() * up
        return reduced(self.self_attention.dense, heads) + reduced(self.mlp.dense_4h_to_h, inner)


def _pipeline(job):
    from deepspeed.pipe import LayerSpec, PipelineModule, TiedLayerSpec
    from deepspeed.runtime import utils
    from deepspeed.runtime.pipe.topology import PipeModelDataParallelTopology

    head = {"forward_fn": lambda layer, hidden: hidden @ layer.weight.T}
    middle = LayerSpec(Sliced, job.tp) if job.tp else LayerSpec(nn.Linear, WIDTH, WIDTH)
    # A stage without experts would not join the others in making their process groups.
    mixture = LayerSpec(Experts, job.ep) if job.ep else middle
    layers = [
        TiedLayerSpec("embed", nn.Embedding, TOKENS, WIDTH),
        LayerSpec(nn.LayerNorm, WIDTH),
        LayerSpec(nn.Tanh),
        mixture,
        torch.tanh,
        mixture,
        middle,
        TiedLayerSpec("embed", nn.Embedding, TOKENS, WIDTH, **head),
    ]
    data = dist.get_world_size() // job.pp // (job.tp or 1)
    topology = PipeModelDataParallelTopology(job.pp, job.tp, data) if job.tp else None
    with patch.object(utils, "partition_balanced", lambda **_: list(job.parts)):
        method = "parameters" if job.parts else "uniform"
        model = PipelineModule(layers, job.pp, topology, loss_of, partition_method=method)
    for layer in model.modules():
        if isinstance(layer, Sliced) and job.tp > 1:
            layer.group = model.mpu().get_slice_parallel_group()
    return model


@dataclass(frozen=True)
class Job:
    stage: int
    precision: str = "fp32"
    pp: int = 0
    ep: int = 0
    tp: int = 0
    """With `pp`, slices as Megatron-DeepSpeed's. Without, AutoTP's."""
    optimizer: str = "AdamW"
    parts: tuple = ()
    max_group_size: int = 178956971
    config: dict = field(default_factory=dict)

    def start(self, seed):
        deepspeed, fused = import_deepspeed(), _adam_classes()
        from deepspeed.moe.utils import split_params_into_different_moe_groups_for_optimizer

        importlib.reload(deepspeed.utils.groups)  # it remembers the previous job's
        model = _pipeline(self) if self.pp else Plain(self.ep)
        for name, parameter in model.named_parameters():
            parameter.data.copy_(self._first_value(model, name, parameter, seed))
        buckets = {"reduce_bucket_size": 1000, "allgather_bucket_size": 1000}
        config = {
            "train_micro_batch_size_per_gpu": 2,
            "gradient_clipping": 0.0,
            "zero_allow_untested_optimizer": True,
            "zero_optimization": {"stage": self.stage, **buckets},
            "bf16": {"enabled": self.precision == "bf16"},
            "fp16": {"enabled": self.precision == "fp16", "initial_scale_power": 4},
            "pipeline": {"pipe_partitioned": False, "grad_partitioned": False},
            **self.config,
        }
        if self.tp > 1 and not self.pp:
            specs = {"use_default_specs": False, "layer_specs": AUTO_TP}
            config["tensor_parallel"] = {"autotp_size": self.tp, "partition_config": specs}
        if self.optimizer == "Muon" or (self.tp and not self.pp):
            settings = {"lr": 0.01} | ({} if self.optimizer == "Muon" else {"torch_adam": True})
            config["optimizer"] = {"type": self.optimizer, "params": settings}
            return deepspeed.initialize(model=model, config=config)[0]
        parameters = list(model.parameters())
        groups = [
            {"params": [p for p in parameters if p.ndim == 2], "name": "matrices"},
            {"params": [p for p in parameters if p.ndim == 1], "name": "rest", "weight_decay": 0.0},
        ]
        if self.ep:
            groups = split_params_into_different_moe_groups_for_optimizer(
                groups, self.max_group_size
            )
        kind = fused.FusedAdam if self.optimizer == "FusedAdam" else torch.optim.AdamW
        optimizer = kind(groups, lr=0.01, weight_decay=0.1)
        return deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0]

    def _first_value(self, model, name, parameter, seed):
        dim, sections = self._cut(name) if self.pp else (None, 1)
        shape = [
            size * self.tp if index == dim else size for index, size in enumerate(parameter.shape)
        ]
        generator = torch.Generator().manual_seed(
            zlib.crc32(self.global_name(name).encode()) + seed
        )
        whole = torch.randn(shape, generator=generator) / 3
        if dim is None:
            return whole
        rank = model.mpu().get_slice_parallel_rank()
        return torch.cat(
            [part.chunk(self.tp, dim)[rank] for part in whole.chunk(sections, dim)], dim
        )

    def _cut(self, name):
        cuts = (
            CUTS
            if self.pp
            else {"up.": (0, 1), "down.weight": (1, 1), "mix.": (1, 1), "fused.": (0, 0)}
        )
        return next((cut for part, cut in cuts.items() if part in name and self.tp > 1), (None, 1))

    def global_name(self, name):
        before, mark, after = name.partition("deepspeed_experts.")
        if not mark:
            return name
        number, rest = after.split(".", 1)
        first = dist.get_rank() % self.ep * EXPERTS // self.ep
        return f"{before}{mark}{first + int(number)}.{rest}"

    def weights(self, engine):
        """The whole model, from what all ranks hold."""
        parameters = list(engine.module.named_parameters())
        with import_deepspeed().zero.GatheredParameters([p for _, p in parameters]):
            own = {self.global_name(name): p.detach().clone() for name, p in parameters}
        dist.all_gather_object(ranks := [None] * dist.get_world_size(), own)
        whole = {}
        for name in {name: None for each in ranks for name in each}:
            parts, (dim, sections) = [each[name] for each in ranks if name in each], self._cut(name)
            if dim is None:
                whole[name] = parts[0]
                continue
            pieces = [
                p.chunk(sections, dim) if sections else p.split([2, 1]) for p in parts[: self.tp]
            ]
            whole[name] = torch.cat(
                [p for section in zip(*pieces, strict=True) for p in section], dim
            )
        return whole

    def train(self, engine, steps):
        """Take some steps, and return their losses and the weights."""
        losses = []
        for _ in range(steps):
            generator = torch.Generator().manual_seed(engine.global_steps)
            tokens = torch.randint(TOKENS, (2, 5), generator=generator)
            if self.pp:
                losses.append(engine.train_batch(iter([(tokens, tokens.flip(1))])).item())
            else:
                engine.backward(loss := engine(tokens, tokens.flip(1)))
                engine.step()
                losses.append(loss.item())
        return {"losses": torch.tensor(losses), **self.weights(engine)}

    def client_state(self):
        """What Megatron-DeepSpeed saves of its arguments and of its cuts."""
        info = {"pipeline_replicated_parameter_patterns": ["tied_modules"]}
        state = {"universal_checkpoint_info": info} if self.pp and not self.ep else {}
        if self.pp and self.tp:
            info["tp_replicated_parameter_patterns"] = [
                r"tied_|\d+.(weight|bias)|.*norm",
                r".*(dense|to_h).bias",
            ]
            info["parameter_with_row_parallelism_patterns"] = [r".*(dense|to_h).weight"]
            info["parameter_with_2_sub_params_cat_dim_0"] = [r"\d+.mlp.dense_h_to_4h"]
            state["args"] = {"hidden_size": WIDTH, "tensor_model_parallel_size": self.tp}
        return state
