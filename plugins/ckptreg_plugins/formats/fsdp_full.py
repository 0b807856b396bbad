"""`fsdp-full`: full tensors in one torch.save file.

    checkpoint.pt                             a state dict, a module or a tensor, bare or inside
    pytorch_model_fsdp.bin, optimizer.bin     accelerate's folder; further ones end in _1, _2

Nothing in such a file says that FSDP wrote it, so this reader takes any torch.save file that no
other format claims.
"""

import re
from typing import Any

from attrs import evolve, frozen

from ckptreg import toolkit as kit
from ckptreg.toolkit import Checkpoint, Confidence, Location, Match, Plan, PlannedFile, Target

NAME = "fsdp-full"
_SUFFIXES = (".pt", ".pth", ".ckpt", ".bin")
_USUAL_NAMES = r"checkpoint(_full)?\.pt"
_ANY_NAME = r"(?!(meta|scheduler|scaler|training_args|rng_state)[._]).*\.(pth?|ckpt|bin)"
_ACCELERATE_FILES = r"(pytorch_model_fsdp|optimizer)(_\d+)?\.bin"
_ACCELERATE_KEYS = {"pytorch_model_fsdp.bin": "model", "optimizer.bin": "optimizer"}


@frozen(kw_only=True)
class WriteOptions(kit.TreeWriteOptions):
    accelerate: bool | None = kit.option(
        None, "Write accelerate's folder of two files. By default, if the source was one."
    )


class FullReader(kit.Reader):
    """One torch.save file of full tensors."""

    name = NAME
    Options = kit.TreeReadOptions

    def detect(self, location: Location) -> Match | None:
        if _is_accelerate(location):
            return Match(Confidence.FORMAT, "it has accelerate's pytorch_model_fsdp.bin")
        files = _candidates(location)
        if len(files) == 1 and kit.is_torch_save(files[0].open()):
            return Match(Confidence.CONTAINER, f"{files[0].name} is a torch.save file")
        return None

    def read(self, location: Location, options: kit.TreeReadOptions) -> Checkpoint:
        if accelerate := _is_accelerate(location):
            files = location.children(_ACCELERATE_FILES)
            files.sort(key=lambda file: (file.name not in _ACCELERATE_KEYS, file.name[0] == "o"))
            tree = {_ACCELERATE_KEYS.get(file.name, file.name): _load_dict(file) for file in files}
            checkpoint = kit.checkpoint_from_tree(tree, options)
        else:
            file = kit.only_one(_candidates(location), location, "torch.save file")
            checkpoint = kit.checkpoint_from_object(_load(file), options, str(file))
        envelope = evolve(checkpoint.envelope, details={NAME: {"accelerate": accelerate}})
        return kit.with_side_files(evolve(checkpoint, envelope=envelope), location)


def _is_accelerate(location: Location) -> bool:
    return (location / "pytorch_model_fsdp.bin").exists()


def _candidates(location: Location) -> list[Location]:
    if location.is_file():
        return [location]
    return [file for file in location.children(_ANY_NAME) if file.is_file()]


def _load_dict(file: Location) -> dict[Any, Any]:
    tree = _load(file)
    if not isinstance(tree, dict):
        raise kit.UnsupportedError(f"{file} holds {tree!r:.80}, not a dict. Save a state_dict().")
    return tree


def _load(file: Location) -> Any:
    tree = kit.load_torch_save(file.open())
    for path, node in kit.trees.walk(tree):
        if (kind := kit.subclass_of(node)) and kind.module.startswith("torch.distributed."):
            raise kit.UnsupportedError(
                f"{file} holds only one rank's part of {kit.trees.dotted(path)}, a {kind.name}. "
                "Give the folder that has every rank's file."
            )
    return tree


class FullWriter(kit.Writer):
    name = NAME
    Options = WriteOptions
    abilities = kit.Abilities(optimizer=True, extra=True, ties=True, adam="torch")
    suffixes = _SUFFIXES

    def plan(self, checkpoint: Checkpoint, target: Target) -> Plan:
        accelerate = target.options.accelerate
        if accelerate is None:
            in_source = checkpoint.envelope.details.get(NAME, {}).get("accelerate")
            accelerate = in_source and not target.name.lower().endswith(_SUFFIXES)
        if accelerate:
            return _plan_accelerate(checkpoint, target)
        keys = ("model_state_dict", "optimizer_state_dict")
        tree, notes = kit.object_from_checkpoint(checkpoint, target, keys)
        name = "checkpoint.pt" if target.is_folder else target.name
        file = PlannedFile(name, kit.plan_torch_save(tree))
        return Plan([file], single_file=not target.is_folder, replaces=_USUAL_NAMES, notes=notes)


def _plan_accelerate(checkpoint: Checkpoint, target: Target) -> Plan:
    options = evolve(target.options, model_key="model", optimizer_key="optimizer")
    tree, notes = kit.tree_from_checkpoint(checkpoint, evolve(target, options=options))
    names = {key: name for name, key in _ACCELERATE_KEYS.items()}
    names |= {key: key for key in tree if re.fullmatch(_ACCELERATE_FILES, str(key))}
    if dropped := [key for key in tree if key not in names]:
        notes.append(kit.Note("dropped", f"accelerate's files cannot hold {kit.some(dropped)}."))
    keys = sorted((key for key in tree if key in names), key=lambda key: key == "model")
    files = [PlannedFile(names[key], kit.plan_torch_save(tree[key])) for key in keys]
    return Plan(files, replaces=_ACCELERATE_FILES, notes=notes)


@kit.hookimpl
def ckptreg_readers() -> list[kit.Reader]:
    return [FullReader()]


@kit.hookimpl
def ckptreg_writers() -> list[kit.Writer]:
    return [FullWriter()]
