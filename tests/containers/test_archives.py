"""Archives as folders, judged by Python's tarfile and zipfile."""

import io
import tarfile
import zipfile

import pytest

from ckptreg import limits, toolkit as kit
from ckptreg.errors import DamagedError, UnsupportedError

FILES = {"./a.txt": b"first", f"./deep/{'long' * 40}.bin": bytes(range(256)) * 300}


def tar(path, files=FILES, mode="w", links=()):
    with tarfile.open(path, mode) as archive:
        for name, data in files.items():
            member = tarfile.TarInfo(name)
            member.size = len(data)
            archive.addfile(member, io.BytesIO(data))
        for name, kind, target in links:
            member = tarfile.TarInfo(name)
            member.type, member.linkname = kind, target
            archive.addfile(member)
    return path


def zipped(path, files=FILES):
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, data in files.items():
            archive.writestr(name, data)
    return path


def contents(path):
    found = {}

    def walk(entry):
        if entry.is_file():
            found["." + entry.path.removeprefix(str(path))] = entry.open().read()
        for child in entry.children():
            walk(child)
        return kit.Checkpoint()

    kit.read_archive(kit.Location.of(path), walk)
    return found


@pytest.mark.parametrize("pack", [tar, lambda path: tar(path, mode="w:gz"), zipped])
def test_members_are_read_in_place(tmp_path, pack):
    assert contents(pack(tmp_path / "x")) == FILES
    assert [path.name for path in tmp_path.iterdir()] == ["x"]


def test_a_member_that_is_not_read_is_reported(tmp_path):
    file = kit.Location.of(tar(tmp_path / "x"))
    (note,) = (
        n for n in kit.read_archive(file, lambda _: kit.Checkpoint()).notes if n.kind != "info"
    )
    assert note.kind == "dropped"
    assert "deep/long" in note.message


@pytest.mark.parametrize("pack", [tar, zipped])
@pytest.mark.parametrize("name", ["../x", "/x", "a/../../x"])
def test_a_path_that_leads_outside_is_refused(tmp_path, pack, name):
    with pytest.raises(DamagedError, match="leads outside"):
        contents(pack(tmp_path / "x", {name: b"1"}))


def test_links_stay_inside(tmp_path):
    links = [("b", tarfile.LNKTYPE, "./a.txt"), ("deep/c", tarfile.SYMTYPE, "../a.txt")]
    found = contents(tar(tmp_path / "x", links=links))
    assert found["./b"] == found["./deep/c"] == b"first"
    (tmp_path / "secret").write_text("outside")
    with pytest.raises(DamagedError, match="no file in it"):
        contents(tar(tmp_path / "x", links=[("b", tarfile.SYMTYPE, str(tmp_path / "secret"))]))


@pytest.mark.parametrize("mode", ["w", "w:gz"])
@pytest.mark.parametrize("kept", [100, 0.5, 1024])
def test_a_cut_archive_is_refused(tmp_path, mode, kept):
    data = tar(tmp_path / "x", mode=mode).read_bytes()
    size = int(len(data) * kept) if kept == 0.5 else min(kept, len(data) * 2 // 3)
    (tmp_path / "x").write_bytes(data[:size])
    with pytest.raises(DamagedError, match="cut short"):
        contents(tmp_path / "x")


def test_a_corrupt_header_is_not_taken_for_the_end(tmp_path):
    data = bytearray(tar(tmp_path / "x").read_bytes())
    data[1030] ^= 1
    (tmp_path / "x").write_bytes(data)
    with pytest.raises(DamagedError, match="corrupt header"):
        contents(tmp_path / "x")


def test_too_many_members_are_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "ARCHIVE_MEMBERS", 1)
    with pytest.raises(UnsupportedError, match="over 1 members"):
        contents(tar(tmp_path / "x"))
