"""Byte counts as people write them."""

import re

from ckptreg.errors import OptionError

_UNITS = "KMGTP"


def parse_size(size: int | str) -> int:
    """Bytes in `size`. `256M` and `256MiB` are binary; `5GB` is decimal, as in Hugging Face."""
    match = re.fullmatch(r"\s*(\d+\.?\d*)\s*(?:([KMGTP])(I?B)?|B)?\s*", str(size).upper())
    if match:
        number, unit, ending = match.groups()
        scale = (1000 if ending == "B" else 1024) ** (_UNITS.index(unit) + 1) if unit else 1
        if nbytes := int(float(number) * scale):
            return nbytes
    raise OptionError(f"{size!r} is not a size. Write it like 4096, 256M or 5GB.")


def format_size(nbytes: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if nbytes < 1000:
            return f"{nbytes:.0f} B" if unit == "B" else f"{nbytes:.1f} {unit}"
        nbytes /= 1000
    return f"{nbytes:.1f} TB"
