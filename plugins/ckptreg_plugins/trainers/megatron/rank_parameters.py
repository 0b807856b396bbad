"""The parameters that a rank's modules have, which is what the optimizer's buckets hold.

A rank has a part of each weight, and only its own experts. Some of its parameters hold several of
this format's weights, and their order depends on the classes that the job builds its layers from.
"""

import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from itertools import groupby
from typing import Any, Literal, get_args

from attrs import evolve, frozen

from ckptreg import toolkit as kit
from ckptreg.toolkit import Layout, Tensor
from ckptreg_plugins.trainers.megatron.names import EXPERT, in_module_order

Experts = Literal["sequential", "grouped", "single", "legacy"]
"""A module for each expert; Transformer Engine's grouped linear modules, with a parameter for each
expert or a single one for all; or the `GroupedMLP` that came before them."""

_DELTA_PART = re.compile(r"(.*\.self_attention\.(?:in_proj|conv1d)\.weight)\.\w+")
_BUFFER = ".router.expert_bias"


@frozen
class Parameter:
    """One parameter of a rank, which holds the weights `parts` end to end."""

    parts: Sequence[str]
    transposed: bool = False

    def join(self, tensors: Mapping[str, Tensor]) -> Tensor:
        parts = [self._turned(tensors[part]) for part in self.parts]
        return Tensor.concat(parts) if len(parts) > 1 else parts[0]

    def split(self, joined: Tensor, weights: Mapping[str, Tensor]) -> Iterator[tuple[str, Tensor]]:
        """Invert `join`. The rank's `weights` give the shapes."""
        start = 0
        for part in self.parts:
            like = self._turned(weights[part])
            flat = joined.flatten()[start : start + like.numel]
            yield part, self._turned(flat.reshape(like.shape))
            start += like.numel

    def _turned(self, tensor: Tensor) -> Tensor:
        return tensor.permute((1, 0)) if self.transposed and tensor.ndim == 2 else tensor


@frozen
class Modules:
    """The classes that a job builds its layers from."""

    fused_norms: bool
    experts: Experts

    @staticmethod
    def of(args: Mapping[str, Any]) -> "Modules":
        is_engines = args.get("transformer_impl") == "transformer_engine"
        if not args.get("moe_grouped_gemm"):
            return Modules(is_engines, "sequential")
        if args.get("moe_use_legacy_grouped_gemm") or not is_engines:
            return Modules(is_engines, "legacy")
        return Modules(True, "single" if args.get("moe_single_grouped_weight") else "grouped")

    @staticmethod
    def possible(args: Mapping[str, Any], has_experts: bool) -> list["Modules"]:
        """What `args` say, and then the rest: a job's script can choose other classes."""
        stated = Modules.of(args)
        kinds = get_args(Experts) if has_experts else [stated.experts]
        others = (Modules(fused, kind) for fused in (False, True) for kind in kinds)
        return list(dict.fromkeys([stated, *others]))

    def parameters(self, weights: Mapping[str, Tensor]) -> dict[str, Parameter]:
        """Group a rank's weights into parameters, in the order of `named_parameters()`."""
        ordered = in_module_order(weights, self.fused_norms)
        parts: dict[str, list[str]] = defaultdict(list)
        for _, run in groupby(ordered, _experts_module):
            for name in sorted(run, key=self._position):
                if not name.endswith(_BUFFER):
                    parts[self._owner(name)].append(name)
        return {
            name: Parameter(held, self.experts == "legacy" and bool(_experts_module(held[0])))
            for name, held in parts.items()
        }

    def _position(self, name: str) -> str:
        """Grouped experts have all their first linear modules, and then all their second ones."""
        expert = self.experts != "sequential" and EXPERT.fullmatch(name)
        return expert[3].partition(".")[0] if expert else ""

    def _owner(self, name: str) -> str:
        if part := _DELTA_PART.fullmatch(name):
            return part[1]
        if (expert := EXPERT.fullmatch(name)) and self.experts in ("single", "legacy"):
            module, _, leaf = expert[3].partition(".")
            own = f"{leaf}{module[-1]}" if self.experts == "legacy" else expert[3]
            return f"{expert[1]}.{own}"
        return name


def _experts_module(name: str) -> str | None:
    return expert[1] if (expert := EXPERT.fullmatch(name)) else None


@frozen
class Column:
    """The ranks, one on each pipeline stage, that hold the same part of every layer.

    An optimizer numbers its ranks with tensor ranks fastest, then expert ranks, then stages.
    """

    index: int
    count: int
    """How many columns the optimizer has."""
    names: Sequence[str]
    dense: Layout
    experts: Layout
    """Tensor parallelism can have another size for experts."""

    def layout_of(self, name: str) -> Layout:
        return self.experts if EXPERT.fullmatch(name) else self.dense

    def tp_rank(self, name: str) -> int:
        return self.index % self.layout_of(name).world_size

    def local(self, name: str, tensor: Tensor) -> Tensor:
        return self.layout_of(name).cut(name, tensor.shape).local(tensor, self.tp_rank(name))


def columns(names: Collection[str], layout: Layout, etp: int, for_experts: bool) -> list[Column]:
    """The columns of the optimizer that holds `names`. `etp` is the experts' tensor parallelism."""
    dense, experts = (Layout({"tp": size}, layout.rules) for size in (layout.size("tp"), etp))
    first = Column(0, dense.world_size, list(names), dense, experts)
    if not for_experts:
        return [evolve(first, index=index) for index in range(first.count)]
    ep, counts = layout.size("ep"), expert_counts(names)
    if odd := [count for count in counts.values() if count % ep]:
        raise kit.DamagedError(f"The model has {odd[0]} experts, and claims {ep} expert ranks.")
    held: list[list[str]] = [[] for _ in range(ep)]
    for expert in filter(None, map(EXPERT.fullmatch, names)):
        held[int(expert[2]) * ep // counts[expert[1]]].append(expert[0])
    return [Column(n, etp * ep, held[n // etp], dense, experts) for n in range(etp * ep)]


def expert_counts(names: Collection[str]) -> dict[str, int]:
    """The number of experts in each module that has some."""
    counts: dict[str, int] = {}
    for expert in filter(None, map(EXPERT.fullmatch, names)):
        counts[expert[1]] = max(counts.get(expert[1], 0), int(expert[2]) + 1)
    return counts
