"""Real gloo ranks on loopback.

They are forked from one server process that has imported torch already, which makes a launch
cost a fraction of a second.
"""

import multiprocessing
import os
import tempfile
import time
import traceback
from datetime import timedelta
from multiprocessing.connection import wait
from pathlib import Path

import torch
import torch.distributed as dist

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(
    [
        "torch._dynamo",
        "torch.distributed.checkpoint.state_dict",
        "torch.distributed.fsdp",
        "torch.distributed.tensor.parallel",
        "pytest",
    ]
)


def run_ranks(function, world_size, *args, timeout=300):
    """Call a module-level `function(*args)` on every rank, and return the ranks' results."""
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        ranks = [
            _context.Process(target=_main, args=(function, args, rank, world_size, folder))
            for rank in range(world_size)
        ]
        for process in ranks:
            process.start()
        deadline = time.monotonic() + timeout
        try:
            while running := [process.sentinel for process in ranks if process.is_alive()]:
                if any(process.exitcode for process in ranks):
                    break
                assert wait(running, deadline - time.monotonic()), f"ranks hung for {timeout} s"
        finally:
            for process in ranks:
                process.kill()
                process.join()
        errors = "".join(path.read_text() for path in sorted(folder.glob("*.error")))
        assert not errors, errors
        assert [process.exitcode for process in ranks] == [0] * world_size
        return [torch.load(folder / f"{r}.result", weights_only=False) for r in range(world_size)]


def _main(function, args, rank, world_size, folder):
    os.environ.update(
        GLOO_SOCKET_IFNAME="lo",
        MASTER_ADDR="127.0.0.1",
        RANK=str(rank),
        LOCAL_RANK=str(rank),
        WORLD_SIZE=str(world_size),
    )
    torch.set_num_threads(1)
    try:
        dist.init_process_group(
            "gloo",
            init_method=(folder / "store").as_uri(),
            rank=rank,
            world_size=world_size,
            timeout=timedelta(minutes=3),
        )
        torch.save(function(*args), folder / f"{rank}.result")
        dist.barrier()
    except BaseException:
        (folder / f"{rank}.error").write_text(f"Rank {rank}: {traceback.format_exc()}\n")
        _leave(1)
    _leave(0)


def _leave(code):
    for child in multiprocessing.active_children():  # Megatron's queue manager would live on
        child.kill()
    os._exit(code)  # tearing gloo down can abort when a peer has gone first
