"""`ckptreg inspect`."""

from argparse import Namespace
from collections import Counter
from contextlib import suppress
from typing import Any

from attrs import evolve

from ckptreg.checkpoint import Checkpoint, Optimizer, trees
from ckptreg.checkpoint.globs import matches_of, suggestion
from ckptreg.checkpoint.progress import find_progress
from ckptreg.checkpoint.unread import unread_files
from ckptreg.cli import flags, layers, rank_map, resuming, terminal
from ckptreg.cli.parser import Parser
from ckptreg.errors import CkptregError, OptionError, every, folded, some
from ckptreg.layout import Layout
from ckptreg.models.config import hf_config
from ckptreg.models.model import UNKNOWN
from ckptreg.quantization.dequantizing import joined
from ckptreg.reading.accounting import missing_weights
from ckptreg.recognition import model_of
from ckptreg.sizes import format_size
from ckptreg.tensor import Tensor

EXAMPLES = """
# See the model, its size and step, whether it can resume, and its split
ckptreg inspect run/step_900
# See which rank holds which part of a tensor
ckptreg inspect run/step_900 --draw layers.0.attention.wq.weight
"""
_UNWRAPPED = 10_000  # in a pipe each answer stays on one line, for grep


def add_arguments(parser: Parser) -> None:
    parser.value("path", "PATH", "The checkpoint.")
    parser.switch("--tensors", "List every tensor.")
    parser.switch("--shards", "List every tensor with its shards.")
    parser.repeated("--draw", "TENSOR", "Draw which rank holds which part. A glob's first match.")
    flags.add_source(parser)


def run(args: Namespace) -> int:
    checkpoint = flags.open_source(args)
    summary = _summary(checkpoint)
    drawn = dict(_find_tensor(checkpoint, glob) for glob in args.draw)
    lists_all = args.tensors or args.shards or args.verbose
    if lists_all or (drawn and args.json):
        listed = checkpoint.tensors() if lists_all else drawn.items()
        summary["tensors"] = {k: _tensor(t, args.shards or k in drawn) for k, t in listed}
    terminal.say_notes((note for note in checkpoint.notes if not note.unless_format), args.quiet)
    if missing := missing_weights(checkpoint):
        terminal.say_stderr("warning", missing)
    if args.json:
        terminal.say_json(summary)
        return 0
    _say_summary(summary)
    if lists_all:
        _say_tensors(summary["tensors"])
    elif checkpoint.model and not (drawn or args.quiet):
        terminal.say()
        layers.say_layers(checkpoint.model)
    for label, tensor in drawn.items():
        terminal.say()
        terminal.say(f"{label}  {tensor.dtype.name}  {tensor.shape}")
        for line in rank_map.drawing(checkpoint, tensor, terminal.width()):
            terminal.say(line)
    return 0


def _find_tensor(checkpoint: Checkpoint, glob: str) -> tuple[str, Tensor]:
    """The first tensor that matches, by its name in the model or by its label."""
    tensors = dict(checkpoint.tensors())
    labels = matches_of(f"model/{glob}", tensors) or matches_of(glob, tensors)
    if not labels:
        hint = suggestion(glob, tensors if "/" in glob else checkpoint.model)
        raise OptionError(f"--draw {glob!r} matches no tensor. {hint}")
    return labels[0], tensors[labels[0]]


def _summary(checkpoint: Checkpoint) -> dict[str, Any]:
    assert checkpoint.origin
    sizes: Counter[str] = Counter()
    for _, tensor in checkpoint.tensors():
        sizes[tensor.dtype.name] += tensor.nbytes
    untied = [tensor for name, tensor in checkpoint.model.items() if name not in checkpoint.aliases]
    model = model_of(checkpoint)
    family, convention = UNKNOWN if model.is_lookalike else model.identity()
    return {
        "path": checkpoint.origin.path,
        "format": checkpoint.origin.format,
        "reason": checkpoint.origin.reason,
        "model_type": _model_type(checkpoint),
        "parameters": _parameters(checkpoint),
        "step": find_progress(checkpoint).step,
        "resume": resuming.resume_state(checkpoint),
        "layout": dict(checkpoint.layout.axes) if checkpoint.layout else {},
        "model": {
            "key": trees.dotted(checkpoint.envelope.model_path or ()),
            "tensors": len(checkpoint.model),
            "elements": sum(tensor.numel for tensor in untied),
            "aliases": dict(checkpoint.aliases),
        },
        "architecture": family and {"name": family.name, "convention": convention},
        "bytes_by_dtype": dict(sizes.most_common()),
        "optimizer": checkpoint.optimizer and _optimizer(checkpoint.optimizer),
        "extra": {key: _brief(value) for key, value in checkpoint.extra.items()},
        "rank_state": list(checkpoint.rank_state[0]) if checkpoint.rank_state else [],
        "foreign": trees.foreign_names(checkpoint.parts()),
        "side_files": list(checkpoint.side_files),
        "left_out": unread_files(checkpoint),
    }


def _model_type(checkpoint: Checkpoint) -> str | None:
    with suppress(CkptregError):  # a damaged config is refused where it is needed
        stated = checkpoint.config.get("model_type") or hf_config(checkpoint).get("model_type")
        return stated if isinstance(stated, str) else None
    return None


