"""What a destination refuses, and what it leaves alone."""

import errno
import fcntl
import os
import shutil

import pytest

import ckptreg
from ckptreg import toolkit as kit
from ckptreg.errors import DamagedError, DestinationError
from ckptreg.storage.system import is_mount_point
from tests.support.compare import assert_same_tree
from tests.support.corpus import Case
from tests.support.interruptions import SMALL_BLOCKS, contents, litter, save_source
from tests.support.judges import load_dcp, load_full


@pytest.fixture
def source(tmp_path):
    save_source(tmp_path / "in.pt")
    return tmp_path / "in.pt"


def refused(home, match, *arguments, **options):
    before = contents(home), sorted(home.rglob("*"))
    for dry_run in True, False:
        with pytest.raises(DestinationError, match=match):
            ckptreg.convert(*arguments, dry_run=dry_run, **options)
    assert (contents(home), sorted(home.rglob("*"))) == before


@pytest.mark.parametrize("fmt", ["dcp", "fsdp-full"])
def test_replacing_needs_consent(tmp_path, source, fmt):
    ckptreg.convert(source, tmp_path / "out", dst_fmt=fmt)
    refused(tmp_path, "overwrite=True", source, tmp_path / "out", dst_fmt=fmt)
    refused(tmp_path, "overwrite=True", source, tmp_path / "out", dst_fmt=fmt, resume=True)


@pytest.mark.parametrize("fmt", ["dcp", "safetensors", "fsdp-full"])
def test_a_folder_that_is_no_checkpoint_is_not_overwritten(tmp_path, source, fmt):
    (tmp_path / "papers").mkdir()
    (tmp_path / "papers" / "thesis.tex").write_text("years of work")
    refused(tmp_path, "not a checkpoint", source, tmp_path / "papers", None, fmt, overwrite=True)


def test_the_source_and_its_parents_are_not_overwritten(tmp_path, source):
    run = tmp_path / "runs" / "run"
    ckptreg.convert(source, run, dst_fmt="dcp")
    ckptreg.convert(source, run / "step", dst_fmt="dcp")
    (tmp_path / "link").symlink_to(run / "step")
    for dst in run / "step", tmp_path / "link", run / "step" / ".." / "step", run, run.parent:
        for fmt in "dcp", "safetensors":
            refused(tmp_path, "source", run / "step", dst, None, fmt, overwrite=True)
    (tmp_path / "alias.pt").symlink_to(source)
    for path in source, tmp_path / "alias.pt":
        refused(tmp_path, "source's own", path, source, overwrite=True)
        refused(tmp_path, "source's own", ckptreg.read(path), source, overwrite=True)


@pytest.mark.parametrize("fmt", ["metaseq", "deepspeed", "megatron"])
def test_a_format_that_shares_its_folder_spares_a_neighbour_of_another_format(tmp_path, fmt):
    run, source = tmp_path / "run", Case("dcp-fsdp2-world3").entry
    ckptreg.convert(source, run / "best.pt", dst_fmt="fsdp-full")
    before = (run / "best.pt").read_bytes()
    ckptreg.convert(source, run, dst_fmt=fmt, overwrite=True)
    assert (run / "best.pt").read_bytes() == before
    assert ckptreg.read(run).origin.format == fmt


@pytest.mark.parametrize("tag", ["early", "late"])
def test_a_universal_checkpoint_in_its_runs_folder_spares_every_tag(tmp_path, tag):
    for each in "early", "late":
        ckptreg.write(Case("deepspeed-zero2-bf16-w3").entry, tmp_path, tag=each, overwrite=True)
    before = contents(tmp_path)
    saved = ckptreg.read(tmp_path, tag=tag)
    ckptreg.write(saved, tmp_path, "deepspeed-universal", tag="whole", overwrite=True)
    assert before.items() < contents(tmp_path).items()


def test_a_link_is_replaced_and_its_file_stays(tmp_path, source):
    (tmp_path / "blob").write_bytes(b"shared with others")
    (tmp_path / "out.pt").symlink_to("blob")
    ckptreg.convert(source, tmp_path / "out.pt", overwrite=True)
    assert (tmp_path / "blob").read_bytes() == b"shared with others"
    assert_same_tree(load_full(tmp_path / "out.pt"), load_full(source))


def test_a_damaged_checkpoint_may_be_overwritten(tmp_path, source):
    ckptreg.convert(source, out := tmp_path / "out", dst_fmt="dcp", layout="dp=4")
    (out / ".metadata").unlink()
    out.chmod(0o750)
    report = ckptreg.convert(source, out, dst_fmt="dcp", overwrite=True)
    assert contents(out).keys() == report.files.keys()
    assert out.stat().st_mode & 0o777 == 0o750


