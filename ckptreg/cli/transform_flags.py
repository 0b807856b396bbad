"""The flags that change a checkpoint between reading and writing."""

from argparse import Namespace
from collections.abc import Iterator

from ckptreg import transforms
from ckptreg.checkpoint import Transform
from ckptreg.cli import flags
from ckptreg.cli.parser import Parser
from ckptreg.errors import OptionError


def add_arguments(parser: Parser) -> None:
    parser.heading("transforms (all names are the source's)")
    parser.value("--weights", "WHICH", "Take as the model: master, ema, or a key of extra state.")
    parser.repeated("--drop", "PART", "Leave out optimizer, extra or rank-state.")
    parser.repeated("--tie", "A=B", "Two equal tensors are one weight.")
    parser.repeated("--only", "GLOB", "Keep only the tensors that match.")
    parser.repeated("--exclude", "GLOB", "Leave out the tensors that match, or extra/KEY.")
    parser.value("--adapter", "DIR", "Put this LoRA adapter inside the model.")
    parser.switch("--merge-lora", "Add the LoRA adapter to the weights.")
    parser.value("--dtype", "DTYPE", "Cast or dequantize the weights, as in bf16.")
    parser.repeated("--keep-dtype", "GLOB", "Tensors that --dtype and --quantize spare.")
    parser.value(
        "--quantize",
        "SCHEME",
        "Quantize the linear layers: fp8, fp8-channel or int8.",
        type=str.lower,
    )
    parser.repeated("--quantize-also", "GLOB", "Further weights to quantize, such as the head.")
    parser.repeated("--rename", "OLD=NEW", "A name, a leading module, or a pattern with *.")
    parser.switch("--plain", "Flatten foreign objects, for weights_only=True.")
    parser.switch("--release", "Leave out the trainer's state and pickles. --to defaults to hf.")
    parser.heading("changes to the model (in this order, after the transforms)")
    parser.value("--vocab-size", "N", "Grow or trim the embedding and the head.", type=int)
    parser.value("--layers", "LIST", "The layers to keep, in their new order, as in 0-15,8-23.")
    parser.value("--upcycle", "EXPERTS", "Make each MLP that many equal experts.", type=int)
    parser.repeated("--reset-optimizer", "GLOB", "Parameters whose optimizer state starts afresh.")


def selected(args: Namespace) -> Iterator[Transform]:
    """Yield the transforms. Renaming comes late, so that every flag uses the source's names."""
    if args.keep_dtype and args.dtype is None and args.quantize is None:
        raise OptionError("--keep-dtype spares tensors from --dtype, which is not given.")
    if args.quantize_also and args.quantize is None:
        raise OptionError("--quantize-also adds tensors to --quantize, which is not given.")
    if args.weights is not None:
        yield transforms.use_weights(args.weights)
    if args.drop:
        yield transforms.drop(*",".join(args.drop).split(","))
    for pair in args.tie:
        yield transforms.tie(*flags.pairs("--tie", [pair]).popitem())
    if args.only:
        yield transforms.only(*args.only)
    if args.exclude:
        yield transforms.exclude(*args.exclude)
    if args.adapter is not None:
        yield transforms.with_adapter(args.adapter)
    if args.merge_lora:
        yield transforms.merge_lora()
    if args.dtype is not None:
        yield transforms.cast(args.dtype, args.keep_dtype)
    if args.quantize is not None:
        yield transforms.quantize(args.quantize, args.keep_dtype, args.quantize_also).choose
    if args.rename:
        yield transforms.rename(flags.pairs("--rename", args.rename))
    if args.plain:
        yield transforms.plain()
    if args.release:
        yield transforms.for_release()
    if args.vocab_size is not None:
        yield transforms.vocab_size(args.vocab_size)
    if args.layers is not None:
        yield transforms.layers(args.layers)
    if args.upcycle is not None:
        yield transforms.upcycle(args.upcycle)
    if args.reset_optimizer:
        yield transforms.reset_optimizer(*args.reset_optimizer)
    if args.quantize is not None:  # as the last transform, it waits for the output's names
        yield transforms.quantize(args.quantize)
