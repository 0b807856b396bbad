"""What reshard_mp.py did, and models that metaseq never trained."""

import pytest
import torch

import ckptreg
from ckptreg import toolkit as kit
from tests.plugins.trainers.metaseq.made import save_grid, slices
from tests.support.compare import arange, assert_same_tree, labelled
from tests.support.corpus import Case, cases
from tests.support.metaseq import consolidate, load_shard

TRAINED = Case("metaseq-mp2-dp3")


def names(folder):
    return sorted(file.name for file in folder.iterdir())


def row(folder, part, shards, stem="checkpoint_last"):
    return [load_shard(folder / f"{stem}-model_part-{part}-shard{r}.pt") for r in range(shards)]


def warnings(report):
    return " ".join(note.message for note in report.notes if note.kind != "info")


def test_parts_are_resharded_one_at_a_time_into_one_folder(cli, tmp_path):
    whole, apart = tmp_path / "whole", tmp_path / "apart"
    assert cli("convert", TRAINED.entry, whole, "--layout", "dp=2,tp=2").code == 0
    for part in 1, 0:
        flags = ["--layout", "dp=2", "-r", f"part={part}", "--verify"]
        assert cli("convert", TRAINED.entry / "checkpoint_last", apart, *flags).code == 0
    assert names(apart) == names(whole)
    for name in names(whole):
        ours, theirs = load_shard(apart / name), load_shard(whole / name)
        for key in "model", "last_optimizer_state", "shard_metadata", "cfg":
            assert_same_tree(ours[key], theirs[key])


def test_one_part_is_no_whole_model(tmp_path):
    report = ckptreg.write(ckptreg.read(TRAINED.entry, part=1), tmp_path / "out", "safetensors")
    assert "model part 1 of 2" in warnings(report)


def test_names_of_the_public_releases(tmp_path):
    ckptreg.write(TRAINED.read(), tmp_path, layout="tp=2", stem="reshard")
    assert names(tmp_path) == ["reshard-model_part-0.pt", "reshard-model_part-1.pt"]


def test_overwriting_removes_this_stem_alone(tmp_path):
    for stem in "a", "b":
        ckptreg.write(TRAINED.read(), tmp_path, layout="dp=2", stem=stem)
    with pytest.raises(ckptreg.CkptregError, match="overwrite=True"):
        ckptreg.write(TRAINED.read(), tmp_path, layout="dp=1", stem="a")
    ckptreg.write(TRAINED.read(), tmp_path, layout="dp=1", stem="a", overwrite=True)
    assert [name[0] + name[-4] for name in names(tmp_path)] == ["a0", "b0", "b1"]


def test_without_padding_the_last_shards_are_short(tmp_path):
    case = Case("metaseq-dp12-bf16")
    ckptreg.write(case.read(), tmp_path, pad=False)
    shards = row(tmp_path, 0, 12)
    assert [len(saved["model"]["flat_param_0"]) for saved in shards] == [6] * 10 + [4, 0]
    expected = case.expected()
    assert_same_tree(labelled(ckptreg.read(tmp_path)), expected)
    del expected["model/decoder.output_projection.weight"]
    assert_same_tree(consolidate(shards), expected)


def test_a_split_that_breaks_heads_is_refused(tmp_path):
    with pytest.raises(kit.OptionError, match="4 heads"):
        ckptreg.write(TRAINED.read(), tmp_path, layout="tp=3")


@pytest.mark.parametrize("metadata", [True, False])
def test_a_new_data_parallel_size_needs_no_names_or_rules(metadata, tmp_path):
    parts = [{"w": arange(3, 4) + 100 * part + 1} for part in range(2)]
    run = save_grid(tmp_path / "run", parts, 3, metadata=metadata)
    report = ckptreg.convert(run, tmp_path / "out", layout="dp=5,tp=2", verify=True)
    assert not warnings(report)
    for part, tensors in enumerate(parts):
        shards = row(tmp_path / "out", part, 5, "run")
        for saved, piece in zip(shards, slices(tensors["w"].flatten(), 5), strict=True):
            buffer = torch.tensor([part + 5])
            assert_same_tree(saved["model"], {"flat_param_0": piece, "count": buffer})
            assert_same_tree(saved["last_optimizer_state"]["state"][0]["exp_avg"], 0 - piece)
            assert ("shard_metadata" in saved) == metadata
    ckptreg.convert(tmp_path / "out", tmp_path / "back", layout="dp=3,tp=2")
    for name in names(run):
        assert_same_tree(*(load_shard(f / name)["model"] for f in (run, tmp_path / "back")))
    with pytest.raises(kit.OptionError, match="rules=" if metadata else "schema"):
        ckptreg.convert(run, tmp_path / "other", layout="dp=5")


