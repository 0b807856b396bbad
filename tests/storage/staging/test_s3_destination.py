"""Writing to a real S3 server."""

import io
import tracemalloc
from collections import Counter

import pytest
import torch

import ckptreg
from ckptreg.engine import batches
from ckptreg.errors import DamagedError, DestinationError, StorageError
from ckptreg.storage.staging import multipart
from tests.support import s3_proxy
from tests.support.compare import arange, assert_same_tree
from tests.support.s3_server import KEY, READER_KEY, READER_SECRET, SECRET
from tests.support.stores import FORMATS, SHARDED, SMALL, conversion_to, local_files

MIB = 1 << 20


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    """48 MiB: one tensor of several parts, and many that share parts."""
    state = {"big": arange(6 * MIB), **{f"w{i}": arange(768, 1024) + i for i in range(8)}}
    torch.save(state, path := tmp_path_factory.mktemp("large") / "large.pt")
    return path


def fail_when(proxy, status, operation, ending=""):
    def fault(request):
        return status if request.operation == operation and request.key.endswith(ending) else None

    proxy.fault = fault


def heal(proxy):
    proxy.fault = lambda request: None
    proxy.requests.clear()


@pytest.mark.parametrize("fmt", FORMATS)
def test_every_format_is_refused_until_finished_and_then_has_a_local_runs_bytes(
    fmt, bucket, proxy, tmp_path
):
    source, options = conversion_to(fmt)
    last = list(ckptreg.convert(source, f"{tmp_path}/out/", **options).files)[-1]
    fail_when(proxy, 500, "complete", last)
    with pytest.raises(StorageError):
        ckptreg.convert(source, bucket.url("out/"), **options)
    visible = [key for key in bucket.keys("out/") if ".ckptreg-" not in key]
    assert {key[4:] for key in visible} == local_files(tmp_path / "out").keys() - {last}
    for key in ["out", *visible[:2]]:
        with pytest.raises(DamagedError, match="is unfinished"):
            ckptreg.read(bucket.url(key))

    heal(proxy)
    ckptreg.convert(source, bucket.url("out/"), resume=True, **options)
    assert bucket.files("out") == local_files(tmp_path / "out")
    assert not proxy.seen("create")
    assert not bucket.unfinished_uploads()


@pytest.mark.parametrize(("fmt", "layout"), [("fsdp-full", None), ("dcp", "dp=2")])
@pytest.mark.parametrize("budget", ["256M", "2M"])
def test_large_files_go_in_legal_parts(fmt, layout, budget, large, bucket, proxy, tmp_path):
    options = {"dst_fmt": fmt, "layout": layout, "max_memory": budget}
    ckptreg.convert(large, f"{tmp_path}/out/", **options)
    ckptreg.convert(large, bucket.url("out/"), **options)
    assert bucket.files("out") == local_files(tmp_path / "out")
    counts = Counter(request.key for request in proxy.seen("part"))
    assert max(counts.values()) > 1
    assert all(p.sent >= 5 * MIB for p in proxy.seen("part") if p.part < counts[p.key])


def test_from_store_to_store_reads_little_twice_and_torch_loads_it(large, bucket, proxy):
    ckptreg.convert(bucket.upload(large, "in.pt"), bucket.url("out.pt"))
    assert sum(request.received for request in proxy.seen("get")) < 1.3 * large.stat().st_size
    assert_same_tree(torch.load(io.BytesIO(bucket.get("out.pt"))), torch.load(large))
    assert bucket.keys() == ["in.pt", "out.pt"]


def test_a_part_may_be_larger_than_the_budget(large, bucket, server, monkeypatch):
    for name, value in server.environment().items():  # the proxy would hold parts in this process
        monkeypatch.setenv(name, value)
    ckptreg.convert(large, bucket.url("warm.pt"), dry_run=True)
    tracemalloc.start()
    try:
        ckptreg.convert(large, bucket.url("out.pt"), max_memory="4M", jobs=2)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 4 * MIB


@pytest.mark.parametrize("fault", [503, s3_proxy.DROP, s3_proxy.LOSE_ANSWER])
def test_each_request_may_fail_once(fault, bucket, proxy, tmp_path):
    tries = Counter()

    def every_other(request):
        tries[key := (request.operation, request.key, request.part)] += 1
        return fault if tries[key] % 2 else None

    proxy.fault = every_other
    ckptreg.convert(SMALL, tmp_path / "out", dst_fmt="dcp", layout="dp=2")
    ckptreg.convert(SMALL, bucket.url("out"), dst_fmt="dcp", layout="dp=2", verify=True)
    assert bucket.files("out") == local_files(tmp_path / "out")
    assert not bucket.unfinished_uploads()


