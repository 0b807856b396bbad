"""`ckptreg digest`."""

from argparse import Namespace

import ckptreg
from ckptreg.cli import flags, terminal
from ckptreg.cli.parser import Parser


def declare(parser: Parser) -> None:
    parser.value("path", "PATH", "The checkpoint.")
    flags.declare_source(parser)
    flags.declare_scope(parser)
    parser.switch("--tensors", "List each tensor's digest too.")
    flags.declare_resources(parser)


def run(given: Namespace) -> int:
    with terminal.progress_bar() as progress:
        result = ckptreg.digest(
            flags.open_source(given),
            only=given.only,
            exclude=given.exclude,
            max_memory=given.max_memory,
            jobs=given.jobs,
            progress=progress,
        )
    for message in (*result.warnings, *(fault.message for fault in result.faults)):
        terminal.complain("warning", message)
    if given.json:
        terminal.say_json(result.to_dict())
        return 0
    if given.tensors:
        for label, hashed in [*sorted(result.by_tensor.items()), *result.by_part.items()]:
            terminal.say(f"{hashed}  {label}")
    terminal.say(result.whole)
    return 0
