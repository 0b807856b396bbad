"""Between an optimizer's positions and its parameters' names, by the order that a trainer has."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from attrs import evolve

from ckptreg.checkpoint import Checkpoint, Key, Optimizer, trees
from ckptreg.checkpoint.progress import with_scheduler_regrouped
from ckptreg.errors import OptionError, some
from ckptreg.notes import Note
from ckptreg.tensor import Shape
from ckptreg.toolkit.trainers.same_run import slot_shape

Order = Sequence[Sequence[str]]
"""For each group, the parameters that it has if none is frozen, in the trainer's order."""


def name_positions(
    checkpoint: Checkpoint, orders: Iterable[Order], trainer: str, doubt: str | None = None
) -> Checkpoint:
    """Name a positional optimizer, if the `orders` or else its shapes allow only one reading.

    Otherwise it keeps its positions, with a warning for every target but `trainer`. `doubt` says
    why there is no order to try.
    """
    optimizer = checkpoint.optimizer
    if not (optimizer and optimizer.is_positional):
        return checkpoint
    model = {k: t.shape for k, t in checkpoint.model.items() if k not in checkpoint.aliases}
    shapes = {key: slot_shape(optimizer.state.get(key, {})) for key in optimizer.keys}
    readings = [each for order in orders for each in _readings(optimizer, shapes, order, model)]
    proof = "the trainer's order, its groups and the shapes"
    if not readings and (unique := _by_shape(shapes, model)):
        readings, proof = [unique], "their shapes"
    if not readings or any(reading != readings[0] for reading in readings):
        why = doubt or "no order that the trainer is known to use fits its groups and shapes"
        if readings:
            differing = (
                name for key, name in readings[0].items() if any(r[key] != name for r in readings)
            )
            why = (
                f"some parameters are frozen, and the files do not show if {some(differing, 3)} are"
            )
        message = (
            f"The optimizer keeps its positions, without names: {why}. -r param_names=FILE gives "
            "the names, as a JSON list in the order of the optimizer's groups."
        )
        return checkpoint.with_notes(Note("warning", message, trainer, about="optimizer"))
    return evolve(
        checkpoint,
        optimizer=optimizer.rekeyed(readings[0].__getitem__),
        envelope=evolve(checkpoint.envelope, named_by_option=True),
    ).with_notes(
        Note("info", f"The optimizer's parameters are named by {proof}.", trainer, "optimizer")
    )


def _readings(
    optimizer: Optimizer,
    shapes: Mapping[Key, Shape | None],
    order: Order,
    model: Mapping[str, Shape],
) -> list[dict[Key, str]]:
    """The earliest and the latest way to find the groups in `order`. Any other lies between."""
    groups = [group["params"] for group in optimizer.param_groups]
    if len(groups) != len(order):
        return []
    readings: list[dict[Key, str]] = [{}, {}]
    for keys, names in zip(groups, order, strict=True):
        for reading, direction in zip(readings, (1, -1), strict=True):
            left = (name for name in names[::direction] if name in model)
            for key in keys[::direction]:
                name = next((name for name in left if shapes[key] in (None, model[name])), None)
                if name is None:
                    return []
                reading[key] = name
    return readings if len(readings[0]) == len(shapes) else []


def _by_shape(shapes: Mapping[Key, Shape | None], model: Mapping[str, Shape]) -> dict[Key, str]:
    owners: dict[Shape | None, list[str]] = {}
    for name, shape in model.items():
        owners.setdefault(shape, []).append(name)
    names = {key: found[0] for key in shapes if len(found := owners.get(shapes[key], [])) == 1}
    return names if len(set(names.values())) == len(shapes) else {}


def regroup(
    checkpoint: Checkpoint, order: Order, defaults: Sequence[Mapping[str, Any]] = ()
) -> Checkpoint:
    """Give a named optimizer the trainer's groups and order. The scheduler's lists follow.

    A group has the settings of its members. One without members gets its `defaults`.
    """
    if not (old := checkpoint.optimizer) or not old.param_groups:
        return checkpoint
    old.require_names("The trainer's order of parameters")
    first = checkpoint.aliases
    group_of = {key: group for group in old.param_groups for key in group["params"]}
    keys = {first.get(str(key), key): key for key in group_of}
    members = [
        [keys[own] for name in names if (own := first.get(name, name)) in keys] for names in order
    ]
    if strays := group_of.keys() - {key for each in members for key in each}:
        raise OptionError(
            f"The trainer's optimizer would not have {some(sorted(map(str, strays)))}, so the "
            "positions of the others would be wrong. --drop optimizer loses the optimizer's state."
        )
    groups, notes = [], []
    for at, each in enumerate(members):
        sources = list({id(group_of[key]): group_of[key] for key in each}.values())
        settings = dict(sources[0] if sources else _empty_group(old, len(members), at, defaults))
        differing = [
            key
            for key in settings
            if key != "params" and not all(trees.same(settings[key], g.get(key)) for g in sources)
        ]
        if differing:
            message = (
                f"The trainer's group {at} joins parameters that had different {some(differing)}. "
                f"All get the values of {each[0]}."
            )
            notes.append(Note("warning", message))
        groups.append({**settings, "params": each})
    checkpoint = evolve(checkpoint, optimizer=evolve(old, param_groups=groups))
    return with_scheduler_regrouped(checkpoint, old).with_notes(*notes)


def _empty_group(
    old: Optimizer, count: int, at: int, defaults: Sequence[Mapping[str, Any]]
) -> Mapping[str, Any]:
    if len(old.param_groups) == count and not old.param_groups[at]["params"]:
        return old.param_groups[at]
    return {**old.param_groups[0], **(defaults[at] if defaults else {})}
