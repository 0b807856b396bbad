"""S3 to S3, against a server on loopback that shares the machine's cores."""

import os
import sys
from functools import partial
from unittest import mock

from tests.benchmarks import inputs, models
from tests.benchmarks.bench import ratio, require_values, seconds
from tests.benchmarks.slow_link import slow_link
from tests.support.measure import CKPTREG, measure
from tests.support.s3_proxy import proxy_before
from tests.support.s3_server import MISSING, find_weed, s3_server

_LINK_RATE = 25e6
_DOWN_AND_UP = """if True:
    import sys, s3fs
    store, (source, folder, target) = s3fs.S3FileSystem(), sys.argv[1:]
    store.get(source, folder, recursive=True)
    store.put(folder, target, recursive=True)"""


def s3(bench):
    if not find_weed():
        yield "S3 to S3", f"not run: {MISSING}"
        return
    whole = inputs.four_layers if bench.short else inputs.one_file
    model = partial(models.llama, 4) if bench.short else models.llama
    with s3_server() as server, mock.patch.dict(os.environ, server.environment()):
        bucket = server.new_bucket()
        source = bucket.upload(bench.source(whole), "in")
        yield "S3 to S3, torch.save to safetensors", _against_s3fs(bench, bucket, source, model)
        if not bench.short:
            yield _behind_a_slow_link(bench, server, bucket)
        size = sum(file.stat().st_size for file in bench.source(whole).iterdir())
        yield _bytes_fetched(server, bucket, source, size, model)


def _against_s3fs(bench, bucket, source, model, repeats=None):
    target = bucket.url("out.safetensors")
    commands = {
        "s3fs": [sys.executable, "-c", _DOWN_AND_UP, source, bench.out, bucket.url("copy")],
        "ours": [*CKPTREG, "convert", source, target, "--to", "safetensors", "--overwrite"],
    }
    result = bench.interleaved(
        commands,
        lambda name: name == "ours" and require_values(target, model),
        repeats=1 if bench.short else repeats,
    )
    speed = f"{ratio(result, 's3fs', 'ours'):.2f} times as fast as s3fs's download and upload"
    return f"{seconds(result, 'ours'):.1f} s, {speed}, {result['ours']['rss'] / 1e6:.0f} MB RSS"


def _behind_a_slow_link(bench, server, bucket):
    """The server takes most of both cores at full speed. Here the network is the limit instead."""
    source = bucket.upload(bench.source(inputs.four_layers), "small")
    with (
        slow_link(server.port, _LINK_RATE) as endpoint,
        mock.patch.dict(os.environ, server.environment(endpoint)),
    ):
        found = _against_s3fs(bench, bucket, source, partial(models.llama, 4), repeats=1)
    return f"The same for four layers, at {_LINK_RATE / 1e6:.0f} MB/s each way", found


def _bytes_fetched(server, bucket, source, size, model):
    """This is not timed, because the proxy that counts is slower than the server."""
    with proxy_before(server.port) as proxy:
        with mock.patch.dict(os.environ, server.environment(proxy.endpoint)):
            cost = measure(*CKPTREG, "convert", source, bucket.url("tp8"), "--layout", "tp=8")
        fetched = sum(request.received for request in proxy.requests)
    require_values(bucket.url("tp8"), model)
    share = f"{fetched / size:.2f} of the source fetched"
    return "S3 to S3, one file to TP 8", f"{share}, {cost.peak_rss / 1e6:.0f} MB RSS"