def test_so_may_one_whose_writer_does_not_say_what_it_replaces(tmp_path, source):
    class Writer(kit.Writer):
        name = "bare"

        def plan(self, checkpoint, target):
            return kit.Plan([kit.PlannedFile("a.bare", [checkpoint.model["a"]])])

        @kit.hookimpl
        def ckptreg_writers(self):
            return [self]

    (out := tmp_path / "out").mkdir()
    (out / "a.bare").write_bytes(b"cut short")
    remove = ckptreg.register(Writer())
    try:
        ckptreg.convert(source, out, dst_fmt="bare", overwrite=True)
    finally:
        remove()
    assert (out / "a.bare").read_bytes() == load_full(source)["model"]["a"].numpy().tobytes()


@pytest.mark.parametrize("name", ["é [1]* ?", "n" * 255, "a/b/c"])
def test_any_name_will_do(tmp_path, source, name):
    for overwrite in False, True:
        ckptreg.convert(source, tmp_path / name, dst_fmt="dcp", overwrite=overwrite)
    assert_same_tree(load_dcp(tmp_path / name), load_full(source))
    assert not litter(tmp_path)


def test_the_working_directory_and_a_link_to_a_folder_stay_what_they_are(
    tmp_path, source, monkeypatch
):
    (tmp_path / "out" / "lost+found").mkdir(parents=True)
    (tmp_path / "link").symlink_to("out")
    monkeypatch.chdir(tmp_path / "out")
    ckptreg.convert(source, ".", dst_fmt="safetensors")
    ckptreg.convert(source, "../link", dst_fmt="dcp", overwrite=True)
    assert sorted(os.listdir()) == [".metadata", "__0_0.distcp", "lost+found"]
    assert (tmp_path / "link").is_symlink()
    assert not litter(tmp_path)


def test_mount_points_are_told_from_folders(tmp_path):
    assert is_mount_point(tmp_path.parents[-1])
    assert not is_mount_point(tmp_path)


def test_too_little_room_is_refused_before_writing(tmp_path, source, monkeypatch):
    usage = shutil.disk_usage(tmp_path)._replace(free=1000)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    refused(tmp_path, "is free", source, tmp_path / "new" / "out")


def during(action, at=0.5):
    """Options under which `action` is called once, that far through the run."""
    left = [action]

    def progress(done, total):
        if left and done >= total * at:
            left.pop()()

    return {"progress": progress, **SMALL_BLOCKS}


@pytest.mark.parametrize("resume", [False, True])
def test_a_second_run_is_refused_while_the_first_goes_on(tmp_path, source, resume):
    save_source(tmp_path / "other.pt", start=5)
    (tmp_path / "here").symlink_to(".")

    def second():
        with pytest.raises(DestinationError, match="Another run"):
            ckptreg.convert(
                tmp_path / "other.pt", tmp_path / "here" / "out", overwrite=True, resume=resume
            )

    ckptreg.convert(source, tmp_path / "out", **during(second))
    assert_same_tree(load_full(tmp_path / "out"), load_full(source))


def test_without_locks_two_runs_still_cannot_mix(tmp_path, source, monkeypatch):
    def flock(*_):
        raise OSError(errno.ENOSYS, "no locks here")

    monkeypatch.setattr(fcntl, "flock", flock)
    other = save_source(tmp_path / "other.pt", start=5)
    second = during(lambda: ckptreg.convert(tmp_path / "other.pt", tmp_path / "out"))
    with pytest.raises(DestinationError, match="was removed"):
        ckptreg.convert(source, tmp_path / "out", overwrite=True, **second)
    assert_same_tree(load_full(tmp_path / "out"), other)


def test_a_destination_that_appears_meanwhile_is_not_replaced(tmp_path, source):
    out = tmp_path / "out"
    with pytest.raises(DestinationError, match="already exists"):
        ckptreg.convert(source, out, **during(lambda: out.write_text("theirs")))
    assert out.read_text() == "theirs"


@pytest.mark.parametrize("at", [0.1, 1], ids=["while it is read", "after its last read"])
@pytest.mark.parametrize("change", ["rewritten", "replaced", "cut short", "removed"])
def test_a_source_that_changes_is_an_error(tmp_path, source, change, at):
    os.utime(source, (1, 1))
    save_source(tmp_path / "next.pt", start=1)
    changes = {
        "rewritten": lambda: save_source(source, start=1),
        "replaced": lambda: (tmp_path / "next.pt").replace(source),
        "cut short": lambda: os.truncate(source, 100),
        "removed": source.unlink,
    }
    with pytest.raises((DamagedError, FileNotFoundError), match=r"in\.pt"):
        ckptreg.convert(source, tmp_path / "out", **during(changes[change], at))
    assert not (tmp_path / "out").exists()
    assert not litter(tmp_path)


@pytest.mark.parametrize("damage", [os.unlink, lambda path: os.truncate(path, 100)])
def test_an_absent_or_short_shard_is_named_before_any_write(tmp_path, source, cli, damage):
    ckptreg.convert(source, tmp_path / "dcp", dst_fmt="dcp", layout="dp=3")
    damage(tmp_path / "dcp" / "__1_0.distcp")
    os.utime(tmp_path, (1, 1))
    result = cli("convert", tmp_path / "dcp", tmp_path / "out", "--to", "safetensors")
    assert result.code == 2
    assert "__1_0.distcp" in result.err
    assert tmp_path.stat().st_mtime == 1
