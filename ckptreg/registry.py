"""Finding a format among the installed plugins, by its name, its suffix or its claim."""

import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, TypeVar

from ckptreg.contract import Reader, Writer
from ckptreg.errors import OptionError, PluginError, close_matches, folded, nearest, some
from ckptreg.format_names import OTHER_NAMES, advice_on, format_called
from ckptreg.installed import (
    BUNDLED,
    BrokenPlugin as BrokenPlugin,
    InstalledPlugins,
    Offer as Offer,
    unshadowed as unshadowed,
)

if TYPE_CHECKING:
    from ckptreg.models.architecture import Architecture
    from ckptreg.models.family import Convention

T = TypeVar("T", Reader, Writer, "Architecture", "Convention")
Claim = TypeVar("Claim")


class Registry(InstalledPlugins):
    def reader(self, name: str) -> Offer[Reader]:
        return self._find(self._readers, name, "read")

    def writer(self, name: str) -> Offer[Writer]:
        return self._find(self._writers, name, "write")

    def reader_for(self, writer: Writer) -> Offer[Reader]:
        """The reader of what `writer` writes: its own distribution's, if that has one."""
        own = {offer.full_name for offer in [*self._writers] if offer.item is writer}
        return next((o for o in [*self._readers] if o.full_name in own), None) or self.reader(
            writer.name
        )

    def writers_of(self, path: str) -> list[Offer[Writer]]:
        """The writers that have a suffix of `path`."""
        self._load_listed(lambda listing: path.lower().endswith(listing.suffixes))
        return [offer for offer in [*self._writers] if path.lower().endswith(offer.item.suffixes)]

    def writers_called(self, name: str) -> list[Offer[Writer]]:
        self._load_format(name)
        return [offer for offer in [*self._writers] if offer.item.name == name]

    def own_name(self, name: str) -> str:
        """The format that `name` means, in any letter case. A name that means none is returned."""
        own = self._names | {broken.plugin for broken in self.broken}
        alike = [each for each in own if folded(each) == folded(name)]
        if alike:
            return alike[0] if len(alike) == 1 else name
        return meant if (meant := format_called(name)) and meant in own else name

    def other_names(self, name: str) -> list[str]:
        return [other for other in OTHER_NAMES.get(name, ()) if self.own_name(other) == name]

    def knows(self, name: str) -> bool:
        return self.own_name(name) in self._names

    def hint(self, name: str) -> str:
        """A sentence for a name that is no format's."""
        own = {each for each in self._names if ":" not in each}
        others = close_matches(name, [other for each in own for other in self.other_names(each)])
        meant = self.own_name(others[0]) if others and not close_matches(name, own) else name
        return advice_on(name) or nearest(meant, own)

    @property
    def _names(self) -> set[str]:
        with self._loading:
            listed = [name for plugin in self._listed for name in self._index[plugin].formats]
            offers: list[Offer[Any]] = [*self._readers, *self._writers]
        names = {name for offer in offers for name in (offer.item.name, offer.full_name)}
        return names | {*listed, *(f"{BUNDLED}:{name}" for name in listed)}

    def _find(self, offers: list[Offer[T]], name: str, verb: str) -> Offer[T]:
        self._load_format(name := self.own_name(name))
        found = [offer for offer in offers.copy() if name in (offer.item.name, offer.full_name)]
        found = [offer for offer in found if not offer.gives_way] or found
        # A broken plugin of this name may be the one that is meant.
        is_in_doubt = any(broken.plugin == name for broken in self.broken)
        if len(found) == 1 and not (found[0].gives_way and is_in_doubt):
            return found[0]
        if len(found) > 1:
            choices = " or ".join(offer.full_name for offer in found)
            raise PluginError(f"Several plugins {verb} a format called {name!r}. Say {choices}.")
        for broken in self.broken:
            if broken.plugin == name.rpartition(":")[2]:
                raise PluginError(f"Plugin {name} of {broken.distribution}: {broken.error}")
        only = f"It can only be {'written' if verb == 'read' else 'read'}."
        hint = only if self.knows(name) else self.hint(name)
        raise OptionError(f"No plugin can {verb} a format called {name!r}. {hint}{self.caveat}")

    @property
    def caveat(self) -> str:
        """A sentence to add when a format is not found: a broken plugin may have it."""
        broken = some(plugin.plugin for plugin in self.broken)
        return f" These plugins are broken: {broken}; see `ckptreg formats`." if broken else ""

    def name_of(self, name: str, distribution: str) -> str:
        """The shortest name that selects a distribution's format."""
        self._load_format(name)
        offers: list[Offer[Any]] = [*self._readers, *self._writers]
        owners = {o.distribution for o in offers if o.item.name == name and not o.gives_way}
        return name if owners <= {distribution} else f"{distribution}:{name}"


def best_claims(claims: Sequence[tuple[Offer[T], int, Claim]]) -> list[tuple[Offer[T], Claim]]:
    """The claims with the highest score. More than one is a tie, which the user must settle.

    A third party that would win without the offers that give way also wins with them.
    """

    def best(among: Sequence[tuple[Offer[T], int, Claim]]) -> list[tuple[Offer[T], Claim]]:
        highest = max((score for _, score, _ in among), default=0)
        return [(offer, claim) for offer, score, claim in among if score == highest]

    established = best([claim for claim in claims if not claim[0].gives_way])
    return best(claims) if all(offer.is_bundled for offer, _ in established) else established


@functools.cache
def registry() -> Registry:
    """This process's registry. Plugins are imported on first use."""
    installed = Registry()
    installed.load_installed()
    return installed
