"""What the tests of remote destinations write."""

import ckptreg
from tests.support import corpus

SHARDED = {"dst_fmt": "safetensors", "dst_options": {"max_shard_size": "20K"}}


def writers():
    """Every installed format, with arguments of `convert` that make it write several files."""
    found = {}
    for name, format in ckptreg.formats().items():
        if format.writer:
            found[name] = {"dst_fmt": name}
    return found | {"safetensors": SHARDED}


def local_files(folder):
    files = filter(lambda path: path.is_file(), folder.rglob("*"))
    return {file.relative_to(folder).as_posix(): file.read_bytes() for file in files}
