"""torch.save files that hold no dict of state dicts: tensors, lists and pickled modules."""

import copy
import pickle
from collections import OrderedDict

import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torch.nn.utils import prune, spectral_norm

import ckptreg
from ckptreg import toolkit as kit
from tests.support.compare import arange, assert_same_tree


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(3, 3, bias=False), nn.BatchNorm1d(3))
        self.again = self.body[1]
        self.head = nn.Linear(3, 3)
        self.head.weight = self.body[0].weight
        self.normed = spectral_norm(nn.Linear(3, 2))
        self.pruned = prune.identity(nn.Linear(3, 2), "weight")
        self.pruned.weight = self.pruned.weight.detach()
        self.recurrent = nn.GRU(2, 2)
        self.register_buffer("anchors", torch.rand(2))
        self.register_buffer("grid", torch.rand(5), persistent=False)
        self.register_module("absent", None)
        self.stride = torch.rand(2)


@pytest.fixture
def convert(tmp_path, cli):
    def run(saved, *flags, name="out.pt", **how):
        torch.save(saved, tmp_path / "in.pt", **how)
        (out := tmp_path / name).unlink(missing_ok=True)
        result = cli("convert", tmp_path / "in.pt", out, "--strict", *flags)
        assert result.code == 0, result.err
        return torch.load(out, weights_only=False) if name == "out.pt" else load_file(out)

    return run


def test_a_bare_tensor_stays_one(convert):
    assert_same_tree(convert(arange(2, 3)), arange(2, 3))
    assert_same_tree(
        convert(arange(2), "--to", "safetensors", name="out.safetensors"), {"tensor": arange(2)}
    )


@pytest.mark.parametrize("kind", [list, tuple])
def test_a_list_keeps_its_places(convert, kind):
    model = nn.Linear(2, 2)
    saved = kind([3, model.state_dict(), torch.optim.Adam(model.parameters()).state_dict(), 100])
    assert_same_tree(convert(saved), saved)
    assert_same_tree(convert(saved, "--drop", "optimizer"), kind([*saved[:2], None, 100]))
    tensors = kind(arange(size) for size in range(1, 13))
    assert_same_tree(convert(tensors), tensors)


@pytest.mark.parametrize("protocol", [0, 1])
def test_text_opcodes_give_pickles_values(protocol):
    shared = ["é\n\\€", -(1 << 70), 1 << 40, True, False, 0, 1, 0.1, None, b"\xff", (), {1}]
    value = OrderedDict(a=shared, b={"again": shared, 2: (1, 2)})
    assert_same_tree(kit.load_pickle(pickle.dumps(value, protocol), "it"), value)


@pytest.mark.parametrize(
    ("wrap", "how"),
    [
        (lambda net: net, {}),
        (nn.DataParallel, {"pickle_protocol": 1}),
        (lambda net: [net, 3], {"pickle_protocol": 5}),
        (lambda net: {"net": net, "seen": arange(1)}, {"_use_new_zipfile_serialization": False}),
        pytest.param(lambda net: torch.compile(net, backend="eager"), {}, marks=pytest.mark.slow),
    ],
)
def test_a_module_is_read_as_its_state_dict(wrap, how, tmp_path):
    net = Net()
    torch.save(wrap(net), tmp_path / "in.pt", **how)
    checkpoint = ckptreg.read(tmp_path / "in.pt")
    assert list(checkpoint.model) == list(net.state_dict())
    weights = ckptreg.Checkpoint(checkpoint.model).to_state_dict()
    assert_same_tree(weights, dict(net.state_dict()))
    assert checkpoint.aliases["head.weight"] == "body.0.weight"
    assert not [note for note in checkpoint.notes if note.kind != "info"]


def test_a_module_is_written_back_while_it_fits(convert):
    net = Net()
    loaded = convert(net, "--dtype", "fp64")
    assert_same_tree(dict(loaded.state_dict()), dict(copy.deepcopy(net).double().state_dict()))
    assert loaded.head.weight is loaded.body[0].weight
    assert loaded.head.weight.requires_grad
    assert torch.equal(loaded.grid, net.grid)
    assert torch.equal(loaded.stride, net.stride)
    Net().load_state_dict(convert(net, "--plain"))
    assert list(convert(net, "--only", "anchors")) == ["anchors"]


def test_which_module_is_the_model(convert):
    net, average = Net(), Net()
    for model in net, None, net.state_dict():
        saved = {"epoch": 1, "ema": average, "model": model}
        taken = convert(saved, "--weights", "ema", "--drop", "extra", "--plain")
        assert_same_tree(dict(*taken.values()), dict(average.state_dict()))
    saved = {"model": average, "state_dict": net.state_dict()}
    assert_same_tree(convert(saved, "--drop", "extra"), {"state_dict": net.state_dict()})
    taken = convert(saved, "-r", "model_key=model", "--drop", "extra")
    assert torch.equal(taken["model"].anchors, average.anchors)


def unchanged(*_):
    return None


def test_what_cannot_be_read_is_named(tmp_path):
    net, file = nn.Sequential(nn.Linear(1, 1)), tmp_path / "in.pt"
    net[0].register_state_dict_post_hook(unchanged)
    torch.save(net, file)
    assert any("hooks of 0 are not run" in note.message for note in ckptreg.read(file).notes)
    net[0].parent = net
    for saved, message in (net, "holds itself"), ([1, 2], "not a dict"):
        torch.save(saved, file)
        with pytest.raises(kit.UnsupportedError, match=message):
            ckptreg.read(file)
    torch.save(arange(2), file, pickle_protocol=0)
    with pytest.raises(kit.DamagedError, match="protocol 0"):
        ckptreg.read(file)
