import hashlib
import json
import shutil

import pytest
import torch

import ckptreg
from ckptreg.errors import DamagedError, NotFoundError, OptionError
from tests.support.compare import arange, assert_same_tree, labelled
from tests.support.corpus import Case, cases
from tests.support.judges import load_full
from tests.support.llama import meta_weights, said, save_meta

LLAMA2, LLAMA3 = Case("fairscale-llama2-mp2"), Case("fairscale-llama3-mp4")


def ranks(folder):
    return [load_full(file) for file in sorted(folder.glob("*.pth"))]


def save_ranks(folder, states):
    folder.mkdir()
    for rank, state in enumerate(states):
        torch.save(state, folder / f"consolidated.{rank:02}.pth")
    return folder


@pytest.fixture
def copy(tmp_path):
    return shutil.copytree(LLAMA3.entry, tmp_path / "copy")


@pytest.mark.parametrize("case", cases("fairscale"), ids=str)
@pytest.mark.parametrize("entry", ["", "consolidated.01.pth", "consolidated"])
def test_corpus_reads_bit_for_bit(case, entry):
    checkpoint = ckptreg.read(case.entry / entry)
    assert checkpoint.origin.format == "fairscale"
    assert checkpoint.layout.axes == {"tp": case.facts["layout"]["tp"]}
    assert list(checkpoint.side_files) == ["params.json"]
    assert_same_tree(labelled(checkpoint), case.expected())


@pytest.mark.parametrize("case", cases("fairscale"), ids=str)
def test_one_rank_and_back_gives_the_producers_files(case, tmp_path):
    """One file cannot show the embedding's split, but its params.json and rope.freqs hint at it."""
    ckptreg.convert(case.entry, tmp_path / "one", layout="tp=1")
    report = ckptreg.convert(
        tmp_path / "one", tmp_path / "back", layout={"tp": len(ranks(case.entry))}
    )
    assert_same_tree(ranks(tmp_path / "back"), ranks(case.entry))
    assert f"split on dim {case.facts['layout']['embedding_split_dim']}" in said(report)
    assert (tmp_path / "back/params.json").read_text() == (case.entry / "params.json").read_text()


def test_the_embedding_split_is_an_option_and_is_kept(tmp_path):
    ckptreg.write(LLAMA3.entry, tmp_path / "two", layout="tp=2", embedding_dim=1)
    ckptreg.write(tmp_path / "two", tmp_path / "four", layout="tp=4")
    whole = LLAMA3.expected()["model/tok_embeddings.weight"]
    pieces = [rank["tok_embeddings.weight"] for rank in ranks(tmp_path / "four")]
    assert_same_tree(pieces, list(whole.chunk(4, dim=1)))


def test_four_to_two_to_four_and_then_three(tmp_path):
    ckptreg.write(save_meta(tmp_path / "one"), tmp_path / "four", layout="tp=4")
    ckptreg.write(tmp_path / "four", tmp_path / "two", layout="tp=2")
    ckptreg.write(tmp_path / "two", tmp_path / "again", layout="tp=4")
    assert_same_tree(ranks(tmp_path / "again"), ranks(tmp_path / "four"))
    key = "layers.1.attention.wk.weight"
    assert_same_tree(ranks(tmp_path / "two")[1][key], meta_weights()[key][16:])
    with pytest.raises(OptionError, match=r"wk\.weight.*4 heads"):
        ckptreg.write(tmp_path / "again", tmp_path / "three", layout="tp=3")


def test_an_uneven_split_is_refused(tmp_path):
    source = save_meta(tmp_path / "one", meta_weights(vocabulary=37))
    with pytest.raises(OptionError, match=r"does not divide tok_embeddings.weight \(37"):
        ckptreg.write(source, tmp_path / "two", layout="tp=2")


def test_a_key_without_a_rule_is_named(copy):
    for file in copy.glob("*.pth"):
        torch.save({**torch.load(file), "layers.0.attention.gate": torch.ones(2)}, file)
    with pytest.raises(OptionError, match=r"layers\.0\.attention\.gate.*rules="):
        ckptreg.read(copy)
    rules = {"*.gate": {"tp": 0}}
    assert ckptreg.read(copy, rules=rules).model["layers.0.attention.gate"].shape == (8,)


def test_fused_sections_of_another_model(tmp_path):
    state = {"gate_up": arange(8, 2), "qkv": arange(12, 2)}
    rules = {
        "gate_up": {"tp": {"dim": 0, "sections": 2}},
        "qkv": {"tp": {"dim": 0, "sections": [4, 1, 1]}},
    }
    source = ckptreg.Checkpoint.from_state_dict(state)
    ckptreg.write(source, tmp_path / "out", "fairscale", layout="tp=2", rules=rules)
    expected = {"gate_up": state["gate_up"][[0, 1, 4, 5]], "qkv": state["qkv"][[0, 1, 2, 3, 8, 10]]}
    assert_same_tree(ranks(tmp_path / "out")[0], expected)
    assert_same_tree(ckptreg.read(tmp_path / "out").to_state_dict(), state)


def test_metas_fused_tensors_need_no_rules(tmp_path):
    weights = meta_weights()
    ckptreg.write(save_meta(tmp_path / "one"), tmp_path / "two", layout="tp=2", names="meta-fused")
    second = ranks(tmp_path / "two")[1]

    def halves(*modules):
        return torch.cat([weights[f"layers.1.{name}.weight"].chunk(2)[1] for name in modules])

    qkv = halves("attention.wq", "attention.wk", "attention.wv")
    assert_same_tree(second["layers.1.attention.wqkv.weight"], qkv)
    gate_up = halves("feed_forward.w1", "feed_forward.w3")
    assert_same_tree(second["layers.1.feed_forward.mlp.fc1_weight"], gate_up)
    ckptreg.write(tmp_path / "two", tmp_path / "back", layout="tp=1", names="meta")
    assert_same_tree(ranks(tmp_path / "back"), [weights])


