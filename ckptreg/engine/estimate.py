"""What a plan would cost, worked out without moving a byte."""

import resource
import sys
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cache
from operator import attrgetter
from pathlib import Path
from typing import Any, NamedTuple

from ckptreg.engine.bands import Band, in_bands
from ckptreg.engine.batches import Batch, Batches
from ckptreg.engine.execution import executor_of
from ckptreg.engine.executors.base import tasks_of_size
from ckptreg.engine.schedule import Schedule
from ckptreg.engine.settings import Settings
from ckptreg.engine.steps import Send, Span, windows
from ckptreg.plan import Estimate, Plan
from ckptreg.storage.staging.output import Output, RemoteOutput
from ckptreg.tensor import Box, Elementwise, Tensor, bytes_read_alone, runs, stored_bytes
from ckptreg.tensor.resharded import ShardTable
from ckptreg.tensor.walks import shard_runs

# The memory that scheduling takes for each of these, as tracemalloc shows it.
_SHARD_BYTES, _COPY_BYTES, _WRITE_BYTES = 760, 170, 120


class _Cost(NamedTuple):
    read_bytes: int
    tasks: int
    resident_bytes: int


def estimate(plan: Plan, output: Output, settings: Settings) -> Estimate:
    def measure(batch: Batch) -> _Cost:
        if isinstance(output, RemoteOutput):
            return _cost_of_parts(Schedule(batch, output, settings.block_bytes), settings)
        return _cost_of_copies(batch, settings.block_bytes)

    reads, tasks, resident = zip(*Batches(plan).map(measure, last_pass=True), strict=True)
    compared = sum(stored_bytes(each.left) + stored_bytes(each.right) for each in plan.comparisons)
    copied, written = sum(reads), sum(file.size for file in plan.files)
    return Estimate(
        read_bytes=copied + compared + (copied + written if settings.verify else 0),
        write_bytes=written,
        files=len(plan.files),
        tasks=sum(tasks),
        peak_memory=max(resident) + settings.buffer_bytes,
    )


def _cost_of_copies(batch: Batch, block_bytes: int) -> _Cost:
    """Count the steps that a schedule would have. To make them would take many times as long."""
    wanted: dict[int, tuple[Tensor, list[Box]]] = {}
    for base, boxes in _runs(batch):
        wanted.setdefault(id(base), (base, []))[1].extend(boxes)
    bands_of, steps, read = cache(in_bands), list[Band](), 0
    for base, boxes in wanted.values():
        steps += (bands := bands_of(tuple(boxes), base.dtype.itemsize, block_bytes))
        read += _bytes_stored(base, bands)
    shards = sum(len(file.table.shards) for file in batch if file.table)
    writes = sum(map(len, map(attrgetter("parts"), steps)))
    unmade = _SHARD_BYTES * shards + _COPY_BYTES * len(steps) + _WRITE_BYTES * writes
    return _Cost(read, _count_tasks(steps, block_bytes), _resident_bytes() + unmade)


def _runs(batch: Batch) -> Iterator[tuple[Tensor, Sequence[Box]]]:
    """The boxes of underlying tensors that the files want."""
    shards: dict[int, tuple[ShardTable, list[int]]] = {}
    for file in batch:
        segments = [] if (table := file.table) else list(file.segments)
        rows = zip(table.frames, table.tensors, table.shards, strict=True) if table else ()
        for frame, tensor, shard in rows:
            if tensor is None:
                segments += frame.segments
            elif known := shards.get(id(tensor)):
                known[1].append(shard)
            else:
                shards[id(tensor)] = tensor, [shard]
        for segment in segments:
            if isinstance(segment, Tensor):
                yield from ((base, [box]) for base, box in runs(segment))
    for each in shards.values():
        yield from shard_runs(*each)


def _bytes_stored(tensor: Tensor, bands: Sequence[Band]) -> int:
    inner = tensor
    while isinstance(inner, Elementwise):
        inner = inner.base
    if inner.op_depth():  # what an op reads need not be in proportion to what it gives
        return sum(stored_bytes(tensor, band.box) for band in bands)
    return stored_bytes(inner) * sum(map(attrgetter("numel"), bands)) // tensor.numel


def _cost_of_parts(schedule: Schedule, settings: Settings) -> _Cost:
    steps: list[Any] = [*schedule.first, *schedule.late]
    tasks = _count_tasks(steps, settings.block_bytes)
    workers, cache_bytes = settings.less_cache(windows(steps))
    has_one_cache = cache_bytes and not executor_of(settings).remote
    saved = sum(shared.saved for shared in schedule.shared.values()) if has_one_cache else 0
    more = cache_bytes + workers.buffer_bytes - settings.buffer_bytes
    return _Cost(sum(map(_bytes_read, steps)) - saved, tasks, _resident_bytes() + more)


def _count_tasks(steps: Sequence[Any], block_bytes: int) -> int:
    return sum(1 for _ in tasks_of_size(steps, block_bytes))


def _bytes_read(step: Send | Span) -> int:
    if isinstance(step, Send):
        return sum(map(_bytes_read, step.spans))
    return bytes_read_alone(step.tensor) * step.nbytes // step.tensor.nbytes


def _resident_bytes() -> int:
    with suppress(OSError):
        return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize()
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak if sys.platform == "darwin" else peak << 10
