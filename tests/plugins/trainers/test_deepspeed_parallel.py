"""Stages, experts and slices: bad input, and what needs no running job.

`deepspeed_saves` has two bf16 runs that DeepSpeed 0.20.3 saved: `pipeline` (pp=2, dp=2, with layers
0, 1, 3 and 4, of which 0 is tied to the head) and `moe` (4 experts, ep=2).
"""

import shutil
from pathlib import Path

import pytest
import torch
from attrs import evolve

import ckptreg
from ckptreg import CkptregError, toolkit as kit
from tests.plugins.trainers.test_deepspeed import edit, messages
from tests.support.compare import arange, assert_same_tree, labelled

pytestmark = pytest.mark.slow

SAVES = Path(__file__).parent / "deepspeed_saves"
EXPERT = "layer_0_expert_3_mp_rank_00_model_states.pt"
LAST_STAGE = "bf16_zero_pp_rank_1_mp_rank_01_optim_states.pt"
TIED = "tied_modules.embed.weight"


def copied(name, tmp_path):
    return shutil.copytree(SAVES / name, tmp_path / "run") / "global_step2"


def retrained(checkpoint):
    def halved(_, tensor):
        return tensor.scaled(0.5).cast(tensor.dtype)

    return kit.map_parameters(checkpoint, halved)


@pytest.mark.parametrize(
    ("name", "file"),
    [
        *(("pipeline", f"layer_0{number}-model_states.pt") for number in (0, 1, 4)),
        ("pipeline", "mp_rank_01_model_states.pt"),
        ("pipeline", LAST_STAGE),
        ("moe", EXPERT),
        ("moe", "bf16_zero_pp_rank_1_mp_rank_00_optim_states.pt"),
    ],
)
def test_a_missing_file_is_named(name, file, tmp_path):
    (copied(name, tmp_path) / file).unlink()
    with pytest.raises(kit.NotFoundError, match=file):
        ckptreg.convert(tmp_path / "run", tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("name", "files", "named"),
    [
        ("pipeline", "layer_03*", "layer_03-model_states.pt"),
        ("pipeline", LAST_STAGE, LAST_STAGE),
        ("pipeline", "*_mp_rank_01_optim*", "mp_rank_01_optim_states.pt"),
        ("pipeline", "layer_0[34]*,*mp_rank_01*", "mp_rank_01_optim_states.pt"),
        ("moe", EXPERT, EXPERT),
    ],
)
def test_files_of_another_run_are_named(name, files, named, tmp_path):
    save = copied(name, tmp_path)
    ckptreg.write(retrained(ckptreg.read(save)), tmp_path / "other")
    for pattern in files.split(","):
        for file in (tmp_path / "other/global_step2").glob(pattern):
            shutil.copy(file, save)
    with pytest.raises(kit.DamagedError, match=f"{named} is from another run"):
        ckptreg.read(save)


def test_the_stages_copies_of_a_tied_layer_are_compared(tmp_path):
    def change(tree):
        slots = tree["optimizer_state_dict"]["base_optimizer_state"]["state"][0]
        slots["exp_avg"] = kit.Tensor.zeros("float32", slots["exp_avg"].shape)

    edit(copied("pipeline", tmp_path) / LAST_STAGE.replace("rank_1", "rank_0"), change)
    report = ckptreg.convert(tmp_path / "run", tmp_path / "out")
    assert f"replicas of optim/{TIED}/exp_avg" in messages(report, "warning")


def layers(*stages):
    return {f"{n}.*": {"pp": {"only_on": at}} for n, at in zip("0134", stages, strict=True)}


