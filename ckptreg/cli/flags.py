"""Flags that several commands share."""

from argparse import Namespace
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

from ckptreg.checkpoint import Checkpoint
from ckptreg.cli import progress
from ckptreg.cli.parser import Parser
from ckptreg.engine.settings import DEFAULT_MEMORY
from ckptreg.errors import OptionError
from ckptreg.reading.opening import open_checkpoint
from ckptreg.reading.rules import load_rules


def add_source(parser: Parser) -> None:
    parser.heading("how to read")
    parser.value("--from", "FMT", "The source's format. Detected if not given.", dest="src_fmt")
    parser.repeated("-r --read-option", "KEY=VALUE", "An option of the reader.")
    add_rules(parser)


def add_rules(parser: Parser) -> None:
    about = "How tensors are split: a TOML file, or a checkpoint with full shapes."
    parser.value("--rules", "FILE", about, default=())


def add_filters(parser: Parser) -> None:
    parser.heading("what to include")
    parser.repeated("--only", "GLOB", "Only what matches, such as model or 'layers.0.*'.")
    parser.repeated("--exclude", "GLOB", "All but what matches, such as extra/rng.")


def add_resources(parser: Parser) -> None:
    parser.heading("resources")
    about = f"The budget for tensor bytes. By default {DEFAULT_MEMORY}."
    parser.value("--max-memory", "SIZE", about, default=DEFAULT_MEMORY)
    parser.value(
        "-j --jobs",
        "N",
        "Threads. By default one a core, from 2 to 8, and at least 6 with a URL.",
        type=int,
    )


@contextmanager
def resources(args: Namespace, stage: str, leads: bool = True) -> Iterator[dict[str, Any]]:
    """Show progress, and yield its callback with the resource flags as keyword arguments."""
    # A script may read both streams of `--json` as one.
    is_parsed = args.json and not (args.verbose or progress.is_interactive())
    is_shown = leads and not (args.quiet or is_parsed)
    with progress.shown(stage, args.verbose) if is_shown else nullcontext() as callback:
        yield {"max_memory": args.max_memory, "jobs": args.jobs, "progress": callback}


def open_source(args: Namespace) -> Checkpoint:
    options = pairs("-r", args.read_option)
    return open_checkpoint(args.path, args.src_fmt, options, load_rules(args.rules))


def pairs(flag: str, texts: Iterable[str]) -> dict[str, str]:
    """Parse the arguments of a repeated `flag KEY=VALUE`."""
    found: dict[str, str] = {}
    for text in texts:
        key, equals, value = text.partition("=")
        if not equals:
            raise OptionError(f"{flag} takes two sides joined by =, and got {text!r}.")
        if found.setdefault(key, value) != value:
            raise OptionError(f"{flag} is given twice for {key!r}.")
    return found
