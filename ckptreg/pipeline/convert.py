"""`convert`, as its stages. docs/internals/architecture.md describes each."""

import time
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any, TypedDict, Unpack

from ckptreg.checkpoint import Transform
from ckptreg.engine.execution import executor_of, session
from ckptreg.engine.settings import Progress, Settings
from ckptreg.errors import OptionError, some
from ckptreg.pipeline.fit import fit
from ckptreg.pipeline.planning import plan_output
from ckptreg.pipeline.quantized import map_weights
from ckptreg.pipeline.report import Report, log_report, logger, report_of
from ckptreg.pipeline.request import LayoutLike, open_request
from ckptreg.pipeline.running import execute
from ckptreg.pipeline.transforming import transform
from ckptreg.reading.opening import Readable
from ckptreg.reading.rules import RulesLike
from ckptreg.storage.location import PathLike
from ckptreg.wording import FLAGS, as_function, for_caller

if TYPE_CHECKING:
    from ckptreg.engine.executors.base import Executor


class RunOptions(TypedDict, total=False):
    """The keywords that say how a conversion runs. docs/how-to/library.md explains each."""

    overwrite: bool
    resume: bool
    verify: bool
    strict: bool
    fsync: bool
    space_check: bool
    max_memory: int | str
    jobs: int | None
    progress: Progress | None
    executor: "str | Executor | None"


@as_function("convert")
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
    like: Readable | None = None,
    dry_run: bool = False,
    **run: Unpack[RunOptions],
) -> Report:
    """Convert the checkpoint at `src`. Its format is detected, and kept, unless one is named."""
    if stray := run.keys() - RunOptions.__annotations__.keys():
        raise OptionError(f"convert has no argument {some(sorted(stray))}. {_in_place_of(stray)}")
    transforms = list(transforms)
    started = time.perf_counter()
    with session(Settings(**run)) as settings:
        request = open_request(
            src, dst, src_fmt, dst_fmt, layout, rules, src_options, dst_options, like, transforms
        )
        logger.debug("Opened %r.", request.source)
        model, request = transform(transforms, request)
        model = map_weights(model, request)
        logger.debug("Applied the transforms, and mapped the names.")
        fitted = fit(model, request, settings, dry_run)
        planned = plan_output(fitted, request)
        logger.debug("Planned %d file(s) of %s.", len(planned.plan.files), request.writer.name)
        result = execute(planned, request, settings, dry_run)
    report = report_of(request, planned, result, time.perf_counter() - started)
    if executor_of(settings).leads:
        log_report(report)
    return report


def _in_place_of(keywords: Iterable[str]) -> str:
    """Say what Python has for keywords that are named like the command's flags."""
    flags = sorted(FLAGS.keys() & {f"--{key.replace('_', '-')}" for key in keywords})
    spelled = " and ".join(for_caller(flag, "convert") for flag in flags)
    advice = f"Use {spelled} instead. " if flags else ""
    return f"{advice}The options of a format go in src_options or dst_options."
