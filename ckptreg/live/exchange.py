"""Lets any thread of a rank read another rank's memory, over one process group.

NCCL needs every rank to make the same calls in the same order, from one thread, with tensors on
its device. So the job runs in the background and leaves messages in an outbox, while the caller's
thread does nothing but swap outboxes with the other ranks, in rounds, until every job has ended.
No round waits for work, so no collective's time limit bounds the job.
"""

import itertools
import pickle
import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from queue import SimpleQueue
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist

from ckptreg.errors import StorageError
from ckptreg.live import job
from ckptreg.tensor import Source
from ckptreg.tensor.torch_bridge import TorchStorage

T = TypeVar("T")

# The pause between rounds doubles while nothing is sent. A message waits for the longest at most.
_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.0005, 0.02
_STOPPED = "Lost contact with the other ranks."

_Mailbox = SimpleQueue[bytes | StorageError]


class _Request(NamedTuple):
    ticket: int
    source: int
    offset: int
    size: int


class _Reply(NamedTuple):
    ticket: int
    data: bytes | StorageError


class Exchange:
    def __init__(self, group: Any) -> None:
        self._group, self.rank, self.size = group, group.rank(), group.size()
        self.reply_bytes = 1
        """A rank answers about this many bytes of requests a round, however many ranks ask."""
        kinds = job.device_types(group)
        self._device = job.device_of("cpu" if "cpu" in kinds else kinds[0])
        self.exposed: list[TorchStorage] = []
        """The sources that other ranks may read, by index."""
        self._outbox: deque[tuple[int, bytes | _Request | _Reply]] = deque()
        self._posted = threading.Event()
        self._requests: deque[tuple[int, _Request]] = deque()
        self._tickets = itertools.count()
        self._gathered: list[_Mailbox] = [SimpleQueue() for _ in range(self.size)]
        self._waiting: dict[int, _Mailbox] = {}
        self._stopped = False
        self._awaited = 0  # the messages that the present all-gather still lacks

    def run(self, work: Callable[[], T]) -> T:
        """Call `work`, which may use the other methods from any thread. All ranks call this."""
        with ThreadPoolExecutor(1, "ckptreg") as pool:
            future = pool.submit(work)
            future.add_done_callback(lambda _: self._posted.set())
            try:
                self._swap_until(future.done)
            except RuntimeError as error:
                raise StorageError(f"Lost contact with another rank: {error!s:.200}") from error
            finally:
                self._stopped = True
                for mailbox in [*self._gathered, *self._waiting.copy().values()]:
                    mailbox.put(StorageError(_STOPPED))
        return future.result()

    def all_gather(self, item: Any) -> list[Any]:
        message = pickle.dumps(item)
        for rank in range(self.size):
            self._post(rank, message)
        return [pickle.loads(self._receive(mailbox)) for mailbox in self._gathered]

    def read_into(self, rank: int, source: int, offset: int, buffer: memoryview) -> None:
        if rank == self.rank:
            self.exposed[source].read_into(offset, buffer)
            return
        ticket = next(self._tickets)
        mailbox = self._waiting[ticket] = SimpleQueue()
        self._post(rank, _Request(ticket, source, offset, len(buffer)))
        buffer[:] = self._receive(mailbox)

    def _post(self, rank: int, message: bytes | _Request) -> None:
        self._outbox.append((rank, message))
        self._posted.set()

    def _receive(self, mailbox: _Mailbox) -> bytes:
        message = StorageError(_STOPPED) if self._stopped else mailbox.get()
        if isinstance(message, StorageError):
            raise message
        return message

    def _swap_until(self, is_done: Callable[[], bool]) -> None:
        pause = 0.0
        while True:
            # A rank that waits for the others is ready for their next round, and lets them pause.
            self._posted.wait(0 if self._awaited > 0 or is_done() else pause)
            self._posted.clear()
            done, outgoing = is_done(), self._outgoing()
            busy = any(outgoing)
            flags = [[len(data), busy, done] for data in outgoing]
            sent = torch.tensor(flags, dtype=torch.int64, device=self._device)
            self._all_to_all(received := torch.empty_like(sent), sent, [], [])
            sizes, all_busy, all_done = received.T.tolist()
            if any(all_busy):
                self._deliver(self._swap(outgoing, sizes))
                pause = 0.0
            elif all(all_done):
                return
            else:
                pause = min(max(2 * pause, _SHORTEST_PAUSE), _LONGEST_PAUSE)

    def _outgoing(self) -> list[bytes]:
        budget = self.reply_bytes
        while self._requests and budget > 0:
            rank, request = self._requests.popleft()
            self._outbox.append((rank, self._answer(request)))
            budget -= request.size
        messages: list[list[Any]] = [[] for _ in range(self.size)]
        for _ in range(len(self._outbox)):
            rank, message = self._outbox.popleft()
            self._awaited += isinstance(message, bytes)
            messages[rank].append(message)
        return [pickle.dumps(each) if each else b"" for each in messages]

    def _answer(self, request: _Request) -> _Reply:
        source = self.exposed[request.source]
        try:
            return _Reply(request.ticket, source.read(request.offset, request.size))
        except Exception as error:  # raising it here would leave the others waiting for a round
            message = f"Rank {self.rank} cannot read its {source.name}: {error!s:.200}"
            return _Reply(request.ticket, StorageError(message))

    def _swap(self, outgoing: list[bytes], sizes: list[int]) -> list[memoryview]:
        lengths = list(map(len, outgoing))
        joined = bytearray().join([*outgoing, b"\0"])  # torch cannot wrap an empty buffer
        outgoing.clear()
        sent = torch.frombuffer(joined, dtype=torch.uint8)[:-1].to(self._device)
        received = torch.empty(sum(sizes), dtype=torch.uint8, device=self._device)
        self._all_to_all(received, sent, sizes, lengths)
        return [part.numpy().data for part in torch.split(received.cpu(), sizes)]

    def _all_to_all(self, received: torch.Tensor, sent: torch.Tensor, *sizes: list[int]) -> None:
        # torch's own function looks the group up when a call fails, and knows no private one.
        self._group.alltoall_base(received, sent, *sizes, dist.AllToAllOptions()).wait()

    def _deliver(self, incoming: list[memoryview]) -> None:
        for rank, data in enumerate(incoming):
            for message in pickle.loads(data) if data else ():
                if isinstance(message, _Request):
                    self._requests.append((rank, message))
                elif isinstance(message, _Reply):
                    self._waiting.pop(message.ticket).put(message.data)
                else:
                    self._awaited -= 1
                    self._gathered[rank].put(message)


class RankMemory(Source):
    """Memory of one rank, which any rank can read while the exchange runs.

    It is not plain data, so the engine never resumes a write from it: it may have changed since.
    """

    def __init__(self, exchange: Exchange, rank: int, index: int, size: int) -> None:
        self.rank, self.size, self.name = rank, size, f"<memory of rank {rank}>"
        self._exchange, self._index = exchange, index

    @property
    def cheap_gap(self) -> int:
        return 1 << 20

    def read_into(self, offset: int, buffer: memoryview) -> None:
        self._exchange.read_into(self.rank, self._index, offset, buffer)

    def view(self, offset: int, size: int) -> memoryview | None:
        """Return bytes without copying them, if they are in this rank's host memory."""
        if self.rank != self._exchange.rank:
            return None
        data = self._exchange.exposed[self._index].data
        return data.numpy()[offset : offset + size].data if data.is_cpu else None
