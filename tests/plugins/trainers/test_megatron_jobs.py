"""What Megatron 0.14 and 0.21 saved, and what the writer prepares for each kind of job.

The archive has four saves of a mixture of experts from two CPU ranks, with the local layer spec.
Each one's expected tensors come from a save of the same state in another form. Megatron 0.14 fails
in its own checks while it saves `fully_sharded_bucket_space`, so those were switched off.
"""

import re
import tarfile
from argparse import Namespace
from fractions import Fraction
from pathlib import Path

import pytest
import torch
from attrs import evolve
from safetensors.torch import load_file

import ckptreg
from ckptreg import Checkpoint, CkptregError, toolkit as kit
from ckptreg_plugins.trainers.megatron.buckets import Bucket, named_state
from ckptreg_plugins.trainers.megatron.names import EMBEDDING, HEAD
from tests.support.compare import assert_same_tree, labelled
from tests.support.llama import said

pytestmark = pytest.mark.slow

SAVES = ["0.14-model-space", "0.14-bucket-space", "0.21-muon", "0.21-layer-wise-muon"]


@pytest.fixture(scope="module")
def saves(tmp_path_factory):
    folder = tmp_path_factory.mktemp("saves")
    with tarfile.open(Path(__file__).with_name("megatron_saves.tar.xz")) as archive:
        archive.extractall(folder, filter="data")
    return folder


@pytest.fixture
def source(saves):
    """Two layers, two heads and two experts, trained under ep=2."""
    return ckptreg.read(saves / "0.14-bucket-space/run")


def with_args(checkpoint, **changes):
    args = checkpoint.extra["args"]
    args = evolve(args, state={**args.attributes, **changes})
    return evolve(checkpoint, extra={**checkpoint.extra, "args": args})


def written(checkpoint, folder, **options):
    """The report, the common dict as Megatron's unpickler gives it, and the DCP's entries."""
    report = ckptreg.write(checkpoint, folder, "megatron", verify=True, overwrite=True, **options)
    (save,) = (path for path in folder.iterdir() if path.is_dir())
    with torch.serialization.safe_globals([Namespace]):
        common = torch.load(save / "common.pt", weights_only=True)
    return report, common, kit.load_dcp(kit.Location.of(save)).entries


def lazy(tensor):
    return Checkpoint.from_state_dict({"x": tensor}).model["x"]


@pytest.mark.parametrize("name", SAVES)
def test_reads_and_rewrites_each_version(name, saves, tmp_path):
    expected = load_file(saves / name / "expected.safetensors")
    assert_same_tree(dict(sorted(labelled(ckptreg.read(saves / name / "run")).items())), expected)
    ckptreg.convert(saves / name / "run", tmp_path / "out", layout="pp=2", strict=True)
    assert_same_tree(dict(sorted(labelled(ckptreg.read(tmp_path / "out")).items())), expected)


@pytest.mark.parametrize(
    ("name", "layout", "chain"),
    [
        ("0.21-muon", "ep=2", [["muon"], ["muon experts"], ["adam", "adam"]]),
        ("0.21-muon", "dp=2", [["muon"], ["adam", "adam"]]),
        ("0.21-layer-wise-muon", "ep=2", [["muon", "muon experts"], ["adam", "adam"]]),
    ],
)
def test_muon_is_chained_as_the_job_has_it(name, layout, chain, saves, tmp_path):
    _, common, _ = written(saves / name / "run", tmp_path / "out", layout=layout)
    links = [link["optimizer"]["param_groups"] for link in common["optimizer"].values()]
    kinds = [
        [g.get("optimizer", "muon") + " experts" * g["is_expert_parallel"] for g in k]
        for k in links
    ]
    assert kinds == chain


