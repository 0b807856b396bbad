"""The files of the `hf` format. tests/interop/test_hf.py has transformers judge them."""

import json

import pytest
import torch
from safetensors.torch import save_file

import ckptreg
from ckptreg.errors import DamagedError, NotFoundError, OptionError, UnsupportedError
from tests.support.compare import arange, assert_same_tree
from tests.support.corpus import Case
from tests.support.judges import load_safetensors
from tests.support.llama import meta_weights, said, save_meta

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
CONFIG = {"model_type": "novel", "architectures": ["NovelForCausalLM"], "vocab_size": 4}
WEIGHTS = {EMBEDDING: arange(4, 2), "model.mixer.weight": arange(3, 3), HEAD: -arange(4, 2)}


def with_config(folder, **settings):
    folder.mkdir(parents=True)
    (folder / "config.json").write_text(json.dumps(CONFIG | settings))
    return folder


def export(weights, tmp_path, **options):
    return ckptreg.write(
        ckptreg.Checkpoint.from_state_dict(weights), tmp_path / "out", "hf", **options
    )


def config_of(folder):
    return json.loads((folder / "config.json").read_text())


@pytest.fixture
def bins(tmp_path):
    folder = with_config(tmp_path / "bins")
    homes = {name: f"pytorch_model-0000{n}-of-00003.bin" for n, name in enumerate(WEIGHTS, 1)}
    for name, file in homes.items():
        torch.save({name: WEIGHTS[name]}, folder / file)
    (folder / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": homes}))
    return folder


@pytest.mark.parametrize(
    "entry", ["", "config.json", "pytorch_model.bin.index.json", "pytorch_model-00002-of-00003.bin"]
)
def test_bin_shards_become_safetensors(bins, entry, tmp_path):
    (bins / "tokenizer.json").write_text("{}")
    assert ckptreg.convert(bins / entry, tmp_path / "out").src_fmt == "hf"
    names = {file.name for file in (tmp_path / "out").iterdir()}
    assert names == {"config.json", "tokenizer.json", "model.safetensors"}
    assert_same_tree(load_safetensors(tmp_path / "out"), WEIGHTS)


@pytest.mark.parametrize("index", [True, False])
def test_a_missing_bin_shard_is_refused(bins, index):
    (bins / "pytorch_model-00003-of-00003.bin").unlink()
    if not index:
        (bins / "pytorch_model.bin.index.json").unlink()
    with pytest.raises(NotFoundError, match=r"00003-of-00003|2 of 3"):
        ckptreg.read(bins)


def test_a_bin_shard_copied_over_another_is_refused(bins):
    first, second, _ = sorted(bins.glob("*.bin"))
    second.write_bytes(first.read_bytes())
    with pytest.raises(DamagedError, match="repeats"):
        ckptreg.read(bins)


def test_safetensors_outrank_bins_as_in_transformers(bins):
    save_file({"other": arange(2)}, bins / "model.safetensors")
    assert list(ckptreg.read(bins).model) == ["other"]
    assert list(ckptreg.read(bins / "pytorch_model.bin.index.json").model) == list(WEIGHTS)


def test_a_cache_entry_is_read_at_its_main_ref(tmp_path):
    entry = tmp_path / "models--someone--novel"
    (entry / "blobs").mkdir(parents=True)
    for commit in "aaa", "bbb":
        save_file({commit: arange(2)}, entry / "blobs" / commit)
        snapshot = with_config(entry / "snapshots" / commit)
        (snapshot / "model.safetensors").symlink_to(f"../../blobs/{commit}")
    with pytest.raises(OptionError, match=r"several snapshots.*aaa.*bbb"):
        ckptreg.read(entry)
    (entry / "refs").mkdir()
    (entry / "refs/main").write_text("bbb")
    assert list(ckptreg.read(entry).model) == ["bbb"]
    assert list(ckptreg.read(entry / "snapshots/aaa").model) == ["aaa"]


def test_training_state_beside_a_config_is_not_taken_for_hf(bins, tmp_path):
    state = {"model": WEIGHTS, "step": 7}
    ckptreg.write(
        ckptreg.Checkpoint.from_state_dict(state), tmp_path / "st", "safetensors", assets=bins
    )
    assert ckptreg.read(tmp_path / "st").extra == {"step": 7}


def test_assets_bring_config_and_tokenizer_and_no_weights(bins, tmp_path):
    (bins / "tokenizer.model").write_bytes(b"\1\2")
    export({"a.weight": arange(2), "b.weight": arange(2)}, tmp_path, assets=bins, max_shard_size=8)
    out = tmp_path / "out"
    assert sorted(file.name for file in out.iterdir()) == [
        "config.json",
        "model-00001-of-00002.safetensors",
        "model-00002-of-00002.safetensors",
        "model.safetensors.index.json",
        "tokenizer.model",
    ]
    assert (out / "config.json").read_bytes() == (bins / "config.json").read_bytes()


def test_an_unknown_model_without_a_config_asks_for_assets(tmp_path):
    with pytest.raises(OptionError, match=r"assets.+DIR"):
        export(WEIGHTS, tmp_path)


def test_a_config_that_says_tied_with_equal_tensors(tmp_path):
    assets = with_config(tmp_path / "assets", tie_word_embeddings=True)
    report = export({**WEIGHTS, HEAD: arange(4, 2)}, tmp_path, assets=assets, strict=True)
    assert report.aliases == {HEAD: EMBEDDING}
    assert HEAD not in load_safetensors(tmp_path / "out")
    assert ckptreg.read(tmp_path / "out").aliases == {HEAD: EMBEDDING}


def test_a_config_that_says_tied_with_unequal_tensors(tmp_path):
    report = export(WEIGHTS, tmp_path, assets=with_config(tmp_path / "a", tie_word_embeddings=True))
    assert "Both are kept" in said(report, "warning")
    assert_same_tree(load_safetensors(tmp_path / "out"), WEIGHTS)
    assert config_of(tmp_path / "out")["tie_word_embeddings"] is False


def test_the_embedding_is_the_name_that_stays(tmp_path):
    shared = arange(4, 2)
    assets = with_config(tmp_path / "assets", tie_word_embeddings=True)
    export({HEAD: shared, EMBEDDING: shared}, tmp_path, assets=assets)
    assert list(load_safetensors(tmp_path / "out")) == [EMBEDDING]


def test_a_tie_that_the_loader_would_not_restore_is_stored_twice_and_remembered(tmp_path):
    shared = arange(4, 2)
    assets = with_config(tmp_path / "assets", tie_word_embeddings=False)
    export({EMBEDDING: shared, HEAD: shared}, tmp_path, assets=assets)
    assert_same_tree(load_safetensors(tmp_path / "out"), {EMBEDDING: shared, HEAD: shared})
    assert ckptreg.read(tmp_path / "out").aliases == {HEAD: EMBEDDING}


@pytest.mark.parametrize("name", ["model.mixer.lora_A.default.weight", "model.mixer.lora_b"])
def test_lora_tensors_never_give_a_silent_base_model(name, tmp_path):
    with pytest.raises(UnsupportedError, match=rf"LoRA adapters \({name}"):
        export({**WEIGHTS, name: arange(1, 3)}, tmp_path, assets=with_config(tmp_path / "assets"))


def test_a_given_config_with_rope_scaling_is_copied_as_it_is(tmp_path):
    source = save_meta(tmp_path / "meta", use_scaled_rope=True)
    text = '{"model_type":"llama",  "rope_theta":500000.0,"rope_scaling":{"factor":32.0}}'
    (source / "config.json").write_text(text)
    ckptreg.write(source, tmp_path / "out", "hf")
    assert (tmp_path / "out/config.json").read_text() == text


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize("theta", [1e4, 5e5, 1e6])
def test_theta_is_the_standard_value_that_gives_rope_freqs(theta, dtype, tmp_path):
    frequencies = (theta ** (-torch.arange(0, 8, 2) / 8)).to(dtype)
    source = save_meta(
        tmp_path / "m", meta_weights() | {"rope.freqs": frequencies}, rope_theta=None
    )
    report = ckptreg.write(source, tmp_path / "out", "hf", strict=True)
    assert config_of(tmp_path / "out")["rope_theta"] == theta
    assert "rope.freqs" in said(report)
    assert "defaults: max_position_embeddings" in said(report)


@pytest.mark.parametrize("more", [{}, {"rope.freqs": 12345 ** (-torch.arange(0, 8, 2) / 8)}])
def test_theta_is_asked_for_and_never_guessed(more, tmp_path, cli):
    source = save_meta(tmp_path / "meta", meta_weights() | more, rope_theta=None)
    refused = cli("convert", source, tmp_path / "out", "--to", "hf")
    assert refused.code == 2
    assert "rope_theta=" in refused.err
    assert (
        cli("convert", source, tmp_path / "out", "--to", "hf", "-w", "rope_theta=12345").code == 0
    )
    assert config_of(tmp_path / "out")["rope_theta"] == 12345


def test_the_scaling_of_llama_3_2_is_asked_for(tmp_path):
    """Shapes that take no memory stand in for the 1B model."""
    shapes = {"wq": (2048, 2048), "wk": (512, 2048), "wv": (512, 2048)}
    weights = {
        f"layers.0.attention.{k}.weight": torch.zeros(1).expand(s) for k, s in shapes.items()
    }
    weights |= {
        k: torch.zeros(8, 2048)
        for k in ("tok_embeddings.weight", "layers.0.feed_forward.w1.weight")
    }
    sizes = {"dim": 2048, "n_layers": 16, "n_heads": 32, "n_kv_heads": 8}
    source = save_meta(tmp_path / "meta", weights, use_scaled_rope=True, **sizes)
    with pytest.raises(OptionError, match="uses 32"):
        ckptreg.write(source, tmp_path / "out", "hf", dry_run=True)
    settings = {"rope_scaling": {"factor": 32.0}}
    report = ckptreg.write(source, tmp_path / "out", "hf", dry_run=True, config=settings)
    assert "llama3 scaling by 32.0" in said(report)


def test_settings_that_params_json_has_and_we_do_not_know_are_reported(tmp_path):
    report = ckptreg.write(save_meta(tmp_path / "meta", own_idea=True), tmp_path / "out", "hf")
    assert "own_idea" in said(report, "warning")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"vocab_size": 40}, "vocab_size is 40"),
        ({"num_hidden_layers": 1}, "there is a layer 1"),
        ({"num_attention_heads": 6}, "6 in config.json and 12"),
        ({"num_key_value_heads": 2}, "attention.wk.weight has shape"),
        ({"model_type": "qwen3"}, "config is for qwen3"),
    ],
)
def test_assets_of_another_model_are_refused(settings, message, tmp_path):
    assets = with_config(
        tmp_path / "assets", **{"model_type": "llama", "vocab_size": 36} | settings
    )
    with pytest.raises(ckptreg.CkptregError, match=message):
        ckptreg.write(save_meta(tmp_path / "meta"), tmp_path / "out", "hf", assets=assets)


