"""`nanotron`: the step folders of Hugging Face's nanotron, and its names for Llama and Qwen2."""

from ckptreg import toolkit as kit
from ckptreg_plugins.trainers.nanotron.convention import NanotronNames
from ckptreg_plugins.trainers.nanotron.trainer import NanotronReader


@kit.hookimpl
def ckptreg_readers() -> list[kit.Reader]:
    return [NanotronReader()]


@kit.hookimpl
def ckptreg_conventions() -> list[kit.Convention]:
    return [NanotronNames()]
