"""Writing a trainer's step folder, by planning each of its parts through the registry."""

import posixpath
import re
from collections.abc import Iterator, Sequence
from copy import copy
from typing import Any, ClassVar

from attrs import evolve, fields_dict, frozen

from ckptreg.checkpoint import Checkpoint
from ckptreg.checkpoint.progress import SCHEDULER, STEP, find_progress
from ckptreg.contract import Abilities, Target, Writer
from ckptreg.errors import CkptregError, OptionError, nearest
from ckptreg.layout import Layout
from ckptreg.notes import Note
from ckptreg.options import make_options, option
from ckptreg.pipeline.adam_groups import with_adam_groups
from ckptreg.plan import CallbackFile, Plan, PlannedFile
from ckptreg.registry import registry
from ckptreg.storage.location import stays_inside
from ckptreg.toolkit.families import in_convention
from ckptreg.toolkit.trainer_table import Part, Trainer, of_kind
from ckptreg.toolkit.trainers import same_run
from ckptreg.toolkit.trainers.crossing import with_progress_settled, without_foreign_files
from ckptreg.toolkit.trainers.dividing import (
    has_progress,
    has_state_for,
    state_of,
)
from ckptreg.toolkit.trainers.small_files import File, plan_assets, plan_leftovers, plan_small_part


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
                files += plan_small_part(part, checkpoint, target.layout)
            elif part.format and has_state_for(part, checkpoint):
                plans.append(self.plan_part(part, table, checkpoint, target))
        spare = self._leftovers_file(self._model(checkpoint, target))
        counts_differ = any(map(has_progress, table)) and self.counts_differ(checkpoint)
        leftovers, notes = plan_leftovers(self.name, spare, table, checkpoint, counts_differ)
        files = [*leftovers, *(file for plan in plans for file in plan.files), *files]
        assets = plan_assets(table, checkpoint, {file.name for file in files})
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
        return writer, state_of(part, table, checkpoint, is_own), own_target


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


def _renamed(file: File, name: str) -> File:
    if isinstance(file, CallbackFile):
        return evolve(file, name=name)
    return PlannedFile(name, (lambda: file.segments) if file.is_lazy else file.segments)


def _unnamed(pattern: str) -> str:
    """A pattern without names for its groups, which two parts of one format would repeat."""
    return re.sub(r"\(\?P<\w+>", "(", pattern)
