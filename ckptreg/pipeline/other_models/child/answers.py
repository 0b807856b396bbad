"""Answering one question from stdin. The last line of stdout is the answer, as JSON."""

import json
import os
import resource
import sys
from contextlib import suppress
from typing import Any

from attrs import astuple

from ckptreg.errors import OptionError, UnsupportedError, some
from ckptreg.models.architecture import HF, RUNNING
from ckptreg.models.options import KEEP
from ckptreg.pipeline.other_models.child.forms import Forms
from ckptreg.pipeline.other_models.child.loading import Shapes, check, model_classes, parsed
from ckptreg.pipeline.other_models.child.plans import Plan, plans_of
from ckptreg.pipeline.other_models.recipes import Recipe, Recipes, sources_of, unknown_steps
from ckptreg.wording import as_command

# A config comes from a checkpoint, and may claim a billion layers.
_MOST_BYTES = 8 << 30


@as_command()  # the parent words the refusals for its own caller
def main() -> None:
    with suppress(ValueError):  # the limit is lower already
        resource.setrlimit(resource.RLIMIT_DATA, (_MOST_BYTES, _MOST_BYTES))
    print("\n" + answer(sys.stdin.read()), flush=True)
    os._exit(0)  # tearing torch down takes a second


def answer(question: str) -> str:
    """The fields of a `LoadingInfo` or a `Description`, a refusal, or null for an unknown type."""
    asked = json.loads(question)
    saved = asked.pop("config")
    if (config := parsed(saved)) is None:
        return "null"
    try:
        if asked.pop("wants_order", False):
            return json.dumps(Forms.best(model_classes(saved), config, **asked).order())
        return json.dumps((_describe if "target" in asked else check)(saved, config, **asked))
    except (OptionError, UnsupportedError) as error:
        return json.dumps({"refusal": str(error), "is_option": isinstance(error, OptionError)})


def _describe(
    saved: dict[str, Any],
    config: Any,
    shapes: Shapes,
    target: str | Shapes,
    source: str | None,
    is_checked: bool,
) -> dict[str, Any]:
    forms = Forms.best(model_classes(saved), config, shapes)
    source, target = _direction(forms, shapes, source, target)
    recipes: dict[str, Recipe] = {}
    unsaved, loading = [], None
    if (source, target) == (RUNNING, HF):
        unsaved = [name for name in forms.unsaved() if name in shapes]
        shapes = {name: shape for name, shape in shapes.items() if name not in unsaved}
        recipes = forms.saving(shapes)
    elif source != target:
        recipes, loading = forms.loading(shapes)
    _require_exact(forms, recipes)
    used = {name for recipe in recipes.values() for name in sources_of(recipe)}
    others = {name: shape for name, shape in shapes.items() if name not in used}
    if both := others.keys() & recipes.keys():
        raise UnsupportedError(f"The model has {some(sorted(both))} under two names.")
    if is_checked and not loading:
        loading = check(saved, config, _new_shapes(forms, recipes, shapes) | others)
    return {
        "model_class": forms.name,
        "source": source,
        "target": target,
        "recipes": recipes | {name: name for name in others},
        "unsaved": unsaved,
        "ties": forms.ties(target),
        "splits": {
            axis: _splits(forms, target, plan, shapes, others)
            for axis, plan in plans_of(forms.model).items()
        },
        "loading": loading,
    }


def _direction(
    forms: Forms, shapes: Shapes, stated: str | None, target: str | Shapes
) -> tuple[str, str]:
    """The source's form and the target's. The stated form counts where the names show none."""
    shown = forms.form_of(shapes) or stated
    if isinstance(target, dict):
        target = forms.form_of(target) or RUNNING
    if not shown and target != KEEP and (moved := forms.changed_in_place(shapes)):
        raise OptionError(
            f"{forms.name} has {some(moved, 3)} in another order on disk than when it runs, and "
            f"the names do not show which this is. Give -w source_names={HF} or "
            f"-w source_names={RUNNING}."
        )
    source = shown or (HF if target == RUNNING else RUNNING)
    return source, source if target == KEEP else target


def _require_exact(forms: Forms, recipes: Recipes) -> None:
    for name, recipe in recipes.items():
        if steps := set(unknown_steps(recipe)):
            raise UnsupportedError(
                f"{forms.name} makes {name} with torch's {some(sorted(steps))}, which ckptreg "
                "cannot repeat exactly. -w names=keep writes the tensors as they are."
            )


def _new_shapes(forms: Forms, recipes: Recipes, shapes: Shapes) -> Shapes:
    """The shapes on disk. A tensor that is only renamed keeps its own, right or wrong."""
    on_disk = forms.shapes[HF]
    return {k: shapes[old] if isinstance(old, str) else on_disk[k] for k, old in recipes.items()}


def _splits(forms: Forms, form: str, plan: Plan, shapes: Shapes, others: Shapes) -> dict[str, Any]:
    splits, known = forms.splits(form, plan), forms.shapes[form]
    # The loader adds the base model's prefix, and ignores the spare tensors of its own model.
    is_own = 2 * forms.known(shapes) > len(shapes)
    for name in others.keys() - known.keys():
        if (full := f"{forms.model.base_model_prefix}.{name}") in splits:
            splits[name] = splits[full]
        elif is_own and full not in known:
            splits[name] = None
    return {name: split and astuple(split) for name, split in splits.items()}
