"""DCP's items. Each is a torch.save archive of its own, somewhere in a `.distcp` file."""

from __future__ import annotations

from functools import lru_cache
from typing import Any, NoReturn

from attrs import frozen

from ckptreg import limits
from ckptreg.checkpoint import trees
from ckptreg.containers import torch_pickle
from ckptreg.containers.compressed import decompressed
from ckptreg.containers.faults import parsing
from ckptreg.containers.header_cache import CachedHeader
from ckptreg.containers.safetensors import is_safetensors, load_safetensors
from ckptreg.containers.torch_save import load_torch_save
from ckptreg.containers.zip import MAGIC
from ckptreg.errors import DamagedError, UnsupportedError
from ckptreg.storage.placeholders import first_bytes, refuse_placeholder
from ckptreg.tensor import Deferred, Memory, Source, Tensor

_SMALL_ITEM = 32 << 10  # fetched with one read, header and all
_CACHED_HEADERS = 1024

_headers: dict[object, CachedHeader | None] = {}


@frozen(repr=False)
class TensorItem(Deferred):
    """One chunk. A checkpoint may have millions, so a header is parsed only to read the data."""

    key: str
    file: Source
    offset: int
    length: int
    zstd: bool

    def __hash__(self) -> int:
        return hash((self.file.name, self.offset, self.key))

    def resolve(self) -> Tensor:
        try:
            return _resolve(self)
        except DamagedError as error:
            _explain(error, self.file)

    def small_bytes(self) -> bytes | None:
        # A small chunk costs far more to describe than to copy, so a sound one is only copied.
        if self.length > _SMALL_ITEM or self.zstd:
            return None
        known = _headers.get((self.dtype, self.shape, self.length))
        if not (known and known.is_row_major):
            return None
        return known.checked_data(self.file.read(self.offset, self.length))


def load_item(key: str, file: Source, offset: int, length: int, zstd: bool) -> Any:
    """Load the pickled object that an item holds."""
    try:
        return load_torch_save(_open(key, file, offset, length, zstd, limits.PICKLE_BYTES))
    except DamagedError as error:
        _explain(error, file)


def _explain(error: DamagedError, file: Source) -> NoReturn:
    """Raise `error` with its likely cause: a malformed item often means the wrong file."""
    refuse_placeholder(file)
    raise DamagedError(f"{error} The file is corrupt, or is another rank's or run's.") from error


def _open(key: str, file: Source, offset: int, length: int, zstd: bool, most: int) -> Source:
    name, small = f"{file.name} (item {key})", length <= _SMALL_ITEM
    item = Memory(file.read(offset, length), name) if small else file.extent(offset, length, name)
    return decompressed(item, "zstd", most=most) if zstd else item


@lru_cache(maxsize=256)
def _resolve(item: TensorItem) -> Tensor:
    most = limits.grown(item.nbytes)
    source = _open(item.key, item.file, item.offset, item.length, item.zstd, most)
    cache_key = item.dtype, item.shape, source.size
    if (known := _headers.get(cache_key)) and (tensor := known.open(source)):
        return tensor
    tensor = _parse(item, source)
    if len(_headers) >= _CACHED_HEADERS:
        _headers.clear()
    _headers[cache_key] = CachedHeader.of(source, tensor)
    return tensor


def _parse(item: TensorItem, source: Source) -> Tensor:
    name, is_zip = source.name, first_bytes(source, len(MAGIC)) == MAGIC
    shared = None if is_zip else _safetensors_at(item.file, item.offset)
    saved = load_torch_save(source) if shared is None else shared.get(item.key)
    if kind := torch_pickle.subclass_of(saved):
        with parsing(name, "torch.save data"):
            saved = _unwrapped(saved, item)
        if saved is None:
            raise UnsupportedError(f"{name} is a {kind}, whose values only that class knows.")
    if not isinstance(saved, Tensor) or (saved.dtype, saved.shape) != (item.dtype, item.shape):
        found = trees.brief(saved)
        raise DamagedError(f"{name} holds {found}, where the metadata promises {item}.")
    return saved


def _unwrapped(record: Any, item: TensorItem) -> Tensor | None:
    """Find the data of a subclass that only adds behaviour, as float8 training's weights do."""
    rebuild, _, args, state = record.args
    if decode := torch_pickle.decoders(item.file.name).get(rebuild):
        tensor: Tensor = decode(*args)
        return tensor
    inner = [t for _, t in trees.tensors(state) if (t.dtype, t.shape) == (item.dtype, item.shape)]
    return inner[0] if len(inner) == 1 else None


@lru_cache(maxsize=16)
def _safetensors_at(file: Source, offset: int) -> dict[str, Tensor] | None:
    """With `serialization_format=SAFETENSORS`, all of a file's tensors share one item."""
    rest = file.extent(offset, file.size - offset)
    return load_safetensors(rest, whole=False)[0] if is_safetensors(rest) else None
