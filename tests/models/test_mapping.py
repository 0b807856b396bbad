import json
from types import ModuleType

import pytest
import torch
from attrs import evolve

import ckptreg
from ckptreg import toolkit as kit
from ckptreg.errors import OptionError, UnsupportedError
from ckptreg.models import conventions
from ckptreg.recognition import model_of
from ckptreg.toolkit import Fuse, Pad, Row, Split, Weight
from ckptreg_plugins.families.llama import Llama
from tests.docs.pages import Page
from tests.support.compare import arange, assert_same_tree, labelled
from tests.support.corpus import cases
from tests.support.judges import load_dcp, load_full, load_safetensors
from tests.support.llama import meta_weights, said, save_meta

HEADS = {"num_attention_heads": 12, "num_key_value_heads": 4}
WQ, WK = "layers.0.attention.wq.weight", "layers.0.attention.wk.weight"


def training(weights, **config):
    """A checkpoint whose moments are the weights' negatives, with vectors in a second group."""
    state = {name: {"step": torch.tensor(3.0), "exp_avg": -w} for name, w in weights.items()}
    groups = [
        {"lr": 0.1, "params": [name for name, w in weights.items() if w.ndim > 1]},
        {"lr": 0.2, "params": [name for name, w in weights.items() if w.ndim == 1]},
    ]
    tree = {"model": weights, "optimizer": {"state": state, "param_groups": groups}}
    return evolve(ckptreg.Checkpoint.from_state_dict(tree), config=config)


def with_convention(checkpoint, target):
    return conventions.with_convention(model_of(checkpoint), target).checkpoint


def with_state(checkpoint, name, slots):
    state = {k: v for k, v in {**checkpoint.optimizer.state, name: slots}.items() if v is not None}
    return evolve(checkpoint, optimizer=evolve(checkpoint.optimizer, state=state))


def test_rotary_rows_are_0_2_4_6_1_3_5_7_in_each_head(tmp_path):
    report = ckptreg.write(save_meta(tmp_path / "meta"), tmp_path / "hf", "hf")
    assert "llama: its meta names are mapped to hf" in said(report, "info")
    written, weights = load_safetensors(tmp_path / "hf"), meta_weights()
    for letter, heads in ("q", 12), ("k", 4):
        rows = [8 * head + row for head in range(heads) for row in (0, 2, 4, 6, 1, 3, 5, 7)]
        expected = weights[f"layers.1.attention.w{letter}.weight"][rows]
        assert_same_tree(written[f"model.layers.1.self_attn.{letter}_proj.weight"], expected)


@pytest.mark.parametrize("convention", Llama().tables)
def test_every_convention_is_reversible_and_moments_follow(convention):
    source = training(meta_weights(), **HEADS)
    there = with_convention(source, convention)
    assert model_of(there).convention == convention
    for name, tensor in there.model.items():
        assert_same_tree(there.optimizer.state[name]["exp_avg"].read(), -tensor.read())
    back = with_convention(there, "meta")
    assert_same_tree(labelled(back), labelled(source))
    assert list(back.model) == list(source.model)
    assert back.optimizer.param_groups == source.optimizer.param_groups


def test_roles_follow_and_a_fused_weight_has_one_only_if_its_parts_agree():
    source = ckptreg.Checkpoint.from_state_dict(meta_weights())
    roles = dict.fromkeys(source.model, kit.Role("frozen"))
    source = evolve(source, config=HEADS, roles=roles)
    fused = with_convention(source, "meta-fused")
    assert fused.roles == dict.fromkeys(fused.model, kit.Role("frozen"))
    assert with_convention(fused, "meta").roles == roles
    mixed = with_convention(evolve(source, roles=roles | {WK: kit.Role("trained")}), "meta-fused")
    assert mixed.model.keys() - mixed.roles.keys() == {"layers.0.attention.wqkv.weight"}


def test_torchtitan_needs_no_head_counts_from_meta():
    mapped = with_convention(training(meta_weights()), "torchtitan").model
    assert_same_tree(mapped["layers.0.attention.qkv_linear.wq.weight"].read(), meta_weights()[WQ])
    assert "lm_head.weight" in mapped