@pytest.mark.parametrize(
    ("name", "layout", "options", "reason"),
    [
        ("moe", "ep=3", {}, "ep=3 does not divide the 4 experts"),
        ("moe", "pp=2", {}, "names of a PipelineModule"),
        ("moe", "ep=2", {"stage": 3}, "not under stage 3"),
        ("moe", "ep=2", {"rules": {"*": {"ep": {"only_on": 0}}}}, "consecutive blocks"),
        ("pipeline", "ep=2", {}, "needs the experts"),
        ("pipeline", "pp=3", {}, "Nothing says which of 3 stages"),
        ("pipeline", "pp=3", {"parts": "0,3,6"}, "has 2 stages"),
        ("pipeline", "pp=4", {"parts": "0,2,3,4,6"}, "Stage 1 of 4 would have nothing"),
        ("pipeline", "pp=2", {"stage": 2}, "under stage 1"),
        ("pipeline", "pp=2", {"rules": layers(0, 1, 0, 1)}, "consecutive layers"),
        ("pipeline", "pp=4", {"rules": {"*": {"pp": {"only_on": 0, "of": 6}}}}, "divide the 6"),
    ],
)
def test_a_layout_that_the_job_cannot_have_is_refused(name, layout, options, reason, tmp_path):
    with pytest.raises(kit.OptionError, match=reason):
        ckptreg.write(SAVES / name, tmp_path / "out", layout=layout, **options)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("through", ["dcp", "deepspeed-universal"])
@pytest.mark.parametrize(
    ("name", "layout", "options", "said"),
    [
        ("moe", "dp=3,ep=4", {}, "size is 12. In DeepSpeed's terms: MoE(ep_size=4)"),
        ("pipeline", "pp=3", {"rules": layers(0, 0, 1, 2)}, f"stage 2 has 4 and {TIED[:-7]}"),
    ],
)
def test_a_run_comes_back_from_another_format(name, layout, options, said, through, tmp_path):
    source = ckptreg.read(SAVES / name)
    ckptreg.write(source, tmp_path / "other", through, layout="ep=2" if name == "moe" else None)
    report = ckptreg.write(
        tmp_path / "other", tmp_path / "out", "deepspeed", layout=layout, verify=True, **options
    )
    assert said in messages(report, "info")
    back, wanted = labelled(ckptreg.read(tmp_path / "out")), labelled(source)
    assert_same_tree({key: back[key] for key in wanted}, wanted)


def test_the_number_of_a_tied_layer_is_asked_for(tmp_path):
    source = kit.rename_parameters(ckptreg.read(SAVES / "pipeline"), {"0.weight": None})
    with pytest.raises(kit.OptionError, match='tied_layers="embed:0"'):
        ckptreg.write(source, tmp_path / "out")
    ckptreg.write(source, tmp_path / "out", tied_layers="embed:0")
    assert ckptreg.read(tmp_path / "out").aliases == {"0.weight": TIED}


@pytest.mark.parametrize("layout", ["pp=2", "pp=4"])
def test_a_tied_layer_stays_on_both_ends_in_files_for_each_rank(layout, tmp_path):
    ckptreg.write(SAVES / "pipeline", tmp_path / "other", "dtensor", layout=layout)
    other = ckptreg.read(tmp_path / "other")
    assert "0.weight" not in other.optimizer.keys
    options = {"layout": layout, "tied_layers": "embed:0"}
    report = ckptreg.write(other, tmp_path / "out", "deepspeed", verify=True, **options)
    assert f"4 and {TIED[:-7]}." in messages(report, "info")
    assert not ckptreg.diff(SAVES / "pipeline", tmp_path / "out").differences

    unlike = {**other.model, "0.weight": retrained(other).model["0.weight"]}
    with pytest.raises(CkptregError, match=r"0\.weight differs from its tie"):
        ckptreg.write(evolve(other, model=unlike), tmp_path / "bad", "deepspeed", **options)


def test_a_pipelines_weights_need_no_stages(tmp_path):
    source = evolve(ckptreg.read(SAVES / "pipeline"), optimizer=None)
    ckptreg.write(source, tmp_path / "out", layout="pp=3")
    assert list(ckptreg.read(tmp_path / "out").model) == ["0.weight", *list(source.model)[2:]]


