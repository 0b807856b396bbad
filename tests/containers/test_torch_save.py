"""Our torch.save reader and writer, each against torch's own."""

import argparse
import collections
import subprocess
import sys
import types
import zipfile

import numpy as np
import pytest
import torch

import ckptreg
from ckptreg.containers.zip import ZipArchive
from ckptreg.storage.location import Location
from ckptreg.tensor.dtypes import DTYPES
from tests.support import judges
from tests.support.compare import arange, assert_same_tree


def rewritten(tmp_path, state, **save_options):
    torch.save(state, tmp_path / "in.pt", **save_options)
    return ckptreg.convert(tmp_path / "in.pt", tmp_path / "out.pt")


def rezip(path, compression=zipfile.ZIP_STORED, change=lambda name, data: data):
    with zipfile.ZipFile(path) as archive:
        records = {name: archive.read(name) for name in archive.namelist()}
    with zipfile.ZipFile(path, "w", compression) as archive:
        for name in sorted(records):
            with archive.open(name, "w", force_zip64=True) as record:
                record.write(change(name, records[name]))


def views():
    base, waves = arange(6, 8), torch.complex(arange(2, 3), -arange(2, 3))
    return {
        "transposed": base[1:, 2:].t(),
        "gaps": base[::2, ::3],
        "scalar": base[3, 4],
        "expanded": base[0].expand(3, 8),
        "empty": base[:0],
        "conjugate": waves.conj(),
        "negated": waves.clone().conj().imag,
    }


@pytest.mark.parametrize("name", DTYPES)
def test_every_dense_dtype_keeps_its_bits(name, tmp_path):
    raw = torch.randint(0, 2 if name == "bool" else 256, (3, 32), dtype=torch.uint8)
    rewritten(tmp_path, {"w": raw.view(getattr(torch, name))[1:]})
    for loaded in (
        judges.load_full(tmp_path / "out.pt"),
        ckptreg.read(tmp_path / "in.pt").to_state_dict(),
    ):
        assert loaded["w"].dtype == getattr(torch, name)
        assert torch.equal(loaded["w"].view(torch.uint8), raw[1:])


def test_many_tensors_of_one_shape_keep_their_own_values_and_kinds(tmp_path):
    kinds = (
        torch.clone,
        torch.nn.Parameter,
        lambda values: torch.nn.Parameter(values, requires_grad=False),
        lambda values: values.to(torch.uint16),
    )
    state = {f"w{n}": kinds[n % 4](arange(2, 3) + n) for n in range(300)}
    rewritten(tmp_path, state | {"tied": state["w296"]})
    loaded = torch.load(tmp_path / "out.pt", weights_only=True)
    assert loaded.pop("tied").data_ptr() == loaded["w296"].data_ptr()
    assert_same_tree(loaded, state)
    for name, tensor in state.items():
        assert (type(loaded[name]), loaded[name].requires_grad) == (
            type(tensor),
            tensor.requires_grad,
        )


@pytest.mark.parametrize("protocol", [1, 2, 3, 4, 5])
@pytest.mark.parametrize("zipped", [True, False])
def test_views_have_the_right_values(protocol, zipped, tmp_path):
    rewritten(tmp_path, views(), pickle_protocol=protocol, _use_new_zipfile_serialization=zipped)
    assert_same_tree(judges.load_full(tmp_path / "out.pt"), views())


