"""The ranks of a job, each of which makes the same plan and runs its share of the steps.

Their only channel is an all-gather of small objects. Work goes on in background threads while the
calling thread gathers news several times a second. So no collective's time limit bounds the work,
and an error or a dead rank shows at once on every other.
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

from ckptreg.engine.executor import STEP_COST, Executor, Finished
from ckptreg.engine.executors.threads import Threads
from ckptreg.engine.machine import boot_id
from ckptreg.engine.settings import Settings
from ckptreg.engine.worker import Step
from ckptreg.errors import CkptregError, OptionError, StorageError, some

T = TypeVar("T")

_BEAT_SECONDS = 0.2
_LARGE_NEWS = 256 << 10


class _News(NamedTuple):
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
        """The ranks of a torch process group, by default the world."""
        import torch.distributed as dist

        def all_gather(item: Any) -> list[Any]:
            # torch pads every rank's object to the largest, so a large one is sent by itself.
            data = pickle.dumps(item)
            gathered: list[Any] = [None] * dist.get_world_size(group)
            dist.all_gather_object(gathered, data if len(data) < _LARGE_NEWS else None, group)
            for rank in [rank for rank, each in enumerate(gathered) if each is None]:
                sender = rank if group is None else dist.get_global_rank(group, rank)
                dist.broadcast_object_list(parcel := [data], sender, group)
                gathered[rank] = parcel[0]
            return list(map(pickle.loads, gathered))

        return cls(dist.get_rank(group), dist.get_world_size(group), all_gather)

    def share(self, steps: Sequence[Step]) -> Sequence[int]:
        """The indices of this rank's steps. Override it where a step must run on some rank."""
        return shares(steps, self.size)[self.rank]

    def run(self, steps: Sequence[Step], settings: Settings) -> Finished:
        def mine() -> Finished:
            own = self.share(steps)
            with closing(Threads().run([steps[index] for index in own], settings)) as finished:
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

    def agree(self, what: str, value: object) -> None:
        values = [news.items for news in self._gather(_News([value]))]
        if others := [rank for rank, other in enumerate(values) if other != values[0]]:
            self._over = True
            raise OptionError(
                f"Rank {some(others)} and rank 0 differ in {what}. Every rank needs the same "
                "arguments, the same version of ckptreg and the same view of the files."
            )

    @contextmanager
    def session(self) -> Iterator[None]:
        self._over = False
        self.remote = len({news.items[0] for news in self._gather(_News([boot_id()]))}) > 1
        try:
            yield
        except BaseException as error:
            self._announce(error)
            raise
        self._gather(_News())

    def _from_all(self, work: Generator[T, None, None]) -> Generator[T, None, None]:
        """What every rank's `work` yields, in the same order on each."""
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
                    if done := bool(wait([future], _BEAT_SECONDS).done):
                        future.result()
                    news = self._gather(_News([items.popleft() for _ in range(len(items))], done))
                    for each in news:
                        yield from each.items
                    if all(each.done for each in news):
                        return
            except BaseException as error:
                stop.set()
                wait([future])
                if not isinstance(error, GeneratorExit):  # the session announces its cause
                    self._announce(error)
                raise

    def _gather(self, news: _News) -> Sequence[_News]:
        try:
            gathered: Sequence[_News] = self._all_gather(news)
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
                self._all_gather(_News(error=_portable(error)))


def shares(steps: Sequence[Step], workers: int) -> list[range]:
    """Runs of consecutive steps, of equal cost to within one step."""
    costs = [0, *accumulate(step.nbytes + STEP_COST for step in steps)]
    cuts = [bisect_left(costs, costs[-1] * worker // workers) for worker in range(workers + 1)]
    return [range(cuts[worker], cuts[worker + 1]) for worker in range(workers)]


def _portable(error: BaseException) -> BaseException:
    try:
        pickle.loads(pickle.dumps(error))
    except Exception:
        return CkptregError(f"{type(error).__name__}: {error}")
    return error
