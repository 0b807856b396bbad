"""Writing and converting."""

import os
import time
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any, TypedDict, Unpack

from ckptreg.api.agreement import with_ties_settled
from ckptreg.api.layouts import LayoutLike
from ckptreg.api.planning import Planned, plan_output
from ckptreg.api.reading import Readable, open_checkpoint
from ckptreg.api.report import Report
from ckptreg.containers.rules import RulesLike, load_rules
from ckptreg.contract import Writer
from ckptreg.engine.settings import Progress, Settings
from ckptreg.errors import CkptregError, OptionError, UnsupportedError
from ckptreg.registry import Offer, registry
from ckptreg.state.checkpoint import Checkpoint
from ckptreg.state.notes import Note
from ckptreg.storage.location import Location, PathLike

if TYPE_CHECKING:
    from ckptreg.engine.executor import Executor

Transform = Callable[[Checkpoint], Checkpoint]


class RunOptions(TypedDict, total=False):
    """The keywords that say how a conversion runs. docs/library.md explains each."""

    overwrite: bool
    strict: bool
    fsync: bool
    max_memory: int | str
    jobs: int | None
    progress: Progress | None
    executor: "Executor | None"


def convert(
    src: Readable,
    dst: PathLike,
    src_fmt: str | None = None,
    dst_fmt: str | None = None,
    *,
    layout: LayoutLike | None = None,
    rules: RulesLike = (),
    src_options: Mapping[str, Any] | None = None,
    dst_options: Mapping[str, Any] | None = None,
    transforms: Iterable[Transform] = (),
    dry_run: bool = False,
    **run: Unpack[RunOptions],
) -> Report:
    """Convert the checkpoint at `src`. Its format is detected, and kept, unless one is named."""
    from ckptreg.engine.executor import executor_of

    started = time.perf_counter()
    settings, dst, rules = Settings(**run), os.fspath(dst), load_rules(rules)
    with executor_of(settings).session():
        named = None if dst_fmt is None else registry().writer(dst_fmt)
        checkpoint = open_checkpoint(src, src_fmt, src_options, rules)
        offer = named or _own_writer(checkpoint, dst)
        for transform in transforms:
            checkpoint = transform(checkpoint)
        checkpoint = with_ties_settled(checkpoint, settings, compare=not dry_run)
        planned = plan_output(checkpoint, offer, dst, dst_options or {}, layout, rules)
        notes = _carry_out(planned, dst, offer.item, settings, dry_run)
    origin = checkpoint.origin
    return Report(
        src=origin.path if origin else None,
        src_fmt=origin.format if origin else None,
        dst=dst,
        dst_fmt=offer.item.name,
        layout=dict(planned.layout.axes),
        tensors=sum(1 for _ in planned.checkpoint.tensors()),
        aliases=dict(planned.checkpoint.aliases),
        files={file.name: file.size for file in planned.plan.files},
        notes=tuple(dict.fromkeys(notes)),
        dry_run=dry_run,
        seconds=time.perf_counter() - started,
    )


def write(
    checkpoint: Readable,
    dst: PathLike,
    fmt: str | None = None,
    *,
    layout: LayoutLike | None = None,
    rules: RulesLike = (),
    dry_run: bool = False,
    **options: Any,
) -> Report:
    """Write a checkpoint. `options` are the writer's, and those of `convert` for how it runs."""
    run: Any = {key: options.pop(key) for key in RunOptions.__annotations__ if key in options}
    return convert(
        checkpoint,
        dst,
        None,
        fmt,
        layout=layout,
        rules=rules,
        dst_options=options,
        dry_run=dry_run,
        **run,
    )


def _own_writer(checkpoint: Checkpoint, dst: str) -> Offer[Writer]:
    if checkpoint.origin is None:
        raise OptionError("This checkpoint was not read from a format. Name the one to write.")
    offer = registry().writer(checkpoint.origin.format)
    suggested = [o.item.name for o in registry().writers if dst.lower().endswith(o.item.suffixes)]
    if suggested and offer.item.name not in suggested:
        raise OptionError(
            f"{dst} is named like {suggested[0]}, and the source is {offer.item.name}. "
            "Say which to write with --to."
        )
    return offer


def _carry_out(
    planned: Planned, dst: str, writer: Writer, settings: Settings, dry_run: bool
) -> list[Note]:
    from ckptreg.engine.compare import run_comparisons
    from ckptreg.engine.destination import Order
    from ckptreg.engine.destinations import destination_for
    from ckptreg.engine.executor import executor_of
    from ckptreg.engine.run import execute

    plan, origin, location = planned.plan, planned.checkpoint.origin, Location.of(dst)
    notes = _allowed(plan.notes, settings)
    superseded = _other_checkpoint(location, writer) if settings.overwrite else []
    destination = destination_for(
        Order(location, plan, settings, origin.files if origin else (), superseded)
    )
    executor_of(settings).once(destination.check)
    if not dry_run:
        notes += _allowed(run_comparisons(plan.comparisons, settings), settings)
        execute(destination)
    return notes


def _allowed(notes: Iterable[Note], settings: Settings) -> list[Note]:
    notes = list(notes)
    if settings.strict and (refused := [note.message for note in notes if note.kind != "info"]):
        raise UnsupportedError(f"Refused because of --strict: {' '.join(refused)}")
    return notes


def _other_checkpoint(folder: Location, writer: Writer) -> list[str]:
    """The files of a checkpoint of another format in `folder`, which would make it ambiguous."""
    try:
        old = open_checkpoint(folder) if folder.is_dir() else None
    except CkptregError:
        return []
    if old is None or old.origin is None or old.origin.format == writer.name:
        return []
    kept = {file.name for file in old.side_files.values()}
    return [path for path, file in old.origin.files.items() if file.name not in kept]
