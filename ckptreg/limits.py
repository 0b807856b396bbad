"""Bounds on what a file may claim. Each is far above any real checkpoint.

docs/reference/guarantees.md lists them.
"""

PICKLE_BYTES = 4 << 30  # DCP's .metadata grows by about 200 bytes a shard
HEADER_BYTES = 100_000_000  # the safetensors library's own bound
TEXT_BYTES = 256 << 20  # JSON and TOML
INTEGER_BYTES = 1024  # Python refuses to print one of 4,300 digits
NESTING = 100
TREE_NODES = 20_000_000
MODULE_ENTRIES = 1_000_000  # of a pickled nn.Module, in which a shared submodule counts each time
DIMS = 32
TENSOR_BYTES = 1 << 44
REPEATED_BYTES = 1 << 30  # what a view with stride 0 may add to the bytes that are stored
RANKS = 1 << 20
ARCHIVE_MEMBERS = 100_000
LAYERS = 100_000
EXPERTS = 4096  # for --upcycle
TOKENS = 1 << 26  # for --vocab-size

# Deflate cannot pass 1,032 to 1. Zstd reaches about 32,000 on zeros, which fresh moments are.
COMPRESSION_RATIO = 40_000


def grown(size: int) -> int:
    """What `size` bytes of a header may become, by decompression or by repeating its own parts."""
    return (1 << 20) + 100 * size
