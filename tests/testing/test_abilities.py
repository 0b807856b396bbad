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

PINNED = {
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
    "orbax": Abilities(
        optimizer=True,
        extra=True,
        dtypes=SAFETENSORS - {"float4_e2m1fn_x2"} | {"complex128"},
        names=r"(?!(?s:.*)/\.{0,2}(/|\Z))[^\x00]+",
    ),
    "peft": Abilities(dtypes=SAFETENSORS, adapter=True),
    "safetensors": Abilities(**ALL, dtypes=SAFETENSORS),
    "sharded-tensor": Abilities(**ALL, rank_state=True, flat=True, axes=None, adam="torch"),
}


def test_every_bundled_format_is_pinned_and_goes_both_ways():
    bundled = [each for each in ckptreg.formats().values() if each.distribution == "ckptreg"]
    assert [each.name for each in bundled] == list(PINNED)
    assert all(each.reader and each.writer for each in bundled)


@pytest.mark.parametrize("name", PINNED)
def test_abilities(name):
    assert ckptreg.formats()[name].writer.abilities == PINNED[name]