def test_zeros_that_may_be_padding_are_reported(tmp_path):
    run = save_grid(tmp_path / "run", [{"w": arange(12) + 1}], 5, metadata=False)
    assert "ends in 3 zeros" in warnings(ckptreg.convert(run, tmp_path / "out", layout="dp=2"))


def test_unjoined_parts_keep_their_own_replicas(tmp_path):
    run = save_grid(tmp_path / "run", [{"norm": arange(4) + part / 1000} for part in (0, 1)], 2)
    options = {"join": False, "rules": {"*": {"tp": "replicate"}}}
    report = ckptreg.convert(run, tmp_path / "out", layout="tp=2", src_options=options)
    assert not warnings(report)
    (saved,) = row(tmp_path / "out", 1, 1, "run")
    assert torch.equal(saved["model"]["flat_param_0"], arange(4) + 0.001)


def test_fused_sections_of_any_model_read_back_without_the_rules(tmp_path):
    model = {"gate_up": arange(8, 2), "qkv": arange(12, 1), "norm": arange(2)}
    rules = {
        "gate_up": {"tp": {"dim": 0, "sections": 2}},
        "qkv": {"tp": {"dim": 0, "sections": [4, 1, 1]}},
        "norm": {"tp": "replicate"},
    }
    source = ckptreg.Checkpoint.from_state_dict(model)
    with pytest.raises(kit.OptionError, match="gate_up, qkv, norm"):
        ckptreg.write(source, tmp_path, "metaseq", layout="dp=3,tp=2")
    ckptreg.write(source, tmp_path, "metaseq", layout="dp=3,tp=2", rules=rules)
    first = consolidate(row(tmp_path, 0, 3))
    assert torch.equal(first["model/gate_up"], model["gate_up"][[0, 1, 4, 5]])
    assert torch.equal(first["model/qkv"], model["qkv"][[0, 1, 2, 3, 8, 10]])
    back = ckptreg.read(tmp_path)
    assert_same_tree(back.to_state_dict(), {"model": model})


def awkward():
    """Mixed dtypes, buffers, a tie across layers, and trained, unused and frozen parameters."""
    tied = arange(3, 2)
    model = {
        "layers.0.w": tied,
        "layers.0.half": arange(5, dtype=torch.bfloat16),
        "layers.0.bias": arange(3) + 20,
        "layers.0.scale": torch.tensor(1.5),
        "layers.1.unused": arange(4) + 30,
        "layers.1.frozen": arange(2, 2) + 40,
        "layers.1.empty": arange(0, 3),
        "layers.1.count": torch.tensor(257),
        "layers.1._extra_state": {"note": 1},
        "head": tied,
    }
    trained = {"layers.0.w": 3, "layers.0.half": 3, "layers.0.bias": 3, "layers.0.scale": 2}
    state = {
        name: {"step": torch.tensor(float(step)), "exp_avg": -model[name].float()}
        for name, step in trained.items()
    }
    groups = [
        {"lr": 0.1, "params": ["layers.0.bias"]},
        {"lr": 0.2, "params": []},
        {"lr": 0.3, "params": ["layers.0.w", "layers.0.half", "layers.0.scale", "layers.1.unused"]},
    ]
    return {"model": model, "optimizer": {"state": state, "param_groups": groups}, "epoch": 4}


@pytest.mark.parametrize("flatten", [True, False])
@pytest.mark.parametrize("shards", [1, 4])
def test_an_awkward_model_loses_nothing(flatten, shards, tmp_path):
    source = ckptreg.Checkpoint.from_state_dict(awkward())
    report = ckptreg.write(source, tmp_path, "metaseq", layout=f"dp={shards}", flatten=flatten)
    assert ("flatten=False" in warnings(report)) == flatten
    back = ckptreg.read(tmp_path)
    assert back.aliases == {"head": "layers.0.w"}
    tree = back.to_state_dict()
    tree["optimizer"] = tree.pop("last_optimizer_state")
    assert_same_tree(tree, awkward())
    if flatten or shards > 1:
        weights = [saved | {"last_optimizer_state": None} for saved in row(tmp_path, 0, shards)]
        expected = {k: v for k, v in labelled(source).items() if k.startswith("model/layers")}
        assert_same_tree(consolidate(weights), expected)


@pytest.mark.parametrize(
    ("state", "message"),
    [
        ({0: {"exp_avg": arange(2, 3)}}, "param_names"),
        ({"w": {"row_var": arange(2, 1)}}, "row_var of w"),
        ({"v": {"exp_avg": arange(2)}}, "optimizer has v"),
    ],
)
def test_an_optimizer_that_cannot_be_flat_is_refused(state, message, tmp_path):
    optimizer = {"state": state, "param_groups": [{"params": list(state)}]}
    tree = {"model": {"w": arange(2, 3)}, "optimizer": optimizer}
    with pytest.raises(ckptreg.CkptregError, match=message):
        ckptreg.write(ckptreg.Checkpoint.from_state_dict(tree), tmp_path, "metaseq")


