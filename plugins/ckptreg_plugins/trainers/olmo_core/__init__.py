"""`olmo-core`: the step folders of Ai2's OLMo-core, and its names for a model's blocks."""

from ckptreg import toolkit as kit


# The conventions are a plugin of their own, which must not import the reader or the writer.
@kit.hookimpl
def ckptreg_readers() -> list[kit.Reader]:
    from ckptreg_plugins.trainers.olmo_core.trainer import OlmoCoreReader

    return [OlmoCoreReader()]


@kit.hookimpl
def ckptreg_writers() -> list[kit.Writer]:
    from ckptreg_plugins.trainers.olmo_core.trainer import OlmoCoreWriter

    return [OlmoCoreWriter()]