def test_weights_that_the_loader_would_leave_random_are_reported(tmp_path):
    weights = {k: v for k, v in meta_weights().items() if not k.startswith("layers.1.")}
    report = ckptreg.write(save_meta(tmp_path / "meta", weights), tmp_path / "out", "hf")
    assert "lacks model.layers.1.self_attn.q_proj.weight" in said(report, "warning")


@pytest.mark.parametrize("text", ["{", "[]", '{"n_heads": "many"}', '{"n_heads": 12, "moe": 3}'])
def test_a_broken_params_json_gets_one_clear_error(text, tmp_path):
    source = save_meta(tmp_path / "meta")
    (source / "params.json").write_text(text)
    with pytest.raises((DamagedError, OptionError), match=r"params\.json|num_attention_heads"):
        ckptreg.write(source, tmp_path / "out", "hf")


@pytest.mark.parametrize(
    ("case", "flags"),
    [
        ("metaseq-mp2-dp3", ["--drop", "extra", "--drop", "optimizer", "--drop", "rank-state"]),
        ("fairscale-llama2-mp2", ["--exclude", "rope.freqs"]),
    ],
)
def test_settings_outlast_the_state_that_told_them(case, flags, tmp_path, cli):
    entry = Case(case).entry
    assert cli("convert", entry, tmp_path / "lean", "--to", "hf", "--strict", *flags).code == 0
    ckptreg.write(entry, tmp_path / "plain", "hf")
    assert config_of(tmp_path / "lean") == config_of(tmp_path / "plain")


