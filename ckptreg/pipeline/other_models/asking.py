"""Asking transformers, if it is installed, about a config and some names and shapes.

It runs in a process of its own: offline, and clear of the state that a trainer has set in this one.
"""

import functools
import json
import os
import subprocess
import sys
from collections.abc import Mapping, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from attrs import frozen

from ckptreg.checkpoint import Checkpoint
from ckptreg.errors import OptionError, UnsupportedError
from ckptreg.extras import install_line
from ckptreg.pipeline.other_models.recipes import Recipes
from ckptreg.tensor import Shape

Shapes = Mapping[str, Shape]

_SECONDS = 300
_ENVIRONMENT = {
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "USE_HUB_KERNELS": "0",
    "HF_DEACTIVATE_ASYNC_LOAD": "1",  # a trace sees only its own thread
    "CUDA_VISIBLE_DEVICES": "",
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
}
# This very ckptreg answers, even if the caller has put it on the path by hand.
_ON_PATH = f"import sys; sys.path.append({str(Path(__file__).parents[3])!r}); "
_PROGRAM = f"{_ON_PATH}from {__package__}.child.answers import main; main()"
_LACKS_EXTRA = "that needs the packages transformers and accelerate, which `{}` adds"
_LACKS_TYPE = (
    "the installed transformers has no model of type {}, and a model's own code is never run"
)
_unknown_types: set[str] = set()


@frozen(kw_only=True)
class LoadingInfo:
    model_class: str
    missing: Sequence[str]
    unexpected: Sequence[str]
    misshapen: Sequence[str]
    error: str | None = None
    """What the loader raised on these weights."""
    stated_class: str | None = None
    """The class that the config names, if the weights fit only another."""
    prefix: str | None = None
    """A module that leads every name, and without which the weights load."""


@frozen(kw_only=True)
class Description:
    """How to bring a model from one of transformers' forms, `hf` or `hf-stacked`, to another."""

    model_class: str
    source: str
    target: str
    recipes: Recipes
    unsaved: Sequence[str]
    """The source's tensors that the target does without."""
    ties: Mapping[str, str]
    """Each tied name that `save_pretrained` leaves out, and the one that it keeps."""
    splits: Mapping[str, Mapping[str, Any]]
    """For each axis with a plan, and each new name that it places, a `Split`'s fields or None."""
    loading: LoadingInfo | None
    """The loader's result for the model's names on disk."""


def shapes_of(checkpoint: Checkpoint) -> Shapes:
    return {name: tensor.shape for name, tensor in checkpoint.model.items()}


def loading_info(config: Mapping[str, Any], shapes: Shapes) -> LoadingInfo | str:
    """The loader's result, or the reason why there is none."""
    answer = _answer(config, shapes=shapes)
    return answer if isinstance(answer, str) else LoadingInfo(**answer)


def describe(
    config: Mapping[str, Any],
    shapes: Shapes,
    target: str | Shapes,
    source: str | None,
    is_checked: bool,
) -> Description | str:
    """The way to a form, to that of a template's shapes, or to `keep`. Or why none is known."""
    answer = _answer(config, shapes=shapes, target=target, source=source, is_checked=is_checked)
    if isinstance(answer, str):
        return answer
    if "refusal" in answer:
        raise (OptionError if answer["is_option"] else UnsupportedError)(answer["refusal"])
    loading = answer.pop("loading")
    return Description(**answer, loading=loading and LoadingInfo(**loading))


def parameters_of(config: Mapping[str, Any], shapes: Shapes) -> tuple[list[str], set[str]] | str:
    """The running model's parameters in order, and those of its `nn.LayerNorm`s. Or why not."""
    answer = _answer(config, shapes=shapes, wants_order=True)
    if isinstance(answer, str):
        return answer
    return answer.get("refusal") or (answer["parameters"], set(answer["layer_norms"]))


def _answer(config: Mapping[str, Any], **question: Any) -> dict[str, Any] | str:
    if not (find_spec("transformers") and find_spec("accelerate")):
        return _LACKS_EXTRA.format(install_line("transformers"))
    if (kind := config["model_type"]) not in _unknown_types:
        text = _ask(json.dumps({"config": config, **question}, default=str))
        answer: dict[str, Any] | str | None = json.loads(text)
        if answer:
            return answer
        _unknown_types.add(kind)
    return _LACKS_TYPE.format(kind)


def ask_library(library: str, module: str, question: Any) -> Any:
    """What `answer(question)` in `module` returns in a child process, or as text why it failed."""
    program = f"{_ON_PATH}from {__package__}.asked import main; main({module!r})"
    return json.loads(_ask(json.dumps(question), program, library))


@functools.lru_cache(maxsize=2)  # a script converts many steps of one run
def _ask(question: str, program: str = _PROGRAM, library: str = "transformers") -> str:
    """The child's answer in JSON, which is a string if it failed."""
    command = [sys.executable, "-P", "-c", program]  # -P: nothing in the working directory runs
    try:
        done = subprocess.run(
            command,
            input=question,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=_SECONDS,
            env=os.environ | _ENVIRONMENT,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        return json.dumps(f"{library} gave no answer ({type(error).__name__})")
    if done.returncode:
        cause = done.stderr.strip().rpartition("\n")[2].strip()
        return json.dumps(f"{library} could not build the model ({cause:.200})")
    return done.stdout.splitlines()[-1]
