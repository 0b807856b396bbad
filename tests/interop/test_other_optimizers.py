"""Muon beside Adam, 8-bit moments and Adafactor, each written and resumed by its own library."""

import warnings

import bitsandbytes as bnb
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torchao import optim as ao
from transformers.optimization import Adafactor

import ckptreg
from ckptreg import toolkit as kit
from ckptreg.checkpoint.parameter_state import changed, take_apart
from tests.support.ranks import run_ranks


def network(seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(128, 128), nn.Tanh(), nn.Linear(128, 128))


def train(model, optimizers, steps):
    # torchao compiles its step, which takes minutes and changes no format.
    with torch.compiler.set_stance("force_eager"):
        for step in steps:
            model.zero_grad()
            inputs = torch.randn(4, 128, generator=torch.Generator().manual_seed(step))
            model(inputs).square().mean().backward()
            for optimizer in optimizers:
                optimizer.step()
    return [getattr(p, "full_tensor", p.detach)().detach().clone() for p in model.parameters()]


def muon_and_adam(model, named=True):
    def own(ndim):
        return [(k, p) if named else p for k, p in model.named_parameters() if p.ndim == ndim]

    return [torch.optim.Muon(own(2)), torch.optim.AdamW(own(1))]


NESTINGS = {
    "list": lambda a, b: {"optimizers": [a, b]},
    "mapping": lambda a, b: {"optimizer": {"muon": a, "adam": b}},
    "keys": lambda a, b: {"muon": a, "adam": b},
}


@pytest.mark.parametrize("nesting", NESTINGS)
@pytest.mark.parametrize("named", [True, False])
@pytest.mark.parametrize("fmt", ["fsdp-full", "dcp", "dtensor", "sharded-tensor", "safetensors"])
def test_several_optimizers_come_back_apart_and_resume(nesting, named, fmt, tmp_path):
    model = network()
    train(model, optimizers := muon_and_adam(model, named), [0])
    saved = NESTINGS[nesting](*(each.state_dict() for each in optimizers))
    torch.save({"model": model.state_dict(), **saved}, tmp_path / "in.pt")
    options = {"files": "rank{rank}.pt"} if fmt.endswith("tensor") else {}
    layout = "dp=2" if options or fmt == "dcp" else None
    ckptreg.convert(
        tmp_path / "in.pt",
        f"{tmp_path}/mid/",
        None,
        fmt,
        layout=layout,
        dst_options=options,
        verify=True,
    )
    back = ckptreg.read(tmp_path / "mid")
    assert len(back.optimizer.keys) == 4
    assert back.to_state_dict().keys() == {"model", *saved}
    other = network(1)
    ckptreg.load_into(tmp_path / "mid", other, theirs := muon_and_adam(other, named))
    torch.testing.assert_close(
        train(other, theirs, [1]), train(model, optimizers, [1]), rtol=0, atol=0
    )


def test_several_optimizers_follow_a_rename_and_can_become_one(tmp_path):
    model = network()
    train(model, optimizers := muon_and_adam(model, named=False), [0])
    saved = {"model": model.state_dict(), "optimizers": [each.state_dict() for each in optimizers]}
    torch.save(saved, tmp_path / "in.pt")
    names = ["0.weight", "2.weight", "0.bias", "2.bias"]
    source = ckptreg.read(tmp_path / "in.pt", param_names=names)
    moved = kit.rename_parameters(source, {"0.bias": "b", "0.weight": "w"}).to_state_dict()
    assert [list(each["state"]) for each in moved["optimizers"]] == [
        ["w", "2.weight"],
        ["b", "2.bias"],
    ]

    ckptreg.write(source, tmp_path / "one.pt", optimizer_key="optimizer")
    one, other = torch.load(tmp_path / "one.pt"), network(1)
    theirs = muon_and_adam(other, named=False)
    set_state_dict(other, theirs, model_state_dict=one["model"], optim_state_dict=one["optimizer"])
    torch.testing.assert_close(
        train(other, theirs, [1]), train(model, optimizers, [1]), rtol=0, atol=0
    )

    first = ckptreg.read(tmp_path / "in.pt", param_names=names[:2])
    assert (first.optimizer.keys, len(first.extra["optimizers"])) == (names[:2], 1)
    extra = ckptreg.load_into(tmp_path / "in.pt", other, theirs[0])
    theirs[1].load_state_dict(extra["optimizers"][0])
    assert theirs[1].state[other[0].bias]["step"] == 1


