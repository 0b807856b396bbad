"""Small DTensors and ShardedTensors of every kind, for 4 real ranks to save."""

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed._shard import sharded_tensor
from torch.distributed._shard.metadata import ShardMetadata
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module
from torch.distributed.tensor.placement_types import _StridedShard

from tests.support.compare import arange

ROWS = [(0, 1), (1, 5), (6, 1), (7, 3)]


def save_all(folder):
    rank = dist.get_rank()
    line = init_device_mesh("cpu", (4,))
    grid = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))

    def save(case, tree, name="rank{}.pt"):
        file = folder / case / name.format(rank)
        file.parent.mkdir(parents=True, exist_ok=True)
        torch.save(tree, file)

    def spread(tensor, mesh=line, *placements):
        return distribute_tensor(tensor, mesh, placements or [Shard(0)], src_data_rank=None)

    def fsdp_over_tp(rows):
        layer = nn.Linear(2, rows, bias=False)
        layer.weight.data = arange(rows, 2)
        parallelize_module(layer, grid["tp"], ColwiseParallel())
        return fully_shard(layer, mesh=grid["dp"]).state_dict()["weight"]

    def sharded(tensor, offset, size):
        place = ShardMetadata([offset, 0], [size, 3], f"rank:{rank}/cpu")
        shard = sharded_tensor.Shard(tensor[offset : offset + size].clone(), place)
        return sharded_tensor.init_from_local_shards([shard], *tensor.shape)

    start, size = ROWS[rank]
    save("sharded", {"w": sharded(arange(10, 3), start, size)})
    save("buffers", {"w": spread(torch.ones(8)), "a": torch.tensor(2.0), "b": torch.ones(1)})
    save("drift", {"w": spread(arange(8)), "mean": torch.ones(2) + (rank == 2) * 1e-3})
    save("partial", {"w": DTensor.from_local(arange(2), line, [Partial()])})
    save("other-shape", {"w": spread(torch.ones(12)), "a": torch.tensor(2.0), "b": torch.ones(1)})
    save("fsdp-tp", {"w": fsdp_over_tp(8)})
    uneven = arange(10, 3)[start : start + size].clone()
    save(
        "meshes",
        {
            "eight": fsdp_over_tp(8),
            "seven": fsdp_over_tp(7),
            "twice": spread(arange(7, 2), grid, Shard(0), Shard(0)),
            "both": spread(arange(3, 5), grid, Shard(1), Shard(0)),
            "copies": spread(arange(3, 5), grid, Replicate(), Shard(1)),
            "runs": spread(arange(8, 2), grid["tp"], _StridedShard(0, split_factor=2)),
            "line": spread(arange(5, 2)),
        },
    )
    swapped, pair = DeviceMesh("cpu", [[0, 2], [1, 3]]), DeviceMesh("cpu", [3, 1])
    save(
        "odd",
        {
            "uneven": DTensor.from_local(uneven, line, [Shard(0)], shape=(10, 3), stride=(3, 1)),
            "swapped": spread(arange(4, 4), swapped, Shard(0), Shard(1)),
            "pair": spread(arange(4, 4), pair),
        },
    )
    save("stages", {f"layers.{rank // 2}.w": spread(arange(4, 2) + rank // 2, grid["tp"])})

    weight = nn.Parameter(spread(arange(5, 2)))
    optimizer = torch.optim.Adam([weight], lr=0.1)
    for case in ("adam", "adam-later"):
        weight.grad = spread(arange(5, 2).sin())
        optimizer.step()
        save(case, {"w": weight.detach()}, "model_world_size_4_rank_{}.pt")
        save(case, optimizer.state_dict(), "optim_world_size_4_rank_{}.pt")
        extra = {"step": 1, "seed": rank, "ema": {"w": spread(-arange(5, 2))}}
        save(case, extra, "extra_state_world_size_4_rank_{}.pt")
    save("accelerate", {"w": weight.detach()}, "pytorch_model_fsdp_rank{}.bin")
    save("accelerate", optimizer.state_dict(), "optimizer_0_rank{}.bin")
    save("accelerate", {"seed": rank}, "random_states_{}.pkl")
    save("folders", {"w": weight.detach()}, "rank_{}/model.pt")
    save("folders", optimizer.state_dict(), "rank_{}/optimizer.pt")
    layers = {f"{name}.weight": spread(arange(4, 2)) for name in "zyx"}
    state = {"bias": arange(9), **layers, "b": arange(1), "a": arange(5)}
    dcp.save({"model": state}, checkpoint_id=folder / "dcp")
    save("nested", {"model": {"w": weight.detach()}, "opt": optimizer.state_dict(), "seed": rank})
