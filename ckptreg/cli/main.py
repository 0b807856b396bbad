"""The entry point: it runs one command, and turns every refusal into one line and exit code 2.

A command is a module with `add_arguments(parser)` and `run(args)`, imported only when it is run.
"""

import sys
from collections.abc import Sequence
from contextlib import suppress
from importlib import import_module
from itertools import takewhile
from types import ModuleType

from ckptreg.cli import terminal
from ckptreg.cli.parser import Parser
from ckptreg.errors import CkptregError, OptionError, StorageError, kind_of, nearest
from ckptreg.wording import as_command

_REFUSED, _INTERRUPTED, _PIPE_CLOSED = 2, 130, 141

COMMANDS = {
    "convert": "Convert a checkpoint to another format or layout.",
    "average": "Write the weighted mean of several checkpoints' weights.",
    "inspect": "Say what a checkpoint holds, from its headers alone.",
    "check": "Read all of a checkpoint and list its faults. Exits with 1 if it has any.",
    "diff": "Compare two checkpoints, bit for bit by default. Exits with 1 if they differ.",
    "digest": "Hash a checkpoint's tensors, to the same result in any format and layout.",
    "formats": "List the formats, or one format's options and abilities.",
    "families": "List the model families and their naming conventions, or one family's names.",
    "selftest": "Run the round-trip suite on the installed formats. Exits with 1 if it fails.",
}


@as_command()
def main(arguments: Sequence[str] | None = None) -> int:
    arguments = sys.argv[1:] if arguments is None else arguments
    try:
        code = _run(*arguments)
        terminal.flush()
    except CkptregError as error:
        with suppress(StorageError, BrokenPipeError):  # if printing fails, the exit code remains
            _say_refusal(error, "--json" in arguments)
        return _REFUSED
    except KeyboardInterrupt:
        return _INTERRUPTED
    except BrokenPipeError:  # `| head` has seen enough
        return _PIPE_CLOSED
    return code


def _say_refusal(error: CkptregError, as_json: bool) -> None:
    from ckptreg.storage.urls import redacted  # imports attrs, which would slow --help

    message = redacted(str(error))  # it may quote an argument
    terminal.say_stderr("error", message)
    if as_json:
        terminal.say_json({"error": message, "kind": kind_of(error)})
    terminal.flush()


def parser_of(name: str) -> Parser:
    parser = Parser(prog=f"ckptreg {name}", description=COMMANDS[name])
    _command(name).add_arguments(parser)
    parser.switch("--json", "Print the result as JSON.")
    return parser


def _command(name: str) -> ModuleType:
    return import_module(f"ckptreg.cli.{name}")


def _run(name: str = "--help", *arguments: str) -> int:
    if name in ("-h", "--help"):
        _say_help()
    elif name == "--version":
        from importlib.metadata import version  # slow to import

        terminal.say(version("ckptreg"))
    elif name not in COMMANDS:
        raise OptionError(f"There is no command {name!r}. {nearest(name, COMMANDS)}")
    elif {"-h", "--help"}.intersection(takewhile("--".__ne__, arguments)):
        for line in parser_of(name).format_help().splitlines():  # argparse hides a failed write
            terminal.say(line)
    else:
        return int(_command(name).run(parser_of(name).parse(arguments)))
    return 0


def _say_help() -> None:
    terminal.say("usage: ckptreg [--version] COMMAND [--help] ...")
    terminal.say()
    terminal.say("Convert training checkpoints between formats and parallel layouts, bit for bit.")
    terminal.say()
    terminal.say_table(COMMANDS.items(), 2)
