"""Writing DTensors for a mesh that does not exist yet."""

from collections.abc import Sequence
from typing import Any

from attrs import evolve

from ckptreg import toolkit as kit
from ckptreg.toolkit import Checkpoint, Layout, Note, Target, Tensor
from ckptreg_plugins.formats.per_rank import writer
from ckptreg_plugins.formats.per_rank.details import SourceDetails
from ckptreg_plugins.formats.per_rank.dtensor_encoding import Native, Portable
from ckptreg_plugins.formats.per_rank.mesh import Mesh, Spec, Step
from ckptreg_plugins.formats.per_rank.options import DTensorOptions
from ckptreg_plugins.formats.per_rank.sharding import Sharded, Sharder
from ckptreg_plugins.formats.per_rank.stage_writing import among_holders

_FORMS = {
    "native": "torch 2.13 and 2.14; -w form=portable serves 2.6 and later",
    "portable": "torch 2.6 and later, with weights_only=False and all ranks loading together",
}


def plan(checkpoint: Checkpoint, target: Target) -> kit.Plan:
    return writer.plan(checkpoint, target, _Sharder(checkpoint, target))


class _Sharder(Sharder):
    fsdp_version = 2

    def __init__(self, checkpoint: Checkpoint, target: Target) -> None:
        options: DTensorOptions = target.options
        saved, self._staged = SourceDetails.of(checkpoint), target.layout
        layout = among_holders(target.layout, checkpoint.model)
        self._layout = evolve(layout, axes=layout.axes or {"dp": 1})
        self._has_stages = "pp" in kit.stages.axes_of(target.layout, checkpoint.model)
        names = _names(self._layout, saved, options.mesh_dim_names)
        self._root = Mesh(names, tuple(self._layout.axes.values()))
        self._renames = options.mesh_dim_names is not None
        device_type = options.device_type or saved.devices[0].partition(":")[0]
        form = options.form or ("portable" if saved.portable else "native")
        self._encoder = (Portable if form == "portable" else Native)(device_type)
        message = (
            f"The loading job's mesh must be {device_type} {self._root.sizes} with dim names "
            f"{names} (-w device_type=, -w mesh_dim_names=). The files are for {_FORMS[form]}."
        )
        self.notes = [Note("info", message)]
        if target.keeps_layout and any(place is None for _, place in saved.places.values()):
            message = (
                "The source's meshes are not slices of one row-major mesh, and the new ones are."
            )
            self.notes.append(Note("warning", message))

    def as_saved(self, tensor: Tensor, place: Any) -> Sharded | None:
        usable = isinstance(place, Spec) and not self._renames
        return self._dtensor(tensor, place) if usable else None

    def by_rule(self, tensor: Tensor, name: str, whole: bool) -> Sharded | Tensor:
        layout, axes = self._layout, list(self._layout.axes)
        splits = layout.placements(name, 0 if whole else tensor.ndim)
        # A stage or an expert lives on a slice of the mesh, as in `mesh["dp"]`.
        outside = {*self._staged.rule_for(name).only_on, *(["pp"] if self._has_stages else [])}
        splits = {axis: split for axis, split in splits.items() if split or axis not in outside}
        if not splits:
            return tensor
        if not whole:
            layout.cut(name, tensor.shape)  # refuses what breaks heads or sections
        steps = []
        for axis in sorted(splits, key=lambda axis: axis == "dp"):
            if split := splits[axis]:
                sections = _sections(split, tensor, name) if layout.size(axis) > 1 else 1
                steps.append(Step(axes.index(axis), split.dim, sections))
        return self._dtensor(tensor, Spec(self._root, tuple(map(axes.index, splits)), (*steps,)))

    def _dtensor(self, tensor: Tensor, spec: Spec) -> Sharded:
        data = tensor.base if isinstance(tensor, kit.Parameter) else tensor
        cut = spec.cut(tensor.shape)

        def record(rank: int) -> kit.Foreign:
            local = cut.local(data, rank)
            saved = local.record if isinstance(local, kit.BlockMoment) else local
            return self._encoder.record(data, saved, spec, rank)

        if isinstance(data, kit.BlockMoment):
            _require_blocks(data, cut)
        return Sharded(record, (data, spec, self._encoder.device_type))


def _require_blocks(moment: kit.BlockMoment, cut: kit.Cut) -> None:
    """Refuse, before any file is planned, a cut that torchao's moment cannot follow."""
    for rank in range(cut.layout.world_size):
        if len(cut.boxes(rank)) > 1:
            raise kit.UnsupportedError(
                f"The slot {moment.label} is in blocks, and cannot be cut in sections. "
                "Write dcp, or give --drop optimizer to lose its state."
            )
        cut.local(moment, rank)


def _sections(split: kit.Split, tensor: Tensor, name: str) -> int:
    """The split factor that gives the same sections."""
    count, length = len(split.sections), tensor.shape[split.dim]
    sizes = [length * part // sum(split.sections) for part in split.sections]
    if sizes != [kit.chunk(length, count, index)[1] for index in range(count)]:
        raise kit.UnsupportedError(
            f"No DTensor placement cuts {name} in unequal sections {split.sections}. "
            "Write dcp. A rule without sections would give the ranks other rows than the job's."
        )
    return count


def _names(
    layout: Layout, saved: SourceDetails, given: Sequence[str] | None
) -> tuple[str, ...] | None:
    if given is not None:
        if given and not len(given) == len(set(given)) == len(layout.axes):
            raise kit.OptionError(f"mesh_dim_names needs one name for each axis of {layout}.")
        return tuple(given) or None
    if saved.unnamed_dims == len(layout.axes) and not layout.mesh_names:
        return None
    if layout.mesh_names.get("dp") == "fsdp":  # verl's pair
        layout = evolve(layout, mesh_names={"replicate": "ddp", **layout.mesh_names})
    return layout.mesh_dim_names
