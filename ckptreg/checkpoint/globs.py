"""Matching a user's globs against names."""

import re
from collections.abc import Callable, Collection, Iterable, Iterator
from difflib import get_close_matches
from fnmatch import translate

from ckptreg.errors import OptionError, close_matches, nearest

_WORD = re.compile(r"[^./*?\[\]]+")


def has_wildcards(glob: str) -> bool:
    return bool(re.search(r"[*?\[]", glob))


def matches_of(glob: str, names: Collection[str]) -> list[str]:
    """The names that `glob` matches. A name matches itself, whatever characters it has."""
    if not has_wildcards(glob):
        return [glob] if glob in names else []
    match = re.compile(translate(glob)).match
    return [name for name in names if match(name) or name == glob]


def match_globs(globs: Iterable[str], names: Collection[str], option: str) -> set[str]:
    """The names that any glob matches. One that matches none is refused, with the nearest name."""
    found: set[str] = set()
    for glob in globs:
        if not (matches := matches_of(glob, names)):
            raise OptionError(f"{option} {glob!r} matches nothing. {suggestion(glob, names)}")
        found.update(matches)
    return found


def suggestion(glob: str, names: Collection[str]) -> str:
    """A sentence that offers a glob that matches, or else the nearest name."""
    others = respellings(glob, names, close_matches)
    matching = (other for other in others if matches_of(other, names))
    return f"Did you mean {meant!r}?" if (meant := next(matching, None)) else nearest(glob, names)


def respellings(
    glob: str,
    names: Collection[str],
    similar: Callable[[str, set[str]], list[str]] = get_close_matches,
) -> Iterator[str]:
    """The glob with one word corrected, or made wider: most misses forget that it is anchored."""
    words = {word for name in names for word in _WORD.findall(name)}
    for found in _WORD.finditer(glob):
        for word in () if found[0].isdecimal() else similar(found[0].lower(), words):
            yield glob[: found.start()] + word + glob[found.end() :]
    yield from (f"*{glob}", f"{glob}*", f"*{glob}*")