def _parameters(checkpoint: Checkpoint) -> int | None:
    """Count as `model.parameters()` does: a tied weight once, and no buffer or scale.

    The count is None if weights are packed by a scheme that ckptreg cannot decode.
    """
    with suppress(CkptregError):
        checkpoint = joined(checkpoint)
    # An optimizer would make buffers of the frozen weights that have unusual names.
    roles = evolve(checkpoint, optimizer=None).find_roles()
    codes = (checkpoint.model[role.scale_of] for role in roles.values() if role.scale_of)
    if any(tensor.dtype.kind != "float" for tensor in codes):
        return None
    counted = (name for name, role in roles.items() if role.kind != "buffer" and not role.scale_of)
    return sum(checkpoint.model[name].numel for name in counted)


def _optimizer(optimizer: Optimizer) -> dict[str, Any]:
    steps = (slots["step"] for slots in optimizer.state.values() if "step" in slots)
    step = _brief(next(steps, None))
    return {
        "keys": "positions" if optimizer.is_positional else "names",
        "parameters": len(optimizer.keys),
        "groups": len(optimizer.param_groups),
        "slots": list(dict.fromkeys(slot for slots in optimizer.state.values() for slot in slots)),
        "step": int(step) if isinstance(step, float) and step.is_integer() else step,
    }


def _brief(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.item() if value.numel == 1 and value.dtype.kind != "opaque" else repr(value)
    if isinstance(value, dict | list | tuple | set | frozenset):
        return f"{type(value).__name__} of {len(value)}"
    if isinstance(value, int) and value.bit_length() > 256:
        return f"an integer of {value.bit_length()} bits"
    return value if isinstance(value, int | float | None) else f"{value!s:.60}"


def _tensor(tensor: Tensor, with_shards: bool) -> dict[str, Any]:
    described: dict[str, Any] = {"dtype": tensor.dtype.name, "shape": list(tensor.shape)}
    if with_shards:
        described["shards"] = [
            {"rank": shard.rank, "offsets": list(shard.box.offsets), "sizes": list(shard.box.sizes)}
            for shard in tensor.shards
        ]
    return described


def _say_summary(summary: dict[str, Any]) -> None:
    model, optimizer, family = summary["model"], summary["optimizer"], summary["architecture"]
    place = f", under {model['key']!r}" if model["key"] else ""
    layout = Layout(summary["layout"])
    rows = {
        "model": _model_answer(summary["model_type"], family),
        "parameters": _count_answer(summary["parameters"]),
        "step": "not recorded" if summary["step"] is None else summary["step"],
        "can resume": _resume_answer(summary["resume"]),
        "layout": f"{layout} ({layout.world_size} ranks)" if layout.world_size > 1 else layout,
        "format": f"{summary['format']}, because {summary['reason']}",
        "weights": f"{model['tensors']} tensors, {model['elements']:,} elements{place}",
        "ties": some(f"{alias} = {name}" for alias, name in model["aliases"].items()),
        "sizes": ", ".join(f"{k} {format_size(n)}" for k, n in summary["bytes_by_dtype"].items()),
        "optimizer": "none",
        "slots": optimizer and some(optimizer["slots"], 10),
        "extra": some((f"{key} = {value}" for key, value in summary["extra"].items()), 12),
        "per rank": some(summary["rank_state"], 12),
        "foreign": some(summary["foreign"], 12),
        "side files": some(summary["side_files"], 12),
        "left out": every(summary["left_out"]),
    }
    if optimizer:
        rows["optimizer"] = "{parameters} parameters in {groups} group(s), by {keys}".format(
            **optimizer
        )
    filled = (row for row in rows.items() if row[1] not in ("", None))
    terminal.say_table(filled, 0, terminal.width(_UNWRAPPED))


def _model_answer(model_type: str | None, family: dict[str, str] | None) -> str:
    if not family:
        return model_type or "unknown: no config names it, and no family knows its tensors"
    answer = "{name}, under {convention} names".format(**family)
    if model_type and folded(model_type) != folded(family["name"]):
        return f"{model_type}, of the family {answer}"
    return answer


def _count_answer(count: int | None) -> str:
    if count is None:
        return "unknown: the weights are quantized by a scheme that ckptreg cannot decode"
    units = ((10**12, "trillion"), (10**9, "billion"), (10**6, "million"))
    short = next((f"{count / size:.1f} {unit}" for size, unit in units if count >= size), None)
    return f"{short} ({count:,})" if short else f"{count:,}"


def _resume_answer(resume: dict[str, Any]) -> str:
    found, missing = resume["found"], resume["missing"]
    if resume["possible"] is None:
        return f"unknown: no optimizer was read, but {some(resume['unread'], 3)} may hold one"
    if not resume["possible"]:
        return f"no: it lacks the {missing[0]}"
    return f"yes: it has {', '.join(found)}" + (f" (not found: {some(missing)})" if missing else "")


def _say_tensors(tensors: dict[str, Any]) -> None:
    listed: list[tuple[object, ...]] = []
    for label, tensor in tensors.items():
        listed.append((label, tensor["dtype"], tuple(tensor["shape"])))
        listed += [
            (f"  rank {shard['rank']}", f"at {tuple(shard['offsets'])}", tuple(shard["sizes"]))
            for shard in tensor.get("shards", ())
        ]
    if listed:
        terminal.say()
        terminal.say_table(listed)
