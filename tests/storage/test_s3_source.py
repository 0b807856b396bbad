"""Reading from a real S3 server."""

import pickle
import sys
import traceback
from itertools import cycle

import pytest
import torch

import ckptreg
from ckptreg.errors import DamagedError, StorageError
from ckptreg.storage import client
from ckptreg.storage.location import Location
from tests.support import corpus, s3_proxy
from tests.support.compare import arange, assert_same_tree, labelled
from tests.support.s3_server import KEY, SECRET


def upload_state(bucket, tmp_path, state, key="model.pt"):
    torch.save(state, tmp_path / "saved.pt")
    return bucket.upload(tmp_path / "saved.pt", key)


@pytest.mark.parametrize("case", corpus.cases(), ids=str)
def test_the_corpus_reads_as_it_does_from_disk(case, bucket, proxy):
    bucket.upload(case.folder / "checkpoint", "case/checkpoint")
    url = bucket.url(f"case/{case.facts['entry']}")
    try:
        local = case.read()
    except ckptreg.CkptregError as error:
        with pytest.raises(type(error)):
            ckptreg.read(url, **case.options)
        return
    remote = ckptreg.read(url, **case.options)
    assert remote.origin.format == local.origin.format
    assert_same_tree(labelled(remote), labelled(local))
    asked = [(request.operation, request.key) for request in proxy.seen("head")]
    assert len(asked) == len(set(asked)) <= 4


def test_a_column_sharded_tensor_takes_a_few_large_reads_a_shard(bucket, proxy, tmp_path):
    weight = arange(2048, 1024)
    (rules := tmp_path / "rules.toml").write_text('["weight"]\ntp = 1\n')
    whole = ckptreg.Checkpoint.from_state_dict({"weight": weight})
    ckptreg.write(whole, tmp_path / "tp", "dcp", layout="tp=4", rules=rules)
    url = bucket.upload(tmp_path / "tp", "tp")
    shards = ckptreg.read(tmp_path / "tp").model["weight"].shards
    assert {shard.box.sizes for shard in shards} == {(2048, 256)}

    ckptreg.convert(url, tmp_path / "out.pt", dst_fmt="fsdp-full", dst_options={"model_key": ""})
    assert torch.equal(torch.load(tmp_path / "out.pt")["weight"], weight)
    assert len(proxy.seen("get")) <= 2 + 4 * 5  # two files of metadata; a row each is 8,192
    assert sum(request.received for request in proxy.requests) < 1.1 * weight.nbytes


def test_columns_of_a_whole_tensor_are_not_read_row_by_row(bucket, proxy, tmp_path):
    weight = arange(256, 8192)
    lazy = ckptreg.read(upload_state(bucket, tmp_path, {"weight": weight})).model["weight"]
    proxy.requests.clear()
    assert torch.equal(lazy[:, 8:16].read(), weight[:, 8:16])
    assert len(proxy.requests) <= 3


def test_inspecting_reads_headers_only_and_many_at_once(bucket, proxy, tmp_path, cli):
    state = {f"layer{i}": arange(1 << 18) for i in range(24)}
    url = upload_state(bucket, tmp_path, state)
    proxy.delay = 0.2
    assert cli("inspect", url).code == 0
    assert proxy.most_in_flight >= 8
    assert sum(request.received for request in proxy.requests) < 300_000


def test_many_shards_take_one_listing_and_are_opened_at_once(bucket, proxy, tmp_path):
    state = ckptreg.Checkpoint.from_state_dict({f"w{i}": arange(64) for i in range(16)})
    ckptreg.write(state, tmp_path / "shards", "safetensors", max_shard_size=256)
    url = bucket.upload(tmp_path / "shards", "shards")
    proxy.delay = 0.2
    assert len(labelled(ckptreg.read(url))) == 16
    assert proxy.most_in_flight >= 8
    assert len(proxy.seen("get")) == 17
    assert len(proxy.seen("list", "head")) <= 4


def test_a_listing_is_followed_past_its_first_page(bucket):
    for number in range(5):
        bucket.put(f"many/a {number}+é", b"")
    location = Location.of(bucket.url("many"))
    names = [name for name, _ in location.store.client.listing(location.path, MaxKeys=2)]
    assert names == [f"a {number}+é" for number in range(5)]


