"""The `deepspeed-*` corpus cases, damaged copies of them, and what the writers make of others'."""

import json
import shutil
import subprocess
import sys

import pytest
import torch
from attrs import evolve

import ckptreg
from ckptreg import Checkpoint, CkptregError, toolkit as kit
from ckptreg.tensor.source import Memory
from tests.support import judges
from tests.support.compare import arange, assert_same_tree, labelled
from tests.support.corpus import Case, cases

CASES = cases("deepspeed-")
ZERO_2, ZERO_3 = Case("deepspeed-zero2-bf16-w3"), Case("deepspeed-zero3-bf16-w3")
UNIVERSAL = Case("deepspeed-universal-from-zero2")
TARGETS = [
    ("deepspeed", "dp=1", {"stage": 2}),
    ("deepspeed", "dp=4", {"stage": 1, "parameter_alignment": True}),
    ("deepspeed", "dp=12", {"stage": 2, "round_robin_gradients": True}),
    ("deepspeed", "dp=64", {"stage": 2}),
    ("deepspeed", "dp=5", {"stage": 3, "sub_group_size": 20}),
    ("deepspeed-universal", None, {}),
]
MODEL = "mp_rank_00_model_states.pt"


def optimizer_file(rank):
    return f"bf16_zero_pp_rank_{rank}_mp_rank_00_optim_states.pt"


def assert_is_case(checkpoint, case):
    tensors = labelled(checkpoint)
    steps = [tensors.pop(key).item() for key in list(tensors) if key.endswith("/step")]
    assert_same_tree(tensors, case.expected())
    assert steps == [case.scalars["optimizer_step"]] * 16
    groups = json.loads(json.dumps(checkpoint.optimizer.param_groups))
    for group, wanted in zip(groups, case.scalars["param_groups"], strict=True):
        assert {key: group[key] for key in wanted} == wanted
    assert checkpoint.aliases == {"head.weight": "embed.weight"}
    assert checkpoint.extra["epoch"] == case.scalars["client_state"]["epoch"]
    assert checkpoint.extra["global_samples"] == case.scalars["global_samples"]


def copied(case, tmp_path):
    root = shutil.copytree(case.entry, tmp_path / "run", copy_function=shutil.copyfile)
    return next(root.glob("global_step*"))


def edit(file, change):
    tree = kit.load_torch_save(Memory(file.read_bytes()))
    change(tree)
    ckptreg.write(Checkpoint(extra=tree), file, "fsdp-full", overwrite=True)


def messages(report, kind):
    return " ".join(note.message for note in report.notes if note.kind == kind)


@pytest.mark.parametrize("case", CASES, ids=str)
def test_reads_bit_for_bit(case):
    checkpoint = case.read()
    assert checkpoint.origin.format == case.facts["format"].removesuffix("-zero")
    assert_is_case(checkpoint, case)
    scale = checkpoint.optimizer.extra["loss_scaler"]["cur_scale"]
    assert scale == case.scalars.get("loss_scale", 1)


@pytest.mark.parametrize("case", CASES, ids=str)
@pytest.mark.parametrize(("fmt", "layout", "options"), TARGETS)
@pytest.mark.slow
def test_every_stage_and_world_size_holds_it(case, fmt, layout, options, tmp_path):
    ckptreg.write(case.read(), tmp_path / "out", fmt, layout=layout, **options)
    assert_is_case(ckptreg.read(tmp_path / "out"), case)


@pytest.mark.parametrize("case", [ZERO_2, ZERO_3], ids=str)
def test_the_same_layout_gives_deepspeeds_own_partitions(case, tmp_path):
    def inner(root, rank):
        file = root / "global_step3" / optimizer_file(rank)
        tree = kit.load_torch_save(Memory(file.read_bytes()))["optimizer_state_dict"]
        return tree.get("base_optimizer_state") or tree["optimizer_state_dict"]

    ckptreg.convert(case.entry, tmp_path / "out")
    for rank in range(3):
        assert kit.trees.same(inner(tmp_path / "out", rank), inner(case.entry, rank))


