"""Changes to a pickle or a text that keep its syntax, and so reach the code behind the parser."""

import pickle
import pickletools
import re
from contextlib import suppress
from itertools import pairwise

_NUMBERS = [-1, 0, 1, 2, 3, 255, 1 << 16, 1 << 24, (1 << 31) - 1, 1 << 40, 1 << 64, 0.5, 1e999]
_VALUES = [*_NUMBERS, None, True, "", "x", "../x", "\ud800", b"x", (), [], {}, [[]], {"x": None}]
_PICKLED = [pickletools.optimize(pickle.dumps(value, 3))[2:-1] for value in _VALUES]
_WRITTEN = [
    *(str(number).encode() for number in _NUMBERS),
    *rb'null true NaN 1e999 "" "x" "../x" "\ud800" "\u0000" [] {} [[]] [1,2]'.split(),
]
_TEXT_ATOM = re.compile(rb'"[^"]*"|-?[0-9.]+|true|false|null|\[[^][]*\]|\{[^{}]+:[^{}[]*\}')
_ATOMS = re.compile("INT|LONG[14]|FLOAT|UNICODE|BYTES|NONE|TRUE|FALSE|EMPTY|^GLOBAL|GET")
_MAKERS = re.compile("REDUCE|BUILD|TUPLE|SETITEM|APPEND|PERSID")


def _pickle_spans(data):
    """The opcodes that push a value, and those that finish one, as far as `data` parses."""
    ops = []
    with suppress(ValueError):
        ops.extend((op.name, at) for op, _, at in pickletools.genops(data))
    spans = [(name, at, end) for (name, at), (_, end) in pairwise(ops)]
    atoms = [(at, end) for name, at, end in spans if _ATOMS.search(name)]
    return atoms, [end for name, _, end in spans if _MAKERS.search(name)]


def with_another_value(data, random):
    """`data` with one value replaced by an awkward one, or by one of its others."""
    if data.startswith(b"\x80"):
        (atoms, ends), awkward = _pickle_spans(data), _PICKLED
    else:
        atoms, ends, awkward = [m.span() for m in _TEXT_ATOM.finditer(data)], [], _WRITTEN
    if not atoms:
        return with_other_bytes(data, random)
    value = random.choice(awkward) if random.random() < 0.7 else data[slice(*random.choice(atoms))]
    if ends and random.random() < 0.3:
        end = random.choice(ends)
        return data[:end] + pickle.POP + value + data[end:]
    start, end = random.choice(atoms)
    return data[:start] + value + data[end:]


def with_other_bytes(data, random):
    """`data` with a few bytes overwritten, removed or inserted, or cut short."""
    at, size = random.randint(0, len(data)), random.choice([1, 1, 2, 4, 8])
    new = random.choice([b"\0" * size, b"\xff" * size, bytes([random.randint(0, 255)]) * size])
    rests = [new + data[at + size :]] * 5 + [data[at + size :], new + data[at:], b""]
    return data[:at] + random.choice(rests)
