"""`--overwrite` names what goes, spares what is no checkpoint, and warns of what stays."""

import os
import socket
import stat
import struct
import uuid

import fsspec
import pytest
import torch
from safetensors.torch import save_file

import ckptreg
from ckptreg.errors import DestinationError, UnsupportedError
from tests.support.corpus import Case
from tests.support.interruptions import contents, interrupted, litter, save_source

LLAMA = Case("fairscale-llama2-mp2").entry


@pytest.fixture(autouse=True)
def source(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_source("in.pt")


@pytest.fixture(params=["local", "remote"])
def out(request, tmp_path):
    """A folder's path or URL."""
    url = f"memory://{uuid.uuid4().hex}/out"
    yield str(tmp_path / "out") if request.param == "local" else url
    if (memory := fsspec.filesystem("memory")).exists(url):
        memory.rm(url, recursive=True)


def files_of(folder):
    return fsspec.get_mapper(folder, auto_mkdir=True)


def test_the_refusal_the_dry_run_and_the_report_name_what_goes(out, cli):
    ckptreg.convert("in.pt", out, dst_fmt="dcp", layout="dp=2")
    files_of(out)["notes.txt"] = b"mine"
    command = "convert", "in.pt", out, "--to", "dcp"
    assert "to replace .metadata, __0_0.distcp and delete __1_0.distcp." in cli(*command).err
    dry = cli(*command, "--overwrite", "--dry-run")
    assert "would replace .metadata, __0_0.distcp and would delete __1_0.distcp." in dry.err
    done = cli(*command, "--overwrite", "--strict", "--json")
    assert "replaced .metadata, __0_0.distcp and deleted __1_0.distcp." in done.err
    assert done.json["replaced"] == [".metadata", "__0_0.distcp", "__1_0.distcp"]
    assert sorted(files_of(out)) == [".metadata", "__0_0.distcp", "notes.txt"]


@pytest.mark.parametrize(
    ("fmt", "name"), [("fsdp-full", "checkpoint.pt"), ("safetensors", "model.safetensors")]
)
def test_a_checkpoint_of_another_format_is_named_and_goes(out, cli, fmt, name):
    ckptreg.convert("in.pt", f"{out}/", dst_fmt=fmt)
    assert f"--overwrite to delete {name}." in cli("convert", "in.pt", out, "--to", "dcp").err
    assert ckptreg.convert("in.pt", out, dst_fmt="dcp", overwrite=True).replaced == (name,)
    assert name not in files_of(out)


@pytest.mark.parametrize("fmt", ["dcp", "fsdp-full", "safetensors"])
@pytest.mark.parametrize(
    ("name", "save"), [("train_set.pt", torch.save), ("embeddings.safetensors", save_file)]
)
def test_a_folders_only_file_of_tensors_is_no_checkpoint(out, tmp_path, fmt, name, save):
    save({"inputs": torch.ones(4)}, name)
    files_of(out)[name] = data = (tmp_path / name).read_bytes()
    for overwrite in False, True:
        with pytest.raises(DestinationError, match=f"is not a checkpoint.*{name}"):
            ckptreg.convert("in.pt", out + "/", dst_fmt=fmt, overwrite=overwrite)
    assert dict(files_of(out)) == {name: data}


def test_a_resumed_run_names_what_went():
    save_source("out.pt", start=1)
    interrupted("in.pt", "out.pt", overwrite=True)
    assert ckptreg.convert("in.pt", "out.pt", overwrite=True, resume=True).replaced == ("out.pt",)


@pytest.mark.parametrize("inside", ["", "/model.safetensors", "/other.safetensors"])
def test_an_old_config_that_stays_is_a_warning(out, inside):
    ckptreg.convert(LLAMA, out, dst_fmt="hf")
    before, options = dict(files_of(out)), {"dst_fmt": "safetensors", "overwrite": True}
    for dry_run in True, False:
        with pytest.raises(UnsupportedError, match=r"strict=True.* config\.json"):
            ckptreg.convert("in.pt", out + inside, strict=True, dry_run=dry_run, **options)
    assert dict(files_of(out)) == before
    [warning] = ckptreg.convert("in.pt", out + inside, **options).warnings
    assert "config.json" in warning


@pytest.mark.parametrize(
    "name",
    ["params.json", "adapter_config.json", "pytorch_model.bin.index.json", "tokenizer.model"],
)
def test_so_is_any_file_that_a_loader_applies(out, name):
    ckptreg.convert("in.pt", out, dst_fmt="dcp")
    files_of(out).update({name: b"{}", "train_config.json": b"{}"})
    [warning] = ckptreg.convert("in.pt", out, dst_fmt="dcp", overwrite=True).warnings
    assert f"apply them: {name}." in warning


def test_a_config_that_is_rewritten_or_the_sources_own_or_unrelated_is_no_warning(out):
    for overwrite in False, True:
        report = ckptreg.convert(LLAMA, out, dst_fmt="hf", overwrite=overwrite)
    reports = [report, ckptreg.convert(out, f"{out}/copy.safetensors", dst_fmt="safetensors")]
    reports.append(ckptreg.convert("in.pt", f"{out}/unrelated.pt"))
    assert not [text for each in reports for text in each.warnings if "would apply" in text]


def modes(folder):
    return {file.name: stat.S_IMODE(file.stat().st_mode) for file in folder.iterdir()}


def test_a_replaced_file_keeps_its_permissions(tmp_path):
    ckptreg.convert("in.pt", out := tmp_path / "out", dst_fmt="dcp")
    (out / ".metadata").chmod(0o440)
    (out / "__0_0.distcp").chmod(0o660)
    ckptreg.convert("in.pt", out, dst_fmt="dcp", overwrite=True)
    assert modes(out) == {".metadata": 0o440, "__0_0.distcp": 0o660}


def test_new_names_get_the_permissions_that_all_old_files_had(tmp_path):
    ckptreg.convert("in.pt", out := tmp_path / "out", dst_fmt="safetensors")
    (out / "model.safetensors").chmod(0o600)
    ckptreg.convert("in.pt", out, dst_fmt="dcp", layout="dp=2", overwrite=True)
    assert set(modes(out).values()) == {0o600}


def test_a_replaced_file_keeps_its_access_list():
    anyone, name = 0xFFFFFFFF, "system.posix_acl_access"
    # The owner and user 1234 may read. The group and others may not.
    entries = [(1, 6, anyone), (2, 4, 1234), (4, 0, anyone), (16, 4, anyone), (32, 0, anyone)]
    acl = struct.pack("<I", 2) + b"".join(struct.pack("<HHI", *entry) for entry in entries)
    save_source("out.pt")
    os.setxattr("out.pt", name, acl)
    ckptreg.convert("in.pt", "out.pt", overwrite=True)
    assert os.getxattr("out.pt", name) == acl


@pytest.mark.parametrize("dst", ["pipe", "socket", "link", "folder", "descriptor"])
@pytest.mark.parametrize("overwrite", [False, True])
def test_a_pipe_a_socket_or_a_stream_is_refused(tmp_path, dst, overwrite):
    os.mkdir("folder")
    os.mkfifo("pipe")
    os.mkfifo("folder/checkpoint.pt")
    os.symlink("pipe", "link")
    with socket.socket(socket.AF_UNIX) as server, open("log", "w") as log:
        server.bind("socket")
        before = contents(tmp_path), {path: path.lstat().st_ino for path in tmp_path.rglob("*")}
        dst = f"/dev/fd/{log.fileno()}" if dst == "descriptor" else dst
        with pytest.raises(DestinationError, match="is a pipe, a device or a socket"):
            ckptreg.convert("in.pt", dst, overwrite=overwrite)
    after = contents(tmp_path), {path: path.lstat().st_ino for path in tmp_path.rglob("*")}
    assert after == before
    assert not litter(tmp_path)
