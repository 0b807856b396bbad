"""Saves in which each pipeline stage has keys of its own, such as `optimizer_0` or `stage_1`."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from attrs import Factory, frozen

from ckptreg import toolkit as kit
from ckptreg.toolkit import Checkpoint, Layout, Note, Optimizer, Tensor, trees

_NUMBERED = re.compile(r"([^.]*?)(0|[1-9][0-9]{0,3})([^.0-9]*)")
_DEEPEST = 2


@frozen
class Series:
    """Keys of one dict that differ only in the number of a stage."""

    parent: trees.Path
    prefix: str
    suffix: str
    count: int

    @property
    def key(self) -> str:
        """The key of the joined state."""
        return (self.prefix.rstrip("_-") + self.suffix).strip("_-") or "stage"

    def key_of(self, stage: int) -> str:
        return f"{self.prefix}{stage}{self.suffix}"


@frozen
class SavedStages:
    series: tuple[Series, ...] = ()
    holders: Mapping[str, tuple[int, ...]] = Factory(dict)
    """The stages that had each key with a dot in it."""


def joined(
    tree: dict[Any, Any], options: kit.TreeReadOptions
) -> tuple[dict[Any, Any], SavedStages, list[Note]]:
    """Join each series whose members have different layers of one list, unless a key is given."""
    found, holders, notes = [], dict[str, dict[int, None]](), list[Note]()
    is_chosen = options.model_key is not None or options.optimizer_key is not None
    stages = [] if is_chosen else list(_series_in(tree, ()))
    if stages and any(map(_is_positional, (node for _, node in trees.walk(tree)))):
        message = (
            f"{stages[0].key_of(0)} is one of {stages[0].count} pipeline stages, but they cannot "
            "be joined: the optimizer has only positions. One stage is taken for the model, and "
            "the others stay as they are. Save with get_state_dict to change the stages."
        )
        return tree, SavedStages(), [Note("warning", message)]
    for series in stages:
        parent = trees.get(tree, series.parent)
        keys = [series.key_of(stage) for stage in range(series.count)]
        whole = _joined([parent[key] for key in keys], (*series.parent, series.key), notes)
        rest = {
            (series.key if k == keys[0] else k): v for k, v in parent.items() if k not in keys[1:]
        }
        tree = trees.replaced(tree, series.parent, trees.like(parent, {**rest, series.key: whole}))
        for stage, key in enumerate(keys):
            for name in _names(parent[key]):
                holders.setdefault(name, {})[stage] = None
        found.append(series)
        message = f"{kit.some(keys)} are pipeline stages, and are joined as {series.key}."
        notes.append(Note("info", message))
    return tree, SavedStages(tuple(found), {k: tuple(own) for k, own in holders.items()}), notes


def _is_positional(node: Any) -> bool:
    """Whether `node` is a group of an optimizer that refers to its parameters by position."""
    members = node.get("params") if isinstance(node, dict) else None
    return isinstance(members, list) and any(isinstance(key, int) for key in members)


def _series_in(tree: Mapping[Any, Any], path: trees.Path) -> Iterator[Series]:
    members: dict[tuple[str, str], dict[int, Any]] = {}
    for key, node in tree.items():
        if isinstance(node, dict | list) and (found := _NUMBERED.fullmatch(str(key))):
            members.setdefault((found[1], found[3]), {})[int(found[2])] = node
    taken: set[str] = set()
    for (prefix, suffix), nodes in members.items():
        series = Series(path, prefix, suffix, len(nodes))
        is_whole = len(nodes) > 1 and nodes.keys() == set(range(len(nodes)))
        if is_whole and series.key not in tree and _are_stages([nodes[n] for n in sorted(nodes)]):
            taken.update(map(series.key_of, nodes))
            yield series
    for key, node in tree.items() if len(path) < _DEEPEST and "param_groups" not in tree else ():
        if isinstance(node, dict) and key not in taken:
            yield from _series_in(node, (*path, key))


def _are_stages(nodes: Sequence[Any]) -> bool:
    layers = [
        {
            (name[: m.start()], m[0])
            for name in _names(node)
            if (m := kit.stages.number_in(name, "pp"))
        }
        for node in nodes
    ]
    lists = set.intersection(*({prefix for prefix, _ in own} for own in layers))
    return bool(lists) and len(set().union(*layers)) == sum(map(len, layers))


def _names(node: Any) -> list[str]:
    """The keys under which the parameters may be, in a model or an optimizer."""
    keys = (path[-1] for path, _ in trees.walk(node) if path and isinstance(path[-1], str))
    return [key for key in keys if "." in key]


def _joined(nodes: Sequence[Any], path: trees.Path, notes: list[Note]) -> Any:
    first = nodes[0]
    if all(isinstance(node, dict) and isinstance(node.get("param_groups"), list) for node in nodes):
        parts = [Optimizer.from_tree(node) for node in nodes]
        states = _joined([dict(part.state) for part in parts], path, notes)
        rest = _joined([dict(part.extra) for part in parts], path, notes)
        return {"state": states, "param_groups": kit.stages.joined_groups(parts), **rest}
    if all(isinstance(node, dict) for node in nodes):
        values = kit.by_key(dict(enumerate(nodes)))
        held = [(key, values[key]) for key in kit.stages.joined_names(nodes)]
        return trees.like(first, [(k, _joined([*v.values()], (*path, k), notes)) for k, v in held])
    if all(type(n) is list and len(n) == len(first) and trees.has_structure(n) for n in nodes):
        return [_joined(n, (*path, at), notes) for at, n in enumerate(zip(*nodes, strict=True))]
    if all(isinstance(node, Tensor) for node in nodes):
        return kit.replicated(nodes, trees.dotted(path))
    if not all(trees.same(first, node) for node in nodes[1:]):
        message = f"The stages disagree on {trees.dotted(path)}, and the first one's is kept."
        notes.append(Note("warning", message))
    return first


def divided(
    tree: dict[Any, Any], checkpoint: Checkpoint, saved: SavedStages, target: kit.Target
) -> dict[Any, Any]:
    """The tree with a key for each stage again."""
    if not (present := [each for each in saved.series if _has(tree, (*each.parent, each.key))]):
        return tree
    held = kit.stages.names_by_stage(
        layout_of(checkpoint, saved, target), _all_names(checkpoint), ["pp"]
    )
    parts = [
        kit.tree_from_checkpoint(kit.stages.part_with(checkpoint, names), target)[0]
        for names in held.values()
    ]
    for series in present:
        parent, path = trees.get(tree, series.parent), (*series.parent, series.key)
        own = {series.key_of(n): trees.get(part, path) for n, part in enumerate(parts)}
        rest = {key: value for key, value in parent.items() if key != series.key}
        tree = trees.replaced(tree, series.parent, trees.like(parent, {**rest, **own}))
    return tree


def _all_names(checkpoint: Checkpoint) -> list[str]:
    keys = map(str, checkpoint.optimizer.keys if checkpoint.optimizer else ())
    return list(dict.fromkeys([*checkpoint.model, *keys]))


def layout_of(checkpoint: Checkpoint, saved: SavedStages, target: kit.Target) -> Layout:
    """The target's stages, or without `pp` the source's. There a new name goes by its layer."""
    if "pp" in target.layout.axes:
        return target.layout
    layers = {m[0]: own for k, own in saved.holders.items() if (m := kit.stages.number_in(k, "pp"))}
    ends = {k: own for k, own in saved.holders.items() if not kit.stages.number_in(k, "pp")}
    rules = []
    for name in _all_names(checkpoint):
        if found := kit.stages.number_in(name, "pp"):
            held = saved.holders.get(name) or layers.get(found[0])
        else:  # the saved keys may have wrapper segments or slots around the name
            held = tuple(n for k, own in ends.items() if f".{name}." in f".{k}." for n in own)
        if found and not held:
            raise kit.OptionError(
                f"The source has a key for each pipeline stage, and none of them had {name}. "
                f"Give the job's --layout, as in pp={saved.series[0].count}."
            )
        rules.append(kit.Rule(name, {"pp": kit.OnlyOn(held) if held else None}, exact=True))
    return Layout({"pp": saved.series[0].count}, rules)


def _has(tree: Any, path: trees.Path) -> bool:
    return not path or (
        isinstance(tree, dict) and path[0] in tree and _has(tree[path[0]], path[1:])
    )
