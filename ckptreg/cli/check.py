"""`ckptreg check`."""

from argparse import Namespace

from ckptreg.cli import flags, terminal
from ckptreg.cli.parser import Parser
from ckptreg.engine.settings import Settings
from ckptreg.sizes import format_size
from ckptreg.verify.check import find_faults

EXAMPLES = """
# Look for damage and NaNs before a job depends on it
ckptreg check run/step_900
# Accept infinite values in the masks
ckptreg check run/step_900 --allow-inf '*mask'
"""


def add_arguments(parser: Parser) -> None:
    parser.value("path", "PATH", "The checkpoint.")
    parser.repeated("--allow-inf", "GLOB", "Tensors, such as masks, that may be infinite.")
    flags.add_source(parser)
    flags.add_resources(parser)


def run(args: Namespace) -> int:
    options = flags.pairs("-r", args.read_option)
    with flags.resources(args, "Checking") as resources:
        settings = Settings(**resources)
        result = find_faults(args.path, args.src_fmt, options, args.rules, args.allow_inf, settings)
    terminal.say_notes(result.notes, args.quiet)
    if args.json:
        terminal.say_json(result.to_dict())
    elif result.ok and not args.quiet:
        read = f"{result.tensors} tensors, {format_size(result.nbytes)}"
        terminal.say(f"No fault in {result.path} ({result.format}): {read}.")
    elif not result.ok:
        for fault in result.faults:
            terminal.say(f"{fault.kind}: {fault.message}")
        terminal.say(f"{terminal.counted(len(result.faults), 'fault')} in {result.path}.")
    return 0 if result.ok else 1
