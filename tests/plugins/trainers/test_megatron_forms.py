"""Legacy folders with experts, `fsdp_dtensor` and remainders, as Megatron-LM 0.16.1 saved them.

`megatron_forms.tar.xz` has tiny jobs after three steps on CPU ranks, saved by `save_checkpoint`.
In each, `run` is the form under test and `dist` is the same state as `fully_reshardable`.

virtual      pp=2 with two virtual stages, ep=2; distributed optimizer
uneven       stages of 1 dense and 2 MoE layers, ep=2, a tied embedding; plain optimizer
tensor       tp=2, ep=2, a shared expert and a router bias; distributed optimizer
diagonal     tp=2, ep=2 and no tp for the experts; distributed optimizer
dense        tp=2; plain optimizer
fsdp         Megatron-FSDP with ep=2
fsdp_swiglu  Megatron-FSDP with tp=2, saved after loading `dense`; fsdp_geglu has --quick-geglu
aware        dp=2 in several buckets. `whole` has fp32 masters. For `legacy` and `dp_reshardable`,
             a stand-in for Transformer Engine gave Megatron the remainders of those
"""

import shutil
import tarfile
from pathlib import Path

import pytest
import torch
from attrs import evolve

import ckptreg
from ckptreg import Checkpoint, CkptregError, toolkit as kit
from ckptreg.tensor.source import Memory
from ckptreg_plugins.trainers.megatron import remainder_buckets
from ckptreg_plugins.trainers.megatron.bucket_contents import Bucket
from ckptreg_plugins.trainers.megatron.matching import UnnamedError
from tests.support.compare import assert_same_tree, labelled
from tests.support.fused_adam import join, split
from tests.support.llama import said

pytestmark = pytest.mark.slow

ITERATION, RANK_FILE, BUCKETS_FILE = "iter_0000003", "model_optim_rng.pt", "distrib_optim.pt"
EMBEDDING = "embedding.word_embeddings.weight"


@pytest.fixture(scope="module")
def jobs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("megatron_forms")
    with tarfile.open(Path(__file__).with_name("megatron_forms.tar.xz")) as archive:
        archive.extractall(folder, filter="data")
    return folder


@pytest.fixture
def copy_of(jobs, tmp_path):
    return lambda job: shutil.copytree(jobs / job / "run", tmp_path / "run") / ITERATION


def edit(file, change):
    tree = kit.load_torch_save(Memory(file.read_bytes()))
    change(tree)
    ckptreg.write(Checkpoint(extra=tree), file, "fsdp-full", overwrite=True)


def lazy(tensor):
    return Checkpoint.from_state_dict({"x": tensor}).model["x"]


def entries(run):
    return kit.load_dcp(kit.Location.of(run / ITERATION)).entries


@pytest.mark.parametrize("job", ["virtual", "uneven", "tensor", "diagonal"])
def test_legacy_folders_hold_what_torch_dist_does(job, jobs, tmp_path):
    ours, theirs = (ckptreg.read(jobs / job / form) for form in ("run", "dist"))
    assert not ours.notes
    assert_same_tree(labelled(ours), labelled(theirs))
    assert ours.extra["rng_state"].keys() == theirs.extra["rng_state"].keys()
    members = [
        [group["params"] for group in each.optimizer.param_groups] for each in (ours, theirs)
    ]
    assert members[0] == members[1]
    ckptreg.write(ours, tmp_path / "out", strict=True, verify=True)


def test_a_legacy_layout_knows_each_experts_rank(jobs, tmp_path):
    checkpoint = ckptreg.read(jobs / "virtual/run")
    name = "decoder.layers.{}.mlp.experts.local_experts.{}.linear_fc2.weight"
    holders = [
        [rank for rank in range(4) if checkpoint.layout.holds(name.format(*at), rank)]
        for at in [(0, 1), (2, 2), (1, 0), (3, 3)]
    ]
    assert holders == [[0], [1], [2], [3]]
    ckptreg.write(checkpoint, tmp_path / "out", "dcp", layout="pp=2,ep=4", verify=True)


