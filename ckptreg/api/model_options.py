"""The write options that concern the model and not the format. Every writer has them."""

import json
import math
import os
import re
from collections.abc import Mapping
from difflib import get_close_matches
from typing import Any

from attrs import evolve, fields_dict, frozen

from ckptreg.api.conventions import recognise, with_any_convention, with_convention
from ckptreg.api.like import like_template
from ckptreg.api.name_checks import with_names_checked
from ckptreg.architecture.base import HF
from ckptreg.architecture.config import CONFIG_FILE, hf_config
from ckptreg.contract import Writer
from ckptreg.errors import NotFoundError, OptionError, nearest, some
from ckptreg.options import make_options, option
from ckptreg.state import trees
from ckptreg.state.checkpoint import Checkpoint
from ckptreg.state.notes import Note
from ckptreg.state.source import Memory
from ckptreg.storage.location import Location
from ckptreg.transforms.base import noted

KEEP = "keep"
# The folder is often a whole model's, whose weights, index and checksums must stay behind.
_ASSETS = re.compile(
    r"(?!.*\.index\.json$|ckptreg\.json$|trainer_state\.json$|\.).*\.(json|model|txt|jinja|py|tiktoken|spm)"
    r"|tokenizer\.model\.\w+",
    re.I | re.S,
)


def _settings(given: Any) -> Mapping[str, Any]:
    try:
        if isinstance(given, str) and given.lstrip().startswith("{"):
            given = json.loads(given)
        elif isinstance(given, str | os.PathLike):
            given = Location.of(given).read_json()
    except (ValueError, RecursionError) as error:
        raise OptionError(f"Option config is not valid JSON: {error}.") from error
    if not isinstance(given, Mapping):
        raise OptionError("""Option config takes a JSON object, such as '{"rope_theta": 1e4}'.""")
    return given


@frozen(kw_only=True)
class ModelOptions:
    names: str | None = option(
        None,
        "The naming convention to write, such as hf or meta, or keep. By default, the format's.",
    )
    source_names: str | None = option(None, "The source's convention, where names cannot tell it.")
    assets: str | None = option(None, "A folder with the model's config and tokenizer.", str)
    config: Mapping[str, Any] | None = option(
        None, "Settings that outrank the config's, as a JSON object or a file of one.", _settings
    )
    rope_theta: float | None = option(None, "The base of the rotary embedding.")

    def __attrs_post_init__(self) -> None:
        if self.rope_theta is not None and not 0 < self.rope_theta < math.inf:
            raise OptionError(f"rope_theta must be a positive number, not {self.rope_theta}.")


def with_model_options(
    checkpoint: Checkpoint, writer: Writer, options: Mapping[str, Any], template: Checkpoint | None
) -> tuple[Checkpoint, dict[str, Any]]:
    """The checkpoint under the names that are asked for or needed, and the writer's own options."""
    ours = fields_dict(ModelOptions).keys() - fields_dict(writer.Options).keys()
    given = {key: value for key, value in options.items() if key.replace("-", "_") in ours}
    asked = make_options(ModelOptions, given, f"{writer.name} writer")
    checkpoint = described(checkpoint, asked)
    has_settings = asked.config or asked.rope_theta is not None
    if has_settings and not (writer.abilities.conventions or hf_config(checkpoint)):
        message = "The given settings serve this conversion only: there is no config.json for them."
        checkpoint = noted(checkpoint, message)
    rest = {key: value for key, value in options.items() if key not in given}
    for key in rest.keys() - fields_dict(writer.Options).keys():
        # The writer's own error would offer only its own options.
        if close := get_close_matches(key, ours, n=1, cutoff=0.8):
            raise OptionError(f"There is no write option {key!r}. Did you mean {close[0]!r}?")
    if template:
        if asked.names not in (None, KEEP):
            raise OptionError(
                "The template decides the names. With --like, names can only be keep."
            )
        if template.origin and template.origin.format == writer.name:
            rest = {**template.envelope.form_options, **rest}
        return like_template(checkpoint, template, writer, asked.names == KEEP), rest
    # An optimizer that is about to be dropped need not be able to follow.
    spared = None if writer.abilities.optimizer else checkpoint.optimizer
    checkpoint = evolve(checkpoint, optimizer=None) if spared else checkpoint
    if asked.names is None and writer.abilities.conventions:
        checkpoint = with_any_convention(checkpoint, writer.abilities.conventions)
        if HF in writer.abilities.conventions:
            checkpoint = with_names_checked(checkpoint, asked.assets)
    elif asked.names not in (None, KEEP):
        checkpoint = with_convention(checkpoint, str(asked.names))
    checkpoint = evolve(checkpoint, optimizer=spared) if spared else checkpoint
    return checkpoint, rest


def described(checkpoint: Checkpoint, asked: ModelOptions) -> Checkpoint:
    """The checkpoint with what the user says about its model."""
    if asked.assets:
        checkpoint = _with_assets(checkpoint, Location.of(asked.assets))
    theta = {} if asked.rope_theta is None else {"rope_theta": asked.rope_theta}
    if settings := {**(asked.config or {}), **theta}:
        checkpoint = with_settings(checkpoint, settings)
    if asked.source_names:
        checkpoint = evolve(checkpoint, convention=asked.source_names)
        if not (found := recognise(checkpoint)):
            raise OptionError(f"No architecture knows the names {some(checkpoint.model, 3)}.")
        if found[1] != asked.source_names:
            others = nearest(asked.source_names, found[0].tables)
            raise OptionError(
                f"The names are {found[1]}'s, and not {asked.source_names}'s."
                + ("" if asked.source_names in found[0].tables else f" {others}")
            )
    return checkpoint


def with_settings(checkpoint: Checkpoint, settings: Mapping[str, Any]) -> Checkpoint:
    """State settings of the model, and put them in its `config.json` if it has one."""
    checkpoint = evolve(checkpoint, config=trees.merged(checkpoint.config, settings))
    if not (saved := hf_config(checkpoint)):
        return checkpoint
    patched = trees.merged(saved, settings)
    if isinstance(rope := patched.get("rope_parameters"), dict):
        if "rope_scaling" in settings:
            scaling = settings["rope_scaling"]
            rope = rope | scaling if scaling else {**rope, "rope_type": "default"}
            patched["rope_scaling"] = scaling and trees.without(rope, ("rope_theta",))
        if "rope_theta" in settings:
            rope = {**rope, "rope_theta": settings["rope_theta"]}
        patched["rope_parameters"] = rope
    file = Memory(json.dumps(patched, indent=2).encode() + b"\n", CONFIG_FILE)
    return evolve(checkpoint, side_files={**checkpoint.side_files, CONFIG_FILE: file})


def _with_assets(checkpoint: Checkpoint, folder: Location) -> Checkpoint:
    if not folder.is_dir():
        raise NotFoundError(f"The assets {folder} are not a folder.")
    found = [file for file in folder.children() if _ASSETS.fullmatch(file.name) and file.is_file()]
    if not found:
        raise NotFoundError(f"{folder} holds no config and no tokenizer.")
    files = {file.name: file.open() for file in found}
    note = Note("info", f"From {folder}: {some(files, 10)}.")
    return evolve(
        checkpoint, side_files={**checkpoint.side_files, **files}, notes=(*checkpoint.notes, note)
    )
