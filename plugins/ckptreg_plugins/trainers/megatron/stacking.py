"""Stacking per-layer tensors into the entries of a torch_dist checkpoint."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from itertools import product
from typing import Any

from ckptreg import toolkit as kit
from ckptreg.toolkit import Box, Checkpoint, Shard, Tensor
from ckptreg_plugins.trainers.megatron import names
from ckptreg_plugins.trainers.megatron.common import SourceDetails
from ckptreg_plugins.trainers.megatron.names import EXTRA_STATE, Place

Places = Mapping[str, Place]
Index = tuple[int, ...]

_PROJECTIONS = ("in_proj", "out_proj", "eh_proj")


def places_for(
    checkpoint: Checkpoint, stack_layers: bool | None, local_spec: bool, is_new_spec: bool
) -> Places:
    """Place each tensor and `_extra_state` as in the source, or else stacked if that can be."""
    model, source = checkpoint.model, SourceDetails.of(checkpoint)
    known = source.places if source else {}
    choices: list[Places] = []
    if stack_layers is None and {n for n in known if not n.endswith(EXTRA_STATE)} == model.keys():
        if is_new_spec:
            stack_layers = not any(names.LAYER.fullmatch(place.key) for place in known.values())
        else:
            choices.append(known)
    if not names.is_megatron(model):
        choices.append({name: Place(name) for name in model})
    else:
        wanted = [*model, *_extra_states(checkpoint, local_spec)]
        for stacked in (True, False) if stack_layers is None else (stack_layers,):
            choices.append({k: names.place_of(k, model, stacked, local_spec) for k in wanted})
    faults = [next(_faults(checkpoint, places), None) for places in choices]
    if all(faults):
        raise kit.UnsupportedError(f"Megatron's keys cannot hold this model: {faults[-1]}.")
    return choices[faults.index(None)]


def _extra_states(checkpoint: Checkpoint, local_spec: bool) -> list[str]:
    """List the `_extra_state` entries. A load fails if one is missing, even an empty one."""
    model, needy = checkpoint.model, []
    for name in model:
        module = name.removesuffix(".query").rpartition(".")[0]
        kind = module.rpartition(".")[2]
        # Transformer Engine's attention has one too, and so have the norms that it does not fuse.
        is_engines = kind == "core_attention" or (
            kind.endswith("norm") and names.with_fused_norm(name, model) == name
        )
        if kind.startswith("linear_") or kind in _PROJECTIONS or (is_engines and not local_spec):
            needy.append(module + EXTRA_STATE)
        if kind == "linear_proj" and not local_spec:  # before 0.16, even attention with no weights
            needy.append(f"{module.rpartition('.')[0]}.core_attention{EXTRA_STATE}")
    return [*needy, *(name for name in checkpoint.module_state if name.endswith(EXTRA_STATE))]


def _faults(checkpoint: Checkpoint, places: Places) -> Iterator[str]:
    """Yield each reason for which `places` cannot hold the model."""
    model = checkpoint.model
    state = checkpoint.optimizer.state if checkpoint.optimizer else {}

    def form(name: str) -> Any:
        held = {"": model.get(name), **state.get(name, {})}
        return {k: (v.dtype, v.shape) for k, v in held.items() if isinstance(v, Tensor)}

    layers = {int(m[2]) for m in map(names.LAYER.fullmatch, model) if m}
    for key, grid, members in _stacks(places):
        first = next(iter(members.values()))
        stacks_layers = names.LAYER.fullmatch(first) and not names.LAYER.fullmatch(key)
        if (
            key.startswith(("optimizer.state.", "optimizer.distributed.", "chained_"))
            or names.stacked_dims(key) != len(places[first].index)
            or names.name_at(places[first]) != first
        ):
            yield (
                f"{first} would be read as something else. --rename can change it, and the job's "
                "module must then have the new name"
            )
        elif math.prod(grid) != len(members):
            yield f"{key} is in some layers or experts and not in others"
        elif stacks_layers and grid[0] != len(layers):
            yield f"{key} is in some layers and not in others"
        elif grid and any(
            form(n) != form(first) or (n in model and not model[n].numel) for n in members.values()
        ):
            yield f"the tensors of {key} differ in shape, dtype or optimizer state"


def _stacks(places: Places) -> Iterator[tuple[str, Index, dict[Index, str]]]:
    """Yield each key, the sizes of its stacked dims, and the name at each index."""
    by_key: dict[str, dict[Index, str]] = defaultdict(dict)
    for name, place in places.items():
        by_key[place.key][place.index] = name
    for key, members in by_key.items():
        yield key, tuple(max(numbers) + 1 for numbers in zip(*members, strict=True)), members


def unstacked(key: str, tensor: Tensor) -> Iterator[tuple[Place, Tensor]]:
    dims = names.stacked_dims(key)
    if dims and (tensor.ndim < dims or not tensor.numel):
        raise kit.DamagedError(f"{key} should be a stack of layers, and has shape {tensor.shape}.")
    for index in product(*map(range, tensor.shape[:dims])):
        yield Place(key, index), tensor[index] if index else tensor


def tensor_entries(
    tensors: Mapping[str, Tensor], places: Places, world_size: int, prefix: str = ""
) -> dict[str, Tensor]:
    """Stack tensors with one chunk for each layer. Megatron loads any part of a chunk."""
    entries: dict[str, Tensor] = {}
    for key, grid, members in _stacks({name: places[name] for name in tensors}):
        first = tensors[next(iter(members.values()))]
        sizes = (*(1 for _ in grid), *first.shape)
        shards = [
            Shard(
                Box((*index, *(0 for _ in first.shape)), sizes),
                tensors[name].reshape(sizes),
                (len(entries) + number) % world_size,
            )
            for number, (index, name) in enumerate(members.items())
        ]
        entries[prefix + key] = Tensor.from_shards(first.dtype, (*grid, *first.shape), shards, key)
    return entries


def extra_state_entries(checkpoint: Checkpoint, places: Places) -> dict[str, list[Any]]:
    others = {name: place for name, place in places.items() if name not in checkpoint.model}
    entries = {}
    for key, grid, members in _stacks(others):
        for index, name in members.items():
            offsets, sizes = map(kit.trees.dotted, (index or (0,), grid or (1,)))
            entries[f"{key}/shard_{offsets}_{sizes}"] = [checkpoint.module_state.get(name)]
    return entries
