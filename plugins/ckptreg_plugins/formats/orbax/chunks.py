"""A zarr chunk that is compressed, or that lies behind the index of a zarr 3 shard."""

import math
import struct
from collections.abc import Iterator
from functools import lru_cache
from typing import Any

from attrs import frozen

from ckptreg import toolkit as kit
from ckptreg.toolkit import Box, Source, Tensor
from ckptreg_plugins.formats.orbax.spill import PAGE, SPILL

INDEX_ENTRY = struct.Struct("<QQ")
_READ = 4 << 20  # each read may be a request to an object store
_ABSENT = 2**64 - 1
_CASTAGNOLI = 0x82F63B78


@frozen(repr=False)
class Chunk(kit.Leaf):
    stored: Source
    stored_shape: tuple[int, ...]
    """Larger than `shape` at the array's edge, where the chunk is padded."""
    is_compressed: bool
    place: tuple[int, int] | None
    """In a shard, the chunk's number and the count of chunks."""
    label: str

    def stamp(self) -> str:
        return self.label  # the engine stamps the file in `stored` itself

    def read_box(self, box: Box) -> Any:
        import numpy as np

        return np.frombuffer(self._bytes(box), _numpy_dtype(self.dtype.name)).reshape(box.sizes)

    def _bytes(self, box: Box) -> Any:
        if not self.is_compressed:
            return self._region(self._encoded(), box)
        if box.sizes == self.stored_shape:
            return next(self._pages(self._size))
        wanted = box.numel * self.dtype.itemsize
        with SPILL.decoded(self, self._pages, self._size, self.nbytes, wanted) as decoded:
            return self._region(decoded, box)

    @property
    def _size(self) -> int:
        return math.prod(self.stored_shape) * self.dtype.itemsize

    def _region(self, source: Source, box: Box) -> Any:
        if source.size != self._size:
            raise self._damage(f"it has {source.size} bytes, not {self._size}")
        if box.sizes[1:] == self.stored_shape[1:] and box.sizes:  # whole rows need no further copy
            rows = _buffer(box.numel * self.dtype.itemsize)
            source.read_into(box.offsets[0] * (self._size // self.stored_shape[0]), rows)
            return rows
        return Tensor.from_source(source, self.dtype, self.stored_shape).region(box).tobytes()

    def _encoded(self) -> Source:
        if self.place is None:
            return self.stored
        number, count = self.place
        if (index := _shard_index(self.stored, count)) is None:
            raise self._damage("the checksum of its index is wrong")
        offset, size = INDEX_ENTRY.unpack_from(index, number * INDEX_ENTRY.size)
        if offset + size > self.stored.size:
            raise self._damage("a part is missing" if offset == _ABSENT else "it is cut short")
        return self.stored.extent(offset, size)

    def _pages(self, size: int = PAGE) -> Iterator[memoryview]:
        """The decoded bytes, a page at a time in one buffer."""
        import zstandard

        stream: Any = _Stream(self._encoded())
        reader = zstandard.ZstdDecompressor().stream_reader(stream, _READ, read_across_frames=True)
        buffer = _buffer(min(self._size, size))
        try:
            for left in range(self._size, 0, -size):
                page = buffer[:left]
                if reader.readinto(page) < len(page) or (left <= size and reader.read(1)):
                    raise self._damage(f"it does not decode to {self._size} bytes")
                yield page
        except zstandard.ZstdError as error:
            raise self._damage(str(error)) from error

    def _damage(self, cause: str) -> kit.DamagedError:
        return kit.DamagedError(f"{self.label} is damaged: {cause}.")


class _Stream:
    """A source as the file that zstandard reads."""

    def __init__(self, source: Source) -> None:
        self._source, self._offset, self._buffer = source, 0, _buffer(min(source.size, _READ))

    def read(self, size: int) -> memoryview:
        data = self._buffer[: min(size, self._source.size - self._offset)]
        if data:
            self._source.read_into(self._offset, data)
        self._offset += len(data)
        return data


def _buffer(size: int) -> memoryview:
    import numpy as np

    return np.empty(size, np.uint8).data  # a bytearray would be zeroed first


@lru_cache(maxsize=64)
def _shard_index(shard: Source, count: int) -> bytes | None:
    """The index at a shard's end, or None if its CRC32C is wrong."""
    size = count * INDEX_ENTRY.size + 4
    data, crc = shard.read(shard.size - size, size), 0xFFFFFFFF
    for byte in data[:-4]:
        crc ^= byte
        for _ in range(8):
            crc = crc >> 1 ^ _CASTAGNOLI * (crc & 1)
    return data if crc ^ 0xFFFFFFFF == int.from_bytes(data[-4:], "little") else None


def _numpy_dtype(name: str) -> Any:
    if not name.startswith(("bfloat", "float8")):
        return name
    with kit.needs_extra(f"Reading compressed {name}", "orbax"):
        import ml_dtypes
    return getattr(ml_dtypes, name)
