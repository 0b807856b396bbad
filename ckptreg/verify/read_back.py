"""Reading staged output back through its reader, and comparing it with what it should hold."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import attrs

from ckptreg.checkpoint import Checkpoint, trees
from ckptreg.contract import Writer
from ckptreg.engine.settings import Settings
from ckptreg.errors import CkptregError, DamagedError, StorageError, UnsupportedError, some
from ckptreg.layout import Rule
from ckptreg.notes import Note
from ckptreg.plan import Plan, PlannedFile
from ckptreg.reading.opening import open_checkpoint
from ckptreg.registry import registry
from ckptreg.storage.location import Location
from ckptreg.tensor import Tensor
from ckptreg.verify.entries import ABSENT, has_plain_keys, keyed_like, label_of, paired
from ckptreg.verify.read_pass import run_scans
from ckptreg.verify.replica_checks import replica_comparisons, tie_comparisons
from ckptreg.verify.scans import Compare, file_bytes, is_comparable

_SHOWN = 10


class _Match(NamedTuple):
    """The output as it was read back, paired with the expected checkpoint."""

    actual: Checkpoint
    faults: list[str]
    """The differences that need no reading."""
    scans: list[Compare]
    """The comparisons of the tensors. Each has the start of a message as its label."""


class Verifier:
    """Checks that the output of `plan` reads back as `checkpoint`.

    `options` are the writer's, and `rules` are those of the output's layout.
    """

    def __init__(
        self,
        checkpoint: Checkpoint,
        plan: Plan,
        options: Any,
        writer: Writer,
        rules: Iterable[Rule],
    ) -> None:
        self._expected, self._plan, self._options = checkpoint, plan, options
        self._format, self._rules = writer.name, tuple(rules)
        self.nbytes = sum(tensor.nbytes for _, tensor in checkpoint.tensors())
        try:
            self._reader = registry().reader_for(writer)
        except CkptregError as error:
            raise UnsupportedError(f"--verify needs a reader for {writer.name}. {error}") from error

    def __call__(self, staged: Location, settings: Settings) -> list[Note]:
        actual, faults, scans = self._read_back(staged)
        count = len(set(scans))
        if not faults:
            # The scans read one replica of each shard. The others must be the same.
            copies = [*replica_comparisons(actual), *(c for c in actual.comparisons if c.fatal)]
            copies += tie_comparisons(actual).values()
            scans += self._side_files(staged)
            scans += [Compare(each.left, each.right, label=each.problem) for each in copies]
            faults = [
                f"{scan.label} in {difference.count} of {scan.tensor.numel} values"
                for scan, difference in run_scans(scans, settings).results.items()
                if difference.count
            ]
        if faults:
            raise _failure(some(faults, _SHOWN))
        message = f"Verified: {count} tensors read back as {self._format}, bit for bit."
        return [Note("info", message)]

    def _read_back(self, staged: Location) -> _Match:
        """Open the output. The reader is told where model and optimizer are only if it must be."""
        attempts: list[_Match] = []
        for options in self._reader_options():
            try:
                where = Location(staged.path, staged.store)
                actual = open_checkpoint(where, self._reader.full_name, options, self._rules)
            except StorageError:
                raise
            except CkptregError as error:
                if attempts:
                    break
                raise _failure(f"it cannot be read: {str(error).rstrip('.')}") from error
            attempts.append(_match(self._expected, actual))
            if not attempts[-1].faults:
                break
        return min(attempts, key=lambda attempt: len(attempt.faults))

    def _reader_options(self) -> Iterator[Mapping[str, Any]]:
        given, envelope = self._plan.read_options, self._expected.envelope
        yield given
        places = {"model_key": envelope.model_path, "optimizer_key": envelope.optimizer_path}
        hints = {}
        for name in places.keys() & attrs.fields_dict(self._reader.item.Options).keys():
            if (asked := getattr(self._options, name, None)) is not None:
                hints[name] = asked
            elif (path := places[name]) is not None:
                hints[name] = trees.dotted(path)
        if not self._expected.optimizer or envelope.optimizers:  # a key would pick one of several
            hints.pop("optimizer_key", None)
        if hints:
            yield {**hints, **given}

    def _side_files(self, staged: Location) -> Iterator[Compare]:
        """Yield a comparison for each side file that was copied, and not made anew."""
        for file in self._plan.files:
            # The name is tested first, because asking for a lazy file's segments plans it.
            source = self._expected.side_files.get(file.name)
            if source and isinstance(file, PlannedFile):
                original = file_bytes(source)
                if list(file.segments) == [original]:
                    copy = Tensor.from_source((staged / file.name).open(), "uint8", original.shape)
                    yield Compare(original, copy, label=f"{file.name} differs")


def _match(expected: Checkpoint, actual: Checkpoint) -> _Match:
    """Pair each expected tensor with the actual one, and compare all else.

    A format may add entries of its own, number the optimizer's parameters, and keep once what is
    equal on all ranks. It may not add to the model, nor lose or change anything.
    """
    faults = [f"model/{name} is new" for name in actual.model if name not in expected.model]
    scans: list[Compare] = []
    ranks = max(len(expected.rank_state), len(actual.rank_state))
    wanted, found = keyed_like(expected, actual), keyed_like(actual, expected)
    for pair in paired(_tree(wanted, ranks), _tree(found, ranks), _are_alike):
        label = label_of(pair.path)
        if pair.right is ABSENT:
            faults.append(f"{label} is missing")
        elif pair.left is not ABSENT:
            same, tensors = pair.match()
            if not (same and all(is_comparable(*both) for both in tensors)):
                faults.append(f"{label} is {pair.right!r:.60} and should be {pair.left!r:.60}")
            scans += [Compare(left, right, label=f"{label} differs") for left, right in tensors]
    return _Match(actual, faults, scans)


def _are_alike(a: Any, b: Any) -> bool:
    """Tell whether two nodes are dicts, or lists of one length."""
    if isinstance(a, dict) and isinstance(b, dict):
        return has_plain_keys(a) or has_plain_keys(b)
    return type(a) is type(b) is list and len(a) == len(b)


def _tree(checkpoint: Checkpoint, ranks: int) -> dict[str, Any]:
    """Return the parts, with the extra state folded into that of each of `ranks` ranks."""
    tree = checkpoint.parts()
    own = tree.pop("rank_state") or [{}] * ranks
    if own:
        shared = tree.pop("extra")
        tree["rank_state"] = [trees.merged(shared, state) for state in own]
    return tree


def _failure(faults: str) -> DamagedError:
    return DamagedError(f"The output failed verification, and was not published: {faults}.")
