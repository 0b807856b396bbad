"""`--vocab-size`, `--layers`, `--upcycle` and `--reset-optimizer`, value for value."""

import json
import pickle
from argparse import Namespace

import pytest
import torch
from attrs import evolve

import ckptreg
from ckptreg import Checkpoint, transforms as t
from ckptreg.checkpoint.foreign import settings_of
from ckptreg.errors import OptionError, UnsupportedError
from ckptreg.quantization.config import KEY
from ckptreg.transforms.model_changes.layer_settings import moved_settings
from ckptreg.transforms.model_changes.tensors import MeanRows
from tests.support.compare import assert_same_tree, labelled
from tests.support.corpus import Case
from tests.support.judges import load_dcp, load_full
from tests.support.llama import PARAMS, meta_weights, said, save_meta

EMBEDDING, HEAD = "tok_embeddings.weight", "output.weight"
WORDS = "embedding.word_embeddings.weight"
CONFIG = {"model_type": "llama", "num_attention_heads": 12, "num_key_value_heads": 4}
CONFIG |= {"num_hidden_layers": 2, "vocab_size": 36, "rms_norm_eps": 1e-5, "rope_theta": 5e5}
CONFIG |= {"hidden_size": 96, "intermediate_size": 24}
MEGATRON = Case("megatron-torch-dist-tp2-pp2")


def state(dtype=torch.float32, **sizes):
    """A Llama under Meta's names after 900 steps, with two groups. A 16-bit one has masters."""
    torch.manual_seed(0)
    weights = {name: torch.randn(each.shape) for name, each in meta_weights(**sizes).items()}
    slots = {
        name: {"step": torch.tensor(900.0), "exp_avg": each.sin(), "exp_avg_sq": each.square()}
        | ({} if dtype == torch.float32 else {"master": each})
        for name, each in weights.items()
    }
    groups = [
        {"lr": 0.1, "betas": (0.9, 0.999), "eps": 1e-8, "weight_decay": 0.1 * (ndim - 1)}
        | {"params": [name for name, each in weights.items() if each.ndim == ndim]}
        for ndim in (2, 1)
    ]
    model = {name: each.to(dtype) for name, each in weights.items()}
    return {"model": model, "optimizer": {"state": slots, "param_groups": groups}}


def changed(saved, *changes):
    checkpoint = Checkpoint.from_state_dict(saved)
    for change in changes:
        checkpoint = change(checkpoint)
    return checkpoint.to_state_dict()


@pytest.fixture
def run(tmp_path):
    ckptreg.write(state(), tmp_path / "run", "dcp", layout="dp=2")
    return tmp_path / "run"


@pytest.fixture
def assets(tmp_path):
    (tmp_path / "assets").mkdir()
    (tmp_path / "assets/config.json").write_text(json.dumps(CONFIG))
    return tmp_path / "assets"


def assert_mean(rows, of):
    torch.testing.assert_close(rows, of.double().mean(0).to(rows.dtype).expand_as(rows))


def test_new_rows_are_means_and_their_masters_round_to_them():
    old = state(torch.bfloat16)
    new = changed(old, t.vocab_size(41))
    for name in EMBEDDING, HEAD:
        before, after = (each["optimizer"]["state"][name] for each in (old, new))
        for slot in "master", "exp_avg", "exp_avg_sq":
            assert_same_tree(after[slot][:36], before[slot])
        assert_mean(after["master"][36:], before["master"])
        assert_mean(after["exp_avg_sq"][36:], before["exp_avg_sq"])
        assert_same_tree(after["exp_avg"][36:], torch.zeros(5, 96))
        assert_same_tree(new["model"][name], after["master"].bfloat16())
        assert after["step"] == 900


def test_new_rows_step_no_further_than_old_ones_and_zeros_would():
    def first_steps(saved):
        weight = torch.nn.Parameter(torch.zeros(72, 96))
        weight.grad = torch.randn(72, 96)
        optimizer = torch.optim.Adam([weight], lr=1)
        optimizer.state[weight] = saved["optimizer"]["state"][HEAD]
        optimizer.step()
        return [rows.abs().mean() for rows in weight.chunk(2)]

    grown, control = (changed(state(), t.vocab_size(72)) for _ in range(2))
    control["optimizer"]["state"][HEAD]["exp_avg_sq"][36:] = 0
    old, new = first_steps(grown)
    assert old / 20 < new < old < 2 < first_steps(control)[1]


