"""What the writers make, as torch loads it in one process. tests/interop has real ranks."""

import json
import shutil

import pytest
import torch

import ckptreg
from ckptreg import toolkit as kit
from tests.support.compare import arange, assert_same_tree, labelled
from tests.support.corpus import Case


def write(state, folder, fmt="dtensor", **options):
    return ckptreg.write(ckptreg.Checkpoint.from_state_dict(state), folder, fmt, **options)


def load(folder, part="model"):
    files = sorted(folder.glob(f"{part}_*"), key=lambda file: int(file.stem.rpartition("_")[2]))
    return [torch.load(file, weights_only=False) for file in files]


def test_four_ranks_to_three_leave_the_next_adam_step_unchanged(saved, tmp_path):
    ckptreg.convert(saved / "adam", tmp_path, layout="dp=3")
    extras, stepped = load(tmp_path, "extra_state"), []
    parts = zip(load(tmp_path), load(tmp_path, "optim"), arange(5, 2).sin().chunk(3), strict=True)
    for model, state, gradient in parts:
        weight = torch.nn.Parameter(model["w"].to_local().clone())
        for slot in ("exp_avg", "exp_avg_sq"):
            state["state"][0][slot] = state["state"][0][slot].to_local()
        optimizer = torch.optim.Adam([weight])
        optimizer.load_state_dict(state)
        weight.grad = gradient
        optimizer.step()
        stepped.append(weight.detach())
    assert [len(rows) for rows in stepped] == [2, 2, 1]
    assert torch.equal(torch.cat(stepped), ckptreg.read(saved / "adam-later").model["w"].read())
    assert [extra["seed"] for extra in extras] == [0, 0, 0]
    assert torch.equal(torch.cat([extra["ema"]["w"].to_local() for extra in extras]), -arange(5, 2))


def test_mixed_meshes_stay_as_they_were(saved, tmp_path):
    ckptreg.convert(saved / "meshes", tmp_path, strict=True)
    for file in (saved / "meshes").iterdir():
        ours, theirs = (torch.load(f, weights_only=False) for f in (tmp_path / file.name, file))
        for name, tensor in theirs.items():
            assert (ours[name].device_mesh, ours[name].placements) == (
                tensor.device_mesh,
                tensor.placements,
            )
            assert torch.equal(ours[name].to_local(), tensor.to_local())


@pytest.mark.parametrize(
    ("fmt", "count"), [("dtensor", 12), ("sharded-tensor", 12), ("dtensor", 2000)]
)
@pytest.mark.slow
def test_many_files_in_whatever_order_they_are_listed(fmt, count, tmp_path):
    write({"w": arange(2 * count)}, tmp_path, fmt, layout=f"dp={count}", fsync=False)
    assert len(list(tmp_path.glob("model_*"))) == count
    assert torch.equal(ckptreg.read(tmp_path).model["w"].read(), arange(2 * count))


@pytest.mark.parametrize("fmt", ["dtensor", "sharded-tensor"])
@pytest.mark.parametrize(("layout", "first"), [("tp=2", [0, 1, 4, 5]), ("dp=2,tp=2", [0, 1])])
def test_fused_sections(fmt, layout, first, tmp_path):
    rules = {"w": {"tp": {"dim": 0, "sections": 2}}}
    write({"w": arange(8)}, tmp_path, fmt, layout=layout, rules=rules)
    (tmp_path / "ckptreg.json").unlink()
    tensor = ckptreg.read(tmp_path).model["w"]
    assert torch.equal(tensor.read(), arange(8))
    assert [v for s in tensor.shards if s.rank == 0 for v in s.data.read().tolist()] == first


def test_unequal_sections_have_no_placement(tmp_path):
    rules = {"qkv": {"tp": {"dim": 0, "sections": [2, 1, 1]}}}
    with pytest.raises(kit.UnsupportedError, match="qkv in unequal sections"):
        write({"qkv": arange(8)}, tmp_path, layout="tp=2", rules=rules)


@pytest.mark.parametrize(
    ("options", "plain"),
    [
        ({}, {"bn.running_mean", "count"}),
        ({"buffers": "count,gamma"}, {"count", "gamma"}),
        ({"rules": {"gamma": {"mesh": []}, "bn.*": {"mesh": ["dp"]}}}, {"count", "gamma"}),
    ],
)
def test_buffers_stay_plain(options, plain, tmp_path):
    state = {"bn.weight": arange(4), "bn.running_mean": arange(4), "gamma": arange(4)}
    write(state | {"count": torch.tensor([3])}, tmp_path, layout="dp=2", **options)
    assert {k for k, tensor in load(tmp_path)[1].items() if type(tensor) is torch.Tensor} == plain


def test_a_slot_of_another_shape_stays_whole(tmp_path):
    optimizer = {"state": {"w": {"row_var": arange(4, 1)}}, "param_groups": [{"params": ["w"]}]}
    write({"model": {"w": arange(4, 3)}, "optimizer": optimizer}, tmp_path, layout="dp=2")
    slot = load(tmp_path, "optim")[1]["state"]["w"]["row_var"]
    assert torch.equal(slot.to_local(), arange(4, 1))


def test_device_and_names_can_be_given_and_are_then_the_sources(tmp_path):
    options = {"device_type": "cuda", "mesh_dim_names": "a.fsdp"}
    write({"w": arange(4)}, tmp_path / "one", layout="dp=2", **options)
    ckptreg.convert(tmp_path / "one", tmp_path / "two", layout="dp=3")
    mesh = load(tmp_path / "two")[2]["w"].device_mesh
    assert (mesh.device_type, mesh.mesh_dim_names) == ("cuda", ("a.fsdp",))


