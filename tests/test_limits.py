"""Small files that claim too much are refused quickly, in little memory, and run nothing."""

import json
import os
import pickle
import time
import tracemalloc
import zipfile

import pytest
import torch
import zstandard
from safetensors.torch import save_file

import ckptreg
from ckptreg import limits
from ckptreg.containers.pickler import dumps
from ckptreg.containers.unpickler import loads


def zipped(folder, pickled, method=zipfile.ZIP_STORED):
    with zipfile.ZipFile(folder / "bad.pt", "w", method) as archive:
        archive.writestr("bad/data.pkl", b"\x80\x02" + pickled + b".")
    return folder / "bad.pt"


def saved(folder, tree):
    torch.save(tree, folder / "bad.pt")
    return folder / "bad.pt"


def sparse(file, size):
    os.truncate(file, size)
    return file


def with_header(folder, header, size=None):
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    (file := folder / "bad.safetensors").write_bytes(
        (size or len(text)).to_bytes(8, "little") + text
    )
    return file


def dcp(folder, change=lambda state: None):
    ckptreg.write(ckptreg.Checkpoint.from_state_dict({"w": torch.ones(2)}), folder, "dcp")
    metadata, _ = loads((folder / ".metadata").read_bytes(), "")
    change(metadata.state)
    (folder / ".metadata").write_bytes(dumps(metadata))
    return folder


def placed(folder, **place):
    return dcp(
        folder, lambda state: [p.state.update(place) for p in state["storage_data"].values()]
    )


def doubled(kind, times=60):
    node = kind([0])
    for _ in range(times):
        node = kind([node, node])
    return node


def zstd_bomb(folder):
    bomb = zstandard.compress(bytes(8 << 20))
    placed(folder, length=len(bomb), transform_descriptors=["stream.zstd/1"])
    (folder / "__0_0.distcp").write_bytes(bomb)
    return folder


def shared_paths(folder):
    metadata = pickle.loads((dcp(folder) / ".metadata").read_bytes())
    metadata.planner_data = {"w": doubled(tuple)}
    (folder / ".metadata").write_bytes(pickle.dumps(metadata))
    return folder


def many_ranks(folder):
    (dcp(folder) / "__9999999_0.distcp").touch()
    return folder


def claimed_ranks(folder):
    torch.save({}, folder / "model_world_size_9999999_rank_0.pt")
    return folder


def long_config(folder):
    save_file({"w": torch.ones(2)}, folder / "model.safetensors")
    (folder / "ckptreg.json").touch()
    return sparse(folder / "ckptreg.json", limits.TEXT_BYTES + 1).parent


def shaped(shape):
    return lambda f: with_header(f, {"w": {"dtype": "U8", "shape": shape, "data_offsets": [0, 1]}})


LIST = b"]q\x00(" + b"K\x01" * 10_000 + b"e"
CLAIMS = {
    "pickle size": (
        lambda f: sparse(dcp(f) / ".metadata", limits.PICKLE_BYTES + 1),
        "the limit is",
    ),
    "deflated pickle": (
        lambda f: zipped(f, b"]" * (8 << 20), zipfile.ZIP_DEFLATED),
        "the limit is",
    ),
    "zstd item": (zstd_bomb, "unpacks to over"),
    "header size": (lambda f: with_header(f, {}, limits.HEADER_BYTES + 1), "header of over"),
    "text size": (long_config, "too large"),
    "string size": (lambda f: zipped(f, b"\x8d" + (1 << 60).to_bytes(8, "little")), "cut short"),
    "integer size": (lambda f: saved(f, {1 << 20_000: 0}), "an integer has over"),
    "nested tuples": (lambda f: zipped(f, b")" + b"\x85" * 50_000), "nested over"),
    "nested key": (lambda f: zipped(f, b"})" + b"\x85" * 50_000 + b"Ns"), "key is too large"),
    "nested storage key": (lambda f: zipped(f, b"(NN)" + b"\x85" * 50_000 + b"NNtQ"), "not text"),
    "nested JSON": (lambda f: with_header(f, b'{"w":' + b"[" * 100_000), "RecursionError"),
    "list in itself": (lambda f: zipped(f, b"]q\x00h\x00a"), "nested over"),
    "shared lists": (lambda f: saved(f, {"x": doubled(list)}), "objects"),
    "shared in a record": (lambda f: saved(f, {"x": slice(doubled(tuple))}), "objects"),
    "shared in metadata": (shared_paths, "objects"),
    "copies": (
        lambda f: zipped(f, LIST + b"ctorch\nSize\nq\x01" + b"h\x01h\x00\x85R" * 10_000),
        "too many objects",
    ),
    "rank number": (many_ranks, "9999999_0.distcp"),
    "world size": (claimed_ranks, "9999999 ranks"),
    "tensor size": (shaped([1 << 30, 1 << 30]), "impossible shape"),
    "tensor past the end": (shaped([1 << 40]), "cut short"),
    "dims": (shaped([1] * (limits.DIMS + 1)), "impossible shape"),
    "stride 0": (lambda f: saved(f, {"w": torch.ones(1).expand(1 << 20, 1 << 20)}), "from 4 bytes"),
    "path above": (lambda f: placed(f, relative_path="../__0_0.distcp"), "outside itself"),
    "absolute path": (lambda f: placed(f, relative_path=f"{f}/__0_0.distcp"), "outside itself"),
}


