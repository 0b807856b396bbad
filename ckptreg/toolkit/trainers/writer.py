"""Dividing a checkpoint among a trainer's parts, and planning each through the registry."""

import json
import posixpath
import re
from collections.abc import Iterator, Sequence
from copy import copy
from typing import Any, ClassVar

from attrs import evolve, fields_dict, frozen

from ckptreg.checkpoint import Checkpoint, Envelope, trees
from ckptreg.checkpoint.packing import saved_optimizers
from ckptreg.checkpoint.progress import SCHEDULER, STEP, find_progress
from ckptreg.containers.torch_save import plan_torch_save
from ckptreg.contract import Abilities, Target, Writer
from ckptreg.errors import CkptregError, OptionError, nearest, some
from ckptreg.layout import Layout
from ckptreg.notes import Note
from ckptreg.options import make_options, option
from ckptreg.pipeline.adam_groups import with_adam_groups
from ckptreg.pipeline.rank_policy import entry_names
from ckptreg.plan import CallbackFile, Plan, PlannedFile, Segment
from ckptreg.registry import registry
from ckptreg.storage.location import stays_inside
from ckptreg.tensor import Source, Tensor
from ckptreg.toolkit.families import in_convention
from ckptreg.toolkit.trainer_table import EMA, LEFTOVERS_VERSION, Part, Trainer, of_kind
from ckptreg.toolkit.trainers import same_run
from ckptreg.toolkit.trainers.crossing import with_progress_settled, without_foreign_files
from ckptreg.toolkit.trainers.reader import load_small

File = PlannedFile | CallbackFile


@frozen(kw_only=True)
class TrainerWriteOptions:
    """A trainer's write options. One that a part's format also has is passed on to it."""

    model: str | None = option(None, "The model's name in the folder. By default the source's.")
    variant: str | None = option(None, "The form of the folder. By default the source's.")
    step: int | None = option(None, "The step count to record. By default the source's.")


