"""The index of the bundled plugins agrees with them, and changes only when they are imported."""

from importlib.metadata import EntryPoint, entry_points
from pathlib import Path
from unittest import mock

import pytest

import ckptreg
from ckptreg.plugin_index import Listing, paths_at
from ckptreg.registry import Registry, registry
from ckptreg.storage.location import Location
from ckptreg_plugins.index import PLUGINS
from tests.plugins.test_inputs import SAMPLES, TRAINERS

TESTS = Path(__file__).parent


def test_each_row_lists_what_its_plugin_offers():
    installed = {point.name for point in entry_points(group="ckptreg")}
    assert installed >= PLUGINS.keys()
    for plugin, row in PLUGINS.items():
        readers, writers, conventions = (
            [offer.item for offer in offers if offer.is_bundled and offer.plugin == plugin]
            for offers in (registry().readers, registry().writers, registry().conventions)
        )
        assert Listing(**row) == Listing(
            formats=tuple(sorted({each.name for each in readers + writers})),
            signs=row["signs"] if readers else Listing().signs,
            suffixes=tuple(suffix for writer in writers for suffix in writer.suffixes),
            conventions=bool(conventions),
            is_general=any(each.is_general for each in conventions),
        )


def is_claimed(reader, location):
    try:
        return reader.detect(location) is not None
    except ckptreg.CkptregError:
        return False


@pytest.mark.slow
def test_every_reader_that_claims_a_path_is_asked_about_it(tmp_path):
    for name, sample in SAMPLES.items():
        if sample.made:
            sample.make(sample.case, tmp_path / name)
    for name, (make, _) in TRAINERS.items():
        make(tmp_path / name, name)
    roots = tmp_path, TESTS / "corpus", TESTS / "trainers/folders", TESTS / "stored"
    paths = [path for root in roots for path in root.rglob("*")]
    claimants = set()
    for path in [*paths, *{path.with_name(path.name.partition(".")[0] or "a") for path in paths}]:
        location = Location.of(path)
        asked = registry().likely_readers(paths_at(location))
        for offer in registry().readers:
            is_news = offer not in asked or offer.plugin not in claimants
            if is_news and is_claimed(offer.item, location):
                assert offer in asked, path
                claimants.add(offer.plugin)
    assert claimants >= {plugin for plugin, row in PLUGINS.items() if "signs" in row}


def test_the_order_of_offers_does_not_depend_on_what_was_asked_first():
    late = Registry()
    late.load_installed()
    assert late.knows("verl")
    assert late.writer("ckptreg:slime").item.name == "slime"
    assert [offer.item.name for offer in late.writers_of("a.GGUF")] == ["gguf"]
    assert [offer.item.name for offer in late.general_conventions] == ["flax", "neox"]
    whole = Registry()
    whole.load_installed()
    for kind in "readers", "writers", "conventions":
        assert list(map(str, getattr(late, kind))) == list(map(str, getattr(whole, kind)))


def test_an_interrupted_import_is_tried_again():
    fresh = Registry()
    fresh.load_installed()
    for ask in lambda: fresh.reader("megatron"), lambda: fresh.architectures:
        interrupted = mock.patch.object(EntryPoint, "load", side_effect=KeyboardInterrupt)
        with interrupted, pytest.raises(KeyboardInterrupt):
            ask()
    assert fresh.reader("megatron").item.name == "megatron"
    assert list(map(str, fresh.architectures)) == list(map(str, registry().architectures))
