"""Reading all of a checkpoint, and listing every fault that its files can show."""

import posixpath
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import attrs
from attrs import frozen

from ckptreg.checkpoint import Checkpoint, Comparison, trees
from ckptreg.containers.safetensors import load_safetensors
from ckptreg.containers.torch_save import load_torch_save
from ckptreg.engine.settings import Settings, take_settings
from ckptreg.errors import CkptregError, DamagedError, NotFoundError, UnsupportedError
from ckptreg.notes import Fault, FaultKind, Note, warnings_in
from ckptreg.reading.accounting import missing_weights
from ckptreg.reading.detection import detect
from ckptreg.reading.opening import Readable, open_checkpoint
from ckptreg.reading.rules import RulesLike, load_rules
from ckptreg.storage.location import Location
from ckptreg.tensor import Source, Tensor
from ckptreg.tensor.remainders import JoinedMaster, split_master
from ckptreg.verify.entries import Globs, label_of, matched
from ckptreg.verify.read_pass import run_scans
from ckptreg.verify.replica_checks import labelled_replicas, tie_comparisons
from ckptreg.verify.scans import (
    Compare,
    CountNonFinite,
    Hash,
    file_bytes,
    incomparable_message,
    is_comparable,
    totals,
)

_CONTAINERS: dict[str, Callable[[Source], Any]] = {
    ".safetensors": load_safetensors,
    **dict.fromkeys([".pt", ".pth", ".bin", ".ckpt"], load_torch_save),
}


@frozen(kw_only=True)
class Check:
    path: str | None
    format: str | None
    """None if the checkpoint was made in memory, or could not be opened."""
    faults: tuple[Fault, ...]
    notes: tuple[Note, ...]
    tensors: int
    nbytes: int

    @property
    def ok(self) -> bool:
        return not self.faults

    @property
    def warnings(self) -> list[str]:
        """The reader's doubts, and what it left out."""
        return warnings_in(self.notes)

    def to_dict(self) -> dict[str, Any]:
        """Plain data, as `--json` prints it."""
        notes = [{"kind": note.kind, "message": note.message} for note in self.notes]
        return {"ok": self.ok, **attrs.asdict(self), "notes": notes, "warnings": self.warnings}


def check(
    path: Readable,
    fmt: str | None = None,
    *,
    rules: RulesLike = (),
    allow_inf: Globs = (),
    **options: Any,
) -> Check:
    """Read the whole checkpoint, and list its damage as faults in the result.

    Only a path that is no checkpoint, or a checkpoint that needs an option, raises an error.
    `options` are the reader's, and `max_memory`, `jobs` and `progress`.
    """
    settings = take_settings(options, "progress")
    return find_faults(path, fmt, options, rules, allow_inf, settings)


def find_faults(
    path: Readable,
    fmt: str | None,
    options: Mapping[str, Any],
    rules: RulesLike,
    allow_inf: Globs,
    settings: Settings,
) -> Check:
    rules = load_rules(rules)
    place = path if isinstance(path, Checkpoint) else Location.of(path)
    if isinstance(place, Location) and not place.exists():
        detect(place)  # raises for a wrong path, unless it is the stem of some files
    try:
        checkpoint = open_checkpoint(path, fmt, options, rules)
    except (DamagedError, NotFoundError) as error:
        assert isinstance(place, Location)
        return _check_files(place, error, settings)

    tensors = dict(trees.tensors(checkpoint.parts()))
    allowed = matched(tensors, allow_inf, "--allow-inf")
    faults, counts = _read_everything(checkpoint, tensors, settings)
    faults += [Fault("inconsistent", note.message) for note in checkpoint.notes if note.is_fault]
    if missing := missing_weights(checkpoint):
        faults.append(Fault("no-weights", missing))
    notes = [note for note in checkpoint.notes if not (note.unless_format or note.is_fault)]
    for where, (nans, infinities) in counts.items():
        label = label_of(where)
        message = f"{label} has {nans} NaN and {infinities} infinite values."
        # Outside the model and its optimizer, an infinite "best loss so far" is usual.
        if where[0] in ("model", "optim") and (nans or where not in allowed):
            faults.append(Fault("not-finite", message, (label,)))
        else:
            notes.append(Note("info", message))
    return Check(
        path=checkpoint.origin.path if checkpoint.origin else None,
        format=checkpoint.origin.format if checkpoint.origin else None,
        faults=tuple(faults),
        notes=tuple(notes),
        tensors=len(tensors),
        nbytes=sum(tensor.nbytes for tensor in tensors.values()),
    )


