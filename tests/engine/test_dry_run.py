"""A dry run says what the real one then does."""

import json
import subprocess
import sys

import pytest

import ckptreg
from ckptreg.engine.worker import Worker
from tests.support.interruptions import SMALL_BLOCKS, counting_reads, save_source

PEAK = """
import sys
from ckptreg.cli.main import main
assert main(sys.argv[1:]) == 0
print(open("/proc/self/status").read().split("VmHWM:")[1].split()[0], file=sys.stderr)
"""


@pytest.mark.parametrize(
    "options",
    [
        {"dst_fmt": "dcp", "layout": "dp=3"},
        {"dst_fmt": "dtensor", "layout": "replicate=3"},
        {"dst_fmt": "safetensors", "verify": True},
        {"transforms": [ckptreg.transforms.cast("bfloat16")]},
    ],
    ids=["reshard", "replicate", "verify", "cast"],
)
def test_bytes_files_and_tasks(tmp_path, monkeypatch, options):
    save_source(tmp_path / "in.pt", rows=128)
    arguments = ckptreg.read(tmp_path / "in.pt"), tmp_path / "out"
    with counting_reads() as sizes:
        cost = ckptreg.convert(*arguments, dry_run=True, **SMALL_BLOCKS, **options).estimate
    assert not sizes
    assert [path.name for path in tmp_path.iterdir()] == ["in.pt"]

    tasks, run = [], Worker.run
    monkeypatch.setattr(Worker, "run", lambda self, task: tasks.append(task) or run(self, task))
    with counting_reads() as sizes:
        report = ckptreg.convert(*arguments, **SMALL_BLOCKS, **options)
    assert report.estimate is None
    assert (cost.write_bytes, cost.files) == (report.nbytes, len(report.files))
    assert cost.read_bytes == pytest.approx(sum(sizes), rel=0.02)
    assert cost.tasks == sum(type(task[0]).__name__ == "Copy" for task in tasks)


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak from /proc")
@pytest.mark.slow
def test_peak_memory_is_a_close_upper_bound(tmp_path):
    save_source(tmp_path / "in.pt", rows=32 << 10)
    command = [sys.executable, "-c", PEAK, "convert", tmp_path / "in.pt", tmp_path / "out"]
    command += ["--to", "dcp", "--layout", "dp=3", "--max-memory", "32M", "--no-fsync", "--json"]
    dry = subprocess.run([*command, "--dry-run"], capture_output=True, check=True)
    peak = int(subprocess.run(command, capture_output=True, check=True).stderr) << 10
    assert peak <= json.loads(dry.stdout)["estimate"]["peak_memory"] <= peak + (40 << 20)