class TrainerWriter(Trainer, Writer):
    """Divides a checkpoint among the parts of a trainer's step folder, and plans each."""

    Options: ClassVar[type[Any]] = TrainerWriteOptions
    abilities: ClassVar[Abilities] = Abilities(
        optimizer=True,
        extra=True,
        ties=True,
        adds=(f"extra/{STEP}", f"extra/{SCHEDULER}*", "extra/*/lr_lambdas*", "param_groups/*/*"),
    )

    def default_variant(self, checkpoint: Checkpoint, target: Target) -> str:
        """The form to write for a source from another format."""
        return self.variants[0]

    def variant_for(self, checkpoint: Checkpoint, target: Target) -> str:
        """The form of the output."""
        stated = self._stated_variant(checkpoint, target.options)
        return stated or self.default_variant(checkpoint, target)

    def step_name(self, checkpoint: Checkpoint, target: Target) -> str | None:
        """The name of the step's folder, if the destination is to be the run's around it."""
        return None

    def counts_differ(self, checkpoint: Checkpoint) -> bool:
        """Whether the reader would take the parts for those of different steps, unless told."""
        return self.counts_updates and same_run.counts_differ(checkpoint)

    def for_source(self, checkpoint: Checkpoint, options: Any) -> Writer:
        if not (holder := self._fixed_writers().get(self._stated_variant(checkpoint, options))):
            return self
        writer, adds = copy(self), (*self.abilities.adds, *holder.abilities.adds)
        vars(writer)["abilities"] = evolve(holder.abilities, adds=adds)
        return writer

    def _fixed_writers(self) -> dict[str | None, Writer]:
        """The variants whose model is in a format with names of its own, each with that writer."""
        mains = {v: of_kind(self.table("", v), "model") for v in self.variants}
        writers = {v: registry().writer(str(p.format)).item for v, p in mains.items() if p}
        return {
            v: w for v, w in writers.items() if w.abilities.fixed_names and w.abilities.optimizer
        }

    def _stated_variant(self, checkpoint: Checkpoint, options: Any) -> str | None:
        """The user's variant, or the source's, or the one that has the source's own names."""
        details = checkpoint.envelope.details
        if options.variant or self.name in details:
            return str(options.variant or details[self.name].variant)
        return next((v for v, w in self._fixed_writers().items() if w.name in details), None)

    def parts_for(self, checkpoint: Checkpoint, target: Target) -> list[Part]:
        """The table of the output."""
        model, variant = target.options.model, target.options.variant
        if variant is not None and variant not in self.variants:
            raise OptionError(
                f"{self.name} has no variant {variant!r}. {nearest(variant, self.variants)}"
            )
        if model is not None and not stays_inside(model):
            raise OptionError(f"A model's name must be a folder's, which {model!r} cannot be.")
        variant = self.variant_for(checkpoint, target)
        step = str(find_progress(checkpoint).step or 0)
        table = self.table(self._model(checkpoint, target), variant)
        return [evolve(part, path=part.path.replace("{step}", step)) for part in table]

    def fit(self, checkpoint: Checkpoint, target: Target) -> Checkpoint:
        table = self.parts_for(checkpoint, target)
        checkpoint = without_foreign_files(checkpoint, self, table)
        checkpoint = with_progress_settled(checkpoint, self, table, target.options.step)
        main = next(part for part in table if part.kind == "model")
        holder = registry().writer(str((of_kind(table, "optimizer") or main).format)).item
        if holder.abilities.adam and not self._is_own(checkpoint, target):
            checkpoint = with_adam_groups(checkpoint, holder.abilities.adam)
        writer, own, own_target = self._delegate(main, table, checkpoint, target)
        fitted = writer.fit(own, own_target)
        return evolve(
            checkpoint,
            model=fitted.model,
            aliases=fitted.aliases,
            roles=fitted.roles,
            optimizer=fitted.optimizer if own.optimizer else checkpoint.optimizer,
            extra={**checkpoint.extra, **fitted.extra},
            rank_state=fitted.rank_state if main.has_extra else checkpoint.rank_state,
            envelope=evolve(checkpoint.envelope, details=fitted.envelope.details),
            comparisons=(*checkpoint.comparisons, *fitted.comparisons),
        ).with_notes(*fitted.notes)

    def plan(self, checkpoint: Checkpoint, target: Target) -> Plan:
        table = self.parts_for(checkpoint, target)
        if not checkpoint.optimizer:
            table = [part for part in table if part.kind not in ("optimizer", "scheduler")]
        files: list[File] = []
        plans = []
        for part in table:
            if part.is_carried:
                files += _small_files(part, checkpoint, target.layout)
            elif part.format and _has_state_for(part, checkpoint):
                plans.append(self.plan_part(part, table, checkpoint, target))
        spare = self._leftovers_file(self._model(checkpoint, target))
        leftovers, notes = _leftovers(self, spare, table, checkpoint)
        files = [*leftovers, *(file for plan in plans for file in plan.files), *files]
        assets = _assets(table, checkpoint, {file.name for file in files})
        files = [*filter(None, assets.values()), *files]
        # A reader takes the step for complete once it has the markers.
        markers = "|".join(Part(marker, "settings").pattern for marker in self.markers)
        files.sort(key=lambda file: bool(re.fullmatch(markers, file.name)))
        replaces = [re.escape(spare), *filter(None, (plan.replaces for plan in plans))]
        plan = Plan(
            files,
            replaces="|".join([*replaces, *self._older_files(checkpoint, target)]),
            # With the step's other models, or the run's other steps.
            shares_folder=target.options.model is not None or any(p.shares_folder for p in plans),
            notes=[*(note for plan in plans for note in plan.notes), *notes],
            comparisons=[each for plan in plans for each in plan.comparisons],
            placed=tuple(assets),
        )
        step = self.step_name(checkpoint, target)
        return _in_run(plan, step, self.tracker) if step else plan

    def _model(self, checkpoint: Checkpoint, target: Target) -> str:
        own = checkpoint.envelope.details.get(self.name)
        return str(target.options.model or (own.model if own else self.default_model))

    def _is_own(self, checkpoint: Checkpoint, target: Target) -> bool:
        """Whether the source, or the template, is a folder of the very form that is written."""
        details = checkpoint.envelope.details.get(self.name)
        return bool(details and target.options.variant in (None, details.variant))

    def _older_files(self, checkpoint: Checkpoint, target: Target) -> Iterator[str]:
        """Patterns for what another form of the folder has, which the trainer might prefer."""
        model = self._model(checkpoint, target)
        for part in {part for variant in self.variants for part in self.table(model, variant)}:
            if part.files:
                yield f"{part.pattern}{'/' if part.path else ''}({part.files})(/.*)?"
            elif part.kind != "assets" and part.path:
                yield part.pattern + ("" if part.is_carried else r"(/[^/]*\.(distcp|metadata))?")

    def plan_part(
        self, part: Part, table: Sequence[Part], checkpoint: Checkpoint, target: Target
    ) -> Plan:
        """Plan the files of a part that has a format."""
        if part.kind == "copy":
            (convention, *_) = registry().writer(str(part.format)).item.abilities.conventions
            try:
                checkpoint = in_convention(evolve(checkpoint, optimizer=None), convention)
            except CkptregError as error:
                message = f"{part.label} gets no copy of the weights, which a job may need. {error}"
                return Plan([], notes=[Note("warning", message)])
        writer, own, own_target = self._delegate(part, table, checkpoint, target)
        if part.kind != "model":
            own = writer.fit(own, own_target)
        plan = writer.plan(own, own_target)
        if plan.single_file:
            return evolve(plan, files=[_renamed(plan.files[0], part.path)], replaces=None)
        prefix = f"{part.path}/" if part.path else ""
        return evolve(
            plan,
            files=[_renamed(file, prefix + file.name) for file in plan.files],
            replaces=plan.replaces and f"{re.escape(prefix)}({_unnamed(plan.replaces)})",
            notes=(*own.notes, *plan.notes),
        )

    def _delegate(
        self, part: Part, table: Sequence[Part], checkpoint: Checkpoint, target: Target
    ) -> tuple[Writer, Checkpoint, Target]:
        """The part's writer, with the state and the target that it gets."""
        writer = registry().writer(str(part.format)).item
        shared = fields_dict(writer.Options).keys() - fields_dict(TrainerWriteOptions).keys()
        given = {
            k: value for k in shared if (value := getattr(target.options, k, None)) is not None
        }
        options = make_options(writer.Options, part.write_options, f"{writer.name} writer")
        is_own = self._is_own(checkpoint, target)
        name = posixpath.basename(part.path) or target.name
        own_target = evolve(
            target,
            name=name,
            is_folder=not (part.path and name.lower().endswith(writer.suffixes)),
            options=evolve(options, **given),
            layout=Layout() if writer.abilities.axes == frozenset() else target.layout,
            same_format=is_own,
            keeps_layout=is_own and target.keeps_layout,
        )
        return writer, _state_of(part, table, checkpoint, is_own), own_target


