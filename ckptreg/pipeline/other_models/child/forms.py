"""A model's tensors in both forms: in the running model, and as `save_pretrained` writes them."""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from copy import deepcopy
from importlib import import_module
from typing import Any

import torch

from ckptreg.errors import OptionError, UnsupportedError, some
from ckptreg.layout import Split
from ckptreg.models.architecture import HF, RUNNING
from ckptreg.pipeline.other_models.child.loading import Shapes, config_for, load
from ckptreg.pipeline.other_models.child.plans import Plan, planned_splits
from ckptreg.pipeline.other_models.child.tracing import Trace
from ckptreg.pipeline.other_models.recipes import Recipe, sources_of, split_of, with_sources
from ckptreg.tensor import Tensor


class Forms:
    """One class of transformers, built on the meta device. A form is `HF` or `RUNNING`."""

    def __init__(self, model_class: Any, config: Any) -> None:
        with torch.device("meta"):
            self.model = model_class._from_config(deepcopy(config_for(model_class, config)))
        self.name, self._config = model_class.__name__, config
        running = {name: list(tensor.shape) for name, tensor in self.model.state_dict().items()}
        revert = import_module("transformers.core_model_loading").revert_weight_conversion
        trace = Trace(running)
        with trace:
            saved = revert(self.model, trace.inputs)
        self._saving = trace.recipes(saved)
        self.shapes = {RUNNING: running, HF: {k: list(tensor.shape) for k, tensor in saved.items()}}

    @staticmethod
    def best(classes: Iterable[Any], config: Any, shapes: Shapes) -> "Forms":
        """The first class that has all the names, or else the one that has most."""
        first, *others = classes
        found = [Forms(first, config)]
        for other in others:
            if found[-1].known(shapes) == len(shapes):
                break
            with suppress(Exception):  # this class may need settings that the config lacks
                found.append(Forms(other, config))
        return max(found, key=lambda forms: forms.known(shapes))

    def known(self, shapes: Shapes) -> int:
        return max(len(shapes.keys() & own.keys()) for own in self.shapes.values())

    def order(self) -> dict[str, list[str]]:
        """The names of the parameters, in order, and of those that lie in an `nn.LayerNorm`."""
        names = [name for name, _ in self.model.named_parameters()]
        modules = self.model.named_modules()
        norms = tuple(f"{k}." for k, module in modules if isinstance(module, torch.nn.LayerNorm))
        return {"parameters": names, "layer_norms": [k for k in names if k.startswith(norms)]}

    def form_of(self, shapes: Shapes) -> str | None:
        """The form that names and shapes show, or None if they fit both equally."""
        fits = {
            form: (len(shapes.keys() & own.keys()), sum(own.get(k) == shapes[k] for k in shapes))
            for form, own in self.shapes.items()
        }
        return None if fits[HF] == fits[RUNNING] else max(fits, key=fits.__getitem__)

    def changed_in_place(self, shapes: Shapes) -> list[str]:
        """The names that have other values on disk than in the running model."""
        return [name for name in shapes if self._saving.get(name, name) != name]

    def saving(self, shapes: Shapes) -> dict[str, Recipe]:
        """The recipes that turn these tensors of the running model into those on disk."""
        recipes, running = {}, self.shapes[RUNNING]
        for name, recipe in self._saving.items():
            sources = sources_of(recipe)
            if shapes.keys().isdisjoint(sources):
                continue
            _require(name, sources, shapes, {} if isinstance(recipe, str) else running)
            recipes[name] = recipe
        place = {name: index for index, name in enumerate(shapes)}
        return dict(sorted(recipes.items(), key=lambda item: place[sources_of(item[1])[0]]))

    def loading(self, shapes: Shapes) -> tuple[dict[str, Recipe], dict[str, Any]]:
        """The recipes that turn these tensors on disk into running ones, and the load's result."""
        parts: dict[str, list[str]] = {}
        for name, recipe in self._saving.items():
            for source in () if isinstance(recipe, str) else sources_of(recipe):
                parts.setdefault(source, []).append(name)
        for name, needed in parts.items():
            if len(needed) > 1 and not shapes.keys().isdisjoint(needed):
                _require(name, needed, shapes, self.shapes[HF])
        trace = Trace(shapes)
        with trace:
            model, result = load(type(self.model), self._config, trace.inputs)
        # The loader has tied weights, which would hide a second copy that the source holds.
        ties, traced = self.ties(RUNNING), trace.recipes(model.state_dict())
        recipes = {name: recipe for name, recipe in traced.items() if name not in ties}
        recipes |= {
            k: name for name, k in self._saving.items() if isinstance(k, str) and name in shapes
        }
        for alias in ties.keys() & recipes.keys():
            if recipes.get(ties[alias]) == recipes[alias]:  # the source has only this name
                del recipes[alias]
        return {name: recipes[name] for name in self.shapes[RUNNING] if name in recipes}, result

    def ties(self, form: str) -> dict[str, str]:
        """Each tied name that `save_pretrained` leaves out, with the name that it keeps."""
        state = self.model.state_dict(keep_vars=True)
        remove = import_module("transformers.modeling_utils").remove_tied_weights_from_state_dict
        kept = {id(state[name]): name for name in remove(dict(state), self.model)}
        ties = {k: kept[id(tensor)] for k, tensor in state.items() if kept[id(tensor)] != k}
        if form == RUNNING or not ties:
            return ties
        names = {str(recipe): name for name, recipe in self._saving.items()}
        twins = {
            k: names.get(str(with_sources(recipe, ties)), k) for k, recipe in self._saving.items()
        }
        return {name: twin for name, twin in twins.items() if twin != name}

    def unsaved(self) -> list[str]:
        """The tensors that the model computes, and that `save_pretrained` leaves out."""
        return list(self.model._keys_to_ignore_on_save or ())

    def splits(self, form: str, plan: Plan) -> dict[str, Split | None]:
        """The cut of each tensor that the plan places. None replicates."""
        splits, unknown = planned_splits(self.model, plan)
        for alias, name in self.ties(RUNNING).items():  # one weight is cut in one way
            if split := splits.get(alias) or splits.get(name):
                splits |= {alias: split, name: split}
        tensors = {k: Tensor.zeros("uint8", shape) for k, shape in self.shapes[RUNNING].items()}
        placed: dict[str, Split | None] = {}
        for name, recipe in (self._saving if form == HF else {k: k for k in tensors}).items():
            sources, split = sources_of(recipe), split_of(recipe, splits, tensors)
            if unknown.isdisjoint(sources) and (split or splits.keys().isdisjoint(sources)):
                placed[name] = split
        return placed


def _require(name: str, parts: Iterable[str], shapes: Shapes, wanted: Mapping[str, object]) -> None:
    """Refuse to make `name` unless all its parts are there, in the shapes that are `wanted`."""
    if lacking := [part for part in parts if part not in shapes]:
        raise UnsupportedError(f"{name} cannot be filled: the model lacks {some(lacking)}.")
    for part in parts:
        if wanted.get(part, shapes[part]) != shapes[part]:
            raise OptionError(
                f"The config does not describe these weights: {part} has shape {shapes[part]}, and "
                f"not {wanted[part]}. Give the right one with -w assets=DIR."
            )
