"""The names of the GPT-NeoX trainer, which numbers the modules of its model in one sequence.

The embedding is 0, and transformer layer N is N + 2. Its weights are laid out as transformers' are.
"""

import re
from collections.abc import Mapping
from typing import Any

from attrs import evolve, frozen

from ckptreg import toolkit as kit
from ckptreg.toolkit import Checkpoint, Note, Tensor

_NUMBERED = re.compile(r"(?:sequential\.)?(\d{1,6})\.(.+)", re.S)
_FIRST_LAYER = 2
_SIGN = f"{_FIRST_LAYER}.attention.query_key_value.weight"
_ENDS = {
    "word_embeddings.": "gpt_neox.embed_in.",
    "norm.": "gpt_neox.final_layer_norm.",
    "final_linear.": "embed_out.",
}
_MLP = {"mlp.linear1.": "mlp.dense_h_to_4h.", "mlp.linear2.": "mlp.dense_4h_to_h."}
_ROW_BIAS = re.compile(r".*\.(attention\.dense|mlp\.dense_4h_to_h|mlp\.linear2)\.bias")
# The files are YAML, often in the style of JSON, with one setting on a line.
_RESIDUAL = re.compile(r"""^[\s{]*["']?gpt[-_]j[-_]residual["']?\s*:\s*(true|false)""", re.I)
_LARGEST_CONFIG = 1 << 20


@frozen
class _Sum(kit.Op):
    parts: tuple[Tensor, ...]

    def compute(self, box: kit.Box, *parts: Any) -> Any:
        return sum((part.double() for part in parts[1:]), parts[0].double()).to(parts[0].dtype)


class NeoxNames(kit.Convention):
    """GPT-NeoX's own names, which map to those of transformers' `GPTNeoXForCausalLM`."""

    name = "neox"
    is_general = True

    def recognises(self, checkpoint: Checkpoint) -> bool:
        return _is_neox(checkpoint)

    def to_torch(self, checkpoint: Checkpoint, template: Checkpoint | None) -> Checkpoint:
        checkpoint = _with_biases_summed(checkpoint)
        moves: dict[str, str | None] = {}
        for name in checkpoint.model:
            if match := _NUMBERED.fullmatch(name):
                number, rest = int(match[1]), match[2]
                layer = f"gpt_neox.layers.{number - _FIRST_LAYER}.{_respelt(rest, _MLP)}"
                moves[name] = _respelt(rest, _ENDS) if rest.startswith(tuple(_ENDS)) else layer
            elif name in checkpoint.aliases.values():
                moves[name] = None  # a tied layer, which has a number too
        # The head of a tied `Sequential` is the embedding once more.
        firsts = {new: name for name, new in reversed(moves.items())}
        moves |= {name: None for name, new in moves.items() if firsts[new] != name}
        heads = _args(checkpoint).get("num_attention_heads")
        stated = {"num_attention_heads": heads} if heads else {}
        checkpoint = evolve(checkpoint, config={**stated, **checkpoint.config})
        note = Note("info", "GPT-NeoX's numbered modules get the names of transformers' model.")
        return kit.rename_parameters(checkpoint, moves).with_notes(note)

    def from_torch(self, checkpoint: Checkpoint, template: Checkpoint | None) -> Checkpoint:
        raise kit.UnsupportedError("Names are mapped from GPT-NeoX's own, and not to them.")


def _respelt(name: str, starts: Mapping[str, str]) -> str:
    found = (new + name.removeprefix(old) for old, new in starts.items() if name.startswith(old))
    return next(found, name)


def _is_neox(checkpoint: Checkpoint) -> bool:
    return _SIGN in checkpoint.model or f"sequential.{_SIGN}" in checkpoint.model


def _args(checkpoint: Checkpoint) -> Mapping[str, Any]:
    return kit.settings_of(checkpoint.extra.get("args"))


