"""`hf-trainer` and `accelerate`, which share the files of FSDP runs."""

from ckptreg import toolkit as kit
from ckptreg_plugins.trainers.huggingface.accelerate import AccelerateReader, AccelerateWriter
from ckptreg_plugins.trainers.huggingface.trainer import HfTrainerReader, HfTrainerWriter


@kit.hookimpl
def ckptreg_readers() -> list[kit.Reader]:
    return [HfTrainerReader(), AccelerateReader()]


@kit.hookimpl
def ckptreg_writers() -> list[kit.Writer]:
    return [HfTrainerWriter(), AccelerateWriter()]
