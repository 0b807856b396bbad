"""The stage that plans the output: the writer's files, the side files, notes and comparisons."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

from attrs import evolve, frozen

from ckptreg.checkpoint import Checkpoint
from ckptreg.contract import Writer
from ckptreg.errors import some
from ckptreg.layout import Layout
from ckptreg.pipeline.companions import with_companions
from ckptreg.pipeline.fit import Fitted
from ckptreg.pipeline.request import Request
from ckptreg.plan import CallbackFile, Plan, PlannedFile, Segment, lazy_file
from ckptreg.plugin_errors import plugin_errors
from ckptreg.registry import Offer
from ckptreg.storage.local import explained
from ckptreg.storage.location import Location, stays_inside
from ckptreg.verify.replica_checks import replica_comparisons


@frozen
class Planned:
    checkpoint: Checkpoint
    """What the output will hold."""
    layout: Layout
    plan: Plan
    """The writer's plan, with the side files and with every note and comparison."""
    options: Any
    """The writer's options."""


def plan_output(fitted: Fitted, request: Request) -> Planned:
    checkpoint, target = fitted.model.checkpoint, fitted.target
    with plugin_errors(request.offer, f"plan {Location.of(request.dst)}"):
        plan = request.writer.plan(checkpoint, target)
        _check(plan)
    plan = with_companions(plan, fitted.model, request.writer, target.layout)
    plan = evolve(
        plan,
        files=[_guarded(file, request.offer) for file in plan.files],
        notes=(*checkpoint.notes, *plan.notes),
        comparisons=(*checkpoint.comparisons, *plan.comparisons, *replica_comparisons(checkpoint)),
    )
    return Planned(checkpoint, target.layout, plan, target.options)


def _check(plan: Plan) -> None:
    if not isinstance(plan, Plan):
        raise TypeError(f"it returned a {type(plan).__name__}, not a Plan")
    for file in plan.files:
        if isinstance(file, PlannedFile) and not file.is_lazy:
            _checked_segments(file)
    names = [file.name for file in plan.files]
    if not names or len(set(names)) != len(names) or (plan.single_file and len(names) > 1):
        raise ValueError(f"its plan has the files [{some(names)}]")
    if outside := [name for name in names if not stays_inside(name)]:
        raise ValueError(f"it would write outside the destination: {some(outside)}")


def _checked_segments(file: PlannedFile) -> Sequence[Segment]:
    segments = file.segments
    for kind in set(map(type, segments)):
        if not issubclass(kind, Segment):
            raise TypeError(f"its {file.name} has a {kind.__name__} for a segment")
    return segments


def _guarded(file: PlannedFile | CallbackFile, offer: Offer[Writer]) -> PlannedFile | CallbackFile:
    """Lazy files and callbacks run the writer's code later, when the engine asks for them."""
    if isinstance(file, CallbackFile):
        return evolve(file, write=partial(_call_back, file, str(offer)))
    if file.is_lazy and not file.table:
        return lazy_file(file.name, _plan_file, file, offer)
    return file


def _plan_file(file: PlannedFile, offer: Offer[Writer]) -> Sequence[Segment]:
    with plugin_errors(offer, f"plan {file.name}"):
        return _checked_segments(file)


def _call_back(file: CallbackFile, plugin: str, path: Path) -> None:
    with plugin_errors(plugin, f"write {file.name}"), explained("write", path):
        file.write(path)
        if not path.is_file():
            raise ValueError("its callback made no file")
