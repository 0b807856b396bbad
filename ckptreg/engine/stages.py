"""Telling a listener which stage a conversion is in. A `progress` callback hears only of bytes."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

Listener = Callable[[str, int | None], object]

_listener: ContextVar[Listener | None] = ContextVar("listener", default=None)


def begin_stage(name: str, total: int | None = None) -> None:
    """`total` is the bytes of the whole run, given by the first stage that knows them."""
    if listener := _listener.get():
        listener(name, total)


@contextmanager
def listening(listener: Listener) -> Iterator[None]:
    """Call `listener` for each stage that this thread begins."""
    token = _listener.set(listener)
    try:
        yield
    finally:
        _listener.reset(token)
