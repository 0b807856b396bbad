"""The child's side of `ask_library`. The last line of stdout is the answer, as JSON."""

import json
import os
import resource
import sys
from contextlib import suppress
from importlib import import_module

# A config comes from a checkpoint, and may claim a billion layers.
_MOST_BYTES = 8 << 30


def main(module: str) -> None:
    with suppress(ValueError):  # the limit is lower already
        resource.setrlimit(resource.RLIMIT_DATA, (_MOST_BYTES, _MOST_BYTES))
    print("\n" + json.dumps(import_module(module).answer(json.load(sys.stdin))), flush=True)
    os._exit(0)  # tearing torch down takes a second
