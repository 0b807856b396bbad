"""After a change of Adam class, by conversion or by loading, the next step is the old job's."""

from functools import partial

import pytest
import torch
import torch.distributed.checkpoint as dcp
from attrs import evolve
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

import ckptreg
from ckptreg.transforms.weights import with_joined_masters
from tests.support.compare import assert_same_tree
from tests.support.fused_adam import ApexAdam, EngineAdam, join
from tests.support.llama import said

pytestmark = pytest.mark.filterwarnings(
    "error::UserWarning", "ignore:torch.distributed is (disabled|unavailable)"
)

ADAMW = partial(torch.optim.AdamW, lr=0.01, weight_decay=0.1)
REMAINDERS = partial(EngineAdam, store_param_remainders=True)
MASTERS = [ckptreg.transforms.use_weights("master")]
FP32, BF16 = torch.float32, torch.bfloat16


class Job:
    """Its gradients depend only on the step's number, and so not on the weights' dtype."""

    def __init__(self, kind, dtype=FP32, steps=0):
        torch.manual_seed(steps)
        self.model = nn.Linear(5, 3).to(dtype)
        self.optimizer = kind(self.model.parameters())
        for number in range(steps):
            self.step(number)

    def step(self, number=3):
        generator = torch.Generator().manual_seed(number)
        for parameter in self.model.parameters():
            grad = torch.randn(parameter.shape, generator=generator).bfloat16()
            parameter.grad = grad.to(parameter.dtype)
        self.optimizer.step()
        self.optimizer.zero_grad()
        return self.masters()

    def masters(self):
        master = getattr(self.optimizer, "_master", torch.Tensor.float)
        return {name: master(p).detach().clone() for name, p in self.model.named_parameters()}

    def save(self, path):
        state = {"model": self.model.state_dict(), "optimizer": self.optimizer.state_dict()}
        state["optimizer"]["param_groups"][0]["param_names"] = list(state["model"])
        torch.save(state, path)
        return path

    def load_dcp(self, **where):
        model, optimizer = get_state_dict(self.model, self.optimizer)
        dcp.load(state := {"model": model, "optimizer": optimizer}, **where)
        set_state_dict(
            self.model, self.optimizer, model_state_dict=model, optim_state_dict=state["optimizer"]
        )
        return self

    def load_full(self, path):
        state = torch.load(path)
        self.model.load_state_dict(state["model"])
        self.optimizer.load_state_dict(state["optimizer"])
        return self


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=1e-7)


def by_name(path):
    checkpoint = ckptreg.read(path)
    names = {"integer_keys": False, "lists_param_names": False}
    return evolve(checkpoint, envelope=evolve(checkpoint.envelope, **names))


@pytest.mark.parametrize("steps_taken", [0, 1])
@pytest.mark.parametrize(
    ("old", "new"),
    [
        ((ApexAdam,), (ApexAdam,)),
        ((ApexAdam, BF16), (ApexAdam, BF16)),
        ((ApexAdam,), (ADAMW,)),
        ((ADAMW,), (ApexAdam,)),
        ((EngineAdam, BF16), (EngineAdam, BF16)),
        ((REMAINDERS, BF16), (REMAINDERS, BF16)),
        ((EngineAdam, BF16), (ADAMW,)),
    ],
)
def test_load_into_resumes_exactly(old, new, steps_taken, tmp_path):
    old, new = Job(*old, steps=3), Job(*new, steps=steps_taken)
    ckptreg.load_into(old.save(tmp_path / "old.pt"), new.model, new.optimizer)
    assert_close(new.step(), old.step())


def test_load_into_puts_a_groups_step_in_the_group_alone(tmp_path):
    old, new = Job(ApexAdam, steps=3), Job(ApexAdam)
    ckptreg.load_into(old.save(tmp_path / "old.pt"), new.model, new.optimizer)
    assert_same_tree(new.optimizer.state_dict(), old.optimizer.state_dict())


@pytest.mark.parametrize(("old", "new"), [(EngineAdam, REMAINDERS), (REMAINDERS, EngineAdam)])
def test_load_into_warns_where_masters_start_again_from_the_weights(old, new, tmp_path):
    old, new = Job(old, BF16, steps=3), Job(new, BF16)
    with pytest.warns(UserWarning, match="low 16 bits"):
        ckptreg.load_into(old.save(tmp_path / "old.pt"), new.model, new.optimizer)
    assert_same_tree(new.masters(), {k: v.float() for k, v in old.model.state_dict().items()})


@pytest.mark.parametrize("kind", [EngineAdam, REMAINDERS])
def test_load_into_takes_masters_that_were_joined(kind, tmp_path):
    old, new = Job(REMAINDERS, BF16, steps=3), Job(kind, BF16)
    joined = with_joined_masters(ckptreg.read(old.save(tmp_path / "old.pt")))
    ckptreg.load_into(joined, new.model, new.optimizer)
    assert_same_tree(new.masters(), old.masters())


