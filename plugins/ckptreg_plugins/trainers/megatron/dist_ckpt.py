"""torch_dist saves outside an iteration's folder, in the `dist_ckpt` folders that verl has.

whole   dist_ckpt
split   model/dist_ckpt, optimizer/dist_ckpt, extra/dist_ckpt
"""

from collections.abc import Mapping
from typing import Any

from ckptreg import toolkit as kit
from ckptreg.toolkit import Location
from ckptreg_plugins.trainers.megatron import folder
from ckptreg_plugins.trainers.megatron.options import SCHEDULER

_WHOLE = "dist_ckpt"
_MODEL, _OPTIMIZER, _EXTRA = (f"{part}/{_WHOLE}" for part in ("model", "optimizer", "extra"))
_SCHEDULER_KEY = "lr_scheduler"
_HOMES = {"optimizer": _OPTIMIZER, _SCHEDULER_KEY: _OPTIMIZER, "rng_state": _EXTRA}
FILES = rf"((model|optimizer|extra)/)?{_WHOLE}/({folder.OWN_FILES})"

Save = tuple[dict[str, Any], dict[Any, Any]]
"""The entries of a DCP, and the common dict."""


def find(location: Location) -> list[Location]:
    saves = [location / name for name in (_MODEL, _OPTIMIZER, _EXTRA, _WHOLE)]
    saves = [save for save in saves if save.is_dir() and save.children()]
    if unfinished := [save for save in saves if folder.backend(save) != "torch_dist"]:
        raise kit.UnsupportedError(f"{unfinished[0]} is no finished torch_dist save.")
    if not saves:
        raise kit.NotFoundError(f"{location} has no {_WHOLE} folder.")
    return saves


def with_own_keys(shared: Mapping[Any, Any]) -> dict[Any, Any]:
    return {SCHEDULER if key == _SCHEDULER_KEY else key: value for key, value in shared.items()}


def divided(entries: dict[str, Any], shared: dict[Any, Any], form: str) -> dict[str, Save]:
    """What each folder holds. The model's is last."""
    shared = {_SCHEDULER_KEY if key == SCHEDULER else key: value for key, value in shared.items()}
    if form == "whole":
        return {_WHOLE: (entries, shared)}
    saves: dict[str, Save] = {name: ({}, {}) for name in (_EXTRA, _OPTIMIZER, _MODEL)}
    for key, value in entries.items():
        head = key.partition("/")[0].partition(".")[0]
        saves[_HOMES.get(head, _MODEL)][0][key] = value
    for key, value in shared.items():
        saves[_HOMES.get(key, _MODEL)][1][key] = value
    metadata = {"content_metadata": shared["content_metadata"]}
    return {name: (held, common | metadata) for name, (held, common) in saves.items() if held}
