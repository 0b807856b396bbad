"""The time and peak memory of a whole process."""

import json
import subprocess
import sys
from dataclasses import dataclass

# A child's peak RSS starts at its parent's, so a tiny interpreter stands between us and it.
_RUNNER = """if True:
    import json, os, sys, time
    started = time.perf_counter()
    quiet = [(os.POSIX_SPAWN_OPEN, 1, os.devnull, os.O_WRONLY, 0)]
    child = os.posix_spawnp(sys.argv[1], sys.argv[1:], os.environ, file_actions=quiet)
    _, status, usage = os.wait4(child, 0)
    print(json.dumps([status, time.perf_counter() - started, usage.ru_maxrss * 1024]))"""

CKPTREG = [sys.executable, "-m", "ckptreg"]


@dataclass(frozen=True)
class Cost:
    seconds: float
    peak_rss: int


def measure(*command):
    runner = [sys.executable, "-S", "-c", _RUNNER, *map(str, command)]
    finished = subprocess.run(runner, capture_output=True, text=True, check=True)
    status, *cost = json.loads(finished.stdout)
    assert status == 0, f"{command} failed:\n{finished.stderr}"
    return Cost(*cost)
