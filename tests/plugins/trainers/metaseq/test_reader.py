"""Variants of the files, the paths that users give, and sets of files that are not whole."""

import shutil

import pytest
import torch

import ckptreg
from ckptreg import toolkit as kit
from tests.plugins.trainers.metaseq.made import copied, edited, save_grid, slices
from tests.support.compare import arange, assert_same_tree, labelled
from tests.support.corpus import Case
from tests.support.metaseq import load_shard

TRAINED = Case("metaseq-mp2-dp3")
LEGACY = "legacy-reshard-no-metadata"
W, B = arange(3, 3) + 1, arange(3) + 10
SCHEMA = {"flat_param_0": {"params": [["w", [3, 3]], ["b", [3]]]}}


def shard(folder, part, rank, stem="checkpoint_last"):
    return folder / f"{stem}-model_part-{part}-shard{rank}.pt"


@pytest.mark.parametrize(
    "path", ["", "checkpoint_last", "checkpoint_last.pt", "checkpoint_last-model_part-1-shard2.pt"]
)
def test_a_folder_a_prefix_or_one_shard_is_the_checkpoint(path, tmp_path):
    run = copied("mp2-dp3", tmp_path)
    (run / "._checkpoint_last-model_part-0-shard0.pt").write_text("litter")
    (run / "dict.txt").write_text("a 1")
    torch.save({"lr": 1}, run / "notes.pt")
    shard(run, 0, 1).rename(run / "checkpoint_last-MODEL_PART-0-Shard1.PT")
    assert_same_tree(labelled(ckptreg.read(run / path)), TRAINED.expected())


def test_several_checkpoints_are_listed(tmp_path):
    for stem, weight in ("checkpoint_1_6000.pt", W), ("checkpoint_1", W + 1):
        save_grid(tmp_path, [{"w": weight}], 2, stem=stem)
    with pytest.raises(kit.OptionError, match=r"checkpoint_1, checkpoint_1_6000\.pt\."):
        ckptreg.read(tmp_path)
    assert torch.equal(ckptreg.read(tmp_path / "checkpoint_1_6000.pt").model["w"].read(), W)


@pytest.mark.parametrize(
    ("case", "lost", "message"),
    [
        ("mp2-dp3", "*-shard1.pt", "lacks checkpoint_last-model_part-0-shard1.pt"),
        ("mp2-dp3", "*-shard2.pt", "lacks checkpoint_last-model_part-0-shard2.pt"),
        ("mp2-dp3", "*-shard[12].pt", "needs 3 shards"),
        ("mp2-dp3", "*part-1-*", r"lacks checkpoint_last-model_part-1-shard0.pt.*part=N"),
        ("mp1-dp4-no-part", "*-shard3.pt", "lacks checkpoint_last-shard3.pt"),
        (LEGACY, "*-shard3.pt", "needs 4 shards"),
        (LEGACY, "*part-1-*", "lacks reshard-model_part-1-shard0.pt"),
        ("reshard-fsdp-unflat", "*part-1.pt", "lacks reshard-model_part-1.pt"),
    ],
)
def test_a_missing_file_is_named(case, lost, message, tmp_path):
    run = copied(case, tmp_path)
    for file in run.glob(lost):
        file.unlink()
    with pytest.raises(kit.NotFoundError, match=message):
        ckptreg.read(run)


@pytest.mark.parametrize("kept", [0, 5000])
@pytest.mark.parametrize(("case", "name"), [("mp2-dp3", "*1-shard1"), ("mp1-dp4-no-part", "*d0")])
def test_a_short_file_is_named(case, name, kept, tmp_path):
    (file,) = copied(case, tmp_path).glob(f"{name}.pt")
    file.write_bytes(file.read_bytes()[:kept])
    with pytest.raises(kit.DamagedError, match=file.name):
        ckptreg.read(file.parent)


@pytest.mark.parametrize(("case", "stem"), [("mp2-dp3", "checkpoint_last"), (LEGACY, "reshard")])
@pytest.mark.parametrize("over", [(0, 2), (1, 1)])
def test_a_shard_copied_over_another_is_refused(case, stem, over, tmp_path):
    run = copied(case, tmp_path)
    shutil.copy(shard(run, 0, 1, stem), shard(run, *over, stem))
    with pytest.raises(kit.DamagedError, match="is a copy"):
        ckptreg.read(run)


def test_equal_shards_of_a_constant_are_no_copies(tmp_path):
    save_grid(tmp_path, [{"w": torch.ones(800)}], 4)
    assert torch.equal(ckptreg.read(tmp_path).model["w"].read(), torch.ones(800))


