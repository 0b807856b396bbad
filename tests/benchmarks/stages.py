"""Where a conversion's time goes: `python -m tests.benchmarks.stages RESULT.json convert ...`.

It is the command, with a clock read around the engine's calls and around every import.
"""

import importlib
import json
import sys
import threading
import time

STAGES = ("Imports", "Headers", "Planning", "Moving bytes")


def main(result, *arguments):
    spent, running, since = dict.fromkeys(STAGES, 0.0), ["Planning"], time.perf_counter()

    def charge():
        nonlocal since
        spent[running[-1]] -= since - (since := time.perf_counter())

    def clock(stage, owner, name):
        function = getattr(owner, name)

        def timed(*args):
            if threading.current_thread() is not threading.main_thread():
                return function(*args)
            charge()
            running.append(stage)
            try:
                return function(*args)
            finally:
                charge()
                running.pop()

        setattr(owner, name, timed)

    clock("Imports", importlib._bootstrap, "_find_and_load")
    from ckptreg.__main__ import tune_process

    tune_process()
    from ckptreg.cli.main import main as command
    from ckptreg.engine import execution
    from ckptreg.pipeline import convert
    from ckptreg.registry import Registry

    clock("Imports", Registry, "load_installed")
    clock("Headers", convert, "open_request")
    clock("Moving bytes", execution.Rounds, "run")
    clock("Moving bytes", execution.Rounds, "finish")
    assert command(arguments) == 0
    charge()
    with open(result, "w") as file:
        json.dump(spent, file)


if __name__ == "__main__":
    main(*sys.argv[1:])
