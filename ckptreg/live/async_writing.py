"""`ckptreg.async_write`: the caller's thread copies the state, and another writes the copy."""

import os
import threading
from collections.abc import Callable, Mapping
from concurrent.futures import Future, wait
from functools import cache, partial
from typing import Any
from uuid import uuid4
from weakref import WeakKeyDictionary

from ckptreg.checkpoint import trees
from ckptreg.live import job
from ckptreg.live.arguments import convert_arguments
from ckptreg.live.background import WRITING_THREAD, private_group
from ckptreg.live.pickling import Pickler, Unpickler
from ckptreg.live.saving import OwnState, failing, own_state, write_from_ranks
from ckptreg.live.staging import StagingBuffer
from ckptreg.pipeline.report import Report, logger
from ckptreg.reading.opening import Readable
from ckptreg.storage.location import PathLike
from ckptreg.tensor.torch_bridge import TorchStorage
from ckptreg.wording import printable

_buffer, _turn = StagingBuffer(), threading.Lock()
_private_groups: WeakKeyDictionary[Any, Any] = WeakKeyDictionary()
_last_write: list[Future[Report]] = []
os.register_at_fork(after_in_child=_last_write.clear)  # no thread would end it there


def async_write(
    state: Readable | Mapping[Any, Any],
    dst: PathLike,
    fmt: str | None = None,
    *,
    group: Any = None,
    **options: Any,
) -> Future[Report]:
    """Copy the state, and write the copy in the background. The arguments are those of `write`.

    The call first waits for the write before it, whose buffer it reuses. The future gives the
    report, or raises any rank's failure on every rank.
    """
    with _turn:
        wait(_last_write)
        own, group = own_state(state, group)
        private = None if group is None else _private_group_of(group)
        try:
            arguments = trees.map_leaves(convert_arguments(fmt, options), lambda leaf: leaf)
            copy = _snapshot(own())
        except BaseException as error:
            # The other ranks are waiting to hear from this one.
            future = _in_background(partial(write_from_ranks, failing(error), dst, private, {}))
            if not isinstance(error, Exception):
                raise
            return future
        return _in_background(partial(write_from_ranks, copy, dst, private, arguments))


def _private_group_of(group: Any) -> Any:
    if group not in _private_groups:
        name = job.ranks_of(group).once(lambda: uuid4().hex)
        _private_groups[group] = private_group(name, group.rank(), group.size())
    return _private_groups[group]


def _snapshot(checkpoint: Readable) -> OwnState:
    """Copy all that the job could change. The copy is put together later, in the background."""
    (pickler := Pickler()).dump(checkpoint)
    copies = _buffer.copies_of(list(pickler.storages))
    storage = cache(lambda index, _: TorchStorage(copies[index].untyped_storage()))
    return Unpickler(pickler.stream.getvalue(), storage).load


def _in_background(write: Callable[[], Report]) -> Future[Report]:
    def run() -> None:
        try:
            report = write()
        except BaseException as error:
            # Nobody may ever ask the future, as when the program ends first.
            logger.error("async_write failed: %s", printable(error))
            future.set_exception(error)
        else:
            future.set_result(report)

    future: Future[Report] = Future()
    future.set_running_or_notify_cancel()  # one rank cannot cancel what all have begun
    threading.Thread(target=run, name=WRITING_THREAD, daemon=False).start()
    _last_write[:] = [future]
    return future
