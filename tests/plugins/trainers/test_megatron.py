"""The `megatron-*` corpus cases, altered copies of them, and what the writer makes of others'."""

import json
import shutil
import subprocess
import sys
import zlib
from unittest import mock

import pytest
import torch
from attrs import evolve

import ckptreg
from ckptreg import Checkpoint, CkptregError, toolkit as kit
from ckptreg.tensor.source import Memory
from ckptreg_plugins.formats.dcp.writer import DcpWriter
from tests.support import judges
from tests.support.compare import arange, assert_same_tree, labelled
from tests.support.corpus import Case, cases
from tests.support.fused_adam import split
from tests.support.llama import said

CASES = cases("megatron-")
LEGACY, NAMED = Case("megatron-legacy-tp2-pp2"), Case("megatron-torch-dist-tp2-pp2")
BUCKETS = Case("megatron-torch-dist-dp-reshardable-tp2-dp2")
RANK_FILE = "model_optim_rng.pt"
FINAL_NORM = "decoder.final_layernorm.weight"


def assert_is_case(checkpoint, case):
    tensors = labelled(checkpoint)
    steps = [tensors.pop(key).item() for key in list(tensors) if key.endswith("/step")]
    assert_same_tree(tensors, case.expected())
    assert steps == [case.scalars["optimizer_step"]] * len(checkpoint.optimizer.state)
    groups = json.loads(json.dumps(checkpoint.optimizer.param_groups))
    for group, wanted in zip(groups, case.scalars["param_groups"], strict=True):
        assert {key: group[key] for key in wanted} == wanted
        assert {checkpoint.model[name].ndim for name in group["params"]} == {1 + group["wd_mult"]}
    assert checkpoint.extra["iteration"] == case.scalars["iteration"]


def copied(case, tmp_path):
    root = shutil.copytree(case.entry, tmp_path / "run", copy_function=shutil.copyfile)
    return root / "iter_0000003"


def edit(file, change):
    tree = kit.load_torch_save(Memory(file.read_bytes()))
    change(tree)
    ckptreg.write(Checkpoint(extra=tree), file, "fsdp-full", overwrite=True)


@pytest.mark.parametrize("case", CASES, ids=str)
def test_reads_bit_for_bit(case):
    checkpoint = case.read()
    assert checkpoint.origin.format == "megatron"
    assert_is_case(checkpoint, case)
    assert not said(checkpoint)


@pytest.mark.parametrize("case", CASES, ids=str)
@pytest.mark.parametrize(
    "options",
    [{}, {"distributed_optimizer": False, "layout": "tp=4,pp=2"}, {"stack_layers": False}],
)
@pytest.mark.slow
def test_every_form_holds_it(case, options, tmp_path):
    ckptreg.write(case.read(), tmp_path / "out", "megatron", verify=True, strict=True, **options)
    back = ckptreg.read(tmp_path / "out")
    assert_is_case(back, case)
    assert kit.trees.same(back.extra, case.read().extra)


def test_our_keys_and_values_are_megatrons_own(tmp_path):
    ckptreg.convert(NAMED.entry, tmp_path / "out")
    ours, theirs = (
        kit.load_dcp(kit.Location.of(root / "iter_0000003")).entries
        for root in (tmp_path / "out", NAMED.entry)
    )
    assert ours.keys() == theirs.keys()
    assert kit.trees.same(ours, theirs)


@pytest.mark.parametrize("case", CASES, ids=str)
def test_it_splits_for_another_trainer_with_no_rules_given(case, tmp_path):
    checkpoint = evolve(case.read(), extra={})
    ckptreg.write(checkpoint, tmp_path / "out", "dcp", layout="tp=2", strict=True)
    model = {f"model/{k}": v for k, v in judges.load_dcp(tmp_path / "out")["model"].items()}
    assert_same_tree(model, {k: v for k, v in case.expected().items() if k.startswith("model/")})


