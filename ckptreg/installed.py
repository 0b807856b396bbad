"""Loading the installed plugins, and keeping what they offer."""

import functools
import math
import threading
from bisect import insort
from collections.abc import Callable, Sequence
from importlib import metadata
from operator import attrgetter
from typing import TYPE_CHECKING, Any, Generic, TypeVar, get_type_hints

import attrs
import pluggy

from ckptreg import hookspecs
from ckptreg.contract import API_VERSION, Abilities, Reader, Writer
from ckptreg.errors import PluginError
from ckptreg.plugin_index import Listing

if TYPE_CHECKING:
    from ckptreg.models.architecture import Architecture
    from ckptreg.models.family import Convention

T = TypeVar("T", Reader, Writer, "Architecture", "Convention")

BUNDLED = "ckptreg"
# The formats and families of the first release. This set never grows: see `Offer.gives_way`.
_FIRST_RELEASE = (
    *("dcp", "deepspeed", "deepspeed-universal", "dtensor", "fairscale", "fsdp-full", "hf"),
    *("megatron", "metaseq", "safetensors", "sharded-tensor", "llama", "mixtral", "opt"),
)


@attrs.frozen
class Offer(Generic[T]):
    """A reader, writer, architecture or convention, and who provides it."""

    item: T
    plugin: str
    distribution: str

    @property
    def full_name(self) -> str:
        return f"{self.distribution}:{self.item.name}"

    @property
    def is_bundled(self) -> bool:
        return self.distribution == BUNDLED

    @property
    def gives_way(self) -> bool:
        """Whether a third party's offer wins over this one, so that no release displaces it."""
        return self.is_bundled and self.item.name not in _FIRST_RELEASE

    def __str__(self) -> str:
        return f"{self.item.name!r} (plugin {self.plugin} of {self.distribution})"


@attrs.frozen
class BrokenPlugin:
    plugin: str
    distribution: str
    error: str


