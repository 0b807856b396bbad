"""`--like`, with torch's own optimizers and loaders as judges."""

import pytest
import torch
from attrs import evolve
from torch import nn

import ckptreg
from ckptreg import Checkpoint, transforms
from tests.support.compare import arange, assert_same_tree, labelled
from tests.support.corpus import Case, cases
from tests.support.judges import load_dcp, load_full, load_safetensors

of = Checkpoint.from_state_dict


def network(seed):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(4, 6), nn.BatchNorm1d(6), nn.Linear(6, 2))


def train(model, optimizer, steps):
    for _ in range(steps):
        optimizer.zero_grad()
        model(arange(3, 4).sin()).square().sum().backward()
        optimizer.step()


def two_groups(model, named=False):
    parameters = list(model.named_parameters())[::-1]
    groups = [[(k, p) if named else p for k, p in parameters if p.ndim == n] for n in (1, 2)]
    return [{"params": group} for group in groups]


def old_job():
    """Three steps, saved by name as an old torch would have: with few hyperparameters."""
    model = network(0)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.05, betas=(0.8, 0.9))
    train(model, optimizer, 3)
    names = [name for name, _ in model.named_parameters()]
    state = {k: {**optimizer.state[p], "step": 3} for k, p in model.named_parameters()}
    group = {"lr": 0.05, "betas": [0.8, 0.9], "eps": 1e-8, "weight_decay": 0.01, "params": names}
    saved = {
        "model": dict(sorted(model.state_dict().items())),
        "optimizer": {"state": state, "param_groups": [group]},
    }
    return model, optimizer, {**saved, "epoch": 9}


@pytest.mark.parametrize("keys", ["one group", "names listed", "names given"])
def test_the_new_job_resumes_with_the_old_ones_next_step(tmp_path, cli, keys):
    old, old_optimizer, saved = old_job()
    torch.save(saved, tmp_path / "old.pt")
    new = network(1)
    groups = new.parameters() if keys == "one group" else two_groups(new, keys == "names listed")
    optimizer = torch.optim.AdamW(groups, foreach=True)
    train(new, optimizer, 1)
    wrapped = nn.ModuleDict({"_orig_mod": new})
    template = {"epoch": 0, "net": wrapped.state_dict(), "opt": optimizer.state_dict()}
    torch.save(template, tmp_path / "new.pt")

    command = ["convert", tmp_path / "old.pt", tmp_path / "out.pt", "--like", tmp_path / "new.pt"]
    if keys == "names given":
        assert "--read-like param_names=FILE" in cli(*command).err
        names = [name for group in two_groups(new, True) for name, _ in group["params"]]
        (tmp_path / "names.json").write_text(str(names).replace("'", '"'))
        command += ["--read-like", f"param_names={tmp_path / 'names.json'}"]
    result = cli(*command, "--strict", "--verify")
    assert result.code == 0, result.err
    assert "Hyperparameters from the template: amsgrad, maximize" in result.err

    out = load_full(tmp_path / "out.pt")
    assert (list(out), out["epoch"]) == (["epoch", "net", "opt"], 9)
    assert list(out["net"]) == list(template["net"])
    assert out["opt"]["param_groups"][0]["foreach"] is True
    wrapped.load_state_dict(out["net"])
    optimizer.load_state_dict(out["opt"])
    train(old, old_optimizer, 2)
    train(new, optimizer, 2)
    assert_same_tree(new.state_dict(), old.state_dict())


def test_released_weights_get_an_optimizer_that_has_taken_no_step(tmp_path):
    new = network(1)
    optimizer = torch.optim.AdamW(new.parameters())
    train(new, optimizer, 1)
    template = of({"model": new.state_dict(), "optimizer": optimizer.state_dict(), "step": 1})
    released = network(0)
    report = ckptreg.write(of(released.state_dict()), tmp_path / "o.pt", "fsdp-full", like=template)
    assert report.warnings == ["The source has no such step: the template's values are kept."]
    out = load_full(tmp_path / "o.pt")
    new.load_state_dict(out["model"])
    optimizer.load_state_dict(out["optimizer"])
    train(new, optimizer, 2)
    train(released, torch.optim.AdamW(released.parameters()), 2)
    assert_same_tree(new.state_dict(), released.state_dict())


def run(model, state=None, groups=None, **extra):
    state = state or {}
    optimizer = {"state": state, "param_groups": groups or [{"params": list(state)}]}
    return of({"model": model, **({"optimizer": optimizer} if state else {}), **extra})


def test_mismatches_are_listed_together(tmp_path):
    source = run(
        {"a": arange(2), "b": arange(2), "n": arange(1), "old": arange(1)},
        {"b": {"momentum_buffer": arange(2)}},
    )
    template = run(
        {"a": arange(3), "b": arange(2), "n": arange(1).long(), "new": arange(1)},
        {"b": {"exp_avg": arange(2)}},
    )
    with pytest.raises(ckptreg.CkptregError) as refusal:
        ckptreg.write(source, tmp_path / "out", "dcp", like=template)
    for part in "lacks new", "lacks old", "a is (2,) in the source and (3,)", "int64", "no exp_avg":
        assert part in str(refusal.value)
    assert not any(tmp_path.iterdir())


