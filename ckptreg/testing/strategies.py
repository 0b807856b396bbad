"""Hypothesis strategies for tensors, checkpoints and layouts.

A strategy that takes formats, by name or as `Abilities`, draws only what none of them refuses.
That includes what a format drops with a warning. All shrink to a small vector on one rank.
"""

import glob
import math
from collections.abc import Mapping, Sequence
from typing import Any, Literal, get_args

import numpy as np
from attrs import evolve
from hypothesis import strategies as st

from ckptreg.checkpoint import Checkpoint
from ckptreg.checkpoint.roles import Role
from ckptreg.contract import Abilities, Slots
from ckptreg.layout import DATA_AXES, Layout, OnlyOn, Rule, Split
from ckptreg.registry import registry
from ckptreg.tensor import DTYPES, Box, Shard, Tensor
from ckptreg.testing import training, values
from ckptreg.testing.optimizers import TRAINABLE, with_optimizer
from ckptreg.testing.quantized import quantized_weights
from ckptreg.testing.snapshot import Bits, Snapshot

__all__ = ["checkpoints", "dtypes", "layouts", "quantized_checkpoints", "staged_layouts", "tensors"]

Format = str | Abilities

_ANY_AXES = ("dp", "tp", "replicate", "ep")
_MOST_RANKS = 8
_KINDS: Sequence[Literal["buffer", "frozen", "trained"]] = ("buffer", "frozen", "trained")


def dtypes(*formats: Format) -> st.SearchStrategy[str]:
    """Draw the name of a dtype. Half of the draws are dtypes that models are trained in."""
    return st.sampled_from(_dtypes(formats))


def tensors(*formats: Format) -> st.SearchStrategy[Tensor]:
    """Draw lazy tensors of raw bits, some in irregular and replicated shards."""
    return values.any_bits(_dtypes(formats)).flatmap(stored)


def checkpoints(*formats: Format) -> st.SearchStrategy[Checkpoint]:
    """Draw models with odd names and ties, with or without roles, optimizer and extra state."""
    return snapshots(*formats).flatmap(in_shards)


def quantized_checkpoints(*formats: Format) -> st.SearchStrategy[Checkpoint]:
    """Draw models with a quantized weight, which a trainer's format may refuse."""
    return quantized_snapshots(*formats).flatmap(in_shards)


@st.composite
def quantized_snapshots(draw: st.DrawFn, *formats: Format) -> Snapshot:
    kinds = _dtypes(formats)
    plain = {"norm.weight": draw(values.bits(kinds[0], (8,)))}
    return Snapshot(model=draw(quantized_weights(kinds)) | plain)


@st.composite
def staged_layouts(draw: st.DrawFn, checkpoint: Checkpoint, *formats: Format) -> Layout:
    """Draw layouts that put each weight only on some ranks of `pp` or `ep`, as a pipeline does.

    A format that has every tensor on every rank may refuse them.
    """
    abilities, inner = list(map(_abilities, formats)), draw(layouts(checkpoint, *formats))
    free = [
        axis
        for axis in ("pp", "ep")
        if axis not in inner.axes and all(can.axes is None or axis in can.axes for can in abilities)
    ]
    if not free or (checkpoint.optimizer and checkpoint.optimizer.is_positional):
        return inner
    axis, size = draw(st.sampled_from(free)), draw(st.integers(2, 3))
    coordinates = st.lists(st.integers(-1, size - 1), min_size=1, max_size=2, unique=True)
    blocks = st.integers(0, 2 * size - 1).map(lambda index: OnlyOn(index, of=2 * size))
    places = coordinates.map(OnlyOn) | blocks
    placed = {name: draw(places) for name in checkpoint.model if name not in checkpoint.aliases}
    placed |= {alias: placed[name] for alias, name in checkpoint.aliases.items()}
    rules = [Rule(glob.escape(name), {axis: place}) for name, place in placed.items()]
    return Layout({axis: size, **inner.axes}, (*inner.rules, *rules))


@st.composite
def layouts(draw: st.DrawFn, checkpoint: Checkpoint, *formats: Format) -> Layout:
    """Draw meshes of up to 8 ranks, with a rule for each of the checkpoint's weights."""
    abilities = list(map(_abilities, formats))
    stated = [can.axes for can in abilities if can.axes is not None]
    allowed = sorted(frozenset.intersection(*stated)) if stated else list(_ANY_AXES)
    if stated:  # a trainer has stages and experts only where the model has such layers
        allowed = [axis for axis in allowed if axis not in ("pp", "ep") or "tp" in allowed]
    if checkpoint.optimizer and checkpoint.optimizer.is_positional:
        allowed = [axis for axis in allowed if axis in DATA_AXES]
    axes: dict[str, int] = {}
    for axis in draw(st.permutations(allowed))[:3]:
        sizes = [n for n in (1, 2, 2, 3, 4) if n * math.prod(axes.values()) <= _MOST_RANKS]
        if (size := draw(st.sampled_from(sizes))) > 1:
            axes[axis] = size
    cutting, even = Layout(axes).model_axes, any(can.even for can in abilities)
    placed = {
        name: draw(_placements(tensor.shape, {axis: axes[axis] for axis in cutting}, even))
        for name, tensor in checkpoint.model.items()
        if cutting and name not in checkpoint.aliases
    }
    placed |= {alias: placed[name] for alias, name in checkpoint.aliases.items() if cutting}
    return Layout(axes, tuple(Rule(glob.escape(name), each) for name, each in placed.items()))


