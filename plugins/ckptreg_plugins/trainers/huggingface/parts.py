"""The parts and the options that Trainer has from accelerate."""

from collections.abc import Sequence
from typing import Any, Literal

from attrs import evolve, frozen

from ckptreg import toolkit as kit
from ckptreg.toolkit import Part

WHOLE_MODEL = {"model_key": "", "accelerate": False}
BY_POSITION = {"optimizer_key": "", "optimizer_by": "positions", "accelerate": False}
_BY_NAME = {**BY_POSITION, "optimizer_by": "names", "flatten_optimizer": False}
_IN_DCP: dict[str, Any] = {"accelerate": False, "flatten_optimizer": False}
# If DeepSpeed's config makes the optimizer, its engine holds the scheduler and no file is read.
ENGINE_SCHEDULER = ("lr_scheduler",)

ABILITIES = evolve(
    kit.TrainerWriter.abilities,
    axes=frozenset({"dp", "replicate"}),
    # Both load with `load_state_dict`, which skips the names that `save_pretrained` changes.
    conventions=("hf-stacked", "hf", "hf-base"),
    options={"groups": "keep"},
)


def fits_safetensors(checkpoint: kit.Checkpoint) -> bool:
    """Whether a bare safetensors file can hold the model. It has no place for a tie."""
    dtypes = {tensor.dtype.name for tensor in checkpoint.model.values()}
    return dtypes <= kit.SAFETENSORS_DTYPES and not (checkpoint.aliases or checkpoint.module_state)


def fsdp_parts(suffix: str, index: str) -> tuple[Part, ...]:
    """FSDP's full and sharded saves. Model 1 has the `suffix` _1, and model 0 has none."""
    full, sharded = ("fsdp",), ("fsdp-sharded",)
    model = {**_IN_DCP, "model_key": "model"}
    optimizer = {**_IN_DCP, "optimizer_key": "optimizer", "optimizer_by": "names"}
    return (
        Part(
            f"pytorch_model_fsdp{suffix}.bin",
            "model",
            "fsdp-full",
            variants=full,
            write_options=WHOLE_MODEL,
        ),
        Part(
            f"optimizer{suffix}.bin",
            "optimizer",
            "fsdp-full",
            variants=full,
            write_options=_BY_NAME,
        ),
        Part(f"pytorch_model_fsdp_{index}", "model", "dcp", variants=sharded, write_options=model),
        Part(f"optimizer_{index}", "optimizer", "dcp", variants=sharded, write_options=optimizer),
    )


@frozen(kw_only=True)
class WriteOptions(kit.TrainerWriteOptions):
    param_order: Sequence[str] | None = kit.option(
        None,
        "The job's named_parameters(), as a JSON list, for a model that transformers cannot build.",
        kit.load_param_names,
    )
    groups: Literal["keep"] | None = kit.option(
        None, "Keep the source's groups and their order, for a job that makes the same optimizer."
    )
    stage: Literal[1, 2, 3] | None = kit.option(None, "The ZeRO stage of the variant deepspeed.")
