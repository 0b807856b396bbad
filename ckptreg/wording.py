"""Rewording messages for a Python caller, who has arguments where the command has flags.

Messages are written once, with flags. Errors and notes pass through `for_caller`, which looks each
flag up in `FLAGS`. A test checks that the table has every flag that a message names.
"""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple


class Argument(NamedTuple):
    """How Python spells a flag. `{}` stands for its value, and `{key}` for the part before `=`."""

    bare: str
    with_value: str | None = None
    words: str = "(?!)"
    """The plain words that are its value. Any other is taken for the rest of the sentence."""
    in_convert: tuple[str, str] | None = None
    """Both spellings in `convert`, which has two formats, and so two of some arguments."""


def _transform(name: str, words: str = "(?!)", arguments: str = "{}") -> Argument:
    return Argument(f"transforms.{name}", f"transforms.{name}({arguments})", words)


def _option(table: str) -> Argument:
    return Argument("{key}", "{key}={}", r"\w+", (table + '["{key}"]', table + '={{"{key}": {}}}'))


_LAST_WORD = r"\w+(?=\.)"
FLAGS = {
    "-r": _option("src_options"),
    "-w": _option("dst_options"),
    "--read-like": Argument("like=read(...)", "like=read(..., {key}={})"),
    "--from": Argument("fmt=", "fmt={}", r"\w+", ("src_fmt=", "src_fmt={}")),
    "--to": Argument("fmt=", "fmt={}", r"\w+", ("dst_fmt=", "dst_fmt={}")),
    "--layout": Argument("layout=", 'layout="{text}"'),
    "--like": Argument("like=", "like={}"),
    "--rules": Argument("rules=", "rules={}"),
    "--executor": Argument("executor=", "executor={}", "threads|torchrun|ray"),
    "--jobs": Argument("jobs=", "jobs={}"),
    "--max-memory": Argument("max_memory=", "max_memory={}"),
    "--dry-run": Argument("dry_run=True"),
    "--no-fsync": Argument("fsync=False"),
    "--no-space-check": Argument("space_check=False"),
    "--overwrite": Argument("overwrite=True"),
    "--resume": Argument("resume=True"),
    "--strict": Argument("strict=True"),
    "--verify": Argument("verify=True"),
    "--allow-inf": Argument("allow_inf=", "allow_inf={}"),
    "--adapter": _transform("with_adapter"),
    "--drop": _transform("drop", "optimizer|extra|rank-state"),
    "--dtype": _transform("cast"),
    "--exclude": _transform("exclude", _LAST_WORD),
    "--keep-dtype": Argument("keep=", "keep={}"),
    "--layers": _transform("layers", arguments='"{text}"'),
    "--merge-lora": Argument("transforms.merge_lora()"),
    "--only": _transform("only", _LAST_WORD),
    "--plain": Argument("transforms.plain()"),
    "--quantize": _transform("quantize"),
    "--quantize-also": Argument("also=", "also={}"),
    "--release": Argument("transforms.for_release()"),
    "--rename": _transform("rename", arguments='{{"{key}": "{right}"}}'),
    "--reset-optimizer": _transform("reset_optimizer", _LAST_WORD),
    "--tie": _transform("tie", arguments='"{key}", "{right}"'),
    "--upcycle": _transform("upcycle"),
    "--vocab-size": _transform("vocab_size"),
    "--weights": _transform("use_weights", "master|ema"),
}

# A flag and its value are whole words, so a path or a dotted name that contains one does not match.
_END = r"(?=[.,;:)]*(?!\S))"
_FLAG = rf"(?<![^\s(])(?P<flag>--[a-z][a-z0-9-]*|-[rw]){_END}"
_VALUE = rf"(?: (?P<value>(?:[\w.]+=)?'[^']*'|(?!-)\S*?[^\s.,;:)]){_END})?"
_QUOTED = r"""`[^`]*`|(?<!\w)'[^']*'(?!\w)|(?<!\w)"[^"]*"(?!\w)"""
_COMMAND = r"\bckptreg (?:convert|average|inspect|check|diff|digest|selftest) .*?(?=\.\s|$)"
_WORDS_WITH_FLAGS = r"(?<![^\s(])-(?:-[a-z]|[rw]\b)(?:'[^']*'|\S)*(?: (?!-)(?:'[^']*'|\S)+)?"
_PIECES = (
    rf"{_QUOTED}|{_COMMAND}|(?P<flags>{_WORDS_WITH_FLAGS}(?:(?<![.,;:]) {_WORDS_WITH_FLAGS})*)"
)

_function: ContextVar[str | None] = ContextVar("function", default=None)
_commands = 0  # not a context variable, since a command's threads must see it too


@contextmanager
def as_command() -> Iterator[None]:
    """Leave flags as they are while the command line runs."""
    global _commands
    _commands += 1
    try:
        yield
    finally:
        _commands -= 1


def is_command() -> bool:
    return _commands > 0


@contextmanager
def as_function(name: str) -> Iterator[None]:
    """Name the arguments of this function, unless the user called another that calls it."""
    token = _function.set(_function.get() or name)
    try:
        yield
    finally:
        _function.reset(token)


def called_function() -> str | None:
    return _function.get()


def for_caller(message: str, function: str | None = None) -> str:
    """Replace our flags with Python's arguments, unless the command line is running.

    Quoted text, whole commands, and flags next to another program's are left as they are.
    """
    if is_command() or not re.search(r"(?<![^\s(])-[-rw]", message):
        return message
    in_convert = (function or called_function()) == "convert"

    def reworded(piece: re.Match[str]) -> str:
        flags = [found["flag"] for found in re.finditer(_FLAG, piece["flags"] or "")]
        if not flags or any(flag not in FLAGS for flag in flags):
            return piece[0]
        return re.sub(_FLAG + _VALUE, lambda found: _spelled(found, in_convert), piece[0])

    return re.sub(_PIECES, reworded, message)


def _spelled(found: re.Match[str], in_convert: bool) -> str:
    argument, text = FLAGS[found["flag"]], found["value"] or ""
    bare, with_value = (in_convert and argument.in_convert) or argument[:2]
    is_word = text.isalpha() and text.islower()
    rest = found.string[found.end("flag") + 1 :]
    if not (text and with_value) or (is_word and not re.match(rf"(?:{argument.words})\b", rest)):
        return f"{bare.format(key='KEY')} {text}".rstrip()
    key, equals, right = text.partition("=")
    if "{key}" in with_value and not equals:
        return bare.format(key=key) if "{key}" in bare else f"{bare} {text}"
    value = right if "{key}" in with_value else text
    return with_value.format(_literal(value), key=key, right=right, text=text)


def _literal(value: str) -> str:
    """Write a value as Python does. A placeholder such as `FILE` stays as it is."""
    if re.fullmatch(r"[A-Z]+|\d+(\.\d+)?|'.*'", value):
        return value
    return {"": "...", "true": "True", "false": "False"}.get(value, f'"{value}"')


def as_name(text: str) -> str:
    """Quote a name that looks like a flag, so that `for_caller` leaves it alone."""
    return text if for_caller(text) == text else repr(text)


def printable(text: object) -> str:
    """Escape control characters, so that a name cannot act on a terminal."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in str(text))