class InstalledPlugins:
    """A bundled plugin that the index lists is imported once a question may concern it.

    Another thread may cause that at any time, so the lists of offers are searched as copies.
    """

    def __init__(self) -> None:
        self._manager = pluggy.PluginManager("ckptreg")
        self._manager.add_hookspecs(hookspecs)
        self._readers: list[Offer[Reader]] = []
        self._writers: list[Offer[Writer]] = []
        self._architectures: list[Offer[Architecture]] = []
        self._conventions: list[Offer[Convention]] = []
        self._index: dict[str, Listing] = {}
        self._listed: dict[str, metadata.EntryPoint] = {}
        """The plugins of the index that are not imported yet."""
        self._models: dict[int, metadata.EntryPoint] = {}
        """Those of the group for models."""
        self._places: dict[tuple[str, str], int] = {}
        """Each plugin's place among the offers, which must not depend on when it is imported."""
        self._dist_name = functools.cache(attrgetter("name"))  # each call parses its metadata
        self._loading = threading.RLock()
        self.broken: list[BrokenPlugin] = []
        self._known_trainers: tuple[list[Offer[Convention]], list[Convention]] = [], []

    @property
    def readers(self) -> list[Offer[Reader]]:
        self._load_listed(lambda listing: listing.formats)
        return [*self._readers]

    @property
    def writers(self) -> list[Offer[Writer]]:
        self._load_listed(lambda listing: listing.formats)
        return [*self._writers]

    @property
    def architectures(self) -> "list[Offer[Architecture]]":
        self.load_models()
        return self._architectures

    @property
    def conventions(self) -> "list[Offer[Convention]]":
        self.load_models()
        return self._conventions

    @property
    def general_conventions(self) -> "list[Offer[Convention]]":
        """Those that rename any model. They are known without loading the group for models."""
        self._load_listed(lambda listing: listing.is_general)
        return [offer for offer in unshadowed([*self._conventions]) if offer.item.is_general]

    def likely_readers(self, paths: Sequence[str]) -> list[Offer[Reader]]:
        """The readers, less the bundled ones whose signs are in none of these paths."""
        is_likely = functools.cache(lambda listing: listing.may_claim(paths))
        self._load_listed(is_likely)
        unlikely = {name for name, listing in self._index.items() if not is_likely(listing)}
        return [o for o in [*self._readers] if not (o.is_bundled and o.plugin in unlikely)]

    def load_installed(self) -> None:
        """Load the plugins, except the listed ones and those of the group for models."""
        points = metadata.entry_points()
        models = sorted(points.select(group="ckptreg.models"), key=attrgetter("value"))
        self._models = dict(enumerate(models))
        for point in points.select(group="ckptreg.index"):
            if self._key(point)[0] == BUNDLED:
                self._index = {name: Listing(**row) for name, row in point.load().items()}
        for point in sorted(points.select(group="ckptreg"), key=attrgetter("value")):
            self._places[key := self._key(point)] = len(self._places)
            if key[0] == BUNDLED and point.name in self._index:
                self._listed[point.name] = point
            else:
                self._load(point)

    def load_models(self) -> None:
        with self._loading:
            if self._models:
                self._load_listed(lambda listing: listing.conventions)
                self._load_from(self._models, list(self._models))

    def _load_listed(self, is_needed: Callable[[Listing], object]) -> None:
        with self._loading:
            self._load_from(self._listed, [k for k in self._listed if is_needed(self._index[k])])

    def _load_from(self, pending: dict[Any, metadata.EntryPoint], keys: list[Any]) -> None:
        for key in filter(pending.__contains__, keys):  # a plugin may have loaded another
            point = pending.pop(key)
            try:
                self._load(point)
            except BaseException:  # after Ctrl-C in a notebook, the next call must try again
                pending[key] = point
                raise

    def _load_format(self, name: str) -> None:
        self._load_listed(lambda listing: name.rpartition(":")[2] in listing.formats)

    def _load(self, point: metadata.EntryPoint) -> None:
        # pluggy's own loader stops at a plugin that fails, and skips a repeated name in silence.
        distribution, name = self._key(point)
        try:
            self.add(point.load(), name, distribution)
        except (Exception, SystemExit) as error:
            self.broken.append(BrokenPlugin(name, distribution, _describe(error)))

    def _key(self, point: metadata.EntryPoint) -> tuple[str, str]:
        return self._dist_name(point.dist) if point.dist else point.module, point.name

    def _place(self, offer: Offer[Any]) -> float:
        return self._places.get((offer.distribution, offer.plugin), math.inf)

    def add(self, plugin: object, name: str, distribution: str) -> Callable[[], None]:
        """Register all of a plugin or, if any part is faulty, none. Returns the undo."""
        if type(needed := getattr(plugin, "CKPTREG_API", API_VERSION)) is not int:
            raise PluginError(f"Plugin {name} is faulty: CKPTREG_API is {needed!r}, no integer.")
        if needed > API_VERSION:
            raise PluginError(
                f"Plugin {name} needs plugin API {needed}; this ckptreg has {API_VERSION}. "
                "Upgrade ckptreg."
            )
        if self._manager.is_registered(plugin):
            raise PluginError(f"Plugin {name} is registered already.")
        tables: dict[str, list[Any]] = {
            "ckptreg_readers": self._readers,
            "ckptreg_writers": self._writers,
            "ckptreg_architectures": self._architectures,
            "ckptreg_conventions": self._conventions,
        }
        added: list[tuple[list[Any], Any]] = []

        def remove() -> None:
            while added:
                table, offer = added.pop()
                table.remove(offer)
            if self._manager.is_registered(plugin):
                self._manager.unregister(plugin)

        try:
            others = self._manager.get_plugins()
            self._manager.register(plugin, f"{distribution}:{name}:{id(plugin)}")
            self._manager.check_pending()
            for hook, table in tables.items():
                for items in self._manager.subset_hook_caller(hook, others)():
                    for item in items:
                        offer = Offer(_checked(item, _item_class(hook)), name, distribution)
                        if any(offer.full_name == other.full_name for other in table):
                            raise ValueError(f"{distribution} offers {item.name!r} twice")
                        if table is self._architectures and _is_family(item):
                            item.trainers = self._trainers
                        insort(table, offer, key=self._place)
                        added.append((table, offer))
            if not self._manager.get_hookcallers(plugin):
                raise TypeError("it has no hook marked with @hookimpl")
        except BaseException as error:
            remove()
            if not isinstance(error, Exception):
                raise
            raise PluginError(f"Plugin {name} is faulty: {_describe(error)}") from error
        return remove

    def _trainers(self) -> "list[Convention]":
        """The conventions in force. Families ask once for each tensor, so the answer is kept."""
        if self._known_trainers[0] != self.conventions:
            items = [offer.item for offer in unshadowed(self.conventions)]
            self._known_trainers = [*self.conventions], items
        return self._known_trainers[1]


def unshadowed(offers: Sequence[Offer[T]]) -> list[Offer[T]]:
    """The offers that take part in detection: all but those that gave their name to another."""
    taken = {offer.item.name for offer in offers if not offer.gives_way}
    return [offer for offer in offers if not (offer.gives_way and offer.item.name in taken)]


def _item_class(hook: str) -> type:
    """The class of a hook's items. Most jobs never ask for a model's, so those are put off."""
    if hook in ("ckptreg_readers", "ckptreg_writers"):
        return Reader if hook == "ckptreg_readers" else Writer
    from ckptreg.models.architecture import Architecture
    from ckptreg.models.family import Convention

    return Architecture if hook == "ckptreg_architectures" else Convention


def _is_family(item: object) -> bool:
    from ckptreg.models.family import Family

    return isinstance(item, Family)


def _checked(item: Any, kind: type) -> Any:
    if not isinstance(item, kind):
        raise TypeError(f"{item!r} is not an instance of {kind.__name__}")
    if not isinstance(getattr(item, "name", None), str):
        raise TypeError(f"{type(item).__name__} has no name")
    if isinstance(item, Writer) and not isinstance(item.abilities, Abilities):
        raise TypeError(f"{type(item).__name__}.abilities is not an Abilities")
    if isinstance(item, Reader | Writer):
        if not attrs.has(item.Options):
            raise TypeError(f"{type(item).__name__}.Options is not an attrs class")
        get_type_hints(item.Options)  # or else listing the formats would fail for them all
    return item


def _describe(error: BaseException) -> str:
    return str(error) if isinstance(error, PluginError) else f"{type(error).__name__}: {error}"
