"""`slime`, on the folder that `make_slime` had its checkpoint code write."""

import shutil

import pytest

import ckptreg
from ckptreg import toolkit as kit
from tests.trainers.rl_folders import FOLDERS, copied, expected, files_in, said, state_of

RUN, STEP = FOLDERS / "slime/run", "iter_0000001"
MEGATRON = FOLDERS / "verl-megatron/run"


def keys(step):
    """What `dcp.load` asks of each part."""
    parts = "model", "optimizer", "lr_scheduler"
    return {part: set(kit.load_dcp(kit.Location.of(step / part)).entries) for part in parts}


@pytest.mark.parametrize("folder", [RUN, RUN / STEP])
def test_the_parts_are_joined(folder):
    assert state_of(folder) == expected("slime/expected")
    progress = kit.find_progress(ckptreg.read(folder))
    assert (progress.step, progress.scheduler["lr_decay_style"]) == (2, "cosine")


def test_a_run_is_written_again(tmp_path):
    ckptreg.convert(RUN, tmp_path / "out", layout="dp=2", verify=True, strict=True)
    assert files_in(tmp_path / "out") == files_in(RUN)
    assert keys(tmp_path / "out" / STEP) == keys(RUN / STEP)


@pytest.mark.parametrize("schedule", [None, '{"lr_decay_style": "cosine"}'])
def test_another_trainers_run_has_each_key_that_slime_asks_for(schedule, tmp_path):
    report = ckptreg.convert(
        FOLDERS / "verl/fsdp2",
        tmp_path / "out",
        dst_fmt="slime",
        src_options={"model": "actor"},
        dst_options={"rollout": 1} | ({"schedule": schedule} if schedule else {}),
        verify=True,
    )
    written = keys(tmp_path / "out" / STEP)
    assert all(written[part] >= wanted for part, wanted in keys(RUN / STEP).items())
    assert ("learning rate stays" in said(report, "warning")) == (schedule is None)


@pytest.mark.parametrize("part", ["model", "optimizer", "lr_scheduler", "meta.json"])
def test_a_missing_part_is_refused_by_name(part, tmp_path):
    run = copied("slime/run", tmp_path)
    shutil.move(run / STEP / part, tmp_path)
    with pytest.raises(kit.NotFoundError, match=f"lacks {part}"):
        ckptreg.read(run)


def test_a_part_of_another_step_is_refused(tmp_path):
    run = copied("slime/run", tmp_path)
    (run / STEP / "meta.json").write_text('{"rollout_id": 0, "global_step": 1}')
    with pytest.raises(kit.DamagedError, match=r"meta\.json is at step 1"):
        ckptreg.read(run)


def test_a_megatron_run_keeps_its_place_in_the_data_only_as_slime(tmp_path):
    ckptreg.convert(MEGATRON, run := tmp_path / "run", dst_fmt="megatron")
    (run / "rollout").mkdir()
    data = "rollout/global_dataset_state_dict_2.pt"
    shutil.copy(next(RUN.glob("rollout/*")), run / data)
    ckptreg.convert(run, tmp_path / "megatron")
    ckptreg.convert(run, tmp_path / "slime", dst_fmt="slime", verify=True)
    assert files_in(tmp_path / "slime") == files_in(tmp_path / "megatron") | {data}
    assert state_of(tmp_path / "slime") == state_of(MEGATRON)
