"""The memory budget, and how it is divided into workers and blocks."""

import os
from collections.abc import Sequence
from typing import Self

from attrs import evolve, field, frozen

from ckptreg.errors import OptionError
from ckptreg.sizes import parse_size

DEFAULT_MEMORY = "256M"
_LARGEST_BLOCK = 4 << 20  # larger ones are no faster, and fall out of the processor's cache
_SMALLEST_BLOCK = 4 << 10
# A worker holds a block, a piece of it on its way out, and one for each nested lazy operation.
_BLOCKS_PER_WORKER = 8
_MOST_DEFAULT_JOBS = 8
_LEAST_STORE_JOBS = 6


@frozen(kw_only=True)
class Budget:
    max_memory: int = field(default=parse_size(DEFAULT_MEMORY), converter=parse_size)
    jobs: int | None = None
    block: int | None = None
    """The size of a block, where it must be another process's or an earlier run's."""

    def __attrs_post_init__(self) -> None:
        if self.jobs is not None and self.jobs < 1:
            raise OptionError(f"jobs must be at least 1, not {self.jobs}.")
        if self.max_memory < (least := _SMALLEST_BLOCK * _BLOCKS_PER_WORKER):
            raise OptionError(f"max_memory must be at least {least >> 10}K, not {self.max_memory}.")

    @property
    def workers(self) -> int:
        wanted = self.jobs or max(2, min(os.cpu_count() or 1, _MOST_DEFAULT_JOBS))
        affordable = self.max_memory // ((self.block or _SMALLEST_BLOCK) * _BLOCKS_PER_WORKER)
        return min(wanted, affordable)

    @property
    def block_bytes(self) -> int:
        most = self.max_memory // (self.workers * _BLOCKS_PER_WORKER)
        return self.block or min(_LARGEST_BLOCK, most - most % _SMALLEST_BLOCK)

    @property
    def buffer_bytes(self) -> int:
        """The most that all workers hold together."""
        return self.workers * self.block_bytes * _BLOCKS_PER_WORKER

    def for_a_store(self) -> Self:
        """Have more workers than a few cores would get, as they mostly wait for the network."""
        return evolve(
            self, jobs=self.jobs or max(self.workers, _LEAST_STORE_JOBS), block=self.block_bytes
        )

    def less_cache(self, windows: Sequence[int]) -> tuple[Self, int]:
        """Set up to half aside for steps that each share a window of so many bytes with others.

        Return the budget of the workers and the size of the cache, which is 0 if it would not help.
        """
        spare = self.max_memory - self.block_bytes * _BLOCKS_PER_WORKER
        most = min(self.max_memory // 2, spare)
        needs = sorted(window + 2 * self.block_bytes for window in windows)  # bands overhang
        if not needs or needs[len(needs) // 2] > most:
            return self, 0
        cache = min(most, self.workers * needs[-1])
        return evolve(self, max_memory=self.max_memory - cache, block=self.block_bytes), cache

    def with_block(self, block_bytes: int) -> Self:
        """Fix the size of a block. There are fewer workers if the budget needs that."""
        if self.max_memory < (least := block_bytes * _BLOCKS_PER_WORKER):
            raise OptionError(
                f"To go on with this run, max_memory must be at least {least >> 10}K."
            )
        return evolve(self, block=block_bytes)
