"""The flags that change a checkpoint between reading and writing."""

from argparse import Namespace
from collections.abc import Iterator

from ckptreg import transforms
from ckptreg.cli import flags
from ckptreg.cli.parser import Parser
from ckptreg.errors import OptionError
from ckptreg.transforms.base import Transform


def declare(parser: Parser) -> None:
    parser.heading("transforms (all names are the source's)")
    parser.value("--weights", "WHICH", "Take as the model: master, ema, or a key of extra state.")
    parser.repeated("--drop", "PART", "Leave out optimizer, extra or rank-state.")
    parser.repeated("--tie", "A=B", "Two equal tensors are one weight.")
    parser.repeated("--only", "GLOB", "Keep only the tensors that match.")
    parser.repeated("--exclude", "GLOB", "Leave out the tensors that match, or extra/KEY.")
    parser.value("--dtype", "DTYPE", "Cast the floating point weights, as in bf16.")
    parser.repeated("--keep-dtype", "GLOB", "Tensors that --dtype spares.")
    parser.repeated("--rename", "OLD=NEW", "A name, a leading module, or a pattern with *.")
    parser.switch("--plain", "Flatten foreign objects, for weights_only=True.")


def chosen(given: Namespace) -> Iterator[Transform]:
    """In an order that lets every flag speak of the source's names."""
    if given.keep_dtype and given.dtype is None:
        raise OptionError("--keep-dtype spares tensors from --dtype, which is not given.")
    if given.weights is not None:
        yield transforms.use_weights(given.weights)
    if given.drop:
        yield transforms.drop(*",".join(given.drop).split(","))
    for pair in given.tie:
        yield transforms.tie(*flags.pairs("--tie", [pair]).popitem())
    if given.only:
        yield transforms.only(*given.only)
    if given.exclude:
        yield transforms.exclude(*given.exclude)
    if given.dtype is not None:
        yield transforms.cast(given.dtype, given.keep_dtype)
    if given.rename:
        yield transforms.rename(flags.pairs("--rename", given.rename))
    if given.plain:
        yield transforms.plain()
