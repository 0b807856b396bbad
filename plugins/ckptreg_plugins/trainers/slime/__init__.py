"""`slime`: a run's folder of slime, or one `iter_N` in it."""

from ckptreg import toolkit as kit
from ckptreg_plugins.trainers.slime.reader import SlimeReader
from ckptreg_plugins.trainers.slime.writer import SlimeWriter


@kit.hookimpl
def ckptreg_readers() -> list[kit.Reader]:
    return [SlimeReader()]


@kit.hookimpl
def ckptreg_writers() -> list[kit.Writer]:
    return [SlimeWriter()]