def _slice_count(checkpoint: Checkpoint) -> int:
    """The number of tensor-parallel ranks that trained the model."""
    size = checkpoint.layout.size("tp") if checkpoint.layout else 1
    return kit.Layout({"tp": _args(checkpoint).get("model_parallel_size", size)}).world_size


def _has_parallel_residual(checkpoint: Checkpoint) -> bool | None:
    """The job's `gpt_j_residual`, from its own config files or from transformers'."""
    files = [f for name, f in checkpoint.side_files.items() if re.fullmatch(r"configs/.*ml", name)]
    for file in files:
        text = bytes(file.read(0, min(file.size, _LARGEST_CONFIG))).decode(errors="replace")
        for match in filter(None, map(_RESIDUAL.match, text.splitlines())):
            return match[1].lower() == "true"
    config = {**kit.side_json(checkpoint, "config.json"), **checkpoint.config}
    stated: bool | None = config.get("use_parallel_residual", False if files else None)
    return stated


def _with_biases_summed(checkpoint: Checkpoint) -> Checkpoint:
    """Under `gpt_j_residual` each rank adds its bias, and the ranks' outputs are then summed."""
    size, names = _slice_count(checkpoint), list(filter(_ROW_BIAS.fullmatch, checkpoint.model))
    if size == 1 or not names or (is_parallel := _has_parallel_residual(checkpoint)) is False:
        return checkpoint
    if is_parallel is None:
        raise kit.OptionError(
            f"The biases of GPT-NeoX's {size} tensor-parallel ranks add up if the job had "
            "gpt_j_residual, and the save has no configs folder that says. Give -w assets=DIR, a "
            "folder with the model's config.json."
        )

    def summed(bias: Tensor) -> Tensor:
        copies = [shard.data for shard in bias.shards if shard.data.shape == bias.shape]
        return _Sum(
            bias.dtype, bias.shape, tuple(copies) if len(copies) == size else (bias,) * size
        )

    model = {**checkpoint.model, **{name: summed(checkpoint.model[name]) for name in names}}
    if optimizer := checkpoint.optimizer:
        state = dict(optimizer.state)
        for name in (name for name in names if "master" in state.get(name, {})):
            state[name] = {**state[name], "master": summed(state[name]["master"])}
        optimizer = evolve(optimizer, state=state)
    note = Note("info", f"Summed over {size} ranks, for gpt_j_residual: {kit.some(names, 2)}.")
    return evolve(checkpoint, model=model, optimizer=optimizer).with_notes(note)


def checked(checkpoint: Checkpoint, save: kit.Location) -> Checkpoint:
    """Refuse a save of GPT-NeoX's that lacks a layer, and warn of biases that add up."""
    if not any(".attention.query_key_value." in name for name in checkpoint.model):
        return checkpoint
    present = {int(match[1]) for match in map(_NUMBERED.fullmatch, checkpoint.model) if match}
    args = _args(checkpoint)
    if present and "model_parallel_size" in args and type(count := args.get("num_layers")) is int:
        # A function follows the embedding, and another the last layer. The norm comes next.
        functions = (_FIRST_LAYER - 1, _FIRST_LAYER + count)
        wanted = (n for n in range(_FIRST_LAYER + count + 2) if n not in functions)
        is_tied = "tied_modules.embed.word_embeddings.weight" in checkpoint.model
        for number in (n for n in wanted if n not in present and (n or not is_tied)):
            raise kit.NotFoundError(
                f"{save} lacks layer_{number:02}-*model_states.pt: the model has {count} layers."
            )
    if _is_neox(checkpoint) and _slice_count(checkpoint) > 1 and _has_parallel_residual(checkpoint):
        message = (
            f"Under gpt_j_residual, each of the {_slice_count(checkpoint)} tensor-parallel ranks "
            "adds the output biases. They are read once, so a job with another "
            "model_parallel_size computes something else. --to hf sums them."
        )
        return checkpoint.with_notes(Note("warning", message, unless_format="hf"))
    return checkpoint
