"""Inputs larger than memory, and `diff`. Each function yields rows of a table."""

import shutil
import zipfile
from functools import partial

import torch

import ckptreg
from tests.benchmarks import inputs, models
from tests.benchmarks.bench import evict, ratio, require_values, seconds, synced_cp
from tests.support.measure import CKPTREG, measure


def _mb(nbytes):
    return f"{nbytes / 1e6:.0f} MB"


def one_huge_tensor(bench):
    def row(index):
        return models.values(str(index), (50_000_000,))

    def huge(path):
        tensor = torch.empty(50, 50_000_000, dtype=torch.bfloat16)
        for index in range(50):
            tensor[index] = row(index)
        torch.save({"huge": tensor, "after": row(50)}, path)

    source = bench.source(huge)
    bench.clear()
    cost = measure(*CKPTREG, "convert", source, bench.out, "--no-fsync", "--to", "fsdp-full")
    loaded = torch.load(bench.out, weights_only=True, mmap=True)
    assert all(torch.equal(t, row(i)) for i, t in enumerate([*loaded["huge"], loaded["after"]]))
    assert zipfile.ZipFile(bench.out).testzip() is None
    source.unlink()
    yield "One 5 GB tensor, judged by `torch.load`", f"{_mb(cost.peak_rss)} RSS"


def disk_to_disk(bench):
    """Ten copies of the model, or one in the short run. They are evicted before each read."""
    model, source = ckptreg.read(bench.source(inputs.dcp_4)).model, bench.folder / "copies"
    prefixes = [""] if bench.short else ["", *(f"{n}." for n in range(1, 10))]
    copies = {prefix + name: model[name] for prefix in prefixes for name in model}
    shutil.rmtree(source, ignore_errors=True)
    ckptreg.write(ckptreg.Checkpoint(copies), source, "dcp", layout="dp=4")
    result = bench.interleaved(
        {
            "cp": synced_cp(source, bench.out),
            "ours": [*CKPTREG, "convert", source, bench.out, "--to", "safetensors"],
        },
        check=lambda name: name == "ours" and require_values(bench.out, models.llama),
        prepare=partial(evict, source),
        repeats=1 if bench.short else min(bench.repeats, 3),
    )
    shutil.rmtree(source)
    size = sum(tensor.nbytes for tensor in copies.values())
    took = f"{seconds(result, 'ours'):.1f} s, {ratio(result, 'ours', 'cp'):.2f} times `cp -r; sync`"
    yield f"{size / 1e9:.1f} GB from disk to disk", f"{took}, {_mb(result['ours']['rss'])} RSS"


def diff(bench):
    a, b = bench.source(inputs.dcp_4), bench.source(inputs.dcp_2x2)
    commands = {"cp": ["cp", "-r", a, bench.out], "ours": [*CKPTREG, "diff", a, b]}
    result = bench.interleaved(commands)
    took = (
        f"{seconds(result, 'ours'):.2f} s, {ratio(result, 'ours', 'cp'):.2f} times `cp -r` of one"
    )
    yield "`diff` of two layouts", f"{took}, {_mb(result['ours']['rss'])} RSS"
