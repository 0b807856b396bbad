"""The forms in which jobs save a moving average, and the names that `--weights` finds for it."""

import pytest
import torch
from torch import nn

import ckptreg
from ckptreg.errors import OptionError
from ckptreg.transforms import use_weights
from tests.support.compare import arange, assert_same_tree


def taken(state, which="ema"):
    checkpoint = use_weights(which)(ckptreg.Checkpoint.from_state_dict(state))
    return ckptreg.Checkpoint(checkpoint.model).to_state_dict()


def net():
    blocks = [nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2)) for _ in range(3)]
    blocks[2][0].weight = blocks[0][0].weight
    return nn.Sequential(*blocks, nn.Linear(2, 5))


def averages(module):
    return {name: torch.rand_like(weight) for name, weight in module.named_parameters()}


def holding(module, weights):
    module.load_state_dict(weights, strict=False)
    return dict(module.state_dict())


def test_torchtitans_copies():
    model = {"norm.weight": arange(2), "weight": arange(2) + 5}
    copies = {"decay_0p9": 1, "decay_0p99": 2}
    ema = {f"state.{k}.ema_params.{c}": model[k] + copies[c] for k in model for c in copies}
    got = taken({**model, "ema": ema}, "ema.decay_0p9")
    assert_same_tree(got, {name: weight + 1 for name, weight in model.items()})
    with pytest.raises(OptionError, match=r"one of: ema.decay_0p9, ema.decay_0p99"):
        taken({**model, "ema": ema})
    with pytest.raises(OptionError, match="none of the model's: wqkv"):
        taken({**model, "ema": {"state.wqkv.ema_params.decay_0p9": arange(2)}})


def test_names_without_dots():
    module = nn.ModuleDict({"first_stage_model": net(), "model": net()})
    average = averages(module.model)
    ema = {f"model_ema.{name.replace('.', '')}": weight for name, weight in average.items()}
    ema["model_ema.decay"] = torch.tensor(0.9)
    got = taken({"state_dict": {k: v.clone() for k, v in module.state_dict().items()} | ema})
    want = {k: v.clone() for k, v in module.state_dict().items()} | ema
    assert_same_tree(got, want | {f"model.{name}": weight for name, weight in average.items()})


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["model.1.10.w", "model.11.0.w", "model_ema.110w"], "each of model.1.10.w, model.11.0.w"),
        (["a.0.w", "b.0.w", "model_ema.0w"], "fit each of 'a', 'b'"),
        (["model.0.w", "model_ema.0w", "model_ema.1w"], "none of the model's: 1w"),
        (["model.0.w", "model_ema.decay"], "finds nothing"),
    ],
)
def test_doubtful_names_are_refused(names, message):
    with pytest.raises(OptionError, match=message):
        taken({"state_dict": {name: arange(2) for name in names}})


def test_a_list_follows_the_parameters():
    module = net()
    average = averages(module)
    live = [weight.detach() for weight in module.parameters()]
    ema = {"decay": 0.9, "shadow_params": list(average.values()), "collected_params": live}
    got = taken({"model": module.state_dict(), "averager": ema})
    assert_same_tree(got, holding(module, average))


def test_a_list_must_fit_in_one_way():
    model = net().state_dict()
    head = [torch.rand(5, 2), torch.rand(5)]
    assert torch.equal(taken({"model": model, "ema": {"shadow_params": head}})["3.bias"], head[1])
    for shadows, message in ([torch.rand(2, 2)], "fits both"), (head[::-1], "has no place"):
        with pytest.raises(OptionError, match=message):
            taken({"model": model, "ema": {"shadow_params": shadows}})
    by_name = {"a": arange(2), "b": arange(2)}
    with pytest.raises(OptionError, match="sorted"):
        taken({"model": by_name, "ema": {"shadow_params": [arange(2), arange(2)]}})
