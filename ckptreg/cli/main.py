"""The entry point: it runs one command, and turns every refusal into one line and exit code 2."""

import os
import sys
from collections.abc import Sequence

from cyclopts import App, CycloptsError, Parameter

from ckptreg.cli import terminal
from ckptreg.cli.check import check
from ckptreg.cli.convert import convert
from ckptreg.cli.diff import diff
from ckptreg.cli.digest import digest
from ckptreg.cli.formats import formats
from ckptreg.cli.inspect import inspect
from ckptreg.errors import CkptregError
from ckptreg.storage.urls import redacted

_REFUSED, _INTERRUPTED, _PIPE_CLOSED = 2, 130, 141

app = App(
    name="ckptreg",
    help="Convert training checkpoints between formats and parallel layouts, bit for bit.",
    help_format="plaintext",
    default_parameter=Parameter(negative=(), show_default=False),
    result_action="return_value",
)
for command in convert, inspect, check, diff, digest, formats:
    app.command(command)


def main(arguments: Sequence[str] | None = None) -> int:
    arguments = sys.argv[1:] if arguments is None else arguments
    try:
        code: int | None = app(arguments, exit_on_error=False, print_error=False)
        sys.stdout.flush()
    except (CkptregError, CycloptsError) as error:
        message = redacted(str(error))  # it may quote an argument
        terminal.complain("error", message)
        if "--json" in arguments:
            terminal.say_json({"error": message, "kind": type(error).__name__})
        return _REFUSED
    except KeyboardInterrupt:
        return _INTERRUPTED
    except BrokenPipeError:  # `| head` has seen enough; Python would complain again on exit
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return _PIPE_CLOSED
    return code or 0