def test_drifting_norms_are_reported_and_rank_0_is_kept(tmp_path):
    states = [{"w": arange(2, 2) + r, "norm": torch.ones(2) + r * 1e-3} for r in range(2)]
    source = save_ranks(tmp_path / "in", states)
    rules = {"w": {"tp": 0}, "norm": {"tp": "replicate"}}
    report = ckptreg.write(source, tmp_path / "out", layout="tp=1", rules=rules)
    assert "model/norm disagree" in said(report, "warning")
    assert_same_tree(ranks(tmp_path / "out")[0]["norm"], torch.ones(2))
    with pytest.raises(ckptreg.CkptregError, match="strict"):
        ckptreg.write(source, tmp_path / "strict", layout="tp=1", rules=rules, strict=True)


def test_views_of_one_storage_are_not_ties(tmp_path):
    storage = arange(8, 2)
    states = [{"a": storage[r : r + 2], "b": storage[r + 4 : r + 6].t()} for r in (0, 2)]
    checkpoint = ckptreg.read(
        save_ranks(tmp_path / "in", states), rules={"a": {"tp": 0}, "b": {"tp": 1}}
    )
    assert not checkpoint.aliases
    assert_same_tree(checkpoint.to_state_dict(), {"a": storage[:4], "b": storage[4:].t()})


def test_the_checklist_is_fresh_or_absent(copy, tmp_path):
    (copy / "tokenizer.model").write_bytes(b"pieces")
    out = tmp_path / "out"
    ckptreg.write(copy, out, checklist=True)
    lines = (out / "checklist.chk").read_text().splitlines()
    names = [f"consolidated.0{rank}.pth" for rank in range(4)] + ["params.json"]
    assert lines == [f"{hashlib.md5((out / n).read_bytes()).hexdigest()}  {n}" for n in names]
    ckptreg.write(copy, out, layout="tp=2", overwrite=True)
    left = {file.name for file in out.iterdir()} - {"ckptreg.json"}
    assert left == {*names[:2], "params.json", "tokenizer.model"}


@pytest.mark.parametrize("hints", [[], ["checklist.chk"], ["checklist.chk", "params.json"]])
@pytest.mark.parametrize("lost", [[0], [2], [3], [1, 2, 3]])
def test_a_missing_rank_is_named(copy, lost, hints):
    for name in [*hints, *(f"consolidated.0{rank}.pth" for rank in lost)]:
        (copy / name).unlink()
    with pytest.raises(NotFoundError, match=f"lacks consolidated.0{lost[0]}.pth"):
        ckptreg.read(copy)


@pytest.mark.parametrize(
    ("source", "name", "message"),
    [
        (LLAMA3.entry / "consolidated.01.pth", "consolidated.02.pth", "copied over"),
        (LLAMA3.entry / "consolidated.01.pth", "consolidated.04.pth", "saved by 4 ranks"),
        (LLAMA2.entry / "consolidated.01.pth", "consolidated.01.pth", "01.pth is from another run"),
    ],
)
def test_a_stray_file_is_refused(copy, source, name, message):
    (copy / "checklist.chk").unlink()
    shutil.copy(source, copy / name)
    with pytest.raises(DamagedError, match=message):
        ckptreg.read(copy)


@pytest.mark.parametrize("size", [0, 3000])
def test_a_short_file_is_named(copy, size):
    file = copy / "consolidated.02.pth"
    file.write_bytes(file.read_bytes()[:size])
    with pytest.raises(DamagedError, match=r"consolidated\.02\.pth"):
        ckptreg.read(copy)


def test_litter_and_letter_case(copy):
    (copy / "._consolidated.00.pth").write_bytes(b"\0")
    (copy / "consolidated.03.pth").rename(copy / "Consolidated.03.PTH")
    (copy / "params.json").write_text(json.dumps({"model": LLAMA3.scalars["params"]}))
    assert_same_tree(labelled(ckptreg.read(copy)), LLAMA3.expected())


def test_llama_without_settings_is_written_with_a_warning(tmp_path):
    source = ckptreg.Checkpoint.from_state_dict(meta_weights())
    report = ckptreg.write(source, tmp_path / "out", "fairscale", layout="tp=2")
    assert "params.json is not written" in said(report, "warning")
    assert_same_tree(ckptreg.read(tmp_path / "out").to_state_dict(), meta_weights())


def test_a_stated_theta_reaches_the_sources_params(tmp_path):
    ckptreg.write(LLAMA3.entry, tmp_path / "out", rope_theta=1e6)
    params = json.loads((tmp_path / "out/params.json").read_text())
    assert params == LLAMA3.scalars["params"] | {"rope_theta": 1e6}


def test_a_copied_file_of_ours_is_refused_and_equal_ranks_are_not(tmp_path):
    out = tmp_path / "out"
    ckptreg.write(LLAMA3.entry, out)
    shutil.copy(out / "consolidated.01.pth", out / "consolidated.02.pth")
    with pytest.raises(DamagedError, match="copied over"):
        ckptreg.read(out)
    tiled = {"w": arange(2).repeat(4)}
    ckptreg.write(tiled, tmp_path / "tiled", "fairscale", layout="tp=4", rules={"w": {"tp": 0}})
    assert_same_tree(ckptreg.read(tmp_path / "tiled").to_state_dict(), tiled)
