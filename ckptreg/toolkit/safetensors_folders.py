"""Weights in Hugging Face's arrangement: one file, or numbered shards and their index."""

import json
import re
from collections.abc import Callable, Mapping

from ckptreg.containers.faults import parsing
from ckptreg.containers.safetensors import load_safetensors, plan_safetensors
from ckptreg.errors import DamagedError, NotFoundError, some
from ckptreg.notes import Note
from ckptreg.plan import PlannedFile
from ckptreg.storage.location import Location, natural_order
from ckptreg.tensor import Tensor
from ckptreg.toolkit.choosing import only_one

SAFETENSORS_FILES = r"model(-\d+-of-\d+)?\.safetensors|model\.safetensors\.index\.json"
"""The names that `plan_safetensors_folder` gives."""

_INDEX = r".*\.safetensors\.index\.json"
_SHARD = r"(.*)-(\d{1,9})-of-(\d{1,9})\."  # the extension follows

_Listing = dict[Location, list[str]]
"""The files of one set, in order, each with the tensors that an index lists for it."""


def find_safetensors(location: Location) -> list[Location]:
    """List each checkpoint in a folder by its index, its one file or its first shard.

    If `location` is an index, the list has only that.
    """
    if re.fullmatch(_INDEX, location.name, re.I) and location.is_file():
        return [location]
    entries: dict[str, Location] = {}
    for file in [*location.children(_INDEX), *location.children(r".*\.safetensors")]:
        entries.setdefault(_stem(file.name), file)
    return [entries["model"]] if "model" in entries else list(entries.values())


def _stem(name: str) -> str:
    shard = re.fullmatch(f"{_SHARD}safetensors", name, re.I | re.S)
    return (shard[1] if shard else re.split(r"\.safetensors", name, flags=re.I)[0]).lower()


def load_safetensors_folder(
    location: Location,
) -> tuple[dict[str, Tensor], dict[str, str], list[Note]]:
    """Load the tensors and metadata of all shards, given their folder, their index or one shard."""
    if location.is_dir():
        location = only_one(find_safetensors(location), location, ".safetensors file")
    files, total = _shard_files(location, "safetensors")
    loaded = location.map(lambda file: load_safetensors(file.open()), files)
    tensors = _merged(files, [held for held, _ in loaded])
    metadata: dict[str, str] = {}
    for _, entries in loaded:
        metadata = entries | metadata
    notes = []
    # Only a warning: tools that rewrite shards often leave the index as it was.
    if total not in (None, size := sum(tensor.nbytes for tensor in tensors.values())):
        message = f"The shards of {location} hold {size} bytes, and their index says {total}."
        notes.append(Note("warning", f"{message} Is one from another run?"))
    return tensors, metadata, notes


def load_weight_files(
    location: Location, extension: str, load: Callable[[Location], Mapping[str, Tensor]]
) -> dict[str, Tensor]:
    """Load weight shards with the names and index that safetensors uses, but another extension."""
    files, _ = _shard_files(location, extension)
    return _merged(files, location.map(load, files))


def _shard_files(location: Location, extension: str) -> tuple[_Listing, int | None]:
    """List the set that a file or an index belongs to, with the total size that an index gives."""
    folder, extension = location.parent, re.escape(extension)
    index_suffix = rf"\.{extension}\.index\.json"
    if shard := re.fullmatch(_SHARD + extension, location.name, re.I | re.S):
        stem, count = re.escape(shard[1]), int(shard[3])
        if indexes := folder.children(stem + index_suffix):
            return _read_index(indexes[0])
        files = folder.children(rf"{stem}-\d+-of-{shard[3]}\.{extension}")
        if len(files) != count:
            raise NotFoundError(
                f"{folder} has {len(files)} of {count} shards: {some(f.name for f in files)}."
            )
        return {file: [] for file in files}, None
    if re.fullmatch(f".*{index_suffix}", location.name, re.I):
        return _read_index(location)
    return {location: []}, None


def _read_index(file: Location) -> tuple[_Listing, int | None]:
    with parsing(file, "weight index"):
        index = file.read_json()
        listed: dict[str, list[str]] = {}
        for name, shard in index["weight_map"].items():
            listed.setdefault(shard, []).append(name)
        files = {file.parent / shard: listed[shard] for shard in sorted(listed, key=natural_order)}
        total = (index.get("metadata") or {}).get("total_size")
    return files, total if type(total) is int else None


def _merged(files: _Listing, loaded: list[Mapping[str, Tensor]]) -> dict[str, Tensor]:
    tensors: dict[str, Tensor] = {}
    for (file, listed), held in zip(files.items(), loaded, strict=True):
        if repeated := held.keys() & tensors.keys():
            raise DamagedError(f"{file} repeats {some(sorted(repeated))} from another shard.")
        if lacking := [name for name in listed if name not in held]:
            raise DamagedError(f"{file} lacks {some(lacking)}, which the index says that it holds.")
        tensors |= held
    return tensors


def plan_safetensors_folder(
    tensors: Mapping[str, Tensor],
    metadata: Mapping[str, str],
    max_shard_size: int | None,
    stem: str = "model",
) -> list[PlannedFile]:
    """Plan one file if the tensors fit, and otherwise shards and an index. No tensor is split."""
    shards: list[dict[str, Tensor]] = [{}]
    size = 0
    for name, tensor in tensors.items():
        if max_shard_size and shards[-1] and size + tensor.nbytes > max_shard_size:
            shards.append({})
            size = 0
        shards[-1][name] = tensor
        size += tensor.nbytes
    if len(shards) == 1:
        return [PlannedFile(f"{stem}.safetensors", plan_safetensors(tensors, metadata))]
    files = []
    weight_map: dict[str, str] = {}
    for number, shard in enumerate(shards, 1):
        name = f"{stem}-{number:05}-of-{len(shards):05}.safetensors"
        # Loaders look for `format` in every shard. The other entries go in the first.
        entries = {key: text for key, text in metadata.items() if number == 1 or key == "format"}
        files.append(PlannedFile(name, plan_safetensors(shard, entries)))
        weight_map |= dict.fromkeys(shard, name)
    total = sum(tensor.nbytes for tensor in tensors.values())
    index = json.dumps({"metadata": {"total_size": total}, "weight_map": weight_map}, indent=2)
    return [*files, PlannedFile(f"{stem}.safetensors.index.json", [index.encode() + b"\n"])]