def test_head_counts_are_asked_for_and_kv_heads_follow_from_shapes():
    with pytest.raises(OptionError, match=r"num_attention_heads.*assets=DIR"):
        with_convention(training(meta_weights()), "hf")
    mapped = with_convention(training(meta_weights(), num_attention_heads=12), "hf")
    assert mapped.config["num_key_value_heads"] == 4


def test_a_tensor_that_the_mapping_does_not_cover_is_named():
    source = training(meta_weights() | {"layers.0.attention.gate": arange(2)}, **HEADS)
    with pytest.raises(UnsupportedError, match=r"no place for layers\.0\.attention\.gate"):
        with_convention(source, "hf")


def test_the_parts_of_a_fused_weight_do_not_share_a_step(tmp_path):
    fused = with_convention(training(meta_weights(), **HEADS), "meta-fused")
    ckptreg.write(fused, tmp_path / "out.pt", "fsdp-full", names="hf")
    steps = [
        slots["step"] for slots in load_full(tmp_path / "out.pt")["optimizer"]["state"].values()
    ]
    assert len({step.data_ptr() for step in steps}) == len(meta_weights())


def test_state_that_cannot_follow_is_refused():
    source = training(meta_weights(), **HEADS)
    slots = source.optimizer.state[WK]
    later = kit.Tensor.from_bytes(torch.tensor(4.0).numpy().tobytes(), "float32", ())
    for changed, target, message in [
        (None, "meta-fused", "having state"),
        ({**slots, "step": later}, "meta-fused", "differ in their step"),
        ({**slots, "row_var": slots["exp_avg"][:, 0]}, "hf", "slot row_var"),
    ]:
        with pytest.raises(UnsupportedError, match=message):
            with_convention(with_state(source, WK, changed), target)


def test_a_positional_optimizer_is_refused_unless_the_target_drops_it(tmp_path):
    source = training(meta_weights(), **HEADS, rope_theta=1e4, rms_norm_eps=1e-5)
    source = evolve(source, optimizer=source.optimizer.numbered())
    with pytest.raises(OptionError, match="param_names"):
        ckptreg.write(source, tmp_path / "dcp", "dcp", names="hf")
    assert "optimizer" in said(ckptreg.write(source, tmp_path / "hf", "hf"), "dropped")


def test_a_row_order_that_names_do_not_show_is_recorded(tmp_path):
    source = save_meta(tmp_path / "meta")
    ckptreg.write(source, tmp_path / "direct", "hf")
    ckptreg.write(source, tmp_path / "dcp", "dcp", names="meta-unpermuted")
    assert (
        json.loads((tmp_path / "dcp/ckptreg.json").read_text())["convention"] == "meta-unpermuted"
    )
    ckptreg.write(tmp_path / "dcp", tmp_path / "recorded", "hf")
    (tmp_path / "dcp/ckptreg.json").unlink()
    ckptreg.write(tmp_path / "dcp", tmp_path / "stated", "hf", source_names="meta-unpermuted")
    for name in "recorded", "stated":
        assert_same_tree(load_safetensors(tmp_path / name), load_safetensors(tmp_path / "direct"))
    report = ckptreg.write(source, tmp_path / "one.pt", "fsdp-full", names="meta-unpermuted")
    assert 'source_names="meta-unpermuted"' in said(report, "warning")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"names": "torchtitn"}, "Did you mean 'torchtitan'"),
        ({"source_names": "hf"}, "are meta's"),
        ({"name": "hf"}, "Did you mean 'names'"),
    ],
)
def test_a_wrong_convention_is_refused(options, message, tmp_path):
    with pytest.raises(OptionError, match=message):
        ckptreg.write(save_meta(tmp_path / "meta"), tmp_path / "out", "dcp", **options)


@pytest.mark.parametrize("case", cases("dcp-fsdp2-world3", "dcp-moe"), ids=str)
def test_an_embedding_and_a_head_do_not_make_a_llama(case):
    assert model_of(case.read()).family is None


