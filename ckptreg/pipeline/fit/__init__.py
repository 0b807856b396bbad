"""The stage that fits a checkpoint to the target: to its layout, its abilities and its writer."""

import os
from contextlib import nullcontext, suppress

from attrs import evolve, frozen

from ckptreg.checkpoint import Checkpoint
from ckptreg.contract import Target
from ckptreg.engine.settings import Settings
from ckptreg.errors import DamagedError, OptionError, some
from ckptreg.layout import Layout
from ckptreg.layout.source_rules import carried_rules
from ckptreg.models.model import Model
from ckptreg.notes import Note
from ckptreg.pipeline.companions import without_earlier_output
from ckptreg.pipeline.fit.abilities import within_abilities
from ckptreg.pipeline.fit.stages import (
    require_stage_counts,
    with_embeddings_tied,
    with_model_rules,
    with_tied_state_on_both,
)
from ckptreg.pipeline.other_models.mapping import split_rules
from ckptreg.pipeline.request import Request
from ckptreg.plugin_errors import plugin_errors
from ckptreg.quantization.placement import with_parts_placed
from ckptreg.reading.accounting import missing_weights
from ckptreg.reading.rule_checks import RuleNote, rule_notes
from ckptreg.storage.location import Location
from ckptreg.storage.urls import public
from ckptreg.verify.replica_checks import with_ties_settled


@frozen
class Fitted:
    model: Model
    """The model as the output will read back. Its notes name all that was dropped."""
    target: Target


def fit(model: Model, request: Request, settings: Settings, dry_run: bool) -> Fitted:
    location = Location.of(request.dst)
    unmetered = evolve(settings, progress=None)  # the total is not known yet
    has_stages = _goes_by_rules(request) and request.layout and "pp" in request.layout.axes
    checkpoint = with_embeddings_tied(model.checkpoint) if has_stages else model.checkpoint
    checkpoint = with_ties_settled(checkpoint, unmetered, compare=not dry_run)
    checkpoint = without_earlier_output(checkpoint, location)
    model = model.with_checkpoint(checkpoint)

    keeps_layout = request.same_format and request.layout is None
    own = checkpoint.layout if keeps_layout else None
    asked = Layout(own.axes) if own else request.layout or Layout()
    target = Target(
        name=location.name,
        is_folder=public(request.dst).endswith(("/", os.sep)) or location.is_dir(),
        options=request.writer_options,
        layout=with_parts_placed(_target_layout(model, asked, request), checkpoint, keeps_layout),
        same_format=request.same_format,
        keeps_layout=keeps_layout,
        model=model,
    )
    if has_stages:
        checkpoint = with_tied_state_on_both(checkpoint, target.layout)
    checkpoint = _with_input_warnings(checkpoint, asked, request)
    checkpoint = within_abilities(checkpoint, request, asked, keeps_layout)
    with plugin_errors(request.offer, f"plan {location}"):
        checkpoint = request.writer.fit(checkpoint, target)
    return Fitted(model.with_checkpoint(checkpoint), target)


def _with_input_warnings(checkpoint: Checkpoint, layout: Layout, request: Request) -> Checkpoint:
    """Warn of a source with no weights, and of rules and settings that change nothing."""
    source, rules = request.source, request.rules
    notes = [n for n in checkpoint.notes if not (isinstance(n, RuleNote) and n.rule in rules)]
    notes += rule_notes(rules, [source, checkpoint], [source.layout or Layout(), layout])
    if source.origin and (missing := missing_weights(checkpoint)):
        notes.append(Note("warning", missing))
    return evolve(checkpoint, notes=(*notes, *layout.notes))


def _goes_by_rules(request: Request) -> bool:
    """Whether the writer takes any axes. One that lists its axes has its trainer's placement."""
    return request.writer.abilities.axes is None


def _target_layout(model: Model, asked: Layout, request: Request) -> Layout:
    """Add rules to `asked`. Its own come first, then the user's, the source's and the family's."""
    axes = request.writer.abilities.axes
    unfit = [axis for axis, n in asked.axes.items() if n > 1 and axis not in (axes or ())]
    if unfit and axes is not None:
        able = f"Its axes are {some(sorted(axes))}." if axes else "It holds whole tensors."
        raise OptionError(f"{request.writer.name} cannot be split over {some(unfit)}. {able}")
    source = model.checkpoint.layout or Layout()
    # A reference's shapes tell how to join parts. Only the splits that they led to serve a writer.
    given = [rule for rule in (*asked.rules, *request.rules) if rule.shape is None]
    # Rules for an optimizer's positions would not follow parameters that `given` places anew.
    carried = [
        rule
        for rule in carried_rules(source, asked, request.same_format)
        if rule.shape is None and not (given and rule.match.isdecimal())
    ]
    layout = evolve(asked, rules=(*given, *carried))
    if _goes_by_rules(request) and layout.size("pp") * layout.size("ep") > 1:
        require_stage_counts(given, layout)
        layout = with_model_rules(model, layout, given)
    elif layout.world_size > 1:
        # Data axes need no rule, so a damaged config does not stand in their way.
        with nullcontext() if layout.model_axes else suppress(DamagedError):
            layout = layout.with_rules(split_rules(model, layout))
    return evolve(layout, mesh_names={**source.mesh_names, **asked.mesh_names})
