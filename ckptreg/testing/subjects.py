"""Which installed formats the suite can test, and which pairs of them it takes."""

from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from itertools import product
from typing import Any, NamedTuple

from ckptreg.catalog import formats
from ckptreg.errors import CkptregError, OptionError, UnsupportedError
from ckptreg.registry import registry
from ckptreg.testing import models
from ckptreg.testing.round_trip import Output, RoundTrip, Subject
from ckptreg.testing.snapshot import Bits, Snapshot

HUBS = ("dtensor", "deepspeed")
"""One gives shards on any mesh and the state of each rank, and one flat slices with masters."""

_REGROUPS = "It builds the optimizer's groups from a real model, so it gets only a small Llama."


class Limit(NamedTuple):
    """Why a format is not given generated checkpoints."""

    reason: str
    takes_a_llama: bool = False


def pairs(names: Sequence[str], hubs: Iterable[str]) -> list[tuple[str, str]]:
    """Pair each format with each hub, in both directions, and with the next in the list.

    A conversion passes through one `Checkpoint`, so a fault lies in a reader or in a writer, and
    shows against few partners. The ring gives each format one more, at a cost that stays linear.
    """
    outward = list(product(names, hubs))
    ring = zip(names, [*names[1:], *names[:1]], strict=True)
    found = dict.fromkeys([*outward, *(pair[::-1] for pair in outward), *ring])
    return [(first, second) for first, second in found if first != second]


def limit_of(name: str) -> Limit | None:
    """Say what keeps a format from the whole suite. A format that merely fails has no limit."""
    found = formats()[name]
    if not found.writer:
        return Limit("It is read-only.")
    if not found.reader:
        return Limit("It is write-only.")
    if found.writer.abilities.adapter:
        return Limit("It needs a real model with a LoRA adapter.")
    if Subject(name).regroups:
        return Limit(_REGROUPS, True)
    return _probed(name, found.reader, found.writer)


@cache
def _probed(name: str, *plugin: object) -> Limit | None:
    """Try one weight, and then a Llama. `plugin` tells apart two that had the name in turn."""
    subject = Subject(name)
    weight = Snapshot(model={"weight": Bits.noise(subject.dtype, (2, 2), 0)})
    if not (refusal := _refusal(subject, weight)):
        return None
    if missing := _missing_package(refusal):
        return Limit(missing)
    llama = models.llama(subject.dtype)
    if _refusal(subject, llama.snapshot, llama.config):
        return Limit(f"It needs a real model of its own kind: {refusal}")
    return Limit(f"It needs a real model, so it gets only a small Llama: {refusal}", True)


def _refusal(
    subject: Subject, snapshot: Snapshot, config: Mapping[str, Any] | None = None
) -> CkptregError | None:
    """The writer's refusal, or the error of a missing package. The tests report any other."""
    output = Output(subject, as_file=bool(subject.suffixes))
    with RoundTrip.of(snapshot, config=config) as trip:
        try:
            trip.write(output)
        except CkptregError as error:
            is_refusal = isinstance(error, OptionError | UnsupportedError)
            return error if is_refusal or _missing_package(error) else None
        try:
            trip.open(output)
        except CkptregError as error:
            return error if _missing_package(error) else None
    return None


def _missing_package(error: BaseException) -> str | None:
    """The error's message, if it comes from a package that is not installed."""
    is_missing = isinstance(error, ImportError) or isinstance(error.__cause__, ModuleNotFoundError)
    return str(error) if is_missing else None


def testable_formats() -> list[str]:
    """List the installed formats that take generated checkpoints."""
    return [name for name in formats() if not limit_of(name)]


def catalog_name(name: str) -> str:
    """The name under which `formats()` lists the format that the user means."""
    if name in formats():
        return name
    try:
        offer = registry().reader(name)
    except OptionError:
        written = registry().writer(name)
        return registry().name_of(written.item.name, written.distribution)
    return registry().name_of(offer.item.name, offer.distribution)