@st.composite
def _placements(
    draw: st.DrawFn, shape: tuple[int, ...], axes: Mapping[str, int], even: bool
) -> dict[str, Split | None]:
    placements: dict[str, Split | None] = {}
    for axis, count in axes.items():
        taken = {split.dim for split in placements.values() if split}
        splits = [
            Split(dim, (1,) * parts)
            for dim, length in enumerate(shape)
            for parts in (1, 2)
            if dim not in taken and not length % (parts * count if even or parts > 1 else 1)
        ]
        placements[axis] = draw(st.sampled_from([*splits, None]))
    return placements


@st.composite
def snapshots(draw: st.DrawFn, *formats: Format) -> Snapshot:
    abilities, kinds = list(map(_abilities, formats)), _dtypes(formats)
    names = values.names([can.names for can in abilities if can.names])
    model: dict[str, Any] = {}
    aliases = {}
    for name in draw(st.lists(names, min_size=1, max_size=5, unique=True)):
        # Only bytes can be shared, so an empty tensor is tied to nothing.
        firsts = [first for first in model if first not in aliases and model[first].data]
        if firsts and draw(st.integers(0, 4)) == 4:
            aliases[name] = draw(st.sampled_from(firsts))
            model[name] = model[aliases[name]]
        else:
            model[name] = draw(values.any_bits(kinds, name))
    snapshot = Snapshot(model=model, aliases=aliases)
    if "float32" in kinds and draw(st.integers(0, 2)):
        forms: list[Slots] = ["any", *(can.slots for can in abilities)]
        snapshot = draw(with_optimizer(snapshot, max(forms, key=get_args(Slots).index), kinds))
    if draw(st.booleans()):
        nested = values.trees(values.scalars | values.any_bits(kinds))
        # What a format would make up has a meaning there, and gets a sound value below.
        added = {label for can in abilities for label in can.adds}
        keys = values.keys.filter(lambda key: f"extra/{key}" not in added)
        snapshot = evolve(snapshot, extra=draw(st.dictionaries(keys, nested, max_size=3)))
    if draw(st.booleans()):
        snapshot = evolve(snapshot, extra=snapshot.extra | draw(training.states()))
    return snapshot


@st.composite
def with_rank_state(draw: st.DrawFn, snapshot: Snapshot, world_size: int) -> Snapshot:
    """Sometimes add state that differs on each of `world_size` ranks."""
    if world_size == 1 or not draw(st.booleans()):
        return snapshot
    dtype = next(iter(snapshot.weights.values())).dtype
    ranks = [{"rng": Bits.noise(dtype, (64,), rank), "seen": rank} for rank in range(world_size)]
    return evolve(snapshot, rank_state=ranks)


@st.composite
def in_shards(draw: st.DrawFn, snapshot: Snapshot) -> Checkpoint:
    """Draw a checkpoint of these values, whose tensors may lie in shards and may have roles."""
    store = (lambda bits: draw(stored(bits))) if draw(st.booleans()) else Bits.lazy
    checkpoint = snapshot.checkpoint(store)
    return evolve(checkpoint, roles=draw(_roles(checkpoint))) if draw(st.booleans()) else checkpoint


@st.composite
def _roles(draw: st.DrawFn, checkpoint: Checkpoint) -> dict[str, Role]:
    """Draw a role for each weight. What an optimizer lists stays trained, and a scale a scale."""
    optimizer, roles = checkpoint.optimizer, checkpoint.find_roles()
    if optimizer and optimizer.is_positional:
        return {}
    for name, role in roles.items():
        if not (optimizer and name in optimizer.keys):
            is_float = checkpoint.model[name].dtype.name in TRAINABLE
            kinds = _KINDS[: 1 if not is_float else 2 if optimizer else 3]
            roles[name] = evolve(role, kind=draw(st.sampled_from(kinds)), guessed=False)
    return roles


@st.composite
def stored(draw: st.DrawFn, bits: Bits) -> Tensor:
    """Draw a lazy tensor of these bits. NumPy cuts its shards, and each has bytes of its own."""
    whole = np.frombuffer(bits.data, f"V{DTYPES[bits.dtype].itemsize}").reshape(bits.shape)
    boxes = draw(tilings(bits.shape))
    if len(boxes) == 1:
        return bits.lazy()
    boxes += draw(st.lists(st.sampled_from(boxes), max_size=1))
    shards = [
        Shard(box, Tensor.from_bytes(whole[box.slices].tobytes(), bits.dtype, box.sizes), rank)
        for rank, box in enumerate(boxes)
    ]
    return Tensor.from_shards(bits.dtype, bits.shape, shards)


@st.composite
def tilings(draw: st.DrawFn, shape: tuple[int, ...]) -> list[Box]:
    """Draw boxes that cover `shape` once and form no grid. Some are empty."""
    boxes = [Box.whole(shape)]
    for _ in range(draw(st.integers(0, 3)) if shape else 0):
        box = boxes.pop(draw(st.integers(0, len(boxes) - 1)))
        dim = draw(st.integers(0, len(shape) - 1))
        offset, size = box.offsets[dim], box.sizes[dim]
        first = draw(st.integers(0, size))
        boxes += [box.along(dim, offset + first, size - first), box.along(dim, offset, first)]
    return boxes


def _abilities(format: Format) -> Abilities:
    return registry().writer(format).item.abilities if isinstance(format, str) else format


def _dtypes(formats: Sequence[Format]) -> list[str]:
    stated = [can.dtypes for can in map(_abilities, formats) if can.dtypes is not None]
    allowed = [name for name in DTYPES if all(name in each for each in stated)]
    usual = [name for name in TRAINABLE if name in allowed]
    return usual * (len(allowed) // max(len(usual), 1)) + allowed
