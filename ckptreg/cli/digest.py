"""`ckptreg digest`."""

from argparse import Namespace

import ckptreg
from ckptreg.cli import flags, terminal
from ckptreg.cli.parser import Parser

EXAMPLES = """
# Hash all tensors
ckptreg digest run/step_900
# Hash each weight
ckptreg digest run/step_900 --only model --tensors
"""


def add_arguments(parser: Parser) -> None:
    parser.value("path", "PATH", "The checkpoint.")
    parser.switch("--tensors", "List each tensor's digest too.")
    flags.add_source(parser)
    flags.add_filters(parser)
    flags.add_resources(parser)


def run(args: Namespace) -> int:
    with flags.resources(args, "Hashing") as resources:
        checkpoint = flags.open_source(args)
        result = ckptreg.digest(checkpoint, only=args.only, exclude=args.exclude, **resources)
    for message in (*result.warnings, *(fault.message for fault in result.faults)):
        terminal.say_stderr("warning", message)
    if args.json:
        terminal.say_json(result.to_dict())
        return 0
    if args.tensors or args.verbose:
        for label, hashed in [*sorted(result.by_tensor.items()), *result.by_part.items()]:
            terminal.say(f"{hashed}  {label}")
    terminal.say(result.whole)
    return 0
