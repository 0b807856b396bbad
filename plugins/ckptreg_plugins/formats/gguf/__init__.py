"""`gguf`: one file that llama.cpp runs, with the model's settings and its tokenizer.

Checked against llama.cpp b9222 and the `gguf` package 0.19. That package is an extra, so the
modules that import it are imported only once a file is read or written.
"""

from ckptreg import toolkit as kit
from ckptreg_plugins.formats.gguf.reader import GgufReader
from ckptreg_plugins.formats.gguf.writer import GgufWriter

CKPTREG_API = 2


@kit.hookimpl
def ckptreg_readers() -> list[kit.Reader]:
    return [GgufReader()]


@kit.hookimpl
def ckptreg_writers() -> list[kit.Writer]:
    return [GgufWriter()]
