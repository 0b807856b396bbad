"""Which tensors of a checkpoint are sharded, and what each rank then saves."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from attrs import evolve, frozen

from ckptreg import toolkit as kit
from ckptreg.toolkit import Checkpoint, Foreign, Layout, Note, Target, Tensor, trees
from ckptreg_plugins.formats.per_rank.details import SourceDetails
from ckptreg_plugins.formats.per_rank.fsdp1_writing import Slices
from ckptreg_plugins.formats.per_rank.items import averaged
from ckptreg_plugins.formats.per_rank.local_shards import map_with_paths
from ckptreg_plugins.formats.per_rank.mesh import Spec
from ckptreg_plugins.formats.per_rank.source_layout import rule_name
from ckptreg_plugins.formats.per_rank.stage_writing import among_holders


@frozen(eq=False)
class Sharded:
    """Stands in the tree for a tensor that each rank saves differently."""

    on: Callable[[int], Foreign]
    """Gives the record that a rank saves."""
    dtensor: tuple[Tensor, Spec, str] | None = None
    """A DTensor's whole value, its place and its device type."""


class Sharder(ABC):
    """Makes the `Sharded`s of one conversion."""

    notes: Sequence[Note] = ()
    fsdp_version: int

    @abstractmethod
    def as_saved(self, tensor: Tensor, place: Any) -> Sharded | None:
        """Place the tensor as the source did. None if this format cannot."""

    @abstractmethod
    def by_rule(self, tensor: Tensor, name: str, whole: bool) -> Sharded | Tensor:
        """Place the tensor as the layout places `name`. With `whole`, on its mesh but uncut."""

    def moment(self, moment: kit.BlockMoment, name: str) -> Sharded | Foreign:
        """Place one of torchao's moments as its parameter is placed."""
        placed = self.by_rule(moment, name, whole=False)
        if isinstance(placed, Sharded) and self.fsdp_version == 1:
            raise kit.UnsupportedError(
                f"The slot {moment.label} is torchao's, which a ShardedTensor cannot hold. "
                "Write dtensor or dcp, or give --drop optimizer to lose its state."
            )
        return placed if isinstance(placed, Sharded) else moment.record


def with_shards(
    checkpoint: Checkpoint, target: Target, sharder: Sharder
) -> tuple[Checkpoint, list[Note]]:
    """The checkpoint with a `Sharded` for each tensor that is not plain."""
    model, aliases = checkpoint.model, checkpoint.aliases
    places = SourceDetails.of(checkpoint).places
    layout = among_holders(target.layout, model)
    buffers, notes = _find_buffers(checkpoint, layout, target.options.buffers)
    block_scales = set() if target.keeps_layout else set(_cut_scales(checkpoint, layout))
    shapes = {tensor.shape for tensor in model.values()}

    def place(path: trees.Path, tensor: Any) -> Any:
        if path[0] == "optim" and (
            moment := kit.BlockMoment.of(tensor, f"{path[-1]} of {path[1]}")
        ):
            return sharder.moment(moment, str(aliases.get(path[1], path[1])))
        if not isinstance(tensor, Tensor):
            return tensor
        shape, saved = places.get(path, (None, None))
        # A copy of a parameter in other state, such as an EMA, is placed as the parameter is.
        keys = map(averaged, reversed(path[1:]))
        owner = next((aliases.get(key, key) for key in keys if key in model), None)
        if owner in buffers or (path[0] == "extra" and shape is None and places):
            return tensor
        kept = target.keeps_layout and saved is not None and shape == tensor.shape
        if kept and (as_saved := sharder.as_saved(tensor, saved)):
            return as_saved
        if path[:2] + path[-1:] in block_scales:
            return sharder.by_rule(tensor, owner or rule_name(path), whole=False)
        follows = owner is not None and model[owner].shape == tensor.shape
        if owner and follows and (tensor.ndim or path[-1] != "step"):
            return sharder.by_rule(tensor, owner, whole=False)
        if path[0] == "optim" and tensor.ndim:
            whole = owner is not None or (bool(shapes) and tensor.shape not in shapes)
            return sharder.by_rule(tensor, owner or rule_name(path), whole)
        return tensor if shape is None else sharder.by_rule(tensor, rule_name(path), whole=False)

    parts, optimizer = checkpoint.parts(), checkpoint.optimizer
    state = {"model": dict(model), "optim": parts["optim"], "extra": parts["extra"]}
    placed = map_with_paths(state, place)
    optimizer = optimizer and evolve(optimizer, state=placed["optim"])
    sharded = evolve(checkpoint, model=placed["model"], optimizer=optimizer, extra=placed["extra"])
    return sharded, notes


