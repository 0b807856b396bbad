"""`olmo-core`: the step folders of Ai2's OLMo-core, and its names for a model's blocks."""

from ckptreg import toolkit as kit
from ckptreg_plugins.trainers.olmo_core.convention import OlmoCoreNames
from ckptreg_plugins.trainers.olmo_core.trainer import OlmoCoreReader, OlmoCoreWriter


@kit.hookimpl
def ckptreg_readers() -> list[kit.Reader]:
    return [OlmoCoreReader()]


@kit.hookimpl
def ckptreg_writers() -> list[kit.Writer]:
    return [OlmoCoreWriter()]


@kit.hookimpl
def ckptreg_conventions() -> list[kit.Convention]:
    return [OlmoCoreNames()]