def test_a_tied_head_stays_tied_and_a_trim_keeps_the_first_rows():
    old = state()
    old["model"][HEAD] = old["model"][EMBEDDING]
    del old["optimizer"]["state"][HEAD]
    old["optimizer"]["param_groups"][0]["params"].remove(HEAD)
    for size in 30, 40:
        new = t.vocab_size(size)(Checkpoint.from_state_dict(old))
        assert new.aliases == {HEAD: EMBEDDING}
        assert new.model[HEAD] == new.model[EMBEDDING]
        assert_same_tree(new.model[HEAD][:30].read(), old["model"][HEAD][:30])
        assert new.optimizer.state[EMBEDDING]["exp_avg"].shape == (size, 96)


def test_a_cast_leaves_the_masters_their_precision(run, tmp_path):
    changes = [t.cast("bf16"), t.vocab_size(40), t.layers("0,0")]
    ckptreg.convert(run, tmp_path / "out", dst_fmt="deepspeed", transforms=changes)
    masters, old = ckptreg.read(tmp_path / "out").optimizer.masters, state()["model"]
    assert_same_tree(masters[HEAD].read()[:36], old[HEAD])
    assert_same_tree(masters["layers.1.ffn_norm.weight"].read(), old["layers.0.ffn_norm.weight"])


@pytest.mark.parametrize(("flags", "rows"), [((), 48), (("--layout", "tp=1"), 40)])
def test_megatrons_padding_is_made_anew_and_its_args_follow(flags, rows, cli, tmp_path):
    result = cli("convert", MEGATRON.entry, tmp_path / "out", "--vocab-size", 35, *flags)
    assert result.code == 0, result.err
    new, old = ckptreg.read(tmp_path / "out"), MEGATRON.expected()[f"optim/{WORDS}/master"]
    master, args = new.optimizer.masters[WORDS].read(), settings_of(new.extra["args"])
    assert (args["vocab_size"], args["padded_vocab_size"], len(master)) == (35, rows, rows)
    assert_same_tree(master[:29], old[:29])
    assert_mean(master[29:], old[:29])


def test_padding_that_nothing_tells_of_is_a_warning(run, assets, tmp_path):
    ckptreg.convert(run, tmp_path / "m", dst_fmt="megatron", dst_options={"config": CONFIG})
    report = ckptreg.convert(tmp_path / "m", tmp_path / "out", transforms=[t.vocab_size(40)])
    assert "which of the 36 rows are padding" in said(report, "warning")
    (assets / "vocab.json").write_text(json.dumps({str(n): n for n in range(33)}))
    (assets / "config.json").unlink()
    options = {"dst_options": {"assets": assets}, "transforms": [t.vocab_size(40)]}
    assert "from 33 to 40" in said(ckptreg.convert(tmp_path / "m", tmp_path / "told", **options))


def sentencepiece(count):
    from sentencepiece.sentencepiece_model_pb2 import ModelProto

    pieces = [{"piece": "x" * 10 * (1 + n), "score": -1.0} for n in range(count)]
    return ModelProto(pieces=pieces, trainer_spec={"vocab_size": count}).SerializeToString()


TOKENIZERS = {
    "tokenizer.json": {"model": {"vocab": {"a": 0}}, "added_tokens": [{"id": 33, "content": "b"}]},
    "tokenizer_config.json": {"added_tokens_decoder": {"33": {"content": "b"}}},
    "vocab.json": {"a": 0, "b": 33},
    "config.json": CONFIG | {"eos_token_id": [2, 33]},
    "tokenizer.model": None,
}


@pytest.mark.parametrize("name", TOKENIZERS)
def test_a_trim_may_not_remove_a_token(name, run, assets, cli, tmp_path):
    content = TOKENIZERS[name]
    (assets / name).write_bytes(json.dumps(content).encode() if content else sentencepiece(34))
    command = "convert", run, tmp_path / "out", "-w", f"assets={assets}", "--vocab-size"
    refused = cli(*command, 33)
    assert refused.code == 2
    assert "in use: 33 (" in refused.err
    assert cli(*command, 34).code == 0


