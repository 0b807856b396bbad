"""How tensor parallelism cut each tensor, and how a universal checkpoint tells a job to cut it.

AutoTP saves a map of each rank's boxes. Megatron-DeepSpeed saves lists of regular expressions,
and GPT-NeoX nothing, so a table has the stock modules of those two.
"""

import math
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

from attrs import frozen

from ckptreg import toolkit as kit
from ckptreg.toolkit import Box, Checkpoint, Layout, Rule, Shard, Split, Tensor

_VOCABULARY = r"(.*\.)?(word_embeddings|final_linear|lm_head|output_layer)\.(weight|bias)"
_GATED = {"dense_h_to_4h": "dense_4h_to_h", "linear1": "linear2"}
_STOCK = {
    r".*(norm\.(weight|bias|scale)|position_embeddings\.weight|inv_freq|gate\.wg\.weight)": None,
    r"\d+\.(weight|bias)|.*\.(dense|dense_4h_to_h|linear2|w2)\.bias": None,
    r".*\.(dense|dense_4h_to_h|linear2|w2)\.weight": 1,
    r".*\.(query_key_value|query|key_value|dense_h_to_4h|linear1|w1|w3)\.(weight|bias)": 0,
    _VOCABULARY: 0,
}
"""The dim that is cut in the modules of Megatron-DeepSpeed and GPT-NeoX."""
_LISTS = {
    "tp_replicated_parameter_patterns": None,
    "parameter_to_average_patterns": None,
    "parameter_with_2_sub_params_cat_dim_0": Split(0, (1, 1)),
    "parameter_with_row_parallelism_patterns": Split(1),
}
_SUB_SHAPE = kit.Global("deepspeed.checkpoint.universal_checkpoint", "SubparamShape")
_LITERAL = re.compile(r"\^((?:\w|\\\W)*)\$")
_LONGEST_NAME = 256


def _is_stock(checkpoint: Checkpoint, is_part: bool = False) -> bool:
    """Whether one of the two trainers saved this. A single stage may have no attention."""
    has_attention = is_part or any(".query_key_value." in name for name in checkpoint.model)
    return has_attention and "hidden_size" in kit.settings_of(checkpoint.extra.get("args"))