@pytest.mark.parametrize("case", CASES, ids=str)
def test_a_full_file_of_it_loads_with_weights_only(case, tmp_path):
    ckptreg.convert(case.entry, tmp_path / "out.pt", dst_fmt="fsdp-full")
    tree = judges.load_full(tmp_path / "out.pt")
    assert_same_tree(tree["model_state_dict"]["pos.weight"], case.expected()["model/pos.weight"])


@pytest.mark.slow
def test_resharding_imports_no_torch(tmp_path):
    code = (
        "import sys, ckptreg; ckptreg.convert(*sys.argv[1:], layout='dp=2');"
        "assert not {'torch', 'deepspeed'} & set(sys.modules)"
    )
    for case in (ZERO_2, ZERO_3):
        subprocess.run([sys.executable, "-c", code, case.entry, tmp_path / case.name], check=True)


@pytest.mark.parametrize(
    "inside", ["", "latest", "global_step3", f"global_step3/{optimizer_file(1)}"]
)
def test_any_path_into_the_save_finds_it(inside):
    assert_is_case(ckptreg.read(ZERO_3.entry / inside), ZERO_3)


def test_tags(tmp_path):
    root = copied(ZERO_2, tmp_path).parent
    shutil.copytree(ZERO_3.entry / "global_step3", root / "best")
    assert_is_case(ckptreg.read(root), ZERO_2)
    assert_is_case(ckptreg.read(root, tag="best"), ZERO_3)
    with pytest.raises(CkptregError, match=r"names 'last'.*best, global_step3"):
        ckptreg.read(root, tag="last")
    (root / "latest").write_text("best\n")
    assert_is_case(ckptreg.read(root), ZERO_3)
    (root / "latest").unlink()
    with pytest.raises(CkptregError, match=r"several tags.*best, global_step3"):
        ckptreg.read(root)


def test_overwriting_replaces_one_tag_and_side_files_travel(tmp_path):
    root = copied(ZERO_2, tmp_path).parent
    (root / "config.json").write_text("{}")
    (root / "zero_to_fp32.py").write_text("")
    out = tmp_path / "out"
    ckptreg.write(ckptreg.read(root), out, "deepspeed", tag="old")
    ckptreg.write(ZERO_3.read(), out, "deepspeed", overwrite=True)
    ckptreg.write(ZERO_2.read(), out, "deepspeed", layout="dp=1", overwrite=True)
    assert {p.name for p in out.iterdir()} == {"latest", "old", "global_step3", "config.json"}
    assert {p.name for p in (out / "global_step3").iterdir()} == {MODEL, optimizer_file(0)}


@pytest.mark.parametrize("case", [ZERO_2, ZERO_3], ids=str)
@pytest.mark.parametrize("rank", [1, 2])
@pytest.mark.parametrize("damage", ["missing", "empty", "short", "duplicated"])
def test_a_damaged_rank_is_named(case, rank, damage, tmp_path):
    file = copied(case, tmp_path) / optimizer_file(rank)
    data = {
        "empty": b"",
        "short": file.read_bytes()[:-300],
        "duplicated": file.with_name(optimizer_file(0)).read_bytes(),
    }
    file.unlink() if damage == "missing" else file.write_bytes(data[damage])
    with pytest.raises(CkptregError, match=optimizer_file(rank)):
        ckptreg.read(tmp_path / "run")


def test_a_rank_of_another_run_or_step_is_named(tmp_path):
    file = copied(ZERO_2, tmp_path) / optimizer_file(1)
    original = file.read_bytes()
    other = kit.Tensor.from_bytes(arange(158).numpy().tobytes(), "float32", (158,))
    changes = {
        "another run": lambda rank: rank["single_partition_of_fp32_groups"].__setitem__(0, other),
        "step": lambda rank: rank["base_optimizer_state"]["state"][1].update(step=7),
        "world size": lambda rank: rank.update(partition_count=[4, 4]),
    }
    for message, change in changes.items():
        file.write_bytes(original)
        edit(file, lambda tree, change=change: change(tree["optimizer_state_dict"]))
        with pytest.raises(CkptregError, match=f"{optimizer_file(1)}.*{message}"):
            ckptreg.read(tmp_path / "run")


