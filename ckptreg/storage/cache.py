"""A cache that threads share."""

import threading
from collections.abc import Callable, Hashable
from concurrent.futures import Future
from typing import Generic, TypeVar

V = TypeVar("V")


class Cache(Generic[V]):
    """Computes each key's value once, however many threads ask for it."""

    def __init__(self, capacity: int | None = None) -> None:
        """Beyond `capacity`, the longest unused values go. Such a cache keeps no failures."""
        self._capacity, self._weight, self._lock = capacity, 0, threading.Lock()
        self._entries: dict[Hashable, tuple[Future[V], int]] = {}

    def __contains__(self, key: Hashable) -> bool:
        return key in self._entries

    def get(self, key: Hashable, compute: Callable[[], V], weight: int = 1) -> V:
        """`weight` is how much of the capacity the value takes."""
        mine: Future[V] = Future()
        with self._lock:
            future, _ = self._entries[key] = self._entries.pop(key, (mine, weight))
            self._weight += weight if future is mine else 0
            while self._capacity and self._weight > self._capacity:
                self._drop(next(iter(self._entries)))
        if future is mine:
            try:
                mine.set_result(compute())
            except BaseException as error:
                mine.set_exception(error)
                if self._capacity:
                    self.discard(key)
        return future.result()

    def discard(self, key: Hashable) -> None:
        with self._lock:
            if key in self._entries:
                self._drop(key)

    def _drop(self, key: Hashable) -> None:
        self._weight -= self._entries.pop(key)[1]