@pytest.mark.parametrize(
    ("options", "held"),
    [
        ({}, {"flat_param_0": [0, 3], "block.0.flat_param_0": [1], "bn.running_var": [2]}),
        ({"wrap": "root", "buffers": "mask"}, {"flat_param_0": [0, 1, 2], "mask": [3]}),
        (
            {
                "schema": {
                    "flat_param_0": {"params": [[k, [1]] for k in ("mask", "block.0.w", "w")]}
                }
            },
            {"flat_param_0": [3, 1, 0], "bn.running_var": [2]},
        ),
    ],
)
def test_the_units_can_be_chosen(options, held, tmp_path):
    keys = ["w", "block.0.w", "bn.running_var", "mask"]
    model = dict(zip(keys, arange(4, 1), strict=True))
    ckptreg.write(ckptreg.Checkpoint.from_state_dict(model), tmp_path, "metaseq", **options)
    assert {k: v.tolist() for k, v in row(tmp_path, 0, 1)[0]["model"].items()} == held


def test_a_frozen_layer_is_sliced_and_has_no_position_in_the_optimizer(tmp_path):
    model = {"0.weight": arange(4), "1.weight": arange(4) + 4, "1.mask": arange(4)}
    state = {"1.weight": {"exp_avg": arange(4) + 8}}
    optimizer = {"state": state, "param_groups": [{"params": ["1.weight"]}]}
    source = ckptreg.Checkpoint.from_state_dict({"model": model, "optimizer": optimizer})
    ckptreg.write(source, tmp_path, "metaseq", layout="dp=2", strict=True, verify=True)
    saved = row(tmp_path, 0, 2)[1]
    held = {"0.flat_param_0": [2, 3], "1.flat_param_0": [6, 7], "1.mask": [0, 1, 2, 3]}
    assert {key: value.tolist() for key, value in saved["model"].items()} == held
    assert saved["last_optimizer_state"]["state"][0]["exp_avg"].tolist() == [10, 11]


def test_opt_from_hugging_face_gets_the_trainers_order_and_bookkeeping(tmp_path):
    weights = {k.removeprefix("model/"): v for k, v in TRAINED.expected("expected_hf").items()}
    weights["lm_head.weight"] = weights["model.decoder.embed_tokens.weight"]
    source = ckptreg.Checkpoint.from_state_dict(weights)
    ckptreg.write(source, tmp_path, "metaseq", layout="dp=3,tp=2", verify=True)
    for file in TRAINED.entry.iterdir():
        ours, theirs = load_shard(tmp_path / file.name), load_shard(file)
        for key in "model", "shard_metadata":
            assert_same_tree(ours[key], theirs[key])
        assert ours["optimizer_history"] == [theirs["optimizer_history"][0] | {"num_updates": 0}]
        assert ours["cfg"]["distributed_training"]["use_sharded_state"] is True
        assert ours["extra_state"] == {"train_iterator": {"epoch": 1}}


@pytest.mark.parametrize(
    "case", cases("dcp-moe", "full-views", "ranks-fsdp1", "deepspeed-zero2"), ids=str
)
def test_takes_what_other_trainers_saved(case, tmp_path):
    ckptreg.write(case.read(), tmp_path, "metaseq", layout="dp=3", verify=True)
    found = labelled(ckptreg.read(tmp_path))
    assert_same_tree({key: found[key] for key in case.expected()}, case.expected())


def test_takes_the_nameless_flat_parameters_of_fsdp1(tmp_path):
    case = Case("ranks-fsdp1-local-flat")
    ckptreg.convert(case.entry, tmp_path, dst_fmt="metaseq", layout="dp=2", verify=True)
    units = case.options["schema"].items()
    schema = {key.replace("_flat_param", "flat_param_0"): unit for key, unit in units}
    assert_same_tree(labelled(ckptreg.read(tmp_path, schema=schema)), case.expected())


@pytest.mark.parametrize("case", cases("metaseq-"), ids=str)
def test_a_copy_passes_verification(case, tmp_path):
    report = ckptreg.convert(case.entry, tmp_path, verify=True, strict=True)
    assert any(note.message.startswith("Verified") for note in report.notes)


def test_an_integer_tensor_that_the_optimizer_lists_is_no_buffer(tmp_path):
    model = {"w": arange(4), "codes": torch.arange(4)}
    state = {name: {"exp_avg": arange(4) + 1} for name in model}
    optimizer = {"state": state, "param_groups": [{"lr": 0.1, "params": list(model)}]}
    source = ckptreg.Checkpoint.from_state_dict({"model": model, "optimizer": optimizer})
    ckptreg.write(source, tmp_path, "metaseq", layout="dp=2")
    back = ckptreg.read(tmp_path)
    assert torch.equal(back.model["codes"].read(), model["codes"])
    assert torch.equal(back.optimizer.state["codes"]["exp_avg"].read(), arange(4) + 1)
