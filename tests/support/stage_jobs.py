"""A small mixture of experts on real ranks, under torch's own pipeline schedule."""

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_state_dict,
    set_state_dict,
)
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.pipelining import PipelineStage, ScheduleGPipe
from torch.distributed.tensor import DTensor

LAYERS, EXPERTS, WIDTH = 4, 4, 8


class Summed(torch.autograd.Function):
    """Sums over `ep`: the experts' outputs going forward, or their input's gradient."""

    @staticmethod
    def forward(ctx, x, group, is_output):
        ctx.group, ctx.is_output = group, is_output
        x = x.clone()
        if is_output:
            dist.all_reduce(x, group=group)
        return x

    @staticmethod
    def backward(ctx, grad):
        grad = grad.clone()
        if not ctx.is_output:
            dist.all_reduce(grad, group=ctx.group)
        return grad, None, None


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.experts = nn.ModuleDict({str(n): nn.Linear(WIDTH, WIDTH) for n in range(EXPERTS)})

    def forward(self, x, group):
        inner = Summed.apply(self.norm(x), group, False)
        return x + Summed.apply(sum(e(inner).tanh() for e in self.experts.values()), group, True)


class Stage(nn.Module):
    def __init__(self, mesh, layers, from_zero):
        super().__init__()
        self.group = mesh.get_group("ep")
        self.embed = nn.Embedding(12, WIDTH)
        self.layers = nn.ModuleDict({str(n): Layer() for n in range(LAYERS)})
        self.head = nn.Linear(WIDTH, 12)
        self.embed = self.embed if 0 in layers else None
        self.head = self.head if LAYERS - 1 in layers else None
        self.layers = _only(self.layers, layers, from_zero)
        for layer in self.layers.values():
            layer.experts = _only(layer.experts, _block(EXPERTS, mesh["ep"]), from_zero)

    def forward(self, x):
        x = self.embed(x) if self.embed else x
        for layer in self.layers.values():
            x = layer(x, self.group)
        return self.head(x) if self.head else x


def _block(count, mesh):
    size = count // mesh.size()
    return range(mesh.get_local_rank() * size, (mesh.get_local_rank() + 1) * size)


def _only(modules, numbers, from_zero):
    return nn.ModuleDict({str(n - numbers[0] * from_zero): modules[str(n)] for n in numbers})


class Job:
    def __init__(self, sizes, seed, *, uneven=None, from_zero=False):
        self.mesh = mesh = init_device_mesh("cpu", sizes, mesh_dim_names=("pp", "ep", "dp"))
        self.stage = mesh.get_local_rank("pp")
        torch.manual_seed(seed)
        layers = uneven[self.stage] if uneven else _block(LAYERS, mesh["pp"])
        self.model = fully_shard(Stage(mesh, layers, from_zero), mesh=mesh["dp"])
        groups = [
            {"params": [p for p in self.model.parameters() if p.ndim == ndim], "lr": ndim / 100}
            for ndim in (2, 1)
        ]
        self.optimizer = torch.optim.AdamW(groups)
        stage = PipelineStage(
            self.model, self.stage, sizes[0], torch.device("cpu"), group=mesh.get_group("pp")
        )
        self.schedule = ScheduleGPipe(stage, 4, lambda out, wanted: (out - wanted).square().mean())

    def step(self, number):
        """Train on one batch. The last stage returns its loss."""
        data = torch.Generator().manual_seed(number)
        tokens, wanted = torch.randint(12, (8,), generator=data), torch.randn(8, 12, generator=data)
        losses = []
        self.optimizer.zero_grad()
        last = {"target": wanted, "losses": losses} if self.model.head else {}
        self.schedule.step(*([tokens] if self.model.embed else []), **last)
        self.optimizer.step()
        return float(sum(losses).detach()) if losses else None

    def weights(self):
        state = self.model.state_dict().items()
        return {k: v.full_tensor() if isinstance(v, DTensor) else v for k, v in state}

    def state(self, flat=False):
        options = StateDictOptions(flatten_optimizer_state_dict=flat)
        model, optimizer = get_state_dict(self.model, self.optimizer, options=options)
        return {"model": model, "optimizer": optimizer}

    def load(self, state, flat=False):
        set_state_dict(
            self.model,
            self.optimizer,
            model_state_dict=state["model"],
            optim_state_dict=state["optimizer"],
            options=StateDictOptions(flatten_optimizer_state_dict=flat),
        )