def _cut_scales(checkpoint: Checkpoint, layout: Layout) -> Iterator[trees.Path]:
    """bitsandbytes' scales that are cut as their parameters are, so that each rank gets its own."""
    for key, saved in checkpoint.optimizer.state.items() if checkpoint.optimizer else ():
        for slots in (saved, *(each for each in saved.values() if isinstance(each, dict))):
            for slot, moment in kit.BlockMoment.in_slots(slots, str(key)).values():
                cut = layout.cut(str(key), moment.shape)
                if not cut.splits:
                    continue
                parts = [cut.local(moment, rank) for rank in range(layout.world_size)]
                is_even = (
                    len({part.shape for part in parts}) == 1 and not parts[0].numel % moment.block
                )
                if not is_even or any(s.dim or len(s.sections) > 1 for _, s in cut.splits):
                    raise kit.UnsupportedError(
                        f"The slot {slot} of {key} can follow only an even cut of dim 0. Write "
                        "dcp, which keeps it whole, or give --drop optimizer to lose its state."
                    )
                yield "optim", key, slot


def saved_by(node: Any, rank: int) -> Any:
    """What `rank` saves of a tree."""
    if isinstance(node, Sharded | Slices):
        return node.on(rank)
    if isinstance(node, dict):
        held = [(key, value) for key, value in node.items() if not _is_elsewhere(value, rank)]
        return trees.like(node, [(key, saved_by(value, rank)) for key, value in held])
    if type(node) in (list, tuple):
        return type(node)(saved_by(item, rank) for item in node)
    return node


def _is_elsewhere(slots: Any, rank: int) -> bool:
    """Whether these are the slots of a parameter of which `rank` has no slice."""
    values = slots.values() if isinstance(slots, dict) else ()
    return any(isinstance(value, Slices) and not value.on(rank).numel for value in values)


def _find_buffers(
    checkpoint: Checkpoint, layout: Layout, globs: Sequence[str] | None
) -> tuple[set[str], list[Note]]:
    """The tensors that stay plain: FSDP shards only parameters, and refuses a mix-up."""
    model = checkpoint.model
    stated = {name: layout.is_plain(name) for name in model}
    if globs is not None:
        matches = kit.match_globs(globs, model, "-w buffers")
        return {checkpoint.aliases.get(name, name) for name in matches}, []
    # A source of this plugin has a rule for each of its plain tensors.
    roles = {} if SourceDetails.of(checkpoint).parts else checkpoint.find_roles()
    found = [
        name
        for name, role in roles.items()
        if stated[name] is None
        and _is_buffer(name, model[name], role)
        and not _is_cut(name, model[name], layout)
    ]
    guessed = [name for name in found if roles[name].guessed]
    plain = [name for name in model if stated[name] and name not in checkpoint.aliases]
    message = (
        f"Taken for buffers, and saved whole on every rank: {kit.some(guessed, 10)}. "
        "-w buffers=GLOB,... says otherwise."
    )
    return {*found, *plain}, [Note("info", message)] if guessed else []


def _is_buffer(name: str, tensor: Tensor, role: kit.Role) -> bool:
    """FSDP shards no scalar, and a router's `expert_bias` that the optimizer lacks is a buffer."""
    unlisted = role.kind == "frozen" and name.rpartition(".")[2] not in ("weight", "bias")
    return role.kind == "buffer" or (role.guessed and (unlisted or not tensor.ndim))


def _is_cut(name: str, tensor: Tensor, layout: Layout) -> bool:
    """Whether the source or a rule cuts the tensor."""
    splits = layout.placements(name, tensor.ndim)
    by_rule = any(split for axis, split in splits.items() if axis != "dp")
    return by_rule or any(shard.box.sizes != tensor.shape for shard in tensor.shards[:1])