@pytest.mark.parametrize(
    ("case", "inside"),
    [
        (NAMED, "iter_0000003"),
        (NAMED, "iter_0000003/common.pt"),
        (NAMED, "iter_0000003/__1_0.distcp"),
        (LEGACY, "latest_checkpointed_iteration.txt"),
        (LEGACY, "iter_0000003/mp_rank_01_000"),
        (LEGACY, f"iter_0000003/mp_rank_01_000/{RANK_FILE}"),
    ],
)
def test_any_path_into_the_iteration_finds_it(case, inside):
    assert_is_case(ckptreg.read(case.entry / inside), case)


def test_iterations(tmp_path):
    root = copied(NAMED, tmp_path).parent
    shutil.copytree(LEGACY.entry / "iter_0000003", root / "release")
    assert_is_case(ckptreg.read(root), NAMED)
    assert_is_case(ckptreg.read(root, iteration="release"), LEGACY)
    with pytest.raises(CkptregError, match=r"names '4'.*iter_0000003, release"):
        ckptreg.read(root, iteration=4)
    (root / "latest_checkpointed_iteration.txt").unlink()
    with pytest.raises(CkptregError, match=r"several iterations.*iter_0000003, release"):
        ckptreg.read(root)


@pytest.mark.parametrize("rank", ["mp_rank_01_000", "mp_rank_01_001"])
@pytest.mark.parametrize("damage", ["missing", "empty", "short", "duplicated", "stale"])
def test_a_damaged_legacy_rank_is_named(rank, damage, tmp_path):
    file = copied(LEGACY, tmp_path) / rank / RANK_FILE
    peer = file.parent.with_name(rank.replace("_01_", "_00_")) / RANK_FILE
    {
        "missing": lambda: shutil.rmtree(file.parent),
        "empty": lambda: file.write_bytes(b""),
        "short": lambda: file.write_bytes(file.read_bytes()[:-300]),
        "duplicated": lambda: shutil.copyfile(peer, file),
        "stale": lambda: edit(file, lambda tree: tree.update(iteration=2)),
    }[damage]()
    with pytest.raises(CkptregError, match=rank):
        ckptreg.read(tmp_path / "run")


@pytest.mark.parametrize("name", ["mp_rank_02_000", "mp_rank_00_002", "mp_rank_01"])
def test_a_legacy_rank_of_another_layout_is_named(name, tmp_path):
    save = copied(LEGACY, tmp_path)
    shutil.copytree(save / "mp_rank_01_000", save / name)
    with pytest.raises(kit.DamagedError, match=rf"{name}\b.*left from another run"):
        ckptreg.read(save)


def test_a_legacy_layout_knows_each_weights_stages(tmp_path):
    checkpoint = LEGACY.read()

    def stages(name):
        return {rank // 2 for rank in range(4) if checkpoint.layout.holds(name, rank)}

    norms = [f"decoder.layers.{layer}.input_layernorm.weight" for layer in range(4)]
    assert list(map(stages, [*norms, FINAL_NORM])) == [{0}, {0}, {1}, {1}, {1}]
    assert stages("embedding.position_embeddings.weight") == {0}
    tied = "output_layer.weight" not in checkpoint.model
    assert stages("embedding.word_embeddings.weight") == ({0, 1} if tied else {0})

    ckptreg.write(checkpoint, tmp_path / "staged", "dcp", layout="pp=2,tp=2", verify=True)
    assert_same_tree(labelled(ckptreg.read(tmp_path / "staged")), labelled(checkpoint))
    ckptreg.write(checkpoint, tmp_path / "unstaged", "dcp", layout="tp=2")
    assert "only_on" not in (tmp_path / "unstaged/ckptreg.json").read_text()


@pytest.mark.parametrize("case", CASES, ids=str)
def test_parameters_with_state_are_recorded_as_trained(case):
    checkpoint = case.read()
    assert checkpoint.roles == dict.fromkeys(checkpoint.optimizer.state, kit.Role("trained"))


def test_listing_the_formats_imports_no_reading_or_writing_code():
    program = """if True:
        import sys
        from ckptreg.cli.main import main
        assert main(["formats"]) == 0
        loaded = {m.rpartition(".")[2] for m in sys.modules if ".trainers.megatron." in m}
        assert loaded == {"folder", "options"}, loaded"""
    subprocess.run([sys.executable, "-c", program], check=True)


@pytest.mark.parametrize("lost", ["common.pt", "__2_0.distcp", ".metadata"])
def test_a_lost_torch_dist_file_is_named(lost, tmp_path):
    (copied(NAMED, tmp_path) / lost).unlink()
    with pytest.raises(CkptregError, match=lost):
        ckptreg.read(tmp_path / "run")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda tree: tree.update(model={"language_model": {}}), "before Megatron-Core"),
        (lambda tree: tree.update(checkpoint_version=1.0), "checkpoint_version 1.0"),
        (
            lambda tree: tree["args"].state.update(num_experts=2, expert_tensor_parallel_size=4),
            "do not tell its ranks apart",
        ),
    ],
)
def test_legacy_variants_are_refused_by_name(change, message, tmp_path):
    edit(copied(LEGACY, tmp_path) / "mp_rank_00_000" / RANK_FILE, change)
    with pytest.raises(kit.UnsupportedError, match=message):
        ckptreg.read(tmp_path / "run")


