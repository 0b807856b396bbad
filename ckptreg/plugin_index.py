"""What the registry knows of a bundled plugin before it imports that plugin."""

import re
from collections.abc import Iterable
from typing import NamedTuple

from ckptreg.storage.location import Location


class Listing(NamedTuple):
    """One plugin's row in the index."""

    formats: tuple[str, ...] = ()
    signs: str = "(?!)"
    """A regular expression that is found in `paths_at` of every location that its readers claim."""
    suffixes: tuple[str, ...] = ()
    """Those of its writers."""
    conventions: bool = False
    is_general: bool = False
    """Whether one of its conventions is general."""

    def may_claim(self, paths: Iterable[str]) -> bool:
        return any(map(re.compile(self.signs, re.I | re.S).search, paths))


def paths_at(location: Location) -> list[str]:
    """Return `name/` and each `name/entry` for a folder, and only the name for anything else."""
    if not location.is_dir():
        return [location.name]
    return [f"{location.name}/{entry}" for entry in ("", *location.store.names(location.path))]
