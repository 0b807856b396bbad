"""Reading each part of a step folder through the registry, and joining the parts."""

from collections.abc import Iterator, Sequence
from typing import Any, ClassVar

from attrs import evolve, fields_dict, frozen

from ckptreg.checkpoint import Checkpoint, Envelope, Optimizer, trees
from ckptreg.checkpoint.progress import SCHEDULER, STATE_FILES, STEP, find_progress, with_value
from ckptreg.checkpoint.several import chained
from ckptreg.checkpoint.wrappers import unwrapped
from ckptreg.containers.faults import parsing
from ckptreg.containers.torch_save import load_torch_save
from ckptreg.contract import Confidence, Match, Reader
from ckptreg.errors import DamagedError, NotFoundError, OptionError, UnsupportedError, some
from ckptreg.notes import Note
from ckptreg.options import make_options, option, unused_options
from ckptreg.reading.sidecar import Sidecar
from ckptreg.registry import registry
from ckptreg.storage.inventory import files_below, relative
from ckptreg.storage.location import Location
from ckptreg.tensor import Source
from ckptreg.toolkit.saved_tree import load_param_names, with_param_names
from ckptreg.toolkit.side_files import with_side_files
from ckptreg.toolkit.trainer_table import (
    EMA,
    LEFTOVERS_VERSION,
    Part,
    StepDetails,
    Trainer,
    find,
    of_kind,
)
from ckptreg.toolkit.trainers import same_run
from ckptreg.toolkit.trainers.runs import find_step, has_steps

# The fields of an envelope that describe how the optimizer was saved.
_OF_OPTIMIZER = ("optimizer_names", "step_in_groups")


@frozen(kw_only=True)
class TrainerReadOptions:
    """A trainer's read options. One that a part's format also has is passed on to it."""

    model: str | None = option(None, "The model to read, in a folder that has several.")
    step: str | None = option(None, "The step to read in a run's folder. By default the newest.")
    param_names: Sequence[str] | None = option(
        None,
        "Names for an optimizer keyed by position: a JSON list, or a checkpoint that has them.",
        load_param_names,
    )
    optimizer: bool = option(True, "Read the optimizer's files. If false, they may be damaged.")
    check_steps: bool = option(True, "Refuse a folder whose parts count different steps.")


