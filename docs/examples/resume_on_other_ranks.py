"""Train with FSDP2 on 3 CPU ranks, convert the checkpoint, and resume on 2.

The resumed run must have the losses of the run that was never stopped.
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import init_device_mesh

SAVED_AT, LAST_STEP = 4, 8


def train(rank, world_size, folder, resume):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    store = (folder / f"rendezvous{world_size}").as_uri()
    dist.init_process_group("gloo", init_method=store, rank=rank, world_size=world_size)
    torch.manual_seed(1 if resume else 0)
    model = nn.Sequential(nn.Linear(16, 50), nn.GELU(), nn.Linear(50, 16))
    fully_shard(model, mesh=init_device_mesh("cpu", (world_size,)))
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.02)

    def state():
        weights, moments = get_state_dict(model, optimizer)
        return {"model": weights, "optimizer": moments, "step": SAVED_AT}

    if resume:
        saved = state()
        dcp.load(saved, checkpoint_id=folder / "dp2")
        set_state_dict(
            model, optimizer, model_state_dict=saved["model"], optim_state_dict=saved["optimizer"]
        )
    losses = []
    for step in range(SAVED_AT if resume else 0, LAST_STEP):
        if step == SAVED_AT and not resume:
            dcp.save(state(), checkpoint_id=folder / "dp3")
        batch = torch.randn(12, 16, generator=torch.Generator().manual_seed(step))
        mine = batch.chunk(world_size)[rank]
        loss = (model(mine) - mine.flip(1)).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        dist.all_reduce(total := loss.detach())
        losses.append(total.item() / world_size)
    if rank == 0:
        torch.save(losses[SAVED_AT - LAST_STEP :], folder / f"losses{world_size}.pt")
    dist.barrier()
    dist.destroy_process_group()


def run(world_size, folder, resume):
    print(f"\n{'Resuming' if resume else 'Training'} on {world_size} ranks", flush=True)
    torch.multiprocessing.spawn(train, (world_size, folder, resume), world_size)
    return torch.load(folder / f"losses{world_size}.pt")


def ckptreg(folder, command):
    print(f"\n$ ckptreg {command}", flush=True)
    subprocess.run([sys.executable, "-m", "ckptreg", *command.split()], cwd=folder, check=True)


def main():
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        unbroken = run(3, folder, resume=False)
        ckptreg(folder, "inspect dp3")
        ckptreg(folder, "convert dp3 all.safetensors --to safetensors")
        ckptreg(folder, "convert all.safetensors dp2 --to dcp --layout dp=2")
        resumed = run(2, folder, resume=True)

    print("\nstep   3 ranks   resumed on 2")
    for step, pair in enumerate(zip(unbroken, resumed, strict=True), SAVED_AT):
        print("{:4}  {:.6f}   {:.6f}".format(step, *pair))
    # Sums over another number of ranks round differently.
    torch.testing.assert_close(resumed, unbroken, rtol=1e-5, atol=0)
    print("\nThe losses agree.")


if __name__ == "__main__":
    main()