MASTER = arange(4) + 1.001


def trainer(weight, master=None, optimizer=True):
    slots = {"exp_avg": arange(4), **({} if master is None else {"master": master})}
    return {"model": {"w": weight}} | (
        {"optimizer": {"state": {"w": slots}, "param_groups": [{"params": ["w"]}]}}
        if optimizer
        else {}
    )


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        (trainer(MASTER.bfloat16(), MASTER), trainer(MASTER)),
        (trainer(MASTER.bfloat16(), MASTER), trainer(MASTER, optimizer=False)),
        (trainer(MASTER.bfloat16(), MASTER), trainer(MASTER.half(), MASTER)),
        (trainer(MASTER.bfloat16(), MASTER), trainer(MASTER.bfloat16())),
        (trainer(MASTER), trainer(MASTER.bfloat16(), MASTER)),
        (trainer(MASTER.half()), trainer(MASTER.bfloat16(), MASTER.half().float())),
    ],
)
def test_master_weights_cross_trainers(tmp_path, source, expected):
    template = of(torch.utils._pytree.tree_map_only(torch.Tensor, torch.zeros_like, expected))
    report = ckptreg.write(of(source), tmp_path / "out.pt", "fsdp-full", like=template)
    assert_same_tree(load_full(tmp_path / "out.pt"), expected)
    loses_masters = expected["model"]["w"].dtype == source["model"]["w"].dtype
    assert any("masters of w" in warning for warning in report.warnings) == loses_masters


def test_ties_are_the_templates(tmp_path):
    def written(source, template):
        ckptreg.write(source, tmp_path / "o.pt", "fsdp-full", like=template, overwrite=True)
        return load_full(tmp_path / "o.pt")

    weight, other = arange(2), torch.zeros(2)
    tied = run({"b": other, "a": other}, {"b": {"exp_avg": other}})
    out = written(run({"a": weight}, {"a": {"exp_avg": weight + 5}}), tied)
    assert out["model"]["a"].data_ptr() == out["model"]["b"].data_ptr()
    assert_same_tree(out["optimizer"]["state"], {"b": {"exp_avg": weight + 5}})
    assert list(written(run({"a": weight, "b": weight}), run({"b": other}))["model"]) == ["b"]
    with pytest.raises(ckptreg.CkptregError, match="cannot be tied"):
        written(run({"a": weight, "b": weight + 1}), tied)


def test_groups_that_the_template_joins_get_its_value_and_a_warning(tmp_path):
    model = {"a": arange(1), "b": arange(1)}
    state = {name: {"exp_avg": arange(1)} for name in model}
    groups = [{"lr": 0.5, "decay": n, "params": [name]} for n, name in enumerate(model)]
    template = run(model, state, [{"lr": 0.1, "decay": 7, "params": ["b", "a"]}])
    report = ckptreg.write(run(model, state, groups), tmp_path / "o", "dcp", like=template)
    (group,) = load_dcp(tmp_path / "o")["optimizer"]["param_groups"]
    assert group == {"lr": 0.5, "decay": 7, "params": ["b", "a"]}
    assert "decay of group 0" in report.warnings[0]


def test_extra_state_has_the_templates_keys(tmp_path):
    source = run({"w": arange(1)}, scheduler={"last": 9, "old": 1}, cfg="x")
    source = evolve(source, rank_state=[{"rng": 10}, {"rng": 11}])
    template = run({"w": arange(1)}, scheduler={"last": 0, "new": 2}, rng=0)
    report = ckptreg.write(source, tmp_path / "o.pt", "fsdp-full", like=template)
    out = load_full(tmp_path / "o.pt")
    assert (out["scheduler"], out["rng"], "cfg" in out) == ({"last": 9, "new": 2}, 10, False)
    assert report.warnings == [
        "Of each rank's own rng, only rank 0's is kept.",
        "The source has no such scheduler.new: the template's values are kept.",
        "The template has no place for scheduler.old, cfg.",
    ]


def test_the_template_is_not_overwritten(tmp_path):
    for name in "ab":
        torch.save({"w": arange(2)}, tmp_path / f"{name}.pt")
    with pytest.raises(ckptreg.CkptregError, match="would replace"):
        ckptreg.convert(
            tmp_path / "a.pt", tmp_path / "b.pt", like=tmp_path / "b.pt", overwrite=True
        )


def shards(checkpoint):
    return {
        label: {shard.box for shard in tensor.shards if shard.box.numel}
        for label, tensor in checkpoint.tensors()
    }