def test_torch_dist_variants_are_refused_by_name(tmp_path):
    save = copied(NAMED, tmp_path)
    edit(save / "common.pt", lambda t: t["content_metadata"].update(singleton_local_shards=True))
    with pytest.raises(kit.UnsupportedError, match="singleton_local_shards"):
        ckptreg.read(save)
    (save / "metadata.json").write_text('{"sharded_backend": "zarr"}')
    with pytest.raises(kit.UnsupportedError, match="zarr"):
        ckptreg.read(save)


def test_a_module_with_no_known_split_is_named_and_takes_a_rule(tmp_path):
    for file in copied(LEGACY, tmp_path).glob(f"*_001/{RANK_FILE}"):
        edit(
            file, lambda tree: tree["model"].update({"value_head.w": tree["model"][FINAL_NORM][:3]})
        )
    with pytest.raises(CkptregError, match=r"value_head\.w"):
        ckptreg.read(tmp_path / "run")
    checkpoint = ckptreg.read(tmp_path / "run", rules={"value_head.*": {"tp": 0}})
    assert checkpoint.model["value_head.w"].shape == (6,)


def test_virtual_stages_go_round_the_pipeline(tmp_path):
    def in_two_chunks(tree):
        model = tree.pop("model")
        second = {
            k.replace("layers.1.", "layers.0."): v for k, v in model.items() if "layers.1." in k
        }
        tree.update(model0={k: v for k, v in model.items() if "layers.1." not in k}, model1=second)

    for file in copied(LEGACY, tmp_path).glob(f"*/{RANK_FILE}"):
        edit(file, in_two_chunks)
    model, name = ckptreg.read(tmp_path / "run").model, "decoder.layers.{}.mlp.linear_fc1.weight"
    for layer, was in enumerate([0, 2, 1, 3]):
        assert_same_tree(
            model[name.format(layer)].read(), LEGACY.expected()[f"model/{name.format(was)}"]
        )


def spoiled(tmp_path, weight):
    """The buckets' case, with other bits in one weight."""
    save = copied(BUCKETS, tmp_path)
    bits = BUCKETS.read().model[weight].tobytes()
    (file,) = [file for file in save.glob("*.distcp") if bits in file.read_bytes()]
    old, new = (zlib.crc32(data).to_bytes(4, "little") for data in (bits, bytes(len(bits))))
    file.write_bytes(file.read_bytes().replace(bits, bytes(len(bits))).replace(old, new))
    return save


