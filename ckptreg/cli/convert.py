"""`ckptreg convert`."""

import os
import sys
from argparse import Namespace
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

import ckptreg
from ckptreg.cli import flags, fsdp_flags, terminal, transform_flags
from ckptreg.cli.load_hints import load_hint
from ckptreg.cli.parser import Parser
from ckptreg.engine.settings import RESUMABLE
from ckptreg.errors import CkptregError, OptionError, StorageError
from ckptreg.reading.opening import Readable, open_checkpoint
from ckptreg.reading.rules import load_rules
from ckptreg.sizes import format_size

if TYPE_CHECKING:
    from ckptreg.engine.executors.base import Executor

EXAMPLES = """
# Join the shards into one file. Its suffix chooses the format
ckptreg convert run/step_900 model.safetensors
# Export for transformers, with the base model's config and tokenizer
ckptreg convert run/step_900 out --to hf --dtype bf16 -w assets=base_model
# Reshard for 8 ranks, with the optimizer
ckptreg convert run/step_900 out --layout dp=8
# Write it in the form of a checkpoint that the next job saved
ckptreg convert run/step_900 out --like new/step_0
"""


def add_arguments(parser: Parser) -> None:
    parser.value("src", "SRC", "The checkpoint to read. It is never changed.")
    parser.value("dst", "DST", "The file or folder to write. A suffix may choose the format.")
    add_flags(parser)


def add_flags(parser: Parser) -> None:
    parser.heading("what to write")
    about = "The format, from `ckptreg formats`. By default that of DST's suffix, or the source's."
    parser.value("--to", "FMT", about)
    parser.value("--layout", "AXES", "The ranks to write for, such as dp=8,tp=2.")
    parser.repeated("-w --write-option", "KEY=VALUE", "An option of the writer.")
    parser.value("--like", "TEMPLATE", "Take the format, names and layout of this checkpoint.")
    parser.repeated("--read-like", "KEY=VALUE", "An option of the template's reader.")
    flags.add_source(parser)
    parser.heading("how it runs")
    parser.switch("--strict", "Refuse if there would be any warning.")
    parser.switch("-n --dry-run", "Plan and check, but write nothing.")
    parser.switch("-f --overwrite --force", "Replace a checkpoint at DST. -n names its files.")
    parser.switch("--resume", "Finish an interrupted run, if there is one.")
    parser.switch("--verify", "Read the output back and compare it before publishing.")
    parser.switch("--no-fsync", "Do not wait for the data to reach the disk.")
    parser.switch("--no-space-check", "Write even if the file system reports too little room.")
    flags.add_resources(parser)
    about = "threads, torchrun or ray. By default threads, or torchrun if that started it."
    parser.value("--executor", "NAME", about)
    transform_flags.add_arguments(parser)
    fsdp_flags.add_arguments(parser)


def run(args: Namespace) -> int:
    return write(args, lambda: args.src)


def write(args: Namespace, source: Callable[[], Readable]) -> int:
    """Convert as the flags say. `source` is called once progress is shown, as it may take long."""
    with (
        _executor(args.executor) as executor,
        _mentioning_kept_work(),
        flags.resources(args, "Opening", getattr(executor, "leads", True)) as resources,
    ):
        template = _template(args)
        report = ckptreg.convert(
            source(),
            args.dst,
            args.src_fmt,
            args.to or ("hf" if args.release and not template else None),
            layout=fsdp_flags.layout(args),
            rules=args.rules,
            src_options=flags.pairs("-r", args.read_option),
            dst_options=flags.pairs("-w", args.write_option),
            transforms=[*transform_flags.selected(args), *fsdp_flags.casts(args)],
            like=template,
            strict=args.strict,
            dry_run=args.dry_run,
            overwrite=args.overwrite,
            resume=args.resume,
            verify=args.verify,
            executor=executor,
            fsync=not args.no_fsync,
            space_check=not args.no_space_check,
            **resources,
        )
    try:
        terminal.say_notes(report.notes, args.quiet)
        if args.json:
            terminal.say_json(report.to_dict())
        elif not args.quiet:
            hint = load_hint(report, flags.pairs("-w", args.write_option))
            _say_report(report, hint, args.verbose)
        terminal.flush()
    except StorageError as error:
        if not report.dry_run:
            error.args = (f"{error} The output {report.dst} itself is complete.",)
        raise
    return 0


def _template(args: Namespace) -> Readable | None:
    like: str | None = args.like
    if like is not None and args.dtype:
        raise OptionError("The template decides the dtypes. Leave out --dtype or --like.")
    if not args.read_like:
        return like
    if like is None:
        raise OptionError("--read-like is for the template of --like, which is not given.")
    options = flags.pairs("--read-like", args.read_like)
    return open_checkpoint(like, None, options, load_rules(args.rules))


@contextmanager
def _mentioning_kept_work() -> Iterator[None]:
    """Say so if a failed run kept its work, which lies in a hidden folder and may be terabytes."""
    try:
        yield
    except BaseException as error:
        if RESUMABLE in getattr(error, "__notes__", ()):
            terminal.say_stderr("note", RESUMABLE)
        raise


def _say_report(report: ckptreg.Report, hint: str, verbose: bool) -> None:
    if report.dry_run or verbose:
        terminal.say_table([(name, format_size(size)) for name, size in report.files.items()], 2)
    layout = f", {ckptreg.Layout(report.layout)}" if report.layout else ""
    source = f" from {report.src} ({report.src_fmt})" if report.src else ""
    what = (
        f"{report.dst} ({report.dst_fmt}{layout}){source}: "
        f"{terminal.counted(report.tensors, 'tensor')}, "
        f"{format_size(report.nbytes)} in {terminal.counted(len(report.files), 'file')}"
    )
    if cost := report.estimate:
        read, peak = format_size(cost.read_bytes), format_size(cost.peak_memory)
        tasks = terminal.counted(cost.tasks, "task")
        terminal.say(f"Would read {read} in {tasks}, in about {peak} of memory.")
        terminal.say(f"Would write {what}.")
    else:
        terminal.say(f"Wrote {what}, {report.seconds:.2f} s. {hint}")


@contextmanager
def _executor(name: str | None) -> Iterator["str | Executor | None"]:
    """Yield the executor for `--executor`. Every rank but the leader exits afterwards."""
    if name != "torchrun" and (name or not _started_by_torchrun()):
        yield name
        return
    from ckptreg.engine.executors.torchrun import join

    executor = join()
    try:
        with executor.session():
            yield executor
    except CkptregError:
        if executor.leads or not executor.in_contact:  # the rank that is lost may be the leader
            raise
        sys.exit(2)
    if not executor.leads:
        sys.exit(0)


def _started_by_torchrun() -> bool:
    """Check the arguments too: a command that a trainer's rank runs inherits its variables."""
    return "TORCHELASTIC_RUN_ID" in os.environ and sys.orig_argv[1:4] == ["-u", "-m", "ckptreg"]
