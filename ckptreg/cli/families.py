"""`ckptreg families`."""

import inspect
from argparse import Namespace
from typing import Any

from ckptreg.cli import terminal
from ckptreg.cli.parser import Parser
from ckptreg.errors import OptionError, nearest
from ckptreg.models.architecture import Architecture
from ckptreg.models.family import Family
from ckptreg.registry import Offer, registry, unshadowed

EXAMPLES = """
# List them all
ckptreg families
# See a family's weights under each trainer's names
ckptreg families qwen3
"""


def add_arguments(parser: Parser) -> None:
    parser.value("name", "NAME", "A family, a model type or a convention.", nargs="?")


def run(args: Namespace) -> int:
    offers = sorted(unshadowed(registry().architectures), key=lambda offer: offer.item.name)
    families = [_described(offer) for offer in offers]
    if args.name is not None:
        families = _named(families, args.name)
    if args.json:
        terminal.say_json({"families": families})
    elif len(families) == 1:
        _say_family(families[0])
    else:
        rows = [
            (each["name"], ", ".join(each["model_types"]), ", ".join(each["conventions"]))
            for each in families
        ]
        terminal.say_table([("family", "model types", "conventions"), *rows], 0, terminal.width())
    return 0


def _described(offer: Offer[Architecture]) -> dict[str, Any]:
    family = offer.item
    blocks = family.parts if isinstance(family, Family) else ()
    return {
        "name": family.name,
        "summary": inspect.cleandoc(type(family).__doc__ or "").partition("\n")[0],
        "distribution": offer.distribution,
        "model_types": list(family.model_types),
        "blocks": list(dict.fromkeys(block.kind for block in blocks)),
        "conventions": {
            name: [row.name for row in table.rows] for name, table in family.tables.items()
        },
    }


def _named(families: list[dict[str, Any]], name: str) -> list[dict[str, Any]]:
    """The families that have this name, model type or convention."""
    by_name: dict[str, list[dict[str, Any]]] = {}
    for family in families:
        for each in {
            *map(_plain, [family["name"], *family["model_types"], *family["conventions"]])
        }:
            by_name.setdefault(each, []).append(family)
    if _plain(name) not in by_name:
        raise OptionError(
            f"No family, model type or convention is called {name!r}. "
            f"{nearest(_plain(name), by_name)} A model needs no family to keep transformers' names."
        )
    return by_name[_plain(name)]


def _plain(name: str) -> str:
    return name.lower().replace("_", "-").replace(".", "-")


def _say_family(family: dict[str, Any]) -> None:
    terminal.say(f"{family['name']} (from {family['distribution']}): {family['summary']}")
    for title, key in ("Model types", "model_types"), ("Blocks", "blocks"):
        if family[key]:
            terminal.say(f"{title}: {', '.join(family[key])}")
    for convention, names in family["conventions"].items():
        terminal.say()
        terminal.say(f"-w names={convention}")
        terminal.say_table(([name] for name in names if not name.endswith(".bias")), 2)