def test_layers_repeat_with_their_state_and_share_no_storage(run, cli, tmp_path):
    result = cli("convert", run, tmp_path / "out.pt", "--to", "fsdp-full", "--layers", "1,0-1")
    assert result.code == 0, result.err
    new, old = load_full(tmp_path / "out.pt"), state()
    for name in new["model"]:
        parts = name.split(".")
        if parts[0] == "layers":
            parts[1] = "101"[int(parts[1])]
        assert_same_tree(new["model"][name], old["model"][".".join(parts)])
        assert_same_tree(
            *(s["optimizer"]["state"][k] for s, k in [(new, name), (old, ".".join(parts))])
        )
    tensors = [*new["model"].values()]
    tensors += (value for slots in new["optimizer"]["state"].values() for value in slots.values())
    assert len({tensor.data_ptr() for tensor in tensors}) == len(tensors) == 4 * (3 + 3 * 9)
    for ndim, group in zip((2, 1), new["optimizer"]["param_groups"], strict=True):
        assert group["params"] == [k for k, each in new["model"].items() if each.ndim == ndim]
    numbers = [name.split(".")[1] for name in new["model"] if name.startswith("layers")]
    assert numbers == sorted(numbers)


def test_an_optimizer_with_positions_follows_where_its_order_is_plain(cli, tmp_path):
    saved = state()
    slots, group = saved["optimizer"]["state"], saved["optimizer"]["param_groups"][0]
    positions = {"state": dict(enumerate(slots.values()))}
    for name, members in ("one", [range(21)]), ("two", [range(9), range(9, 21)]):
        groups = [group | {"params": list(each)} for each in members]
        torch.save(saved | {"optimizer": positions | {"param_groups": groups}}, tmp_path / name)
    assert cli("convert", tmp_path / "one", tmp_path / "out.pt", "--layers", "1").code == 0
    new = load_full(tmp_path / "out.pt")
    for position, weight in enumerate(new["model"].values()):
        assert_same_tree(new["optimizer"]["state"][position]["exp_avg"], weight.sin())
    command = "convert", tmp_path / "two", tmp_path / "out", "--layers", "1"
    assert "param_names" in cli(*command).err
    assert cli(*command, "--to", "fairscale").code == 0


def test_prediction_layers_stay_last_and_a_vision_tower_stays():
    names = ["model.layers.0.w", "model.layers.1.w", "model.layers.2.eh_proj.weight"]
    old = {name: torch.tensor([n]) for n, name in enumerate([*names, "visual.blocks.1.w"])}
    new = changed(old, t.layers([1]))
    assert {name: each.item() for name, each in new.items()} == {
        "model.layers.0.w": 1,
        "model.layers.1.eh_proj.weight": 2,
        "visual.blocks.1.w": 3,
    }


FULL, SLIDING = "full_attention", "sliding_attention"


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ({"model_type": "gemma2"}, {"layer_types": [SLIDING, FULL, FULL]}),
        (
            {"model_type": "qwen2", "use_sliding_window": True, "max_window_layers": 2},
            {"layer_types": [FULL, FULL, SLIDING]},
        ),
        (
            {"no_rope_layers": [1, 1, 1, 0], "eos_token_id": [1, 2, 3, 4]},
            {"no_rope_layers": [1, 1, 0]},
        ),
        ({"decoder_sparse_step": 2}, {"decoder_sparse_step": 1, "mlp_only_layers": [0]}),
        ({"moe_layers": [2, 3]}, {"moe_layers": [2]}),
        ({"first_k_dense_replace": 3}, {"first_k_dense_replace": 2}),
        ({"moe_layer_end_index": 3, "mtp_layer_types": [*"abcd"]}, {"moe_layer_end_index": 2}),
        (
            {"model_type": "recurrent_gemma", "block_types": [*"abc"]},
            {"block_types": [*"aba"]},
        ),
        (
            {"model_type": "gpt_neo", "attention_types": [[[*"ab"], 2]]},
            {"attention_layers": [*"abb"], "attention_types": [[[*"abb"], 1]]},
        ),
        ({"hybrid_override_pattern": "M*M-"}, {"hybrid_override_pattern": "M*-"}),
    ],
)
def test_settings_follow_their_layers(old, new):
    assert moved_settings(old, 4, [0, 1, 3]) == new


