"""S3 to S3, against a server on loopback that shares the machine's cores."""

import os
import sys
from unittest import mock

from tests.benchmarks import inputs, models
from tests.benchmarks.bench import ratio, require_values, seconds
from tests.support.measure import CKPTREG
from tests.support.s3_server import MISSING, find_weed, s3_server

_DOWN_AND_UP = """if True:
    import sys, s3fs
    store, (source, folder, target) = s3fs.S3FileSystem(), sys.argv[1:]
    store.get(source, folder, recursive=True)
    store.put(folder, target, recursive=True)"""


def s3(bench):
    if not find_weed():
        yield "S3 to S3", f"not run: {MISSING}"
        return
    with s3_server() as server, mock.patch.dict(os.environ, server.environment()):
        bucket = server.new_bucket()
        source = bucket.upload(bench.source(inputs.dcp_4), "in")
        target = bucket.url("out.safetensors")
        commands = {
            "s3fs": [sys.executable, "-c", _DOWN_AND_UP, source, bench.out, bucket.url("copy")],
            "ours": [*CKPTREG, "convert", source, target, "--to", "safetensors", "--overwrite"],
        }
        result = bench.interleaved(
            commands, lambda name: name == "ours" and require_values(target, models.llama)
        )
    share = f"{ratio(result, 'ours', 's3fs'):.2f} times s3fs's download and upload"
    yield (
        "S3 to S3, DCP to safetensors",
        f"{seconds(result, 'ours'):.1f} s, {share}, {result['ours']['rss'] / 1e6:.0f} MB RSS",
    )