def test_a_recorded_row_order_holds_for_safetensors_beside_a_config(tmp_path):
    ckptreg.write(save_meta(tmp_path / "meta"), tmp_path / "hf", "hf")
    ckptreg.write(tmp_path / "hf", tmp_path / "st", "safetensors", names="meta-unpermuted")
    ckptreg.write(tmp_path / "st", tmp_path / "back", "hf")
    assert_same_tree(load_safetensors(tmp_path / "back"), load_safetensors(tmp_path / "hf"))


LLAMA_NAMES = {
    EMBEDDING: arange(4, 2),
    "model.layers.0.input_layernorm.weight": arange(2),
    HEAD: -arange(4, 2),
}


@pytest.mark.parametrize("wrapper", ["model", "task.llm"])
def test_a_known_model_under_a_wrapper_is_refused_with_the_rename(wrapper, tmp_path):
    assets = with_config(tmp_path / "assets", model_type="llama")
    wrapped = {f"{wrapper}.{name}": weight for name, weight in LLAMA_NAMES.items()}
    with pytest.raises(OptionError, match=f'Add transforms.rename.."{wrapper}": ""'):
        export(wrapped, tmp_path, assets=assets)
    export(wrapped, tmp_path, assets=assets, transforms=[ckptreg.transforms.rename({wrapper: ""})])
    assert_same_tree(load_safetensors(tmp_path / "out"), LLAMA_NAMES)


def test_another_models_config_is_refused(tmp_path):
    assets = with_config(tmp_path / "assets", model_type="opt", tie_word_embeddings=False)
    with pytest.raises(OptionError, match=r"config\.json is for opt"):
        export(LLAMA_NAMES, tmp_path, assets=assets)


def test_the_weights_beside_the_assets_show_the_wrapper_of_any_model(tmp_path):
    assets = with_config(tmp_path / "assets")
    weights = {"encoder.mix": arange(2), "out.bias": arange(3)}
    save_file(weights, assets / "model.safetensors")
    assert not export(weights, tmp_path, assets=assets, dry_run=True).warnings
    (warning,) = export(
        {f"net.{k}": v for k, v in weights.items()}, tmp_path, assets=assets
    ).warnings
    assert 'rename({"net": ""})' in warning
