"""The work that grows with the number of shards: `python -m tests.benchmarks.planning [NAME...]`.

Each command is a whole process, run in turn with the one that it is compared with. Inputs are made
once and kept in the folder. Making the 405B input takes 8 GB of memory.
"""

import argparse
import shutil
import statistics
import subprocess
import sys
from pathlib import Path

from tests.support.measure import CKPTREG, measure

IMPORT_DCP = "import sys, torch, torch.distributed.checkpoint as dcp"
# The peer ends at once, so that freeing its objects does not count against it.
READ_METADATA = f"""{IMPORT_DCP}, os
metadata = sys.argv[1:] and dcp.FileSystemReader(sys.argv[1]).read_metadata()
os._exit(0)"""
SAVE_DCP = f"{IMPORT_DCP}; dcp.save(torch.load(sys.argv[1]), checkpoint_id=sys.argv[2])"
SAVE_VALUES = """import sys, torch
values = {f"sample{i}": i for i in range(100_000)}
torch.save({"model": {"w": torch.ones(4)}, "seen": values}, sys.argv[1])"""
SAVE_TENSORS = """import sys, torch
torch.save({f"layer{i}.weight": torch.randn(1600, 8) for i in range(20)}, sys.argv[1])"""
PYTHON = [sys.executable, "-W", "ignore", "-c"]


class Runner:
    def __init__(self, folder, repeats):
        self.folder, self.repeats, self.out = folder, repeats, folder / "planning-out"

    def made(self, name, command, *arguments):
        """The input that `command` writes at the path that follows it."""
        if not (path := self.folder / name).exists():
            self.clear()
            subprocess.run([*command, self.out, *map(str, arguments)], check=True)
            self.out.rename(path)
        return path

    def llama(self, ranks):
        command = [sys.executable, "-m", "tests.benchmarks.large_metadata"]
        return self.made(f"llama_405b_{ranks}", command, ranks)

    def clear(self):
        for path in self.folder.glob(f"*{self.out.name}*"):  # with a stopped run's staging
            shutil.rmtree(path) if path.is_dir() else path.unlink()

    def compare(self, *commands, repeats=None):
        """The median seconds and the greatest peak RSS of each command."""
        rounds = []
        for _ in range(repeats or self.repeats):
            rounds.append([self.clear() or measure(*command) for command in commands])
        self.clear()
        return [
            (statistics.median(c.seconds for c in costs), max(c.peak_rss for c in costs))
            for costs in zip(*rounds, strict=True)
        ]

    def reshard(self, ranks, to):
        flags = f"--to dcp --layout dp={to} --no-space-check --no-fsync".split()
        return ["convert", self.llama(ranks), self.out, *flags]


def dry_run(runner):
    ours, peer, imports = runner.compare(
        [*CKPTREG, *runner.reshard(128, 48), "--dry-run"],
        [*PYTHON, READ_METADATA, runner.llama(128)],
        [*PYTHON, READ_METADATA],
    )
    title = "`--dry-run` of 436,608 shards to `dp=48`"
    yield title, ours, "torch's `read_metadata`", peer
    yield title, ours, "The same, less torch's import", (peer[0] - imports[0], peer[1] - imports[1])


def first_byte(runner):
    ours, eighth = runner.compare(
        [sys.executable, "-m", "tests.benchmarks.first_byte", *runner.reshard(1024, 384)],
        [*CKPTREG, *runner.reshard(128, 48), "--dry-run"],
    )
    yield "3,492,864 shards to `dp=384`, to the first byte", ours, "That dry run", eighth


def sharded_tensor(runner):
    source = runner.made("twenty_tensors.pt", [*PYTHON, SAVE_TENSORS])
    flags = ["--to", "sharded-tensor", "--layout", "dp=800", "--no-fsync"]
    ranks = runner.folder / "sharded_tensor_800"
    shutil.rmtree(ranks, ignore_errors=True)
    write = measure(*CKPTREG, "convert", source, ranks, *flags)
    read, copy = runner.compare(
        [*CKPTREG, "diff", source, ranks], ["cp", "-r", ranks, runner.out], repeats=1
    )
    shutil.rmtree(ranks)
    title, peer = "20 tensors as `sharded-tensor` of 800 ranks", "`cp -r` of those 1.9 GB"
    yield f"Writing {title}", (write.seconds, write.peak_rss), peer, copy
    yield f"`diff` of {title}", read, peer, copy


def plain_values(runner):
    source = runner.made("plain_values.pt", [*PYTHON, SAVE_VALUES])
    ours, peer = runner.compare(
        [*CKPTREG, "convert", source, runner.out, "--to", "dcp"],
        [*PYTHON, SAVE_DCP, source, runner.out],
        repeats=1,
    )
    yield "100,000 plain values to DCP", ours, "`torch.load` and `dcp.save`", peer


ROWS = {"dry-run": dry_run, "405b": first_byte, "ranks": sharded_tensor, "values": plain_values}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"by default all of {[*ROWS]}")
    parser.add_argument("--folder", type=Path, default=Path("build/bench"), help="needs 5 GB")
    parser.add_argument("--repeats", type=int, default=3, help="for dry-run and 405b")
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - ROWS.keys():
        parser.error(f"no benchmark is called {unknown}")
    arguments.folder.mkdir(parents=True, exist_ok=True)
    runner = Runner(arguments.folder.absolute(), arguments.repeats)
    print("| Job | Cost | Compared with | Its cost | Ratio of time | Ratio of RSS |")
    print("| --- " * 6 + "|")
    for name in arguments.names or ROWS:
        for title, ours, other, theirs in ROWS[name](runner):
            own, its = (f"{seconds:.1f} s, {rss / 1e6:.0f} MB" for seconds, rss in (ours, theirs))
            ratios = " | ".join(f"{a / b:.2f}" for a, b in zip(ours, theirs, strict=True))
            print(f"| {title} | {own} | {other} | {its} | {ratios} |", flush=True)


if __name__ == "__main__":
    main()