def test_expert_ranks_are_told_from_stages_without_args(copy_of, jobs):
    save = copy_of("tensor")
    for file in save.glob(f"*/{RANK_FILE}"):
        edit(file, lambda tree: tree.pop("args"))
    assert_same_tree(labelled(ckptreg.read(save)), labelled(ckptreg.read(jobs / "tensor/dist")))
    for rank in save.glob("*_001"):
        shutil.rmtree(rank)
    with pytest.raises(kit.NotFoundError, match="mp_rank_00_001, mp_rank_01_001"):
        ckptreg.read(save)


@pytest.mark.parametrize(
    ("job", "lost"),
    [
        ("virtual", "mp_rank_00_001_001"),
        ("virtual", "mp_rank_00_000_000"),
        ("virtual", f"mp_rank_00_001_001/{BUCKETS_FILE}"),
        ("tensor", "mp_rank_01_001"),
        ("tensor", f"mp_rank_00_001/{RANK_FILE}"),
        ("diagonal", "mp_rank_01_001"),
    ],
)
def test_a_missing_stage_or_expert_file_is_named(job, lost, copy_of):
    path = (save := copy_of(job)) / lost
    shutil.rmtree(path) if path.is_dir() else path.unlink()
    with pytest.raises(kit.NotFoundError, match=lost):
        ckptreg.read(save)


def reversed_weights(tree):
    for name, weight in tree["model"].items():
        if isinstance(weight, kit.Tensor):
            tree["model"][name] = lazy(weight.read().flip(0))


@pytest.mark.parametrize(
    ("job", "change", "message"),
    [
        ("tensor", lambda tree: tree["args"].state.update(num_experts=8), "another run"),
        ("tensor", reversed_weights, "another run"),
        ("virtual", lambda tree: tree.pop("model1"), "other tensors|holds no model1"),
    ],
)
def test_a_rank_from_another_run_is_named(job, change, message, copy_of):
    rank = max(copy_of(job).iterdir())
    edit(rank / RANK_FILE, change)
    with pytest.raises(kit.DamagedError, match=f"{rank.name}.*({message})"):
        ckptreg.read(rank.parent)


def test_buckets_from_another_rank_are_named(copy_of):
    save = copy_of("virtual")
    shutil.copy(save / "mp_rank_00_000_001" / BUCKETS_FILE, save / "mp_rank_00_001_001")
    with pytest.raises(kit.DamagedError, match=f"mp_rank_00_001_001/{BUCKETS_FILE} is from"):
        ckptreg.read(save)
    assert ckptreg.read(save, optimizer=False).model


def test_the_copy_of_a_tied_embedding_is_compared_with_its_state(copy_of, tmp_path):
    def spoil(tree):
        for slots in tree["optimizer"][0]["optimizer"]["state"].values():
            if slots["exp_avg"].shape == tree["model"]["output_layer.weight"].shape:
                slots["exp_avg"] = slots["exp_avg_sq"]

    save = copy_of("uneven")
    for file in save.glob(f"mp_rank_00_001_*/{RANK_FILE}"):
        edit(file, spoil)
    (warning,) = ckptreg.write(save, tmp_path / "out").warnings
    assert f"copy of the exp_avg of {EMBEDDING} differs" in warning


def as_fsdp_keeps_it(checkpoint):
    tensors = labelled(checkpoint)
    masters = {f"model/{name}": tensors.pop(f"optim/{name}/master") for name in checkpoint.model}
    return tensors | masters


@pytest.mark.parametrize("job", ["fsdp_swiglu", "fsdp_geglu"])
def test_fsdp_dtensor_holds_what_the_job_loaded(job, jobs):
    checkpoint = ckptreg.read(jobs / job / "run")
    assert (checkpoint.origin.format, list(checkpoint.notes)) == ("megatron", [])
    assert_same_tree(labelled(checkpoint), as_fsdp_keeps_it(ckptreg.read(jobs / "dense/dist")))
    for group in checkpoint.optimizer.param_groups:
        assert {checkpoint.model[name].ndim for name in group["params"]} == {1 + group["wd_mult"]}


