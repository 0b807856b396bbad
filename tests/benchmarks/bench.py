"""Running a job as whole processes, in turn with `cp -r` and its peer, and checking its output."""

import functools
import json
import os
import shutil
import statistics
import sys
from collections import defaultdict

import numpy as np
import torch

import ckptreg
from tests.benchmarks import models
from tests.benchmarks.stages import STAGES
from tests.support.measure import CKPTREG, measure

_SPARE_MEMORY = 3 << 30


class Bench:
    def __init__(self, folder, repeats, short=False):
        self.folder, self.repeats, self.out = folder, repeats, folder / "out"
        self.short = short
        """Whether to leave out the synced runs, and to take smaller inputs for the slow rows."""

    def source(self, make):
        """The input that `make` writes, in the page cache."""
        path = self.folder / make.__name__
        if not path.exists():
            self.clear()
            make(self.out)
            self.out.rename(path)
        warm(path)
        return path

    def clear(self):
        """Remove the last output, and let the disk come to rest."""
        if self.out.is_dir():
            shutil.rmtree(self.out)
        self.out.unlink(missing_ok=True)
        os.sync()
        # A virtual machine hands free pages back to its host, and to fetch them again can take
        # longer than the copy. So every command starts with some that were just used.
        np.ones(_SPARE_MEMORY, np.uint8)

    def interleaved(self, commands, check=lambda name: None, prepare=lambda: None, repeats=None):
        """For each command, its seconds in each round and its greatest peak RSS."""
        costs = defaultdict(list)
        for _ in range(repeats or self.repeats):
            for name, command in commands.items():
                prepare()
                self.clear()
                costs[name].append(measure(*command))
                check(name)
        self.clear()
        return {
            name: {"seconds": [c.seconds for c in each], "rss": max(c.peak_rss for c in each)}
            for name, each in costs.items()
        }

    def run(self, job):
        source = self.source(job.source)
        convert = [*CKPTREG, "convert", source, self.out, *job.flags.split()]
        commands = {
            "cp": ["cp", "-r", source, self.out],
            "ours": [*convert, "--no-fsync"],
        }
        if not self.short:
            commands |= {"cp+sync": synced_cp(source, self.out), "ours+sync": convert}
        if job.peer:
            commands["peer"] = [
                sys.executable,
                "-m",
                "tests.benchmarks.peers",
                job.peer,
                source,
                self.out,
            ]

        def check(name):
            if name.startswith("ours"):
                require_values(self.out, job.model, job.with_adam)

        return self.interleaved(commands, check, lambda: warm(source))

    def stages(self, job):
        """The median seconds of each stage of the job."""
        source, result, runs = self.source(job.source), self.folder / "stages.json", []
        launcher = [sys.executable, "-m", "tests.benchmarks.stages", result]
        convert = ["convert", source, self.out, *job.flags.split(), "--no-fsync"]
        self.interleaved(
            {"ours": [*launcher, *convert]}, lambda _: runs.append(json.loads(result.read_text()))
        )
        return [statistics.median(run[stage] for run in runs) for stage in STAGES]


def synced_cp(source, out):
    return ["sh", "-c", 'cp -r "$0" "$1" && sync', source, out]


def warm(path):
    measure("sh", "-c", 'find "$0" -type f -exec cat {} +', path)


def evict(folder):
    for path in folder.iterdir():
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def ratio(result, above, below):
    """The median, over the rounds, of one command's time over another's."""
    pairs = zip(result[above]["seconds"], result[below]["seconds"], strict=True)
    return statistics.median(a / b for a, b in pairs)


def seconds(result, name):
    return statistics.median(result[name]["seconds"])


def require_values(path, model, with_adam=False):
    """Every tensor of the output must have the bytes that the model was made with."""
    checkpoint = ckptreg.read(path)
    for name, (shape, _) in model().items():
        found = {"": checkpoint.model[name]}
        if with_adam:
            found |= {slot: checkpoint.optimizer.state[name][slot] for slot in models.ADAM_SLOTS}
        for slot, tensor in found.items():
            expected = _checksum(slot + name, shape, getattr(torch, tensor.dtype.name))
            assert (tensor.shape, models.checksum(tensor.read())) == (shape, expected), slot + name


@functools.cache
def _checksum(name, shape, dtype):
    return models.checksum(models.values(name, shape, dtype))
