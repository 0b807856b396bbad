"""`load_into` and `StorageReader` in one process. tests/interop has them on several ranks."""

import copy
import subprocess
import sys
from argparse import Namespace

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.api import CheckpointException
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict
from torch.optim.lr_scheduler import CosineAnnealingLR, MultiStepLR, SequentialLR, StepLR

import ckptreg
from ckptreg.errors import DamagedError, OptionError
from tests.support.compare import arange, assert_same_tree
from tests.support.corpus import Case
from tests.support.corpus_jobs import Source, build, gathered, step
from tests.support.training import trained

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is (disabled|unavailable)")


@pytest.fixture
def save(tmp_path):
    def save(**state):
        torch.save(state, tmp_path / "saved.pt")
        return tmp_path / "saved.pt"

    return save


@pytest.mark.slow
def test_importing_the_package_does_not_import_torch():
    code = "import ckptreg, sys; assert 'torch' not in sys.modules; ckptreg.load_into"
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize("steps_taken", [0, 1])
def test_a_positional_optimizer_is_loaded_into_a_fresh_or_a_used_one(save, steps_taken):
    model, optimizer = trained(3)
    file = save(model=model.state_dict(), optimizer=optimizer.state_dict(), epoch=4)
    live, live_optimizer = trained(steps_taken)
    assert ckptreg.load_into(file, live, live_optimizer, max_memory="32K") == {"epoch": 4}
    assert_same_tree(live.state_dict(), model.state_dict())
    assert_same_tree(live_optimizer.state_dict(), optimizer.state_dict())


def test_positions_in_two_groups_with_frozen_tied_and_scalar_parameters():
    source = Source(Case("full-int-optim-keys"))
    optimizer = source.optimizer(model := source.model())
    assert ckptreg.load_into(source.case.entry, model, optimizer)["epoch"] == 2
    expected, expected_optimizer = source.resumed()
    assert_same_tree(optimizer.state_dict()["state"], expected_optimizer.state_dict()["state"])
    step(model, optimizer)
    step(expected, expected_optimizer)
    assert_same_tree(gathered(model), gathered(expected))


def test_every_fault_is_reported_at_once_and_nothing_changes(save):
    model, optimizer = trained()
    state = {**model.state_dict(), "stray": arange(2), "0.weight": arange(3, 3)}
    del state["2.bias"]
    moments = copy.deepcopy(optimizer.state_dict())
    moments["state"][1]["exp_avg"] = arange(4, 4)
    live, live_optimizer = trained(1)
    before = copy.deepcopy((live.state_dict(), live_optimizer.state_dict()))
    with pytest.raises(OptionError) as raised:
        ckptreg.load_into(save(model=state, optimizer=moments), live, live_optimizer)
    assert "Missing from the checkpoint: 2.bias." in str(raised.value)
    assert "Unexpected in the checkpoint: stray." in str(raised.value)
    assert "0.weight (saved (3, 3), wanted (7, 5))" in str(raised.value)
    assert "optim/2.weight/exp_avg (saved (4, 4), wanted (5, 7))" in str(raised.value)
    assert_same_tree((live.state_dict(), live_optimizer.state_dict()), before)


def test_without_strict_one_sided_keys_are_a_warning():
    model = build({"a": arange(2), "b": arange(2)})
    with pytest.warns(UserWarning, match="checkpoint: [bc]") as caught:
        ckptreg.load_into({"a": torch.ones(2), "c": torch.ones(2)}, model, strict=False)
    assert [warning.filename for warning in caught] == [__file__] * 2
    assert_same_tree(gathered(model), {"a": torch.ones(2), "b": arange(2)})


def test_an_optimizer_that_cannot_be_matched_is_refused():
    model, optimizer = trained()
    one_group = torch.optim.AdamW(model.parameters())
    with pytest.raises(OptionError, match="Missing from the checkpoint: an optimizer"):
        ckptreg.load_into(model.state_dict(), model, optimizer)
    with pytest.raises(
        OptionError, match=r"groups of \[2, 4\], and this one's groups are of \[6\]"
    ):
        ckptreg.load_into(
            {"model": model.state_dict(), "o": optimizer.state_dict()}, model, one_group
        )
    named = dict(zip(["model", "o"], get_state_dict(model, optimizer), strict=True))
    with pytest.raises(OptionError, match="group 0 mixes parameters"):
        ckptreg.load_into(named, model, one_group)
    with pytest.raises(OptionError, match="6 of the optimizer's parameters are not the model's"):
        ckptreg.load_into(named, trained()[0], optimizer)


