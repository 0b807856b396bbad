"""Naming optimizer state that was saved without names, where only one naming is possible.

The state is in a known order of the parameters, less any that were frozen, and each master rounds
to its weight. So the state is matched to a subsequence of the candidates.
"""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

Cursor = TypeVar("Cursor")
State = dict[str, dict[str, Any]]
"""Each parameter's optimizer slots, by name."""


class UnnamedError(Exception):
    """The optimizer's state cannot be assigned to parameters. The weights are still usable."""


class StrayMasterError(UnnamedError):
    """One weight's master does not round to it, though others round to theirs."""

    def __init__(self, name: str, bucket: str | None = None, offset: int = 0) -> None:
        super().__init__(f"the master of {name} does not round to it")
        self.name, self.bucket, self.offset = name, bucket, offset


def only_match(
    candidates: Sequence[str],
    start: Cursor,
    take: Callable[[Cursor, str], Cursor | None],
    describe: Callable[[Cursor], str | None],
) -> dict[str, Cursor]:
    """Map each name that has state to the cursor just after that state. Refuse an ambiguity.

    `take` moves the cursor past a name's state, if that comes next. `describe` says what comes
    next, and is None at the end.
    """
    matched: dict[str, Cursor] = {}
    cursor, previous = start, None
    for name in candidates:
        if describe(cursor) and (after := take(cursor, name)) is not None:
            previous, cursor, matched[name] = (cursor, name), after, after
        elif previous and take(previous[0], name) is not None:
            # Taking the earliest name finds a match if there is one. Any other would show here.
            raise UnnamedError(f"{describe(previous[0])} fits both {previous[1]} and {name}")
    if left := describe(cursor):
        raise UnnamedError(f"{left} is not the master of any weight that could come next")
    return matched
