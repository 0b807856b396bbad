"""Compressed streams as sources.

zlib and zstandard can only read a stream forwards. So each read leaves its decompressor in a small
shared pool, and the next read continues the nearest one behind it. Reading a stream in order then
costs one pass for each thread that takes part, in constant memory.
"""

import threading
import zlib
from collections import deque
from collections.abc import Iterator
from typing import Any, Literal

from attrs import frozen

from ckptreg import limits
from ckptreg.errors import DamagedError
from ckptreg.tensor import Memory, Source

Codec = Literal["zstd", "deflate", "gzip"]

_CHUNK_BYTES = 256 << 10
_GZIP_WBITS = 16 + zlib.MAX_WBITS
_IDLE_CURSORS = 16  # each keeps its codec's window, 2 MB at zstd's default level


class _SourceFile:
    """A source as the file object that zstandard reads from."""

    def __init__(self, source: Source) -> None:
        self._source, self._at = source, 0

    def read(self, size: int) -> bytes:
        data = self._source.read(self._at, min(size, self._source.size - self._at))
        self._at += len(data)
        return data


def _chunks(packed: Source, codec: Codec) -> Iterator[bytes]:
    import zstandard  # slow to import, and few checkpoints are compressed

    file: Any = _SourceFile(packed)
    try:
        if codec == "zstd":
            yield from zstandard.ZstdDecompressor().read_to_iter(file, _CHUNK_BYTES, _CHUNK_BYTES)
            return
        inflater = zlib.decompressobj(_GZIP_WBITS if codec == "gzip" else -zlib.MAX_WBITS)
        while not inflater.eof:
            data = inflater.unconsumed_tail or file.read(_CHUNK_BYTES)
            if chunk := inflater.decompress(data, _CHUNK_BYTES):
                yield chunk
            elif not data:
                return
    except (zlib.error, zstandard.ZstdError) as error:
        raise DamagedError(f"{packed.name} does not decompress: {error}.") from error


class _Cursor:
    """A decompressor, and the chunk that it gave last, which starts at offset `at`."""

    def __init__(self, source: "Decompressed") -> None:
        self.source, self.at = source, 0
        self._chunks = _chunks(source.packed, source.codec)
        self._chunk = memoryview(b"")

    def read_into(self, offset: int, buffer: memoryview) -> None:
        while buffer:
            if offset >= self.at + len(self._chunk):
                self.at += len(self._chunk)
                self._chunk = memoryview(next(self._chunks, b""))
                if not self._chunk:
                    raise DamagedError(f"{self.source.name} is cut short.")
                continue
            part = self._chunk[offset - self.at :][: len(buffer)]
            buffer[: len(part)] = part
            buffer, offset = buffer[len(part) :], offset + len(part)


_idle: deque[_Cursor] = deque(maxlen=_IDLE_CURSORS)
_idle_lock = threading.Lock()


@frozen
class Decompressed(Source):
    packed: Source
    codec: Codec
    size: int
    name: str

    @property
    def cheap_gap(self) -> int:
        return self.size

    def read_into(self, offset: int, buffer: memoryview) -> None:
        with _idle_lock:
            behind = [cursor for cursor in _idle if cursor.at <= offset and cursor.source == self]
            cursor = max(behind, key=lambda cursor: cursor.at) if behind else _Cursor(self)
            if behind:
                _idle.remove(cursor)
        cursor.read_into(offset, buffer)
        if offset + len(buffer) < self.size:
            with _idle_lock:
                _idle.append(cursor)


def decompressed(
    packed: Source, codec: Codec, size: int | None = None, most: int = limits.TENSOR_BYTES
) -> Source:
    """The bytes that `packed` decompresses to. Without `size`, one pass through it counts them."""
    greatest = min(packed.size * limits.COMPRESSION_RATIO, most)
    if size is None:
        size, first = 0, b""
        for chunk in _chunks(packed, codec):
            size, first = size + len(chunk), first or chunk
            if size > greatest:
                break
        if size == len(first) <= _CHUNK_BYTES // 8:
            return Memory(first, packed.name)
    if size > greatest:
        raise DamagedError(
            f"{packed.name} unpacks to over {greatest} bytes, more than it can hold."
        )
    return Decompressed(packed, codec, size, packed.name)
