"""`ckptreg convert`."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated, Literal

from cyclopts import Parameter

import ckptreg
from ckptreg.api.reading import Readable, open_checkpoint
from ckptreg.api.rules import load_rules
from ckptreg.cli import flags, ranks, terminal
from ckptreg.cli.fsdp_flags import FsdpFlags
from ckptreg.cli.transform_flags import TransformFlags
from ckptreg.engine.settings import DEFAULT_MEMORY, RESUMABLE
from ckptreg.errors import OptionError
from ckptreg.sizes import format_size


def convert(
    src: Annotated[str, Parameter(help="The checkpoint to read. It is never changed.")],
    dst: Annotated[str, Parameter(help="The file or folder to write.")],
    /,
    *,
    src_fmt: flags.From = None,
    to: Annotated[
        str | None, Parameter(help="The format to write. By default, the source's.")
    ] = None,
    layout: Annotated[
        str | None, Parameter(help="The ranks to write for, such as dp=8,tp=2.")
    ] = None,
    like: Annotated[
        str | None,
        Parameter(help="A checkpoint of the new job, whose format, names and layout to take."),
    ] = None,
    like_option: Annotated[
        list[str] | None, Parameter(help="KEY=VALUE for the template's reader. May be repeated.")
    ] = None,
    rules: flags.Rules = None,
    read_options: flags.ReadOptions = None,
    write_options: Annotated[
        list[str] | None,
        Parameter(name=["-w", "--write-option"], help="KEY=VALUE for the writer. May be repeated."),
    ] = None,
    fsdp: FsdpFlags | None = None,
    changes: TransformFlags | None = None,
    strict: Annotated[bool, Parameter(help="Refuse if there would be any warning.")] = False,
    dry_run: Annotated[bool, Parameter(help="Plan and check, but write nothing.")] = False,
    overwrite: Annotated[bool, Parameter(help="Replace a checkpoint that is at DST.")] = False,
    resume: Annotated[bool, Parameter(help="Finish an interrupted run, if there is one.")] = False,
    verify: Annotated[
        bool, Parameter(help="Read the output back and compare it before publishing.")
    ] = False,
    no_fsync: Annotated[
        bool, Parameter(help="Do not wait for the data to reach the disk.")
    ] = False,
    max_memory: flags.MaxMemory = DEFAULT_MEMORY,
    jobs: flags.Jobs = None,
    executor: Annotated[
        Literal["threads", "torchrun", "ray"] | None,
        Parameter(help="Where the work runs. By default torchrun, under `torchrun -m ckptreg`."),
    ] = None,
    as_json: flags.Json = False,
) -> None:
    """Convert a checkpoint to another format or layout."""
    if like is None and like_option:
        raise OptionError("--like-option is for the template of --like, which is not given.")
    if like is not None and changes and changes.dtype:
        raise OptionError("The template decides the dtypes. Leave out --dtype or --like.")
    fsdp = fsdp or FsdpFlags()
    template: Readable | None = like
    if like is not None and like_option:
        options = flags.pairs("--like-option", like_option)
        template = open_checkpoint(like, None, options, load_rules(rules or ()))
    with (
        ranks.joined(executor) as chosen,
        _mentioning_kept_work(),
        terminal.progress_bar() as progress,
    ):
        report = ckptreg.convert(
            src,
            dst,
            src_fmt,
            to,
            layout=fsdp.layout(layout),
            rules=rules or (),
            src_options=flags.pairs("-r", read_options),
            dst_options=flags.pairs("-w", write_options),
            transforms=[*(changes.transforms() if changes else ()), *fsdp.transforms()],
            like=template,
            strict=strict,
            dry_run=dry_run,
            overwrite=overwrite,
            resume=resume,
            verify=verify,
            executor=chosen,
            fsync=not no_fsync,
            max_memory=max_memory,
            jobs=jobs,
            progress=progress,
        )
    terminal.say_notes(report.notes)
    if as_json:
        terminal.say_json(report.to_dict())
    else:
        _say_report(report)


@contextmanager
def _mentioning_kept_work() -> Iterator[None]:
    """It lies in a hidden folder, and may be terabytes."""
    try:
        yield
    except BaseException as error:
        if RESUMABLE in getattr(error, "__notes__", ()):
            terminal.complain("note", RESUMABLE)
        raise


def _say_report(report: ckptreg.Report) -> None:
    files = f"{len(report.files)} file{'s' * (len(report.files) > 1)}"
    layout = f", {ckptreg.Layout(report.layout)}" if report.layout else ""
    terminal.say(
        f"{'Would write' if report.dry_run else 'Wrote'} {report.dst} ({report.dst_fmt}{layout}) "
        f"from {report.src} ({report.src_fmt}): {report.tensors} tensors, "
        f"{format_size(report.nbytes)} in {files}"
        + ("." if report.dry_run else f", {report.seconds:.2f} s.")
    )
    if cost := report.estimate:
        terminal.say(
            f"Would read {format_size(cost.read_bytes)} in {cost.tasks} "
            f"task{'s' * (cost.tasks != 1)}, in about {format_size(cost.peak_memory)} of memory."
        )
        terminal.say_table([(name, format_size(size)) for name, size in report.files.items()], 2)