def _read_everything(
    checkpoint: Checkpoint, tensors: Mapping[trees.Path, Tensor], settings: Settings
) -> tuple[list[Fault], dict[trees.Path, tuple[int, int]]]:
    """Return the faults, and the counts of NaN and of infinity for each tensor that has any."""
    counts: dict[CountNonFinite, trees.Path] = {}
    for where, tensor in tensors.items():
        counts.setdefault(CountNonFinite(tensor, label=label_of(where)), where)
    hashes = {each: Hash(file_bytes(each.file), each.algorithm) for each in checkpoint.file_sums}
    faults, keyed = [], []
    for kind, label, each in _comparisons(checkpoint):
        fault = Fault(kind, each.problem, (label,) if label else ())
        if not is_comparable(each.left, each.right):
            faults.append(attrs.evolve(fault, message=incomparable_message(each)))
        elif each.left != each.right:
            keyed.append((fault, Compare(each.left, each.right, label=label)))

    scans = [*counts, *(scan for _, scan in keyed), *hashes.values()]
    results, damage = run_scans(scans, settings, collect="everything")
    faults += damage
    faults += [
        Fault("checksum", listed.mismatch(hashed.hex()))
        for listed, scan in hashes.items()
        for hashed in results[scan]
        if hashed.hex() != listed.expected.lower()
    ]
    for fault, total in totals(keyed, results).items():
        faults.append(attrs.evolve(fault, message=f"{fault.message} ({total})."))
    return faults, {where: results[scan] for scan, where in counts.items() if any(results[scan])}


def _comparisons(checkpoint: Checkpoint) -> Iterator[tuple[FaultKind, str, Comparison]]:
    """Yield all that should be equal, with the kind of fault and the label of the tensor."""
    model = checkpoint.model
    for label, comparison in labelled_replicas(checkpoint):
        yield "replicas", label, comparison
    for alias, comparison in tie_comparisons(checkpoint).items():
        yield "tie", f"model/{alias}", comparison
    for key, master in (checkpoint.optimizer.masters if checkpoint.optimizer else {}).items():
        if isinstance(key, str) and key in model:
            problem = f"The master weights of {key} do not cast to its weights"
            is_joined = isinstance(master, JoinedMaster)  # its ties are not rounded to even
            cast = split_master(master)[0] if is_joined else master.cast(model[key].dtype)
            yield "master", f"optim/{key}/master", Comparison(cast, model[key], problem)
    for comparison in checkpoint.comparisons:
        yield "inconsistent", "", comparison


def _check_files(location: Location, refusal: CkptregError, settings: Settings) -> Check:
    """Check each container file alone, because a reader stops at its first fault."""
    opened = [path for path in location.opened if path.startswith(f"{location.path}/")]
    inside = [location / posixpath.relpath(path, location.path) for path in opened]
    folders = {file.parent.path: file.parent for file in inside} or {location.path: location}
    messages = dict.fromkeys(str(error) for error in (refusal, *refusal.others))
    faults, scans = [Fault("unreadable", message) for message in messages], []
    for file in (file for folder in folders.values() for file in folder.children()):
        load = _CONTAINERS.get(posixpath.splitext(file.name)[1].lower())
        if load is None or file.is_dir() or any(str(file) in message for message in messages):
            continue
        try:
            scans += [CountNonFinite(tensor) for _, tensor in trees.tensors(load(file.open()))]
        except (DamagedError, NotFoundError) as error:
            faults.append(Fault("unreadable", str(error)))
        except UnsupportedError:
            continue
    faults += run_scans(scans, settings, collect="everything").faults
    message = "The checkpoint cannot be put together, so its values were not checked."
    return Check(
        path=location.path,
        format=None,
        faults=tuple(faults),
        notes=(Note("info", message),),
        tensors=0,
        nbytes=0,
    )