def _in_run(plan: Plan, step: str, tracker: str | None) -> Plan:
    """Move a step's files into its folder, and have the run's tracker name it."""
    files = [_renamed(file, f"{step}/{file.name}") for file in plan.files]
    if tracker:
        files.append(PlannedFile(tracker, [str(int(re.findall(r"\d+", step)[-1])).encode()]))
    return evolve(
        plan,
        files=files,
        replaces=f"{re.escape(step)}/({plan.replaces})",
        shares_folder=True,
        placed=(*plan.placed, *(file.name for file in plan.files)),
    )


def _has_state_for(part: Part, checkpoint: Checkpoint) -> bool:
    if part.kind == "ema":
        return _ema(checkpoint) is not None
    return part.kind != "scheduler" or find_progress(checkpoint).scheduler is not None


def _ema(checkpoint: Checkpoint) -> dict[str, Tensor] | None:
    saved = checkpoint.extra.get(EMA)
    is_copy = isinstance(saved, dict) and saved and saved.keys() <= checkpoint.model.keys()
    return saved if is_copy else None


def _state_of(part: Part, table: Sequence[Part], whole: Checkpoint, is_own: bool) -> Checkpoint:
    """The share of the checkpoint that one part holds."""
    old = whole.envelope
    envelope = old if is_own else Envelope(details=old.details, step_in_groups=old.step_in_groups)
    envelope = evolve(envelope, decoupled_weight_decay=old.decoupled_weight_decay)
    if part.kind == "optimizer" and part.write_options.get("optimizer_by") == "positions":
        # torch keeps the groups' `param_names` through a job, so no reader has to prove them again.
        envelope = evolve(envelope, lists_param_names=True)
    has_optimizer = part.kind == ("optimizer" if of_kind(table, "optimizer") else "model")
    optimizer = whole.optimizer if has_optimizer else None
    if optimizer and len(holders := [each for each in table if each.kind == "optimizer"]) > 1:
        optimizer = saved_optimizers(optimizer, old)[holders.index(part)][1]
        envelope = evolve(envelope, optimizers=())
    state = evolve(
        whole,
        model={"model": whole.model, "copy": whole.model, "ema": _ema(whole) or {}}.get(
            part.kind, {}
        ),
        aliases=whole.aliases if part.kind in ("model", "copy") else {},
        module_state=whole.module_state if _holds_module_state(part) else {},
        optimizer=optimizer,
        extra=_unplaced(table, whole) if part.has_extra else {},
        rank_state=whole.rank_state if part.has_extra else (),
        envelope=envelope,
        notes=(),
        comparisons=(),
    )
    return evolve(state, extra=_with_progress(state.extra, part, whole, state.rank_state))


