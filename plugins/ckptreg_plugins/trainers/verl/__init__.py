"""`verl`: a `global_step_N` of verl's PPO or SFT trainer, or the run's folder around it."""

from ckptreg import toolkit as kit
from ckptreg_plugins.trainers.verl.reader import VerlReader
from ckptreg_plugins.trainers.verl.writer import VerlWriter


@kit.hookimpl
def ckptreg_readers() -> list[kit.Reader]:
    return [VerlReader()]


@kit.hookimpl
def ckptreg_writers() -> list[kit.Writer]:
    return [VerlWriter()]