@pytest.mark.parametrize("compression", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
def test_a_rezipped_file_is_read_in_small_blocks(compression, tmp_path):
    state = {**views(), "large": arange(700, 500), "columns": arange(300, 200).t()}
    torch.save(state, tmp_path / "in.pt")
    rezip(tmp_path / "in.pt", compression)
    ckptreg.convert(tmp_path / "in.pt", tmp_path / "out.pt", max_memory="1M")
    assert_same_tree(judges.load_full(tmp_path / "out.pt"), state)


def test_big_endian_data_is_swapped(tmp_path):
    def swap(name, data):
        if "/data/" in name:
            return np.frombuffer(data, "<u4").byteswap().tobytes()
        return b"big" if name.endswith("byteorder") else data

    torch.save(views(), tmp_path / "in.pt")
    rezip(tmp_path / "in.pt", change=swap)
    assert_same_tree(torch.load(tmp_path / "in.pt"), views())
    assert_same_tree(ckptreg.read(tmp_path / "in.pt").to_state_dict(), views())


def test_a_legacy_pickle_may_be_longer_than_the_first_guess(tmp_path):
    state = {"w": arange(3), "log": "x" * 3_000_000}
    rewritten(tmp_path, state, _use_new_zipfile_serialization=False)
    assert_same_tree(judges.load_full(tmp_path / "out.pt"), state)


def test_output_is_aligned_and_has_true_crcs(tmp_path):
    rewritten(tmp_path, {**views(), "odd": arange(3, dtype=torch.int8)})
    assert zipfile.ZipFile(tmp_path / "out.pt").testzip() is None
    archive = ZipArchive(Location.of(tmp_path / "out.pt").open())
    assert {archive.open(name).offset % 64 for name in archive.names} == {0}


def test_only_identical_views_are_ties(tmp_path):
    weight = arange(4, 4)
    state = {"a": weight, "b": weight.detach(), "equal": weight.clone(), "part": weight[:2]}
    assert rewritten(tmp_path, state).aliases == {"b": "a"}
    loaded = torch.load(tmp_path / "out.pt")
    assert loaded["a"].data_ptr() == loaded["b"].data_ptr() != loaded["equal"].data_ptr()


@pytest.mark.parametrize("protocol", [1, 2, 4])
def test_plain_values_load_with_weights_only(protocol, tmp_path):
    extra = {
        "numbers": [0, 255, 256, -1, 2**31, -(2**70), 1.5, float("inf"), 2j, True, None],
        "text": ["", "é\n\ud800", b"", b"\x00\xff", bytearray(b"ab")],
        "containers": [(), [], {}, {1, 2}, (1, 2, 3, 4), {3: 4, (5, "a"): 6}],
        "torch": [torch.Size([2, 3]), torch.bfloat16, torch.device("cuda", 1)],
        "milestones": collections.Counter([3, 3, 9]),
    }
    state = {"model": {"w": torch.nn.Parameter(arange(2))}, **extra}
    assert not rewritten(tmp_path, state, pickle_protocol=protocol).notes
    for loaded in (
        judges.load_full(tmp_path / "out.pt"),
        ckptreg.read(tmp_path / "in.pt").to_state_dict(),
    ):
        assert_same_tree(loaded, state)
        assert type(loaded["milestones"]) is collections.Counter
        assert type(loaded["model"]["w"]) is torch.nn.Parameter


@pytest.mark.parametrize("via", ["fsdp-full", "dcp", "safetensors"])
@pytest.mark.parametrize("protocol", [1, 2, 4])
def test_foreign_objects_are_written_back_as_they_were(via, protocol, tmp_path):
    args = argparse.Namespace(rng=np.arange(3), counts=collections.defaultdict(int, a=1))
    args.itself, args.mask, args.queue = args, arange(2, 2).t(), collections.deque([1, 2], 5)
    torch.save(
        {"model": {"w": arange(2)}, "args": args}, tmp_path / "in.pt", pickle_protocol=protocol
    )
    report = ckptreg.convert(tmp_path / "in.pt", tmp_path / "between", dst_fmt=via)
    assert "argparse.Namespace" in report.notes[0].message
    ckptreg.convert(tmp_path / "between", tmp_path / "out.pt", dst_fmt="fsdp-full")
    loaded = torch.load(tmp_path / "out.pt", weights_only=False)["args"]
    assert loaded.itself is loaded
    assert (loaded.rng.tolist(), loaded.counts["new"], loaded.queue.maxlen) == ([0, 1, 2], 0, 5)
    assert_same_tree(loaded.mask, args.mask)


def test_an_object_of_an_absent_module_stays_inert(tmp_path, monkeypatch):
    module = types.ModuleType("not_installed")
    module.Config = type("Config", (), {"__module__": "not_installed"})
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "not_installed", module)
        torch.save({"model": {"w": arange(4)}, "cfg": module.Config()}, tmp_path / "in.pt")
    (tmp_path / "not_installed.py").write_text("raise SystemExit('imported')")
    monkeypatch.syspath_prepend(tmp_path)
    report = ckptreg.convert(tmp_path / "in.pt", tmp_path / "out.pt")
    assert "not_installed.Config" in report.notes[0].message
    assert_same_tree(ckptreg.read(tmp_path / "out.pt").model["w"].read(), arange(4))
    assert "not_installed" not in sys.modules


def test_a_pickled_call_is_not_made(tmp_path):
    class Opens:
        def __reduce__(self):
            return open, (str(tmp_path / "made"), "w")

    rewritten(tmp_path, {"w": arange(1), "object": Opens()})
    ckptreg.read(tmp_path / "out.pt").to_state_dict()
    assert not (tmp_path / "made").exists()


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("kind", "make"),
    [
        ("sparse", lambda: arange(2, 2).to_sparse()),
        ("sparse", lambda: arange(2, 2).to_sparse_csr()),
        ("quantized", lambda: torch.quantize_per_tensor(arange(2), 0.1, 0, torch.qint8)),
        ("meta", lambda: torch.empty(2, device="meta")),
    ],
)
def test_tensors_that_are_not_dense_are_refused(kind, make, tmp_path):
    with pytest.raises(ckptreg.CkptregError, match=f"in.pt holds a {kind} tensor"):
        rewritten(tmp_path, {"w": make()})
    with pytest.raises(ckptreg.CkptregError, match=f"(?i){kind}"):
        ckptreg.Checkpoint.from_state_dict({"w": make()})


def test_a_record_shorter_than_its_tensor_is_refused(tmp_path):
    torch.save({"w": arange(8)}, tmp_path / "in.pt")
    rezip(tmp_path / "in.pt", change=lambda name, data: data[:-4] if "/data/" in name else data)
    with pytest.raises(ckptreg.CkptregError, match=r"in.pt \(record .*\) is cut short"):
        ckptreg.read(tmp_path / "in.pt")


def test_moving_bytes_does_not_import_torch(tmp_path):
    torch.save(views(), tmp_path / "in.pt")
    program = """if True:
        import sys
        from ckptreg.cli.main import main
        for command in ["formats", "inspect in.pt", "convert in.pt a --to dcp --layout dp=2",
                        "convert a b --to safetensors", "convert b out.pt --to fsdp-full"]:
            assert main(command.split()) == 0
        assert "torch" not in sys.modules"""
    subprocess.run([sys.executable, "-c", program], cwd=tmp_path, check=True)
    assert_same_tree(judges.load_full(tmp_path / "out.pt"), views())
