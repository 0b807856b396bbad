"""Running steps on threads. Reads, writes, copies and checksums all release the GIL."""

import threading
from collections import deque
from collections.abc import Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from typing import Any, TypeVar

from ckptreg.engine.audit import Audit
from ckptreg.engine.settings import Settings
from ckptreg.engine.worker import Outcome, Step, Task, Worker

S = TypeVar("S", bound=Step)

_STEP_COST = 32 << 10  # the bytes that could be moved in the time that any step takes
_TASKS_AHEAD = 4


def run_steps(steps: Sequence[S], settings: Settings) -> list[Any]:
    """Each step's result. Source records that the steps read are checked against their CRCs."""
    results: list[Any] = []
    audit = Audit()
    done, total = 0, sum(step.nbytes for step in steps)
    with closing(_on_threads(batched(steps, settings.block_bytes), settings)) as outcomes:
        for task, outcome in outcomes:
            results += outcome.results
            audit.add(outcome.record_parts)
            done += sum(step.nbytes for step in task)
            if settings.progress:
                settings.progress(done, total)
    gaps = batched(audit.gaps(settings.block_bytes), settings.block_bytes)
    for _, outcome in _on_threads(gaps, settings):
        audit.add(outcome.record_parts)
    audit.finish()
    return results


def batched(steps: Iterable[Step], block_bytes: int) -> Iterator[Task]:
    """Consecutive steps, in tasks of about a block each."""
    task: list[Step] = []
    cost = 0
    for step in steps:
        task.append(step)
        cost += step.nbytes + _STEP_COST
        if cost >= block_bytes:
            yield task
            task, cost = [], 0
    if task:
        yield task


def _on_threads(
    tasks: Iterable[Task], settings: Settings
) -> Generator[tuple[Task, Outcome], None, None]:
    """Outcomes in order. When this ends, however it ends, no thread is still working."""
    local = threading.local()

    def run(task: Task) -> tuple[Task, Outcome]:
        if not hasattr(local, "worker"):
            local.worker = Worker(settings.block_bytes)
        return task, local.worker.run(task)

    pool = ThreadPoolExecutor(settings.workers, "ckptreg")
    running: deque[Future[tuple[Task, Outcome]]] = deque()
    try:
        for task in tasks:
            running.append(pool.submit(run, task))
            if len(running) > _TASKS_AHEAD * settings.workers:
                yield running.popleft().result()
        while running:
            yield running.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)
