"""From a plan to files: what the engine needs to know of formats is settled here."""

from collections.abc import Iterable
from functools import partial

from attrs import evolve

from ckptreg.api.planning import Planned
from ckptreg.api.reading import open_checkpoint
from ckptreg.api.verifying import Verifier
from ckptreg.contract import Writer
from ckptreg.engine.compare import run_comparisons
from ckptreg.engine.destination import Destination, Order
from ckptreg.engine.destinations import destination_for
from ckptreg.engine.executor import executor_of
from ckptreg.engine.meter import Meter
from ckptreg.engine.run import Run
from ckptreg.engine.settings import Settings
from ckptreg.errors import CkptregError, UnsupportedError
from ckptreg.plan import Estimate
from ckptreg.state.notes import Note, warnings_in
from ckptreg.storage.location import Location


def rehearse(planned: Planned, dst: str, writer: Writer, settings: Settings) -> Estimate:
    """Make every check that reads no tensor and writes nothing."""
    _allowed(planned.plan.notes, settings)
    if settings.verify:
        Verifier(planned, writer)
    destination = _destination(planned, dst, writer, settings)
    executor_of(settings).once(destination.check)
    return destination.estimate()


def carry_out(planned: Planned, dst: str, writer: Writer, settings: Settings) -> list[Note]:
    """The notes that only reading the tensors gives."""
    plan, origin = planned.plan, planned.checkpoint.origin
    _allowed(plan.notes, settings)
    verifier = Verifier(planned, writer) if settings.verify else None
    meter = None
    if settings.progress and executor_of(settings).leads:
        total = sum(file.size for file in plan.files) + (verifier.nbytes if verifier else 0)
        meter = Meter(settings.progress, total + sum(c.left.nbytes for c in plan.comparisons))
        settings = evolve(settings, progress=meter)
    run = Run(_destination(planned, dst, writer, settings), origin.files if origin else {})
    notes = run.carry_out(
        partial(run_comparisons, plan.comparisons), verifier, partial(_allowed, settings=settings)
    )
    if meter:
        meter.finish()
    return notes


def _destination(planned: Planned, dst: str, writer: Writer, settings: Settings) -> Destination:
    origin, location = planned.checkpoint.origin, Location.of(dst)
    order = Order(location, planned.plan, settings, origin.files if origin else ())
    # Where checkpoints share a folder, what else reads as one is a neighbour, and must stay.
    if settings.overwrite and not planned.plan.shares_folder and executor_of(settings).leads:
        order = _with_old_checkpoint(order, writer)
    return destination_for(order)


def _with_old_checkpoint(order: Order, writer: Writer) -> Order:
    """One of another format must go, or the folder would be ambiguous."""
    folder = order.location.unrecorded()
    try:
        old = open_checkpoint(folder) if folder.is_dir() else None
    except CkptregError:
        return order
    if old is None or old.origin is None:
        return order
    kept = {file.name for file in old.side_files.values()}
    files = {} if old.origin.format == writer.name else old.origin.files
    superseded = [path for path, file in files.items() if file.name not in kept]
    return evolve(order, superseded=superseded, holds_checkpoint=True)


def _allowed(notes: Iterable[Note], settings: Settings) -> None:
    if settings.strict and (refused := warnings_in(notes)):
        raise UnsupportedError(f"Refused because of --strict: {' '.join(refused)}")
