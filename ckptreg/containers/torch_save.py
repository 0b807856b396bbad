"""The torch.save container, zip and legacy, as a tree of lazy tensors and inert records."""

import struct
from collections.abc import Callable
from operator import index
from typing import Any

from ckptreg import limits
from ckptreg.containers import torch_pickle
from ckptreg.containers.bounds import checked_tree, read_header
from ckptreg.containers.faults import parsing
from ckptreg.containers.pickler import dumps, unsupported
from ckptreg.containers.shard_lists import without_shard_lists
from ckptreg.containers.unpickler import Runs, TruncatedPickleError, loads
from ckptreg.containers.zip import MAGIC, ZipArchive, plan_zip
from ckptreg.errors import DamagedError, UnsupportedError
from ckptreg.plan import Segment
from ckptreg.storage.placeholders import first_bytes, refuse_placeholder
from ckptreg.tensor import Source, Tensor, view_key

_LEGACY_NUMBER = 0x1950A86A20F9469CFC6C
# Protocols 0 and 1 spell it in decimal.
_LEGACY_MAGICS = (b"\x8a\x0a" + _LEGACY_NUMBER.to_bytes(10, "little"), b"L%dL\n" % _LEGACY_NUMBER)
_FIRST_GUESS = 1 << 20  # a legacy file does not say how long its pickles are


def is_torch_save(source: Source) -> bool:
    """Whether the first bytes are those of a torch.save file."""
    head = first_bytes(source, 32)
    if not head.startswith(MAGIC):
        return _is_legacy(head)
    name_size = int.from_bytes(head[26:28], "little")
    first = source.read(min(30, source.size), max(0, min(name_size, source.size - 30)))
    # torch puts the pickle first, which recognises a truncated file too. Re-zipping may not.
    return first.endswith(b"/data.pkl") or _root(ZipArchive(source)) is not None


def _is_legacy(head: bytes) -> bool:
    return any(magic in head for magic in _LEGACY_MAGICS)


def load_torch_save(source: Source, *, shard_lists: bool = True) -> Any:
    """Return the saved object. Only headers are read, and nothing that it names is imported.

    Without `shard_lists`, a ShardedTensor may lack its lists of all ranks' shards.
    """
    head = first_bytes(source, 32)
    with parsing(source.name, "torch.save data"):
        if head.startswith(MAGIC):
            return _load_zip(source, shard_lists)
        if _is_legacy(head):
            return _load_legacy(source)
    refuse_placeholder(source)
    raise DamagedError(f"{source.name} is not a torch.save file.")


def _root(archive: ZipArchive) -> str | None:
    """The folder, with its slash, in which torch.save put every record."""
    pickles = [name for name in archive.names if name.partition("/")[2] == "data.pkl"]
    return pickles[0].removesuffix("data.pkl") if pickles else None


def torch_save_name(source: Source) -> str | None:
    """The name, less its extension, that the file was saved under, if it records one.

    The name reveals a rank's file that was copied over another's.
    """
    if first_bytes(source, len(MAGIC)) != MAGIC:
        return None
    name = (_root(ZipArchive(source)) or "").removesuffix("/")
    return None if name in ("", "archive") else name


def _load_zip(source: Source, shard_lists: bool) -> Any:
    archive = ZipArchive(source)
    if (root := _root(archive)) is None:
        raise DamagedError(f"{source.name} is a zip archive, but not one that torch.save wrote.")
    if f"{root}constants.pkl" in archive:
        raise UnsupportedError(f"{source.name} is a TorchScript archive. Save its state_dict().")
    big_endian = f"{root}byteorder" in archive and archive.read(f"{root}byteorder") == b"big"
    archive.prefetch(name for name in archive.names if name.startswith(f"{root}data/"))
    records: dict[str, Source] = {}

    def storage(identity: Any) -> Any:
        _, kind, key, _, count = identity
        if _checked_key(key) not in records:
            records[key] = archive.open(f"{root}data/{key}")
        dtype = torch_pickle.storage_dtype(kind, source.name)
        return torch_pickle.storage(records[key], dtype, count, big_endian)

    calls = torch_pickle.decoders(source.name)
    pickled = archive.read(f"{root}data.pkl")

    def load(runs: Runs | None) -> Any:
        tree, end = loads(pickled, source.name, calls=calls, persistent=storage, runs=runs)
        return checked_tree(tree, source.name, end)

    return load(None) if shard_lists else without_shard_lists(pickled, load)


