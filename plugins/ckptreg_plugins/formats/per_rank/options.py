"""The read and write options of both formats."""

from collections.abc import Sequence
from typing import Literal

from attrs import frozen

from ckptreg import toolkit as kit
from ckptreg_plugins.formats.per_rank import naming


@frozen(kw_only=True)
class ReadOptions(kit.TreeReadOptions):
    schema: kit.Schema | None = kit.option(
        None, "A JSON file with the names and shapes in FSDP1's flat parameters.", kit.load_schema
    )
    pattern: str | None = kit.option(
        None,
        "The files' names, as in '*_gpu{rank}_v2.pt'. Found if not given.",
        naming.parse_pattern,
    )
    shard_order: Literal["mesh", "fsdp"] | None = kit.option(
        None, "If two mesh dims cut one dim: in mesh order, or the first last, as FSDP2 does."
    )


@frozen(kw_only=True)
class WriteOptions(kit.TreeWriteOptions):
    files: tuple[naming.Part, ...] | None = kit.option(
        None,
        "verl, accelerate, torchtitan or a name like 'rank{rank}.pt'. Else the source's, or verl.",
        naming.parse_names,
    )
    device_type: str | None = kit.option(None, "The job's, such as cuda. By default the source's.")
    buffers: tuple[str, ...] | None = kit.option(
        None, "Globs for the tensors that stay plain. By default they are recognised."
    )
    param_order: Sequence[str] | None = kit.option(
        None,
        "The job's order of parameters within groups: model, a JSON list, or a checkpoint.",
        lambda given: () if given == "model" else kit.load_param_names(given),
    )
    from_zero: tuple[str, ...] | None = kit.option(
        None,
        "pp, ep or both: each rank counts its layers or experts from 0. By default, as the source.",
    )
    use_orig_params: bool | None = kit.option(
        None, "Save the optimizer in the flat slices of an FSDP1 job with this setting."
    )
    schema: kit.Schema | None = kit.option(
        None, "A JSON file with the units of that FSDP1 job.", kit.load_schema
    )
    param_dtype: kit.DType | None = kit.option(
        None, "Its mixed precision dtype, on which use_orig_params' slices depend.", kit.as_dtype
    )


@frozen(kw_only=True)
class DTensorOptions(WriteOptions):
    form: Literal["native", "portable"] | None = kit.option(
        None, "torch 2.13's own pickle, or one for 2.6 and later. By default what suits the source."
    )
    mesh_dim_names: tuple[str, ...] | None = kit.option(
        None, "The job's, as in ddp,fsdp; empty for none. By default the source's."
    )


@frozen(kw_only=True)
class ShardedTensorOptions(WriteOptions):
    local_state_dict: bool = kit.option(
        False, "Save the model as the flat parameters of the schema, as LOCAL_STATE_DICT does."
    )