@pytest.mark.parametrize(
    "sharding", ["fully_sharded_model_space", "dp_reshardable", "dp_zero_gather_scatter"]
)
def test_each_form_that_is_written_reads_back(sharding, source, tmp_path):
    written(source, tmp_path / "out", layout="pp=2,ep=2,tp=2", sharding=sharding)
    assert_same_tree(labelled(ckptreg.read(tmp_path / "out")), labelled(source))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"layout": "pp=3"}, "pp=3 does not divide the model's 2 layers"),
        ({"layout": "ep=4"}, "ep=4 does not divide the model's 2 experts"),
        ({"layout": "tp=4"}, "tp=4 does not divide the model's 2 attention heads"),
        ({"layout": "pp=2", "stages": "1,2"}, "2 stages with 3 layers"),
        ({"layout": "pp=2", "rules": {"*.layers.0.*": {"pp": {"only_on": 0}}}}, "layers.1.* on 2"),
        ({"sharding": "dp_reshardable", "distributed_optimizer": False}, "distributed Adam alone"),
    ],
)
def test_a_layout_that_does_not_fit_is_refused(options, message, source, tmp_path):
    with pytest.raises(CkptregError, match=message):
        ckptreg.write(source, tmp_path / "out", "megatron", **options)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("args", "options", "flags"),
    [
        ({}, {"layout": "pp=2,ep=2,tp=2,dp=8"}, "size of 64 .* data-parallel size is then 16"),
        ({}, {"layout": "pp=3", "stages": [1, 1, 0]}, r"-layout 'Et\*1\|t\*1\|L'"),
        (
            {"pipeline_model_parallel_layout": "E|(t|)*2,L"},
            {"layout": "pp=2"},
            r"'E\|t\*1\|t\*1\|L'",
        ),
        ({"decoder_last_pipeline_num_layers": 0}, {"layout": "pp=2"}, r"'Et\*2\|L'"),
    ],
)
def test_the_report_gives_megatrons_flags(args, options, flags, source, tmp_path):
    source = with_args(source, pipeline_model_parallel_size=2, **args)
    report = ckptreg.write(source, tmp_path / "out", "megatron", dry_run=True, **options)
    assert re.search(flags, said(report, "info"))


def test_a_layout_without_ep_joins_the_experts_optimizer_and_says_so(source, tmp_path):
    assert written(source, tmp_path / "out")[1]["optimizer"].keys() == {0, 1}
    report, common, _ = written(source, tmp_path / "out", layout="tp=2", strict=True)
    assert "param_groups" in common["optimizer"]["optimizer"]
    assert "add ep=N" in said(report, "info")


def test_the_last_stages_copy_of_a_tied_embedding_must_be_equal(source, tmp_path):
    source = with_args(evolve(source, optimizer=None), untie_embeddings_and_output_weights=False)
    with pytest.raises(CkptregError, match="the two differ"):
        ckptreg.write(source, tmp_path / "out", "megatron", layout="pp=2")
    copy = {HEAD: lazy(source.model[EMBEDDING].read())}
    entries = written(evolve(source, model=source.model | copy), tmp_path / "out", layout="pp=2")[2]
    assert EMBEDDING in entries
    assert HEAD not in entries


def test_a_list_of_expert_layers_unstacks_the_keys(source, tmp_path):
    entries = written(with_args(source, moe_layer_freq=[1, 1]), tmp_path / "out")[2]
    assert "decoder.layers.1.mlp.router.weight" in entries


@pytest.mark.parametrize(
    ("layout", "is_kept"), [("ep=2", True), ("dp=2", False), ("ep=2,dp=2", False)]
)
def test_random_states_are_asked_for_only_where_they_fit(layout, is_kept, source, tmp_path):
    states = {f"shard_0.0.{rank}_1.1.2": [{"seed": rank}] for rank in range(2)}
    source = evolve(source, extra={**source.extra, "rng_state": states})
    common = written(source, tmp_path / "out", layout=layout)[1]
    assert getattr(common["args"], "no_save_rng", False) != is_kept
    assert kit.trees.same(ckptreg.read(tmp_path / "out").extra["args"], source.extra["args"])


