"""The folders of a torchtune run, and the step that each recipe state belongs to.

epoch_N/ or step_N/             the weights, under transformers' names, with the base's config
  adapter_model.pt              a LoRA run's adapter. The weights beside it are the merged ones
  recipe_state.pt               the optimizer and the counters, since 0.7
recipe_state/recipe_state.pt    the same in 0.5 and 0.6, where each epoch but the last replaces it
"""

import re
from collections.abc import Mapping
from typing import Any

from attrs import frozen

from ckptreg import toolkit as kit
from ckptreg.toolkit import Location, Part
from ckptreg_plugins.trainers.torchtune import convention

STEP = re.compile(r"(?P<unit>epoch|step)_(?P<number>\d{1,18})")
RECIPE, SHARED_RECIPE = "recipe_state.pt", "recipe_state/recipe_state.pt"
ADAPTER = "adapter_model.pt"
WEIGHTS = r"(model|pytorch_model)(-\d+-of-\d+)?\.(safetensors|bin)(\.index\.json)?"


class Torchtune(kit.Trainer):
    name = convention.NAME
    markers = (RECIPE,)
    default_model = "trained"
    parts = (Part("", "model", "hf", files=WEIGHTS),)


@frozen
class Saved:
    """What the reader remembers of a recipe state, for the writer."""

    variant: str
    keys: tuple[Any, ...]
    optimizer: Any


def load_recipe(file: Location) -> dict[Any, Any]:
    state = kit.load_torch_save(file.open())
    if not (isinstance(state, dict) and type(state.get("epochs_run")) is int):
        raise kit.DamagedError(f"{file} is no recipe state of torchtune: it has no epochs_run.")
    return state


def folder_of(recipe: Mapping[Any, Any], unit: str) -> str:
    """The name of the folder whose weights were saved with this recipe state."""
    if unit == "step":
        return f"step_{recipe.get('steps_run') or 0}"
    return f"epoch_{max(recipe.get('epochs_run', 0) - 1, 0)}"


def belongs_in(recipe: Mapping[Any, Any], folder: str) -> bool:
    """Whether a folder's own recipe state fits its name. A save may be made within an epoch."""
    if not (match := STEP.fullmatch(folder)):
        return True
    return folder == folder_of(recipe, match["unit"]) or folder == f"epoch_{recipe['epochs_run']}"


def steps_in(run: Location) -> list[Location]:
    return [step for step in run.children(STEP.pattern) if step.is_dir()]


def newest_step(run: Location) -> tuple[Location, str]:
    """The step that a run's folder stands for, and why."""
    steps = [step for step in steps_in(run) if step.children(f"{WEIGHTS}|{ADAPTER}")]
    if len({step.name.partition("_")[0] for step in steps}) > 1:
        raise kit.OptionError(f"{run} has both epochs and steps. Choose one with -r step=NAME.")
    inside = [step for step in steps if (step / RECIPE).is_file()]
    file = inside[-1] / RECIPE if inside else run / SHARED_RECIPE
    if not file.is_file():
        if steps and not file.parent.exists():
            return steps[-1], "the newest one"
        raise kit.NotFoundError(
            f"{run} is an incomplete run of torchtune: it lacks {SHARED_RECIPE}."
        )
    recipe = load_recipe(file.unrecorded())
    # A run's last save has no recipe state. Any other without one did not finish.
    total = {
        "epochs_run": recipe.get("total_epochs"),
        "steps_run": recipe.get("total_training_steps"),
    }
    ends = [folder_of({k: n or 0 for k, n in total.items()}, unit) for unit in ("epoch", "step")]
    if steps and steps[-1].name in ends:
        return steps[-1], "the end of the run"
    step = inside[-1] if inside else run / folder_of(recipe, "epoch")
    if step.name not in [each.name for each in steps]:
        raise kit.NotFoundError(
            f"{file} was saved with the weights of {step.name}, which {run} lacks. "
            "-r step=NAME reads another epoch, without the optimizer."
        )
    return step, "the newest one that can resume"
