"""The options of the two readers and the two writers."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, Literal

from attrs import frozen

from ckptreg import toolkit as kit

TiedLayers = tuple[tuple[str, int | None], ...]
"""The key of a `TiedLayerSpec`, and the number of a layer that has its file, if any does."""


def _items(given: Any) -> list[Any]:
    return given.split(",") if isinstance(given, str) else list(given)


def _tied_layers(given: Any) -> TiedLayers:
    items = given.items() if isinstance(given, Mapping) else _items(given)
    pairs = [item.split(":") if isinstance(item, str) else item for item in items]
    if not all(
        len(pair) == 2 and re.fullmatch(r"\d{1,6}|none", str(pair[1]), re.I) for pair in pairs
    ):
        raise ValueError("give KEY:LAYER or KEY:none, as in embed:0")
    return tuple((key, int(n) if str(n).isdecimal() else None) for key, n in pairs)


def _parts(given: Any) -> tuple[int, ...]:
    parts = tuple(map(int, _items(given)))
    if parts and (parts[0] or list(parts) != sorted(set(parts)) or parts[-1] >= 10**6):
        raise ValueError("give each stage's first layer and then the count of all, as in 0,3,6")
    return parts


@frozen(kw_only=True)
class ReadOptions:
    tag: str | None = kit.option(None, "The save to read. By default, the one that `latest` names.")
    optimizer: bool = kit.option(True, "Read the optimizer. If false, its state may be unreadable.")
    param_names: Sequence[str] | None = kit.option(
        None, "Names for the optimizer of a run without ZeRO.", kit.load_param_names
    )
    rules: Sequence[kit.Rule] = kit.option(
        (), "How tensor parallelism cut what the save does not describe.", kit.load_rules
    )
    tied_layers: TiedLayers = kit.option(
        (), "KEY:LAYER for a pipeline's tied layer, where shapes cannot tell.", _tied_layers
    )
    max_group_size: float | None = kit.option(
        None, "The size at which the job cut its expert groups, if not DeepSpeed's own."
    )


@frozen(kw_only=True)
class UniversalReadOptions:
    tag: str | None = kit.option(None, "The save to read. By default, `latest_universal` names it.")
    rules: Sequence[kit.Rule] = kit.option(
        (), "How tensor parallelism cut the frozen parameters.", kit.load_rules
    )


@frozen(kw_only=True)
class SaveOptions:
    tag: str | None = kit.option(
        None, "The save's folder. By default the source's, or global_step and the step."
    )
    unused: tuple[str, ...] = kit.option(
        (), "Globs of parameters that have no state yet but are not frozen. Theirs is zero."
    )
    frozen: tuple[str, ...] = kit.option(
        (), "Globs of the frozen parameters, where no optimizer state shows them."
    )
    buffers: tuple[str, ...] | None = kit.option(
        None, "Globs of the buffers. By default, as in the source, or else told by name."
    )
    wrappers: Literal["keep", "strip"] | None = kit.option(
        None, "Name segments such as _orig_mod. By default they are kept only from DeepSpeed."
    )
    max_group_size: float | None = kit.option(
        None, "The size at which the job cuts its expert groups. By default the source's."
    )


@frozen(kw_only=True)
class UniversalWriteOptions(SaveOptions):
    vocab_size: int | None = kit.option(
        None, "Cut the rows that tensor parallelism padded. The job pads them anew."
    )


@frozen(kw_only=True)
class WriteOptions(SaveOptions):
    stage: Literal[0, 1, 2, 3] | None = kit.option(
        None, "The ZeRO stage of the job that will resume. By default the source's, or 2."
    )
    sub_group_size: float | None = kit.option(
        None, "That job's setting, under stage 3. By default the source's, or 1e9."
    )
    round_robin_gradients: bool | None = kit.option(
        None, "That job's setting, under stages 1 and 2. By default the source's, or false."
    )
    parameter_alignment: bool | None = kit.option(
        None, "That job's setting, under stages 1 and 2. By default the source's, or false."
    )
    loss_scale: float | None = kit.option(
        None, "Start a new loss scaler: 0 is dynamic. Stage 3 needs one if the source has none."
    )
    parts: tuple[int, ...] = kit.option(
        (), "The first layer of each stage, and then the number of layers, as in 0,3,6.", _parts
    )
    tied_layers: TiedLayers = kit.option(
        (), "KEY:LAYER for a tied layer whose number the source does not record.", _tied_layers
    )
    fused_adam: bool | None = kit.option(
        None, "Whether a 16-bit job of stage 0 has FusedAdam. By default, as the source had."
    )
    partitioned_momentum: bool | None = kit.option(
        None, "Whether the job cuts Muon's momentum as its masters. By default, as the source did."
    )

    def __attrs_post_init__(self) -> None:
        if self.sub_group_size is not None and not 1 <= self.sub_group_size < 2**63:
            raise ValueError("sub_group_size must be a positive number")
        if self.loss_scale is not None and not self.loss_scale >= 0:
            raise ValueError("loss_scale cannot be negative")
