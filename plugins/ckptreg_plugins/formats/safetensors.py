"""`safetensors`: one file, or shards with an index.

Model tensors keep their names. What the container cannot express (optimizer, extra state, ties)
is described in the header's metadata under `ckptreg`, and its tensors follow the model's. Plain
weights get no such entry. docs/reference/formats/safetensors.md gives its layout.
"""

import base64
import json
from collections.abc import Mapping, Sequence
from typing import Any, Literal

from attrs import evolve, frozen

from ckptreg import toolkit as kit
from ckptreg.toolkit import Checkpoint, Confidence, Location, Match, Plan, Target, Tensor

NAME = "safetensors"
_KEY = "ckptreg"
_VERSION = 1
# The parts of the envelope that are stored, so that a later writer can make the job's own tree.
_ENVELOPE = (
    "model_path",
    "optimizer_path",
    "key_order",
    "integer_keys",
    "lists_param_names",
    "flat_optimizer",
    "step_in_groups",
)


@frozen(kw_only=True)
class ReadOptions:
    param_names: Sequence[str] | None = kit.option(
        None, "Names for an optimizer keyed by position.", kit.load_param_names
    )


@frozen(kw_only=True)
class WriteOptions:
    max_shard_size: int | None = kit.option(
        None, "Write shards of at most this size, such as 5GB, and an index.", kit.parse_size
    )
    wrappers: Literal["keep", "strip"] | None = kit.option(
        None, "Name segments such as _orig_mod. By default they are kept only within one format."
    )


class SafetensorsReader(kit.Reader):
    """One safetensors file, or shards with an index."""

    name = NAME
    Options = ReadOptions

    def detect(self, location: Location) -> Match | None:
        if entries := kit.find_safetensors(location):
            return Match(Confidence.FORMAT, f"it has {entries[0].name}")
        if location.is_file() and kit.is_safetensors(location.open()):
            return Match(Confidence.CONTAINER, "it has a safetensors header")
        named = location.name.lower().endswith(".safetensors")
        if named and location.is_file() and not kit.is_torch_save(location.open()):
            return Match(Confidence.CONTAINER, "it is named so")  # reading it tells what is wrong
        return None

    def read(self, location: Location, options: ReadOptions) -> Checkpoint:
        tensors, metadata, notes = kit.load_safetensors_folder(location)
        if "DCP_SHARDING_INFO" in metadata:
            raise kit.UnsupportedError(
                f"{location} holds one rank's shards. Read its folder as dcp."
            )
        with kit.parsing(location, "safetensors with ckptreg's metadata"):
            checkpoint = _restored(tensors, metadata.pop(_KEY, None), location)
        if others := [key for key in metadata if key != "format"]:
            message = f"The safetensors metadata is not carried over: {kit.some(others)}."
            notes.append(kit.Note("dropped", message, unless_format=NAME))
        envelope = evolve(checkpoint.envelope, details={NAME: metadata})
        checkpoint = evolve(checkpoint, envelope=envelope, notes=notes)
        return kit.with_side_files(kit.with_param_names(checkpoint, options.param_names), location)


def _restored(tensors: dict[str, Tensor], entry: str | None, location: Location) -> Checkpoint:
    """Rebuild the checkpoint from the tensors and the `ckptreg` entry of the metadata."""
    bare = kit.TreeReadOptions(model_key="")
    if entry is None:
        return kit.checkpoint_from_tree(tensors, bare)
    saved = json.loads(entry)
    if saved["version"] > _VERSION:
        raise kit.UnsupportedError(
            f"{location} was written by a newer ckptreg. Upgrade to read it."
        )
    used = set()

    def tensor_of(key: str) -> Tensor:
        used.add(key)
        return tensors[key]

    state = kit.load_pickle(base64.b64decode(saved["state"]), str(location), tensor_of)
    checkpoint = kit.checkpoint_from_tree({k: v for k, v in tensors.items() if k not in used}, bare)
    return evolve(
        checkpoint,
        optimizer=state["optimizer"] and kit.Optimizer.from_tree(state["optimizer"]),
        extra=dict(state["extra"].items()),
        module_state=dict(state["module_state"].items()),
        aliases=dict(saved["aliases"].items()),
        envelope=evolve(
            checkpoint.envelope,
            optimizers=tuple(state["envelope"].get("optimizers", ())),
            **{key: state["envelope"][key] for key in _ENVELOPE},
        ),
    )


class SafetensorsWriter(kit.Writer):
    name = NAME
    Options = WriteOptions
    abilities = kit.Abilities(optimizer=True, extra=True, ties=True, dtypes=kit.SAFETENSORS_DTYPES)
    suffixes = (".safetensors",)

    def plan(self, checkpoint: Checkpoint, target: Target) -> Plan:
        options: WriteOptions = target.options
        wrapped = options.wrappers == "keep" if options.wrappers else target.same_format
        names = checkpoint.envelope.model_names if wrapped else {}
        tensors = {names.get(name, name): tensor for name, tensor in checkpoint.model.items()}
        metadata = {"format": "pt", **checkpoint.envelope.details.get(NAME, {})}
        metadata |= _state_metadata(checkpoint, tensors)

        notes = []
        if others := [*tensors][len(checkpoint.model) :]:
            message = (
                f"Besides the weights, the output holds {kit.some(others, 3)}, which a model's "
                "load_state_dict refuses. --drop optimizer --drop extra leaves that state out."
            )
            notes.append(kit.Note("info", message))
        if target.is_folder or not target.name.lower().endswith(self.suffixes):
            files = kit.plan_safetensors_folder(tensors, metadata, options.max_shard_size)
            return Plan(files, replaces=kit.SAFETENSORS_FILES, notes=notes)
        if options.max_shard_size:
            raise kit.OptionError(f"Shards go in a folder, and {target.name} names one file.")
        segments = kit.plan_safetensors(tensors, metadata)
        return Plan([kit.PlannedFile(target.name, segments)], single_file=True, notes=notes)


def _state_metadata(checkpoint: Checkpoint, tensors: dict[str, Tensor]) -> Mapping[str, str]:
    """Describe all state besides the model's tensors, and add that state's tensors to `tensors`."""
    state: dict[str, Any] = {
        "optimizer": checkpoint.optimizer and checkpoint.optimizer.to_tree(),
        "extra": dict(checkpoint.extra),
        "module_state": dict(checkpoint.module_state),
    }
    if not (any(state.values()) or checkpoint.aliases or checkpoint.envelope.model_path):
        return {}
    state["envelope"] = {key: getattr(checkpoint.envelope, key) for key in _ENVELOPE}
    if checkpoint.envelope.optimizers:
        state["envelope"]["optimizers"] = checkpoint.envelope.optimizers
    if checkpoint.envelope.key_order == tuple(checkpoint.envelope.model_names.values()):
        state["envelope"]["key_order"] = ()  # the header has that order already

    keys: dict[int, str] = {}
    for label, tensor in evolve(checkpoint, model={}).tensors():
        if id(tensor) not in keys:
            key = label
            while key in tensors:
                key += "_"
            keys[id(tensor)], tensors[key] = key, tensor
    pickled = base64.b64encode(kit.dump_pickle(state, lambda tensor: keys[id(tensor)])).decode()
    saved = {"version": _VERSION, "aliases": dict(checkpoint.aliases), "state": pickled}
    return {_KEY: json.dumps(saved)}


@kit.hookimpl
def ckptreg_readers() -> list[kit.Reader]:
    return [SafetensorsReader()]


@kit.hookimpl
def ckptreg_writers() -> list[kit.Writer]:
    return [SafetensorsWriter()]
