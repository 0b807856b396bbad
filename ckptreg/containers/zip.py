"""Zip archives: locating records without reading their data, and planning without writing it.

`zipfile` writes only by passing the data through a file object, and does not give the offset of a
record's data. It parses a large directory three times slower, and sets no limit on its size.
"""

import struct
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from zlib_ng.zlib_ng import crc32

from ckptreg.containers.bounds import read_header
from ckptreg.containers.compressed import decompressed
from ckptreg.containers.faults import parsing
from ckptreg.errors import DamagedError, UnsupportedError
from ckptreg.plan import Checksum, Segment, size_of
from ckptreg.tensor import Extent, Source, Tensor

MAGIC = b"PK\x03\x04"
ALIGNMENT = 64

_LOCAL = struct.Struct("<4sHHHHHIIIHH")
_CENTRAL = struct.Struct("<4sHHHHHHIIIHHHHHII")
_END = struct.Struct("<4sHHHHIIH")
_END64 = struct.Struct("<4sQHHIIQQQQ")
_LOCATOR = struct.Struct("<4sIQI")
_CENTRAL_MAGIC, _END_MAGIC = b"PK\x01\x02", b"PK\x05\x06"
_END64_MAGIC, _LOCATOR_MAGIC = b"PK\x06\x06", b"PK\x06\x07"
_OVERFLOW = 0xFFFFFFFF  # in a 32-bit field: the value is in the zip64 extra field
_STORED, _DEFLATED = 0, 8
_ENCRYPTED, _UTF8 = 0x1, 0x800
_VERSION, _JANUARY_1980 = 45, 0x21
_SHORT_TAIL = 1024  # holds the whole directory of a one-tensor archive
_LONGEST_TAIL = _END64.size + _LOCATOR.size + _END.size + 0xFFFF


class _Entry(NamedTuple):
    flags: int
    method: int
    crc32: int
    packed_size: int
    size: int
    header_offset: int


class ZipArchive:
    """The records of a zip or zip64 archive, stored or deflated."""

    def __init__(self, source: Source) -> None:
        self.source = source
        with parsing(source.name, "zip"):
            self._entries = _parse_directory(_read_directory(source))
        self._headers: dict[int, bytes] = {}

    @property
    def names(self) -> list[str]:
        return list(self._entries)

    def __contains__(self, name: str) -> bool:
        return name in self._entries

    def size(self, name: str) -> int:
        return self._entry(name).size

    def crc32(self, name: str) -> int:
        return self._entry(name).crc32

    def prefetch(self, names: Iterable[str]) -> None:
        """Read the headers of records that will be opened. A remote store reads them at once."""
        offsets = [self._entry(name).header_offset for name in names]
        self._headers = dict(zip(offsets, self.source.read_each(offsets, _LOCAL.size), strict=True))

    def open(self, name: str) -> Extent:
        """Return a record as a source with its checksum. This reads the record's local header."""
        entry, label = self._entry(name), f"{self.source.name} (record {name})"
        if entry.flags & _ENCRYPTED or entry.method not in (_STORED, _DEFLATED):
            raise UnsupportedError(f"{label} is encrypted, or compressed by other than deflate.")
        magic, *_, name_size, extra_size = _LOCAL.unpack(
            self._headers.get(entry.header_offset)
            or self.source.read(entry.header_offset, _LOCAL.size)
        )
        if magic != MAGIC or (entry.method == _STORED and entry.size != entry.packed_size):
            raise DamagedError(f"{label} has a corrupt header.")
        start = entry.header_offset + _LOCAL.size + name_size + extra_size
        if entry.method == _STORED:
            return self.source.extent(start, entry.size, label, entry.crc32)
        packed = self.source.extent(start, entry.packed_size, label)
        return decompressed(packed, "deflate", entry.size).extent(0, entry.size, label, entry.crc32)

    def read(self, name: str) -> bytes:
        """Read a small record, and check it against its checksum."""
        record = self.open(name)
        data = read_header(record)
        if record.crc32 and crc32(data) != record.crc32:
            raise DamagedError(f"{record.name} is corrupt: it fails its CRC32.")
        return data

    def _entry(self, name: str) -> _Entry:
        if name not in self._entries:
            raise DamagedError(f"{self.source.name} lacks its record {name!r:.200}.")
        return self._entries[name]