def test_the_args_stay_as_they_are_where_megatron_notices_the_new_layout(source, tmp_path):
    source = evolve(source, extra={**source.extra, "rng_state": {"shard_0.0_1.1": [{"seed": 1}]}})
    common = written(source, tmp_path / "out", layout="tp=2,ep=2")[1]
    assert not hasattr(common["args"], "no_save_rng")
    assert common["ckptreg"]["version"] == 1


def test_another_trainers_state_gets_what_each_version_looks_up(source, tmp_path):
    group = {"lr": 0.1, "betas": (0.9, 0.99), "eps": 1e-8, "params": list(source.optimizer.state)}
    extra = Checkpoint.from_state_dict(
        {"model": {"x": torch.ones(1)}, "share": Fraction(1, 3)}
    ).extra
    optimizer = kit.Optimizer(source.optimizer.state, [group])
    foreign = Checkpoint(source.model, optimizer=optimizer, extra=extra)
    report, common, _ = written(foreign, tmp_path / "out")
    assert "args" not in common
    assert re.search(r"0\.16 or later.*max_lr", said(report, "info"), re.S)
    assert kit.trees.same(ckptreg.read(tmp_path / "out").extra["share"], extra["share"])

    options = {"max_lr": 0.2, "min_lr": 0.0, "config": {"num_attention_heads": 2}}
    common = written(foreign, tmp_path / "out", consumed_samples=72, layout="tp=2", **options)[1]
    sizes = {"num_layers": 2, "hidden_size": 8, "num_attention_heads": 2}
    wanted = {**sizes, "consumed_train_samples": 72, "tensor_model_parallel_size": 2}
    assert vars(common["args"]).items() >= wanted.items()
    groups = common["optimizer"]["optimizer"]["param_groups"]
    assert [(g["max_lr"], g["min_lr"]) for g in groups] == [(0.2, 0.0)] * 2


def test_transformer_engines_job_gets_its_fp8_state_and_no_common_step(source, tmp_path):
    name = "decoder.layers.1.mlp.experts.local_experts.0.linear_fc1._extra_state"
    source = evolve(source, module_state={name: lazy(torch.arange(5, dtype=torch.uint8))})
    options = {"distributed_optimizer": False, "transformer_impl": "transformer_engine"}
    _, common, entries = written(source, tmp_path / "out", layout="pp=2", **options)
    assert common["optimizer"]["optimizer"]["state"] == {}
    (state,) = entries["decoder.layers.mlp.experts.experts.linear_fc1._extra_state/shard_1.0_2.2"]
    assert state.tobytes() == bytes(range(5))
    assert "decoder.layers.pre_mlp_layernorm._extra_state/shard_0_2" in entries
    assert written(tmp_path / "out", tmp_path / "again")[1]["optimizer"]["optimizer"]["state"] == {}
    common = written(tmp_path / "out", tmp_path / "again", torch_adam=True)[1]
    assert common["optimizer"]["optimizer"]["state"]["common_step"] == 2


def test_transformer_engines_grouped_experts_in_an_fp8_buffer():
    """Its modules list every expert's first matrix, and then every expert's second."""
    torch.manual_seed(0)
    stem = "decoder.layers.0.mlp.experts.local_experts"
    masters = {f"{stem}.{n}.linear_fc{k}.weight": torch.randn(8, 8) for k in (1, 2) for n in (0, 1)}
    flat = torch.cat([master.flatten() for master in reversed(masters.values())])
    slots = {"param": lazy(flat), "exp_avg": lazy(-flat)}
    bucket = Bucket(0, 0, 0, slots, dtype="(torch.uint8, torch.float32)", for_experts=True)
    model = {k: lazy(v.to(torch.float8_e4m3fn).bfloat16()) for k, v in masters.items()}
    state, checks = named_state([bucket], model, kit.Layout(), {}, None)
    assert not checks
    assert_same_tree({name: -state[name]["exp_avg"].read() for name in masters}, masters)