def test_buckets_that_cannot_be_proved_are_left_out_or_named_by_a_schema(tmp_path):
    save = spoiled(tmp_path, FINAL_NORM)
    checkpoint = ckptreg.read(save)
    assert (checkpoint.optimizer, len(checkpoint.model)) == (None, 15)
    assert "element 0 of dp_group_idx_0.gbuf_idx_0.bucket_idx_0" in said(checkpoint, "dropped")

    def local(name, shape):
        dim = None if len(shape) == 1 else int("linear_proj" in name or "linear_fc2" in name)
        return [name, [size // 2 if index == dim else size for index, size in enumerate(shape)]]

    params = [
        local(k, v.shape) for k, v in reversed(checkpoint.model.items()) if "position" not in k
    ]
    schema = {f"dp_group_idx_{m}.gbuf_idx_0.bucket_idx_0": {"params": params} for m in (0, 1)}
    state = {k: v for k, v in labelled(ckptreg.read(save, schema=schema)).items() if "optim/" in k}
    for key, expected in BUCKETS.expected().items():
        if key.startswith("optim/"):
            assert_same_tree(state[key], expected)
    for stored in torch.int16, torch.float32:
        low = precision_aware(tmp_path / str(stored), stored, {}, BUCKETS)
        assert ckptreg.read(low).optimizer is None  # a frozen parameter leaves the sizes open
        master = ckptreg.read(low, schema=schema).optimizer.masters[FINAL_NORM]
        assert_same_tree(master.read(), BUCKETS.expected()[f"optim/{FINAL_NORM}/master"])
    del params[-1]
    with pytest.raises(CkptregError, match="does not fit"):
        ckptreg.read(save, schema=schema)


def test_state_that_fits_two_parameters_is_not_guessed(tmp_path):
    """A frozen bias with the values of a trained one, next to it."""

    def add_twin(tree):
        tree["model"]["decoder.twin_layernorm.bias"] = tree["model"]["decoder.final_layernorm.bias"]

    for file in copied(LEGACY, tmp_path).glob(f"*_001/{RANK_FILE}"):
        edit(file, add_twin)
    checkpoint = ckptreg.read(tmp_path / "run")
    assert checkpoint.optimizer is None
    assert "fits both decoder.final_layernorm.bias and decoder.twin" in said(checkpoint, "dropped")


def foreign(**slots):
    """Another trainer's model, with a tie, a frozen weight, and a bias that decays."""
    model = {"a.weight": arange(3, 5), "a.bias": arange(3), "frozen": arange(2)}
    state = {k: {"step": torch.tensor(9.0), "exp_avg": -model[k]} for k in ("a.weight", "a.bias")}
    state["a.bias"] |= slots
    groups = [{"lr": 0.1, "weight_decay": 0.2, "params": list(state)}]
    return Checkpoint.from_state_dict(
        {
            "model": {**model, "b.weight": model["a.weight"]},
            "optimizer": {"state": state, "param_groups": groups},
            "lr_scheduler": {"last_epoch": 9},
            "args": {"seed": 1},
        }
    )


def test_another_trainers_checkpoint_comes_back_with_masters(tmp_path):
    source = foreign()
    report = ckptreg.write(source, tmp_path / "out", "megatron", consumed_samples=72, verify=True)
    assert "hyperparameters of a.bias" in said(report, "warning")
    back = ckptreg.read(tmp_path / "out")
    masters = {f"optim/{k}/master": source.model[k].read() for k in source.optimizer.state}
    assert_same_tree(labelled(back), labelled(source) | masters)
    assert back.aliases == {"b.weight": "a.weight"}
    assert back.optimizer.param_groups == source.optimizer.param_groups
    assert back.extra.items() >= source.extra.items()

    common = judges.load_full(tmp_path / "out/iter_0000009/common.pt")
    assert common.keys().isdisjoint(source.extra)  # Megatron would take them for its own
    assert common["opt_param_scheduler"]["num_steps"] == 72


@pytest.mark.parametrize(
    ("extra", "group", "options", "step", "kind"),
    [
        ({"train": {"global_step": 11}, "scheduler": {"last_epoch": 11}}, {}, {}, 11, "warning"),
        ({}, {"initial_lr": 0.2}, {}, 9, "warning"),
        ({"step": 10}, {}, {}, 10, "info"),
        ({"scheduler": {"last_epoch": 9}}, {}, {"consumed_samples": 0}, 9, None),
        ({"step": 40, "global_steps": 10, "global_samples": 80}, {}, {}, 10, None),
    ],
)
def test_the_step_crosses_and_a_warm_up_that_restarts_is_named(
    extra, group, options, step, kind, tmp_path
):
    optimizer = foreign().optimizer
    groups = [{**optimizer.param_groups[0], **group}]
    source = evolve(foreign(), extra=extra, optimizer=evolve(optimizer, param_groups=groups))
    report = ckptreg.write(source, tmp_path / "out", "megatron", **options)
    assert (tmp_path / "out/latest_checkpointed_iteration.txt").read_text() == str(step)
    assert [n.kind for n in report.notes if "warm-up" in n.message] == ([kind] if kind else [])


def test_a_second_conversion_can_still_place_the_schedule(tmp_path):
    ckptreg.write(foreign(), tmp_path / "a", "megatron")
    assert "warm-up" in said(ckptreg.write(tmp_path / "a", tmp_path / "b"), "warning")
    ckptreg.write(tmp_path / "b", tmp_path / "c", consumed_samples=72)
    assert "warm-up" not in said(ckptreg.write(tmp_path / "c", tmp_path / "d"), "warning")
    assert ckptreg.read(tmp_path / "d").extra["opt_param_scheduler"]["num_steps"] == 72


def test_an_mlp_that_tp_does_not_divide(tmp_path):
    """Only an output that is split by tp is the worse for it."""
    source, problem = BUCKETS.read(), "tp=4 does not divide the MLP width of 10"
    report = ckptreg.write(source, tmp_path / "out", layout="tp=4", strict=True, dry_run=True)
    assert problem in said(report, "info")
    for form in {"sharding": "dp_reshardable"}, {"ckpt_format": "fsdp_dtensor"}:
        with pytest.raises(kit.OptionError, match=problem):
            ckptreg.write(source, tmp_path / "out", layout="tp=4", **form)


def test_unlike_layers_are_not_stacked(tmp_path):
    source, name = NAMED.read(), "decoder.layers.1.self_attention.linear_qkv.bias"
    source = evolve(
        source, model={k: v for k, v in source.model.items() if k != name}, optimizer=None
    )
    with pytest.raises(CkptregError, match="in some layers"):
        ckptreg.write(source, tmp_path / "out", "megatron", stack_layers=True)
    ckptreg.write(source, tmp_path / "out", "megatron")
    assert_same_tree(labelled(ckptreg.read(tmp_path / "out")), labelled(source))
    common = kit.load_torch_save(kit.Location.of(tmp_path / "out/release/common.pt").open())
    assert common["content_metadata"]["non_homogeneous_layers"]


@pytest.mark.parametrize(
    ("checkpoint", "message"),
    [
        (foreign(row_var=torch.zeros(1, 2)), "row_var of a.bias"),
        (evolve(foreign(), optimizer=foreign().optimizer.numbered()), "param_names"),
        (
            Checkpoint.from_state_dict({"decoder.layers.fc.weight": arange(2, 2)}),
            "transforms.rename",
        ),
    ],
)
def test_what_cannot_be_held_is_refused(checkpoint, message, tmp_path):
    with pytest.raises(CkptregError, match=message):
        ckptreg.write(checkpoint, tmp_path / "out", "megatron")


def test_a_model_that_only_has_llamas_tensors_is_not_exported_as_one(tmp_path):
    source = NAMED.read()
    for transforms in [], [ckptreg.transforms.exclude("*position*")]:
        with pytest.raises(CkptregError, match=r"no Llama.*position_embedding_type learned_abs"):
            ckptreg.write(source, tmp_path / "out", "hf", transforms=transforms)
    source.extra["args"].state["layernorm_zero_centered_gamma"] = True
    with pytest.raises(CkptregError, match=r"no Llama.*zero_centered_gamma"):
        ckptreg.write(source, tmp_path / "other", "hf")


def precision_aware(tmp_path, stored, args, case=NAMED):
    """A case as that optimizer saves it, with remainders of the dtype `stored`."""
    save = copied(case, tmp_path)
    entries = dict(kit.load_dcp(kit.Location.of(case.entry / save.name)).entries)
    for key in [key for key in entries if "param" in key.split(".")]:
        remainder = split(entries[key].read())[1].to(stored)
        entries[key] = Checkpoint.from_state_dict({"x": remainder}).model["x"]
    for file in save.glob("*.distcp"):
        file.unlink()
    files = kit.plan_dcp(kit.DcpContents(entries, world_size=4))
    with mock.patch.object(DcpWriter, "plan", return_value=kit.Plan(files)):  # its own nests keys
        ckptreg.write(Checkpoint(), tmp_path / "dcp", "dcp")
    for file in files:
        shutil.copyfile(tmp_path / "dcp" / file.name, save / file.name)
    if args:
        edit(save / "common.pt", lambda tree: tree["args"].state.update(args))
    return save


@pytest.mark.parametrize(
    ("stored", "args"),
    [
        (torch.float32, {"use_precision_aware_optimizer": True}),
        (torch.float32, {}),
        (torch.int16, {"use_precision_aware_optimizer": True}),
    ],
)
@pytest.mark.slow
def test_masters_are_rebuilt_from_remainders(stored, args, tmp_path):
    save, expected = precision_aware(tmp_path, stored, args), NAMED.expected()
    assert_is_case(ckptreg.read(save), NAMED)

    ckptreg.write(save, tmp_path / "out", "deepspeed")
    for name, slots in ckptreg.read(tmp_path / "out").optimizer.state.items():
        assert_same_tree(slots["master"].read(), expected[f"optim/{name}/master"])
        assert_same_tree(slots["exp_avg"].read(), expected[f"optim/{name}/exp_avg"])

    ckptreg.write(save, tmp_path / "buckets", strict=True, verify=True)
    common = kit.load_torch_save(
        kit.Location.of(tmp_path / "buckets" / save.name / "common.pt").open()
    )
    assert common["content_metadata"]["distrib_optim_sharding_type"] == "dp_reshardable"
    assert_is_case(ckptreg.read(tmp_path / "buckets"), NAMED)

    report = ckptreg.write(save, tmp_path / "again", sharding="fully_reshardable", verify=True)
    assert "only from dp_reshardable" in said(report, "warning")
    key = f"optimizer.state.param.{FINAL_NORM}"
    saved = kit.load_dcp(kit.Location.of(tmp_path / "again" / save.name)).entries[key]
    assert_same_tree(saved.read(), split(expected[f"optim/{FINAL_NORM}/master"])[1].float())


def test_whole_masters_of_the_precision_aware_optimizer_are_masters(tmp_path):
    save = copied(NAMED, tmp_path)
    edit(save / "common.pt", lambda t: t["args"].state.update(use_precision_aware_optimizer=True))
    assert_is_case(ckptreg.read(save), NAMED)


@pytest.mark.parametrize(
    ("case", "file", "change", "named"),
    [
        (NAMED, "common.pt", lambda tree: tree.update(model={"counter": 3}), "model.counter"),
        (NAMED, "common.pt", lambda tree: tree["optimizer"].update(norms=[1.0]), "norms"),
        (NAMED, "common.pt", lambda tree: tree["optimizer"]["optimizer"].update(k=1), ": k."),
        (LEGACY, f"mp_rank_01_001/{RANK_FILE}", lambda tree: tree.update(loader=7), "loader"),
        (LEGACY, f"mp_rank_01_001/{RANK_FILE}", lambda t: t["optimizer"].update(k=1), ": k."),
    ],
)
def test_an_entry_that_is_not_read_is_named(case, file, change, named, tmp_path):
    edit(copied(case, tmp_path) / file, change)
    (warning,) = ckptreg.write(tmp_path / "run", tmp_path / "out", dry_run=True).warnings
    assert named in warning


def test_groups_whose_members_cannot_be_told_are_reported_and_kept(tmp_path):
    def add_group(tree):
        groups = tree["optimizer"]["optimizer"]["param_groups"]
        groups.append({**groups[0], "lr_mult": 0.1})

    edit(copied(NAMED, tmp_path) / "common.pt", add_group)
    report = ckptreg.convert(tmp_path / "run", tmp_path / "out")
    assert "several fit" in said(report, "warning")
    common = kit.load_torch_save(kit.Location.of(tmp_path / "out/iter_0000003/common.pt").open())
    assert [g["lr_mult"] for g in common["optimizer"]["optimizer"]["param_groups"]] == [1, 1, 0.1]
