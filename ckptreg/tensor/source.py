"""Sources: the runs of bytes that tensors are windows on."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from io import BytesIO

from attrs import field, frozen

from ckptreg.errors import DamagedError


class Source(ABC):
    """Bytes that can be read at any offset, from any thread. A source can be pickled."""

    __slots__ = ()

    size: int
    name: str
    """The source's name in messages."""

    @property
    def cheap_gap(self) -> int:
        """Unwanted bytes between two reads that cost less to read than a second request does."""
        return 16 << 10

    @abstractmethod
    def read_into(self, offset: int, buffer: memoryview) -> None:
        """Fill all of `buffer` with the bytes at `offset`."""

    def read(self, offset: int = 0, size: int | None = None) -> bytes:
        """Copy some bytes, by default all. This is meant for headers, and not for tensors."""
        size = self.size - offset if size is None else size
        self.require(offset, size)
        buffer = BytesIO(bytes(size))  # unlike a bytearray, it becomes bytes without a copy
        self.read_into(offset, buffer.getbuffer())
        return buffer.getvalue()

    def read_each(self, offsets: Sequence[int], size: int) -> list[bytes]:
        """Read `size` bytes at each offset. A store with slow requests makes them at once."""
        return [self.read(offset, size) for offset in offsets]

    def require(self, offset: int, size: int) -> None:
        """Refuse a range that a header claims and that is not there."""
        if offset < 0 or size < 0 or offset + size > self.size:
            raise DamagedError(
                f"{self.name} is cut short or corrupt: it has {self.size} bytes, "
                f"and {size} are needed at offset {offset}."
            )

    def extent(self, offset: int, size: int, name: str | None = None, crc32: int = 0) -> "Extent":
        """A part of this source, checked to lie inside it."""
        self.require(offset, size)
        return Extent(self, offset, size, name or self.name, crc32)


@frozen
class Extent(Source):
    """A range of another source."""

    parent: Source
    offset: int
    size: int
    name: str = field(eq=False)
    crc32: int = 0
    """The checksum recorded for exactly these bytes. 0 means that none was."""

    @property
    def cheap_gap(self) -> int:
        return self.parent.cheap_gap

    def read_into(self, offset: int, buffer: memoryview) -> None:
        self.parent.read_into(self.offset + offset, buffer)


class Memory(Source):
    """Bytes in memory. Two are the same source only if they are one object."""

    __slots__ = ("data", "name", "size")

    def __init__(self, data: bytes, name: str = "<memory>") -> None:
        self.data, self.size, self.name = data, len(data), name

    def read_into(self, offset: int, buffer: memoryview) -> None:
        buffer[:] = memoryview(self.data)[offset : offset + len(buffer)]

    def read(self, offset: int = 0, size: int | None = None) -> bytes:
        size = self.size - offset if size is None else size
        self.require(offset, size)
        return self.data[offset : offset + size]
