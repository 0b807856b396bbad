"""Dividing a checkpoint among pipeline stages and expert ranks, and joining their parts again."""

import heapq
from collections.abc import Collection, Iterable, Sequence
from graphlib import CycleError, TopologicalSorter
from itertools import compress, islice, pairwise, product
from typing import Any

from attrs import evolve

from ckptreg.checkpoint import Checkpoint, Optimizer, trees
from ckptreg.checkpoint.renaming import rename_parameters
from ckptreg.layout import Layout
from ckptreg.layout.numbering import number_in

__all__ = [
    "axes_of",
    "in_joined_order",
    "joined_groups",
    "joined_names",
    "names_by_stage",
    "number_in",
    "part_with",
]

_MEMBERS = ("params", "param_names")  # the keys of a group that list its parameters


def axes_of(layout: Layout, names: Iterable[str]) -> list[str]:
    """The axes on which the ranks hold different tensors."""
    if not layout.model_axes:
        return []
    found = {axis for name in names for axis in layout.rule_for(name).only_on}
    return [axis for axis in layout.model_axes if axis in found]


def names_by_stage(
    layout: Layout, names: Iterable[str], axes: Sequence[str]
) -> dict[tuple[int, ...], list[str]]:
    """The names that lie at each place on `axes`, in their order."""
    ranges = [range(layout.size(axis)) for axis in axes]
    held: dict[tuple[int, ...], list[str]] = {place: [] for place in product(*ranges)}
    for name in names:
        only_on = layout.rule_for(name).only_on
        own = [
            only_on[axis].coordinates(name, axis, len(every))
            if axis in only_on and len(every) > 1
            else every
            for axis, every in zip(axes, ranges, strict=True)
        ]
        for place in product(*own):
            held[place].append(name)
    return held


def joined_names(parts: Iterable[Iterable[Any]]) -> list[Any]:
    """All the parts' names, in an order that keeps each part's and is otherwise that of modules.

    An optimizer that is loaded by position needs a layer's experts to be together again.
    """
    lists = dict.fromkeys(map(tuple, parts))
    names = list(dict.fromkeys(name for own in lists for name in own))
    seen: dict[tuple[str, ...], int] = {}

    def place(name: Any) -> list[tuple[bool, int]]:
        steps = str(name).split(".")
        return [
            (True, int(step))
            if step.isdecimal() and len(step) < 10
            else (False, seen.setdefault((*steps[:depth], step), len(seen)))
            for depth, step in enumerate(steps)
        ]

    places = {name: (place(name), index) for index, name in enumerate(names)}
    graph: TopologicalSorter[Any] = TopologicalSorter(dict.fromkeys(names, ()))
    for before, after in {pair for own in lists for pair in pairwise(own)}:
        graph.add(after, before)
    try:
        graph.prepare()
    except CycleError:  # the parts contradict each other
        return names
    order, ready = [], list[Any]()
    while graph.is_active():
        for name in graph.get_ready():
            heapq.heappush(ready, places[name])
        order.append(names[heapq.heappop(ready)[1]])
        graph.done(order[-1])
    return order


def joined_groups(optimizers: Iterable[Optimizer]) -> list[dict[str, Any]]:
    """One list of groups for the optimizers of all stages. Those with equal settings are joined."""
    joined: list[tuple[dict[str, Any], list[Any]]] = []
    for optimizer in optimizers:
        start = 0  # a stage's groups keep their order, and stay apart even if they are alike
        for group in optimizer.param_groups:
            settings = {**group, **{key: None for key in _MEMBERS if key in group}}
            alike = (at for at in range(start, len(joined)) if trees.same(joined[at][0], settings))
            if (at := next(alike, None)) is None:
                joined.insert(at := start, (settings, []))
            joined[at][1].append(group)
            start = at + 1
    return [
        settings | {key: joined_names(g[key] for g in own) for key in _MEMBERS if key in settings}
        for settings, own in joined
    ]


def in_joined_order(checkpoint: Checkpoint, layout: Layout, axes: Sequence[str]) -> Checkpoint:
    """List each group's parameters as they read back from the stages. No stage's order changes."""
    if not (axes and (optimizer := checkpoint.optimizer)) or optimizer.is_positional:
        return checkpoint
    groups = [
        {**group, "params": joined_names(names_by_stage(layout, group["params"], axes).values())}
        for group in optimizer.param_groups
    ]
    return evolve(checkpoint, optimizer=evolve(optimizer, param_groups=groups))


def part_with(
    checkpoint: Checkpoint, names: Collection[str], keep_groups: bool = False
) -> Checkpoint:
    """What a stage saves: only `names`, in the model, the optimizer and any copy in `extra`.

    A group that this empties is left out, unless `keep_groups` is set.
    """
    keys = checkpoint.optimizer.keys if checkpoint.optimizer else []
    absent = dict.fromkeys({*checkpoint.model, *map(str, keys)}.difference(names))
    own = rename_parameters(evolve(checkpoint, layout=None, comparisons=(), aliases={}), absent)

    def held(node: Any) -> Any:
        if not isinstance(node, dict):
            return node
        return trees.like(node, [(k, held(v)) for k, v in node.items() if k not in absent])

    own = evolve(own, extra=held(dict(own.extra)))
    if not (own.optimizer and checkpoint.optimizer):
        return own
    groups = [
        {**group, "param_names": group["params"]} if "param_names" in group else group
        for group in own.optimizer.param_groups
    ]
    pairs = zip(groups, checkpoint.optimizer.param_groups, strict=True)
    stays = [bool(keep_groups or new["params"] or not old["params"]) for new, old in pairs]
    flags = iter(stays)
    members = [(at, sum(islice(flags, count)), step) for at, count, step in own.envelope.optimizers]
    return evolve(
        own,
        optimizer=evolve(own.optimizer, param_groups=list(compress(groups, stays))),
        envelope=evolve(own.envelope, optimizers=members),
    )
