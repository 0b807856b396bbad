"""Listing the members of a tar or zip archive, each as a source. Nothing is extracted."""

import posixpath
import tarfile
from collections.abc import Iterator
from typing import Any

from ckptreg import limits
from ckptreg.containers.compressed import decompressed
from ckptreg.containers.zip import MAGIC, ZipArchive
from ckptreg.errors import DamagedError, UnsupportedError
from ckptreg.storage.archive import segments_of
from ckptreg.tensor import Source

Members = Iterator[tuple[str, Source]]

_GZIP = b"\x1f\x8b"
_LONGEST_HEADER = 1 << 20  # a long name, or a member's pax attributes


def members_of(archive: Source) -> Members:
    """The files of a zip, a tar or a gzipped tar, by their paths."""
    head = archive.read(0, min(len(MAGIC), archive.size))
    if head == MAGIC:
        return _zip_members(archive)
    return _tar_members(decompressed(archive, "gzip") if head.startswith(_GZIP) else archive)


def _zip_members(source: Source) -> Members:
    archive = ZipArchive(source)
    _require_few(len(archive.names), source)
    return ((name, archive.open(name)) for name in archive.names if not name.endswith("/"))


def _tar_members(source: Source) -> Members:
    files: dict[str, Source] = {}
    links: dict[str, str] = {}
    for member in _tar_headers(source):
        name = "/".join(segments_of(member.name, source.name))
        if member.islnk() or member.issym():
            start = posixpath.dirname(name) if member.issym() else ""
            links[name] = posixpath.normpath(posixpath.join(start, member.linkname))
        elif member.isfile() and not member.issparse():
            files[name] = source.extent(member.offset_data, member.size, f"{source.name}/{name}")
            links.pop(name, None)
        elif not member.isdir():
            raise UnsupportedError(f"{name!r:.200} in {source.name} is a sparse or special file.")
    yield from files.items()
    for name, target in links.items():
        if target not in files:
            raise DamagedError(
                f"{name!r:.200} in {source.name} links to {target!r:.200}, which is no file in it."
            )
        yield name, files[target]


def _tar_headers(source: Source) -> Iterator[tarfile.TarInfo]:
    file: Any = _HeaderFile(source)
    try:
        with tarfile.open(fileobj=file, mode="r:") as tar:
            for count, member in enumerate(tar, 1):
                _require_few(count, source)
                yield member
            end = tar.offset
    except (tarfile.TarError, ValueError, RecursionError) as error:
        raise DamagedError(f"{source.name} is no tar or zip archive, or is cut short.") from error
    # tarfile takes a damaged or missing header for the end of the archive.
    if any(source.read(end, tarfile.BLOCKSIZE)):
        raise DamagedError(f"{source.name} has a corrupt header at offset {end}.")


def _require_few(count: int, source: Source) -> None:
    if count > limits.ARCHIVE_MEMBERS:
        raise UnsupportedError(f"{source.name} has over {limits.ARCHIVE_MEMBERS} members.")


class _HeaderFile:
    """A source as the file object from which tarfile reads headers."""

    def __init__(self, source: Source) -> None:
        self._source, self._at = source, 0

    def read(self, size: int) -> bytes:
        if size > _LONGEST_HEADER:
            raise DamagedError(f"{self._source.name} claims a header of {size} bytes.")
        data = self._source.read(self._at, min(size, self._source.size - self._at))
        self._at += len(data)
        return data

    def seek(self, offset: int) -> None:
        self._source.require(offset, 0)
        self._at = offset

    def tell(self) -> int:
        return self._at