def test_the_text_config_of_a_model_of_several_parts_follows(assets, tmp_path):
    text = {"model_type": "gemma3_text", "num_hidden_layers": 2, "sliding_window_pattern": 2}
    config = {
        "model_type": "gemma3",
        "text_config": text,
        "vision_config": {"num_hidden_layers": 2},
    }
    (assets / "config.json").write_text(json.dumps(config))
    stacks = (f"{part}.layers.{n}" for part in ("language_model", "vision_tower") for n in (0, 1))
    model = {
        f"{name}.weight": torch.ones(5, 3) for name in (*stacks, "language_model.embed_tokens")
    }
    ckptreg.write(
        model, tmp_path / "out", "dcp", assets=assets, transforms=[t.layers("1"), t.vocab_size(6)]
    )
    text |= {"num_hidden_layers": 1, "vocab_size": 6, "layer_types": [FULL]}
    assert json.loads((tmp_path / "out/config.json").read_text()) == config


@pytest.mark.parametrize(
    "key", ["first_k_dense_replace", "moe_layer_end_index", "attn_layer_period"]
)
def test_an_order_that_the_config_cannot_state_is_refused(key):
    with pytest.raises(UnsupportedError, match=key):
        moved_settings({key: 2}, 4, [3, 0])


def test_megatrons_patterns_of_layers_follow(tmp_path):
    args = Namespace(kv_channels=8, num_layers=2, encoder_num_layers=2, no_rope_freq=2)
    args.moe_layer_freq, args.window_attn_skip_freq = [0, 1], None
    torch.save({"model": meta_weights(), "args": args}, tmp_path / "in.pt")
    ckptreg.convert(tmp_path / "in.pt", tmp_path / "out.pt", transforms=[t.layers("1,1,0")])
    lists = {"no_rope_freq": [1, 1, 0], "moe_layer_freq": [1, 1, 0]}
    wanted = vars(args) | lists | {"num_layers": 3, "encoder_num_layers": 3}
    assert vars(torch.load(tmp_path / "out.pt", weights_only=False)["args"]) == wanted


def with_args(change, *names, **settings):
    args = Namespace(kv_channels=8, num_layers=2, **settings)
    model = meta_weights() | {name: torch.ones(2) for name in names}
    return change(Checkpoint.from_state_dict({"model": model, "args": args}))


def test_megatron_gets_no_list_for_layers_that_all_have_experts():
    """Under a list, a job would not read the keys that the writer stacks."""
    new = with_args(t.layers("1,1"), moe_layer_freq=[0, 1])
    assert settings_of(new.extra["args"])["moe_layer_freq"] == 1
    assert not said(new, "warning")


def test_what_a_megatron_job_could_not_load_is_a_warning():
    dense = with_args(t.layers("0"), moe_layer_freq=[0, 1])
    assert "stack_layers=False" in said(dense, "warning")
    for order, is_said in ("0-1,1", False), ("1,0", True):
        new = with_args(t.layers(order), "mtp.layers.0.enorm.weight", moe_layer_freq=[0, 1])
        assert ("prediction layer" in said(new, "warning")) == is_said


def quantized_with(settings):
    return evolve(Checkpoint.from_state_dict(meta_weights()), config={KEY: settings})


def test_the_modules_of_a_quantization_config_follow_their_layers():
    others = ["lm_head", "visual.blocks.1.mlp", r"re:.*layers\.[0-9]+\.mlp"]
    old = {"ignore": ["layers.0.mlp", "layers.1", *others], "bits": {r"re:layers\.1\.a.*": 4}}
    assert t.layers("1,1")(quantized_with(old)).config[KEY] == {
        "ignore": ["layers.0", "layers.1", *others],
        "bits": {r"re:layers\.0\.a.*": 4, r"re:layers\.1\.a.*": 4},
    }
    with pytest.raises(UnsupportedError, match="cannot renumber"):
        t.layers("1")(quantized_with({"ignore": [r"re:layers\.[0-1]\.mlp"]}))


def test_a_head_of_that_plain_name_grows_with_its_embedding():
    old = {"rwkv.embeddings.weight": torch.ones(5, 3), "head.weight": torch.ones(5, 3)}
    assert changed(old, t.vocab_size(6))["head.weight"].shape == (6, 3)


def test_metas_params_follow(cli, tmp_path):
    source = save_meta(tmp_path / "meta", vocab_size=36, multiple_of=24)
    flags = "--vocab-size", 40, "--layers", "0,0-1", "--upcycle", 4, "--layout", "tp=2"
    result = cli("convert", source, tmp_path / "out", "--to", "fairscale", *flags)
    assert result.code == 0, result.err
    new = {"n_layers": 3, "vocab_size": 40, "rope_theta": 5e5, "hidden_dim": 24, "head_dim": 8}
    new["moe"] = {"num_experts": 4, "num_experts_per_tok": 2}
    assert json.loads((tmp_path / "out/params.json").read_text()) == PARAMS | new
    expert = ckptreg.read(tmp_path / "out").model["layers.2.feed_forward.experts.3.w2.weight"]
    assert_same_tree(expert.read(), meta_weights()["layers.1.feed_forward.w2.weight"])