class TrainerReader(Trainer, Reader):
    """Reads each part of a trainer's step folder, and joins them into one checkpoint."""

    Options: ClassVar[type[Any]] = TrainerReadOptions

    def models(self, folder: Location) -> Sequence[str]:
        """What `{model}` may stand for in this folder."""
        return [self.default_model]

    def parts_in(self, folder: Location, model: str, options: Any) -> tuple[str, list[Part]] | None:
        """The variant and the table of a folder, or None if it has neither model nor optimizer."""
        tables = {variant: self.table(model, variant) for variant in self.variants}
        for kind in "model", "optimizer":
            for variant, table in tables.items():
                if any(part.kind == kind and part.found_in(folder) for part in table):
                    return variant, table
        return None

    def read_part(self, part: Part, places: Sequence[Location], options: Any) -> Checkpoint:
        """Read a part that has a format. Override it for files that only this trainer writes."""
        return _read_part(part, places, options)

    def finish(self, checkpoint: Checkpoint, folder: Location, options: Any) -> Checkpoint:
        """Add what the files leave out, such as the names of the optimizer's parameters."""
        return checkpoint

    def is_step(self, folder: Location) -> bool:
        """Whether a folder is one of this trainer's steps."""
        if not all(find(folder, marker) for marker in self.markers):
            return False
        for model in self.models(folder):
            if found := self.parts_in(folder, model, self.Options()):
                # People delete the optimizer to save space. What is left is the older format.
                optimizer = of_kind(found[1], "optimizer")
                return not (self.supersedes and optimizer and not optimizer.found_in(folder))
        return False

    def detect(self, location: Location) -> Match | None:
        if self.is_step(location):
            return Match(Confidence.STEP_FOLDER, f"it has {some(self.markers)}")
        if not has_steps(self, location, self.is_step):
            return None
        if self.tracker and (location / self.tracker).is_file():
            return Match(Confidence.STEP_FOLDER, f"it has {self.tracker} and this trainer's steps")
        return Match(Confidence.RUN_FOLDER, "it holds this trainer's step folders")

    def read(self, location: Location, options: Any) -> Checkpoint:
        folder, notes = self._step_folder(location, options)
        model, others = self._model(folder, options)
        if not (found := self.parts_in(folder, model, options)):
            wanted = (part.label for part in self.table(model, self.variants[0]))
            raise NotFoundError(f"{folder} is no step of {self.name}, which has {some(wanted)}.")
        variant, table = found
        table = [p for p in table if options.optimizer or p.kind not in ("optimizer", "scheduler")]
        present = {part: places for part in table if (places := part.found_in(folder))}
        _require_parts(self.name, folder, table, present)
        # The model is last, or its reader would take the other parts for side files.
        order = sorted(present, key=lambda part: part.kind == "model")
        read = {part: self.read_part(part, present[part], options) for part in order if part.format}
        checkpoint = _joined(read, present, folder)
        checkpoint, options = _with_leftovers(
            checkpoint, folder / self._leftovers_file(model), options
        )
        checkpoint, counts = _with_progress(checkpoint, read, present)
        checkpoint = _with_files(checkpoint, folder, present, self.name)
        details = {**checkpoint.envelope.details, self.name: StepDetails(model, variant)}
        # A step that is also an `hf` folder exports its small files, whichever way it is read.
        if "hf" not in self.supersedes:
            details[STATE_FILES] = self._state_files(present, checkpoint.side_files)
        checkpoint = evolve(checkpoint, envelope=evolve(checkpoint.envelope, details=details))
        checkpoint = self.finish(checkpoint.with_notes(*notes, *others), folder, options)
        checkpoint = with_param_names(checkpoint, options.param_names)
        return same_run.checked(checkpoint, self, folder, table, counts, options)

    def _step_folder(self, location: Location, options: Any) -> tuple[Location, list[Note]]:
        if not self.is_step(location.unrecorded()):
            is_step = lambda folder: self.is_step(folder.unrecorded())  # noqa: E731
            if found := find_step(self, location, options.step, is_step):
                # The run's other steps are named as such, and need no warning.
                location.claimed.setdefault(location.path, set()).update(
                    filter(None, [self.tracker])
                )
                return found[0], [Note("info", f"Reading {found[0].name}, {found[1]}.")]
        return location, unused_options(options, ["step"], f"{location} is one step")

    def _model(self, folder: Location, options: Any) -> tuple[str, list[Note]]:
        models, asked = self.models(folder) or [self.default_model], options.model
        if asked is None and len(models) > 1:
            raise OptionError(
                f"{folder} holds several models. Choose with -r model=, from: {some(models, 20)}."
            )
        if asked is not None and models == [self.default_model] == [""]:
            return "", unused_options(options, ["model"], f"{self.name} saves one model")
        if asked is not None and asked not in models:
            raise OptionError(f"{folder} has no model {asked!r}. It has: {some(models, 20)}.")
        others = [model for model in models if asked not in (None, model)]
        message = f"Reading the model {asked}. The folder also holds {some(others, 20)}."
        return models[0] if asked is None else asked, [Note("info", message)] if others else []


def _require_parts(
    trainer: str, folder: Location, table: Sequence[Part], present: dict[Part, list[Location]]
) -> None:
    """Refuse a folder that lacks a part. A save of the weights alone lacks all training state."""
    resumes = any(part.kind in ("optimizer", "scheduler") for part in present)
    needed = ("model", "optimizer", "scheduler", "settings") if resumes else ("model",)
    missing = [p for p in table if p.kind in needed and not p.optional and p not in present]
    if missing:
        raise NotFoundError(
            f"{folder} is an incomplete step of {trainer}: it lacks "
            f"{some(part.label for part in missing)}. The save may not have finished."
        )