@pytest.mark.parametrize(
    ("change", "named"),
    [
        (lambda tree: tree.update(loader=7), "not read: loader"),
        (lambda tree: inner_of(tree).update(norms=[1.0]), "not read: norms"),
        (lambda tree: inner_of(tree)["state"].update(rates={"lr": 1}), "not read: rates"),
        (lambda tree: tree["optimizer_state_dict"].update(overflow=True), "differ in overflow"),
    ],
)
def test_an_entry_that_is_not_read_is_named(change, named, tmp_path):
    edit(copied(ZERO_2, tmp_path) / optimizer_file(1), change)
    (warning,) = ckptreg.write(tmp_path / "run", tmp_path / "out", dry_run=True).warnings
    assert named in warning


def inner_of(tree):
    return tree["optimizer_state_dict"]["base_optimizer_state"]


def test_a_universal_folder_of_no_parameter_is_named(tmp_path):
    save = copied(UNIVERSAL, tmp_path)
    assert not messages(ckptreg.read(save), "dropped")
    shutil.copytree(save / "zero/head.bias", save / "zero/ema.bias")
    assert "ema.bias" in messages(ckptreg.read(save), "dropped")


def test_buffers_that_differ_between_the_ranks_of_stage_3_are_reported(tmp_path):
    def change(tree):
        name = tree["buffer_names"][0]
        tree["module"][name] = kit.Tensor.zeros(
            tree["module"][name].dtype, tree["module"][name].shape
        )

    edit(copied(ZERO_3, tmp_path) / f"zero_pp_rank_1_{MODEL}", change)
    report = ckptreg.convert(tmp_path / "run", tmp_path / "out")
    assert "replicas of model/" in messages(report, "warning")


def test_frozen_parameters_that_the_module_leaves_out_are_read(tmp_path):
    edit(copied(ZERO_2, tmp_path) / MODEL, lambda tree: tree["module"].pop("pos.weight"))
    assert_is_case(ckptreg.read(tmp_path / "run"), ZERO_2)


@pytest.mark.parametrize(
    ("stated", "decoupled"),
    [
        ({"type": "Adam", "params": {"adam_w_mode": False}}, False),
        ({"type": "AdamW", "params": {"adam_w_mode": False}}, True),
        ({"type": "Adam"}, True),
    ],
)
def test_the_config_tells_torch_whether_a_fused_adam_decoupled(stated, decoupled, tmp_path):
    group = {"betas": (0.9, 0.95), "eps": 1e-8, "weight_decay": 0.1, "bias_correction": True}
    source = foreign(group=group)
    state = {k: {**v, "exp_avg_sq": v["exp_avg"]} for k, v in source.optimizer.state.items()}
    optimizer, extra = evolve(source.optimizer, state=state), {"ds_config": {"optimizer": stated}}
    back, _ = written(evolve(source, optimizer=optimizer, extra=extra), tmp_path)
    report = ckptreg.write(back, tmp_path / "out.pt", "fsdp-full")
    (saved,) = judges.load_full(tmp_path / "out.pt")["optimizer_state_dict"]["param_groups"]
    assert saved["decoupled_weight_decay"] is decoupled
    assert ("must use torch.optim.Adam" in messages(report, "warning")) != decoupled


