"""`ckptreg formats`."""

from argparse import Namespace
from typing import Any

import attrs

import ckptreg
from ckptreg.cli import terminal
from ckptreg.cli.parser import Parser
from ckptreg.errors import OptionError
from ckptreg.registry import registry

EXAMPLES = """
# List them all
ckptreg formats
# See what a format holds, and its options
ckptreg formats hf
"""


def add_arguments(parser: Parser) -> None:
    parser.value("name", "FMT", "A format whose options to list.", nargs="?")


def run(args: Namespace) -> int:
    name = args.name and registry().own_name(args.name)
    known = {key: found.to_dict() for key, found in ckptreg.formats().items()}
    shown = {
        key: found
        for key, found in known.items()
        if name in (None, found["name"], f"{found['distribution']}:{found['name']}")
    }
    registry().load_models()
    broken = registry().broken
    for plugin in broken:
        terminal.say_stderr(
            "broken plugin", f"{plugin.plugin} of {plugin.distribution}: {plugin.error}"
        )
    if name and not shown:
        raise OptionError(f"There is no format called {name!r}. {registry().hint(name)}")
    if args.json:
        terminal.say_json({"formats": shown, "broken": [attrs.asdict(plugin) for plugin in broken]})
    elif name:
        for key, found in shown.items():
            _say_format(key, found)
    else:
        rows = [(key, _directions(found), found["summary"]) for key, found in shown.items()]
        terminal.say_table([("format", "can", "what it is"), *rows], 0, terminal.width())
    return 0


def _directions(found: dict[str, Any]) -> str:
    return ", ".join(verb for verb in ("read", "write") if found[f"{verb}_options"] is not None)


def _say_format(key: str, found: dict[str, Any]) -> None:
    terminal.say_wrapped(
        f"{key} ({_directions(found)}; from {found['distribution']}): {found['summary']}"
    )
    if others := registry().other_names(key):
        terminal.say_wrapped(f"Other names: {', '.join(others)}")
    if found["abilities"]:
        terminal.say()
        terminal.say("Holds:")
        rows = [(name, _ability(value)) for name, value in found["abilities"].items()]
        terminal.say_table(rows, 2, terminal.width())
    for verb in "read", "write":
        if options := found[f"{verb}_options"]:
            terminal.say()
            terminal.say(f"Options to {verb}:")
            rows = [(f"-{verb[0]} {o['name']}={o['values']}", o["help"]) for o in options]
            terminal.say_table(rows, 2, terminal.width())


def _ability(value: Any) -> str:
    if isinstance(value, dict):
        value = [f"{key}={each}" for key, each in value.items()]
    if isinstance(value, list):
        return ", ".join(value) or "none"
    return {None: "any", True: "yes", False: "no"}.get(value, str(value))