def test_passing_faults_are_retried(bucket, proxy, tmp_path):
    state = {"weight": arange(1 << 20)}
    url = upload_state(bucket, tmp_path, state)
    faults = cycle([503, s3_proxy.DROP, 500, s3_proxy.CUT_SHORT, None])
    proxy.fault = lambda request: next(faults)
    assert_same_tree(ckptreg.read(url).to_state_dict(), state)


def test_an_outage_is_waited_out_once_with_growing_pauses(bucket, proxy, monkeypatch):
    pauses = []
    monkeypatch.setattr(client, "time", type("Clock", (), {"sleep": pauses.append}))
    proxy.fault = lambda request: 503
    with pytest.raises(StorageError, match="Gave up after 8 attempts"):
        ckptreg.read(bucket.url("run"))
    assert pauses == sorted(pauses)
    assert len(pauses) + 1 == len(proxy.requests) == client.ATTEMPTS


@pytest.mark.parametrize(
    ("url", "message"),
    [
        ("s3://no-such-bucket/run", "the bucket no-such-bucket does not exist"),
        ("s3://{bucket}/absent", "absent does not exist"),
        ("s3://WRONGKEY:wrong/secret@{bucket}/run", "access is denied"),
        (f"s3://{KEY}:wrong/secret@{{bucket}}/run", "access is denied"),
        ("s3://{bucket}/run?secret=wrong/secret", "followed by a query"),
        ("s3://not a bucket/run", "not a valid bucket"),
    ],
)
def test_lasting_faults_fail_at_once_and_show_no_credentials(url, message, bucket, proxy, cli):
    url = url.format(bucket=bucket.name)
    result = cli("inspect", url, "--json")
    assert result.code == 2
    assert message in result.json["error"]
    assert len(proxy.requests) <= 4
    with pytest.raises(ckptreg.CkptregError) as raised:
        ckptreg.read(url)
    shown = result.out + result.err + "".join(traceback.format_exception(raised.value))
    assert not [secret for secret in (KEY, SECRET, "WRONGKEY", "wrong/secret") if secret in shown]


def test_an_outage_in_detection_is_not_met_again_by_each_reader(bucket, proxy, tmp_path):
    url = upload_state(bucket, tmp_path, {"weight": arange(8)})
    proxy.fault = lambda request: 503 if request.operation == "get" else None
    with pytest.raises(StorageError, match="Gave up"):
        ckptreg.read(url)
    assert len(proxy.seen("get")) == client.ATTEMPTS


def test_a_mistyped_command_does_not_echo_credentials(cli):
    result = cli("inspect", "a", f"s3://{KEY}:{SECRET}@bucket/run", "--json")
    assert result.code == 2
    assert SECRET not in result.out + result.err


def test_a_file_is_read_without_the_right_to_list(bucket, proxy, tmp_path):
    state = {"weight": arange(8)}
    url = upload_state(bucket, tmp_path, state)
    proxy.fault = lambda request: 403 if request.operation == "list" else None
    assert_same_tree(ckptreg.read(url).to_state_dict(), state)


def test_absent_credentials_are_named(bucket, monkeypatch, cli):
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    assert "no credentials were found" in cli("inspect", bucket.url("run")).err


def test_a_missing_extra_is_named(monkeypatch, cli):
    monkeypatch.delitem(sys.modules, "ckptreg.storage.s3", raising=False)
    monkeypatch.setitem(sys.modules, "botocore.session", None)
    assert "pip install 's3fs>=" in cli("inspect", "s3://bucket/run").err


def test_an_object_that_is_replaced_is_noticed(bucket, tmp_path):
    url = upload_state(bucket, tmp_path, {"weight": arange(1 << 18)})
    opened = ckptreg.read(url)
    upload_state(bucket, tmp_path, {"weight": -arange(1 << 18)})
    with pytest.raises(DamagedError, match="has changed since it was opened"):
        opened.model["weight"].read()
    assert torch.equal(ckptreg.read(url).model["weight"].read(), -arange(1 << 18))


def test_a_tensor_is_pickled_without_credentials(bucket, tmp_path, monkeypatch):
    url = upload_state(bucket, tmp_path, {"weight": arange(1 << 18)})
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "not the one in the URL")
    lazy = ckptreg.read(url.replace("://", f"://{KEY}:{SECRET}@")).model["weight"]
    pickled = pickle.dumps(lazy)
    assert not [text for text in (KEY, SECRET, "not the one") if text.encode() in pickled]
    assert torch.equal(pickle.loads(pickled).read(), arange(1 << 18))
