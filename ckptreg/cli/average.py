"""`ckptreg average`."""

import re
from argparse import Namespace

import ckptreg
from ckptreg import transforms
from ckptreg.cli import convert, flags
from ckptreg.cli.parser import Parser
from ckptreg.reading.detection import for_weights
from ckptreg.reading.opening import open_checkpoint
from ckptreg.reading.rules import load_rules

EXAMPLES = """
# Average two steps of a run
ckptreg average run/step_800 run/step_900 --out mean.safetensors
# Give the second three times the weight of the first
ckptreg average a b --out soup --coefficients 1,3 --to hf
"""


def add_arguments(parser: Parser) -> None:
    parser.value("sources", "SRC", "The checkpoints, in any formats and layouts.", nargs="+")
    parser.value("-o --out", "DST", "The file or folder to write.", dest="dst", required=True)
    about = "One for each source, such as 1,2,1. They are divided by their sum. By default equal."
    parser.value("--coefficients", "LIST", about)
    parser._negative_number_matcher = re.compile(r"-\.?\d")  # so that -1,2 is not taken for a flag
    convert.add_flags(parser)


def run(args: Namespace) -> int:
    applied: dict[str, object] = {"src_fmt": None, "read_option": [], "weights": None}
    return convert.write(Namespace(**vars(args) | applied), lambda: _mean(args))


def _mean(args: Namespace) -> ckptreg.Checkpoint:
    options, rules = flags.pairs("-r", args.read_option), load_rules(args.rules)
    sources = [
        open_checkpoint(path, args.src_fmt, options, rules, for_weights) for path in args.sources
    ]
    if args.weights is not None:
        sources = list(map(transforms.use_weights(args.weights), sources))
    coefficients = None if args.coefficients is None else args.coefficients.split(",")
    return ckptreg.average(sources, coefficients)
