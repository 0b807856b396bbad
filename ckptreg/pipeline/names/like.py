"""`--like`: bringing a source and a template to the same names, so that one can fill the other."""

import re
from contextlib import suppress
from pathlib import Path

from attrs import evolve

from ckptreg.checkpoint import MASTER, Checkpoint, Flat, Optimizer
from ckptreg.checkpoint.progress import find_progress
from ckptreg.checkpoint.renaming import pruned
from ckptreg.checkpoint.unread import is_waived, optimizer_places, progress_files
from ckptreg.errors import CkptregError, OptionError, some
from ckptreg.models.architecture import HF
from ckptreg.models.config import hf_config
from ckptreg.models.conventions import with_convention
from ckptreg.models.model import Model
from ckptreg.pipeline.names.positions import with_optimizers_named
from ckptreg.pipeline.other_models.asking import shapes_of
from ckptreg.pipeline.other_models.mapping import in_form
from ckptreg.recognition import other_type
from ckptreg.storage.inventory import files_below, may_hold_state
from ckptreg.storage.location import Location
from ckptreg.storage.urls import is_url
from ckptreg.transforms.like import formed_like
from ckptreg.transforms.like.mismatches import Mismatches
from ckptreg.transforms.weights import with_master_slots

# Settings that change what the weights compute, and that no shape shows.
_HEADS = ("num_attention_heads", "num_key_value_heads")
_POSITIONS = ("rope_theta", "rope_scaling")
_TEMPLATE_ROPE = "ckptreg_template_rope"
# Narrower than `unread.OPTIMIZER`, since the source's neighbours may be other runs or models.
_OPTIMIZER_BESIDE = (
    r"((optim|optimizer|adamw?|moments)s?|opt(?=[._]))(_states?)?([-_](rank_?)?\d+)?(\.[a-z]+)?"
)


def like_template(model: Model, template: Model, records_ties: bool, keep_names: bool) -> Model:
    """Give the model's values the names, dtypes, optimizer form and layout of the template."""
    mismatches, original, form = Mismatches(), model.checkpoint, template.checkpoint
    if original.optimizer and not form.optimizer:
        mismatches.add(
            "dropped", "The template has no {}.", "optimizer, so the source's is left out"
        )
        model = model.with_checkpoint(
            pruned(original, optimizer=_masters_alone(original.optimizer))
        )
    _require_names(model.checkpoint, "source")
    _require_names(form, "template")

    computed: set[str] = set()
    if not keep_names and (described := _by_transformers(model, template, mismatches)):
        model = described
    elif (family := model.family) and family is template.family:
        model = _with_settings_of(model, template, mismatches)
        differs = model.convention != template.convention and model.convention in family.tables
        if differs and not keep_names and not other_type(model):
            model = _in_convention_of(model, template)
        computed = {k for k in (*model.checkpoint.model, *form.model) if family.find_buffer(k)}
    else:
        model = template.with_checkpoint(model.checkpoint)  # the output has the template's names

    source, form = with_optimizers_named(model.checkpoint, form, mismatches)
    both = with_master_slots(source), with_master_slots(form)
    formed = formed_like(*both, mismatches, computed, records_ties)
    formed = with_master_slots(formed, form.optimizer)
    _refuse_guesses(original, mismatches)
    if formed.origin and form.origin:  # its files are read too, so they must not be overwritten
        files = {**form.origin.files, **formed.origin.files}
        formed = evolve(formed, origin=evolve(formed.origin, files=files))
    return model.with_checkpoint(formed)


def _by_transformers(model: Model, template: Model, mismatches: Mismatches) -> Model | None:
    """Map a model that has no family, if its weights do not pair with the template's."""
    source, form, family = model.checkpoint, template.checkpoint, template.family
    ours, theirs = shapes_of(source), shapes_of(form)
    tied = {name for each in (source, form) for tie in each.aliases.items() for name in tie}
    unpaired = {name for name, _ in ours.items() ^ theirs.items()} - tied
    if all(family and family.find_buffer(name) for name in unpaired):
        return None
    if not hf_config(source) and (config := hf_config(form)):
        model = model.with_checkpoint(evolve(source, config={**config, **source.config}))
    if not (kind := other_type(model)):
        return None
    described = in_form(model, form, HF if source.origin and source.origin.format == HF else None)
    if isinstance(described, Model):
        return described
    mismatches.add("mismatch", "ckptreg cannot map the names of {}.", f"{kind}: {described}")
    return None


