"""Bounds on what a file may claim. Each is far above any real checkpoint."""

PICKLE_BYTES = 4 << 30  # DCP's .metadata grows by about 200 bytes a shard
HEADER_BYTES = 100_000_000  # the safetensors library's own bound
TEXT_BYTES = 256 << 20  # JSON and TOML
NESTING = 100
TREE_NODES = 20_000_000  # counted with repeats: a small pickle can share its way to a huge tree
DIMS = 32
TENSOR_BYTES = 1 << 44
RANKS = 1 << 20
