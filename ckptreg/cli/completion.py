"""`ckptreg completion`."""

import re
from argparse import ArgumentParser, Namespace
from typing import get_args

import shtab

from ckptreg.catalog import formats
from ckptreg.cli import terminal
from ckptreg.cli.main import COMMANDS, parser_of
from ckptreg.cli.parser import Parser
from ckptreg.engine.executors import NAMES as EXECUTORS
from ckptreg.notes import Part
from ckptreg.quantization.quantizing import SCHEMES
from ckptreg.registry import registry

EXAMPLES = """
# For bash
ckptreg completion bash > ~/.local/share/bash-completion/completions/ckptreg
# For zsh, with ~/.zfunc in its fpath
ckptreg completion zsh > ~/.zfunc/_ckptreg
# For fish
ckptreg completion fish > ~/.config/fish/completions/ckptreg.fish
"""
_PATHS = ("SRC", "DST", "PATH", "A", "B", "FILE", "DIR", "TEMPLATE")
_PLAIN_WORD = re.compile(r"[\w.+-]+")  # the shell expands the words of a completion


def add_arguments(parser: Parser) -> None:
    about = "bash, zsh or fish. Make the script again after installing a plugin."
    parser.value("shell", "SHELL", about, choices=("bash", "zsh", "fish"), type=str.lower)


def run(args: Namespace) -> int:
    script = shtab.complete(_all_commands(), args.shell)
    if args.json:
        terminal.say_json({"shell": args.shell, "script": script})
    else:
        terminal.say_verbatim(script)
    return 0


def _all_commands() -> ArgumentParser:
    """One parser for all commands, in which each value says what it may be."""
    words = {
        "FMT": [found.name for found in formats().values()],
        "DTYPE": ["bf16", "fp16", "fp32"],
        "PART": get_args(Part),
        "SCHEME": SCHEMES,
        "executor": EXECUTORS,
        "NAME": [offer.item.name for offer in registry().architectures],
    }
    root = ArgumentParser("ckptreg")
    root.add_argument("-V", "--version", action="version", help="Print the release.")
    commands = root.add_subparsers(dest="command")
    for name, about in COMMANDS.items():
        parser = commands.add_parser(name, help=about, parents=[parser_of(name)], add_help=False)
        for action in parser._actions:
            if action.metavar in _PATHS:
                vars(action)["complete"] = shtab.FILE
            elif known := words.get(action.dest) or words.get(str(action.metavar)):
                action.choices = sorted(set(filter(_PLAIN_WORD.fullmatch, known)))
    return root
