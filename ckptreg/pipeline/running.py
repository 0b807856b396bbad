"""The stage that runs the plan: it gives the engine a destination and the checks to make."""

from collections.abc import Iterable, Sequence
from functools import partial

from ckptreg.checkpoint import Comparison
from ckptreg.contract import Writer
from ckptreg.engine.estimate import estimate
from ckptreg.engine.execution import executor_of
from ckptreg.engine.run import Checks, Result, Run
from ckptreg.engine.settings import Settings
from ckptreg.errors import UnsupportedError
from ckptreg.notes import Note, warnings_in
from ckptreg.pipeline.old_checkpoint import stale_descriptions, with_old_checkpoint
from ckptreg.pipeline.planning import Planned
from ckptreg.pipeline.request import Request
from ckptreg.storage.location import Location
from ckptreg.storage.staging import destination_for
from ckptreg.storage.staging.destination import Destination, WriteRequest
from ckptreg.storage.staging.guards import describe_losses


def execute(planned: Planned, request: Request, settings: Settings, dry_run: bool) -> Result:
    """Write the plan. A dry run makes every check that reads no tensor and writes nothing."""
    checks, origin = _checks(planned, request.writer, settings), planned.checkpoint.origin
    destination, notes = _destination(planned, request.dst, request.writer, settings)
    if any("://" in path for path in [request.dst, *destination.request.sources]):
        settings = settings.for_a_store()
    if dry_run:
        cost = estimate(planned.plan, destination.output(), settings)  # it also measures the files
        result = Result((), executor_of(settings).once(destination.checked), {}, cost)
    else:
        result = Run(destination, origin.files if origin else {}, settings, checks).execute()
    replace, delete = ("would replace", "would delete") if dry_run else ("replaced", "deleted")
    if lost := describe_losses(destination.request, result.replaced, replace, delete):
        where, is_file = destination.request.location, planned.plan.single_file
        message = (
            f"--overwrite {replace} {where}." if is_file else f"In {where}, --overwrite {lost}."
        )
        notes.append(Note("info", message))
    return result._replace(notes=[*result.notes, *notes])


def _checks(planned: Planned, writer: Writer, settings: Settings) -> Checks:
    """Refuse what `--strict` or `--verify` cannot accept, and return the checks for the run."""
    plan, rules = planned.plan, planned.layout.rules
    _refuse_warnings(settings, plan.notes)
    verifier, nbytes = None, sum(comparison.left.nbytes for comparison in plan.comparisons)
    if settings.verify:
        from ckptreg.verify.read_back import Verifier  # imports NumPy

        verifier = Verifier(planned.checkpoint, plan, planned.options, writer, rules)
        nbytes += verifier.nbytes
    compare = partial(_compare, plan.comparisons)
    return Checks(compare, verifier, partial(_refuse_warnings, settings), nbytes)


def _compare(comparisons: Sequence[Comparison], settings: Settings) -> list[Note]:
    if not comparisons:
        return []
    from ckptreg.verify.scans import run_comparisons  # imports NumPy

    return run_comparisons(comparisons, settings)


def _destination(
    planned: Planned, dst: str, writer: Writer, settings: Settings
) -> tuple[Destination, list[Note]]:
    """Return the destination, and the warnings about what will stay there."""
    origin, executor = planned.checkpoint.origin, executor_of(settings)
    request = WriteRequest(
        Location.of(dst),
        planned.plan,
        overwrite=settings.overwrite,
        resume=settings.resume,
        verify=settings.verify,
        fsync=settings.fsync,
        space_check=settings.space_check,
        remote_workers=executor.remote,
        block_bytes=settings.block_bytes,
        sources=origin.files if origin else (),
    )
    if executor.leads:
        request = with_old_checkpoint(request, writer)
    destination = destination_for(request)
    notes = executor.once(lambda: stale_descriptions(request))
    _refuse_warnings(settings, notes)
    return destination, notes


def _refuse_warnings(settings: Settings, notes: Iterable[Note]) -> None:
    if settings.strict and (refused := warnings_in(notes)):
        raise UnsupportedError(f"Refused because of --strict: {' '.join(refused)}")
