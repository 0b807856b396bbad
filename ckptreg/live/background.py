"""What a write needs to run beside training: its own connections, and time to end at exit."""

import concurrent.futures.thread  # noqa: F401  # its exit hook must be registered before ours
import threading
from typing import Any

import torch.distributed as dist
from torch._C._distributed_c10d import PrefixStore
from torch.distributed.constants import default_pg_timeout
from torch.distributed.distributed_c10d import _get_default_store

WRITING_THREAD = "ckptreg-async-write"
_DCP_THREAD = "AsyncCheckpointExecutor"  # that of `dcp.async_save`, which ends with its save


def private_group(name: str, rank: int, size: int) -> Any:
    """Connect the `size` ranks that give this name, which must be new, over gloo.

    Collectives of two threads on one group would meet in another order on each rank. This group is
    not made by `new_group`, which needs every rank of the world, and renumbers the job's later
    groups. Since torch does not know of it, it also outlives `destroy_process_group`.
    """
    store = PrefixStore(f"ckptreg/{name}", _get_default_store())
    return dist.ProcessGroupGloo(store, rank, size, default_pg_timeout)


def _finish_writes() -> None:
    names = WRITING_THREAD, _DCP_THREAD
    # A future's callback may begin another write.
    while writing := [each for each in threading.enumerate() if each.name.startswith(names)]:
        writing[0].join()


# Thread pools refuse new work from their own exit hook on, which runs long before those of
# `atexit`. These hooks run last to first, so a pending write ends while it can still use pools.
threading._register_atexit(_finish_writes)  # type: ignore[attr-defined]
