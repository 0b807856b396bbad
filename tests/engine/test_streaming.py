"""Stored bytes are copied and cast in pieces, which may begin and end anywhere in a block."""

import zipfile

import pytest
import torch

import ckptreg
from ckptreg.engine import worker
from ckptreg.errors import DamagedError
from ckptreg.tensor import Source
from tests.support import judges
from tests.support.compare import arange, assert_same_tree

STATE = {"rows": arange(37, 101), "cube": arange(5, 7, 90), "few": arange(3), "one": arange(1)[0]}


@pytest.fixture(autouse=True)
def short_pieces(monkeypatch):
    monkeypatch.setattr(worker, "_PIECE_BYTES", 1008)
    monkeypatch.setattr(worker, "_WORTH_KEEPING", 100)
    monkeypatch.setattr(Source, "cheap_gap", 0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
def test_shards_are_cut_anew_with_sound_checksums(tmp_path, dtype):
    cast = [ckptreg.transforms.cast(dtype)]
    ckptreg.write(STATE, tmp_path / "three", "dtensor", layout="dp=3")
    ckptreg.convert(tmp_path / "three", tmp_path / "five", layout="dp=5", transforms=cast)
    ckptreg.convert(tmp_path / "five", tmp_path / "out.pt")
    for file in [tmp_path / "out.pt", *(tmp_path / "five").glob("*.pt")]:
        assert zipfile.ZipFile(file).testzip() is None
    expected = {name: tensor.to(dtype) for name, tensor in STATE.items()}
    assert_same_tree(dict(judges.load_full(tmp_path / "out.pt")), expected)


def test_a_flipped_bit_is_found_in_any_piece(tmp_path):
    torch.save(STATE, source := tmp_path / "in.pt")
    sound = source.read_bytes()
    for row in 0, 20, 36:
        at = sound.index(STATE["rows"][row].numpy().tobytes()) + 5
        source.write_bytes(sound[:at] + bytes([sound[at] ^ 1]) + sound[at + 1 :])
        with pytest.raises(DamagedError, match="is corrupt"):
            ckptreg.convert(source, tmp_path / "out.safetensors")


def test_each_overflow_counts_once_wherever_its_piece_begins(tmp_path):
    weight = torch.zeros(37, 101)
    weight.view(-1)[::252] = 1e6  # the first element of every piece
    torch.save({"w": weight}, source := tmp_path / "in.pt")
    cast = [ckptreg.transforms.cast("float16")]
    report = ckptreg.convert(source, tmp_path / "out.pt", transforms=cast)
    assert any("15 in " in note.message for note in report.notes)
    assert torch.equal(torch.load(tmp_path / "out.pt")["w"], weight.half())
