"""Split rules as users write them in TOML, and as `ckptreg.json` keeps them."""

import re
from collections.abc import Mapping
from typing import Any

from ckptreg.errors import OptionError, nearest
from ckptreg.layout import OnlyOn, Rule, Split
from ckptreg.layout.rules import Layers, Placement

_SPLIT_KEYS = ("dim", "sections", "heads")
_ONLY_ON_KEYS = ("only_on", "of")
_KEYS = (*_SPLIT_KEYS, *_ONLY_ON_KEYS, "layers")
_RANGE = re.compile(r"\s*([0-9]{1,9})\s*(?:-\s*([0-9]{1,9})\s*)?")


def rule_table(rule: Rule) -> dict[str, Any]:
    """The table that `load_rules` would turn into `rule`."""
    table: dict[str, Any] = {} if rule.mesh is None else {"mesh": list(rule.mesh)}
    return table | {axis: _as_value(placement) for axis, placement in rule.placements.items()}


def _as_value(placement: Placement) -> Any:
    if placement is None:
        return "replicate"
    if isinstance(placement, OnlyOn):
        return {"only_on": list(placement.indices)} | ({"of": placement.of} if placement.of else {})
    if isinstance(placement, Layers):
        return {"layers": [",".join(f"{r[0]}-{r[-1]}" for r in own) for own in placement.stages]}
    if placement == Split(placement.dim):
        return placement.dim
    heads = {"heads": placement.heads} if placement.heads else {}
    return {"dim": placement.dim, "sections": list(placement.sections), **heads}


def load_rules(tables: Mapping[str, Any], name: str = "The rules") -> tuple[Rule, ...]:
    """Rules from tables of `axis = placement`, one table for each glob, in order."""
    rules = []
    for glob, table in tables.items():
        where = f"{name}, at {glob!r}"
        if not isinstance(table, Mapping):
            raise OptionError(f'{where}: expected a table, as in "*.wq.weight" = {{ tp = 0 }}.')
        mesh = table.get("mesh")
        if not (mesh is None or (isinstance(mesh, list) and all(type(a) is str for a in mesh))):
            raise OptionError(f"{where}: mesh must be a list of axis names.")
        placements = {
            axis: _placement(value, f"{where}, axis {axis}")
            for axis, value in table.items()
            if axis != "mesh"
        }
        rules.append(Rule(glob, placements, None if mesh is None else tuple(mesh)))
    return tuple(rules)


def _placement(value: Any, where: str) -> Placement:
    if value == "replicate":
        return None
    table = value if isinstance(value, Mapping) else {"dim": value}
    for key in table.keys() - set(_KEYS):
        raise OptionError(
            f"{where}: unknown key {key!r}. {nearest(key, _KEYS)} "
            "A name with dots must be in quotes."
        )
    if "layers" in table:
        return _layers(table, where)
    if table.keys().isdisjoint(_ONLY_ON_KEYS):
        return _split(table, value, where)
    if not table.keys().isdisjoint(_SPLIT_KEYS):
        raise OptionError(f"{where}: one axis cannot both split a tensor and have only_on.")
    try:
        return OnlyOn(table.get("only_on", ()), table.get("of"))
    except OptionError as error:
        raise OptionError(f"{where}: {error}") from error


def _layers(table: Mapping[str, Any], where: str) -> Layers:
    listed = table["layers"]
    if len(table) > 1 or not (isinstance(listed, list) and listed):
        raise OptionError(f'{where}: expected only a list, as in {{ layers = ["0-2", "3-7"] }}.')
    texts = (str(stage).split(",") if stage != "" else () for stage in listed)
    return Layers(tuple(tuple(_range(text, where) for text in own) for own in texts))


def _range(text: str, where: str) -> range:
    found = _RANGE.fullmatch(text)
    if not (found and (layers := range(int(found[1]), int(found[2] or found[1]) + 1))):
        raise OptionError(f'{where}: {text!r} is no range of layers. Write a stage as "0-1,4-5".')
    return layers


def _split(table: Mapping[str, Any], value: Any, where: str) -> Split:
    dim, sections, heads = table.get("dim"), table.get("sections", 1), table.get("heads")
    if type(dim) is not int:
        raise OptionError(
            f'{where}: expected a dim, "replicate", {{ dim = ... }} or {{ only_on = ... }}, '
            f"not {value!r}."
        )
    if type(sections) is int and sections < 1 << 16:
        sections = [1] * sections
    counts = [*sections, 1 if heads is None else heads] if isinstance(sections, list) else []
    if len(counts) < 2 or not all(type(count) is int and count > 0 for count in counts):
        raise OptionError(f"{where}: sections and heads must be positive integers.")
    return Split(dim, tuple(sections), heads)