def two_optimizers(first=torch.optim.Muon, name="up", **settings):
    layer = torch.nn.Linear(4, 4)
    named = [(f"{name}.{key}", parameter) for key, parameter in layer.named_parameters()]
    optimizers = [first(named[:1], **settings), torch.optim.AdamW(named[1:])]
    layer(arange(2, 4)).sum().backward()
    for optimizer in optimizers:
        optimizer.step()
    saved = [optimizer.state_dict() for optimizer in optimizers]
    model = {key: parameter.detach() for key, parameter in named}
    return ckptreg.Checkpoint.from_state_dict({"model": model, "optimizers": saved})


@pytest.mark.parametrize(
    ("settings", "warning"),
    [
        ({}, None),
        ({"adjust_lr_fn": "match_rms_adamw"}, "ignores adjust_lr_fn=match_rms_adamw"),
        ({"name": "embed"}, "differs in embed.weight"),
        ({"first": torch.optim.SGD, "momentum": 0.9}, "DeepSpeed steps one optimizer"),
    ],
)
def test_two_optimizers_become_deepspeeds_muon_or_get_a_warning(settings, warning, tmp_path):
    report = ckptreg.write(two_optimizers(**settings), tmp_path, "deepspeed", verify=True)
    assert [warning in each for each in report.warnings] == [True] * bool(warning)
    flags = [group.get("use_muon") for group in ckptreg.read(tmp_path).optimizer.param_groups]
    assert flags == ([None, None] if "first" in settings else [True, False])


@pytest.mark.parametrize(
    ("name", "layout"),
    [("pipeline", "pp=1"), ("pipeline", "pp=2"), ("moe", "ep=1"), ("moe", "ep=2")],
)
def test_muons_matrices_are_sorted_by_shape_on_each_rank(name, layout, tmp_path):
    source = ckptreg.read(SAVES / name)
    groups = [{**group, "use_muon": True} for group in source.optimizer.param_groups]
    source = evolve(source, optimizer=evolve(source.optimizer, param_groups=groups))
    ckptreg.write(source, tmp_path, layout=layout, verify=True)
    for file in tmp_path.glob("*/mp_rank_*"):
        for group in torch.load(file, weights_only=False)["param_shapes"]:
            assert list(group.values()) == sorted(group.values(), reverse=True)


def test_fp16_moments_get_a_warning_where_they_enter_or_leave_stage_0(tmp_path):
    def warns(source, out, fmt="deepspeed", **options):
        report = ckptreg.write(source, tmp_path / out, fmt, **options)
        return "a loss scale (65536.0) that it never applied" in messages(report, "warning")

    weight = {"w": arange(2, 2).half()}
    optimizer = {"state": {"w": {"sum": arange(2, 2)}}, "param_groups": [{"params": ["w"]}]}
    source = ckptreg.Checkpoint.from_state_dict({"model": weight, "optimizer": optimizer})
    assert warns(source, "0", stage=0)
    assert warns(tmp_path / "0", "2", stage=2)
    assert warns(tmp_path / "0", "dcp", "dcp")
    assert not warns(tmp_path / "0", "same")
    assert not warns(tmp_path / "2", "1", stage=1)


def test_an_fp32_template_gets_a_short_report(tmp_path):
    source = ckptreg.read(SAVES / "moe")
    ckptreg.write(ckptreg.transforms.use_weights("master")(source), tmp_path / "like", "dcp")
    ckptreg.write(source, tmp_path / "fused", "deepspeed-universal", layout="ep=2")
    report = ckptreg.convert(tmp_path / "fused", tmp_path / "out", like=tmp_path / "like")
    assert " more are the source's master weights" in messages(report, "info")
    assert "bias_correction" not in messages(report, "dropped")


NEOX = {
    0: {"word_embeddings.weight": (arange(8, 4), 0)},
    2: {
        "attention.query_key_value.weight": (arange(12, 4), 0),
        "attention.dense.weight": (arange(4, 4), 1),
        "attention.dense.bias": (arange(4), None),
    },
    4: {"norm.weight": (arange(4), None)},
    5: {"final_linear.weight": (-arange(8, 4), 0)},
}