@pytest.mark.parametrize(
    ("source", "job", "options"),
    [
        ("fsdp", "fsdp", {}),
        ("dense", "fsdp_swiglu", {"ckpt_format": "fsdp_dtensor"}),
        ("dense", "fsdp_geglu", {"ckpt_format": "fsdp_dtensor", "swiglu": False}),
    ],
)
def test_our_fsdp_dtensor_has_all_of_megatrons_entries(source, job, options, jobs, tmp_path):
    ckptreg.write(jobs / source / "run", tmp_path / "out", strict=True, verify=True, **options)
    ours, theirs = entries(tmp_path / "out"), entries(jobs / job / "run")
    assert ours.keys() >= theirs.keys()
    state = [key for key in theirs if key.startswith(("model.", "opt"))]
    assert [key for key in state if not kit.trees.same(ours[key], theirs[key])] == []


def test_fsdp_dtensor_keeps_its_expert_parallelism(jobs, tmp_path):
    assert ckptreg.read(jobs / "fsdp/run").layout.size("ep") == 2
    ckptreg.write(jobs / "fsdp/run", tmp_path / "out", layout="dp=2")
    assert ckptreg.read(tmp_path / "out").layout.size("ep") == 1


def test_fsdp_dtensor_has_the_experts_in_the_others_groups(jobs, tmp_path):
    """As Megatron's own save under ep=2 has them. It refuses a group whose members disagree."""
    ckptreg.write(jobs / "tensor/dist", tmp_path / "out", layout="ep=2", ckpt_format="fsdp_dtensor")
    for run in jobs / "fsdp/run", tmp_path / "out":
        assert {v for k, v in entries(run).items() if k.endswith(".is_expert_parallel")} == {False}


def test_fsdp_dtensor_under_transformer_engines_names(jobs, tmp_path):
    options = {"transformer_impl": "transformer_engine", "grouped_experts": True}
    ckptreg.write(jobs / "fsdp/run", tmp_path / "out", verify=True, **options)
    ckptreg.write(tmp_path / "out", tmp_path / "again")
    assert entries(tmp_path / "again").keys() >= {
        "model.module.decoder.layers.0.self_attention.linear_qkv.layer_norm_weight",
        "model.module.decoder.layers.0.pre_mlp_layernorm.weight",
        "model.module.decoder.layers.0.mlp.experts.linear_fc1.weight3_v",
    }
    ckptreg.write(tmp_path / "again", tmp_path / "dist", ckpt_format="torch_dist", verify=True)
    assert (tmp_path / "dist" / ITERATION / "common.pt").exists()


@pytest.mark.parametrize(
    ("options", "message"),
    [({"layout": "pp=2"}, "pipeline stages"), ({"remainders": True}, "whole masters")],
)
def test_what_fsdp_dtensor_cannot_hold_is_refused(options, message, jobs, tmp_path):
    with pytest.raises(kit.OptionError, match=message):
        ckptreg.write(jobs / "virtual/run", tmp_path / "out", ckpt_format="fsdp_dtensor", **options)


def test_another_trainers_optimizer_gets_all_that_an_fsdp_job_asks_for(jobs, tmp_path):
    source = ckptreg.read(jobs / "dense/run")
    group = {"lr": 0.1, "betas": (0.9, 0.95), "eps": 1e-8, "weight_decay": 0.0}
    optimizer = evolve(source.optimizer, param_groups=[{**group, "params": list(source.model)}])
    source = Checkpoint(source.model, optimizer=optimizer, config={"num_attention_heads": 4})
    options = {"ckpt_format": "fsdp_dtensor", "transformer_impl": "local"}
    with pytest.raises(kit.OptionError, match="max_lr"):
        ckptreg.write(source, tmp_path / "out", "megatron", **options)
    ckptreg.write(source, tmp_path / "out", "megatron", max_lr=1, min_lr=0, verify=True, **options)
    ours = entries(tmp_path / "out")
    lacking = entries(jobs / "fsdp_swiglu/run").keys() - ours.keys()
    assert {key.partition(".")[0] for key in lacking} == {
        "rng_state",
        "num_floating_point_operations_so_far",
    }
    assert kit.settings_of(ours["args"])["num_layers"] == 1


