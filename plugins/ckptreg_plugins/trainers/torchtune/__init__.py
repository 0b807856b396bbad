"""`torchtune`: the output folders of torchtune's recipes, and its names for a model's blocks."""

from ckptreg import toolkit as kit
from ckptreg_plugins.trainers.torchtune.convention import TorchtuneNames
from ckptreg_plugins.trainers.torchtune.reader import TorchtuneReader
from ckptreg_plugins.trainers.torchtune.writer import TorchtuneWriter


@kit.hookimpl
def ckptreg_readers() -> list[kit.Reader]:
    return [TorchtuneReader()]


@kit.hookimpl
def ckptreg_writers() -> list[kit.Writer]:
    return [TorchtuneWriter()]


@kit.hookimpl
def ckptreg_conventions() -> list[kit.Convention]:
    return [TorchtuneNames()]