@pytest.mark.parametrize(
    ("change", "what"),
    [
        (lambda s: s["optimizer_history"][-1].update(num_updates=9), "number of updates"),
        (lambda s: s["last_optimizer_state"]["state"][1].update(step=9), "optimizer's step"),
        (lambda s: s.pop("last_optimizer_state"), "optimizer slots"),
        (lambda s: s["cfg"]["common"].update(seed=9), "seed"),
        (lambda s: s["model"].update(flat_param_0=torch.ones(99).half()), "holds 99 elements"),
        (lambda s: s["shard_metadata"]["param_metadata"].pop(), "shard metadata"),
    ],
)
def test_a_shard_of_another_run_is_refused(change, what, tmp_path):
    run = copied("mp2-dp3", tmp_path)
    with edited(shard(run, 1, 1)) as saved:
        change(saved)
    with pytest.raises(kit.DamagedError, match=rf"part-1-shard1\.pt.*{what}"):
        ckptreg.read(run)


def test_nameless_shards_are_rebuilt_from_a_schema(tmp_path):
    run = save_grid(tmp_path / "run", [{"w": W, "b": B}], 5, metadata=False)
    assert_same_tree(
        labelled(ckptreg.read(run, schema=SCHEMA)),
        {"model/w": W, "model/b": B, "model/count": torch.tensor([5])}
        | {"optim/w/exp_avg": -W, "optim/b/exp_avg": -B},
    )
    with pytest.raises(kit.OptionError, match=r"schema.+FILE"):
        ckptreg.convert(run, tmp_path / "out", dst_fmt="dcp")
    with pytest.raises(kit.OptionError, match="gives flat_param_0 9 elements"):
        ckptreg.read(run, schema={"flat_param_0": {"params": [["w", [3, 3]]]}})


@pytest.mark.parametrize("case", ["mp2-dp3", "dp12-bf16", "mp1-dp4-no-part"])
def test_cfg_names_each_kind_of_opt(case, tmp_path):
    """In dp12-bf16 the padding is two rows of the embedding long."""
    run = copied(case, tmp_path)
    for file in run.iterdir():
        with edited(file) as saved:
            del saved["shard_metadata"]
    assert_same_tree(labelled(ckptreg.read(run)), Case(f"metaseq-{case}").expected())


def test_another_architecture_is_not_taken_for_opt(tmp_path):
    run = copied(LEGACY, tmp_path)
    for file in run.iterdir():
        with edited(file) as saved:
            saved["cfg"]["model"]["disable_bias"] = True
    checkpoint = ckptreg.read(run)
    assert "flat_param_0" in checkpoint.model
    assert "another architecture" in checkpoint.notes[-1].message


@pytest.mark.parametrize("is_flat", [True, False])
def test_a_key_without_a_split_rule_is_named(is_flat, tmp_path):
    run = tmp_path / "run"
    parts = [{"w": W + 9 * part, "odd": B} for part in range(2)]
    save_grid(run, parts, 3 if is_flat else 1)
    for part, tensors in enumerate([] if is_flat else parts):
        torch.save({"model": tensors}, shard(run, part, 0, "run"))
    rules = {"w": {"tp": 0}, "count": {"tp": 0}}
    with pytest.raises(kit.OptionError, match=r"splits odd\. Give one with rules="):
        ckptreg.convert(run, tmp_path / "out.pt", dst_fmt="fsdp-full", rules=rules)
    model = ckptreg.read(run, rules=rules | {"odd": {"tp": "replicate"}}).model
    assert torch.equal(model["w"].read(), arange(6, 3) + 1)


def test_drift_between_parts_is_reported_and_part_0_is_kept(tmp_path):
    run, norm = copied("reshard-fsdp-unflat", tmp_path), "decoder.layer_norm.bias"
    with edited(run / "reshard-model_part-1.pt") as saved:
        saved["model"][norm] = saved["model"][norm] + 1e-3
    report = ckptreg.convert(run, tmp_path / "out", dst_fmt="safetensors")
    (drift,) = [note for note in report.notes if "replicas" in note.message]
    assert (drift.kind, norm in drift.message) == ("warning", True)
    kept = ckptreg.read(tmp_path / "out").model[norm].read()
    assert torch.equal(kept, TRAINED.expected()[f"model/{norm}"])


def test_a_partial_alias_from_the_consolidation_script_is_ignored(tmp_path):
    file = copied("consolidated", tmp_path) / "consolidated.pt"
    with edited(file) as saved:
        model = saved["model"]
        model["decoder.output_projection.weight"] = model["decoder.embed_tokens.weight"][:12]
    assert_same_tree(labelled(ckptreg.read(file)), Case("metaseq-consolidated").expected())


