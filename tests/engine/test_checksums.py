"""A flipped bit in the source does not come out under a fresh, valid checksum."""

import zipfile

import attrs
import pytest
import torch
import torch.distributed.checkpoint as dcp

import ckptreg
from ckptreg.errors import DamagedError
from tests.support.compare import arange, assert_same_tree
from tests.support.interruptions import SMALL_BLOCKS, counting_reads, interrupted, litter

ROWS = 128
WEIGHT = arange(ROWS, 256)


def flip(path, row):
    """Flip one bit in a row of the weight, wherever the file has it."""
    data = bytearray(path.read_bytes())
    data[data.index(WEIGHT[row].numpy().tobytes()) + 5] ^= 1
    path.write_bytes(data)


def refused(source, *arguments, **options):
    out = source.parent / "out"
    with pytest.raises(DamagedError, match=rf"{source.name}.* is corrupt"):
        ckptreg.convert(source, out, None, *arguments, **options)
    assert not out.exists()
    assert not litter(source.parent)


VIEWS = {
    "whole": {"w": WEIGHT},
    "transposed": {"w": WEIGHT.T},
    "parts of one storage": {"a": WEIGHT[:50], "b": WEIGHT[50:]},
    "parts with padding": {"a": WEIGHT[:50], "b": WEIGHT[51:-2]},
    "overlapping parts": {"a": WEIGHT[:70], "b": WEIGHT[33:]},
    "columns": {"a": WEIGHT[:, :100], "b": WEIGHT[:, 100:]},
}


@pytest.mark.parametrize("budget", [{}, SMALL_BLOCKS], ids=["one read", "many reads"])
@pytest.mark.parametrize("views", VIEWS)
@pytest.mark.slow
def test_a_record_is_checked_however_it_is_read(tmp_path, views, budget):
    source = tmp_path / "in.pt"
    for row in 0, 60, ROWS - 3:
        torch.save(VIEWS[views], source)
        ckptreg.convert(source, tmp_path / f"sound{row}", None, "dcp", layout="dp=3", **budget)
        flip(source, row)
        refused(source, "dcp", layout="dp=3", **budget)
        refused(source, "safetensors", **budget)


def test_a_cast_does_not_hide_it(tmp_path):
    def cast(checkpoint):
        return attrs.evolve(checkpoint, model={"w": checkpoint.model["w"].cast("bfloat16")})

    torch.save({"w": WEIGHT}, tmp_path / "in.pt")
    flip(tmp_path / "in.pt", 9)
    refused(tmp_path / "in.pt", transforms=[cast], **SMALL_BLOCKS)


@pytest.mark.parametrize("rows", [4, ROWS], ids=["small item", "large item"])
def test_dcp_items_are_checked(tmp_path, rows):
    with pytest.warns(UserWarning, match="single process"):
        dcp.save({"w": WEIGHT[:rows].clone()}, checkpoint_id=tmp_path / "in")
    flip(tmp_path / "in" / "__0_0.distcp", 2)
    refused(tmp_path / "in", "fsdp-full", **SMALL_BLOCKS)


def test_a_deflated_record_is_checked(tmp_path):
    torch.save({"w": WEIGHT}, tmp_path / "stored.pt")
    with (
        zipfile.ZipFile(tmp_path / "stored.pt") as stored,
        zipfile.ZipFile(tmp_path / "in.pt", "w", zipfile.ZIP_DEFLATED, compresslevel=0) as packed,
    ):
        for name in stored.namelist():
            packed.writestr(name, stored.read(name))
    ckptreg.convert(tmp_path / "in.pt", tmp_path / "sound", **SMALL_BLOCKS)
    flip(tmp_path / "in.pt", 2)
    refused(tmp_path / "in.pt", **SMALL_BLOCKS)


@pytest.mark.parametrize("views", ["whole", "parts with padding", "overlapping parts"])
@pytest.mark.parametrize("at", [0.4, 0.97])
def test_an_interruption_does_not_hide_it(tmp_path, views, at):
    torch.save(VIEWS[views], source := tmp_path / "in.pt")
    flip(source, 1)
    interrupted(source, tmp_path / "out", None, "safetensors", at=0.9 if views == "whole" else at)
    refused(source, "safetensors", resume=True)


def test_a_checksum_of_zero_means_none(tmp_path):
    torch.serialization.set_crc32_options(False)
    try:
        torch.save({"w": WEIGHT}, tmp_path / "in.pt")
    finally:
        torch.serialization.set_crc32_options(True)
    ckptreg.convert(tmp_path / "in.pt", tmp_path / "out.pt", **SMALL_BLOCKS)
    assert torch.load(tmp_path / "out.pt")["w"].equal(WEIGHT)
    assert zipfile.ZipFile(tmp_path / "out.pt").testzip() is None


def test_a_small_part_does_not_cost_the_whole_record(tmp_path):
    torch.save({"w": WEIGHT[:8]}, tmp_path / "in.pt")
    checkpoint = ckptreg.read(tmp_path / "in.pt")
    with counting_reads() as sizes:
        ckptreg.write(checkpoint, tmp_path / "out.pt")
    assert sum(sizes) < 2 * WEIGHT[:8].nbytes


@pytest.mark.parametrize("layout", ["dp=1", "dp=3", "dp=2,tp=2"])
@pytest.mark.parametrize("budget", ["256M", "4M"])
def test_sums_that_are_reused_from_reading_are_true(tmp_path, layout, budget):
    """Tensors of one size follow each other through one buffer, as read and as rearranged."""
    weights = {f"w{n}": arange(512, 512) * n for n in range(1, 4)}
    state = {**weights, "t": weights["w1"].T, "last": -weights["w1"]}
    torch.save(state, tmp_path / "in.pt")
    run = {"max_memory": budget, "jobs": 1, "rules": {"*": {"tp": 1}}}
    ckptreg.convert(tmp_path / "in.pt", tmp_path / "dcp", None, "dcp", layout=layout, **run)
    ckptreg.convert(tmp_path / "dcp", tmp_path / "out.pt", None, "fsdp-full", **run)
    assert zipfile.ZipFile(tmp_path / "out.pt").testzip() is None
    assert_same_tree(torch.load(tmp_path / "out.pt"), state)