def test_metaseqs_flags_follow_and_its_units_keep_one_step(cli, tmp_path):
    case = Case("metaseq-mp2-dp3")
    flags = "--vocab-size", 32, "--layers", "0-1,1", "--reset-optimizer", "*.2.fc1.*"
    result = cli("convert", case.entry, tmp_path / "out", *flags, "--strict")
    assert result.code == 0, result.err
    new = ckptreg.read(tmp_path / "out")
    assert settings_of(new.extra["cfg"]["model"])["decoder_layers"] == 3
    assert {slots["step"] for slots in new.optimizer.state.values()} == {5}
    tensors, old = labelled(new), case.expected()
    assert not tensors["optim/decoder.layers.2.fc1.weight/exp_avg"].any()
    key = "optim/decoder.layers.{}.fc2.weight/exp_avg"
    assert_same_tree(tensors[key.format(2)], old[key.format(1)])


def test_experts_get_the_mlps_state_and_the_router_its_scale():
    old = state(torch.bfloat16)
    new = changed(old, t.upcycle(3))
    before, after = old["optimizer"]["state"], new["optimizer"]["state"]
    mlp = "layers.1.feed_forward"
    for name in "w1.weight", "w2.weight", "w3.weight":
        for expert in range(3):
            assert_same_tree(after[f"{mlp}.experts.{expert}.{name}"], before[f"{mlp}.{name}"])
    router, weight = after[f"{mlp}.gate.weight"], new["model"][f"{mlp}.gate.weight"]
    assert_same_tree(router["master"], weight.float())
    assert 0.01 < weight.float().std() < 0.02
    assert not weight.equal(new["model"]["layers.0.feed_forward.gate.weight"])
    assert_mean(router["exp_avg_sq"], before[f"{mlp}.w1.weight"]["exp_avg_sq"])
    assert (router["exp_avg"].count_nonzero(), router["step"]) == (0, 900)
    members = new["optimizer"]["param_groups"][0]["params"]
    assert members == [name for name, each in new["model"].items() if each.ndim == 2]


def test_a_reset_zeroes_moments_and_step_and_keeps_the_masters():
    old = state(torch.bfloat16)
    new = changed(old, t.reset_optimizer("layers.1.*", HEAD))["optimizer"]["state"]
    for name, slots in old["optimizer"]["state"].items():
        if name.startswith(("layers.1.", HEAD)):
            slots = {k: v if k == "master" else torch.zeros_like(v) for k, v in slots.items()}
        assert_same_tree(new[name], slots)


@pytest.mark.parametrize(("glob", "step"), [(HEAD, 900), ("*", 0)])
def test_a_shared_step_is_reset_only_with_all_parameters(glob, step, run, tmp_path):
    changes = [t.reset_optimizer(glob)]
    report = ckptreg.convert(run, tmp_path / "out", dst_fmt="deepspeed", transforms=changes)
    assert ("2.4 times that of a new Adam" in said(report, "warning")) == bool(step)
    optimizer = ckptreg.read(tmp_path / "out").optimizer
    assert {optimizer.greatest_step(group) for group in optimizer.param_groups} == {step}


CHANGES = ["--vocab-size", 40, "--layers", "0-1,1", "--upcycle", 4]
TARGETS = ["dcp", "dtensor", "sharded-tensor", "deepspeed", "deepspeed-universal", "megatron"]
TARGETS += ["metaseq", "safetensors", "fsdp-full"]


@pytest.mark.slow
@pytest.mark.parametrize("fmt", TARGETS)
def test_a_change_commutes_with_a_change_of_format(fmt, run, assets, cli, tmp_path):
    """The source is written as `fmt` and changed there, or changed first. The values agree."""

    def convert(source, name, *flags):
        result = cli("convert", source, tmp_path / name, *flags)
        assert result.code == 0, result.err
        return tmp_path / name

    layout = (
        ["--layout", "dp=3"]
        if fmt not in ("safetensors", "fsdp-full", "deepspeed-universal")
        else []
    )
    target = "--to", fmt, *layout, "-w", f"assets={assets}"
    if fmt in ("dtensor", "sharded-tensor", "fsdp-full"):
        target += "-w", "optimizer_by=names"
    first = convert(run, "first", *target, *CHANGES)
    later = convert(convert(run, "plain", *target), "later", *CHANGES, "--verify")
    assert_same_tree(*(labelled(ckptreg.read(path)) for path in (first, later)))


