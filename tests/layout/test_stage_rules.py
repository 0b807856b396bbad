"""Where layers and experts go without a rules file, and with one that lists the layers."""

import pytest
from attrs import evolve

import ckptreg
from ckptreg import toolkit as kit
from ckptreg.reading.rules_file import rule_table
from tests.support.mixtures import EMBEDDING, HEAD, filled, mixture

EXPERT = "model.layers.{}.mlp.experts.{}.up_proj.weight"


def ranks_of(path, name):
    return {shard.rank for shard in ckptreg.read(path).model[name].shards}


def test_four_axes_need_no_rules(tmp_path):
    report = ckptreg.write(mixture(), tmp_path, "dcp", layout="pp=2,ep=2,tp=2,dp=2")
    assert report.world_size == 16
    assert any("init_device_mesh(device, (2, 2, 2, 2)" in note.message for note in report.notes)
    assert ranks_of(tmp_path, EXPERT.format(1, 2)) == {4, 5, 6, 7}
    assert ranks_of(tmp_path, EXPERT.format(2, 1)) == {8, 9, 10, 11}
    assert max(ranks_of(tmp_path, EMBEDDING)) < 8 <= min(ranks_of(tmp_path, HEAD))
    assert min(ranks_of(tmp_path, "model.norm.weight")) >= 8


def test_stacked_experts_are_cut(tmp_path):
    ckptreg.write(mixture(stacked=True), tmp_path, "dcp", layout="pp=2,ep=2")
    assert ranks_of(tmp_path, "model.layers.3.mlp.experts.down_proj") == {2, 3}


def test_a_decoder_follows_its_encoder(tmp_path):
    parts = ("embed_positions", "final_layer_norm", "layers.0.fc", "layers.1.fc")
    names = [f"model.{half}.{part}.weight" for half in ("decoder", "encoder") for part in parts]
    ckptreg.write(kit.Checkpoint({k: filled(2) for k in names}), tmp_path, "dcp", layout="pp=4")
    assert [min(ranks_of(tmp_path, name)) for name in names] == [2, 3, 2, 3, 0, 1, 0, 1]


def test_torchtitan_takes_the_ranks_of_ep_from_its_data_ranks(tmp_path):
    model = evolve(mixture(), extra={"train_state": {"step": 1}})
    report = ckptreg.write(model, tmp_path, "dcp", layout="pp=2,ep=4,dp=2", dry_run=True)
    (said,) = (note.message for note in report.notes if "world size is 16" in note.message)
    assert "data_parallel_shard_degree=8" in said
    assert "expert_parallel_degree=4" in said
    report = ckptreg.write(model, tmp_path, "dcp", layout="dp=4", dry_run=True)
    assert not any("world size" in note.message for note in report.notes)


def test_listed_layers_may_be_interleaved_and_the_ends_follow_them(tmp_path):
    rules = {"*": {"pp": {"layers": ["0-1,10-11", "2-9"]}}}
    (rule,) = kit.load_rules(rules)
    assert rule_table(rule) == rules["*"]
    ckptreg.write(mixture(layers=12), tmp_path / "in", "dcp", layout="pp=2", rules=rules)
    ckptreg.convert(tmp_path / "in", tmp_path / "out", layout="pp=2")
    for folder in tmp_path.iterdir():
        names = [EMBEDDING, *(EXPERT.format(n, 0) for n in (1, 2, 9, 10)), HEAD]
        assert [ranks_of(folder, name) for name in names] == [{0}, {0}, {1}, {1}, {0}, {0}]
    ckptreg.convert(tmp_path / "in", tmp_path / "even", layout="pp=3")
    assert ranks_of(tmp_path / "even", EXPERT.format(9, 0)) == {2}


@pytest.mark.parametrize(
    ("stacked", "layout", "layers", "message"),
    [
        (False, "pp=3", None, "pp=3 does not divide the model's 4 layers"),
        (False, "ep=3", None, "ep=3 does not divide the 4 experts"),
        (True, "ep=8", None, "ep=8 does not divide the 4 experts"),
        (False, "pp=2", ["0", "1-2"], "lacks 3, of model.layers.3"),
        (False, "pp=4", ["0", "1-3"], "layers of 2 ranks, and the layout has pp=4"),
        (False, "pp=2", ["0", "3-1"], "'3-1' is no range"),
        (False, "pp=2", "0-3", "expected only a list"),
    ],
)
def test_counts_that_do_not_fit_are_refused(stacked, layout, layers, message, tmp_path):
    rules = {"*": {"pp": {"layers": layers}}} if layers else {}
    with pytest.raises(kit.OptionError, match=message):
        ckptreg.write(mixture(stacked), tmp_path / "out", "dcp", layout=layout, rules=rules)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("is_equal", [True, False])
def test_tied_embeddings_are_compared_and_both_stages_get_the_state(is_equal, tmp_path):
    source = mixture()
    source = evolve(
        source,
        model={**source.model, HEAD: filled(16, 8, byte=not is_equal)},
        optimizer=kit.Optimizer({EMBEDDING: {"sum": filled(16, 8)}}, [{"params": [EMBEDDING]}]),
        config={**source.config, "tie_word_embeddings": True},
    )
    report = ckptreg.write(source, tmp_path, "dcp", layout="pp=2")
    assert any("but differs" in warning for warning in report.warnings) != is_equal
    assert (HEAD in ckptreg.read(tmp_path).optimizer.state) == is_equal
    assert (ranks_of(tmp_path, EMBEDDING), ranks_of(tmp_path, HEAD)) == ({0}, {1})


@pytest.mark.parametrize("fmt", ["dtensor", "sharded-tensor"])
@pytest.mark.parametrize("layout", ["pp=2,ep=2,dp=2", "dp=2,pp=2", "ep=2,pp=4"])
@pytest.mark.slow
def test_rank_files_read_back_with_their_layout(fmt, layout, tmp_path):
    ckptreg.write(mixture(), tmp_path / "in", fmt, layout=layout, verify=True)
    report = ckptreg.convert(tmp_path / "in", tmp_path / "out", strict=True)
    assert report.layout == ckptreg.Layout.parse(layout).axes
    for file in (tmp_path / "in").glob("model_*"):
        assert file.read_bytes() == (tmp_path / "out" / file.name).read_bytes()


def test_stages_that_number_their_own_parameters_stay_apart(tmp_path):
    optimizer = {"state": {0: {"sum": filled(2)}}, "param_groups": [{"params": [0]}]}
    stages = {
        f"stage_{n}": {"model": {f"layers.{n}.w": filled(2)}, "optimizer": optimizer}
        for n in (0, 1)
    }
    ckptreg.write(kit.Checkpoint(extra=stages), tmp_path / "in", "dcp")
    report = ckptreg.convert(tmp_path / "in", tmp_path / "out", verify=True)
    assert any("cannot be joined" in warning for warning in report.warnings)


def test_a_grid_refuses_the_size_of_an_axis_that_it_lacks(tmp_path):
    (tmp_path / "rank0.pt").touch()
    (grid,) = kit.RankGrid.find(kit.Location.of(tmp_path), r"rank(?P<rank>\d+)\.pt")
    with pytest.raises(ValueError, match="no axis ranks, only rank"):
        grid.complete({"ranks": 2})
