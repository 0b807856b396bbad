"""Threads of this process. Reads, writes, copies and checksums all release the GIL."""

import threading
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from queue import SimpleQueue

from ckptreg.engine.budget import Budget
from ckptreg.engine.executors.base import STEP_COST, Executor, Finished, in_tasks
from ckptreg.engine.sharing import SharedBands
from ckptreg.engine.steps import shared_rows, windows
from ckptreg.engine.worker import Outcome, Step, Worker

_TASKS_AHEAD = 4
_TASKS_EACH = 32  # enough to keep every thread busy to the end
_LARGEST_TASK = 32 << 20
_MANY_STEPS = 32
_TINY = 3 * STEP_COST


class _Turns:
    """Runs tasks of tiny steps one at a time, until one is seen to wait mostly for storage.

    Such steps are nearly all Python, and threads that contend for the GIL are slower than one.
    """

    def __init__(self) -> None:
        self._lock, self._worthwhile = threading.Lock(), True

    @contextmanager
    def take(self) -> Iterator[None]:
        with self._lock:
            if self._worthwhile:
                started, worked = time.perf_counter(), time.thread_time()
                yield
                self._worthwhile = time.thread_time() - worked > (time.perf_counter() - started) / 3
                return
        yield


class Threads(Executor):
    def run(self, steps: Sequence[Step], budget: Budget) -> Finished:
        local, turns = threading.local(), _Turns()
        budget, cache_bytes = budget.less_cache(windows(steps))
        bands = (
            SharedBands(shared_rows(steps), budget.block_bytes, cache_bytes)
            if cache_bytes
            else None
        )
        # Steps that share reads must run at about the same time, so their tasks are short.
        largest = budget.block_bytes if bands else _LARGEST_TASK

        def run(task: range) -> tuple[range, Outcome]:
            if not hasattr(local, "worker"):
                local.worker = Worker(budget.block_bytes, bands)
            own = steps[task.start : task.stop]
            tiny = len(own) >= _MANY_STEPS and sum(step.nbytes for step in own) < len(own) * _TINY
            with turns.take() if tiny else nullcontext():
                return task, local.worker.run(own)

        pool = ThreadPoolExecutor(budget.workers, "ckptreg")
        finished: SimpleQueue[Future[tuple[range, Outcome]]] = SimpleQueue()
        running, most = 0, _TASKS_AHEAD * budget.workers
        try:
            count = budget.workers * _TASKS_EACH
            for task in in_tasks(steps, count, budget.block_bytes, largest):
                pool.submit(run, task).add_done_callback(finished.put)
                running += 1
                while running > most or not finished.empty():
                    running -= 1
                    yield finished.get().result()
            for _ in range(running):
                yield finished.get().result()
        finally:
            pool.shutdown(cancel_futures=True)
