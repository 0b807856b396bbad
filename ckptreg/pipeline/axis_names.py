"""The other names that people have for the axes of a layout, such as `fsdp` and `TP`."""

import re
from collections.abc import Iterable, Iterator
from contextlib import suppress

from attrs import evolve

from ckptreg.checkpoint import Checkpoint
from ckptreg.contract import Writer
from ckptreg.errors import CkptregError, OptionError, folded
from ckptreg.layout import Layout, Rule
from ckptreg.plugin_errors import plugin_errors
from ckptreg.recognition import model_of

_OTHER_NAMES = {
    "dp": ("fsdp", "data", "shard", "dpshard", "datashard", "hsdpshard", "zero"),
    "replicate": ("ddp", "replica", "replicas", "dpreplicate", "datareplicate", "hsdpreplicate"),
    "tp": ("tensor", "tensormodel", "model", "mp"),
    "pp": ("pipeline", "pipelinemodel", "pipe"),
    "ep": ("expert", "experts", "expertmodel"),
    "cp": ("context",),
}
_FILLER = re.compile(r"parallel(ism)?|size$|degree$")


def usual_axis(name: str) -> str | None:
    """The axis that a name such as `FSDP` or `tensor_model_parallel_size` stands for."""
    word = _FILLER.sub("", folded(name))
    return next((axis for axis, names in _OTHER_NAMES.items() if word in (axis, *names)), None)


def with_usual_axes(
    layout: Layout, rules: Iterable[Rule], writer: Writer, inputs: Iterable[Checkpoint]
) -> Layout:
    """Give the axes their usual names, unless a rule, an input or the writer has the given one.

    An axis of size 1 needs no rule under any name, so it keeps its own too.
    """
    usual = {k: axis for k, n in layout.axes.items() if n > 1 and (axis := usual_axis(k) or k) != k}
    if not usual:
        return layout
    own = {*(writer.abilities.axes or ()), *_axes_of([*layout.rules, *layout.defaults, *rules])}
    for checkpoint in inputs:
        saved = checkpoint.layout or Layout()
        own.update(saved.axes, _axes_of([*saved.rules, *_family_rules(checkpoint)]))
    given: dict[str, str] = {}
    for name in layout.axes:
        axis = name if name in own else usual.get(name, name)
        if given.setdefault(axis, name) != name:
            advice = " For HSDP, write replicate=N,dp=M." if axis == "dp" else ""
            raise OptionError(f"In {layout}, {given[axis]} and {name} both mean {axis}.{advice}")
    return evolve(
        layout,
        axes={axis: layout.axes[name] for axis, name in given.items()},
        mesh_names={a: layout.mesh_names[k] for a, k in given.items() if k in layout.mesh_names},
    )


def _axes_of(rules: Iterable[Rule]) -> Iterator[str]:
    return (axis for rule in rules for axis in (*rule.placements, *(rule.mesh or ())))


def _family_rules(checkpoint: Checkpoint) -> list[Rule]:
    """A third party's family may split over an axis that it calls `model` or `expert`."""
    with suppress(CkptregError):  # if the rules are needed, the fault shows again there
        family, convention = model_of(checkpoint).identity()
        with plugin_errors("The model's family", "give its split rules"):
            return list(family.split_rules(checkpoint, convention)) if family else []
    return []