def test_a_tie_needs_one_name_and_refuses_two_values():
    model = build({"a": arange(3), "b.c": arange(3)}, ties={"b.c": "a"})
    ckptreg.load_into({"b.c": torch.ones(3)}, model)
    assert_same_tree(model.a, torch.ones(3))
    with pytest.raises(OptionError, match=r"a and b\.c are tied in the model, and differ"):
        ckptreg.load_into({"a": arange(3), "b.c": -arange(3)}, model)


def test_a_meta_model_is_refused():
    with pytest.raises(OptionError, match="to_empty"):
        ckptreg.load_into(nn.Linear(2, 2).state_dict(), nn.Linear(2, 2, device="meta"))


def test_strided_targets_and_casts_go_through_blocks(save):
    saved = nn.Conv2d(32, 32, 3)
    live = nn.Conv2d(32, 32, 3).to(torch.bfloat16, memory_format=torch.channels_last)
    with pytest.warns(UserWarning, match="rounded, from float32 to bfloat16"):
        ckptreg.load_into(save(model=saved.state_dict()), live, max_memory="32K")
    assert_same_tree(live.state_dict(), saved.bfloat16().state_dict())


def test_a_flipped_bit_in_a_record_of_several_blocks_is_found(save):
    file = save(model={"w": arange(100, 100)})
    data = bytearray(file.read_bytes())
    data[len(data) // 2] ^= 1
    file.write_bytes(data)
    with pytest.raises(DamagedError, match="CRC32"):
        ckptreg.load_into(file, build({"w": torch.zeros(100, 100)}), max_memory="32K")


def test_an_fp32_model_resumes_from_the_master_weights():
    master = arange(4) + 1e-3
    moments = {"state": {"w": {"master": master}}, "param_groups": [{"params": ["w"]}]}
    state = {"model": {"w": master.bfloat16()}, "optimizer": moments}
    model = build({"w": torch.zeros(4)})
    ckptreg.load_into(state, model, optimizer := torch.optim.SGD(model.parameters()))
    assert_same_tree(model.w, master)
    assert not optimizer.state
    with pytest.warns(UserWarning, match="master weights are not loaded"):
        ckptreg.load_into(state, model.bfloat16(), optimizer)


def test_factored_slots_are_read_whole():
    model, live = (build({"w": arange(3, 4)}) for _ in range(2))
    step(model, optimizer := torch.optim.Adafactor(model.parameters()))
    state = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
    ckptreg.load_into(state, live, live_optimizer := torch.optim.Adafactor(live.parameters()))
    assert_same_tree(live_optimizer.state_dict(), optimizer.state_dict())


class Counting(nn.Linear):
    count = 0

    def get_extra_state(self):
        return {"count": self.count}

    def set_extra_state(self, state):
        self.count = state["count"]


def test_extra_state_of_modules_is_set_and_large_extra_tensors_stay_lazy(save):
    (model := Counting(2, 2)).count = 5
    file = save(model=model.state_dict(), rng=arange(3), ema=arange(600, 600))
    extra = ckptreg.load_into(file, live := Counting(2, 2))
    assert live.count == 5
    assert isinstance(extra["ema"], ckptreg.Tensor)
    assert_same_tree([extra["rng"], extra["ema"].read()], [arange(3), arange(600, 600)])


def scheduled():
    optimizer = torch.optim.SGD((model := nn.Linear(2, 2)).parameters(), lr=1)
    parts = [StepLR(optimizer, 1, 0.5), MultiStepLR(optimizer, [2, 4])]
    return model, optimizer, SequentialLR(optimizer, parts, [2])


def rates(optimizer, scheduler, steps):
    return [(optimizer.step(), scheduler.step(), *scheduler.get_last_lr())[2] for _ in range(steps)]


def test_a_scheduler_goes_on_from_dcp_which_made_its_milestones_text(tmp_path):
    model, optimizer, scheduler = scheduled()
    rates(optimizer, scheduler, 3)
    state = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
    dcp.save({**state, "anneal": scheduler.state_dict()}, checkpoint_id=tmp_path, no_dist=True)
    ckptreg.load_into(tmp_path, *(live := scheduled()))
    assert rates(*live[1:], 5) == rates(optimizer, scheduler, 5)


def test_a_scheduler_is_told_from_a_config_and_keeps_its_own_functions(save):
    model, optimizer, _ = scheduled()
    live = StepLR(optimizer, 1)
    live.anneal = abs
    saved = {**live.state_dict(), "gamma": 0.25, "anneal": round}
    file = save(model=model.state_dict(), config={"last_epoch": 90}, lr=saved)
    ckptreg.load_into(file, model, scheduler=live)
    assert (live.gamma, live.anneal, live.last_epoch) == (0.25, abs, 0)


def test_another_kind_of_scheduler_or_none_is_refused():
    model, optimizer, _ = scheduled()
    state, live = {"model": model.state_dict()}, CosineAnnealingLR(optimizer, 5)
    with pytest.raises(OptionError, match="the state of a CosineAnnealingLR"):
        ckptreg.load_into(state, model, scheduler=live)
    with pytest.raises(OptionError, match=r"lr\.T_max"):
        ckptreg.load_into({**state, "lr": StepLR(optimizer, 1).state_dict()}, model, None, live)


def read_with_dcp(state, path):
    dcp.load(state, storage_reader=ckptreg.StorageReader(path), no_dist=True)
    return state


@pytest.mark.parametrize("key", ["w", "model.w", "app.model.w", "model._orig_mod.w", "net.w"])
def test_the_storage_reader_answers_to_saved_and_customary_keys(save, key):
    state = read_with_dcp(
        {key: torch.zeros(2, 3), "epoch": 0}, save(net={"w": arange(2, 3)}, epoch=4)
    )
    assert_same_tree(state, {key: arange(2, 3), "epoch": 4})


@pytest.mark.parametrize("key", ["ema.w", "state_dict.w"])
def test_the_storage_reader_does_not_give_the_model_for_other_state(save, key):
    file = save(model={"w": arange(2)}, state_dict={"v": arange(1)})
    with pytest.raises(CheckpointException, match=f"Missing key.*{key}"):
        read_with_dcp({key: torch.zeros(2)}, file)


def test_the_storage_reader_serves_a_flattened_optimizer(save):
    flat = StateDictOptions(flatten_optimizer_state_dict=True)
    weights, moments = get_state_dict(*(job := trained()))
    state = {"optimizer": get_state_dict(*trained(1), options=flat)[1]}
    read_with_dcp(state, save(model=weights, optimizer=moments))
    assert_same_tree(state["optimizer"], get_state_dict(*job, options=flat)[1])


def test_the_storage_reader_builds_no_foreign_object(save):
    state = read_with_dcp({"args": None}, save(model={"w": arange(2)}, args=Namespace(lr=1)))
    assert not isinstance(state["args"], Namespace)
    assert state["args"].attributes == {"lr": 1}


def test_the_storage_reader_takes_a_checkpoint_id_and_names_a_bad_one(save):
    state, file = {"w": torch.zeros(2)}, save(w=arange(2))
    dcp.load(state, checkpoint_id=file, storage_reader=ckptreg.StorageReader(), no_dist=True)
    assert_same_tree(state["w"], arange(2))
    with pytest.raises(CheckpointException, match="nowhere"):
        read_with_dcp(state, file.with_name("nowhere"))


@pytest.mark.parametrize(
    "arrange",
    [
        lambda net, o, other, p: {"ema": other, "net": net, "optimizer": o},
        lambda net, o, other, p: {"loss": nn.MSELoss(), "model": other, "student": net, "o": o},
        lambda net, o, other, p: {"g": net, "d": other, "for_d": p, "for_g": o},
        lambda net, o, other, p: {"app": {"ema": other, "model": net, "optimizers": [o]}},
    ],
    ids=["ema", "teacher", "two optimizers", "nested"],
)
def test_of_several_modules_the_model_is_saved_with_its_own_optimizer(tmp_path, arrange):
    net, other = (build({"w": arange(3) + start}) for start in (1, 5))
    own, others = (torch.optim.SGD(each.parameters(), lr) for each, lr in [(net, 1), (other, 2)])
    state = arrange(net, own, other, others)
    ckptreg.write(state, tmp_path / "out", "safetensors")
    saved = ckptreg.read(tmp_path / "out")
    assert_same_tree(saved.model["w"].read(), arange(3) + 1)
    assert [(group["lr"], group["params"]) for group in saved.optimizer.param_groups] == [
        (1, ["w"])
    ]


def test_an_argument_in_the_wrong_place_is_named():
    model = nn.Linear(2, 2)
    scheduler = StepLR(torch.optim.SGD(model.parameters(), lr=1), 1)
    with pytest.raises(OptionError, match=r"must be an nn\.Module, not a str"):
        ckptreg.load_into(model, "step")
    with pytest.raises(OptionError, match="StepLR is given as the optimizer"):
        ckptreg.load_into(model.state_dict(), model, scheduler)
