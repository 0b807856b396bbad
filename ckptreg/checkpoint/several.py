"""Several optimizers of one model, such as Muon beside Adam, as one with the groups of all.

Every change of the parameters then reaches them all. Groups keep their positions through those
changes, so a count of groups for each optimizer is enough to take them apart again.
"""

from collections.abc import Iterator, Sequence

from ckptreg.checkpoint import trees
from ckptreg.checkpoint.optimizer import Optimizer

Member = tuple[trees.Path, int, bool]
"""One of the saved optimizers: its place, its number of groups, and whether those count steps."""


def chained(optimizers: Sequence[Optimizer]) -> Optimizer:
    """One optimizer with the groups of each in turn. Positions count on from one to the next."""
    parts, start = [], 0
    for each in optimizers:
        parts.append(_shifted(each, start))
        start += len(each.keys)
    state = {key: slots for part in parts for key, slots in part.state.items()}
    return Optimizer(state, [g for part in parts for g in part.param_groups], parts[0].extra)


def unchained(optimizer: Optimizer, members: Sequence[Member]) -> Iterator[Optimizer]:
    """The inverse of `chained`."""
    groups, start = list(optimizer.param_groups), 0
    for index, (_, count, _) in enumerate(members):
        own, groups = groups[:count], groups[count:]
        keys = {key for group in own for key in group["params"]}
        state = {key: slots for key, slots in optimizer.state.items() if key in keys}
        yield _shifted(Optimizer(state, own, {} if index else optimizer.extra), -start)
        start += len(keys)


def _shifted(optimizer: Optimizer, offset: int) -> Optimizer:
    return optimizer.rekeyed(lambda key: key + offset if isinstance(key, int) else key)
