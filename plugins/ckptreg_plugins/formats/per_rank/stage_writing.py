"""Writing ranks that hold only their own pipeline stage or experts."""

from collections.abc import Collection, Iterable, Mapping, Sequence

from attrs import evolve

from ckptreg import toolkit as kit
from ckptreg.toolkit import Checkpoint, Layout, Rule, Split
from ckptreg_plugins.formats.per_rank.stages import shifted


def require_readable_stages(
    checkpoint: Checkpoint, axes: Sequence[str], held: Mapping[tuple[int, ...], Sequence[str]]
) -> None:
    """Refuse stages that a reader would take for no stage, or for those of several saves."""
    optimizer, steps = checkpoint.optimizer or kit.Optimizer(), {}
    for at, names in held.items():
        own = set(names)
        place = ", ".join(f"{axis}={index}" for axis, index in zip(axes, at, strict=True))
        if checkpoint.model.keys().isdisjoint(own):
            raise kit.OptionError(f"The rules leave the ranks at {place} without any weight.")
        groups = ({**g, "params": own.intersection(g["params"])} for g in optimizer.param_groups)
        if step := max((optimizer.greatest_step(g) or 0 for g in groups), default=0):
            steps[step] = f"{place} is at step {step}"
    if len(steps) > 1:
        raise kit.UnsupportedError(
            f"The files would look like those of several saves: {kit.some(steps.values())}. "
            "--to dcp holds stages whose optimizers count different steps."
        )


def among_holders(layout: Layout, names: Iterable[str]) -> Layout:
    """The layout with `replicate` for each `only_on`. It says how a tensor's holders cut it."""
    only_on = ((name, layout.rule_for(name).only_on) for name in names)
    rules = [Rule(name, dict.fromkeys(axes), exact=True) for name, axes in only_on if axes]
    return evolve(layout, rules=(*rules, *layout.rules)) if rules else layout


def process_groups(layout: Layout, names: Collection[str]) -> list[int]:
    """The number of each rank's shard group. A ShardedTensor's group holds all of it, once."""
    apart = kit.stages.axes_of(layout, names)
    for name in names if apart else ():
        if cutting := [
            a for a in apart if isinstance(layout.rule_for(name).placements.get(a), Split)
        ]:
            raise kit.UnsupportedError(
                f"{cutting[0]} cuts {name} and puts other tensors only on some ranks, which would "
                "need two process groups in one file. Write dtensor or dcp."
            )
    groups: dict[tuple[int, ...], int] = {}
    places = (layout.coordinate(rank) for rank in range(layout.world_size))
    keys = (tuple(at.get(axis, 0) for axis in ("replicate", *apart)) for at in places)
    return [groups.setdefault(key, len(groups)) for key in keys]


def counted_from_zero(own: Checkpoint, axes: Sequence[str]) -> Checkpoint:
    """A stage's part, with its layers or experts numbered from 0."""
    names = {name: name for name in own.model}
    for axis in axes:
        found = {
            k: int(match[0]) for k in names.values() if (match := kit.stages.number_in(k, axis))
        }
        local = {number: index for index, number in enumerate(sorted(set(found.values())))}
        names = {
            old: shifted(new, axis, local[found[new]] - found[new]) if new in found else new
            for old, new in names.items()
        }
    return kit.rename_parameters(own, {old: new for old, new in names.items() if old != new})
