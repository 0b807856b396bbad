"""The writer's options."""

from collections.abc import Mapping
from typing import Literal

from attrs import frozen

from ckptreg import toolkit as kit


@frozen(kw_only=True)
class WriteOptions:
    stem: str | None = kit.option(
        None, "The start of each file's name. By default the source's, or checkpoint_last."
    )
    part_suffix: bool | None = kit.option(
        None, "Whether a single model part is named -model_part-0. By default, as in the source."
    )
    shard_suffix: bool | None = kit.option(
        None, "Whether a single shard is named -shard0. By default, unless the stem is reshard."
    )
    pad: bool = kit.option(True, "Pad the last shards with zeros, as a resuming job needs.")
    flatten: bool | None = kit.option(
        None, "Lay parameters end to end. By default, yes, unless the source's form is kept."
    )
    wrap: Literal["layers", "root"] | None = kit.option(
        None, "Whether each layer is a unit. By default, as in the source or its cfg, else layers."
    )
    schema: Mapping[str, kit.FlatUnit] | None = kit.option(
        None, "The job's flat parameters, with the shapes of one model part.", kit.load_schema
    )
    buffers: tuple[str, ...] | None = kit.option(
        None, "Globs for the tensors that are buffers and stay whole."
    )