def test_an_output_weight_that_belies_its_tie_is_kept(tmp_path):
    file, output = (
        copied("consolidated", tmp_path) / "consolidated.pt",
        "decoder.output_projection.weight",
    )
    with edited(file) as saved:
        saved["model"][output] = arange(24, 16, dtype=torch.float16)
    report = ckptreg.convert(file, tmp_path / "out.pt", "metaseq", "fsdp-full")
    assert any("but differs" in note.message for note in report.notes)
    assert torch.equal(load_shard(tmp_path / "out.pt")["model"][output], saved["model"][output])


@pytest.mark.parametrize("shards", [1, 2])
def test_moments_that_reshard_fsdp_left_flat_and_padded(shards, tmp_path):
    """That tool cuts them at other offsets than the weights, or leaves them flat beside named."""
    run = copied("reshard-fsdp-unflat", tmp_path) if shards == 1 else tmp_path / "run"
    if shards > 1:
        ckptreg.write(TRAINED.read(), run, layout={"dp": shards, "tp": 2}, stem="reshard")
    for part in range(2):
        old = [load_shard(shard(TRAINED.entry, part, r))["last_optimizer_state"] for r in range(3)]
        for rank, file in enumerate(sorted(run.glob(f"*part-{part}*"))):
            with edited(file) as saved:
                state = {at: dict(slots) for at, slots in old[0]["state"].items()}
                for at, slot in ((at, s) for at in state for s in ("exp_avg", "exp_avg_sq")):
                    padded = torch.cat([each["state"][at][slot] for each in old])
                    state[at][slot] = slices(padded, shards)[rank]
                saved["last_optimizer_state"] = old[0] | {"state": state}
    assert_same_tree(labelled(ckptreg.read(run)), TRAINED.expected())


def test_fp16_moments_get_the_scale_of_their_own_shard(tmp_path):
    save_grid(tmp_path, [{"w": arange(8)}], 2)
    scales = torch.tensor([0.1, 3e-7])
    for rank in range(2):
        with edited(shard(tmp_path, 0, rank, "run")) as saved:
            slots = saved["last_optimizer_state"]["state"][0]
            slots.update(exp_avg=slots["exp_avg"].half(), exp_avg_scale=scales[rank].clone())
    slots = ckptreg.read(tmp_path).optimizer.state["w"]
    assert_same_tree(slots["exp_avg"].read(), (0 - arange(8)) * scales.repeat_interleave(4))
    assert slots["exp_avg_scale"] == 1.0


def test_a_moving_average_follows_the_weights(tmp_path):
    run = copied("mp2-dp3", tmp_path)
    for file in run.iterdir():
        with edited(file) as saved:
            saved["extra_state"]["ema"] = {k: v.float() * 2 for k, v in saved["model"].items()}
    checkpoint = ckptreg.read(run)
    for name, tensor in checkpoint.model.items():
        assert torch.equal(checkpoint.extra["extra_state"]["ema"][name].read(), tensor.read() * 2)
    ckptreg.convert(run, tmp_path / "out", layout="dp=5", verify=True)
    for file in (tmp_path / "out").iterdir():
        saved = load_shard(file)
        doubled = {key: value.float() * 2 for key, value in saved["model"].items()}
        assert_same_tree(saved["extra_state"]["ema"], doubled)


def test_a_frozen_unit_is_not_guessed(tmp_path):
    run = copied("mp2-dp3", tmp_path)
    for file in run.iterdir():
        with edited(file) as saved:
            optimizer = saved["last_optimizer_state"]
            optimizer["state"][1] = optimizer["state"].pop(2)
            optimizer["param_groups"][0]["params"] = [0, 1]
    with pytest.raises(kit.OptionError, match="param_names"):
        ckptreg.read(run)
    named = ckptreg.read(run, param_names=["flat_param_0", "decoder.layers.1.flat_param_0"])
    frozen = "optim/decoder.layers.0."
    expected = {k: v for k, v in TRAINED.expected().items() if not k.startswith(frozen)}
    assert_same_tree(labelled(named), expected)


def test_experts_that_differ_by_rank_are_refused(tmp_path):
    for file in save_grid(tmp_path, [{"w": W}], 2).iterdir():
        with edited(file) as saved:
            saved["shard_metadata"]["param_metadata"][0]["no_broadcast_optim_state"] = True
    with pytest.raises(kit.UnsupportedError, match="experts of its own"):
        ckptreg.read(tmp_path)


@pytest.mark.parametrize("fmt", ["fsdp-full", "dcp"])
def test_our_other_outputs_are_not_taken_for_metaseq(fmt, tmp_path):
    ckptreg.convert(TRAINED.entry, tmp_path / "out.pt", dst_fmt=fmt)
    assert ckptreg.read(tmp_path / "out.pt").origin.format == fmt
