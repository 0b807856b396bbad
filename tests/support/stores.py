"""What the tests of remote destinations write."""

import ckptreg
from tests.support.corpus import Case

SMALL = Case("dcp-fsdp2-world3").entry
SHARDED = {"dst_fmt": "safetensors", "dst_options": {"max_shard_size": 2000}}
_SOURCES = {
    "dcp": "dcp-fsdp2-world3",
    "deepspeed": "deepspeed-zero2-bf16-w3",
    "deepspeed-universal": "deepspeed-universal-from-zero2",
    "dtensor": "ranks-dtensor-fsdp2",
    "fairscale": "fairscale-llama2-mp2",
    "fsdp-full": "full-fsdp1",
    "hf": "fairscale-llama2-mp2",
    "megatron": "megatron-torch-dist-tp2-pp2",
    "metaseq": "metaseq-mp2-dp3",
    "safetensors": "dcp-fsdp2-world3",
    "sharded-tensor": "ranks-shardedtensor",
}
FORMATS = [name for name, found in ckptreg.formats().items() if found.writer and name in _SOURCES]


def conversion_to(fmt):
    """A corpus checkpoint that `fmt` can hold, and the other arguments of `convert`."""
    case = Case(_SOURCES[fmt])
    arguments = SHARDED if fmt == "safetensors" else {"dst_fmt": fmt}
    return case.entry, {**arguments, "src_options": case.options}


def local_files(folder):
    files = filter(lambda path: path.is_file(), folder.rglob("*"))
    return {file.relative_to(folder).as_posix(): file.read_bytes() for file in files}
