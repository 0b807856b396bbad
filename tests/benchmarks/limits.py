"""The targets on memory, bytes read, growth and start-up. Each function yields rows of a table."""

import shutil
import sys
import zipfile
from functools import partial

import torch

import ckptreg
from tests.benchmarks import inputs, models
from tests.benchmarks.bench import evict, ratio, require_values, seconds, synced_cp, warm
from tests.support.measure import CKPTREG, measure

_COUNT_READS = """if True:
    import sys
    from ckptreg.storage.local import LocalFile
    from ckptreg.cli.main import main
    sizes, read_into = [], LocalFile.read_into
    def counted(self, offset, buffer):
        sizes.append(len(buffer))
        read_into(self, offset, buffer)
    LocalFile.read_into = counted
    assert main(sys.argv[2:]) == 0
    open(sys.argv[1], "w").write(str(sum(sizes)))"""


def _mb(nbytes):
    return f"{nbytes / 1e6:.0f} MB"


def _size(folder):
    return sum(file.stat().st_size for file in folder.rglob("*") if file.is_file())


def _convert(bench, source, flags, launcher=CKPTREG):
    bench.clear()
    return measure(*launcher, "convert", source, bench.out, "--no-fsync", *flags.split())


def _bytes_read(bench, source, flags):
    tally = bench.folder / "tally"
    cost = _convert(bench, source, flags, [sys.executable, "-c", _COUNT_READS, tally])
    return int(tally.read_text()), cost


def start_up(bench):
    commands = {
        "import torch": [sys.executable, "-c", "import torch"],
        "`--help`": [*CKPTREG, "--help"],
        **{
            f"`inspect`, {name}": [*CKPTREG, "inspect", bench.source(make)]
            for name, make in [
                ("DCP", inputs.dcp_4),
                ("fairscale", inputs.fairscale_4),
                ("DTensor", inputs.dtensor_4),
            ]
        },
    }
    result = bench.interleaved(commands)
    for name in list(commands)[1:]:
        share = ratio(result, name, "import torch")
        yield name, f"{seconds(result, name):.2f} s, {share:.2f} of `import torch`"
    yield (
        "`import torch`",
        f"{seconds(result, 'import torch'):.2f} s, {_mb(result['import torch']['rss'])}",
    )


def bytes_read(bench):
    for title, make, flags in [
        ("one file to TP 8", inputs.one_file, "--layout tp=8"),
        ("TP 4 to TP 8", inputs.fairscale_4, "--layout tp=8"),
        ("DCP 2 x 2 to dp=3", inputs.dcp_2x2, "--layout dp=3"),
        ("metaseq 2 x 8 to 4 x 3", inputs.metaseq_2x8, "--layout tp=4,dp=3"),
    ]:
        source = bench.source(make)
        count, _ = _bytes_read(bench, source, flags)
        yield f"Bytes read, {title}", f"{count / _size(source):.2f} of the source"


def small_budget(bench):
    def with_moments(path):
        weights = {f"w{i}": models.values(str(i), (4000, 1000), torch.float32) for i in range(16)}
        slots = {name: models.adam_slots(name, (4000, 1000)) for name in weights}
        optimizer = {"state": slots, "param_groups": [{"params": list(weights)}]}
        torch.save({"model": weights, "optimizer": optimizer}, path)

    flags = "--to safetensors --drop optimizer --max-memory 64M"
    count, cost = _bytes_read(bench, bench.source(with_moments), flags)
    title = "256 MB of weights beside 512 MB of moments, weights only, `--max-memory 64M`"
    yield title, f"{_mb(count)} read, {_mb(cost.peak_rss)} RSS"