@pytest.mark.slow
def test_the_bits_depend_on_neither_budget_nor_threads(tmp_path):
    ckptreg.write(state(vocabulary=3000), tmp_path / "run", "dcp", layout="dp=3")
    changes = [t.vocab_size(6000), t.upcycle(2)]
    for name, run in ("a", {"jobs": 1}), ("b", {"jobs": 3, "max_memory": "8M"}):
        ckptreg.convert(tmp_path / "run", tmp_path / name, transforms=changes, **run)
    assert_same_tree(load_dcp(tmp_path / "a"), load_dcp(tmp_path / "b"))
    mean = MeanRows.of(ckptreg.read(tmp_path / "run").model[HEAD], 2)
    assert mean.tobytes() == pickle.loads(pickle.dumps(mean)).tobytes()


@pytest.mark.parametrize(
    "flags", [CHANGES[:2], CHANGES[2:4], CHANGES[4:], CHANGES, ["--layers", 0]]
)
@pytest.mark.parametrize("fmt", ["dcp", "megatron"])
@pytest.mark.slow
def test_a_refusal_suggests_the_flags_that_fit_the_template(fmt, flags, run, assets, cli, tmp_path):
    template, settings = tmp_path / "template", ("-w", f"assets={assets}")
    assert cli("convert", run, template, "--to", fmt, *settings, *flags).code == 0
    command = "convert", run, tmp_path / "out", "--like", template, *settings
    refused = cli(*command)
    assert refused.code == 2
    assert f"after {' '.join(map(str, flags))}." in " ".join(refused.err.split())
    result = cli(*command, *flags)
    assert result.code == 0, result.err
    assert_same_tree(*(labelled(ckptreg.read(path)) for path in (tmp_path / "out", template)))


def test_no_flag_is_suggested_that_would_not_fit(run, tmp_path):
    ckptreg.write(state(vocabulary=40, inner=12), tmp_path / "template", "dcp")
    with pytest.raises(OptionError, match="does not fit") as refusal:
        ckptreg.convert(run, tmp_path / "out", like=tmp_path / "template")
    assert "transforms.vocab_size" not in str(refusal.value)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--layers", "0,2-5"], "layer 2-5, which does not exist. The model has layers 0-1"),
        (["--layers", "1-0"], "1-0 runs backwards"),
        (["--layers", "0,,1"], "such as 0-15,8-23, not ''"),
        (["--layers", "0-999999999"], "from 1 to 100000"),
        (["--layers", "0", "-w", 'config={"num_hidden_layers": 1}'], "has 2 layers"),
        (["--vocab-size", "0"], "--vocab-size takes a number from 1"),
        (["--upcycle", "1"], "--upcycle takes a number from 2"),
        (["--upcycle", "2", "-w", 'config={"model_type": "qwen2"}'], "counterpart of qwen2"),
        (["--upcycle", "2", "-w", 'config={"num_experts_per_tok": 3}'], "from 1 to 2, not 3"),
        (["--reset-optimizer", "*.atention.*"], "'*.atention.*' matches nothing. Did you mean"),
        (["--reset-optimizer", "*", "--drop", "optimizer"], "there is no optimizer"),
    ],
)
def test_bad_input_is_refused_by_name(flags, message, run, cli, tmp_path):
    result = cli("convert", run, tmp_path / "out", *flags)
    assert (result.code, (tmp_path / "out").exists()) == (2, False)
    assert message in " ".join(result.err.split())


@pytest.mark.parametrize("change", [t.vocab_size(40), t.upcycle(2), t.reset_optimizer("*")])
def test_a_slot_of_unknown_meaning_is_refused(change):
    old = state()
    for name, slots in old["optimizer"]["state"].items():
        slots["z"] = old["model"][name].clone()
    with pytest.raises(UnsupportedError, match="slot z of"):
        changed(old, change)


def test_an_ema_that_does_not_follow_is_a_warning():
    new = t.layers("0")(Checkpoint.from_state_dict({**state(), "ema": meta_weights()}))
    assert "ema has weights of the old model" in said(new, "warning")