def _refuse_guesses(source: Checkpoint, mismatches: Mismatches) -> None:
    """Zeros and the template's values may stand only for state that the source surely lacks."""
    zeroed, copied = mismatches.made_up["optimizer"], mismatches.made_up["extra"]
    in_doubt = zeroed and not is_waived(source, "optimizer")
    if in_doubt and (places := [*optimizer_places(source), *_optimizers_beside(source)]):
        raise OptionError(
            f"The template needs optimizer state for {some(zeroed, 3)}. The source may have it in "
            f"{some(places)}, which is not read as its optimizer, so it is not set to zero. "
            "If that is something else, move it away. --drop optimizer starts all of the "
            "optimizer afresh, and loses its moments."
        )
    # A reader that gave a scheduler has interpreted the files, which only travel along.
    is_unread = not (is_waived(source, "optimizer", "extra") or find_progress(source).scheduler)
    if copied and is_unread and (files := progress_files(source)):
        raise OptionError(
            f"The template needs {some(copied)}. The source may have that state in {some(files)}, "
            "which ckptreg does not interpret. --drop extra takes the template's values for all "
            "such state, so that the run's schedule and place in its data are lost."
        )


def _optimizers_beside(source: Checkpoint) -> list[str]:
    """Find optimizer files beside a source that is only one part of a step's folder."""
    if source.optimizer or not source.origin or is_url(source.origin.path):
        return []
    path = Path(source.origin.path).expanduser()
    paths = {path, path.resolve()}
    if path.is_file() and len(source.origin.files) > 1:  # it stands for its folder
        paths.add(path.absolute().parent)
    found: list[str] = []
    for each in sorted(paths):
        pattern = rf"({re.escape(each.stem)}[._-])?({_OPTIMIZER_BESIDE})"
        with suppress(CkptregError):
            found += (
                str(entry)
                for entry in Location.of(each.parent).children(pattern)
                if (files := files_below(entry)) is None
                or any(may_hold_state(f.name) for f in files)
            )
    return found


def _require_names(checkpoint: Checkpoint, role: str) -> None:
    for label, tensor in checkpoint.tensors():
        if label.startswith(("model/", "optim/")) and (flat := Flat.find(tensor)):
            flag = "--read-like" if role == "template" else "-r"
            raise OptionError(
                f"--like pairs parameters by name, and the {role}'s {label} is flat. "
                + flat.remedy.replace("-r ", f"{flag} ")
            )


def _masters_alone(optimizer: Optimizer) -> Optimizer | None:
    """Keep only the master weights, which may become the model's. The other slots are dropped."""
    masters = {} if optimizer.is_positional else optimizer.masters
    return Optimizer({k: {MASTER: master} for k, master in masters.items()}) if masters else None


def _with_settings_of(model: Model, template: Model, mismatches: Mismatches) -> Model:
    """Compare the two configs, and take from the template's what the source's lacks."""
    ours, theirs, source = model.config, template.config, model.checkpoint
    for key in (*_HEADS, *_POSITIONS):
        if key in ours and key in theirs and ours[key] != theirs[key]:
            contrast = f"{key} is {ours[key]} in the source and {theirs[key]} in the template"
            mismatches.add("mismatch" if key in _HEADS else "warning", "{}.", contrast)
    lacking = {key: theirs[key] for key in (*_HEADS, "head_dim") if key in theirs.keys() - ours}
    return model.with_checkpoint(evolve(source, config={**lacking, **source.config}))


def _in_convention_of(model: Model, template: Model) -> Model:
    """Map the model, and show the template's rope settings to a convention whose rows need them.

    They lie under a key of their own, and only meanwhile, so that no output states them.
    """
    rope = {key: value for key, value in template.config.items() if key in _POSITIONS}
    shown = evolve(model.checkpoint, config={**model.checkpoint.config, _TEMPLATE_ROPE: rope})
    model = with_convention(model.with_checkpoint(shown), template.convention)
    config = {k: v for k, v in model.checkpoint.config.items() if k != _TEMPLATE_ROPE}
    return model.with_checkpoint(evolve(model.checkpoint, config=config))
