"""The generated tests excuse whatever a format declares, so the declarations are pinned here."""

import pytest

import ckptreg
from ckptreg.tensor.dtypes import DTYPES
from ckptreg.toolkit import Abilities

ALL = {"optimizer": True, "extra": True, "ties": True}
SAFETENSORS = frozenset(DTYPES) - {
    "complex32",
    "complex128",
    *(name for name in DTYPES if name.startswith("bits")),
}
DEEPSPEED = {**ALL, "slots": "masters", "empty_groups": False, "adam": "fused"}
COUNTERS = ("extra/global_steps", "extra/skipped_steps")
PROGRESS = ("extra/step", "extra/lr_scheduler*", "extra/*/lr_lambdas*", "param_groups/*/*")
RUNNING = {"axes": frozenset({"dp", "replicate"}), "conventions": ("hf-stacked", "hf", "hf-base")}
HUGGING_FACE = Abilities(**ALL, **RUNNING, adds=PROGRESS, options={"groups": "keep"})
RECIPE = ("seed", "epochs_run", "total_epochs", "max_steps_per_epoch", "dataloader", "steps_run")
RECIPE += ("total_training_steps", "val_dataloader", "rng_state")
READ_ONLY = ["nanotron", "nemo"]

PINNED = {
    "accelerate": HUGGING_FACE,
    "dcp": Abilities(optimizer=True, extra=True, axes=None, adam="torch-by-key"),
    "deepspeed": Abilities(
        **DEEPSPEED,
        rank_state=True,
        axes=frozenset({"dp", "pp", "ep"}),
        adds=(*COUNTERS, "optim_extra/*loss_scale*", "optim_extra/overflow"),
        options={"stage": 3},
    ),
    "deepspeed-universal": Abilities(
        **DEEPSPEED,
        axes=frozenset({"ep"}),
        adds=COUNTERS,
        names=r"(?!\.|optimizer_state\.pt$)[^/\0]+",
    ),
    "diffusers": Abilities(dtypes=SAFETENSORS, config=True),
    "dtensor": Abilities(**ALL, rank_state=True, axes=None, adam="torch"),
    "fairscale": Abilities(
        axes=frozenset({"tp"}), conventions=("meta",), fixed_names=True, even=True
    ),
    "fsdp-full": Abilities(**ALL, adam="torch"),
    "gguf": Abilities(
        dtypes=frozenset(
            {"float16", "bfloat16", "float32", "float64", "int8", "int16", "int32", "int64"}
        ),
        conventions=("gguf", "gguf-qwen2"),
        names=r"[ -~]{1,63}",
        options={"tensors_only": True},
    ),
    "hf": Abilities(
        ties=True, dtypes=SAFETENSORS, conventions=("hf", "hf-base"), fixed_names=True, config=True
    ),
    "hf-trainer": HUGGING_FACE,
    "megatron": Abilities(
        **ALL,
        axes=frozenset({"dp", "tp", "pp", "ep", "cp"}),
        conventions=("megatron", "megatron-interleaved"),
        fixed_names=True,
        adam="fused",
        slots="masters",
        adds=("extra/iteration", "extra/opt_param_scheduler"),
    ),
    "metaseq": Abilities(
        **ALL,
        rank_state=True,
        flat=True,
        axes=frozenset({"dp", "tp"}),
        conventions=("metaseq", "metaseq-unfused"),
        slots="elementwise",
        adds=("model/decoder.version", "param_groups/*/bias_correction", "param_groups/*/step"),
    ),
    "olmo-core": Abilities(
        optimizer=True,
        extra=True,
        axes=None,
        conventions=("olmo-core", "olmo-core-fused", "olmo-core-complex"),
        fixed_names=True,
        slots="regrouped",
        optimizer_extra=False,
        adds=PROGRESS,
    ),
    "orbax": Abilities(
        optimizer=True,
        extra=True,
        dtypes=SAFETENSORS - {"float4_e2m1fn_x2"} | {"complex128"},
        names=r"(?!(?s:.*)/\.{0,2}(/|\Z))[^\x00]+",
    ),
    "peft": Abilities(dtypes=SAFETENSORS, adapter=True),
    "physicsnemo": Abilities(
        **ALL,
        adds=(*PROGRESS, "extra/epoch", "extra/scheduler_state_dict*"),
        scheduler_key="scheduler_state_dict",
        options={"model": "FullyConnected"},
    ),
    "safetensors": Abilities(**ALL, dtypes=SAFETENSORS),
    "sharded-tensor": Abilities(**ALL, rank_state=True, flat=True, axes=None, adam="torch"),
    "slime": Abilities(
        optimizer=True,
        extra=True,
        **RUNNING,
        slots="regrouped",
        adds=(*PROGRESS, "extra/*scheduler/*"),
    ),
    "torchtune": Abilities(
        **ALL,
        conventions=("hf",),
        adam="torch",
        slots="regrouped",
        adds=("extra/step", "param_groups/*/initial_lr", *(f"extra/{key}" for key in RECIPE)),
        config=True,
    ),
    "verl": Abilities(
        **ALL, **RUNNING, rank_state=True, flat=True, slots="regrouped", adds=PROGRESS
    ),
}


def test_every_bundled_format_is_pinned_or_read_only():
    bundled = [each for each in ckptreg.formats().values() if each.distribution == "ckptreg"]
    assert [each.name for each in bundled if each.writer] == list(PINNED)
    assert [each.name for each in bundled if not each.writer] == READ_ONLY
    assert all(each.reader for each in bundled)


@pytest.mark.parametrize("name", PINNED)
def test_abilities(name):
    assert ckptreg.formats()[name].writer.abilities == PINNED[name]
