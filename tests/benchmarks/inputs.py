"""The benchmark's inputs, each made once by a function that is given its path.

Real gloo ranks write the DCP, fairscale and DTensor inputs. The metaseq and ZeRO inputs come from
ckptreg's own writers, whose output tests/interop gives to the real loaders.
"""

import json

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from safetensors.torch import save_file
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh

import ckptreg
from tests.benchmarks import models
from tests.support.ranks import run_ranks

PARAMS = {"dim": 2048, "n_layers": 16, "n_heads": 32, "vocab_size": 32000, "norm_eps": 1e-5}


def _fsdp2_state(model, tp):
    mesh = init_device_mesh("cpu", (dist.get_world_size() // tp, tp), mesh_dim_names=("dp", "tp"))
    state = {}
    for name, (shape, dim) in model.items():
        weight = models.values(name, shape)
        if tp > 1 and dim is not None:
            weight = distribute_tensor(weight, mesh["tp"], [Shard(dim)], src_data_rank=None)
        module = nn.Module()
        module.weight = nn.Parameter(weight)
        state[name] = fully_shard(module, mesh=mesh["dp"]).state_dict()["weight"]
    return state


def _save_dcp(path, model, tp):
    dcp.save({"model": _fsdp2_state(model, tp)}, checkpoint_id=path)


def _save_small(path):
    """Make the DTensors that FSDP2 would, without the cost of wrapping 5,000 modules."""
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    state = {
        name: distribute_tensor(weight, mesh, [Shard(0)], src_data_rank=None)
        for name, weight in models.state(models.small()).items()
    }
    dcp.save({"model": state}, checkpoint_id=path)


def _save_dtensors(path):
    name = f"model_world_size_{dist.get_world_size()}_rank_{dist.get_rank()}.pt"
    torch.save(_fsdp2_state(models.llama(), 1), path / name)


def _save_slices(path):
    state, rank = {}, dist.get_rank()
    for name, (shape, dim) in models.llama().items():
        weight = models.values(name, shape)
        part = weight if dim is None else weight.chunk(dist.get_world_size(), dim)[rank]
        state[name] = part.clone(memory_format=torch.contiguous_format)
    torch.save(state, path / f"consolidated.{rank:02}.pth")


def dcp_4(path):
    run_ranks(_save_dcp, 4, path, models.llama(), 1)


def dcp_2x2(path):
    run_ranks(_save_dcp, 4, path, models.llama(), 2)


def dcp_small(path):
    run_ranks(_save_small, 4, path)


def dtensor_4(path):
    path.mkdir()
    run_ranks(_save_dtensors, 4, path)


def fairscale_4(path):
    path.mkdir()
    (path / "params.json").write_text(json.dumps(PARAMS))
    run_ranks(_save_slices, 4, path)


def one_file(path, layers=16):
    path.mkdir()
    (path / "params.json").write_text(json.dumps(PARAMS | {"n_layers": layers}))
    torch.save(models.state(models.llama(layers)), path / "consolidated.00.pth")


def four_layers(path):
    one_file(path, 4)


def fp32(path):
    path.mkdir()
    save_file(models.state(models.llama(), torch.float32), path / "model.safetensors")


def _opt_with_adam():
    model = models.opt()
    slots = {k: {"step": 9, **models.adam_slots(k, shape)} for k, (shape, _) in model.items()}
    group = {"lr": 1e-4, "betas": (0.9, 0.95), "eps": 1e-8, "weight_decay": 0.1}
    optimizer = {"state": slots, "param_groups": [{**group, "params": list(model)}]}
    return ckptreg.Checkpoint.from_state_dict(
        {"model": models.state(model), "optimizer": optimizer}
    )


def metaseq_2x8(path):
    ckptreg.write(_opt_with_adam(), path, "metaseq", layout="tp=2,dp=8")


def zero3_4(path):
    ckptreg.write(_opt_with_adam(), path, "deepspeed", layout="dp=4", stage=3)
