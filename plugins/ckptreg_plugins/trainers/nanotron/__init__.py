"""`nanotron`: the step folders of Hugging Face's nanotron, and its names for Llama and Qwen2."""

from ckptreg import toolkit as kit


# The conventions are a plugin of their own, which must not import the reader or the writer.
@kit.hookimpl
def ckptreg_readers() -> list[kit.Reader]:
    from ckptreg_plugins.trainers.nanotron.trainer import NanotronReader

    return [NanotronReader()]
