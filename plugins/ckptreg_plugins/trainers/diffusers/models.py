"""Reading one model's folder, alone or as a pipeline's component."""

import re
from typing import Any

from attrs import evolve

from ckptreg import toolkit as kit
from ckptreg.toolkit import Checkpoint, Location, Note

NAME = "diffusers"
CONFIG, PIPELINE, STEM = "config.json", "model_index.json", "diffusion_pytorch_model"
SOURCE = "diffusers_model"
"""The key of the envelope's details under which a model folder's `fingerprint` lies."""
WEIGHTS = (
    rf"(?:{STEM}|model|pytorch_model)(?:\.(?P<variant>\w+))?(?:-\d+-of-\d+)?\.(?:safetensors|bin)"
)
_INDEXES = r".*\.index(\.\w+)?\.json"


def model_folders(folder: Location) -> list[str]:
    return [child.name for child in folder.children() if child.children(WEIGHTS)]


def fingerprint(checkpoint: Checkpoint) -> tuple[Any, ...]:
    """What decides whether `from_pretrained` takes the model."""
    shapes = {name: tensor.shape for name, tensor in checkpoint.model.items()}
    return checkpoint.side_files.get(CONFIG), shapes


def read_model(folder: Location, variant: str | None = None) -> Checkpoint:
    file = _weight_file(folder, variant)
    if not file.name.startswith(STEM) and not _variant(file) and (folder / CONFIG).is_file():
        checkpoint = kit.read_as("hf", file)  # it restores a text encoder's ties
    elif file.name.endswith(".safetensors"):
        checkpoint = kit.read_as("safetensors", file)
    else:
        tensors = kit.load_weight_files(
            file, "bin", lambda shard: kit.read_as("fsdp-full", shard, model_key="").model
        )
        checkpoint = kit.checkpoint_from_tree(tensors, kit.TreeReadOptions(model_key=""))
    files = folder.children(WEIGHTS)
    if copies := [each.name for each in files if _kind(each) != _kind(file)]:
        message = f"Not read, as another copy of the weights: {kit.some(copies)}."
        checkpoint = checkpoint.with_notes(Note("info", message))
    indexes = [index.name for index in folder.children(_INDEXES)]
    checkpoint = kit.with_side_files(checkpoint, folder, [*copies, *indexes])
    details = {**checkpoint.envelope.details, SOURCE: fingerprint(checkpoint)}
    return evolve(checkpoint, envelope=evolve(checkpoint.envelope, details=details))


def _variant(file: Location) -> str:
    match = re.fullmatch(WEIGHTS, file.name, re.I)
    return (match and match["variant"]) or ""


def _kind(file: Location) -> tuple[str, bool, bool]:
    """What the files of one set share. `from_pretrained` prefers the least."""
    return _variant(file), file.name.endswith(".bin"), not file.name.startswith(STEM)


def _weight_file(folder: Location, variant: str | None) -> Location:
    if not (files := folder.children(WEIGHTS)):
        raise kit.NotFoundError(f"There is no {STEM}.safetensors in {folder}.")
    variants = sorted(set(map(_variant, files)))
    if variant is None:
        variant = variants[0] if len(variants) == 1 else ""
    if variant not in variants:
        named = kit.some(filter(None, variants)) or "none"
        raise kit.OptionError(f"-r variant= must name a variant of {folder}. It has: {named}.")
    return min((file for file in files if _variant(file) == variant), key=_kind)


def read_component(pipeline: Location, asked: str | None, variant: str | None) -> Checkpoint:
    components = model_folders(pipeline)
    if asked is None and kit.find_safetensors(pipeline):
        message = f"Reading the single file in {pipeline}. -r model= reads a component instead."
        return kit.read_as("safetensors", pipeline).with_notes(Note("info", message))
    if asked is None and len(components) == 1:
        asked = components[0]
    if asked is None or asked not in components:
        problem = "holds several models" if asked is None else f"has no model {asked!r}"
        raise kit.OptionError(
            f"{pipeline} {problem}. Choose with -r model=, from: {kit.some(components, 20)}."
        )
    others = [entry.name for entry in pipeline.children() if entry.name != asked]
    message = f"Reading the model {asked}. The pipeline also holds {kit.some(others, 20)}."
    checkpoint = read_model(pipeline / asked, variant).with_notes(Note("info", message))
    return kit.with_side_files(checkpoint, pipeline, others)
