"""Carrying out a plan."""

from contextlib import suppress
from typing import Any

from ckptreg.engine.destination import Destination
from ckptreg.engine.executor import executor_of, run_steps


def execute(destination: Destination) -> None:
    settings = destination.order.settings
    executor = executor_of(settings)

    def begin() -> Any:
        destination.claim()
        destination.check()
        return destination.stage(resume=False)

    try:
        rounds = destination.rounds(executor.once(begin), settings.block_bytes)
        with suppress(StopIteration):
            steps = next(rounds)
            while True:
                steps = rounds.send(run_steps(steps, settings))
        executor.once(destination.write_callbacks)
        executor.once(destination.publish)
    finally:
        if executor.leads:
            destination.release(keep=False)
