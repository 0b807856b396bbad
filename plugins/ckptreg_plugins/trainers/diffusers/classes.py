"""Asking diffusers, in a process of its own, what the class that a config names is made of."""

from collections.abc import Mapping, Sequence
from importlib.util import find_spec
from typing import Any

from attrs import frozen

from ckptreg import toolkit as kit


@frozen
class Built:
    parameters: Sequence[str]
    """In the order of `named_parameters()`."""
    shapes: Mapping[str, Sequence[int]]
    """Those of its state dict."""


def build(configs: Mapping[str, Any]) -> dict[str, Built] | str:
    """Each model, as it is built without weights. Or the reason why one cannot be."""
    try:
        with kit.needs_extra("building the model's class", "diffusers"):
            if not (find_spec("diffusers") and find_spec("accelerate")):
                raise ImportError
    except kit.UnsupportedError as error:
        return str(error).rstrip(".")
    if lacking := [model for model, config in configs.items() if not config]:
        return f"{kit.some(lacking)} has no config.json"
    answer = kit.ask_library("diffusers", f"{__package__}.child", configs)
    return answer if isinstance(answer, str) else {k: Built(**v) for k, v in answer.items()}
