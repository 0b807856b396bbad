"""An argparse parser that raises `OptionError`, and refuses repeated or abbreviated flags."""

from argparse import Action, ArgumentParser, HelpFormatter, Namespace
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn

from ckptreg.errors import OptionError, close_matches


class _Once(Action):
    """Refuse a second value, where argparse would silently keep the last."""

    def __call__(
        self, parser: ArgumentParser, args: Namespace, value: Any, flag: str | None = None
    ) -> None:
        if getattr(args, self.dest) is not self.default:
            parser.error(f"{flag} is given twice")
        setattr(args, self.dest, value)


class _Formatter(HelpFormatter):
    def __init__(self, prog: str) -> None:
        super().__init__(prog, max_help_position=30)

    def _format_action_invocation(self, action: Action) -> str:
        """Name the value once, after all of a flag's names."""
        return " ".join(filter(None, [", ".join(action.option_strings), str(action.metavar or "")]))


class Parser(ArgumentParser):
    """`names` are a flag's spellings with spaces between, such as `-n --dry-run`."""

    def __init__(self, prog: str) -> None:
        # A flag that is added later could make an abbreviation ambiguous.
        super().__init__(prog, allow_abbrev=False, add_help=False, formatter_class=_Formatter)
        self._add: Callable[..., Action] = self.add_argument_group("arguments").add_argument

    @property
    def flags(self) -> Mapping[str, Action]:
        return self._option_string_actions

    def heading(self, title: str) -> None:
        """List the flags that follow under `title` in the help."""
        self._add = self.add_argument_group(title).add_argument

    def switch(self, names: str, help: str, action: str = "store_true") -> None:
        self._add(*names.split(), action=action, help=help)

    def value(self, names: str, metavar: str, help: str, **settings: Any) -> None:
        self._add(*names.split(), action=_Once, metavar=metavar, help=help, **settings)

    def repeated(self, names: str, metavar: str, help: str) -> None:
        help += " May be repeated."
        self._add(*names.split(), action="append", default=[], metavar=metavar, help=help)

    def synopsis(self) -> str:
        """The command with what it requires. The flags that may be left out are one word."""
        needed = [
            action for action in self._actions if action.required or not action.option_strings
        ]
        formatter = HelpFormatter(self.prog, width=1000)
        formatter.add_usage(None, needed, [])
        return f"{formatter.format_help().strip()} [flags]"

    def format_flags(self) -> str:
        """The help's groups of arguments, without argparse's usage, which lists each flag again."""
        return self.format_help().partition("\n\n")[2]

    def parse(self, arguments: Sequence[str]) -> Namespace:
        args, unknown = self.parse_known_args(arguments)
        unknown = [word for word in unknown if word != "--"]
        for word in unknown:
            if word.startswith("-"):
                raise self.unknown_flag(word.partition("=")[0])
        if unknown:
            self.error(f"{unknown[0]!r} is one argument too many")
        return args

    def unknown_flag(self, flag: str) -> OptionError:
        close = close_matches(flag, (each for each in self.flags if each.startswith("--")))
        advice = f"Did you mean {close[0]!r}?" if close else f"See `{self.prog} --help`."
        return OptionError(f"{self.prog} has no flag {flag}. {advice}")

    def error(self, message: str) -> NoReturn:
        raise OptionError(f"{message[0].upper()}{message[1:]}. See `{self.prog} --help`.")