@pytest.mark.parametrize("claim", CLAIMS)
def test_a_claim_past_a_limit_is_refused_quickly_in_little_memory(claim, tmp_path, cli):
    make, cause = CLAIMS[claim]
    (folder := tmp_path / "in").mkdir()
    source = make(folder)
    ckptreg.formats()  # imports are not the file's cost
    started = time.process_time()
    tracemalloc.start()
    result = cli("convert", source, tmp_path / "out", "--to", "dcp")
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert (result.code, os.listdir(tmp_path)) == (2, ["in"])
    assert cause in result.err
    assert str(folder) in result.err
    assert peak < 50 << 20
    assert time.process_time() - started < 5


def test_a_tree_with_too_many_objects_is_refused(tmp_path, monkeypatch):
    file = saved(tmp_path, {"w": torch.ones(1), "x": [slice([0] * 400) for _ in range(3)]})
    monkeypatch.setattr(limits, "TREE_NODES", 1000)
    with pytest.raises(ckptreg.CkptregError, match="over 1000 objects"):
        ckptreg.read(file)


def test_ordinary_sharing_and_broadcasting_pass(tmp_path):
    order, mask = list(range(50_000)), torch.arange(4).expand(1000, 4)
    file = saved(tmp_path, {"model": {"mask": mask}, "order": order, "again": order})
    checkpoint = ckptreg.read(file)
    assert checkpoint.extra["again"] == order
    assert torch.equal(checkpoint.model["mask"].read(), mask)


def test_a_call_in_dcp_metadata_runs_nothing(tmp_path, cli):
    class Call:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    (dcp(tmp_path / "in") / ".metadata").write_bytes(pickle.dumps(Call()))
    assert cli("convert", tmp_path / "in", tmp_path / "out").code == 2
    assert os.listdir(tmp_path) == ["in"]


@pytest.mark.parametrize("index", ["model.safetensors.index.json", "pytorch_model.bin.index.json"])
def test_an_index_cannot_name_a_file_outside_its_folder(index, tmp_path, cli):
    save_file({"w": torch.ones(2)}, tmp_path / "other")
    (folder := tmp_path / "in").mkdir()
    (folder / "config.json").write_text('{"model_type": "gpt2"}')
    (folder / index).write_text('{"weight_map": {"w": "../other"}}')
    result = cli("inspect", folder)
    assert result.code == 2
    assert "outside itself" in result.err


@pytest.mark.parametrize("name", ["../../../../up", "/up", "..", "a\0b"])
def test_a_tensor_name_cannot_put_a_file_outside_the_destination(name, tmp_path, cli):
    weight = torch.nn.Parameter(torch.ones(2))
    weight.grad, adam = torch.ones(2), torch.optim.AdamW([(name, weight)])
    adam.step()
    file = saved(tmp_path, {"model": {name: weight.data}, "optimizer": adam.state_dict()})
    result = cli("convert", file, tmp_path / "a/b/out", "--to", "deepspeed-universal")
    assert result.code == 2
    assert ascii(name)[1:-1] in result.err
    assert [path for path in tmp_path.rglob("*") if path.is_file()] == [file]


@pytest.mark.parametrize("command", ["inspect", "check", "digest", "diff", "convert"])
def test_names_stay_text(command, tmp_path, cli):
    name = '[red]\x1b[2J\x9b\u202e"\n\ud800[/]'
    file = saved(tmp_path, {"model": {name: torch.tensor([float("nan")])}, name: slice(name)})
    torch.save({"w": torch.ones(1)}, other := tmp_path / "other.pt")
    rest = {"diff": [other], "convert": [tmp_path / "out", "--to", "safetensors"]}.get(command, [])
    result = cli(command, file, *rest)
    assert all(line.isprintable() for line in (result.out + result.err).split("\n"))
    result = cli(command, file, *rest, "--json")
    assert result.json
    assert result.out.isascii()
    assert command == "convert" or json.dumps(name)[1:-1] in result.out
