"""Joining the ranks that torchrun has started."""

import atexit
import os
import sys
from contextlib import suppress

from ckptreg.engine.executors.collective import Collective
from ckptreg.errors import OptionError, StorageError, some

_VARIABLES = ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")


def join() -> Collective:
    """All ranks of this process's job. A gloo group is made unless the job has one."""
    import torch.distributed as dist
    from torch.distributed.rendezvous import rendezvous

    if dist.is_initialized():
        return Collective.of_group()
    if unset := [name for name in _VARIABLES if name not in os.environ]:
        raise OptionError(
            f"This process is no rank of a job: it lacks {some(unset)}. "
            "Start it with `torchrun -m ckptreg convert ...`."
        )
    try:
        store, rank, size = next(rendezvous("env://"))
        # torchrun's store outlives a restart, and still has the addresses of the dead ranks.
        attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT")
        store = dist.PrefixStore(f"ckptreg/{attempt}", store)  # type: ignore[attr-defined]
        dist.init_process_group("gloo", store=store, rank=rank, world_size=size)
    except (RuntimeError, ValueError) as error:
        raise StorageError(f"Cannot reach the other ranks: {error!s:.300}") from error
    executor = Collective.of_group()
    atexit.register(_leave, executor)
    return executor


def _leave(executor: Collective) -> None:
    """Once a rank has failed torchrun kills the rest, so none ends before the leader has spoken."""
    import torch.distributed as dist

    with suppress(OSError):
        sys.stdout.flush()
    if dist.is_initialized() and executor.in_contact:
        with suppress(RuntimeError):
            dist.barrier()
        dist.destroy_process_group()
