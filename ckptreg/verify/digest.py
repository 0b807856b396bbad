"""Digests of tensors and of checkpoints. docs/how-to/checking.md defines them for good.

A tensor is hashed in leaves of a fixed size, so that threads can share a large one and the result
depends on neither their number nor the memory budget.
"""

import hashlib
from collections.abc import Iterable, Mapping
from typing import Any

import attrs
from attrs import frozen

from ckptreg.checkpoint import trees
from ckptreg.engine.settings import take_settings
from ckptreg.notes import Fault
from ckptreg.reading.opening import Readable, open_checkpoint
from ckptreg.reading.rules import RulesLike, load_rules
from ckptreg.tensor import Tensor
from ckptreg.verify.entries import Globs, contents, label_of, selected, warnings_of
from ckptreg.verify.read_pass import run_scans
from ckptreg.verify.scans import Hash

_VERSION = "ckptreg1"
_LEAF_BYTES = 4 << 20


@frozen(kw_only=True)
class Digest:
    """The result of `digest`. Two digests are equal when their `whole` is."""

    whole: str
    """The definition's version, a colon, and 64 hex digits."""
    by_part: Mapping[str, str] = attrs.field(eq=False)
    """The digests of `model`, `optim`, `extra` and any other first part of a label."""
    by_tensor: Mapping[str, str] = attrs.field(eq=False, repr=False)
    faults: tuple[Fault, ...] = attrs.field(eq=False)
    """Records that fail their own checksums. They are hashed as they are."""
    warnings: list[str] = attrs.field(eq=False)
    """The reader's warnings. What it left out was not hashed."""

    def to_dict(self) -> dict[str, Any]:
        """Plain data, as `--json` prints it."""
        return attrs.asdict(self)

    def __str__(self) -> str:
        return self.whole


def digest(
    path: Readable,
    fmt: str | None = None,
    *,
    rules: RulesLike = (),
    only: Globs = (),
    exclude: Globs = (),
    **options: Any,
) -> Digest:
    """Hash every tensor's name, dtype, shape and values, and nothing of how they are stored.

    `options` are the reader's, and `max_memory`, `jobs` and `progress`.
    """
    settings = take_settings(options, "progress")
    checkpoint = open_checkpoint(path, fmt, options, load_rules(rules))
    parts = contents(checkpoint)
    del parts["rank_state"]  # the state of ranks after the first depends on the layout
    tensors = dict(trees.tensors(parts))
    paths = selected(list(tensors), only, exclude)

    scans = {at: Hash(tensors[at], "sha256", _LEAF_BYTES, label=label_of(at)) for at in paths}
    leaves, faults = run_scans(scans.values(), settings, collect="checksums")
    hashes = {place: _of_tensor(scan.tensor, leaves[scan]) for place, scan in scans.items()}
    return Digest(
        whole=_of_all(hashes),
        by_part={
            part: _of_all({place: hashes[place] for place in paths if place[0] == part})
            for part in dict.fromkeys(place[0] for place in paths)
        },
        by_tensor={label_of(place): hashed.hex() for place, hashed in hashes.items()},
        faults=tuple(faults),
        warnings=warnings_of(checkpoint),
    )


def _of_tensor(tensor: Tensor, leaves: Iterable[bytes]) -> bytes:
    header = f"{_VERSION} {tensor.dtype.name} [{','.join(map(str, tensor.shape))}]\n"
    return hashlib.sha256(header.encode() + b"".join(leaves)).digest()


def _of_all(hashes: Mapping[trees.Path, bytes]) -> str:
    entries = (
        hashlib.sha256(label_of(place).encode(errors="surrogatepass")).digest() + hashed
        for place, hashed in hashes.items()
    )
    return f"{_VERSION}:{hashlib.sha256(b''.join(sorted(entries))).hexdigest()}"