KINDS = {
    "torchao": ao.AdamW8bit,
    "fp8": ao.AdamWFp8,
    "bitsandbytes": bnb.optim.AdamW8bit,
    "adafactor": torch.optim.Adafactor,
    "transformers": Adafactor,
}
ORDER = [*range(64, 128), *range(64)]
CHANGES = {
    "pairs of rows": (lambda t: [t[0].take(0, ORDER)], lambda a, b: a[ORDER]),
    "rows": (lambda t: [t[0].take(0, [*range(1, 128), 0])], lambda a, b: a.roll(-1, 0)),
    "fused": (lambda t: [kit.Tensor.concat(t)], lambda a, b: torch.cat([a, b])),
    "stacked": (
        lambda t: [kit.Tensor.concat([each.reshape((1, *each.shape)) for each in t])],
        lambda a, b: torch.stack([a, b]),
    ),
    "transposed": (lambda t: [t[0].permute((1, 0))], None),
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("kind", KINDS)
def test_compact_moments_follow_exactly_or_are_refused(kind, change, tmp_path):
    model = network()
    weights = [model[0].weight, model[2].weight]
    train(model, [optimizer := KINDS[kind](weights)], [0, 1])
    torch.save(
        {"model": model.state_dict(), "optimizer": optimizer.state_dict()}, tmp_path / "in.pt"
    )
    source = ckptreg.read(tmp_path / "in.pt", param_names=["0.weight", "2.weight"])
    parts, (lazy, real) = take_apart(source), CHANGES[change]
    parts = [parts["0.weight"], parts["2.weight"]]
    is_factored = kind in ("adafactor", "transformers")
    if change in ("transposed", "fused" if is_factored else "rows"):
        with pytest.raises(
            kit.UnsupportedError, match=r'The slot \w+ of 0.weight.*drop\("optimizer"\)'
        ):
            changed(parts, lazy)
        return
    (new,) = changed(parts, lazy)
    group = {**source.optimizer.param_groups[0], "params": [0]}
    result = kit.Checkpoint({"w": new.tensor}, kit.Optimizer({0: new.slots}, [group]))
    ckptreg.write(result, tmp_path / "out.pt", "fsdp-full")
    saved = torch.load(tmp_path / "out.pt")
    weight = nn.Parameter(saved["model_state_dict"]["w"])
    resumed = KINDS[kind]([weight])
    resumed.load_state_dict(saved["optimizer_state_dict"])
    before = weight.detach().clone()
    weight.grad = real(*(each.grad for each in weights))
    with torch.compiler.set_stance("force_eager"):
        resumed.step()
        optimizer.step()
    moved, wanted = weight.detach() - before, real(*weights).detach() - before
    if is_factored:  # its step is scaled by means over the whole tensor, in their order
        torch.testing.assert_close(
            moved / moved.norm(), wanted / wanted.norm(), atol=1e-3, rtol=0.1
        )
    else:
        assert torch.equal(moved, wanted)


@pytest.mark.parametrize("kind", KINDS)
def test_load_into_takes_compact_moments(kind, tmp_path):
    model, other = network(), network(1)
    train(model, [optimizer := KINDS[kind](model.parameters())], [0])
    torch.save(
        {"model": model.state_dict(), "optimizer": optimizer.state_dict()}, tmp_path / "in.pt"
    )
    ckptreg.convert(tmp_path / "in.pt", tmp_path / "out", dst_fmt="dcp", layout="dp=2", verify=True)
    ckptreg.load_into(tmp_path / "out", other, theirs := KINDS[kind](other.parameters()))
    torch.testing.assert_close(
        train(other, [theirs], [1]), train(model, [optimizer], [1]), rtol=0, atol=0
    )


@pytest.mark.parametrize("kind", ["torchao", "bitsandbytes"])
def test_a_cut_through_blocks_is_refused(kind, tmp_path):
    model = network()
    train(model, [optimizer := KINDS[kind](model.parameters())], [0])
    torch.save(
        {"model": model.state_dict(), "optimizer": optimizer.state_dict()}, tmp_path / "in.pt"
    )
    with pytest.raises(kit.UnsupportedError, match=r"slot (exp_avg|state1) of 0 .*Choose a layout"):
        ckptreg.convert(tmp_path / "in.pt", tmp_path / "out", dst_fmt="dtensor", layout="dp=3")
    assert not (tmp_path / "out").exists()
    ckptreg.convert(tmp_path / "in.pt", tmp_path / "out", dst_fmt="dtensor", layout="dp=4")
    assert not ckptreg.diff(tmp_path / "in.pt", tmp_path / "out").differences


def sharded_job(kind, sizes, seed):
    mesh = init_device_mesh("cpu", sizes, mesh_dim_names=("replicate", "dp"))
    model = fully_shard(network(seed), mesh=mesh)
    return model, KINDS[kind](model.parameters())


def reshard_and_resume(folder, kind):
    warnings.simplefilter("ignore")
    name, gaps = f"rank{dist.get_rank()}.pt", {}
    model, optimizer = sharded_job(kind, (1, 4), 0)
    train(model, [optimizer], [0])
    state = dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))
    dcp.save(state, checkpoint_id=folder / "dcp")
    (folder / "dtensor").mkdir(exist_ok=True)
    torch.save(state, folder / "dtensor" / name)
    wanted = train(model, [optimizer], [1])
    for source, fmt in ("dcp", "dtensor"), ("dtensor", "dcp"), ("dtensor", None):
        out = folder / f"{source}-{fmt}"
        if fmt and not dist.get_rank():
            options = {"files": "rank{rank}.pt", "form": "portable"} if fmt == "dtensor" else {}
            layout = "replicate=2,dp=2"
            ckptreg.convert(
                folder / source, out, None, fmt, layout=layout, dst_options=options, verify=True
            )
        dist.barrier()
        model, optimizer = sharded_job(kind, (2, 2), 1)
        if fmt:
            train(model, [optimizer], [5])  # it makes the state that is then replaced
        if fmt == "dcp":
            state = dict(zip(state, get_state_dict(model, optimizer), strict=True))
            dcp.load(state, checkpoint_id=out)
        elif fmt:
            state = torch.load(out / name, weights_only=False)
        if fmt:
            set_state_dict(
                model,
                optimizer,
                model_state_dict=state["model"],
                optim_state_dict=state["optimizer"],
            )
        else:
            ckptreg.load_into(folder / source, model, optimizer)
        pairs = zip(train(model, [optimizer], [1]), wanted, strict=True)
        gaps[out.name] = max(float((a - b).abs().max()) for a, b in pairs)
    return gaps


def reshard_each(folder):
    return {kind: reshard_and_resume(folder / kind, kind) for kind in ("torchao", "fp8")}


def test_fsdp2_resumes_on_other_shards(tmp_path):
    for kind, gaps in run_ranks(reshard_each, 4, tmp_path)[0].items():
        assert max(gaps.values()) < 1e-7, (kind, gaps)