def one_huge_tensor(bench):
    def row(index):
        return models.values(str(index), (50_000_000,))

    def huge(path):
        tensor = torch.empty(50, 50_000_000, dtype=torch.bfloat16)
        for index in range(50):
            tensor[index] = row(index)
        torch.save({"huge": tensor, "after": row(50)}, path)

    cost = _convert(bench, source := bench.source(huge), "--to fsdp-full")
    loaded = torch.load(bench.out, weights_only=True, mmap=True)
    assert all(torch.equal(t, row(i)) for i, t in enumerate([*loaded["huge"], loaded["after"]]))
    assert zipfile.ZipFile(bench.out).testzip() is None
    source.unlink()
    yield "One 5 GB tensor, judged by `torch.load`", f"{_mb(cost.peak_rss)} RSS"


def ten_times_the_bytes(bench):
    """A pair that fits in the page cache, and a pair that is read from the disk and synced."""
    yield _growth(bench, "0.37 GB to 3.7 GB, cached", lambda name: ".w1." in name, cached=True)
    yield _growth(bench, "1.9 GB to 19 GB, from disk to disk", lambda name: True, cached=False)


def _growth(bench, title, is_kept, cached):
    """The larger source is the smaller's tensors under ten prefixes."""
    shapes = {name: facts for name, facts in models.llama().items() if is_kept(name)}
    model, results = ckptreg.read(bench.source(inputs.dcp_4)).model, []
    for count in 1, 10:
        source = bench.folder / "copies"
        shutil.rmtree(source, ignore_errors=True)
        copies = {f"{n}.{k}" if n else k: model[k] for n in range(count) for k in shapes}
        ckptreg.write(ckptreg.Checkpoint(copies), source, "dcp", layout="dp=4")
        convert = [*CKPTREG, "convert", source, bench.out, "--to", "safetensors"]
        results.append(
            bench.interleaved(
                {
                    "cp": ["cp", "-r", source, bench.out]
                    if cached
                    else synced_cp(source, bench.out),
                    "ours": [*convert, "--no-fsync"] if cached else convert,
                },
                check=lambda name: name == "ours" and require_values(bench.out, lambda: shapes),
                prepare=partial(warm if cached else evict, source),
                repeats=None if cached else 1,
            )
        )
        shutil.rmtree(source)
    ours, cp = (seconds(results[1], name) / seconds(results[0], name) for name in ("ours", "cp"))
    rss = _mb(results[1]["ours"]["rss"])
    return title, f"{ours:.1f} times as long (`cp -r`: {cp:.1f}), {rss} RSS"


def ten_times_the_pieces(bench):
    def timed(tensors, ranks):
        def model():
            return {f"w{index}": ((2000, 4), 0) for index in range(tensors)}

        def make(path):
            checkpoint = ckptreg.Checkpoint.from_state_dict(models.state(model()))
            ckptreg.write(checkpoint, path, "dcp", layout=f"dp={ranks}", fsync=False)

        make.__name__ = f"pieces_{tensors}x{ranks}"
        limited = ["sh", "-c", 'ulimit -n 256 && exec "$@"', "sh", *CKPTREG]
        cost = _convert(bench, bench.source(make), "--to safetensors", limited)
        require_values(bench.out, model)
        return cost.seconds

    yield (
        "2,000 tensors to 20,000, on 4 ranks",
        f"{timed(20000, 4) / timed(2000, 4):.1f} times as long",
    )
    growth = timed(40, 2000) / timed(40, 200)
    yield "200 rank files to 2,000, with 256 open files allowed", f"{growth:.1f} times as long"


def diff(bench):
    a, b = bench.source(inputs.dcp_4), bench.source(inputs.dcp_2x2)
    commands = {"cp": ["cp", "-r", a, bench.out], "ours": [*CKPTREG, "diff", a, b]}
    result = bench.interleaved(commands)
    took = (
        f"{seconds(result, 'ours'):.2f} s, {ratio(result, 'ours', 'cp'):.2f} times `cp -r` of one"
    )
    yield "`diff` of two layouts", f"{took}, {_mb(result['ours']['rss'])} RSS"
