"""Opening a one-tensor torch.save archive by comparing it with one that was parsed before.

Chunks of one dtype and shape have the same bytes before their data, and the same directory but for
its checksums. Comparing those bytes is many times faster than parsing them, and as reliable.
"""

import re

from attrs import frozen
from zlib_ng.zlib_ng import crc32

from ckptreg.containers.compressed import Decompressed
from ckptreg.tensor import DType, Extent, Shape, Source, Tensor, Window, row_major_strides

_LONGEST_OVERHEAD = 4096  # around the data; torch's is under 1,700 bytes
# A directory entry: its CRC32 is at 16, and its name, at 46, ends in that of the data's record.
_ENTRY = re.compile(rb"PK\x01\x02.{12}(?P<crc>.{4}).{26}[^/]*/(?P<data>data/0)?", re.S)


@frozen
class CachedHeader:
    """The bytes around the data of a parsed archive, and the tensor that they describe."""

    dtype: DType
    shape: Shape
    strides: Shape
    is_row_major: bool
    size: int
    head: bytes
    directory_offset: int
    directory: int
    """The zip directory's bytes as one number, with the checksums masked out."""
    mask: int
    crc_offset: int

    @staticmethod
    def of(archive: Source, tensor: Tensor) -> "CachedHeader | None":
        """Record a parsed archive. Return None unless `tensor` is exactly its one data record."""
        if not isinstance(tensor, Window) or not isinstance(record := tensor.source, Extent):
            return None
        plain = record.parent is archive and (tensor.offset, tensor.nbytes) == (0, record.size)
        # Going back through a compressed stream would cost more than it saves.
        if (
            not plain
            or isinstance(archive, Decompressed)
            or archive.size - record.size > _LONGEST_OVERHEAD
        ):
            return None
        tail = archive.read(record.offset + record.size)
        entries = list(_ENTRY.finditer(tail))
        data = [entry for entry in entries if entry["data"]]
        if len(data) != 1 or int.from_bytes(data[0]["crc"], "little") != record.crc32:
            return None
        start = entries[0].start()
        mask = bytearray(b"\xff" * len(tail))
        for entry in entries:
            mask[slice(*entry.span("crc"))] = bytes(4)
        kept = int.from_bytes(mask[start:])
        return CachedHeader(
            tensor.dtype,
            tensor.shape,
            tensor.strides,
            tensor.strides == row_major_strides(tensor.shape),
            record.size,
            archive.read(0, record.offset),
            record.offset + record.size + start,
            int.from_bytes(tail[start:]) & kept,
            kept,
            data[0].start("crc") - start,
        )

    def open(self, archive: Source) -> Tensor | None:
        """Return the tensor in an archive of the same length, or None if its header differs."""
        if archive.read(0, len(self.head)) != self.head:
            return None
        if (crc := self._crc32(archive.read(self.directory_offset))) is None:
            return None
        record = Extent(archive, len(self.head), self.size, f"{archive.name} (record data/0)", crc)
        return Window(self.dtype, self.shape, record, 0, self.strides)

    def checked_data(self, archive: bytes) -> bytes | None:
        """The data of an archive of the same length, if it has this header and passes its CRC32."""
        if not archive.startswith(self.head):
            return None
        data = archive[len(self.head) : len(self.head) + self.size]
        return data if self._crc32(archive[self.directory_offset :]) in (0, crc32(data)) else None

    def _crc32(self, directory: bytes) -> int | None:
        """Return the checksum that a directory gives for the data, or None if it differs."""
        if int.from_bytes(directory) & self.mask != self.directory:
            return None
        return int.from_bytes(directory[self.crc_offset : self.crc_offset + 4], "little")