def _checked_key(key: Any) -> Any:
    if type(key) not in (str, int):
        raise TypeError("a storage's key is not text")
    return key


def _load_legacy(source: Source) -> Any:
    size = _FIRST_GUESS
    while True:
        try:
            return _parse_legacy(source, read_header(source, 0, min(size, source.size)))
        except TruncatedPickleError:
            if size >= min(source.size, limits.PICKLE_BYTES):
                raise
            size *= 4


def _parse_legacy(source: Source, head: bytes) -> Any:
    """Storages follow the pickle, and only the pickle gives their sizes, so it is parsed twice."""
    name, start = source.name, 0
    for _ in ("magic number", "protocol version", "system"):
        system, start = loads(head, name, start=start)
    if not system["little_endian"]:
        raise UnsupportedError(f"{name} is a legacy file from a big-endian machine.")

    sizes: dict[str, tuple[int, int]] = {}

    def measure(kind: Any, key: str, count: int, _view: Any) -> Any:
        sizes[key] = count, torch_pickle.storage_dtype(kind, name).itemsize

    _, end = loads(head, name, start=start, persistent=_legacy_ids(measure))
    keys, at = loads(head, name, start=end)
    records = {}
    for key in keys:
        count, itemsize = sizes[_checked_key(key)]
        if struct.unpack("<q", source.read(at, 8))[0] != count:
            raise DamagedError(f"{name} is corrupt: storage {key} has the wrong length.")
        records[key] = source.extent(at + 8, count * itemsize)
        at += 8 + count * itemsize

    def storage(kind: Any, key: str, count: int, view: Any) -> Any:
        record, dtype = records[key], torch_pickle.storage_dtype(kind, name)
        if view:
            _, offset, count = view
            offset, count = index(offset), index(count)
            record = record.extent(offset * dtype.itemsize, count * dtype.itemsize)
        return torch_pickle.storage(record, dtype, count, big_endian=False)

    calls = torch_pickle.decoders(name)
    tree, end = loads(head, name, start=start, calls=calls, persistent=_legacy_ids(storage))
    return checked_tree(tree, name, end)


def _legacy_ids(storage: Callable[[Any, str, int, Any], Any]) -> Callable[[Any], Any]:
    def load(identity: Any) -> Any:
        if identity[0] == "module":  # a class, followed by its source text
            return identity[1]
        _, kind, key, _, count, view = identity
        return storage(kind, _checked_key(key), index(count), view)

    return load


def plan_torch_save(tree: Any, device: str = "cpu", name: str = "archive") -> list[Segment]:
    """Plan a torch.save zip of `tree`. Equal views share a storage, and so stay tied.

    `torch_save_name` gives `name` back. The record `.format_version` is left out, because it makes
    torch compute offsets instead of reading them.
    """
    keys: dict[Any, tuple[str, Tensor]] = {}

    def substitute(node: Any) -> Any:
        if not isinstance(node, Tensor):
            return unsupported(node)
        identity = view_key(node) or len(keys)
        key, _ = keys.setdefault(identity, (str(len(keys)), node))
        return torch_pickle.encode(node, key, device)

    pickled = dumps(tree, substitute)
    return plan_zip(
        [
            (f"{name}/data.pkl", [pickled]),
            (f"{name}/byteorder", [b"little"]),
            *((f"{name}/data/{key}", [tensor]) for key, tensor in keys.values()),
            (f"{name}/version", [b"3\n"]),
        ]
    )
