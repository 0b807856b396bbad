"""The options of the reader and the writer, and the names that both use."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal, get_args

from attrs import frozen

from ckptreg import toolkit as kit

NAME = "megatron"
SCHEDULER = "opt_param_scheduler"
FSDP = "fsdp_dtensor"
FSDP_DETAIL = f"{NAME}.{FSDP}"
"""The key of the envelope's details for the write options that such a source's keys show."""
Sharding = Literal[
    "fully_reshardable", "fully_sharded_model_space", "dp_reshardable", "dp_zero_gather_scatter"
]
RESHARDABLE, MODEL_SPACE, DP_RESHARDABLE, GATHERED = get_args(Sharding)
BUCKET_FORMS = (DP_RESHARDABLE, GATHERED)
RATES = ("max_lr", "min_lr")


def _load_schema(given: Any) -> kit.Schema:
    """Load each unit on its own, because a name recurs in each tensor-parallel rank's bucket."""
    tables = given if isinstance(given, Mapping) else kit.Location.of(given).read_json()
    if not isinstance(tables, Mapping):
        return kit.load_schema(given)
    return {key: kit.load_schema({key: table})[key] for key, table in tables.items()}


def _parse_stages(given: Any) -> tuple[int, ...]:
    counts = given if isinstance(given, list | tuple) else str(given).split(",")
    if not all(str(count).strip().isdecimal() for count in counts):
        raise ValueError("give each stage's number of layers, as in 3,4,4,2")
    return tuple(map(int, counts))


@frozen(kw_only=True)
class ReadOptions:
    iteration: str | None = kit.option(
        None, "A number, or release. By default, the one that the tracker file names.", str
    )
    optimizer: bool = kit.option(True, "Read the optimizer.")
    schema: kit.Schema | None = kit.option(
        None, "The contents of the optimizer's buckets, where they cannot be proved.", _load_schema
    )
    rules: Sequence[kit.Rule] = kit.option(
        (), "How tensor parallelism cuts modules that are not the stock ones.", kit.load_rules
    )
    dist_ckpt: bool = kit.option(False, "Read the dist_ckpt folders of a verl role as one save.")
    weights: Mapping[str, Any] | None = kit.option(
        None, "In Python: the model's tensors, for a save that has only their optimizer.", dict
    )


@frozen(kw_only=True)
class WriteOptions:
    release: bool | None = kit.option(
        None, "Write weights to start from, and no iteration. By default, if there is no optimizer."
    )
    iteration: int | None = kit.option(None, "By default the source's step count.")
    consumed_samples: int | None = kit.option(
        None, "Where the learning rate schedule stands, if the source has not Megatron's own."
    )
    distributed_optimizer: bool | None = kit.option(
        None, "Whether the job that will resume has one. By default as in the source, or true."
    )
    transformer_impl: Literal["transformer_engine", "local"] | None = kit.option(
        None, "The job's layer spec, on which a few keys depend. By default the source's."
    )
    ckpt_format: Literal["torch_dist", "fsdp_dtensor"] | None = kit.option(
        None, "The job's --ckpt-format. By default torch_dist, unless the source is fsdp_dtensor."
    )
    swiglu: bool | None = kit.option(
        None, "For fsdp_dtensor: whether the job has --swiglu. By default, if the MLPs are gated."
    )
    grouped_experts: bool | None = kit.option(
        None, "For fsdp_dtensor: whether the job has --moe-grouped-gemm. By default the source's."
    )
    remainders: bool | None = kit.option(
        None, "Write masters as the precision-aware optimizer keeps them. By default the source's."
    )
    stack_layers: bool | None = kit.option(
        None, "One key for all layers. By default as in the source, or if the layers are alike."
    )
    stages: tuple[int, ...] | None = kit.option(
        None, "Each pipeline stage's layers, as in 3,4,4,2. More than pp interleave.", _parse_stages
    )
    sharding: Sharding | None = kit.option(
        None,
        "The optimizer's form. By default fully_reshardable, or for remainders dp_reshardable.",
    )
    max_lr: float | None = kit.option(None, "The job's --lr, for fsdp_dtensor and from 0.19 on.")
    min_lr: float | None = kit.option(None, "The job's --min-lr, for the same jobs.")
    torch_adam: bool | None = kit.option(
        None, "Whether a job without the distributed optimizer has torch's Adam, and no fused one."
    )
    args: bool | None = kit.option(
        None, "Add args if the source has none, as Megatron before 0.16 needs."
    )
    dist_ckpt: Literal["whole", "split"] | None = kit.option(
        None, "Write the dist_ckpt folders of a verl role, and no iteration's folder."
    )

    @property
    def rates(self) -> dict[str, float]:
        """The bounds of the learning rate that were given."""
        return {key: rate for key in RATES if (rate := getattr(self, key)) is not None}

    def __attrs_post_init__(self) -> None:
        if min(self.iteration or 0, self.consumed_samples or 0) < 0:
            raise ValueError("iteration and consumed_samples cannot be negative")
