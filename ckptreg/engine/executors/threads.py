"""Threads of this process. Reads, writes, copies and checksums all release the GIL."""

import threading
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from queue import SimpleQueue

from ckptreg.engine.executor import Executor, Finished, batched
from ckptreg.engine.settings import Settings
from ckptreg.engine.worker import Outcome, Step, Worker

_TASKS_AHEAD = 4


class Threads(Executor):
    def run(self, steps: Sequence[Step], settings: Settings) -> Finished:
        local = threading.local()

        def run(task: range) -> tuple[range, Outcome]:
            if not hasattr(local, "worker"):
                local.worker = Worker(settings.block_bytes)
            return task, local.worker.run(steps[task.start : task.stop])

        pool = ThreadPoolExecutor(settings.workers, "ckptreg")
        finished: SimpleQueue[Future[tuple[range, Outcome]]] = SimpleQueue()
        running, most = 0, _TASKS_AHEAD * settings.workers
        try:
            for task in batched(steps, settings.block_bytes):
                pool.submit(run, task).add_done_callback(finished.put)
                running += 1
                while running > most or not finished.empty():
                    running -= 1
                    yield finished.get().result()
            for _ in range(running):
                yield finished.get().result()
        finally:
            pool.shutdown(cancel_futures=True)
