"""S3's multipart uploads. An object appears whole when its upload is completed, and not before."""

from collections import deque
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from functools import partial
from typing import Any

from attrs import frozen
from botocore.exceptions import ClientError

from ckptreg.errors import CkptregError, DestinationError, NotFoundError, StorageError
from ckptreg.storage.client import Blocks, DeniedError, OutageError
from ckptreg.storage.s3 import S3Client, content_md5, split

LEAST_PART = 5 << 20
LARGEST_PART = 5 << 30
MOST_PARTS = 10_000
_COPIED_PART = 256 << 20
_COPIES_AT_ONCE = 16
_STAMP = "ckptreg-run"

_want_md5: set[str] = set()
"""The buckets that have refused a part without a checksum. To send one, a part is made twice."""


class PartsRefusedError(DestinationError):
    """The store will not join these parts, so keeping them for `--resume` is of no use."""


@frozen
class MultipartUpload:
    client: S3Client
    path: str
    id: str
    stamp: str
    """Kept in the object's metadata, which tells the finished object from an older one."""
    moves_to: str | None = None

    @staticmethod
    def begin(client: S3Client, path: str, stamp: str) -> "MultipartUpload":
        begun = client.call("write", "create_multipart_upload", path, Metadata={_STAMP: stamp})
        return MultipartUpload(client, path, begun["UploadId"], stamp)

    def send(self, number: int, blocks: Callable[[], Blocks], nbytes: int) -> str:
        request = partial(self._send_once, number, blocks, nbytes)
        try:
            return self.client.attempt("write", self.path, request)
        except (DeniedError, OutageError) as error:
            raise type(error)(f"{error} Any parts already sent are kept for --resume.") from None
        except NotFoundError:
            if not self.is_complete():
                raise
        deque(blocks(), maxlen=0)  # a resumed run may repeat a step for the sums of what it reads
        return ""

    def _send_once(self, number: int, blocks: Callable[[], Blocks], nbytes: int) -> str:
        bucket, which = split(self.path)[0], {"UploadId": self.id, "PartNumber": number}
        md5 = {"ContentMD5": content_md5(blocks())} if bucket in _want_md5 else {}
        with closing(_Body(blocks, nbytes)) as body:
            try:
                sent = self.client.request("upload_part", self.path, Body=body, **which, **md5)
            except Exception as error:
                if body.error:  # the source's fault, which botocore takes for the network's
                    raise body.error from body.error.__cause__
                if md5 or "content-md5" not in str(error).lower():
                    raise
                _want_md5.add(bucket)
                return self._send_once(number, blocks, nbytes)
        return str(sent["ETag"])

    def complete(self, receipts: Mapping[int, str]) -> None:
        """Join the parts, unless a try whose answer was lost, or a stopped run, has done so."""
        parts = {"Parts": [{"PartNumber": n, "ETag": receipts[n]} for n in sorted(receipts)]}

        def request() -> None:
            try:
                self.client.request(
                    "complete_multipart_upload", self.path, UploadId=self.id, MultipartUpload=parts
                )
            except ClientError as error:
                if error.response.get("Error", {}).get("Code") != "InvalidPart":
                    raise
                raise PartsRefusedError(
                    f"Cannot write {self.path}: the store refuses its parts (InvalidPart). If it "
                    "takes only parts of one size, as Cloudflare R2 does, set "
                    "FSSPEC_S3_FIXED_UPLOAD_SIZE=true and convert again."
                ) from None

        try:
            self.client.attempt("write", self.path, request)
        except NotFoundError:
            if not self.is_complete():
                raise

    def is_complete(self) -> bool:
        for path in filter(None, (self.path, self.moves_to)):
            with suppress(NotFoundError):
                if _stamp_of(self.client.call("read", "head_object", path)) == self.stamp:
                    return True
        return False

    def abort(self) -> None:
        with suppress(NotFoundError):
            action = "abort the upload of"
            self.client.call(action, "abort_multipart_upload", self.path, UploadId=self.id)


def open_uploads(client: S3Client, prefix: str) -> Iterator[tuple[str, str]]:
    """Yield the path and id of each unfinished upload whose path begins with `prefix`."""
    key, marks = split(prefix)[1], dict[str, str]()
    bucket = prefix.removesuffix(key).rstrip("/")
    while True:
        page = client.call("list uploads to", "list_multipart_uploads", prefix, Prefix=key, **marks)
        for upload in page.get("Uploads", ()):
            yield f"{bucket}/{upload['Key']}", upload["UploadId"]
        if not page.get("IsTruncated"):
            return
        marks = {"KeyMarker": page.get("NextKeyMarker", "")}
        marks["UploadIdMarker"] = page.get("NextUploadIdMarker", "")


def copy(client: S3Client, path: str, to: str) -> None:
    """Have the store copy an object, with its stamp."""
    source = dict(zip(("Bucket", "Key"), split(path), strict=True))
    found = client.call("read", "head_object", path)
    if (size := found["ContentLength"]) <= _COPIED_PART:
        client.call("write", "copy_object", to, CopySource=source)
        return
    step = max(_COPIED_PART, -(-size // MOST_PARTS))
    upload = MultipartUpload.begin(client, to, _stamp_of(found))

    def part(number: int) -> tuple[int, str]:
        span = f"bytes={(number - 1) * step}-{min(size, number * step) - 1}"
        which = {"UploadId": upload.id, "PartNumber": number, "CopySourceRange": span}
        copied = client.call("write", "upload_part_copy", to, CopySource=source, **which)
        return number, copied["CopyPartResult"]["ETag"]

    try:
        with ThreadPoolExecutor(_COPIES_AT_ONCE) as pool:
            upload.complete(dict(pool.map(part, range(1, -(-size // step) + 1))))
    except BaseException:
        with suppress(CkptregError):
            upload.abort()
        raise


def _stamp_of(head: Mapping[str, Any]) -> str:
    return next((value for key, value in head["Metadata"].items() if key.lower() == _STAMP), "")


class _Body:
    """Blocks, as the file that botocore wants. It rewinds one to follow a redirection."""

    def __init__(self, blocks: Callable[[], Blocks], size: int) -> None:
        self._make, self._size = blocks, size
        self._blocks, self._rest, self._at = blocks(), memoryview(b""), 0
        self.error: Exception | None = None

    def __len__(self) -> int:
        return self._size

    def tell(self) -> int:
        return self._at

    def seek(self, offset: int, whence: int = 0) -> None:
        if offset or whence:
            raise StorageError("A part can be sent only from its start.")
        self.close()
        self._blocks, self._rest, self._at = self._make(), memoryview(b""), 0

    def read(self, size: int = -1) -> bytes | memoryview:
        if 0 <= size < len(self._rest):  # it is sent before the next is read, so it needs no copy
            view, self._rest, self._at = self._rest[:size], self._rest[size:], self._at + size
            return view
        data, size = bytearray(), self._size if size < 0 else size
        try:
            # The last block is followed to its end before it is sent: the step's sums end there.
            while len(data) < size or (not self._rest and self._at + len(data) == self._size):
                if not self._rest:
                    if (block := next(self._blocks, None)) is None:
                        break
                    self._rest = memoryview(block)
                taken = size - len(data)
                data += self._rest[:taken]
                self._rest = self._rest[taken:]
        except Exception as error:
            self.error = error
            raise
        self._at += len(data)
        return bytes(data)

    def close(self) -> None:
        self._blocks.close()