def _read_part(part: Part, places: Sequence[Location], options: Any) -> Checkpoint:
    if len(places) > 1:
        raise OptionError(f"There is more than one {part.kind}: {some(places)}. Keep only one.")
    reader = registry().reader(str(part.format)).item
    shared = fields_dict(reader.Options).keys() - fields_dict(TrainerReadOptions).keys()
    given = {name: getattr(options, name) for name in shared if getattr(options, name, None)}
    if not options.optimizer and "optimizer" in fields_dict(reader.Options):
        given["optimizer"] = False
    parsed = make_options(reader.Options, part.read_options, f"{reader.name} reader")
    checkpoint = reader.read(places[0], evolve(parsed, **given))
    return Sidecar.load(places[0], reader.name).applied_to(checkpoint)


def _joined(
    read: dict[Part, Checkpoint], present: dict[Part, list[Location]], folder: Location
) -> Checkpoint:
    """One checkpoint with the model's weights, and the state and files of every part."""
    main = next(part for part in read if part.kind == "model")
    whole = evolve(read[main], side_files={})
    if not whole.optimizer:  # the parts were saved apart, so no tree has a place for them all
        apart = evolve(whole.envelope, model_path=None, optimizer_path=None, key_order=())
        whole = evolve(whole, envelope=apart)
    for part, each in read.items():
        place = present[part][0]
        prefix = relative(place if place.is_dir() else place.parent, folder)
        files = {f"{prefix}/{name}".lstrip("/"): file for name, file in each.side_files.items()}
        whole = evolve(whole, side_files={**whole.side_files, **files})
        if part is not main:
            whole = _with_part(whole, part, each)
    return whole


def _with_part(whole: Checkpoint, part: Part, each: Checkpoint) -> Checkpoint:
    whole = evolve(whole, comparisons=(*whole.comparisons, *each.comparisons))
    whole = whole.with_notes(*each.notes)
    if part.kind == "ema":
        return evolve(whole, extra={**whole.extra, EMA: dict(each.model)})
    if part.kind == "optimizer":
        if not (optimizer := each.optimizer):
            raise DamagedError(f"{part.label} holds no optimizer.")
        names = unwrapped(key for key in optimizer.keys if isinstance(key, str))
        if not whole.model.keys() >= names.keys():
            optimizer = optimizer.rekeyed(lambda key: names.get(key, key))
        form = {name: getattr(each.envelope, name) for name in _OF_OPTIMIZER}
        if whole.optimizer:
            optimizer, form = _chained(whole.optimizer, optimizer, whole.envelope)
        whole = evolve(whole, optimizer=optimizer, envelope=evolve(whole.envelope, **form))
    if part.kind == "scheduler" and not part.has_extra:
        return whole
    # A part without a model may still have tensors, which its reader then takes for one.
    extra = evolve(each, optimizer=None).to_tree() if each.model else each.extra
    ranks = whole.rank_state or each.rank_state
    return evolve(whole, extra=trees.merged(whole.extra, extra), rank_state=ranks)


def _chained(
    first: Optimizer, further: Optimizer, envelope: Envelope
) -> tuple[Optimizer, dict[str, Any]]:
    """Join a further optimizer of the same model, and say where a saved tree would have each."""
    members = envelope.optimizers or [(("optimizer",), len(first.param_groups), True)]
    members = [*members, ((f"optimizer_{len(members)}",), len(further.param_groups), True)]
    return chained([first, further]), {"optimizers": members, "optimizer_path": members[0][0]}