def test_without_optimizer_files_only_stage_2_has_weights(tmp_path):
    for case in (ZERO_2, ZERO_3):
        for file in copied(case, tmp_path / case.name).glob("*optim_states.pt"):
            file.unlink()
    checkpoint = ckptreg.read(tmp_path / ZERO_2.name / "run")
    assert (checkpoint.optimizer, len(checkpoint.model)) == (None, 20)
    assert "only the weights" in messages(checkpoint, "warning")
    with pytest.raises(CkptregError, match="they hold the weights too"):
        ckptreg.read(tmp_path / ZERO_3.name / "run")


@pytest.mark.parametrize(
    "lost", ["head.bias/exp_avg.pt", "head.bias/fp32.pt", "optimizer_state.pt"]
)
def test_a_lost_universal_file_is_named(lost, tmp_path):
    (copied(UNIVERSAL, tmp_path) / "zero" / lost).unlink()
    with pytest.raises(CkptregError, match=lost):
        ckptreg.read(tmp_path / "run")


@pytest.mark.parametrize(
    ("file", "reason"),
    [
        ("layer_0_expert_1_mp_rank_00_model_states.pt", "no expert of the MoE layers"),
        ("layer_02-model_states.pt", "layer of a pipeline"),
        ("mp_rank_01_model_states.pt", "also has mp_rank_01"),
        ("expert_0_mp_rank_00_model_states.pt", "MoE files of its first releases"),
        ("offloaded_tensors", "NVMe"),
    ],
)
def test_a_file_of_another_kind_of_run_is_refused(file, reason, tmp_path):
    torch.save({}, copied(ZERO_2, tmp_path) / file)
    with pytest.raises(CkptregError, match=reason):
        ckptreg.read(tmp_path / "run")


def test_one_tensor_parallel_rank_alone_is_refused(tmp_path):
    edit(copied(ZERO_2, tmp_path) / MODEL, lambda tree: tree.update(mp_world_size=2))
    with pytest.raises(kit.NotFoundError, match="lacks mp_rank_01_model_states"):
        ckptreg.read(tmp_path / "run")


def foreign(dtype=torch.float32, group=(), **slots):
    """Two trained parameters and one with no state, as an FSDP job saves them."""
    model = {"a.weight": arange(3, 5) / 7, "b.weight": arange(4) / 7, "c.weight": arange(2)}
    state = {
        name: {"step": torch.tensor(9.0), "exp_avg": -model[name]}
        for name in ("a.weight", "b.weight")
    }
    state["b.weight"] |= slots
    groups = [{"lr": 0.1, "params": list(model), **dict(group)}]
    return Checkpoint.from_state_dict(
        {
            "model": {name: value.to(dtype) for name, value in model.items()},
            "optimizer": {"state": state, "param_groups": groups},
        }
    )


def written(checkpoint, tmp_path, fmt="deepspeed", **options):
    report = ckptreg.write(checkpoint, tmp_path / "out", fmt, overwrite=True, **options)
    return ckptreg.read(tmp_path / "out", fmt), report


