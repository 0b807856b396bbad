"""Saving and loading inside a job, in turn with `torch.distributed.checkpoint` on the same ranks.

The state is a Llama-shaped fp32 model under FSDP2, with Adam's moments: 1 GB on 2 gloo ranks.
Both sides write a file for each rank and sync it, and load `dcp.save`'s output from a warm cache
into a fresh optimizer. A first round is not counted: it has the imports, and the new buffer.
"""

import argparse
import os
import shutil
import statistics
import tempfile
import time
from collections import defaultdict
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import ckptreg
from tests.support.ranks import run_ranks

RANKS, WIDTH = 2, 768
ROWS = {
    ("write", "dcp_write"): "`ckptreg.write` in a job, against `dcp.save`, both synced",
    ("write", "bare_write"): "The same, against writing and syncing each rank's bytes as they are",
    ("load", "dcp_load"): "`load_into`, against `dcp.load` with `set_state_dict`",
    ("stall", "dcp_stall"): "The stall of `async_write`, against that of `dcp.async_save`",
}


class Job:
    """A model and its optimizer, and each way to save and load them."""

    def __init__(self, width):
        shapes = [(width, width)] * 4 + [(width * 8 // 3, width)] * 2 + [(width, width * 8 // 3)]
        shapes += [(width,)] * 2
        torch.manual_seed(0)
        layers = [nn.ParameterList(map(torch.rand, shapes)) for _ in range(12)]
        self.model = fully_shard(nn.Sequential(*layers), mesh=init_device_mesh("cpu", (RANKS,)))
        self.optimizer = torch.optim.AdamW(self.model.parameters())
        for parameter in self.model.parameters():
            parameter.grad = parameter.detach()
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.objects = {"model": self.model, "optimizer": self.optimizer}

    def state_dict(self):
        return dict(zip(self.objects, get_state_dict(self.model, self.optimizer), strict=True))

    def write(self, path):
        ckptreg.write(self.objects, path, "dcp", layout=f"dp={RANKS}")

    def dcp_write(self, path):
        dcp.save(self.state_dict(), checkpoint_id=path)

    def bare_write(self, path):
        path.mkdir(exist_ok=True)
        with (path / str(dist.get_rank())).open("wb") as file:
            file.writelines(tensor.numpy() for tensor in self.local_tensors())
            file.flush()
            os.fsync(file.fileno())

    def stall(self, path):
        return ckptreg.async_write(self.objects, path, "dcp", layout=f"dp={RANKS}")

    def dcp_stall(self, path):
        return dcp.async_save(self.state_dict(), checkpoint_id=path)

    def load(self, path):
        ckptreg.load_into(path, self.model, self.optimizer)

    def dcp_load(self, path):
        dcp.load(state := self.state_dict(), checkpoint_id=path)
        set_state_dict(
            self.model,
            self.optimizer,
            model_state_dict=state["model"],
            optim_state_dict=state["optimizer"],
        )

    def local_tensors(self):
        slots = [s[name] for s in self.optimizer.state.values() for name in s if name != "step"]
        return [tensor.detach().to_local() for tensor in [*self.model.parameters(), *slots]]

    def check(self, load, path):
        """Require that loading `path` brings back the values that the job has now."""
        sums = [tensor.view(torch.int32).sum() for tensor in self.local_tensors()]
        for tensor in self.local_tensors():
            tensor.zero_()
        load(path)
        assert sums == [tensor.view(torch.int32).sum() for tensor in self.local_tensors()]


def measure(folder, repeats, width, clock):
    """Return this rank's seconds for each method, in each round after the first."""
    job, seconds = Job(width), defaultdict(list)
    saved, out = folder / "saved", folder / "out"
    job.dcp_write(saved)
    job.check(job.load, saved)
    for turn in range(repeats + 1):
        for name in dict.fromkeys(name for row in ROWS for name in row):
            if name.endswith("load"):
                job.optimizer.state.clear()  # a job that resumes has taken no step yet
            dist.barrier()
            started = clock()
            future = getattr(job, name)(saved if name.endswith("load") else out)
            seconds[name].append(clock() - started)
            if future:
                future.result()
            if turn == 0 and name in ("write", "stall"):
                job.check(job.dcp_load, out)
            dist.barrier()
            if dist.get_rank() == 0 and out.exists():
                shutil.rmtree(out)
    return {name: each[1:] for name, each in seconds.items()}


def rows(folder, repeats=5, width=WIDTH, clock=time.perf_counter):
    """Return each row's title and result. A round takes as long as its slowest rank."""
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        ranks = run_ranks(measure, RANKS, Path(scratch), repeats, width, clock, timeout=900)
    seconds = {name: list(map(max, *(rank[name] for rank in ranks))) for name in ranks[0]}
    found = []
    for names, title in ROWS.items():
        ours, theirs = map(seconds.get, names)
        ratio = statistics.median(b / a for a, b in zip(ours, theirs, strict=True))
        times = f"{statistics.median(ours):.2f} s against {statistics.median(theirs):.2f} s"
        found.append((title, f"{ratio:.2f} times as fast, {times}"))
    return found


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", type=Path, default=Path("build/bench"), help="needs 2 GB")
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--width", type=int, default=WIDTH, help="half of it gives 256 MB")
    parser.add_argument("--cpu-time", action="store_true", help="for a busy machine")
    arguments = parser.parse_args()
    arguments.folder.mkdir(parents=True, exist_ok=True)
    clock = time.process_time if arguments.cpu_time else time.perf_counter
    for row in rows(arguments.folder.absolute(), arguments.repeats, arguments.width, clock):
        print("|", " | ".join(row), "|")


if __name__ == "__main__":
    main()
