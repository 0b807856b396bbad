"""The command, ended as it is about to copy: `python -m tests.benchmarks.first_byte convert ...`.

Its files are created sparse, so the output need not fit on the disk.
"""

import os
import sys

from ckptreg.__main__ import run, tune_process

if __name__ == "__main__":
    tune_process()
    from ckptreg.engine.steps import Copy

    os.posix_fallocate = lambda *_: None
    Copy.run = lambda *_: os._exit(0)
    sys.exit(run() or "The command copied nothing.")
