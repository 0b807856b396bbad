"""Carrying out a plan."""

from ckptreg.engine.destination import Destination
from ckptreg.engine.executor import run_steps
from ckptreg.engine.output import LocalOutput
from ckptreg.engine.schedule import Schedule
from ckptreg.engine.settings import Settings
from ckptreg.plan import CallbackFile, Plan, PlannedFile
from ckptreg.storage.local import explained


def execute(plan: Plan, destination: Destination, settings: Settings) -> None:
    files = [file for file in plan.files if isinstance(file, PlannedFile)]
    with destination.staging() as folder:
        output = LocalOutput(folder, flush_early=settings.fsync)
        schedule = Schedule(files, output, settings.block_bytes)
        for file in files:
            output.create(file.name, file.size)
        for name, offset, data in schedule.headers(run_steps(schedule.copies, settings)):
            output.write(name, offset, data)
        for callback in plan.files:
            if isinstance(callback, CallbackFile):
                path = folder / callback.name
                with explained("write", path):
                    path.parent.mkdir(parents=True, exist_ok=True)
                    callback.write(path)