def test_load_into_makes_the_masters_that_the_source_lacks(tmp_path):
    old, new = Job(ApexAdam, BF16, steps=3), Job(EngineAdam, BF16)
    ckptreg.load_into(old.save(tmp_path / "old.pt"), new.model, new.optimizer)
    assert_same_tree({k: v.bfloat16().float() for k, v in new.step().items()}, old.step())


@pytest.mark.parametrize(
    ("old", "new", "warning"),
    [
        (partial(torch.optim.Adam, weight_decay=0.1), ApexAdam, "saved weight decay is an L2"),
        (partial(torch.optim.Adam, weight_decay=0.1), ADAMW, "saved weight decay is an L2"),
        (ADAMW, partial(ApexAdam, adam_w_mode=False), "saved weight decay is decoupled"),
        (partial(ADAMW, amsgrad=True), ApexAdam, "amsgrad=True, which ApexAdam ignores"),
    ],
)
def test_load_into_warns_of_settings_that_the_optimizer_will_not_follow(
    old, new, warning, tmp_path
):
    new = Job(new)
    with pytest.warns(UserWarning, match=warning):
        ckptreg.load_into(Job(old, steps=3).save(tmp_path / "old.pt"), new.model, new.optimizer)


def test_of_two_counts_the_one_that_went_on_is_taken(tmp_path):
    first, second, third = Job(ADAMW, steps=2), Job(ApexAdam), Job(ADAMW)
    ckptreg.load_into(first.save(tmp_path / "first.pt"), second.model, second.optimizer)
    second.step(2)
    ckptreg.load_into(second.save(tmp_path / "second.pt"), third.model, third.optimizer)
    ckptreg.write(by_name(tmp_path / "second.pt"), tmp_path / "out", "dcp")
    expected = second.step()
    assert_close(third.step(), expected)
    assert_close(Job(ADAMW).load_dcp(checkpoint_id=tmp_path / "out").step(), expected)


@pytest.mark.parametrize("new", [ADAMW, ApexAdam])
def test_a_fused_adam_goes_through_dcp_and_a_full_file(new, tmp_path):
    old = Job(ApexAdam, steps=3)
    report = ckptreg.write(by_name(old.save(tmp_path / "old.pt")), tmp_path / "dcp", "dcp")
    ckptreg.write(tmp_path / "dcp", tmp_path / "new.pt", "fsdp-full", optimizer_by="positions")
    before, after = (
        ckptreg.read(tmp_path / n).optimizer.param_groups[0] for n in ("old.pt", "dcp")
    )
    assert after.keys() >= Job(ADAMW).optimizer.defaults.keys()
    assert all(key in said(report, "info") for key in after.keys() - before.keys())
    assert ckptreg.diff(tmp_path / "old.pt", tmp_path / "dcp").equal
    expected = old.step()
    assert_close(Job(new).load_full(tmp_path / "new.pt").step(), expected)
    assert_close(Job(new).load_dcp(checkpoint_id=tmp_path / "dcp").step(), expected)


@pytest.mark.parametrize(("old", "new"), [(ADAMW, ApexAdam), (ApexAdam, ADAMW)])
def test_the_storage_reader_gives_the_step_where_the_job_asks(old, new, tmp_path):
    old = Job(old, steps=3)
    reader = ckptreg.StorageReader(old.save(tmp_path / "old.pt"))
    assert_close(Job(new).load_dcp(storage_reader=reader).step(), old.step())


@pytest.mark.parametrize("kind", [ApexAdam, EngineAdam, REMAINDERS])
def test_a_conversion_within_one_format_changes_nothing(kind, tmp_path):
    old = Job(kind, BF16, steps=3).save(tmp_path / "old.pt")
    ckptreg.convert(old, tmp_path / "new.pt", strict=True)
    assert_same_tree(torch.load(tmp_path / "new.pt"), torch.load(old))


@pytest.mark.parametrize("kind", [EngineAdam, REMAINDERS])
def test_transformer_engine_gets_its_own_state_back_through_dcp(kind, tmp_path):
    old = Job(kind, BF16, steps=3)
    ckptreg.write(by_name(old.save(tmp_path / "old.pt")), tmp_path / "dcp", "dcp", strict=True)
    ckptreg.write(tmp_path / "dcp", tmp_path / "new.pt", "fsdp-full", strict=True)
    assert_same_tree(Job(kind, BF16).load_full(tmp_path / "new.pt").step(), old.step())


