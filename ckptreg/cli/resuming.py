"""What a checkpoint shows of whether training can go on from it."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from ckptreg.checkpoint import Checkpoint
from ckptreg.checkpoint.progress import SETTINGS
from ckptreg.checkpoint.unread import optimizer_places
from ckptreg.reading.accounting import missing_weights

_PARTS = {
    "scheduler": re.compile(r"sched", re.I),
    "random state": re.compile(r"(?<![a-z])rng|random_?state", re.I),
    "data position": re.compile(r"loader|sampler|train_iterator|data_?state|^data\.pt$", re.I),
}
_DEPTH = 3  # trainers keep these near the top, and a config further down has such words too


def resume_state(checkpoint: Checkpoint) -> dict[str, Any]:
    """Which parts of a run's state were found. `possible` is None if unread files may decide it."""
    states = checkpoint.extra, *checkpoint.rank_state[:1]
    keys = [key for state in states for key, value in _entries(state) if value is not None]
    optimizer = checkpoint.optimizer
    found = {
        "weights": not missing_weights(checkpoint),
        # Plain SGD has groups and no slots.
        "optimizer": bool(optimizer and (optimizer.state or optimizer.param_groups)),
    }
    unread = [] if found["optimizer"] else optimizer_places(checkpoint)
    possible = None if found["weights"] and unread else all(found.values())
    for part, pattern in _PARTS.items():
        found[part] = any(map(pattern.search, [*keys, *checkpoint.side_files]))
    return {
        "possible": possible,
        "found": [part for part in found if found[part]],
        "missing": [part for part in found if not found[part]],
        "unread": unread,
    }


def _entries(state: Mapping[Any, Any]) -> Iterator[tuple[str, Any]]:
    """The named entries near the top of the extra state, the shallowest first."""
    level = [state]
    for _ in range(_DEPTH):
        entries = [(k, v) for each in level for k, v in each.items() if isinstance(k, str)]
        yield from entries
        values = (value for key, value in entries if not SETTINGS.fullmatch(key))
        latest = (each[-1] if isinstance(each, list) and each else each for each in values)
        level = [each for each in latest if isinstance(each, Mapping)]