def _read_directory(source: Source) -> bytes:
    for wanted in _SHORT_TAIL, _LONGEST_TAIL:
        start = max(0, source.size - wanted)
        tail = source.read(start)
        end = tail.rfind(_END_MAGIC, 0, len(tail) - _END.size + len(_END_MAGIC))
        if end >= (_LOCATOR.size if start else 0):
            break
    else:
        raise DamagedError(f"{source.name} is cut short: its zip directory is missing.")

    def read(offset: int, size: int) -> bytes:
        source.require(offset, size)
        return (
            tail[offset - start :][:size] if offset >= start else read_header(source, offset, size)
        )

    size, offset = _END.unpack_from(tail, end)[5:7]
    if end >= _LOCATOR.size and tail.startswith(_LOCATOR_MAGIC, end - _LOCATOR.size):
        end64 = _LOCATOR.unpack_from(tail, end - _LOCATOR.size)[2]
        size, offset = _END64.unpack(read(end64, _END64.size))[-2:]
    return read(offset, size)


def _parse_directory(directory: bytes) -> dict[str, _Entry]:
    entries, at = {}, 0
    while at < len(directory):
        fields = _CENTRAL.unpack_from(directory, at)
        magic, _, _, flags, method, _, _, crc, packed, size, named, extra, comment = fields[:13]
        if magic != _CENTRAL_MAGIC:
            raise ValueError("its directory is corrupt")
        at += _CENTRAL.size + named
        name = directory[at - named : at].decode(errors="surrogateescape")
        offset = fields[-1]
        if _OVERFLOW in (size, packed, offset):
            size, packed, offset = _widened([size, packed, offset], directory[at : at + extra])
        entries[name] = _Entry(flags, method, crc, packed, size, offset)
        at += extra + comment
    return entries


def _widened(values: list[int], extra: bytes) -> list[int]:
    """Replace each value that overflowed with the one in the zip64 extra field."""
    while (header := struct.unpack_from("<HH", extra))[0] != 1:
        extra = extra[4 + header[1] :]
    wide = list(struct.unpack_from(f"<{values.count(_OVERFLOW)}Q", extra, 4))
    return [wide.pop(0) if value == _OVERFLOW else value for value in values]


def plan_zip(records: Iterable[tuple[str, Sequence[bytes | Tensor]]]) -> list[Segment]:
    """Plan an uncompressed archive. Each record starts on a 64-byte boundary."""
    segments: list[Segment] = []
    directory: list[Segment] = []
    at = count = 0
    common = struct.pack("<HHHHH", _VERSION, _UTF8, _STORED, 0, _JANUARY_1980)
    local, central = MAGIC + common, _CENTRAL_MAGIC + struct.pack("<H", _VERSION) + common
    for name, parts in records:
        encoded, size = name.encode(), sum(map(size_of, parts))
        crc = _checksum(parts)
        sizes = struct.pack("<IIH", min(size, _OVERFLOW), min(size, _OVERFLOW), len(encoded))

        extra = _zip64_field(size, size)
        padding = -(at + _LOCAL.size + len(encoded) + len(extra) + 4) % ALIGNMENT
        extra += b"FB" + struct.pack("<H", padding) + b"Z" * padding
        segments += [local, crc, sizes + struct.pack("<H", len(extra)) + encoded + extra]
        segments += parts

        wide = _zip64_field(size, size, at)
        rest = struct.pack("<HHHHII", len(wide), 0, 0, 0, 0, min(at, _OVERFLOW))
        directory += [central, crc, sizes + rest + encoded + wide]
        at += _LOCAL.size + len(encoded) + len(extra) + size
        count += 1

    size = sum(map(size_of, directory))
    few = min(count, 0xFFFF)
    directory += [
        _END64.pack(
            _END64_MAGIC, _END64.size - 12, _VERSION, _VERSION, 0, 0, count, count, size, at
        ),
        _LOCATOR.pack(_LOCATOR_MAGIC, 0, at + size, 1),
        _END.pack(_END_MAGIC, 0, 0, few, few, min(size, _OVERFLOW), min(at, _OVERFLOW), 0),
    ]
    return _joined(segments + directory)


def _checksum(parts: Sequence[bytes | Tensor]) -> Segment:
    for part in parts:
        if isinstance(part, Tensor) and 0 not in part.shape:
            return Checksum(tuple(parts))
    return struct.pack("<I", crc32(b"".join(part for part in parts if isinstance(part, bytes))))


def _zip64_field(*values: int) -> bytes:
    if max(values) < _OVERFLOW:
        return b""
    wide = [value for value in values if value >= _OVERFLOW]
    return struct.pack(f"<HH{len(wide)}Q", 1, 8 * len(wide), *wide)


def _joined(segments: list[Segment]) -> list[Segment]:
    """Merge neighbouring literals into one segment."""
    joined: list[Segment] = []
    literals: list[bytes] = []
    for segment in segments:
        if isinstance(segment, bytes):
            literals.append(segment)
        else:
            joined += [b"".join(literals), segment]
            literals.clear()
    return [*joined, b"".join(literals)]
