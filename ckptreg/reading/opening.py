"""Opening a checkpoint."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import attrs

from ckptreg.checkpoint import Checkpoint, Origin
from ckptreg.checkpoint.rank_keys import by_rank, find_series
from ckptreg.contract import Reader
from ckptreg.errors import OptionError
from ckptreg.layout import Layout, Rule
from ckptreg.layout.source_rules import with_shapes_resolved
from ckptreg.notes import Note
from ckptreg.options import make_options
from ckptreg.plugin_errors import plugin_errors
from ckptreg.reading.accounting import account_for
from ckptreg.reading.detection import Suffices, detect, sole_subfolder, superseded_subfolder
from ckptreg.reading.rule_checks import rule_notes
from ckptreg.reading.sidecar import Sidecar
from ckptreg.registry import registry
from ckptreg.storage.location import Location, PathLike
from ckptreg.storage.unfinished import refuse_unfinished
from ckptreg.tensor import Tensor
from ckptreg.tensor.checksums import checksums_skipped

Readable = PathLike | Checkpoint


@checksums_skipped()
def open_checkpoint(
    path: Readable | Location,
    fmt: str | None = None,
    options: Mapping[str, Any] | None = None,
    rules: tuple[Rule, ...] = (),
    suffices: Suffices | None = None,
    keeps: Suffices | None = None,
) -> Checkpoint:
    """Detect the format, run its reader, and account for the files that the reader left.

    `rules` go to a reader that has a `rules` option and was not given it. A path may be the
    checkpoint's parent folder, but a `Location` must be exact. `keeps` tells whether the job is
    meant for a superseded reader of the folder's one subfolder.
    """
    if isinstance(path, Checkpoint):
        if fmt or options:
            raise OptionError("A Checkpoint has been read already: it takes no format or options.")
        return path
    location = Location.of(path)
    refuse_unfinished(location)
    notes: list[Note] = []
    if fmt is None:
        inner, is_enough = None, partial(_suffices, suffices, options or {})
        try:
            offer, match, notes = detect(location, is_enough)
            if keeps and not isinstance(path, Location):
                is_meant = partial(_suffices, keeps, options or {})
                if inner := superseded_subfolder(location, offer.item, is_enough, is_meant):
                    notes = [Note("info", f"--from {offer.item.name} reads all of {location}.")]
        except OptionError:
            if isinstance(path, Location) or not (inner := sole_subfolder(location)):
                raise
        if inner:
            found = open_checkpoint(inner, None, options, rules, suffices)
            note = Note("info", f"Reading {inner.name}, the one checkpoint in {location}.")
            around = attrs.evolve(location.unrecorded(), claimed={location.path: {inner.name}})
            return attrs.evolve(found, notes=(note, *notes, *found.notes, *account_for(around)))
        reason = match.reason
    else:
        offer, reason = registry().reader(fmt), "it was named"
    reader = offer.item

    sidecar = Sidecar.load(location, reader.name)
    given = dict(options or {})
    if "rules" in attrs.fields_dict(reader.Options) and (rules or sidecar.rules):
        given.setdefault("rules", (*rules, *sidecar.rules))
    parsed = make_options(reader.Options, given, f"{reader.name} reader")
    with plugin_errors(offer, f"read {location}"):
        checkpoint = reader.read(location, parsed)
        _check(checkpoint)
        left = list(account_for(location, reader))
    refuse_unfinished(location, location.opened)
    if checkpoint.layout and isinstance(used := getattr(parsed, "rules", ()), tuple):
        own = [rule for rule in used if isinstance(rule, Rule) and rule not in sidecar.rules]
        left += rule_notes(own, [checkpoint], [checkpoint.layout])
        layout = with_shapes_resolved(checkpoint.layout, checkpoint.model, used)
        checkpoint = attrs.evolve(checkpoint, layout=layout)
    if sidecar.rules:
        layout = (checkpoint.layout or Layout()).with_rules(sidecar.rules)
        checkpoint = attrs.evolve(checkpoint, layout=layout)
    series, (extra,) = find_series([checkpoint.extra])
    if series and not checkpoint.rank_state:  # the reader gave all ranks' state as one tree
        checkpoint = attrs.evolve(checkpoint, extra=extra, rank_state=by_rank(series))
    return attrs.evolve(
        sidecar.applied_to(checkpoint),
        notes=(*notes, *checkpoint.notes, *left),
        origin=Origin(location.path, reader.name, reason, dict(location.opened)),
    )


def _suffices(suffices: Suffices | None, options: Mapping[str, Any], reader: Reader) -> bool:
    """Whether to use a superseded reader. The options may show which one the user means."""
    names = {name.replace("-", "_") for name in options}
    if not names <= attrs.fields_dict(reader.Options).keys():
        return False
    return bool(names - {"param_names"}) or bool(suffices and suffices(reader))


def _check(checkpoint: Checkpoint) -> None:
    if not isinstance(checkpoint, Checkpoint):
        raise TypeError(f"it returned a {type(checkpoint).__name__}, not a Checkpoint")
    for name, tensor in checkpoint.model.items():
        if not isinstance(name, str) or not isinstance(tensor, Tensor):
            raise TypeError(f"its model has {name!r}, which is not a named lazy Tensor")
    for alias, name in checkpoint.aliases.items():
        if alias not in checkpoint.model or name not in checkpoint.model:
            raise ValueError(f"it ties {alias} to {name}, and its model lacks one of them")
    # The walk also enforces the limits on depth and size, for all that recurses later.
    for label, tensor in checkpoint.tensors():
        if type(tensor) is Tensor:
            raise TypeError(f"its {label} has no data: make it with Tensor.from_source")