@pytest.mark.parametrize("resume", [True, False])
def test_a_failed_upload_is_resumed_or_aborted(resume, large, bucket, proxy, tmp_path):
    options = {"dst_fmt": "safetensors", "jobs": 1}
    ckptreg.convert(large, tmp_path / "out", **options)
    proxy.fault = lambda request: 500 if request.part > 2 else None
    with pytest.raises(StorageError, match="kept for resume=True"):
        ckptreg.convert(large, bucket.url("out"), **options)
    assert bucket.unfinished_uploads() == ["out/model.safetensors"]

    heal(proxy)
    ckptreg.convert(large, bucket.url("out"), resume=resume, **options)
    assert (1 in [request.part for request in proxy.seen("part")]) is not resume
    assert bucket.files("out") == local_files(tmp_path / "out")
    assert not bucket.unfinished_uploads()


def test_resuming_starts_again_if_the_upload_has_expired(large, bucket, proxy):
    proxy.fault = lambda request: 500 if request.part > 2 else None
    with pytest.raises(StorageError):
        ckptreg.convert(large, bucket.url("out.pt"), jobs=1)
    (upload,) = bucket.client.list_multipart_uploads(Bucket=bucket.name)["Uploads"]
    bucket.client.abort_multipart_upload(
        Bucket=bucket.name, Key="out.pt", UploadId=upload["UploadId"]
    )
    heal(proxy)
    ckptreg.convert(large, bucket.url("out.pt"), resume=True)
    assert_same_tree(torch.load(io.BytesIO(bucket.get("out.pt"))), torch.load(large))


def test_a_corrupt_source_leaves_nothing_behind(large, bucket, tmp_path):
    data = bytearray(large.read_bytes())
    data[-2 * MIB] ^= 1
    (tmp_path / "bad.pt").write_bytes(data)
    with pytest.raises(DamagedError, match="CRC32"):
        ckptreg.convert(tmp_path / "bad.pt", bucket.url("out"), dst_fmt="dcp")
    assert not bucket.keys()
    assert not bucket.unfinished_uploads()


@pytest.mark.parametrize("verify", [False, True])
def test_overwriting_needs_consent_and_replaces_only_the_checkpoint(
    verify, bucket, proxy, tmp_path
):
    url = bucket.url("out")
    ckptreg.convert(SMALL, url, dst_fmt="dcp", layout="dp=4")
    bucket.put("out/notes.txt", b"mine")
    before = bucket.files("out")
    with pytest.raises(DestinationError, match="overwrite=True"):
        ckptreg.convert(SMALL, url, dst_fmt="dcp")
    with pytest.raises(DestinationError, match="source's own"):
        ckptreg.convert(url, url, overwrite=True)

    fail_when(proxy, 403, "part")
    with pytest.raises(StorageError, match="denied"):
        ckptreg.convert(SMALL, url, dst_fmt="dcp", overwrite=True, verify=verify)
    assert before.items() <= bucket.files("out").items()
    assert ckptreg.read(url).layout.world_size == 4

    heal(proxy)
    for fmt in "dcp", "safetensors":
        ckptreg.convert(SMALL, url, dst_fmt=fmt, overwrite=True, verify=verify)
        ckptreg.convert(SMALL, tmp_path / fmt, dst_fmt=fmt)
        assert bucket.files("out") == local_files(tmp_path / fmt) | {"notes.txt": b"mine"}
    assert not bucket.unfinished_uploads()


def test_a_mixture_of_old_and_new_is_refused_until_a_rerun(bucket, proxy, tmp_path):
    url, options = bucket.url("out"), SHARDED
    ckptreg.convert(SMALL, url, **options)
    names = list(ckptreg.convert(SMALL, tmp_path / "out", **options).files)
    fail_when(proxy, 500, "complete", names[1])
    with pytest.raises(StorageError):
        ckptreg.convert(SMALL, url, overwrite=True, **options)
    with pytest.raises(DamagedError, match="is unfinished"):
        ckptreg.read(url)
    heal(proxy)
    ckptreg.convert(SMALL, url, **options)
    assert bucket.files("out") == local_files(tmp_path / "out")


def test_a_folder_with_another_use_is_left_alone(bucket):
    bucket.put("photos/cat.jpg", b"cat")
    with pytest.raises(DestinationError, match="is not a checkpoint"):
        ckptreg.convert(SMALL, bucket.url("photos"), dst_fmt="dcp", overwrite=True)
    assert bucket.keys() == ["photos/cat.jpg"]


def test_a_failed_verification_keeps_the_old_checkpoint(bucket, proxy):
    url = bucket.url("out.safetensors")
    ckptreg.convert(SMALL, url, dst_fmt="safetensors")
    before = bucket.get("out.safetensors")

    def spoil_what_is_read_back(request):
        if request.operation == "head" and "/files/" in request.key:
            bucket.put(request.key, before[:-4] + b"\1\2\3\4")

    proxy.fault = spoil_what_is_read_back
    with pytest.raises(ckptreg.CkptregError, match=r"(?i)verif"):
        ckptreg.convert(SMALL, url, dst_fmt="safetensors", overwrite=True, verify=True)
    assert bucket.keys() == ["out.safetensors"]
    assert bucket.get("out.safetensors") == before