def test_fsdp_dtensor_with_remainders_or_scaled_moments(jobs, tmp_path):
    """Transformer Engine's slots, which Megatron saves as they are."""
    source = ckptreg.read(jobs / "fsdp/run")
    halves = {name: kit.split_master(weight) for name, weight in source.model.items()}

    def written(name, change):
        state = {key: change(key, slots) for key, slots in source.optimizer.state.items()}
        weights = {key: weight for key, (weight, _) in halves.items()}
        changed = evolve(source, model=weights, optimizer=evolve(source.optimizer, state=state))
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr("ckptreg_plugins.trainers.megatron.MegatronWriter.fit", lambda _, c, t: c)
            ckptreg.write(changed, tmp_path / name)
        return ckptreg.read(tmp_path / name)

    low = written("low", lambda key, slots: {**slots, "master_param": halves[key][1]})
    for name, weight in source.model.items():
        assert_same_tree(low.optimizer.masters[name].read(), weight.read())
    scaled = written(
        "fp16", lambda _, slots: {**slots, "exp_avg": slots["exp_avg"].cast("float16")}
    )
    assert "scale for it is not saved" in said(scaled, "dropped")


@pytest.mark.parametrize("form", ["legacy", "dp_reshardable"])
def test_buckets_of_remainders_give_the_exact_masters(form, jobs):
    checkpoint = ckptreg.read(jobs / "aware" / form)
    assert "low 16 bits" in said(checkpoint, "info")
    assert_same_tree(labelled(checkpoint), labelled(ckptreg.read(jobs / "aware/whole")))


@pytest.mark.parametrize("sizes", [[64], [64, 64, 64], [128, 64]])
def test_remainders_that_do_not_fit_every_parameter_are_not_guessed(sizes):
    bucket = Bucket(0, 0, 0, {"param": kit.Tensor.zeros("int16", (128,))})
    weights = {f"w{at}": kit.Tensor.zeros("bfloat16", (size,)) for at, size in enumerate(sizes)}
    with pytest.raises(UnnamedError, match="schema"):
        remainder_buckets.units([bucket], weights, {})


def test_masters_split_and_join_as_in_transformer_engine():
    """Every remainder, under halves that include zeros, the greatest numbers and odd ones."""
    highs = torch.tensor([0, 1, 0x3F80, 0x3F81, 0x7F7F, -0x8000, -0x407F, -0x81], dtype=torch.int32)
    bits = highs[:, None] << 16 | torch.arange(1 << 16, dtype=torch.int32)
    master = bits.view(torch.float32)
    halves = [half.read() for half in kit.split_master(lazy(master))]
    assert_same_tree(halves, list(split(master)))
    joined = kit.join_master(*map(lazy, halves))
    assert_same_tree([joined.read(), joined[2:5, 7:].read()], [join(*halves), master[2:5, 7:]])
    with pytest.raises(CkptregError, match="make no master"):
        kit.join_master(lazy(master), lazy(halves[1]))


def test_remainders_can_be_written_for_a_master_that_lies_on_a_tie(jobs, tmp_path):
    source, name = ckptreg.read(jobs / "aware/whole"), "decoder.final_layernorm.weight"
    master = torch.full((8,), 1 + 2**-8)
    state = {
        **source.optimizer.state,
        name: {**source.optimizer.state[name], "master": lazy(master)},
    }
    model = {**source.model, name: lazy(master.bfloat16())}
    source = evolve(source, model=model, optimizer=evolve(source.optimizer, state=state))
    source = evolve(source, comparisons=())
    ckptreg.write(source, tmp_path / "low", remainders=True, verify=True)
    back = ckptreg.read(tmp_path / "low")
    assert back.model[name].read().tolist() == [1 + 2**-7] * 8
    assert_same_tree(back.optimizer.masters[name].read(), master)
    assert not ckptreg.check(tmp_path / "low").faults

    ckptreg.write(back, tmp_path / "whole", remainders=False)
    assert_same_tree(entries(tmp_path / "whole")[f"optimizer.state.param.{name}"].read(), master)


@pytest.mark.parametrize(
    "options",
    [
        {"transformer_impl": "transformer_engine"},
        {"layout": "pp=2,ep=4"},
        {"layout": "pp=2", "stages": "1,3"},
    ],
)
def test_remainders_read_back_in_the_order_of_the_job_they_were_written_for(
    options, jobs, tmp_path
):
    source = ckptreg.read(jobs / "virtual/dist")
    ckptreg.write(source, tmp_path / "out", remainders=True, strict=True, **options)
    ours, theirs = (
        {key: value for key, value in labelled(each).items() if key.startswith("optim/")}
        for each in (ckptreg.read(tmp_path / "out"), source)
    )
    assert_same_tree(ours, theirs)