def save_neox(folder, config=None, **entries):
    """Two stages of two slices, laid out as GPT-NeoX's own converter reads them."""
    (folder / "configs").mkdir(parents=True)
    if config:
        (folder / "configs/model.yml").write_text(config)
    args = {"num_layers": 1, "hidden_size": 4, "num_attention_heads": 2, "model_parallel_size": 2}
    tree = {"module": None, "dp_world_size": 1, "mp_world_size": 4, "args": args, **entries}
    for rank in range(4):
        torch.save(tree, folder / f"mp_rank_0{rank}_model_states.pt")
    for number, layer in NEOX.items():
        for rank in range(2):
            own = {k: v if d is None else v.chunk(2, d)[rank] for k, (v, d) in layer.items()}
            torch.save(own, folder / f"layer_0{number}-model_0{rank}-model_states.pt")
    return folder


@pytest.mark.parametrize(("stated", "factor"), [("false", 1), ("true", 2)])
def test_neox_gets_the_names_of_transformers(stated, factor, tmp_path):
    save = save_neox(tmp_path / "run", f'{{\n  "gpt-j-residual": {stated},\n}}')
    assert ("adds the output biases" in messages(ckptreg.read(save), "warning")) == (factor == 2)
    ckptreg.write(save, tmp_path / "out", "dcp", names="hf")
    expected = {f"gpt_neox.layers.0.{name}": value for name, (value, _) in NEOX[2].items()} | {
        "gpt_neox.embed_in.weight": arange(8, 4),
        "gpt_neox.layers.0.attention.dense.bias": factor * arange(4),
        "gpt_neox.final_layer_norm.weight": arange(4),
        "embed_out.weight": -arange(8, 4),
    }
    model = ckptreg.read(tmp_path / "out").model
    assert_same_tree({name: model[name].read() for name in expected}, expected)


def test_neox_biases_are_not_guessed(tmp_path):
    with pytest.raises(kit.OptionError, match="gpt_j_residual"):
        ckptreg.write(save_neox(tmp_path / "run"), tmp_path / "out", "dcp", names="hf")


@pytest.mark.parametrize(
    ("lost", "named"), [("02-model_01*", "layer_02-model_01"), ("04*", "layer_04")]
)
def test_a_missing_file_of_neox_is_named(lost, named, tmp_path):
    for file in save_neox(tmp_path / "run").glob(f"layer_{lost}"):
        file.unlink()
    with pytest.raises(kit.NotFoundError, match=named):
        ckptreg.read(tmp_path / "run")


def test_an_unknown_module_needs_a_rule(tmp_path):
    save = save_neox(tmp_path / "run")
    for rank in range(2):
        torch.save({"odd.weight": arange(2, 2)}, save / f"layer_06-model_0{rank}-model_states.pt")
    with pytest.raises(kit.OptionError, match=r"how they split 6\.odd\.weight"):
        ckptreg.read(save)
    assert ckptreg.read(save, rules={"*.odd.*": {"tp": 1}}).model["6.odd.weight"].shape == (2, 4)


def test_a_saved_pattern_that_could_backtrack_is_refused(tmp_path):
    info = {"tp_replicated_parameter_patterns": ["(.*)*x"]}
    with pytest.raises(CkptregError, match="not a simple one"):
        ckptreg.read(save_neox(tmp_path / "run", universal_checkpoint_info=info))


def test_a_padded_vocabulary_is_cut_on_request(tmp_path):
    ckptreg.write(
        save_neox(tmp_path / "run"), tmp_path / "out", "deepspeed-universal", vocab_size=7
    )
    saved = torch.load(next(tmp_path.glob("out/*/zero/5.final_linear.weight/fp32.pt")))
    assert_same_tree(saved, {"param": -arange(8, 4)[:7], "cat_dim": 0, "vocab_tensor": True})
