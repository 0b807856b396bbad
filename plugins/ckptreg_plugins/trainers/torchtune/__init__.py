"""`torchtune`: the output folders of torchtune's recipes, and its names for a model's blocks."""

from ckptreg import toolkit as kit


# The conventions are a plugin of their own, which must not import the reader or the writer.
@kit.hookimpl
def ckptreg_readers() -> list[kit.Reader]:
    from ckptreg_plugins.trainers.torchtune.reader import TorchtuneReader

    return [TorchtuneReader()]


@kit.hookimpl
def ckptreg_writers() -> list[kit.Writer]:
    from ckptreg_plugins.trainers.torchtune.writer import TorchtuneWriter

    return [TorchtuneWriter()]