def stock_rules(checkpoint: Checkpoint, size: int = 1) -> Iterator[Rule]:
    """The rules for the stock modules. The shapes are those on one of `size` ranks."""
    model = checkpoint.model
    hidden = kit.settings_of(checkpoint.extra.get("args")).get("hidden_size")
    for name, tensor in model.items() if _is_stock(checkpoint, size > 1) else ():
        if not (dims := [dim for pattern, dim in _STOCK.items() if re.fullmatch(pattern, name)]):
            continue
        parent, _, module = name.rpartition(".")[0].rpartition(".")
        split = None if dims[0] is None else Split(dims[0])
        down = model.get(f"{parent}.{_GATED.get(module)}.weight")
        if down is not None and tensor.shape[0] == 2 * down.shape[-1]:
            split = Split(0, (1, 1))
        elif module == "final_linear" and size > 1 and tensor.shape[1:] == ((hidden or 0) // size,):
            split = Split(1)  # GPT-NeoX's `output_layer_parallelism: row`
        elif module == "query_key_value" and parent.endswith(".attention"):
            # GPT-NeoX has laid out grouped-query attention in more than one way.
            out = model.get(f"{parent}.dense.weight")
            if out is not None and tensor.shape[0] != 3 * out.shape[-1]:
                continue
        yield Rule(name, {"tp": split}, exact=True)


def vocabulary(checkpoint: Checkpoint, info: Mapping[str, Any]) -> tuple[str, ...]:
    """The matrices that have a row for each token, and may be padded for the ranks."""
    patterns = [*info.get("vocabulary_parameter_patterns", ())]
    listed, is_stock = _finder(dict.fromkeys(patterns)), _is_stock(checkpoint)
    return tuple(
        name
        for name, tensor in checkpoint.model.items()
        if tensor.ndim == 2 and (listed(name) or (is_stock and re.fullmatch(_VOCABULARY, name)))
    )


def _finder(table: Mapping[str, Any]) -> Callable[[str], list[Any]]:
    """Return the function that gives the values of the saved patterns that match a name."""
    literal, compiled = {}, []
    for pattern, value in table.items():
        if match := _LITERAL.fullmatch(pattern):
            literal[re.sub(r"\\(.)", r"\1", match[1])] = [value]
            continue
        # A pattern from a file must not be able to backtrack for long.
        repeats, choices = (sum(map(pattern.count, marks)) for marks in ("*+", "|?"))
        with suppress(re.error):
            if repeats <= 3 and choices <= 6 and not re.search(r"\)[*+]|\{", pattern):
                compiled.append((re.compile(pattern), value))
                continue
        raise kit.UnsupportedError(
            f"universal_checkpoint_info has the pattern {pattern!r:.80}, which is not a simple one."
        )
    return lambda name: (
        literal.get(name)
        or [value for regex, value in compiled if regex.match(name[:_LONGEST_NAME])]
    )


def _sections(dim: int, sizes: int | Sequence[int]) -> Split:
    """A cut of fused parts, given their sizes or their count."""
    if isinstance(sizes, int):
        return Split(dim, (1,) * min(sizes, _LONGEST_NAME))
    return Split(dim, tuple(size // math.gcd(*sizes) for size in sizes))


@frozen
class Slices:
    """Joins the tensor-parallel ranks' parts of each tensor."""

    layout: Layout
    maps: Mapping[str, Mapping[str, Any]]
    """AutoTP's boxes, for each tensor that the user has no rule for."""

    @staticmethod
    def of(
        first: Checkpoint, size: int, info: Mapping[str, Any], given: Sequence[Rule]
    ) -> "Slices":
        """`first` is the first rank's part, and `info` its `universal_checkpoint_info`."""
        names = [name for name in first.model if name not in first.aliases]
        open_names = Layout({"tp": size}, tuple(given)).uncovered(names).get("tp", [])
        saved = {name: first.envelope.model_names.get(name, name) for name in open_names}
        info = info if saved else {}
        fused = {
            pattern: _sections(each["partition_dim"], each["shape"][each["partition_dim"]])
            for each in info.get("parameter_with_sub_params", ())
            for pattern in each["patterns"]
        }
        lists = {p: split for key, split in reversed(_LISTS.items()) for p in info.get(key, ())}
        split_of = _finder(lists | fused)
        is_unknown = _finder(info.get("autotp_unsupported_parameter_patterns", {}))
        affine = info.get("affine_map", {})
        map_of = _finder(affine.get("params", {}) if affine.get("version") == 1 else {})

        def rules(splits: Iterable[tuple[str, Split | None]]) -> list[Rule]:
            return [Rule(name, {"tp": split}, exact=True) for name, split in splits]

        listed = rules((name, found[0]) for name in saved if (found := split_of(saved[name])))
        buffers = [name for name, role in first.roles.items() if role.kind == "buffer"]
        # The lists leave out what is cut on dim 0.
        rest = [name for name in saved if lists and not is_unknown(saved[name])]
        known = [*given, *listed, *stock_rules(first, size), *rules(dict.fromkeys(buffers).items())]
        known += (
            rules((name, Split(0)) for name in rest) if lists else kit.architecture_rules(first)
        )
        maps = {name: found[0] for name in saved if (found := map_of(saved[name]))}
        layout = Layout({"tp": size}, known)
        for missing in layout.uncovered(name for name in names if name not in maps).values():
            raise kit.OptionError(
                f"The run has {size} tensor-parallel ranks, and does not record how they split "
                f"{kit.some(missing)}. Give a rule for tp with --rules."
            )
        return Slices(layout, maps)

    def join(self, name: str, parts: Sequence[Tensor]) -> Tensor:
        if name not in self.maps:
            return self.layout.join(name, parts)
        shape, shards = tuple(self.maps[name]["logical_shape"]), []
        ranks = {int(rank): each for rank, each in self.maps[name]["ranks"].items()}
        for rank, part in enumerate(parts):
            part = part.reshape(ranks[rank]["shard_shape"])
            for piece in (piece for piece in ranks[rank]["pieces"] if all(piece["shape"])):
                local, box = (
                    _box(name, piece, "dest", part.shape),
                    _box(name, piece, "source", shape),
                )
                shards.append(Shard(box, part.region(local), rank))
        return Tensor.from_shards(parts[0].dtype, shape, shards, name)


def _box(name: str, piece: Mapping[str, Any], side: str, shape: Sequence[int]) -> Box:
    offset, strides = piece[side]
    if piece.get("scale", 1) != 1 or tuple(strides) != tuple(kit.row_major_strides(tuple(shape))):
        raise kit.UnsupportedError(f"AutoTP scaled or interleaved {name}, which cannot be joined.")
    offsets = tuple(offset // stride % size for stride, size in zip(strides, shape, strict=True))
    return Box(offsets, tuple(piece["shape"]))


def hints_of(split: Split | None, shape: Sequence[int]) -> dict[str, Any]:
    """The entries of a universal checkpoint's file from which a job takes its slice."""
    if split is None:
        return {}
    dim, sections = split.dim, split.sections
    if len(set(sections)) == 1:
        return {"cat_dim": dim} | ({"param_n_sub_params": len(sections)} if sections[1:] else {})
    sizes = tuple(shape[dim] * share // sum(sections) for share in sections)
    fields = {
        "patterns": [],
        "shape": (*shape[:dim], sizes, *shape[dim + 1 :]),
        "partition_dim": dim,
    }
    return {"sub_param_shape": _SUB_SHAPE.instance(fields)}


def split_of_hints(saved: Mapping[str, Any]) -> Split:
    """The inverse of `hints_of`."""
    if isinstance(fused := saved.get("sub_param_shape"), kit.Foreign):
        dim = fused.attributes["partition_dim"]
        return _sections(dim, fused.attributes["shape"][dim])
    return _sections(saved.get("cat_dim", 0), saved.get("param_n_sub_params", 1))
