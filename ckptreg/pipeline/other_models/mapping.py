"""Giving a model without a family the names and the split rules that transformers has for it."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from attrs import evolve

from ckptreg.checkpoint import Checkpoint
from ckptreg.checkpoint.quantized import scaled_weights
from ckptreg.checkpoint.renaming import rename_parameters
from ckptreg.errors import OptionError, some
from ckptreg.layout import Layout, Rule, Split
from ckptreg.models.architecture import HF, Architecture
from ckptreg.models.config import hf_config
from ckptreg.models.model import Model
from ckptreg.models.options import KEEP
from ckptreg.notes import Note
from ckptreg.pipeline.identify import family_rules
from ckptreg.quantization.dequantizing import joined
from ckptreg.recognition import other_type

if TYPE_CHECKING:
    from ckptreg.pipeline.other_models.asking import Description

# The hf writer takes this setting out again. It lists the tied names that the loader restores.
_RESTORED = "ckptreg_restored"


class Described(Architecture):
    """The family of one model that transformers has described, so that no later stage asks."""

    name = "transformers"

    def __init__(self, description: "Description") -> None:
        self.description = evolve(description, recipes={})

    def split_rules(self, checkpoint: Checkpoint, convention: str) -> Sequence[Rule]:
        return [
            Rule(name, {axis: cut and Split(cut[0], tuple(cut[1]), cut[2])}, exact=True)
            for axis, cuts in self.description.splits.items()
            for name, cut in cuts.items()
        ]


def in_form(
    model: Model, target: str | Checkpoint, source: str | None = None, is_checked: bool = False
) -> Model | str:
    """The model under the names of `hf`, `hf-stacked` or a template, or the reason why it is not.

    `source` is the model's own form, for when its names do not show it.
    """
    from ckptreg.pipeline.other_models.asking import describe, shapes_of  # slow to import
    from ckptreg.pipeline.other_models.recipes import following

    checkpoint = model.checkpoint
    if is_quantized(checkpoint):
        return "the model is quantized"
    wanted = target if isinstance(target, str) else shapes_of(target)
    found = describe(settings_of(checkpoint), shapes_of(checkpoint), wanted, source, is_checked)
    if isinstance(found, str):
        return found
    notes = []
    if found.unsaved:
        notes.append(Note("info", f"Dropped, as the model computes them: {some(found.unsaved)}."))
    if any(name != recipe for name, recipe in found.recipes.items()):
        message = (
            f"The model is transformers' {found.model_class}: "
            f"its {found.source} names are mapped to {found.target}."
        )
        notes.append(Note("info", message))
    checkpoint = rename_parameters(checkpoint, dict.fromkeys(found.unsaved))
    checkpoint = _with_ties(following(checkpoint, found.recipes), found.ties)
    restored = {_RESTORED: list(found.ties)} if is_checked and found.target == HF else {}
    checkpoint = evolve(checkpoint, config={**checkpoint.config, **restored}, convention=None)
    identity = Described(found), found.target
    return Model(checkpoint.with_notes(*notes), lambda: identity)


def split_rules(model: Model, layout: Layout) -> Sequence[Rule]:
    """The family's rules. For a model without one, transformers' plans, if `layout` needs them."""
    own, names = family_rules(model), model.checkpoint.model
    if not (kind := other_type(model)) or layout.uncovered(names).keys().isdisjoint({"tp", "ep"}):
        return own
    # A family with the same names serves where transformers is absent, or has no plan.
    plain = joined(model.checkpoint)  # a quantized weight's parts are placed as the weight is
    if layout.uncovered(names := plain.model).keys().isdisjoint({"tp", "ep"}):
        return own
    described = in_form(model.with_checkpoint(plain), KEEP)
    if isinstance(described, Model):
        return (*family_rules(described), *own)
    for axis, missing in layout.with_rules(own).uncovered(names).items():
        raise OptionError(
            f"No rule says how {axis!r} splits {some(missing)}. Give one with --rules. "
            f"ckptreg cannot take them from transformers' plan for {kind}: {described}."
        )
    return own


def settings_of(checkpoint: Checkpoint) -> dict[str, Any]:
    """The config that transformers is asked about. It would start a quantizer for that setting."""
    config = hf_config(checkpoint) or checkpoint.config
    return {key: value for key, value in config.items() if key != "quantization_config"}


def states_quantization(checkpoint: Checkpoint) -> bool:
    return bool((hf_config(checkpoint) or checkpoint.config).get("quantization_config"))


def is_quantized(checkpoint: Checkpoint) -> bool:
    """Whether the config states a quantization, and the weights show one."""
    model = checkpoint.model
    packed = (t.ndim > 1 and t.dtype.name in ("int8", "uint8", "int32") for t in model.values())
    return states_quantization(checkpoint) and bool(scaled_weights(model) or any(packed))


def _with_ties(checkpoint: Checkpoint, ties: Mapping[str, str]) -> Checkpoint:
    """Declare the ties, and add their absent names. Copies are compared before a write."""
    model, aliases = dict(checkpoint.model), dict(checkpoint.aliases)
    for alias, name in ties.items():
        if present := model.get(name, model.get(alias)):
            model.setdefault(name, present)
            model.setdefault(alias, present)
            later, first = aliases.get(alias, alias), aliases.get(name, name)
            if later != first:
                aliases |= {k: first for k, own in aliases.items() if own == later} | {later: first}
    return evolve(checkpoint, model=model, aliases=aliases)