def _holds_module_state(part: Part) -> bool:
    return part.kind == "model" and (part.has_extra or "model_key" in part.write_options)


def _with_progress(tree: Any, part: Part, whole: Checkpoint, ranks: Sequence[Any] = ()) -> Any:
    """Put the step and the scheduler where `part` has them, unless each rank has its own."""
    progress = find_progress(whole)
    for path, value in (part.step, progress.step), (part.scheduler_path, progress.scheduler):
        if path is not None and value is not None and not any(trees.has(r, path) for r in ranks):
            tree = trees.replaced(tree, path, value)
    return tree


def _unplaced(table: Sequence[Part], checkpoint: Checkpoint) -> dict[Any, Any]:
    """The extra state, less the entries that the reader restores from a part."""
    progress, written = find_progress(checkpoint), bool(checkpoint.optimizer)
    # Without these keys, the reader would restore the values under another that it finds.
    rest = {key: value for key, value in checkpoint.extra.items() if key not in (STEP, SCHEDULER)}
    others = find_progress(evolve(checkpoint, extra=rest, optimizer=None))
    placed = {
        STEP: others.step_path is None
        and type(checkpoint.extra.get(STEP)) is int
        and any(part.step is not None and _is_made(part, checkpoint) for part in table),
        SCHEDULER: progress.scheduler_path == (SCHEDULER,)
        and others.scheduler is None
        and any(p.scheduler_path is not None and (written or p.kind == "model") for p in table),
        EMA: of_kind(table, "ema") and _ema(checkpoint),
    }
    return {key: value for key, value in checkpoint.extra.items() if not placed.get(key)}


def _is_made(part: Part, checkpoint: Checkpoint) -> bool:
    if part.kind in ("optimizer", "scheduler"):
        return bool(checkpoint.optimizer)
    return bool(part.format or part.default is not None or _carried(part, checkpoint))


