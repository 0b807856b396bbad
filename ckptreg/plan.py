"""Plans: what a writer asks for, as plain data. The engine executes them."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from attrs import field, frozen

from ckptreg.checkpoint import Comparison
from ckptreg.errors import PluginError
from ckptreg.notes import Note
from ckptreg.tensor import Tensor
from ckptreg.tensor.resharded import ShardTable


@frozen(eq=False)
class Checksum:
    """Four little-endian bytes: the CRC32 of `parts`, end to end.

    A tensor among them must also be a segment of the plan, as the very same object.
    """

    parts: tuple[bytes | Tensor, ...]


Segment = bytes | Tensor | Checksum
"""A tensor stands for its row-major bytes. `Tensor.zeros` makes padding."""


def size_of(segment: Segment) -> int:
    if isinstance(segment, bytes):
        return len(segment)
    return 4 if isinstance(segment, Checksum) else segment.nbytes


@frozen(eq=False)
class Frame:
    """The segments that store any shard of one dtype and shape. Their tensor stands for it."""

    segments: Sequence[Segment]
    size: int = field(init=False)

    @size.default
    def _measure(self) -> int:
        return sum(map(size_of, self.segments))

    def around(self, data: Tensor) -> list[Segment]:
        checksum = Checksum((data,))
        return [
            part if type(part) is bytes else checksum if type(part) is Checksum else data
            for part in self.segments
        ]


@frozen(eq=False)
class SegmentTable:
    """A lazy file's segments as columns, with a row for each shard that it stores.

    The engine measures, digests and estimates such a file without an object for each shard.
    """

    frames: list[Frame] = field(factory=list)
    tensors: list[ShardTable | None] = field(factory=list)
    """None where the frame is written as it is."""
    shards: list[int] = field(factory=list)
    """Which of its tensor's shards a row stores."""

    def __call__(self) -> list[Segment]:
        segments: list[Segment] = []
        for frame, tensor, shard in zip(self.frames, self.tensors, self.shards, strict=True):
            segments += frame.segments if tensor is None else frame.around(tensor.data[shard])
        return segments


@frozen(eq=False)
class PlannedFile:
    name: str
    """Its path inside the output folder."""
    _segments: Sequence[Segment] | Callable[[], Sequence[Segment]] = field(repr=False)
    _size: int | None = field(default=None, init=False, repr=False)

    @property
    def is_lazy(self) -> bool:
        return callable(self._segments)

    @property
    def table(self) -> SegmentTable | None:
        return self._segments if isinstance(self._segments, SegmentTable) else None

    @property
    def segments(self) -> Sequence[Segment]:
        """The file's contents, end to end. A lazy file is planned again at each access."""
        return self._segments() if callable(self._segments) else self._segments

    @property
    def size(self) -> int:
        """The size in bytes. A lazy file is planned for it only if it has never been expanded."""
        if self._size is not None:
            return self._size
        if self.table:
            return self._remember(sum([frame.size for frame in self.table.frames]))
        return self._remember(sum(map(size_of, self.segments)))

    def expanded(self) -> "PlannedFile":
        """Return this file with its segments in memory. A lazy file keeps only their size."""
        if not self.is_lazy:
            return self
        file = PlannedFile(self.name, self.segments)
        if self._size not in (None, file.size):
            raise PluginError(f"{self.name} was planned with {self._size} bytes, then {file.size}.")
        self._remember(file.size)
        return file

    def _remember(self, size: int) -> int:
        object.__setattr__(self, "_size", size)
        return size


def lazy_file(name: str, plan: Callable[..., Sequence[Segment]], *args: Any) -> PlannedFile:
    """A file whose segments are `plan(*args)`, planned when they are needed and then let go.

    `plan` may be called several times, and must give the same segments each time.
    """
    return PlannedFile(name, partial(plan, *args))


@frozen(eq=False)
class CallbackFile:
    """A file that `write` makes at the path it is given, once all planned files lie beside it.

    It is staged and published like the others, and the tensors that it reads are checked as theirs
    are, but its memory and speed are its own affair.
    """

    name: str
    write: Callable[[Path], object]
    size: int = 0
    """An estimate, for the check of free space and for a dry run."""


@frozen(eq=False)
class Plan:
    files: Sequence[PlannedFile | CallbackFile]
    """The files in order of publication: the one that makes a checkpoint valid comes last."""
    single_file: bool = False
    """Whether the destination is the one file itself, and not a folder that holds it."""
    replaces: str | None = None
    """A regular expression for the relative paths that an older checkpoint of this kind, and of
    this name, may have in the folder. Overwriting removes those and leaves all other files."""
    shares_folder: bool = False
    """Whether other checkpoints commonly lie in the folder, so that only a clash needs consent."""
    notes: Sequence[Note] = ()
    comparisons: Sequence[Comparison] = ()
    read_options: Mapping[str, Any] = field(factory=dict)
    """What `verify` must tell the format's reader, because the files do not say."""
    placed: Sequence[str] = ()
    """The side files that the writer has put in another place, and that need no copy at the top."""


@frozen(kw_only=True)
class Estimate:
    """What executing a plan would take."""

    read_bytes: int
    """The tensor data to read, with that of comparisons and of verification."""
    write_bytes: int
    files: int
    tasks: int
    peak_memory: int
    """The most that one process holds: its plan and steps, and its buffers."""
