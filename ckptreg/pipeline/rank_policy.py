"""What becomes of per-rank state. docs/how-to/layouts.md states the policy."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from attrs import evolve

from ckptreg.checkpoint import Checkpoint, trees
from ckptreg.checkpoint.rank_keys import RankSeries, Tree, find_series, pooled
from ckptreg.checkpoint.renaming import pruned
from ckptreg.contract import Writer
from ckptreg.errors import some
from ckptreg.layout import Layout
from ckptreg.notes import Note


def with_rank_state_fitted(
    checkpoint: Checkpoint, writer: Writer, layout: Layout, keeps_layout: bool
) -> tuple[Checkpoint, list[Note]]:
    """Give each rank of `layout` its own state, or none any. The notes say what changed."""
    can, size, notes = writer.abilities, layout.world_size, list[Note]()
    if not (can.rank_state or can.extra):
        if checkpoint.rank_state:
            notes.append(
                Note("dropped", f"{writer.name} cannot hold {_all(checkpoint.rank_state)}.")
            )
        return pruned(checkpoint, rank_state=()) if notes else checkpoint, notes

    found, (extra, *ranks) = find_series([checkpoint.extra, *checkpoint.rank_state])
    if layout.axes and not keeps_layout:
        found = [_resized(series, series.axes(layout).world_size, notes) for series in found]
    if not any(ranks):
        ranks = []
    elif not can.rank_state:
        if len(ranks) > 1:
            message = f"{writer.name} cannot hold {_all(ranks)}: only rank 0's is kept."
            notes.append(Note("dropped", f"{message} --drop rank-state leaves out all of it."))
        extra, ranks = trees.merged(extra, ranks[0]), []
    elif len(ranks) != size:
        message = f"The world size goes from {len(ranks)} to {size}, so {_all(ranks)} is rank 0's."
        notes.append(Note("warning", message))
        ranks = [ranks[0]] * size

    for series in found:
        if can.rank_state and series.axes(layout).world_size == len(series.values):
            ranks = [
                trees.merged(own, series.tree([series.number(layout, rank)]))
                for rank, own in enumerate(ranks or [{}] * size)
            ]
        else:
            extra = pooled(extra, [series])
    return evolve(checkpoint, extra=extra, rank_state=tuple(ranks)), notes


def _resized(series: RankSeries, count: int, notes: list[Note]) -> RankSeries:
    if count == len(series.values):
        return series
    message = (
        f"{series} is the state of each of {len(series.values)} ranks, and there will be {count}: "
        "every one gets rank 0's. --drop rank-state loses it altogether."
    )
    notes.append(Note("warning", message))
    return evolve(series, values=[series.values[0]] * count)


def _all(ranks: Sequence[Tree]) -> str:
    names = dict.fromkeys(name for state in ranks for name in entry_names(state))
    return f"the state of each rank ({some(names)})"


def entry_names(state: Mapping[Any, Any], path: trees.Path = ()) -> Iterator[str]:
    for key, value in state.items():
        if isinstance(value, dict) and value and not path:
            yield from entry_names(value, (key,))
        else:
            yield trees.dotted((*path, key))