def _leftovers(
    trainer: TrainerWriter, name: str, table: Sequence[Part], checkpoint: Checkpoint
) -> tuple[list[File], list[Note]]:
    """The file that keeps the state which no part holds, and the warning about that state."""
    extra = {} if any(part.has_extra for part in table) else _unplaced(table, checkpoint)
    module_state = {} if any(map(_holds_module_state, table)) else dict(checkpoint.module_state)
    is_counted = any(part.step is not None or part.scheduler_path is not None for part in table)
    counts_differ = is_counted and trainer.counts_differ(checkpoint)
    if not (extra or module_state or counts_differ):
        return [], []
    saved = {"version": LEFTOVERS_VERSION, "extra": extra, "module_state": module_state}
    saved["check_steps"] = not counts_differ  # or the reader would refuse what the user asked for
    progress, unread = find_progress(checkpoint), extra
    has_scheduler = any(part.scheduler_path is not None for part in table)
    if has_scheduler and (path := progress.scheduler_path) and trees.has(unread, path):
        unread = trees.without(unread, path)
    while (own := find_progress(Checkpoint(extra=unread))).step_path and own.step == progress.step:
        unread = trees.without(unread, own.step_path)
    names = [*entry_names(unread), *module_state]
    message = (
        f"{trainer.name} has no place for {some(names, 10)}, so the next job does "
        f"not get that state. It is kept in {name}, which only ckptreg reads."
    )
    notes = [Note("warning", message)] if names else []
    return [PlannedFile(name, plan_torch_save(saved))], notes


def _carried(part: Part, checkpoint: Checkpoint) -> dict[str, Source]:
    pattern = re.compile(f"{part.pattern}(/.*)?", re.I | re.S)
    return {name: file for name, file in checkpoint.side_files.items() if pattern.fullmatch(name)}


def _small_files(part: Part, checkpoint: Checkpoint, layout: Layout) -> list[File]:
    """The source's own files for a small part, with the present step and scheduler in them."""
    carried = _carried(part, checkpoint)
    has_progress = part.step is not None or part.scheduler_path is not None
    files: list[File] = []
    for name, file in carried.items():
        saved = load_small(file) if has_progress else None
        tree = _with_progress(saved, part, checkpoint)
        files.append(
            PlannedFile(name, _copy(file) if trees.same(saved, tree) else _dump(name, tree))
        )
    is_scheduler = part.kind == "scheduler" and _has_state_for(part, checkpoint)
    if carried or (part.default is None and not is_scheduler):
        return files
    tree = _with_progress(part.default, part, checkpoint)
    names = {part.path.replace("{rank}", str(rank)): None for rank in range(layout.world_size)}
    return [PlannedFile(name, _dump(name, tree)) for name in names]


def _copy(file: Source) -> list[Segment]:
    return [Tensor.from_source(file, "uint8", (file.size,))]


def _dump(name: str, tree: Any) -> Sequence[Segment]:
    if name.lower().endswith(".json"):
        return [json.dumps(tree, indent=2).encode() + b"\n"]
    return plan_torch_save(tree)


def _assets(
    table: Sequence[Part], checkpoint: Checkpoint, made: set[str]
) -> dict[str, File | None]:
    """The model's config and tokenizer, each with its file in the trainer's folder for them."""
    if not (home := of_kind(table, "assets")):
        return {}
    own = {part.path.partition("/")[0] for part in table}
    places = {
        name: f"{home.path}/{name}"
        for name in checkpoint.side_files
        if name not in made and not ("/" in name and name.partition("/")[0] in own)
    }
    return {
        name: None if place in made else PlannedFile(place, _copy(checkpoint.side_files[name]))
        for name, place in places.items()
    }


def _renamed(file: File, name: str) -> File:
    if isinstance(file, CallbackFile):
        return evolve(file, name=name)
    return PlannedFile(name, (lambda: file.segments) if file.is_lazy else file.segments)


def _unnamed(pattern: str) -> str:
    """A pattern without names for its groups, which two parts of one format would repeat."""
    return re.sub(r"\(\?P<\w+>", "(", pattern)