@pytest.mark.parametrize("case", cases(), ids=str)
@pytest.mark.slow
def test_any_real_checkpoint_is_a_template(tmp_path, case):
    """Its own values, stripped of their form and changed, come out in that form again."""
    template = case.read()
    bare = Checkpoint(template.model, template.optimizer, aliases=template.aliases)
    state = bare.to_state_dict()
    state = torch.utils._pytree.tree_map_only(
        torch.Tensor,
        lambda t: -t if t.ndim and t.is_floating_point() and t.itemsize > 1 else t,
        state,
    )
    source = transforms.drop("extra")(of(state))
    report = ckptreg.convert(source, tmp_path / "out", like=template)
    assert report.dst_fmt == template.origin.format

    out = ckptreg.read(tmp_path / "out", **case.options)
    assert_same_tree(labelled(out), labelled(source))
    if template.optimizer:
        assert out.optimizer.keys == template.optimizer.keys
    assert out.envelope.model_names == template.envelope.model_names
    assert out.envelope.model_path == template.envelope.model_path
    assert getattr(out.layout, "axes", None) == getattr(template.layout, "axes", None)
    if report.dst_fmt == "megatron":  # written whole: its loader cuts what each rank needs
        assert all(len(boxes) <= 1 for boxes in shards(out).values())
    else:
        assert shards(out) == shards(template)
    if case.options:  # the files are as nameless as the template's
        assert shards(ckptreg.read(tmp_path / "out")) == shards(ckptreg.read(case.entry))


def test_llama_goes_to_metas_form_and_back(tmp_path):
    case = Case("fairscale-llama3-mp4")
    weights = {k.removeprefix("model/"): v for k, v in case.expected("expected_hf").items()}
    ckptreg.convert(of(weights), tmp_path / "meta", like=case.entry)  # the heads are the template's
    for file in case.entry.glob("*.pth"):
        assert_same_tree(load_full(tmp_path / "meta" / file.name), load_full(file))

    blank = of({name: torch.zeros_like(tensor) for name, tensor in weights.items()})
    assets = {"config": case.folder / "expected_hf_config.json", "assets": case.entry}
    ckptreg.write(blank, tmp_path / "template", "hf", **assets)
    ckptreg.convert(case.entry, tmp_path / "hf", like=tmp_path / "template")
    assert_same_tree(load_safetensors(tmp_path / "hf"), weights)


def test_a_bf16_deepspeed_run_goes_on_in_fp16(tmp_path):
    source, template = Case("deepspeed-zero2-bf16-w3"), Case("deepspeed-zero1-fp16-w2").read()
    ckptreg.convert(source.entry, tmp_path / "out", like=template)
    out, truth = ckptreg.read(tmp_path / "out"), source.expected()
    assert out.optimizer.extra == template.optimizer.extra
    for name in out.optimizer.state:
        master = truth[f"optim/{name}/master"]
        assert_same_tree(out.optimizer.masters[name].read(), master)
        assert_same_tree(out.model[name].read(), master.half())


def projections(order, named=False, groups=1):
    """Weights of one shape, each with a moment that tells whose it is."""
    model = nn.ModuleDict({name: nn.Linear(2, 2, bias=False) for name in order})
    parameters = list(model.named_parameters() if named else model.parameters())
    parts = [parameters] if groups == 1 else [parameters[:2], parameters[2:]]
    optimizer = torch.optim.SGD([{"params": part} for part in parts], momentum=0.9)
    for name in order:
        model[name].weight.grad = torch.full((2, 2), float(ord(name)))
    optimizer.step()
    return {"model": model.state_dict(), "optimizer": optimizer.state_dict()}


@pytest.mark.parametrize("groups", [1, 2])
@pytest.mark.parametrize("named", [False, True])
def test_positions_are_not_paired_across_models_in_another_order(named, groups, tmp_path):
    template = of(projections("qkv", named, groups))
    with pytest.raises(ckptreg.CkptregError, match=r"k\.weight before q\.weight.*param_names"):
        ckptreg.write(
            of(projections("kvq", groups=groups)), tmp_path / "out", "fsdp-full", like=template
        )


def test_names_carry_moments_into_a_model_in_another_order(tmp_path):
    source, template = tmp_path / "source.pt", tmp_path / "template.pt"
    torch.save(projections("kvq"), source)
    torch.save(projections("qkv"), template)
    ckptreg.convert(source, tmp_path / "out.pt", src_options={"param_names": source}, like=template)
    state = load_full(tmp_path / "out.pt")["optimizer"]["state"]
    assert [chr(int(state[at]["momentum_buffer"][0, 0])) for at in range(3)] == list("qkv")


def test_a_declared_tie_fills_a_name_that_the_source_stores_once(tmp_path):
    template = of({"decoder.weight": torch.zeros(3, 2), "words.weight": torch.zeros(3, 2)})
    changes = [transforms.tie("decoder.weight", "words.weight")]
    source = of({"words.weight": arange(3, 2)})
    ckptreg.convert(source, tmp_path / "out", None, "dcp", transforms=changes, like=template)
    assert_same_tree(load_dcp(tmp_path / "out"), dict.fromkeys(template.model, arange(3, 2)))