class Tower(kit.Architecture):
    """A third party's family, with the operations that the bundled ones do not use."""

    name = "tower"
    weights = (
        Weight("words", ("vocab_size", "hidden_size"), tp=0),
        Weight("floor.{layer}.q.weight", (None, "hidden_size"), tp=0, heads="heads"),
        Weight("floor.{layer}.k.weight", (None, "hidden_size"), tp=0, heads="groups"),
    )
    conventions = {  # noqa: RUF012
        "packed": [
            Row("padded_words", "words", Pad("vocab_size", 4)),
            Row(
                "floors.qk.*",
                ["floor.{layer}.q.*", "floor.{layer}.k.*"],
                Fuse(("heads", "groups"), groups="groups"),
            ),
        ]
    }

    @kit.hookimpl
    def ckptreg_architectures(self):
        return [self]


@pytest.fixture
def tower():
    remove = ckptreg.register(Tower())
    weights = {"words": arange(5, 2) + 1}
    for layer in range(3):
        weights[f"floor.{layer}.q.weight"] = arange(4, 2) + 100 * layer
        weights[f"floor.{layer}.k.weight"] = arange(2, 2) + 100 * layer + 50
    yield training(weights, heads=4, groups=2)
    remove()


def test_a_plugins_tables_interleave_stack_and_pad(tower):
    packed = with_convention(tower, "packed")
    first = torch.tensor([0.0, 2, 50, 4, 6, 52])
    assert_same_tree(packed.model["floors.qk.weight"][..., 0].read(), first + 100 * arange(3, 1))
    assert_same_tree(packed.model["padded_words"][5:].read(), torch.zeros(3, 2))
    back = with_convention(packed, "hf")
    assert_same_tree(labelled(back), labelled(tower))
    assert "rows that pad padded_words" in said(back, "dropped")


def test_split_rules_follow_from_the_tables(tower):
    layout = ckptreg.Layout({"tp": 2}, kit.architecture_rules(with_convention(tower, "packed")))
    assert layout.placements("floors.qk.weight", 3) == {"tp": Split(1, heads=2)}


@pytest.mark.slow
def test_a_plugin_with_split_rules_alone_leaves_names_as_they_are(tmp_path):
    class Plain(Tower):
        weights, conventions = (), {}

        def convention(self, checkpoint):
            return "own" if "w" in checkpoint.model else None

        def split_rules(self, checkpoint, convention):
            return [kit.Rule("w", {"tp": Split(1)})]

    source, remove = (
        ckptreg.Checkpoint.from_state_dict({"w": arange(2, 2)}),
        ckptreg.register(Plain()),
    )
    try:
        ckptreg.write(source, tmp_path / "tp", "fairscale", layout="tp=2")
        ckptreg.write(source, tmp_path / "hf", "hf", config={"model_type": "x"}, strict=True)
    finally:
        remove()
    assert_same_tree(load_full(tmp_path / "tp/consolidated.01.pth"), {"w": arange(2, 2)[:, 1:]})
    assert list(load_safetensors(tmp_path / "hf")) == ["w"]


def test_the_manuals_example_maps_a_model():
    page = Page.named("adding-a-family.md").text
    plugin = ModuleType("example")
    exec(page.split("```python")[-1].split("```")[0], vars(plugin))
    source = training({"embedding": arange(3, 4), "h.0.qkv": arange(12, 4)}, num_attention_heads=1)
    remove = ckptreg.register(plugin)
    try:
        keys = with_convention(source, "hf").model["blocks.0.k.weight"]
    finally:
        remove()
    assert_same_tree(keys.read(), arange(12, 4)[[4, 6, 5, 7]])


def test_inspect_names_the_architecture(cli, tmp_path):
    assert "llama, under meta names" in cli("inspect", save_meta(tmp_path / "meta")).out


@pytest.mark.parametrize("text", ["{", '{"n_heads": [12, 6]}'])
def test_unusable_settings_do_not_stop_a_data_parallel_split(text, tmp_path):
    ckptreg.write(save_meta(tmp_path / "meta"), tmp_path / "st", "safetensors")
    (tmp_path / "st/params.json").write_text(text)
    ckptreg.write(tmp_path / "st", tmp_path / "dcp", "dcp", layout="dp=2")
    assert_same_tree(load_dcp(tmp_path / "dcp"), meta_weights())
