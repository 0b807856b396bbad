"""A DCP folder of a Llama 405B with Adam: `python -m tests.benchmarks.large_metadata DIR RANKS`.

torch's own classes make the `.metadata`, and `pickle` writes it. The data files are sparse: they
have their true sizes, and hold nothing but the optimizer's settings.
"""

import gc
import io
import math
import os
import pickle
import sys
from pathlib import Path

import torch
from torch.distributed.checkpoint import metadata as md
from torch.distributed.checkpoint.filesystem import _StorageInfo

from ckptreg.toolkit import chunk

DIM, FFN, KV, VOCABULARY, LAYERS = 16384, 53248, 1024, 128256, 126
ITEM_HEADER = 1577


def shapes():
    layer = {
        "attention.wq": (DIM, DIM),
        "attention.wk": (KV, DIM),
        "attention.wv": (KV, DIM),
        "attention.wo": (DIM, DIM),
        "feed_forward.w1": (FFN, DIM),
        "feed_forward.w2": (DIM, FFN),
        "feed_forward.w3": (FFN, DIM),
        "attention_norm": (DIM,),
        "ffn_norm": (DIM,),
    }
    named = {f"layers.{i}.{name}": shape for i in range(LAYERS) for name, shape in layer.items()}
    named |= {"tok_embeddings": (VOCABULARY, DIM), "norm": (DIM,), "output": (VOCABULARY, DIM)}
    return {f"{name}.weight": shape for name, shape in named.items()}


def save(folder, ranks):
    model = shapes()
    tensors = {("model", name): shape for name, shape in model.items()}
    for name, shape in model.items():
        tensors |= {("optimizer", "state", name, slot): shape for slot in ("exp_avg", "exp_avg_sq")}
    group = {"lr": 8e-5, "params": list(model)}
    values = {("optimizer", "param_groups", 0, key): value for key, value in group.items()}
    paths = {".".join(map(str, path)): path for path in [*tensors, *values]}
    entries = {
        key: md.TensorStorageMetadata(md.TensorProperties(), torch.Size(tensors[path]), [])
        if path in tensors
        else md.BytesStorageMetadata()
        for key, path in paths.items()
    }
    places = {}
    folder.mkdir(parents=True)
    for rank in range(ranks):
        name, end = f"__{rank}_0.distcp", 0
        with (folder / name).open("wb") as file:
            for path, value in values.items() if rank == 0 else ():
                torch.save(value, saved := io.BytesIO())
                length = file.write(saved.getvalue())
                places[md.MetadataIndex(".".join(map(str, path)))] = _StorageInfo(name, end, length)
                end += length
            for path, (rows, *rest) in tensors.items():
                # Each rank sends its own copy of a key, so the pickle spells it out each time.
                key, (start, count) = ".".join(path), chunk(rows, ranks, rank)
                offsets, sizes = torch.Size([start, *[0] * len(rest)]), torch.Size([count, *rest])
                entries[key].chunks.append(md.ChunkStorageMetadata(offsets, sizes))
                length = 4 * math.prod(sizes) + ITEM_HEADER
                places[md.MetadataIndex(key, offsets, rank)] = _StorageInfo(name, end, length)
                end += length
            file.truncate(end)
    metadata = md.Metadata(entries, paths, places, md.StorageMeta(), "1.0.0")
    with (folder / ".metadata").open("wb") as file:
        pickle.dump(metadata, file)
    return metadata


if __name__ == "__main__":
    gc.disable()
    kept = save(Path(sys.argv[1]), int(sys.argv[2]))
    os._exit(0)  # freeing millions of objects would take a while