def test_an_fp32_master_param_is_the_master(tmp_path):
    old = Job(EngineAdam, BF16, steps=3)
    source = by_name(old.save(tmp_path / "old.pt"))
    for fmt in ("deepspeed", "megatron"):
        ckptreg.write(source, tmp_path / fmt, fmt, verify=True)
        state = ckptreg.read(tmp_path / fmt).optimizer.state
        assert_same_tree({name: state[name]["master"].read() for name in state}, old.masters())
        assert state["bias"].keys() == {"master", "exp_avg", "exp_avg_sq", "step"}
    ckptreg.write(source, tmp_path / "dcp", "dcp", transforms=MASTERS, strict=True)
    for name, job in ("adamw.pt", Job(ADAMW, steps=1)), ("engine.pt", Job(EngineAdam, BF16, 1)):
        template = job.save(tmp_path / f"template {name}")
        origin = source if name == "adamw.pt" else tmp_path / "deepspeed"
        ckptreg.write(origin, tmp_path / name, like=template)
    expected = old.step()
    assert_close(Job(ADAMW).load_dcp(checkpoint_id=tmp_path / "dcp").step(), expected)
    assert_close(Job(ADAMW).load_full(tmp_path / "adamw.pt").step(), expected)
    assert_close(Job(EngineAdam, BF16).load_full(tmp_path / "engine.pt").step(), expected)


def test_an_int16_master_param_is_joined_to_its_weight(tmp_path):
    old = Job(REMAINDERS, BF16, steps=3)
    source = ckptreg.read(old.save(tmp_path / "old.pt"))
    assert not source.optimizer.masters
    exact = join(old.model.weight.detach(), old.optimizer.state[old.model.weight]["master_param"])
    ckptreg.write(source, tmp_path / "fp32", "dcp", transforms=MASTERS)
    assert_same_tree(ckptreg.read(tmp_path / "fp32").model["weight"].read(), exact)

    ckptreg.write(source, tmp_path / "out", "deepspeed")
    assert_same_tree(ckptreg.read(tmp_path / "out").optimizer.masters["weight"].read(), exact)

    report = ckptreg.write(source, tmp_path / "wide.pt", transforms=[ckptreg.transforms.cast(FP32)])
    assert "low 16 bits" in said(report, "dropped")
    assert "master_param" not in torch.load(tmp_path / "wide.pt")["optimizer"]["state"][0]


@pytest.mark.parametrize(
    ("kind", "change", "fmt", "warning"),
    [
        (torch.optim.Adam, {"weight_decay": 0.1}, "deepspeed", "set adam_w_mode to false"),
        (torch.optim.Adam, {"weight_decay": 0.1}, "metaseq", "no weight decay as an L2"),
        (ADAMW, {"maximize": True}, "deepspeed-universal", "ignore maximize=True"),
        (ApexAdam, {"bias_correction": False}, "dcp", "ignores bias_correction=False"),
        (torch.optim.Adam, {}, "deepspeed", ""),
    ],
)
def test_a_setting_that_the_targets_adam_ignores_is_a_warning(kind, change, fmt, warning, tmp_path):
    old = Job(kind, steps=1)
    old.optimizer.param_groups[0].update(change)
    report = ckptreg.write(old.save(tmp_path / "old.pt"), tmp_path / "out", fmt)
    assert warning in said(report, "warning")
    assert len(report.warnings) == bool(warning)


@pytest.mark.parametrize("kind", [ADAMW, partial(torch.optim.Adam, weight_decay=0.1)])
def test_an_older_torchs_groups_load_through_dcp_into_either_class(kind, tmp_path):
    old = Job(kind, steps=3)
    source = by_name(old.save(tmp_path / "old.pt"))
    del source.optimizer.param_groups[0]["decoupled_weight_decay"]
    ckptreg.write(source, tmp_path / "out", "dcp", strict=True)
    assert_close(Job(kind).load_dcp(checkpoint_id=tmp_path / "out").step(), old.step())


def test_metaseq_gets_the_step_where_apex_counts(tmp_path):
    ckptreg.write(Job(ADAMW, steps=3).save(tmp_path / "old.pt"), tmp_path / "out", "metaseq")
    (file,) = (tmp_path / "out").glob("*.pt")
    (group,) = torch.load(file)["last_optimizer_state"]["param_groups"]
    assert (group["step"], group["bias_correction"]) == (3, True)


@pytest.mark.parametrize("kind", [torch.optim.RAdam, torch.optim.NAdam, torch.optim.Adamax])
def test_another_optimizer_is_not_taken_for_adam(kind, tmp_path):
    source = ckptreg.read(Job(kind, steps=1).save(tmp_path / "old.pt"))
    ckptreg.write(source, tmp_path / "out", "deepspeed")
    assert ckptreg.read(tmp_path / "out").optimizer.param_groups == source.optimizer.param_groups
