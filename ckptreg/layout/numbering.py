"""The numbers of layers and experts in a tensor's name."""

import re

_NUMBERS = {
    "pp": re.compile(r"(?:^|(?<=\.))[0-9]{1,9}(?=\.)"),
    "ep": re.compile(r"(?:(?<=experts\.)|(?<=\.expert_))[0-9]{1,9}(?=\.|$)"),
}


def number_in(name: str, axis: str) -> re.Match[str] | None:
    """Find the number by which `pp` or `ep` places a tensor: its layer's, or its expert's."""
    return _NUMBERS[axis].search(name)
