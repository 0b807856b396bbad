"""`ckptreg.async_write`: the caller's thread copies the state, and another writes the copy."""

import threading
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from typing import Any
from uuid import uuid4
from weakref import WeakKeyDictionary

from ckptreg.checkpoint import trees
from ckptreg.live import job
from ckptreg.live.background import WRITING_THREAD, private_group
from ckptreg.live.pickling import Pickler, Unpickler
from ckptreg.live.saving import OwnState, own_state, write_from_ranks
from ckptreg.live.staging import StagingBuffer
from ckptreg.live.writing import convert_arguments
from ckptreg.pipeline.report import Report, logger
from ckptreg.reading.opening import Readable
from ckptreg.storage.location import PathLike
from ckptreg.wording import printable

_buffer, _turn = StagingBuffer(), threading.Lock()
_private_groups: WeakKeyDictionary[Any, Any] = WeakKeyDictionary()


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
        _wait_for_last_write()
        own, group = own_state(state, group)
        private = None if group is None else _private_group_of(group)
        arguments: dict[str, Any] = {}
        try:
            arguments = trees.map_leaves(convert_arguments(fmt, options), lambda leaf: leaf)
            own = own if isinstance(own, BaseException) else _snapshot(own)
        except BaseException as error:
            own = error  # the other ranks are waiting to hear from this one
        future = _in_background(lambda: write_from_ranks(own, dst, private, arguments))
    if isinstance(own, KeyboardInterrupt | SystemExit):
        raise own
    return future


def _wait_for_last_write() -> None:
    for thread in threading.enumerate():
        # A future's callback runs in that thread, once the write is over.
        if thread.name == WRITING_THREAD and thread is not threading.current_thread():
            thread.join()


def _private_group_of(group: Any) -> Any:
    if group not in _private_groups:
        name = job.ranks_of(group).once(lambda: uuid4().hex)
        _private_groups[group] = private_group(name, group.rank(), group.size())
    return _private_groups[group]


def _snapshot(checkpoint: Readable) -> OwnState:
    """Return a copy that shares nothing with the job. Tensors in files stay where they are."""
    (pickler := Pickler()).dump(checkpoint)
    copies = _buffer.copies_of(list(pickler.storages))
    copy: Readable = Unpickler(pickler.stream.getvalue(), lambda index, _: copies[index]).load()
    return copy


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
    return future
