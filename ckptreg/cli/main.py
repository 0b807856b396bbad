"""The entry point: it runs one command, and turns every refusal into one line and exit code 2.

A command is a module with `add_arguments(parser)` and `run(args)`, imported only when it is run.
Its `EXAMPLES` open its help.
"""

import sys
from collections.abc import Sequence
from contextlib import suppress
from importlib import import_module
from itertools import takewhile
from textwrap import indent
from types import ModuleType

from ckptreg.cli import terminal
from ckptreg.cli.parser import Parser
from ckptreg.errors import CkptregError, OptionError, StorageError, kind_of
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
    "completion": "Print a script that completes commands, flags and formats in a shell.",
}
OTHER_NAMES = {
    **dict.fromkeys(["export", "reshard", "cp", "copy"], "convert"),
    **dict.fromkeys(["avg", "mean"], "average"),
    **dict.fromkeys(["info", "show", "describe", "stat", "summary", "ls", "list"], "inspect"),
    **dict.fromkeys(["verify", "validate", "fsck"], "check"),
    **dict.fromkeys(["compare", "cmp"], "diff"),
    **dict.fromkeys(["hash", "checksum"], "digest"),
    **dict.fromkeys(["format", "list-formats", "plugins"], "formats"),
    **dict.fromkeys(["family", "models", "architectures"], "families"),
    **dict.fromkeys(["completions", "generate-shell-completion"], "completion"),
}
_EXAMPLES = """
# See what a checkpoint holds
ckptreg inspect run/step_900
# Join its shards into one file
ckptreg convert run/step_900 model.safetensors
# Reshard it for 8 ranks
ckptreg convert run/step_900 out --layout dp=8
"""
_LEADING_FLAGS = ("-q", "--quiet", "-v", "-vv", "--verbose", "--json")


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
    parser = Parser(prog=f"ckptreg {name}")
    _module(name).add_arguments(parser)
    parser.heading("what is printed")
    parser.switch("--json", "Print the result as JSON.")
    parser.switch("-q --quiet", "Leave out progress, notes and the report of success.")
    parser.switch("-v --verbose", "Say more: each stage, file or tensor.")
    parser.switch("-h --help", "Print this help.")
    return parser


def _module(name: str) -> ModuleType:
    """A command, or the advice for a refused one. Each is imported only when it is needed."""
    return import_module(f"ckptreg.cli.{name}")


def _run(*words: str) -> int:
    leading = list(takewhile(_LEADING_FLAGS.__contains__, words))
    name, *arguments = words[len(leading) :] or ["--version" if words == ("-v",) else "--help"]
    if name == "help" and arguments:
        name, arguments = arguments[0], ["--help"]
    if name in ("-h", "--help", "help"):
        _say_help()
    elif name in ("-V", "--version", "version"):
        from importlib.metadata import version  # slow to import

        terminal.say(version("ckptreg"))
    else:
        return _run_command(name, [*leading, *arguments])
    return 0


def _run_command(given: str, arguments: list[str]) -> int:
    name = OTHER_NAMES.get(given.lower(), given.lower())
    if given in ("ls", "list") and set(arguments) <= set(_LEADING_FLAGS):
        name = "formats"  # there is no checkpoint to list
    if name not in COMMANDS:
        raise _module("habits").unknown_command(given, arguments)
    parser = parser_of(name)
    try:
        asks_help = {"-h", "--help"}.intersection(takewhile("--".__ne__, arguments))
        args = None if asks_help else parser.parse(arguments)
    except OptionError as error:
        raise _module("habits").with_advice(error, name, arguments) from None
    if args is None or args.help:
        _say_command_help(name, parser)
        return 0
    return int(_module(name).run(args))


def _say_help() -> None:
    terminal.say_wrapped(
        "Convert training checkpoints between formats and parallel layouts, bit for bit."
    )
    _say_examples(_EXAMPLES)
    terminal.say_verbatim("\nusage: ckptreg [--version] COMMAND [--help] ...\n\ncommands:")
    terminal.say_table(COMMANDS.items(), 2, terminal.width())


def _say_command_help(name: str, parser: Parser) -> None:
    terminal.say_wrapped(COMMANDS[name])
    _say_examples(getattr(_module(name), "EXAMPLES", ""))
    terminal.say_verbatim(f"\n{parser.synopsis()}")
    if others := [other for other, own in OTHER_NAMES.items() if own == name]:
        terminal.say_wrapped(f"other names: {', '.join(others)}")
    terminal.say_verbatim(f"\n{parser.format_flags()}")


def _say_examples(examples: str) -> None:
    if examples:
        terminal.say_verbatim(f"\nexamples:{indent(examples, '  ')}")