def _with_leftovers(checkpoint: Checkpoint, file: Location, options: Any) -> tuple[Checkpoint, Any]:
    """Add what the writer had no place for. It also recorded if the parts' counts may differ."""
    if not file.is_file():
        return checkpoint, options
    with parsing(file, "ckptreg's extra state"):
        saved = load_torch_save(file.open())
        if saved["version"] > LEFTOVERS_VERSION:
            raise UnsupportedError(f"{file} is from a newer ckptreg. Upgrade to read it.")
        checkpoint = evolve(
            checkpoint,
            extra=trees.merged(saved["extra"], checkpoint.extra),
            module_state={**saved["module_state"], **checkpoint.module_state},
        )
        return checkpoint, evolve(options, check_steps=options.check_steps and saved["check_steps"])


def load_small(file: Source) -> Any:
    """The contents of a part that has no format."""
    if file.name.lower().endswith(".json"):
        return same_run.load_json(file)
    return load_torch_save(file)


def _with_progress(
    checkpoint: Checkpoint, read: dict[Part, Checkpoint], present: dict[Part, list[Location]]
) -> tuple[Checkpoint, dict[str, int]]:
    """Put the step and the scheduler in the extra state. Also return each part's step count."""
    counts: dict[str, int] = {}
    scheduler = None
    for part, places in present.items():
        if part.step is None and part.scheduler_path is None:
            continue
        if part.format:
            tree = trees.merged(read[part].extra, (read[part].rank_state or [{}])[0])
        else:
            tree = load_small(places[0].open())
        if part.step is not None and trees.has(tree, part.step):
            counts[places[0].name] = same_run.count_in(tree, part.step, places[0])
        if part.scheduler_path is not None and trees.has(tree, part.scheduler_path):
            scheduler = trees.get(tree, part.scheduler_path) or scheduler
    own = find_progress(checkpoint)
    if counts:
        step = next(iter(counts.values()))
        if not (own.step_path and own.step == step):
            checkpoint = with_value(checkpoint, (STEP,), step)
    if scheduler is not None and not trees.same(own.scheduler, scheduler):
        checkpoint = with_value(checkpoint, own.scheduler_path or (SCHEDULER,), scheduler)
    return checkpoint, counts


def _with_files(
    checkpoint: Checkpoint, folder: Location, present: dict[Part, list[Location]], trainer: str
) -> Checkpoint:
    """Carry the small parts and all other small files. The model's assets move to the top."""
    carried = {
        relative(file, folder): file.open()
        for part, places in present.items()
        if part.is_carried
        for place in places
        for file in ((files_below(place) or []) if place.is_dir() else [place])
    }
    copies = [file for part in present if part.kind == "copy" for file in _entries(part, present)]
    for copy in copies:
        folder.claimed.setdefault(copy.parent.path, set()).add(copy.name)
    files = {**checkpoint.side_files, **carried}
    for part in (part for part in present if part.kind == "assets"):
        inner = with_side_files(Checkpoint(), present[part][0]).side_files
        prefix = f"{part.path}/"
        files = {name.removeprefix(prefix): file for name, file in files.items()} | dict(inner)
    known = {relative(copy, folder) for copy in copies}
    files = {name: file for name, file in files.items() if name.partition("/")[0] not in known}
    checkpoint = with_side_files(evolve(checkpoint, side_files=files), folder)
    return checkpoint.with_notes(*_file_notes(present, known, folder, trainer))


def _entries(part: Part, present: dict[Part, list[Location]]) -> list[Location]:
    places = present[part]
    return (
        [file for place in places for file in place.children(part.files)] if part.files else places
    )


def _file_notes(
    present: dict[Part, list[Location]], copies: set[str], folder: Location, trainer: str
) -> Iterator[Note]:
    if copies:
        yield Note("info", f"Not read, as another copy of the weights: {some(sorted(copies))}.")
    own = [
        relative(file, folder) for part in present if part.kind == "rank" for file in present[part]
    ]
    if own:
        message = (
            f"Only {trainer} reads {some(own, 4)}. Another trainer draws new random states, and "
            "does not know the run's place in its data."
        )
        yield Note("info", message, unless_format=trainer, about="optimizer")
