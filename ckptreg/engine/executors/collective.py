"""The ranks of a job, each of which makes the same plan and runs its part of the steps.

Their only channel is an all-gather of small objects. Work goes on in background threads while the
calling thread gathers messages several times a second. So no collective's time limit bounds the
work, and an error or a dead rank shows at once on every other.
"""

import pickle
import threading
from bisect import bisect_left
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import closing, contextmanager, suppress
from itertools import accumulate
from typing import Any, NamedTuple, TypeVar

from ckptreg.engine.budget import Budget
from ckptreg.engine.executors.base import STEP_COST, Executor, Finished
from ckptreg.engine.executors.threads import Threads
from ckptreg.engine.worker import Step
from ckptreg.errors import CkptregError, OptionError, StorageError, some
from ckptreg.storage.system import boot_id

T = TypeVar("T")

_POLL_SECONDS = 0.2
_LARGE_MESSAGE = 256 << 10


class _Message(NamedTuple):
    items: Sequence[Any] = ()
    done: bool = True
    error: BaseException | None = None


class Collective(Executor):
    """Pass one as `executor=` on every rank. `all_gather` gives every rank's object, in order."""

    remote = True

    def __init__(self, rank: int, size: int, all_gather: Callable[[Any], Sequence[Any]]) -> None:
        self.rank, self.size, self._all_gather = rank, size, all_gather
        self.leads = rank == 0
        self.in_contact = True
        self._over = False  # every rank knows of a failure, or cannot be told

    @classmethod
    def of_group(cls, group: Any = None) -> "Collective":
        """Make an executor of the ranks of a torch process group, by default the world."""
        import torch.distributed as dist

        def all_gather(item: Any) -> list[Any]:
            # torch pads every rank's object to the largest, so a large one is sent by itself.
            data = pickle.dumps(item)
            gathered: list[Any] = [None] * dist.get_world_size(group)
            dist.all_gather_object(gathered, data if len(data) < _LARGE_MESSAGE else None, group)
            for rank in [rank for rank, each in enumerate(gathered) if each is None]:
                sender = rank if group is None else dist.get_global_rank(group, rank)
                dist.broadcast_object_list(parcel := [data], sender, group)
                gathered[rank] = parcel[0]
            return list(map(pickle.loads, gathered))

        return cls(dist.get_rank(group), dist.get_world_size(group), all_gather)

    def own_steps(self, steps: Sequence[Step]) -> Sequence[int]:
        """Return the indices of this rank's steps. Override it to tie steps to certain ranks."""
        return partition(steps, self.size)[self.rank]

    def local_step(self, step: Step) -> Step:
        """Return what this rank runs for one of its steps. Override it to take a shortcut."""
        return step

    def run(self, steps: Sequence[Step], budget: Budget) -> Finished:
        def mine() -> Finished:
            own = self.own_steps(steps)
            local = [self.local_step(steps[index]) for index in own]
            with closing(Threads().run(local, budget)) as finished:
                for task, outcome in finished:
                    yield [own[index] for index in task], outcome

        if steps:
            yield from self._from_all(mine())

    def once(self, action: Callable[[], T]) -> T:
        def mine() -> Generator[T, None, None]:
            if self.leads:
                yield action()

        [result] = self._from_all(mine())
        return result

    def require_same(self, what: str, value: object) -> None:
        values = [each.items for each in self._gather(_Message([value]))]
        if others := [rank for rank, other in enumerate(values) if other != values[0]]:
            self._over = True
            raise OptionError(
                f"Rank {some(others)} and rank 0 differ in {what}. Every rank needs the same "
                "arguments, the same version of ckptreg and the same view of the files."
            )

    @contextmanager
    def session(self) -> Iterator[None]:
        self._over = False
        self.remote = len({each.items[0] for each in self._gather(_Message([boot_id()]))}) > 1
        try:
            yield
        except BaseException as error:
            self._announce(error)
            raise
        self._gather(_Message())

    def _from_all(self, work: Generator[T, None, None]) -> Generator[T, None, None]:
        """Yield what every rank's `work` yields, in the same order on each."""
        items: deque[T] = deque()
        stop = threading.Event()

        def drain() -> None:
            with closing(work):
                for item in work:
                    items.append(item)
                    if stop.is_set():
                        return

        with ThreadPoolExecutor(1, "ckptreg") as pool:
            future = pool.submit(drain)
            try:
                while True:
                    if done := bool(wait([future], _POLL_SECONDS).done):
                        future.result()
                    ready = [items.popleft() for _ in range(len(items))]
                    messages = self._gather(_Message(ready, done))
                    for each in messages:
                        yield from each.items
                    if all(each.done for each in messages):
                        return
            except BaseException as error:
                stop.set()
                wait([future])
                if not isinstance(error, GeneratorExit):  # the session announces its cause
                    self._announce(error)
                raise

    def _gather(self, message: _Message) -> Sequence[_Message]:
        try:
            gathered: Sequence[_Message] = self._all_gather(message)
        except RuntimeError as error:
            self._over, self.in_contact = True, False
            raise StorageError(f"Lost contact with another rank: {error!s:.200}") from error
        for rank, each in enumerate(gathered):
            if each.error:
                self._over = True
                each.error.add_note(f"On rank {rank}.")
                raise each.error
        return gathered

    def _announce(self, error: BaseException) -> None:
        if not self._over:
            self._over = True
            with suppress(RuntimeError):
                self._all_gather(_Message(error=_portable(error)))


def partition(steps: Sequence[Step], workers: int) -> list[range]:
    """Give each worker a run of consecutive steps, of equal cost to within one step."""
    costs = [0, *accumulate(step.nbytes + STEP_COST for step in steps)]
    cuts = [bisect_left(costs, costs[-1] * worker // workers) for worker in range(workers + 1)]
    return [range(cuts[worker], cuts[worker + 1]) for worker in range(workers)]


def _portable(error: BaseException) -> BaseException:
    try:
        pickle.loads(pickle.dumps(error))
    except Exception:
        return CkptregError(f"{type(error).__name__}: {error}")
    return error