def test_resuming_never_removes_the_old_checkpoint_to_verify_the_new(large, bucket, proxy):
    url, options = bucket.url("out"), {"dst_fmt": "safetensors", "jobs": 1, "overwrite": True}
    ckptreg.convert(SMALL, url, **options)
    before = bucket.files("out")
    proxy.fault = lambda request: 403 if request.part > 2 else None
    with pytest.raises(StorageError):
        ckptreg.convert(large, url, **options)
    heal(proxy)
    with pytest.raises(DestinationError, match="began without verify=True"):
        ckptreg.convert(large, url, resume=True, verify=True, **options)
    assert before.items() <= bucket.files("out").items()
    ckptreg.convert(large, url, resume=True, **options)
    assert 1 not in [request.part for request in proxy.seen("part")]
    assert ckptreg.diff(large, url).equal


def test_a_large_verified_file_is_copied_in_parts(large, bucket, monkeypatch):
    monkeypatch.setattr(multipart, "_COPIED_PART", 20 * MIB)
    ckptreg.convert(large, bucket.url("out.pt"), verify=True)
    assert_same_tree(torch.load(io.BytesIO(bucket.get("out.pt"))), torch.load(large))
    assert bucket.keys() == ["out.pt"]


def test_a_later_run_takes_over(bucket, tmp_path):
    url, started = bucket.url("out"), []

    def start_another(done, total):
        if not started:
            started.append(ckptreg.convert(SMALL, url, dst_fmt="safetensors"))

    with pytest.raises(ckptreg.CkptregError, match=r"taken over|aborted by someone else"):
        ckptreg.convert(SMALL, url, dst_fmt="dcp", progress=start_another)
    ckptreg.convert(SMALL, tmp_path / "out", dst_fmt="safetensors")
    assert bucket.files("out") == local_files(tmp_path / "out")


@pytest.mark.parametrize(
    ("url", "message"),
    [
        ("s3://no-such-bucket/out", "the bucket no-such-bucket does not exist"),
        (f"s3://{READER_KEY}:{READER_SECRET}@{{}}/out", "access is denied"),
    ],
)
def test_a_destination_that_cannot_be_written_fails_first(url, message, bucket, proxy, cli):
    result = cli("convert", SMALL, url.format(bucket.name), "--to", "dcp")
    assert result.code == 2
    assert message in result.err
    assert READER_SECRET not in result.err
    assert not proxy.seen("part")


def test_credentials_in_urls_reach_no_report_and_no_object(bucket, proxy, cli, monkeypatch):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "not the one in the URL")
    root, written = f"s3://{KEY}:{SECRET}@{bucket.name}", []
    bucket.upload(SMALL, "in")

    proxy.fault = lambda request: (
        written.extend(bucket.files("out").values()) if request.operation == "complete" else None
    )
    result = cli("convert", f"{root}/in", f"{root}/out", "--to", "dcp", "--verify", "--json")
    assert (result.json["src"], result.json["dst"]) == (bucket.url("in"), bucket.url("out"))
    everything = b"".join([*written, *bucket.files("out").values()])
    everything += (result.out + result.err).encode()
    assert b'"tickets"' in everything
    assert not [secret for secret in (KEY, SECRET) if secret.encode() in everything]


def test_a_dry_run_writes_nothing_and_knows_what_is_read_again(large, bucket, proxy):
    source, url = bucket.upload(large, "in.pt"), bucket.url("out")
    options = {"dst_fmt": "dcp", "layout": "tp=2", "rules": {"w*": {"tp": 1}, "big": {"tp": 0}}}
    estimate = ckptreg.convert(source, url, dry_run=True, **options).estimate
    assert proxy.requests == proxy.seen("head", "list", "get")
    proxy.requests.clear()
    ckptreg.convert(source, url, **options)
    received = sum(request.received for request in proxy.seen("get"))
    assert estimate.read_bytes == pytest.approx(received, rel=0.05)
    assert estimate.write_bytes == sum(request.sent for request in proxy.seen("part"))


@pytest.mark.parametrize("verify", [False, True])
def test_batches_that_were_sent_are_not_sent_again(
    large, bucket, proxy, tmp_path, monkeypatch, verify
):
    monkeypatch.setattr(batches, "BATCH_BYTES", 1)
    options = {"dst_fmt": "dcp", "layout": "dp=3", "verify": verify}
    fail_when(proxy, 500, "part", "__2_0.distcp")
    with pytest.raises(StorageError):
        ckptreg.convert(large, bucket.url("out"), **options)
    heal(proxy)
    ckptreg.convert(large, bucket.url("out"), resume=True, **options)
    # One part is sent again at most, to find the source's record that was left half read.
    assert sum(part.key.endswith("__0_0.distcp") for part in proxy.seen("part")) <= 1
    ckptreg.convert(large, tmp_path / "out", **options)
    assert bucket.files("out") == local_files(tmp_path / "out")
    assert not bucket.unfinished_uploads()
