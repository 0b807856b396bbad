"""Comparing two checkpoints, whatever their formats and layouts."""

from collections.abc import Callable
from functools import partial
from typing import Any, Literal

import attrs
from attrs import evolve, frozen

from ckptreg.checkpoint import Checkpoint, trees
from ckptreg.checkpoint.adam import with_implied_settings
from ckptreg.contract import Reader
from ckptreg.engine.settings import DEFAULT_MEMORY, Progress, Settings
from ckptreg.errors import OptionError, UnsupportedError, some
from ckptreg.notes import Fault, Note
from ckptreg.quantization.dequantizing import coded_tensors, dequantized
from ckptreg.quantization.schemes import find_weights
from ckptreg.reading.opening import Readable, open_checkpoint
from ckptreg.reading.rules import RulesLike, load_rules
from ckptreg.tensor import Tensor
from ckptreg.verify.entries import (
    ABSENT,
    Globs,
    Pair,
    contents,
    has_plain_keys,
    keyed_like,
    label_of,
    paired,
    selected,
    warnings_of,
)
from ckptreg.verify.read_pass import run_scans
from ckptreg.verify.scans import Compare, Tolerance, totals


@frozen
class Mismatch:
    key: str
    kind: Literal["only-in-a", "only-in-b", "shape", "dtype", "values"]
    message: str
    count: int | None = None
    """How many of a tensor's elements differ."""
    largest: float | None = None
    """The largest absolute difference among them."""
    relative: float | None = None
    """With `by_error`, the norm of the tensors' difference over the norm of B's."""

    def __str__(self) -> str:
        return f"{self.key}: {self.message}"


@frozen(kw_only=True)
class Diff:
    differences: tuple[Mismatch, ...]
    faults: tuple[Fault, ...]
    """Records of either checkpoint that fail their own checksums."""
    warnings: list[str]
    """The warnings of the two readers. What they left out was not compared."""
    tensors: int
    """How many tensors were compared."""
    nbytes: int

    @property
    def equal(self) -> bool:
        return not (self.differences or self.faults)

    def to_dict(self) -> dict[str, Any]:
        """Plain data, as `--json` prints it."""
        return {"equal": self.equal, **attrs.asdict(self)}


def open_pair(*sides: Callable[..., Checkpoint]) -> list[Checkpoint]:
    """Open both sides. Beside an export, a step folder is read as the format of its weights."""
    in_part: set[int] = set()

    def suffices(side: int, reader: Reader) -> bool:
        in_part.add(side)
        return True

    found = [opener(suffices=partial(suffices, side)) for side, opener in enumerate(sides)]
    if any(side not in in_part and not each.optimizer for side, each in enumerate(found)):
        return found
    return [sides[side]() if side in in_part else each for side, each in enumerate(found)]


def diff(
    a: Readable,
    b: Readable,
    *,
    rules: RulesLike = (),
    atol: float | None = None,
    rtol: float | None = None,
    ignore_dtype: bool = False,
    by_error: bool = False,
    only: Globs = (),
    exclude: Globs = (),
    max_memory: int | str = DEFAULT_MEMORY,
    jobs: int | None = None,
    progress: Progress | None = None,
) -> Diff:
    """Compare model, optimizer and extra state: bit for bit, unless a tolerance is given.

    With `by_error`, the tensors whose values differ come first, by falling relative error, and
    quantized weights are compared by the values that they stand for.
    """
    if not all(bound is None or bound >= 0 for bound in (atol, rtol)):
        raise OptionError("A tolerance must be a number, and not negative.")
    tolerance = None if atol is None and rtol is None else Tolerance(atol or 0, rtol or 0)
    settings = Settings(max_memory=max_memory, jobs=jobs, progress=progress)
    rules = load_rules(rules)
    a, b = open_pair(*(partial(open_checkpoint, side, rules=rules) for side in (a, b)))
    decoded: set[trees.Path] = set()
    if by_error:
        (a, of_a), (b, of_b) = _with_values(a), _with_values(b)
        decoded = {("model", name) for name in of_a | of_b}
    pairs = _entry_pairs(keyed_like(a, b), keyed_like(b, a))

    found: dict[trees.Path, list[Mismatch]] = {}
    scans: dict[trees.Path, list[Compare]] = {}
    for path in selected(list(pairs), only, exclude):
        any_dtype = ignore_dtype or path in decoded
        found[path], scans[path] = _compare_structure(pairs[path], tolerance, any_dtype)
    keyed = [(path, evolve(scan, takes_norms=by_error)) for path in scans for scan in scans[path]]
    results, faults = run_scans((scan for _, scan in keyed), settings, collect="checksums")
    for path, total in totals(keyed, results).items():
        message = f"{total}, of {sum(scan.tensor.numel for scan in scans[path])}"
        mismatch = Mismatch(label_of(path), "values", message, total.count, total.largest)
        if by_error:
            message = f"relative error {total.relative:.3g}; {message}"
            mismatch = evolve(mismatch, message=message, relative=total.relative)
        found[path].append(mismatch)
    mismatches = [mismatch for each in found.values() for mismatch in each]
    mismatches.sort(key=lambda each: (each.relative is None, -(each.relative or 0)))
    return Diff(
        differences=tuple(mismatches),
        faults=tuple(faults),
        warnings=[f"A: {w}" for w in warnings_of(a)] + [f"B: {w}" for w in warnings_of(b)],
        tensors=len(keyed),
        nbytes=sum(scan.tensor.nbytes for _, scan in keyed),
    )