@pytest.mark.parametrize(("fmt", "layout", "options"), TARGETS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_weights_with_no_masters_become_them(fmt, layout, options, dtype, tmp_path):
    source = foreign(dtype)
    back, report = written(source, tmp_path, fmt, layout=layout, **options)
    masters = {f"optim/{n}/master": source.model[n].read().float() for n in source.optimizer.state}
    assert_same_tree(labelled(back), labelled(source) | masters)
    assert back.extra["global_steps"] == 9
    assert "frozen, having no optimizer state: c.weight" in messages(report, "info")
    assert ("widened" in messages(report, "info")) == (dtype != torch.float32)


def test_narrowed_weights_keep_their_fp32_values_as_masters(tmp_path):
    source = foreign()
    narrow, options = [ckptreg.transforms.cast("bfloat16")], {"stage": 3}
    ckptreg.convert(
        source, tmp_path / "out", dst_fmt="deepspeed", transforms=narrow, dst_options=options
    )
    back = ckptreg.read(tmp_path / "out")
    assert_same_tree(back.optimizer.state["a.weight"]["master"].read(), arange(3, 5) / 7)
    assert_same_tree(back.model["a.weight"].read(), (arange(3, 5) / 7).bfloat16())


@pytest.mark.parametrize(("fmt", "layout", "options"), TARGETS)
def test_weights_alone_come_back_alone(fmt, layout, options, tmp_path):
    model = {
        "w": arange(3, 5, dtype=torch.bfloat16),
        "wide": arange(3, dtype=torch.float64),
        "empty": torch.zeros(0, 2),
        "flag": torch.tensor(True),
        "scalar": torch.tensor(0.5),
    }
    source = Checkpoint.from_state_dict({**model, "tied": model["w"]})
    back, _ = written(source, tmp_path, fmt, layout=layout, **options)
    assert back.optimizer is None
    assert back.aliases == {"tied": "w"}
    assert_same_tree(labelled(back), labelled(source))


def test_an_unused_parameter_starts_at_zero(tmp_path):
    back, _ = written(foreign(), tmp_path, unused="c.*")
    assert_same_tree(back.optimizer.state["c.weight"]["exp_avg"].read(), torch.zeros(2))
    assert back.optimizer.param_groups[0]["params"] == ["a.weight", "b.weight", "c.weight"]


def test_steps_that_differ_in_a_group_are_reported(tmp_path):
    back, report = written(foreign(step=torch.tensor(4.0)), tmp_path)
    assert back.optimizer.state["b.weight"]["step"].item() == 9
    assert "step counts of b.weight" in messages(report, "dropped")


def test_fused_optimizers_count_in_integers_and_torch_in_tensors(tmp_path):
    back, _ = written(foreign(group={"bias_correction": True}), tmp_path)
    (file,) = (tmp_path / "out/global_step9").glob("*optim_states.pt")
    saved = kit.load_torch_save(Memory(file.read_bytes()))["optimizer_state_dict"]
    inner = saved["base_optimizer_state"]
    assert_same_tree([inner["state"][0]["step"], inner["param_groups"][0]["step"]], [9, 9])
    assert_same_tree(back.optimizer.state["a.weight"]["step"].read(), torch.tensor(9.0))


def test_stage_3_warns_of_weights_that_are_not_their_masters(tmp_path):
    _, report = written(foreign(master=arange(4) + 1), tmp_path, stage=3)
    assert "not their masters rounded" in messages(report, "warning")


@pytest.mark.parametrize("fmt", ["deepspeed", "deepspeed-universal"])
@pytest.mark.parametrize(
    ("checkpoint", "message"),
    [
        (foreign(exp_avg=torch.zeros(1, 2)), "not each parameter's shape"),
        (foreign(other=torch.zeros(4)), "a.weight have none"),
        (foreign(torch.float64), "float64"),
        (evolve(foreign(), optimizer=foreign().optimizer.numbered()), "param_names"),
        (evolve(foreign(), extra={"module": 1}), r'drop\("extra"'),
    ],
)
def test_what_cannot_be_held_is_refused(fmt, checkpoint, message, tmp_path):
    with pytest.raises(CkptregError, match=message):
        written(checkpoint, tmp_path, fmt)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(("fmt", "said"), [("dcp", True), ("deepspeed-universal", False)])
def test_a_target_that_ignores_masters_names_the_flag_that_takes_them(fmt, said, tmp_path):
    report = ckptreg.convert(ZERO_2.entry, tmp_path / "out", dst_fmt=fmt)
    assert ('use_weights("master")' in messages(report, "info")) == said


def test_a_complex_tensor_is_taken_for_a_buffer(tmp_path):
    model = {"weight": torch.ones(4), "rotary.table": torch.ones(4, dtype=torch.complex64)}
    report = ckptreg.write(model, tmp_path, "deepspeed", layout="dp=2", stage=3)
    assert "buffers: rotary.table. For frozen parameters: nothing" in str(report.notes)
    assert ckptreg.read(tmp_path).roles["rotary.table"].kind == "buffer"