def test_a_flat_weight_and_bias_over_five_ranks(tmp_path):
    state = {"weight": arange(3, 3), "bias": arange(3) + 9}
    schema = {"_flat_param": {"params": [["weight", [3, 3]], ["bias", [3]]]}}
    write(state, tmp_path, "sharded-tensor", layout="dp=5", schema=schema, local_state_dict=True)
    assert torch.equal(ckptreg.read(tmp_path).model["_flat_param"].read(), arange(12))
    assert_same_tree(ckptreg.read(tmp_path, schema=schema).to_state_dict(), state)


def test_verls_huggingface_folder_is_side_files(tmp_path):
    source = shutil.copytree(Case("ranks-dtensor-fsdp2").entry, tmp_path / "in")
    (source / "huggingface").mkdir()
    (source / "huggingface" / "config.json").write_text("{}")
    ckptreg.convert(source, tmp_path / "dcp", dst_fmt="dcp")
    assert {file.name for file in (tmp_path / "dcp").glob("*config.json")} == {"config.json"}
    ckptreg.convert(tmp_path / "dcp", tmp_path / "out", dst_fmt="dtensor", layout="dp=2")
    assert (tmp_path / "out" / "huggingface" / "config.json").read_text() == "{}"


def test_overwriting_leaves_no_file_of_the_old_world_size(tmp_path):
    case = Case("ranks-shardedtensor")
    for layout in ("dp=4", "dp=2"):
        ckptreg.convert(case.entry, tmp_path, layout=layout, overwrite=True)
    assert len(list(tmp_path.glob("*.pt"))) == 6
    assert json.loads((tmp_path / "fsdp_config.json").read_text())["world_size"] == 2
    assert_same_tree(labelled(ckptreg.read(tmp_path)), case.expected())


def test_each_rank_gets_the_loader_state_of_its_data_rank(tmp_path):
    state = {"model": {"w": arange(4)}, "loader": {"dp_rank_0": "a", "dp_rank_1": "b"}}
    write(state, tmp_path / "out", layout="dp=2,tp=2", rules={"w": {"tp": 0}}, strict=True)
    found = [extra["loader"] for extra in load(tmp_path / "out", "extra_state")]
    assert found == [{"dp_rank_0": "a"}] * 2 + [{"dp_rank_1": "b"}] * 2
    ckptreg.convert(tmp_path / "out", tmp_path / "full.pt", dst_fmt="fsdp-full", strict=True)
    assert_same_tree(torch.load(tmp_path / "full.pt"), state)


def test_a_step_that_parameters_share_is_saved_once_for_each(tmp_path):
    """FSDP1 saves it so, and an optimizer that loaded one storage would count every step twice."""
    step = torch.tensor(3.0)
    optimizer = {"state": {k: {"step": step} for k in "ab"}, "param_groups": [{"params": [*"ab"]}]}
    write({"model": {"a": arange(2), "b": arange(2)}, "optimizer": optimizer}, tmp_path)
    state = load(tmp_path, "optim")[0]["state"]
    state["a"]["step"] += 1
    assert [slots["step"].item() for slots in state.values()] == [4, 3]


def test_roles_are_recorded_for_what_fsdp_cut_and_followed_when_writing(tmp_path):
    model = ckptreg.Checkpoint.from_state_dict({"table": arange(4), "mask": arange(4)}).model
    roles = {"table": kit.Role("buffer"), "mask": kit.Role("frozen")}
    ckptreg.write(kit.Checkpoint(model, roles=roles), tmp_path / "out", "dtensor", layout="dp=2")
    assert ckptreg.read(tmp_path / "out").roles == {"mask": kit.Role("trained")}


@pytest.mark.parametrize("fmt", ["dtensor", "sharded-tensor"])
def test_a_ranks_files_are_planned_on_demand(fmt, tmp_path, monkeypatch):
    state = {"model": {"w": arange(6, 2), "v": arange(5)}, "epoch": 3}
    write(state, tmp_path / "at-once", fmt, layout="dp=3")
    planned, plan = [], kit.plan_torch_save
    monkeypatch.setattr("ckptreg.engine.batches.BATCH_BYTES", 1)
    monkeypatch.setattr(
        kit, "plan_torch_save", lambda tree, name: planned.append(name) or plan(tree, name=name)
    )
    write(state, tmp_path / "in-batches", fmt, layout="dp=3")
    assert planned.count("model_world_size_3_rank_2") == 2  # to measure it, and to write it
    for file in (tmp_path / "at-once").glob("*.pt"):
        assert file.read_bytes() == (tmp_path / "in-batches" / file.name).read_bytes()


def test_stages_at_different_steps_are_refused(tmp_path):
    steps = {"a": 3, "b": 4}
    optimizer = {
        "state": {name: {"step": torch.tensor(float(step))} for name, step in steps.items()},
        "param_groups": [{"params": list(steps)}],
    }
    state = {"model": {name: torch.ones(2) for name in steps}, "optimizer": optimizer}
    rules = {name: {"pp": {"only_on": [at]}} for at, name in enumerate(steps)}
    with pytest.raises(kit.UnsupportedError, match="pp=1 is at step 4"):
        ckptreg.write(state, tmp_path / "out", "dtensor", layout="pp=2", rules=rules)
    ckptreg.write(state, tmp_path / "out", "dcp", layout="pp=2", rules=rules, verify=True)


def test_a_stage_without_weights_is_refused(tmp_path):
    rules = {"w": {"pp": {"only_on": [1]}}}
    with pytest.raises(kit.OptionError, match="ranks at pp=0 without any weight"):
        ckptreg.write({"w": torch.ones(2)}, tmp_path / "out", "dtensor", layout="pp=2", rules=rules)