def _with_values(checkpoint: Checkpoint) -> tuple[Checkpoint, set[str]]:
    """Dequantize, without rounding. Also return the names of the weights that were quantized."""
    if not (coded := coded_tensors(checkpoint)):
        return checkpoint, set()
    try:
        plain, names = dequantized(checkpoint, "float32"), set(find_weights(checkpoint))
        message = "Quantized weights are compared by their values, and not by codes and scales."
    except UnsupportedError:
        plain, names = checkpoint, set()
        message = f"{some(coded, 3)} cannot be dequantized, so the errors are those of their codes."
    return plain.with_notes(Note("warning", message)), names


def _entry_pairs(a: Checkpoint, b: Checkpoint) -> dict[trees.Path, Pair]:
    """Pair all entries: first those of `a`, and then those that only `b` has."""
    if (ours := a.optimizer) and (theirs := b.optimizer):
        # A default that a conversion spells out for another Adam class is no difference.
        a = evolve(a, optimizer=with_implied_settings(ours, theirs))
        b = evolve(b, optimizer=with_implied_settings(theirs, ours))
    left, right = contents(a), contents(b)
    pairs = [
        pair
        for part in left
        for pair in paired(left[part] or ABSENT, right[part] or ABSENT, _has_entries, (part,))
    ]
    return {pair.path: pair for pair in sorted(pairs, key=lambda pair: pair.left is ABSENT)}


def _has_entries(node: Any, _: Any) -> bool:
    """An empty dict, or a list of plain values such as `betas`, is itself one entry."""
    if isinstance(node, list | tuple):
        return any(isinstance(item, dict | Tensor) for item in node)
    return has_plain_keys(node) and bool(node)


def _compare_structure(
    pair: Pair, tolerance: Tolerance | None, ignore_dtype: bool
) -> tuple[list[Mismatch], list[Compare]]:
    """Return the mismatches that need no reading, and the scans that compare the rest."""
    label, a, b = label_of(pair.path), pair.left, pair.right
    if b is ABSENT:
        return [Mismatch(label, "only-in-a", "only in A")], []
    if a is ABSENT:
        return [Mismatch(label, "only-in-b", "only in B")], []
    found, scans = [], []
    same, tensors = pair.match()
    if not (same or (tolerance and _close(a, b, tolerance))):
        found.append(Mismatch(label, "values", _contrast(a, b)))
    for x, y in tensors:
        if x.dtype != y.dtype and not ignore_dtype:
            found.append(Mismatch(label, "dtype", f"{x.dtype} against {y.dtype}"))
        if x.shape != y.shape:
            found.append(Mismatch(label, "shape", f"shape {x.shape} against {y.shape}"))
        else:
            scans.append(Compare(x, y, tolerance, label=label))
    return found, scans


def _close(a: Any, b: Any, tolerance: Tolerance) -> bool:
    floats = isinstance(a, float) and isinstance(b, float)
    return floats and abs(a - b) <= tolerance.absolute + tolerance.relative * abs(b)


def _contrast(a: Any, b: Any) -> str:
    """Describe the first place at which two values differ."""
    for (path, x), (other, y) in zip(trees.walk(a), trees.walk(b), strict=False):
        if path != other:
            break
        is_leaf = next(trees.children(x), None) is None
        if type(x) is not type(y) or (is_leaf and not trees.same(x, y, lambda *_: True)):
            place = f"at {trees.dotted(path)}, " if path else ""
            return f"{place}{trees.brief(x)} against {trees.brief(y)}"
    return f"{trees.brief(a)} against {trees.brief(b)}"
