"""Options of readers and writers: declared as attrs fields, and given as values or as text."""

import types
import typing
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Literal, TypeVar

import attrs

from ckptreg.errors import CkptregError, OptionError, nearest
from ckptreg.notes import Note

T = TypeVar("T")

_BOOLEANS = {
    **dict.fromkeys(["true", "yes", "on", "1"], True),
    **dict.fromkeys(["false", "no", "off", "0"], False),
}
_WORDS = tuple[str, ...]
_VALUES = {bool: "true|false", int: "INTEGER", float: "NUMBER", str: "TEXT", _WORDS: "A,B"}


@attrs.frozen
class NoOptions:
    pass


def option(default: Any, help: str, parse: Callable[[Any], Any] | None = None) -> Any:
    """Declare a field of an `Options` class.

    Text is converted to the field's type if that is `str`, `int`, `float`, `bool`, a `Literal` or
    `tuple[str, ...]` (words with commas between), with or without `None`. For any other type,
    `parse` converts what the user gave.
    """
    return attrs.field(default=default, metadata={"help": help, "parse": parse})


def make_options(kind: type[T], given: Mapping[str, Any], owner: str) -> T:
    fields, hints = attrs.fields_dict(kind), typing.get_type_hints(kind)  # type: ignore[arg-type]
    values = {}
    for key, value in given.items():
        name = key.replace("-", "_")
        if name not in fields:
            raise OptionError(f"The {owner} has no option {key!r}. {nearest(name, fields)}")
        parse = fields[name].metadata.get("parse")
        if value is not None:
            label = f"Option {name} of the {owner}"
            values[name] = parse(value) if parse else _convert(value, hints[name], label)
    try:
        return kind(**values)
    except CkptregError:
        raise
    except (TypeError, ValueError) as error:
        raise OptionError(f"The options of the {owner} are wrong: {error}.") from error


def describe_options(kind: type) -> list[dict[str, Any]]:
    hints = typing.get_type_hints(kind)
    return [
        {
            "name": field.name,
            "values": _values(_required(hints[field.name])),
            "default": field.default if isinstance(field.default, str | int | float) else None,
            "help": field.metadata.get("help", ""),
        }
        for field in attrs.fields(kind)
    ]


def _required(hint: Any) -> Any:
    if typing.get_origin(hint) in (typing.Union, types.UnionType):
        members = [member for member in typing.get_args(hint) if member is not type(None)]
        return members[0] if len(members) == 1 else hint
    return hint


def _values(hint: Any) -> str:
    if typing.get_origin(hint) is Literal:
        return "|".join(map(str, typing.get_args(hint)))
    return _VALUES.get(hint, "VALUE")


def _convert(value: Any, hint: Any, label: str) -> Any:
    hint = _required(hint)
    if typing.get_origin(hint) is Literal:
        choices = {str(choice): choice for choice in typing.get_args(hint)}
        if str(value) not in choices:
            raise OptionError(f"{label} cannot be {value!r}. {nearest(str(value), choices)}")
        return choices[str(value)]
    if hint not in _VALUES or type(value) is hint:
        return value
    try:
        if hint == _WORDS:
            words = value.split(",") if isinstance(value, str) else value
            return tuple(filter(None, map(str.strip, words)))
        if hint is not str:
            return _BOOLEANS[str(value).lower()] if hint is bool else hint(str(value))
    except (KeyError, TypeError, ValueError):
        pass
    raise OptionError(f"{label} takes {_values(hint)}, not {value!r}.")


def unused_options(options: Any, names: Iterable[str], reason: str) -> list[Note]:
    """Warn of each option in `names` that was given. `reason` says why it has no effect."""
    fields = attrs.fields_dict(type(options))
    given = (name for name in names if getattr(options, name) != fields[name].default)
    return [Note("warning", f"The option {name} is not used: {reason}.") for name in given]
